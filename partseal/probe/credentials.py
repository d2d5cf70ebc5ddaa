"""The operator's own credentials: reading them from files, and presenting them."""

from __future__ import annotations

import base64
import codecs
import hashlib
import re
import secrets
import ssl
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from partseal.crypto.certificates import spiffe_name
from partseal.model.errors import InputError, Unauthenticated

if TYPE_CHECKING:
    from partseal.crypto.keyring import Keyring

_MAX_FILE = 1 << 20
_TOKEN = re.compile(r"(?:authorization:\s*)?(?:(?:bearer|dpop)\s+)?([\w.~+/-]+=*)", re.ASCII | re.IGNORECASE)


class Fault(StrEnum):
    """A credential that only the operator's own CA or issuer can make, and that must be refused."""

    EXPIRED = "expired-cert"
    FUTURE = "future-cert"
    WRONG_USE = "wrong-use-cert"
    REVOKED = "revoked-cert"
    EXPIRED_TOKEN = "expired-token"  # noqa: S105
    WRONG_AUDIENCE = "wrong-audience-token"


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """A client certificate with its key. `chain` starts with the leaf."""

    chain: tuple[x509.Certificate, ...]
    key: PrivateKeyTypes

    @property
    def leaf(self) -> x509.Certificate:
        return self.chain[0]

    def load_into(self, context: ssl.SSLContext) -> None:
        # `ssl` takes keys only from files, so the copy on disk is encrypted with a password that is never stored.
        password = secrets.token_hex(32).encode()
        encryption = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(each.public_bytes(serialization.Encoding.PEM) for each in self.chain)
            file.write(
                self.key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
            )
            file.flush()
            context.load_cert_chain(file.name, password=password)


@dataclass(frozen=True, repr=False)
class Identity:
    """What one caller presents. With nothing set, the caller is anonymous."""

    name: str | None = None
    certificate: Certificate | None = None
    token: str | None = None
    dpop_key: ec.EllipticCurvePrivateKey | None = None

    def headers(self, method: str, url: str, *, nonce: str | None = None, age: float = 0) -> dict[str, str]:
        """Return the headers that carry the token, with a new DPoP proof (RFC 9449) dated `age` seconds ago."""
        if self.token is None:
            return {}
        if self.dpop_key is None:
            return {"authorization": f"Bearer {self.token}"}
        from joserfc import jwk, jwt

        key = jwk.ECKey.import_key(self.dpop_key)
        claims = {
            "jti": secrets.token_hex(16),
            "htm": method,
            "htu": url.partition("?")[0],
            "iat": int(time.time() - age),
            "ath": base64url(hashlib.sha256(self.token.encode()).digest()),
            **({"nonce": nonce} if nonce else {}),
        }
        proof = jwt.encode({"typ": "dpop+jwt", "alg": "ES256", "jwk": key.as_dict(private=False)}, claims, key)
        return {"authorization": f"DPoP {self.token}", "dpop": proof}


ANONYMOUS = Identity()


@dataclass(frozen=True, repr=False)
class Credentials:
    """`minted` is a sound twin of the faulty certificates that were minted for this run, and is their control."""

    first: Identity = ANONYMOUS
    other: Identity | None = None
    roots: tuple[x509.Certificate, ...] = ()  # none means the system's
    certificates: Mapping[Fault, Certificate] = field(default_factory=dict)
    tokens: Mapping[Fault, str] = field(default_factory=dict)
    minted: Certificate | None = None
    keyring: Keyring | None = None
    real_key: str | None = None  # a service's own, which is looked for and never sent

    def all_tokens(self) -> list[str]:
        held = (identity.token for identity in (self.first, self.other) if identity and identity.token)
        return [*held, *self.tokens.values()]


def read_certificates(path: Path) -> tuple[x509.Certificate, ...]:
    """Read PEM or DER certificates, or raise InputError."""
    data = _read(path)
    try:
        if b"-----BEGIN" in data:
            return tuple(x509.load_pem_x509_certificates(data))
        return (x509.load_der_x509_certificate(data),)
    except ValueError:
        raise InputError(f"{path}: expected a certificate, in PEM or DER") from None


def read_certificate(path: Path, key_path: Path | None = None) -> Certificate:
    """Read a certificate and its key, which may be in the same file."""
    certificate = Certificate(read_certificates(path), _read_key(key_path or path))
    if certificate.key.public_key() != certificate.leaf.public_key():
        raise InputError(f"{key_path or path}: this is not the key of the first certificate in {path}")
    return certificate


def read_dpop_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = _read_key(path)
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path}: a DPoP key must be an EC key on P-256")
    return key


def read_token(path: Path) -> str:
    found = _TOKEN.fullmatch(_read(path).decode(errors="replace").strip().strip("\"'"))
    if not found:
        raise InputError(f"{path}: expected one access token on one line, and nothing else")
    return found[1]


def read_real_key(path: Path) -> str:
    found = re.fullmatch(r"(?:bearer +)?([ -~]{12,})", _read(path).decode(errors="replace").strip(), re.IGNORECASE)
    if not found:
        raise InputError(
            f"{path}: expected the key alone, on one line; under 12 characters it could be found by chance"
        )
    return found[1]


def principal_in(certificate: x509.Certificate) -> str | None:
    """Return the name in a certificate's SPIFFE id, if it has one."""
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (x509.ExtensionNotFound, ValueError):
        return None
    for uri in names.get_values_for_type(x509.UniformResourceIdentifier):
        with suppress(Unauthenticated):
            return spiffe_name(uri)[1]
    return None


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _read_key(path: Path) -> PrivateKeyTypes:
    data = _read(path)
    load = serialization.load_pem_private_key if b"-----BEGIN" in data else serialization.load_der_private_key
    try:
        return load(data, None)
    except TypeError:
        raise InputError(f"{path}: the key has a password; give a copy without one (`openssl pkey`)") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path}: expected a private key, in PEM or DER") from None


def _read(path: Path) -> bytes:
    """Return a file's bytes, less what editors, terminals and Windows add to text."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE + 1)
    if len(data) > _MAX_FILE:
        raise InputError(f"{path}: a credential's file may have at most 1 MiB")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        return data
    return "\n".join(line.strip() for line in text.splitlines()).encode()
