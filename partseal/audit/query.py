"""Find entries across several logs. A query trusts the database; `verification` shows whether it may."""

import heapq
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from partseal.audit import terms
from partseal.audit.encoding import patient_digests, time_of
from partseal.audit.records import Record
from partseal.audit.sources import Source
from partseal.audit.store import BLOCK, SEGMENT, Store
from partseal.audit.times import parse_time
from partseal.model.errors import InputError
from partseal.model.formula import fold

END = 2**62
_PAGE = 64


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

    def __repr__(self) -> str:
        return "<filter>"

    @classmethod
    def parse(cls, asked: Mapping[str, str]) -> Self:
        """Read a filter as a person types it, or raise InputError."""
        if any(unicodedata.category(character) == "Cs" for text in asked.values() for character in text):
            raise InputError("a filter must be valid Unicode")
        typed = {name: asked[name] for name in cls._fields if asked.get(name, "").strip()}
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
        return cls(since, until, **texts)

    def wanted(self, source: Source) -> list[set[tuple[str, str]]]:
        """Return the kind and value of each thing that an entry of this log must have, for each way to match."""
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
        needed = {(kind, value) for kind, value in values.items() if value is not None}
        if self.patient is None:
            return [needed]
        if source.digest_key is None:
            raise InputError(f"the log of {source.node} cannot be searched by patient without that node's keys")
        return [needed | {(terms.PATIENT, digest)} for digest in patient_digests(source.digest_key, self.patient)]


class Logs:
    """Open logs, for one thread. A cursor gives, for each source, the number of the last entry already seen."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.stores: dict[int, Store] = {}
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
            if place not in self.stores and (store := source.store()):
                self.stores[place] = store

    def close(self) -> None:
        for store in self.stores.values():
            store.close()

    def sizes(self) -> dict[int, int]:
        return {place: store.size() for place, store in self.stores.items()}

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
        if wanted.message or wanted.patient or wanted.part or wanted.id or wanted.context or wanted.derives_from:
            # Two values can share a term's CRC-32. Few entries match such a term, so each is read and compared.
            for record in self.oldest(wanted):
                yield (_time(record) - start) // step, 1, record.fields["decision"] == "deny"
            return
        for log in self.chosen(wanted):
            store, marks = self.stores[log], _search_terms(*wanted.wanted(self.sources[log]))
            sql = (
                "SELECT (CAST(time AS BIGINT) - ?) / ?, count(*), count(*) FILTER (WHERE {find}(terms, ?) > 0)"  # noqa: S608
                f" FROM entries WHERE {_conditions(marks)} GROUP BY 1"
            )
            for after, last in _ranges(store, wanted, marks, False):
                denied = terms.term(terms.DECISION, "deny")
                yield from store.run(sql, start, step, denied, after, last, wanted.since, wanted.until, *marks)

    def chosen(self, wanted: Filter) -> list[int]:
        """Return the places of the logs that exist, or of those of the filter's node."""
        if wanted.node is not None and all(source.node != wanted.node for source in self.sources):
            raise InputError(f"there is no node {wanted.node!r}")
        return [log for log in self.stores if wanted.node in (None, self.sources[log].node)]

    def _search(self, log: int, wanted: Filter, low: int, high: int, backwards: bool) -> Iterator[Record]:
        found = [self._having(log, wanted, needed, low, high, backwards) for needed in wanted.wanted(self.sources[log])]
        return heapq.merge(*found, key=lambda record: record.number, reverse=backwards)

    def _having(
        self, log: int, wanted: Filter, needed: set[tuple[str, str]], low: int, high: int, backwards: bool
    ) -> Iterator[Record]:
        store, marks = self.stores[log], _search_terms(needed)
        sql = (
            f"SELECT number, CAST(body AS {{bytes}}) FROM entries WHERE {_conditions(marks)}"  # noqa: S608
            f" ORDER BY number {'DESC' if backwards else 'ASC'} LIMIT {_PAGE}"
        )
        for after, last in _ranges(store, wanted, marks, backwards):
            after, last = max(after, low), min(last, high)
            while after < last:
                rows = store.run(sql, after, last, wanted.since, wanted.until, *marks)
                for number, body in rows:
                    record = Record.read(store.node, number, body, log)
                    if wanted.id in (None, record.fields["id"]) and needed <= set(terms.searchable(record.fields)):
                        yield record
                if len(rows) < _PAGE:
                    break
                after, last = (after, rows[-1][0] - 1) if backwards else (rows[-1][0], last)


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


def _search_terms(needed: set[tuple[str, str]]) -> list[str]:
    return sorted(terms.term(kind, value) for kind, value in needed)


def _conditions(marks: Sequence[str]) -> str:
    return "number > ? AND number <= ? AND time >= ? AND time < ?" + " AND {find}(terms, ?) > 0" * len(marks)


def _ranges(store: Store, wanted: Filter, marks: Sequence[str], backwards: bool) -> Iterator[tuple[int, int]]:
    """Yield the ranges of numbers that may hold a match, each as the number before it and its last."""
    indexed = store.indexed()
    if backwards:
        yield indexed * BLOCK, END
    first, last = 0, indexed - 1
    if (wanted.since, wanted.until) != (0, END):
        [(first, last)] = store.run(
            "SELECT coalesce(min(block), 0), coalesce(max(block), -1) FROM blocks"
            " WHERE block < ? AND latest >= ? AND earliest < ?",
            indexed,
            wanted.since,
            wanted.until,
        )
    if not marks:
        yield first * BLOCK, (last + 1) * BLOCK
    segments, step = range(first // SEGMENT, last // SEGMENT + 1)[:: -1 if backwards else 1], 1
    while marks and segments:
        # A common term is found in the first segment. For a rare one, ask about more and more at a time.
        asked, segments, step = segments[:step], segments[step:], min(16 * step, 256)
        blocks = store.run(
            f"SELECT block FROM postings WHERE segment IN ({','.join('?' * len(asked))})"  # noqa: S608
            f" AND term IN ({','.join('?' * len(marks))}) AND block BETWEEN ? AND ? GROUP BY block HAVING count(*) = ?",
            *(*asked, *marks, first, last, len(marks)),
        )
        yield from ((block * BLOCK, (block + 1) * BLOCK) for (block,) in sorted(blocks, reverse=backwards))
    if not backwards:
        yield indexed * BLOCK, END
