"""What awaits somebody: emergency accesses and releases without a review, and permits without a receipt."""

from fastapi import Response

from partseal.audit import reports, reviews
from partseal.audit.query import END
from partseal.audit.review.visit import Visit

_PATHS: dict[reviews.Kind, str] = {"emergency": "emergencies", "release": "releases"}


def emergencies(visit: Visit) -> Response:
    return _queue(visit, "emergency")


def releases(visit: Visit) -> Response:
    return _queue(visit, "release")


def permits(visit: Visit) -> Response:
    with visit.reading("permits") as logs:
        return visit.show("permits", logs, permits=visit.page_of(reports.permits_without_receipt(logs, END)))


def record_review(visit: Visit) -> Response:
    visit.require_own_form()
    with visit.logs() as logs:
        entry = reviews.review_of(logs, visit.given.get("of", ""), visit.reviewer, visit.given.get("note", ""))
    visit.site.log.record_now(entry)
    path = next(path for kind, path in _PATHS.items() if entry.event.startswith(kind))
    return visit.go_to(f"/{path}", reviewed=(entry.detail or {})["of"])


def _queue(visit: Visit, kind: reviews.Kind) -> Response:
    with visit.reading(_PATHS[kind]) as logs:
        cases = reviews.queue(logs, kind)
        reviewed = sorted((case for case in cases if case.reviews), key=lambda case: -case.reviews[-1].fields["time"])
        return visit.show(
            "queue",
            logs,
            tab=_PATHS[kind],
            awaiting=visit.page_of([case for case in cases if not case.reviews], "awaiting"),
            done=visit.page_of(reviewed, "done"),
            recorded=any(case.record.fields["id"] == visit.given.get("reviewed") for case in reviewed),
        )
