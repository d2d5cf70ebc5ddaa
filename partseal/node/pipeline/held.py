"""A part while it is in this node's hands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from partseal.audit.entry import PartRecord
from partseal.model.label import Decision, Facts, Label, Transform
from partseal.model.part import Json, Part
from partseal.model.principal import Principal

if TYPE_CHECKING:
    from partseal.content.regions import Patch
    from partseal.crypto.envelope import Envelope
    from partseal.crypto.permits import Permit

UNDECIDED = Decision("denied", ("decision.missing",))
NO_FACTS = Facts("")
NO_LABEL = Label()


@dataclass(slots=True, eq=False, repr=False)
class Held:
    """One part, with all that this node knows of it. It has `part`, or `envelope`, or only a `notice`."""

    index: int
    origin: Principal
    purpose: str | None = None
    label: Label = NO_LABEL
    facts: Facts = NO_FACTS
    size: int = 0
    part: Part | None = None  # the filtered plaintext, when this node has seen it
    digest: str | None = None  # keyed, of what was delivered
    blocked: bool = False
    redactions: int = 0
    urgency: str | None = None
    envelope: Envelope | None = None
    notice: str | None = None  # the rule for which it is withheld
    decision: Decision = UNDECIDED
    opened: bool = False
    message_id: str | None = None  # in a list of tasks, which answers no one message: that of its own task

    given: Part | None = None  # as a plain peer gave it, after the filters
    delivered: Part | None = None  # as the agent got it
    echo: bool = False  # it repeats something delivered, so it can become a notice but never a refusal
    homeward: bool = False  # an echo on its way back to its own origin
    repeats: Held | None = None  # the part of this call's request that it equals

    nodes: tuple[Principal, ...] | None = None  # its own path, when it came in another piece of a split message
    transformer: Principal | None = None  # who is yet to do a job on it
    transform: Transform | None = None
    parameters: dict[str, Json] | None = None
    permit: Permit | None = None
    patches: tuple[Patch, ...] = ()  # protected regions, cut out here
    attachments: tuple[Envelope, ...] = ()  # protected regions, sealed

    @property
    def types(self) -> tuple[str, ...]:
        """Unlike `Facts.types`, this keeps a stated type that says nothing, since the trail shows what was said."""
        stated, sniffed = self.facts.stated, self.facts.sniffed
        return sniffed if stated in sniffed or not stated else (stated, *sniffed)

    def record(self) -> PartRecord:
        outcome: str = self.decision.outcome
        rules = self.decision.rules
        if self.notice is not None:
            outcome, rules = "withheld", (self.notice,) if self.notice not in rules else rules
        elif self.decision is UNDECIDED:
            rules = ()
        elif outcome != "denied" and (self.homeward or self.repeats is not None):
            outcome = "echo"
        envelope = self.envelope
        return PartRecord(
            self.index,
            outcome,
            self.label,
            self.types,
            rules,
            self.size,
            self.origin.name,
            envelope.id.hex() if envelope else None,
            envelope.statement.message_id if envelope else self.message_id,
            self.digest,
            self.opened,
            self.redactions,
        )
