"""Which request line means which operation. A path that is not spelt exactly as listed is no route at all."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from partseal.model.errors import NotFound
from partseal.protocols.a2a.dialect import Dialect, Operation
from partseal.protocols.a2a.shapes import loosely
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import AMBIGUOUS, Fault

MAX_TARGET = 8192

_CARDS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_ABSENT_IF_BLANK = (
    "a2aversion",
    "historylength",
    "includeartifacts",
    "pagesize",
    "pagetoken",
    "status",
    "statustimestampafter",
)
_TASK = r"/tasks/(?P<task>[^/]+?)"
_WEBHOOKS = _TASK + "/pushNotificationConfigs"
_BOTH = (
    ("POST", "/message:send", Operation.SEND),
    ("POST", "/message:stream", Operation.STREAM),
    ("POST", _TASK + ":cancel", Operation.CANCEL_TASK),
    ("GET", _TASK + ":subscribe", Operation.SUBSCRIBE),
    ("POST", _TASK + ":subscribe", Operation.SUBSCRIBE),
    ("GET", _TASK, Operation.GET_TASK),
    ("POST", _WEBHOOKS, Operation.PUSH_CREATE),
    ("GET", _WEBHOOKS, Operation.PUSH_LIST),
    ("GET", _WEBHOOKS + "/(?P<webhook>[^/]+)", Operation.PUSH_GET),
    ("DELETE", _WEBHOOKS + "/(?P<webhook>[^/]+)", Operation.PUSH_DELETE),
)
_NEW = (*_BOTH, ("GET", "/tasks", Operation.LIST_TASKS), ("GET", "/extendedAgentCard", Operation.EXTENDED_CARD))
_OLD = (*_BOTH, ("GET", "/card", Operation.EXTENDED_CARD))
_REST = [
    (dialect, method, re.compile(start + path), operation)
    for dialect, start, table in ((Dialect.REST, "", _NEW), (Dialect.REST_03, "/v1", _OLD))
    for method, path, operation in table
]
# Servers decode a path before they route it, so an id with one of these would reach another operation.
_REROUTES = re.compile(r"[/\\%]|^\.\.?$|:(cancel|subscribe)$", re.IGNORECASE)


class Routes(NamedTuple):
    """Where the agent serves each binding, relative to its root. A tenant's prefix is one more `rest` entry."""

    jsonrpc: tuple[str, ...] = ("/", "/a2a", "/a2a/jsonrpc", "/jsonrpc", "/rpc")
    rest: tuple[str, ...] = ("", "/rest", "/a2a", "/a2a/rest")

    def serves_jsonrpc(self, path: str) -> bool:
        return path in self.jsonrpc or _among(path, self.jsonrpc)

    def serves_rest(self, prefix: str) -> bool:
        return _among(prefix, self.rest)


class RestRoute(NamedTuple):
    dialect: Dialect
    operation: Operation
    path: str  # in our own spelling
    task_id: str | None = None
    webhook_id: str | None = None


def rest_route(method: str, path: str, major: str | None, routes: Routes) -> RestRoute:
    """Return the REST operation or card at `path`, or raise NotFound. `major` is that of the version header."""
    if method == "GET":
        for card in _CARDS:
            prefix = path.removesuffix(card)
            if prefix != path and prefix[-1:] != "/" and _among(prefix, ("", *routes.jsonrpc, *routes.rest)):
                return RestRoute(Dialect.REST, Operation.CARD, path)
    readings: dict[Dialect, tuple[Operation, re.Match[str]]] = {}
    for prefix in (each.rstrip("/") for each in routes.rest):
        if path.startswith(prefix):
            for dialect, its_method, pattern, operation in _REST:
                if its_method == method and (match := pattern.fullmatch(path, len(prefix))):
                    readings.setdefault(dialect, (operation, match))
    if not readings:
        raise NotFound("route.unknown", "this is no A2A route of the agent")
    # Both dialects fit when an agent serves 1.0 under /v1. The SDKs take a call without a version for 0.3.
    wanted = Dialect.REST if major == "1" else Dialect.REST_03
    dialect = wanted if wanted in readings else next(iter(readings))
    operation, match = readings[dialect]
    ids = {name: _path_id(spelt) for name, spelt in match.groupdict().items()}
    for name in reversed(ids):
        path = path[: match.start(name)] + quote(ids[name], safe="") + path[match.end(name) :]
    return RestRoute(dialect, operation, path, ids.get("task"), ids.get("webhook"))


def read_query(query: str) -> Node:
    try:
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict", max_num_fields=64)
    except ValueError:
        raise Fault("is not UTF-8, or has more than 64 parameters", "the query") from None
    pairs = [(name, value) for name, value in pairs if value or loosely(name) not in _ABSENT_IF_BLANK]
    if len(dict(pairs)) < len(pairs):
        raise Fault("a parameter stands twice, and agents differ in which they take", "the query", rule=AMBIGUOUS)
    truth = {"true": True, "false": False}
    flags = ("includeArtifacts", "include_artifacts")
    return {name: truth.get(value.lower(), value) if name in flags else value for name, value in pairs}


def _among(path: str, paths: tuple[str, ...]) -> bool:
    return any(path.removesuffix("/") == each.rstrip("/") for each in paths)


def _path_id(spelt: str) -> str:
    try:
        name = unquote(spelt, errors="strict")
    except ValueError:
        raise Fault("an id is not UTF-8", "the path") from None
    if _REROUTES.search(name):
        raise Fault("an id reads like more of the path, so agents route it differently", "the path", rule=AMBIGUOUS)
    return name
