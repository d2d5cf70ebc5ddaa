"""A principal's own encryption key, for what only it may read: ML-KEM-768 with X25519."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from partseal.crypto.signing import key_id_of
from partseal.model.errors import Denied

SEED_SIZE = 64 + 32
PUBLIC_SIZE = 1184 + 32

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class RecipientKey:
    __slots__ = ("key_id", "public", "secret", "seed")

    def __init__(self, seed: bytes) -> None:
        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:64])
        curve = x25519.X25519PrivateKey.from_private_bytes(seed[64:])
        self.seed = seed
        self.secret = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.public = lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()
        self.key_id = key_id_of(self.public)

    @classmethod
    def generate(cls) -> "RecipientKey":
        return cls(os.urandom(SEED_SIZE))

    def __repr__(self) -> str:
        return f"<recipient key {self.key_id.hex()}>"

    def unwrap(self, wrapped: bytes, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(wrapped, self.secret, info=context)
        except (InvalidTag, ValueError):
            raise Denied("key.unopenable", "it is damaged, or meant for another key") from None


def public_key(public: bytes) -> hpke.MLKEM768X25519PublicKey:
    """Read `RecipientKey.public`, or raise ValueError."""
    return hpke.MLKEM768X25519PublicKey(
        mlkem.MLKEM768PublicKey.from_public_bytes(public[:-32]), x25519.X25519PublicKey.from_public_bytes(public[-32:])
    )


def wrap(public: bytes, secret: bytes, context: bytes) -> bytes:
    """Encrypt `secret` to one principal. It says nothing of who did so."""
    return _SUITE.encrypt(secret, public_key(public), info=context)
