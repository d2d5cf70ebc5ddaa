"""A listening socket and the connections that came through it."""

import asyncio
import resource
import socket
import ssl
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import partial
from typing import Any, cast

import uvicorn
from uvicorn.server import ServerState
from uvloop.loop import SSLProtocol  # type: ignore[attr-defined]

from partseal.adapters.server.connection import Connection
from partseal.adapters.server.owners import Owners
from partseal.model.errors import InputError
from partseal.node import metrics
from partseal.settings.config import Limits
from partseal.settings.values import split_address

_BACKLOG = 2048
_NEVER = 86400


def bind(address: str) -> socket.socket:
    """Take the address, or raise InputError. Connections are refused until `listen`."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind)
    except (OSError, UnicodeError):
        raise InputError(f"cannot listen on {address}: no such host") from None
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(place)
    except OSError as error:
        bound.close()
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    return bound


def listen(bound: socket.socket) -> None:
    """Two programs can bind one address, and then the second to listen fails here."""
    try:
        bound.listen(_BACKLOG)
    except OSError as error:
        host, port, *_ = bound.getsockname()
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None


class Listener:
    """Serves an ASGI app. `context` may be replaced at any time, and then holds for new connections."""

    def __init__(self, app: Any, limits: Limits, context: ssl.SSLContext | None, state: dict[str, Any]) -> None:
        self.context = context
        self.takes_sockets: bool = getattr(app, "takes_sockets", False)  # or else an upgrade is refused here
        self.tls_if_asked: Callable[[], ssl.SSLContext] | None = None  # for a listener without `context`
        self._limits = limits
        self._app_state = state
        self._settings = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            interface="asgi3",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            # Compression is never agreed to, so no frame can swell. `stream-idle-timeout` finds a peer that is gone.
            ws_per_message_deflate=False,
            ws_max_size=min(limits.max_frame, limits.max_body),
            ws_ping_interval=None,
        )
        self._state = ServerState()
        self._connections = cast(set[Connection], self._state.connections)
        self._handshakes: dict[asyncio.Future[None], asyncio.Transport] = {}
        self._server: asyncio.Server | None = None
        self._owners = Owners()
        # Out of files, a listener could not even take a connection to see whose it is. Calls that go on need one too.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._room = limits.max_connections if files < 0 else min(limits.max_connections, files // 2)

    async def start(self, bound: socket.socket) -> None:
        listen(bound)
        self.tick()
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Arrival(self), sock=bound, backlog=_BACKLOG)

    def tick(self) -> None:
        self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        now = asyncio.get_running_loop().time()
        for connection in list(self._connections):
            connection.watch(now)

    def end_connections(self) -> None:
        """Close the idle connections now, and the others after their reply."""
        for handshake, transport in self._handshakes.items():
            if not handshake.done():
                transport.abort()
        for connection in list(self._connections):
            connection.shutdown()

    def stop_accepting(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    async def drain(self, timeout: float) -> int:
        """Let the calls under way finish and their replies leave. Return how many had to be cut off."""
        self.stop_accepting()
        self.end_connections()
        deadline = time.monotonic() + timeout
        while self._state.tasks or any(each.unsent() for each in self._connections):
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.02)
        late = list(self._state.tasks)
        for connection in list(self._connections):
            connection.hang_up()
        for task in late:
            task.cancel()
        if late:
            await asyncio.wait(late, timeout=2)  # so that they can record how they ended
        return len(late)

    def admit(self, transport: asyncio.Transport) -> None:
        if len(self._owners) >= self._room:
            metrics.count_dropped_connection("too-many")
            if not self._owners.drop_one():
                transport.abort()
                return
        connection = self._connection(transport)
        self._owners.add(transport, cast(Connection, connection).is_idle)
        if self.context:
            self._start_tls(transport, connection, self.context)
            return
        if self.tls_if_asked:
            cast(Connection, connection).start_tls = partial(self._answer_hello, transport, connection)
        transport.set_protocol(connection)
        connection.connection_made(transport)

    def _answer_hello(self, transport: asyncio.Transport, connection: asyncio.Protocol, hello: bytes) -> None:
        assert self.tls_if_asked is not None
        try:
            protocol = self._start_tls(transport, connection, self.tls_if_asked())
        except InputError:  # perhaps only one of a new pair is written yet
            transport.abort()
            return
        # A first flight fits into the protocol's buffer many times over, so anything longer is no handshake.
        buffer = memoryview(protocol.get_buffer(len(hello)))
        size = min(len(hello), len(buffer))
        buffer[:size] = hello[:size]
        protocol.buffer_updated(size)

    def _start_tls(
        self, transport: asyncio.Transport, connection: asyncio.Protocol, context: ssl.SSLContext
    ) -> asyncio.BufferedProtocol:
        loop = asyncio.get_running_loop()
        handshake = loop.create_future()
        handshake.add_done_callback(self._end_handshake)
        self._handshakes[handshake] = transport
        # uvloop starts reading as soon as this returns, so `loop.start_tls` would miss the client's hello.
        # The other public calls hide the transport under TLS, which `Connection.watch` needs.
        protocol: asyncio.BufferedProtocol = SSLProtocol(
            loop,
            connection,
            context,
            handshake,
            server_side=True,
            ssl_handshake_timeout=self._limits.header_timeout,
            ssl_shutdown_timeout=_NEVER,  # `Connection.watch` knows a slow reader from one that has stopped
        )
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        return protocol

    def _connection(self, transport: asyncio.Transport) -> asyncio.Protocol:
        return Connection(
            self._settings,
            self._state,
            self._app_state,
            limits=self._limits,
            socket=transport,
            owners=self._owners,
            takes_sockets=self.takes_sockets,
        )

    def _end_handshake(self, handshake: asyncio.Future[None]) -> None:
        transport = self._handshakes.pop(handshake)
        if handshake.exception():
            self._owners.remove(transport)
            metrics.count_dropped_connection("handshake")


class _Arrival(asyncio.Protocol):
    """A connection before TLS. Starting TLS by hand lets each one get the newest certificate, and be counted."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._listener.admit(cast(asyncio.Transport, transport))
