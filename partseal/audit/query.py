"""Find entries across several logs. A query trusts the database; `verification` shows whether it may."""

import heapq
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from partseal.audit import terms
from partseal.audit.coverage import Coverage, Gap, cause_of, coverage_of
from partseal.audit.encoding import patient_digests, time_of
from partseal.audit.merkle import leaf_hash
from partseal.audit.records import Record
from partseal.audit.remote import RemoteLog, conditions
from partseal.audit.sources import Source
from partseal.audit.store import BLOCK, SEGMENT, Damaged, Store, StoreFailed
from partseal.audit.times import parse_time
from partseal.model.errors import Denied, InputError
from partseal.model.formula import fold

END = 2**62
_PAGE = 64
_AT_ONCE = 16  # nodes that are waited for together
_FEW = 16  # alternatives that the database is asked to look for in each entry


class Filter(NamedTuple):
    """All that is set must hold. Times are in microseconds, and `until` itself is left out."""

    since: int = 0
    until: int = END
    node: str | None = None
    principal: str | None = None
    patient: str | None = None
    modality: str | None = None
    rule: str | None = None
    decision: str | None = None
    event: str | None = None
    message: str | None = None
    part: str | None = None
    id: str | None = None
    context: str | None = None
    derives_from: str | None = None
    any_of: frozenset[tuple[str, str]] | None = None  # kinds and values, as in `terms`, of which it must have one

    def __repr__(self) -> str:
        return "<filter>"

    @classmethod
    def parse(cls, asked: Mapping[str, str]) -> Self:
        """Read a filter as a person types it, or raise InputError."""
        if any(unicodedata.category(character) == "Cs" for text in asked.values() for character in text):
            raise InputError("a filter must be valid Unicode")
        typed = {name: asked[name] for name in cls._fields if name != "any_of" and asked.get(name, "").strip()}
        since = parse_time(typed.pop("since")) if "since" in typed else 0
        until = parse_time(typed.pop("until"), end=True) if "until" in typed else END
        if since >= until:
            raise InputError("`since` must be earlier than `until`")
        texts = {name: text if name in ("message", "patient") else fold(text.strip()) for name, text in typed.items()}
        if "context" in typed:
            texts["context"] = typed["context"].strip()
            if len(texts["context"].split()) > 1:
                raise InputError("give one context's id; an entry that is in several is found by each")
        if "derives_from" in texts:
            _time_in(texts["derives_from"])
        if decision := texts.get("decision"):
            texts["decision"] = {"allowed": "allow", "denied": "deny"}.get(decision, decision)
            if texts["decision"] not in ("allow", "deny"):
                raise InputError("a decision is allow or deny")
        if "id" in texts:
            made = _time_in(texts["id"])
            since, until = max(since, made), min(until, made + 1)
        any_of = None
        if (message := texts.get("message")) and message != message.strip():
            # The spaces are most likely from pasting it, but a caller may have chosen such an id.
            any_of = frozenset((terms.MESSAGE, each) for each in (texts.pop("message"), message.strip()))
        return cls(since, until, **texts, any_of=any_of)

    def needed(self) -> set[tuple[str, str]]:
        """Return the kind and value of each thing that an entry must have, but for the patient's digest."""
        values = {
            terms.EVENT: self.event,
            terms.DECISION: self.decision,
            terms.PRINCIPAL: self.principal,
            terms.MODALITY: self.modality,
            terms.RULE: self.rule,
            terms.MESSAGE: self.message,
            terms.PART: self.part,
            terms.CONTEXT: self.context,
            terms.SOURCE: self.derives_from,
        }
        return {(kind, value) for kind, value in values.items() if value is not None}


class Logs:
    """Open logs, for one thread. A cursor gives, for each source, the number of the last entry already seen.

    What cannot be read raises an error. With `tolerant` it is passed over, and the caller must show `coverage()`.
    Nodes that are asked over the network record each search under `person`.
    """

    def __init__(self, sources: Sequence[Source], *, tolerant: bool = False, person: str | None = None) -> None:
        self.sources, self._tolerant, self._person = sources, tolerant, person
        self.passed_over: set[Gap] = set()
        self._expected: set[str] = set()
        self.stores: dict[int, Store] = {}
        self.remotes: dict[int, RemoteLog] = {}
        self._asked: set[int] = set()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.look_again()
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def look_again(self) -> None:
        """Open the logs that have appeared since."""
        for place, source in enumerate(self.sources):
            try:
                if not source.remote and place not in self.stores and (store := source.store()):
                    self.stores[place] = store
            except (StoreFailed, InputError) as error:
                self._pass_over(Gap(source.node, cause_of(error)), error)
        if places := [place for place, source in enumerate(self.sources) if source.remote]:
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(self._ask_again, places))

    def digests(self, log: int, patient: str) -> Sequence[str]:
        """Return each digest that stands for a patient in one log."""
        source = self.sources[log]
        try:
            if source.remote:
                return self.remotes[log].digests(patient) if log in self.remotes else ()
            if source.digest_key is None and log in self.stores:
                raise InputError(f"the log of {source.node} cannot be searched by patient without that node's keys")
            return patient_digests(source.digest_key or b"", patient)
        except (StoreFailed, InputError) as error:
            self._pass_over(Gap(source.node, cause_of(error)), error)
            return ()

    def nodes(self) -> set[str]:
        """Return the nodes whose entries a search would find, if they had any."""
        answering = {log for log, remote in self.remotes.items() if not remote.failure}
        return {source.node for log, source in enumerate(self.sources) if not source.remote or log in answering}

    def expect(self, node: str) -> None:
        """Note that an answer needs this node's log, since it was handed something."""
        self._expected.add(node)

    def coverage(self) -> Coverage:
        """Return what the searches so far rest on, and what they could not read."""
        gaps = self.passed_over.union(*(remote.gaps() for remote in self.remotes.values()))
        firsts = {log: remote.head.first for log, remote in self.remotes.items()}
        return coverage_of(self.sources, self.stores, gaps, self._expected, firsts)

    def close(self) -> None:
        for store in self.stores.values():
            store.close()
        for remote in self.remotes.values():
            remote.close()

    def sizes(self) -> dict[int, int]:
        sizes = {log: remote.size() for log, remote in self.remotes.items()}
        for place, store in self.stores.items():
            try:
                sizes[place] = store.size()
            except StoreFailed as error:
                self._pass_over(Gap(store.node, cause_of(error)), error)
                sizes[place] = 0
        return sizes

    def within(self, log: int, wanted: Filter, after: int = 0) -> Iterator[Record]:
        """Yield what matches in one log, in its order."""
        return self._search(log, wanted, after, END, False)

    def newest(self, wanted: Filter, before: Mapping[int, int] | None = None) -> Iterator[Record]:
        """Yield what matches, newest first."""
        found = (self._search(log, wanted, 0, (before or {}).get(log, END) - 1, True) for log in self.chosen(wanted))
        return heapq.merge(*found, key=_time, reverse=True)

    def oldest(
        self, wanted: Filter, after: Mapping[int, int] | None = None, last: Mapping[int, int] | None = None
    ) -> Iterator[Record]:
        """Yield what matches, oldest first, up to each log's present end."""
        after, last = after or {}, self.sizes() if last is None else last
        found = (self._search(log, wanted, after.get(log, 0), last[log], False) for log in self.chosen(wanted))
        return heapq.merge(*found, key=_time)

    def span(self, wanted: Filter) -> tuple[int, int] | None:
        """Return the times of the first and the last entry that match."""
        first, last = next(self.oldest(wanted), None), next(self.newest(wanted), None)
        return (min(_time(first), _time(last)), max(_time(first), _time(last))) if first and last else None

    def tally(self, wanted: Filter, start: int, step: int) -> Iterator[tuple[int, int, int]]:
        """Yield (interval, entries, denials) for intervals of `step` from `start`. An interval may come many times."""
        if any((wanted.patient, *wanted[Filter._fields.index("message") :])):
            # Two values can share a term's CRC-32. Few entries match such a term, so each is read and compared.
            for record in self.oldest(wanted):
                yield (_time(record) - start) // step, 1, record.fields["decision"] == "deny"
            return
        for log in self.chosen(wanted):
            yield from self.counts(log, wanted, wanted.needed(), start, step)

    def counts(
        self, log: int, wanted: Filter, needed: set[tuple[str, str]], start: int, step: int
    ) -> Iterator[tuple[int, int, int]]:
        """Tally the entries of one log, within the filter's times, that have all the `needed` terms."""
        marks = _search_terms(needed)
        sql = (
            "SELECT (CAST(time AS BIGINT) - ?) / ?, count(*), count(*) FILTER (WHERE {find}(terms, ?) > 0)"  # noqa: S608
            f" FROM entries WHERE {_conditions(marks)} GROUP BY 1"
        )
        try:
            if remote := self.remotes.get(log):
                yield from remote.counts(conditions(wanted.since, wanted.until, needed, ()), start, step)
                return
            for after, last in _ranges(store := self.stores[log], wanted, marks, False):
                denied = terms.term(terms.DECISION, "deny")
                yield from store.run(sql, start, step, denied, after, last, wanted.since, wanted.until, *marks)
        except StoreFailed as error:
            cause = f"not all of its entries could be counted: {cause_of(error)}"
            self._pass_over(Gap(self.sources[log].node, cause), error)

    def chosen(self, wanted: Filter) -> list[int]:
        """Return the places of the logs that exist, or of those of the filter's node."""
        if wanted.node is not None and all(source.node != wanted.node for source in self.sources):
            raise InputError(f"there is no node {wanted.node!r}")
        return [log for log in (*self.stores, *self.remotes) if wanted.node in (None, self.sources[log].node)]

    def _ask_again(self, log: int) -> None:
        """A node that has failed is not waited for a second time."""
        try:
            if log in self.remotes:
                self.remotes[log].refresh()
            elif log not in self._asked:
                self._asked.add(log)
                if remote := RemoteLog.open(self.sources[log], self._person):
                    self.remotes[log] = remote
        except (StoreFailed, InputError) as error:
            self._pass_over(Gap(self.sources[log].node, cause_of(error)), error)

    def _search(self, log: int, wanted: Filter, low: int, high: int, backwards: bool) -> Iterator[Record]:
        try:
            ways = [wanted.needed()] if wanted.any_of != frozenset() else []
            if wanted.patient is not None:
                ways = [way | {(terms.PATIENT, each)} for way in ways for each in self.digests(log, wanted.patient)]
            found = [self.having(log, wanted, needed, low, high, backwards) for needed in ways]
            yield from heapq.merge(*found, key=lambda record: record.number, reverse=backwards)
        except (StoreFailed, InputError) as error:
            self._pass_over(Gap(self.sources[log].node, cause_of(error)), error)

    def having(
        self, log: int, wanted: Filter, needed: set[tuple[str, str]], low: int, high: int, backwards: bool
    ) -> Iterator[Record]:
        """Yield the entries of one log, after `low` and up to `high`, that have all the `needed` terms."""
        candidates = self._answered if log in self.remotes else self._stored
        for record in candidates(log, wanted, needed, low, high, backwards):
            if wanted.id in (None, record.fields["id"]):
                facts = set(terms.searchable(record.fields))
                if needed <= facts and not (wanted.any_of and facts.isdisjoint(wanted.any_of)):
                    yield record

    def _answered(
        self, log: int, wanted: Filter, needed: set[tuple[str, str]], low: int, high: int, backwards: bool
    ) -> Iterator[Record]:
        where = conditions(wanted.since, wanted.until, needed, wanted.any_of or ())
        for found in self.remotes[log].having(where, low, high, backwards, log):
            if isinstance(found, Gap):
                self._pass_over(found, StoreFailed(str(found)))
            elif wanted.since <= _time(found) < wanted.until:
                if found.passed and "next" in found.fields:
                    self.expect(found.fields["next"])
                yield found

    def _stored(
        self, log: int, wanted: Filter, needed: set[tuple[str, str]], low: int, high: int, backwards: bool
    ) -> Iterator[Record]:
        store, marks, either = self.stores[log], _search_terms(needed), _search_terms(wanted.any_of or ())
        few, possible = either if len(either) <= _FEW else [], {*either}
        sql = (
            f"SELECT number, terms, CAST(hash AS {{bytes}}), CAST(body AS {{bytes}}) FROM entries"  # noqa: S608
            f" WHERE {_conditions(marks, few)} ORDER BY number {'DESC' if backwards else 'ASC'} LIMIT {_PAGE}"
        )
        values = wanted.since, wanted.until, *marks, *few
        for after, last in _ranges(store, wanted, marks, backwards, either, low):
            for number, has, leaf, body in self._rows(store, sql, values, max(after, low), min(last, high), backwards):
                if possible and possible.isdisjoint(str(has).split()):
                    continue
                if record := self._read(log, number, leaf, body):
                    yield record

    def _rows(
        self, store: Store, sql: str, values: Sequence[object], after: int, last: int, backwards: bool
    ) -> Iterator[Any]:
        while after < last:
            try:
                rows = store.run(sql, after, last, *values)
            except Damaged as error:
                # One bad page of a file fails the whole statement, so the range is halved until it is found.
                if not self._tolerant or (last := min(last, store.size())) <= after + 1:
                    self._pass_over(Gap(store.node, "the file is damaged there", last, last), error)
                    return
                halves = [(after, (after + last) // 2), ((after + last) // 2, last)]
                for half in halves[:: -1 if backwards else 1]:
                    yield from self._rows(store, sql, values, *half, backwards)
                return
            yield from rows
            if len(rows) < _PAGE:
                return
            after, last = (after, rows[-1][0] - 1) if backwards else (rows[-1][0], last)

    def _read(self, log: int, number: int, leaf: bytes | None, body: bytes | None) -> Record | None:
        node = self.stores[log].node
        try:
            record = Record.read(node, number, body or b"", log)
        except Denied as error:
            self._pass_over(Gap(node, "damaged, or written by a later partseal", number, number), error)
            return None
        if self._tolerant and leaf_hash(record.body) != leaf:
            self.passed_over.add(
                Gap(node, "changed since it was written, so what it says may be wrong", number, number)
            )
        return record

    def _pass_over(self, gap: Gap, error: Exception) -> None:
        if not self._tolerant:
            raise error
        self.passed_over.add(gap)


def entries_of(location: str | Path, node: str) -> list[dict[str, object]]:
    """Return the fields of all of one log's entries, oldest first. This read is not recorded."""
    with Logs([Source(node, location)]) as logs:
        return [record.fields for record in logs.oldest(Filter())]


def _time(record: Record) -> int:
    return int(record.fields["time"])


def _time_in(audit_id: str) -> int:
    try:
        return min(time_of(audit_id), END)
    except ValueError:
        raise InputError("an audit id has 22 hex digits") from None


def _search_terms(needed: Iterable[tuple[str, str]]) -> list[str]:
    return sorted({terms.term(kind, value) for kind, value in needed})


def _conditions(marks: Sequence[str], either: Sequence[str] = ()) -> str:
    has = "{find}(terms, ?) > 0"
    one_of = [f"({' OR '.join([has] * len(either))})"] if either else []
    return " AND ".join(["number > ? AND number <= ? AND time >= ? AND time < ?", *[has] * len(marks), *one_of])


def _ranges(
    store: Store, wanted: Filter, marks: Sequence[str], backwards: bool, either: Sequence[str] = (), after: int = 0
) -> Iterator[tuple[int, int]]:
    """Yield the ranges of numbers that may hold a match, each as the number before it and its last.

    A match has all the `marks`, and one of `either` if there are any.
    """
    indexed = store.indexed()
    if backwards:
        yield indexed * BLOCK, END
    first, last = after // BLOCK, indexed - 1
    marks, least = (either, 1) if either else (marks, len(marks))
    # The index narrows a search by rare terms well enough, and the blocks' times have no index of their own.
    if (wanted.since, wanted.until) != (0, END) and not either:
        [(first, last)] = store.run(
            "SELECT coalesce(min(block), 0), coalesce(max(block), -1) FROM blocks"
            " WHERE block >= ? AND block < ? AND latest >= ? AND earliest < ?",
            *(first, indexed, wanted.since, wanted.until),
        )
    if not marks:
        yield first * BLOCK, (last + 1) * BLOCK
    segments, step = range(first // SEGMENT, last // SEGMENT + 1)[:: -1 if backwards else 1], 1
    while marks and segments:
        # A common term is found in the first segment. For a rare one, ask about more and more at a time.
        asked, segments, step = segments[:step], segments[step:], min(16 * step, 256)
        blocks = store.run(
            f"SELECT block FROM postings WHERE segment IN ({','.join('?' * len(asked))})"  # noqa: S608
            f" AND term IN ({','.join('?' * len(marks))}) AND block BETWEEN ? AND ?"
            " GROUP BY block HAVING count(*) >= ?",
            *(*asked, *marks, first, last, least),
        )
        yield from ((block * BLOCK, (block + 1) * BLOCK) for (block,) in sorted(blocks, reverse=backwards))
    if not backwards:
        yield indexed * BLOCK, END
