"""One message's journey, joined from the entries of every node that it or its parts crossed."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from partseal.audit import outcomes, terms
from partseal.audit.outcomes import FAILURES, SUMMARIES, Step
from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record, name_of
from partseal.model.errors import InputError

MAX_ENTRIES = 2000  # of one message, in a trace of what was made from another
_OF_AN_ENDING = ("message_id", "direction", "origin", "recipient", "node", "next", "status", "id")


class Lane(NamedTuple):
    """One part, and what became of it at each step that it appears in."""

    name: str
    direction: str
    first: dict[str, Any]
    stops: dict[int, dict[str, Any]]
    hops: list[int]  # the stops that lie on its route, unlike an emergency access or the opening of a file

    @property
    def travel(self) -> tuple[int, int]:
        return min(self.hops, default=-1), max(self.hops, default=-1)


class Journey(NamedTuple):
    message_id: str
    steps: list[Step]
    lanes: list[Lane]

    @property
    def gaps(self) -> list[Step]:
        return [step for step in self.steps if step.silent]

    @property
    def endings(self) -> list[Step]:
        """Where each message got to, in each direction: the last step that no later node took up."""
        reached = {(step.record.fields["node"], *_leg(step.record)) for step in self.steps}
        last: dict[object, Step] = {}
        for step in self.steps:
            following, leg = step.record.fields.get("next"), _leg(step.record)
            went_on = (following, *leg) in reached and step.status not in ("stopped", "undelivered")
            is_own = step.status not in ("withheld", "observed", "held")
            if step.record.fields["event"] == "decision" and is_own and not went_on:
                last[leg] = step
        return [*last.values()]

    def as_json(self) -> dict[str, Any]:
        return {
            "message_id": self.message_id,
            "complete": not any(step.unseen for step in self.steps),
            "steps": [step.as_json() | {"delivery": step.delivery} for step in self.steps],
            "endings": [
                {name: step.as_json().get(name) for name in _OF_AN_ENDING} | {"rules": step.rules}
                for step in self.endings
            ],
            "gaps": [
                {"node": step.silent, "after": step.record.fields["node"], "id": step.record.fields["id"]}
                for step in self.gaps
            ],
        }


def trace(logs: Logs, message_id: str) -> Journey:
    """Return the journey of a message, and of the later messages that passed its parts on."""
    records = [*logs.oldest(Filter(message=message_id))]
    onward = {record.fields.get("message_id", message_id) for record in records} - {message_id}
    for ids in outcomes.batches(onward):
        records += logs.oldest(Filter(any_of=frozenset((terms.MESSAGE, each) for each in ids)))
    distinct = {record.fields["id"]: record for record in records}.values()
    steps = steps_of(sorted(distinct, key=lambda record: record.fields["time"]), logs, complete=True)
    for step in steps:
        if step.unseen:
            logs.expect(step.unseen)
    return Journey(message_id, steps, _lanes(steps))


def message_of(logs: Logs, given: str) -> str:
    """Return the message's id for what was typed: it may have spaces around it, or be an audit id as refusals give."""
    if next(logs.oldest(Filter(message=given)), None) is not None:
        return given
    typed = given.strip()
    with suppress(InputError):
        entry = next(logs.oldest(Filter.parse({"id": typed or "?"})), None)
        if entry and next(logs.oldest(Filter(message=typed)), None) is None:
            return str(entry.fields.get("message_id", typed))
    return typed


def steps_of(records: list[Record], logs: Logs, complete: bool) -> list[Step]:
    """Join each decision to its delivery, and to whether the next node recorded it."""
    nodes = logs.nodes()
    ids = {record.fields["id"] for record in records}
    events = [record for record in records if not (_is_delivery(record) and str(record.detail.get("of")) in ids)]
    # A route may cross a node twice, so each hand-over of a request needs an entry of its own there.
    unclaimed = Counter(
        (record.fields["node"], *_message_and_direction(record))
        for record in events
        if record.fields["event"] == "decision"
    )
    steps = []
    # A list of tasks is found by its parts' message ids, and the entries that follow from it are not.
    listed = [record for record in events if "message_id" not in record.fields]
    looked_up = {step.record.fields["id"]: step for step in outcomes.steps(logs, listed)}
    for step in outcomes.joined(events, records):
        record, fields = step.record, step.record.fields
        step = looked_up.get(fields["id"], step)
        sent = step.status not in FAILURES and (step.delivery is None or step.status == "delivered")
        if (following := fields.get("next")) and fields["event"] == "decision" and sent and complete:
            there = (following, *_message_and_direction(record))
            if following not in nodes:
                step = step._replace(unseen=following)
            elif not unclaimed[there]:
                step = step._replace(silent=following)
            elif record.direction == "request":
                unclaimed[there] -= 1
        steps.append(step)
    return steps


def _is_delivery(record: Record) -> bool:
    return bool(record.fields["event"] == "delivery")


def _message_and_direction(record: Record) -> tuple[str | None, str]:
    return record.fields.get("message_id"), record.direction


def _leg(record: Record) -> tuple[object, ...]:
    return *_message_and_direction(record), record.ends


def _lanes(steps: list[Step]) -> list[Lane]:
    """Know a part by its id where it has one, and else by its place. An echo is no part of its own."""
    lanes: list[Lane] = []
    known: dict[object, Lane] = {}
    for at, step in enumerate(steps):
        if step.record.fields["event"] in SUMMARIES:
            continue
        message_id, direction = _message_and_direction(step.record)
        for part in (each for each in step.record.parts if each["outcome"] != "echo"):
            name = name_of(part) or "part"
            place, identity = (message_id, direction, part["index"], name), (direction, part.get("part_id"))
            lane = known.get(identity if "part_id" in part else place)
            if lane is None and place in known and not any("part_id" in each for each in known[place].stops.values()):
                lane = known[place]
            if lane is None or at in lane.stops:
                lanes.append(lane := Lane(name, direction, part, {}, []))
            lane.stops[at] = part
            if step.record.fields["event"] not in ("emergency", "open"):
                lane.hops.append(at)
            known[place] = known[identity] = lane
    return lanes
