"""Checked A2A documents. Each encodes to our own serialisation, so its reader sees exactly what was inspected."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import urlencode

import orjson

from partseal.model.errors import Malformed, NotFound
from partseal.model.part import Json
from partseal.protocols.a2a.dialect import CARDS, SETTLED, STREAMING, Dialect, Grammar, Operation
from partseal.protocols.a2a.envelopes import Contents, Envelope, flatten, write_envelope
from partseal.protocols.a2a.files_03 import SKELETON_HEADER, Base64, file_writer
from partseal.protocols.a2a.shapes import FREE_IN_TYPE, Scan, check
from partseal.protocols.a2a.slots import Node, Slot, task_of
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, HttpReply, HttpRequest

__all__ = ["Dialect", "Document", "Envelope", "Operation", "Reply", "Request", "Slot", "Webhook"]

SKELETON_VERSION = 1

ReplyKind: TypeAlias = Literal["reply", "event", "push"]

_NO_TEXT = "The agent reported an error, with no text."


class Webhook(NamedTuple):
    url: str
    token: str | None = None
    authorization: str | None = None  # the value of the Authorization header

    def __repr__(self) -> str:
        return "<webhook>"


class Document:
    __slots__ = ("base64", "grammar", "headers", "scan", "slots")

    def __init__(self, grammar: Grammar, scan: Scan, headers: Headers) -> None:
        self.grammar = grammar
        self.headers = headers  # only the version and extension headers, and a reply's Retry-After
        self.slots = scan.slots
        self.base64: Base64 | None = None  # how its sender writes files in 0.3 REST, if that can be told
        self.scan = scan

    @property
    def dialect(self) -> Dialect:
        return self.grammar.dialect

    def identifiers(self) -> Iterable[str]:
        """Return the short texts that cannot be redacted without breaking the call: ids, page tokens and the like."""
        return dict.fromkeys(self.scan.ids)

    def skeleton(self) -> bytes:
        """Return the document with a count in place of each list of parts."""
        for holder in self.scan.holders:
            holder.node[holder.key] = len(holder.slots)
        return orjson.dumps([SKELETON_VERSION, *self._bones()])

    def _bones(self) -> tuple[Json, ...]:
        raise NotImplementedError

    def _stated_headers(self) -> Headers:
        return self.headers if self.base64 is None else {**self.headers, SKELETON_HEADER: self.base64}

    def _fill(self, receiver: Base64 | None) -> None:
        write = self.grammar.write_part
        if self.dialect is Dialect.REST_03:
            write = file_writer(write, self.base64, receiver)
        for holder in self.scan.holders:
            holder.fill(write)


class Request(Document):
    """`body` is the whole JSON body, if there is one, and `params` the call's parameters, in it or in the query."""

    __slots__ = (
        "_body",
        "_message",
        "_method",
        "_params",
        "_path",
        "_query",
        "agent_base64",
        "envelope",
        "operation",
        "sent_as",
        "task_id",
    )

    def __init__(
        self,
        grammar: Grammar,
        scan: Scan,
        headers: Headers,
        operation: Operation,
        line: tuple[str, str],
        body: Node | None,
        params: Node,
        task_id: str | None,
        query: Node,
    ) -> None:
        super().__init__(grammar, scan, headers)
        self.operation = operation
        self.task_id = task_id
        self.envelope: Envelope | None = None  # what the caller spoke, if not A2A
        self.sent_as: Envelope | None = None  # what the agent was spoken to in, if not A2A
        self.agent_base64: Base64 | None = None  # how the agent reads and writes files in 0.3 REST, if that is known
        self._method, self._path = line
        self._query = query
        self._body = body
        self._params = params
        self._message: Node = params.get("message") or {}

    @property
    def path(self) -> str:
        return self._path

    @property
    def rpc_id(self) -> str | int | None:
        return self._body.get("id") if self.grammar.jsonrpc and self._body else None

    @property
    def streams(self) -> bool:
        return self.operation in STREAMING

    @property
    def message_id(self) -> str | None:
        return self._message.get("messageId")

    @property
    def context_id(self) -> str | None:
        return (self._message or self._params).get("contextId")

    @property
    def history_length(self) -> int | None:
        length: int | None = self._params.get("configuration", self._params).get("historyLength")
        return length

    @property
    def page_token(self) -> str | None:
        return self._params.get("pageToken")

    @page_token.setter
    def page_token(self, token: str) -> None:
        self._params["pageToken"] = token

    @property
    def metadata(self) -> Mapping[str, Json]:
        return self._message.get("metadata") or {}

    @property
    def params(self) -> Node:
        return self._params

    @property
    def task_ids(self) -> tuple[str, ...]:
        """Every task that the call names: its own first, then referenced ones."""
        named = [self.task_id, *self._message.get("referenceTaskIds", ())]
        for node in self.scan.webhooks:
            named.append(node.get("taskId"))
        return tuple(dict.fromkeys(filter(None, named)))

    @property
    def webhook(self) -> Webhook | None:
        return read_webhook(self.scan.webhooks[0]) if self.scan.webhooks else None

    def set_webhook(self, url: str, token: str) -> None:
        """Replace the webhook that the call registers, and drop the caller's authentication."""
        write_webhook(self.scan.webhooks[0], Webhook(url, token), self.grammar)

    def set_metadata(self, key: str, value: Json) -> None:
        if not self._message:
            raise ValueError("only a call that sends a message has metadata")
        if not any(node is self._message and name == "metadata" for node, name in self.scan.texts):
            self.scan.texts.append((self._message, "metadata"))
        self._message["metadata"] = {**self.metadata, key: value}

    def encode(self, as_envelope: str | None = None) -> HttpRequest:
        """Return the call. `as_envelope` is "multimodal" or "legacy" for an agent that speaks only that."""
        if as_envelope is not None and as_envelope != "a2a" and self.operation is not Operation.CARD:
            return self._encode_envelope(Envelope(as_envelope))
        accept = "text/event-stream" if self.operation in STREAMING else "application/json, application/a2a+json"
        headers = {**self.headers, "accept": accept, "accept-encoding": "identity"}
        if self._body is None:
            return HttpRequest(self._method, self._target(), headers, b"")
        self._fill(self.agent_base64)
        headers["content-type"] = "application/json"
        return HttpRequest(self._method, self._target(), headers, orjson.dumps(self._body))

    def _encode_envelope(self, envelope: Envelope) -> HttpRequest:
        if not self._message or self.scan.webhooks:
            raise Malformed("operation.unsupported", f"this agent speaks {envelope}, which has no tasks or webhooks")
        self.sent_as = envelope
        parts = [part for slot in self.slots for part in slot.parts]
        try:
            unknown = flatten(each for each in self.scan.unknown if each[0] is not self._query)
        except Fault as fault:
            raise fault.of_caller() from None
        media_type, body = write_envelope(envelope, Contents(parts, self._message), unknown)
        headers = {"content-type": media_type, "accept": media_type, "accept-encoding": "identity"}
        return HttpRequest("POST", self._target(None if self.grammar.jsonrpc else "/"), headers, body)

    def _target(self, path: str | None = None) -> str:
        query = {name: str(value).lower() if type(value) is bool else value for name, value in self._query.items()}
        return (path or self._path) + (f"?{urlencode(query)}" if query else "")

    def _bones(self) -> tuple[Json, ...]:
        return "request", self._method, self._target(), self._stated_headers(), self._body


class Reply(Document):
    """A reply, a stream event or a push notification. `payload` is its result, or its error."""

    __slots__ = ("_beside", "_kind", "_payload", "_request", "is_error", "status")

    def __init__(
        self,
        grammar: Grammar,
        scan: Scan,
        headers: Headers,
        request: Request | None,
        kind: ReplyKind,
        status: int,
        payload: Json,
        is_error: bool,
        beside: Node,
    ) -> None:
        super().__init__(grammar, scan, headers)
        self.status = status
        self.is_error = is_error
        self._request = request
        self._kind = kind
        self._beside = beside  # the JSON-RPC object around the payload, with its unknown fields
        self._payload = payload

    @property
    def request(self) -> Request | None:
        return self._request

    @property
    def tasks(self) -> tuple[tuple[str | None, str | None], ...]:
        """The task id and context id of each task, update or lone message in it."""
        return tuple(map(task_of, self.scan.owners))

    @property
    def holds_task(self) -> bool:
        """Whether it holds a task as it stands, and not just an update or a message."""
        return any("id" in node for node in self.scan.owners)

    @property
    def final(self) -> bool:
        """Whether the task has ended or waits for input. An error and a lone message are final too."""
        for node in self.scan.owners:
            # Only a status update defines `final`; elsewhere it is an unknown field.
            said_final = "taskId" in node and "status" in node and node.get("final")
            if not ("messageId" in node or said_final or node.get("status", {}).get("state") in SETTLED):
                return False
        return True

    @property
    def card(self) -> Node | None:
        return self._payload if self._operation in CARDS else None

    @card.setter
    def card(self, card: Node) -> None:
        if self._operation not in CARDS:
            raise ValueError("this reply holds no card")
        self._payload = card

    @property
    def page_token(self) -> str | None:
        """The token for the next page of a list of tasks."""
        return self._payload.get("nextPageToken") if self._operation is Operation.LIST_TASKS else None

    @page_token.setter
    def page_token(self, token: str) -> None:
        self._payload["nextPageToken"] = token

    def keep_tasks(self, keep: Callable[[str], bool]) -> None:
        """Drop the other tasks from a list. The total then counts this page alone, so that it tells nothing of them."""
        if self._operation is not Operation.LIST_TASKS:
            return
        kept = self._payload["tasks"] = [task for task in self._payload.get("tasks", ()) if keep(task["id"])]
        self._payload["totalSize"] = len(kept)
        owners = set(map(id, kept))
        self.scan.holders = [holder for holder in self.scan.holders if id(holder.owner) in owners]
        self.slots[:] = [slot for holder in self.scan.holders for slot in holder.slots]
        self._look_again(Operation.LIST_TASKS)

    @property
    def webhooks(self) -> list[Webhook]:
        return [*map(read_webhook, self.scan.webhooks)]

    def map_webhooks(self, change: Callable[[Webhook], Webhook | None]) -> None:
        """Change the push settings in it. None drops one from a list, and makes a lone one NotFound."""
        dropped = set()
        for node in self.scan.webhooks:
            if (changed := change(read_webhook(node))) is None:
                dropped.add(id(node))
            else:
                write_webhook(node, changed, self.grammar)
        if not dropped:
            return
        if self._operation is not Operation.PUSH_LIST:
            raise NotFound("task.not-found")
        entries = self._payload if type(self._payload) is list else self._payload["configs"]
        entries[:] = [entry for entry in entries if id(entry.get("pushNotificationConfig", entry)) not in dropped]
        self._look_again(Operation.PUSH_LIST)

    def encode(self) -> HttpReply:
        request = self._request
        if request is not None and request.envelope is not None:
            return self._encode_envelope(request.envelope)
        if request is not None and request.sent_as is not None and request.streams and not self.is_error:
            return HttpReply(200, {**self.headers, "content-type": "text/event-stream"}, self.encode_event())
        own_type = self.dialect is Dialect.REST and self._kind != "push" and self.card is None
        headers = {**self.headers, "content-type": "application/a2a+json" if own_type else "application/json"}
        body = self._json()
        if self.card is not None:
            headers["etag"] = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        return HttpReply(self.status, headers, body)

    def encode_event(self) -> bytes:
        """Return one whole server-sent event."""
        # 0.3's JSON-RPC clients look for an error in ordinary events only.
        named = self.is_error and self.dialect is not Dialect.JSONRPC_03
        return b"".join((b"event: error\ndata: " if named else b"data: ", self._json(), b"\n\n"))

    @property
    def _operation(self) -> Operation | None:
        return None if self._request is None or self.is_error else self._request.operation

    def _look_again(self, operation: Operation) -> None:
        old, new = self.scan, Scan(self.scan.limits, self.scan.room, "skipped")
        check(self.grammar.results[operation], new, self._payload)
        old.texts, old.owners, old.webhooks, old.ids = new.texts, new.owners, new.webhooks, new.ids
        old.unknown = new.unknown
        old.ids += self.headers.values()
        old.ids += filter(FREE_IN_TYPE.search, (slot.part.media_type or "" for slot in self.slots))

    def _body(self) -> Json:
        if self.grammar.jsonrpc and self._kind != "push":
            self._beside["error" if self.is_error else "result"] = self._payload
            return self._beside
        return self._payload

    def _json(self) -> bytes:
        if self.is_error:
            self._payload.get("error", self._payload).setdefault("message", _NO_TEXT)
        self._fill(self._request.base64 if self._request else None)
        body = self._body()
        if self._request is not None and self.grammar.jsonrpc:
            body = {**body, "id": self._request.rpc_id, "jsonrpc": "2.0"}
        return orjson.dumps(body)

    def _encode_envelope(self, envelope: Envelope) -> HttpReply:
        if self.is_error:
            status = self.status if self.status >= 400 else 502
            return HttpReply(status, {"content-type": "application/json"}, orjson.dumps(self._body()))
        # An envelope has room for the answer alone: a task's artifacts, or else what the agent said last.
        answer = [slot for slot in self.slots if slot.place == "artifact"]
        answer = answer or [slot for slot in self.slots if slot.place != "history"]
        owner = self.scan.owners[0]
        parts = [part for slot in answer for part in slot.parts]
        history = set(map(id, owner.get("history", ())))
        try:
            unknown = flatten(each for each in self.scan.unknown if id(each[0]) not in history)
        except Fault as fault:
            raise fault.of_agent() from None
        media_type, body = write_envelope(envelope, Contents(parts, {**owner, "taskId": task_of(owner)[0]}), unknown)
        failed = owner.get("status", {}).get("state") in ("TASK_STATE_FAILED", "TASK_STATE_REJECTED")
        return HttpReply(502 if failed else 200, {"content-type": media_type}, body)

    def _bones(self) -> tuple[Json, ...]:
        return self._kind, self.dialect, self.status, self._stated_headers(), self._body()


def read_webhook(node: Node) -> Webhook:
    authentication = node.get("authentication", {})
    scheme = authentication.get("scheme") or next(iter(authentication.get("schemes", ())), None)
    credentials = authentication.get("credentials")
    return Webhook(
        node["url"], node.get("token") or None, f"{scheme} {credentials}" if scheme and credentials else None
    )


def write_webhook(node: Node, webhook: Webhook, grammar: Grammar) -> None:
    node["url"] = webhook.url
    node.pop("token", None)
    node.pop("authentication", None)
    if webhook.token:
        node["token"] = webhook.token
    if webhook.authorization:
        scheme, _, credentials = webhook.authorization.partition(" ")
        named = {"scheme": scheme} if grammar.major == "1" else {"schemes": [scheme]}
        node["authentication"] = {**named, "credentials": credentials}
