"""What one node sends another: a manifest, the hop chain, the message's skeleton and an envelope for each part.

Each hop signs the one before it and names the next, and the first signs the manifest. So no node can erase a hop, or
add, drop, reorder or swap a part, without signing that it did.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from partseal.crypto import cbor, signing
from partseal.crypto.cbor import BYTES, LIST
from partseal.crypto.envelope import Envelope, from_text, to_text
from partseal.crypto.keyring import Keyring
from partseal.crypto.manifest import MAX_SIZE, Hop, Manifest
from partseal.crypto.roster import Roster
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Permit
from partseal.crypto.verification import check_not_revoked, not_permitted, verify_permit
from partseal.model.errors import Denied

MAX_HOPS = 32

_HOP = b"hop"


class Link(NamedTuple):
    """One hop's signature. `id` is what it signs."""

    id: bytes
    key_id: bytes
    signature: bytes


@dataclass(slots=True, repr=False)
class Packet:
    """Not yet verified."""

    manifest: Manifest
    manifest_id: bytes
    hops: tuple[Hop, ...]
    links: tuple[Link, ...]
    skeleton: bytes
    envelopes: dict[int, tuple[Envelope, ...]]  # by entry; several only for a transformer's outputs
    permits: dict[int, Permit]

    @property
    def chain_id(self) -> bytes:
        return self.links[-1].id

    def with_first(self, envelope: Envelope) -> Packet:
        return replace(self, envelopes={**self.envelopes, 0: (envelope,)})

    def chain(self) -> list[Any]:
        return [[tuple(hop), link.key_id, link.signature] for hop, link in zip(self.hops, self.links, strict=True)]


def start_packet(
    keyring: Keyring,
    manifest: Manifest,
    hop: Hop,
    skeleton: bytes,
    envelopes: Mapping[int, tuple[Envelope, ...]],
    permits: Mapping[int, Permit] | None = None,
) -> Packet:
    """Sign a new message. The pieces of a split one share a manifest, and only the lead piece keeps the skeleton."""
    manifest = manifest._replace(skeleton=digest_skeleton(skeleton))
    unsigned = Packet(manifest, manifest.id(), (), (), skeleton if hop.lead else b"", {}, {})
    return extend_packet(keyring, unsigned, hop, envelopes, permits)


def extend_packet(
    keyring: Keyring,
    packet: Packet,
    hop: Hop,
    envelopes: Mapping[int, tuple[Envelope, ...]] | None = None,
    permits: Mapping[int, Permit] | None = None,
) -> Packet:
    """Return the packet with this node's hop signed. What the hop withholds or does not carry is left out."""
    if hop.node != keyring.name:
        raise ValueError("a hop names its real signer")
    if len(packet.hops) >= MAX_HOPS:
        raise cbor.too_large("route", MAX_HOPS, "hops")
    carried = dict(sorted((packet.envelopes if envelopes is None else envelopes).items()))
    if hop.carries is not None:
        carried = {index: each for index, each in carried.items() if index in hop.carries}
    for index, _ in hop.withheld:
        carried.pop(index, None)
    expected = _expected(packet.manifest, (*packet.hops, hop))
    ids = _ids(carried)
    if ids != expected:
        hop = hop._replace(outputs=tuple((index, each) for index, each in ids.items() if each != expected.get(index)))
    given = packet.permits if permits is None else permits
    kept = {index: permit for index, permit in given.items() if ids.get(index) == (permit.input,)}

    key = keyring.signing
    link_id = hop.id(packet.chain_id if packet.links else packet.manifest_id, key.key_id)
    links = (*packet.links, Link(link_id, key.key_id, key.sign(_HOP, link_id)))
    return Packet(packet.manifest, packet.manifest_id, (*packet.hops, hop), links, packet.skeleton, carried, kept)


def verify_packet(sealer: Sealer, packet: Packet, *, peer: str, now: float, skew: float, bodies: bool = True) -> None:
    """Raise Denied unless the packet is whole, current, and came along its signed chain from `peer` to this node.

    What needs the policy or shared state is left to the caller: who may speak for whom, custody, purposes, labels,
    the longest life of a message, and replay.
    """
    keyring, manifest, hops = sealer.keyring, packet.manifest, packet.hops
    roster = keyring.roster
    if hops[-1].node != peer or hops[-1].next != keyring.name:
        raise _broken("the last hop is not from this peer to this node")
    following = hops[0].node
    for hop, link in zip(hops, packet.links, strict=True):
        if hop.node != following:
            raise _broken("a hop is missing")
        signing.verify(roster.signing_key(hop.node, link.key_id, live=True), _HOP, link.id, link.signature)
        following = hop.next
    check_not_revoked(roster, manifest.sender)
    if not manifest.issued - skew <= now <= manifest.expires + skew:
        raise Denied("message.expired", "the message has expired or is not yet valid; check both clocks")
    if digest_skeleton(packet.skeleton) != manifest.skeleton if hops[0].lead else packet.skeleton:
        raise _tampered("its skeleton is not the signed one")
    if _ids(packet.envelopes) != _expected(manifest, hops):
        raise _tampered("its parts are not the signed ones")

    for index, envelopes in packet.envelopes.items():
        wanted = manifest.entries[index].envelope
        try:
            for envelope in envelopes:
                receipt = envelope.statement.receipt
                if not ((envelope.id == wanted and len(envelopes) == 1) or (receipt and receipt.input_id == wanted)):
                    raise _tampered("a part was replaced by one that has no receipt for it")
                sealer.verify(envelope, body=bodies)
        except Denied as error:
            error.part = index
            raise
    for index, permit in packet.permits.items():
        if len(packet.envelopes.get(index, ())) != 1:
            raise not_permitted("a permit has no part")
        verify_permit(roster, permit, packet.envelopes[index][0].signed)


def proof_of(packet: Packet) -> str:
    """Return the manifest and its first hop alone: what the sender signed, as text that can be kept."""
    return to_text(cbor.encode([1, packet.manifest.fields(), packet.chain()[:1]], MAX_SIZE, "proof"))


def verify_proof(roster: Roster, proof: str, *, signer: str | None = None) -> Manifest:
    """Return the manifest if its own sender signed it (or `signer`, where one speaks for it), at whatever time."""
    given = cbor.decode_versioned(from_text(proof, MAX_SIZE, "proof"), MAX_SIZE, "proof")
    fields, chain = cbor.record(given, (LIST, LIST), "proof")
    manifest = Manifest.from_fields(fields)
    (hop, *others), (link, *_) = decode_chain(manifest.id(), chain)
    if others or hop.node != (signer or manifest.sender):
        raise _broken("the proof is not signed by its sender")
    signing.verify(roster.signing_key(hop.node, link.key_id, live=False), _HOP, link.id, link.signature)
    return manifest


def decode_chain(manifest_id: bytes, chain: list[Any]) -> tuple[tuple[Hop, ...], tuple[Link, ...]]:
    """Undo `Packet.chain`. Each id is worked out here from what came before, never read."""
    if len(chain) > MAX_HOPS:
        raise cbor.too_large("route", MAX_HOPS, "hops")
    if not chain:
        raise cbor.malformed("hop chain")
    hops, links, previous = [], [], manifest_id
    for each in chain:
        fields, key_id, signature = cbor.record(each, (LIST, BYTES, BYTES), "hop")
        hop = Hop.from_fields(fields)
        previous = hop.id(previous, key_id)
        hops.append(hop)
        links.append(Link(previous, key_id, signature))
    return tuple(hops), tuple(links)


def digest_skeleton(skeleton: bytes) -> bytes:
    return cbor.digest(b"skeleton", skeleton)


def _ids(envelopes: Mapping[int, tuple[Envelope, ...]]) -> dict[int, tuple[bytes, ...]]:
    return {index: tuple([envelope.id for envelope in each]) for index, each in envelopes.items()}


def _expected(manifest: Manifest, hops: tuple[Hop, ...]) -> dict[int, tuple[bytes, ...]]:
    """Return the envelopes' ids that the manifest and the hops say are left, by entry."""
    left: dict[int, tuple[bytes, ...]]
    left = {index: (entry.envelope,) for index, entry in enumerate(manifest.entries) if entry.envelope is not None}
    if hops[0].carries is not None:
        carries = set(hops[0].carries)
        if not all(0 <= index < len(manifest.entries) for index in carries):
            raise _tampered("it carries a part that is not in the manifest")
        left = {index: ids for index, ids in left.items() if index in carries}
    for number, hop in enumerate(hops):
        if number and (hop.carries is not None or not hop.lead):
            raise _broken("only the first hop may split a message")
        for index, _ in hop.withheld:
            if left.pop(index, None) is None:
                raise _tampered("a hop withholds a part that it did not have")
        for index, ids in hop.outputs:
            if not ids or index not in left or left[index] != (manifest.entries[index].envelope,):
                raise _tampered("a hop replaces a part that it did not have, or one that was already replaced")
            left[index] = ids
    return left


def _broken(reason: str) -> Denied:
    return Denied("chain.broken", reason)


def _tampered(reason: str) -> Denied:
    return Denied("message.tampered", reason)
