"""One HTTP/2 connection and its streams, with the methods by which a Listener watches and ends it.

grpcio's server cannot insist on TLS 1.3, or take a certificate from some callers and a token from others. grpclib's
reads a message of any size. Neither can leave a message unread until there is memory for it.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame
from uvicorn.server import ServerState

from partseal.adapters.server.owners import Owners
from partseal.model.errors import Malformed
from partseal.node import metrics
from partseal.node.exchange import plain_headers
from partseal.protocols.messages import Headers
from partseal.settings.config import Limits

# A stream that is not being read fills its own window of 64 KiB, and never the one that it shares with the others.
_SHARED_WINDOW = 1 << 24
_READ_AHEAD = 1 << 22
_STREAMS_OF_A_STRANGER = 100


class Stream:
    """One call. Once `left` is set, whatever is sent on it goes nowhere."""

    def __init__(self, connection: "Connection", number: int, headers: Headers) -> None:
        self.connection, self.headers = connection, headers
        self.left, self.moved = asyncio.Event(), asyncio.Event()
        self.unread, self.wanted, self.ended = bytearray(), True, False
        self._h2, self._number = connection.h2, number
        self._in_message = False

    async def read(self, most: int) -> bytes:
        """Return at least one byte. The caller can send more only as fast as this is called."""
        while not self.unread:
            if self.ended or self.left.is_set():
                raise Malformed("request.cut-short", "the call ended before its message was whole")
            self.moved.clear()
            await self.moved.wait()
        chunk = bytes(self.unread[:most])
        del self.unread[:most]
        self.expect(len(chunk))
        return chunk

    def drop_the_rest(self) -> None:
        self.unread, self.wanted = bytearray(), False

    def expect(self, size: int) -> None:
        """Let the caller send this much more before it is read."""
        if size and not self.ended:
            self._do(self._h2.increment_flow_control_window, min(size, _READ_AHEAD), self._number)

    def send_headers(self, headers: Mapping[str, str]) -> None:
        self._do(self._h2.send_headers, self._number, [*headers.items()])

    async def write(self, data: bytes) -> None:
        """Send as fast as the caller takes it. A caller that takes nothing for `caller-timeout` loses the stream."""
        connection, rest, self._in_message = self.connection, memoryview(data), True
        while rest and not self.left.is_set():
            room = min(self._h2.local_flow_control_window(self._number), self._h2.max_outbound_frame_size)
            if room > 0 and connection.full_since is None:
                self._do(self._h2.send_data, self._number, rest[:room])
                rest = rest[room:]
                continue
            self.moved.clear()
            try:
                async with asyncio.timeout(connection.limits.caller_timeout):
                    await self.moved.wait()
            except TimeoutError:
                metrics.count_dropped_connection("not-reading")
                self.reset(ErrorCodes.CANCEL)
        self._in_message = False

    def end(self, trailers: Mapping[str, str]) -> None:
        if self._in_message:
            return self.reset(ErrorCodes.CANCEL)
        self._do(self._h2.send_headers, self._number, [*trailers.items()], True)
        return self.leave() if self.ended else self.reset(ErrorCodes.NO_ERROR)

    def reset(self, code: ErrorCodes) -> None:
        self._do(self._h2.reset_stream, self._number, code)
        self.leave()

    def leave(self) -> None:
        self.left.set()
        self.moved.set()

    def _do(self, send: Callable[..., object], *arguments: object) -> None:
        if not self.left.is_set():
            try:
                send(*arguments)
            except H2Error:
                self.leave()
            self.connection.flush()


Serve = Callable[[Stream], Coroutine[Any, Any, None]]


class Connection(asyncio.Protocol):
    def __init__(
        self, serve: Serve, limits: Limits, state: ServerState, socket: asyncio.Transport, owners: Owners
    ) -> None:
        self.h2, self.limits = H2Connection(H2Configuration(client_side=False)), limits
        self.certificate: bytes | None = None
        self.full_since: float | None = None  # when the peer stopped taking what is sent
        self._serve, self._socket, self._owners, self._tasks = serve, socket, owners, state.tasks
        self._known: set[Any] = state.connections
        self._streams: dict[int, Stream] = {}  # each until its call is over, or resets would allow any number
        self._room, self._leaving = _STREAMS_OF_A_STRANGER, False
        self._loop = asyncio.get_running_loop()
        self._expires = self._loop.time() + limits.header_timeout

    def connection_made(self, transport: Any) -> None:
        self._tls = transport
        self._known.add(self)
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.MAX_HEADER_LIST_SIZE: self.limits.max_headers})
        self.h2.increment_flow_control_window(_SHARED_WINDOW)
        self.certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if self.certificate:
            self.admit(self.certificate)
        self.flush()

    def admit(self, owner: object) -> None:
        """The caller has shown who it is."""
        self._owners.assign(self._socket, owner)
        room = max(_STREAMS_OF_A_STRANGER, self.limits.max_streams + self.limits.max_calls)
        if room != self._room:
            self._room = room
            with suppress(H2Error):
                self.h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: room})

    def data_received(self, data: bytes) -> None:
        try:
            happened = self.h2.receive_data(data)
            for event in happened:
                self._take(event)
            if size := sum(each.flow_controlled_length for each in happened if isinstance(each, events.DataReceived)):
                self.h2.increment_flow_control_window(size)
        except H2Error:
            metrics.count_dropped_connection("malformed")
            self.flush()
            self.hang_up()
        self.flush()

    def _take(self, event: events.Event) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived):
            self._begin(event.stream_id, plain_headers(event.headers))
        elif isinstance(event, events.ConnectionTerminated):
            self.hang_up()
        elif stream is None:
            if isinstance(event, events.RemoteSettingsChanged) or getattr(event, "stream_id", None) == 0:
                self._wake_all()
        elif isinstance(event, events.StreamReset):
            stream.leave()
        else:
            if isinstance(event, events.DataReceived) and stream.wanted:
                stream.unread += event.data
                stream.expect(event.flow_controlled_length - len(event.data))  # padding
            stream.ended |= isinstance(event, events.StreamEnded)
            stream.moved.set()

    def _begin(self, number: int, headers: Headers) -> None:
        stream = Stream(self, number, headers)
        # A full listener is as one of HTTP/1.1: it takes one call on each connection.
        room = self._room if len(self._tasks) < self.limits.max_connections else 1
        if self._leaving or len(self._streams) >= room:
            return stream.reset(ErrorCodes.REFUSED_STREAM)

        def over(task: asyncio.Task[None]) -> None:
            stream.reset(ErrorCodes.INTERNAL_ERROR)  # nothing, if the call was answered
            self._tasks.discard(task)
            del self._streams[number]
            self._expires = self._loop.time() + self.limits.idle_timeout

        self._streams[number] = stream
        self._tasks.add(task := self._loop.create_task(self._serve(stream)))
        return task.add_done_callback(over)

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self._socket.is_closing() and not self._tls.is_closing():
            self._tls.write(data)

    def pause_writing(self) -> None:
        # Or a peer that never reads could have its pings answered into memory.
        self._tls.pause_reading()
        self.full_since = self._loop.time()

    def resume_writing(self) -> None:
        self._tls.resume_reading()
        self.full_since = None
        self._wake_all()

    def connection_lost(self, exc: Exception | None) -> None:
        self._known.discard(self)
        self._owners.remove(self._socket)
        self.hang_up()

    def is_idle(self) -> bool:
        return not self._streams

    def unsent(self) -> int:
        return 0 if self._socket.is_closing() else self._socket.get_write_buffer_size()

    def watch(self, now: float) -> None:
        if self.full_since is not None and now > self.full_since + self.limits.caller_timeout:
            metrics.count_dropped_connection("not-reading")
            self._socket.abort()
        elif self._streams:
            return
        elif not self._leaving:
            if now > self._expires:
                self.shutdown()
        elif not self.unsent():
            self.hang_up()
        elif now > self._expires + self.limits.caller_timeout:
            self._socket.abort()

    def shutdown(self) -> None:
        """Take no more calls. h2's own GOAWAY would also end those that are under way."""
        if not self._leaving and not self._socket.is_closing() and not self._tls.is_closing():
            self._tls.write(GoAwayFrame(last_stream_id=self.h2.highest_inbound_stream_id).serialize())
        self._leaving = True

    def hang_up(self) -> None:
        self._leaving = True
        for stream in self._streams.values():
            stream.leave()
        self._socket.close()

    def _wake_all(self) -> None:
        for stream in self._streams.values():
            stream.moved.set()
