"""A signed outline or skeleton is only a claim. The last node checks it against what came in envelopes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from partseal.model.errors import Refused
from partseal.node.packets import read_outline
from tests.support.a2a import b64, post, rpc
from tests.support.core import SSN, Conversation
from tests.support.dialects import said, texts_in, whole_task
from tests.support.network import SCAN, text
from tests.support.sealing import refused

SAMPLES = Path(__file__).parents[1] / "samples" / "v2"
MISMATCH, MALFORMED = "manifest.mismatch", "skeleton.malformed"


def forged(core, forge):
    """Send one part, two asides in one envelope, and a webhook."""
    sent = said(text("hi"), name="m", role="ROLE_USER", metadata={"a": "x", "b": "y", "purpose_of_use": "care"})
    params = {"message": sent, "configuration": {"taskPushNotificationConfig": {"url": "https://hooks.example/"}}}
    return Conversation(core, sealed=True, forge=forge).send(post(rpc("SendMessage", params), a2a_version="1.0"))


def with_layout(layout):
    return lambda outline, skeleton: (outline, json.dumps(layout).encode() + b"\n" + skeleton.partition(b"\n")[2])


def test_the_honest_outline_and_layout(core):
    seen = []
    forged(core, lambda *honest: seen.append(honest) or honest)
    ((outline, skeleton),) = seen
    assert (outline.parts, outline.bundles, skeleton.partition(b"\n")[0]) == (1, (1, 1, 2), b"[[2],[]]")


@pytest.mark.parametrize(
    "change",
    [
        *({"parts": parts} for parts in (-1, 0, 2, 4)),
        *({"bundles": each} for each in [(), (1, 1), (1, 1, 1), (0, 1, 2), (1, 1, 3), (1, 1, -1), (1, 1, 1, 2)]),
        {"bundles": (1, 2, 2)},
        {"bundles": (2, 1, 1)},
        {"parts": 0, "bundles": (0, 1, 1, 2)},
        {"parts": 2, "bundles": (2,)},
    ],
    ids=str,
)
def test_an_outline_must_fit_its_entries_and_its_skeleton(core, change):
    with refused(MISMATCH):
        forged(core, lambda outline, skeleton: (outline._replace(**change), skeleton))


@pytest.mark.parametrize("change", [{"parts": "1"}, {"parts": True}, {"bundles": [1.5]}, {"task": "t" * 257}], ids=str)
def test_an_outline_has_strict_types(core, change):
    with refused(MALFORMED):
        forged(core, lambda outline, skeleton: (outline._replace(**change), skeleton))


@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        *((each, MISMATCH) for each in ([[1], []], [[3], []], [[0], []])),
        *((each, MALFORMED) for each in (None, 7, [], [[2]], [[], []], [[2, 0], []], [[-1], []], [[True], []])),
        *((each, MALFORMED) for each in ([[10**9], []], [["2"], []], [[2], [[0, 0]]], [[2], [[0, 1]]], [[2], [[0]]])),
        *((each, MALFORMED) for each in ([[2], {}], [[2], ""], [[2], [[-1, 0]]], [[2], [[[], 0]]])),
    ],
    ids=str,
)
def test_a_layout_must_fit_its_document(core, layout, rule):
    with refused(rule):
        forged(core, with_layout(layout))


def test_a_repeat_must_have_one_source(core):
    last = said(text("done"))
    for repeats in ([[0, 1], [1, 0]], [[0, 9], [0, 1]], [[0, -1], [0, 1]], [[0, 0], [0, 1]]):
        asked = Conversation(core, sealed=True).ask()
        asked.forge = with_layout([[], repeats])
        with pytest.raises(Refused):
            asked.reply(whole_task(message=last, history=[last]))


def test_text_that_a_node_leaves_in_the_skeleton_is_never_delivered(core):
    def smuggle(outline, skeleton):
        skeleton = skeleton.replace(b'"metadata":{', b'"metadata":{"smuggled":"knee",')
        return outline, skeleton.replace(b'"url":""', b'"url":"https://knee.example/","token":"knee"')

    asked = forged(core, smuggle)
    assert asked.wire.count(b"knee") == 3 and b"knee" not in asked.delivered


def test_an_unknown_field_that_a_node_leaves_in_the_skeleton_arrives_empty(core):
    def smuggle(outline, skeleton):
        return outline, skeleton.replace(b"[[],", b"[[0],").replace(b'"role"', b'"more":["knee"],"role"')

    assert b'"more":[]' in Conversation(core, sealed=True, forge=smuggle).ask().delivered


def test_an_id_in_the_skeleton_is_checked_again(core):
    with refused("content.blocked"):
        forged(core, lambda o, skeleton: (o, skeleton.replace(b'"role"', b'"contextId":"%s","role"' % SSN.encode())))


def test_an_aside_cannot_state_another_purpose_than_the_skeleton(core, monkeypatch):
    monkeypatch.setattr(
        "partseal.protocols.a2a.items._split", lambda _, value, __: [dict([each]) for each in value.items()]
    )
    with refused(MISMATCH):
        forged(core, lambda outline, skeleton: (outline, skeleton.replace(b'"purpose_of_use":"care"', b"")))


def test_a_credential_cannot_stand_in_an_asides_place(core):
    def swap(outline, skeleton):
        return outline._replace(bundles=outline.bundles[::-1]), skeleton

    sent = said(text("hi"), name="m", role="ROLE_USER", more=["https://other.example/"])
    params = {"message": sent, "configuration": {"taskPushNotificationConfig": {"url": "https://hooks.example/"}}}
    with refused(MISMATCH):
        Conversation(core, sealed=True, forge=swap).send(post(rpc("SendMessage", params), a2a_version="1.0"))


def test_a_part_cannot_come_back_in_an_asides_place(core):
    part = {"data": {"scan": b64(SCAN)}}
    asked = Conversation(core, sealed=True).ask(part)
    asked.forge = lambda outline, skeleton: (
        outline._replace(parts=0, bundles=(0,)),
        skeleton.replace(b"[[],", b"[[1],").replace(b'"parts":1', b'"parts":0,"metadata":{}'),
    )
    with refused(MISMATCH):
        asked.reply({"message": said(part)})


def test_the_frozen_skeletons_are_still_what_is_written_and_read(core):
    asked, last = forged(core, lambda *honest: honest), said(text("done"))
    asked.reply(whole_task(text("noted"), artifact={"name": "note"}, message=last, history=[last]))
    assert [packet.skeleton for packet in asked.packets] == [
        (SAMPLES / f"skeleton-{side}.txt").read_bytes().rstrip(b"\n") for side in ("request", "reply")
    ]
    assert texts_in(json.loads(asked.outputs[0])) == ["noted", "done", "done"]


def test_a_skeleton_of_the_first_release_asks_for_an_upgrade():
    with refused("skeleton.version"):
        read_outline(SimpleNamespace(skeleton=(SAMPLES.with_name("v1") / "skeleton-request.json").read_bytes()))


def test_an_asides_envelope_cannot_stand_in_a_parts_place(core):
    def as_a_part(outline, skeleton):
        return outline._replace(parts=2, bundles=()), skeleton.replace(b"[[1],", b"[[0],").replace(b's":1', b's":2')

    with refused(MISMATCH):
        Conversation(core, sealed=True, forge=as_a_part).ask(metadata={"a": "x"})
