"""Write a test's A2A 1.0 documents in any dialect, and read the texts back out of what comes."""

import json

from partseal.protocols.a2a.document import Dialect
from tests.support.a2a import as_bytes, result, send

IDS = {"taskId": "t", "contextId": "c"}
_KINDS = {"task": "task", "message": "message", "statusUpdate": "status-update", "artifactUpdate": "artifact-update"}
_FREE = ("metadata", "data")


def said(*parts, name="s", role="ROLE_AGENT", **fields):
    return {"messageId": name, "role": role, "parts": [*parts], **fields}


def status(message=None, state="WORKING"):
    return {"state": f"TASK_STATE_{state}", **({"message": message} if message else {})}


def whole_task(*parts, message=None, state="COMPLETED", artifact=(), **fields):
    artifacts = {"artifacts": [{"artifactId": "a", "parts": [*parts], **dict(artifact)}]} if parts else {}
    return {"task": {"id": "t", "contextId": "c", "status": status(message, state), **artifacts, **fields}}


def update(message=None, state="WORKING", **fields):
    return {"statusUpdate": {**IDS, "status": status(message, state), **fields}}


def chunk(*parts, artifact=(), **flags):
    return {"artifactUpdate": {**IDS, "artifact": {"artifactId": "a", "parts": [*parts], **dict(artifact)}, **flags}}


def tokens(*texts):
    return [said({"text": each}, name=f"s{number}") for number, each in enumerate(texts)]


def chunks(*texts):
    return [chunk({"text": each}, append=bool(number)) for number, each in enumerate(texts)]


BEGUN, DONE = whole_task(state="SUBMITTED"), update(state="COMPLETED")


def call_in(dialect, *parts, stream=False, **fields):
    return send(*(_part(dialect, each) for each in parts), dialect=dialect, stream=stream, **fields)


def answer_in(dialect, answer, *, pushed=False):
    """Return the body of a reply, an event or a notification. `answer` is a 1.0 result, or {"error": its text}."""
    jsonrpc = dialect in (Dialect.JSONRPC, Dialect.JSONRPC_03) and not pushed
    if "error" in answer:
        error = {"code": -32603 if jsonrpc else 500, "message": answer["error"]}
        return as_bytes({"jsonrpc": "2.0", "id": 7, "error": error} if jsonrpc else {"error": error})
    answer = _respelt(dialect, answer)
    if dialect is Dialect.JSONRPC_03:
        ((kind, fields),) = answer.items()
        answer = {"kind": _KINDS[kind], **fields}
    return as_bytes(result(answer) if jsonrpc else answer)


def bodies_of(stream):
    return [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data:")]


def texts_in(value):
    """Return the text parts, a task's history before its status."""
    if isinstance(value, dict):
        if isinstance(value.get("text"), str):
            return [value["text"]]
        value = [value[key] for key in sorted(value) if key not in _FREE]
    return [text for each in value for text in texts_in(each)] if isinstance(value, list) else []


def _respelt(dialect, node):
    if isinstance(node, list):
        return [_respelt(dialect, each) for each in node]
    if not isinstance(node, dict):
        return node
    spelt = {}
    for key, value in node.items():
        if key == "parts":
            name = "content" if dialect is Dialect.REST_03 and "messageId" in node else key
            spelt[name] = [_part(dialect, each) for each in value]
        elif key in ("role", "state") and dialect is Dialect.JSONRPC_03:
            spelt[key] = value.rpartition("_")[2].lower()
        else:
            spelt[key] = value if key in _FREE else _respelt(dialect, value)
    return spelt


def _part(dialect, part):
    """Only text and data parts are respelt."""
    if dialect is Dialect.JSONRPC_03:
        return {"kind": "text" if "text" in part else "data", **part}
    return part | {"data": {"data": part["data"]}} if dialect is Dialect.REST_03 and "data" in part else part
