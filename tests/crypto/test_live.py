"""The frames of a live stream: who can make one, who can read one, and how they are read from bytes."""

from dataclasses import replace

import pytest

from partseal.crypto import live
from partseal.crypto.envelope import detach
from partseal.crypto.frames import EncapsulationCache, StreamReader
from partseal.model.errors import Refused
from partseal.model.part import Part
from tests.support.sealing import NOW, flips, framed, packet_of, refused, seal, sealer

SOUND = Part("raw", bytes(range(80)), "audio/pcm")


@pytest.fixture(scope="module")
def origin():
    return sealer("intake")


@pytest.fixture(scope="module")
def reader():
    return sealer("radiologist")


@pytest.fixture(scope="module")
def first(origin):
    return seal(SOUND, by=origin)


@pytest.fixture(scope="module")
def frame(origin, first):
    return origin.frame_sealer(first).seal(SOUND, 3, 4, NOW)


def test_a_reader_opens_frames_of_any_length_and_description(origin, reader):
    first = seal(SOUND, by=origin)
    sealing, opener = origin.frame_sealer(first), reader.frame_opener(first)
    parts = [SOUND._replace(content=b"\x80\0" * count) for count in (0, 31, 32, 512, 40000)]
    for sequence, part in enumerate([*parts, Part("text", "é", None, "a.txt", {"b": 1}), SOUND], 1):
        made = sealing.seal(part, 0, sequence, NOW)
        assert opener.open(live.Frame.from_bytes(made.encoded)) == part and made.time == 1000 * NOW


def test_another_principal_can_verify_a_frame_and_not_open_it(first, frame):
    sealer("billing").frame_verifier(first).verify(frame)
    with refused("part.unopenable"):
        sealer("billing").open(replace(first, frame=frame))


def test_a_reader_has_the_key_and_still_cannot_forge_a_frame(reader, first):
    key = live.derive_frame_key(reader._secret(first.encapsulation), first.signed.header_digest)
    forged = live.FrameSealer(first.signed, key, reader.keyring.signing).seal(SOUND, 3, 4, NOW)
    assert live.FrameOpener(first.signed, reader.keyring.signing.public, key).open(forged) == SOUND
    with refused("signature.invalid"):
        reader.open(replace(first, frame=forged))


def test_a_frame_continues_only_its_own_part(origin, reader, frame):
    with refused("signature.invalid"):
        reader.open(replace(seal(SOUND, by=origin), frame=frame))


def test_every_byte_of_a_frame_is_signed(reader, first, frame):
    opener = reader.frame_opener(first)
    for changed in flips(frame.encoded):
        with pytest.raises(Refused):
            opener.open(live.Frame.from_bytes(changed))


def test_a_frame_that_understates_its_size_is_refused(origin, reader, monkeypatch):
    first = seal(SOUND, by=origin)
    with monkeypatch.context() as lying:
        lying.setattr(live.bodies, "stated_size", lambda *_: 1)
        made = origin.frame_sealer(first).seal(SOUND, 0, 1, NOW)
    with refused("part.tampered"):
        reader.frame_opener(first).open(made)


def test_a_nonce_is_never_used_twice(origin):
    sealing = origin.frame_sealer(seal(SOUND, by=origin))
    sealing.seal(SOUND, 0, 5, NOW)
    with pytest.raises(ValueError, match="nonce"):
        sealing.seal(SOUND, 0, 5, NOW)


def test_a_frame_cannot_pass_for_the_part_that_it_continues(origin, frame):
    clear = replace(seal(SOUND, by=origin, formula=None), frame=frame)
    for hand_on in (clear.to_bytes, lambda: detach(clear), lambda: framed(packet_of(clear))):
        with refused("part.sealed"):
            hand_on()


@pytest.mark.parametrize("step", [1, 7, 100, 1 << 20])
def test_packets_and_frames_are_read_from_pieces_of_any_size(first, frame, step):
    packet = packet_of(first)
    data = (framed(packet) + frame.encoded * 2) * 2
    stream = StreamReader(max_size=1 << 20, encapsulations=EncapsulationCache())
    found = [each for at in range(0, len(data), step) for each in stream.feed(data[at : at + step])]
    stream.close()
    assert [getattr(each, "manifest_id", each) for each in found] == [packet.manifest_id, frame, frame] * 2
    assert not [*stream.feed(frame.encoded[:-1])]
    with refused("format.malformed"):
        stream.close()
