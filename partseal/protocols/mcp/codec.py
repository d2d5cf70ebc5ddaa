"""The `mcp` dialect. One HTTP request holds one JSON-RPC message, and so does each event of a stream."""

import re
from contextlib import suppress

import orjson

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import NotFound, Refused
from partseal.model.part import Json
from partseal.protocols.conversations import Seen
from partseal.protocols.events import EventReader
from partseal.protocols.faults import Fault
from partseal.protocols.mcp import refusals, replies, requests
from partseal.protocols.mcp.headers import SESSION, SESSION_ID, is_current
from partseal.protocols.mcp.memory import Memory
from partseal.protocols.mcp.reading import envelope, filled, is_id
from partseal.protocols.mcp.replies import Answered, Events, event_of
from partseal.protocols.mcp.requests import asked_in
from partseal.protocols.messages import HttpReply, HttpRequest, Limits, content_type, plain_body
from partseal.protocols.service import ServiceCodec, faults_of_caller, faults_of_service
from partseal.protocols.values import parse_json

_PATHS = ("/", "/mcp", "/mcp/")
_JSON = {"content-type": "application/json"}
_PASSED_BACK = {"retry-after": re.compile("[0-9]{1,9}"), "allow": re.compile("[A-Z, ]{1,64}")}


class Codec(ServiceCodec):
    name = "mcp"
    operations = requests.OPERATIONS

    def __init__(self, limits: Limits, routes: tuple[str, ...] = ()) -> None:
        super().__init__(limits, routes)
        self._paths = {*_PATHS, *(route.rpartition(" ")[2] for route in routes)}
        self._memory = Memory()

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        request = request._replace(target=request.target.partition("?")[0])
        if request.target not in self._paths or request.method not in ("POST", "GET", "DELETE"):
            raise NotFound("route.unknown", "an MCP server takes POST, GET and DELETE, at / or /mcp or a listed route")
        with faults_of_caller():
            if request.method != "POST":
                return requests.read_bodiless(request, self.limits, self._memory)
            root = envelope(self.json_body(request.body, request.headers))
            return requests.read_post(request, root, self.limits, self._memory)

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        given = reply.headers
        headers = {name: given[name] for name, form in _PASSED_BACK.items() if form.fullmatch(given.get(name, ""))}
        answered = Answered(reply.status, headers)
        with faults_of_service():
            if reply.status >= 400:
                return self._read_failure(request, reply, answered)
            if not 200 <= reply.status < 300:
                raise Fault("a redirect is not followed")
            if asked_in(request).call.id is None:
                return replies.read_nothing(answered, self.limits)
            if session := given.get(SESSION) if request.operation == "initialize" else None:
                if not SESSION_ID.fullmatch(session):
                    raise Fault("expected at most 1024 visible characters of ASCII", "Mcp-Session-Id")
                headers[SESSION] = session
            message = replies.read_message(request, self._response_in(reply), len(reply.body), answered, self.limits)
        return message._replace(creates=[(None, session)] if session else ())

    def read_events(self, request: Message) -> Events:
        return Events(request, self.limits, self._memory)

    def write_request(self, cleared: Cleared) -> HttpRequest:
        return requests.write(cleared.message, filled(cleared), self._memory)

    def write_reply(self, cleared: Cleared) -> HttpReply:
        (status, headers, is_text), root = cleared.message.skeleton.tree.meta, filled(cleared)
        if root is None:
            return HttpReply(status, dict(headers), b"")
        if is_text:
            return HttpReply(status, {**headers, "content-type": "text/plain; charset=utf-8"}, root["text"].encode())
        return HttpReply(status, {**headers, **_JSON}, self._for_client(root, cleared))

    def write_event(self, cleared: Cleared) -> bytes:
        root, fields = filled(cleared), cleared.message.skeleton.tree.meta.headers
        return event_of(b"" if root is None else self._for_client(root, cleared), fields)

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        if isinstance(request, HttpRequest):
            call_id, status, answer = self._id_in(request), error.status, None
            if error.rule == "route.unknown" and call_id is not None and not is_current(request.headers):
                # To these clients, 404 says that their session has ended.
                status = 200
        else:
            call_id, answer = asked_in(request).call.id, _refused_result(error, request)
            status = 200 if answer else error.status
            if answer and asked_in(request).verb == "GET":
                return HttpReply(200, {"content-type": "text/event-stream"}, event_of(orjson.dumps(answer)))
        return HttpReply(status, dict(_JSON), orjson.dumps(answer or refusals.as_error(error, call_id)))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        if (call_id := asked_in(request).call.id) is None:
            # No call waits on a session's own stream, and the client opens it again.
            return f": {error.rule}\n\n".encode()
        return event_of(orjson.dumps(_refused_result(error, request) or refusals.as_error(error, call_id)))

    def _response_in(self, reply: HttpReply) -> Json:
        if content_type(reply.headers)[0] == "text/event-stream":
            events = EventReader(self.limits, reply.headers.get("content-encoding")).feed(reply.body)
            found = [parse_json(event.data, self.limits) for event in events]
        else:
            found = [self.json_body(reply.body, reply.headers)]
        for root in found:
            if "method" not in envelope(root):
                return root
        raise Fault("expected a JSON-RPC response")

    def _read_failure(self, request: Message, reply: HttpReply, answered: Answered) -> Message:
        with suppress(Fault):
            if "error" in (root := self._response_in(reply)):
                return replies.read_message(request, root, len(reply.body), answered, self.limits)
        text = plain_body(reply.body, reply.headers, self.limits).decode(errors="replace")
        return replies.read_text(request, text, answered, self.limits)

    def _for_client(self, root: Json, cleared: Cleared) -> bytes:
        result = root.get("result") or {}
        if "cacheScope" in result:
            # It was cleared for this caller alone.
            result["cacheScope"] = "private"
        if cleared.no_store and "ttlMs" in result:
            result["ttlMs"] = 0
        if type(cursor := result.get("nextCursor")) is str:
            self._memory.keep_cursor(cursor)
        return orjson.dumps(root)

    def _id_in(self, request: HttpRequest) -> Json:
        with suppress(Fault):
            if type(root := self.json_body(request.body, request.headers)) is dict and is_id(root.get("id")):
                return root["id"]
        return None


def _refused_result(error: Refused, request: Message) -> Json:
    _, _, heading, _, call = asked_in(request)
    return refusals.as_result(error, call.id, current=is_current(heading.kept)) if call.tool else None
