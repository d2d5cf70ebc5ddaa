"""Answer a reviewer's questions from a log, each with a bounded amount of work. Nothing is written."""

from collections import Counter
from functools import lru_cache

from partseal.audit import questions
from partseal.audit.encoding import patient_digest, patient_digests, patient_token
from partseal.audit.inspection import Damage, Inspection
from partseal.audit.merkle import Subtree, consistency_proof, inclusion_proof
from partseal.audit.query import Filter, Logs
from partseal.audit.questions import Included
from partseal.audit.records import Record
from partseal.audit.sources import Source
from partseal.audit.store import Absent, Store, StoreFailed
from partseal.audit.tree import Tree
from partseal.model.errors import Malformed

WINDOW = 1 << 20  # entries that one question searches
_PAGE_BYTES = 1 << 20
_RECENT = 256


def answer(source: Source, asked: questions.Ask, receipt: str | None = None) -> questions.Message:
    """`receipt` is the audit id of the entry that records the question."""
    with Logs([source], tolerant=True) as logs:
        if (store := logs.stores.get(0)) is None:
            raise StoreFailed(min(logs.passed_over).cause) if logs.passed_over else Absent("its log is gone")
        match asked:
            case questions.AskHead():
                return _head(logs, store, receipt)
            case questions.AskConsistency(old=old, size=size) if old <= size:
                return questions.Consistency(proof=consistency_proof(Tree(store).subtree, old, size))
            case questions.AskPatient():
                return _digests(source, asked)
            case questions.AskEntries() if asked.last <= asked.size:
                return _page(logs, store, asked)
            case questions.AskCounts():
                return _counts(logs, asked)
            case questions.AskInspection():
                return _inspected(source, store, asked.block)
    raise Malformed("audit.question", "this question cannot be answered")


def lately_handed_to(source: Source) -> set[str]:
    """Return the nodes that the newest entries name as next. One that only makes calls is nobody's peer."""
    with Logs([source], tolerant=True) as logs:
        newest = zip(range(_RECENT), logs.newest(Filter(event="decision")), strict=False)
        return {record.fields["next"] for _, record in newest if "next" in record.fields}


def _head(logs: Logs, store: Store, receipt: str | None) -> questions.Head:
    tree = Tree(store)
    cosigned = [each.to_bytes() for each in tree.cosigned()]
    if (checkpoint := tree.latest()) is None:
        raise StoreFailed("its log has no checkpoint")
    record = next(logs.newest(Filter.parse({"id": receipt})), None) if receipt else None
    # Pruning may have taken the first start's entry, and left some of what followed it.
    start = next(logs.within(0, Filter(event="policy-change")), None)
    return questions.Head(
        checkpoint=checkpoint.to_bytes(),
        first=store.first(),
        size=store.size(),
        cosigned=cosigned,
        receipt=_included(tree.subtree, record, checkpoint.size)
        if record and record.number <= checkpoint.size
        else None,
        needs_patient_id=store.first() > 1 or (start is not None and "patient_tokens" not in start.detail),
    )


def _digests(source: Source, asked: questions.AskPatient) -> questions.Digests:
    if source.digest_key is None:
        raise StoreFailed("only the node itself can tell which entries are this patient's, and it was not reached")
    if asked.id is None:
        return questions.Digests(digests=[patient_digest(source.digest_key, asked.token)])
    if patient_token(asked.id) != asked.token:
        raise Malformed("audit.question", "the token is not that patient's")
    return questions.Digests(digests=[*patient_digests(source.digest_key, asked.id)])


def _page(logs: Logs, store: Store, asked: questions.AskEntries) -> questions.Page:
    after, last = asked.after, asked.last
    low, high = (max(after, last - WINDOW), last) if asked.backwards else (after, min(last, after + WINDOW))
    subtree, entries, room = lru_cache(maxsize=4096)(Tree(store).subtree), [], _PAGE_BYTES
    for record in logs.having(0, _filter(asked.where), {*asked.where.all_of}, low, high, asked.backwards):
        entries.append(_included(subtree, record, asked.size))
        if (room := room - len(record.body)) < 0 or len(entries) == asked.limit:
            low, high = (record.number - 1, high) if asked.backwards else (low, record.number)
            break
    gaps = sorted(logs.passed_over, key=lambda gap: gap.first or 0)
    if len(gaps) > questions.PAGE:
        gaps = [gaps[0]._replace(last=gaps[-1].last)]
    rest = (after, low) if asked.backwards else (high, last)
    return questions.Page(entries=entries, rest=rest, unreadable=[gap[1:] for gap in gaps])


def _filter(where: questions.Conditions) -> Filter:
    return Filter(where.since, where.until, any_of=frozenset(where.any_of) or None)


def _included(subtree: Subtree, record: Record, size: int) -> Included:
    return Included(number=record.number, body=record.body, proof=inclusion_proof(subtree, record.number - 1, size))


def _counts(logs: Logs, asked: questions.AskCounts) -> questions.Counts:
    if (asked.where.until - asked.where.since) // asked.step >= questions.MAX_INTERVALS - 1:
        raise Malformed("audit.question", f"there may be at most {questions.MAX_INTERVALS:,} intervals")
    entries, denials = Counter[int](), Counter[int]()
    for interval, count, denied in logs.counts(0, _filter(asked.where), {*asked.where.all_of}, asked.start, asked.step):
        entries[interval] += count
        denials[interval] += denied
    if logs.passed_over:
        raise StoreFailed(min(logs.passed_over).cause)
    return questions.Counts(counts=[(interval, count, denials[interval]) for interval, count in entries.items()])


def _inspected(source: Source, store: Store, block: int) -> questions.Inspected:
    try:
        Inspection(store, source.digest_key, store.size()).check_block(block)
    except Damage as damage:
        return questions.Inspected(damage=(damage.kind, damage.text, damage.entry))
    return questions.Inspected()
