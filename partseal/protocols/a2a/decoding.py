"""Bytes to checked documents. Nothing here does I/O, and no error quotes what it was given.

Whatever decodes can be read in one way only. A caller's faults are Malformed, TooLarge or NotFound; an agent's are
BadUpstream.
"""

from collections.abc import Mapping, Sequence
from uuid import uuid4

from partseal.model.part import Json, Part
from partseal.protocols.a2a.answers import make_answer, read_answer
from partseal.protocols.a2a.calls import GRAMMARS, call_headers, read_jsonrpc, read_rest
from partseal.protocols.a2a.dialect import Dialect
from partseal.protocols.a2a.document import SKELETON_VERSION, Reply, Request
from partseal.protocols.a2a.envelopes import CBOR, Envelope, Sniffer, envelope_of, parse_cbor, read_envelope
from partseal.protocols.a2a.files_03 import read_files
from partseal.protocols.a2a.routes import MAX_TARGET, RestRoute, Routes, read_query, rest_route
from partseal.protocols.a2a.shapes import Scan, check, media_type
from partseal.protocols.a2a.slots import Node, Slot
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault, PastLimit, WrongType
from partseal.protocols.messages import Headers, HttpReply, HttpRequest, Limits, content_type, plain_body, too_large
from partseal.protocols.values import parse_json

__all__ = [
    "Routes",
    "chunk_event",
    "decode_event",
    "decode_notification",
    "decode_reply",
    "decode_request",
    "new_send",
    "restore_reply",
    "restore_request",
]

_USUAL_ROUTES = Routes()
_USUAL_LIMITS = Limits()
_JSON_TYPES = frozenset({"", "application/json", "application/a2a+json"})
_UTF_8 = frozenset({"", "utf-8", "utf8", "us-ascii"})
_REPLY_CHARSETS = frozenset({"utf-16", "utf-16le", "utf-16be", "iso-8859-1", "latin1", "windows-1252"})
# Clients act on these statuses even when the agent's web server gave them, with a page of its own.
_TELLING_STATUSES = {404: "NOT_FOUND", 405: "UNIMPLEMENTED", 429: "RESOURCE_EXHAUSTED"}


def decode_request(
    request: HttpRequest, limits: Limits, routes: Routes = _USUAL_ROUTES, sniff: Sniffer | None = None
) -> Request:
    """Return the call in any dialect or envelope. `sniff` names the types of a legacy message's bytes."""
    scan = Scan(limits, limits.parts)
    try:
        path, query, headers, route = _locate(request.method, request.target, request.headers, routes, scan)
        tree, in_cbor = _request_tree(request.body, request.headers, limits)
        if route is None and (envelope := envelope_of(tree, in_cbor)):
            return _from_envelope(envelope, path, query, tree, limits, sniff)
        if in_cbor:
            raise WrongType("only the multimodal envelope may be CBOR", "Content-Type")
        if route is None:
            return read_jsonrpc(path, headers, tree, scan, query)
        return _with_files(read_rest(request.method, route, headers, query, tree, scan), scan, request.headers)
    except Fault as fault:
        raise fault.of_caller() from None


def decode_reply(request: Request, reply: HttpReply, limits: Limits) -> Reply:
    grammar, status = request.grammar, reply.status
    try:
        tree, in_cbor = _reply_tree(reply, limits, cbor=request.sent_as is not None)
        if request.sent_as is not None and status == 200 and (envelope := envelope_of(tree, in_cbor)):
            return _reply_from_envelope(request, envelope, tree, limits)
        if in_cbor:
            raise Fault("only the multimodal envelope may be CBOR", "Content-Type")
        return read_answer(grammar, request, "reply", status, reply.headers, tree, limits)
    except Fault as fault:
        if status not in _TELLING_STATUSES:
            fault.cause += "" if status == 200 else f" (the agent answered HTTP {status})"
            raise fault.of_agent() from None
    error: Node = {"code": -32603} if grammar.jsonrpc else {"code": status, "status": _TELLING_STATUSES[status]}
    error["message"] = f"The agent answered HTTP {status}."
    headers = {"retry-after": reply.headers.get("retry-after", "")}
    return read_answer(grammar, request, "reply", status, headers, {"error": error}, limits)


def decode_event(request: Request, event: Event, limits: Limits) -> Reply:
    try:
        if len(event.data) > limits.body:
            raise too_large(limits)
        reply = read_answer(request.grammar, request, "event", 200, {}, parse_json(event.data, limits), limits)
        if event.name == "error" and not reply.is_error:
            raise Fault("an event that is named error holds no error")
    except Fault as fault:
        raise fault.of_agent() from None
    return reply


def decode_notification(body: bytes, headers: Headers, limits: Limits) -> Reply:
    """Return what an agent posted to a webhook. Nothing but its shape tells its dialect."""
    faults = []
    for dialect in (Dialect.REST, Dialect.REST_03):
        try:
            tree, in_cbor = _request_tree(body, headers, limits)
            if in_cbor:
                raise WrongType("expected application/json", "Content-Type")
            bare = type(tree) is dict and not tree.keys().isdisjoint(("kind", "id", "status"))
            grammar, sender = GRAMMARS[Dialect.JSONRPC_03 if bare else dialect], headers.get("user-agent", "")
            return read_answer(grammar, None, "push", 200, {"user-agent": sender}, tree, limits)
        except PastLimit as fault:
            raise fault.of_caller() from None
        except Fault as fault:
            faults.append(fault)
    raise faults[0].of_caller()


def restore_request(skeleton: bytes, limits: Limits, routes: Routes = _USUAL_ROUTES) -> Request:
    """Undo `Request.skeleton`, checking as strictly as the first time. Each slot holds an empty part until `put`."""
    scan = Scan(limits, limits.parts, "counted")
    try:
        kind, method, target, stated, tree = _bones(skeleton, limits, str)
        if kind != "request":
            raise _not_a_skeleton()
        path, query, headers, route = _locate(method, target, stated, routes, scan)
        if route is None:
            return read_jsonrpc(path, headers, tree, scan, query)
        return _with_files(read_rest(method, route, headers, query, tree, scan), scan, stated)
    except Fault as fault:
        raise fault.of_caller() from None


def restore_reply(request: Request | None, skeleton: bytes, limits: Limits) -> Reply:
    """Undo `Reply.skeleton`. `request` is None for a push notification."""
    try:
        kind, dialect, status, headers, tree = _bones(skeleton, limits, int)
        if request is None:
            fits = kind == "push" and status == 200 and dialect in GRAMMARS
        else:
            fits = kind in ("reply", "event") and dialect == request.dialect
        if not fits:
            raise _not_a_skeleton()
        return read_answer(GRAMMARS[dialect], request, kind, status, headers, tree, limits, counted=True)
    except Fault as fault:
        raise (fault.of_caller() if request is None else fault.of_agent()) from None


def new_send(message_id: str, parts: Sequence[Part], metadata: Mapping[str, Json]) -> Request:
    """Return an A2A 1.0 JSON-RPC call, at "/", that sends these parts."""
    fields = {"messageId": message_id, "metadata": dict(metadata) or None}
    try:
        return _send("/", fields, parts, _USUAL_LIMITS._replace(parts=len(parts)))
    except Fault as fault:
        raise fault.of_caller() from None


def new_answer(request: Request, parts: Sequence[Part], limits: Limits, *, as_task: bool) -> Reply:
    """Return an answer, in the caller's dialect, of these parts and new ids alone: a message, or a completed task."""
    grammar, context = request.grammar, {"contextId": request.context_id or str(uuid4())}
    message = {"messageId": str(uuid4()), **context, "role": grammar.agent_role, grammar.parts_key: len(parts)}
    state = "completed" if grammar.dialect is Dialect.JSONRPC_03 else "TASK_STATE_COMPLETED"
    artifact = {"artifactId": str(uuid4()), "parts": len(parts)}
    task = {"id": str(uuid4()), **context, "status": {"state": state}, "artifacts": [artifact]}
    result = grammar.wrap("task", task) if as_task else grammar.wrap("message", message)
    return make_answer(request, "reply", result, parts, limits)


def chunk_event(like: Reply, slot: Slot, part: Part) -> Reply:
    """Return an event, in the stream that `like` is from, that appends `part` to the artifact of `slot`."""
    artifact = {"artifactId": slot.holder_id, "parts": 1}
    update = {"taskId": slot.task_id, "contextId": slot.context_id, "artifact": artifact, "append": True}
    result = like.grammar.wrap("artifactUpdate", update)
    if like.request is not None:
        event = make_answer(like.request, "event", result, [part], _USUAL_LIMITS)
    else:
        event = read_answer(like.grammar, None, "push", 200, {}, result, _USUAL_LIMITS, counted=True)
        event.slots[0].hold(part)
    event.base64 = like.base64
    return event


def _locate(
    method: str, target: str, headers: Headers, routes: Routes, scan: Scan
) -> tuple[str, Node, Headers, RestRoute | None]:
    """Return the path, the query, A2A's headers, and the REST route unless the call is JSON-RPC."""
    if len(target) > MAX_TARGET:
        raise PastLimit(f"a path and its query may have {MAX_TARGET} characters", rule="target.too-long")
    path, _, raw_query = target.partition("?")
    path, route = path or "/", None
    if method != "POST" or not routes.serves_jsonrpc(path):
        # First, so that a route which is not A2A's is unknown, whatever else is odd about the request.
        route = rest_route(method, path, "1" if headers.get("a2a-version", "")[:1] == "1" else None, routes)
    query = read_query(raw_query) if raw_query else {}
    return path, query, call_headers(headers, query, scan), route


def _with_files(request: Request, scan: Scan, headers: Headers) -> Request:
    if request.dialect is Dialect.REST_03:
        request.base64 = read_files(scan, headers)
    return request


def _request_tree(body: bytes, headers: Headers, limits: Limits) -> tuple[Json, bool]:
    body = plain_body(body, headers, limits)
    if not body:
        return None, False
    stated, charset = content_type(headers)
    if stated == CBOR:
        return parse_cbor(body, limits), True
    if stated not in _JSON_TYPES:
        raise WrongType("expected application/json", "Content-Type")
    if charset not in _UTF_8:
        raise Fault("agents differ on a charset other than UTF-8", "Content-Type", rule="request.ambiguous")
    return parse_json(body, limits), False


def _reply_tree(reply: HttpReply, limits: Limits, *, cbor: bool) -> tuple[Json, bool]:
    # Looser than a request: the caller reads only our serialisation, and could not mend the agent's.
    body = plain_body(reply.body, reply.headers, limits)
    stated, charset = content_type(reply.headers)
    if cbor and stated == CBOR:
        return parse_cbor(body, limits), True
    if charset in _REPLY_CHARSETS:
        try:
            body = body.decode(charset).encode()
        except UnicodeError:
            raise Fault("the body is not in this charset", "Content-Type") from None
    elif charset not in _UTF_8:
        raise Fault("the charset is unknown", "Content-Type")
    return parse_json(body, limits) if body else None, False


def _from_envelope(
    envelope: Envelope, path: str, query: Node, tree: Node, limits: Limits, sniff: Sniffer | None
) -> Request:
    parts, fields = read_envelope(envelope, tree, limits, sniff)
    request = _send(path, {"messageId": str(uuid4()), **fields}, parts, limits, query)
    request.envelope = envelope
    return request


def _reply_from_envelope(request: Request, envelope: Envelope, tree: Node, limits: Limits) -> Reply:
    parts, fields = read_envelope(envelope, tree, limits, None)
    grammar = request.grammar
    message = {"messageId": str(uuid4()), **fields, "role": grammar.agent_role, grammar.parts_key: len(parts)}
    return make_answer(request, "reply", grammar.wrap("message", message), parts, limits)


def _send(path: str, fields: Node, parts: Sequence[Part], limits: Limits, query: Node | None = None) -> Request:
    message = {**fields, "role": "ROLE_USER", "parts": len(parts)}
    tree = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    scan = Scan(limits, limits.parts, "counted")
    request = read_jsonrpc(path, {"a2a-version": "1.0"}, tree, scan, query)
    for slot, part in zip(request.slots, parts, strict=True):
        slot.hold(part)
        check(media_type, scan, part.media_type or "")
    return request


def _bones(skeleton: bytes, limits: Limits, fourth: type) -> list[Json]:
    if len(skeleton) > limits.body:
        raise too_large(limits)
    bones = parse_json(skeleton, limits)
    if type(bones) is not list or not bones or type(bones[0]) is not int:
        raise _not_a_skeleton()
    if bones[0] != SKELETON_VERSION:
        raise Fault("the skeleton is of a later version: upgrade this node", rule="skeleton.version")
    if [*map(type, bones[1:-1])] != [str, str, fourth, dict] or any(type(v) is not str for v in bones[4].values()):
        raise _not_a_skeleton()
    return bones[1:]


def _not_a_skeleton() -> Fault:
    return Fault("not the skeleton that was expected", rule="skeleton.malformed")
