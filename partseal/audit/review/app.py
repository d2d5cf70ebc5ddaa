"""The review page: read-only, without scripts, and every view of the logs is recorded before it is shown."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from itertools import islice
from typing import Any, get_args

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException

from partseal.audit import export, journey, lineage, outcomes, reports
from partseal.audit.disclosures import Access, PatientReport
from partseal.audit.log import AuditLog
from partseal.audit.query import Filter, Logs
from partseal.audit.review.rendering import render
from partseal.audit.review.watch import Watch
from partseal.audit.sources import Source, read_entry
from partseal.audit.verification import Witnesses
from partseal.model.errors import InputError, PartsealError, Refused

PAGE = 50
_MAX_ROWS = 1000


def review_app(sources: Callable[[], Sequence[Source]], witnesses: Witnesses, log: AuditLog) -> FastAPI:
    """Return the pages, which work only behind a Gate."""
    watch = Watch(sources, witnesses)
    pages = _Pages(watch, log, asks_witness=bool(witnesses.urls))
    style = (files("partseal.audit.review") / "templates" / "style.css").read_bytes()

    async def keep_signing() -> None:
        while True:
            await log.tick()
            await asyncio.sleep(1)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watch.start()
        signing = asyncio.create_task(keep_signing())
        yield
        signing.cancel()
        watch.stop()
        log.close()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.include_router(pages.router())

    @app.get("/style.css")
    def style_sheet() -> Response:
        return Response(style, media_type="text/css")

    @app.exception_handler(PartsealError)
    @app.exception_handler(HTTPException)
    def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, cause = error.status_code, error.detail
        else:
            status, cause = error.status if isinstance(error, Refused) else 400, str(error)
        signed_in = hasattr(request.state, "reviewer")
        return pages.show("error", request, status, cause=cause) if signed_in else Response(cause, status)

    return app


class _Pages:
    def __init__(self, watch: Watch, log: AuditLog, *, asks_witness: bool) -> None:
        self._watch, self._log, self._asks_witness = watch, log, asks_witness
        self.paths: dict[str, Callable[[Request], Response]] = {
            "/": self.activity,
            "/message": self.message,
            "/patient": self.patient,
            "/emergencies": self.emergencies,
            "/permits": self.permits,
            "/verification": self.verification,
            "/export": self.download,
        }

    def router(self) -> APIRouter:
        router = APIRouter()
        for path, page in self.paths.items():
            router.get(path)(page)
        return router

    def show(self, page: str, request: Request, status: int = 200, **values: Any) -> Response:
        values |= {"page": page, "asked": _asked(request), "verdict": self._watch.verdict()}
        values |= {"reviewer": request.state.reviewer, "root": request.scope["root_path"]}
        return HTMLResponse(render(f"{page}.html", asks_witness=self._asks_witness, **values), status)

    def activity(self, request: Request) -> Response:
        try:
            wanted, before = _activity_filter(request), _cursor(request.query_params.get("before", ""))
            with self._reading("activity", request) as logs:
                before = before or {log: size + 1 for log, size in logs.sizes().items()}
                records = [*islice(logs.newest(wanted, before), PAGE + 1)]
                before |= {record.log: record.number for record in records[:PAGE]}
                return self.show(
                    "activity",
                    request,
                    cause=None,
                    records=[*outcomes.steps(logs, records[:PAGE])],
                    older="_".join(f"{log}.{number}" for log, number in before.items()) if records[PAGE:] else None,
                    bars=reports.over_time(logs, wanted),
                    denials=reports.top_denials(logs, wanted),
                    awaiting=sum(review is None for _, review in reports.emergencies(logs)),
                    permits=len(reports.permits_without_receipt(logs, Filter().until)),
                    names=sorted({source.node for source in logs.sources}),
                )
        except InputError as error:
            return self.show("activity", request, 400, cause=str(error), names=(), records=())

    def message(self, request: Request) -> Response:
        found, links = None, {}
        if message_id := _asked(request).get("message"):
            with self._reading("trace", request) as logs:
                found = journey.trace(logs, journey.message_of(logs, message_id))
                links["It was made from"] = lineage.back(logs, found.message_id)
                links["Made from it"] = lineage.forward(logs, found.message_id)
        return self.show("message", request, 404 if found and not found.steps else 200, journey=found, links=links)

    def patient(self, request: Request) -> Response:
        wanted = Filter.parse(_asked(request))
        if wanted.patient is None:
            return self.show("patient", request, report=None)
        with self._reading("patient", request) as logs:
            report = PatientReport(logs, wanted)
        accesses = [*report.accesses()][::-1]
        readers: dict[str, list[Access]] = {}
        for access in accesses:
            if access.fate == "read":
                readers.setdefault(access.reader, []).append(access)
        lookups = Counter(record.actor for record in report.lookups)
        return self.show("patient", request, report=accesses, readers=readers, lookups=lookups, most=_MAX_ROWS)

    def emergencies(self, request: Request) -> Response:
        with self._reading("emergencies", request) as logs:
            return self.show("emergencies", request, accesses=reports.emergencies(logs), most=_MAX_ROWS)

    def permits(self, request: Request) -> Response:
        with self._reading("permits", request) as logs:
            permits = reports.permits_without_receipt(logs, Filter.parse(_asked(request)).until)
        return self.show("permits", request, permits=permits, most=_MAX_ROWS)

    def verification(self, request: Request) -> Response:
        return self.show("verification", request)

    def download(self, request: Request) -> Response:
        form: Any = request.query_params.get("format", "jsonl")
        if form not in get_args(export.Format):
            raise InputError("the formats are jsonl, csv, ocsf and fhir")
        wanted = _activity_filter(request)
        with self._reading("export", request) as logs:
            next(logs.oldest(wanted), None)  # an error must come before the download starts

        def chunks() -> Iterator[str]:
            with Logs(self._watch.sources) as logs:
                lines = export.export(logs, logs.oldest(wanted), form)
                while chunk := "".join(islice(lines, 500)):
                    yield chunk

        name, kind = (
            ("csv", "text/csv") if form == "csv" else (f"{form}.ndjson".replace("jsonl.", ""), "application/x-ndjson")
        )
        headers = {"content-disposition": f'attachment; filename="audit.{name}"'}
        return StreamingResponse(chunks(), media_type=kind, headers=headers)

    def _reading(self, what: str, request: Request) -> Logs:
        self._log.record_now(read_entry(request.state.reviewer, what, _asked(request)))
        return Logs(self._watch.sources)


def _asked(request: Request) -> dict[str, str]:
    return {name: text for name in Filter._fields if (text := request.query_params.get(name, "")).strip()}


def _activity_filter(request: Request) -> Filter:
    asked = _asked(request)
    event = asked.pop("event", "all" if "id" in asked else "decision")
    return Filter.parse(asked if event == "all" else asked | {"event": event})


def _cursor(text: str) -> dict[int, int]:
    try:
        return {int(log): int(number[:18]) for log, number in (pair.split(".") for pair in text.split("_") if pair)}
    except ValueError:
        raise InputError("this link to older entries is not whole; apply the filters again") from None
