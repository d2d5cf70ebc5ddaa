"""Packets as bytes: a head with every statement, then the raw bodies. So a node can decide first, and then stream.

Nothing here does I/O or verifies a signature.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Container, Iterable, Iterator
from hashlib import sha256
from io import BytesIO
from threading import Lock
from typing import Any

from cachetools import TTLCache

from partseal.crypto import cbor, live
from partseal.crypto.cbor import BYTES, INT, LIST
from partseal.crypto.encapsulation import Encapsulation
from partseal.crypto.envelope import Envelope, decode_encapsulations, encapsulations_of
from partseal.crypto.manifest import Manifest
from partseal.crypto.packet import Packet, decode_chain, digest_skeleton
from partseal.crypto.statement import Permit
from partseal.crypto.verification import check_body, tampered
from partseal.model.errors import Refused

MEDIA_TYPE = "application/vnd.partseal.frames"
MAX_INDEX = 16 << 20  # it has the head of every envelope
MAX_SKELETON = 64 << 20
MAX_ENCAPSULATIONS = 512

_PREFIX = struct.Struct(">BII")  # the version, and the lengths of the index and of the skeleton
_MESSAGE_ID, _SKELETON, _ENTRIES = 3, 8, 9  # places in a manifest's fields


class UnknownEncapsulation(Refused):
    """The sender left out an encapsulation that this node does not have. It should send the packet again, whole."""

    status = 428


class EncapsulationCache:
    """Encapsulations that peers have sent. Each is kept under its own hash, so no peer can plant one for another."""

    def __init__(self) -> None:
        self._kept: TTLCache[bytes, Encapsulation] = TTLCache(maxsize=1024, ttl=600)
        self._lock = Lock()

    def get(self, wanted: bytes) -> Encapsulation | None:
        with self._lock:
            return self._kept.get(wanted)

    def put(self, encapsulation: Encapsulation) -> None:
        with self._lock:
            self._kept[encapsulation.id] = encapsulation


def encode_packet(packet: Packet, known: Container[bytes] = ()) -> list[bytes]:
    """Return the head and then each body, uncopied. Encapsulations whose ids are in `known` are left out."""
    return [encode_head(packet, known), *[envelope.body for envelope in _in_order(packet)]]


def encode_head(packet: Packet, known: Container[bytes] = ()) -> bytes:
    manifest = packet.manifest.fields()
    # What the receiver can work out is not sent. The signature still covers it.
    if manifest[_MESSAGE_ID] == _first_message_id(packet.envelopes):
        manifest[_MESSAGE_ID] = None
    if packet.hops[0].lead:
        manifest[_SKELETON] = None
    parts = []
    for index, envelopes in sorted(packet.envelopes.items()):
        parts.append([index, [envelope.head() for envelope in envelopes]])
        if 0 <= index < len(manifest[_ENTRIES]) and envelopes and manifest[_ENTRIES][index] == envelopes[0].id:
            manifest[_ENTRIES][index] = None
    used = _encapsulations(packet)
    if len(used) > MAX_ENCAPSULATIONS:
        raise cbor.too_large("packet", MAX_ENCAPSULATIONS, "encapsulations")
    if len(packet.skeleton) > MAX_SKELETON:
        raise cbor.too_large("skeleton", MAX_SKELETON)
    sent = [encoded for each, encoded in used.items() if each not in known]
    permits = [[index, permit.to_bytes()] for index, permit in sorted(packet.permits.items())]
    data = cbor.encode([manifest, packet.chain(), sent, parts, permits], MAX_INDEX, "packet's index")
    return b"".join((_PREFIX.pack(1, len(data), len(packet.skeleton)), data, packet.skeleton))


def encapsulation_ids(packet: Packet) -> Iterable[bytes]:
    return _encapsulations(packet).keys()


def head_length(first_bytes: bytes | bytearray, max_size: int | None = None) -> int | None:
    """Return how many of a packet's bytes, from its first, are its head; None until nine of them have come."""
    if len(first_bytes) < _PREFIX.size:
        return None
    version, index, skeleton = _PREFIX.unpack_from(first_bytes)
    cbor.check_version(version, "packet")
    if index > MAX_INDEX:
        raise cbor.too_large("packet's index", MAX_INDEX)
    if skeleton > MAX_SKELETON:
        raise cbor.too_large("skeleton", MAX_SKELETON)
    length: int = _PREFIX.size + index + skeleton
    if max_size is not None and length > max_size:
        raise cbor.too_large("packet", max_size)
    return length


def decode_head(head: bytes, *, max_size: int, encapsulations: EncapsulationCache) -> Packet:
    """Return the packet with empty bodies. `max_size` bounds the head and the bodies that it announces, together."""
    if head_length(head, max_size) != len(head):
        raise cbor.malformed("packet")
    end = _PREFIX.size + _PREFIX.unpack_from(head)[1]
    index = cbor.decode(head[_PREFIX.size : end], MAX_INDEX, "packet's index")
    fields, chain, sent, parts, permits = cbor.record(index, (LIST, LIST, LIST, LIST, LIST), "packet's index")
    skeleton = head[end:]
    envelopes = _decode_envelopes(parts, sent, encapsulations)

    if len(fields) <= _ENTRIES or type(fields[_ENTRIES]) is not list:
        raise cbor.malformed("manifest")
    if fields[_MESSAGE_ID] is None:
        fields[_MESSAGE_ID] = _first_message_id(envelopes)
    if fields[_SKELETON] is None:
        fields[_SKELETON] = digest_skeleton(skeleton)
    fields[_ENTRIES] = [
        envelopes[number][0].id if entry is None and number in envelopes else entry
        for number, entry in enumerate(fields[_ENTRIES])
    ]
    manifest = Manifest.from_fields(fields)
    manifest_id = manifest.id()
    by_entry = {number: Permit.from_bytes(data) for number, data in _by_entry(permits, BYTES)}
    packet = Packet(manifest, manifest_id, *decode_chain(manifest_id, chain), skeleton, envelopes, by_entry)
    if len(head) + sum([envelope.body_size for envelope in _in_order(packet)]) > max_size:
        raise cbor.too_large("packet", max_size)
    return packet


class FrameReader:
    """Reads a run of packets, each of at most `max_size` bytes. It is of no use after it has raised."""

    def __init__(self, *, max_size: int, encapsulations: EncapsulationCache) -> None:
        self._max_size, self._encapsulations = max_size, encapsulations
        self._buffer: BytesIO | None = None
        self._wanted = _PREFIX.size
        self._prefix = b""
        self._packet: Packet | None = None
        self._waiting: deque[Envelope] = deque()

    def feed(self, data: bytes) -> list[Packet]:
        """Return the packets that `data` completes."""
        packets: list[Packet] = []
        start = 0
        while True:
            end = start + self._wanted
            if end <= len(data) and self._buffer is None:
                whole = data[start:end]
            elif start == len(data):
                return packets
            else:
                # It grows with what has come, so a length that is only announced costs nothing.
                self._buffer = self._buffer or BytesIO()
                self._wanted -= self._buffer.write(memoryview(data)[start:end])
                if self._wanted:
                    return packets
                whole, self._buffer = self._buffer.getvalue(), None
            start = end
            if packet := self._take(whole):
                packets.append(packet)

    @property
    def wanted(self) -> int:
        """How many more bytes are known to belong to the next packet."""
        return self._wanted

    @property
    def is_within_one(self) -> bool:
        return self._buffer is not None or bool(self._prefix) or self._packet is not None

    def close(self) -> None:
        if self.is_within_one:
            raise cbor.malformed("packet")

    def _take(self, whole: bytes) -> Packet | None:
        """Use the prefix, the rest of the head or a body, whichever was due, and say what is wanted next."""
        if self._packet is not None:
            self._waiting.popleft().body = whole
        elif self._prefix:
            head, self._prefix = self._prefix + whole, b""
            self._packet = decode_head(head, max_size=self._max_size, encapsulations=self._encapsulations)
            self._waiting.extend(_in_order(self._packet))
        else:
            self._prefix = whole
            self._wanted = (head_length(whole, self._max_size) or 0) - _PREFIX.size
            return None
        if self._waiting:
            self._wanted = self._waiting[0].body_size
            return None
        packet, self._packet, self._wanted = self._packet, None, _PREFIX.size
        return packet


class StreamReader:
    """Reads a stream of packets with live frames between them. It is of no use after it has raised."""

    def __init__(self, *, max_size: int, encapsulations: EncapsulationCache) -> None:
        self._packets = FrameReader(max_size=max_size, encapsulations=encapsulations)
        self._limit = min(max_size, live.MAX_BODY)
        self._start = bytearray()  # of a frame

    def feed(self, data: bytes) -> Iterator[Packet | live.Frame]:
        """Yield what `data` completes. All that is whole comes before the error for anything damaged."""
        if self._start:
            self._start += data
            if len(self._start) < self._length(self._start, 0):
                return
            data, self._start = bytes(self._start), bytearray()
        start, packets = 0, self._packets
        while start < len(data):
            if data[start] != live.MARK or packets.is_within_one:
                end = start + packets.wanted
                yield from packets.feed(data[start:end])
            elif (end := start + self._length(data, start)) <= len(data):
                yield live.Frame.from_bytes(data[start:end])
            else:
                self._start += data[start:]
            start = end

    def close(self) -> None:
        self._packets.close()
        if self._start:
            raise cbor.malformed("frame")

    def _length(self, data: bytes | bytearray, start: int) -> int:
        """Return the frame's length, or less than that until five of its bytes have come."""
        body_size = int.from_bytes(data[start + 1 : start + 5])
        if body_size > self._limit:
            raise cbor.too_large("frame", self._limit)
        return live.OVERHEAD + body_size


class BodyCheck:
    """Checks a packet's bodies against their signed lengths and digests as they stream past, and keeps none."""

    def __init__(self, packet: Packet) -> None:
        self._waiting = deque(envelope.signed for envelope in _in_order(packet))
        self.size = sum(signed.body_size for signed in self._waiting)
        self._hasher, self._seen = sha256(), 0

    def feed(self, chunk: bytes) -> None:
        """Raises Denied on the chunk that ends a bad body. Check before forwarding, and it never arrives whole."""
        rest = memoryview(chunk)
        while self._waiting:
            signed = self._waiting[0]
            taken = rest[: signed.body_size - self._seen]
            self._hasher.update(taken)
            self._seen += len(taken)
            if self._seen < signed.body_size:
                return
            check_body(signed, self._seen, self._hasher.digest())
            self._waiting.popleft()
            self._hasher, self._seen, rest = sha256(), 0, rest[len(taken) :]
        if rest:
            raise tampered("other bytes follow the last body")

    def finish(self) -> None:
        self.feed(b"")
        if self._waiting:
            raise cbor.malformed("packet")


def _in_order(packet: Packet) -> list[Envelope]:
    return [
        each
        for _, envelopes in sorted(packet.envelopes.items())
        for envelope in envelopes
        for each in (envelope, *envelope.attachments)
    ]


def _first_message_id(envelopes: dict[int, tuple[Envelope, ...]]) -> str | None:
    return envelopes[min(envelopes)][0].statement.message_id if envelopes else None


def _encapsulations(packet: Packet) -> dict[bytes, bytes]:
    return encapsulations_of([envelope for envelopes in packet.envelopes.values() for envelope in envelopes])


def _decode_envelopes(parts: list[Any], sent: list[Any], cache: EncapsulationCache) -> dict[int, tuple[Envelope, ...]]:
    if len(sent) > MAX_ENCAPSULATIONS:
        raise cbor.too_large("packet", MAX_ENCAPSULATIONS, "encapsulations")
    given = decode_encapsulations(sent) if sent else {}
    used: dict[bytes, Encapsulation] = {}

    def find(wanted: bytes) -> Encapsulation:
        found = given.get(wanted) or cache.get(wanted)
        if found is None:
            raise UnknownEncapsulation("encapsulation.unknown", "send the packet again with its encapsulations")
        used[wanted] = found
        # Each one may cost its reader pairings.
        if len(used) > MAX_ENCAPSULATIONS:
            raise cbor.too_large("packet", MAX_ENCAPSULATIONS, "encapsulations")
        return found

    envelopes = {
        number: tuple([Envelope.from_fields(head, find) for head in heads]) for number, heads in _by_entry(parts, LIST)
    }
    if not all(envelopes.values()) or len(given) != len(sent) or not given.keys() <= used.keys():
        raise cbor.malformed("packet's index")
    for each in given.values():
        cache.put(each)
    return envelopes


def _by_entry(pairs: list[Any], kind: tuple[type, ...]) -> list[Any]:
    previous = -1
    for pair in pairs:
        number = cbor.record(pair, (INT, kind), "packet's index")[0]
        if number <= previous:
            raise cbor.malformed("packet's index")
        previous = number
    return pairs
