"""Formulas. What parses has one canonical text, which parses to the same formula: ciphertexts carry that text."""

import re

from fuzz import ROOT
from partseal.model.formula import MAX_LEAVES, MAX_LENGTH, FormulaError, parse

WORDS = [word.encode() for word in (" AND ", " OR ", " not ", "(", ")", ":", '"', '\\"', "\\\\", "a:b", "and:", "or:")]
WORDS += [letter.encode() for letter in "ßİŉǰΐﬃ\u0301\u0345\u00a0\u2000\u2028\u212a\u037e\u1fef\u0085"]


def seeds():
    for path in sorted((ROOT / "partseal" / "policy" / "starters").glob("*.yaml")):
        yield from re.findall(rb"^ +(?:readers|senders|nodes): (\S+:.*)$", path.read_bytes(), re.MULTILINE)
    yield '(a:1 OR (b:2 and Ward:"Süd \\"3\\"")) AND (a:1 or c:x:y)'.encode()
    yield b"a:1 OR b:1 AND (" * 8 + b"c:1" + b")" * 8
    yield " OR ".join(f"n:{number}" for number in range(MAX_LEAVES)).encode()
    yield b"a:" + b"x" * (MAX_LENGTH - 2)
    yield ("a:" + "ß" * (MAX_LENGTH // 2 - 1)).encode()


def check(data):
    text = data.decode(errors="surrogateescape")
    try:
        formula = parse(text)
    except FormulaError as error:
        assert 0 <= error.offset <= len(text)
        return
    assert parse(formula.text) == formula
    assert formula.satisfied_by({*formula.leaves()}) and not formula.satisfied_by(set())
