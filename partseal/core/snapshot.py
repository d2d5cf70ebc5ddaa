"""What a node judges by at one moment, and between whom a message travels."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from partseal.audit.entry import Circumstances, Entry, PartRecord
from partseal.content.faces import Detector
from partseal.content.fields import ProtocolId
from partseal.content.pseudonyms import KNOWN, Pseudonyms
from partseal.content.rules import ContentRules
from partseal.crypto.sealer import Sealer
from partseal.model.errors import Denied, Refused
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.policy.language import Policy

NOBODY = Principal("", known=False)


class Snapshot(NamedTuple):
    node: str
    policy: Policy
    sealer: Sealer
    now: float
    digest: Callable[[bytes], str]  # keyed, so that the log gives nobody a way to test a guess
    check_fresh: Callable[[float], None]  # raises if the node may have missed a revocation for too long to seal
    message_life: float = 60
    peer: Principal = NOBODY  # the authenticated caller, who may be known by its token alone
    shadow: bool = False
    detect_faces: Detector | None = None
    pseudonyms: Pseudonyms | None = None  # of the sender at hand. Without them, `pseudonymise` redacts

    @property
    def content(self) -> ContentRules:
        """The rules to filter by."""
        return self.policy.content if self.pseudonyms is None else self.pseudonyms.rules(self.policy.content)

    def filters(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """A value that has a stand-in keeps it in all that its writer sends, whatever the part's own filters are."""
        return names if self.pseudonyms is None else (*names, KNOWN)

    def principal(self, name: str) -> Principal:
        """Return who `name` is, or raise Denied if it has been revoked."""
        if self.sealer.keyring.roster.is_revoked(name):
            raise Denied("principal.revoked", "a principal on the path has been revoked")
        return self.peer if name == self.peer.name else self.policy.principal(name)

    def check_speaker(self, signer: str, principal: Principal, position: int | None = None) -> None:
        if signer != principal.name and not self.principal(signer).may_speak_for(principal):
            raise Denied("sender.not-spoken-for", "a node signed for a peer without `speaks-for`", part=position)

    def fit_for_log(self, chosen: str | None) -> str | None:
        """Return a caller's id or purpose without anything that a filter or a detector is there to find."""
        if not chosen:
            return None
        try:
            value, blocked, _ = self.policy.content.scrub(ProtocolId(chosen), tuple(self.policy.filters))
            detected = blocked or self.policy.content.facts(Part("text", value), opens=False).detected
            return None if detected else str(value)
        except Refused:
            return None


class Leg(NamedTuple):
    """One direction of a call. On the way back the sender is the agent, and the ids are still the request's."""

    sender: Principal = NOBODY
    recipient: Principal = NOBODY
    nodes: tuple[Principal, ...] = ()  # between them so far, this one included unless it is either of them
    direction: str = "request"
    operation: str = "unknown"
    message_id: str | None = None
    task_id: str | None = None
    purpose: str | None = None
    patient_digest: str | None = None
    context: str | None = None  # the agent's, in which it reads or emits this
    derives_from: tuple[str, ...] = ()  # the audit ids of the latest reads there
    instead_of: str | None = None  # the service that was called, if it might not read and the recipient stands in
    circumstances: Circumstances = Circumstances()

    def noting(self, **circumstances: Any) -> "Leg":
        return self._replace(circumstances=self.circumstances._replace(**circumstances))

    def back(self, direction: str = "reply") -> "Leg":
        return Leg(self.recipient, self.sender, self.nodes[::-1], direction, *self[4:])

    def entry(
        self,
        snapshot: Snapshot,
        event: str,
        parts: tuple[PartRecord, ...] = (),
        rules: tuple[str, ...] = (),
        *,
        refused: bool = False,
        next_node: str | None = None,
        detail: Mapping[str, str | int | bool] | None = None,
    ) -> Entry:
        """Return an audit entry. `rules` without `refused` are those that shadow mode let pass."""
        if self.instead_of is not None:
            detail = {**(detail or {}), "instead_of": self.instead_of}
        message_id, task_id, purpose = self.message_id, self.task_id, self.purpose
        if refused or snapshot.shadow:
            # These may have passed no filter, or be the very reason for the denial.
            message_id, task_id, purpose = map(snapshot.fit_for_log, (message_id, task_id, purpose))
            parts = tuple(each._replace(first_message_id=snapshot.fit_for_log(each.first_message_id)) for each in parts)
        return Entry(
            event=event,
            decision="deny" if rules else "allow",
            message_id=message_id,
            task_id=task_id,
            direction=self.direction,
            operation=self.operation,
            origin=self.sender.name or None,
            peer=snapshot.peer.name,
            recipient=self.recipient.name or None,
            next=next_node,
            purpose=purpose,
            rules=rules,
            policy=snapshot.policy.digest,
            parts=parts,
            patient_digest=self.patient_digest,
            shadow=bool(rules) and not refused,
            detail=detail,
            context=self.context,
            derives_from=self.derives_from,
            circumstances=self.circumstances,
        )
