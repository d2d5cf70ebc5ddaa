"""Read what a client sends, and write it for the server."""

import re
from typing import Any, NamedTuple

import orjson

from partseal.core.message import Message
from partseal.model.errors import Malformed, NotFound
from partseal.model.part import Json
from partseal.protocols.faults import Fault
from partseal.protocols.mcp import shapes
from partseal.protocols.mcp.headers import SESSION, VERSION, Heading, read_heading
from partseal.protocols.mcp.memory import Call, Memory
from partseal.protocols.mcp.reading import Reader, Shape, identifier, one_of
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.service import said_of_the_call
from partseal.protocols.tree import MAX_ID, Tree

OPERATIONS = frozenset((*shapes.FROM_CLIENT, "response", "session/listen", "session/resume", "session/end"))

_OWN_ID = "partseal:"
_PLAIN_METHOD = re.compile("[A-Za-z_/]{1,48}")


class Asked(NamedTuple):
    """What is kept of a request, to write it and to read its replies."""

    verb: str
    path: str
    heading: Heading
    said: dict[str, Any]
    call: Call = Call()


def asked_in(request: Message) -> Asked:
    asked: Asked = request.skeleton.tree.meta
    return asked


def read_post(request: HttpRequest, root: Json, limits: Limits, memory: Memory) -> Message:
    method, reader = root.get("method"), Reader(Tree(root, limits))
    if method is not None and method not in shapes.FROM_CLIENT:
        named = f' "{method}"' if _PLAIN_METHOD.fullmatch(method) else ""
        raise NotFound("route.unknown", f"the method{named} is unknown, so it cannot be inspected")
    call_id, params = root.get("id") if method else None, root.get("params") or {}
    if method is not None and method.startswith("notifications/") != (call_id is None):
        raise Fault("a request needs an id, and a notification has none", "id")
    if type(call_id) is str and call_id.startswith(_OWN_ID):
        raise Fault(f'an id cannot begin with "{_OWN_ID}"', "id")
    tool = params.get("name") if method == "tools/call" else None
    if method == "tools/call":
        if tool is None:
            raise Fault("a tool call needs a name", "params")
        # A call without arguments is decided and recorded too.
        params["arguments"] = {} if params.get("arguments") is None else params["arguments"]
    members: dict[str, Shape] = {"result": shapes.ANSWER, "error": shapes.ERROR}
    if method is not None:
        shape = shapes.FROM_CLIENT[method]
        if method in shapes.LISTS and memory.gave_cursor(params.get("cursor")):
            # A cursor that the server itself gave holds nothing of the client's.
            shape = {**shape, "cursor": one_of(params["cursor"])}
        members = {"method": one_of(method), "params": shape}
    reader.members(root, {"jsonrpc": one_of("2.0"), "id": identifier, **members})

    heading = read_heading(request.headers, method, params)
    session, said = heading.kept.get(SESSION), _said(request, params.get("_meta"))
    reader.tree.ids(*heading.mirrors)
    # In a session a server finds a result's stream by its id. If two calls could share one, a tool's result could
    # come back as another's, and miss its label.
    sent_id = f"{_OWN_ID}{tool}:{orjson.dumps(call_id).decode()}" if tool and session else call_id
    return _message(
        reader,
        Asked("POST", request.target, heading, said, Call(call_id, sent_id, tool)),
        size=len(request.body),
        operation=method or "response",
        # The reply to `initialize` is read whole, since its header names the session.
        streams=call_id is not None and method != "initialize",
        tool=tool,
        arguments=params["arguments"] if tool else None,
        # A server would wait for ever for an answer that was refused, so what may not go is withheld from it.
        listing=call_id is None,
    )


def read_bodiless(request: HttpRequest, limits: Limits, memory: Memory) -> Message:
    """A GET opens a session's own stream or resumes a call's, and a DELETE ends the session."""
    heading = read_heading(request.headers, None, None)
    asked = Asked(request.method, request.target, heading, _said(request, None))
    operation = "session/listen" if request.method == "GET" else "session/end"
    if request.method == "GET" and (last := request.headers.get("last-event-id")):
        if (known := memory.resumption(heading.kept.get(SESSION), last)) is None:
            raise Malformed("stream.unknown", "this worker did not see that stream begin, so it cannot label the rest")
        heading.kept["last-event-id"] = known.event_id
        asked, operation = asked._replace(call=known.call, said=known.said), "session/resume"
    return _message(Reader(Tree(None, limits)), asked, operation=operation, streams=request.method == "GET")


def write(request: Message, root: Json, memory: Memory) -> HttpRequest:
    verb, path, heading, _, call = asked_in(request)
    if root is None:
        return HttpRequest(verb, path, heading.written(None), b"")
    params, session = root.get("params") or {}, request.session
    if session and call.sent_id != call.id:
        root["id"] = call.sent_id
        memory.keep_call(session, call)
    elif session and request.operation == "notifications/cancelled" and "requestId" in params:
        params["requestId"] = memory.sent_id(session, params["requestId"])
    return HttpRequest(verb, path, {"content-type": "application/json", **heading.written(params)}, orjson.dumps(root))


def _said(request: HttpRequest, meta: Json) -> dict[str, Any]:
    trace = meta.get("traceparent") if type(meta) is dict else None
    return {**said_of_the_call(request.headers, meta), "trace": trace[:MAX_ID] if type(trace) is str else None}


def _message(reader: Reader, asked: Asked, **fields: Any) -> Message:
    reader.tree.meta = asked
    reader.tree.ids(*filter(None, [asked.heading.kept.get(VERSION)]))
    return reader.message(session=asked.heading.kept.get(SESSION), **asked.said, **fields)
