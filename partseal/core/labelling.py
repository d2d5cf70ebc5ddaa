"""Label one item, from its bytes or from its signed statement. A label that it carries is only a claim."""

from collections.abc import Iterable, Mapping
from functools import partial, reduce

from partseal.content.claims import with_stated
from partseal.content.rules import Filtered
from partseal.content.sniffing import is_textual, media_matches
from partseal.core.message import Item, Role
from partseal.core.snapshot import Snapshot
from partseal.core.stages import LabelledItem
from partseal.core.steps import Steps, decision_on, label_for
from partseal.crypto.envelope import Envelope, attach
from partseal.model.errors import Denied, Malformed
from partseal.model.formula import fold
from partseal.model.label import ASIDE, REFERENCE, UNSTATED, Facts, Label, PartPath, Transform
from partseal.model.part import SEALED_MEDIA_TYPE, Json, Part
from partseal.model.principal import Principal
from partseal.policy.following import output_claim, taints_of


def label_part(
    snapshot: Snapshot,
    position: int,
    item: Item,
    sender: Principal,
    purpose: str | None,
    claims: tuple[Label, ...] = (),
    earlier: LabelledItem | None = None,
    maker: Principal | None = None,
) -> Steps[LabelledItem]:
    """Label content from a plain peer or an agent. It is not yet filtered.

    `earlier` is the chunk that it continues. `maker` is whom `match.from` asks about, if that is not the sender.
    """
    part = item.part
    if item.known is not None:
        facts = Facts(REFERENCE, claims=(*item.known, *claims))
        return LabelledItem(position, sender, "content", (yield from label_for(facts)), facts, 0, purpose, part)
    if (envelope := _carried_envelope(part)) is not None:
        snapshot.sealer.verify(envelope)
        if sender.name not in envelope.holders or envelope.statement.facts.stated == ASIDE:
            raise Denied("part.not-yours", "only a recipient of a signed part may pass it on")
        return (yield from label_envelope(snapshot, position, envelope, item.marks))._replace(given=part)

    def in_place(found: Facts) -> Facts:
        found = with_marks(found, item.marks)
        found = found if earlier is None else join_facts(earlier.facts, earlier.label, found)
        return snapshot.policy.with_origin(found, maker or sender, item.tool)

    facts = snapshot.policy.content.facts(part, (*claims, *(item.repeats or ())), in_place=in_place)
    if facts.stated in (ASIDE, REFERENCE):
        raise Malformed("part.malformed", "this media type is partseal's own")
    facts, size = in_place(facts), len(part.as_bytes()) + (0 if earlier is None else earlier.size)
    stated = (part.metadata or {}).get("urgency")
    urgency = "high" if isinstance(stated, str) and fold(stated.strip()) == "high" else None
    label = yield from label_for(facts)
    found = LabelledItem(position, sender, "content", label, facts, size, purpose, part, given=part, urgency=urgency)
    try:
        if earlier is not None:
            snapshot.policy.content.check_chunk(part, earlier.facts.types, label.filters, facts)
    except Denied as unreadable:
        return found._replace(objection=unreadable)
    return found


def filtered(snapshot: Snapshot, item: LabelledItem, names: tuple[str, ...]) -> LabelledItem:
    """Return the item after the filters of these declarations."""
    has_known_values = snapshot.pseudonyms is not None and snapshot.pseudonyms.originals
    if item.part is None or not (names or has_known_values) or item.facts.stated == REFERENCE:
        return item
    policy = snapshot.policy
    try:
        part, blocked, redactions = (
            policy.content.filter(item.part, names)
            if snapshot.pseudonyms is None
            else _pseudonymised(snapshot, item, names)
        )
    except Denied as unreadable:
        if item.label.undeclared:
            return item  # It is denied for that, which is what its sender must mend first.
        return item._replace(objection=Denied(unreadable.rule, unreadable.reason))
    if not policy.categories.issuperset(item.facts.categories):
        # Categories travel outside the seal, so those that are the sender's own words are filtered too.
        unknown = {*item.facts.categories} - policy.categories
        scrubbed = {snapshot.content.scrub(each, snapshot.filters(names)).value for each in unknown}
        kept = scrubbed | policy.categories.intersection(item.facts.categories)
        item = item._replace(facts=item.facts._replace(categories=tuple(sorted(kept))))
    if part is item.part and not blocked:
        return item
    return item._replace(
        part=part, given=part, blocked=item.blocked or blocked, redactions=item.redactions + redactions
    )


def _pseudonymised(snapshot: Snapshot, item: LabelledItem, names: tuple[str, ...]) -> Filtered:
    part, content = item.part, snapshot.content
    assert part is not None and snapshot.pseudonyms is not None
    if part.kind != "raw" or all(map(is_textual, item.facts.types)):
        found = content.filter(part, snapshot.filters(names))
    else:
        # Bytes that are not text hold any short value by chance, so known ones are looked for only around them.
        part, blocked, count = content.filter(part, names)
        around = content.filter(part._replace(content=b""), snapshot.filters(()))
        part = around.part._replace(content=part.content) if around.redactions else part
        found = Filtered(part, blocked or around.blocked, count + around.redactions)
    follows = partial(taints_of, snapshot.policy, item.label, item.origin, item.origin)
    snapshot.pseudonyms.came_from(lambda: tuple(taint.text for taint in follows()))
    return found


def label_envelope(
    snapshot: Snapshot, position: int, envelope: Envelope, marks: Iterable[Mapping[str, Json]] = ()
) -> Steps[LabelledItem]:
    """Label an item whose signatures hold, from its statement alone."""
    statement = envelope.statement
    maker = origin = snapshot.principal(statement.origin)
    claims: tuple[Label, ...] = (statement.label,)
    if statement.receipt is None:
        snapshot.check_speaker(statement.signer, origin, position)
    else:
        inherited, release = yield from _check_job(snapshot, position, envelope, origin)
        claims, maker = (*claims, inherited), snapshot.principal(statement.signer) if release else origin
    for handover in envelope.handovers:
        snapshot.check_speaker(handover.signer, snapshot.principal(handover.holder), position)
    facts = snapshot.policy.with_origin(statement.facts, maker)
    label = yield from label_for(with_marks(facts._replace(claims=claims), marks))
    objection = None
    if not _sealed_enough(envelope, label):
        objection = Denied("label.lowered", "the part is sealed more weakly than the policy asks", part=position)
    elif label.filters and not statement.filtered and envelope.sealed:
        objection = Denied("part.unfiltered", "the part was sealed without being filtered", part=position)
    if objection is not None and not snapshot.shadow:
        raise objection
    role: Role = "aside" if statement.facts.stated == ASIDE else "content"
    return LabelledItem(
        *(position, origin, role, label, facts, statement.size, statement.purpose),
        envelope=envelope,
        objection=objection,
        urgency=statement.urgency,
        attachments=envelope.attachments,
    )


def with_marks(facts: Facts, marks: Iterable[Mapping[str, Json]]) -> Facts:
    """Add what the metadata around an item says of it. Raise Malformed if that cannot be read."""
    return reduce(with_stated, marks, facts)


def join_facts(known: Facts, label: Label, found: Facts) -> Facts:
    """Return what was found, with what was known before. A file's later chunks no longer show its type."""
    stated = known.stated if found.stated == UNSTATED else found.stated
    types = {*known.sniffed, *found.sniffed}
    if known.stated not in (stated, UNSTATED):
        types.add(known.stated)
    return known._replace(
        stated=stated,
        sniffed=tuple(sorted(types)),
        categories=tuple(sorted({*known.categories, *found.categories})),
        detected=tuple(sorted({*known.detected, *found.detected})),
        claims=(*found.claims, label),
    )


def _carried_envelope(part: Part) -> Envelope | None:
    if part.kind == "raw" and part.media_type and part.media_type.lower() == SEALED_MEDIA_TYPE:
        return Envelope.from_bytes(part.content)
    if part.metadata and isinstance(ours := part.metadata.get("partseal"), dict) and "proof" in ours:
        if not isinstance(ours["proof"], str):
            raise Malformed("part.malformed", "metadata.partseal.proof must be a string")
        rest = {key: value for key, value in part.metadata.items() if key != "partseal"}
        return attach(ours["proof"], part._replace(metadata=rest or None))
    return None


def _sealed_enough(envelope: Envelope, label: Label) -> bool:
    if label.sealed and not envelope.sealed:
        return False
    if label.end_to_end and envelope.end_to_end not in envelope.statement.to:
        return False
    needed, used = label.seal_to, envelope.formula
    return needed is None or needed == used or (used is not None and {*needed.conjuncts()} <= {*used.conjuncts()})


def _check_job(
    snapshot: Snapshot, position: int, output: Envelope, origin: Principal
) -> Steps[tuple[Label, str | None]]:
    """Judge again the job that made a transformer's output, under this node's own policy. Return its `output_claim`."""
    statement = output.statement
    assert statement.receipt is not None
    source, permit = statement.receipt.input, statement.receipt.permit
    snapshot.check_speaker(source.signer, origin, position)
    label = yield from label_for(snapshot.policy.with_origin(source.facts._replace(claims=(source.label,)), origin))
    job = Transform(permit.operation, statement.facts.types)
    path = PartPath(origin, (), snapshot.principal(statement.signer), source.purpose, transform=job)
    decision = yield from decision_on(label, path, source.size, took=source.facts.types)
    if decision.outcome != "transform" or not all(
        any(media_matches(allowed, each) for allowed in permit.produces) for each in job.produces
    ):
        raise Denied("transform.not-permitted", "the policy does not allow the job that made this part", part=position)
    return output_claim(snapshot.policy, source.label, statement.signer)
