"""Between ASGI and the pipeline."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import aclosing
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import quote, urlsplit

from partseal.crypto.packet import proof_of
from partseal.identity import tls
from partseal.model.errors import Malformed, Unavailable
from partseal.node.exchange import Chunks, Incoming, Outgoing, plain_headers
from partseal.node.sockets import Caller
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import HttpRequest

Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

ADMITTED = "partseal.admitted"  # in a scope: what to call with the name of the verified caller
HAS_LEFT = "partseal.has_left"  # and what says whether that caller has hung up
CALLER = "partseal.caller"  # and for a WebSocket, that caller's end of it

_MAX_RECEIPT = 3000  # proxies refuse larger headers
_SCHEMES = {"ws": "http", "wss": "https"}
_HOST = re.compile(r"[A-Za-z0-9._:\[\]-]{1,260}")


def incoming_of(scope: Scope, receive: Receive, public_url: str | None) -> Incoming:
    headers = plain_headers(scope["headers"])
    raw_path: bytes | None = scope.get("raw_path")
    path = quote(scope["path"], safe="/:") if raw_path is None else raw_path.decode("latin-1").partition("?")[0]
    scheme = scope.get("scheme", "https")
    base_url, prefix = _base(public_url, _SCHEMES.get(scheme, scheme), headers.get("host"), scope.get("root_path", ""))
    # A proxy in front may have taken the prefix off already, or not.
    if prefix and (path == prefix or path.startswith(prefix + "/")):
        path = path[len(prefix) :] or "/"
    query: bytes = scope.get("query_string", b"")
    more = True

    async def read() -> bytes:
        nonlocal more
        while more:
            message = await receive()
            if message["type"] != "http.request":
                raise Malformed("request.cut-short", "the caller left before its request was whole")
            more = message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    target = f"{path}?{query.decode('latin-1')}" if query else path
    listener = scope.get(ADMITTED), scope.get(HAS_LEFT, bool)
    return Incoming(scope.get("method", "GET"), target, headers, read, base_url, tls.certificate_of(scope), *listener)


async def respond(outgoing: Outgoing, receive: Receive, send: Send, patience: float) -> None:
    """Send the answer. A stream is read only as fast as the caller takes it, and ends when the caller leaves."""
    status, headers, body, receipt = outgoing
    if receipt is not None and receipt.manifest.receipts and len(proof := proof_of(receipt)) <= _MAX_RECEIPT:
        headers["partseal-receipt"] = proof
    raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
    if isinstance(body, bytes):
        if status not in (204, 304):
            raw.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": raw})
        await send({"type": "http.response.body", "body": body})
        return
    async with aclosing(body):
        await send({"type": "http.response.start", "status": status, "headers": raw})
        sending = [math.inf]
        tasks = [asyncio.create_task(_pour(body, send, sending)), asyncio.create_task(_gone(receive))]
        try:
            # A timer for each chunk would be a tenth of what a frame of live sound costs.
            while (left := min(patience, sending[0] + patience - time.monotonic())) > 0:
                if (await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED))[0]:
                    break
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def serve_socket(
    handle: Callable[[Incoming, Caller], Awaitable[Outgoing | None]],
    scope: Scope,
    receive: Receive,
    send: Send,
    public_url: str | None,
) -> None:
    """Have `handle` serve a WebSocket. If it returns an answer instead, that refuses the handshake."""
    if CALLER not in scope:
        # Another server may inflate frames without a bound, and log the key in an address.
        return await refuse_other(scope, receive, send)
    await receive()
    if refused := await handle(incoming_of(scope, receive, public_url), scope[CALLER]):
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in refused.headers.items()]
        await send({"type": "websocket.http.response.start", "status": refused.status, "headers": raw})
        await send({"type": "websocket.http.response.body", "body": refused.body})
    return None


async def refuse_other(scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse what cannot be inspected, such as a WebSocket."""
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.close", "code": 1008})


def not_ready(incoming: Incoming) -> Outgoing:
    error = Unavailable("node.not-ready", "the policy has not been loaded")
    return Outgoing(*refusal(error, HttpRequest(incoming.method, incoming.target, incoming.headers, b"")))


async def _pour(body: Chunks, send: Send, sending: list[float]) -> None:
    """`sending` holds the time since which the caller has not taken a chunk, if one is waiting."""
    async for chunk in body:
        sending[0] = time.monotonic()
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        sending[0] = math.inf
    await send({"type": "http.response.body", "body": b""})


async def _gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@lru_cache(maxsize=64)
def _base(public_url: str | None, scheme: str, host: str | None, root_path: str) -> tuple[str, str]:
    """Return the URL at which the caller reached this node, and its path."""
    if public_url is None:
        public_url = f"{scheme}://{host if host and _HOST.fullmatch(host) else 'localhost'}{root_path.rstrip('/')}"
    return public_url, urlsplit(public_url).path
