"""Whoever signs a statement or a permit chooses its fields, so a signature says nothing of their shape."""

import cbor2
import pytest

from partseal.crypto.statement import Permit, SignedStatement
from tests.support.sealing import permit_for, refused, seal, sealer

INTAKE = sealer("intake")
PART = seal(by=INTAKE)
PERMIT = permit_for(PART, INTAKE)


def with_item(encoded, place, value):
    items = cbor2.loads(encoded)
    assert type(items[place]) is type(value)
    items[place] = value
    return cbor2.dumps(items)


@pytest.mark.parametrize(
    ("place", "value"),
    [(0, bytes(15)), (6, [["radiologist"]]), (11, [1]), (12, ["id"])],
    ids=["salt", "recipients", "region kinds", "attachments"],
)
def test_a_header_with_a_field_of_the_wrong_shape_is_refused(place, value):
    header, *closing = PART.signed.fields()
    with refused("format.malformed"):
        SignedStatement.from_fields([with_item(header, place, value), *closing])


@pytest.mark.parametrize("length", [0, 31, 33])
def test_a_digest_has_32_bytes(length):
    with refused("format.malformed"):
        SignedStatement.from_fields(PART.signed._replace(body_digest=bytes(length)).fields())
    with refused("format.malformed"):
        Permit.from_terms(PERMIT.terms, bytes(length), PERMIT.signature)


@pytest.mark.parametrize(
    ("place", "value"),
    [(5, b"{"), (5, b"[]"), (5, b"null"), (7, [1])],
    ids=["no JSON", "a list of parameters", "null parameters", "produces"],
)
def test_a_permit_with_a_term_of_the_wrong_shape_is_refused(place, value):
    with refused("format.malformed"):
        Permit.from_terms(with_item(PERMIT.terms, place, value), PERMIT.wrapped_digest, PERMIT.signature)
