"""Skeletons come from other nodes, so they are trusted no more than a caller's bytes."""

import json
import random
from contextlib import suppress
from pathlib import Path

import cbor2
import pytest

from partseal.model.errors import BadUpstream, Malformed, Refused
from partseal.protocols.a2a.decoding import decode_reply, decode_request, restore_reply, restore_request
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import HttpReply, HttpRequest
from tests.support.a2a import JSON, LIMITS, as_bytes, decoded, post, send, through_the_items, without_asides

SAMPLES = Path(__file__).parents[2] / "samples" / "v1"
REQUEST, REPLY = ((SAMPLES / f"skeleton-{side}.json").read_bytes().strip() for side in ("request", "reply"))


def test_the_frozen_samples_still_read_and_are_still_what_is_written():
    made = decoded(send({"text": "a"}, {"raw": "QQ=="}, metadata={"purpose_of_use": "treatment"}))
    call = restore_request(REQUEST, LIMITS)
    assert made.skeleton() == call.skeleton() == REQUEST
    reply = restore_reply(call, REPLY, LIMITS)
    assert [(slot.place, slot.holder_id) for slot in reply.slots] == [
        ("artifact", "a"),
        ("history", "m"),
        ("history", "m"),
    ]
    assert (reply.skeleton(), json.loads(reply.encode().body)["id"]) == (REPLY, 7)


@pytest.mark.parametrize(
    ("old", "new", "refused"),
    [
        (b"[1,", b"[2,", "skeleton.version"),
        (b'"request"', b'"reply"', "skeleton.malformed"),
        (b'"1.0"', b"1", "skeleton.malformed"),
        (b'"parts":2', b'"parts":[{"text":"smuggled"}]', "expected a count"),
        (b'"parts":2', b'"parts":true', "expected a count"),
        (b'"parts":2', b'"parts":-1', "parts.too-many"),
        (b'"parts":2', b'"parts":10000000000', "parts.too-many"),
        (b'"/"', b'"/admin"', "route.unknown"),
    ],
)
def test_an_altered_skeleton_is_refused(old, new, refused):
    with pytest.raises(Refused, match=refused):
        restore_request(REQUEST.replace(old, new), LIMITS)


def test_a_skeleton_cannot_carry_a_header_of_its_own():
    call = restore_request(REQUEST.replace(b'{"a2a-', b'{"x-user":"root","a2a-'), LIMITS)
    assert "x-user" not in call.encode().headers


def test_a_count_is_no_list_of_parts_on_the_wire():
    with pytest.raises(Malformed, match="expected a list"):
        decoded(send(parts=2))


def test_a_reply_is_restored_only_for_a_call_of_its_dialect():
    with pytest.raises(BadUpstream):
        restore_reply(decoded(send(dialect=Dialect.JSONRPC_03)), REPLY, LIMITS)
    with pytest.raises(Malformed):
        restore_reply(None, REPLY, LIMITS)


ODD = [None, True, 0, -1, 2**70, 1.5, "", "x", "error", [], [None], [[]], {}, {"": {}}, {"code": 1}, {"id": "t"}]


def mutated(tree, chance):
    """Return a copy with one value, anywhere in it, replaced or removed."""
    if not isinstance(tree, dict | list) or not tree or chance.random() < 0.12:
        return chance.choice(ODD)
    copy, key = tree.copy(), chance.choice([*tree] if isinstance(tree, dict) else range(len(tree)))
    copy[key] = mutated(tree[key], chance)
    if chance.random() < 0.05:
        del copy[key]
    return copy


def use(document):
    """Do all that the pipeline does with a document, and return what it would send."""
    through_the_items(document, lambda value: value)
    read = [getattr(document, name, None) for name in ("tasks", "final", "card", "task_ids", "webhook", "metadata")]
    read += [(slot.task_id, slot.holder_id, slot.append, slot.part.as_bytes()) for slot in document.slots]
    if hasattr(document, "keep_tasks"):
        document.keep_tasks(bool)
        document.map_webhooks(lambda webhook: webhook)
    without_asides(document)
    document.skeleton()
    return document.encode()


def test_a_mutated_capture_is_refused_or_gives_something_that_reads_the_same_again(shared):
    chance, folder, passed = random.Random(5), shared / "a2a-captures", 0
    index = json.loads((folder / "INDEX.json").read_text())

    def tree(name):
        return json.loads((folder / name).read_text()) if (folder / name).exists() else None

    for name, entry in index.items():
        sent, answer = tree(f"{name}.req.json"), tree(f"{name}.resp.json")
        request = HttpRequest(entry["method"], entry["path"], entry["request_headers"], as_bytes(sent))
        for _ in range(60 * ("webhook" not in name)):
            call, again = decoded(request), None
            bad = request._replace(body=as_bytes(mutated(sent, chance)))
            try:
                again = use(decoded(bad))
            except Refused as error:
                refusal(error, bad)
            assert again is None or use(decode_request(again, LIMITS)) == again
            passed += again is not None
            with suppress(Refused):
                use(restore_request(as_bytes(mutated(json.loads(call.skeleton()), chance)), LIMITS))
            with suppress(Refused):
                reply = decode_reply(call, HttpReply(entry["status"], JSON, as_bytes(mutated(answer, chance))), LIMITS)
                use(reply)
                use(restore_reply(call, as_bytes(mutated(json.loads(reply.skeleton()), chance)), LIMITS))
    assert 500 < passed < 3500


def test_damaged_cbor_is_refused_or_read():
    chance, passed = random.Random(5), 0
    item = {"modality": "a/b", "encoding": "binary", "data": b"x", "metadata": {"a": [1, 2.5, None, {"b": True}]}}
    whole = cbor2.dumps({"multimodal_payload": [item]})
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        with suppress(Refused):
            passed += bool(use(decoded(post(bytes(damaged), content_type="application/cbor"))))
    assert 0 < passed < 1500
