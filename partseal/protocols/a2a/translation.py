"""A2A 1.0 from one binding into another. The objects are the same in each; the way to name the operation is not.

A call is translated after it is cleared, and an answer before it is read, so nothing here is trusted to inspect.
"""

from typing import NamedTuple
from urllib.parse import quote, urlencode

import orjson

from partseal.model.errors import NotFound
from partseal.model.part import Json
from partseal.protocols.a2a import statuses, v1
from partseal.protocols.a2a.dialect import Dialect, Operation
from partseal.protocols.a2a.routes import Routes, read_query, rest_route
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import Fault
from partseal.protocols.messages import HttpRequest

JSONRPC, REST, GRPC = "JSONRPC", "HTTP+JSON", "GRPC"
GRPC_TYPE = "application/grpc"
GRPC_SERVICE = "/lf.a2a.v1.A2AService/"

# A call at one of these paths goes to whichever interface the agent has. One that came by gRPC is JSON-RPC inside.
ANY_INTERFACE = "/partseal/"
PATHS = {JSONRPC: ANY_INTERFACE + "jsonrpc", REST: ANY_INTERFACE + "rest", GRPC: ANY_INTERFACE + "grpc"}

_METHODS = {operation: name for name, operation in v1.METHODS.items()}
_WEBHOOKS = "/tasks/{taskId}/pushNotificationConfigs"
_LINES = {
    Operation.SEND: ("POST", "/message:send"),
    Operation.STREAM: ("POST", "/message:stream"),
    Operation.GET_TASK: ("GET", "/tasks/{id}"),
    Operation.LIST_TASKS: ("GET", "/tasks"),
    Operation.CANCEL_TASK: ("POST", "/tasks/{id}:cancel"),
    Operation.SUBSCRIBE: ("POST", "/tasks/{id}:subscribe"),
    Operation.PUSH_CREATE: ("POST", _WEBHOOKS),
    Operation.PUSH_GET: ("GET", _WEBHOOKS + "/{id}"),
    Operation.PUSH_LIST: ("GET", _WEBHOOKS),
    Operation.PUSH_DELETE: ("DELETE", _WEBHOOKS + "/{id}"),
    Operation.EXTENDED_CARD: ("GET", "/extendedAgentCard"),
}
_NUMBERS = ("historyLength", "pageSize")
_IN_QUERY = (*_NUMBERS, "contextId", "status", "pageToken", "statusTimestampAfter", "includeArtifacts")


class Asked(NamedTuple):
    operation: Operation
    params: Node


def with_own_paths(routes: Routes) -> Routes:
    return Routes((*routes.jsonrpc, PATHS[JSONRPC], PATHS[GRPC]), (*routes.rest, PATHS[REST]))


def binding_of(request: HttpRequest, routes: Routes) -> str:
    return JSONRPC if request.method == "POST" and routes.serves_jsonrpc(request.target.partition("?")[0]) else REST


def read_call(request: HttpRequest, routes: Routes) -> Asked | None:
    """Return what a call that this node wrote asks for, or None if it is for the card or in A2A 0.3."""
    path, _, query = request.target.partition("?")
    if binding_of(request, routes) == JSONRPC:
        tree = orjson.loads(request.body)
        return Asked(v1.METHODS[tree["method"]], tree["params"]) if tree["method"] in v1.METHODS else None
    route = rest_route(request.method, path, request.headers.get("a2a-version", "")[:1], routes)
    if route.dialect is not Dialect.REST or route.operation is Operation.CARD:
        return None
    params = orjson.loads(request.body) if request.body else read_query(query)
    params |= {name: int(params[name]) for name in _NUMBERS if name in params and not request.body}
    ids = zip(_ids_of(route.operation), (route.task_id, route.webhook_id), strict=False)
    return Asked(route.operation, params | dict(ids))


def as_jsonrpc(asked: Asked, like: HttpRequest, path: str) -> HttpRequest:
    body = {"jsonrpc": "2.0", "id": 1, "method": _METHODS[asked.operation], "params": asked.params}
    headers = {"a2a-version": "1.0", **like.headers, "content-type": "application/json"}
    return HttpRequest("POST", path, headers, orjson.dumps(body))


def as_rest(asked: Asked, like: HttpRequest, prefix: str, routes: Routes) -> HttpRequest | None:
    """Return None if no listed path means this call, as when an id holds a slash."""
    (method, pattern), params = _LINES[asked.operation], asked.params
    ids = {name: params.get(name, "") for name in _ids_of(asked.operation)}
    path = prefix.rstrip("/") + (f"/{quote(params['tenant'], safe='')}" if params.get("tenant") else "")
    path += pattern.format_map({name: quote(each, safe="") for name, each in ids.items()})
    try:
        route = rest_route(method, path, "1", routes)
    except (Fault, NotFound):
        return None
    if (route.operation, *filter(None, (route.task_id, route.webhook_id))) != (asked.operation, *ids.values()):
        return None
    headers = {"a2a-version": "1.0", **like.headers}
    if method == "POST":
        return HttpRequest(method, path, headers, orjson.dumps(params))
    del headers["content-type"]
    query = {name: params[name] for name in _IN_QUERY if name in params}
    spelt = urlencode({name: str(each).lower() if type(each) is bool else each for name, each in query.items()})
    return HttpRequest(method, f"{path}?{spelt}" if spelt else path, headers, b"")


def answer_as(binding: str, http_status: int, tree: Json) -> tuple[int, Json]:
    """Return a reply or event of the other HTTP binding in `binding`. What is neither stays as it is."""
    error = tree.get("error") if type(tree) is dict else None
    if binding == JSONRPC:
        if type(error) is dict:
            return 200, {"error": statuses.of_rest(error, http_status).as_jsonrpc()}
        return (200, {"result": tree}) if http_status < 300 else (http_status, tree)
    if type(error) is dict:
        error = statuses.of_jsonrpc(error, http_status).as_rest()
        return error["code"], {"error": error}
    return http_status, tree.get("result", tree) if type(tree) is dict else tree


def _ids_of(operation: Operation) -> list[str]:
    """Return the parameters that stand in the operation's path, the task's first."""
    return [name for name in ("taskId", "id") if f"{{{name}}}" in _LINES[operation][1]]
