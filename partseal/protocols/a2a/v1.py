"""A2A 1.0. Its JSON-RPC and REST bindings carry the same objects."""

from partseal.model.part import Json, Kind, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.dialect import (
    NOTHING,
    ROLE,
    WEBHOOK_FIELDS,
    Dialect,
    Grammar,
    Operation,
    call_shape,
    closed,
    configuration,
    either,
    message_shape,
    task_shapes,
    task_state,
)
from partseal.protocols.a2a.slots import Node, Place
from partseal.protocols.faults import Fault
from partseal.protocols.values import decode_base64, encode_base64

METHODS = {
    "SendMessage": Operation.SEND,
    "SendStreamingMessage": Operation.STREAM,
    "GetTask": Operation.GET_TASK,
    "ListTasks": Operation.LIST_TASKS,
    "CancelTask": Operation.CANCEL_TASK,
    "SubscribeToTask": Operation.SUBSCRIBE,
    "CreateTaskPushNotificationConfig": Operation.PUSH_CREATE,
    "GetTaskPushNotificationConfig": Operation.PUSH_GET,
    "ListTaskPushNotificationConfigs": Operation.PUSH_LIST,
    "DeleteTaskPushNotificationConfig": Operation.PUSH_DELETE,
    "GetExtendedAgentCard": Operation.EXTENDED_CARD,
}

_PART = closed(
    {
        "text": s.string,
        "raw": s.string,
        "url": s.string,
        "data": s.anything,
        "mediaType": s.media_type,
        "filename": s.string,
        "metadata": s.struct,
        "kind": s.part_kind,
        "type": s.part_kind,
    },
    one_of=("text", "raw", "url", "data"),
    aliases={"mimeType": "mediaType", "mime_type": "mediaType"},
    foreign=["file"],
    nullable="data",
)


def _read_part(scan: s.Scan, node: Json) -> Part:
    _PART(scan, node, node, "")
    kind: Kind = "text" if "text" in node else "raw" if "raw" in node else "data" if "data" in node else "url"
    content = node[kind]
    if kind == "raw":
        try:
            content, node["raw"] = decode_base64(content, url_safe=True)
        except Fault as fault:
            raise fault.within("raw") from None
    return Part(kind, content, node.get("mediaType"), node.get("filename") or None, node.get("metadata"))


def _write_part(part: Part) -> Node:
    node: Node = {part.kind: encode_base64(part.content) if part.kind == "raw" else part.content}
    if part.media_type:
        node["mediaType"] = part.media_type
    if part.filename:
        node["filename"] = part.filename
    if part.metadata is not None:
        node["metadata"] = part.metadata
    return node


def _message(place: Place, required: tuple[str, ...] = ("messageId",)) -> s.Rule:
    return message_shape({"role": ROLE, "parts": s.parts(_read_part, place)}, required)


def _params(*required: str, **fields: s.Rule) -> s.Rule:
    return call_shape({"tenant": s.identifier, **fields}, required=required)


_STATE = task_state("CANCELED", "CANCELLED")
_ANSWERS = task_shapes(_read_part, _message, _STATE)
_AUTHENTICATION = closed({"scheme": s.token, "credentials": s.token})
_WEBHOOK_FIELDS = {"tenant": s.identifier, "taskId": s.identifier, "authentication": _AUTHENTICATION, **WEBHOOK_FIELDS}
_WEBHOOK = s.webhook(closed(_WEBHOOK_FIELDS, required=["url"]))
_CONFIGURATION = configuration("taskPushNotificationConfig", _WEBHOOK, "returnImmediately")
_SEND = _params(
    "message", message=_message("message", ("messageId", "parts")), configuration=_CONFIGURATION, metadata=s.metadata
)
_ONE_WEBHOOK = _params(taskId=s.identifier, id=s.identifier)

_REQUESTS = {
    Operation.SEND: _SEND,
    Operation.STREAM: _SEND,
    Operation.GET_TASK: _params(id=s.identifier, historyLength=s.integer),
    Operation.LIST_TASKS: _params(
        contextId=s.identifier,
        status=_STATE,
        pageSize=s.integer,
        pageToken=s.opaque,
        historyLength=s.integer,
        statusTimestampAfter=s.timestamp,
        includeArtifacts=s.boolean,
    ),
    Operation.CANCEL_TASK: _params(id=s.identifier, metadata=s.metadata),
    Operation.SUBSCRIBE: _params(id=s.identifier),
    Operation.PUSH_CREATE: _WEBHOOK,
    Operation.PUSH_GET: _ONE_WEBHOOK,
    Operation.PUSH_LIST: _params(taskId=s.identifier, pageSize=s.integer, pageToken=s.opaque),
    Operation.PUSH_DELETE: _ONE_WEBHOOK,
    Operation.EXTENDED_CARD: _params(),
    Operation.CARD: NOTHING,
}
_RESULTS = {
    Operation.SEND: either(_ANSWERS, "task", "message"),
    Operation.STREAM: either(_ANSWERS, *_ANSWERS),
    Operation.SUBSCRIBE: either(_ANSWERS, *_ANSWERS),
    Operation.GET_TASK: _ANSWERS["task"],
    Operation.CANCEL_TASK: _ANSWERS["task"],
    Operation.LIST_TASKS: closed(
        {"tasks": s.list_of(_ANSWERS["task"]), "nextPageToken": s.opaque, "pageSize": s.integer, "totalSize": s.integer}
    ),
    Operation.PUSH_CREATE: _WEBHOOK,
    Operation.PUSH_GET: _WEBHOOK,
    Operation.PUSH_LIST: closed({"configs": s.list_of(_WEBHOOK), "nextPageToken": s.opaque}),
    Operation.PUSH_DELETE: NOTHING,
}

JSONRPC = Grammar(Dialect.JSONRPC, True, "1", _REQUESTS, _RESULTS, _write_part, lambda name, node: {name: node})
REST = JSONRPC._replace(dialect=Dialect.REST, jsonrpc=False)
