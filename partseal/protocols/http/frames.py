"""A WebSocket on a listed GET route. A text frame is JSON or text, and a binary one a file or more of its bytes."""

from collections.abc import Callable, Sequence
from functools import partial

from partseal.content.sniffing import examine
from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault, PastLimit
from partseal.protocols.messages import Headers, HttpRequest, Limits, content_type
from partseal.protocols.sockets import SUBPROTOCOLS, Frame, Media, Order, Session, Side, Writing, json_frame
from partseal.protocols.tree import Tree
from partseal.protocols.values import parse_json

_WHOLE_PICTURES = {"image/jpeg", "image/png", "image/webp", "image/gif"}  # one that is sound is known to be whole
_binary = partial(Frame, is_text=False)


class Frames(Session):
    """Nothing is known of the protocol, so its frames keep their order unless the caller says that they need not."""

    service: "_Side"

    def __init__(
        self, opening: Message, headers: Headers, write: Callable[[Cleared], HttpRequest], limits: Limits
    ) -> None:
        super().__init__()
        self.opening, self._write = opening, write
        self._offered: list[str] = opening.skeleton.root.get("subprotocols", [])
        self._stated = content_type(headers)[0]
        in_order = headers.get("partseal-order", "").strip().lower() != "per-modality"
        self.caller = _Side(limits, in_order, self._stated, called=opening)
        self.service = _Side(limits, in_order, "", result_of=opening.tool)

    def write_opening(self, cleared: Cleared) -> HttpRequest:
        request = self._write(cleared)
        more = {SUBPROTOCOLS: ", ".join(self._offered), "content-type": self._stated}
        return request._replace(headers=request.headers | {name: text for name, text in more.items() if text})

    def accepted(self, headers: Headers) -> str | None:
        # Only the service says what its bytes are, or their reader could choose their label.
        self.service.stated = content_type(headers)[0]
        return chosen if (chosen := headers.get(SUBPROTOCOLS)) in self._offered else None


class _Side(Side):
    def __init__(
        self, limits: Limits, in_order: bool, stated: str, called: Message | None = None, result_of: str | None = None
    ) -> None:
        super().__init__(limits)
        self._in_order, self.stated, self._called, self._result_of = in_order, stated, called, result_of

    def media(self, frame: Frame) -> Media | None:
        return None if frame.is_text else Media("bytes", frame.data, (), _binary)

    def read(self, frame: Frame) -> Message:
        root: Json = {"content": None}
        tree, (part, chunk) = Tree(root, self.limits, tool=self._result_of), self._content(frame)
        root["content"] = part.content

        def put(content: Json) -> None:
            root["content"] = content

        def withhold(notice: str) -> None:
            root["notice"] = notice

        def frames(_: bool) -> Sequence[Frame]:
            if "notice" in root:
                return [Frame(root["notice"].encode())] if root["notice"] else []
            if part.kind == "data":
                return [json_frame(root["content"])]
            return [Frame(root["content"].encode()) if part.kind == "text" else _binary(root["content"])]

        if part.kind == "data":
            tree.data(root, "content", chunk=chunk)
        else:
            tree.place(root, "content", part, lambda new: put(new.content), self.once(chunk.run, withhold), chunk=chunk)
        order: Order = "ordered" if self._in_order else "picture" if chunk.run == "picture" else "free"
        tree.meta = Writing(frames, order)
        message = tree.message(size=len(frame.data), final=False)
        if self._called is None:
            return message
        return message._replace(tool=self._called.tool, arguments=_joined(self._called.arguments, part))

    def _content(self, frame: Frame) -> tuple[Part, Chunk]:
        if frame.is_text:
            if (value := self._json(frame.data)) is not None:
                return Part("data", value), Chunk("data", "beside")
            try:
                return Part("text", frame.data.decode()), Chunk("text", "beside")
            except UnicodeDecodeError:
                raise Fault("a text frame must be UTF-8") from None
        types, sound = examine(frame.data)
        if sound and _WHOLE_PICTURES.issuperset(types):
            return Part("raw", frame.data), self.chunk("picture", ends=True)._replace(join="first", frames=True)
        if sound:
            # A new file begins. The bytes that follow no longer show its type, and keep its label.
            self.end(lambda run: run == "bytes")
        return Part("raw", frame.data, self.stated or None), self.chunk("bytes")

    def _json(self, data: bytes) -> Json:
        try:
            return parse_json(data, self.limits) if data.lstrip()[:1] in (b"{", b"[") else None
        except PastLimit:
            raise
        except Fault:
            return None


def _joined(arguments: dict[str, Json], part: Part) -> dict[str, Json]:
    """A name in both the address and the frame has both values, since nobody knows which of them the service reads."""
    fields = part.content if type(part.content) is dict else {}
    return arguments | {name: [arguments[name], each] if name in arguments else each for name, each in fields.items()}
