"""What was sealed under version 1 opens in every release, and what was refused stays refused."""

import json
from hashlib import sha256

import pytest

from partseal.crypto.envelope import Envelope, attach
from partseal.crypto.packet import verify_packet, verify_proof
from partseal.crypto.permits import Permit, redeem
from partseal.model.part import Part
from tests.support.sealing import NOTE, framed, refused, unframed
from tests.support.sealing_vectors import FOLDER, sealers

INDEX = json.loads((FOLDER / "vectors.json").read_text())
VECTORS = INDEX["vectors"]
SEALERS = sealers(INDEX["keys"])
READER = SEALERS[INDEX["reader"]]


def read(name):
    data = (FOLDER / name).read_bytes()
    if name.endswith(".packet"):
        packet = unframed(data)
        verify_packet(READER, packet, peer=INDEX["peer"], now=INDEX["now"], skew=0)
        return packet
    envelope = Envelope.from_bytes(data)
    return envelope, READER.open(envelope)


@pytest.mark.parametrize("name", [name for name, expected in VECTORS.items() if "part" in expected])
def test_a_good_vector_opens(name):
    expected = VECTORS[name]
    envelope, part = read(name)
    assert {**part._asdict(), "content": sha256(part.as_bytes()).hexdigest()} == expected["part"]
    assert (envelope.id.hex(), envelope.statement.origin) == (expected["id"], expected["origin"])
    assert envelope.statement.label.as_dict() == expected["label"]
    assert (READER.part_key(envelope).hex() if envelope.sealed else None) == expected["key"]
    assert envelope.to_bytes() == (FOLDER / name).read_bytes()


@pytest.mark.parametrize("name", [name for name, expected in VECTORS.items() if "refused" in expected])
def test_a_bad_vector_fails_in_its_own_way(name):
    with refused(VECTORS[name]["refused"]):
        read(name)


def test_the_packet_and_its_proof_verify():
    packet = read("two-hops.packet")
    assert {"id": packet.manifest_id.hex(), "chain": packet.chain_id.hex()} == VECTORS["two-hops.packet"]
    assert framed(packet) == (FOLDER / "two-hops.packet").read_bytes()
    assert verify_proof(READER.keyring.roster, (FOLDER / "two-hops.proof").read_text()) == packet.manifest


def test_the_permit_is_redeemed():
    permit = Permit.from_bytes((FOLDER / "attachment.permit").read_bytes())
    assert permit.id.hex() == VECTORS["attachment.permit"]["id"]
    assert redeem(SEALERS["thumbnailer"], permit, read("attachment.sealed")[0], INDEX["now"]) == NOTE


def test_the_detached_proof_fits_its_part():
    envelope = attach((FOLDER / "clear.proof").read_text(), Part("data", {"open": True, "camera": 7.0}))
    READER.verify(envelope)
    assert envelope.id.hex() == VECTORS["clear.proof"]["id"]
