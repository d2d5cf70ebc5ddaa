"""The questions that a compliance officer asks, answered from the logs."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from partseal.audit.query import Filter, Logs
from partseal.audit.records import EPOCH, Record

_SECOND = 10**6
_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 7 * 86400, 28 * 86400)
_MAX_BARS = 72


class Bar(NamedTuple):
    since: int
    until: int
    allowed: int
    denied: int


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


def top_denials(logs: Logs, wanted: Filter) -> list[tuple[str, int]]:
    """Return each rule with how often it denied, the most frequent first."""
    counts: Counter[str] = Counter()
    for record in () if wanted.decision == "allow" else logs.newest(wanted._replace(decision="deny")):
        counts.update(dict.fromkeys(record.rules, record.count))
    return counts.most_common()


def permits_without_receipt(logs: Logs, until: int) -> list[Record]:
    """Return every permit that got no receipt, newest first."""
    done = {str(record.detail.get("permit")) for record in logs.oldest(Filter(event="receipt", decision="allow"))}
    issued = logs.newest(Filter(until=until, event="permit", decision="allow"))
    return [*{permit: each for each in issued if (permit := str(each.detail.get("permit"))) not in done}.values()]
