"""Packets, as the pipeline reads them: who is behind one, where it has been, and what it may carry."""

import re

from partseal.crypto.manifest import Entry
from partseal.crypto.packet import Packet, verify_packet
from partseal.model.errors import Denied
from partseal.model.label import Transform
from partseal.model.principal import Principal
from partseal.node.exchange import heavy
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.labelling import check_speaker, take_envelope

_NEWS = frozenset({"principal.unknown", "authority.unknown", "key.unknown"})
# A notice becomes a text part that no filter has seen, so it may hold only the name of a rule.
_RULE = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


async def verify(call: Call, packet: Packet, peer: str, now: float, *, bodies: bool) -> None:
    """Raise Denied unless every signature holds, and whoever signed for the sender may do so."""
    size = sum(each.body_size for group in packet.envelopes.values() for each in group) if bodies else 0
    skew = call.node.config.limits.clock_skew
    try:
        await heavy(size, verify_packet, call.sealer, packet, peer=peer, now=now, skew=skew, bodies=bodies)
    except Denied as error:
        # The peer may have heard of a new key a moment before this node.
        if error.rule not in _NEWS or not await call.node.catch_up():
            raise
        call.sealer = call.node.sealer
        await heavy(size, verify_packet, call.sealer, packet, peer=peer, now=now, skew=skew, bodies=bodies)
    check_speaker(call, packet.hops[0].node, call.principal(packet.manifest.sender))


def crossed(call: Call, packet: Packet, proxies: tuple[Principal, ...] = ()) -> tuple[Principal, ...]:
    """Return the nodes that a packet has crossed, with this one unless it is the recipient."""
    names: list[str] = []
    for hop in packet.hops:
        names += hop.behind
        if hop is not packet.hops[0] or hop.node != packet.manifest.sender:
            names.append(hop.node)
        names += hop.through
    names += (proxy.name for proxy in proxies)
    if packet.manifest.recipient != call.node.name:
        names.append(call.node.name)
    return tuple([call.principal(name) for name in dict.fromkeys(names)])


async def take_packet(call: Call, packet: Packet) -> list[Held]:
    """Label what a verified packet carries. A part that travels in another piece is left out."""
    manifest = packet.manifest
    sender = call.principal(manifest.sender)
    withheld = {index: rule for hop in packet.hops for index, rule in hop.withheld}
    parts = []
    for index, entry in enumerate(manifest.entries):
        if (rule := entry.notice or withheld.get(index)) is not None:
            parts.append(Held(index, sender, notice=rule if _RULE.fullmatch(rule) else "part.withheld"))
        elif entry.echo is not None and call.packet is None:
            parts.append(_echo(call, index, entry))
        for envelope in packet.envelopes.get(index, ()):
            held = await take_envelope(call, index, envelope)
            _check_custody(held, packet)
            permit = packet.permits.get(index)
            if permit is not None and manifest.kind == "request":
                held.permit, held.transform = permit, Transform(permit.operation, permit.produces)
                held.transformer = call.principal(permit.transformer)
            parts.append(held)
    return parts


def repeat(index: int, sent: Held, home: Principal) -> Held:
    """Return the echo of one of this call's own parts, with the label that it had."""
    return Held(
        index,
        sent.origin,
        sent.purpose,
        sent.label,
        sent.facts,
        sent.size,
        digest=sent.digest,
        echo=True,
        homeward=sent.origin.name == home.name,
        repeats=sent,
    )


def _echo(call: Call, index: int, entry: Entry) -> Held:
    if entry.echo is None or not 0 <= entry.echo < len(call.parts):
        raise Denied("manifest.mismatch", "a reply repeats a part that was never sent", part=index)
    sent = call.parts[entry.echo]
    return repeat(index, sent, call.sender) if sent.notice is None else Held(index, call.recipient, notice=sent.notice)


def _check_custody(held: Held, packet: Packet) -> None:
    """Only a part's origin, or a recipient that it was addressed to, may put it into a message."""
    envelope, manifest = held.envelope, packet.manifest
    assert envelope is not None
    statement = envelope.statement
    answers_a_job = statement.receipt is not None and manifest.kind == "reply" and statement.signer == manifest.sender
    if not (envelope.last_sender == manifest.sender or answers_a_job) or manifest.recipient not in envelope.holders:
        raise Denied("part.not-yours", "only a recipient of a signed part may pass it on", part=held.index)
    if manifest.kind == "request" and not envelope.handovers and statement.message_id != manifest.message_id:
        raise Denied("manifest.mismatch", "the part was signed for another message", part=held.index)
