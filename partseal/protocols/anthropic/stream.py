"""A streamed message. Text flows as it comes. Any other block is gathered and judged whole, then streamed anew."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import jiter
import orjson

from partseal.core.message import Chunk, Message
from partseal.model.errors import BadUpstream
from partseal.model.part import Json
from partseal.protocols.anthropic.blocks import CALLS, read_block, read_citation, stand_in
from partseal.protocols.anthropic.messages import end_turn, read_outcome, read_usage
from partseal.protocols.codec import EventStream
from partseal.protocols.events import Event
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit
from partseal.protocols.messages import Limits, too_large
from partseal.protocols.places import Places, an_object, child, children, string, unknown
from partseal.protocols.routed import begin, message_of, read_error
from partseal.protocols.service import faults_of_service
from partseal.protocols.values import parse_json

# One run for all texts, since citations cut a sentence into several blocks.
_TEXT = Chunk("text", "append")
_NOTHING = b":\n\n"


@dataclass(slots=True, repr=False)
class _Gathered:
    start: dict[str, Json]
    size: int
    pieces: list[str] = field(default_factory=list)
    replayed: bool | None = None  # every delta says that an earlier reply showed it


class Stream(EventStream):
    joins_deltas = True

    def __init__(self, request: Message, limits: Limits) -> None:
        self._limits, self._read_message = limits, request.skeleton.meta.reply
        self._gathered: _Gathered | None = None
        # These follow what has been written, which may be some events behind what has been read.
        self._noticed = False
        self._calls: set[bool] = set()  # for each call of the agent's tools, whether it went

    def feed(self, event: Event) -> Sequence[Message]:
        return self.feed_all([event])

    def feed_all(self, events: Sequence[Event]) -> Sequence[Message]:
        """Neighbouring text deltas that came in one read become one."""
        with faults_of_service():
            merged: list[tuple[dict[str, Json], int]] = []
            for event in events:
                root = an_object(parse_json(event.data, self._limits))
                last = merged[-1][0] if merged else {}
                if _is_plain_text(last) and _is_plain_text(root) and last["index"] == root["index"]:
                    last["delta"]["text"] += root["delta"]["text"]
                    merged[-1] = last, merged[-1][1] + len(event.data)
                else:
                    merged.append((root, len(event.data)))
            return [message for root, size in merged if (message := self._read(root, size)) is not None]

    def end(self) -> Sequence[Message]:
        if self._gathered is not None:
            raise BadUpstream("reply.malformed", "the stream ended inside a block")
        return ()

    def _read(self, root: dict[str, Json], size: int) -> Message | None:
        kind = string(root, "type")
        if self._gathered is not None and kind not in ("ping", "error"):
            return self._gather(self._gathered, root, size)
        at, ends = begin(root, self._limits, is_reply=True), True
        at.reading.encode = partial(sse, root)
        at.tree.opaque(root, "type")
        match kind:
            case "content_block_delta":
                self._read_delta(at, an_object(root.get("delta"), "delta"))
                ends = False
            case "content_block_start" if child(root, "content_block").get("type") == "text":
                block, ends = root["content_block"], False
                at.tree.opaque(block, "type")
                if block.get("text"):
                    self._read_text(at, block)
                for citation in children(block, "citations"):
                    read_citation(at, citation)
            case "content_block_start":
                self._gathered = _Gathered(root, size)
                at = begin(None, self._limits, is_reply=True)
                at.reading.encode = lambda: _NOTHING
            case "content_block_stop" | "ping":
                ends = False
            case "message_start":
                self._read_message(at, root.get("message"))
            case "message_delta":
                read_outcome(at, delta := child(root, "delta"))
                read_usage(at, root)
                at.reading.finish.append(lambda _: end_turn(delta) if self._calls == {False} else None)
            case "error":
                self._gathered = None
                read_error(at, root)
            case "message_stop":
                pass
            case _:
                raise unknown("event", kind)
        return message_of(at, size, final=False, ends_runs=[_TEXT.run] * ends)

    def _read_delta(self, at: Places, delta: dict[str, Json]) -> None:
        at.tree.opaque(delta, "type")
        if (kind := delta.get("type")) == "text_delta":
            self._read_text(at, delta)
        elif kind == "citations_delta":
            withhold = at.within(lambda _: setattr(at.reading, "encode", lambda: _NOTHING))
            read_citation(withhold, an_object(delta.get("citation"), "citation"))
        else:
            raise unknown("delta of a text", kind)

    def _read_text(self, at: Places, node: dict[str, Json]) -> None:
        def withhold(notice: str) -> None:
            node["text"], self._noticed = "" if self._noticed else notice, True

        at.within(withhold).text(node, "text", chunk=_TEXT)

    def _gather(self, gathered: _Gathered, root: dict[str, Json], size: int) -> Message | None:
        block = an_object(gathered.start.get("content_block"), "content_block")
        gathered.size += size
        if gathered.size > self._limits.body:
            raise too_large(self._limits)
        if root["type"] not in ("content_block_delta", "content_block_stop") or (
            root.get("index") != gathered.start.get("index")
        ):
            raise Fault("a block did not end before the next event")
        if root["type"] == "content_block_stop":
            self._gathered = None
            return self._whole(gathered, block, root)
        delta, kind = child(root, "delta"), string(block, "type")
        gathered.replayed = gathered.replayed is not False and root.get("replayed") is True
        match delta.get("type"):
            case "input_json_delta" if kind in CALLS:
                gathered.pieces.append(string(delta, "partial_json"))
            case "thinking_delta" if kind == "thinking":
                gathered.pieces.append(string(delta, "thinking"))
            case "signature_delta" if kind == "thinking":
                block["signature"] = string(delta, "signature")
            case "compaction_delta" if kind == "compaction":
                block.update({key: value for key, value in delta.items() if key != "type"})
            case other:
                raise unknown("delta of this block", other)
        return None

    def _whole(self, gathered: _Gathered, block: dict[str, Json], stop: dict[str, Json]) -> Message:
        start, kind, text, cut = gathered.start, string(block, "type"), "".join(gathered.pieces), False
        if kind == "thinking":
            block["thinking"] = string(block, "thinking") + text
        elif text.strip():
            block["input"], cut = _arguments(text, self._limits)
        at = begin([start, stop], self._limits, is_reply=True)
        at.tree.opaque(start, "type")
        at.tree.opaque(stop, "type")
        read_block(at.within(stand_in(at, start, "content_block")), block)

        def encode() -> bytes:
            cleared = start["content_block"]
            if kind == "tool_use":
                self._calls.add(cleared is block)
            deltas = _deltas(cleared, cut) if text.strip() or kind not in CALLS or cleared is not block else []
            head = {"type": "content_block_delta", "index": start.get("index")}
            head |= {"replayed": True} if gathered.replayed else {}
            return b"".join(map(sse, (start, *(head | {"delta": delta} for delta in deltas), stop)))

        at.reading.encode = encode
        return message_of(at, gathered.size, final=False)


def sse(root: dict[str, Json]) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (root["type"].encode(), orjson.dumps(root))


def _is_plain_text(root: dict[str, Json]) -> bool:
    return (
        root.keys() == {"type", "index", "delta"}
        and root["type"] == "content_block_delta"
        and type(delta := root["delta"]) is dict
        and len(delta) == 2
        and delta.get("type") == "text_delta"
        and type(delta.get("text")) is str
    )


def _arguments(text: str, limits: Limits) -> tuple[Json, bool]:
    """Return them as the SDK would read them, and whether they were cut short. What is not JSON stays a string."""
    try:
        value = parse_json(text.encode(), limits)
        return (value if type(value) is dict else text), False
    except Fault as fault:
        if isinstance(fault, PastLimit) or fault.rule == AMBIGUOUS:
            raise
    try:
        value = jiter.from_json(text.encode(), partial_mode="trailing-strings", cache_mode="keys")
    except ValueError:
        return text, False
    return (value, True) if type(value) is dict else (text, False)


def _deltas(block: dict[str, Json], cut: bool) -> list[dict[str, Json]]:
    """Move a block's content into the deltas that clients expect it in."""
    kind = block["type"]
    if kind in CALLS:
        value, block["input"] = block.get("input"), {}
        text = value if type(value) is str else orjson.dumps(value).decode()
        # Arguments that were cut short must not look whole.
        return [{"type": "input_json_delta", "partial_json": text[:-1] if cut else text}]
    if kind == "compaction":
        delta = {key: block.get(key) for key in ("content", "encrypted_content")}
        block.update(dict.fromkeys(delta))
        return [{"type": "compaction_delta", **delta}]
    keys = [key for key in {"text": ("text",), "thinking": ("thinking", "signature")}.get(kind, ()) if block.get(key)]
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
    block.update(dict.fromkeys(keys, ""))
    return deltas
