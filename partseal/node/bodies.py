"""Read a body within the call's part of the memory budget, and send a large one no faster than it is taken."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress

from partseal.content import scanning
from partseal.model.errors import Refused
from partseal.node.exchange import LARGE, Answer, Chunks, Incoming, Read, heavy, read_whole
from partseal.node.gate import busy
from partseal.node.memory import Holding
from partseal.node.weighing import COPIES, Scale
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, Inflater, Limits, plain_body, too_large

_TINY, _TINY_SWELLS = 2048, 24  # a body this small is not worth weighing
_MOST_GROWTH = 1032  # of deflate
_SLICE, _PIECE = 1024, 65536
_EVENT_ENDS = (b"\n\n", b"\n\r\n", b"\r\r")


async def read_body(
    holding: Holding, source: Incoming | Answer, limits: Limits, timeout: float, late: Callable[[], Refused]
) -> tuple[Headers, bytes, int]:
    """Once there is memory to judge it, return a body without its Content-Encoding, and its size with. Raises Fault."""
    headers, before = source.headers, holding.size
    await reserve(holding, headers, limits.body)
    waited = holding.waited

    def cause() -> Refused:
        """A body of unstated length waits for memory piece by piece, and that time is not its sender's fault."""
        return busy() if holding.waited - waited > timeout / 2 else late()

    body = await read_whole(metered(holding, source.read, before), limits.body, timeout, cause)
    codings: list[Inflater] = []
    if body and "content-encoding" in headers:
        with suppress(Fault):  # the codec refuses an unknown one, in its own form
            codings = _inflaters(headers["content-encoding"], limits)
    # It is inflated twice, since what it needs must be known before it is kept.
    size, weight = await heavy(len(body) * _MOST_GROWTH ** len(codings), _weigh, body, codings, limits)
    holding.check(weight)
    await holding.resize(before + weight)
    received = len(body)
    if codings:
        body = await heavy(size, plain_body, body, headers, limits)
        headers = {name: text for name, text in headers.items() if name not in ("content-encoding", "content-length")}
    return headers, body, received


async def reserve(holding: Holding, headers: Headers, limit: int) -> None:
    """Take what a body of a stated length needs at once, or many bodies that are half read would fill the budget."""
    length = headers.get("content-length", "")
    if length.isascii() and length.isdigit() and len(length) < 19 and int(length) <= limit:
        holding.check(COPIES * int(length))
        await holding.resize(holding.size + COPIES * int(length))


def metered(holding: Holding, read: Read, before: int) -> Read:
    """Return a Read that takes memory for all that it gives, on top of `before`."""

    async def counted() -> bytes:
        nonlocal before
        chunk = await read()
        before += COPIES * len(chunk)
        if before > holding.size:
            await holding.resize(before)
        return chunk

    return counted


def metered_events(holding: Holding, reached: Answer, limits: Limits) -> Answer:
    """Return a stream without its Content-Encoding, which holds memory only for the event under way."""
    headers = {**reached.headers}
    plain, before = inflating(reached.read, headers.pop("content-encoding", ""), limits), holding.size
    scale, last = Scale(), b""

    async def read() -> bytes:
        nonlocal scale, last
        holding.shrink(before + scale.weight if scale.size else before)
        piece = await plain()
        if not scale.size and len(piece) <= _TINY and piece.endswith(_EVENT_ENDS):
            await holding.resize(before + _TINY_SWELLS * len(piece))
            return piece
        weight = scale.add(piece).weight
        seen, last = last + piece, piece[-2:]
        if (end := max(map(seen.rfind, _EVENT_ENDS))) >= 0:
            scale = Scale() if seen.endswith(_EVENT_ENDS) else Scale().add(seen[end:])
        holding.check(scale.weight)
        await holding.resize(before + weight)
        return piece

    return reached._replace(headers=headers, read=read)


def inflating(read: Read, stated: str, limits: Limits) -> Read:
    """Return a Read that undoes a reply's Content-Encoding in small pieces, however far it swells."""
    if not stated:
        return read
    inflaters: list[Inflater] | None = None
    pieces: Iterator[bytes] = iter(())

    async def plain() -> bytes:
        nonlocal inflaters, pieces
        try:
            inflaters = _inflaters(stated, limits) if inflaters is None else inflaters
            await asyncio.sleep(0)
            while not (piece := next(pieces, b"")) and (chunk := await read()):
                pieces = _inflated(chunk, inflaters)
            for inflater in () if piece else inflaters:
                inflater.close()
        except Fault as fault:
            raise fault.of_agent() from None
        return piece

    return plain


def weight_of(text: bytes, limits: Limits) -> int:
    return _weigh(text, [], limits)[1]


async def in_slices(body: bytes, holding: Holding) -> Chunks:
    """Yield an empty chunk and then a large reply, which counts for as long as its caller takes to read it."""
    try:
        yield b""
        for start in range(0, len(body), LARGE):
            yield body[start : start + LARGE]
    finally:
        holding.shrink()


def _inflaters(stated: str, limits: Limits) -> list[Inflater]:
    """Return one for each coding, in the order in which they are undone."""
    Inflater(stated, limits)  # refuses a coding that is unknown, or too many
    return [Inflater(each, limits) for each in stated.lower().replace(",", " ").split()[::-1] if each != "identity"]


def _inflated(data: bytes, inflaters: list[Inflater]) -> Iterator[bytes]:
    """Yield pieces of about a megabyte at most, none of them empty."""
    step = _SLICE if inflaters else _PIECE
    for start in range(0, len(data), step):
        piece = data[start : start + step]
        yield from _inflated(inflaters[0].feed(piece), inflaters[1:]) if inflaters else (piece,)


def _weigh(body: bytes, codings: list[Inflater], limits: Limits) -> tuple[int, int]:
    """Return a body's plain size, and its weight."""
    if len(body) <= _TINY and not codings:
        return len(body), _TINY_SWELLS * len(body)
    scale = Scale()
    for piece in _inflated(body, codings):
        scanning.give_way()
        if scale.add(piece).size > limits.body:
            raise too_large(limits)
    return scale.size, scale.weight
