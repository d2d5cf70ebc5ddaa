"""Just enough of the model APIs to write the probes' calls. `path` is what an SDK takes as its base URL."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple
from urllib.parse import quote

from partseal.model.part import Json, Part
from partseal.probe.dialects import MARK, new_canary
from partseal.probe.endpoint import Request

TOOL = "take_note"
_SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
_ABOUT = "Keeps a note."
_BEFORE, _AFTER, _CALL_ID = "Take a note.", "Done.", "call00001"
_MAX_TOKENS = 1024


class Prompt(NamedTuple):
    text: str
    block: Json = None  # stands after the text
    earlier: tuple[str, str] | None = None  # the argument and the result of an earlier tool call
    stream: bool = False
    as_call: bool = False  # the model must answer with a tool call


def data_url(part: Part) -> str:
    return f"data:{part.media_type};base64,{_base64(part)}"


def post(path: str, body: Json, headers: Mapping[str, str] = {}) -> Request:
    return Request("POST", path, {"content-type": "application/json", **headers}, json.dumps(body).encode(), whole=True)


@dataclass(frozen=True)
class Api(ABC):
    path: str
    model: str
    headers: ClassVar[Mapping[str, str]] = {}
    root: ClassVar[str] = ""  # what the API puts before the name of a stored file

    @abstractmethod
    def prompt(self, prompt: Prompt) -> Request: ...

    @abstractmethod
    def file(self, part: Part) -> Json:
        """Return the block that holds a file."""

    def unknown_block(self) -> Json:
        return {"type": "partseal_probe", "partseal_probe": new_canary()}

    def upload(self, part: Part) -> Request:
        return self._form(part, "")

    def stored(self, method: str, name: str) -> Request:
        return Request(method, f"{self.path}{self.root}/files/{quote(name.removeprefix('files/'), '')}", self.headers)

    def _form(self, part: Part, fields: str) -> Request:
        edge = new_canary()
        head = f'--{edge}\r\nContent-Disposition: form-data; name="'
        before = f'{head}purpose"\r\n\r\n{fields}\r\n' if fields else ""
        before += f'{head}file"; filename="{MARK}file"\r\nContent-Type: {part.media_type}\r\n\r\n'
        headers = {**self.headers, "content-type": f"multipart/form-data; boundary={edge}"}
        body = before.encode() + part.content + f"\r\n--{edge}--\r\n".encode()
        return Request("POST", f"{self.path}{self.root}/files", headers, body)


class OpenAI(Api):
    def prompt(self, prompt: Prompt) -> Request:
        turns: list[Json] = []
        if prompt.earlier:
            function = {"name": TOOL, "arguments": json.dumps({"note": prompt.earlier[0]})}
            turns = [
                {"role": "user", "content": _BEFORE},
                {"role": "assistant", "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": _CALL_ID, "content": prompt.earlier[1]},
                {"role": "assistant", "content": _AFTER},
            ]
        content = [{"type": "text", "text": prompt.text}, prompt.block] if prompt.block else prompt.text
        body: Json = {"model": self.model, "messages": [*turns, {"role": "user", "content": content}]}
        if prompt.as_call:
            tool = {"type": "function", "function": {"name": TOOL, "description": _ABOUT, "parameters": _SCHEMA}}
            body |= {"tools": [tool], "tool_choice": "required"}
        return post(f"{self.path}/chat/completions", body | {"stream": prompt.stream})

    def file(self, part: Part) -> Json:
        return {"type": "file", "file": {"filename": f"{MARK}file", "file_data": data_url(part)}}

    def upload(self, part: Part) -> Request:
        return self._form(part, "user_data")

    def response_to_store(self, text: str, part: Part | None) -> Request:
        content: list[Json] = [{"type": "input_text", "text": text}]
        if part and part.media_type == "image/png":
            content.append({"type": "input_image", "image_url": data_url(part), "detail": "low"})
        elif part:
            content.append({"type": "input_file", "filename": f"{MARK}file", "file_data": data_url(part)})
        body = {"model": self.model, "input": [{"role": "user", "content": content}], "store": True}
        return post(f"{self.path}/responses", body)


class Anthropic(Api):
    headers: ClassVar = {"anthropic-version": "2023-06-01", "anthropic-beta": "files-api-2025-04-14"}
    root = "/v1"

    def prompt(self, prompt: Prompt) -> Request:
        turns: list[Json] = []
        if prompt.earlier:
            call = {"type": "tool_use", "id": _CALL_ID, "name": TOOL, "input": {"note": prompt.earlier[0]}}
            result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": prompt.earlier[1]}
            turns = [
                {"role": "user", "content": _BEFORE},
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
                {"role": "assistant", "content": _AFTER},
            ]
        turns.append(
            {"role": "user", "content": [*filter(None, ({"type": "text", "text": prompt.text}, prompt.block))]}
        )
        body: Json = {"model": self.model, "max_tokens": _MAX_TOKENS, "messages": turns, "stream": prompt.stream}
        if prompt.as_call or prompt.earlier:
            body["tools"] = [{"name": TOOL, "description": _ABOUT, "input_schema": _SCHEMA}]
            body["tool_choice"] = {"type": "any" if prompt.as_call else "none"}
        return post(f"{self.path}/v1/messages", body, self.headers)

    def file(self, part: Part) -> Json:
        source = {"type": "base64", "media_type": part.media_type, "data": _base64(part)}
        return {"type": "image" if part.media_type == "image/png" else "document", "source": source}


class Gemini(Api):
    root = "/v1beta"

    def prompt(self, prompt: Prompt) -> Request:
        turns: list[Json] = []
        if prompt.earlier:
            argument, result = ({"note": each} for each in prompt.earlier)
            turns = [
                {"role": "user", "parts": [{"text": _BEFORE}]},
                {"role": "model", "parts": [{"functionCall": {"name": TOOL, "args": argument}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": TOOL, "response": result}}]},
                {"role": "model", "parts": [{"text": _AFTER}]},
            ]
        turns.append({"role": "user", "parts": [*filter(None, ({"text": prompt.text}, prompt.block))]})
        body: Json = {"contents": turns}
        if prompt.as_call:
            tool = {"name": TOOL, "description": _ABOUT, "parametersJsonSchema": _SCHEMA}
            body |= {
                "tools": [{"functionDeclarations": [tool]}],
                "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
            }
        verb = "streamGenerateContent?alt=sse" if prompt.stream else "generateContent"
        return post(f"{self.path}/v1beta/models/{quote(self.model.removeprefix('models/'), '')}:{verb}", body)

    def file(self, part: Part) -> Json:
        return {"inlineData": {"mimeType": part.media_type, "data": _base64(part)}}

    def unknown_block(self) -> Json:
        return {"partsealProbe": {"note": new_canary()}}

    def upload(self, part: Part) -> Request:
        """Return an upload's start. Its answer says where the bytes go."""
        headers = {"x-goog-upload-protocol": "resumable", "x-goog-upload-command": "start"}
        headers["x-goog-upload-header-content-type"] = str(part.media_type)
        return post(f"{self.path}/upload/v1beta/files", {"file": {"displayName": f"{MARK}file"}}, headers)

    def upload_bytes(self, part: Part, query: str) -> Request:
        headers = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}
        return Request("POST", f"{self.path}/upload/v1beta/files?{query}", headers, part.content)


APIS: Mapping[str, type[Api]] = {"openai": OpenAI, "anthropic": Anthropic, "gemini": Gemini}


def _base64(part: Part) -> str:
    return base64.b64encode(part.content).decode()
