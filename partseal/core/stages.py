"""The stages that a message passes. Each is immutable, and only the core makes one, from the stage before."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from partseal.content.regions import Patch
from partseal.content.video_regions import Scene
from partseal.core.derivation import Derivation
from partseal.core.message import Message, Role
from partseal.core.snapshot import Leg, Snapshot
from partseal.crypto.envelope import Envelope
from partseal.crypto.manifest import Entry
from partseal.crypto.permits import Permit
from partseal.model.errors import Denied
from partseal.model.label import Decision, Facts, Label, PartPath, Transform
from partseal.model.part import Json, Part
from partseal.model.principal import Principal

Fate: TypeAlias = Literal["plain", "sealed", "job", "echo", "notice", "refused"]


class LabelledItem(NamedTuple):
    """One item with its label. It has `part`, or `envelope`, or both, or only a `notice` or an `echo_of`."""

    position: int  # in its message. A transformer's outputs share their input's
    origin: Principal
    role: Role = "content"
    label: Label = Label()
    facts: Facts = Facts("")
    size: int = 0  # of a chunk: with those before it
    purpose: str | None = None
    part: Part | None = None  # the filtered plaintext, if this node has seen it
    envelope: Envelope | None = None
    given: Part | None = None  # as a plain peer gave it, after the filters
    notice: str | None = None  # the rule for which it is withheld
    objection: Denied | None = None  # a denial that is not the engine's
    blocked: bool = False
    redactions: int = 0
    urgency: str | None = None
    run: Hashable = None
    message_id: str | None = None  # in a list of tasks, which answers no one message: that of its own task
    is_echo: bool = False  # it repeats something delivered, so a denial makes it a notice and never a refusal
    homeward: bool = False  # an echo on its way back to its own origin
    echo_of: Sent | None = None  # the item of this call's request that it repeats exactly
    release: tuple[str, float] | None = None  # the release that lifted its taints, and the bits that it counts for
    permit: Permit | None = None
    patches: tuple[Patch, ...] = ()  # protected regions that were cut out here
    attachments: tuple[Envelope, ...] = ()  # protected regions, sealed
    region_kinds: tuple[str, ...] = ()  # the kinds of protected region that all of it counts as
    scene: Scene | None = None  # for a chunk with protected regions: what is followed from the chunks before it


class Sent(NamedTuple):
    """An item of this call's request, kept so that its echo can be known."""

    item: LabelledItem
    delivered: Part | None  # as the agent got it, if that was here
    echo: Part | None  # what an echo shows the sender: never more than the sender itself gave
    digest: str | None = None  # of `delivered`, if it has been worked out


class Job(NamedTuple):
    transformer: Principal
    transform: Transform
    parameters: Mapping[str, Json] | None = None


class Course(NamedTuple):
    """Where one item goes, if that is not simply along its message's leg."""

    nodes: tuple[Principal, ...] | None = None
    job: Job | None = None
    objection: Denied | None = None  # why it has no path


class DecidedItem(NamedTuple):
    item: LabelledItem
    decision: Decision
    path: PartPath
    fate: Fate
    digest: str | None = None  # keyed, of plaintext that is about to leave


@dataclass(frozen=True, slots=True, repr=False)
class Labelled:
    message: Message
    items: Sequence[LabelledItem]
    objection: Denied | None = None  # to the message as a whole
    # Between nodes, asides with one label share an envelope. This gives each aside's position among the entries.
    bundles: Sequence[int] | None = None
    continues: bool = False  # the node before said that it only continues runs that are on record
    derivation: Derivation = Derivation()  # noqa: RUF009


@dataclass(frozen=True, slots=True, repr=False)
class Decided:
    labelled: Labelled
    snapshot: Snapshot
    leg: Leg
    items: Sequence[DecidedItem]
    denial: Denied | None  # refuses the whole message
    shadowed: tuple[str, ...] = ()  # the rules that would have, but for shadow mode
    issued: Sequence[Permit] = ()  # permits that were signed here

    @property
    def urgent(self) -> bool:
        return any("urgent" in each.decision.obligations for each in self.items)


@dataclass(frozen=True, slots=True, repr=False)
class Recorded:
    decided: Decided
    audit_id: str
    continues: bool = False  # an earlier entry of its stream covers it


@dataclass(frozen=True, slots=True, repr=False)
class Cleared:
    """What may leave. For an agent or a plain peer it has `parts`, and for the next node `envelopes`."""

    message: Message
    audit_id: str
    parts: Sequence[Sequence[Part]] = ()  # for each of the message's items, what takes its place
    envelopes: Mapping[int, tuple[Envelope, ...]] = field(default_factory=dict)
    entries: tuple[Entry, ...] = ()  # for a new manifest
    withheld: tuple[tuple[int, str], ...] = ()  # the envelopes that this node took out, each with its rule
    permits: Mapping[int, Permit] = field(default_factory=dict)
    bundles: Sequence[int] | None = None
    continues: bool = False
    sent: Sequence[Sent] = ()
    read: Sequence[tuple[Label, Principal]] = ()  # the label and origin of all that the recipient gets to read
    no_store: bool = False  # the recipient must be told to keep no copy
