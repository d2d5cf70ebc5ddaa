"""A2A in every dialect and envelope. What decodes is written so that it decodes to the same parts, also as a skeleton.

An input is a line that says what it is, and then a body: `METHOD TARGET VERSION TYPE CODING` for a request,
`reply N STATUS` or `events N` for an answer to the Nth of `_ASKED`, `skeleton N`, `packet N` for a
packet's skeleton with its outline and layout, or `push`.
"""

import gzip
import json
from contextlib import suppress
from types import SimpleNamespace

import cbor2

from fuzz import SAMPLES, trees
from partseal.content.sniffing import sniff
from partseal.core.packets import Outline
from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, TooLarge
from partseal.model.part import Part, notice
from partseal.node.packets import read_outline, with_outline
from partseal.protocols.a2a import decoding
from partseal.protocols.a2a.codec import A2A
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.items import cut, fill
from partseal.protocols.a2a.refusals import read_refusal, refusal
from partseal.protocols.events import EventReader
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.a2a import JSON, as_bytes, decoded, post, result, rpc, send, task

LIMITS = Limits(body=1 << 20)
_CODEC = A2A(LIMITS)
_NAMES = """text raw url data file bytes uri name kind mediaType mimeType media_type filename metadata parts
content message task status history artifacts taskId contextId referenceTaskIds extensions configuration append
lastChunk final error tenant historyLength pageSize pageToken token authentication taskPushNotificationConfig
pushNotificationConfig agentId type id details fileWithBytes"""
WORDS = [word.encode() for word in _NAMES.split()]

_CALLER_FAULTS = (Malformed, TooLarge, NotFound)
_HOOK = {"id": "h", "taskId": "t", "url": "https://hooks.example/a", "token": "x"}
_HOOK["authentication"] = {"scheme": "Bearer", "credentials": "y"}
_PARTS = [{"text": "hi", "metadata": {"a": [1.5]}}, {"raw": "AAEC", "mediaType": "a/b", "filename": "f"}]
_PARTS += [{"url": "https://files.example/f"}, {"data": {"a": None}}]
_PARTS_03 = [{"kind": "text", "text": "hi"}, {"kind": "file", "file": {"bytes": "AAEC", "mimeType": "a/b"}}]
_PARTS_03 += [{"kind": "data", "data": {"a": 1}}]
_PARTS_REST_03 = [{"text": "hi"}, {"file": {"fileWithBytes": "QUFFQw==", "mimeType": "a/b"}}, {"data": {"data": {}}}]
_SPELT = {Dialect.JSONRPC_03: _PARTS_03, Dialect.REST_03: _PARTS_REST_03}
_ITEMS = [{"modality": "text/plain", "encoding": "utf-8", "data": "hi", "metadata": {"a": 1}}]
_ITEMS += [{"modality": "application/json", "encoding": "base64", "data": "e30="}]
_MULTIMODAL = {"protocol_version": "a2a/1.1", "extensions": ["multimodal_routing_v1"], "multimodal_payload": _ITEMS}
_CALLS = [
    *(send(*_SPELT.get(each, _PARTS), dialect=each, stream=stream) for stream in (False, True) for each in Dialect),
    post(rpc("GetTask", {"id": "t", "historyLength": 2}), a2a_version="1.0"),
    post(rpc("ListTasks", {"contextId": "c", "pageSize": 5}), a2a_version="1.0"),
    post(rpc("CreateTaskPushNotificationConfig", _HOOK), a2a_version="1.0"),
    post(_MULTIMODAL),
    post(cbor2.dumps(_MULTIMODAL), content_type="application/cbor"),
    post(gzip.compress(send().body, mtime=0), a2a_version="1.0", content_encoding="gzip"),
    post(_HOOK, "/rest/tasks/t/pushNotificationConfigs", a2a_version="1.0"),
    HttpRequest("GET", "/rest/tasks/t%201?historyLength=2", {"a2a-version": "1.0"}, b""),
    HttpRequest("GET", "/rest/tasks?contextId=c&includeArtifacts=true&pageSize=3", {"a2a-version": "1.0"}, b""),
    HttpRequest("GET", "/.well-known/agent-card.json", {}, b""),
    send(agentId="coder")._replace(target="/?trace=1"),
    send({"file": {"fileWithBytes": "AAEC"}}, dialect=Dialect.REST_03),
    post(_MULTIMODAL | {"priority": [1]}),
]
_ASKED = [decoded(call) for call in _CALLS]
_HEADERS = ("a2a-version", "content-type", "content-encoding")


def seeds():
    for call in _CALLS:
        line = " ".join([call.method, call.target, *(call.headers.get(name, "") for name in _HEADERS)])
        yield line.encode() + b"\n" + call.body
        yield b"packet 0\n" + _packet_skeleton(decoded(call))
    for number, request in enumerate(_ASKED):
        yield b"skeleton 0\n" + request.skeleton()
        yield b"reply %d 403\n" % number + refusal(Denied("node.caches", part=0), request).body
        for answer in _answers(request.dialect):
            body = as_bytes(result(answer) if request.grammar.jsonrpc else answer)
            with suppress(BadUpstream):
                if request.streams:
                    decoding.decode_event(request, *EventReader(LIMITS).feed(b"data: %s\n\n" % body), LIMITS)
                    yield b"events %d\n: hello\r\nevent: message\ndata: %s\n\n" % (number, body)
                else:
                    reply = decoding.decode_reply(request, HttpReply(200, JSON, body), LIMITS)
                    yield from (b"reply %d 200\n" % number + body, b"skeleton %d\n" % number + reply.skeleton())
                    yield b"packet %d\n" % number + _packet_skeleton(reply)
    yield from (b"push\n" + as_bytes(answer) for dialect in Dialect for answer in _answers(dialect)[:3])
    yield from (b"skeleton 0\n" + path.read_bytes() for path in sorted(SAMPLES.glob("skeleton-*.json")))
    yield from (b"packet 0\n" + path.read_bytes() for path in sorted(SAMPLES.with_name("v2").glob("skeleton-*")))


def check(data):
    line, _, body = data.partition(b"\n")
    kind, *words = [*line.decode("latin-1").split(" "), "", "", "", ""]
    number = int(words[0]) % len(_ASKED) if words[0].isdecimal() and len(words[0]) < 4 else 0
    request = _ASKED[number]
    if kind == "reply":
        status = int(words[1]) if words[1].isdecimal() and len(words[1]) == 3 else 200
        _check_reply(request, HttpReply(status, JSON, body))
    elif kind == "events":
        _check_events(request, body)
    elif kind == "push":
        _check_push(body)
    elif kind == "skeleton":
        _check_skeleton(request, body)
    elif kind == "packet":
        _check_packet(_CODEC.read_request(_CALLS[number]), body)
    else:
        headers = {name: value for name, value in zip(_HEADERS, words[1:], strict=False) if value}
        _check_request(HttpRequest(kind, words[0], headers, body))


def _check_request(sent):
    try:
        request = decoding.decode_request(sent, LIMITS, sniff=sniff)
    except _CALLER_FAULTS as error:
        assert refusal(error, sent).status == error.status
        return
    again = decoding.decode_request(request.encode(), LIMITS)
    assert (_parts(again), again.operation, again.task_ids) == (_parts(request), request.operation, request.task_ids)
    assert again.encode().body == request.encode().body
    _same_skeleton(request, decoding.restore_request(request.skeleton(), LIMITS))
    assert decoding.decode_reply(request, refusal(Denied("node.caches"), request), LIMITS).is_error


def _check_reply(request, answered):
    read_refusal(answered)
    try:
        reply = decoding.decode_reply(request, answered, LIMITS)
    except BadUpstream:
        return
    try:
        written = reply.encode()
    except BadUpstream:
        # Only an envelope can lack room for what was decoded: two unknown fields of one name.
        assert request.envelope is not None
        return
    if request.envelope is None and not request.streams:
        assert _parts(decoding.decode_reply(request, written, LIMITS)) == _parts(reply)
    _same_skeleton(reply, decoding.restore_reply(request, reply.skeleton(), LIMITS))


def _check_events(request, body):
    events = _events([body])
    assert _events([body[start : start + 7] for start in range(0, len(body), 7)]) == events
    for event in events or ():
        try:
            reply = decoding.decode_event(request, event, LIMITS)
        except BadUpstream:
            return
        (written,) = _events([reply.encode_event()])
        assert _parts(decoding.decode_event(request, written, LIMITS)) == _parts(reply)


def _check_push(body):
    try:
        reply = decoding.decode_notification(body, JSON, LIMITS)
    except _CALLER_FAULTS:
        return
    assert _parts(decoding.decode_notification(reply.encode().body, JSON, LIMITS)) == _parts(reply)


def _check_skeleton(request, body):
    with suppress(*_CALLER_FAULTS):
        decoding.restore_request(body, LIMITS).encode()
    with suppress(BadUpstream):
        decoding.restore_reply(request, body, LIMITS).encode()


def _packet_skeleton(document):
    skeleton, items = cut(document, None)
    parts = len(skeleton.slots)
    return with_outline(Outline("a2a", "send", parts, (parts,) * (len(items) - parts)), skeleton.to_bytes())


def _check_packet(request, body):
    """What restores has a place for each item, and can be written with notices or with values in those places."""
    try:
        _, skeleton = read_outline(SimpleNamespace(skeleton=body or b"\n"))
    except Malformed:
        return
    for restore in (_CODEC.restore_request, lambda skeleton: _CODEC.restore_reply(request, skeleton)):
        for aside in (notice("a.rule"), Part("data", {"a": 1}), Part("data", ["a"]), Part("data", "a")):
            with suppress(*_CALLER_FAULTS, BadUpstream, Denied):
                message = restore(skeleton)
                assert all(type(each) is str for each in message.ids)
                fill(message.skeleton, [[notice("a.rule") if it.role == "content" else aside] for it in message.items])
                message.skeleton.document.encode()


def _same_skeleton(document, restored):
    assert [slot.place for slot in restored.slots] == [slot.place for slot in document.slots]
    assert json.loads(restored.skeleton()) == json.loads(document.skeleton())
    assert all(isinstance(each, str) for each in restored.identifiers())


def _events(chunks):
    reader = EventReader(LIMITS)
    try:
        events = [event for chunk in chunks for event in reader.feed(chunk)]
        reader.close()
    except BadUpstream:
        return None
    return events


def _parts(document):
    return [slot.part for slot in document.slots]


def _answers(dialect):
    old, parts = dialect is Dialect.JSONRPC_03, _SPELT.get(dialect, _PARTS)
    said = {"messageId": "m", "role": "agent" if old else "ROLE_AGENT"}
    said["content" if dialect is Dialect.REST_03 else "parts"] = parts
    artifact, ids = {"artifactId": "a", "name": "n", "parts": parts}, {"taskId": "t", "contextId": "c"}
    whole = task(state="completed" if old else "TASK_STATE_COMPLETED", history=[said], artifacts=[artifact])
    kinds = {
        "task": whole,
        "artifactUpdate": ids | {"artifact": artifact, "append": True},
        "statusUpdate": ids | {"status": whole["status"] | {"message": said}},
        "message": said,
    }
    if old:
        return [{"kind": kind.replace("Update", "-update"), **fields} for kind, fields in kinds.items()]
    return [*({kind: fields} for kind, fields in kinds.items()), whole, {"tasks": [whole], "totalSize": 1}, _HOOK]


def change(data, chance):
    line, _, body = data.partition(b"\n")
    if b"cbor" in line:
        return line + b"\n" + trees.changed_cbor(body, chance)
    if line.startswith(b"packet"):
        lines = body.split(b"\n")
        at = chance.randrange(len(lines))
        return b"\n".join([line, *lines[:at], trees.changed_json(lines[at], chance, WORDS), *lines[at + 1 :]])
    before, mark, tree = body.rpartition(b"data: ")
    return line + b"\n" + before + mark + trees.changed_json(tree, chance, WORDS) + (b"\n\n" if mark else b"")
