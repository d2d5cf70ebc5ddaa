"""Sealed parts and files. What parses has one encoding, and nothing opens but what a signer really made."""

import json
from contextlib import suppress

from fuzz import SAMPLES, trees
from partseal.crypto.envelope import MAGIC, Envelope
from partseal.crypto.permits import Permit
from partseal.model.errors import Malformed, Refused, TooLarge
from tests.support.sealing_vectors import sealers

VECTORS = SAMPLES / "sealing"
INDEX = json.loads((VECTORS / "vectors.json").read_text())
READER = sealers(INDEX["keys"])[INDEX["reader"]]
WORDS = [MAGIC, b"\x80", b"\xa0", b"\xf6", b"\x9f", b"\xc2", b"\x1b" + b"\xff" * 8, bytes(4)]

_GOOD = {(VECTORS / name).read_bytes() for name, vector in INDEX["vectors"].items() if "part" in vector}


def _signatures(envelope):
    return {(each.id, each.signed.signature) for each in (envelope, *envelope.attachments)}


def _really_signed():
    """Some bad vectors are signed too: they fail only when they are opened."""
    for path in VECTORS.glob("*.sealed"):
        with suppress(Refused):
            READER.verify(envelope := Envelope.from_bytes(path.read_bytes()), body=False)
            yield from _signatures(envelope)


_SIGNED = {*_really_signed()}
_BODIES = {each.id: each.body for whole in map(Envelope.from_bytes, _GOOD) for each in (whole, *whole.attachments)}


def seeds():
    for path in sorted([*VECTORS.glob("*.sealed"), *VECTORS.glob("*.permit")]):
        if path.stat().st_size < 16384:
            yield path.read_bytes()
    yield from sorted(Envelope.from_bytes(data).head_bytes() for data in _GOOD)


def check(data):
    with suppress(Malformed, TooLarge):
        Permit.from_bytes(data).to_bytes()
    with suppress(Refused):
        READER.verify(head := Envelope.from_head(data), body=False)
        assert _signatures(head) <= _SIGNED
    try:
        envelope = Envelope.from_bytes(data)
    except (Malformed, TooLarge):
        return
    assert envelope.to_bytes() == data
    READER.can_open(envelope)
    with suppress(Refused):
        READER.verify(envelope)
        assert _signatures(envelope) <= _SIGNED
        READER.open(envelope)
        assert _BODIES.get(envelope.id) == envelope.body


def change(data, chance):
    if not data.startswith(MAGIC):
        return trees.changed_cbor(data, chance)
    blocks, rest = [], data[len(MAGIC) + 1 :]
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        blocks, rest = [*blocks, rest[4:end]], rest[end:]
    place = chance.randrange(len(blocks))
    blocks[place] = trees.changed_cbor(blocks[place], chance)
    return data[: len(MAGIC) + 1] + b"".join(len(block).to_bytes(4) + block for block in blocks)
