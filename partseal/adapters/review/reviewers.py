"""Who may review, by the policy as it is at this moment."""

from pathlib import Path
from threading import Lock

import structlog

from partseal.crypto.roster import Roster
from partseal.keys.home import ROSTER, Folder, is_home, policies_in_force
from partseal.keys.keyfiles import read_file
from partseal.model.errors import Denied, InputError, Unavailable
from partseal.model.principal import Principal
from partseal.policy.in_force import POLICY, InForce, PolicyFiles
from partseal.policy.language import Policy
from partseal.policy.source import read_bytes

_log = structlog.get_logger()


class Reviewers:
    def __init__(self, home: Path, principals: list[str]) -> None:
        """`principals` are those of the policy and the roster whose names the provider may use."""
        self._home, self._principals = home, principals
        self._file = policies_in_force(home)[0].source
        self._in_force = InForce(self._file, [self._file.parent])
        self._lock = Lock()
        self._read: tuple[PolicyFiles, PolicyFiles] | None = None
        self.policies()  # a policy that cannot be read should stop the start

    def policies(self) -> tuple[Policy, Policy]:
        """Return the policy in force and the file as it is written. They differ while a change waits to be applied."""
        with self._lock:
            read, self._read = self._read, None  # so that nothing is kept from before a failure
            if not read or self._in_force.changed() or read_bytes(self._file) != read[1].files[POLICY]:
                written = PolicyFiles.read(self._file)
                read = self._in_force.take(written)[0], written
            self._read = read
            return read[0].policy, read[1].policy

    def check(self, who: Principal) -> None:
        """Raise Refused unless both policies allow it: a right is gained when applied, and lost as soon as written."""
        try:
            policies, home = self.policies(), self._home
            roster = read_file(home / ROSTER, Roster) if is_home(home) else Folder.alone(home).roster()
        except InputError as error:
            _log.warning("nobody can review until the policy and the roster can be read", cause=str(error))
            raise Unavailable(
                "review.no-policy", "the policy or the roster cannot be read, so nobody may review"
            ) from None
        if roster.is_revoked(who.name):
            raise Denied("principal.revoked", f"the principal {who.name} is revoked")
        for policy in policies:
            listed = policy.principal(who.name)
            # Whoever can choose a name at the provider must not thereby get a principal's attributes or its `id:`.
            if (listed.known or who.name in roster.members) and who.name not in self._principals:
                raise Denied("token.name-taken", f"the name {who.name} belongs to a principal")
            if not policy.may_review(who._replace(attributes=who.attributes | listed.attributes)):
                raise Denied("review.not-allowed", f"the policy's reviewers do not include {who.name}")
