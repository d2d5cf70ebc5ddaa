"""Refusals in the caller's dialect. They hold the rule, the part's index and the audit id, and never content.

The stock clients show an error's text only when its code or reason is one that A2A defines, so only those are used.
"""

import re
from contextlib import suppress
from typing import NamedTuple

import orjson

from partseal.model import errors
from partseal.model.errors import Refused
from partseal.model.part import Json
from partseal.protocols.a2a.calls import METHODS, rpc_id
from partseal.protocols.a2a.dialect import Dialect
from partseal.protocols.a2a.document import Request
from partseal.protocols.a2a.shapes import Scan, check, identifier
from partseal.protocols.a2a.slots import Node
from partseal.protocols.a2a.statuses import CODES, DOMAIN, ERROR_INFO
from partseal.protocols.a2a.translation import GRPC, GRPC_TYPE, PATHS
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.protocols.values import parse_json


class _Kind(NamedTuple):
    code: int
    reason: str
    name: str


_INVALID = _Kind(-32600, "INVALID_REQUEST", "InvalidRequestError")
_INTERNAL = _Kind(-32603, "INTERNAL_ERROR", "InternalError")
_NO_TASK = _Kind(-32001, "TASK_NOT_FOUND", "TaskNotFoundError")
_NO_METHOD = _Kind(-32601, "METHOD_NOT_FOUND", "MethodNotFoundError")
_BAD_PARAMS = _Kind(-32602, "INVALID_PARAMS", "InvalidParamsError")
_BAD_TYPE = _Kind(-32005, "CONTENT_TYPE_NOT_SUPPORTED", "ContentTypeNotSupportedError")
_BY_RULE = {
    **dict.fromkeys(("part.malformed", "metadata.malformed", "region.malformed", "page.unknown"), _BAD_PARAMS),
    **dict.fromkeys(("part.undeclared", "request.content-type"), _BAD_TYPE),
    "webhook.not-allowed": _Kind(-32003, "PUSH_NOTIFICATION_NOT_SUPPORTED", "PushNotificationNotSupportedError"),
    "task.not-found": _NO_TASK,
    "route.unknown": _NO_METHOD,
    "method.unknown": _NO_METHOD,
    "request.not-json": _INVALID._replace(code=-32700),
    "operation.unsupported": _Kind(-32004, "UNSUPPORTED_OPERATION", "UnsupportedOperationError"),
    "reply.malformed": _Kind(-32006, "INVALID_AGENT_RESPONSE", "InvalidAgentResponseError"),
    "version.unsupported": _Kind(-32009, "VERSION_NOT_SUPPORTED", "VersionNotSupportedError"),
}
_STATUSES: dict[int, tuple[type[Refused], str]] = {
    400: (errors.Malformed, "INVALID_ARGUMENT"),
    401: (errors.Unauthenticated, "UNAUTHENTICATED"),
    403: (errors.Denied, "PERMISSION_DENIED"),
    404: (errors.NotFound, "NOT_FOUND"),
    408: (errors.TimedOut, "DEADLINE_EXCEEDED"),
    409: (errors.Replayed, "ALREADY_EXISTS"),
    413: (errors.TooLarge, "RESOURCE_EXHAUSTED"),
    415: (errors.UnsupportedType, "INVALID_ARGUMENT"),
    429: (errors.TooFast, "RESOURCE_EXHAUSTED"),
    502: (errors.BadUpstream, "UNAVAILABLE"),
    503: (errors.Unavailable, "UNAVAILABLE"),
}
_REST_PATH = re.compile(r"(/v1)?/(message:(send|stream)$|tasks(/|$)|extendedAgentCard$|card$|\.well-known/)")
_RULE = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_AUDIT_ID = re.compile(r"[\x21-\x7e]{1,256}")
_SMALL = Limits(body=1 << 16)
_MAX_REASON = 1000


def refusal(error: Refused, request: Request | HttpRequest | None) -> HttpReply:
    """Return the refusal of a call. Without a request it is the form that nodes send each other."""
    dialect, call_id = _dialect_of(request)
    # Somebody else's task must look like one that the agent never had.
    disguised = error.rule == "task.not-found" and request is not None
    status = 200 if disguised and dialect in (Dialect.JSONRPC, Dialect.JSONRPC_03) else _status_of(error, dialect)
    headers = {"content-type": "application/a2a+json" if dialect is Dialect.REST else "application/json"}
    if not disguised:
        headers["cache-control"] = "no-store"
    if status in (429, 503):
        headers["retry-after"] = "1"
    body = orjson.dumps(_body(error, dialect, call_id, disguised, _by_grpc(request)))
    if error.agent_ran and dialect is Dialect.JSONRPC_03:
        # Python's 0.3 client drops the body of any other status, and its caller would run the agent again.
        if isinstance(request, Request) and request.streams:
            return HttpReply(200, headers | {"content-type": "text/event-stream"}, refusal_event(error, request))
        status = 200
    return HttpReply(status, headers, body)


def refusal_event(error: Refused, request: Request) -> bytes:
    """Return the event that ends a stream which has already begun."""
    name = b"" if request.dialect is Dialect.JSONRPC_03 else b"event: error\n"
    body = _body(error, *_dialect_of(request), error.rule == "task.not-found", _by_grpc(request))
    return b"%sdata: %s\n\n" % (name, orjson.dumps(body))


def read_refusal(reply: HttpReply) -> Refused | None:
    """Undo `refusal(error, None)`, or return None. It is not signed: trust it as far as the peer that sent it."""
    if reply.status not in _STATUSES or len(reply.body) > _SMALL.body:
        return None
    with suppress(Fault, LookupError, TypeError, ValueError, AttributeError):
        details = parse_json(reply.body, _SMALL)["error"]["data"][0]["metadata"]
        rules = tuple(details["rules"].split(" "))
        reason, audit_id = details.get("reason", "")[:_MAX_REASON], details.get("auditId")
        if all(map(_RULE.fullmatch, (details["rule"], *rules))) and (audit_id is None or _AUDIT_ID.fullmatch(audit_id)):
            part = int(details["part"][:9]) if "part" in details else None
            error = _STATUSES[reply.status][0](
                details["rule"], reason if reason.isprintable() else "", part=part, rules=rules
            )
            error.audit_id, error.agent_ran = audit_id, details.get("agentRan") == "true"
            if isinstance(error, errors.Replayed) and "taskId" in details:
                error.task_id = check(identifier, Scan(_SMALL, 0), details["taskId"])
            return error
    return None


def _body(error: Refused, dialect: Dialect, call_id: Json, disguised: bool, by_grpc: bool) -> Node:
    kind = _kind_of(error, dialect)
    message, details = "Task not found", {}
    if not disguised:
        task_id = error.task_id if isinstance(error, errors.Replayed) else None
        # Some clients show the message alone, so it holds the ids too.
        ids = {"task id": task_id, "audit id": error.audit_id}
        message = f"partseal refused this call: {error}" + "".join(f" [{name} {it}]" for name, it in ids.items() if it)
        facts = {"rule": error.rule, "rules": " ".join(error.rules), "part": error.part, "auditId": error.audit_id}
        facts |= {"reason": error.reason or None, "taskId": task_id, "agentRan": "true" if error.agent_ran else None}
        # Google's ErrorInfo holds strings only.
        details = {name: str(fact) for name, fact in facts.items() if fact is not None}
    info = {
        "@type": ERROR_INFO,
        "reason": kind.reason,
        "domain": DOMAIN,
        "metadata": details,
    }
    flat = {"code": kind.code, "message": message, "data": details or None}
    if by_grpc:
        flat["status"] = _grpc_status(error, kind)
    if dialect is Dialect.JSONRPC:
        return {"error": flat | {"data": [info]}, "id": call_id, "jsonrpc": "2.0"}
    if dialect is Dialect.JSONRPC_03:
        return {"error": flat, "id": call_id, "jsonrpc": "2.0"}
    code = _status_of(error, dialect)
    status = _STATUSES[code][1] if code in _STATUSES else "UNKNOWN"
    body = {"error": {"code": code, "status": status, "message": message, "details": [info]}}
    # Of 0.3's REST clients, Python's reads `type` and JavaScript's reads `code`.
    return body if dialect is Dialect.REST else {**body, **flat, "type": kind.name}


def _status_of(error: Refused, dialect: Dialect) -> int:
    # The REST binding prescribes this status for PushNotificationNotSupportedError.
    return 400 if dialect is Dialect.REST and error.rule == "webhook.not-allowed" else error.status


def _grpc_status(error: Refused, kind: _Kind) -> str:
    if error.rule == "upstream.timeout":
        return "DEADLINE_EXCEEDED"
    # Clients retry UNAVAILABLE, which would not help with these.
    if error.rule in ("reply.too-large", "upstream.unauthorized", "reply.holds-key"):
        return "RESOURCE_EXHAUSTED" if error.rule == "reply.too-large" else "INTERNAL"
    if error.rule in ("webhook.not-allowed", "operation.unsupported", "reply.malformed", "version.unsupported"):
        return CODES[kind.code][1]
    return _STATUSES[error.status][1] if error.status in _STATUSES else "UNKNOWN"


def _by_grpc(request: Request | HttpRequest | None) -> bool:
    if isinstance(request, Request):
        return request.path == PATHS[GRPC]
    return request is not None and request.headers.get("content-type") == GRPC_TYPE


def _kind_of(error: Refused, dialect: Dialect) -> _Kind:
    # The caller's request was sound if it is the reply that was refused.
    if error.rule in _BY_RULE and (error.status >= 500 or not error.agent_ran):
        return _BY_RULE[error.rule]
    if error.rule in ("request.malformed", AMBIGUOUS, "field.unknown"):
        # A fault's reason begins with its place. In REST, all of the body and the query are parameters.
        in_params = error.reason.startswith("params") or dialect in (Dialect.REST, Dialect.REST_03)
        return _BAD_PARAMS if in_params else _INVALID
    return _INTERNAL if error.status >= 500 else _INVALID


def _dialect_of(request: Request | HttpRequest | None) -> tuple[Dialect, Json]:
    if request is None:
        return Dialect.JSONRPC, None
    if isinstance(request, Request):
        return (Dialect.REST, None) if request.envelope else (request.dialect, request.rpc_id)
    if _by_grpc(request):
        return Dialect.JSONRPC, None
    new = request.headers.get("a2a-version", "").startswith("1")
    if found := _REST_PATH.search(request.target[:2048].partition("?")[0]):
        return Dialect.REST_03 if found[1] and not new else Dialect.REST, None
    dialect, call_id = Dialect.JSONRPC if new else Dialect.JSONRPC_03, None
    # A refused caller may be a stranger, for whom no large body is parsed.
    if len(request.body) <= _SMALL.body:
        with suppress(Fault, LookupError, TypeError):
            tree = parse_json(request.body, _SMALL)
            call_id = rpc_id(tree["id"], Scan(_SMALL, 0))
            dialect = METHODS[tree["method"]][0].dialect
    return dialect, call_id
