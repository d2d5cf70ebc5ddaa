"""A strict server for OpenAI's API, as an ASGI app. It takes only what the SDK's own request types describe.

    mock = OpenAIMock(key="sk-real"); url = await net.serve("gpt", mock)
    mock.say("Hel", "lo")                     # the next reply, in these pieces if it is streamed
    mock.call("lookup", '{"id"', ': 7}')      # then a tool call
    mock.respond(429, {"error": {...}}, {"retry-after": "3"})    # then exactly this
    mock.stream({...}, "[DONE]")              # then exactly these events

With nothing queued it asks `mock.script(request)` for a `Turn` or a `Raw`, which by default says "noted".
"""

import asyncio
import base64
import collections.abc
import email.policy
import json
import re
import types
import typing
from collections import deque
from email.parser import BytesParser
from functools import cache
from itertools import count
from typing import NamedTuple

import typing_extensions
from openai.types import completion_create_params, embedding_create_params, image_generate_params
from openai.types.audio import speech_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

_TYPES = {
    "chat/completions": chat_params.CompletionCreateParamsBase,
    "completions": completion_create_params.CompletionCreateParamsBase,
    "responses": response_create_params.ResponseCreateParamsBase,
    "embeddings": embedding_create_params.EmbeddingCreateParams,
    "audio/speech": speech_create_params.SpeechCreateParams,
    "images/generations": image_generate_params.ImageGenerateParamsBase,
}
_USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
_RESPONSE_USAGE = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5}
_RESPONSE_USAGE |= {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
_RESPONSE_USAGE |= {"output_tokens_details": {"reasoning_tokens": 0}}
_NOW = 1767225600


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict
    body: object  # JSON, or a form as {name: text or (filename, type, bytes)}
    raw: bytes


class Turn(NamedTuple):
    pieces: tuple = ()
    calls: tuple = ()  # of (name, pieces of the arguments)


class Raw(NamedTuple):
    status: int
    body: object  # JSON or bytes; with `events`, a list of them
    headers: dict = {}  # noqa: RUF012
    events: bool = False


class OpenAIMock:
    def __init__(self, key=None, strict=True):
        self.key, self.strict = key, strict
        self.requests, self.rejected, self.files = [], [], {}
        self.script = lambda request: Turn(("noted",))
        self.picture = self.sound = b""
        self._queued, self._numbers = deque(), count(1)

    @property
    def body(self):
        return self.requests[-1].body

    def say(self, *pieces):
        self._queued.append(Turn(pieces))

    def call(self, name, *pieces):
        self._queued.append(Turn((), ((name, pieces),)))

    def respond(self, status, body, headers=None):
        self._queued.append(Raw(status, body, headers or {}))

    def stream(self, *events):
        self._queued.append(Raw(200, events, events=True))

    async def __call__(self, scope, receive, send):
        raw, more = b"", True
        while more:
            event = await receive()
            raw, more = raw + event.get("body", b""), event.get("more_body")
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        body = _form(headers["content-type"], raw) if "multipart" in headers.get("content-type", "") else None
        body = body or (json.loads(raw) if raw else None)
        request = Request(scope["method"], scope["path"], scope["query_string"].decode(), headers, body, raw)
        self.requests.append(request)
        status, body, headers, events = self._answer(request)
        headers = {"content-type": "text/event-stream" if events else "application/json", **headers}
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": listed})
        for each in body if events else ():
            await send({"type": "http.response.body", "body": _event(each), "more_body": True})
            await asyncio.sleep(0)
        content = b"" if events else body if type(body) is bytes else json.dumps(body).encode()
        await send({"type": "http.response.body", "body": content})

    def _answer(self, request):
        given = request.headers.get("api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if self.key is not None and given != self.key:
            return _error(401, "Incorrect API key provided")
        path, body = re.sub(r"^(/openai)?(/v1)?(/deployments/[^/]+)?/", "", request.path), request.body
        if self.strict and path in _TYPES and (fault := _complaint(path, body)):
            self.rejected.append(fault)
            return _error(400, fault)
        turn = self._queued.popleft() if self._queued else self.script(request)
        if isinstance(turn, Raw):
            return turn
        number, said = next(self._numbers), "".join(turn.pieces)
        if path in ("chat/completions", "completions", "responses"):
            whole, events = {"responses": _response, "completions": _legacy}.get(path, _chat)(number, body, turn)
            return Raw(200, events, events=True) if body.get("stream") else Raw(200, whole, {"x-request-id": "req_1"})
        if path == "embeddings":
            vector = "AACAPwAAAEA=" if body.get("encoding_format") == "base64" else [1.0, 2.0]
            data = [{"object": "embedding", "index": 0, "embedding": vector}]
            return Raw(200, {"object": "list", "model": body["model"], "data": data, "usage": _USAGE})
        if path == "audio/speech":
            return Raw(200, self.sound, {"content-type": "audio/wav"})
        if path.startswith("audio/"):
            plain = body.get("response_format") == "text"
            return Raw(200, said.encode(), {"content-type": "text/plain"}) if plain else Raw(200, {"text": said})
        if path.startswith("images/"):
            picture = {"b64_json": base64.b64encode(self.picture).decode(), "revised_prompt": said}
            return Raw(200, {"created": _NOW, "data": [picture]})
        if path.startswith("models"):
            model = {"id": path[7:] or "gpt", "object": "model", "created": _NOW, "owned_by": "mock"}
            return Raw(200, model if path[7:] else {"object": "list", "data": [model]})
        return self._file(request.method, path.split("/"), body, number)

    def _file(self, method, steps, body, number):
        def described(name):
            about = {"id": name, "object": "file", "created_at": _NOW, "purpose": "user_data", "status": "processed"}
            return about | {"filename": self.files[name][0], "bytes": len(self.files[name][2])}

        if steps == ["files"] and method == "POST":
            self.files[f"file-{number}"] = body["file"]
            return Raw(200, described(f"file-{number}"))
        if steps == ["files"]:
            return Raw(200, {"object": "list", "data": [*map(described, self.files)], "has_more": False})
        if steps[0] != "files" or steps[1] not in self.files:
            return _error(404, "No such thing")
        if method == "DELETE":
            return Raw(200, {"id": steps[1], "object": "file", "deleted": bool(self.files.pop(steps[1]))})
        _, stated, content = self.files[steps[1]]
        return Raw(200, content, {"content-type": stated}) if steps[2:] else Raw(200, described(steps[1]))


def _chat(number, body, turn):
    head = {"id": f"chatcmpl-{number}", "created": _NOW, "model": body["model"]}
    calls = [
        {"id": f"call_{number}_{index}", "type": "function", "function": {"name": name, "arguments": "".join(pieces)}}
        for index, (name, pieces) in enumerate(turn.calls)
    ]
    reason = "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": "".join(turn.pieces) or None, **({"tool_calls": calls} if calls else {})}
    choice = {"index": 0, "message": message, "finish_reason": reason}
    deltas = [{"role": "assistant", "content": ""}, *({"content": piece} for piece in turn.pieces)]
    for index, (name, pieces) in enumerate(turn.calls):
        deltas.append({"tool_calls": [calls[index] | {"index": index, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": reason}])
    events = [head | {"object": "chat.completion.chunk", "choices": each} for each in choices]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(events[0] | {"choices": [], "usage": _USAGE})
    return head | {"object": "chat.completion", "choices": [choice], "usage": _USAGE}, [*events, "[DONE]"]


def _legacy(number, body, turn):
    def completion(text, reason):
        head = {"id": f"cmpl-{number}", "object": "text_completion", "created": _NOW, "model": body["model"]}
        return head | {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}

    events = [*(completion(piece, None) for piece in turn.pieces), completion("", "stop"), "[DONE]"]
    return completion("".join(turn.pieces), "stop"), events


def _response(number, body, turn):
    output, events = [], []

    def add(kind, **fields):
        events.append({"type": f"response.{kind}", "sequence_number": len(events), **fields})

    def item(whole, empty, inner):
        place = {"output_index": len(output)}
        add("output_item.added", item=whole | empty | {"status": "in_progress"}, **place)
        for kind, fields in inner:
            add(kind, item_id=whole["id"], **place, **fields)
        add("output_item.done", item=whole, **place)
        output.append(whole)

    head = {"id": f"resp_{number}", "object": "response", "created_at": _NOW, "model": body.get("model")}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": body.get("tools", [])}
    head |= {name: body.get(name) for name in ("instructions", "previous_response_id")}
    add("created", response=head | {"status": "in_progress", "output": []})
    if turn.pieces:
        part, first = {"type": "output_text", "text": "".join(turn.pieces), "annotations": []}, {"content_index": 0}
        inner = [("content_part.added", first | {"part": part | {"text": ""}})]
        inner += [("output_text.delta", first | {"delta": piece, "logprobs": []}) for piece in turn.pieces]
        inner += [("output_text.done", first | {"text": part["text"], "logprobs": []})]
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        item(message | {"content": [part]}, {"content": []}, [*inner, ("content_part.done", first | {"part": part})])
    for index, (name, pieces) in enumerate(turn.calls):
        call = {"type": "function_call", "id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
        call |= {"name": name, "arguments": "".join(pieces), "status": "completed"}
        inner = [("function_call_arguments.delta", {"delta": piece}) for piece in pieces]
        item(call, {"arguments": ""}, [*inner, ("function_call_arguments.done", {"arguments": call["arguments"]})])
    whole = head | {"status": "completed", "output": output, "usage": _RESPONSE_USAGE}
    add("completed", response=whole)
    return whole, events


def _complaint(path, body):
    if body.get("tools") == [] and path != "responses":
        return "tools: an empty list"
    if body.get("metadata") and path == "chat/completions" and body.get("store") is False:
        return "metadata: only allowed when `store` is enabled"
    return _misfit({name: value for name, value in body.items() if name != "stream"}, _TYPES[path], "body")


def _misfit(value, kind, place):
    """Return how a value differs from one of the SDK's types, or None. An unknown field is a difference."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return _misfit(value, members[0], place)
    if origin in (typing.Union, types.UnionType):
        found = [_misfit(value, each, place) for each in members]
        return max(found, key=lambda each: each.count(".")) if all(found) else None
    if typing_extensions.is_typeddict(kind) and type(value) is dict:
        fields = _fields(kind)
        needed = {name for name, each in fields.items() if typing.get_origin(each) is typing_extensions.Required}
        if odd := (value.keys() - fields.keys()) | (needed - value.keys()):
            return f"{place}: unknown or missing {sorted(odd)}"
        # The API takes null for a field that may be left out.
        given = [(name, each) for name, each in value.items() if each is not None or name in needed]
        return next(filter(None, (_misfit(each, fields[name], f"{place}.{name}") for name, each in given)), None)
    if origin is typing.Literal:
        fits = value in members
    elif origin in (dict, collections.abc.Mapping):
        fits = type(value) is dict
    elif origin is not None and type(value) is list:
        return next(filter(None, (_misfit(each, members[0], f"{place}.{at}") for at, each in enumerate(value))), None)
    else:
        fits = kind is object or type(value) is kind or (kind is float and type(value) is int)
    return None if fits else f"{place}: the wrong type"


@cache
def _fields(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def _form(content_type, raw):
    parsed = BytesParser(policy=email.policy.HTTP).parsebytes(f"content-type: {content_type}\r\n\r\n".encode() + raw)
    return {
        part.get_param("name", header="content-disposition"): (
            (part.get_filename(), part.get_content_type(), part.get_payload(decode=True))
            if part.get_filename()
            else part.get_payload(decode=True).decode()
        )
        for part in parsed.iter_parts()
    }


def _event(event):
    name = f"event: {event['type']}\n" if type(event) is dict and "type" in event else ""
    return f"{name}data: {event if type(event) is str else json.dumps(event)}\n\n".encode()


def _error(status, message):
    return Raw(status, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}})
