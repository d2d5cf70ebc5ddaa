"""An invitation to join, as text that a chat or a mail cannot spoil: letters and digits, with a checksum."""

from __future__ import annotations

import base64
import hashlib
import re
import unicodedata
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.model.errors import InputError

SECRET_SIZE = 20

_MARK = "partsealinvite"
# Base32 has no 1 or 9, so they show where it starts and ends among other words.
_TEXT = re.compile(rf"{_MARK}1([a-z2-7]+)9")
_CHECKSUM_SIZE = 4


@dataclass(frozen=True)
class Invitation:
    url: str
    name: str
    ca: bytes  # the SHA-256 of the CA's certificate
    secret: bytes = field(repr=False)

    def to_text(self) -> str:
        body = pack("invitation", {"url": self.url, "name": self.name, "ca": self.ca, "secret": self.secret})
        return f"{_MARK}1{base64.b32encode(body + _checksum(body)).decode().rstrip('=').lower()}9"

    @classmethod
    def from_text(cls, text: str) -> Invitation:
        """Find the invitation, whatever line breaks, quoting, letter case or other words came with it."""
        found = {each for digits in _TEXT.findall(_letters(text)) if (each := _checked(digits))}
        if len(found) > 1:
            raise InputError("there are several invitations here; give only this host's")
        if not found:
            cause = "the invitation is cut short or altered" if is_invitation(text) else "there is no invitation here"
            raise InputError(f"{cause}; copy all that `partseal authority invite` printed")
        with unpacked("invitation", found.pop()) as fields:
            url, name = typed(fields["url"], str), typed(fields["name"], str)
            return cls(url, name, sized(fields["ca"], 32), sized(fields["secret"], SECRET_SIZE))


def is_invitation(text: str) -> bool:
    """Say whether the text has the start of one, whole or not."""
    return f"{_MARK}1" in _letters(text)


def pin_of(ca: x509.Certificate) -> bytes:
    return ca.fingerprint(hashes.SHA256())


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(b"partseal invitation\0" + secret).digest()


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKC", text).lower())


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_SIZE]


def _checked(digits: str) -> bytes | None:
    try:
        data = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
    except ValueError:
        return None
    body = data[:-_CHECKSUM_SIZE]
    return body if data[-_CHECKSUM_SIZE:] == _checksum(body) else None
