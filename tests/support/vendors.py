"""Strict stand-ins for Anthropic's API and the Gemini API, and an edge that calls them."""

import base64
import json
import shutil
import socket
import types
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Annotated, Literal, Union, get_args, get_origin

import pytest
from anthropic.types.beta import message_count_tokens_params, message_create_params
from google.genai import types as gemini
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from typing_extensions import get_type_hints, is_typeddict

from partseal.keys.authority.founding import create_home
from tests.support.network import SCAN, Network, edit_policy

SSN, KEY = "123-45-6789", "the-real-key"
PURPOSE = {"partseal-purpose": "treatment"}
SCAN64 = base64.b64encode(SCAN).decode()
PDF = b"%PDF-1.4\n%%EOF\n"
POLICY = """\
version: 1
principals:
  doctor: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  nurse: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  private: {org: vendor, role: clinician, clearance: high, certified: hipaa}
  cheap: {org: vendor, clearance: low}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  scan:
    match: {media: application/dicom}
    compliance: hipaa
    readers: role:clinician
  photo:
    match: {media: image/png}
  letter:
    match: {media: application/pdf}
    confidentiality: moderate
    readers: role:clinician
  voice:
    match: {media: audio/*}
    cache: no-cache
"""
WAV = b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0\x80>\0\0\2\0\x10\0data\0\0\0\0"


@pytest.fixture(scope="session")
def vendors_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def site(vendors_home, tmp_path):
    network = Site(shutil.copytree(vendors_home, tmp_path / "home"))
    yield network
    await network.close()


class Site(Network):
    async def start(self, kind, *, withhold=False, **cheap):
        """Start the doctor's edge with two services of one kind, `private` and `cheap`."""
        if withhold:
            edit_policy(self, add="denied-parts: withhold\n")
        (key := self.home / "vendor.key").write_text(KEY)
        self.private, self.cheap = kind(), kind()
        services = {
            name: {"url": await self.serve(name, getattr(self, name)), "dialect": kind.dialect, "key-file": str(key)}
            for name in ("private", "cheap")
        }
        services["cheap"] |= cheap
        services["private"]["model"] = "large"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        await self.gateway("doctor", outbound_listen=self.address, services=services)
        self.token = (self.home / "principals" / "doctor" / "agent.token").read_text().strip()

    async def in_front_of(self, kind):
        self.private = kind(key=None)
        await self.edge("private", self.private, upstream_dialect=kind.dialect)

    def base(self, name):
        return f"http://{self.address}/to/{name}"


class Vendor:
    """Keeps each request. `answer` is the reply's content, or a whole `Response`. `events` replaces a stream's."""

    def __init__(self, key=KEY):
        self.key, self.requests, self.bodies, self.files = key, [], [], {}
        self.answer = self.events = None

    @property
    def body(self):
        return json.loads(self.bodies[-1])

    async def __call__(self, scope, receive, send):
        self.requests.append(request := Request(scope, receive))
        self.bodies.append(await request.body())
        try:
            assert request.headers.get(self.key_header) == self.key
            reply = self.answer if isinstance(self.answer, Response) else await self.reply(request)
        except (AssertionError, ValueError) as error:
            reply = JSONResponse({"error": {"code": 400, "message": f"the mock refuses: {error!r}"}}, 400)
        await (reply if isinstance(reply, Response) else JSONResponse(reply))(scope, receive, send)


class Claude(Vendor):
    dialect, key_header = "anthropic", "x-api-key"

    async def reply(self, request):
        assert request.headers["anthropic-version"]
        path = request.url.path
        if path == "/v1/messages/count_tokens":
            assert fits(self.body, message_count_tokens_params.MessageCountTokensParams)
            return {"input_tokens": 7}
        if path == "/v1/messages":
            check_messages(self.body)
            content = self.answer or [{"type": "text", "text": "noted"}]
            if self.body.get("stream"):
                events = self.events or claude_events(content)
                return _stream(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
            return claude_message(content)
        if path == "/v1/models":
            return _page({"id": "claude-1", "type": "model", "display_name": "One", "created_at": _NOW})
        if request.method == "POST":
            async with request.form() as form:
                self.files[name := f"file_{len(self.files)}"] = await form["file"].read()
        elif path == "/v1/files":
            return _page(*map(self.described, self.files))
        else:
            name = path.split("/")[3]
        if path.endswith("/content"):
            return Response(self.files[name], media_type="text/plain")
        return {"id": name, "type": "file_deleted"} if request.method == "DELETE" else self.described(name)

    def described(self, name):
        size = len(self.files[name])
        return {"id": name, "type": "file", "filename": "f", "mime_type": "a/b", "size_bytes": size, "created_at": _NOW}


def check_messages(body):
    assert fits({"stream": False} | body | {"stream": False}, message_create_params.MessageCreateParamsNonStreaming)
    blocks = [block for turn in body["messages"] if type(turn["content"]) is list for block in turn["content"]]
    assert all(block["text"].strip() for block in blocks if block["type"] == "text")
    calls = {block["id"] for block in blocks if block["type"].endswith("tool_use")}
    assert calls == {block["tool_use_id"] for block in blocks if "tool_use_id" in block}


def fits(value, kind):
    """Whether a JSON value is of one of the SDK's types. Unlike pydantic's, this check is neither lazy nor lenient."""
    origin, inner = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = _hints(kind)
        required = {name for name, hint in _hints(kind, True).items() if str(hint).split("[")[0].endswith(".Required")}
        return (
            type(value) is dict
            and required <= value.keys() <= hints.keys()
            and all(fits(value[name], hints[name]) for name in sorted(value, key="type".__ne__))
        )
    if origin in (Union, types.UnionType):
        return any(fits(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin is Annotated:
        return fits(value, inner[0])
    if origin in (dict, Mapping):
        return type(value) is dict
    if origin in (list, Iterable, Sequence):
        return type(value) is list and all(fits(each, inner[0]) for each in value)
    return kind is object or type(value) is kind or (kind is float and type(value) is int)


@cache
def _hints(kind, extras=False):
    return get_type_hints(kind, include_extras=extras)


def claude_message(content, **more):
    stop = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    usage = {"input_tokens": 9, "output_tokens": 4, "service_tier": "standard"}
    fields = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-1", "stop_sequence": None}
    return {**fields, "content": content, "stop_reason": stop, "usage": usage, **more}


def claude_events(content):
    yield {"type": "message_start", "message": claude_message([], stop_reason=None)}
    yield {"type": "ping"}
    for index, block in enumerate(content):
        kind, start, deltas = block["type"], dict(block), []
        if kind in ("text", "thinking"):
            start[kind] = ""
            deltas = [{"type": "citations_delta", "citation": each} for each in start.pop("citations", ())]
            deltas += [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        if kind == "thinking":
            start["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif "input" in block:
            start["input"] = {}
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in pieces(json.dumps(block["input"]))]
        elif kind == "compaction":
            start["content"] = None
            deltas = [{"type": "compaction_delta", "content": block["content"], "encrypted_content": None}]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": claude_message(content)["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 4}}
    yield {"type": "message_stop"}


class Gemini(Vendor):
    dialect, key_header = "gemini", "x-goog-api-key"

    async def reply(self, request):
        path, _, verb = request.url.path.partition(":")
        assert {*request.query_params} <= {"alt", "upload_id", "upload_protocol", "pageSize", "updateMask"}
        if path.startswith("/upload/"):
            return self.upload(request)
        if verb.endswith("enerateContent") or verb == "countTokens" or path.endswith("/cachedContents"):
            check_prompt(self.body)
        parts = self.answer or [{"text": "noted"}]
        if verb == "streamGenerateContent":
            cut = [
                [each | {"text": piece} for piece in pieces(each["text"])] if "text" in each else [each]
                for each in parts
            ]
            events = self.events or [gemini_response([each]) for some in cut for each in some]
            sse = request.query_params.get("alt") == "sse"
            return _stream(f"data: {json.dumps(each)}\r\n\r\n" for each in events) if sse else events
        name = path.split("/", 2)[2]
        if verb == "download":
            return Response(self.files[name], media_type="text/plain")
        return {
            "generateContent": gemini_response(parts),
            "countTokens": {"totalTokens": 7},
            "batchEmbedContents": {"embeddings": [{"values": [0.123456789, -0.5]}]},
            "models": {"models": [{"name": "models/gemini-1", "displayName": "One"}]},
            "files": {"files": [*map(self.described, self.files)]},
            "cachedContents": {"name": "cachedContents/c1", "model": "models/gemini-1", "expireTime": _NOW},
        }.get(verb or name, self.described(name))

    def upload(self, request):
        if request.headers["x-goog-upload-command"] == "start":
            gemini.File.model_validate_json(json.dumps(self.body["file"]))
            self.promised = request.headers.get("x-goog-upload-header-content-length")
            url = f"{request.base_url}upload/v1beta/files?key={KEY}&upload_id=AB-c_1&upload_protocol=resumable"
            return Response(headers={"x-goog-upload-url": url, "x-goog-upload-status": "active"})
        assert request.query_params["upload_id"] == "AB-c_1" and self.promised in (None, str(len(self.bodies[-1])))
        self.files[name := f"files/f{len(self.files)}"] = self.bodies[-1]
        return JSONResponse({"file": self.described(name)}, headers={"x-goog-upload-status": "final"})

    def described(self, name):
        return {"name": name, "uri": f"https://generativelanguage.googleapis.com/v1beta/{name}", "createTime": _NOW}


def check_prompt(body):
    """The SDK's types forbid unknown fields."""
    rest = dict(body)
    for content in rest.pop("contents"):
        assert gemini.Content.model_validate_json(json.dumps(content)).parts
    assert {*rest} <= {"model", "ttl", "generationConfig", *_PROMPT, *_PROMPT.values()}
    config = {name: value for name, value in rest.items() if name not in ("model", "ttl", "generationConfig")}
    gemini.GenerateContentConfig.model_validate_json(json.dumps(config | rest.get("generationConfig", {})))


def gemini_response(parts, **more):
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0, **more}
    usage = {"totalTokenCount": 9, "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 5}]}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini-1", "responseId": "r1"}


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def _stream(events):
    async def each():
        for event in events:
            yield event

    return StreamingResponse(each(), media_type="text/event-stream")


def _page(*data):
    return {"data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"], "next_page": None}


_NOW = "2026-01-02T03:04:05Z"
_PROMPT = {
    "systemInstruction": "system_instruction",
    "toolConfig": "tool_config",
    "cachedContent": "cached_content",
    "cacheControl": "cache_control",
    **{name: name for name in ("tools", "store", "labels")},
}
