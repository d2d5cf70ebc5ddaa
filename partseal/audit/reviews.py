"""The queues of what a person must look over afterwards: emergency accesses and releases.

A review is an entry of its own, so none replaces another.
"""

from collections import defaultdict
from typing import Literal, NamedTuple, TypeAlias, get_args

from partseal.audit import outcomes
from partseal.audit.encoding import MAX_TEXT
from partseal.audit.entry import Entry
from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record
from partseal.model.errors import InputError

Kind: TypeAlias = Literal["emergency", "release"]


class Case(NamedTuple):
    record: Record
    reviews: list[Record]  # oldest first


def queue(logs: Logs, kind: Kind) -> list[Case]:
    """Return every release, or every emergency access that was given its key, newest first."""
    reviews = defaultdict(list)
    for review in logs.oldest(Filter(event=f"{kind}-review", decision="allow")):
        reviews[str(review.detail.get("of"))].append(review)
    allowed = outcomes.steps(logs, logs.newest(Filter(event=kind, decision="allow")))
    return [Case(step.record, reviews[step.record.fields["id"]]) for step in allowed if step.refusal is None]


def review_of(logs: Logs, audit_id: str, reviewer: str, note: str) -> Entry:
    """Return the entry that records one review, or raise InputError."""
    if not (note := " ".join(note.split())) or len(note) > MAX_TEXT:
        raise InputError(f"say what the review found, in at most {MAX_TEXT:,} characters")
    found = next(logs.newest(Filter.parse({"id": audit_id.strip() or "?"})), None)
    if found is None or found.fields["event"] not in get_args(Kind):
        raise InputError("no emergency access or release has this audit id; `audit query --event emergency` lists some")
    fields, detail = found.fields, {"of": found.fields["id"], "note": note}
    return Entry(f"{fields['event']}-review", "allow", fields.get("message_id"), origin=reviewer, detail=detail)
