"""The `mcp` dialect. One HTTP request holds one JSON-RPC message, and so does each event of a stream."""

import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

import orjson
from cachetools import LRUCache

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import NotFound, Refused
from partseal.model.part import Json
from partseal.protocols.conversations import Seen
from partseal.protocols.events import Event, EventReader
from partseal.protocols.faults import Fault
from partseal.protocols.mcp import refusals, shapes
from partseal.protocols.mcp.headers import SESSION, SESSION_ID, VERSION, Heading, read_heading
from partseal.protocols.mcp.reading import Reader, Shape, expect, identifier, is_id, one_of, optional, required
from partseal.protocols.messages import Headers, HttpReply, HttpRequest, Limits, content_type, plain_body
from partseal.protocols.service import ServiceCodec, faults_of_caller, faults_of_service, said_of_the_call
from partseal.protocols.tree import Tree
from partseal.protocols.values import parse_json

FIRST_WITHOUT_SESSIONS = "2026-07-28"

_PATHS = ("/", "/mcp", "/mcp/")
_OWN_ID = "partseal:"
_JSON = {"content-type": "application/json"}
_PASSED_BACK = {"retry-after": re.compile("[0-9]{1,9}"), "allow": re.compile("[A-Z, ]{1,64}")}
_PLAIN_METHOD = re.compile("[A-Za-z_/]{1,48}")


class _Asked(NamedTuple):
    """What is kept of a request, to write it and to read its replies."""

    verb: str
    path: str
    heading: Heading
    id: Json = None  # None unless it is a JSON-RPC request
    sent_id: Json = None  # the one that the server is given


class _Answered(NamedTuple):
    status: int
    headers: Headers
    is_text: bool = False  # an error that is no JSON-RPC message


class Codec(ServiceCodec):
    name = "mcp"
    operations = frozenset((*shapes.FROM_CLIENT, "response", "session/listen", "session/end"))

    def __init__(self, limits: Limits, routes: tuple[str, ...] = ()) -> None:
        super().__init__(limits, routes)
        self._paths = {*_PATHS, *(route.rpartition(" ")[2] for route in routes)}
        self._lock = threading.Lock()
        # If either is forgotten, a cursor is judged as content, or a cancellation names no call.
        self._cursors: LRUCache[bytes, None] = LRUCache(4096)
        self._sent_ids: LRUCache[tuple[str, Json], str] = LRUCache(4096)

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        path = request.target.partition("?")[0]
        if path not in self._paths or request.method not in ("POST", "GET", "DELETE"):
            raise NotFound("route.unknown", "an MCP server takes POST, GET and DELETE, at / or /mcp or a listed route")
        with faults_of_caller():
            if request.method == "POST":
                return self._read_post(request, path)
            asked = _Asked(request.method, path, read_heading(request.headers, None, None))
        listens = request.method == "GET"
        return Reader(Tree(None, self.limits, asked)).message(
            operation="session/listen" if listens else "session/end",
            streams=listens,
            session=asked.heading.kept.get(SESSION),
            **said_of_the_call(request.headers),
        )

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        asked, status = _asked(request), reply.status
        headers = {
            name: value for name, form in _PASSED_BACK.items() if form.fullmatch(value := reply.headers.get(name, ""))
        }
        with faults_of_service():
            if not (200 <= status < 300 or status >= 400):
                raise Fault("a redirect is not followed")
            if status >= 400:
                return self._read_failure(request, reply, _Answered(status, headers))
            if asked.id is None:
                return Reader(Tree(None, self.limits, _Answered(status, headers))).message()
            session = reply.headers.get(SESSION) if request.operation == "initialize" else None
            if session is not None:
                if not SESSION_ID.fullmatch(session):
                    raise Fault("expected at most 1024 visible characters of ASCII", "Mcp-Session-Id")
                headers[SESSION] = session
            root = self._response_in(reply)
            if type(root) is not dict or "method" in root:
                raise Fault("expected a JSON-RPC response")
            message = self._from_server(request, root, len(reply.body), _Answered(status, headers))
        return message._replace(creates=[(None, session)] if session else ())

    def read_events(self, request: Message) -> "_Events":
        return _Events(self, request)

    def read_event(self, request: Message, event: Event) -> Sequence[Message]:
        with faults_of_service():
            root = _envelope(parse_json(event.data, self.limits))
            if "method" in root and "id" not in root and root["method"] not in shapes.FROM_SERVER:
                # Nobody waits for a notification, so an unknown one is left out and does not end the call.
                return ()
            return [self._from_server(request, root, len(event.data), _Answered(200, {}))]

    def write_request(self, cleared: Cleared) -> HttpRequest:
        asked, root = _asked(cleared.message), _filled(cleared)
        if root is None:
            return HttpRequest(asked.verb, asked.path, asked.heading.written(None), b"")
        params, session = root.get("params") or {}, cleared.message.session
        if asked.id is not None:
            root["id"] = asked.sent_id
        with self._lock:
            if session and asked.sent_id != asked.id:
                self._sent_ids[session, asked.id] = asked.sent_id
            elif session and cleared.message.operation == "notifications/cancelled" and "requestId" in params:
                params["requestId"] = self._sent_ids.get((session, params["requestId"]), params["requestId"])
        return HttpRequest("POST", asked.path, {**_JSON, **asked.heading.written(params)}, orjson.dumps(root))

    def write_reply(self, cleared: Cleared) -> HttpReply:
        (status, headers, is_text), root = cleared.message.skeleton.tree.meta, _filled(cleared)
        if root is None:
            return HttpReply(status, dict(headers), b"")
        if is_text:
            return HttpReply(status, {**headers, "content-type": "text/plain; charset=utf-8"}, root["text"].encode())
        return HttpReply(status, {**headers, **_JSON}, self._for_client(root, cleared))

    def write_event(self, cleared: Cleared) -> bytes:
        return event_of(self._for_client(_filled(cleared), cleared))

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        if isinstance(request, HttpRequest):
            call_id, status, answer = self._id_in(request), error.status, None
            if error.rule == "route.unknown" and call_id is not None and not _is_current(request.headers):
                # To these clients, 404 says that their session has ended.
                status = 200
        else:
            call_id, answer = _asked(request).id, _refused_result(error, request)
            status = 200 if answer else error.status
        return HttpReply(status, dict(_JSON), orjson.dumps(answer or refusals.as_error(error, call_id)))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        if (call_id := _asked(request).id) is None:
            # No call waits on a session's own stream, and the client opens it again.
            return f": {error.rule}\n\n".encode()
        return event_of(orjson.dumps(_refused_result(error, request) or refusals.as_error(error, call_id)))

    def _read_post(self, request: HttpRequest, path: str) -> Message:
        root = _envelope(self.json_body(request.body, request.headers))
        method, reader = root.get("method"), Reader(Tree(root, self.limits))
        if method is not None and method not in shapes.FROM_CLIENT:
            named = f' "{method}"' if _PLAIN_METHOD.fullmatch(method) else ""
            raise NotFound("route.unknown", f"the method{named} is unknown, so it cannot be inspected")
        call_id, params = root.get("id") if method else None, root.get("params") or {}
        tool = params.get("name") if method == "tools/call" else None
        if method == "tools/call":
            if tool is None:
                raise Fault("a tool call needs a name", "params")
            # A call without arguments is decided and recorded too.
            params["arguments"] = {} if params.get("arguments") is None else params["arguments"]
        if type(call_id) is str and call_id.startswith(_OWN_ID):
            raise Fault(f'an id cannot begin with "{_OWN_ID}"', "id")
        members: dict[str, Shape] = {"result": shapes.ANSWER, "error": shapes.ERROR}
        if method is not None:
            members = {"method": one_of(method), "params": self._params(method, params)}
        reader.members(root, {"jsonrpc": one_of("2.0"), "id": identifier, **members})

        heading = read_heading(request.headers, method, params)
        session = heading.kept.get(SESSION)
        reader.ids += [*heading.mirrors, *filter(None, [heading.kept.get(VERSION)])]
        # In a session a server finds a result's stream by its id. If two calls could share one, a tool's result could
        # come back as another's, and miss its label.
        sent_id = f"{_OWN_ID}{tool}:{orjson.dumps(call_id).decode()}" if tool and session else call_id
        reader.tree.meta = _Asked("POST", path, heading, call_id, sent_id)
        return reader.message(
            size=len(request.body),
            operation=method or "response",
            # The reply to `initialize` is read whole, since its header names the session.
            streams=call_id is not None and method != "initialize",
            session=session,
            tool=tool,
            arguments=params["arguments"] if tool else None,
            # A server would wait for ever for an answer that was refused, so what may not go is withheld from it.
            listing=call_id is None,
            **said_of_the_call(request.headers, params.get("_meta")),
        )

    def _params(self, method: str, params: Json) -> Shape:
        """A cursor that the server itself gave holds nothing of the client's."""
        shape = shapes.FROM_CLIENT[method]
        with self._lock:
            given = method in shapes.LISTS and _digest(params.get("cursor")) in self._cursors
        return {**shape, "cursor": one_of(params["cursor"])} if given else shape

    def _response_in(self, reply: HttpReply) -> Json:
        if content_type(reply.headers)[0] != "text/event-stream":
            return self.json_body(reply.body, reply.headers)
        events = EventReader(self.limits, reply.headers.get("content-encoding")).feed(reply.body)
        found = (_envelope(parse_json(event.data, self.limits)) for event in events if event.data)
        return next((each for each in found if "method" not in each), None)

    def _read_failure(self, request: Message, reply: HttpReply, answered: _Answered) -> Message:
        with suppress(Fault):
            if "error" in (root := _envelope(self._response_in(reply))):
                return self._from_server(request, root, len(reply.body), answered)
        text = plain_body(reply.body, reply.headers, self.limits).decode(errors="replace")
        reader = Reader(Tree({"text": text}, self.limits, answered._replace(is_text=True), request.tool))
        reader.members(reader.tree.root, {"text": required()})
        return reader.message(size=len(reply.body))

    def _from_server(self, request: Message, root: Json, size: int, answered: _Answered) -> Message:
        asked, method = _asked(request), _envelope(root).get("method")
        also_from = [expect(each, str) for each in expect(root.pop(shapes.ALSO_FROM, []), list)] if method else []
        reader = Reader(Tree(root, self.limits, answered, request.tool), also_from)
        members: dict[str, Shape]
        if method is not None:
            if method not in shapes.FROM_SERVER:
                raise Fault("the server asked for something unknown, which cannot be inspected", "method")
            members = {"method": one_of(method), "params": shapes.FROM_SERVER[method]}
        elif "result" in root:
            if asked.id is None or root.get("id") != asked.sent_id:
                raise Fault("the result is for another call", "id")
            root["id"], members = asked.id, {"result": shapes.RESULT}
        else:
            code = expect(root["error"], dict).get("code")
            root["id"] = None if root.get("id") is None else asked.id
            details = shapes.ERROR_DATA.get(code, optional) if type(code) is int else optional
            members = {"error": {**shapes.ERROR, "data": details}}
        reader.members(root, {"jsonrpc": one_of("2.0"), "id": identifier, **members})
        # A notification that may not be read must not end the call, nor anything a session's own stream.
        return reader.message(size=size, listing=method is not None and ("id" not in root or asked.id is None))

    def _for_client(self, root: Json, cleared: Cleared) -> bytes:
        result = root.get("result") or {}
        if "cacheScope" in result:
            # It was cleared for this caller alone.
            result["cacheScope"] = "private"
        if cleared.no_store and "ttlMs" in result:
            result["ttlMs"] = 0
        if type(cursor := result.get("nextCursor")) is str:
            with self._lock:
                self._cursors[_digest(cursor)] = None
        return orjson.dumps(root)

    def _id_in(self, request: HttpRequest) -> Json:
        with suppress(Fault):
            if type(root := self.json_body(request.body, request.headers)) is dict and is_id(root.get("id")):
                return root["id"]
        return None


class _Events(NamedTuple):
    codec: Codec
    request: Message

    def feed(self, event: Event) -> Sequence[Message]:
        return self.codec.read_event(self.request, event) if event.name == "message" else ()

    def end(self) -> Sequence[Message]:
        return ()


def event_of(data: bytes) -> bytes:
    return b"event: message\ndata: %s\n\n" % data


def _envelope(root: Json) -> Json:
    """Return a JSON-RPC message that is just one of a request, a notification, a result and an error."""
    if type(root) is not dict or root.get("jsonrpc") != "2.0":
        raise Fault("expected one JSON-RPC 2.0 message, and no batch")
    if sum(key in root for key in ("method", "result", "error")) != 1 or type(root.get("method", "")) is not str:
        raise Fault("expected just one of a method, a result and an error")
    for key in ("params", "result", "error"):
        if type(root.get(key, {})) is not dict and (key != "params" or root[key] is not None):
            raise Fault("expected an object", key)
    return root


def _asked(request: Message) -> _Asked:
    asked: _Asked = request.skeleton.tree.meta
    return asked


def _filled(cleared: Cleared) -> Json:
    reader: Reader = cleared.message.skeleton
    root = reader.tree.fill(cleared)
    for finish in reader.after:
        finish()
    return root


def _refused_result(error: Refused, request: Message) -> Json:
    asked = _asked(request)
    if request.tool is None or asked.id is None:
        return None
    return refusals.as_result(error, asked.id, current=_is_current(asked.heading.kept))


def _is_current(headers: Headers) -> bool:
    return headers.get(VERSION, "") >= FIRST_WITHOUT_SESSIONS


def _digest(cursor: Json) -> bytes:
    return blake2b(cursor.encode(), digest_size=16).digest() if type(cursor) is str else b""
