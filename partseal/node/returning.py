"""Bring in the packets that answer one which this node sent."""

from collections.abc import AsyncGenerator, Mapping

from partseal.core.packets import label_packet, with_message
from partseal.core.stages import Sent
from partseal.crypto.packet import Packet
from partseal.model.errors import BadUpstream, Denied
from partseal.node import driver
from partseal.node.answering import Answering
from partseal.node.call import Call
from partseal.node.exchange import Answer, Outgoing, agent_too_slow, heavy
from partseal.node.inflow import Inflow
from partseal.node.packets import Arrival, crossed, read_outline, verify
from partseal.node.requests import Request
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply


async def bring_back(
    call: Call, request: Request, reached: Answer, sent: Packet, items: Mapping[int, Sent] | None
) -> Outgoing:
    """`items` are the request's, if it began at this node."""
    limits, streams = call.node.config.limits, request.outline.streams
    patience = limits.stream_idle_timeout if streams else limits.agent_timeout
    inflow = Inflow(reached, limits.max_body, call.node.encapsulations, patience, agent_too_slow, call.holding)
    replies = _Replies(call, request, inflow, sent, items)
    try:
        first = await replies.next(0, may_stream=request.packet is not None and not streams)
        assert first.packet is not None
        answering = Answering(call, request, receipt=None if request.packet else first.packet)
        if first.packet.manifest.last and first.packet.skeleton:
            if first.bodies is None:
                await inflow.finish()
                reached.close()
            return await answering.one(first)
        if not streams:
            raise BadUpstream("reply.malformed", "a stream came in answer to a single call")
    except BaseException:
        reached.close()
        raise
    return await answering.stream(replies.events(first))


class _Replies:
    def __init__(
        self, call: Call, request: Request, inflow: Inflow, sent: Packet, items: Mapping[int, Sent] | None
    ) -> None:
        self._call, self._request, self._inflow, self._sent, self._items = call, request, inflow, sent, items
        self._behind = [node.name for node in call.leg.nodes]

    async def events(self, event: Arrival) -> AsyncGenerator[Arrival, None]:
        try:
            while True:
                assert event.packet is not None
                manifest = event.packet.manifest
                if event.labelled is not None or self._request.packet is not None or not manifest.last:
                    yield event
                if manifest.last:
                    await self._inflow.finish()
                    return
                event = await self.next(manifest.sequence + 1, may_stream=False)
        finally:
            self._inflow.close()

    async def next(self, sequence: int, *, may_stream: bool) -> Arrival:
        call, request, sent = self._call, self._request, self._sent
        packet, bodies = await self._inflow.reply_packet(may_stream)
        call.renew()
        manifest, leg = packet.manifest, call.leg
        # A reply is tied to its request and to its place in the stream, so its age does not matter.
        await verify(call, packet, sent.hops[-1].next, manifest.issued, bodies=bodies is None)
        said = manifest.kind, manifest.answers, manifest.sequence, manifest.sender, manifest.recipient
        if said != ("reply", sent.manifest_id, sequence, leg.sender.name, leg.recipient.name) or (
            packet.hops[0].carries is not None
        ):
            raise Denied("reply.mismatch", "the reply does not answer this request, or is out of order")
        snapshot, (outline, skeleton) = call.snapshot, read_outline(packet)
        ahead = crossed(call, packet, tuple([snapshot.principal(name) for name in sent.hops[-1].through]))
        call.leg = leg._replace(
            nodes=tuple(dict.fromkeys((*ahead, *map(snapshot.principal, self._behind)))),
            # Only the agent's edge knows which message a fetch goes back to.
            message_id=leg.message_id or manifest.message_id or None,
            purpose=leg.purpose or manifest.purpose,
            task_id=leg.task_id or outline.task,
        )
        labelling = label_packet(snapshot, packet, outline, self._items)
        labelled = await driver.run(call, labelling)
        if not packet.skeleton:
            return Arrival(None, packet)
        if request.packet is not None:
            return Arrival(labelled, packet, bodies)
        if outline.refusal is not None:
            refused = read_refusal(HttpReply(outline.refusal[0], {}, outline.refusal[1].encode()))
            raise refused or BadUpstream("reply.malformed", "the stream ended with a refusal that cannot be read")
        message = await heavy(len(skeleton), request.binding.packets.restore_reply, request.labelled.message, skeleton)
        joining = with_message(snapshot, labelled, message._replace(size=len(skeleton)), outline)
        return Arrival(await driver.run(call, joining), packet)
