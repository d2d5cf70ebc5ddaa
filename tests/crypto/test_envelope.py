import json
from contextlib import suppress
from dataclasses import replace

import cbor2
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Struct

from partseal.crypto import encapsulation, labels
from partseal.crypto.envelope import Envelope, attach, detach, to_text
from partseal.crypto.statement import SignedStatement
from partseal.model.errors import Malformed, Refused, TooLarge
from partseal.model.label import Label
from partseal.model.part import Part
from tests.support.sealing import NOTE, mutations, refused, seal, sealer, stored

SIGNED = Label(signed=True)
READING = Part("data", {"z": [1, 2.5, 2**40], "a": {"y": None, "b": "é"}}, "application/json", None, {"z": 3, "a": 1.0})


def through_an_sdk(value):
    return json.loads(json.dumps(MessageToDict(ParseDict(value, Struct()))))


def test_a_detached_proof_survives_what_an_sdk_does_to_json():
    envelope = seal(READING, formula=None, label=SIGNED)
    arrived = READING._replace(content=through_an_sdk(READING.content), metadata=through_an_sdk(READING.metadata))
    again = attach(detach(envelope), arrived)
    assert again == envelope
    assert sealer("gateway").open(again) == READING


def test_empty_and_missing_fields_are_the_same_to_a_proof():
    proof = detach(seal(Part("text", "hello"), formula=None, label=SIGNED))
    assert sealer("gateway").open(attach(proof, Part("text", "hello", "", "", {}))) == Part("text", "hello")


@pytest.mark.parametrize(
    "change",
    [
        {"content": {**READING.content, "z": [1, 2.5, 2**40 + 1]}},
        {"media_type": "text/html"},
        {"filename": "other"},
        {"metadata": {"z": 3, "a": True}},
        {"metadata": None},
    ],
)
def test_any_change_to_a_detached_part_is_found(change):
    proof = detach(seal(READING, formula=None, label=SIGNED))
    with refused("part.tampered"):
        sealer("gateway").verify(attach(proof, READING._replace(**change)))


@pytest.mark.parametrize("proof", [None, 7, "", "é", "AAAA", "not base64!"])
def test_a_proof_that_is_none_is_malformed(proof):
    with pytest.raises(Malformed):
        attach(proof, NOTE)


def test_a_sealed_part_is_never_detached():
    with pytest.raises(ValueError, match="clear"):
        detach(seal())


def test_a_later_version_is_refused_by_name():
    with pytest.raises(Malformed, match="version 2"):
        Envelope.from_bytes(b"partseal\x02" + seal().to_bytes()[9:])


@pytest.mark.parametrize("before", [b"", bytes(4), bytes(8)], ids=["encapsulation", "header", "piece"])
def test_an_announced_length_past_its_limit_is_refused_unread(before):
    with pytest.raises(TooLarge):
        Envelope.from_bytes(b"partseal\x01" + before + (2 << 20).to_bytes(4))


@pytest.mark.parametrize(
    "formula",
    [" OR ".join(f"x:{n:02}" for n in range(65)), "role:radiologist AND org:mercy", "ORG:mercy AND role:radiologist"],
    ids=["too many leaves", "unsorted", "unfolded"],
)
def test_an_encapsulations_formula_is_bounded_and_canonical(formula):
    fields = cbor2.loads(seal().encapsulation.encoded)
    with pytest.raises(Malformed):
        encapsulation.decode(cbor2.dumps([*fields[:2], formula, *fields[3:]]))


def test_a_label_with_a_field_from_the_future_is_refused():
    with pytest.raises(Malformed):
        labels.decode(cbor2.dumps(["text/plain", [], [], [], {len(labels.FIELDS): True}]))


def test_a_head_of_any_wrong_shape_is_refused_cleanly():
    sender, reader = sealer("intake"), sealer("radiologist")
    envelope = reader.hand_over(seal(by=sender, attachments=(seal(by=sender),)), "radiologist", ("colleague",))
    whole = Envelope.from_head(envelope.head_bytes())
    for changed in mutations(cbor2.loads(envelope.head_bytes())):
        with suppress(Refused):
            head = Envelope.from_head(cbor2.dumps(changed))
            reader.verify(head, body=False)
            # Dropping the last handovers leaves an earlier, true state of the part; the manifest's sender shows it.
            assert head in (whole, replace(whole, handovers=()))


def test_a_proof_has_one_spelling_and_is_of_a_clear_part():
    proof = detach(seal(formula=None))
    for other in (proof[:8] + "\n" + proof[8:], to_text(seal().head_bytes())):
        with pytest.raises(Malformed):
            attach(other, NOTE)
    with pytest.raises(TooLarge):
        attach("A" * (5 << 20), NOTE)


def test_attachments_are_bounded_in_number_and_in_the_size_of_their_heads():
    sender = sealer("intake")
    region = seal(by=sender, region_kinds=("x" * 100_000,))
    with pytest.raises(TooLarge):
        seal(by=sender, attachments=(region,) * 257)
    with pytest.raises(TooLarge):
        stored(seal(by=sender, attachments=(region,) * 22))
    header, *rest = seal(by=sender).signed.fields()
    fields = cbor2.loads(header)
    fields[12] = [region.id] * 257
    with pytest.raises(TooLarge):
        SignedStatement.from_fields([cbor2.dumps(fields), *rest])
