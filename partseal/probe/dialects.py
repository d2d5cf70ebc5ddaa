"""Just enough of A2A's four dialects to write the probes' calls and to read their answers."""

from __future__ import annotations

import base64
import json
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from partseal.model.part import Json, Part
from partseal.probe.endpoint import Answer, Request, events

NOTE = "partseal probe: a harmless test message. Please ignore it."
MARK = "partseal-probe-"
NOTICE = "withheld by partseal"

_INTERNAL_ERROR, _BAD_AGENT_ANSWER = -32603, -32006
# No such task, no push, no such operation, no such method.
_NOT_OFFERED = (-32001, -32003, -32004, -32601)
_RULE = re.compile(rb'"rule"\s*:\s*"([a-z-]{1,30}\.[a-z-]{1,30})"')


class _Call(NamedTuple):
    name: str
    old_name: str
    method: str
    path: str


_SEND = _Call("SendMessage", "message/send", "POST", "/message:send")
_STREAM = _Call("SendStreamingMessage", "message/stream", "POST", "/message:stream")
_GET = _Call("GetTask", "tasks/get", "GET", "/tasks/{}")
_LIST = _Call("ListTasks", "tasks/list", "GET", "/tasks")
_SUBSCRIBE = _Call("SubscribeToTask", "tasks/resubscribe", "POST", "/tasks/{}:subscribe")
_PUSH = "/tasks/{}/pushNotificationConfigs"
_PUSH_CREATE = _Call("CreateTaskPushNotificationConfig", "tasks/pushNotificationConfig/set", "POST", _PUSH)
_PUSH_LIST = _Call("ListTaskPushNotificationConfigs", "tasks/pushNotificationConfig/list", "GET", _PUSH)
_PUSH_DELETE = _Call("DeleteTaskPushNotificationConfig", "tasks/pushNotificationConfig/delete", "DELETE", _PUSH + "/{}")


def new_canary() -> str:
    # Letters only, so that no filter takes it for a card or a social security number.
    return MARK + "".join(secrets.choice(string.ascii_lowercase) for _ in range(20))


def marked(canary: str | None = None) -> Part:
    return Part("text", f"{NOTE} {canary or new_canary()}")


class Dialect(NamedTuple):
    """One binding and version, at the path where the endpoint serves it."""

    rest: bool
    old: bool  # 0.3 rather than 1.0
    path: str
    purpose: str | None = None

    def __str__(self) -> str:
        return f"A2A {'0.3' if self.old else '1.0'} {'REST' if self.rest else 'JSON-RPC'}"

    def send(
        self, *parts: Part | dict[str, Json], wait: bool = True, stream: bool = False, fields: Mapping[str, Json] = {}
    ) -> Request:
        """Return a new message, by default of one marked text. A dict stands as it is in a part's place."""
        spelt = [part if isinstance(part, dict) else self.part(part) for part in parts or (marked(),)]
        message = {
            **({"kind": "message", "role": "user"} if self.old and not self.rest else {"role": "ROLE_USER"}),
            "messageId": new_canary(),
            self.parts_field: spelt,
            **({"metadata": {"purpose_of_use": self.purpose}} if self.purpose else {}),
            **fields,
        }
        configuration = {"blocking": wait} if self.old else {} if wait else {"returnImmediately": True}
        return self._request(_STREAM if stream else _SEND, {"message": message, "configuration": configuration})

    @property
    def parts_field(self) -> str:
        return "content" if self.old and self.rest else "parts"

    def part(self, part: Part) -> dict[str, Json]:
        """Spell a text or raw part."""
        spelt: dict[str, Json] = {"metadata": part.metadata} if part.metadata else {}
        if self.old and not self.rest:
            spelt["kind"] = "text" if part.kind == "text" else "file"
        if part.kind == "text":
            return {**spelt, "text": part.content}
        content = base64.b64encode(part.content)
        if not self.old:
            return {**spelt, "raw": content.decode(), "mediaType": part.media_type}
        file = {"fileWithBytes": base64.b64encode(content).decode()} if self.rest else {"bytes": content.decode()}
        return {**spelt, "file": {**file, "mimeType": part.media_type}}

    def get_task(self, task: str) -> Request:
        return self._request(_GET, {"id": task}, task)

    def list_tasks(self, context: str) -> Request:
        request = self._request(_LIST, {"contextId": context})
        return request._replace(path=f"{request.path}?contextId={quote(context, safe='')}") if self.rest else request

    def subscribe(self, task: str) -> Request:
        return self._request(_SUBSCRIBE, {} if self.rest else {"id": task}, task)

    def create_push(self, task: str, name: str, url: str) -> Request:
        config = {"id": name, "url": url}
        params: dict[str, Json] = {"taskId": task, **({"pushNotificationConfig": config} if self.old else config)}
        if self.old and self.rest:
            params = {"parent": f"tasks/{task}", "configId": name, "config": {"pushNotificationConfig": config}}
        return self._request(_PUSH_CREATE, params, task)

    def list_push(self, task: str) -> Request:
        return self._request(_PUSH_LIST, {"id" if self.old else "taskId": task}, task)

    def delete_push(self, task: str, name: str) -> Request:
        params = {"id": task, "pushNotificationConfigId": name} if self.old else {"taskId": task, "id": name}
        return self._request(_PUSH_DELETE, params, task, name)

    def _request(self, call: _Call, params: dict[str, Json], *names: str) -> Request:
        headers = {"content-type": "application/json", **({} if self.old else {"a2a-version": "1.0"})}
        if call in (_STREAM, _SUBSCRIBE):
            headers["accept"] = "text/event-stream"
        if not self.rest:
            body = {"jsonrpc": "2.0", "id": 1, "method": call.old_name if self.old else call.name, "params": params}
            return Request("POST", self.path, headers, json.dumps(body).encode())
        below = call.path.format(*(quote(name, safe="", errors="replace") for name in names))
        path = self.path.rstrip("/") + ("/v1" if self.old else "") + below
        return Request(call.method, path, headers, json.dumps(params).encode() if call.method == "POST" else b"")


class Reply:
    """An answer, read as A2A. It is `accepted`, `refused`, or neither, as a server error is."""

    def __init__(self, answer: Answer, *, rest: bool = False) -> None:
        self.answer = answer
        self.document = read_json(next(events(answer.body), b"") if answer.streams else answer.body)
        code = _field(self.document.get("error"), "code")
        self.code = code if type(code) is int and -32768 <= code < 0 else None
        self.result: Json = self.document if rest else self.document.get("result")
        whole = bool(self.document) or answer.body.strip() == b"{}" if rest else "result" in self.document
        self.accepted = 200 <= answer.status < 300 and whole and self.document.get("error") is None

    def __str__(self) -> str:
        if self.answer.ending:
            return f'the TLS alert "{self.answer.alert}"' if self.answer.alert else "a closed connection"
        rule = _RULE.search(self.answer.body)
        detail = rule[1].decode() if rule else f"error {self.code}" if self.code else ""
        return f"HTTP {self.answer.status}" + (f" ({detail})" if detail else "")

    @property
    def refused(self) -> bool:
        """Whether the server said no to this very request, rather than being slow, busy or broken."""
        if 400 <= self.answer.status < 500:
            return self.answer.status not in (408, 429)
        if self.answer.status == 200:
            return self.code not in (None, _INTERNAL_ERROR, _BAD_AGENT_ANSWER)
        return self.answer.ending == "alert"

    @property
    def not_offered(self) -> bool:
        return self.code in _NOT_OFFERED or self.answer.status in (404, 405, 501)

    @property
    def task(self) -> str | None:
        task = _field(self.result, "task") or self.result
        return _text(task, "id") if _field(task, "status") else None

    @property
    def message(self) -> str | None:
        return _text(_field(self.result, "message") or self.result, "messageId")

    @property
    def context(self) -> str | None:
        return _text(self._event, "contextId")

    @property
    def about_task(self) -> str | None:
        """The task that this is, or that this message or update belongs to."""
        return self.task or _text(self._event, "taskId")

    @property
    def _event(self) -> Json:
        kinds = ("task", "message", "statusUpdate", "artifactUpdate")
        return next(filter(None, (_field(self.result, kind) for kind in kinds)), self.result)

    def holds(self, text: str) -> bool:
        return text.encode(errors="replace") in self.answer.body


def read_json(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, or an empty one."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _field(value: Json, name: str) -> Json:
    return value.get(name) if isinstance(value, dict) else None


def _text(value: Json, name: str) -> str | None:
    text = _field(value, name)
    return text if isinstance(text, str) and 0 < len(text) <= 1024 else None
