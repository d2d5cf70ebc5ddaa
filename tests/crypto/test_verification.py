"""Parts that their true origin signed, and that still do not hold."""

from dataclasses import replace

import pytest

from partseal.crypto.statement import STATEMENT, SignedStatement
from tests.support.sealing import output_of, permit_for, refused, seal, sealer

INTAKE, READER = sealer("intake"), sealer("radiologist")
FACE = seal(by=INTAKE, region_kinds=("face",))


@pytest.mark.parametrize(
    "attachment",
    [
        replace(seal(by=INTAKE, attachments=(FACE,)), attachments=()),
        replace(FACE, attachments=(FACE,)),
        READER.hand_over(FACE, "radiologist", ("colleague",)),
        output_of(FACE, permit_for(FACE, INTAKE), by=INTAKE),
    ],
    ids=["names attachments", "has attachments", "has a handover", "has a receipt"],
)
def test_an_attachment_brings_nothing_of_its_own_that_would_go_unverified(attachment):
    READER.verify(seal(by=INTAKE, attachments=(FACE,)))
    with refused("part.tampered"):
        READER.verify(replace(seal(by=INTAKE, attachments=(attachment,)), attachments=(attachment,)))


@pytest.mark.parametrize("error", [-1, 1])
def test_a_body_has_the_signed_size_as_well_as_the_signed_digest(error):
    signed = SignedStatement.from_fields(FACE.signed._replace(body_size=FACE.body_size + error).fields())
    misstated = replace(FACE, signed=signed._replace(signature=INTAKE.keyring.signing.sign(STATEMENT, signed.id)))
    READER.verify(misstated, body=False)
    with refused("part.tampered"):
        READER.verify(misstated)
