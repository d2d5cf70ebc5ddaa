"""What became of a message and of each of its parts. The page, the commands and the exports all ask here.

A node records its decision before it acts, so a decision alone never shows that anything arrived. It is joined here to
the later entries of the same log. Where those do not say, the answer is `unknown`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from partseal.audit import terms
from partseal.audit.query import Filter, Logs
from partseal.audit.records import UNREADABLE, Record

Status: TypeAlias = Literal[
    "allowed",  # nothing travels: a key is issued, a log is read
    "denied",
    "withheld",  # the entry only takes back a part that was found wanting once it was open
    "observed",  # the same in shadow mode, where the part goes on
    "stopped",  # allowed, and then refused or broken off at this node
    "refused",  # by the next node
    "undelivered",  # no connection was made
    "held",  # a piece that waits for the rest of its message
    "delivered",
    "unknown",  # it may have arrived
]
FAILURES: frozenset[Status] = frozenset({"denied", "withheld", "stopped", "refused", "undelivered"})
# These say more about parts that a decision has listed already, so they are neither a read nor a stop on the route.
SUMMARIES = {"stream-end": "streamed", "release": "released"}

_T = TypeVar("_T")
_OPENINGS = ("emergency", "open")
_OF_DELIVERY: dict[object, Status] = {
    "delivered": "delivered",
    "stopped": "stopped",
    "refused": "refused",
    "unreachable": "undelivered",
}
_BATCH = 512
_HOUR = 3600 * 10**6


class Step(NamedTuple):
    """An entry, with what later entries say of it."""

    record: Record
    delivery: dict[str, Any] | None = None
    refusal: Record | None = None  # the entry that stopped it after it had been allowed
    withheld: frozenset[str] = frozenset()  # the ids of parts that gave way to a notice once they were open
    answered: bool = False  # a reply is on record, so the request arrived even if a crash took its delivery
    silent: str | None = None  # the node that took the message from here, and recorded nothing
    unseen: str | None = None  # the next node, when its log is not among those searched

    @property
    def status(self) -> Status:
        record, event = self.record, self.record.fields["event"]
        if event == "delivery":
            return _delivery_status(record.detail, record.direction)
        if event == UNREADABLE:
            return "unknown"
        if not record.passed:
            return "withheld" if _withholds(record) else "denied"
        if event in _OPENINGS:
            # A file is written as it is opened, so some of it may have come out before the failure.
            return "delivered" if self.refusal is None else "stopped" if event == "emergency" else "unknown"
        if event != "decision":
            return "allowed"
        if self.delivery is not None:
            return _delivery_status(self.delivery, record.direction)
        if self.refusal is not None:
            return "stopped"
        if record.parts and "next" not in record.fields and not any(part.get("opened") for part in record.parts):
            if any(part["outcome"] == "readable" for part in record.parts):
                return "held"
            if record.fields.get("shadow"):
                return "observed"
        # A reply goes back on its caller's open connection, and gets a delivery only if something went wrong.
        return "delivered" if self.answered or record.direction == "reply" else "unknown"

    @property
    def rules(self) -> list[str]:
        """The rules that refused it, or that shadow mode let pass."""
        delivery = self.record.detail if self.record.fields["event"] == "delivery" else self.delivery or {}
        later = self.refusal.rules if self.refusal else [str(delivery.get("rule", ""))]
        return [*dict.fromkeys(filter(None, [*self.record.rules, *later]))]

    @property
    def words(self) -> str:
        """The status as a phrase, which names the node or recipient."""
        fields = self.record.fields
        to = fields.get("next") or self.reader or "its recipient"
        if fields["event"] == "delivery" and fields.get("recipient") != fields["node"]:
            to = "the next hop"
        said = {
            "withheld": "withheld once it was open",
            "observed": "let through",
            "stopped": f"allowed, then stopped at {fields['node']}",
            "refused": f"refused by {to} or beyond",
            "undelivered": f"never reached {to}",
            "held": "held for the rest of its message",
            "delivered": f"delivered to {to}",
            "unknown": "unreadable" if fields["event"] == UNREADABLE else f"not known whether it reached {to}",
        }.get(self.status, self.status)
        return f"{said}, in shadow mode" if fields.get("shadow") else said

    @property
    def reader(self) -> str | None:
        """Who gets the parts that are opened here. A job's part goes to the transformer, whoever its message is for."""
        fields = self.record.fields
        is_job = any(part.get("opened") and part["outcome"] == "transform" for part in self.record.parts)
        return fields["node"] if is_job else fields.get("recipient")

    def fate(self, part: dict[str, Any]) -> str:
        """Return, in a word, what became of one of the entry's parts. Only `read` says that somebody got it."""
        record, outcome, status = self.record, str(part["outcome"]), self.status
        if outcome in ("withheld", "echo"):
            return outcome
        if not record.passed:
            return "denied" if outcome == "denied" else "stopped"
        if record.fields["event"] in SUMMARIES:
            return SUMMARIES[record.fields["event"]]
        if part.get("opened") and part.get("part_id") in self.withheld:
            return "withheld"
        if status in ("stopped", "refused", "undelivered", "unknown", "observed"):
            return status
        if part.get("opened"):
            return "read"
        return "carried" if outcome in ("readable", "denied") else outcome

    def as_json(self) -> dict[str, Any]:
        """Return the entry with its `status`, and each of its parts with its `fate`."""
        entry = self.record.as_json() | {"status": self.status}
        if self.record.parts:
            entry["parts"] = [part | {"fate": self.fate(part)} for part in self.record.parts]
        return entry


def steps(logs: Logs, records: Iterable[Record]) -> Iterator[Step]:
    """Yield each entry's step, in the same order. What became of them is looked up, many at a time."""
    for batch in batches(records):
        by_log = defaultdict(list)
        for record in batch:
            if record.passed and record.fields["event"] in ("decision", *_OPENINGS):
                by_log[record.log].append(record)
        yield from joined(batch, [each for allowed in by_log.values() for each in _sequels(logs, allowed)])


def joined(records: Iterable[Record], others: Iterable[Record] = ()) -> list[Step]:
    """Return each entry's step, where these and the `others` hold all the entries that follow from them."""
    records = [*records]
    known = {(each.log, each.number): each for each in (*others, *records)}
    joining = _Joining()
    for place in sorted(known):
        joining.add(known[place])
    return [joining.steps.get((each.log, each.fields["id"]), Step(each)) for each in records]


def batches(items: Iterable[_T]) -> Iterator[list[_T]]:
    """Yield as many at a time as one search asks about."""
    items = iter(items)
    while batch := [*islice(items, _BATCH)]:
        yield batch


class _Joining:
    """Takes each log's entries in their order, and amends the steps of the earlier ones."""

    def __init__(self) -> None:
        self.steps: dict[tuple[int, str], Step] = {}
        self._opened: dict[object, list[str]] = defaultdict(list)  # the decisions that opened a part for a reader
        self._asked: dict[object, str] = {}  # each call's latest request
        self._stopped: dict[object, str] = {}  # the decisions whose refusal is yet to come

    def add(self, record: Record) -> None:
        event, of = record.fields["event"], str(record.detail.get("of"))
        if event == "delivery":
            self._amend(record, of, delivery=record.detail)
            if record.detail.get("outcome") == "stopped":
                self._stopped[_leg(record)] = of
        elif event in _OPENINGS and not record.passed:
            self._amend(record, of, refusal=record)
        elif event in _OPENINGS:
            self.steps[record.log, record.fields["id"]] = Step(record)
        elif event == "decision":
            self._add_decision(record)

    def _add_decision(self, record: Record) -> None:
        audit_id = record.fields["id"]
        if record.direction == "reply":
            self._amend(record, self._asked.pop(_call(record), ""), answered=True)
        if record.passed:
            self.steps[record.log, audit_id] = Step(record)
            self._stopped.pop(_leg(record), None)
            for part in record.parts:
                if part.get("opened") and "part_id" in part:
                    self._opened[_opening(record, part)].append(audit_id)
            # An entry that only notes what shadow mode found in an opened part is no new request.
            if record.direction == "request" and self.steps[record.log, audit_id].status != "observed":
                self._asked[_call(record)] = audit_id
        elif _withholds(record):
            if earlier := self._opened[_opening(record, part := record.parts[0])]:
                step = self.steps[record.log, of := earlier.pop()]
                if step.delivery is None:
                    self._amend(record, of, withheld=step.withheld | {part["part_id"]})
        elif of := self._stopped.pop(_leg(record), ""):
            self._amend(record, of, refusal=record)
        elif record.direction == "reply" and all(part["outcome"] != "denied" for part in record.parts):
            # The first release noted no delivery for a reply that it refused once it was open.
            for part in (each for each in record.parts if "part_id" in each):
                for of in self._opened[_opening(record, part)][-1:]:
                    self._amend(record, of, refusal=record)

    def _amend(self, by: Record, audit_id: str, **changes: Any) -> None:
        if step := self.steps.get((by.log, audit_id)):
            self.steps[by.log, audit_id] = step._replace(**changes)


def _sequels(logs: Logs, records: list[Record]) -> Iterator[Record]:
    """Yield the later entries of one log that may say what became of these."""

    def after(earlier: list[Record], hours: int, wanted: Filter) -> Iterator[Record]:
        until = max(each.fields["time"] for each in earlier) + hours * _HOUR
        return logs.within(earlier[0].log, wanted._replace(until=until), min(each.number for each in earlier))

    if named := [each for each in records if "message_id" in each.fields]:
        yield from after(named, 24, Filter(any_of=frozenset((terms.MESSAGE, e.fields["message_id"]) for e in named)))
    # A list of tasks, for one, has no message id.
    if unnamed := [each for each in records if "message_id" not in each.fields]:
        yield from (each for each in after(unnamed, 1, Filter(decision="deny")) if "message_id" not in each.fields)
    if waiting := {each.fields["id"] for each in unnamed if each.direction != "reply"}:
        for delivery in after(unnamed, 1, Filter(event="delivery")):
            if (of := str(delivery.detail.get("of"))) in waiting:
                yield delivery
                if not (waiting := waiting - {of}):
                    break


def _delivery_status(detail: dict[str, Any], direction: str) -> Status:
    # A webhook that answers with an error has had the notification all the same.
    if direction == "push" and detail.get("outcome") == "failed" and detail.get("status"):
        return "delivered"
    return _OF_DELIVERY.get(str(detail.get("outcome")), "unknown")


def _withholds(record: Record) -> bool:
    parts = record.parts
    is_one_part = len(parts) == 1 and parts[0]["outcome"] == "withheld" and "part_id" in parts[0]
    return is_one_part and record.fields["event"] == "decision" and parts[0].get("rules") == record.fields.get("rules")


def _leg(record: Record) -> object:
    return record.log, *map(record.fields.get, ("message_id", "direction", "origin", "recipient"))


def _call(record: Record) -> object:
    return record.log, record.fields.get("message_id"), record.fields.get("operation"), record.ends


def _opening(record: Record, part: dict[str, Any]) -> object:
    return record.log, part["part_id"], record.fields.get("recipient"), record.fields.get("policy")
