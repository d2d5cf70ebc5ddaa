"""DPoP (RFC 9449): proof that the caller holds the key that its token is bound to, good for one request."""

import base64
import hashlib
from typing import Any
from urllib.parse import unquote, urlsplit

import jiter
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import Key

from partseal.identity.issuers import public_key
from partseal.model.errors import Unauthenticated
from partseal.settings.config import ALGORITHMS, Limits
from partseal.state import Store

MAX_LENGTH = 16384
# joserfc lets these out as well as its own errors, for a header of the wrong shape.
UNREADABLE = (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Signed:
    """A JWT that is parsed, and not to be believed until `is_signed_by` says so. Raises one of UNREADABLE."""

    def __init__(self, text: str, algorithms: tuple[str, ...]) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError
        # Issuers add headers of their own, and a proof's header holds a whole key.
        self._registry = jws.JWSRegistry(algorithms=list(algorithms), strict_check_header=False)
        self._registry.max_header_length = MAX_LENGTH
        # Keycloak and many clients still say "EdDSA", which RFC 9864 renamed. Both names mean Ed25519 here.
        self._registry.algorithms = {**self._registry.algorithms, "EdDSA": self._registry.algorithms["Ed25519"]}
        self._parsed = jws.extract_compact(text.encode("ascii"), registry=self._registry)
        self.header: dict[str, Any] = self._parsed.headers()
        self.claims: dict[str, Any] = jiter.from_json(
            self._parsed.payload, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys"
        )
        if not isinstance(self.claims, dict) or "crit" in self.header or "b64" in self.header:
            raise ValueError

    def is_signed_by(self, key: Key) -> bool:
        try:
            return jws.validate_compact(self._parsed, key, registry=self._registry)
        except UNREADABLE:
            return False


class Proofs:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._skew = limits.clock_skew
        self._life = limits.message_life

    async def spend(
        self, text: str, *, token: str | None, key_digest: str | None, method: str, url: str, now: float
    ) -> str:
        """Accept a proof once and return its key's thumbprint, or raise Unauthenticated.

        `token` and `key_digest` are None only in a request for a token, where the proof names a key of its own.
        """
        claims, key_digest = _verified_claims(text, key_digest)
        issued, proof_id = claims.get("iat"), claims.get("jti")
        if not isinstance(proof_id, str) or not proof_id or not isinstance(issued, int | float):
            raise _invalid("it needs a jti and an iat")
        if claims.get("htm") != method or not _same_target(claims.get("htu"), url):
            raise _invalid("it is for another method or URL")
        if token is not None and claims.get("ath") != digest(token.encode()):
            raise _invalid("it is for another token")
        if not now - self._life - self._skew <= issued <= now + self._skew:
            raise Unauthenticated("proof.expired", "the DPoP proof's time is too far from now")
        record = b"proof:" + hashlib.sha256(f"{key_digest} {proof_id}".encode()).digest()[:16]
        # One more skew than the proof can live, since replicas' clocks differ too.
        if not await self._store.claim(record, self._life + 3 * self._skew, dated=True):
            raise Unauthenticated("proof.reused", "the DPoP proof has been used before")
        if self._store.may_have_lost(issued - self._skew):
            raise Unauthenticated("proof.reused", "the DPoP proof is from before this node lost its records")
        return key_digest


def digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _verified_claims(text: str, key_digest: str | None) -> tuple[dict[str, Any], str]:
    try:
        proof = Signed(text, ALGORITHMS)
        key = public_key(proof.header["jwk"])
    except UNREADABLE:
        raise _invalid("the request needs exactly one, a JWT with a public key in its header") from None
    if proof.header.get("typ") != "dpop+jwt":
        raise _invalid('its type must be "dpop+jwt"')
    if key_digest not in (None, thumbprint := key.thumbprint()) or not proof.is_signed_by(key):
        raise _invalid("it is not signed by the key that the token is bound to")
    return proof.claims, thumbprint


def _same_target(stated: object, url: str) -> bool:
    try:
        return isinstance(stated, str) and _target(stated) == _target(url)
    except ValueError:
        return False


def _target(url: str) -> tuple[object, ...]:
    parts = urlsplit(url)
    segments = [unquote(segment) for segment in (parts.path or "/").split("/")]
    return parts.scheme, parts.hostname, parts.port or (80 if parts.scheme == "http" else 443), segments


def _invalid(cause: str) -> Unauthenticated:
    return Unauthenticated("proof.invalid", f"the DPoP proof does not hold: {cause}")
