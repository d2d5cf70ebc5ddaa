"""What was made from a message, and what it was made from, across nodes.

A message counts as made from all that its sender had read in that context by then. The logs hold no content, so this
shows where data can have gone, not which words did.
"""

import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

from partseal.audit import journey
from partseal.audit.flows import (
    ALL_CONTEXTS,
    answers,
    comes_in,
    contexts_of,
    goes_out,
    is_about,
    is_earlier_event,
    is_in_context,
    is_outside_request,
    is_read,
    is_unlinked,
    leg_of,
    made_for,
)
from partseal.audit.outcomes import Step
from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record
from partseal.model.errors import InputError

LIMIT = 500
# The work that a trace may do for each link that it may list. An entry that is read counts 1.
_WORK_PER_LINK = 100
_LEAST_WORK = 10_000
_WORK_OF_A_SEARCH = 10
_STEPS_PER_WORK = 100  # looking through a message's entries again is cheap, but not free

# named: through `derives_from`. context: by context and time alone. unlinked: the same, but one of the two was in
# several contexts. answer: a reply and its request, where the recipient has no node, such as a model or a tool.
Basis: TypeAlias = Literal["named", "context", "unlinked", "answer"]
_Found: TypeAlias = Iterator[tuple[Record, Basis]]


class Link(NamedTuple):
    """One message, in one direction, that was reached from another."""

    step: Step  # forward, the entry that let it out; back, the entry in which it was read
    through: Record  # forward, the read that it was made from; back, the entry that let out what was made from it
    basis: Basis
    parent: "Link | None"
    depth: int
    readers: list[str]
    releases: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return self.step.as_json() | {
            "delivery": self.step.delivery,
            "depth": self.depth,
            "parent": self.parent and self.parent.step.record.fields["id"],
            "through": self.through.fields["id"],
            "basis": self.basis,
            "readers": self.readers,
            "releases": self.releases,
        }


class Lineage(NamedTuple):
    links: list[Link]  # each is followed by those that were reached from it
    cuts: list[str]  # why there may be more

    def as_json(self) -> dict[str, Any]:
        return {"complete": not self.cuts, "cuts": self.cuts, "links": [link.as_json() for link in self.links]}


class Bounds(NamedTuple):
    limit: int = LIMIT
    depth: int | None = None
    part: str | None = None  # start from this one of the message's parts


def forward(logs: Logs, message_id: str, bounds: Bounds = Bounds()) -> Lineage:  # noqa: B008
    """Return what was made from a message or its reply, and from that in turn, including what was refused."""
    return _Forward(logs, bounds).run(message_id)


def back(logs: Logs, message_id: str, bounds: Bounds = Bounds()) -> Lineage:  # noqa: B008
    """Return what a message or its reply was made from, and what that was made from in turn."""
    return _Back(logs, bounds).run(message_id)


class _TooLong(Exception):
    pass


class _Walk(ABC):
    """A breadth-first walk, so that the nearest links are the ones that a cut leaves."""

    backwards: bool

    def __init__(self, logs: Logs, bounds: Bounds) -> None:
        self._logs, self._bounds = logs, bounds
        self._work = max(bounds.limit * _WORK_PER_LINK, _LEAST_WORK)
        self._links: dict[object, Link] = {}
        self._cuts: dict[str, None] = {}
        self._messages: dict[str, list[Step]] = {}
        self._replacing: list[Record] = []  # what the last `within_node` left to be searched from
        self._seen: set[tuple[object, int, int]] = set()

    @abstractmethod
    def starts(self, message_id: str) -> Iterable[Record]:
        """Yield the entries of the traced message at which an agent's context is entered."""

    @abstractmethod
    def within_node(self, record: Record) -> _Found:
        """Yield the entries at the other side of the agent."""

    @abstractmethod
    def between_nodes(self, record: Record) -> Iterable[Record]:
        """Yield the entries at the other end of this entry's message."""

    @abstractmethod
    def across_call(self, record: Record) -> Iterable[Record]:
        """Yield the other half of a call to a recipient that has no node."""

    def run(self, message_id: str) -> Lineage:
        waiting: deque[tuple[Record, Link]] = deque()
        # A chain of reads can be very long and seldom leads anywhere new, so it gets only the work that is left over.
        last: deque[tuple[Record, Record, Link | None]] = deque()

        def add(found: _Found, through: Record, parent: Link | None) -> None:
            for record, basis in found:
                if not self._is_linked(record) and (link := self._link(record, through, basis, parent)):
                    self._is_new("link", record)
                    waiting.append((record, link))
            last.extend((each, through, parent) for each in self._replacing)
            self._replacing.clear()

        try:
            for start in self.starts(message_id):
                add(self.within_node(start), start, None)
            while waiting or last:
                if not waiting:
                    record, through, parent = last.popleft()
                    add(self.within_node(record), through, parent)
                    continue
                record, link = waiting.popleft()
                add(((each, "answer") for each in self.across_call(record)), record, link)
                for end in self.between_nodes(record):
                    if self._is_new("end", end):
                        add(self.within_node(end), end, link)
        except _TooLong as cause:
            self._cuts[str(cause)] = None
        return Lineage(_as_tree(self._links.values()), [*self._cuts])

    def _link(self, record: Record, through: Record, basis: Basis, parent: Link | None) -> Link | None:
        """Return the link that stands for this entry. A stream's entries, and a task's fetches, share one."""
        key = (*leg_of(record), record.passed)
        if key in self._links:
            return self._links[key]
        depth = parent.depth + 1 if parent else 1
        if self._bounds.depth is not None and depth > self._bounds.depth:
            self._cuts[f"there is more beyond depth {self._bounds.depth}"] = None
            return None
        if len(self._links) >= self._bounds.limit:
            raise _TooLong(f"there are more than {self._bounds.limit:,} links")
        steps = self._steps(record.fields.get("message_id"))
        own = next((step for step in steps if step.record == record), Step(record))
        carrying = self._carrying(record) if record.passed else []
        readers = [step.reader for step, parts in carrying if step.status != "unknown" and is_read(step, parts)]
        releases = [
            step.record.detail
            for step in steps
            if step.record.fields["event"] == "release" and step.record.passed and is_about(step.record, record)
        ]
        link = Link(own, through, basis, parent, depth, [*dict.fromkeys(filter(None, readers))], releases)
        self._links[key] = link
        return link

    def _is_linked(self, record: Record) -> bool:
        return ("link", record.log, record.number) in self._seen

    def _is_new(self, use: object, record: Record) -> bool:
        known = len(self._seen)
        self._seen.add((use, record.log, record.number))
        return len(self._seen) > known

    def _search(self, wanted: Filter, *, backwards: bool = False) -> Iterator[Record]:
        self._spend(_WORK_OF_A_SEARCH)
        for record in (self._logs.newest if backwards else self._logs.oldest)(wanted):
            self._spend(1)
            yield record

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise _TooLong("there are more entries than this limit lets a trace search")

    def _steps(self, message_id: str | None) -> list[Step]:
        """Return the entries of a message, and those that passed its parts on."""
        if message_id is None:
            return []
        if message_id not in self._messages:
            records = [*islice(self._search(Filter(message=message_id)), journey.MAX_ENTRIES + 1)]
            if not (complete := len(records) <= journey.MAX_ENTRIES):
                self._cuts[f"a message has more than {journey.MAX_ENTRIES:,} entries"] = None
            self._messages[message_id] = journey.steps_of(records, self._logs, complete)
        self._spend(len(self._messages[message_id]) // _STEPS_PER_WORK)
        return self._messages[message_id]

    def _carrying(self, sent: Record) -> list[tuple[Step, list[dict[str, Any]]]]:
        """Return the steps that carried this entry's message or passed its parts on, each with those parts."""
        found, (message_id, _, origin) = [], leg_of(sent)
        for step in self._steps(sent.fields.get("message_id")):
            record = step.record
            if leg_of(record) == leg_of(sent):
                if not is_earlier_event(record, sent):
                    found.append((step, record.parts))
            elif parts := [part for part in record.parts if made_for(part) == (message_id, origin)]:
                found.append((step, parts))
        return found

    def _in_context(self, start: Record) -> _Found:
        """Yield the entries that share a context with this one, from its time on or up to it."""
        time, node = start.fields["time"], start.fields["node"]
        wanted = Filter(until=time + 1, node=node) if self.backwards else Filter(time, node=node)
        for context in contexts_of(start):
            if not self._is_new((node, context), start):
                continue
            names = [None] if context == ALL_CONTEXTS else [context, ALL_CONTEXTS]
            searches = [self._search(wanted._replace(context=name), backwards=self.backwards) for name in names]
            for record in heapq.merge(*searches, key=lambda each: each.fields["time"], reverse=self.backwards):
                if record.fields["event"] == "session-clear":
                    if context in contexts_of(record) and record.passed:
                        break
                elif record != start and contexts_of(record):
                    yield record, "unlinked" if is_unlinked(start) or is_unlinked(record) else "context"
                    # An earlier search went on from here. An entry of the same time may have been behind it.
                    if not self._is_new((node, context), record) and record.fields["time"] != time:
                        break


class _Forward(_Walk):
    backwards = False

    def starts(self, message_id: str) -> Iterable[Record]:
        carrying = []
        for step in self._steps(message_id):
            own = step.record.fields.get("message_id") == message_id
            parts = [part for part in step.record.parts if own or part.get("first_message_id") == message_id]
            if self._bounds.part is None or (parts := [p for p in parts if p.get("part_id") == self._bounds.part]):
                carrying.append((step, parts))
        return self._reads(carrying)

    def between_nodes(self, record: Record) -> Iterable[Record]:
        return self._reads(self._carrying(record)) if record.passed else ()

    def across_call(self, record: Record) -> Iterable[Record]:
        steps = self._steps(record.fields.get("message_id"))
        asked = [step.record for step in steps if leg_of(step.record) == leg_of(record) and is_outside_request(step)]
        return [step.record for step in steps if any(answers(step.record, request) for request in asked)]

    def within_node(self, record: Record) -> _Found:
        for each in self._search(Filter(node=record.fields["node"], derives_from=record.fields["id"])):
            if goes_out(each):
                yield each, "named"
            # A read that replaces this one stands for it from then on, perhaps in another context.
            if comes_in(each) and self._is_new("replaces", each):
                self._replacing.append(each)
        yield from ((each, basis) for each, basis in self._in_context(record) if goes_out(each))

    def _reads(self, carrying: Iterable[tuple[Step, list[dict[str, Any]]]]) -> Iterator[Record]:
        for step, parts in carrying:
            if step.silent:
                self._cuts[f"{step.silent} recorded nothing of a message that it was handed"] = None
            if step.unseen:
                self._cuts[f"the log of {step.unseen} is not here"] = None
            if comes_in(step.record) and contexts_of(step.record) and is_read(step, parts):
                yield step.record


class _Back(_Walk):
    backwards = True

    def starts(self, message_id: str) -> Iterable[Record]:
        for step in self._steps(message_id):
            parts = [part for part in step.record.parts if self._bounds.part in (None, part.get("part_id"))]
            if step.record.fields.get("message_id") == message_id and (parts or self._bounds.part is None):
                yield from (each for each in self._senders(step.record, parts) if self._is_new("end", each))

    def between_nodes(self, record: Record) -> Iterable[Record]:
        return self._senders(record, [part for part in record.parts if part.get("opened")])

    def across_call(self, record: Record) -> Iterable[Record]:
        steps = self._steps(record.fields.get("message_id"))
        return [step.record for step in steps if is_outside_request(step) and answers(record, step.record)]

    def within_node(self, record: Record) -> _Found:
        naming = deque([record])
        while naming:
            for audit_id in naming.popleft().fields.get("derives_from", ()):
                if (read := self._named(record.fields["node"], audit_id)) and self._is_new("named", read):
                    yield read, "named"
                    naming.append(read)
        for each, basis in self._in_context(record):
            if comes_in(each) and not self._is_linked(each):
                steps = self._steps(each.fields.get("message_id"))
                if is_read(next((step for step in steps if step.record == each), Step(each)), each.parts):
                    yield each, basis

    def _named(self, node: str, audit_id: str) -> Record | None:
        try:
            found = next(self._search(Filter.parse({"id": audit_id or "?"})._replace(node=node)), None)
        except InputError:
            found = None
        if found is None:
            self._cuts[f"the log of {node} lacks an entry that another names; it may have been pruned"] = None
        return found

    def _senders(self, record: Record, parts: list[dict[str, Any]]) -> Iterator[Record]:
        """Yield the entries that let out this entry's message, and those of its parts that were only passed on."""
        message_id, _, origin = leg_of(record)
        if goes_out(record) and is_in_context(record):
            yield record
        for step in self._steps(record.fields.get("message_id")):
            sent = step.record
            elsewhere = leg_of(sent) == leg_of(record) and sent.fields["node"] != record.fields["node"]
            if elsewhere and goes_out(sent) and is_in_context(sent) and not is_earlier_event(record, sent):
                yield sent
        for first in dict.fromkeys(map(made_for, parts)):
            if first != (message_id, origin):
                for step in self._steps(first[0]):
                    if leg_of(step.record)[::2] == first and goes_out(step.record) and is_in_context(step.record):
                        yield step.record
        unseen = origin and all(source.node != origin for source in self._logs.sources)
        if unseen and record.fields["event"] == "decision" and not self.across_call(record):
            self._cuts[f"the log of {origin} is not here"] = None


def _as_tree(links: Iterable[Link]) -> list[Link]:
    children: dict[int, list[Link]] = {}
    for link in sorted(links, key=lambda each: -each.step.record.fields["time"]):
        children.setdefault(id(link.parent), []).append(link)
    ordered, waiting = [], children.get(id(None), [])
    while waiting:
        ordered.append(link := waiting.pop())
        waiting += children.get(id(link), ())
    return ordered
