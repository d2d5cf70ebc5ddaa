"""A message runs at most once, across workers and restarts."""

import hashlib
from contextlib import suppress

from partseal.crypto.permits import Permit
from partseal.model.errors import Denied, Replayed, Unavailable
from partseal.node.pipeline.call import Call


async def claim_message(call: Call) -> bytes | None:
    """At the last edge: claim a message by its sender and id. Return the claim, in case it must be given back."""
    assert call.request is not None
    if call.request.message_id is None:
        return None if call.packet is None else await claim_chain(call)
    name = "\0".join((call.recipient.name, call.sender.name, call.request.message_id))
    limits = call.node.config.limits
    life = limits.replay_window
    if call.packet is not None:
        life = max(life, call.packet.manifest.expires - call.now + limits.clock_skew)
    # The time on a packet that was signed for a plain peer says nothing of when that peer first sent the message.
    dated = call.packet is not None and call.packet.hops[0].node == call.sender.name
    return await _claim(call, b"message\0" + hashlib.sha256(name.encode()).digest()[:20], life, dated)


async def claim_chain(call: Call) -> bytes:
    """On the way: claim a packet by its hop chain, since a valid route may cross a node twice."""
    assert call.packet is not None
    life = call.packet.manifest.expires - call.now + 2 * call.node.config.limits.clock_skew
    return await _claim(call, b"chain\0" + call.packet.chain_id, max(life, 1), dated=True)


async def claim_permit(call: Call, permit: Permit) -> None:
    life = permit.expires - call.now + 2 * call.node.config.limits.clock_skew
    try:
        await _claim(call, b"permit\0" + permit.id, max(life, 1), dated=True)
    except Replayed:
        raise Denied("transform.not-permitted", "the permit has been used already") from None


async def give_back(call: Call, claim: bytes | None) -> None:
    """Let a message that provably never reached the agent be sent again."""
    if claim is not None:
        with suppress(Unavailable):
            await call.node.store.delete(claim)


async def _claim(call: Call, key: bytes, life: float, dated: bool) -> bytes:
    store, limits = call.node.store, call.node.config.limits
    if not await store.claim(key, life):
        raise Replayed("message.replayed", "this message has been seen before")
    if store.lost_at is not None:
        if dated and call.packet is not None:
            doubtful = call.packet.manifest.issued <= store.lost_at + limits.clock_skew
        else:
            doubtful = call.now < store.lost_at + limits.replay_window
        if doubtful:
            await store.delete(key)
            raise Unavailable("state.lost", "this node lost its replay records, so it cannot rule out a repeat")
    return key
