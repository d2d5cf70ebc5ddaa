"""The listener that Envoy calls: gRPC in the place of HTTP/1.1, with the same TLS, limits, renewal and drain."""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any

from envoy_data_plane.envoy.service.ext_proc.v3 import ProcessingRequest, ProcessingResponse
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler
from grpclib.protocol import H2Protocol
from grpclib.server import Server
from hyperframe.frame import GoAwayFrame

from partseal.adapters.envoy.call import Messages
from partseal.adapters.envoy.processor import ExternalProcessor
from partseal.adapters.server.listener import Listener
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
        self._grpc = Server([self], config=_WINDOWS)

    def __mapping__(self) -> dict[str, Handler]:
        return {_METHOD: Handler(self._process, Cardinality.STREAM_STREAM, ProcessingRequest, ProcessingResponse)}

    async def _process(self, messages: Messages) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._state.tasks.add(task)
        task.add_done_callback(self._state.tasks.discard)
        # grpclib's own `peer.cert()` gives only some fields of the certificate.
        session = messages.peer._transport.get_extra_info("ssl_object")
        await self._processor.process(messages, session and session.getpeercert(binary_form=True))

    def _connection(self, transport: asyncio.Transport) -> asyncio.Protocol:
        if self.context is not None:
            self.context.set_alpn_protocols(["h2"])
        return _Connection(self._grpc._protocol_factory, self._state.connections, transport, self._limits.idle_timeout)


class _Connection(H2Protocol):
    """One HTTP/2 connection, with the methods by which a Listener watches and ends its connections."""

    def __init__(self, make: Callable[[], H2Protocol], known: set[Any], socket: asyncio.Transport, idle: float) -> None:
        made = make()
        super().__init__(made.handler, made.config, made.h2_config)
        self._known, self._socket, self._idle = known, socket, idle
        self._used_at = asyncio.get_running_loop().time()
        self._leaving = False

    def connection_made(self, transport: Any) -> None:
        self._tls = transport
        super().connection_made(transport)
        self._known.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._known.discard(self)
        super().connection_lost(exc)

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
