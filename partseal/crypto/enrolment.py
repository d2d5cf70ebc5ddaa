"""What a principal sends to be enrolled, to renew or to rotate: public keys only, and proof that it holds them."""

from __future__ import annotations

from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from partseal.crypto import recipient
from partseal.crypto.keyring import Secrets
from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.crypto.roster import Roster
from partseal.crypto.signing import PUBLIC_SIZE, SigningKey, verify
from partseal.model.errors import Denied

_DOMAIN = b"key-request"
_LAPSED = b"partseal lapsed certificate\0"
_ECDSA = ec.ECDSA(hashes.SHA256())


class KeyRequest(NamedTuple):
    """It exists only once its sender has shown that it holds `signer`, `signing` and `tls`."""

    name: str
    issued: int
    signer: bytes  # the key that vouches for the request: the principal's current one, or at enrolment `signing`
    signing: bytes
    recipient: bytes
    tls: ec.EllipticCurvePublicKey | None  # None when it wants no certificate

    @classmethod
    def from_bytes(cls, data: bytes) -> KeyRequest:
        with unpacked("key request", data) as outer, unpacked("key request body", outer["body"]) as fields:
            body, point = outer["body"], fields["tls"]
            request = cls(
                typed(fields["name"], str),
                typed(fields["issued"], int),
                sized(fields["signer"], PUBLIC_SIZE),
                sized(fields["signing"], PUBLIC_SIZE),
                sized(fields["recipient"], recipient.PUBLIC_SIZE),
                None if point is None else ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point),
            )
            # A key that cannot be encrypted to would otherwise stop every later change of epoch.
            recipient.wrap(request.recipient, b"", b"")
            verify(request.signer, _DOMAIN, body, typed(outer["by_signer"], bytes))
            verify(request.signing, _DOMAIN, body, typed(outer["by_signing"], bytes))
            if request.tls is not None:
                try:
                    request.tls.verify(typed(outer["by_tls"], bytes), body, _ECDSA)
                except InvalidSignature:
                    raise Denied("signature.invalid") from None
        return request


def key_request(
    secrets: Secrets,
    *,
    now: float,
    roster: Roster | None = None,
    tls: ec.EllipticCurvePrivateKey | None = None,
    rotate: bool = False,
) -> bytes:
    """Ask for the newest of `secrets` to be enrolled. With a roster, ask to keep the listed keys, or to `rotate`."""
    signer: SigningKey = secrets.signing[-1] if roster is None else secrets.signing_key(roster)
    chosen = -1 if rotate else secrets.signing.index(signer)
    point = tls and tls.public_key().public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )
    fields = {
        "name": secrets.name,
        "issued": int(now),
        "signer": signer.public,
        "signing": secrets.signing[chosen].public,
        "recipient": secrets.recipient[chosen].public,
        "tls": point,
    }
    body = pack("key request body", fields)
    proofs = {
        "by_signer": signer.sign(_DOMAIN, body),
        "by_signing": secrets.signing[chosen].sign(_DOMAIN, body),
        "by_tls": tls and tls.sign(body, _ECDSA),
    }
    return pack("key request", {"body": body, **proofs})


def lapsed_request(request: bytes, certificate: bytes, key: ec.EllipticCurvePrivateKey) -> bytes:
    """Add to a key request the proof that TLS would give, for a certificate (as PEM) that TLS no longer accepts."""
    signature = key.sign(_LAPSED + request, _ECDSA)
    return pack("lapsed request", {"request": request, "certificate": certificate, "signature": signature})


def read_lapsed_request(data: bytes) -> tuple[bytes, x509.Certificate]:
    """Return the key request, and a certificate whose key its sender holds. Nothing else is checked."""
    with unpacked("lapsed request", data) as fields:
        request = typed(fields["request"], bytes)
        try:
            certificate = x509.load_pem_x509_certificate(fields["certificate"])
            public = certificate.public_key()
            if not isinstance(public, ec.EllipticCurvePublicKey):
                raise ValueError
            public.verify(typed(fields["signature"], bytes), _LAPSED + request, _ECDSA)
        except (InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            raise Denied("signature.invalid") from None
    return request, certificate
