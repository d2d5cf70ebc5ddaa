"""What one entry says of the flow of data: whether its node's agent read it or let it out, and in which contexts."""

from typing import Any

from partseal.audit.outcomes import Step
from partseal.audit.records import Record

ALL_CONTEXTS = "*"


def leg_of(record: Record) -> tuple[str, str, str | None]:
    fields = record.fields
    return fields.get("message_id") or fields["id"], record.direction, fields.get("origin")


def made_for(part: dict[str, Any]) -> tuple[str | None, str | None]:
    return part.get("first_message_id"), part.get("origin")


def contexts_of(record: Record) -> list[str]:
    return str(record.fields.get("context", "")).split()


def is_in_context(record: Record) -> bool:
    return "context" in record.fields or "derives_from" in record.fields


def is_unlinked(record: Record) -> bool:
    contexts = contexts_of(record)
    return len(contexts) > 1 or ALL_CONTEXTS in contexts


def comes_in(record: Record) -> bool:
    fields = record.fields
    inward = fields.get("recipient") == fields["node"] or fields.get("origin") != fields["node"]
    return inward and fields["event"] == "decision" and record.passed


def goes_out(record: Record) -> bool:
    """A stream's end counts, since a stream that began before a read may have gone on after it with no new entry."""
    fields = record.fields
    outward = fields.get("origin") == fields["node"] or fields.get("recipient") != fields["node"]
    return outward and fields["event"] in ("decision", "stream-end")


def enters_context(record: Record) -> bool:
    """The context is that of the node's own agent, or else that of the callee, for which the node stands in."""
    fields = record.fields
    return fields.get("recipient") == fields["node"] or (
        fields.get("origin") != fields["node"] and record.direction == "request"
    )


def leaves_context(record: Record) -> bool:
    is_own = record.fields.get("origin") == record.fields["node"]
    return record.fields["event"] == "decision" and (is_own or not enters_context(record))


def is_read(step: Step, parts: list[dict[str, Any]]) -> bool:
    """Say whether it was read, or may have been. Ordinary text outside the parts is not listed, and counts too."""
    record = step.record
    if not record.parts and record.fields["event"] == "decision" and "next" not in record.fields:
        parts = [{"outcome": "readable", "opened": True}]
    return any(part.get("opened") and step.fate(part) in ("read", "unknown") for part in parts)


def is_outside_request(step: Step) -> bool:
    fields = step.record.fields
    outside = fields.get("recipient") != fields["node"] and leg_of(step.record)[1] == "request"
    return outside and fields["event"] == "decision" and is_read(step, step.record.parts)


def answers(reply: Record, request: Record) -> bool:
    same_call = reply.fields["node"] == request.fields["node"] and reply.fields["event"] == "decision"
    return same_call and leg_of(reply) == (leg_of(request)[0], "reply", request.fields.get("recipient"))


def is_about(release: Record, record: Record) -> bool:
    return release.detail.get("of") == record.fields["id"] or leg_of(release) == leg_of(record)


def is_earlier_event(arrived: Record, sent: Record) -> bool:
    """A reply's events share its id. Clocks differ and a transformer changes ids, so both signs are needed."""
    if arrived.fields["time"] >= sent.fields["time"] or sent.fields["event"] == "stream-end":
        return False
    ours, theirs = ({part.get("part_id") for part in each.parts} for each in (sent, arrived))
    return bool(ours - {None}) and (ours - {None}).isdisjoint(theirs)
