"""The frames of a live stream. Each is more of a part that went before in an envelope, and has that part's statement.

Frames are encrypted with AES-256-GCM, under a key from the envelope's encapsulation and with their sequence numbers as
nonces. Every reader has that key, so each frame is also signed, and is verified before it is decrypted.
"""

import struct
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from partseal.crypto import body as bodies
from partseal.crypto import cbor, signing
from partseal.crypto.encapsulation import KEY_SIZE
from partseal.crypto.fabeo import unopenable
from partseal.crypto.signing import SIGNATURE_SIZE, SigningKey
from partseal.crypto.statement import SignedStatement
from partseal.model.errors import Denied
from partseal.model.part import Part

MARK = 0x81  # a frame's first byte, where a packet has its version: the high bit, and the format's version
MAX_BODY = 2 << 20

_DOMAIN = b"frame"
_HEADER = struct.Struct(">BIIQQQ")
OVERHEAD = _HEADER.size + SIGNATURE_SIZE


class Frame(NamedTuple):
    """Not yet verified."""

    size: int  # of the content, rounded up as in a statement
    sequence: int  # a stream's packets and frames are counted together
    continues: int  # the sequence number of the packet whose first envelope it continues
    time: int  # when its origin sealed it, in milliseconds
    encoded: bytes

    def __repr__(self) -> str:
        return f"<frame {self.sequence}>"

    @property
    def signature(self) -> bytes:
        return self.encoded[-SIGNATURE_SIZE:]

    @classmethod
    def from_bytes(cls, data: bytes) -> "Frame":
        if len(data) < OVERHEAD:
            raise cbor.malformed("frame")
        mark, body_size, size, sequence, continues, time = _HEADER.unpack_from(data)
        if mark != MARK or len(data) != OVERHEAD + body_size:
            raise cbor.malformed("frame")
        return cls(size, sequence, continues, time, data)


def derive_frame_key(secret: bytes, header_digest: bytes) -> bytes:
    """It is not the part's own key, which a permit or the authority may hand out."""
    return HKDFExpand(SHA256(), KEY_SIZE, b"partseal/v1 frame key" + header_digest).derive(secret)


class FrameSealer:
    """Makes the frames that continue one envelope. Without a key they are only signed."""

    def __init__(self, signed: SignedStatement, key: bytes | None, signing_key: SigningKey) -> None:
        self._id, self._limit, self._signing = signed.id, signed.statement.label.max_size, signing_key
        self._cipher, self._sequence = None if key is None else AESGCM(key), -1
        self._like: object = None
        self._descriptor = b""

    def seal(self, part: Part, continues: int, sequence: int, now: float) -> Frame:
        if sequence <= self._sequence:
            raise ValueError("a sequence number is a nonce, and is used once")
        self._sequence, content = sequence, bodies.content_of(part)
        if (like := (part[0], part[2:])) != self._like:
            self._like, self._descriptor = like, bodies.describe(part)
        body = b"".join((self._descriptor, content, bodies.padding(len(content))))
        if self._cipher is not None:
            body = self._cipher.encrypt(sequence.to_bytes(12), body, self._id)
        place = bodies.stated_size(len(content), self._limit), sequence, continues, int(now * 1000)
        unsigned = _HEADER.pack(MARK, len(body), *place) + body
        return Frame(*place, unsigned + self._signing.sign(_DOMAIN, cbor.digest(_DOMAIN, self._id, unsigned)))


class FrameVerifier:
    """For the frames that continue one verified envelope. `public` is the key that signed it."""

    def __init__(self, signed: SignedStatement, public: bytes) -> None:
        self._id, self._public = signed.id, public

    def verify(self, frame: Frame) -> None:
        """Raises Denied."""
        signed = cbor.digest(_DOMAIN, self._id, frame.encoded[:-SIGNATURE_SIZE])
        signing.verify(self._public, _DOMAIN, signed, frame.signature)


class FrameOpener(FrameVerifier):
    def __init__(self, signed: SignedStatement, public: bytes, key: bytes | None) -> None:
        super().__init__(signed, public)
        self._cipher, self._limit = None if key is None else AESGCM(key), signed.statement.label.max_size
        self._descriptor: bytes | None = None  # of the last frame, which most often the next one repeats
        self._like = Part("raw", b"")

    def open(self, frame: Frame) -> Part:
        """Verify the frame, then return its part. Raises Denied."""
        self.verify(frame)
        body = frame.encoded[_HEADER.size : -SIGNATURE_SIZE]
        if self._cipher is not None:
            try:
                body = self._cipher.decrypt(frame.sequence.to_bytes(12), body, self._id)
            except InvalidTag:
                raise unopenable() from None
        if self._descriptor is None or not body.startswith(self._descriptor):
            self._descriptor, self._like = bodies.split_descriptor(body)
        content = body[len(self._descriptor) :].rpartition(b"\x80")[0]
        if body[len(self._descriptor) + len(content) :] != bodies.padding(len(content)):
            raise unopenable()
        if bodies.stated_size(len(content), self._limit) != frame.size:
            raise Denied("part.tampered", "its content is not of the stated size")
        return bodies.with_content(self._like, content)
