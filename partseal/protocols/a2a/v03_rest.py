"""A2A 0.3 over REST: protobuf's JSON, where a message's parts are its `content`."""

from partseal.model.part import Json, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.dialect import (
    NOTHING,
    ROLE,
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
from partseal.protocols.a2a.v03_jsonrpc import WEBHOOK, data_object, file_object
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.values import decode_base64, encode_base64

_FILE = closed(
    {"fileWithBytes": s.string, "fileWithUri": s.string, "mimeType": s.media_type, "name": s.string},
    one_of=("fileWithBytes", "fileWithUri"),
    foreign=["bytes", "uri"],
)
_PART = closed(
    {"text": s.string, "file": _FILE, "data": s.struct, "metadata": s.struct, "kind": s.part_kind, "type": s.part_kind},
    one_of=("text", "file", "data"),
    foreign=["raw", "url"],
)


def _read_part(scan: s.Scan, node: Json) -> Part:
    s.check(_PART, scan, node)
    if "text" in node:
        return Part("text", node["text"], None, None, node.get("metadata"))
    if "data" in node:
        content = node["data"].get("data", {})
        if type(content) is not dict or node["data"].keys() - {"data"}:
            raise Fault('in this dialect the object goes inside a second "data"', "data", rule=AMBIGUOUS)
        return Part("data", content, None, None, node.get("metadata"))
    file = node["file"]
    described = file.get("mimeType"), file.get("name") or None, node.get("metadata")
    if "fileWithUri" in file:
        return Part("url", file["fileWithUri"], *described)
    try:
        # Whether it is in base64 a second time is told for the whole document, in `files_03`.
        return Part("raw", decode_base64(file["fileWithBytes"], url_safe=True)[0], *described)
    except Fault as fault:
        raise fault.within("fileWithBytes").within("file") from None


def _write_part(part: Part) -> Node:
    node: Node
    metadata = part.metadata
    if part.kind == "text":
        node = {"text": part.content}
    elif part.kind == "data":
        content, metadata = data_object(part)
        node = {"data": {"data": content}}
    elif part.kind == "url":
        node = {"file": file_object(part, "fileWithUri", part.content)}
    else:
        node = {"file": file_object(part, "fileWithBytes", encode_base64(part.content))}
    return node if metadata is None else node | {"metadata": metadata}


def _message(place: Place, required: tuple[str, ...] = ("messageId",)) -> s.Rule:
    return message_shape({"role": ROLE, "content": s.parts(_read_part, place)}, required)


_ANSWERS = task_shapes(_read_part, _message, task_state("CANCELLED", "CANCELED"))
_NAMED_WEBHOOK_FIELDS = {"name": s.opaque, "pushNotificationConfig": WEBHOOK}
_NAMED_WEBHOOK = closed(_NAMED_WEBHOOK_FIELDS, required=["pushNotificationConfig"])
_CONFIGURATION = configuration("pushNotification", WEBHOOK, "blocking")
_SEND = call_shape(
    {"message": _message("message", ("messageId", "content")), "configuration": _CONFIGURATION, "metadata": s.metadata},
    required=["message"],
    aliases={"request": "message"},
)

_REQUESTS = {
    Operation.SEND: _SEND,
    Operation.STREAM: _SEND,
    Operation.GET_TASK: call_shape({"historyLength": s.integer}),
    Operation.CANCEL_TASK: call_shape({"name": s.opaque}),
    Operation.SUBSCRIBE: call_shape({"name": s.opaque}),
    # The Python SDK sends the whole request, and the JavaScript SDK only its `config`.
    Operation.PUSH_CREATE: closed(
        {"parent": s.opaque, "configId": s.identifier, "config": _NAMED_WEBHOOK, **_NAMED_WEBHOOK_FIELDS},
        one_of=("config", "pushNotificationConfig"),
    ),
    Operation.PUSH_GET: NOTHING,
    Operation.PUSH_LIST: call_shape({"pageSize": s.integer, "pageToken": s.opaque}),
    Operation.PUSH_DELETE: NOTHING,
    Operation.EXTENDED_CARD: NOTHING,
    Operation.CARD: NOTHING,
}
_RESULTS = {
    Operation.SEND: either(_ANSWERS, "task", "message"),
    Operation.STREAM: either(_ANSWERS, *_ANSWERS),
    Operation.SUBSCRIBE: either(_ANSWERS, *_ANSWERS),
    Operation.GET_TASK: _ANSWERS["task"],
    Operation.CANCEL_TASK: _ANSWERS["task"],
    Operation.PUSH_CREATE: _NAMED_WEBHOOK,
    Operation.PUSH_GET: _NAMED_WEBHOOK,
    Operation.PUSH_LIST: closed({"configs": s.list_of(_NAMED_WEBHOOK), "nextPageToken": s.opaque}),
    Operation.PUSH_DELETE: NOTHING,
}

GRAMMAR = Grammar(
    Dialect.REST_03, False, "0", _REQUESTS, _RESULTS, _write_part, lambda name, node: {name: node}, parts_key="content"
)
