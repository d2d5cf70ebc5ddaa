"""A split message at its recipient's edge: pieces wait, still sealed, until the last one comes."""

import cbor2

from partseal.crypto.frames import EncapsulationCache, FrameReader, encode_packet
from partseal.model.errors import Denied, TooFast
from partseal.node.exchange import Outgoing
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import decide, settle
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.once import claim_chain
from partseal.node.pipeline.packets import take_packet, verify

# A sender may leave this many bodies' worth of pieces at a node, in the time that a piece may wait.
_BUFFERED_BODIES = 4


async def keep_piece(call: Call) -> Outgoing:
    """Keep a piece in the shared store, since the last one may reach another worker."""
    assert call.packet is not None
    store, limits = call.node.store, call.node.config.limits
    await decide(call, call.parts, call.nodes, call.recipient)
    settle(call, call.parts)
    await claim_chain(call)
    piece = cbor2.dumps([call.now, [node.name for node in call.nodes], b"".join(encode_packet(call.packet))])
    account, wait = b"pieces\0", limits.piece_timeout
    if any(held.envelope is not None and held.envelope.statement.receipt is not None for held in call.parts):
        # One job's outputs may have to wait for a slower job of the same message.
        account, wait = b"outputs\0", wait + limits.agent_timeout
    if not await store.spend(account + call.sender.name.encode(), len(piece), _BUFFERED_BODIES * limits.max_body, wait):
        raise TooFast("pieces.too-many", "this sender has too many pieces waiting")
    await call.record()
    await store.append([(_key(call), piece)], wait)
    return Outgoing(202, {}, b"")


async def gather_pieces(call: Call) -> None:
    """Put `call.parts` back in the manifest's order, with those that came ahead."""
    assert call.packet is not None
    store, manifest = call.node.store, call.packet.manifest
    parts: dict[int, list[Held]] = {}
    _add(parts, list(call.parts))
    for stored in await store.read(_key(call)):
        came, names, frames = cbor2.loads(stored)
        (piece,) = FrameReader(max_size=len(frames), encapsulations=EncapsulationCache()).feed(frames)
        await verify(call, piece, piece.hops[-1].node, came, bodies=True)
        found = await take_packet(call, piece)
        for held in found:
            held.nodes = tuple([call.principal(name) for name in names])
        _add(parts, found)
    await store.delete(_key(call))
    for index in range(len(manifest.entries)):
        if index not in parts:
            if not call.engine.policy.withhold_missing:
                raise Denied("part.missing", "a part of this split message did not arrive in time", part=index)
            parts[index] = [Held(index, call.sender, notice="part.missing")]
    call.parts = call.judged = [held for index in sorted(parts) for held in parts[index]]


def _add(parts: dict[int, list[Held]], found: list[Held]) -> None:
    """Add a piece's parts. After a node failed, a piece may have come by two paths: the first counts."""
    for index in {held.index for held in found} - parts.keys():
        parts[index] = [held for held in found if held.index == index]


def _key(call: Call) -> bytes:
    assert call.packet is not None
    return b"piece\0" + call.packet.manifest_id
