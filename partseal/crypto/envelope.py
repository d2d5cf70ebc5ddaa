"""One part as it is stored and passed on: sealed or clear, and always signed. An Envelope is not yet verified.

`to_bytes` and sealed files are one format, which can be written in one pass: what depends on the body follows it.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any, Final, NamedTuple

from partseal.crypto import body as bodies
from partseal.crypto import cbor, encapsulation
from partseal.crypto.cbor import BYTES, INT, LIST, TEXT
from partseal.crypto.encapsulation import Encapsulation
from partseal.crypto.live import Frame
from partseal.crypto.statement import MAX_HEADER, SIGNED_SHAPE, SignedStatement, Statement
from partseal.model.errors import Denied, Malformed
from partseal.model.formula import Formula
from partseal.model.part import Part

MAGIC = b"partseal"
PIECE = 1 << 20
MAX_HANDOVERS = 32
MAX_HEAD = 2 << 20

HANDOVER = b"handover"

_MAX_CLOSING = 64 << 10


class Handover(NamedTuple):
    """An addressed recipient's signed word that it passed the part on, and to whom."""

    holder: str
    signer: str  # the holder, or a node that speaks for it
    to: tuple[str, ...]
    key_id: bytes
    signature: bytes

    def id(self, previous: bytes) -> bytes:
        """Return what is signed. `previous` is the id of the handover before, or of the envelope."""
        return cbor.digest(HANDOVER, previous, cbor.encode(self[:4], _MAX_CLOSING, "handover"))


@dataclass(slots=True, repr=False)
class Envelope:
    signed: Final[SignedStatement]
    encapsulation: Encapsulation | None
    body: bytes  # empty where only the head was read
    attachments: tuple[Envelope, ...] = ()
    handovers: tuple[Handover, ...] = ()
    # The very object that was last found to match the digest, so that a large body is hashed once at each node.
    intact: tuple[bytes, bytes] | None = field(default=None, compare=False)
    frame: Frame | None = None  # a later frame of a live stream, which takes the body's place
    id: bytes = field(init=False)
    statement: Statement = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.statement = self.signed.id, self.signed.statement

    def __repr__(self) -> str:
        return f"<{'sealed' if self.sealed else 'clear'} envelope {self.id.hex()}>"

    @property
    def body_size(self) -> int:
        return self.signed.body_size

    @property
    def fingerprint(self) -> bytes:
        """What every node adds to a stream's digest for this chunk."""
        return self.id if self.frame is None else self.frame.signature

    @property
    def sealed(self) -> bool:
        return self.encapsulation is not None

    @property
    def formula(self) -> Formula | None:
        """What the ciphertext really needs, besides the epoch, whatever the label says."""
        return None if self.encapsulation is None else self.encapsulation.formula

    @property
    def end_to_end(self) -> str | None:
        """The principal whose own key the ciphertext needs."""
        return None if self.encapsulation is None else self.encapsulation.recipient

    @property
    def authority(self) -> bytes:
        return b"" if self.encapsulation is None else self.encapsulation.authority

    @property
    def epoch(self) -> int:
        return 0 if self.encapsulation is None else self.encapsulation.epoch

    @property
    def holders(self) -> tuple[str, ...]:
        return self.handovers[-1].to if self.handovers else self.statement.to

    @property
    def last_sender(self) -> str:
        return self.handovers[-1].holder if self.handovers else self.statement.origin

    def holding(self, frame: Frame | None) -> Envelope:
        """Return the envelope with a later frame of its part, or with nothing, in the place of its body."""
        return replace(self, body=b"", intact=None, frame=frame)

    def to_bytes(self) -> bytes:
        self._check_whole()
        out = BytesIO()
        out.write(MAGIC + b"\x01")
        for each in (self, *self.attachments):
            writer = Writer(out.write, each.encapsulation, each.signed.header, first=False)
            writer.write(each.body)
            writer.close(each.signed, each.handovers)
        return out.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Envelope:
        """Raises Malformed or TooLarge."""
        return read(BytesIO(data).read, b"".join)

    def head_bytes(self) -> bytes:
        """Return all but the bodies: enough to verify the signatures and to derive the part's key."""
        return cbor.encode([1, [*encapsulations_of([self]).values()], self.head()], MAX_HEAD, "part's head")

    @classmethod
    def from_head(cls, data: bytes) -> Envelope:
        given, head = cbor.record(cbor.decode_versioned(data, MAX_HEAD, "part's head"), (LIST, LIST), "part's head")
        return cls.from_fields(head, decode_encapsulations(given).get)

    def head(self) -> list[Any]:
        self._check_whole()
        return [*self.signed.fields(), self.handovers, [each.signed.fields() for each in self.attachments]]

    def _check_whole(self) -> None:
        if self.frame is not None:
            raise Denied("part.sealed", "a frame cannot be handed on apart from its stream; the nodes' policies differ")

    @classmethod
    def from_fields(cls, head: object, find: Callable[[bytes], Encapsulation | None]) -> Envelope:
        """Undo `head`. `find` gives the encapsulation for an id."""
        *fields, handovers, attached = cbor.record(head, (*SIGNED_SHAPE, LIST, LIST), "part's head")
        signed = SignedStatement.from_fields(fields)
        if len(attached) != len(signed.attachment_ids):
            raise cbor.malformed("part's head")
        envelope = _without_body(signed, find)
        envelope.handovers = _handovers(handovers)
        envelope.attachments = tuple([_without_body(SignedStatement.from_fields(each), find) for each in attached])
        return envelope


class Writer:
    """Writes one envelope to a stream as its body is made, holding at most one piece."""

    def __init__(
        self, out: Callable[[bodies.Chunk], object], locked: Encapsulation | None, header: bytes, *, first: bool = True
    ) -> None:
        self._out = out
        self._pending: list[memoryview] = []
        self._room = PIECE
        out((MAGIC + b"\x01" if first else b"") + _block(b"" if locked is None else locked.encoded) + _block(header))

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(rest) >= self._room:
            self._pending.append(rest[: self._room])
            rest = rest[self._room :]
            self._flush(PIECE)
        self._pending.append(rest)
        self._room -= len(rest)

    def close(self, signed: SignedStatement, handovers: tuple[Handover, ...] = ()) -> None:
        self._flush(PIECE - self._room)
        self._out(_block(cbor.encode([*signed.fields()[1:], handovers], _MAX_CLOSING, "part's closing")))

    def _flush(self, length: int) -> None:
        self._out(length.to_bytes(4))
        for chunk in self._pending:
            self._out(chunk)
        self._pending, self._room = [], PIECE


def read(source: Callable[[int], bytes], take: Callable[[Iterator[bytes]], bytes]) -> Envelope:
    """Read one envelope, to the end of `source`, which returns fewer bytes than asked only there.

    `take` is called for the part and then for each attachment. It must use up the body's pieces, and what it returns
    is kept as the body.
    """
    start = source(len(MAGIC) + 1)
    if start[:-1] != MAGIC:
        raise Malformed("format.malformed", "this is not a sealed file or part")
    cbor.check_version(start[-1], "sealed part")
    envelope, budget = _read_record(source, take, MAX_HEAD)
    for _ in envelope.signed.attachment_ids:
        attachment, budget = _read_record(source, take, budget)
        envelope.attachments += (attachment,)
    if source(1):
        raise Malformed("format.malformed", "other bytes follow the sealed part")
    return envelope


def pieces(source: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield a stored body. Every piece is full but the last, which may be empty."""
    while True:
        piece = _read_block(source, PIECE, "body's piece")
        yield piece
        if len(piece) < PIECE:
            return


def detach(envelope: Envelope) -> str:
    """Return a clear envelope less its body, as text that a stock SDK passes on unchanged."""
    if envelope.sealed or envelope.attachments:
        raise ValueError("only a clear part without attachments can be detached from its proof")
    return to_text(envelope.head_bytes())


def attach(proof: str, part: Part) -> Envelope:
    """Undo `detach`, given the part without the proof in its metadata. Verifying the result finds any change."""
    envelope = Envelope.from_head(from_text(proof, MAX_HEAD, "proof"))
    if envelope.sealed or envelope.attachments:
        raise cbor.malformed("proof")
    if envelope.statement.label.signed:
        part = bodies.normalised(part)
    return replace(envelope, body=bodies.whole(None, part)[1])


def to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()


def from_text(text: object, limit: int, what: str) -> bytes:
    if not isinstance(text, str):
        raise cbor.malformed(what)
    if len(text) > 2 * limit:
        raise cbor.too_large(what, limit)
    try:
        data = base64.urlsafe_b64decode(text)
    except ValueError:
        raise cbor.malformed(what) from None
    if to_text(data) != text:
        raise cbor.malformed(what)
    return data


def encapsulations_of(envelopes: Iterable[Envelope]) -> dict[bytes, bytes]:
    """Return the encodings, by id, of the encapsulations that these parts and their attachments use."""
    return {
        each.encapsulation.id: each.encapsulation.encoded
        for envelope in envelopes
        for each in (envelope, *envelope.attachments)
        if each.encapsulation is not None
    }


def decode_encapsulations(given: list[Any]) -> Mapping[bytes, Encapsulation]:
    return {each.id: each for each in map(encapsulation.decode, cbor.items(given, bytes, "encapsulation"))}


def _without_body(signed: SignedStatement, find: Callable[[bytes], Encapsulation | None]) -> Envelope:
    if signed.encapsulation_id is None:
        return Envelope(signed, None, b"")
    found = find(signed.encapsulation_id)
    if found is None:
        raise cbor.malformed("part's head")
    return Envelope(signed, found, b"")


def _read_record(
    source: Callable[[int], bytes], take: Callable[[Iterator[bytes]], bytes], budget: int
) -> tuple[Envelope, int]:
    """Return one part without its attachments, and what is left of the bytes allowed for all that is no body."""
    locked = _read_block(source, encapsulation.MAX_SIZE, "encapsulation")
    header = _read_block(source, MAX_HEADER, "part's header")
    body = take(pieces(source))
    closing = _read_block(source, _MAX_CLOSING, "part's closing")
    budget -= len(locked) + len(header) + len(closing)
    if budget < 0:
        raise cbor.too_large("part's head", MAX_HEAD)
    *fields, handovers = cbor.record(
        cbor.decode(closing, _MAX_CLOSING, "part's closing"), (INT, INT, BYTES, BYTES, LIST), "part's closing"
    )
    signed = SignedStatement.from_fields([header, *fields])
    return Envelope(signed, encapsulation.decode(locked) if locked else None, body, (), _handovers(handovers)), budget


def _handovers(values: list[Any]) -> tuple[Handover, ...]:
    if len(values) > MAX_HANDOVERS:
        raise cbor.too_large("part", MAX_HANDOVERS, "handovers")
    found = []
    for value in values:
        holder, signer, to, key_id, signature = cbor.record(value, (TEXT, TEXT, LIST, BYTES, BYTES), "handover")
        found.append(Handover(holder, signer, cbor.items(to, str, "handover"), key_id, signature))
    return tuple(found)


def _block(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _read_block(source: Callable[[int], bytes], limit: int, what: str) -> bytes:
    prefix = source(4)
    length = int.from_bytes(prefix)
    if length > limit:
        raise cbor.too_large(what, limit)
    data = source(length)
    if len(prefix) + len(data) != 4 + length:
        raise cbor.malformed(what)
    return data
