"""The listener that Envoy calls: gRPC in the place of HTTP/1.1, with the same TLS, limits, renewal and drain."""

import asyncio
import ssl
from typing import Any

from envoy_data_plane.envoy.service.ext_proc.v3 import ProcessingRequest, ProcessingResponse
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler
from grpclib.protocol import H2Protocol
from grpclib.server import Server
from hyperframe.frame import GoAwayFrame
from uvicorn.server import ServerState

from partseal.adapters.envoy.call import Messages
from partseal.adapters.envoy.processor import ExternalProcessor
from partseal.adapters.server.listener import Listener
from partseal.adapters.server.owners import Owners
from partseal.settings.config import Limits

_METHOD = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"
_MOST = 2**31 - 1
# A call that is not being read fills its own window, and never the one that it shares with the others.
_WINDOWS = Configuration(http2_connection_window_size=_MOST, http2_stream_window_size=256 * 1024)


class GrpcListener(Listener):
    def __init__(
        self, app: ExternalProcessor, limits: Limits, context: ssl.SSLContext | None, state: dict[str, Any]
    ) -> None:
        super().__init__(app, limits, context, state)
        self._processor = app

    def _connection(self, transport: asyncio.Transport) -> asyncio.Protocol:
        if self.context is not None:
            self.context.set_alpn_protocols(["h2"])
        return _Connection(self._processor, self._state, transport, self._limits.idle_timeout, self._owners)


class _Connection(H2Protocol):
    """One HTTP/2 connection and its gRPC service, with the methods by which a Listener watches and ends it."""

    def __init__(
        self, app: ExternalProcessor, state: ServerState, socket: asyncio.Transport, idle: float, owners: Owners
    ) -> None:
        # grpclib has no public way to serve a connection that somebody else accepted.
        made = Server([self], config=_WINDOWS)._protocol_factory()
        super().__init__(made.handler, made.config, made.h2_config)
        self._app, self._tasks, self._socket, self._idle = app, state.tasks, socket, idle
        self._known: set[Any] = state.connections
        self._used_at = asyncio.get_running_loop().time()
        self._leaving, self._owners = False, owners

    def __mapping__(self) -> dict[str, Handler]:
        return {_METHOD: Handler(self._process, Cardinality.STREAM_STREAM, ProcessingRequest, ProcessingResponse)}

    async def _process(self, messages: Messages) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        session = self._tls.get_extra_info("ssl_object")
        await self._app.process(messages, session and session.getpeercert(binary_form=True))

    def connection_made(self, transport: Any) -> None:
        self._tls = transport
        super().connection_made(transport)
        self._known.add(self)
        session = transport.get_extra_info("ssl_object")
        if certificate := session and session.getpeercert(binary_form=True):
            self._owners.assign(self._socket, certificate)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._known.discard(self)
        self._owners.remove(self._socket)
        super().connection_lost(exc)

    def is_idle(self) -> bool:
        return self not in self._known or not self.processor.streams

    def watch(self, now: float) -> None:
        if self.processor.streams:
            self._used_at = now
        elif self._leaving:
            self.hang_up()
        elif now > self._used_at + self._idle:
            self.shutdown()

    def shutdown(self) -> None:
        """Ask Envoy to start no more calls here. h2's own GOAWAY would also end those that are under way."""
        if not self._leaving and not self._tls.is_closing():
            self._tls.write(GoAwayFrame(last_stream_id=_MOST).serialize())
        self._leaving = True

    def unsent(self) -> int:
        return 0 if self._socket.is_closing() else self._socket.get_write_buffer_size()

    def hang_up(self) -> None:
        self._socket.close()
