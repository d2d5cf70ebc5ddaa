"""One WebSocket connection: uvicorn's, which logs nothing here, and holds a bounded amount whatever its peer sends."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState
from websockets.frames import Frame

from partseal.adapters.asgi import BAD_FRAME

# uvicorn logs each address with its query, where a key may be, and at one level each frame.
_SILENT = logging.Logger("partseal.websocket")
_SILENT.disabled = True


class WebSocket(WebSocketsSansIOProtocol):
    """The HTTP connection that it came from goes on watching the socket, and is told by `on_lost` of its end."""

    def __init__(
        self,
        config: uvicorn.Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        scope: Mapping[str, Any],
        on_lost: Callable[[], object],
    ) -> None:
        super().__init__(config, server_state, app_state)
        self.connections = set()
        self.logger, self.conn.logger, self.conn.debug = _SILENT, _SILENT, False
        self._more_scope, self._on_lost = scope, on_lost

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()
        super().connection_lost(exc)

    async def run_asgi(self) -> None:
        self.scope.update(self._more_scope)  # type: ignore[typeddict-item]
        await super().run_asgi()

    def handle_cont(self, event: Frame) -> None:
        """uvicorn keeps each fragment by itself, and no limit on bytes would count the empty ones."""
        if not isinstance(self.frames[0], bytearray):
            self.frames = [bytearray(self.frames[0])]  # type: ignore[list-item]
        self.frames[0] += event.data
        if event.fin:
            self.send_receive_event_to_app()

    def handle_parser_exception(self) -> None:
        if self.conn.close_sent is not None:
            self.queue.put_nowait({"type": "websocket.disconnect", "code": self.conn.close_sent.code, BAD_FRAME: True})  # type: ignore[arg-type]
        super().handle_parser_exception()

    def handle_ping(self) -> None:
        """A peer that pings and does not read gets no more answers, which would pile up here."""
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()

    def send_receive_event_to_app(self) -> None:
        """Reading stops when a second message waits. To stop and start for each would cost two system calls."""
        keeps_up = self.queue.empty() and not self.read_paused
        self.read_paused |= keeps_up
        super().send_receive_event_to_app()
        self.read_paused &= not keeps_up
