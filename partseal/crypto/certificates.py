"""X.509 certificates with SPIFFE ids: ECDSA P-256, good for both ends of a connection."""

import ipaddress
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from partseal.crypto.held_ca_key import HeldCaKey
from partseal.custody.keys import HeldKey
from partseal.custody.urls import next_place
from partseal.model.errors import InputError, Unauthenticated
from partseal.model.formula import fold

TRUST_DOMAIN = "partseal.local"
LOOPBACK = ("localhost", "127.0.0.1", "::1")
CA_LIFE = 3650 * 86400
SERIAL_RANDOM_BITS = 96

_CA_NOTICE = 365 * 86400  # a CA is replaced this long before it ends
_CA_NAME = "partseal CA "
_BACKDATE = 300  # for peers whose clocks run behind
_DOMAIN = r"[a-z0-9._-]{1,255}"
_SEGMENT = r"(?!\.\.?(?:/|\Z))[A-Za-z0-9._-]+"
_PATH = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT})*")
_SPIFFE = re.compile(rf"spiffe://({_DOMAIN})/({_PATH.pattern})")
_HOST = re.compile(r"(?=.{1,253}\Z)(?:(?!-)[a-z0-9_-]{1,63}(?<!-)\.)*(?!-|\d+\Z)[a-z0-9_-]{1,63}(?<!-)")
# A SPIFFE path allows neither other scripts nor percent-encoding, so such names are spelt in hex under this segment.
_ENCODED = "utf8/"


def spiffe_id(trust_domain: str, name: str) -> str:
    plain = _PATH.fullmatch(name) and not name.startswith(_ENCODED)
    return f"spiffe://{trust_domain}/{name if plain else _ENCODED + name.encode().hex()}"


def spiffe_name(uri: str) -> tuple[str, str]:
    """Return the trust domain and the folded principal in a SPIFFE id, or raise Unauthenticated."""
    if len(uri) <= 2048 and (found := _SPIFFE.fullmatch(uri)):
        domain, path = found[1], found[2].lower()
        if not path.startswith(_ENCODED):
            return domain, path
        with suppress(ValueError):
            name = bytes.fromhex(path.removeprefix(_ENCODED)).decode()
            if spiffe_id(domain, fold(name)) == uri:  # one spelling for each name
                return domain, name
    raise Unauthenticated("certificate.invalid", "the certificate's URI is not a SPIFFE id")


def check_trust_domain(text: str) -> str:
    if not re.fullmatch(_DOMAIN, text) or not _HOST.fullmatch(text):
        raise InputError("a trust domain is a lower-case host name, such as agents.example.org")
    return text


def check_host(text: str) -> str:
    """Return the form in which a certificate names this host, or raise InputError."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(ipaddress.ip_address(text).packed))
    with suppress(UnicodeError):
        if _HOST.fullmatch(host := text.removesuffix(".").encode("idna").decode().lower()):
            return host
    raise InputError(f"{text!r} is not a host name or an IP address; leave out any scheme, port or wildcard")


class CertificateAuthority(NamedTuple):
    """`links` are the latest CAs' keys, newest first, each certified by the CA before it (RFC 4210, section 4.4).

    They go with each certificate, so that a peer which trusts only an earlier CA accepts it.
    """

    trust_domain: str
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    links: tuple[x509.Certificate, ...] = ()

    @classmethod
    def create(cls, trust_domain: str, now: float, place: str | None = None) -> "CertificateAuthority":
        # Verifiers look an issuer up by name, so two set-ups must not share one.
        name, key = _subject(_CA_NAME + os.urandom(6).hex()), new_ca_key(place)
        return cls(trust_domain, key, _signed(_ca_builder(trust_domain, name, key.public_key(), now, now), key))

    @property
    def held(self) -> HeldKey | None:
        return self.key.held if isinstance(self.key, HeldCaKey) else None

    def successor(self, key: ec.EllipticCurvePrivateKey, now: float, links: int) -> "CertificateAuthority":
        """Return a CA with a new key, and that many links. It keeps the name, since a path length of 0 allows a link
        only between two keys of one name. It keeps the start too, in case the clock is ahead and is later corrected.
        """
        starts = min(now, self.certificate.not_valid_before_utc.timestamp() + _BACKDATE)
        builder = _ca_builder(self.trust_domain, self.certificate.subject, key.public_key(), starts, now)
        link = _ca_builder(self.trust_domain, self.certificate.subject, key.public_key(), starts, now)
        chain = (_signed(link, self.key), *self.links)[:links]
        return CertificateAuthority(self.trust_domain, key, _signed(builder, key), chain)

    def issue(
        self,
        name: str,
        public: ec.EllipticCurvePublicKey,
        *,
        now: float,
        life: float,
        hosts: Iterable[str] = LOOPBACK,
        series: int = 1,
    ) -> x509.Certificate:
        """Certify `public` as the principal `name`. `series` is the high bits of the serial; the rest are random."""
        serial = series << SERIAL_RANDOM_BITS | secrets.randbits(SERIAL_RANDOM_BITS)
        ends = min(now + life, self.certificate.not_valid_after_utc.timestamp())
        if ends <= now:
            raise InputError("the certificate authority's own certificate has expired")
        names = [x509.UniformResourceIdentifier(spiffe_id(self.trust_domain, name)), *map(_host_name, hosts)]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return _signed(
            _builder(_subject(name), self.certificate.subject, public, serial, now, ends)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(ca=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False),
            self.key,
        )


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def new_ca_key(place: str | None, present: HeldKey | None = None) -> ec.EllipticCurvePrivateKey:
    """`place` is a URL or "file". By default, the key is made where the `present` one is."""
    url = next_place(place, present and present.url)
    return HeldCaKey(HeldKey.provide(url, "p256")) if url else new_key()


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def read_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Undo `key_pem`, or raise ValueError."""
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def certificate_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def hosts_of(certificate: x509.Certificate) -> frozenset[str]:
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return frozenset([*names.get_values_for_type(x509.DNSName), *map(str, names.get_values_for_type(x509.IPAddress))])


def renewal_time(certificate: x509.Certificate) -> float:
    """Return when two thirds of the certificate's life have passed."""
    start = certificate.not_valid_before_utc.timestamp() + _BACKDATE
    return start + (certificate.not_valid_after_utc.timestamp() - start) * 2 / 3


def in_date(certificate: x509.Certificate, now: float) -> bool:
    return certificate.not_valid_before_utc.timestamp() <= now <= certificate.not_valid_after_utc.timestamp()


def issued_by(certificate: x509.Certificate, ca: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def is_own_ca(ca: x509.Certificate) -> bool:
    return _CA_NAME in ca.subject.rfc4514_string()


def ca_is_due(ca: x509.Certificate, now: float) -> bool:
    return not (in_date(ca, now) and in_date(ca, now + _CA_NOTICE))


def _signed(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    """This is the only use of a CA's key."""
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return builder.add_extension(issuer, critical=False).sign(key, hashes.SHA256())


def _ca_builder(
    trust_domain: str, name: x509.Name, public: ec.EllipticCurvePublicKey, starts: float, now: float
) -> x509.CertificateBuilder:
    uri = x509.UniformResourceIdentifier(f"spiffe://{trust_domain}")
    return (
        _builder(name, name, public, x509.random_serial_number(), starts, now + CA_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(ca=True), critical=True)
        .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
    )


def _builder(
    subject: x509.Name, issuer: x509.Name, public: ec.EllipticCurvePublicKey, serial: int, now: float, ends: float
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public)
        .serial_number(serial)
        .not_valid_before(datetime.fromtimestamp(now - _BACKDATE, UTC))
        .not_valid_after(datetime.fromtimestamp(ends, UTC))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _subject(name: str) -> x509.Name:
    # The subject is only for people to read. It has no common name, which some clients take for a host name.
    shown = name.encode()[:64].decode(errors="ignore")
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, "partseal"),
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, shown),
        ]
    )


def _usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
