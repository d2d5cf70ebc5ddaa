"""What is signed about a part: its origin's statement and, for a transformer's output, the permit and the receipt.

A statement has two halves. The header is fixed before the body is written, and the part's key is derived from it. The
closing adds what is known only afterwards: the sizes and the body's digest. Nothing here is verified by being decoded.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from partseal.crypto import cbor, labels
from partseal.crypto.cbor import BOOL, BYTES, INT, LIST, MAYBE_BYTES, MAYBE_LIST, MAYBE_TEXT, TEXT
from partseal.model.label import Facts, Label
from partseal.model.part import Json

MAX_HEADER = 128 << 10
MAX_PERMIT = 16 << 10
MAX_ATTACHMENTS = 256
SALT_SIZE = 16

STATEMENT = b"statement"
PERMIT = b"permit"

_WHAT = "part's header"
_HEADER = (
    *(BYTES, MAYBE_BYTES, TEXT, MAYBE_TEXT, BYTES, TEXT, LIST, MAYBE_TEXT),
    *(BYTES, BOOL, MAYBE_TEXT, LIST, LIST, MAYBE_LIST),
)
_TERMS = (TEXT, BYTES, TEXT, BYTES, TEXT, BYTES, BYTES, LIST, INT, TEXT, INT)
SIGNED_SHAPE = (BYTES, INT, INT, BYTES, BYTES)


class Statement(NamedTuple):
    origin: str
    signer: str  # the origin, a node that speaks for it, or a transformer with a receipt
    message_id: str
    to: tuple[str, ...]  # the addressed recipients; () for a file
    purpose: str | None
    facts: Facts  # without `claims`
    label: Label
    filtered: bool
    size: int = 0  # of the content, rounded up as the padding rounds it; sealing fills it in
    urgency: str | None = None
    region_kinds: tuple[str, ...] = ()  # the kinds of protected region that all of it is, as an attachment always is
    receipt: Receipt | None = None  # on a transformer's output


class SignedStatement(NamedTuple):
    """`id` is what is signed. It covers the header, the body and, through the header, encapsulation and attachments."""

    id: bytes
    statement: Statement
    header: bytes
    header_digest: bytes
    key_id: bytes
    encapsulation_id: bytes | None
    attachment_ids: tuple[bytes, ...]
    body_size: int
    body_digest: bytes
    signature: bytes

    def fields(self) -> list[Any]:
        return [self.header, self.statement.size, self.body_size, self.body_digest, self.signature]

    @classmethod
    def from_fields(cls, fields: object, *, in_receipt: bool = False) -> SignedStatement:
        header, size, body_size, body_digest, signature = cbor.record(fields, SIGNED_SHAPE, "statement")
        values = cbor.record(cbor.decode(header, MAX_HEADER, _WHAT), _HEADER, _WHAT)
        salt, encapsulation_id, origin, signer, key_id, message_id, to, purpose = values[:8]
        labelled, filtered, urgency, region_kinds, attachment_ids, receipt = values[8:]
        if len(attachment_ids) > MAX_ATTACHMENTS:
            raise cbor.too_large("part", MAX_ATTACHMENTS, "attachments")
        if min(size, body_size) < 0 or (len(salt), len(body_digest)) != (SALT_SIZE, 32) or (in_receipt and receipt):
            raise cbor.malformed("statement")
        statement = Statement(
            origin,
            origin if signer is None else signer,
            message_id,
            cbor.items(to, str, "statement"),
            purpose,
            *labels.decode(labelled),
            filtered,
            size,
            urgency,
            cbor.items(region_kinds, str, "statement"),
            None if receipt is None else Receipt.from_fields(receipt),
        )
        header_digest = digest_header(header)
        return cls(
            statement_id(header_digest, size, body_size, body_digest),
            statement,
            header,
            header_digest,
            key_id,
            encapsulation_id,
            cbor.items(attachment_ids, bytes, "statement"),
            body_size,
            body_digest,
            signature,
        )


class Permit(NamedTuple):
    """One job that one transformer may do on one part. `wrapped` is that part's key, which only it can unwrap."""

    id: bytes
    signer: str
    key_id: bytes
    transformer: str
    transformer_key_id: bytes
    operation: str
    parameters: dict[str, Json]
    input: bytes  # the envelope's id
    produces: tuple[str, ...]
    max_size: int
    recipient: str
    expires: int
    terms: bytes  # the encoding of all the above but `id`
    wrapped_digest: bytes
    signature: bytes
    wrapped: bytes  # empty inside a receipt

    def __repr__(self) -> str:
        return f"<permit {self.id.hex()}>"

    def to_bytes(self) -> bytes:
        return cbor.encode([1, self.terms, self.wrapped, self.signature], 2 * MAX_PERMIT, "permit")

    @classmethod
    def from_bytes(cls, data: bytes) -> Permit:
        fields = cbor.decode_versioned(data, 2 * MAX_PERMIT, "permit")
        terms, wrapped, signature = cbor.record(fields, (BYTES, BYTES, BYTES), "permit")
        return cls.from_terms(terms, cbor.digest(b"wrapped key", wrapped), signature, wrapped)

    @classmethod
    def from_terms(cls, terms: bytes, wrapped_digest: bytes, signature: bytes, wrapped: bytes = b"") -> Permit:
        values = cbor.record(cbor.decode(terms, MAX_PERMIT, "permit"), _TERMS, "permit")
        try:
            values[5] = orjson.loads(values[5])
        except ValueError:
            raise cbor.malformed("permit") from None
        values[7] = cbor.items(values[7], str, "permit")
        if type(values[5]) is not dict or len(wrapped_digest) != 32:
            raise cbor.malformed("permit")
        permit_id = cbor.digest(PERMIT, wrapped_digest, terms)
        return cls._make((permit_id, *values, terms, wrapped_digest, signature, wrapped))


class Receipt(NamedTuple):
    """Ties an output to its permit and its input. `deleted` is the transformer's claim, which nothing can prove."""

    permit: Permit
    signed_input: SignedStatement
    deleted: bool

    @property
    def input(self) -> Statement:
        return self.signed_input.statement

    @property
    def input_id(self) -> bytes:
        return self.signed_input.id

    def fields(self) -> list[Any]:
        permit = self.permit
        return [permit.terms, permit.wrapped_digest, permit.signature, self.signed_input.fields(), self.deleted]

    @classmethod
    def from_fields(cls, fields: object) -> Receipt:
        *permit, signed_input, deleted = cbor.record(fields, (BYTES, BYTES, BYTES, LIST, BOOL), "receipt")
        return cls(Permit.from_terms(*permit), SignedStatement.from_fields(signed_input, in_receipt=True), deleted)


def encode_header(
    statement: Statement, salt: bytes, encapsulation_id: bytes | None, key_id: bytes, attachment_ids: tuple[bytes, ...]
) -> bytes:
    origin, signer, message_id, to, purpose, facts, label, filtered, _, urgency, region_kinds, receipt = statement
    if len(attachment_ids) > MAX_ATTACHMENTS:
        raise cbor.too_large("part", MAX_ATTACHMENTS, "attachments")
    before, after = _around_message_id(
        encapsulation_id, origin, signer, key_id, to, purpose, facts, label, filtered, urgency, region_kinds
    )
    end = _in_a_row(attachment_ids, receipt and receipt.fields()) if attachment_ids or receipt else _USUAL_END
    header = b"".join((_BEFORE_SALT, salt, before, cbor.encode_text(message_id, _WHAT), after, end))
    if len(header) > MAX_HEADER:
        raise cbor.too_large(_WHAT, MAX_HEADER)
    return header


def digest_header(header: bytes) -> bytes:
    return cbor.digest(b"header", header)


def statement_id(header_digest: bytes, size: int, body_size: int, body_digest: bytes) -> bytes:
    return cbor.digest(STATEMENT, header_digest, size.to_bytes(8), body_size.to_bytes(8), body_digest)


@lru_cache(maxsize=512)
def _around_message_id(
    encapsulation_id: bytes | None,
    origin: str,
    signer: str,
    key_id: bytes,
    to: tuple[str, ...],
    purpose: str | None,
    facts: Facts,
    label: Label,
    filtered: bool,
    urgency: str | None,
    region_kinds: tuple[str, ...],
) -> tuple[bytes, bytes]:
    """Most of a header is the same from message to message, and encoding it costs as much as encrypting a part."""
    before = _in_a_row(encapsulation_id, origin, None if signer == origin else signer, key_id)
    return before, _in_a_row(to, purpose, labels.encode(facts, label), filtered, urgency, region_kinds)


def _in_a_row(*values: object) -> bytes:
    """Return the values as they stand in a short array, after its one byte of length."""
    return cbor.encode(values, MAX_HEADER, _WHAT)[1:]


_BEFORE_SALT = cbor.encode([bytes(SALT_SIZE)] * len(_HEADER), MAX_HEADER, _WHAT)[:2]
_USUAL_END = _in_a_row((), None)
