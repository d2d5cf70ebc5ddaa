"""Label what a message holds besides its parts. An aside is text, and also whatever it describes, quotes or encodes."""

import re
from collections.abc import Mapping, Sequence

from partseal.content.copies import Quotations, described_parts
from partseal.content.fields import ProtocolId
from partseal.core.derivation import Derivation
from partseal.core.echoes import History
from partseal.core.labelling import filtered, with_marks
from partseal.core.message import Item, Message
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import LabelledItem
from partseal.core.steps import Steps, label_for
from partseal.model.errors import Denied, Malformed, TooLarge
from partseal.model.label import ASIDE, Facts, Label
from partseal.model.part import Part

FREE_TEXT = Facts(ASIDE, ("text/plain",))
SECRET = Facts(ASIDE, claims=(Label(end_to_end=True),))

_RANDOM_ID = re.compile(r"H{8}-H{4}-H{4}-H{4}-H{12}|H{32}|[01]\.[0-9]".replace("H", "[0-9a-fA-F]"))


def label_asides(
    snapshot: Snapshot,
    leg: Leg,
    message: Message,
    parts: Sequence[LabelledItem],
    history: History,
    quotes: Quotations,
    derived: Mapping[str | None, Derivation],
) -> Steps[list[LabelledItem]]:
    """Label and filter the items that follow `parts`. One that cannot be labelled is withheld."""
    ordinary = yield from label_for(FREE_TEXT)
    for each in parts:
        if each.part is not None and each.label != ordinary and not each.homeward:
            # As it was given: a quotation also holds what has since been redacted or held back.
            quotes.add(message.items[each.position].part, each.label, each.run)
    names, found = _filters(ordinary, parts), []
    for position in range(len(parts), len(message.items)):
        item = message.items[position]
        derivation = derived.get(item.task) or derived[None]
        if derivation.may_echo(item) and (sent := history.sent_as(item)) is not None and sent.item.notice is None:
            found.append(history.echo(position, sent, leg.recipient)._replace(part=None))
            continue
        try:
            facts = SECRET
            if item.role == "aside":
                described = (parts[each].label for each in item.describes if not parts[each].homeward)
                own = derivation.claims if item.repeats is None else item.repeats
                facts = aside_facts(snapshot, item, (*own, *described, *quotes.labels_in(item.part.content)))
                facts = snapshot.policy.with_origin(facts, leg.sender, item.tool)
            label = yield from label_for(facts)
            purpose, size = leg.purpose or history.purpose(item.task), len(item.part.as_bytes())
            aside = LabelledItem(
                position, leg.sender, item.role, label, facts, size, purpose, item.part, given=item.part
            )
            if item.role == "aside":
                aside = filtered(snapshot, aside, names if label is ordinary else (*{*names, *label.filters},))
        except (Denied, Malformed, TooLarge) as error:
            aside = LabelledItem(position, leg.sender, item.role, notice=error.rule)
        found.append(aside)
    return found


def aside_facts(snapshot: Snapshot, item: Item, claims: Sequence[Label] = ()) -> Facts:
    content = snapshot.policy.content
    found = content.facts(Part("data", item.part.content))
    types, marks = {"text/plain", *found.sniffed}, [*item.marks]
    for copy in described_parts(item.part.content):
        types.update(content.facts(copy).types)
        marks.append(copy.metadata or {})
    facts = with_marks(Facts(ASIDE, (), (), found.detected, tuple(dict.fromkeys(claims))), marks)
    categories = tuple(filter(snapshot.policy.categories.__contains__, facts.categories))
    if categories or facts.detected:
        # It may be a copy of a data part. Otherwise being JSON does not put an aside under the rules for data parts.
        types.add("application/json")
    return facts._replace(sniffed=tuple(sorted(types)), categories=categories)


def is_ordinary(aside: LabelledItem) -> bool:
    """Say whether an aside is plain text that needs no more than all that its agent emits."""
    return aside.facts[:4] == FREE_TEXT[:4] and all(
        each.taints and not each.declarations for each in aside.facts.claims
    )


def check_ids(snapshot: Snapshot, ids: Sequence[str], parts: Sequence[LabelledItem]) -> Steps[Denied | None]:
    """Return an objection if an id holds what must be redacted or sealed, since every node and log sees it as it is."""
    if chosen := [ProtocolId(each) for each in ids if not _RANDOM_ID.fullmatch(each)]:
        content = snapshot.policy.content
        ordinary = yield from label_for(FREE_TEXT)
        value, blocked, _ = content.scrub(chosen, _filters(ordinary, parts))
        if blocked or value != chosen or content.facts(Part("data", chosen), opens=False).detected:
            return Denied("content.blocked", "an id or the purpose holds protected text, and cannot be redacted")
    return None


def _filters(ordinary: Label, parts: Sequence[LabelledItem]) -> tuple[str, ...]:
    """The filters for plain text apply outside the parts, and so do those of each part."""
    return tuple(sorted({*ordinary.filters}.union(*[each.label.filters for each in parts])))
