"""One WebSocket connection: uvicorn's, which logs nothing here, and holds a bounded amount whatever its peer sends."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState
from websockets import frames
from websockets.protocol import State

from partseal.adapters.asgi import CALLER
from partseal.model.errors import Malformed, TooLarge
from partseal.protocols.sockets import CUT_OFF, NORMAL, TOO_BIG, Closing, Frame

# uvicorn logs each address with its query, where a key may be, and at one level each frame.
_SILENT = logging.Logger("partseal.websocket")
_SILENT.disabled = True


class WebSocket(WebSocketsSansIOProtocol):
    """The HTTP connection that it came from goes on watching the socket, and is told by `on_lost` of its end."""

    queue: asyncio.Queue[Any]  # it holds frames and refusals as they are, beside uvicorn's own events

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
        self.scope.update({**self._more_scope, CALLER: _Caller(self)})  # type: ignore[typeddict-item]
        await super().run_asgi()

    def handle_cont(self, event: frames.Frame) -> None:
        """uvicorn keeps each fragment by itself, and no limit on bytes would count the empty ones."""
        if not isinstance(self.frames[0], bytearray):
            self.frames = [bytearray(self.frames[0])]  # type: ignore[list-item]
        self.frames[0] += event.data
        if event.fin:
            self.send_receive_event_to_app()

    def handle_parser_exception(self) -> None:
        if self.conn.close_sent is not None and self.conn.close_sent.code == TOO_BIG:
            self.queue.put_nowait(TooLarge("body.too-large", "a frame is larger than limits.max-frame"))
        else:
            self.queue.put_nowait(Malformed("request.malformed", "this is no valid, uncompressed frame"))
        super().handle_parser_exception()

    def handle_ping(self) -> None:
        """A peer that pings and does not read gets no more answers, which would pile up here."""
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()

    def send_receive_event_to_app(self) -> None:
        frame, self.frames = Frame(bytes(self.frames[0]), self.curr_msg_data_type == "text"), []
        if self.close_sent:
            return
        # Reading stops only once a second frame waits. To stop and start for each would cost two system calls.
        if not (self.queue.empty() or self.read_paused):
            self.read_paused = True
            self.transport.pause_reading()
        self.queue.put_nowait(frame)


class _Caller:
    def __init__(self, protocol: WebSocket) -> None:
        self._protocol = protocol

    async def accept(self, subprotocol: str | None) -> None:
        await self._protocol.send({"type": "websocket.accept", "subprotocol": subprotocol})

    async def receive(self) -> Frame | Closing:
        event: Any = await self._protocol.receive()
        if isinstance(event, Frame):
            return event
        if isinstance(event, Exception):
            raise event
        if event["code"] != frames.CloseCode.NO_STATUS_RCVD:
            return Closing(event["code"], event.get("reason") or "")
        # uvicorn gives that code to a lost connection too.
        return Closing(CUT_OFF if self._protocol.conn.close_rcvd is None else NORMAL)

    async def send(self, frame: Frame) -> None:
        protocol, connection = self._protocol, self._protocol.conn
        if not protocol.writable.is_set():
            await protocol.writable.wait()
        if not self._is_open():
            raise ConnectionResetError
        (connection.send_text if frame.is_text else connection.send_binary)(frame.data)
        protocol.transport.write(b"".join(connection.data_to_send()))

    async def close(self, closing: Closing) -> None:
        await self._protocol.writable.wait()
        if self._is_open():
            await self._protocol.send({"type": "websocket.close", "code": closing.code, "reason": closing.reason})

    def _is_open(self) -> bool:
        return self._protocol.conn.state is State.OPEN and not self._protocol.transport.is_closing()
