"""One message's journey, joined from the entries of every node that it or its parts crossed."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record, name_of
from partseal.model.errors import InputError

MAX_ENTRIES = 2000
# These say more about parts that a decision has listed already, so they are neither a read nor a stop on the route.
SUMMARIES = {"stream-end": "streamed", "release": "released"}
_MAX_ONWARD = 50


class Step(NamedTuple):
    record: Record
    delivery: dict[str, Any] | None = None
    silent: str | None = None  # the node that took the message from here, and recorded nothing
    unseen: str | None = None  # the next node, when its log is not among those searched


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
    complete: bool  # false if there were too many entries to show, and then no hop is called silent

    @property
    def gaps(self) -> list[Step]:
        return [step for step in self.steps if step.silent]

    def as_json(self) -> dict[str, Any]:
        return {
            "message_id": self.message_id,
            "complete": self.complete,
            "steps": [step.record.as_json() | {"delivery": step.delivery} for step in self.steps],
            "gaps": [
                {"node": step.silent, "after": step.record.fields["node"], "id": step.record.fields["id"]}
                for step in self.gaps
            ],
        }


def trace(logs: Logs, message_id: str) -> Journey:
    """Return the journey of a message, and of the later messages that passed its parts on."""
    records = [*islice(logs.oldest(Filter(message=message_id)), MAX_ENTRIES + 1)]
    onward = [*dict.fromkeys(record.fields.get("message_id") for record in records)]
    seen = {(record.log, record.number) for record in records}
    for other in onward[:_MAX_ONWARD]:
        if other not in (None, message_id):
            found = logs.oldest(Filter(message=other))
            fresh = (record for record in found if (record.log, record.number) not in seen)
            records += islice(fresh, MAX_ENTRIES + 1 - len(records))
            seen = {(record.log, record.number) for record in records}
    complete = len(records) <= MAX_ENTRIES and len(onward) <= _MAX_ONWARD
    records.sort(key=lambda record: record.fields["time"])
    steps = steps_of(records, logs, complete)
    return Journey(message_id, steps, _lanes(steps), complete)


def message_of(logs: Logs, given: str) -> str:
    """Return the id of the message that this is an audit id of, such as a refusal gives; or else the text itself."""
    with suppress(InputError):
        entry = next(logs.oldest(Filter.parse({"id": given.strip() or "?"})), None)
        if entry and next(logs.oldest(Filter(message=given)), None) is None:
            return str(entry.fields.get("message_id", given))
    return given


def fate(record: Record, part: dict[str, Any], delivery: dict[str, Any] | None = None) -> str:
    """Return, in a word, what became of a part in this entry."""
    if part["outcome"] in ("denied", "withheld", "echo"):
        return str(part["outcome"])
    if record.fields["decision"] == "deny" and not record.fields.get("shadow"):
        return "stopped"
    if record.fields["event"] in SUMMARIES:
        return SUMMARIES[record.fields["event"]]
    # After any other failure the part may have arrived, so it still counts as read.
    if delivery and delivery.get("outcome") in ("unreachable", "stopped"):
        return "undelivered"
    if part.get("opened"):
        return "read"
    if part["outcome"] == "readable":
        return "carried"
    return str(part["outcome"])


def deliveries_in(records: Iterable[Record]) -> dict[str, dict[str, Any]]:
    """Return the outcomes of delivery, by the audit id of their decisions."""
    return {str(record.detail.get("of")): record.detail for record in records if _is_delivery(record)}


def steps_of(records: list[Record], logs: Logs, complete: bool) -> list[Step]:
    """Join each decision to its delivery, and to whether the next node recorded it."""
    nodes = {source.node for source in logs.sources}
    ids = {record.fields["id"] for record in records}
    deliveries = deliveries_in(records)
    events = [record for record in records if not (_is_delivery(record) and str(record.detail.get("of")) in ids)]
    # A route may cross a node twice, so each hand-over of a request needs an entry of its own there.
    unclaimed = Counter(
        (record.fields["node"], *_message_and_direction(record))
        for record in events
        if record.fields["event"] == "decision"
    )
    steps = []
    for record in events:
        fields = record.fields
        step = Step(record, deliveries.get(fields["id"]))
        sent = fields["decision"] == "allow" or fields.get("shadow")
        arrived = step.delivery is None or step.delivery.get("outcome") == "delivered"
        if (following := fields.get("next")) and fields["event"] == "decision" and sent and arrived and complete:
            there = (following, *_message_and_direction(record))
            if following not in nodes:
                step = step._replace(unseen=following)
            elif not unclaimed[there]:
                step = step._replace(silent=following)
            elif fields.get("direction", "request") == "request":
                unclaimed[there] -= 1
        steps.append(step)
    return steps


def _is_delivery(record: Record) -> bool:
    return bool(record.fields["event"] == "delivery")


def _message_and_direction(record: Record) -> tuple[str | None, str]:
    return record.fields.get("message_id"), record.fields.get("direction", "request")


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
