"""HTTP/1.1 without TLS, as between an edge and its agent, at a fraction of a general client's cost.

llhttp reads each answer, with none of its leniencies. A connection is used again only after one whole answer with
nothing behind it, so that no call can get another's answer. Nothing is ever sent twice.
"""

import asyncio
import re
import time
from collections import deque
from functools import lru_cache
from typing import cast

import httptools
from yarl import URL

from partseal.model.errors import BadUpstream
from partseal.node.exchange import Answer, Unreachable, plain_headers
from partseal.protocols.messages import Headers

_TOKEN = rb"[\w!#$%&'*+.^`|~-]+"
_HEAD = re.compile(rb"%s [^\0- \x7f]+ HTTP/1\.1\r\n(?:%s: [^\0-\x08\n-\x1f\x7f]*\r\n)+\r\n" % (_TOKEN, _TOKEN))
_MOST_FRAMING = 65536  # bytes of headers, trailers and chunk extensions with no body between them
_MOST_UNREAD = 131072
_SMALL = 16384  # a longer body is not worth copying behind its head


class Pool:
    """Keeps connections open for `keep_alive` seconds."""

    def __init__(self, connect_timeout: float, keep_alive: float) -> None:
        self._connect_timeout, self._keep_alive = connect_timeout, keep_alive
        self._idle: dict[tuple[str, int], deque[tuple[float, _Connection]]] = {}
        self._open: set[_Connection] = set()
        self._sweep: asyncio.TimerHandle | None = None

    async def send(self, method: str, url: URL, headers: Headers, body: bytes) -> Answer:
        """Return the answer once its headers have come. Raise Unreachable if nothing was sent, or else BadUpstream."""
        address, host, target = _parts(url)
        head = _head(method, target, {"host": host, "accept": "*/*", **headers}, len(body))
        connection = self._take(address) or await self._connect(address)
        exchange = connection.exchange = _Exchange(connection.transport, has_body=method != "HEAD")
        try:
            connection.transport.writelines([head + body] if len(body) < _SMALL else [head, body])
            while not exchange.status:
                await exchange.news()
        except BaseException:
            exchange.close()
            raise
        return Answer(exchange.status, exchange.headers, exchange.read, exchange.close)

    def close(self) -> None:
        if self._sweep is not None:
            self._sweep.cancel()
        for connection in [*self._open]:
            connection.transport.abort()

    def keep(self, connection: "_Connection") -> None:
        self._idle.setdefault(connection.address, deque()).append((time.monotonic() + self._keep_alive, connection))
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(self._keep_alive, self._close_idle)

    def forget(self, connection: "_Connection") -> None:
        self._open.discard(connection)

    def _take(self, address: tuple[str, int]) -> "_Connection | None":
        idle = self._idle.get(address)
        while idle and idle[-1][0] > time.monotonic():
            if not (connection := idle.pop()[1]).transport.is_closing():
                return connection
        return None

    async def _connect(self, address: tuple[str, int]) -> "_Connection":
        connection = _Connection(self, address)
        try:
            async with asyncio.timeout(self._connect_timeout):
                await asyncio.get_running_loop().create_connection(lambda: connection, *address)
        except OSError:
            raise unreachable() from None
        if connection.transport.is_closing():
            raise unreachable()
        self._open.add(connection)
        return connection

    def _close_idle(self) -> None:
        for idle in self._idle.values():
            while idle and idle[0][0] <= time.monotonic():
                idle.popleft()[1].transport.close()
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(self._keep_alive, self._close_idle) if any(self._idle.values()) else None


def unreachable() -> Unreachable:
    return Unreachable("the agent or next node took no connection")


def broke() -> BadUpstream:
    return BadUpstream("upstream.failed", "the connection to the agent or next node broke")


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: Pool, address: tuple[str, int]) -> None:
        self._pool, self.address = pool, address
        self.exchange: _Exchange | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (exchange := self.exchange) is None:
            self.transport.abort()  # these bytes answer nothing
        elif exchange.feed(data):
            self.exchange = None
            # With some of the request unsent, the agent would take the next request for the rest of it.
            if exchange.reusable and not self.transport.get_write_buffer_size():
                self._pool.keep(self)
            else:
                self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.forget(self)
        if (exchange := self.exchange) is not None:
            self.exchange = None
            exchange.end(whole=exchange.ends_at_close and error is None)

    def eof_received(self) -> None:
        """Closing would first wait to send the rest of a request that nobody reads."""
        self.transport.abort()


class _Exchange:
    """One answer. The `on_` methods are the parser's."""

    def __init__(self, transport: asyncio.Transport, *, has_body: bool) -> None:
        self.status = 0
        self.headers: Headers = {}
        self.reusable = self.ends_at_close = False
        self._transport, self._has_body = transport, has_body
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._raw_headers: list[tuple[bytes, bytes]] = []
        self._unread: list[bytes] = []
        self._unread_size = self._framing = 0
        self._whole = self._paused = False
        self._waiter: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        while not self._unread and not self._whole:
            await self.news()
        chunk, self._unread, self._unread_size = b"".join(self._unread), [], 0
        self._resume()
        return chunk

    async def news(self) -> None:
        if self._parser is None:
            raise broke()
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def close(self) -> None:
        if self._parser is not None:
            self.end(whole=False)
            self._transport.abort()

    def feed(self, data: bytes) -> bool:
        """Take the next bytes, and say whether the exchange is over."""
        if self._parser is None:
            return True
        self._framing += len(data)
        try:
            self._parser.feed_data(data)
            failed = self._framing > _MOST_FRAMING and not self._whole
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            failed, self.reusable = True, False
        if failed or self._whole:
            self.end(whole=self._whole)
            return True
        if self._unread_size > _MOST_UNREAD and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()
        return False

    def end(self, *, whole: bool) -> None:
        if self._parser is not None:
            self._parser, self._whole = None, whole
            self._resume()
            self._wake()

    def on_message_begin(self) -> None:
        if self._whole:
            raise ValueError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            self._raw_headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status, headers = self._parser.get_status_code(), plain_headers(self._raw_headers)
        self._raw_headers = []
        if 100 <= status < 200 and status != 101:
            return  # the real answer follows
        coding = headers.get("transfer-encoding")
        if status < 200 or (coding is not None and coding.lower() != "chunked"):
            raise ValueError("not an answer that this client can read")
        self.status, self.headers, self._framing = status, headers, 0
        self.ends_at_close = coding is None and "content-length" not in headers
        self._whole = not self._has_body

    def on_body(self, body: bytes) -> None:
        if not self._whole:
            self._unread.append(body)
            self._unread_size, self._framing = self._unread_size + len(body), 0

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            self._whole, self.reusable = True, self._has_body and self._parser.should_keep_alive()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            if not self._transport.is_closing():
                self._transport.resume_reading()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


@lru_cache(maxsize=256)
def _parts(url: URL) -> tuple[tuple[str, int], str, str]:
    """Return where to connect, the Host header, and the request's target."""
    return (url.raw_host or "", url.port or 80), url.host_port_subcomponent or "", url.raw_path_qs


def _head(method: str, target: str, headers: Headers, length: int) -> bytes:
    """Raise Unreachable for a name or value that would end its line. The length is always the body's own."""
    headers.pop("transfer-encoding", None)
    headers.pop("content-length", None)
    if length or method not in ("GET", "HEAD", "OPTIONS"):
        headers["content-length"] = str(length)
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    head = "\r\n".join(lines).encode()
    if head.count(b"\n") != len(lines) - 1 or not _HEAD.fullmatch(head):
        raise Unreachable("the request has an address or a header that HTTP cannot carry")
    return head
