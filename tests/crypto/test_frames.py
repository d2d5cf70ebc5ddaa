import base64
import itertools
import os
import struct
import tracemalloc
import uuid
from contextlib import suppress
from dataclasses import replace

import cbor2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.crypto import frames
from partseal.crypto.frames import (
    BodyCheck,
    EncapsulationCache,
    FrameReader,
    decode_head,
    encapsulation_ids,
    encode_head,
    encode_packet,
    head_length,
)
from partseal.crypto.manifest import Hop
from partseal.crypto.packet import extend_packet, verify_packet
from partseal.model.errors import Malformed, Refused, TooLarge
from partseal.model.formula import parse
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.protocols.a2a.decoding import new_send
from tests.support.sealing import NOW, flips, framed, mutations, packet_of, permit_for, refused, seal, sealer, unframed

INTAKE, READER = sealer("intake"), sealer("radiologist")
PHOTO = seal(by=INTAKE, attachments=(seal(by=INTAKE, region_kinds=("face",)),))
PACKET = extend_packet(
    sealer("gateway").keyring,
    packet_of(
        PHOTO, seal(by=INTAKE, formula=None), hop=Hop("intake", "gateway"), permits={0: permit_for(PHOTO, INTAKE)}
    ),
    Hop("gateway", "radiologist"),
)
DATA = framed(PACKET)


def reader(max_size=1 << 20):
    return FrameReader(max_size=max_size, encapsulations=EncapsulationCache())


def verified(data):
    packet = unframed(data)
    verify_packet(READER, packet, peer="gateway", now=NOW, skew=0)
    return packet


def split(data, cuts):
    places = [0, *sorted(cut % len(data) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(places)]


@given(st.lists(st.integers(0, 20_000), max_size=12))
def test_a_run_of_packets_reads_the_same_however_it_is_cut(cuts):
    ending = packet_of(skeleton=b"", kind="reply")
    frame_reader = reader()
    chunks = split(DATA + framed(ending) + DATA, cuts)
    assert [packet for chunk in chunks for packet in frame_reader.feed(chunk)] == [PACKET, ending, PACKET]
    frame_reader.close()


def test_a_packet_is_given_with_its_last_byte_and_is_cut_off_until_then():
    frame_reader = reader()
    for place in range(len(DATA) - 1):
        assert frame_reader.feed(DATA[place : place + 1]) == []
        with pytest.raises(Malformed):
            frame_reader.close()
    assert frame_reader.feed(DATA[-1:]) == [PACKET]


def test_a_flipped_byte_anywhere_is_refused():
    assert verified(DATA) == PACKET
    for changed in flips(DATA):
        with pytest.raises(Refused):
            verified(changed)


def test_an_index_of_any_wrong_shape_is_refused_cleanly():
    _, length, skeleton = struct.unpack_from(">BII", DATA)
    for changed in map(cbor2.dumps, mutations(cbor2.loads(DATA[9 : 9 + length]))):
        with suppress(Refused):
            packet = verified(struct.pack(">BII", 1, len(changed), skeleton) + changed + DATA[9 + length :])
            # Without its permit a packet is still true, and the transformer refuses it.
            assert packet in (PACKET, replace(PACKET, permits={}))


def test_an_encapsulation_is_sent_once_and_asked_for_again_when_it_is_lost():
    cache, short = EncapsulationCache(), framed(PACKET, set(encapsulation_ids(PACKET)))
    assert PHOTO.encapsulation.encoded not in short
    with refused("encapsulation.unknown") as caught:
        unframed(short, cache)
    assert caught.value.status == 428
    assert unframed(DATA, cache) == unframed(short, cache) == PACKET


def test_encapsulations_are_bounded_and_must_be_used(monkeypatch):
    other = seal(formula=parse("org:mercy"))
    with pytest.raises(Malformed):
        frames._decode_envelopes([], [other.encapsulation.encoded], EncapsulationCache())
    cache, packet = EncapsulationCache(), packet_of(PHOTO, other)
    whole, short = framed(packet), framed(packet, set(encapsulation_ids(packet)))
    unframed(whole, cache)
    monkeypatch.setattr(frames, "MAX_ENCAPSULATIONS", 1)
    for data in (whole, short):
        with pytest.raises(TooLarge):
            unframed(data, cache)


def test_a_packet_holds_as_many_parts_as_a_reply_may_have():
    packet = packet_of(*[seal(by=INTAKE)] * 16384)
    assert len(encode_head(packet)) > 2 << 20
    assert unframed(framed(packet), EncapsulationCache()) == packet


def test_a_packet_past_the_limit_is_refused_before_its_bodies_come():
    assert reader(len(DATA)).feed(DATA) == [PACKET]
    with pytest.raises(TooLarge):
        reader(len(DATA) - 1).feed(encode_head(PACKET))


@pytest.mark.parametrize(
    ("index", "skeleton", "limit"), [(17 << 20, 0, 1 << 30), (9, 65 << 20, 1 << 30), (500, 501, 1000)]
)
def test_a_head_past_a_limit_is_refused_by_its_first_nine_bytes(index, skeleton, limit):
    with pytest.raises(TooLarge):
        reader(limit).feed(struct.pack(">BII", 1, index, skeleton))


def test_a_later_version_is_refused_by_name():
    with pytest.raises(Malformed, match="version 2"):
        reader().feed(b"\x02" + DATA[1:])


@given(st.lists(st.integers(0, 1000), max_size=6))
def test_a_node_decides_from_the_head_and_checks_bodies_as_they_pass(cuts):
    assert head_length(DATA[:8]) is None
    length = head_length(DATA[:9])
    head = decode_head(DATA[:length], max_size=len(DATA), encapsulations=EncapsulationCache())
    verify_packet(READER, head, peer="gateway", now=NOW, skew=0, bodies=False)
    assert encode_head(head) == DATA[:length]
    check = BodyCheck(head)
    assert check.size == len(DATA) - length
    for chunk in split(DATA[length:], cuts):
        check.feed(chunk)
    check.finish()


def test_a_streamed_body_that_is_changed_short_or_long_is_refused():
    bodies = b"".join(encode_packet(PACKET)[1:])
    for changed in (*flips(bodies), bodies + b"\0"):
        with refused("part.tampered"):
            BodyCheck(PACKET).feed(changed)
    check = BodyCheck(PACKET)
    check.feed(bodies[:-1])
    with pytest.raises(Malformed):
        check.finish()


def test_checking_a_streamed_body_keeps_none_of_it():
    packet = packet_of(seal(Part("raw", bytes(16 << 20))))
    (_, body), check = encode_packet(packet), BodyCheck(packet)
    tracemalloc.start()
    for start in range(0, len(body), 1 << 16):
        check.feed(body[start : start + (1 << 16)])
    check.finish()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_an_image_costs_under_one_percent_more_than_its_bytes():
    image = os.urandom(1 << 20)
    packet = packet_of(seal(Part("raw", image, "image/png", "a.png"), end_to_end="radiologist"))
    assert len(framed(packet)) < 1.01 * len(image) < len(base64.b64encode(image))


@pytest.mark.parametrize("length", [0, 20, 64, 256])
def test_a_short_text_costs_under_800_bytes_more_once_its_encapsulation_is_known(length):
    formula = parse("clearance:high AND org:mercy AND role:billing")
    label = Label(
        ("financial-text", "text"),
        confidentiality="high",
        no_cache=True,
        nodes=(parse("certified:pci"),),
        readers=(parse("org:mercy AND role:billing"),),
        filters=("text",),
        sealed=True,
        seal_to=formula,
    )
    part, message_id = Part("text", "x" * length), str(uuid.uuid4())
    request = new_send(message_id, [part], {"purpose_of_use": "treatment"})
    envelope = seal(part, formula=formula, label=label, message_id=message_id)
    packet = packet_of(envelope, skeleton=request.skeleton(), message_id=message_id)
    extra = len(framed(packet, set(encapsulation_ids(packet)))) - len(request.encode().body)
    assert extra < 800
