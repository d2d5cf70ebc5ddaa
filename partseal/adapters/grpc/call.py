"""One gRPC call on its way through the pipeline, which answers it in JSON-RPC.

The message stays unread, but for its first bytes, until the pipeline has authenticated the caller and has the memory.
"""

import asyncio
import re
import struct
import sys
import zlib
from base64 import b64encode
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import orjson
import structlog

from partseal.adapters import asgi
from partseal.adapters.grpc.connection import Stream
from partseal.model.errors import Refused
from partseal.node import deadlines
from partseal.node.calls import handle
from partseal.node.exchange import Agent, Incoming, heavy
from partseal.node.node import Node
from partseal.protocols.a2a import protobuf, statuses
from partseal.protocols.a2a.statuses import Status
from partseal.protocols.a2a.translation import GRPC_SERVICE, GRPC_TYPE
from partseal.protocols.events import EventReader
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, Limits

log = structlog.get_logger("partseal")

_PREFIX = struct.Struct(">?I")  # whether the message is compressed, and its size
_HEAD = 1024  # bytes in which to look for the tenant
_CODINGS = ("gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_START = {":status": "200", "content-type": GRPC_TYPE, "grpc-accept-encoding": ",".join(("identity", *_CODINGS))}
_PASSED_BACK = ("a2a-extensions", "partseal-receipt", "retry-after", "www-authenticate")
_MOST_TRAILERS = 7000  # clients fail a call whose metadata passes 8 KiB
_UNQUOTED = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_AUTHORITY = re.compile(r"[A-Za-z0-9._:\[\]-]{1,260}")
_LATE = Status("DEADLINE_EXCEEDED", "the call's deadline has passed")
_CUT_SHORT = Status("UNAVAILABLE", "this node could not finish the call")


async def serve(node: Node, agent: Agent | None, stream: Stream) -> None:
    headers = stream.headers
    if headers[":method"] != "POST" or headers.get("content-type") not in (GRPC_TYPE, f"{GRPC_TYPE}+proto"):
        return stream.end({":status": "415"})
    method = protobuf.METHODS.get(headers[":path"].removeprefix(GRPC_SERVICE))
    reply = _Reply(stream, method)
    if method is None or not headers[":path"].startswith(GRPC_SERVICE):
        return reply.end(Status("UNIMPLEMENTED", f"only the methods of {GRPC_SERVICE.strip('/')} are served"))
    seconds, limits = deadlines.seconds_in(headers), node.config.limits
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, reply.end, _LATE)
    try:
        async with asyncio.timeout(limits.header_timeout):
            compressed, size = _PREFIX.unpack(await _read_exactly(stream, _PREFIX.size))
            head = await _read_exactly(stream, min(size, _HEAD))
        coding = headers.get("grpc-encoding", "identity") if compressed else None
        if coding not in (None, *_CODINGS):
            return reply.end(Status("UNIMPLEMENTED", "only gzip and deflate can be inspected"))
        # The pipeline is never cancelled, since it records how a call ended. It hears that the caller has left.
        outgoing = await handle(node, _incoming(node, stream, head, size, coding), agent)
        await asgi.respond(outgoing, reply.receive, reply.send, limits.stream_idle_timeout)
    except TimeoutError:
        reply.end(Status("DEADLINE_EXCEEDED", "the request did not arrive in time"))
    except Refused as error:
        reply.end(Status("INVALID_ARGUMENT", str(error)))
    except Exception as error:
        # Only the type: an exception's text may quote content.
        log.error("call failed", error=type(error).__name__)
    finally:
        if timer:
            timer.cancel()
        reply.end(_CUT_SHORT)
    return None


async def _read_exactly(stream: Stream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += await stream.read(size - len(data))
    return data


def _incoming(node: Node, stream: Stream, head: bytes, size: int, coding: str | None) -> Incoming:
    said, connection, left = stream.headers, stream.connection, size - len(head)
    headers = {name: text for name, text in said.items() if not name.startswith((":", "content-", "if-"))}
    headers |= {"content-type": GRPC_TYPE, "content-length": str(size), "a2a-version": said.get("a2a-version") or "1.0"}
    headers |= {"content-encoding": coding} if coding else {}
    unread = [head] if head else []

    async def read() -> bytes:
        nonlocal left
        if unread:
            stream.expect(left)
            return unread.pop()
        if not left:
            stream.drop_the_rest()
            return b""
        chunk = await stream.read(left)
        left -= len(chunk)
        return chunk

    authority = said.get(":authority", "")
    host = node.config.grpc_public_address or (authority if _AUTHORITY.fullmatch(authority) else "localhost")
    listener = connection.admit, stream.left.is_set
    target = _recipient(head, coding) + said[":path"]
    return Incoming(
        "POST", target, headers, read, f"https://{host}", connection.certificate, *listener, left=stream.left
    )


def _recipient(head: bytes, coding: str | None) -> str:
    """A gRPC address has no path, so the card gives the tenant `to/NAME` in the place of /to/NAME."""
    if coding:
        with suppress(zlib.error):
            head = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, _HEAD)
    word, name, *_ = *protobuf.first_tenant(head).split("/"), ""
    return f"/to/{quote(unquote(name), safe='')}" if word == "to" and name else ""


class _Reply:
    """Takes the pipeline's answer as an ASGI server would. The status is OK only if all of that answer has come."""

    def __init__(self, stream: Stream, method: protobuf.Method | None) -> None:
        self._stream, self._kind = stream, method and method.reply
        self._start: Headers = {**_START}  # empty once it is sent
        self._status, self._missing = 200, 0
        self._pieces: list[bytes] = []
        self._events: EventReader | None = None

    async def receive(self) -> dict[str, str]:
        await self._stream.left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            headers = {name.decode(): text.decode("latin-1") for name, text in message["headers"]}
            self._start |= {name: headers[name] for name in _PASSED_BACK if name in headers}
            self._status, self._missing = message["status"], int(headers.get("content-length", 0))
            self._events = None if "content-length" in headers else EventReader(Limits(body=sys.maxsize))
        elif self._events is not None:
            for event in self._events.feed(message["body"]):
                await self._write(event.data)
            if not message.get("more_body"):
                self.end(None)
        elif message["body"]:
            self._pieces.append(message["body"])
            self._missing -= len(message["body"])
            # Now, and not at the body's end, after which a large reply no longer counts in the memory budget.
            if not self._missing:
                await self._write(b"".join(self._pieces))
                self.end(None)

    def end(self, status: Status | None) -> None:
        if not self._stream.left.is_set():
            self._stream.end(self._start | ({"grpc-status": "0"} if status is None else _trailers(status)))

    async def _write(self, body: bytes) -> None:
        self._pieces.clear()
        written = await heavy(len(body) * protobuf.SLOWER_THAN_JSON, self._convert, body)
        if isinstance(written, Status):
            return self.end(written)
        if self._start:
            self._stream.send_headers(self._start)
            self._start = {}
        return await self._stream.write(written)

    def _convert(self, body: bytes) -> bytes | Status:
        tree = orjson.loads(body)
        if "error" in tree:
            return statuses.of_jsonrpc(tree["error"], self._status)
        try:
            data = protobuf.to_protobuf(self._kind, tree["result"])
        except Fault as fault:
            return statuses.of_jsonrpc({"code": -32006, "message": f"the agent did run, but its reply {fault}"})
        return _PREFIX.pack(False, len(data)) + data


def _trailers(status: Status) -> Headers:
    """What would not fit is cut: first the text, and then the details."""
    short = status._replace(message=status.message.encode()[:1000].decode(errors="ignore"))
    for each in (status, short, short._replace(details=status.details[:1]), short._replace(details=())):
        trailers = {"grpc-status": str(each.number), "grpc-message": quote(each.message.strip(), _UNQUOTED)}
        if each.details:
            trailers["grpc-status-details-bin"] = b64encode(protobuf.write_details(each)).decode().rstrip("=")
        if sum(map(len, trailers.values())) <= _MOST_TRAILERS:
            break
    return trailers
