"""The questions that a compliance officer asks, answered from the logs."""

from collections import Counter
from datetime import timedelta
from itertools import islice
from typing import NamedTuple

from partseal.audit.encoding import patient_digests
from partseal.audit.entry import Entry
from partseal.audit.journey import SUMMARIES, deliveries_in, fate
from partseal.audit.query import Filter, Logs
from partseal.audit.records import EPOCH, Record, name_of
from partseal.model.errors import InputError

LIMIT = 10_000
_MAX_MESSAGES = 1000
_SECOND = 10**6
_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 7 * 86400, 28 * 86400)
_MAX_BARS = 72


class Bar(NamedTuple):
    since: int
    until: int
    allowed: int
    denied: int


class Access(NamedTuple):
    """One part of a patient's, and what became of it on its way to `who`."""

    record: Record
    who: str
    what: str
    fate: str
    rules: list[str]

    @property
    def why(self) -> str:
        return str(self.record.detail.get("reason") or self.record.fields.get("purpose", "not stated"))


class PatientReport(NamedTuple):
    accesses: list[Access]  # newest first
    lookups: list[Record]  # reviewers' own searches for this patient
    complete: bool


def over_time(logs: Logs, wanted: Filter) -> list[Bar]:
    """Count what matches, in equal intervals that start on round local times."""
    if not (span := logs.span(wanted)):
        return []
    length = span[1] - span[0]
    step = next((step * _SECOND for step in _STEPS if length // (step * _SECOND) < _MAX_BARS), length // _MAX_BARS)
    offset = (EPOCH + timedelta(microseconds=span[0])).astimezone().utcoffset() or timedelta()
    start = span[0] - (span[0] + offset // timedelta(microseconds=1)) % min(step, 86400 * _SECOND)
    counts = [[0, 0] for _ in range((span[1] - start) // step + 1)]
    for interval, entries, denials in logs.tally(wanted, start, step):
        # Workers commit a little out of order, so an entry can lie just outside the span.
        count = counts[max(0, min(interval, len(counts) - 1))]
        count[0] += entries - denials
        count[1] += denials
    return [Bar(start + at * step, start + (at + 1) * step, *count) for at, count in enumerate(counts)]


def top_denials(logs: Logs, wanted: Filter) -> tuple[list[tuple[str, int]], bool]:
    """Return the rules that denied most, and whether all denials were counted and not only the newest LIMIT."""
    counts: Counter[str] = Counter()
    denials = iter(()) if wanted.decision == "allow" else logs.newest(wanted._replace(decision="deny"))
    for record in islice(denials, LIMIT):
        counts.update(dict.fromkeys(record.rules, record.count))
    return counts.most_common(6), next(denials, None) is None


def patient_report(logs: Logs, wanted: Filter) -> PatientReport:
    """Follow every message that named the patient, and its parts into later messages that did not."""
    patient = wanted.patient or ""
    named = [*islice(logs.newest(Filter(until=wanted.until, patient=patient)), LIMIT + 1)]
    messages = dict.fromkeys(record.fields["message_id"] for record in named if "message_id" in record.fields)
    records = {(record.log, record.number): record for record in named}
    for message in islice(messages, _MAX_MESSAGES):
        found = islice(
            logs.newest(Filter(wanted.since, wanted.until, message=message)), max(2 * LIMIT - len(records), 0)
        )
        records.update(((record.log, record.number), record) for record in found)
    digests = {log: patient_digests(logs.sources[log].digest_key or b"", patient) for log in logs.stores}
    accesses, lookups, deliveries = [], [], deliveries_in(records.values())
    for record in sorted(records.values(), key=lambda record: -record.fields["time"]):
        fields = record.fields
        if fields["time"] < wanted.since or fields["event"] in SUMMARIES:
            continue
        if fields["event"] == "log-read":
            lookups.append(record)
        theirs = (
            fields["patient"] in digests[record.log] if "patient" in fields else fields.get("message_id") in messages
        )
        who = fields.get("recipient") or record.actor or fields["node"]
        for part in record.parts:
            if theirs or part.get("first_message_id") in messages:
                rules = part.get("rules") or fields.get("rules", [])
                became = fate(record, part, deliveries.get(fields["id"]))
                accesses.append(Access(record, who, name_of(part), became, rules))
    complete = len(named) <= LIMIT and len(messages) <= _MAX_MESSAGES and len(records) < 2 * LIMIT
    return PatientReport(accesses, lookups, complete)


def emergencies(logs: Logs) -> list[tuple[Record, Record | None]]:
    """Return the newest LIMIT emergency accesses, each with its review if it has one."""
    accesses = [*islice(logs.newest(Filter(event="emergency", decision="allow")), LIMIT)]
    reviews: dict[str, Record | None] = {record.fields["id"]: None for record in accesses}
    for review in logs.oldest(Filter(event="emergency-review", decision="allow")):
        if (reviewed := str(review.detail.get("of"))) in reviews:
            reviews[reviewed] = review
    return [(record, reviews[record.fields["id"]]) for record in accesses]


def review_of(logs: Logs, audit_id: str, reviewer: str, note: str) -> Entry:
    """Return the entry that marks an emergency access as reviewed, or raise InputError."""
    access = next(logs.newest(Filter.parse({"id": audit_id or "?", "event": "emergency"})), None)
    if access is None:
        raise InputError("no emergency access has this audit id; list them with `audit query --event emergency`")
    detail = {"of": access.fields["id"], "note": note}
    return Entry("emergency-review", "allow", access.fields.get("message_id"), origin=reviewer, detail=detail)


def permits_without_receipt(logs: Logs, until: int) -> tuple[list[Record], bool]:
    """Return those of the newest LIMIT permits that got no receipt, and whether there were no more permits."""
    issued = logs.newest(Filter(until=until, event="permit", decision="allow"))
    waiting = {str(record.detail.get("permit")): record for record in islice(issued, LIMIT)}
    if waiting:
        since = (
            min(record.fields["time"] for record in waiting.values()) - 3600 * _SECOND
        )  # a transformer's clock may be behind
        for receipt in logs.oldest(Filter(since, event="receipt", decision="allow")):
            waiting.pop(str(receipt.detail.get("permit")), None)
    return [*waiting.values()], next(issued, None) is None
