"""A2A 0.3 over JSON-RPC, where objects say what they are in `kind`."""

from partseal.model.part import Json, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.dialect import (
    NOTHING,
    WEBHOOK_FIELDS,
    Dialect,
    Grammar,
    Operation,
    call_shape,
    closed,
    configuration,
    message_shape,
    task_shapes,
)
from partseal.protocols.a2a.slots import Node, Place
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.values import decode_base64, encode_base64

METHODS = {
    "message/send": Operation.SEND,
    "message/stream": Operation.STREAM,
    "tasks/get": Operation.GET_TASK,
    "tasks/cancel": Operation.CANCEL_TASK,
    "tasks/resubscribe": Operation.SUBSCRIBE,
    "tasks/pushNotificationConfig/set": Operation.PUSH_CREATE,
    "tasks/pushNotificationConfig/get": Operation.PUSH_GET,
    "tasks/pushNotificationConfig/list": Operation.PUSH_LIST,
    "tasks/pushNotificationConfig/delete": Operation.PUSH_DELETE,
    "agent/getAuthenticatedExtendedCard": Operation.EXTENDED_CARD,
}
WEBHOOK = s.webhook(
    closed(
        {
            **WEBHOOK_FIELDS,
            "authentication": closed({"schemes": s.list_of(s.token, s.MAX_NAMES), "credentials": s.token}),
        },
        required=["url"],
    )
)

# Each answer's `kind`, its name in the other dialects, and a field that gives it away when `kind` is left out.
_KINDS = (
    ("message", "message", "messageId"),
    ("task", "task", "id"),
    ("artifact-update", "artifactUpdate", "artifact"),
    ("status-update", "statusUpdate", "status"),
)
_FILE = closed(
    {"bytes": s.string, "uri": s.string, "mimeType": s.media_type, "name": s.string},
    one_of=("bytes", "uri"),
    foreign=["fileWithBytes", "fileWithUri"],
)
_PART = closed(
    {
        "kind": s.choice("text", "file", "data"),
        "type": s.part_kind,
        "text": s.string,
        "file": _FILE,
        "data": s.struct,
        "mimeType": s.media_type,  # not A2A's, but OpenClaw states a data part's type in it
        "metadata": s.struct,
    },
    one_of=("text", "file", "data"),
    foreign=["raw", "url"],
)


def data_object(part: Part) -> tuple[Node, Node | None]:
    """Return a data part's content and metadata. 0.3 carries objects only, so other values are wrapped as SDKs do."""
    if type(part.content) is dict:
        return part.content, part.metadata
    return {"value": part.content}, {**(part.metadata or {}), "data_part_compat": True}


def file_object(part: Part, key: str, content: str) -> Node:
    described = {"mimeType": part.media_type, "name": part.filename}
    return {key: content} | {name: value for name, value in described.items() if value}


def _read_part(scan: s.Scan, node: Json) -> Part:
    s.check(_PART, scan, node)
    kind = "text" if "text" in node else "data" if "data" in node else "file"
    if node.setdefault("kind", kind) != kind:
        raise Fault(f"says otherwise, but the part holds {kind}", "kind", rule=AMBIGUOUS)
    if kind != "file":
        return Part("text" if kind == "text" else "data", node[kind], node.get("mimeType"), None, node.get("metadata"))
    file = node["file"]
    if "mimeType" in node and node["mimeType"] != file.get("mimeType"):
        raise Fault("differs from the file's own", "mimeType", rule=AMBIGUOUS)
    described = file.get("mimeType"), file.get("name") or None, node.get("metadata")
    if "uri" in file:
        return Part("url", file["uri"], *described)
    try:
        content, file["bytes"] = decode_base64(file["bytes"], url_safe=False)
    except Fault as fault:
        raise fault.within("bytes").within("file") from None
    return Part("raw", content, *described)


def _write_part(part: Part) -> Node:
    node: Node
    metadata = part.metadata
    if part.kind == "text":
        node = {"kind": "text", "text": part.content}
    elif part.kind == "data":
        content, metadata = data_object(part)
        node = {"kind": "data", "data": content}
    elif part.kind == "url":
        node = {"kind": "file", "file": file_object(part, "uri", part.content)}
    else:
        node = {"kind": "file", "file": file_object(part, "bytes", encode_base64(part.content))}
    if part.media_type and "file" not in node:
        node["mimeType"] = part.media_type
    return node if metadata is None else node | {"metadata": metadata}


def _message(place: Place, required: tuple[str, ...] = ("messageId",)) -> s.Rule:
    own = {"kind": s.choice("message"), "role": s.choice("user", "agent"), "parts": s.parts(_read_part, place)}
    return message_shape(own, required)


def _by_kind(*kinds: str) -> s.Rule:
    def rule(scan: s.Scan, value: Json, node: Node, key: str) -> Json:
        if type(value) is dict:
            for kind, name, field in _KINDS:
                if kind in kinds and (value["kind"] == kind if "kind" in value else field in value):
                    return _ANSWERS[name](scan, value, node, key)
        raise Fault(f"expected an object whose kind is {' or '.join(kinds)}")

    return rule


def _wrap(name: str, node: Node) -> Node:
    return {"kind": next(kind for kind, other_name, _ in _KINDS if other_name == name), **node}


def _about_task(**fields: s.Rule) -> s.Rule:
    return call_shape({"id": s.identifier, "metadata": s.metadata, **fields})


_STATE = s.choice(
    "submitted", "working", "input-required", "completed", "canceled", "failed", "rejected", "auth-required", "unknown"
)
_ANSWERS = task_shapes(_read_part, _message, _STATE, lambda kind: {"kind": s.choice(kind)})
_EVENT = _by_kind(*(kind for kind, _, _ in _KINDS))
_TASK_WEBHOOK = closed(
    {"taskId": s.identifier, "pushNotificationConfig": WEBHOOK}, required=["taskId", "pushNotificationConfig"]
)
_CONFIGURATION = configuration("pushNotificationConfig", WEBHOOK, "blocking")
_SEND = call_shape(
    {"message": _message("message", ("messageId", "parts")), "configuration": _CONFIGURATION, "metadata": s.metadata},
    required=["message"],
)

_REQUESTS = {
    Operation.SEND: _SEND,
    Operation.STREAM: _SEND,
    Operation.GET_TASK: _about_task(historyLength=s.integer),
    Operation.CANCEL_TASK: _about_task(),
    Operation.SUBSCRIBE: _about_task(),
    Operation.PUSH_CREATE: _TASK_WEBHOOK,
    Operation.PUSH_GET: _about_task(pushNotificationConfigId=s.identifier),
    Operation.PUSH_LIST: _about_task(),
    Operation.PUSH_DELETE: _about_task(pushNotificationConfigId=s.identifier),
    Operation.EXTENDED_CARD: NOTHING,
}
_RESULTS = {
    Operation.SEND: _by_kind("task", "message"),
    Operation.STREAM: _EVENT,
    Operation.SUBSCRIBE: _EVENT,
    Operation.GET_TASK: _ANSWERS["task"],
    Operation.CANCEL_TASK: _ANSWERS["task"],
    Operation.PUSH_CREATE: _TASK_WEBHOOK,
    Operation.PUSH_GET: _TASK_WEBHOOK,
    Operation.PUSH_LIST: s.list_of(_TASK_WEBHOOK),
    Operation.PUSH_DELETE: NOTHING,
}

GRAMMAR = Grammar(Dialect.JSONRPC_03, True, "0", _REQUESTS, _RESULTS, _write_part, _wrap, agent_role="agent")
