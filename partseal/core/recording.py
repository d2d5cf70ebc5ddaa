"""From `Decided` to `Recorded`. A denial is recorded and raised, so only an allowing decision gets further."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from partseal.audit.entry import Entry, PartRecord
from partseal.core.asides import is_ordinary
from partseal.core.message import Message
from partseal.core.snapshot import Snapshot
from partseal.core.stages import Decided, DecidedItem, LabelledItem, Recorded
from partseal.core.steps import Steps, commit
from partseal.policy.explanation import causes

MAX_TALLIES = 256

_NO_MESSAGE = Message(None)


def record(decided: Decided, next_node: str | None = None, ledger: "Ledger | None" = None) -> Steps[Recorded]:
    """Make the decision durable. In a stream, `ledger` may find that it is on record already."""
    snapshot, leg, denial = decided.snapshot, decided.leg, decided.denial
    parts = records_of(decided.items, snapshot)
    if denial is not None:
        parts = tuple(each._replace(opened=False) for each in parts)
        denial.audit_id = yield from commit(leg.entry(snapshot, "decision", parts, denial.rules, refused=True))
        raise denial
    if ledger is not None and ledger.covers(decided):
        ledger.add(decided, ledger.audit_id)
        return Recorded(decided, ledger.audit_id, continues=True)
    if ledger is not None and ledger.is_full and (summary := ledger.close()):
        yield from commit(summary)
    for permit in decided.issued:
        job = {"transformer": permit.transformer, "operation": permit.operation}
        detail: dict[str, str | int] = {"permit": permit.id.hex(), **job, "expires": permit.expires}
        yield from commit(leg.entry(snapshot, "permit", detail=detail))
    audit_id = yield from commit(leg.entry(snapshot, "decision", parts, decided.shadowed, next_node=next_node))
    yield from record_releases(decided, decided.items, audit_id)
    if ledger is not None:
        ledger.add(decided, audit_id)
    return Recorded(decided, audit_id)


def record_releases(decided: Decided, items: Sequence[DecidedItem], audit_id: str) -> Steps[None]:
    for each in items:
        if each.item.release is not None and each.item.notice is None:
            name, bits = each.item.release
            detail: dict[str, str | int] = {"release": name, "bits": math.ceil(bits), "of": audit_id}
            parts = (_record(each)._replace(opened=False),)
            yield from commit(decided.leg.entry(decided.snapshot, "release", parts, detail=detail))


def piece_of(decided: Decided, positions: set[int]) -> Decided:
    """Return the decision on some of a message's items, which travel by a path of their own and are recorded for it."""
    items = [each for each in decided.items if each.item.position in positions]
    permits = [each.item.permit for each in items]
    issued = [permit for permit in decided.issued if permit in permits]
    # If the path fails, these items are decided again for another, in the envelopes that the manifest lists.
    undecided = [each.item._replace(permit=None) if each.item.permit in issued else each.item for each in items]
    return replace(decided, labelled=replace(decided.labelled, items=undecided), items=items, issued=issued)


def outcome_of(each: DecidedItem) -> str:
    if each.item.notice is not None:
        return "withheld"
    is_echo = each.decision.outcome != "denied" and (each.item.homeward or each.fate == "echo")
    return "echo" if is_echo else each.decision.outcome


def records_of(items: Sequence[DecidedItem], snapshot: Snapshot | None = None) -> tuple[PartRecord, ...]:
    """With the `snapshot` that they were decided under, each denied part's record says why."""
    return tuple(
        [
            _explained(snapshot, each) if snapshot and each.decision.rules else _record(each)
            for each in items
            if _is_listed(each)
        ]
    )


def undecided_records(items: Sequence[LabelledItem]) -> tuple[PartRecord, ...]:
    """Return what to record of items whose message was refused before they were decided."""
    return tuple(
        [_described(item, "withheld" if item.notice else "denied") for item in items if item.role == "content"]
    )


@dataclass(slots=True)
class Tally:
    first: PartRecord
    digest: hashlib.blake2b
    chunks: int = 0
    redactions: int = 0
    size: int = 0
    closed: bool = False  # it is in an entry, and counts no more


class Ledger:
    """What one stream has put on record. A run is recorded as it begins, when its decision changes, and at the end."""

    def __init__(self) -> None:
        self.audit_id = ""
        self._last: Decided | None = None
        self._tallies: dict[object, Tally] = {}
        self._events = self._entries = 0

    @property
    def is_full(self) -> bool:
        return len(self._tallies) >= MAX_TALLIES

    def covers(self, decided: Decided) -> bool:
        """Say whether each item only continues what is on record, under the same policy and the same decision."""
        last, labelled = self._last, decided.labelled
        if last is None or decided.issued or last.snapshot.policy is not decided.snapshot.policy:
            return False
        if (
            any(each.item.release for each in decided.items)
            or last.leg != decided.leg
            or not {*decided.shadowed} <= {*last.shadowed}
        ):
            return False
        return all(
            _key(each) in self._tallies and (each.item.run or each.item.role != "content" or labelled.continues)
            for each in decided.items
            if _is_listed(each)
        )

    def add(self, decided: Decided, audit_id: str) -> None:
        if audit_id != self.audit_id:
            self._last = replace(decided, items=(), labelled=replace(decided.labelled, items=(), message=_NO_MESSAGE))
            self.audit_id, self._entries = audit_id, self._entries + 1
        self._events += 1
        for each in filter(_is_listed, decided.items):
            if (tally := self._tallies.get(key := _key(each))) is None:
                tally = self._tallies[key] = Tally(_record(each), hashlib.blake2b(digest_size=16))
            item = each.item
            tally.chunks, tally.redactions = tally.chunks + 1, tally.redactions + item.redactions
            tally.size += item.size if item.part is None else len(item.part.as_bytes())
            tally.digest.update(item.envelope.fingerprint if item.envelope else bytes.fromhex(each.digest or ""))

    def tally_of(self, each: DecidedItem) -> Tally:
        """Return the tally of a part that was just added, for `count`."""
        return self._tallies[_key(each)]

    def count(self, tally: Tally, size: int, digest: bytes) -> None:
        """Add an event that is one more chunk under the same decision."""
        self._events += 1
        tally.chunks, tally.size = tally.chunks + 1, tally.size + size
        tally.digest.update(digest)

    def close(self) -> Entry | None:
        """Return the entry that counts what passed since the last such, unless every event has an entry of its own."""
        last, tallies, events, entries = self._last, self._tallies.values(), self._events, self._entries
        self._tallies, self._events, self._entries = {}, 0, 0
        for tally in tallies:
            tally.closed = True
        if last is None or events == entries:
            return None
        # The entries that began the runs say who read them, and this one must not count as a second read.
        parts = tuple(
            each.first._replace(
                size=each.size, redactions=each.redactions, digest=each.digest.hexdigest(), opened=False
            )
            for each in tallies
        )
        counts: dict[str, str | int] = {
            "of": self.audit_id,
            "events": events,
            "chunks": sum(each.chunks for each in tallies),
        }
        return last.leg.entry(last.snapshot, "stream-end", parts, detail=counts)


def _key(each: DecidedItem) -> object:
    item = each.item
    return item.run, item.origin.name, item.label, item.facts.types, item.notice, each.fate, each.decision


def _is_listed(each: DecidedItem) -> bool:
    """An entry lists every part, and each aside that is withheld, changed, or more than ordinary text."""
    item, decision = each.item, each.decision
    if item.role == "content" or decision.outcome == "denied" or item.notice or item.redactions:
        return True
    ordinary = is_ordinary(item) and "audit-every-access" not in decision.obligations
    return not (ordinary or each.fate == "echo" or not item.facts.sniffed)


def _explained(snapshot: Snapshot, each: DecidedItem) -> PartRecord:
    item, (_, rules, *_), path, *_ = each
    if path.purpose and "purpose.not-allowed" in rules:
        # The words quote the purpose, which a caller chose.
        path = path._replace(purpose=snapshot.fit_for_log(path.purpose) or "(not recorded)")
    return _record(each)._replace(why=causes(snapshot.policy, rules, item.label, item.facts, path, item.size))


def _record(each: DecidedItem) -> PartRecord:
    item, rules = each.item, each.decision.rules
    if item.notice is not None:
        return _described(item, "withheld", rules if item.notice in rules else (item.notice,))
    return _described(item, outcome_of(each), rules, each.digest, opened=each.fate in ("plain", "job"))


def _described(
    item: LabelledItem, outcome: str, rules: tuple[str, ...] = (), digest: str | None = None, *, opened: bool = False
) -> PartRecord:
    # Unlike `Facts.types`, this keeps a stated type that says nothing, since the trail shows what was said.
    stated, sniffed = item.facts[:2]
    types = sniffed if stated in sniffed or not stated else (stated, *sniffed)
    envelope = item.envelope
    part_id, first = (envelope.id.hex(), envelope.statement.message_id) if envelope else (None, item.message_id)
    origin = item.origin.name
    return PartRecord(
        item.position,
        outcome,
        item.label,
        types,
        rules,
        item.size,
        origin,
        part_id,
        first,
        digest,
        opened,
        item.redactions,
    )
