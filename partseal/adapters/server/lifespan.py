"""The server's side of ASGI's lifespan protocol. Unlike uvicorn's, it hands back the error that stopped a start."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import structlog

from partseal.adapters.server.listener import Listener
from partseal.model.errors import InputError, PartsealError

HOSTING = "partseal.hosting"

_SHUTDOWN_TIMEOUT = 10
_log = structlog.get_logger()


class Hosting(NamedTuple):
    """What partseal's own server tells an app as it starts, in the scope under `HOSTING`."""

    workers: int
    listeners: list[Listener]  # those that the app opens, which the server drains after its own


@asynccontextmanager
async def running(app: Any, hosting: Hosting | None = None) -> AsyncIterator[dict[str, Any]]:
    """Start the app, yield its state, and stop it. Raises InputError if it cannot start."""
    state: dict[str, Any] = {}
    scope: dict[str, Any] = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    scope[HOSTING] = hosting or Hosting(1, [])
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
