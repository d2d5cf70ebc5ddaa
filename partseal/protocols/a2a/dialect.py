"""What the four dialects have in common, and the form in which each describes itself."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from partseal.model.part import Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.slots import Node, Place


class Dialect(StrEnum):
    JSONRPC = "1.0-jsonrpc"
    REST = "1.0-rest"
    JSONRPC_03 = "0.3-jsonrpc"
    REST_03 = "0.3-rest"


class Operation(StrEnum):
    SEND = "send"
    STREAM = "stream"
    GET_TASK = "get-task"
    LIST_TASKS = "list-tasks"
    CANCEL_TASK = "cancel-task"
    SUBSCRIBE = "subscribe"
    PUSH_CREATE = "push-create"
    PUSH_GET = "push-get"
    PUSH_LIST = "push-list"
    PUSH_DELETE = "push-delete"
    EXTENDED_CARD = "extended-card"
    CARD = "card"


class Grammar(NamedTuple):
    dialect: Dialect
    jsonrpc: bool
    major: str  # of the A2A-Version header that goes with it
    requests: Mapping[Operation, s.Rule]
    results: Mapping[Operation, s.Rule]  # for a streaming operation, of one event
    write_part: Callable[[Part], Node]
    wrap: Callable[[str, Node], Node]  # makes a result of a "message" or an "artifactUpdate"
    parts_key: str = "parts"  # in a message
    agent_role: str = "ROLE_AGENT"


STREAMING = frozenset({Operation.STREAM, Operation.SUBSCRIBE})
CARDS = frozenset({Operation.CARD, Operation.EXTENDED_CARD})
SETTLED = frozenset(
    spelling
    for state in ("completed", "failed", "canceled", "cancelled", "rejected", "input-required", "auth-required")
    for spelling in (state, "TASK_STATE_" + state.upper().replace("-", "_"))
)

ROLE = s.choice("ROLE_UNSPECIFIED", "ROLE_USER", "ROLE_AGENT", numbered=True)
MESSAGE_FIELDS = {
    "messageId": s.identifier,
    "contextId": s.identifier,
    "taskId": s.identifier,
    "metadata": s.metadata,
    "extensions": s.extensions,
    "referenceTaskIds": s.identifiers,
}
WEBHOOK_FIELDS = {"id": s.identifier, "url": s.token, "token": s.token}

# The fields that the gateway acts on. Where a dialect does not define one, it must not reach an agent that would.
CALL_NAMES = (
    *("id", "taskId", "contextId", "messageId", "referenceTaskIds", "name", "parent", "pageToken"),
    *("message", "request", "msg", "configuration", "config", "url", "jsonrpc", "method", "params", "result", "error"),
    *("access_token", "httpMethod", "$httpMethod", "x-http-method-override"),
)
_ANSWER_NAMES = (
    *("id", "taskId", "messageId", "status", "message", "msg", "history", "artifact", "artifacts", "append"),
    *("lastChunk", "task", "tasks", "statusUpdate", "artifactUpdate", "result"),
)
_MESSAGE_NAMES = (*_ANSWER_NAMES, "artifactId", "configuration")
_NOT_IN_ERRORS = ("error", "result", "task", "tasks", "statusUpdate", "artifactUpdate", "artifact", "artifacts")


def call_shape(fields: Mapping[str, s.Rule], **options: Any) -> s.Rule:
    """Return the rule for a call's parameters."""
    return s.shape(fields, foreign=CALL_NAMES, **options)


def message_shape(fields: Mapping[str, s.Rule], required: tuple[str, ...]) -> s.Rule:
    fields = {**MESSAGE_FIELDS, "kind": s.redundant("message"), **fields}
    return s.shape(fields, required=required, foreign=_MESSAGE_NAMES)


def closed(fields: Mapping[str, s.Rule], **options: Any) -> s.Rule:
    """Return the rule for an object that has no room for unknown fields.

    A part travels sealed, as its content and description alone. A webhook is replaced by the gateway's own. A list is
    cut down to the caller's own entries, and an unknown field beside them could tell of the others.
    """
    return s.shape(fields, unknown="refused", **options)


NOTHING = call_shape({})
# What stands beside a JSON-RPC result or error.
BESIDE_ANSWER = s.shape({}, foreign=(*_ANSWER_NAMES, "error", "jsonrpc", "method", "params"))
RPC_ERROR = s.shape(
    {"code": s.integer, "message": s.text, "data": s.free(s.anything)}, required=["code"], foreign=_NOT_IN_ERRORS
)
# Google's error model under `error`, and beside it the flat forms of 0.3 servers and of RFC 9457.
REST_ERROR = s.shape(
    {
        "error": s.shape(
            {"code": s.integer, "status": s.identifier, "message": s.text, "details": s.free(s.anything)},
            required=["code"],
        ),
        "code": s.integer,
        "status": s.integer,
        "type": s.identifier,
        "message": s.text,
        "title": s.text,
        "detail": s.free(s.anything),
        "data": s.free(s.anything),
    },
    foreign=_NOT_IN_ERRORS,
)


def task_state(cancelled: str, other_spelling: str) -> s.Rule:
    words = f"UNSPECIFIED SUBMITTED WORKING COMPLETED FAILED {cancelled} INPUT_REQUIRED REJECTED AUTH_REQUIRED".split()
    # The JavaScript SDK writes UNRECOGNIZED for a state that was left out.
    aliases = {f"TASK_STATE_{other_spelling}": f"TASK_STATE_{cancelled}", "UNRECOGNIZED": "TASK_STATE_UNSPECIFIED"}
    return s.choice(*(f"TASK_STATE_{word}" for word in words), numbered=True, aliases=aliases)


def task_shapes(
    read_part: s.PartReader,
    message: Callable[[Place], s.Rule],
    state: s.Rule,
    more: Callable[[str], dict[str, s.Rule]] = lambda kind: {"kind": s.redundant(kind)},
) -> dict[str, s.Rule]:
    """Return the rules for the four things that an agent answers with. `more` gives a dialect's own fields."""
    status = s.shape(
        {"state": state, "message": message("status"), "timestamp": s.timestamp},
        aliases={"update": "message"},
        foreign=["msg"],
    )
    artifact = s.shape(
        {
            "artifactId": s.identifier,
            "name": s.text,
            "description": s.text,
            "parts": s.parts(read_part, "artifact"),
            "metadata": s.metadata,
            "extensions": s.extensions,
        },
        foreign=["messageId"],
    )
    context = {"contextId": s.identifier, "metadata": s.metadata}
    lists = {"artifacts": s.list_of(artifact), "history": s.list_of(message("history"))}
    chunk = {"artifact": artifact, "append": s.boolean, "lastChunk": s.boolean}
    task = {"id": s.identifier, "status": status, **context, **lists, **more("task")}
    status_update = {"taskId": s.identifier, "status": status, "final": s.boolean, **context, **more("status-update")}
    artifact_update = {"taskId": s.identifier, **chunk, **context, **more("artifact-update")}
    return {
        "task": s.owning(s.shape(task, required=["id", "status"], foreign=_ANSWER_NAMES)),
        "message": s.owning(message("message")),
        "statusUpdate": s.owning(s.shape(status_update, required=["taskId", "status"], foreign=_ANSWER_NAMES)),
        "artifactUpdate": s.owning(s.shape(artifact_update, required=["taskId", "artifact"], foreign=_ANSWER_NAMES)),
    }


def configuration(webhook_key: str, webhook: s.Rule, waiting_key: str) -> s.Rule:
    """The settings of a send. Each dialect has its own name for the webhook, and for whether the call waits."""
    fields = {"acceptedOutputModes": s.identifiers, "historyLength": s.integer, waiting_key: s.boolean}
    return call_shape({**fields, webhook_key: webhook})


def either(answers: Mapping[str, s.Rule], *names: str) -> s.Rule:
    """Protobuf's way to give one of several answers: an object with one member."""
    fields, aliases = {name: answers[name] for name in names}, {"msg": "message"}
    return s.shape(fields, one_of=names, aliases=aliases, foreign=(*_ANSWER_NAMES, "error"))
