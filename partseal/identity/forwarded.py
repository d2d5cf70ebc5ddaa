"""The caller's certificate, as a proxy that ended TLS passes it on.

Its chain is verified again, so a proxy that trusts too many CAs lets nobody in. That the caller holds the
certificate's key is the one thing taken on the proxy's word.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.identity.chains import verified_until
from partseal.identity.tls import file_stamp
from partseal.model.errors import Unauthenticated
from partseal.settings.config import Proxy

_HEADERS = {"nginx": "x-client-cert", "envoy": "x-forwarded-client-cert"}
_MAX_LENGTH = 32768
_MAX_REMEMBERED = 1024
_PAIR = re.compile(r'([A-Za-z]+)=(?:"((?:[^"\\]|\\.)*)"|([^",;]*))(?:;|\Z)')
_PEM = re.compile(rb"(?:-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\r\n]+-----END CERTIFICATE-----\s*)+")


class Verified(NamedTuple):
    leaf: bytes  # in DER
    expires: float  # when the first certificate of its chain does


class Forwarded:
    def __init__(self, ca: Path) -> None:
        self._ca = ca
        self._verified: LRUCache[object, Verified] = LRUCache(_MAX_REMEMBERED)

    def certificate(self, proxy: Proxy, headers: Mapping[str, str], now: float) -> Verified | None:
        """Return the verified certificate that the proxy passed on, or None if it passed none."""
        value = headers.get(proxy.header or _HEADERS[proxy.format])
        if not value:
            return None
        key = (file_stamp(self._ca), proxy.format, value)
        found = self._verified.get(key)
        if found is None or now > found.expires:
            chain = _read_chain(proxy.format, value)
            expires = verified_until(chain, self._ca, now)
            found = self._verified[key] = Verified(chain[0].public_bytes(Encoding.DER), expires)
        return found


def _read_chain(form: str, value: str) -> list[x509.Certificate]:
    try:
        if len(value) > _MAX_LENGTH:
            raise ValueError
        if form == "nginx":
            return _certificates(value, only_one=True)
        fields = _envoy_fields(value)
        if "cert" not in fields and "chain" not in fields:
            raise Unauthenticated("forwarded.invalid", "Envoy must pass on the certificate itself: set `cert: true`")
        leaf = _certificates(fields["cert"], only_one=True) if "cert" in fields else []
        return leaf + (_certificates(fields["chain"], only_one=False) if "chain" in fields else [])
    except (ValueError, x509.InvalidVersion):
        cause = "the proxy's header must hold one caller's certificate, and replace any that the caller sent"
        raise Unauthenticated("forwarded.invalid", cause) from None


def _envoy_fields(value: str) -> dict[str, str]:
    """Read one element. A comma would start another, and there is no telling who wrote which."""
    fields: dict[str, str] = {}
    position = 0
    while position < len(value):
        pair = _PAIR.match(value, position)
        if not pair or ((key := pair[1].lower()) in fields and key in ("cert", "chain")):
            raise ValueError
        fields[key], position = pair[2] or pair[3] or "", pair.end()
    return fields


def _certificates(escaped: str, *, only_one: bool) -> list[x509.Certificate]:
    # The PEM reader skips whatever lies around a certificate, such as a second copy of the header.
    pem = unquote_to_bytes(escaped)
    if not _PEM.fullmatch(pem) or (only_one and pem.count(b"-----BEGIN") > 1):
        raise ValueError
    return x509.load_pem_x509_certificates(pem)
