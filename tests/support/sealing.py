"""A small cast with keys, and short ways to make its parts and packets."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from unittest.mock import patch

import cbor2
import pytest

from partseal.crypto import cbor
from partseal.crypto.envelope import Envelope
from partseal.crypto.frames import EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import start_packet
from partseal.crypto.permits import issue_permit, make_receipt
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import STATEMENT, SignedStatement, Statement, encode_header
from partseal.model.errors import Refused
from partseal.model.formula import parse
from partseal.model.label import Facts, Label
from partseal.model.part import Part
from tests.support.keys import keyrings

CAST = {
    "intake": {"org:mercy", "role:intake"},
    "coordinator": {"org:mercy", "role:coordinator"},
    "radiologist": {"org:mercy", "role:radiologist"},
    "colleague": {"org:mercy", "role:radiologist"},
    "billing": {"org:mercy", "role:billing"},
    "gateway": set(),
    "thumbnailer": set(),
    "transcriber": set(),
}
READERS = parse("role:radiologist AND org:mercy")
LABEL = Label(("imaging",), confidentiality="high", readers=(READERS,), sealed=True, seal_to=READERS)
NOTE = Part("text", "fracture of the left radius", "text/plain", "jane-doe.txt", {"ward": "oncology"})
NOW = 1_800_000_000
SKELETON = b'{"method":"SendMessage"}'


@cache
def _keyrings():
    return keyrings(CAST)


def sealer(name):
    """Return a Sealer with empty caches."""
    # Some tests seal when they are collected and issue a permit much later, by when a real sealer has forgotten.
    with patch("partseal.crypto.sealer._SECRET_SECONDS", float("inf")):
        return Sealer(_keyrings()[name])


def statement(name="intake", **changes):
    return Statement(name, name, "m-1", ("radiologist",), "treatment", Facts("text/plain"), LABEL, True)._replace(
        **changes
    )


def seal(part=NOTE, *, by=None, formula=READERS, end_to_end=None, attachments=(), **changes):
    by = by or sealer("intake")
    return by.seal(
        part, statement(by.keyring.name, **changes), formula=formula, end_to_end=end_to_end, attachments=attachments
    )


def permit_for(envelope, by, **changes):
    terms = {"transformer": "thumbnailer", "operation": "resize", "parameters": {"width": 64}, "expires": NOW + 60}
    output = {"produces": ("image/png",), "max_size": 1000, "recipient": "radiologist"}
    return issue_permit(by, envelope, **{**terms, **output, **changes})


def output_of(envelope, permit, part=NOTE, by=None, **changes):
    fields = {"origin": "intake", "receipt": make_receipt(permit, envelope, True), **changes}
    return seal(part, by=by or sealer("thumbnailer"), **fields)


def packet_of(*envelopes, by=None, hop=None, skeleton=SKELETON, permits=None, **changes):
    by = by or sealer("intake")
    name, entries = by.keyring.name, tuple(Entry(envelope.id) for envelope in envelopes)
    manifest = Manifest("request", name, "radiologist", "m-1", "treatment", NOW, NOW + 60, bytes(8), b"", entries)
    carried = {index: (envelope,) for index, envelope in enumerate(envelopes)}
    hop = hop or Hop(name, "radiologist")
    return start_packet(by.keyring, manifest._replace(**changes), hop, skeleton, carried, permits)


def framed(packet, known=()):
    return b"".join(encode_packet(packet, known))


def unframed(data, encapsulations=None, max_size=1 << 30):
    reader = FrameReader(max_size=max_size, encapsulations=encapsulations or EncapsulationCache())
    packets = reader.feed(data)
    reader.close()
    (packet,) = packets
    return packet


def flips(data):
    """Yield `data` with each byte changed in turn, in a bit that moves along."""
    for place, byte in enumerate(data):
        yield data[:place] + bytes([byte ^ 1 << place % 8]) + data[place + 1 :]


def stored(envelope):
    return Envelope.from_bytes(envelope.to_bytes())


def forged(envelope, by, body=None, **changes):
    """Return the envelope with another statement or body: signed anew `by` a Sealer, or with its old signature."""
    old = envelope.signed
    body = envelope.body if body is None else body
    said = envelope.statement._replace(**changes)
    key_id = by.keyring.signing.key_id if by else old.key_id
    locked = envelope.encapsulation
    header = encode_header(said, cbor2.loads(old.header)[0], locked and locked.id, key_id, old.attachment_ids)
    signed = SignedStatement.from_fields([header, said.size, len(body), sha256(body).digest(), old.signature])
    if by:
        signed = signed._replace(signature=by.keyring.signing.sign(STATEMENT, signed.id))
    return replace(envelope, signed=signed, body=body)


@contextmanager
def refused(rule):
    with pytest.raises(Refused) as caught:
        yield caught
    assert caught.value.rule == rule


def mutations(value):
    """Yield a CBOR value with each item in turn dropped, doubled or of another type, in embedded CBOR too."""
    yield from (None, True, -1, 2**64 - 1, 1.5, "", "x", b"", b"\x80", [], [[]], {}, {0: 0})
    if isinstance(value, bytes):
        with suppress(Refused):
            inner = cbor.decode(value, len(value), "value")
            yield from map(cbor2.dumps, mutations(inner))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: changed} for changed in mutations(item))
    elif isinstance(value, list):
        for place, item in enumerate(value):
            for changed in ([], [item, item], *([each] for each in mutations(item))):
                yield [*value[:place], *changed, *value[place + 1 :]]
