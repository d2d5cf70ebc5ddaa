"""One HTTP/1.1 connection: uvicorn's, with the client's certificate in the scope and a bound on every wait."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from partseal.adapters.asgi import ADMITTED, HAS_LEFT
from partseal.adapters.server.owners import Owners
from partseal.adapters.server.websocket import WebSocket
from partseal.node import metrics
from partseal.settings.config import Limits

_TLS_1_3 = 0x0304
_TLS_HANDSHAKE = b"\x16"


class _Refusal(Exception):
    """Stops the parser from inside one of its callbacks."""


class Connection(HttpToolsProtocol):
    """`start_tls` is given a client's first bytes if they begin a handshake, on a listener where TLS is optional."""

    start_tls: Callable[[bytes], object] | None = None
    _websocket: WebSocket | None = None

    def __init__(
        self, *arguments: Any, limits: Limits, socket: asyncio.Transport, owners: Owners, takes_sockets: bool = False
    ) -> None:
        super().__init__(*arguments)
        self._takes_sockets, self._server_state = takes_sockets, arguments[1]
        self._limits, self._owners = limits, owners
        self._admitted = partial(owners.assign, socket)
        self._socket = socket  # the transport under TLS, where unsent bytes wait
        self._tls: dict[object, object] | None = None
        self._refusal = (400, "malformed", "this is not a valid HTTP/1.1 request")
        self._unparsed = 0
        self._unsent = 0
        self._lingered = False
        self._moved_at = self.loop.time()
        self._expires: float | None = self._moved_at + limits.header_timeout  # None while a call is under way

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if session := transport.get_extra_info("ssl_object"):
            certificate = session.getpeercert(binary_form=True)
            if certificate:
                self._admitted(certificate)
            self._tls = {
                "server_cert": None,
                "client_cert_chain": (ssl.DER_cert_to_PEM_cert(certificate),) if certificate else (),
                "tls_version": _TLS_1_3,
                "cipher_suite": None,
            }

    def connection_lost(self, exc: Exception | None) -> None:
        self._owners.remove(self._socket)
        super().connection_lost(exc)

    def is_idle(self) -> bool:
        return self._expires is not None and not self.unsent()

    def data_received(self, data: bytes) -> None:
        if (start_tls := self.start_tls) is not None:
            self.start_tls = None
            if data.startswith(_TLS_HANDSHAKE):
                self.connections.discard(self)
                start_tls(data)
                return
        # The parser keeps an unfinished header or trailer to itself, however long it grows.
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > self._limits.max_headers:
            self._refuse(*self._too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[ADMITTED] = self._admitted  # type: ignore[literal-required]
        self.scope[HAS_LEFT] = self._socket.is_closing  # type: ignore[literal-required]
        if self._tls:
            self.scope["extensions"] = {"tls": self._tls}
        if self._expires is not None and self.cycle is not None:
            self._expires = self.loop.time() + self._limits.header_timeout

    def on_headers_complete(self) -> None:
        limit = self._limits.max_headers
        if self._unparsed > limit and len(self.url) + sum(len(a) + len(b) + 4 for a, b in self.headers) > limit:
            self._refusal = self._too_large()
            raise _Refusal
        if self.parser.should_upgrade():
            is_busy = self.cycle is not None and not self.cycle.response_complete
            if is_busy or not self._should_upgrade() or self.parser.get_method() != b"GET":
                self._refusal = (400, "upgrade", "this upgrade cannot be inspected here, so it is refused")
                raise _Refusal
            return
        super().on_headers_complete()
        # uvicorn would add a body's trailers to the scope's headers, where no proxy has checked them.
        self.headers = []
        self._unparsed, self._expires = 0, None

    def _should_upgrade_to_ws(self) -> bool:
        return self._takes_sockets

    def handle_websocket_upgrade(self) -> None:
        def on_lost() -> None:
            self._owners.remove(self._socket)
            self.connections.discard(self)

        self._unparsed, self._expires = 0, None
        scope: dict[str, Any] = {**self.scope}
        more = {name: scope[name] for name in (ADMITTED, HAS_LEFT, "extensions") if name in scope}
        protocol = self._websocket = WebSocket(self.config, self._server_state, self.app_state, more, on_lost)
        protocol.connection_made(self.transport)
        self.transport.set_protocol(protocol)
        head = [b"GET %s HTTP/1.1" % self.url, *(b"%s: %s" % each for each in self.scope["headers"])]
        protocol.data_received(b"\r\n".join([*head, b"", b""]))

    def shutdown(self) -> None:
        """A socket has no reply that could finish, so it is closed at once, with the code for a restart."""
        if self._websocket is None:
            super().shutdown()
        elif not self.transport.is_closing():
            self._websocket.shutdown()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self.flow.resume_reading()
        if self.pipeline:
            super().on_response_complete()
        else:
            # uvicorn's own idle timer would be reset by any stray byte, and `watch` needs none.
            self._expires = self.loop.time() + self._limits.idle_timeout

    def send_400_response(self, msg: str) -> None:
        self._refuse(*self._refusal)

    def unsent(self) -> int:
        if self._socket.is_closing():
            return 0
        return self._socket.get_write_buffer_size()

    def watch(self, now: float) -> None:
        """End the connection if its peer has kept it waiting. One sweep a second costs less than a timer a call."""
        unsent, before = self.unsent(), self._unsent
        self._unsent = unsent
        if not unsent or unsent != before:
            self._moved_at = now
        if now - self._moved_at > self._limits.caller_timeout:
            metrics.count_dropped_connection("not-reading")
            self._socket.abort()
        elif unsent:
            return
        elif self.transport.is_closing():
            # One sweep later, so that a peer that is still sending can read its answer before the reset.
            if self._lingered:
                self._socket.close()
            self._lingered = True
        elif self._expires is not None and now > self._expires:
            if self.scope and "method" not in self.scope:
                self._refuse(408, "slow-headers", "the request's headers took too long")
            self.hang_up()

    def hang_up(self) -> None:
        """Say goodbye in TLS, but do not wait for an answer: idle clients are not listening."""
        if not self.transport.is_closing():
            self.transport.close()
        self._socket.close()

    def _too_large(self) -> tuple[int, str, str]:
        return 431, "large-headers", f"a request's line and headers may have at most {self._limits.max_headers} bytes"

    def _refuse(self, status: int, reason: str, text: str) -> None:
        if self.transport.is_closing():
            return
        metrics.count_dropped_connection(reason)
        if not self.pipeline and not (self._expires is None and self.cycle.response_started):
            head = "content-type: text/plain\r\ncache-control: no-store\r\nconnection: close\r\ncontent-length: "
            self.transport.write(STATUS_LINE[status] + f"{head}{len(text)}\r\n\r\n{text}".encode())
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.close()
