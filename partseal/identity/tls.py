"""TLS 1.3 at both ends of a connection, and the principal that a certificate names.

No session is resumed.
"""

import os
import ssl
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.crypto.certificates import spiffe_name
from partseal.keys.home import Folder
from partseal.model.errors import InputError, Unauthenticated
from partseal.settings.config import Config


class Leaf(NamedTuple):
    """What a certificate says. Reading it verifies nothing."""

    uri: str | None  # None unless it has exactly one, as an X.509-SVID does
    serial: int
    starts: float
    ends: float


class Files(NamedTuple):
    cert: Path
    key: Path
    ca: Path


def files_of(config: Config, folder: Folder) -> Files:
    own = config.identity
    return Files(own.cert or folder.cert, own.key or folder.key, own.ca or folder.ca)


def server_context(config: Config, folder: Folder) -> ssl.SSLContext:
    """Require a client certificate, unless a token can stand in for one. Raises InputError."""
    context = context_of(ssl.PROTOCOL_TLS_SERVER, files_of(config, folder))
    context.verify_mode = ssl.CERT_OPTIONAL if config.identity.issuers else ssl.CERT_REQUIRED
    context.num_tickets = 0  # a resumed session would skip the check of the chain
    return context


def client_context(config: Config, folder: Folder) -> ssl.SSLContext:
    """Check the server's chain and host name. Whether it is the right principal is for `peer_name` to show."""
    return context_of(ssl.PROTOCOL_TLS_CLIENT, files_of(config, folder))


def stamp(config: Config, folder: Folder) -> tuple[object, ...]:
    """Return a value that changes when the certificate, its key or the CA file does."""
    return tuple(map(file_stamp, files_of(config, folder)))


def file_stamp(path: Path) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def peer_name(certificate: bytes, config: Config) -> str:
    """Return the principal in a DER certificate that TLS has verified, or raise Unauthenticated."""
    uri = read_leaf(certificate).uri
    if uri is None:
        raise Unauthenticated("certificate.invalid", "the certificate must have exactly one URI, its SPIFFE id")
    identity = config.identity
    if uri in identity.spiffe_ids:
        return identity.spiffe_ids[uri]
    domain, name = _spiffe_name(uri)
    if domain != (identity.trust_domain or _own_domain(config.home, config.name, identity.cert)):
        raise Unauthenticated("certificate.foreign", "the certificate is from another trust domain")
    return name


def certificate_of(scope: Mapping[str, Any]) -> bytes | None:
    """Return the DER of the client's verified certificate, from the ASGI `tls` extension."""
    tls = (scope.get("extensions") or {}).get("tls")
    if not tls or tls.get("client_cert_error"):
        return None
    pem = next(iter(tls.get("client_cert_chain") or ()), None)
    return None if pem is None else _der(pem)


@lru_cache(maxsize=4096)
def read_leaf(certificate: bytes) -> Leaf:
    try:
        parsed = x509.load_der_x509_certificate(certificate)
        found = {type(extension.value): extension.value for extension in parsed.extensions}
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        raise Unauthenticated("certificate.invalid", "the certificate cannot be read") from None
    if x509.BasicConstraints in found and found[x509.BasicConstraints].ca:
        raise Unauthenticated("certificate.invalid", "a certificate authority's own certificate names no principal")
    names = found.get(x509.SubjectAlternativeName)
    uris = names.get_values_for_type(x509.UniformResourceIdentifier) if names else []
    return Leaf(
        uris[0] if len(uris) == 1 else None,
        parsed.serial_number,
        parsed.not_valid_before_utc.timestamp(),
        parsed.not_valid_after_utc.timestamp(),
    )


_der = lru_cache(maxsize=4096)(ssl.PEM_cert_to_DER_cert)
_spiffe_name = lru_cache(maxsize=4096)(spiffe_name)


@lru_cache(maxsize=64)
def _own_domain(home: Path, name: str, cert: Path | None) -> str:
    try:
        own = x509.load_pem_x509_certificates((cert or Folder.find(home, name).cert).read_bytes())[0]
        return spiffe_name(read_leaf(own.public_bytes(Encoding.DER)).uri or "")[0]
    except (OSError, ValueError, InputError, Unauthenticated):
        cause = "this node's own certificate has no SPIFFE id, so identity.trust-domain must be set"
        raise Unauthenticated("certificate.foreign", cause) from None


def context_of(side: ssl._SSLMethod, files: Files) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["http/1.1"])
    for path in files:
        if not os.access(path, os.R_OK):
            raise InputError(f"{path}: this file is missing or cannot be read")
    try:
        context.load_verify_locations(files.ca)
    except OSError:
        raise InputError(f"{files.ca}: expected PEM certificates") from None
    try:
        context.load_cert_chain(files.cert, files.key, password="")  # without one, OpenSSL would prompt
    except OSError:
        raise InputError(f"{files.cert}: expected a PEM certificate whose unencrypted key is {files.key}") from None
    return context
