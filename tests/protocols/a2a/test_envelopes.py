import json

import cbor2
import pytest

from partseal.content.sniffing import sniff
from partseal.model.errors import BadUpstream, Denied, Malformed, TooLarge
from partseal.model.part import SEALED_MEDIA_TYPE, Part
from partseal.protocols.a2a.decoding import (
    decode_event,
    decode_reply,
    decode_request,
    new_send,
    restore_reply,
    restore_request,
)
from partseal.protocols.a2a.document import Dialect, Operation
from partseal.protocols.events import EventReader
from partseal.protocols.messages import HttpReply, Limits
from tests.support.a2a import JSON, LIMITS, SECRET, answered, as_bytes, b64, decoded, post, result, rpc, send, task

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17)
HINT = {"region_of_interest": [1, 2, 3, 4], "content_category": "x-ray"}
PARTS = [
    Part("text", "Zoë", "text/plain"),
    Part("raw", PNG, "image/png", None, HINT),
    Part("data", {"a": 1}, "application/json"),
]


def envelope(*items, **fields):
    head = {"protocol_version": "a2a/1.1", "extensions": ["multimodal_routing_v1"]}
    return {**head, "multimodal_payload": list(items), **fields}


def items(in_cbor=False):
    picture = {"encoding": "binary", "data": PNG} if in_cbor else {"encoding": "base64", "data": b64(PNG)}
    return [
        {"modality": "text/plain", "encoding": "utf-8", "data": "Zoë"},
        {"modality": "image/png", **picture, "metadata": HINT},
        {"modality": "application/json", "encoding": "utf-8", "data": '{"a":1}'},
    ]


def in_cbor(body, **options):
    return post(body if isinstance(body, bytes) else cbor2.dumps(body, **options), content_type="application/cbor")


@pytest.mark.parametrize(
    "request_",
    [
        post(envelope(*items(), metadata={"purpose_of_use": "care"})),
        post(as_bytes(envelope(*items(), metadata={"purpose_of_use": "care"})).replace(b"modality", b"mime_type")),
        in_cbor(envelope(*items(True), metadata={"purpose_of_use": "care"})),
        in_cbor(envelope(*items(True), metadata={"purpose_of_use": "care"}), indefinite_containers=True),
    ],
)
def test_an_envelope_reaches_the_agent_as_a2a_with_its_metadata(request_):
    call = decoded(request_)
    for each in (call, decoded(call.encode())):
        assert (each.operation, each.dialect, each.metadata) == (
            Operation.SEND,
            Dialect.JSONRPC,
            {"purpose_of_use": "care"},
        )
        assert [slot.part for slot in each.slots] == PARTS
    assert restore_request(call.skeleton(), LIMITS).message_id == call.message_id != decoded(request_).message_id


@pytest.mark.parametrize("binary", [False, True])
def test_the_answer_goes_back_in_the_callers_envelope(binary):
    request = in_cbor(envelope(*items(True))) if binary else post(envelope(*items()))
    said = {"messageId": "m", "parts": [{"text": "not the answer"}]}
    answer = task(status={"message": said}, history=[said], artifacts=[{"parts": [{"text": ""}]}])
    reply = restore_reply(decoded(request), answered(result({"task": answer})).skeleton(), LIMITS)
    next(slot for slot in reply.slots if slot.place == "artifact").put(*PARTS)
    body = (cbor2 if binary else json).loads(reply.encode().body)
    assert body == envelope(*items(binary), task_id="t", context_id="context of t")


@pytest.mark.parametrize("body", [{"error": {"code": 1}}, result({"task": task(state="TASK_STATE_FAILED")})])
def test_a_failure_is_not_hidden_from_a_caller_in_an_envelope(body):
    assert answered(body, post(envelope(*items()))).encode().status == 502


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_that_speaks_only_the_envelope_serves_callers_of_every_dialect(dialect, stream):
    call = decoded(send(dialect=dialect, stream=stream))
    call.slots[0].put(*PARTS)
    sent = call.encode(as_envelope="multimodal")
    assert json.loads(sent.body) == envelope(*items(), message_id="m")
    back = decode_reply(call, HttpReply(200, JSON, sent.body), LIMITS).encode()
    plain = decoded(send(dialect=dialect, stream=stream))
    events = EventReader(LIMITS).feed(back.body) if stream else None
    reply = decode_event(plain, *events, LIMITS) if stream else decode_reply(plain, back, LIMITS)
    assert [slot.part.content for slot in reply.slots] == [part.content for part in PARTS]


def test_such_an_agent_has_no_tasks_and_its_other_answers_are_refused():
    with pytest.raises(Malformed, match=r"operation\.unsupported"):
        decoded(post(rpc("GetTask", {"id": "t"}))).encode(as_envelope="multimodal")
    call = decoded(send())
    call.encode(as_envelope="legacy")
    with pytest.raises(BadUpstream):
        decode_reply(call, HttpReply(200, JSON, b'{"note": 1}'), LIMITS)


@pytest.mark.parametrize(
    ("content", "part"),
    [
        (PNG, Part("raw", PNG, "image/png")),
        (b"BMI is 31", Part("text", "BMI is 31")),
        (b"\0\1\xff", Part("raw", b"\0\1\xff")),
    ],
)
def test_a_legacy_message_is_upgraded_by_sniffing_and_can_go_down_again(content, part):
    call = decode_request(post({"data": b64(content)}), LIMITS, sniff=sniff)
    assert [slot.part for slot in call.slots] == [part]
    assert json.loads(call.encode(as_envelope="legacy").body) == {"data": b64(content)}


@pytest.mark.parametrize(
    ("parts", "rule"),
    [
        ([Part("raw", b"x", SEALED_MEDIA_TYPE)], "envelope.loses-label"),
        ([Part("text", "x", metadata={"security": {"readers": "role:a"}})], "envelope.loses-label"),
        ([Part("text", "x", metadata={"content_category": "financial"})], "envelope.loses-label"),
        ([Part("raw", PNG, metadata={"regions": []})], "envelope.loses-label"),
        ([Part("text", "x"), Part("text", "y")], "envelope.loses-parts"),
    ],
)
def test_going_down_is_refused_in_both_directions_where_something_would_be_lost(parts, rule):
    with pytest.raises(Denied, match=rule):
        new_send("m", parts, {}).encode(as_envelope="legacy")
    reply = answered(result({"message": {"messageId": "r", "parts": [{"text": ""}]}}), post({"data": "QQ=="}))
    reply.slots[0].put(*parts)
    with pytest.raises(Denied, match=rule):
        reply.encode()


def item(**fields):
    return envelope({"modality": "text/plain", "encoding": "utf-8", "data": SECRET} | fields)


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (post(item(mime_type="image/png")), "multimodal_payload[0].mime_type: differs from modality"),
        (post(item(modality="image")), "modality: expected a media type"),
        (post(item(encoding=None)), "encoding: is missing"),
        (post(item(encoding="hex")), "encoding: expected utf-8 or base64 or binary"),
        (post(item(encoding="binary")), "only CBOR"),
        (post(item(encoding="base64")), "data: agents read"),
        (post(item(modality="application/json", data='{"a": 1, "a": 2}')), "stands twice"),
        (post(item() | {"protocol_version": "a2a/2.0"}), "protocol_version: expected a2a/1.1"),
        (post(item() | {"data": "QQ=="}), "another dialect"),
        (post(envelope()), "at least one part"),
        (post({"data": f"SSN {SECRET}"}), "data: "),
        (post({"data": {"ssn": SECRET}}), "data: expected a string"),
        (in_cbor(item(metadata={"a": SECRET.encode()})), "no form in JSON"),
        (in_cbor(item(metadata={"a": float("nan")})), "number"),
        (in_cbor(item(metadata={1: SECRET})), "text keys"),
        (in_cbor(item(metadata={"a": cbor2.CBORTag(35, SECRET)})), "tags"),
        (in_cbor(b"\xa2\x61a\x01\x61a\x02"), "distinct"),
        (in_cbor(cbor2.dumps(item()) + b"\0"), "exactly one"),
        (in_cbor(cbor2.dumps(item())[:-1]), "exactly one"),
        (in_cbor(json.loads(send().body)), "only the multimodal envelope"),
    ],
)
def test_a_bad_envelope_is_refused_with_its_cause(request_, complaint):
    with pytest.raises(Malformed) as raised:
        decoded(request_)
    assert complaint in str(raised.value)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "request_",
    [in_cbor(b"\x81" * 500 + b"\0"), in_cbor(item(metadata={"a": [0] * 1000})), post(envelope(*items()))],
)
def test_limits_hold_in_envelopes_too(request_):
    with pytest.raises(TooLarge):
        decoded(request_, Limits(parts=2, values=1000))
