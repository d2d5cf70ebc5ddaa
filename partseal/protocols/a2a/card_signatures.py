"""Signatures on agent cards: detached JWS over RFC 8785 JSON, as the SDKs make and check them."""

from contextlib import suppress
from typing import Any

import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from joserfc import jws
from joserfc.errors import JoseError, UnsupportedAlgorithmError
from joserfc.jwk import KeySet, OKPKey
from joserfc.util import json_b64encode, urlsafe_b64encode

from partseal.crypto.signing import Seed
from partseal.custody.keys import HeldKey
from partseal.protocols.a2a.card_forms import as_signed
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import Fault

# No shared secrets and no "none".
_ALGORITHMS = ("EdDSA", "Ed25519", *(family + bits for family in ("ES", "RS", "PS") for bits in ("256", "384", "512")))


class _Registry(jws.JWSRegistry):
    max_header_length = 8192
    max_payload_length = 4 << 20

    def get_alg(self, name: str) -> Any:
        # The library warns of the name "EdDSA", but the Python SDK's verifier knows Ed25519 by no other.
        if name not in _ALGORITHMS:
            raise UnsupportedAlgorithmError
        return self.algorithms[name]


_REGISTRY = _Registry(strict_check_header=False)


class CardSigner:
    """Signs cards with an Ed25519 key. Its `kid` is the public key's RFC 7638 thumbprint."""

    def __init__(self, seed: Seed) -> None:
        key = Ed25519PrivateKey.from_private_bytes(seed) if isinstance(seed, bytes) else seed
        public = Ed25519PublicKey.from_public_bytes(key.public) if isinstance(key, HeldKey) else key.public_key()
        self._sign, self._key = key.sign, OKPKey.import_key(public)
        self._key.ensure_kid()

    def public_keys(self) -> Node:
        """Return the JWKS that callers verify against."""
        return {"keys": [self._key.as_dict(private=False)]}

    def sign(self, known: Node) -> Node:
        header = {"alg": "EdDSA", "typ": "JOSE", "kid": self._key.kid}
        # The library signs only with a key whose secret it can read.
        protected = json_b64encode(header)
        signature = self._sign(protected + b"." + urlsafe_b64encode(_canonical(as_signed(known))))
        return {"protected": protected.decode(), "signature": urlsafe_b64encode(signature).decode()}


def is_signed_by(card: Node, known: Node, trusted: KeySet) -> bool:
    """Whether one of these keys signed the card. A key or key address in the card itself is never used."""
    as_it_came = {name: value for name, value in card.items() if name != "signatures"}
    for form in (as_signed(known), as_it_came):
        payload = urlsafe_b64encode(_canonical(form)).decode()
        for entry in known.get("signatures", ()):
            token = f"{entry.get('protected')}.{payload}.{entry.get('signature')}"
            for key in trusted.keys:
                with suppress(JoseError, ValueError, TypeError):
                    jws.deserialize_compact(token, key, registry=_REGISTRY)
                    return True
    return False


def _canonical(card: Node) -> bytes:
    try:
        return rfc8785.dumps(card)
    except rfc8785.CanonicalizationError:
        raise Fault("a number is too large to be signed exactly") from None
