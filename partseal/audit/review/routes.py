"""Which page answers which path. The gate has admitted each request, and named its reviewer."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from partseal.audit.review.pages import activity, messages, patients, queues, trust
from partseal.audit.review.visit import Site, Visit, form_of

_View = Callable[[Visit], Response]

PAGES: dict[str, _View] = {
    "/": activity.entries,
    "/export": activity.download,
    "/message": messages.journey_of,
    "/patient": patients.report,
    "/patient-print": patients.printable,
    "/patient-export": patients.download,
    "/emergencies": queues.emergencies,
    "/releases": queues.releases,
    "/permits": queues.permits,
    "/verification": trust.verification,
    "/entry": trust.entry,
}
_POSTS: dict[str, _View] = {
    # A search is posted, since its address would put the patient's id into the browser's history.
    "/search": lambda visit: visit.go_to("/", visit.asked),
    "/patient": lambda visit: visit.go_to("/patient", visit.asked),
    "/review": queues.record_review,
    "/check": trust.check_now,
}


def router(site: Site) -> APIRouter:
    routes = APIRouter()
    for method, views in (("GET", PAGES), ("POST", _POSTS)):
        for path, view in views.items():
            routes.add_api_route(path, _endpoint(site, view), methods=[method])
    return routes


def _endpoint(site: Site, view: _View) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        visit = Visit(site, request, await form_of(request) if request.method == "POST" else None)
        # A script has no history. A browser that came by an old bookmark is sent on to an address without the id.
        if request.method == "GET" and "patient" in visit.given and "authorization" not in request.headers:
            return visit.go_to(visit.path, visit.given)
        return await run_in_threadpool(view, visit)

    return answer
