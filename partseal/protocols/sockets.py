"""What a node asks of a dialect that has WebSockets: frames to messages, and what was cleared back to frames."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import orjson
import pybase64

from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.errors import BadUpstream, Denied, Malformed, Refused, TooFast, TooLarge, Unavailable
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault, PastLimit
from partseal.protocols.messages import Headers, HttpRequest, Limits
from partseal.protocols.tree import Tree, Withhold
from partseal.protocols.values import parse_json

OPEN_SOCKET = "websocket"  # in the place of a method. No route can name it, since theirs are in capitals
SUBPROTOCOLS = "sec-websocket-protocol"
NORMAL, GOING_AWAY, CUT_OFF, TOO_BIG, FAILED = 1000, 1001, 1006, 1009, 1011

Order: TypeAlias = Literal["ordered", "picture", "free"]
"""A `picture` may be slow to inspect, so a `free` frame does not wait for it. An `ordered` frame waits for all."""

NOT_MEDIA = (LookupError, TypeError, AttributeError, ValueError)  # what looking into any other frame raises

_CODES = ((Malformed, 1007), (TooLarge, TOO_BIG), (BadUpstream, FAILED), (TooFast, 1013), (Unavailable, 1013))
_AGAINST_POLICY = 1008
_MAX_REASON = 123  # bytes, by RFC 6455
_MAX_RUNS = 256
_MAX_SUBPROTOCOLS = 16
_SUBPROTOCOL = re.compile(r"[\w!#$%&'*+.^`|~-]{1,256}", re.ASCII)


class Frame(NamedTuple):
    """One whole WebSocket message. It is for its reader to find out whether a text is UTF-8."""

    data: bytes
    is_text: bool = True

    def __repr__(self) -> str:
        return f"<frame of {len(self.data)} bytes>"


class Closing(NamedTuple):
    code: int
    reason: str = ""


class Media(NamedTuple):
    """A frame with only the next bytes of a recording. Frames with one `key` differ only in `content` and `ids`."""

    key: Hashable
    content: bytes
    ids: Sequence[str]
    write: Callable[[bytes], Frame]


class Writing(NamedTuple):
    """The `meta` of a frame's tree. `frames` is called once the tree is filled, and told whether content changed."""

    frames: Callable[[bool], Sequence[Frame]]
    order: Order = "ordered"
    stores: bool = False  # it asks the service to keep the session


class Side(ABC):
    """Reads the frames of one side of a socket, in order. Its methods raise Fault."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._runs: dict[Hashable, set[str]] = {}  # those under way, with the notices that each has had

    @abstractmethod
    def read(self, frame: Frame) -> Message | None:
        """Return None for a frame that does not go on, since a later one says it all."""

    @abstractmethod
    def media(self, frame: Frame) -> Media | None:
        """Look at a frame, and change nothing. It never raises, since `read` says what is wrong with a frame."""

    def event(self, frame: Frame) -> dict[str, Json]:
        if type(root := parse_json(frame.data, self.limits)) is not dict:
            raise Fault("expected a JSON object")
        return root

    def chunk(self, run: Hashable, *, ends: bool = False, tail: Callable[[Part], Message] | None = None) -> Chunk:
        """Return the next chunk of a run, or its first."""
        chunk = Chunk(run, "append" if run in self._runs else "first", ends, tail)
        self._runs.setdefault(run, set())
        if len(self._runs) > _MAX_RUNS:
            raise PastLimit(f"a socket may have {_MAX_RUNS} unfinished texts and recordings", rule="parts.too-many")
        return chunk

    def end(self, ending: Callable[[Any], object] = lambda _: True) -> list[Hashable]:
        """Forget some runs, or all, and return them."""
        ended = [run for run in self._runs if ending(run)]
        for run in ended:
            del self._runs[run]
        return ended

    def once(self, run: Hashable, put: Withhold) -> Withhold:
        """One notice stands for all the chunks of a run. For the others, `put` is given an empty text."""
        given = self._runs.get(run, set())

        def withhold(notice: str) -> None:
            put("" if notice in given else notice)
            given.add(notice)

        return withhold


class Session(ABC):
    """One socket. `opening` is its handshake, which is judged like any request."""

    opening: Message
    caller: Side
    service: Side

    def __init__(self) -> None:
        self._stores = self._no_store = False

    @abstractmethod
    def write_opening(self, cleared: Cleared) -> HttpRequest: ...

    def accepted(self, headers: Headers) -> str | None:
        """Take the service's answer to the handshake, and return the subprotocol that the caller is told."""
        return None

    def refusal(self, error: Refused) -> Sequence[Frame]:
        """Return what the caller is told before the socket closes."""
        return ()

    def write(self, cleared: Cleared, *, to_service: bool) -> Sequence[Frame]:
        tree: Tree = cleared.message.skeleton
        writing: Writing = tree.meta
        if to_service:
            self._stores, self._no_store = self._stores or writing.stores, self._no_store or cleared.no_store
            if self._stores and self._no_store:
                raise Denied("node.caches", "the content is no-cache, so the session cannot be traced or resumable")
        tree.fill(cleared)
        pairs = zip(cleared.message.items, cleared.sent, strict=True)
        return writing.frames(any(item.role == "content" and item.part != sent.delivered for item, sent in pairs))


def order_of(message: Message) -> Order:
    writing: Writing = message.skeleton.meta
    return writing.order


def json_frame(root: Json, is_text: bool = True) -> Frame:
    return Frame(orjson.dumps(root), is_text)


def media_in(frame: Frame, root: Json, node: Json, name: str, ids: Sequence[str] = (), **more: str) -> Media:
    """Return the sound at this place of an event. All the rest of it is the key, and `more` is written beside that.

    The event need not have been parsed strictly: it goes on only if it is written like one that was.
    """
    encoded, node[name] = node[name], ""
    content = pybase64.b64decode(encoded, b"-_" if "_" in encoded or "-" in encoded else None, True)

    def write(cleared: bytes) -> Frame:
        node[name] = pybase64.b64encode_as_string(cleared)
        root.update(more)
        return Frame(orjson.dumps(root), frame.is_text)

    return Media(orjson.dumps(root), content, ids, write)


def subprotocols_of(headers: Headers) -> list[str]:
    offered = [each.strip() for each in headers.get(SUBPROTOCOLS, "").split(",") if each.strip()]
    if len(offered) > _MAX_SUBPROTOCOLS or not all(map(_SUBPROTOCOL.fullmatch, offered)):
        raise Fault(f"expected at most {_MAX_SUBPROTOCOLS} names", "Sec-WebSocket-Protocol")
    return offered


def read_reason(closing: Closing, limits: Limits, tool: str | None) -> Message:
    """A closing frame's reason is free text, and so an aside."""
    tree = Tree(root := {"message": closing.reason}, limits, tool=tool)
    tree.meta = Writing(lambda _: [Frame(root.get("message", "").encode())])
    return tree.message()


def closing_with(code: int, reason: str) -> Closing:
    return Closing(code, reason.encode()[:_MAX_REASON].decode(errors="ignore"))


def closing_for(error: Refused) -> Closing:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), _AGAINST_POLICY)
    audit_id = f" [audit id {error.audit_id}]" if error.audit_id else ""
    return closing_with(code, f"partseal: {error.rule}{audit_id}" + (f": {error.reason}" if error.reason else ""))
