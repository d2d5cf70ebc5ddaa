"""From `Recorded` to `Cleared`: carry out each item's fate. This is the only place where an envelope is opened."""

from collections.abc import Sequence
from functools import partial

from partseal.content.sniffing import media_matches
from partseal.core.asides import aside_facts
from partseal.core.deciding import may_withhold
from partseal.core.labelling import filtered, join_facts
from partseal.core.message import Item
from partseal.core.recording import records_of
from partseal.core.regions import with_regions
from partseal.core.stages import Cleared, Decided, DecidedItem, LabelledItem, Recorded, Sent
from partseal.core.steps import Steps, commit, decision_on, label_for
from partseal.crypto.envelope import Envelope, detach
from partseal.crypto.manifest import Entry
from partseal.crypto.permits import Permit, redeem
from partseal.model.errors import Denied, Refused
from partseal.model.label import ASIDE, Facts, Label
from partseal.model.part import SEALED_MEDIA_TYPE, Part, notice
from partseal.model.principal import Principal

NOT_PERMITTED = "transform.not-permitted"


def clear_for_node(recorded: Recorded) -> Cleared:
    """Return the envelopes that the next node may have."""
    decided = recorded.decided
    envelopes: dict[int, tuple[Envelope, ...]] = {}
    withheld = {item.position: item.notice for item, *_ in decided.items if item.notice and item.envelope}
    for item, _, _, fate, _ in decided.items:
        if fate == "sealed" and item.position not in withheld:
            assert item.envelope is not None
            envelopes[item.position] = (*envelopes.get(item.position, ()), item.envelope)
    return Cleared(
        decided.labelled.message,
        recorded.audit_id,
        envelopes=envelopes,
        entries=entries_of(decided),
        withheld=tuple(withheld.items()),
        permits={item.position: item.permit for item, *_ in decided.items if item.permit},
        bundles=decided.labelled.bundles,
        continues=recorded.continues,
    )


def entries_of(decided: Decided) -> tuple[Entry, ...]:
    """Return a new manifest's entries. They hold no content, and a split message needs them before any piece leaves."""
    entries = []
    for item, *_ in decided.items:
        if item.notice is not None:
            entries.append(Entry(notice=item.notice))
        elif item.echo_of is not None:
            entries.append(Entry(echo=item.echo_of.item.position))
        elif item.envelope is not None:
            entries.append(Entry(item.envelope.id))
    return tuple(entries)


def clear(recorded: Recorded) -> Steps[Cleared]:
    """Return what an agent or a plain peer may have in the place of each item."""
    decided = recorded.decided
    sent, read = [], dict[tuple[Label, Principal], None]()
    for each in decided.items:
        try:
            item, part = yield from _release(decided, each)
        except Refused as error:
            error.part = each.item.position if each.item.role == "content" else None
            raise
        echo = part if each.fate == "plain" and item.envelope is None else item.given
        sent.append(Sent(item, part, echo, each.digest if part is item.part else None))
        # What the recipient itself once sent is no news to it, unless it made that in another of its contexts.
        is_news = not item.homeward or item.label.taints
        if each.fate in ("plain", "job") and item.notice is None and is_news and item.facts[:2] != (ASIDE, ()):
            read[item.label, item.origin] = None
    message, bundles = decided.labelled.message, decided.labelled.bundles
    if bundles:
        sent = _unbundled(sent, message.items, bundles)
    parts: dict[int, list[Part]] = {}
    for item, delivered, *_ in sent:
        assert delivered is not None
        parts.setdefault(item.position, []).append(delivered)
    no_store = any("no-store" in each.decision.obligations for each in decided.items if each.fate != "notice")
    return Cleared(
        message,
        recorded.audit_id,
        [*parts.values()],
        continues=recorded.continues,
        sent=sent,
        read=[*read],
        no_store=no_store,
    )


def check_output(permit: Permit, facts: Facts, size: int) -> None:
    """Raise Denied unless a transformer's output, as found from its own bytes, is what the permit allows."""
    if not all(any(media_matches(allowed, each) for allowed in permit.produces) for each in facts.types):
        raise Denied(NOT_PERMITTED, "the output is not of a type that the permit allows")
    if size > permit.max_size:
        raise Denied(NOT_PERMITTED, "the output is larger than the permit allows")


def _release(decided: Decided, each: DecidedItem) -> Steps[tuple[LabelledItem, Part]]:
    snapshot = decided.snapshot
    item, decision, _, fate, _ = each
    if fate == "echo" and item.echo_of is not None and item.echo_of.echo is not None:
        return item, item.echo_of.echo
    if fate == "sealed" and item.envelope is not None:
        return item, Part("raw", item.envelope.to_bytes(), SEALED_MEDIA_TYPE)
    if fate == "plain" and item.part is not None:
        return item, with_regions(snapshot, item, decision, item.part)
    if fate not in ("plain", "job") or (envelope := item.envelope) is None:
        return item, notice(item.notice or "part.withheld")

    if fate == "job":
        assert item.permit is not None
        opened = redeem(snapshot.sealer, item.permit, envelope, snapshot.now)
    else:
        opened = snapshot.sealer.open(envelope)
    item, denial = yield from _inspect(decided, each, opened)
    assert item.part is not None
    if denial is not None:
        lets_through = snapshot.shadow and fate != "job"
        withholds = fate != "job" and denial.rule != "label.lowered" and may_withhold(snapshot, decided.labelled, item)
        denied = decision._replace(outcome="denied", rules=denial.rules)
        if not (lets_through or withholds or item.role != "content"):
            (record,) = records_of([each._replace(item=item, decision=denied)], snapshot)
            denial.why = record.why
            raise denial
        # The record says that it was released, so a second entry has to say what was found since.
        item = item if lets_through else item._replace(notice=denial.rule)
        (record,) = records_of([each._replace(item=item, decision=denied)], snapshot)
        parts = (record._replace(opened=False),)
        yield from commit(decided.leg.entry(snapshot, "decision", parts, denial.rules, refused=not lets_through))
        if not lets_through:
            return item, notice(denial.rule)
    part = item.part
    assert part is not None
    if fate == "job":
        if (part.metadata or {}).get("regions") and not item.attachments:
            raise Denied(NOT_PERMITTED, "the part declares protected regions that were not cut out")
        # A job needs the content and its type, and nothing else that came with it.
        return item, Part(part.kind, part.content, part.media_type)
    if "sign" in decision.obligations and not envelope.sealed and part is opened and item.role == "content":
        part = part._replace(metadata={**(part.metadata or {}), "partseal": {"proof": detach(envelope)}})
    return item._replace(given=each.item.given), with_regions(snapshot, item, decision, part)


def _inspect(decided: Decided, each: DecidedItem, part: Part) -> Steps[tuple[LabelledItem, Denied | None]]:
    """Sniff, label and filter what was just opened, since nobody on the way could."""
    snapshot, item = decided.snapshot, each.item
    assert item.envelope is not None
    statement = item.envelope.statement
    if item.role != "content" and not item.facts.sniffed:
        # `_unbundled` lets these stand only in the places of credentials.
        return item._replace(part=part), None
    in_place = partial(join_facts, item.facts, item.label)
    content = snapshot.policy.content
    facts = in_place(
        content.facts(part, in_place=in_place) if item.role == "content" else aside_facts(snapshot, Item(part))
    )
    if statement.receipt is not None:
        # The transformer's edge may be the transformer's own.
        check_output(statement.receipt.permit, facts, len(part.as_bytes()))
    label = yield from label_for(facts)
    inspected = filtered(snapshot, item._replace(part=part, facts=facts, label=label), label.filters)
    assert inspected.part is not None
    inspected = inspected._replace(size=max(item.size, len(inspected.part.as_bytes())), given=item.given)
    if inspected.objection is not item.objection:
        return inspected, inspected.objection
    if item.objection is None and _asks_more(label, statement.label):
        return inspected, Denied("label.lowered", "the part needs more than its label says")
    if label != item.label or inspected.blocked or inspected.size > item.size:
        took = facts.types if each.fate == "job" else ()
        decision = yield from decision_on(label, each.path, inspected.size, inspected.blocked, took)
        if decision.outcome != each.decision.outcome or decision.rules != each.decision.rules:
            return inspected, Denied(*decision.rules[:1] or ("reader.not-allowed",), rules=decision.rules)
    return inspected, None


def _asks_more(joined: Label, carried: Label) -> bool:
    # `seal_to` says all that `every_reader` asks, and without the clearances that a higher one implies.
    ignored = ("declarations", "undeclared", "filters", "emergency", "security", "every_reader")
    same = {name: getattr(carried, name) for name in ignored}
    return joined != carried and joined._replace(**same) != carried


def _unbundled(sent: Sequence[Sent], items: Sequence[Item], bundles: Sequence[int]) -> list[Sent]:
    """Give each aside its own value, out of the envelope that it shared."""
    first = len(items) - len(bundles)
    found = [each for each in sent if each.item.position < first]
    places: dict[int, list[int]] = {}
    for position, bundle in enumerate(bundles, first):
        places.setdefault(bundle, []).append(position)
    for item, part, *_ in sent[len(found) :]:
        assert part is not None
        positions = places[item.position]
        if item.notice is not None or item.echo_of is not None:
            # A notice or an echo is the same in each of its places.
            values = [part] * len(positions)
        elif part.kind == "data" and isinstance(part.content, list) and len(part.content) == len(positions):
            values = [Part("data", value) for value in part.content]
        else:
            raise Denied("manifest.mismatch", "the asides are not those that the skeleton has places for")
        for position, value in zip(positions, values, strict=True):
            role = items[position].role
            if item.notice is None and (role == "secret") != (not item.facts.sniffed):
                raise Denied("manifest.mismatch", "an aside stands in a credential's place, or a credential in its")
            found.append(Sent(item._replace(position=position, role=role), value, None))
    return sorted(found, key=lambda each: each.item.position)
