"""ANP, Agora and ACP. A request that is read is written so that it reads again, and no canary passes outside an item.

An input is a JSON object: the dialect, the `call` as a method and a target, its `body`, and the `reply`, which is also
tried as an event.
"""

import json
from contextlib import suppress
from importlib import import_module

from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, TooLarge
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.trees import cleared

CODECS = {
    name: import_module(f"partseal.protocols.{name}.codec").Codec(Limits(body=1 << 20))
    for name in ("anp", "agora", "acp")
}
CANARY = "a canary, which is no id " * 12
WORDS = [b'"ciphertext"', b'"payload"', b'"content_url"', b'"base64"', b'"session"', b"data:text/plain,", b"%FF"]

_ID = "0b7e5c1a-3f52-4c7d-9a41-6d2e8f90b1c3"
_PARTS = [
    {"content_type": "text/plain", "content": CANARY, "metadata": {"kind": "citation", "title": CANARY}},
    {"name": CANARY, "content_type": "image/png", "content_encoding": "base64", "content": "aGk="},
    {"content_type": "application/json", "content": json.dumps([CANARY]), "more": 1},
    {"content_type": "text/html", "content_url": "https://example.org/a"},
]
_MESSAGE = {"role": "user", "parts": _PARTS, "created_at": "2026-01-02T03:04:05Z"}
_AWAITED = {"type": "message", "message": _MESSAGE}
_ERROR = {"code": "server_error", "message": CANARY}
_RUN = {"run_id": _ID, "session_id": _ID, "output": [_MESSAGE], "await_request": _AWAITED, "error": _ERROR}
_EVENTS = [
    {"type": "run.failed", "run": _RUN},
    {"type": "message.part", "part": _PARTS[0]},
    {"type": "message.completed", "message": _MESSAGE},
    {"type": "generic", "generic": {"a": CANARY}},
]
_SESSION = {"id": _ID, "history": [f"http://inner/resources/{_ID}.{_ID}"], "state": None}
_META = {"content_type": "text/plain", "sender_did": "did:wba:a"}
_DIRECT = {"meta": _META, "body": {"text": CANARY, "conversation_id": "c", "annotations": {"a": CANARY}}, "auth": {}}
_RPC = {"jsonrpc": "2.0", "id": 1, "method": "direct.send"}
_QUERY = {"protocolHash": "aGk=", "protocolSources": ["data:text/plain;base64,aGk=", "https://example.org/p"]}


def seeds():
    calls = [
        ("acp", "POST /runs", {"agent_name": "a", "input": [_MESSAGE], "session": _SESSION, "mode": "stream"}, _RUN),
        *(("acp", f"POST /runs/{_ID}", {"await_resume": _AWAITED, "mode": "stream"}, event) for event in _EVENTS),
        ("acp", f"GET /runs/{_ID}/events", None, {"events": _EVENTS}),
        ("acp", f"GET /sessions/{_ID}", None, _SESSION),
        ("acp", "GET /agents?limit=5", None, {"agents": [{"name": "a", "description": CANARY}]}),
        ("agora", "POST /", {**_QUERY, "body": CANARY}, {"status": "success", "conversationId": "c", "body": CANARY}),
        ("agora", "POST /conversations/c", {"body": {"a": CANARY}}, {"status": "error", "message": CANARY}),
        ("anp", "POST /rpc", {**_RPC, "params": _DIRECT}, {"id": 1, "result": {"all": [_DIRECT], "n": CANARY}}),
        ("anp", "POST /a/rpc", {**_RPC, "params": {"a": CANARY}}, {"error": {"code": -1, "message": CANARY}}),
        ("anp", "GET /ad.json", None, {"url": "http://a/ad.json", "interfaces": [{"url": "http://b/c?d"}]}),
    ]
    return [json.dumps(dict(zip(("dialect", "call", "body", "reply"), each, strict=True))).encode() for each in calls]


def check(data):
    try:
        given = json.loads(data)
        codec, (method, target) = CODECS[given["dialect"]], given["call"].split(" ")
        body, reply = (json.dumps(given[name]).encode() for name in ("body", "reply"))
        target.encode("latin-1")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return
    for withholds in (False, True):
        try:
            asked = codec.read_request(HttpRequest(method, target, {}, body))
        except (Malformed, NotFound, TooLarge):
            return
        with suppress(Denied):
            written = codec.write_request(_cleared(asked, withholds))
            assert not (withholds and CANARY.encode() in written.body)
            if asked.operation != "resources.get":
                assert codec.read_request(written).operation == asked.operation
        for status in (200, 500):
            with suppress(BadUpstream, Denied):
                answered = codec.read_reply(asked, HttpReply(status, {}, reply))
                codec.present(answered, "https://gateway")
                written = codec.write_reply(_cleared(answered, withholds))
                assert not (withholds and CANARY.encode() in written.body)
        with suppress(BadUpstream, Denied):
            (event,) = codec.read_events(asked).feed(Event(reply))
            written = codec.write_event(_cleared(event, withholds))
            assert written.count(b"\n\n") == 1 and not (withholds and CANARY.encode() in written)


def _cleared(message, withholds):
    """Withhold each item that holds the canary, and let the others through."""
    return cleared(message, lambda item: None if withholds and CANARY in repr([*item.part]) else item.part)
