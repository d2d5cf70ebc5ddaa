"""One message's journey, what it was made from, and what was made from it."""

from fastapi import Response

from partseal.audit import journey, lineage
from partseal.audit.refusals import refusals_of
from partseal.audit.review.visit import Visit


def journey_of(visit: Visit) -> Response:
    if not (given := visit.asked.get("message")):
        return visit.show("message", journey=None)
    bounds = lineage.Bounds(max(visit.number("links", lineage.LIMIT), 1))
    with visit.reading("trace") as logs:
        found = journey.trace(logs, journey.message_of(logs, given))
        back, forward = (walk(logs, found.message_id, bounds) for walk in (lineage.back, lineage.forward))
        refused = [step for step in found.steps if step.record.rules and refusals_of(step)]
        return visit.show(
            "message",
            logs,
            200 if found.steps else 404,
            journey=found,
            endings=visit.page_of(found.endings, "endings"),
            refused=visit.page_of(refused, "refused"),
            lanes=visit.page_of(found.lanes, "parts"),
            steps=visit.page_of(found.steps),
            trees={"Made from it": forward, "It was made from": back},
            further=visit.link("/message", message=given, links=bounds.limit * 10),
        )
