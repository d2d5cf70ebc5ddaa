"""Every change that the authority makes to a HOME: take the lock, record, commit to the vault, publish.

Writing the vault is the one moment at which a change happens. What is published follows from the vault, so after a
crash `sync` finishes the job. Commands and the service may work on one HOME at once.

A new epoch issues keys for every principal, and each key grows with the number of epochs. In a large HOME the
revocation goes out first, and a reader opens nothing from the new epoch until its turn has come. A revoked certificate
whose key is in HOME is replaced at once.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal, Self

from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.crypto import certificates
from partseal.crypto.authority import Authority
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.records import pack
from partseal.crypto.roster import AUTHORITY, Member, Roster
from partseal.keys.authority import vault
from partseal.keys.authority.change import Change, copy_policy
from partseal.keys.authority.settings import load_settings
from partseal.keys.home import CA, POLICY, PRINCIPALS, ROSTER, Folder, is_home
from partseal.keys.keyfiles import locked, new_folder, share_file, update_file, write_file
from partseal.keys.renewal import certificate_due, renew
from partseal.model.errors import InputError, PartsealError
from partseal.policy.in_force import WAITING, InForce, PolicyFiles
from partseal.policy.source import closest

# The roster is signed afresh this many times within the staleness, so an outage may last nearly all of it.
_SIGNINGS = 24
# Keys go out before the roster that calls for them, so that no reader lags behind a sender. But in a large HOME a
# revocation waits for them only this many seconds.
_HEAD_START = 0.5
# A roster grows with the number of principals, so a copy for each grows with its square. Past this, they share one.
_SHARED_ROSTER = 100_000


class Undelivered(InputError):
    """A change is in the vault, and some folders could not be given it."""

    def __init__(self, failures: list[str]) -> None:
        advice = "the change is made, but not every folder has it; mend this and run `partseal authority sync`"
        super().__init__("\n".join([*failures[:20], advice]))
        self.first = failures[0]


@contextmanager
def new_home(home: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `home` only if all of it could be made."""
    try:
        with new_folder(home) as scratch:
            (scratch / PRINCIPALS).mkdir(0o755)
            yield scratch
    except Undelivered as error:
        raise InputError(f"{home}: nothing was made: {error.first}") from None


class AuthorityAdmin:
    """The authority's commands on one HOME. `done` collects the entries that they have recorded."""

    def __init__(self, home: Path) -> None:
        self.home = home = home.absolute()
        if not (home / vault.VAULT).exists():
            cause = "the authority's vault is not here" if is_home(home) else "it is not a HOME made by `partseal init`"
            raise InputError(f"{home}: {cause}")
        self.folder = Folder.within(home, AUTHORITY)
        self.lock_file = self.folder.path / ".vault.lock"
        self.settings = load_settings(home)
        self.key = vault.wrapping_key(home)
        self.done: deque[Entry] = deque(maxlen=100_000)
        self.unenrolled: list[str] = []  # in the policy when it was last read, and not in the roster
        self.in_force = InForce(home / POLICY, [home])
        self.waiting: list[str] = []  # what the policy file weakened when it was last read
        self._log: AuditLog | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.close()

    @property
    def log(self) -> AuditLog:
        if self._log is None:
            secrets = self.folder.secrets()
            self._log = AuditLog.open(
                self.folder.audit_db,
                node=AUTHORITY,
                signing_seed=secrets.signing_key(self.authority().roster).seed,
                digest_key=secrets.digest_key,
                witnesses=self.settings.witnesses,
            )
        return self._log

    def authority(self) -> Authority:
        return vault.load(self.home, self.key)

    def policy(self) -> PolicyFiles:
        """Return the policy in force, which is the file's unless a change to it waits."""
        offered = PolicyFiles.read(self.home / POLICY)
        if not self.in_force.paths[0].exists() and (whole := self._uncut_copy(offered)):
            self.in_force.apply(whole)
        files, self.waiting = self.in_force.take(offered)
        return files

    def _uncut_copy(self, offered: PolicyFiles) -> PolicyFiles | None:
        """Nothing has used the policy yet, so it may be edited freely. But a folder's copy shows if it is cut off."""
        with suppress(InputError, StopIteration):
            copy = PolicyFiles.read(next(self.home.glob(f"{PRINCIPALS}/*/{POLICY}")))
            if all(copy.files.get(name, b"").startswith(content) for name, content in offered.files.items()):
                return copy
        return None

    def sync(self) -> None:
        """Bring keys and folders in line with the policy and the settings, and renew the certificates that are due."""
        with self.changing() as change:
            change.follow(self.policy())
        self.renew_certificates()

    def add(
        self, name: str, request: KeyRequest | None = None, *, replace: bool = False, vouched: bool = False
    ) -> None:
        """Enrol a principal, with the keys in `request` or else with keys made here. `replace` revokes its old ones."""
        if name == AUTHORITY:
            raise InputError(f"the name {AUTHORITY!r} is kept for the key authority")
        if request and request.name != name:
            raise InputError(f"the request is for {request.name!r}, not for {name!r}")
        with self.changing() as change:
            files = self.policy()
            member = change.authority.roster.members.get(name, Member())
            if not (vouched or member.signing):
                self._check_listed(name, files.policy.principals.keys())
            if replace or member == Member():
                change.enrol(name, request)
            elif request and not member.revoked and request.signer == member.signing[-1][0]:
                change.accept(request)
                change.deliver(request)
            else:
                state = "is revoked" if member.revoked else "already has keys"
                raise InputError(f"{name!r} {state}; --replace gives it new keys, and revokes all that it had")
            change.follow(files)

    def revoke(self, name: str, reason: str = "", *, vouched: bool = False) -> None:
        """Revoke a principal. For one that is enrolled it reads no policy, so a broken one cannot hold it up."""
        if name == AUTHORITY:
            raise InputError("the authority cannot be revoked; `partseal authority rotate` replaces its keys")
        with self.changing() as change:
            members = change.authority.roster.members
            if name not in members and not vouched:
                self._check_listed(name, {*members, *self.policy().policy.principals})
            if not change.authority.roster.is_revoked(name):
                change.authority.revoke(name)
                change.note("revocation", name, reason=reason)

    def revoke_certificate(self, serial: int, reason: str = "") -> None:
        with self.changing() as change:
            if serial not in change.authority.roster.contents.revoked_certificates:
                change.authority.revoke_certificate(serial)
                change.note("revocation", None, certificate=f"{serial:x}", reason=reason)
        self.renew_certificates()

    def rotate(self) -> None:
        with self.changing() as change:
            change.authority.rotate()
            change.note("key-rotation", AUTHORITY, authority=change.authority.draft.eras[-1].id.hex())
        renew(self.folder, self.answer, rotate=True)
        self.log.use_key(self.folder.keyring().signing.seed)

    def keep_fresh(self) -> None:
        """Sign the roster again if that is due, and end an epoch in which an issuer's word has stood for too long."""
        with self.changing(publish="if changed") as change:
            if self._vouched_too_long(change.authority, change.now):
                change.authority.new_epoch()
                change.note("epoch", None, reason="attributes from an issuer must be shown again")
            change.sign_anyway = self.needs_freshening(change.authority, change.now)

    def needs_freshening(self, authority: Authority, now: float) -> bool:
        roster, staleness = authority.roster, int(self.settings.staleness)
        recent = 0 <= now - roster.issued < staleness / _SIGNINGS and roster.fresh_until == roster.issued + staleness
        return not recent or self._vouched_too_long(authority, now)

    def _vouched_too_long(self, authority: Authority, now: float) -> bool:
        return authority.vouched_since is not None and now - authority.vouched_since >= self.settings.staleness

    def answer(self, data: bytes, vouched: Set[str] = frozenset()) -> bytes:
        """Answer a principal's signed request with a roster, its attribute keys and, if it asks, a certificate.

        `vouched` holds the attributes that a trusted issuer gives it, beyond the policy's.
        """
        request = KeyRequest.from_bytes(data)
        with self.changing(publish="if changed") as change:
            authority = change.authority
            change.accept(request)
            if vouched and authority.vouched_since is None:
                authority.vouched_since = int(change.now)
            change.commit()
            certificate = request.tls and change.certificate(request.name, request.tls)
            grant = change.grant(request.name, vouched)
        return pack("renewal", {"roster": authority.roster.to_bytes(), "grant": grant, "certificate": certificate})

    def renew_certificates(self) -> None:
        """Renew each certificate that is due, where its principal's current key is in HOME."""
        roster = self.authority().roster

        def renew_if_due(folder: Folder) -> None:
            due = not roster.is_revoked(folder.name) and certificate_due(folder, roster)
            if due and folder.holds_current_key(roster):
                renew(folder, self.answer)

        self._each_folder(roster, renew_if_due)

    @contextmanager
    def changing(self, publish: Literal["always", "if changed"] = "always") -> Iterator[Change]:
        with locked(self.lock_file):
            change = Change(self.home, self.key, self.settings, self._record)
            before = change.authority.roster
            yield change
            change.commit()
            if change.files:
                self.unenrolled = sorted(change.files.policy.principals.keys() - change.authority.draft.members.keys())
            if publish == "always" or change.authority.roster is not before:
                self._publish(change)

    def _record(self, entry: Entry) -> None:
        self.log.record_now(entry)
        self.done.append(entry)

    def _check_listed(self, name: str, names: Set[str]) -> None:
        if name not in names:
            if self.waiting:
                raise InputError(f"{self.home / POLICY}: there is no {name!r} in the policy in force\n  {WAITING}")
            meant = closest(name, names)
            hint = f'did you mean "{meant}"?' if meant else "for one that only an issuer knows, give --from-issuer"
            raise InputError(f"{self.home / POLICY}: there is no {name!r} under `principals`\n  {hint}")

    def _publish(self, change: Change) -> None:
        roster = change.authority.roster
        ca = certificates.certificate_pem(change.authority.ca.certificate)
        current = set(change.authority.current()) - change.granted

        announce = cache(lambda: update_file(self.home / ROSTER, roster.to_bytes()))
        copies: list[Path] = []
        announce_at = time.monotonic() + _HEAD_START

        def fill(folder: Folder) -> None:
            if copies and len(roster.to_bytes()) > _SHARED_ROSTER:
                share_file(copies[0], folder.path / ROSTER)
            else:
                update_file(folder.path / ROSTER, roster.to_bytes())
            copies.append(folder.path / ROSTER)
            if not folder.ca.exists():
                write_file(folder.ca, ca)
            if change.files and folder.name != AUTHORITY:
                copy_policy(change.files, folder.path)

        def issue(folder: Folder) -> None:
            if time.monotonic() >= announce_at:
                announce()
            if folder.name in current and not folder.has_current_grant(roster):
                write_file(folder.grant_file, change.grant(folder.name), private=True)
            if tls := change.to_certify.get(folder.name):
                write_file(folder.cert, change.certificate(folder.name, tls))
                folder.finish_renewal()

        try:
            self._each_folder(roster, issue)
        finally:
            announce()
            if not (self.home / CA).exists():
                write_file(self.home / CA, ca)
            self._each_folder(roster, fill)

    def _each_folder(self, roster: Roster, work: Callable[[Folder], None]) -> None:
        """Work on every folder that is here. One that fails does not hold up the others."""
        failures = []
        for name in roster.names:
            if (folder := Folder.within(self.home, name)).path.is_dir():
                try:
                    work(folder)
                except (OSError, PartsealError) as error:
                    failures.append(f"{folder.path}: {error.strerror}" if isinstance(error, OSError) else str(error))
        if failures:
            raise Undelivered([*dict.fromkeys(failures)])
