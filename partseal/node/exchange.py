"""HTTP as the pipeline sees it, whichever adapter brought it in."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from typing import NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

from partseal.content import scanning
from partseal.crypto import frames
from partseal.crypto.keyring import Keyring
from partseal.crypto.packet import Packet
from partseal.model.errors import BadUpstream, Refused, TimedOut, TooLarge
from partseal.policy.turns import Turns
from partseal.protocols.messages import Headers, HttpRequest
from partseal.protocols.sockets import Closing, Frame

FRAMES = frames.MEDIA_TYPE
CALLER_HEADER = "partseal-caller"

# Work on more bytes than this goes to a thread, so that small calls are not stalled behind it.
LARGE = 256 * 1024
_THREADS, _THREADS_EACH = 6, 2
_turns = Turns(_THREADS_EACH)

Read: TypeAlias = Callable[[], Awaitable[bytes]]
"""Returns the next chunk of a body, and b"" at its end."""

Chunks: TypeAlias = AsyncGenerator[bytes, None]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Incoming(NamedTuple):
    method: str
    target: str  # the raw path and query, below any prefix that the node is mounted at
    headers: Headers
    read: Read
    base_url: str  # where the caller reached this node, without a final slash
    certificate: bytes | None = None
    admitted: Callable[[str], object] | None = None  # tells the listener whose connection this is
    has_left: Callable[[], bool] = bool  # whether the caller has hung up. Only partseal's own listener can tell
    left: asyncio.Event | None = (
        None  # of a gRPC call: set once the caller has cancelled it, or its deadline has passed
    )


class Outgoing(NamedTuple):
    status: int
    headers: Headers
    body: bytes | Chunks  # whoever takes a generator must close it
    receipt: Packet | None = None  # the reply as its edge signed it, for the sender to keep


class Socket(Protocol):
    """A WebSocket to a service. Its answer's `read` waits for a frame, returns the bytes, and makes that `last`."""

    last: Frame | Closing

    async def send(self, frame: Frame) -> None: ...

    async def close(self, closing: Closing) -> None: ...


class Answer(NamedTuple):
    """An agent's or next node's answer, with its body still to be read. Whoever takes it must close it."""

    status: int
    headers: Headers
    read: Read
    close: Callable[[], object]
    socket: Socket | None = None  # if the request opened a WebSocket


Agent: TypeAlias = Callable[[HttpRequest, str], Awaitable[Answer]]
"""Hands a request to an agent, on behalf of the named principal."""


class Unreachable(BadUpstream):
    """No connection was made, so the message provably did not arrive and can be sent again."""

    def __init__(self, reason: str) -> None:
        super().__init__("upstream.unreachable", reason)


class Broken(Unreachable):
    """The connection to a node broke. Its packet may have arrived, but can go again: the last edge knows a repeat."""


async def read_whole(read: Read, limit: int, timeout: float, late: Callable[[], Refused]) -> bytes:
    """Return a whole body. `timeout` covers all of it, so that dripping bytes does not keep a call alive."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(timeout):
            while chunk := await read():
                size += len(chunk)
                if size > limit:
                    raise too_large(limit)
                chunks.append(chunk)
    except TimeoutError:
        raise late() from None
    return b"".join(chunks)


def plain_headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers: Headers = {}
    for name, value in raw:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1")
        headers[key] = f"{headers[key]}, {text}" if key in headers else text
    return headers


def too_large(limit: int) -> TooLarge:
    return TooLarge("body.too-large", f"a body may have at most {limit} bytes")


def caller_too_slow() -> TimedOut:
    return TimedOut("caller.timeout", "the request did not arrive in time")


def agent_too_slow() -> BadUpstream:
    return BadUpstream("upstream.timeout", "the agent or next node did not answer in time")


async def heavy(size: int, work: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
    """Do `work` on `size` bytes: here when it is small, and in a thread when it is large."""
    if size < LARGE:
        return work(*arguments, **options)
    return await in_thread(partial(work, *arguments, **options))


async def signing(keyring: Keyring, work: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
    """Do `work` that signs: here with a key in memory, and in a thread with one in custody, which may be slow."""
    if keyring.signing.held is None:
        return work(*arguments, **options)
    return await in_thread(partial(work, *arguments, **options))


async def in_thread(work: Callable[[], _T]) -> _T:
    """One principal cannot take all of these threads, and the state store, which every call needs, has others."""
    async with _turns.next():
        return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), copy_context().run, work)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked worker has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "partseal-heavy", scanning.work_in_background)


def reader(body: bytes) -> Read:
    """Return a Read for a body that is already in memory."""
    remaining = [body]

    async def read() -> bytes:
        return remaining.pop() if remaining else b""

    return read
