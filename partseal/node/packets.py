"""Packets as this node reads them: their outline, who is behind one, and where it has been."""

from contextlib import suppress
from typing import NamedTuple

import orjson
from pydantic import TypeAdapter, ValidationError

from partseal.core.packets import Outline
from partseal.core.stages import Labelled
from partseal.crypto.packet import Packet, verify_packet
from partseal.model.errors import Denied, Malformed
from partseal.model.principal import Principal
from partseal.node.call import Call
from partseal.node.exchange import heavy
from partseal.node.inflow import Bodies

VERSION = 2

_NEWS = frozenset({"principal.unknown", "authority.unknown", "key.unknown"})
_MAX_ID = 256


class Arrival(NamedTuple):
    """A reply or event that is labelled and not yet judged."""

    labelled: Labelled | None  # None for a heartbeat
    packet: Packet | None = None  # None when it came from an agent
    bodies: Bodies | None = None  # the packet's, when they stream through unread


_OUTLINE, _DEFAULTS = TypeAdapter(Outline), Outline()


def with_outline(outline: Outline, skeleton: bytes) -> bytes:
    """Return a packet's skeleton: a line for the outline, less the defaults at its end, then the codec's bytes."""
    fields = [VERSION, *outline]
    while len(fields) > 2 and fields[-1] == _DEFAULTS[len(fields) - 2]:
        fields.pop()
    return orjson.dumps(fields) + b"\n" + skeleton


def read_outline(packet: Packet) -> tuple[Outline, bytes]:
    """Return the outline, and the codec's bytes. A heartbeat and a piece that was sent ahead have neither."""
    if not packet.skeleton:
        return Outline(parts=len(packet.manifest.entries) if packet.manifest.kind == "request" else 0), b""
    line, _, rest = packet.skeleton.partition(b"\n")
    version, _, fields = line.partition(b",")
    if version != b"[%d" % VERSION:
        raise Malformed("skeleton.version", "the other node's version of partseal differs: upgrade the nodes together")
    with suppress(ValidationError):
        outline = _OUTLINE.validate_json(b"[" + fields, strict=True)
        if max(len(outline.task or ""), len(outline.patient or "")) <= _MAX_ID:
            return outline, rest
    raise Malformed("skeleton.malformed", "not the skeleton that was expected")


async def verify(call: Call, packet: Packet, peer: str, now: float, *, bodies: bool) -> None:
    """Raise Denied unless every signature holds, and whoever signed for the sender may do so."""
    size = sum(each.body_size for group in packet.envelopes.values() for each in group) if bodies else 0
    skew = call.node.config.limits.clock_skew
    try:
        await heavy(size, verify_packet, call.snapshot.sealer, packet, peer=peer, now=now, skew=skew, bodies=bodies)
    except Denied as error:
        if error.rule not in _NEWS or not await call.catch_up():
            raise
        await heavy(size, verify_packet, call.snapshot.sealer, packet, peer=peer, now=now, skew=skew, bodies=bodies)
    call.snapshot.check_speaker(packet.hops[0].node, call.snapshot.principal(packet.manifest.sender))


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
    return tuple([call.snapshot.principal(name) for name in dict.fromkeys(names)])
