"""A transformer's job, at its edge: one part goes in under a permit, and what comes out keeps that part's label."""

from collections.abc import Sequence
from dataclasses import replace

from partseal.content.sniffing import canonical, sniff
from partseal.core.asides import is_ordinary
from partseal.core.clearing import NOT_PERMITTED, check_output
from partseal.core.derivation import Derivation
from partseal.core.labelling import filtered, label_part
from partseal.core.message import Item, Message
from partseal.core.recording import record_releases, records_of
from partseal.core.sealing import seal
from partseal.core.stages import Cleared, Decided, DecidedItem, Job, Labelled, LabelledItem
from partseal.core.steps import Steps, commit, decision_on
from partseal.crypto.permits import make_receipt
from partseal.model.errors import Denied, Malformed
from partseal.model.formula import fold
from partseal.model.label import PartPath, Transform
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.policy.following import output_claim

_MOST_DERIVED = 128  # bytes of parameters from an agent that has read something protected


def job_asked_for(labelled: Labelled, transformer: Principal) -> Job | None:
    """Return the job that a message to a transformer asks for. Without one, the policy denies its parts."""
    if labelled.message.job is None:
        return None
    aside = labelled.items[labelled.message.job]
    if (
        aside.part is None
        or aside.blocked
        or not is_ordinary(aside)
        or (aside.label.taints and aside.size > _MOST_DERIVED)
    ):
        raise Denied("content.blocked", "every node sees a job's parameters, so they must be short and ordinary text")
    (asked,) = aside.part.content.values()
    if not isinstance(asked, dict) or not isinstance(asked.get("op"), str):
        raise Malformed("metadata.malformed", 'transform must be an object such as {"op": "resize"}')
    return Job(transformer, Transform(fold(asked["op"].strip())), {key: asked[key] for key in asked if key != "op"})


def with_items(labelled: Labelled, items: Sequence[LabelledItem], message: Message | None = None) -> Labelled:
    """Return the message with a job's outputs in their input's place, or these items in a `message` of their own."""
    return replace(labelled, items=items) if message is None else Labelled(message, items, labelled.objection)


def label_outputs(
    decided: Decided, given: Cleared, made: Sequence[Part], read: Derivation
) -> Steps[list[LabelledItem]]:
    """Label, seal and record a job's outputs, or raise Denied unless they are what the permit allows.

    They carry all that the transformer has `read` besides their input, which no release lifts.
    """
    snapshot, source = decided.snapshot, given.sent[0].item
    permit, envelope = source.permit, source.envelope
    assert permit is not None and envelope is not None
    deleted = "retain-none" in decided.items[0].decision.obligations
    receipt, outputs = make_receipt(permit, envelope, deleted), list[DecidedItem]()
    claim, release = output_claim(snapshot.policy, source.label, snapshot.node)
    # A released output is the transformer's own, or `match.from` would label it as its input again.
    maker = snapshot.principal(snapshot.node) if release else None
    besides = read._replace(taints=tuple(each for each in read.taints if read.reads[each[:2]] != given.audit_id))
    for part in made:
        # A type's parameters would pass no filter, and count towards no size.
        bare = Item(Part(part.kind, part.content, canonical(part.media_type or "") or None))
        item = yield from label_part(
            snapshot, source.position, bare, source.origin, source.purpose, (claim, *besides.claims), maker=maker
        )
        if part.kind == "url" or item.part is None or (part.kind == "raw" and not sniff(part.content)):
            raise Denied(NOT_PERMITTED, "an output must be content of a type that can be told from its bytes")
        item = filtered(snapshot, item, item.label.filters)
        if item.objection is not None:
            raise item.objection
        check_output(permit, item.facts, item.size + sum(each.item.size for each in outputs))
        job = Transform(permit.operation, item.facts.types)
        path = PartPath(source.origin, (), snapshot.principal(snapshot.node), source.purpose, transform=job)
        decision = yield from decision_on(source.label, path, took=source.facts.types)
        if decision.outcome != "transform":
            raise Denied(NOT_PERMITTED, "the output is not of a type that the policy allows")
        if item.blocked:
            raise Denied("content.blocked", "a filter found something in the output")
        item = item._replace(
            release=(release, 0) if release else None,
            urgency=source.urgency,
            attachments=source.attachments,
            given=None,
        )
        # The output's own label may ask for more than the input's, so its obligations are those that count.
        obliged = yield from decision_on(item.label, path._replace(transform=None))
        item = seal(snapshot, item, obliged, (permit.recipient,), envelope.statement.message_id, receipt)
        # A plain sender's first node cut these out itself, so it may put them back without a key.
        outputs.append(DecidedItem(item._replace(patches=source.patches), decision, path, "sealed"))
    detail: dict[str, str | bool] = {"permit": permit.id.hex(), "operation": permit.operation, "deleted": deleted}
    audit_id = yield from commit(decided.leg.entry(snapshot, "receipt", records_of(outputs), detail=detail))
    yield from record_releases(decided, outputs, audit_id)
    return [each.item._replace(release=None) for each in outputs]
