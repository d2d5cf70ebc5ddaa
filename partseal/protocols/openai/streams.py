"""A reply's events. Text is judged as it comes, and a tool call's arguments once they are whole."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import orjson

from partseal.core.message import Chunk, Message
from partseal.model.part import Json
from partseal.protocols.codec import EventStream
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault, PastLimit
from partseal.protocols.messages import Limits
from partseal.protocols.openai import chat, endpoints, responses
from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.shapes import Reader, Reading, many, shape, text, words
from partseal.protocols.service import faults_of_service
from partseal.protocols.tree import Key, Node, Tree
from partseal.protocols.values import parse_json, plain_value

DONE = b"[DONE]"

_WHOLE = Chunk("whole", "first", ends=True)  # content that an event holds all of
_MAX_OPEN = 1024


class _Scope(NamedTuple):
    item: Hashable  # a choice, or one of a response's items
    kind: str = ""
    place: Hashable = None


_Run: TypeAlias = tuple[_Scope, Key]


class Written(NamedTuple):
    reading: Reading | None = None  # None for the mark that ends a stream
    name: str | None = None


class _EventReading(Reading):
    """While `scope` is set, each text continues the run of that scope and field."""

    scope: _Scope | None = None
    ends = False

    def __init__(self, tree: Tree, stream: "_Stream") -> None:
        super().__init__(tree, audio=stream.audio)
        self.stream, self.chunk = stream, _WHOLE
        self.ended: list[Hashable] = []

    def text(self, node: Node, key: Key) -> None:
        if self.scope is None:
            return super().text(node, key)
        run, stream = (self.scope, key), self.stream

        def withhold(notice: str) -> None:
            node[key] = "" if run in stream.withheld else notice
            stream.withheld.add(run)

        stream.open[run] = None
        return self.tree.text(node, key, withhold, chunk=Chunk(run, "append", self.ends))

    def file(self, node: Node, key: Key, media_type: str | None = None, *, url: bool = False) -> None:
        chunk = self.chunk if self.scope is None else Chunk((self.scope, key, "file"), "append", self.ends)
        self.tree.file(node, key, self.withhold, media_type, url=url, chunk=chunk)

    def end(self, runs: Sequence[_Run]) -> None:
        for run in runs:
            self.ended.append(run)
            del self.stream.open[run]


class _Stream(EventStream):
    joins_deltas = True

    def __init__(self, limits: Limits, audio: Json, added_to: list[str] | None) -> None:
        self.limits, self.audio, self._added_to = limits, audio, added_to
        self.open: dict[_Run, None] = {}
        self.withheld: set[Hashable] = set()
        self._gathered = 0

    def feed(self, event: Event) -> Sequence[Message]:
        return self.feed_all([event])

    def feed_all(self, events: Sequence[Event]) -> Sequence[Message]:
        """Take events that arrived together. Neighbours that only add text to one run become one event."""
        parsed: list[tuple[Json, int]] = []
        with faults_of_service():
            for event in events:
                if event.data.strip() == DONE:
                    parsed.append((None, 0))
                    continue
                if type(value := parse_json(event.data, self.limits)) is not dict:
                    raise Fault("expected an object")
                # It pads an event to hide its length, which no longer fits once the text is filtered.
                value.pop("obfuscation", None)
                if parsed and parsed[-1][0] is not None and self.merge(parsed[-1][0], value):
                    parsed[-1] = parsed[-1][0], parsed[-1][1] + len(event.data)
                else:
                    parsed.append((value, len(event.data)))
            messages: list[Message] = []
            for value, size in parsed:
                if value is None:
                    messages += (*self.flush(), Message(Tree(None, self.limits, Written())))
                else:
                    messages += self.read(value, size)
            return messages

    def end(self) -> Sequence[Message]:
        with faults_of_service():
            return self.flush()

    @abstractmethod
    def merge(self, earlier: Json, event: Json) -> bool: ...

    @abstractmethod
    def read(self, event: Json, size: int) -> list[Message]: ...

    @abstractmethod
    def flush(self) -> list[Message]: ...

    def message(self, event: Json, reader: Reader, size: int, name: str | None = None, final: bool = False) -> Message:
        tree = Tree(event, self.limits)
        reading = _EventReading(tree, self)
        tree.meta = Written(reading, name)
        try:
            reader(reading, [event], 0)
        except Fault as fault:
            del fault.path[:1]
            raise
        defines = () if self._added_to is None else (*reading.defines, *self._added_to)
        return tree.message(size=size, final=final, ends_runs=reading.ended, defines=defines)

    def gather(self, size: int, calls: int) -> None:
        self._gathered += size
        if self._gathered > self.limits.body or calls > _MAX_OPEN:
            raise PastLimit(f"a stream's tool calls may have {self.limits.body} bytes, and {_MAX_OPEN} be unfinished")


class ChatStream(_Stream):
    """Chat Completions and legacy completions."""

    def __init__(self, limits: Limits, audio: Json, added_to: list[str] | None) -> None:
        super().__init__(limits, audio, added_to)
        self._calls: dict[int, list[Json]] = {}  # by choice; a call's texts are lists of their pieces
        self._head: dict[str, Json] = {}

    def merge(self, earlier: Json, event: Json) -> bool:
        first, second = _only_text(earlier), _only_text(event)
        if first is None or second is None or first.keys() != second.keys():
            return False
        (name,) = first
        if {**earlier["choices"][0], "delta": 0} != {**event["choices"][0], "delta": 0}:
            return False
        if {**earlier, "choices": 0} != {**event, "choices": 0}:
            return False
        first[name] += second[name]
        return True

    def read(self, event: Json, size: int) -> list[Message]:
        messages, choices, took = [], event.get("choices") or [], False
        if type(choices) is not list or not all(type(each) is dict for each in choices):
            raise Fault("expected a list of objects", "choices")
        for choice in choices:
            if type(index := choice.get("index") or 0) is not int:
                raise Fault("expected a number", "choices", "index")
            delta = choice.get("delta")
            if type(delta) is dict and (delta.get("tool_calls") or delta.get("function_call")):
                self._head = {name: event[name] for name in ("id", "object", "created", "model") if name in event}
                self._take(index, delta, size)
                took = True
        finished = [each.get("index") or 0 for each in choices if each.get("finish_reason")]
        idle = took and not finished and not event.get("usage") and not any(map(_says_something, choices))
        for index in finished:
            messages += self._whole_calls(index)
        return messages if idle else [*messages, self.message(event, _CHUNK, size)]

    def flush(self) -> list[Message]:
        return [message for index in [*self._calls] for message in self._whole_calls(index)]

    def _take(self, choice: int, delta: Json, size: int) -> None:
        calls, pieces = self._calls.setdefault(choice, []), delta.pop("tool_calls", None) or []
        if type(pieces) is not list:
            raise Fault("expected a list", "tool_calls")
        if legacy := delta.pop("function_call", None):
            pieces.append({"index": "legacy", "function": legacy})
        for piece in plain_value(pieces, self.limits):
            if type(piece) is not dict:
                raise Fault("expected an object", "tool_calls")
            call = next((each for each in reversed(calls) if each.get("index") == piece.get("index")), None)
            # Some servers give every call the same index, or none.
            if call is None or (piece.get("id") and call.get("id") and piece["id"] != call["id"]):
                calls.append(call := {"index": piece.get("index")})
            for name, value in piece.items():
                if name in ("function", "custom") and value is not None:
                    _add_pieces(call.setdefault(name, {}), value)
                elif value:
                    call[name] = value
        self.gather(size, max(len(calls), len(self._calls)))

    def _whole_calls(self, choice: int) -> list[Message]:
        delta: dict[str, Json] = {}
        for call in self._calls.pop(choice, ()):
            for name in {"function", "custom"} & call.keys():
                call[name] = {key: "".join(pieces) for key, pieces in call[name].items()}
            if call["index"] == "legacy":
                delta["function_call"] = call.get("function")
            else:
                listed = delta.setdefault("tool_calls", [])
                listed.append(call | {"index": len(listed)})
        event = {**self._head, "choices": [{"index": choice, "delta": delta, "finish_reason": None}]}
        return [self.message(event, _CALLS, len(orjson.dumps(delta)))] if delta else []


def _only_text(event: Json) -> dict[str, str] | None:
    """Return the delta of an event that holds one piece of text, and no more."""
    choices = event.get("choices")
    if type(choices) is not list or len(choices) != 1 or type(choice := choices[0]) is not dict:
        return None
    if type(delta := choice.get("delta")) is not dict or len(delta) != 1 or event.get("usage"):
        return None
    ((name, value),) = delta.items()
    plain = type(value) is str and not (choice.get("finish_reason") or choice.get("logprobs"))
    return delta if plain and name in ("content", *chat.REASONING) else None


def _says_something(choice: Json) -> bool:
    return type(choice.get("delta")) is not dict or any(choice["delta"].values())


def _add_pieces(gathered: dict[str, list[str]], piece: Json) -> None:
    if type(piece) is not dict:
        raise Fault("expected an object", "tool_calls")
    for name, value in piece.items():
        # Some servers repeat the name with each piece.
        if value is not None and not (name == "name" and gathered.get(name) == [value]):
            gathered.setdefault(name, []).append(value if type(value) is str else orjson.dumps(value).decode())


def _choice(reading: Reading, node: Node, key: Key) -> None:
    assert isinstance(reading, _EventReading)
    choice, delta = node[key], node[key].get("delta")
    scope = reading.scope = _Scope(choice.get("index") or 0)
    reading.ends = bool(choice.get("finish_reason"))
    chat.CHOICE_OF_CHUNK(reading, node, key)
    for name, value in delta.items() if delta else ():
        # A server's own field may come in pieces too.
        if name not in chat.SAID and type(value) is str and value:
            reading.text(delta, name)
            reading.tree.ids(name)
    if reading.ends:
        reading.end([run for run in reading.stream.open if run[0] == scope])
    elif delta and delta.get("content") and len(reading.stream.open) > 1:
        # The reasoning is over. Were its last words still held back, the whole answer would wait behind them.
        reading.end([run for run in reading.stream.open if run[0] == scope and run[1] in _THOUGHTS])


_THOUGHTS = frozenset((*chat.REASONING, "text", "summary"))
_CHUNK, _CALLS = chat.chunk(_choice), chat.chunk(chat.CHOICE_OF_CHUNK)


class TypedStream(_Stream):
    """Responses, pictures, speech and transcripts, whose events each state their type."""

    def __init__(self, limits: Limits, audio: Json, added_to: list[str] | None) -> None:
        super().__init__(limits, audio, added_to)
        self._calls: dict[Hashable, tuple[Json, list[str]]] = {}  # by item: its last event, and its pieces

    def merge(self, earlier: Json, event: Json) -> bool:
        if event.get("type") not in _TEXT_DELTAS or event.get("logprobs") or type(event.get("delta")) is not str:
            return False
        apart = {"delta": 0, "sequence_number": 0}
        if earlier | apart != event | apart or type(earlier.get("delta")) is not str:
            return False
        earlier |= event | {"delta": earlier["delta"] + event["delta"]}
        return True

    def read(self, event: Json, size: int) -> list[Message]:
        kind = event.get("type", "error" if "error" in event else None)
        if type(kind) is not str or kind not in _EVENTS:
            raise s.unknown("event", kind)
        if kind in _ARGUMENT_DELTAS:
            if type(event.get("delta")) is not str:
                raise Fault("expected a string", "delta")
            pieces = self._calls.get(item := _item_of(event), (None, []))[1]
            pieces.append(event["delta"])
            self._calls[item] = event, pieces
            self.gather(size, len(self._calls))
            return []
        final = kind in _LAST
        due = self.flush() if final else self._whole_call(_item_of(event)) if kind.endswith(".done") else []
        return [*due, self.message(event, _typed_event, size, kind, final)]

    def flush(self) -> list[Message]:
        return [message for item in [*self._calls] for message in self._whole_call(item)]

    def _whole_call(self, item: Hashable) -> list[Message]:
        if item not in self._calls:
            return []
        event, pieces = self._calls.pop(item)
        event["delta"] = "".join(pieces)
        return [self.message(event, _EVENTS[event["type"]], len(event["delta"]), event["type"])]


def _item_of(event: Json) -> Hashable:
    item = event.get("item")
    stated = event.get("item_id") or (item.get("id") if type(item) is dict else None)
    return s.hashable(stated or event.get("output_index"))


def _typed_event(reading: Reading, node: Node, key: Key) -> None:
    assert isinstance(reading, _EventReading)
    event, runs = node[key], reading.stream.open
    kind, item = event.get("type", "error"), _item_of(event)
    stem, _, last = kind.rpartition(".")
    place = event.get("content_index"), event.get("summary_index"), event.get("command_index")
    scope = _Scope(item, stem, s.hashable(place))
    if last == "delta":
        reading.scope = scope
        if stem == "response.output_text" and len(runs) > ((scope, "delta") in runs):
            # llama.cpp closes the reasoning only at the very end, and the answer would wait behind its last words.
            reading.end([run for run in runs if "reasoning" in run[0].kind])
    elif last == "done":
        reading.end(
            [run for run in runs if run[0] == scope or (stem == "response.output_item" and run[0].item == item)]
        )
    _EVENTS[kind](reading, node, key)


def _event(*tables: dict[str, Reader], **fields: Reader) -> Reader:
    return shape(words("type item_id segment_id"), {"usage": s.figures, "logprobs": s.logprobs}, *tables, **fields)


def _each(stems: str, endings: str, reader: Reader) -> dict[str, Reader]:
    return {f"{stem}.{ending}": reader for stem in stems.split() for ending in endings.split()}


_TEXTS = "response.output_text response.refusal response.reasoning_text response.reasoning_summary_text "
_TEXTS += "response.reasoning response.audio.transcript response.code_interpreter_call_code "
_TEXTS += "response.custom_tool_call_input response.shell_call_command transcript.text"
_ARGUMENTS = "response.function_call_arguments response.mcp_call_arguments"
_HOSTED = "response.file_search_call response.web_search_call response.code_interpreter_call response.mcp_call "
_HOSTED += "response.image_generation_call response.mcp_list_tools response.compaction"
_TEXT_DELTAS = tuple(_each(_TEXTS, "delta", text))
_ARGUMENT_DELTAS = frozenset(_each(_ARGUMENTS, "delta", text))
_LAST = frozenset(("response.completed", "response.failed", "response.incomplete", "error"))
_EVENTS = {
    **_each("response", "created queued in_progress completed failed incomplete", _event(response=responses.RESPONSE)),
    **_each("response.output_item", "added done", _event(item=responses.item)),
    **_each("response.content_part response.reasoning_summary_part", "added done", _event(part=responses.BLOCK)),
    **_each("response.reasoning_part", "added done", _event(part=responses.BLOCK)),
    **_each(_TEXTS, "delta", _event(delta=text)),
    **_each(_TEXTS, "done", _event(dict.fromkeys(("text", "refusal", "code", "input", "command"), text))),
    **_each(_ARGUMENTS, "delta done", _event(delta=s.arguments, arguments=s.arguments, name=s.word)),
    **_each(_HOSTED, "in_progress searching interpreting generating compacting completed failed", _event()),
    **_each("response.audio speech.audio", "delta done", _event(delta=s.audio, audio=s.audio)),
    **_each("image_generation image_edit", "partial_image completed", endpoints.PICTURE_EVENT),
    "response.image_generation_call.partial_image": _event(partial_image_b64=s.file),
    "response.shell_call_command.added": _event(command=text),
    "response.shell_call_output_content.delta": _event(delta=responses.SHELL_OUTPUT),
    "response.shell_call_output_content.done": _event(output=many(responses.SHELL_OUTPUT)),
    "response.output_text.annotation.added": _event(),
    "transcript.text.segment": _event(endpoints.SEGMENT, text=text),
    "keepalive": _event(),
    "error": _event(error=shape()),
}
