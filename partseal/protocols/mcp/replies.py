"""Read what a server sends, whole or as events: its responses, its notifications, and its own requests."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from partseal.core.message import Chunk, Message
from partseal.model.part import Json
from partseal.protocols.codec import EventStream
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault
from partseal.protocols.mcp import shapes
from partseal.protocols.mcp.memory import Memory, Resumption
from partseal.protocols.mcp.reading import Reader, Shape, envelope, expect, identifier, one_of, optional, required
from partseal.protocols.mcp.requests import asked_in
from partseal.protocols.messages import Headers, Limits
from partseal.protocols.service import faults_of_service
from partseal.protocols.tree import Tree
from partseal.protocols.values import parse_json

_EVENT_ID = re.compile("[ -~]{1,1024}")


class Answered(NamedTuple):
    status: int
    headers: Headers  # of an event: its `id` and `retry`
    is_text: bool = False  # an error that is no JSON-RPC message


def read_nothing(answered: Answered, limits: Limits) -> Message:
    return Reader(Tree(None, limits, answered)).message()


def read_text(request: Message, text: str, answered: Answered, limits: Limits) -> Message:
    reader = Reader(Tree({"text": text}, limits, answered._replace(is_text=True), asked_in(request).call.tool))
    reader.members(reader.tree.root, {"text": required()})
    return reader.message(size=len(text))


def read_message(request: Message, root: Json, size: int, answered: Answered, limits: Limits) -> Message:
    call, method = asked_in(request).call, root.get("method")
    also_from = [expect(each, str) for each in expect(root.pop(shapes.ALSO_FROM, []), list)] if method else []
    reader = Reader(Tree(root, limits, answered, call.tool), also_from)
    members: dict[str, Shape]
    if method is not None:
        if method not in shapes.FROM_SERVER:
            raise Fault("the server asked for something unknown, which cannot be inspected", "method")
        members = {"method": one_of(method), "params": shapes.FROM_SERVER[method]}
    elif "result" in root:
        if call.id is None or root.get("id") != call.sent_id:
            raise Fault("the result is for another call", "id")
        root["id"], members = call.id, {"result": shapes.RESULT}
    else:
        code = root["error"].get("code")
        root["id"] = None if root.get("id") is None else call.id
        details = shapes.ERROR_DATA.get(code, optional) if type(code) is int else optional
        members = {"error": {**shapes.ERROR, "data": details}}
    reader.members(root, {"jsonrpc": one_of("2.0"), "id": identifier, **members})
    notifies = method is not None and "id" not in root
    # A notification that may not be read must not end the call, nor anything a session's own stream.
    message = reader.message(size=size, listing=notifies or (method is not None and call.id is None))
    if not notifies or also_from:
        return message
    # As one run, a thousand reports of progress need few audit entries. None waits for the next.
    chunk = Chunk(method, "beside", waits=False)
    items = [item._replace(chunk=chunk) if item.role == "content" else item for item in message.items]
    return message._replace(items=items, final=False)


class Events(EventStream):
    """A call's stream in a session can be resumed, by ids that this worker gives in place of the server's."""

    def __init__(self, request: Message, limits: Limits, memory: Memory) -> None:
        self._request, self._limits, self._memory = request, limits, memory
        self._asked = asked_in(request)
        self.resumable = request.session is not None and self._asked.call.id is not None
        self.is_sessions_own = request.session is not None and self._asked.call.id is None
        self.opens_at_once = self._asked.verb == "GET"

    def feed(self, event: Event) -> Sequence[Message]:
        answered = Answered(200, self._fields(event))
        if not event.data:
            return [read_nothing(answered, self._limits)] if answered.headers else ()
        if event.name != "message":
            return ()
        with faults_of_service():
            root = envelope(parse_json(event.data, self._limits))
            if "method" in root and "id" not in root and root["method"] not in shapes.FROM_SERVER:
                # Nobody waits for a notification, so an unknown one is left out and does not end the call.
                return ()
            if self.is_sessions_own and root.get("method") not in (None, "notifications/resources/updated"):
                # Nothing says which call a log line or a question on the session's own stream is about.
                named = expect(root.get(shapes.ALSO_FROM, []), list)
                root[shapes.ALSO_FROM] = [*named, *self.tools_called]
            return [read_message(self._request, root, len(event.data), answered, self._limits)]

    def end(self) -> Sequence[Message]:
        return ()

    def _fields(self, event: Event) -> Headers:
        fields = {} if event.retry is None else {"retry": str(event.retry)}
        if self.resumable and self._request.session and event.id and _EVENT_ID.fullmatch(event.id):
            resumption = Resumption(event.id, self._asked.call, self._asked.said)
            fields["id"] = self._memory.keep_event(self._request.session, resumption)
        return fields


def event_of(data: bytes, fields: Headers | None = None) -> bytes:
    head = "".join(f"{name}: {value}\n" for name, value in (fields or {}).items())
    return b"%s%sdata: %s\n\n" % (head.encode(), b"event: message\n" if data else b"", data)
