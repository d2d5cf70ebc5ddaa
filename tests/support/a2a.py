"""Small A2A calls and replies, in every dialect."""

import base64
import json

from partseal.core.packets import Outline
from partseal.model.part import Part, notice
from partseal.node.packets import with_outline
from partseal.protocols.a2a.decoding import decode_reply, decode_request, new_send
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.items import cut, fill
from partseal.protocols.messages import HttpReply, HttpRequest, Limits

LIMITS = Limits()
JSON = {"content-type": "application/json"}
SECRET = "123-45-6789"


def b64(data):
    return base64.b64encode(data).decode()


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def post(body, target="/", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return HttpRequest("POST", target, JSON | named, as_bytes(body))


def rpc(method, params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def send(*parts, dialect=Dialect.JSONRPC, stream=False, **fields):
    """Return the HTTP request that sends these parts, which are already spelt for the dialect."""
    key = "content" if dialect is Dialect.REST_03 else "parts"
    role = "user" if dialect is Dialect.JSONRPC_03 else "ROLE_USER"
    params = {"message": {"messageId": "m", "role": role, key: list(parts) or [{"text": "hi"}], **fields}}
    verb = "stream" if stream else "send"
    if dialect is Dialect.JSONRPC:
        return post(rpc("SendStreamingMessage" if stream else "SendMessage", params), a2a_version="1.0")
    if dialect is Dialect.JSONRPC_03:
        return post(rpc(f"message/{verb}", params))
    if dialect is Dialect.REST:
        return post(params, f"/rest/message:{verb}", a2a_version="1.0")
    return post(params, f"/rest/v1/message:{verb}")


def skeleton_of(message_id, parts=1):
    """Return the skeleton of a packet that sends so many parts."""
    skeleton, _ = cut(new_send(message_id, [Part("text", "")] * parts, {}), None)
    return with_outline(Outline("a2a", "send", parts), skeleton.to_bytes())


def decoded(request, limits=LIMITS):
    return decode_request(request, limits)


def forwarded(request):
    """Return the body that the agent would get."""
    return json.loads(decoded(request).encode().body)


def answered(body, request=None, status=200, limits=LIMITS, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return decode_reply(decoded(request or send()), HttpReply(status, JSON | named, as_bytes(body)), limits)


def through_the_items(document, change=lambda value: value):
    """Cut a document's items out and put them back, with `change` of each aside. None stands for a notice."""
    skeleton, items = cut(document, None)
    changed = [item.part.content if item.role != "aside" else change(item.part.content) for item in items]
    parts = [
        item.part if item.role != "aside" else notice("a.rule") if value is None else Part("data", value)
        for item, value in zip(items, changed, strict=True)
    ]
    fill(skeleton, [[part] for part in parts])
    return document


def without_asides(document):
    return through_the_items(document, lambda value: None)


def result(value):
    return {"jsonrpc": "2.0", "id": 7, "result": value}


def task(name="t", state="TASK_STATE_COMPLETED", **fields):
    return {"id": name, "contextId": f"context of {name}", "status": {"state": state}, **fields}
