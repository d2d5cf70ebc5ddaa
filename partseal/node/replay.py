"""A message runs at most once, across workers and restarts."""

import hashlib
from contextlib import suppress

from partseal.crypto.packet import Packet
from partseal.crypto.permits import Permit
from partseal.model.errors import Denied, Replayed, Unavailable
from partseal.node.call import Call

_MESSAGE = b"message\0"


async def claim_message(call: Call, message_id: str | None, packet: Packet | None) -> bytes | None:
    """At the last edge: claim a message by its sender and id. Return the claim, in case it must be given back."""
    if message_id is None:
        return None if packet is None else await claim_chain(call, packet)
    leg, limits = call.leg, call.node.config.limits
    name = "\0".join((leg.recipient.name, leg.sender.name, message_id))
    life = limits.replay_window
    if packet is not None:
        life = max(life, packet.manifest.expires - call.snapshot.now + limits.clock_skew)
    # The time on a packet that was signed for a plain peer says nothing of when that peer first sent the message.
    dated = packet if packet is not None and packet.hops[0].node == leg.sender.name else None
    return await _claim(call, _MESSAGE + hashlib.sha256(name.encode()).digest()[:20], life, dated)


async def claim_chain(call: Call, packet: Packet) -> bytes:
    """On the way: claim a packet by its hop chain, since a valid route may cross a node twice."""
    return await _claim(call, b"chain\0" + packet.chain_id, _until(call, packet.manifest.expires), packet)


async def claim_permit(call: Call, permit: Permit, packet: Packet | None) -> None:
    try:
        await _claim(call, b"permit\0" + permit.id, _until(call, permit.expires), packet)
    except Replayed:
        raise Denied("transform.not-permitted", "the permit has been used already") from None


async def give_back(call: Call, claim: bytes | None) -> None:
    """Let a message that provably never reached the agent be sent again."""
    if claim is not None:
        with suppress(Unavailable):
            await call.node.store.delete(claim)


def _until(call: Call, expires: float) -> float:
    return max(expires - call.snapshot.now + 2 * call.node.config.limits.clock_skew, 1)


async def _claim(call: Call, key: bytes, life: float, dated: Packet | None) -> bytes:
    store, limits = call.node.store, call.node.config.limits
    if not await store.claim(key, life, dated=not key.startswith(_MESSAGE) or dated is not None):
        raise Replayed("message.replayed", "this message has been seen before")
    if store.lost_at is not None:
        if dated is not None:
            doubtful = store.may_have_lost(dated.manifest.issued - limits.clock_skew)
        else:
            doubtful = store.since_loss() < limits.replay_window
        if doubtful:
            await store.delete(key)
            raise Unavailable("state.lost", "this node lost its replay records, so it cannot rule out a repeat")
    return key
