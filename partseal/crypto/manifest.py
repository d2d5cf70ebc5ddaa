"""What is signed about a message: its sender's manifest, and one entry of the hop chain for each node."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from partseal.crypto import cbor
from partseal.crypto.cbor import BOOL, BYTES, INT, LIST, MAYBE_BYTES, MAYBE_LIST, MAYBE_TEXT, TEXT

MAX_SIZE = 2 << 20
MAX_ENTRIES = 32768  # a task may list each token of an answer as a part of its history

_KINDS: tuple[Literal["request", "reply"], ...] = ("request", "reply")
_MANIFEST = (INT, TEXT, TEXT, TEXT, MAYBE_TEXT, INT, INT, BYTES, BYTES, LIST, MAYBE_BYTES, INT, BOOL, LIST)
_HOP = (TEXT, TEXT, LIST, LIST, LIST, MAYBE_LIST, BOOL, LIST, LIST)


class Entry(NamedTuple):
    """One part of a message. Exactly one field is set."""

    envelope: bytes | None = None  # an envelope's id
    notice: str | None = None  # the rule that withheld the part
    echo: int | None = None  # the index of the request's part that this one repeats

    def value(self) -> bytes | str | int:
        envelope, notice, echo = self
        value = envelope if envelope is not None else notice if notice is not None else echo
        if value is None or self.count(None) != 2:
            raise ValueError("an entry has exactly one field")
        return value

    @classmethod
    def from_value(cls, value: object) -> Entry:
        if type(value) is bytes and len(value) == 32:
            return cls(value)
        if type(value) is str:
            return cls(notice=value)
        if type(value) is int and value >= 0:
            return cls(echo=value)
        raise cbor.malformed("manifest")


class Manifest(NamedTuple):
    kind: Literal["request", "reply"]
    sender: str
    recipient: str
    message_id: str
    purpose: str | None
    issued: int
    expires: int
    nonce: bytes
    skeleton: bytes  # its digest
    entries: tuple[Entry, ...]
    answers: bytes | None = None  # on a reply: the id of the request's manifest
    sequence: int = 0  # of a stream's event
    last: bool = True
    receipts: tuple[tuple[int, str], ...] = ()  # on a reply: the index and outcome of each of the request's parts

    def fields(self) -> list[Any]:
        if len(self.entries) > MAX_ENTRIES:
            raise cbor.too_large("message", MAX_ENTRIES, "parts")
        return [_KINDS.index(self.kind), *self[1:9], [entry.value() for entry in self.entries], *self[10:]]

    @classmethod
    def from_fields(cls, fields: object) -> Manifest:
        values = cbor.record(fields, _MANIFEST, "manifest")
        kind, entries, receipts = values[0], values[9], values[13]
        if len(entries) > MAX_ENTRIES:
            raise cbor.too_large("message", MAX_ENTRIES, "parts")
        if kind not in (0, 1) or values[11] < 0:
            raise cbor.malformed("manifest")
        return cls._make(
            (_KINDS[kind], *values[1:9], tuple(map(Entry.from_value, entries)), *values[10:13], _outcomes(receipts))
        )

    def id(self) -> bytes:
        return cbor.digest(b"manifest", cbor.encode(self.fields(), MAX_SIZE, "manifest"))


class Hop(NamedTuple):
    node: str
    next: str
    through: tuple[str, ...] = ()  # proxies that end TLS between `node` and `next`
    behind: tuple[str, ...] = ()  # proxies that ended TLS just before `node`
    route: tuple[str, ...] = ()  # the nodes planned after `next` and before the recipient
    carries: tuple[int, ...] | None = None  # first hop only: the entries in this piece of a split message; None is all
    lead: bool = True  # first hop only: this piece has the skeleton and comes last, and its answer is the reply
    withheld: tuple[tuple[int, str], ...] = ()  # the entries that this node replaced by a notice, with the rule
    outputs: tuple[tuple[int, tuple[bytes, ...]], ...] = ()  # those that it replaced by outputs; signing fills it in

    @classmethod
    def from_fields(cls, fields: object) -> Hop:
        node, following, through, behind, route, carries, lead, withheld, outputs = cbor.record(fields, _HOP, "hop")
        replaced = [cbor.record(each, (INT, LIST), "hop") for each in outputs]
        return cls(
            node,
            following,
            cbor.items(through, str, "hop"),
            cbor.items(behind, str, "hop"),
            cbor.items(route, str, "hop"),
            None if carries is None else cbor.items(carries, int, "hop"),
            lead,
            _outcomes(withheld),
            tuple([(index, cbor.items(ids, bytes, "hop")) for index, ids in replaced]),
        )

    def id(self, previous: bytes, key_id: bytes) -> bytes:
        """Return what the node signs. `previous` is the id of the hop before, or of the manifest."""
        return cbor.digest(b"hop", previous, cbor.encode([tuple(self), key_id], MAX_SIZE, "hop"))


def _outcomes(pairs: list[Any]) -> tuple[tuple[int, str], ...]:
    return tuple([tuple(cbor.record(pair, (INT, TEXT), "list of outcomes")) for pair in pairs])
