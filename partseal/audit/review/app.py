"""The review page. It has no scripts, and every view of the logs is recorded before it is shown."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from partseal.audit.log import AuditLog
from partseal.audit.review.routes import router
from partseal.audit.review.tokens import Tokens
from partseal.audit.review.visit import Site, Visit
from partseal.audit.review.watch import Watch
from partseal.audit.sources import Source
from partseal.audit.verification import Witnesses
from partseal.model.errors import PartsealError, Refused


def review_app(sources: Callable[[], Sequence[Source]], witnesses: Witnesses, log: AuditLog) -> FastAPI:
    """Return the pages, which work only behind a Gate."""
    watch = Watch(sources, witnesses)
    site = Site(watch, log, Tokens())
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
    app.include_router(router(site))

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
        return Visit(site, request).show("error", None, status, cause=cause) if signed_in else Response(cause, status)

    return app
