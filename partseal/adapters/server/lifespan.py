"""The server's side of ASGI's lifespan protocol. Unlike uvicorn's, it hands back the error that stopped a start."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import structlog

from partseal.model.errors import InputError, PartsealError

_SHUTDOWN_TIMEOUT = 10
_log = structlog.get_logger()


@asynccontextmanager
async def running(app: Any) -> AsyncIterator[dict[str, Any]]:
    """Start the app, yield its state, and stop it. Raises InputError if it cannot start."""
    state: dict[str, Any] = {}
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    events: asyncio.Queue[dict[str, str]] = asyncio.Queue()
    answer = asyncio.get_running_loop().create_future()

    async def send(message: dict[str, str]) -> None:
        if not answer.done():
            answer.set_result(message)

    events.put_nowait({"type": "lifespan.startup"})
    life = asyncio.ensure_future(app(scope, events.get, send))
    await asyncio.wait([life, answer], return_when=asyncio.FIRST_COMPLETED)
    if not answer.done() or answer.result()["type"] != "lifespan.startup.complete":
        await asyncio.wait([life], timeout=1)
        error = life.exception() if life.done() else None
        if isinstance(error, PartsealError):
            raise InputError(str(error))
        if isinstance(error, OSError):
            raise error
        if answer.done():
            raise InputError(answer.result().get("message") or "the app failed to start")
        # An app that never asked for the event does not know the protocol, which ASGI allows.
        if error and events.empty():
            raise error
    try:
        yield state
    finally:
        events.put_nowait({"type": "lifespan.shutdown"})
        if not life.done():
            answer = asyncio.get_running_loop().create_future()
            await asyncio.wait([life, answer], timeout=_SHUTDOWN_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() or answer.result()["type"] != "lifespan.shutdown.complete":
                _log.error("the app did not stop cleanly", exc_info=life.exception() if life.done() else None)
