"""A split message at its recipient's edge: pieces wait, still sealed, until the last one comes."""

import cbor2

from partseal.core.deciding import Destination
from partseal.core.packets import gather, label_packet
from partseal.core.recording import record
from partseal.core.stages import Course, Labelled
from partseal.crypto.frames import EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.packet import Packet
from partseal.model.errors import TooFast
from partseal.node import driver
from partseal.node.call import Call
from partseal.node.exchange import Outgoing
from partseal.node.packets import verify
from partseal.node.replay import claim_chain
from partseal.node.requests import Request

# A sender may leave this many bodies' worth of pieces at a node, in the time that a piece may wait.
_BUFFERED_BODIES = 4


async def keep_piece(call: Call, labelled: Labelled, packet: Packet) -> Outgoing:
    """Keep a piece in the shared store, since the last one may reach another worker."""
    store, limits, leg = call.node.store, call.node.config.limits, call.leg
    decided = await driver.decide(call, labelled, Destination("store"))
    piece = cbor2.dumps([call.snapshot.now, [node.name for node in leg.nodes], b"".join(encode_packet(packet))])
    account, wait = b"pieces\0", limits.piece_timeout
    if any(item.envelope is not None and item.envelope.statement.receipt is not None for item in labelled.items):
        # One job's outputs may have to wait for a slower job of the same message.
        account, wait = b"outputs\0", wait + limits.agent_timeout
    if decided.denial is None:
        await claim_chain(call, packet)
        if not await store.spend(
            account + leg.sender.name.encode(), len(piece), _BUFFERED_BODIES * limits.max_body, wait
        ):
            raise TooFast("pieces.too-many", "this sender has too many pieces waiting")
    await driver.run(call, record(decided))
    await store.append([(_key(packet), piece)], wait)
    return Outgoing(202, {}, b"")


async def gather_pieces(call: Call, request: Request, packet: Packet) -> tuple[Request, dict[int, Course]]:
    """Return the whole request, and the path of each part that came ahead."""
    store, outline, pieces = call.node.store, request.outline, []
    courses = {item.position: Course() for item in request.labelled.items}
    for stored in await store.read(_key(packet)):
        came, names, frames = cbor2.loads(stored)
        (piece,) = FrameReader(max_size=len(frames), encapsulations=EncapsulationCache()).feed(frames)
        await verify(call, piece, piece.hops[-1].node, came, bodies=True)
        pieces.append(await driver.run(call, label_packet(call.snapshot, piece, outline)))
        course = Course(tuple([call.snapshot.principal(name) for name in names]))
        courses = {item.position: course for item in pieces[-1].items} | courses
    await store.delete(_key(packet))
    return request._replace(labelled=gather(call.snapshot, request.labelled, pieces, packet)), courses


def _key(packet: Packet) -> bytes:
    return b"piece\0" + packet.manifest_id
