"""What a node says about one thing that it did. No field may hold content."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from partseal.model.errors import Cause
from partseal.model.label import Label


class PartRecord(NamedTuple):
    index: int  # type: ignore[assignment]
    outcome: str  # readable, sealed, transform, denied, withheld or echo
    label: Label
    types: tuple[str, ...]
    rules: tuple[str, ...] = ()
    size: int = 0
    origin: str | None = None
    part_id: str | None = None  # the envelope's id, in hex
    first_message_id: str | None = None  # the message that the part was made for
    digest: str | None = None  # keyed: from AuditLog.digest
    opened: bool = False  # plaintext was released to the recipient here
    redactions: int = 0
    why: tuple[Cause, ...] = ()


class Circumstances(NamedTuple):
    """What is so of only some calls. Each that is set is stored as a field of the entry."""

    on_behalf_of: str | None = None  # the person for whom the caller acts: its token's `sub`
    acted_by: str | None = None  # and the token's `act`
    tool: str | None = None
    destinations: tuple[str, ...] = ()  # those whom that tool is told to pass it on to
    own_session: bool = False  # the agent calls of its own accord, and not while it serves a call
    patient_unstated: bool = False  # the agent's call names no patient, so the entry has its context's latest, if any


class Entry(NamedTuple):
    """The log adds the time, the node and an audit id."""

    event: str
    decision: Literal["allow", "deny"]
    message_id: str | None = None  # a reply, stream event or fetch carries the id of the request's message
    task_id: str | None = None
    direction: str | None = None  # request, reply or push
    operation: str | None = None
    origin: str | None = None
    peer: str | None = None
    recipient: str | None = None
    next: str | None = None  # the partseal node that it was handed to, which should have an entry too
    purpose: str | None = None
    rules: tuple[str, ...] = ()
    policy: str | None = None
    parts: tuple[PartRecord, ...] = ()
    patient_id: str | None = None  # only its keyed digest is stored
    shadow: bool = False  # denied, but let through
    detail: Mapping[str, str | int | bool] | None = None
    patient_digest: str | None = None  # from AuditLog.patient_digest, where the id itself is no longer at hand
    # The agent's context or own session in which it read or emitted this, as an opaque id. An unlinked call is in
    # several: up to 64 ids joined by spaces, or `*` for all of the agent's.
    context: str | None = None
    # Audit ids in this log: the reads behind what is let out, or for a read, the earlier reads that it replaces.
    derives_from: tuple[str, ...] = ()
    circumstances: Circumstances = Circumstances()

    def __repr__(self) -> str:
        # Tracebacks print this, so it leaves out the patient's id.
        return f"<{self.event} entry: {self.decision}>"
