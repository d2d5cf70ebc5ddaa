"""What only makes a search quicker must not change what it finds."""

import random

import pytest

from partseal.content import embedded
from partseal.content.detectors import BUILT_IN
from partseal.content.matching import _may_be_base64

NUMBERS = "536-90-4399|536.90.4399|536904399|4111 1111 1111 1111|378282246310005|6011000990139424|2223003122003222"
NUMBERS += "|5555555555554444|+44 20 7946 0958|(415) 555-0134|1-415-555-0134|4155550134|ssn |phone |.|-| |\n|0|é"
RUNS = "U1NOIDUzNi05MC00Mzk5|aGVsbG8gd29ybGQsIGhlbGxv|slow-healing|QUJD|abc|\r\n|\n| |=|/|%41"


def texts(pieces):
    chance = random.Random(7)
    return ["".join(chance.choices(pieces.split("|"), k=chance.randint(1, 7))) for _ in range(2000)]


@pytest.mark.parametrize("name", [name for name, each in BUILT_IN.items() if each.first])
def test_skipping_to_a_first_character_misses_nothing(name):
    quick, plain = (
        [[*each.find(text)] for text in texts(NUMBERS)] for each in (BUILT_IN[name], BUILT_IN[name]._replace(first=""))
    )
    assert quick == plain and any(plain)


def test_a_text_that_holds_a_payload_is_never_ruled_out():
    holding = [text for text in texts(RUNS) if any(embedded.payloads(text))]
    assert holding and all(_may_be_base64(text.encode()) for text in holding)
