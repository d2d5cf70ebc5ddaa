"""The Realtime API's events, by their present names and by those of its beta."""

import re
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

import orjson

from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.errors import NotFound, Refused
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.forms import name_fields, read_query, write_query
from partseal.protocols.messages import Headers, HttpRequest, Limits
from partseal.protocols.openai import responses
from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.shapes import Reader, Reading, either, many, shape, text, words
from partseal.protocols.service import refusal_text, said_of_the_call, tree_of
from partseal.protocols.sockets import (
    NOT_MEDIA,
    Frame,
    Media,
    Order,
    Session,
    Side,
    Writing,
    json_frame,
    media_in,
    subprotocols_of,
)
from partseal.protocols.tree import MAX_ID, Key, Node, Tree

OPERATION = "realtime"

_PATH = re.compile(r"(/openai)?(/v1)?/realtime")
_HEADERS = ("openai-organization", "openai-project", "openai-beta")
_QUERY = ("model", "intent", "api-version", "deployment")
_PCM = "audio/pcm"
_FORMATS = {
    **{each: each for each in ("audio/pcm", "audio/pcmu", "audio/pcma")},
    "pcm16": "audio/pcm",
    "g711_ulaw": "audio/pcmu",
    "g711_alaw": "audio/pcma",
}
_ID = re.compile(f".{{1,{MAX_ID}}}")
_RANDOM_ID = re.compile(r"event_[A-Za-z0-9]{20,}")
_MAX_CALLS = 1024
_PLACE = ("type", "response_id", "item_id", "output_index", "content_index")  # these say which run a delta is of
_APPEND = "input_audio_buffer.append"
_AUDIO_DELTAS = ("response.output_audio.delta", "response.audio.delta")
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_TEXTS = ("response.output_text", "response.text", "response.output_audio_transcript", "response.audio_transcript")
_TEXT_DELTAS = frozenset(f"{each}.delta" for each in (*_TEXTS, _TRANSCRIPTION))
_ARGUMENTS = ("response.function_call_arguments", "response.mcp_call_arguments")
_ARGUMENT_DELTAS = frozenset(f"{each}.delta" for each in _ARGUMENTS)
_ECHOES = ("conversation.item.added", "conversation.item.created", "conversation.item.done", "session.updated")


def _whole(reader: Reader) -> Reader:
    """For what is not part of the text around it."""

    def read(reading: Reading, node: Node, key: Key) -> None:
        outer, reading.chunk = reading.chunk, None
        reader(reading, node, key)
        reading.chunk = outer

    return read


def _sound(reading: Reading, node: Node, key: Key) -> None:
    reading.file(node, key, reading.audio)


def _secret(reading: Reading, node: Node, key: Key) -> None:
    """A short-lived key, with which the agent could reach the provider round its edge."""
    node[key] = None


def _notice(_: Reading, block: Json, notice: str) -> Json:
    kind = "input_text" if block["type"].startswith("input") else "text" if block["type"] == "audio" else "output_text"
    return {"type": kind, "text": notice}


_SAID = shape(text=text, transcript=text, audio=_whole(_sound))
_BLOCKS = dict.fromkeys(("input_text", "output_text", "text", "input_audio", "output_audio", "audio"), _SAID)
_BLOCK = s.replaceable(s.by_type("block", _BLOCKS | {"input_image": _whole(responses.PICTURE)}), _notice)
_OF_AN_ITEM = words("id object status role call_id name server_label approval_request_id")
_CALL = _whole(shape(_OF_AN_ITEM, arguments=s.arguments, output=text, error=s.record, reason=text))
_ITEM = s.by_type(
    "item",
    {
        "message": shape(_OF_AN_ITEM, content=many(_BLOCK)),
        "item_reference": shape(_OF_AN_ITEM),
        "mcp_list_tools": shape(_OF_AN_ITEM, tools=many(s.aside)),
        **dict.fromkeys(("function_call", "function_call_output"), _CALL),
        **dict.fromkeys(("mcp_call", "mcp_approval_request", "mcp_approval_response"), _CALL),
    },
    "message",
)
_FORMAT = either(s.word, shape(words("type rate")))
_HINTS = shape(words("model language"), prompt=text)
_INSTRUCTED = {
    **words("type object id model status expires_at conversation conversation_id voice max_output_tokens"),
    **words("input_audio_format output_audio_format"),
    **dict.fromkeys(("output_modalities", "modalities", "include"), many(s.word)),
    "instructions": text,
    "tools": many(s.aside),
    "tool_choice": either(s.word, s.aside),
    "input_audio_transcription": _HINTS,
    "audio": shape(
        input=shape(format=_FORMAT, transcription=_HINTS), output=shape(format=_FORMAT, voice=either(s.word, s.aside))
    ),
}
_OF_AN_EVENT = words(
    "type event_id item_id previous_item_id response_id call_id name output_index content_index "
    "audio_start_ms audio_end_ms"
)


def _events(names: str, **fields: Reader) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), shape(_OF_AN_EVENT, **fields))


def _stored_prompt(reading: Reading, node: Node, key: Key) -> None:
    names = node[key].get("variables") if type(node[key]) is dict else None
    names = names if type(names) is dict else {}
    variables = shape(dict.fromkeys(names, either(text, responses.BLOCK)))
    _whole(shape(id=s.reference, version=s.word, variables=variables))(reading, node, key)
    reading.tree.ids(*names)


class Realtime(Session):
    def __init__(self, request: HttpRequest, limits: Limits) -> None:
        super().__init__()
        self._path, _, query = request.target.partition("?")
        if not _PATH.fullmatch(self._path):
            raise NotFound("route.unknown", "the only WebSocket of the openai dialect is /realtime")
        # A browser can set no header, so it says these as subprotocols. Its key is among them, and goes no further.
        self._offered = subprotocols_of(request.headers)
        said = {name: value for name, _, value in (each.partition(".") for each in self._offered)}
        said = said | {"openai-beta": "realtime=v1"} if "openai-beta" in said else said
        headers = {name: value for name, value in (said | request.headers).items() if name in _HEADERS}
        fields = [each for each in read_query(query, limits) if each["name"] not in ("api-key", "key")]
        tree = Tree({"query": fields, "headers": headers}, limits)
        tree.keep(headers, *headers)
        name_fields(tree, fields, (), _QUERY)
        for field in fields:
            if field["name"] == "call_id":
                tree.reference(field, "value")
        self.opening = tree.message(operation=OPERATION, streams=True, **said_of_the_call(request.headers))
        formats, tools = {"input": _PCM, "output": _PCM}, dict[str, str]()
        self.caller, self.service = _Caller(limits, formats, tools), _Service(limits, formats, tools)

    def write_opening(self, cleared: Cleared) -> HttpRequest:
        root = tree_of(cleared).root
        query = write_query(root["query"])
        return HttpRequest("GET", self._path + (f"?{query}" if query else ""), root["headers"], b"")

    def accepted(self, headers: Headers) -> str | None:
        return "realtime" if "realtime" in self._offered else None

    def refusal(self, error: Refused) -> Sequence[Frame]:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        said = {"type": kind, "code": error.rule, "message": refusal_text(error), "param": None, "event_id": None}
        return [json_frame({"type": "error", "event_id": "event_partseal", "error": said})]


class _Side(Side):
    """The two sides share the audio `formats`, and the names of `tools` by the ids of their calls."""

    way: str
    audio_field: str
    audio_events: Sequence[str]

    def __init__(self, limits: Limits, formats: dict[str, str], tools: dict[str, str]) -> None:
        super().__init__(limits)
        self._formats, self._tools, self._numbers = formats, tools, count(1)

    def media(self, frame: Frame) -> Media | None:
        try:
            if (root := orjson.loads(frame.data))["type"] not in self.audio_events:
                return None
            if (event_id := root.pop("event_id", None)) is None:
                media = media_in(frame, root, root, self.audio_field)
            elif self.way == "output" and _RANDOM_ID.fullmatch(event_id):
                # Nothing refers to a server's event, and to search its id as base64 would cost more than all the rest.
                media = media_in(frame, root, root, self.audio_field, event_id=f"event_partseal_{next(self._numbers)}")
            elif _ID.fullmatch(event_id):
                media = media_in(frame, root, root, self.audio_field, (event_id,), event_id=event_id)
            else:
                return None
        except NOT_MEDIA:
            return None
        # The usual format needs no word in the key.
        return media if (stated := self._formats[self.way]) == _PCM else media._replace(key=(stated, media.key))

    def _read(self, root: Json, events: dict[str, Reader], chunk: Chunk) -> Reading:
        if type(kind := root.get("type")) is not str or kind not in events:
            raise s.unknown("event", kind)
        reading = Reading(Tree(root, self.limits), request=self.way == "input", audio=self._formats[self.way])
        reading.chunk = chunk
        try:
            events[kind](reading, [root], 0)
        except Fault as fault:
            fault.path = fault.path[1:]
            raise
        for settings in filter(None, (root.get("session"), root.get("response"))):
            self._note_formats(settings)
        return reading

    def _item(self, reading: Reading, node: Node, key: Key) -> None:
        item = node[key] if type(node[key]) is dict else {}
        self._note_call(item)
        if item.get("type") == "function_call_output":
            reading.tool = self._tools.get(str(item.get("call_id")))
        elif item.get("type") == "mcp_call" and type(item.get("name")) is str:
            reading.tool = item["name"]
        _ITEM(reading, node, key)
        reading.tool = None

    def _note_call(self, call: dict[str, Json]) -> None:
        names = call.get("call_id"), call.get("name")
        if all(type(each) is str and len(each) <= MAX_ID for each in names):
            self._tools.setdefault(call["call_id"], call["name"])
            if len(self._tools) > _MAX_CALLS:
                del self._tools[next(iter(self._tools))]

    def _note_formats(self, settings: Json) -> None:
        for way in self._formats if type(settings) is dict else ():
            stated = settings
            for name in ("audio", way, "format", "type"):
                stated = stated.get(name) if type(stated) is dict else stated
            self._formats[way] = _FORMATS.get(str(stated or settings.get(f"{way}_audio_format")), self._formats[way])

    def _audio(self, reading: Reading, node: Node, key: Key) -> None:
        reading.tree.file(node, key, None, reading.audio, chunk=self.chunk(_run_of(node)))


class _Caller(_Side):
    way, audio_field, audio_events = "input", "audio", (_APPEND,)

    def __init__(self, limits: Limits, formats: dict[str, str], tools: dict[str, str]) -> None:
        super().__init__(limits, formats, tools)
        settings = shape(_INSTRUCTED, prompt=_stored_prompt, input=many(self._item))
        self._free = {
            **_events(_APPEND, audio=self._audio),
            **_events("input_audio_buffer.clear output_audio_buffer.clear response.cancel conversation.item.truncate"),
        }
        self._events = {
            **self._free,
            **_events("session.update transcription_session.update", session=settings),
            **_events("response.create", response=settings),
            **_events("conversation.item.create", item=self._item),
            **_events("input_audio_buffer.commit conversation.item.retrieve conversation.item.delete"),
        }

    def read(self, frame: Frame) -> Message:
        root = self.event(frame)
        # A model reads one item after another as one text, so the filters do too.
        is_item = root.get("type") == "conversation.item.create"
        tree = self._read(root, self._events, Chunk("items" if is_item else "settings", "beside", not is_item)).tree
        kind, settings = root["type"], [each for each in map(root.get, ("session", "response")) if type(each) is dict]
        ended: list[Hashable] = ["items"] if kind == "response.create" else []
        if kind in ("input_audio_buffer.commit", "input_audio_buffer.clear"):
            ended += self.end()
        message = tree.message(
            size=len(frame.data), final=False, ends_runs=ended, passes_on=any(map(responses.passes_on, settings))
        )
        has_picture = is_item and any(each.part.kind == "raw" for each in message.items)
        order: Order = "picture" if has_picture else "free" if kind in self._free else "ordered"
        traced = any(each.get("tracing") for each in settings)
        tree.meta = Writing(lambda _: [json_frame(root, frame.is_text)], order, traced)
        return message


class _Service(_Side):
    way, audio_field, audio_events = "output", "delta", _AUDIO_DELTAS

    def __init__(self, limits: Limits, formats: dict[str, str], tools: dict[str, str]) -> None:
        super().__init__(limits, formats, tools)
        error = shape(words("type code event_id"))
        outcome = shape(words("type reason"), error=error)
        response = shape(_INSTRUCTED, output=many(self._item), usage=s.figures, status_details=outcome)
        self._events = {
            **_events(
                "session.created session.updated transcription_session.created transcription_session.updated",
                session=shape(_INSTRUCTED, client_secret=_secret),
            ),
            **_events("conversation.created", conversation=shape(words("id object"))),
            **_events(
                "conversation.item.added conversation.item.created conversation.item.done conversation.item.retrieved "
                "response.output_item.added response.output_item.done",
                item=self._item,
            ),
            **_events("response.created response.done", response=response),
            **_events("response.content_part.added response.content_part.done", part=_BLOCK),
            **_events(" ".join(_AUDIO_DELTAS), delta=self._audio),
            **_events(" ".join(_TEXT_DELTAS), delta=self._delta, logprobs=s.repetition),
            **_events(" ".join(f"{each}.done" for each in _TEXTS), text=text, transcript=text),
            **_events(f"{_TRANSCRIPTION}.completed", transcript=text, logprobs=s.repetition, usage=s.figures),
            **_events(f"{_TRANSCRIPTION}.segment", text=text, **words("id speaker start end")),
            **_events(f"error {_TRANSCRIPTION}.failed", error=error),
            **_events(" ".join(f"{each}.done" for each in _ARGUMENTS), arguments=_whole(s.arguments)),
            **_events("input_audio_buffer.dtmf_event_received", event=self._key, received_at=s.word),
            **_events("rate_limits.updated", rate_limits=many(shape(words("name limit remaining reset_seconds")))),
            **_events(
                "conversation.item.deleted conversation.item.truncated response.output_audio.done response.audio.done "
                "input_audio_buffer.committed input_audio_buffer.cleared input_audio_buffer.speech_started "
                "input_audio_buffer.speech_stopped input_audio_buffer.timeout_triggered output_audio_buffer.started "
                "output_audio_buffer.stopped output_audio_buffer.cleared mcp_list_tools.in_progress "
                "mcp_list_tools.completed mcp_list_tools.failed response.mcp_call.in_progress "
                "response.mcp_call.completed response.mcp_call.failed"
            ),
        }

    def read(self, frame: Frame) -> Message | None:
        root = self.event(frame)
        if type(root.get("type")) is str and root["type"] in _ARGUMENT_DELTAS:
            return None
        reading = self._read(root, self._events, Chunk("whole", "beside", ends=True))
        self._note_call(root)
        kind = root["type"]

        def frames(changed: bool) -> Sequence[Frame]:
            for step in reading.afterwards:
                step(changed)
            events = [] if kind in _TEXT_DELTAS and changed and not root["delta"] else [root]
            if kind.removesuffix(".done") in _ARGUMENTS and root.get("arguments"):
                # The pieces were left out. One delta with all that was judged takes their place.
                place = {name: root[name] for name in (*_PLACE, "call_id") if name in root}
                events.insert(0, self._made(place, kind.removesuffix("done") + "delta", root["arguments"]))
            return [json_frame(each, frame.is_text) for each in events]

        reading.tree.meta = Writing(frames)
        # A caller may send what it may not read, so a repeat that is denied becomes a notice.
        return reading.tree.message(
            size=len(frame.data), final=False, ends_runs=self._ended_by(root), listing=kind in _ECHOES
        )

    def _ended_by(self, root: Json) -> list[Hashable]:
        stem, _, step = root["type"].rpartition(".")
        if root["type"] == "response.done":
            response = repr((root.get("response") or {}).get("id"))
            return self.end(lambda run: run[1] == response)
        if step in ("done", "completed", "failed"):
            ended = _run_of(root | {"type": f"{stem}.delta"})
            return self.end(lambda run: run[:3] == ended[:3])
        return []

    def _delta(self, reading: Reading, node: Node, key: Key) -> None:
        """Only the text that could still become a match waits, so that speech does not wait for its transcript."""
        run, place = _run_of(node), {name: node[name] for name in _PLACE if name in node}
        chunk = self.chunk(run, tail=partial(self._tail, place))
        reading.tree.text(node, key, self.once(run, partial(s.put, node, key)), chunk=chunk)

    def _key(self, reading: Reading, node: Node, key: Key) -> None:
        """A card's number may be dialled one key at a time."""
        reading.tree.text(node, key, chunk=self.chunk(("keys", None)))

    def _tail(self, place: dict[str, Json], part: Part) -> Message:
        root = self._made(place, place["type"], part.content)
        tree = Tree(root, self.limits, Writing(lambda _: [json_frame(root)] if root["delta"] else []))
        tree.keep(root, *place, "event_id")
        tree.text(root, "delta", lambda _: root.update(delta=""))
        return tree.message(final=False)

    def _made(self, place: dict[str, Json], kind: str, delta: str) -> dict[str, Any]:
        return {**place, "type": kind, "event_id": f"event_partseal_{next(self._numbers)}", "delta": delta}


def _run_of(event: dict[str, Json]) -> tuple[str, ...]:
    return tuple(repr(event.get(name))[:MAX_ID] for name in _PLACE)
