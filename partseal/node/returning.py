"""Bring in the packets that answer one which this node sent."""

from collections.abc import AsyncGenerator, Iterator, Mapping

from partseal.core.packets import as_frame, label_packet, with_message
from partseal.core.stages import Sent
from partseal.crypto.frames import StreamReader
from partseal.crypto.live import Frame
from partseal.crypto.packet import Packet
from partseal.model.errors import BadUpstream, Denied, Malformed
from partseal.node import driver
from partseal.node.answering import Answering
from partseal.node.call import Call
from partseal.node.exchange import Answer, Outgoing, agent_too_slow, heavy
from partseal.node.inflow import Bodies, Inflow, cut_short
from partseal.node.packets import Arrival, crossed, read_outline, verify
from partseal.node.requests import Request
from partseal.node.shortcuts import FrameShortcut
from partseal.node.watch import Watch
from partseal.node.weighing import COPIES
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply

_UNCOUNTED = 2048  # bytes. A frame of sound is not worth counting against the memory budget


async def bring_back(
    call: Call, request: Request, reached: Answer, sent: Packet, items: Mapping[int, Sent] | None
) -> Outgoing:
    """`items` are the request's, if it began at this node."""
    replies, limits = _Replies(call, request, sent, items), call.node.config.limits
    if request.outline.streams:
        return await replies.stream(reached)
    inflow = Inflow(
        reached, limits.max_body, call.node.encapsulations, limits.agent_timeout, agent_too_slow, call.holding
    )
    try:
        packet, bodies = await inflow.reply_packet(request.packet is not None)
        first = await replies.arrival(packet, 0, bodies)
        if not (packet.manifest.last and packet.skeleton):
            raise BadUpstream("reply.malformed", "a stream came in answer to a single call")
        if bodies is None:
            await inflow.finish()
            reached.close()
        return await Answering(call, request, receipt=None if request.packet else packet).one(first)
    except BaseException:
        reached.close()
        raise


class _Source:
    """A stream's packets and frames as they come in. Whoever makes one must close it."""

    def __init__(self, call: Call, reached: Answer) -> None:
        limits = call.node.config.limits
        self._reader = StreamReader(max_size=limits.max_body, encapsulations=call.node.encapsulations)
        self._reached, self._patience = reached, limits.stream_idle_timeout
        self._holding, self._before = call.holding, call.holding.size
        self._ready: Iterator[Packet | Frame] = iter(())
        self.watch = Watch(call, reached.close)

    def at_hand(self) -> Packet | Frame | None:
        return next(self._ready, None)

    async def next(self) -> Packet | Frame:
        """The time limit covers all of it, so that dripping bytes does not keep a stream alive."""
        return self.at_hand() or await self.watch.wait(self._read_one, self._patience, agent_too_slow)

    async def finish(self) -> None:
        rest = await self.watch.wait(self._reached.read, self._patience, agent_too_slow)
        if rest or self.at_hand():
            raise Malformed("packet.malformed", "other bytes follow the last packet")
        self._reader.close()

    def close(self) -> None:
        self.watch.close()
        self._reached.close()

    async def _read_one(self) -> Packet | Frame:
        # What came earlier has gone on by now.
        holding, size = self._holding, 0
        if holding.size > self._before:
            holding.shrink(self._before)
        while chunk := await self._reached.read():
            if (size := size + len(chunk)) > _UNCOUNTED:
                await holding.resize(self._before + COPIES * size)
            self._ready = self._reader.feed(chunk)
            if found := self.at_hand():
                return found
        raise cut_short()


class _Replies:
    def __init__(self, call: Call, request: Request, sent: Packet, items: Mapping[int, Sent] | None) -> None:
        self._call, self._request, self._sent, self._items = call, request, sent, items
        self._behind = [node.name for node in call.leg.nodes]

    async def stream(self, reached: Answer) -> Outgoing:
        call, request = self._call, self._request
        source = _Source(call, reached)
        try:
            if not isinstance(packet := await source.next(), Packet):
                raise _out_of_order()
            first = await self.arrival(packet, 0)
            answering = Answering(call, request, receipt=None if request.packet else packet)
            if packet.manifest.last and packet.skeleton:
                await source.finish()
                source.close()
                return await answering.one(first)
        except BaseException:
            source.close()
            raise
        return await answering.stream(self._events(first, source, answering))

    async def _events(
        self, event: Arrival, source: _Source, answering: Answering
    ) -> AsyncGenerator[Arrival | bytes, None]:
        """Yield each packet, or the bytes for frames that took the shortcut."""
        call, watch, shortcut = self._call, source.watch, FrameShortcut(self._call, self._request, answering)
        came: Packet | Frame | None = event.packet
        sequence = 1
        try:
            while True:
                is_last = isinstance(came, Packet) and came.manifest.last
                if event.labelled is not None or self._request.packet is not None or not is_last:
                    watch.check()
                    yield event
                if event.labelled is not None:
                    watch.note((passed := answering.take_passed()).decided)
                    if isinstance(came, Packet):
                        shortcut.keep(came)
                    elif came is not None:
                        shortcut.learn(came, passed)
                if is_last:
                    await source.finish()
                    return
                came = None
                while came is None:
                    came, ready = await source.next(), []
                    if type(came) is Frame:
                        watch.check()
                        call.renew()
                        await watch.confirm_log()
                    try:
                        while type(came) is Frame and came.sequence == sequence and (data := shortcut.take(came)):
                            ready.append(data)
                            came, sequence = source.at_hand(), sequence + 1
                    finally:
                        # These are counted as sent, and are sound whatever follows them.
                        if ready:
                            yield b"".join(ready)
                if isinstance(came, Packet):
                    event = await self.arrival(came, sequence)
                elif came.sequence != sequence:
                    raise _out_of_order()
                else:
                    event = await self._frame_arrival(shortcut.as_packet(came))
                sequence += 1
        finally:
            source.close()

    async def _frame_arrival(self, packet: Packet) -> Arrival:
        """`packet` was verified when it came, and now holds a frame."""
        (envelope,) = packet.envelopes[0]
        assert envelope.frame is not None
        self._call.renew()
        self._call.snapshot.sealer.verify(envelope)
        arrival = await self._labelled(packet)
        assert arrival.labelled is not None
        return arrival._replace(labelled=as_frame(arrival.labelled, envelope.frame.size))

    async def arrival(self, packet: Packet, sequence: int, bodies: Bodies | None = None) -> Arrival:
        call, sent = self._call, self._sent
        call.renew()
        manifest, leg = packet.manifest, call.leg
        # A reply is tied to its request and to its place in the stream, so its age does not matter.
        await verify(call, packet, sent.hops[-1].next, manifest.issued, bodies=bodies is None)
        said = manifest.kind, manifest.answers, manifest.sequence, manifest.sender, manifest.recipient
        if said != ("reply", sent.manifest_id, sequence, leg.sender.name, leg.recipient.name) or (
            packet.hops[0].carries is not None
        ):
            raise _out_of_order()
        return await self._labelled(packet, bodies)

    async def _labelled(self, packet: Packet, bodies: Bodies | None = None) -> Arrival:
        call, request, sent, manifest, leg = self._call, self._request, self._sent, packet.manifest, self._call.leg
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


def _out_of_order() -> Denied:
    return Denied("reply.mismatch", "the reply does not answer this request, or is out of order")
