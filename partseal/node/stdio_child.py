"""One process of an MCP server: write its calls, and sort the lines that it writes into their HTTP replies."""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import orjson

from partseal.model.errors import BadUpstream
from partseal.model.part import Json
from partseal.node.exchange import Answer, heavy, reader
from partseal.protocols.mcp.replies import event_of
from partseal.protocols.mcp.shapes import ALSO_FROM, OURS
from partseal.protocols.messages import Headers, Limits

MAX_BACKLOG = 1024  # messages that wait for one reader

_STATUSES = {-32601: 404, -32020: 400, -32021: 400, -32022: 400}  # of errors, where there is no session
_SUBSCRIPTION = OURS + "subscriptionId"
_KEEP_ALIVE = 15.0
_GRACE = 2.0


@dataclass(eq=False, repr=False)
class _Stream:
    """The messages that wait for one HTTP reply. None ends it."""

    id: Json = None
    token: Json = None
    tool: str | None = None
    listens: bool = True  # it may be silent for any time
    is_read: bool = True
    waiting: asyncio.Queue[tuple[Json, int]] = field(default_factory=asyncio.Queue)
    size: int = 0

    def put(self, message: Json, size: int = 0) -> None:
        self.size += size
        self.waiting.put_nowait((message, size))

    async def take(self) -> Json:
        message, size = await self.waiting.get()
        self.size -= size
        return message


class Child:
    """One process. Calls get ids and progress tokens of its own, since two clients may choose the same."""

    def __init__(self, process: asyncio.subprocess.Process, limits: Limits, *, in_session: bool) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout
        self._limits, self._in_session = limits, in_session
        self._ids, self._writing = count(1), asyncio.Lock()
        self.calls: dict[int, _Stream] = {}
        self.own_stream: _Stream | None = None
        self.stopped = asyncio.Event()

    async def run(self) -> None:
        """Read until the process is stopped or ends. Then end it, and whatever it has started."""
        reading = asyncio.create_task(self._read())
        try:
            await self.stopped.wait()
            self._stdin.close()
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._process.wait(), _GRACE)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, ending)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(self._process.wait(), reading), _GRACE)
        finally:
            reading.cancel()

    def stop(self) -> None:
        self.stopped.set()
        for stream in filter(None, (*self.calls.values(), self.own_stream)):
            stream.put(None)
        self.calls.clear()

    async def call(self, message: Json) -> Answer:
        own_id, stream = self._begin(message)
        try:
            await self._write(message)
            first = await stream.take()
        except BaseException:
            self._abandon(own_id)
            raise
        if first is None:
            raise _ended()
        if "method" in first:
            return self._events(stream, own_id, [first])
        code = first["error"].get("code") if type(first.get("error")) is dict else None
        return whole_answer(200 if self._in_session or type(code) is not int else _STATUSES.get(code, 200), first)

    async def response_to(self, message: Json) -> Json:
        _, stream = self._begin(message)
        await self._write(message)
        while (found := await stream.take()) is not None:
            if "method" not in found:
                return found
        raise _ended()

    async def tell(self, message: Json) -> None:
        if message.get("method") == "notifications/cancelled":
            params = message.get("params") or {}
            own_id = next((key for key, call in self.calls.items() if call.id == params.get("requestId")), None)
            if own_id is None:
                return
            params["requestId"], stream = own_id, self.calls.pop(own_id)
            stream.put({"jsonrpc": "2.0", "id": stream.id, "error": {"code": -32800, "message": "cancelled"}})
        await self._write(message)

    def listen(self) -> Answer:
        if self.own_stream is not None:
            self.own_stream.put(None)
        self.own_stream = _Stream()
        return self._events(self.own_stream, None, [])

    def _begin(self, message: Json) -> tuple[int, _Stream]:
        own_id, method, meta = next(self._ids), message["method"], meta_of(message.get("params"))
        tool = message["params"]["name"] if method == "tools/call" else None
        stream = _Stream(message["id"], meta.get("progressToken"), tool, method == "subscriptions/listen")
        message["id"], self.calls[own_id] = own_id, stream
        if stream.token is not None:
            meta["progressToken"] = own_id
        return own_id, stream

    def _abandon(self, own_id: int) -> None:
        """Without a session, a client cancels a call by hanging up. In one, the call goes on until it is answered."""
        if self._in_session and own_id in self.calls:
            self.calls[own_id].is_read = False
        elif self.calls.pop(own_id, None) is not None and not self._stdin.is_closing():
            cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": own_id}}
            self._stdin.write(orjson.dumps(cancel) + b"\n")

    def _events(self, stream: _Stream, own_id: int | None, ready: list[Json]) -> Answer:
        answered = False

        async def read() -> bytes:
            nonlocal answered
            if answered:
                return b""
            try:
                async with asyncio.timeout(_KEEP_ALIVE if stream.listens else None):
                    message = ready.pop() if ready else await stream.take()
            except TimeoutError:
                return b":\n\n"
            if message is None and own_id is not None:
                raise _ended()
            answered = message is None or "method" not in message
            return b"" if message is None else event_of(orjson.dumps(message))

        def close() -> None:
            if own_id is not None:
                self._abandon(own_id)
            elif self.own_stream is stream:
                self.own_stream = None

        return Answer(200, {"content-type": "text/event-stream"}, read, close)

    async def _write(self, message: Json) -> None:
        # One at a time, so that nothing piles up before a process that does not read.
        async with self._writing:
            try:
                await self._stdin.drain()
                if self.stopped.is_set() or self._stdin.is_closing():
                    raise ConnectionResetError
                self._stdin.write(orjson.dumps(message) + b"\n")
            except OSError:
                self.stop()
                raise _ended() from None

    async def _read(self) -> None:
        try:
            # A line that is past the limit raises ValueError.
            with suppress(ValueError, OSError):
                while line := await self._stdout.readline():
                    try:
                        message = await heavy(len(line), orjson.loads, line)
                    except orjson.JSONDecodeError:
                        message = None
                    taken = type(message) is dict and self._route(message, len(line))
                    # The pause slows down a process that writes what nobody takes.
                    await asyncio.sleep(0 if taken or self.stopped.is_set() else 0.001)
        finally:
            self.stop()
        while await self._stdout.read(1 << 16):
            pass

    def _route(self, message: Json, size: int) -> bool:
        if "method" not in message:
            if (stream := self._call(message.get("id"))) is None:
                return False
            del self.calls[message["id"]]
            message["id"] = stream.id
            if _SUBSCRIPTION in (meta := meta_of(message.get("result"))):
                meta[_SUBSCRIPTION] = stream.id
        else:
            stream = self._stream_for(message)
            if stream is None or stream.waiting.qsize() >= MAX_BACKLOG or stream.size > self._limits.body:
                if "id" in message and not self._stdin.is_closing():
                    self._decline(message["id"])
                return False
        stream.put(message, size)
        return True

    def _stream_for(self, message: Json) -> _Stream | None:
        method, params = message["method"], message["params"] if type(message.get("params")) is dict else {}
        if method == "notifications/progress":
            if stream := self._call(params.get("progressToken")):
                params["progressToken"] = stream.token
            return stream if stream and stream.token is not None else None
        if _SUBSCRIPTION in (meta := meta_of(params)):
            if stream := self._call(meta[_SUBSCRIPTION]):
                meta[_SUBSCRIPTION] = stream.id
            return stream
        at_work = [call for call in self.calls.values() if not call.listens]
        read = [call for call in at_work if call.is_read]
        if "id" not in message and method != "notifications/message":
            return self.own_stream or (read[-1] if read and self._in_session else None)
        # Nothing says which call a log line or a question belongs to, so it gets the labels of every tool at work.
        stream = max(read, key=lambda call: call.tool is not None, default=self.own_stream)
        if stream and (others := {call.tool for call in at_work if call.tool} - {stream.tool}):
            message[ALSO_FROM] = sorted(others)
        return stream

    def _call(self, own_id: Json) -> _Stream | None:
        return self.calls.get(own_id) if type(own_id) is int else None

    def _decline(self, asked: Json) -> None:
        if self._stdin.transport.get_write_buffer_size() <= self._limits.body:
            error = {"code": -32603, "message": "the client cannot be asked now"}
            self._stdin.write(orjson.dumps({"jsonrpc": "2.0", "id": asked, "error": error}) + b"\n")


def meta_of(holder: Json) -> Json:
    return holder["_meta"] if type(holder) is dict and type(holder.get("_meta")) is dict else {}


def whole_answer(status: int, message: Json = None, headers: Headers | None = None) -> Answer:
    body = b"" if message is None else orjson.dumps(message)
    return Answer(status, {"content-type": "application/json", **(headers or {})}, reader(body), lambda: None)


def _ended() -> BadUpstream:
    return BadUpstream("upstream.failed", "the service's process ended, or wrote a line past the limit")
