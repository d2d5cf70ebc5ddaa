"""The reusable half of a seal: one secret, locked to a formula, to one principal's own key, or to both at once."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from partseal.crypto import cbor, fabeo
from partseal.crypto.cbor import BYTES, INT, MAYBE_TEXT
from partseal.crypto.keyring import Keyring
from partseal.crypto.roster import Roster
from partseal.model.errors import TooLarge
from partseal.model.formula import Formula, FormulaError, parse

MAX_SIZE = 32 << 10
KEY_SIZE = 32
WRAPPED_SIZE = hpke.KEM.MLKEM768_X25519.enc_length() + KEY_SIZE + 16

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_SHA256 = hashes.SHA256()
_SHAPE = (BYTES, INT, MAYBE_TEXT, MAYBE_TEXT, BYTES, BYTES, BYTES)


class Encapsulation(NamedTuple):
    """Anyone can make one, so it says nothing of its maker. `id` is the hash of `encoded`."""

    id: bytes
    encoded: bytes
    authority: bytes
    epoch: int
    formula: Formula | None
    recipient: str | None
    recipient_key_id: bytes
    for_formula: bytes
    for_recipient: bytes

    @classmethod
    def make(cls, roster: Roster, formula: Formula | None, recipient: str | None) -> tuple[Encapsulation, bytes]:
        """Return a fresh encapsulation in the roster's epoch, and its secret."""
        if formula is None and recipient is None:
            raise ValueError("an encapsulation needs a formula or a recipient")
        key_id, public = (b"", None) if recipient is None else roster.recipient_key(recipient)
        terms = [roster.authority, roster.epoch, formula and formula.text, recipient, key_id]
        context = _context(terms)
        first = second = for_formula = for_recipient = b""
        if formula is not None:
            check_limits(formula)
            first, for_formula = fabeo.encapsulate(
                roster.authority_key(roster.authority), formula, roster.epoch, context
            )
        if public is not None:
            second = os.urandom(KEY_SIZE)
            for_recipient = wrap(second, public, context)
        made = decode(cbor.encode([*terms, for_formula, for_recipient], MAX_SIZE, "encapsulation"))
        return made, made._combine(first, second)

    def fits(self, keyring: Keyring) -> bool:
        """Say, without a pairing, whether the keyring has every key that this needs."""
        if self.recipient is not None and (
            self.recipient != keyring.name or keyring.recipient_secret(self.recipient_key_id) is None
        ):
            return False
        return self.formula is None or self._fitting(keyring.attribute_keys(self.authority, self.epoch)) is not None

    def secret(self, roster: Roster, keys: Iterable[fabeo.AttributeKey], keyring: Keyring | None = None) -> bytes:
        """Recover the secret with one of `keys`, and with the keyring's own key where one is needed. Raises Denied."""
        formula = self.formula
        context = _context(
            [self.authority, self.epoch, formula and formula.text, self.recipient, self.recipient_key_id]
        )
        first = second = b""
        if self.recipient is not None:
            if keyring is None:
                raise fabeo.unopenable()
            second = unwrap(self.for_recipient, keyring, self.recipient_key_id, context)
        if formula is not None:
            key = self._fitting(keys)
            if key is None:
                raise fabeo.unopenable()
            public = roster.authority_key(self.authority)
            first = fabeo.decapsulate(public, key, formula, self.epoch, self.for_formula, context)
        return self._combine(first, second)

    def _fitting(self, keys: Iterable[fabeo.AttributeKey]) -> fabeo.AttributeKey | None:
        return next((key for key in keys if self.formula and key.fits(self.formula, self.epoch)), None)

    def _combine(self, first: bytes, second: bytes) -> bytes:
        return HKDF(_SHA256, KEY_SIZE, salt=self.id, info=b"partseal/v1 secret").derive(first + second)


@lru_cache(maxsize=256)
def decode(data: bytes) -> Encapsulation:
    """Check the layout and the limits. No point is read until the part's signature has been verified."""
    fields = cbor.record(cbor.decode(data, MAX_SIZE, "encapsulation"), _SHAPE, "encapsulation")
    authority, epoch, text, recipient, key_id, for_formula, for_recipient = fields
    try:
        formula = None if text is None else parse(text)
    except FormulaError:
        raise cbor.malformed("encapsulation's formula") from None
    if not (
        (formula is not None or recipient is not None)
        and len(authority) == 4
        and epoch >= 0
        and (formula is None or formula.text == text)
        and len(for_formula) == (0 if formula is None else fabeo.ciphertext_size(formula))
        and (len(key_id), len(for_recipient)) == ((0, 0) if recipient is None else (4, WRAPPED_SIZE))
    ):
        raise cbor.malformed("encapsulation")
    return Encapsulation(id_of(data), data, authority, epoch, formula, recipient, key_id, for_formula, for_recipient)


def id_of(data: bytes) -> bytes:
    return cbor.digest(b"encapsulation", data)


def derive_part_key(secret: bytes, header_digest: bytes) -> bytes:
    """Return the key of the one part with this header. It tells nothing of the secret, or of another part's key.

    The header holds the signer, the label and a salt. So whoever signs another's ciphertext as its own, to have it
    opened under a laxer label, only gets a key that opens nothing.
    """
    return HKDFExpand(_SHA256, KEY_SIZE, b"partseal/v1 part key" + header_digest).derive(secret)


def check_limits(formula: Formula) -> None:
    """Joining formulas can pass the parser's limits, and then no reader would accept the result."""
    try:
        parse(formula.text)
    except FormulaError as error:
        raise TooLarge("format.too-large", str(error)) from None


def wrap(key: bytes, public: hpke.MLKEM768X25519PublicKey, context: bytes) -> bytes:
    return _SUITE.encrypt(key, public, info=context)


def unwrap(wrapped: bytes, keyring: Keyring, key_id: bytes, context: bytes) -> bytes:
    private = keyring.recipient_secret(key_id)
    if private is None:
        raise fabeo.unopenable()
    try:
        return _SUITE.decrypt(wrapped, private, info=context)
    except (InvalidTag, ValueError):
        raise fabeo.unopenable() from None


def _context(terms: object) -> bytes:
    return cbor.digest(b"encapsulation terms", cbor.encode(terms, MAX_SIZE, "encapsulation"))
