"""The edge as ASGI middleware, inside the agent's own app."""

import asyncio
import os
import time
from collections.abc import MutableMapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import structlog
from starlette.authentication import AuthCredentials, SimpleUser

from partseal.adapters.asgi import App, Receive, Scope, Send
from partseal.adapters.edge import serve_call, start_edge
from partseal.model.errors import BadUpstream, PartsealError
from partseal.node.contexts import in_process
from partseal.node.exchange import CALLER_HEADER, Answer, plain_headers
from partseal.node.node import Node
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import load_config

log = structlog.get_logger("partseal")

_Message = MutableMapping[str, Any]
_TIME_TO_FINISH = 5  # at shutdown, for work that goes on after its reply
_OWN_CALL: Scope = {"type": "http", "asgi": {"version": "3.0"}, "http_version": "1.1", "scheme": "https"}


class PartsealMiddleware:
    """Enforce the policy on every call to an A2A app, and on every reply.

        app.add_middleware(PartsealMiddleware, home="home", name="radiologist")

    The app finds the verified caller in `scope["user"]`, and never sees the caller's credentials. Routes that are not
    A2A's are refused unless `pass_routes` lists them. `config` is a gateway's settings file, and `settings` are the
    same settings by their Python names. Client certificates reach the middleware only from a server that fills the
    ASGI `tls` extension, as `partseal.serve` does; without one, and without tokens, every call is refused.
    """

    def __init__(
        self,
        app: App,
        /,
        *,
        home: str | os.PathLike[str] | None = None,
        name: str | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._app = app
        self._load = partial(load_config, Path(config) if config else None, home=home, name=name, **settings)
        self._node: Node | None = None
        self._starting = asyncio.Lock()
        self._failure, self._retry_at = "", 0.0
        self._running: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if self._node is None:
            await self._start_late(scope)
        return await serve_call(self._node, partial(self._call_app, scope), scope, receive, send)

    async def _start(self, scope: Scope) -> None:
        own = {**_OWN_CALL, "app": scope.get("app"), "state": scope.get("state", {})}
        self._node = await start_edge(self._load(), partial(self._call_app, own), scope)

    async def _start_late(self, scope: Scope) -> None:
        """A mounted app gets no lifespan events. Callers are not known yet, so they cannot make this try often."""
        async with self._starting:
            if self._node is None and time.monotonic() >= self._retry_at:
                try:
                    await self._start(scope)
                except (PartsealError, OSError) as error:
                    if str(error) != self._failure:
                        log.error("the node cannot start", cause=str(error))
                    self._failure, self._retry_at = str(error), time.monotonic() + 1

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = [await receive()]
        try:
            await self._start(scope)
        except (PartsealError, OSError) as error:
            return await send({"type": "lifespan.startup.failed", "message": str(error)})

        async def again() -> _Message:
            if first:
                return first.pop()
            shutdown = await receive()
            if self._running:
                await asyncio.wait(self._running, timeout=_TIME_TO_FINISH)
            return shutdown

        async def closing(message: _Message) -> None:
            if message["type"] != "lifespan.startup.complete" and self._node is not None:
                node, self._node = self._node, None
                await node.close()
            await send(message)

        return await self._app(scope, again, closing)

    async def _call_app(self, outer: Scope, request: HttpRequest, caller: str) -> Answer:
        path, _, query = request.target.partition("?")
        root = outer.get("root_path", "")
        headers = {**request.headers, "content-length": str(len(request.body)), CALLER_HEADER: quote(caller, "@:")}
        host = [pair for pair in outer.get("headers", ()) if pair[0] == b"host"]
        scope = {
            **outer,
            "method": request.method,
            "path": root + unquote(path),
            "raw_path": (root + path).encode(),
            "query_string": query.encode(),
            "headers": [*host, *((name.encode(), value.encode()) for name, value in headers.items())],
            "extensions": {},
            "user": SimpleUser(caller),
            "auth": AuthCredentials(["authenticated"]),
        }
        # The app's task copies this, so that a transport inside it knows which work its calls belong to.
        work = request.headers.get("traceparent")
        token = in_process.set((self._node.name, work) if self._node and work else None)
        try:
            run = _Run(self._app, scope, request.body, self._running)
        finally:
            in_process.reset(token)
        return await run.answer()


class _Run:
    """One call of the inner app. Its reply ends at its last chunk; what the app does after that is left to finish."""

    def __init__(self, app: App, scope: Scope, body: bytes, running: set[asyncio.Task[None]]) -> None:
        self._unread = [{"type": "http.request", "body": body}]
        self._left = asyncio.Event()
        # Room for a head and one chunk, so that the app waits for a slow caller.
        self._sent: asyncio.Queue[_Message] = asyncio.Queue(2)
        self._written = self._read_all = False
        self._task = asyncio.create_task(self._run(app, scope))
        running.add(self._task)
        self._task.add_done_callback(running.discard)

    async def answer(self) -> Answer:
        try:
            start = await self._next("http.response.start")
        except BaseException:
            self._close()
            raise
        return Answer(start["status"], plain_headers(start.get("headers", ())), self._read, self._close)

    async def _read(self) -> bytes:
        while not self._read_all:
            message = await self._next("http.response.body")
            self._read_all = not message.get("more_body")
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    async def _next(self, kind: str) -> _Message:
        if (message := await self._sent.get())["type"] != kind:
            raise BadUpstream("upstream.failed", "the agent failed")
        return message

    def _close(self) -> None:
        self._left.set()
        if not self._written:
            self._task.cancel()

    async def _run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:
            # Only the type: an exception's text may quote content.
            log.error("the agent failed", error=type(error).__name__)
        await self._send({"type": "end"})

    async def _send(self, message: _Message) -> None:
        if not (self._written or self._left.is_set()):
            await self._sent.put(message)
            self._written = message["type"] == "http.response.body" and not message.get("more_body")

    async def _receive(self) -> _Message:
        if self._unread:
            return self._unread.pop()
        await self._left.wait()
        return {"type": "http.disconnect"}
