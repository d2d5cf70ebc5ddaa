"""An A2A error in its two forms: JSON-RPC's, with a code, and Google's, which REST and gRPC share.

Where the code does not imply the gRPC status, a JSON-RPC error names that under `status`, so no translation loses it.
"""

from typing import NamedTuple

from partseal.model.part import Json
from partseal.protocols.a2a.slots import Node

ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"
DOMAIN = "a2a-protocol.org"

# gRPC's statuses from 1 upwards, each with its HTTP status.
STATUSES = {
    "CANCELLED": 499,
    "UNKNOWN": 500,
    "INVALID_ARGUMENT": 400,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "FAILED_PRECONDITION": 400,
    "ABORTED": 409,
    "OUT_OF_RANGE": 400,
    "UNIMPLEMENTED": 501,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DATA_LOSS": 500,
    "UNAUTHENTICATED": 401,
}
# For each JSON-RPC code, the reason and the status that the specification gives it.
CODES = {
    -32001: ("TASK_NOT_FOUND", "NOT_FOUND"),
    -32002: ("TASK_NOT_CANCELABLE", "FAILED_PRECONDITION"),
    -32003: ("PUSH_NOTIFICATION_NOT_SUPPORTED", "FAILED_PRECONDITION"),
    -32004: ("UNSUPPORTED_OPERATION", "FAILED_PRECONDITION"),
    -32005: ("CONTENT_TYPE_NOT_SUPPORTED", "INVALID_ARGUMENT"),
    -32006: ("INVALID_AGENT_RESPONSE", "INTERNAL"),
    -32007: ("EXTENDED_AGENT_CARD_NOT_CONFIGURED", "FAILED_PRECONDITION"),
    -32008: ("EXTENSION_SUPPORT_REQUIRED", "FAILED_PRECONDITION"),
    -32009: ("VERSION_NOT_SUPPORTED", "FAILED_PRECONDITION"),
    -32600: ("INVALID_REQUEST", "INVALID_ARGUMENT"),
    -32601: ("METHOD_NOT_FOUND", "UNIMPLEMENTED"),
    -32602: ("INVALID_PARAMS", "INVALID_ARGUMENT"),
    -32603: ("INTERNAL_ERROR", "INTERNAL"),
    -32700: ("INVALID_REQUEST", "INVALID_ARGUMENT"),
}

_INTERNAL = -32603
_BY_REASON = {reason: code for code, (reason, _) in reversed(CODES.items())}
_BY_STATUS = {"INVALID_ARGUMENT": -32602, "NOT_FOUND": -32001, "UNIMPLEMENTED": -32004}
_BY_HTTP = {**{http: name for name, http in reversed(STATUSES.items())}, 405: "UNIMPLEMENTED", 500: "INTERNAL"}


class Status(NamedTuple):
    name: str
    message: str
    details: tuple[Node, ...] = ()  # each with its "@type"

    @property
    def number(self) -> int:
        return [*STATUSES].index(self.name) + 1

    def as_jsonrpc(self) -> Node:
        reasons = (str(each.get("reason")) for each in self.details if _is_a2a_info(each))
        code = _BY_REASON.get(next(reasons, "")) or _BY_STATUS.get(self.name, _INTERNAL)
        error: Node = {"code": code, "message": self.message, "data": [*self.details]}
        return error if CODES[code][1] == self.name else error | {"status": self.name}

    def as_rest(self) -> Node:
        return {"code": STATUSES[self.name], "status": self.name, "message": self.message, "details": [*self.details]}


def of_jsonrpc(error: Node, http_status: int = 200) -> Status:
    code, data = error.get("code"), error.get("data")
    reason, name = CODES.get(code if type(code) is int else 0, (None, "UNKNOWN"))
    if code == _INTERNAL or reason is None:
        name = _BY_HTTP.get(http_status, name)
    details = _details(data)
    # An error that came as a bare gRPC status stays one.
    if reason and not _named(error, "") and not any(map(_is_a2a_info, details)):
        facts = data if type(data) is dict else {}
        details = ({"@type": ERROR_INFO, "reason": reason, "domain": DOMAIN, "metadata": facts}, *details)
    return Status(_named(error, name), _text(error), details)


def of_rest(error: Node, http_status: int) -> Status:
    return Status(_named(error, _BY_HTTP.get(http_status, "UNKNOWN")), _text(error), _details(error.get("details")))


def _named(error: Node, otherwise: str) -> str:
    name = error.get("status")
    return name if type(name) is str and name in STATUSES else otherwise


def _text(error: Node) -> str:
    message = error.get("message")
    return message if type(message) is str else ""


def _details(data: Json) -> tuple[Node, ...]:
    return tuple(each for each in data if type(each) is dict and "@type" in each) if type(data) is list else ()


def _is_a2a_info(detail: Node) -> bool:
    return detail["@type"] == ERROR_INFO and detail.get("domain") == DOMAIN
