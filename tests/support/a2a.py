"""Small A2A calls and replies, in every dialect."""

import base64
import json

from partseal.protocols.a2a.codec import decode_reply, decode_request
from partseal.protocols.a2a.document import Dialect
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


def decoded(request, limits=LIMITS):
    return decode_request(request, limits)


def forwarded(request):
    """Return the body that the agent would get."""
    return json.loads(decoded(request).encode().body)


def answered(body, request=None, status=200, limits=LIMITS, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return decode_reply(decoded(request or send()), HttpReply(status, JSON | named, as_bytes(body)), limits)


def result(value):
    return {"jsonrpc": "2.0", "id": 7, "result": value}


def task(name="t", state="TASK_STATE_COMPLETED", **fields):
    return {"id": name, "contextId": f"context of {name}", "status": {"state": state}, **fields}
