"""Reading what an agent answers: a result of the shape that its call leads one to expect, or an error."""

from collections.abc import Sequence

from partseal.model.part import Json, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.calls import extension_headers
from partseal.protocols.a2a.dialect import (
    BESIDE_ANSWER,
    CARDS,
    REST_ERROR,
    RPC_ERROR,
    Dialect,
    Grammar,
    Operation,
    closed,
)
from partseal.protocols.a2a.document import Reply, ReplyKind, Request
from partseal.protocols.a2a.files_03 import read_files
from partseal.protocols.a2a.runs import drop_cut_numbers
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, Limits

_PARTS_FACTOR = 16
_RPC_NAMES = ("jsonrpc", "id", "result", "error")
_LISTS = frozenset({Operation.LIST_TASKS, Operation.PUSH_LIST})
_BESIDE_LIST = closed({})


def read_answer(
    grammar: Grammar,
    request: Request | None,
    kind: ReplyKind,
    status: int,
    headers: Headers,
    tree: Json,
    limits: Limits,
    *,
    counted: bool = False,
) -> Reply:
    scan = s.Scan(limits, limits.parts * _PARTS_FACTOR, "counted" if counted else "read")
    kept = extension_headers(headers, scan) if headers else {}
    operation = Operation.STREAM if request is None else request.operation
    beside: Node = {}
    if grammar.jsonrpc and request is not None:
        is_error = _is_rpc_error(tree)
        beside = {key: value for key, value in tree.items() if key not in _RPC_NAMES}
        s.check(_BESIDE_LIST if operation in _LISTS and not is_error else BESIDE_ANSWER, scan, beside)
        key = "error" if is_error else "result"
        try:
            payload = s.check(RPC_ERROR, scan, tree[key]) if is_error else _result(grammar, operation, tree[key], scan)
        except Fault as fault:
            raise fault.within(key) from None
    else:
        is_error = status >= 400 or (kind == "event" and type(tree) is dict and ("error" in tree or "code" in tree))
        payload = _rest_error(tree, scan) if is_error else _result(grammar, operation, tree, scan)
    if not (200 <= status < 300 or (is_error and 400 <= status < 600)):
        raise Fault(f"HTTP {status} does not go with this body")
    wait = headers.get("retry-after", "") if is_error else ""
    if type(wait) is str and wait.isascii() and wait.isdigit() and len(wait) < 7:
        kept["retry-after"] = wait
    reply = Reply(grammar, scan, kept, request, kind, status if is_error else 200, payload, is_error, beside)
    if request is not None and request.history_length and drop_cut_numbers(reply, request.history_length):
        return read_answer(grammar, request, kind, status, headers, tree, limits)
    if grammar.dialect is Dialect.REST_03:
        reply.base64 = read_files(scan, headers, request.agent_base64 if request else None)
    return reply


def make_answer(request: Request, kind: ReplyKind, result: Node, parts: Sequence[Part], limits: Limits) -> Reply:
    """Return the reply with this result, which has a count where its parts go."""
    tree = {"result": result} if request.grammar.jsonrpc else result
    reply = read_answer(request.grammar, request, kind, 200, {}, tree, limits, counted=True)
    for slot, part in zip(reply.slots, parts, strict=True):
        slot.hold(part)
    if request.dialect is Dialect.REST_03:
        reply.base64 = request.base64
    return reply


def _is_rpc_error(tree: Json) -> bool:
    if type(tree) is not dict or not ("result" in tree or tree.get("error") is not None):
        raise Fault("expected a JSON-RPC result or error")
    if tree.get("error") is not None and tree.get("result") is not None:
        raise Fault("expected a JSON-RPC result or error, not both")
    return tree.get("error") is not None


def _rest_error(tree: Json, scan: s.Scan) -> Json:
    if s.check(REST_ERROR, scan, tree).keys().isdisjoint(("error", "message", "title")):
        raise Fault("expected an A2A error")
    return tree


def _result(grammar: Grammar, operation: Operation, result: Json, scan: s.Scan) -> Json:
    if operation in CARDS:
        if type(s.check(s.struct, scan, result).get("name")) is not str:
            raise Fault("expected an agent card")
        return result
    if operation is Operation.PUSH_DELETE and result is None:
        return None if grammar.jsonrpc else {}
    return s.check(grammar.results[operation], scan, result)
