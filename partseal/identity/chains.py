"""Verify a client's certificate chain outside a handshake, to the verdict that a handshake gives.

OpenSSL builds and verifies the path. pyOpenSSL cannot ask it for the two checks that TLS adds, the purpose "SSL client"
and security level 2, so those are made here. The tests compare each with a real handshake.
"""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, ExtensionOID
from OpenSSL import crypto

from partseal.model.errors import Unauthenticated, Unavailable

_NETSCAPE_TYPE = x509.ObjectIdentifier("2.16.840.1.113730.1.1")
_NETSCAPE_CLIENT = 0x80


def verified_until(chain: list[x509.Certificate], ca: Path, now: float) -> float:
    """Return when the first certificate on the path from `chain[0]` to a root in `ca` expires, or raise a refusal."""
    roots = crypto.X509Store()
    roots.set_time(datetime.fromtimestamp(now, UTC))
    try:
        roots.load_locations(ca)
    except crypto.Error:
        raise Unavailable("certificate.unverifiable", "this node cannot read its CA file") from None
    try:
        leaf, *others = map(crypto.X509.from_cryptography, chain)
        path = [each.to_cryptography() for each in crypto.X509StoreContext(roots, leaf, others).get_verified_chain()]
        if not _is_for_clients(path):
            raise _untrusted("it is not for TLS clients")
        if not _is_strong(path):
            raise _untrusted("a key or signature in its chain is too weak")
    except crypto.X509StoreContextError as error:
        raise _untrusted(str(error)) from None
    except (crypto.Error, ValueError, UnsupportedAlgorithm, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        raise _untrusted("its chain cannot be read") from None
    return min(each.not_valid_after_utc.timestamp() for each in path)


def _is_for_clients(path: list[x509.Certificate]) -> bool:
    extensions = [{each.oid: each.value for each in certificate.extensions} for certificate in path]
    purposes = [each[ExtensionOID.EXTENDED_KEY_USAGE] for each in extensions if ExtensionOID.EXTENDED_KEY_USAGE in each]
    usage, netscape = extensions[0].get(ExtensionOID.KEY_USAGE), extensions[0].get(_NETSCAPE_TYPE)
    return (
        all(ExtendedKeyUsageOID.CLIENT_AUTH in each for each in purposes)
        and (usage is None or usage.digital_signature or usage.key_agreement)
        # The flags are a DER bit string, whose bits begin at its fourth byte.
        and (netscape is None or bool(int.from_bytes(netscape.value[3:4]) & _NETSCAPE_CLIENT))
    )


def _is_strong(path: list[x509.Certificate]) -> bool:
    for key in (each.public_key() for each in path):
        least = 224 if isinstance(key, ec.EllipticCurvePublicKey) else 2048
        if getattr(key, "key_size", least) < least:  # Edwards and ML-DSA keys come in strong sizes only
            return False
    # Nothing rests on a root's signature of itself.
    return not any(isinstance(each.signature_hash_algorithm, hashes.SHA1 | hashes.MD5) for each in path[:-1])


def _untrusted(cause: str) -> Unauthenticated:
    return Unauthenticated("certificate.untrusted", f"the certificate that the proxy passed on does not hold: {cause}")
