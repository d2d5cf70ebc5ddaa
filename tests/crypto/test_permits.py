from dataclasses import replace

import pytest

from partseal.crypto.permits import Permit, make_receipt, redeem, verify_receipt
from partseal.crypto.statement import PERMIT
from partseal.model.errors import Malformed, Refused
from partseal.model.part import Part
from tests.support.sealing import NOTE, NOW, flips, forged, output_of, permit_for, refused, seal, sealer, stored

INTAKE, TRANSFORMER, READER = sealer("intake"), sealer("thumbnailer"), sealer("radiologist")
FACE = seal(by=INTAKE, region_kinds=("face",))
PHOTO = seal(by=INTAKE, attachments=(FACE,))
GOOD = permit_for(PHOTO, INTAKE)


def not_permitted():
    return refused("transform.not-permitted")


def signed_by(name, permit):
    """Return the permit as another principal would issue it, if nothing stopped it."""
    key = sealer(name).keyring.signing
    terms = permit.terms.replace(
        b"\x66intake\x44" + permit.key_id, bytes([0x60 + len(name)]) + name.encode() + b"\x44" + key.key_id
    )
    other = Permit.from_terms(terms, permit.wrapped_digest, b"", permit.wrapped)
    assert other.signer == name
    return other._replace(signature=key.sign(PERMIT, other.id))


def test_a_permit_opens_its_part_for_a_transformer_that_holds_no_key():
    assert not TRANSFORMER.can_open(PHOTO)
    permit = Permit.from_bytes(GOOD.to_bytes())
    assert permit == GOOD
    assert (permit.operation, permit.parameters, permit.input) == ("resize", {"width": 64}, PHOTO.id)
    assert redeem(TRANSFORMER, permit, stored(PHOTO), NOW) == NOTE
    with refused("part.unopenable"):
        TRANSFORMER.open(PHOTO)


def test_a_clear_part_takes_a_permit_too():
    clear = seal(by=INTAKE, formula=None)
    assert redeem(TRANSFORMER, permit_for(clear, INTAKE), clear, NOW) == NOTE


def test_each_permit_has_an_id_of_its_own():
    assert permit_for(PHOTO, INTAKE).id != GOOD.id


@pytest.mark.parametrize("formula", [PHOTO.formula, None], ids=["sealed", "clear"])
def test_a_permit_is_for_one_part_one_transformer_and_a_short_time(formula):
    part, twin = seal(by=INTAKE, formula=formula), seal(by=INTAKE, formula=formula)
    permit = permit_for(part, INTAKE)
    for who, envelope, now in [
        (TRANSFORMER, twin, NOW),
        (TRANSFORMER, FACE, NOW),
        (sealer("transcriber"), part, NOW),
        (TRANSFORMER, part, NOW + 60),
    ]:
        with not_permitted():
            redeem(who, permit, envelope, now)


def test_no_byte_of_a_permit_can_change():
    for changed in flips(GOOD.to_bytes()):
        with pytest.raises(Refused):
            redeem(TRANSFORMER, Permit.from_bytes(changed), PHOTO, NOW)


def test_only_the_sealing_edge_permits():
    with not_permitted():
        permit_for(PHOTO, READER)
    with not_permitted():
        verify_receipt(READER, output_of(PHOTO, signed_by("radiologist", GOOD)))


def test_an_end_to_end_part_or_an_output_gets_no_permit():
    with not_permitted():
        permit_for(seal(by=INTAKE, end_to_end="radiologist"), INTAKE)
    with not_permitted():
        permit_for(output_of(PHOTO, GOOD, by=TRANSFORMER), TRANSFORMER)


def test_a_receipt_leads_the_reader_back_to_the_origin():
    output = stored(output_of(PHOTO, GOOD, Part("raw", b"smaller"), attachments=(FACE,)))
    verify_receipt(READER, output)
    receipt = output.statement.receipt
    assert (receipt.input_id, receipt.input, receipt.deleted) == (PHOTO.id, PHOTO.statement, True)
    assert (receipt.permit.id, receipt.permit.operation) == (GOOD.id, "resize")
    assert GOOD.wrapped[:32] not in output.to_bytes()
    assert [READER.open(each).content for each in (output, *output.attachments)] == [b"smaller", NOTE.content]


@pytest.mark.parametrize(
    "change",
    [
        {"by": sealer("transcriber")},
        {"origin": "billing"},
        {"message_id": "m-2"},
        {"purpose": "marketing"},
        {"to": ("billing",)},
        {"part": Part("raw", bytes(1024))},
        {"receipt": make_receipt(GOOD, seal(by=INTAKE), True)},
        {"receipt": make_receipt(GOOD._replace(terms=GOOD.terms.replace(b"resize", b"export")), PHOTO, True)},
    ],
    ids=["transformer", "origin", "message", "purpose", "recipient", "size", "input", "operation"],
)
def test_an_output_that_strays_from_its_permit_is_refused(change):
    with not_permitted():
        READER.open(stored(output_of(PHOTO, GOOD, **change)))


def test_an_output_needs_a_receipt_with_a_true_input():
    with not_permitted():
        verify_receipt(READER, PHOTO)
    unsigned = replace(PHOTO, signed=PHOTO.signed._replace(signature=bytes(64)))
    with refused("signature.invalid"):
        verify_receipt(READER, stored(output_of(unsigned, GOOD)))


def test_the_claim_of_deletion_is_signed():
    output = output_of(PHOTO, GOOD)
    with refused("signature.invalid"):
        READER.verify(forged(output, None, receipt=make_receipt(GOOD, PHOTO, False)))


def test_an_output_carries_only_its_inputs_attachments():
    with refused("part.tampered"):
        READER.verify(output_of(PHOTO, GOOD, attachments=(seal(by=INTAKE),)))


def test_receipts_do_not_nest():
    with pytest.raises(Malformed):
        stored(output_of(output_of(PHOTO, GOOD), GOOD))


def test_a_wrapped_key_cannot_be_moved_to_other_terms():
    other = permit_for(PHOTO, INTAKE, operation="export")
    with not_permitted():
        redeem(TRANSFORMER, other._replace(wrapped=GOOD.wrapped), PHOTO, NOW)


def test_a_transformer_that_skips_its_own_check_still_cannot_permit_a_job_on_its_output():
    output = output_of(PHOTO, GOOD, by=TRANSFORMER, formula=None)
    pretence = replace(output, signed=output.signed._replace(statement=output.statement._replace(receipt=None)))
    permit = permit_for(pretence, TRANSFORMER, transformer="transcriber")
    with not_permitted():
        redeem(sealer("transcriber"), permit, output, NOW)


def test_a_permit_that_names_another_transformer_is_not_redeemed_by_the_one_that_can_unwrap_it(monkeypatch):
    roster = INTAKE.keyring.roster
    key = roster.recipient_key("thumbnailer")
    monkeypatch.setattr(roster, "recipient_key", lambda _: key)
    with not_permitted():
        redeem(TRANSFORMER, permit_for(PHOTO, INTAKE, transformer="transcriber"), PHOTO, NOW)


def test_a_tampered_part_is_not_blamed_on_its_permit():
    with refused("part.tampered"):
        redeem(TRANSFORMER, GOOD, replace(PHOTO, body=FACE.body), NOW)


@pytest.mark.parametrize("value", [2**70, "\ud800"], ids=["huge", "no text"])
def test_parameters_that_json_cannot_hold_get_no_permit(value):
    with refused("format.malformed"):
        permit_for(PHOTO, INTAKE, parameters={"width": value})
