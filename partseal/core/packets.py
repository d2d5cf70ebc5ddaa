"""From a verified packet to `Labelled`. Nothing is opened: each item is labelled from its signed statement."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from partseal.core.asides import check_ids
from partseal.core.echoes import History
from partseal.core.labelling import label_envelope
from partseal.core.message import Message, Role
from partseal.core.snapshot import Snapshot
from partseal.core.stages import Labelled, LabelledItem, Sent
from partseal.core.steps import Steps
from partseal.crypto.packet import Packet
from partseal.model.errors import Denied

# A notice becomes a text that no filter has seen, so it may hold only the name of a rule.
_RULE = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


class Outline(NamedTuple):
    """All that a routing node reads of a message. In a packet's skeleton it stands before the codec's own bytes."""

    protocol: str = "a2a"
    operation: str = "unknown"
    parts: int = 0  # how many of the manifest's entries are content. The rest are asides
    bundles: tuple[int, ...] = ()  # for each aside, its entry
    streams: bool = False
    task: str | None = None
    patient: str | None = None  # a hash of the id, from which each node makes its own digest
    continues: bool = False  # an event that only continues runs which are on record
    listing: bool = False
    refusal: tuple[int, str] | None = None  # the status and body of the refusal that ends a stream


def label_packet(
    snapshot: Snapshot, packet: Packet, outline: Outline, sent: Mapping[int, Sent] | None = None
) -> Steps[Labelled]:
    """Label what a packet carries.

    `sent` holds the request's items, at the node that it began from. Only there can a reply's echoes be filled in.
    """
    manifest, parts, bundles = packet.manifest, outline.parts, outline.bundles
    sender = snapshot.principal(manifest.sender)
    withheld = {position: rule for hop in packet.hops for position, rule in hop.withheld}
    items = []
    for position, entry in enumerate(manifest.entries):
        role: Role = "content" if position < parts else "aside"
        if (rule := entry.notice or withheld.get(position)) is not None:
            rule = rule if _RULE.fullmatch(rule) else "part.withheld"
            items.append(LabelledItem(position, sender, role, notice=rule))
        elif entry.echo is not None and sent is not None:
            if entry.echo not in sent or (sent[entry.echo].item.role == "content") != (role == "content"):
                raise mismatch("a reply repeats a part that was never sent")
            items.append(History.echo(position, sent[entry.echo], snapshot.principal(manifest.recipient)))
        for envelope in packet.envelopes.get(position, ()):
            item = yield from label_envelope(snapshot, position, envelope)
            _check_custody(item, packet)
            if item.role != role:
                raise mismatch("a part stands in an aside's place, or an aside in a part's")
            permit = packet.permits.get(position) if manifest.kind == "request" and role == "content" else None
            items.append(item if permit is None else item._replace(permit=permit))
    if not 0 <= parts <= len(manifest.entries) or {*bundles} != {*range(parts, len(manifest.entries))}:
        raise mismatch("the message is not the one that its manifest describes")
    return Labelled(Message(None, listing=outline.listing), items, None, bundles, outline.continues)


def with_message(snapshot: Snapshot, labelled: Labelled, message: Message, outline: Outline) -> Steps[Labelled]:
    """At a packet's last node: join its items to the message that the codec made of its skeleton."""
    roles = [item.role == "content" for item in message.items]
    if roles != [True] * outline.parts + [False] * len(outline.bundles):
        raise mismatch("the message is not the one that its manifest describes")
    objection = yield from check_ids(snapshot, message.ids, labelled.items)
    return replace(labelled, message=message, objection=objection)


def gather(snapshot: Snapshot, lead: Labelled, pieces: Sequence[Labelled], packet: Packet) -> Labelled:
    """Put a split message together. After a node failed, a piece may have come by two paths: the first counts."""
    items: list[LabelledItem] = []
    for piece in (lead, *pieces):
        known = {item.position for item in items}
        items += (item for item in piece.items if item.position not in known)
    for position in sorted({*range(len(packet.manifest.entries))} - {item.position for item in items}):
        if not snapshot.policy.withhold_missing:
            raise Denied("part.missing", "a part of this split message did not arrive in time", part=position)
        items.append(LabelledItem(position, snapshot.principal(packet.manifest.sender), notice="part.missing"))
    return replace(lead, items=sorted(items, key=lambda item: item.position))


def as_frame(labelled: Labelled, size: int) -> Labelled:
    """Return a packet whose one part now holds a later frame, of this size."""
    first, *others = labelled.items
    if first.role != "content" or any(each.role == "content" for each in others):
        raise Denied("reply.mismatch", "the frame continues no part that this node has")
    return replace(labelled, items=[first._replace(size=size), *others], continues=True)


def mismatch(reason: str) -> Denied:
    return Denied("manifest.mismatch", reason)


def _check_custody(item: LabelledItem, packet: Packet) -> None:
    """Only a part's origin, or a recipient that it was addressed to, may put it into a message."""
    envelope, manifest = item.envelope, packet.manifest
    assert envelope is not None
    statement = envelope.statement
    answers_a_job = statement.receipt is not None and manifest.kind == "reply" and statement.signer == manifest.sender
    if not (envelope.last_sender == manifest.sender or answers_a_job) or manifest.recipient not in envelope.holders:
        raise Denied("part.not-yours", "only a recipient of a signed part may pass it on", part=item.position)
    if manifest.kind == "request" and not envelope.handovers and statement.message_id != manifest.message_id:
        raise Denied("manifest.mismatch", "the part was signed for another message", part=item.position)
