"""Packets between nodes. The result does not depend on how the bytes are cut up, and no changed packet verifies."""

import struct
from contextlib import suppress
from dataclasses import replace

from fuzz import trees
from fuzz.envelope import INDEX, READER, VECTORS, WORDS
from partseal.crypto.envelope import Envelope
from partseal.crypto.frames import BodyCheck, EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.packet import digest_skeleton, verify_packet
from partseal.crypto.permits import Permit
from partseal.model.errors import Refused

__all__ = ["WORDS", "change", "check", "seeds"]

_PREFIX = struct.Struct(">BII")


def seeds():
    packets = [path.read_bytes() for path in sorted(VECTORS.glob("*.packet"))]
    permits = {0: Permit.from_bytes((VECTORS / "attachment.permit").read_bytes())}
    for name in ("attachment", "receipt", "handover", "clear"):
        envelopes = {0: (Envelope.from_bytes((VECTORS / f"{name}.sealed").read_bytes()),)}
        packets.append(b"".join(encode_packet(replace(_SIGNED, envelopes=envelopes, permits=permits))))
    return [*packets, packets[0] + packets[-1]]


def check(data):
    packets = _read([data])
    cut = 1 + sum(data[-2:]) + len(data) // 32
    assert _read([data[start : start + cut] for start in range(0, len(data), cut)]) == packets
    for packet in packets or ():
        head, *bodies = encode_packet(packet)
        # A wrong digest of the skeleton is read as it is, for verification to refuse, but is never written.
        if not packet.hops[0].lead or packet.manifest.skeleton == digest_skeleton(packet.skeleton):
            assert _read([head, *bodies]) == [packet]
        with suppress(Refused):
            streamed = BodyCheck(packet)
            streamed.feed(b"".join(bodies))
            streamed.finish()
        with suppress(Refused):
            verify_packet(READER, packet, peer=INDEX["peer"], now=INDEX["now"], skew=0)
            # A permit is signed apart from the packet. Leaving it out only stops its job.
            assert replace(packet, permits=_SIGNED.permits | packet.permits) == _SIGNED


def _read(chunks):
    reader = FrameReader(max_size=1 << 20, encapsulations=EncapsulationCache())
    try:
        packets = [packet for chunk in chunks for packet in reader.feed(chunk)]
        reader.close()
    except Refused:
        return None
    return packets


def change(data, chance):
    version, length, skeleton = _PREFIX.unpack(data[: _PREFIX.size].ljust(_PREFIX.size))
    index = trees.changed_cbor(data[_PREFIX.size : _PREFIX.size + length], chance)
    return _PREFIX.pack(version, len(index), skeleton) + index + data[_PREFIX.size + length :]


(_SIGNED,) = _read([(VECTORS / "two-hops.packet").read_bytes()])
