"""Ed25519 signatures. Each is made under a domain, so that one kind of statement never passes for another."""

import hashlib
import os
from typing import TypeAlias

from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import CryptoError

from partseal.custody.keys import HeldKey
from partseal.model.errors import Denied

SIGNATURE_SIZE = 64
PUBLIC_SIZE = 32

Seed: TypeAlias = bytes | HeldKey
"""All that is needed to sign: the key's 32 bytes, or where they are held."""


class SigningKey:
    __slots__ = ("_expanded", "key_id", "public", "seed")
    held: HeldKey | None = None  # if set, signing waits for it, and must be kept off the event loop

    def __init__(self, seed: bytes) -> None:
        self.seed: Seed = seed
        self.public, self._expanded = crypto_sign_seed_keypair(seed)
        self.key_id = key_id_of(self.public)

    @classmethod
    def generate(cls) -> "SigningKey":
        return cls(os.urandom(32))

    def __repr__(self) -> str:
        return f"<signing key {self.key_id.hex()}>"

    def sign(self, domain: bytes, payload: bytes) -> bytes:
        return crypto_sign(_framed(domain, payload), self._expanded)[:SIGNATURE_SIZE]


class HeldSigningKey(SigningKey):
    held: HeldKey

    def __init__(self, held: HeldKey) -> None:
        self.seed = self.held = held
        self.public, self.key_id = held.public, key_id_of(held.public)

    def sign(self, domain: bytes, payload: bytes) -> bytes:
        return self.held.sign(_framed(domain, payload))


def verify(public: bytes, domain: bytes, payload: bytes, signature: bytes) -> None:
    """Return only if the holder of `public` signed `payload` under `domain`; otherwise raise Denied."""
    # libsodium reads the signature and the message as one string, so a wrong length would shift bytes between them.
    if len(signature) != SIGNATURE_SIZE or len(public) != PUBLIC_SIZE:
        raise Denied("signature.invalid")
    try:
        crypto_sign_open(signature + _framed(domain, payload), public)
    except CryptoError:
        raise Denied("signature.invalid") from None


def key_id_of(public: bytes) -> bytes:
    """Return the four bytes that tell one owner's keys apart. They pick a key, and prove nothing."""
    return hashlib.sha256(public).digest()[:4]


def _framed(domain: bytes, payload: bytes) -> bytes:
    # The same key signs audit checkpoints, and in custody cards too. Both are text, so the NUL keeps them apart.
    return b"\0partseal%c%b%b" % (len(domain), domain, payload)
