"""One HTTP call in ext_proc's messages: ASGI towards the caller, and an Agent towards the agent.

In the full-duplex mode Envoy holds a side's headers until they are answered, and forwards only the chunks that it is
given back. So no byte of either body passes unless the pipeline wrote it, and every header but ours is removed.

A path prefix is taken off here, so Envoy must not rewrite it. Envoy may close the connection of a caller that is
refused while it is still sending.
"""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Iterable, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias
from urllib.parse import quote

from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.service.ext_proc import v3 as proc
from envoy_data_plane.envoy.type.v3 import HttpStatus, StatusCode
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from grpclib.server import Stream
from h2.exceptions import H2Error

from partseal.adapters.asgi import Scope
from partseal.model.errors import BadUpstream, Refused
from partseal.node.exchange import CALLER_HEADER, Answer, Unreachable, plain_headers
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import Headers, HttpRequest

Messages: TypeAlias = Stream[proc.ProcessingRequest, proc.ProcessingResponse]

_CHUNK = 64 * 1024  # the most that Envoy recommends in one message
_DETAILS = "response.code_details"
_NO_CONNECTION = re.compile(r"no_healthy_upstream|upstream_reset_before_response_started\{\w*connection_failure")
# Removed by name too, since Envoy's forward_rules can keep a header from this node's sight.
_CREDENTIALS = ("authorization", "proxy-authorization", "cookie", "dpop", "x-client-cert", "x-forwarded-client-cert")


class _Side:
    """What Envoy has shown of the request or of the reply."""

    def __init__(self, name: str, head: proc.HttpHeaders) -> None:
        self.name = name
        self.pairs = _pairs(head.headers)
        self.headers = plain_headers(self.pairs)
        self.bodiless = self.ended = head.end_of_stream
        self.trailers: Headers | None = None


class EnvoyCall:
    def __init__(self, messages: Messages, patience: float, host: str) -> None:
        """The agent gets `host` in the place of the caller's Host header, which nothing has inspected."""
        self._messages, self._patience, self._host = messages, patience, host
        self._request: _Side | None = None
        self._reply: _Side | None = None
        self._received = self._asked = self._streaming = False
        self._head: Headers = {}
        self._held: list[bytes] = []
        self._waits: set[asyncio.Timeout] = set()
        self._dropped = asyncio.Event()
        self.answered = False
        self.fault: str | None = None  # a mistake in Envoy's settings that showed only after the call began

    async def begin(self) -> proc.ProcessingRequest:
        first = await self._next(self._patience)
        if first.request_headers is not None:
            self._request = _Side("request", first.request_headers)
        return first

    def scope(self, proxy_certificate: bytes) -> Scope:
        assert self._request is not None
        head = self._request.headers
        path, _, query = head.get(":path", "").encode("latin-1").partition(b"?")
        headers = [pair for pair in self._request.pairs if not pair[0].startswith(b":")]
        return {
            "type": "http",
            "method": head.get(":method", ""),
            "raw_path": path,
            "query_string": query,
            "headers": [(b"host", head.get(":authority", "").encode("latin-1")), *headers],
            "extensions": {"tls": {"client_cert_chain": [ssl.DER_cert_to_PEM_cert(proxy_certificate)]}},
        }

    async def receive(self) -> MutableMapping[str, Any]:
        assert self._request is not None
        if self._received:
            await self._dropped.wait()
        else:
            with suppress(BadUpstream):
                chunk = await self._read(self._request)
                self._received = self._request.ended
                return {"type": "http.request", "body": chunk, "more_body": not self._received}
        return {"type": "http.disconnect"}

    async def ask_agent(self, request: HttpRequest, caller: str) -> Answer:
        """Have Envoy send `request` in the place of the caller's, and return what its upstream answers."""
        side = self._request
        if self._asked or side is None or not side.ended or (side.bodiless and request.body):
            raise BadUpstream("upstream.failed", "through Envoy the agent gets one call, in the place of the caller's")
        self._asked = True
        headers = {**request.headers, CALLER_HEADER: quote(caller, "@:"), ":path": request.target}
        headers[":authority"] = self._host
        if not side.bodiless:
            headers["content-length"] = str(len(request.body))
        if request.method != side.headers.get(":method"):
            headers[":method"] = request.method
        change = proc.CommonResponse(header_mutation=_replacing((*side.headers, *_CREDENTIALS), headers))
        await self._say(request_headers=proc.HeadersResponse(response=change))
        if not side.bodiless:
            await self._write(side, request.body, last=True)

        message = await self._next()
        _check_reached(message)
        if (head := message.response_headers) is None:
            self.fault = "response_header_mode must be SEND"
            raise BadUpstream("envoy.misconfigured", self.fault)
        self._reply = reply = _Side("response", head)
        return Answer(int(reply.headers[":status"]), reply.headers, lambda: self._read(reply), lambda: None)

    async def send(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self._head = {":status": str(message["status"]), **plain_headers(message["headers"])}
            self._head.pop("content-length", None)
            return
        body, last, reply = message["body"], not message.get("more_body"), self._reply
        if reply is not None and not reply.bodiless and (self._streaming or reply.ended or not last):
            if not self._streaming:
                change = proc.CommonResponse(header_mutation=_replacing(reply.headers, self._head))
                await self._say(response_headers=proc.HeadersResponse(response=change))
            self._streaming = True
            await self._write(reply, body, last=last)
        elif not self._asked and (self._streaming or not last):
            await self._stream_instead(body, last)
        else:
            # Only a reply that had no body can be left with several chunks, and they are few.
            self._held.append(body)
            if last:
                await self._answer_instead(int(self._head.pop(":status")), self._head, b"".join(self._held))
        self.answered = last

    async def refuse(self, error: Refused) -> None:
        """End the call with a refusal. If its reply has begun, Envoy resets it."""
        head = self._request.headers if self._request else {}
        request = HttpRequest(head.get(":method", ""), head.get(":path", ""), head, b"") if head else None
        status, headers, body = refusal(error, request)
        with suppress(BadUpstream):
            await self._answer_instead(status, {**headers, "cache-control": "no-store"}, body)
            self.answered = not self._streaming

    def drop(self) -> None:
        """Envoy has gone: end every wait for it, now and later."""
        self._dropped.set()
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def _answer_instead(self, status: int, headers: Headers, body: bytes) -> None:
        code = HttpStatus(code=StatusCode(status))
        answer = proc.ImmediateResponse(status=code, headers=_replacing((), headers), body=body, details="partseal")
        await self._say(immediate_response=answer)

    async def _stream_instead(self, body: bytes, last: bool) -> None:
        """Stream an answer that came from another node, and not from Envoy's upstream."""
        if not self._streaming:
            head = proc.HttpHeaders(headers=core.HeaderMap(headers=[*map(_header, self._head.items())]))
            await self._say(streamed_immediate_response=proc.StreamedImmediateResponse(headers_response=head))
        self._streaming = True
        for chunk in _chunks(body, last):
            await self._say(streamed_immediate_response=proc.StreamedImmediateResponse(body_response=chunk))

    async def _read(self, side: _Side) -> bytes:
        while not side.ended:
            message = await self._next()
            if (body := getattr(message, f"{side.name}_body")) is not None:
                side.ended = body.end_of_stream
                if body.body:
                    return bytes(body.body)
            elif (trailers := getattr(message, f"{side.name}_trailers")) is not None:
                side.ended, side.trailers = True, plain_headers(_pairs(trailers.trailers))
            else:
                raise _broke()
        return b""

    async def _write(self, side: _Side, body: bytes, *, last: bool) -> None:
        for chunk in _chunks(body, last and side.trailers is None):
            change = proc.CommonResponse(body_mutation=proc.BodyMutation(streamed_response=chunk))
            await self._say(**{f"{side.name}_body": proc.BodyResponse(response=change)})
        if last and side.trailers is not None:
            none_left = proc.TrailersResponse(header_mutation=_replacing(side.trailers, {}))
            await self._say(**{f"{side.name}_trailers": none_left})

    async def _next(self, patience: float | None = None) -> proc.ProcessingRequest:
        async with self._while_there(patience):
            message = await self._messages.recv_message()
        if message is None:
            self.drop()
            raise _broke()
        return message

    async def _say(self, **answer: Any) -> None:
        async with self._while_there(self._patience):
            await self._messages.send_message(proc.ProcessingResponse(**answer))

    @asynccontextmanager
    async def _while_there(self, patience: float | None) -> AsyncIterator[None]:
        if self._dropped.is_set():
            raise _broke()
        wait = asyncio.timeout(patience)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except (OSError, H2Error, ProtocolError, StreamTerminatedError):
            self._dropped.set()
            raise _broke() from None
        finally:
            self._waits.discard(wait)


def _check_reached(message: proc.ProcessingRequest) -> None:
    """Raise if Envoy says that this answer is its own, and not the agent's."""
    found = message.attributes.get("envoy.filters.http.ext_proc")
    details = found.fields[_DETAILS].string_value if found and _DETAILS in found.fields else None
    if details and _NO_CONNECTION.match(details):
        raise Unreachable("Envoy could make no connection to the agent")
    if details and details != "via_upstream":
        raise BadUpstream("upstream.failed", "Envoy got no answer from the agent")


def _replacing(old: Iterable[str], new: Headers) -> proc.HeaderMutation:
    overwrite = core.HeaderValueOptionHeaderAppendAction.OVERWRITE_IF_EXISTS_OR_ADD
    return proc.HeaderMutation(
        remove_headers=[name for name in dict.fromkeys(old) if name not in new and not name.startswith(":")],
        set_headers=[core.HeaderValueOption(header=_header(each), append_action=overwrite) for each in new.items()],
    )


def _header(pair: tuple[str, str]) -> core.HeaderValue:
    return core.HeaderValue(key=pair[0], raw_value=pair[1].encode("latin-1"))


def _pairs(headers: core.HeaderMap | None) -> list[tuple[bytes, bytes]]:
    return [(each.key.encode(), each.raw_value or each.value.encode()) for each in (headers.headers if headers else ())]


def _chunks(body: bytes, last: bool) -> Iterable[proc.StreamedBodyResponse]:
    for start in range(0, len(body) or last, _CHUNK):
        end = start + _CHUNK
        yield proc.StreamedBodyResponse(body=body[start:end], end_of_stream=last and end >= len(body))


def _broke() -> BadUpstream:
    return BadUpstream("upstream.failed", "Envoy dropped the call")
