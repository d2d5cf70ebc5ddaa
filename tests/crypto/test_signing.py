import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from partseal.crypto.signing import SigningKey, verify
from partseal.model.errors import Denied

KEY = SigningKey(bytes(range(32)))
SIGNATURE = KEY.sign(b"ab", b"cd")


def test_another_library_verifies_the_documented_bytes():
    Ed25519PublicKey.from_public_bytes(KEY.public).verify(SIGNATURE, b"\0partseal\x02abcd")
    verify(KEY.public, b"ab", b"cd", SIGNATURE)


@pytest.mark.parametrize(
    ("public", "domain", "payload", "signature"),
    [
        (KEY.public, b"xy", b"cd", SIGNATURE),
        (KEY.public, b"a", b"bcd", SIGNATURE),
        (KEY.public, b"ab", b"ce", SIGNATURE),
        (KEY.public, b"ab", b"cd", SIGNATURE[:-1]),
        (KEY.public[:-1], b"ab", b"cd", SIGNATURE),
        (SigningKey(bytes(32)).public, b"ab", b"cd", SIGNATURE),
        (b"\1" + bytes(31), b"ab", b"cd", b"\1" + bytes(63)),
    ],
    ids=["domain", "boundary", "payload", "short", "short key", "other key", "identity point"],
)
def test_anything_else_is_denied(public, domain, payload, signature):
    with pytest.raises(Denied, match=r"signature\.invalid"):
        verify(public, domain, payload, signature)


def test_a_long_signature_cannot_swallow_the_start_of_the_message():
    signature = KEY.sign(b"ab", b"\0partseal\x02xyz")
    with pytest.raises(Denied):
        verify(KEY.public, b"xy", b"z", signature + b"\0partseal\x02ab")
