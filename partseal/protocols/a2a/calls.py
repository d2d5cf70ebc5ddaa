"""Reading a call: its request line, its headers and its parameters."""

import re

from partseal.model.part import Json
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a import v03_jsonrpc, v03_rest, v1
from partseal.protocols.a2a.dialect import CALL_NAMES, NOTHING, Dialect, Grammar, Operation
from partseal.protocols.a2a.document import Request
from partseal.protocols.a2a.routes import RestRoute
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import AMBIGUOUS, Fault, UnknownField
from partseal.protocols.messages import Headers

GRAMMARS = {each.dialect: each for each in (v1.JSONRPC, v1.REST, v03_jsonrpc.GRAMMAR, v03_rest.GRAMMAR)}
METHODS = {
    name: (grammar, operation)
    for grammar, methods in ((v1.JSONRPC, v1.METHODS), (v03_jsonrpc.GRAMMAR, v03_jsonrpc.METHODS))
    for name, operation in methods.items()
}

_VERSION = re.compile(r"[01](\.[0-9]{1,3}){0,2}")
_SENDING = frozenset({Operation.SEND, Operation.STREAM})
_PUSH = frozenset({Operation.PUSH_CREATE, Operation.PUSH_GET, Operation.PUSH_LIST, Operation.PUSH_DELETE})
_RPC_NAMES = ("jsonrpc", "method", "params", "id")
_BESIDE_CALL = s.shape({}, foreign=(*CALL_NAMES, "data"))
_TASKLESS = frozenset({Operation.LIST_TASKS, Operation.EXTENDED_CARD})


def extension_headers(headers: Headers, scan: s.Scan) -> Headers:
    kept: Headers = {}
    for name in ("a2a-extensions", "x-a2a-extensions"):
        if name in headers:
            try:
                kept[name] = s.check(s.opaque, scan, headers[name])
            except Fault as fault:
                raise fault.within(name) from None
    return kept


def call_headers(headers: Headers, query: Node, scan: s.Scan) -> Headers:
    """Return the headers that belong to A2A. The specification lets the version stand in the query too.

    It is taken out of `query` then.
    """
    kept = extension_headers(headers, scan)
    version = headers.get("a2a-version")
    for name in [name for name in query if name.lower() == "a2a-version"]:
        if version and version != query[name]:
            raise Fault("differs between the header and the query", "A2A-Version", rule=AMBIGUOUS)
        version = query.pop(name)
    if version:
        if version != "1.0" and not (type(version) is str and _VERSION.fullmatch(version)):
            raise Fault("expected 1.0 or 0.3", "A2A-Version", rule="version.unsupported")
        kept["a2a-version"] = version
    return kept


def read_jsonrpc(path: str, headers: Headers, tree: Json, scan: s.Scan, query: Node | None = None) -> Request:
    if type(tree) is not dict:
        raise Fault("expected one JSON-RPC request" + ("; A2A has no batches" if type(tree) is list else ""))
    if tree.get("jsonrpc") != "2.0":
        raise Fault('expected "2.0"', "jsonrpc")
    method = tree.get("method")
    if type(method) is not str or method not in METHODS:
        raise Fault("is no method of A2A 1.0 or 0.3", "method", rule="method.unknown")
    grammar, operation = METHODS[method]
    _check_version(grammar, headers)
    params = tree.get("params")
    body = s.check(_BESIDE_CALL, scan, {key: value for key, value in tree.items() if key not in _RPC_NAMES})
    body |= {"jsonrpc": "2.0", "method": method, "params": {} if params is None else params}
    if "id" in tree:
        body["id"] = rpc_id(tree["id"], scan)
    try:
        params = s.check(grammar.requests[operation], scan, body["params"])
        task_id = _task_id(grammar, operation, params, scan)
    except Fault as fault:
        raise fault.within("params") from None
    return Request(
        grammar, scan, headers, operation, ("POST", path), body, params, task_id, _beside(query, params, scan)
    )


def read_rest(method: str, route: RestRoute, headers: Headers, query: Node, tree: Json, scan: s.Scan) -> Request:
    grammar, operation = GRAMMARS[route.dialect], route.operation
    if operation is not Operation.CARD:
        _check_version(grammar, headers)
    try:
        for name in filter(None, (route.task_id, route.webhook_id)):
            s.check(s.identifier, scan, name)
    except Fault as fault:
        raise fault.within("the path") from None
    if method != "POST" and tree:
        raise Fault(f"a {method} has no body: put its parameters in the query")
    in_query = method != "POST" or (tree is None and operation in (Operation.CANCEL_TASK, Operation.SUBSCRIBE))
    body = None if in_query else {} if tree is None else tree
    params = s.check(grammar.requests[operation], scan, query if in_query else body)
    if route.task_id is None:
        task_id = _task_id(grammar, operation, params, scan) if operation in _SENDING else None
    else:
        task_id = route.task_id
        _check_agreement(route, params)
    query = params if in_query else _beside(query, params, scan)
    return Request(grammar, scan, headers, operation, (method, route.path), body, params, task_id, query)


def rpc_id(value: Json, scan: s.Scan) -> Json:
    if type(value) is str:
        try:
            s.identifier(scan, value, {}, "")
        except Fault as fault:
            raise fault.within("id") from None
    elif value is not None and (type(value) is not int or not -(2**63) <= value < 2**63):
        raise Fault("expected a string or a whole number", "id")
    return value


def _beside(query: Node | None, params: Node, scan: s.Scan) -> Node:
    """Return the query of a call whose parameters are in its body."""
    if not query:
        return {}
    try:
        in_body = set(map(s.loosely, params))
        for name in s.check(NOTHING, scan, query):
            if s.loosely(name) in in_body:
                raise UnknownField(name, "is in the body too, and agents differ in which they take", rule=AMBIGUOUS)
    except Fault as fault:
        raise fault.within("the query") from None
    return query


def _check_version(grammar: Grammar, headers: Headers) -> None:
    if headers.get("a2a-version", grammar.major)[0] != grammar.major:
        cause = f"says otherwise, but the method or path is that of A2A {grammar.dialect[:3]}"
        raise Fault(cause, "A2A-Version", rule="version.unsupported")


def _task_id(grammar: Grammar, operation: Operation, params: Node, scan: s.Scan) -> str | None:
    if operation in _SENDING:
        if not scan.slots:
            raise Fault("a message needs at least one part", "message", grammar.parts_key)
        task_id: str | None = params["message"].get("taskId")
        return task_id
    if operation in _TASKLESS:
        return None
    by_task_id = operation is Operation.PUSH_CREATE or (operation in _PUSH and grammar.major == "1")
    key = "taskId" if by_task_id else "id"
    if key not in params:
        raise Fault("is missing", key)
    return str(params[key])


def _check_agreement(route: RestRoute, params: Node) -> None:
    """The path names the task whose owner is checked, so nothing else in the call may name another."""
    if route.dialect is Dialect.REST_03:
        names = (params.get("parent"), params.get("name"), params.get("config", {}).get("name"))
        agrees = all(f"{name}/".startswith(f"tasks/{route.task_id}/") for name in names if name)
    elif route.operation in _PUSH:
        agrees = params.get("taskId", route.task_id) == route.task_id
        agrees &= route.webhook_id is None or params.get("id", route.webhook_id) == route.webhook_id
    else:
        agrees = params.get("id", route.task_id) == route.task_id
    if not agrees:
        raise Fault("the path and the parameters name different ids", rule=AMBIGUOUS)
