"""Packets as they come in over HTTP. A routing node lets a large one stream through, and checks it as it passes."""

import asyncio
from collections import deque
from collections.abc import Callable

from partseal.crypto.frames import BodyCheck, EncapsulationCache, FrameReader, decode_head, head_length
from partseal.crypto.packet import Packet
from partseal.model.errors import BadUpstream, Malformed, Refused
from partseal.node.bodies import metered
from partseal.node.exchange import Answer, Chunks, Incoming, Read
from partseal.node.memory import Holding
from partseal.node.weighing import COPIES

STREAMED = 1 << 20  # bodies up to this size are read whole


class Inflow:
    def __init__(
        self,
        source: Incoming | Answer,
        limit: int,
        known: EncapsulationCache,
        timeout: float,
        late: Callable[[], Refused],
        holding: Holding | None = None,
    ) -> None:
        self._holding, self._before = holding, holding.size if holding else 0
        self._source, self._limit, self._known, self._timeout, self._late = source, limit, known, timeout, late
        self._frames = FrameReader(max_size=limit, encapsulations=known)
        self._packets: deque[Packet] = deque()

    async def only_packet(self, may_stream: Callable[[Packet], bool]) -> tuple[Packet, "Bodies | None"]:
        """Return a request's one packet, with its bodies apart if they are to stream."""
        found = await self._next(may_stream)
        if found is None:
            raise Malformed("packet.malformed", "the request ends before its packet does")
        if found[1] is None:
            await self.finish()
        return found

    async def reply_packet(self, may_stream: bool) -> tuple[Packet, "Bodies | None"]:
        found = await self._next((lambda _: True) if may_stream else None)
        if found is None:
            raise cut_short()
        return found

    async def finish(self) -> None:
        if self._packets or await self.read():
            raise Malformed("packet.malformed", "other bytes follow the last packet")
        self._frames.close()

    async def read(self) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._source.read()
        except TimeoutError:
            raise self._late() from None

    def close(self) -> None:
        if isinstance(self._source, Answer):
            self._source.close()

    async def _next(self, may_stream: Callable[[Packet], bool] | None) -> tuple[Packet, "Bodies | None"] | None:
        read = self._source.read
        if self._holding and not self._packets:
            # A stream's earlier packets have gone on by now.
            self._holding.shrink(self._before)
            read = metered(self._holding, read, self._before)
        try:
            async with asyncio.timeout(self._timeout):
                if may_stream is not None and not self._is_small() and (streamed := await self._peek(read, may_stream)):
                    return streamed
                while not self._packets:
                    if not (chunk := await read()):
                        return None
                    self._packets += self._frames.feed(chunk)
        except TimeoutError:
            raise self._late() from None
        return self._packets.popleft(), None

    def _is_small(self) -> bool:
        length = self._source.headers.get("content-length", "")
        return length.isdecimal() and len(length) < 19 and int(length) <= STREAMED

    async def _peek(self, read: Read, may_stream: Callable[[Packet], bool]) -> tuple[Packet, "Bodies"] | None:
        data, limit = bytearray(), self._limit
        while (length := head_length(data, limit)) is None or len(data) < length:
            if not (chunk := await read()):
                return None
            data += chunk
        packet = decode_head(bytes(data[:length]), max_size=limit, encapsulations=self._known)
        check = BodyCheck(packet)
        if check.size > STREAMED and may_stream(packet):
            return packet, Bodies(self, check, bytes(data[length:]))
        if self._holding:
            await self._holding.resize(self._before + COPIES * (length + check.size))
        self._packets += self._frames.feed(bytes(data))
        return None


def cut_short() -> BadUpstream:
    return BadUpstream(
        "reply.cut-short", "the reply ended before its signed end; a node on the way refused it or failed"
    )


class Bodies:
    """A packet's bodies, still unread. They can be read once."""

    def __init__(self, inflow: Inflow, check: BodyCheck, start: bytes) -> None:
        self._inflow, self._check, self._start = inflow, check, start
        self.size = check.size
        self.touched = False
        self.failure: Refused | None = None
        self.close = inflow.close

    async def behind(self, head: bytes) -> Chunks:
        """Yield `head`, then the bodies. A body that is not the signed one never comes out whole."""
        yield head
        self.touched = True
        try:
            chunk = self._start or await self._inflow.read()
            while chunk:
                self._check.feed(chunk)
                yield chunk
                chunk = await self._inflow.read()
            self._check.finish()
        except Refused as error:
            self.failure = error
            raise
