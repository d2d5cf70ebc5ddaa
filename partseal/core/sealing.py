"""Put items into signed envelopes, sealed where their decision obliges it, and sign the permits for jobs."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from partseal.content.regions import Patch
from partseal.core.regions import cut_regions
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import DecidedItem, Job, LabelledItem
from partseal.crypto.envelope import Envelope
from partseal.crypto.permits import Permit, issue_permit
from partseal.crypto.statement import Receipt, Statement
from partseal.model.errors import Denied
from partseal.model.formula import Formula, all_of
from partseal.model.label import Decision, Label
from partseal.model.part import Part


class Audience(NamedTuple):
    """The recipients of one message, whose calls share its envelopes so that each part is sealed once."""

    names: tuple[str, ...]
    sealed: dict[int, LabelledItem]
    sealing: AbstractAsyncContextManager[object]  # the driver holds it while it seals


def enclose(snapshot: Snapshot, leg: Leg, decided: DecidedItem, audience: Audience | None) -> LabelledItem:
    """Return the item with the envelope in which the leg's sender hands it to the recipient."""
    item, decision, to = decided.item, decided.decision, (leg.recipient.name,)
    if item.envelope is not None:
        if item.given is None or item.part is not None or item.envelope.holders == to:
            return item
        return item._replace(envelope=snapshot.sealer.hand_over(item.envelope, leg.sender.name, to))
    message_id = item.message_id or leg.message_id or ""
    if audience is None or item.label.end_to_end:
        return seal(snapshot, item, decision, to, message_id)
    if item.position not in audience.sealed:
        audience.sealed[item.position] = seal(snapshot, item, decision, audience.names, message_id)
    return audience.sealed[item.position]


def seal(
    snapshot: Snapshot,
    item: LabelledItem,
    decision: Decision,
    to: tuple[str, ...],
    message_id: str,
    receipt: Receipt | None = None,
    *,
    private: bool = False,
) -> LabelledItem:
    """`private` adds the recipient's own key to whatever the label asks of a reader."""
    label, sealed = item.label, "seal" in decision.obligations
    if sealed or private:
        snapshot.check_fresh(snapshot.now)
    if item.role == "content":
        item = cut_regions(snapshot, item, decision)
    assert item.part is not None
    facts, is_filtered = item.facts._replace(claims=()), "filter" in decision.obligations
    statement = Statement(
        *(item.origin.name, snapshot.node, message_id, to, item.purpose, facts, label, is_filtered),
        urgency=item.urgency,
        region_kinds=item.region_kinds,
        receipt=receipt,
    )
    addressee = to[0] if private or label.end_to_end else None
    attachments = item.attachments or tuple(_seal_patch(snapshot, each, statement, addressee) for each in item.patches)
    formula = label.seal_to if sealed else None
    if item.region_kinds:
        formula = _readers_of(snapshot, item.region_kinds, label)
    envelope = snapshot.sealer.seal(
        item.part, statement, formula=formula, end_to_end=addressee, attachments=attachments
    )
    return item._replace(envelope=envelope, attachments=attachments)


def bundle_asides(
    snapshot: Snapshot, leg: Leg, items: Sequence[DecidedItem], *, private: bool
) -> tuple[list[DecidedItem], list[int]]:
    """Give asides with one label one envelope. Return the packet's items, and the position of each aside's among them.

    Beside anything sealed, an aside is sealed to the recipient's own key as well. No third party can open it then,
    whatever parts it may read.
    """
    entries = [each for each in items if each.item.role == "content"]
    first = len({each.item.position for each in entries})
    groups: dict[object, list[DecidedItem]] = {}
    numbers: dict[object, int] = {}
    bundles = []
    for each in items[len(entries) :]:
        item = each.item
        key = item.position if each.fate == "echo" else (item.notice, item.role, item.facts, item.label, item.purpose)
        groups.setdefault(key, []).append(each)
        bundles.append(numbers.setdefault(key, first + len(numbers)))
    beside_sealed = any(each.item.label.sealed for each in entries)
    member = snapshot.sealer.keyring.roster.members.get(leg.recipient.name)
    # A reply to a plain peer ends at a node that does not have that peer's key.
    has_key = private or (leg.direction == "request" and member is not None and bool(member.signing))
    for position, group in enumerate(groups.values(), first):
        item, decision, path, fate, _ = group[0]
        item = item._replace(position=position, redactions=sum(each.item.redactions for each in group))
        secret = private or beside_sealed or item.label.sealed
        if fate == "sealed" and secret and not has_key:
            item, fate = item._replace(notice="part.sealed"), "notice"
        elif fate == "sealed":
            values = [each.item.part.content for each in group if each.item.part is not None]
            item = item._replace(part=Part("data", values), size=sum(each.item.size for each in group))
            item = seal(snapshot, item, decision, (leg.recipient.name,), leg.message_id or "", private=secret)
        entries.append(DecidedItem(item, decision, path, fate))
    return entries, bundles


def permit_for(snapshot: Snapshot, leg: Leg, item: LabelledItem, job: Job) -> Permit:
    if item.part is None or item.envelope is None:
        raise Denied("transform.not-permitted", "only the edge that sealed a part can permit a job on it")
    rules = snapshot.policy.transformers[job.transformer.name]
    return issue_permit(
        snapshot.sealer,
        item.envelope,
        transformer=job.transformer.name,
        operation=job.transform.operation,
        parameters=job.parameters or {},
        produces=job.transform.produces or rules.produces or item.facts.types,
        max_size=rules.max_output,
        recipient=(leg.sender if job.transformer.name == leg.recipient.name else leg.recipient).name,
        expires=int(snapshot.now + snapshot.message_life),
    )


def _seal_patch(snapshot: Snapshot, patch: Patch, of: Statement, addressee: str | None) -> Envelope:
    formula = _readers_of(snapshot, patch.kinds, of.label)
    statement = of._replace(region_kinds=patch.kinds, receipt=None)
    return snapshot.sealer.seal(Part("raw", patch.data), statement, formula=formula, end_to_end=addressee)


def _readers_of(snapshot: Snapshot, kinds: Sequence[str], label: Label) -> Formula:
    """A protected region is sealed to those who may read both the picture and every kind of region that it lies in."""
    snapshot.check_fresh(snapshot.now)
    formulas = [formula for kind, formula in label.regions if kind in kinds]
    return all_of(formulas if label.seal_to is None else [*formulas, label.seal_to])
