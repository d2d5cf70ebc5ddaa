"""The way back: judge each reply or event for the caller, and put it into the caller's form."""

import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, TypeVar

from partseal.core.deciding import Destination
from partseal.core.packets import Outline
from partseal.core.pseudonyms import Restoring
from partseal.core.recording import Ledger
from partseal.core.stages import Cleared, Decided, Labelled
from partseal.crypto.frames import encode_head, encode_packet
from partseal.crypto.manifest import MAX_ENTRIES, Hop, Manifest
from partseal.crypto.packet import Packet, extend_packet, start_packet
from partseal.model.errors import BadUpstream, Refused, Unavailable
from partseal.model.part import EXTENSION
from partseal.node import driver
from partseal.node.bindings import size_of
from partseal.node.call import Call
from partseal.node.exchange import FRAMES, LARGE, Chunks, Outgoing, heavy, in_thread, signing
from partseal.node.inflow import Bodies
from partseal.node.packets import Arrival, with_outline
from partseal.node.requests import Request
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import Headers

_T = TypeVar("_T")


class Passed(NamedTuple):
    """A stream's event that has taken the stages."""

    decided: Decided
    cleared: Cleared
    written: bytes = b""  # for a plain peer
    packet: Packet | None = None  # for a node


def outcomes_of(decided: Decided) -> tuple[tuple[int, str], ...]:
    """Return what became of each of a request's parts, for the receipt."""
    outcomes = {}
    for item, decision, *_ in decided.items:
        if item.role == "content":
            envelope = item.envelope
            made_on_the_way = envelope is not None and envelope.statement.receipt is not None and not envelope.handovers
            outcomes[item.position] = (
                "withheld" if item.notice else "transform" if made_on_the_way else decision.outcome
            )
    return tuple(outcomes.items())


class Answering:
    """Writes the answer to one request. `receipt` is the reply as its edge signed it, for the sender to keep."""

    def __init__(
        self, call: Call, request: Request, outcomes: tuple[tuple[int, str], ...] = (), receipt: Packet | None = None
    ) -> None:
        self._call, self._request, self._outcomes, self._receipt = call, request, outcomes, receipt
        self._ledger: Ledger | None = None
        self._passed: Passed | None = None
        self.sequence = 0
        self._restoring = request.table and Restoring(request.table.pseudonyms)

    @property
    def ledger(self) -> Ledger:
        assert self._ledger is not None
        return self._ledger

    def take_passed(self) -> Passed:
        """Return what became of the event that a stream's source has just given."""
        passed, self._passed = self._passed, None
        assert passed is not None
        return passed

    async def one(self, arrival: Arrival) -> Outgoing:
        if self._request.packet is not None:
            frames = await self._frames(arrival, last=True)
            if arrival.bodies is None:
                return Outgoing(200, _frame_headers(), frames)
            return Outgoing(200, _frame_headers(), await _started(self._pass_on(arrival.bodies, frames)))
        assert arrival.labelled is not None
        status, headers, body = await self._plain(arrival.labelled, self._request.binding.codec.write_reply)
        if "etag" in headers and headers["etag"] in self._call.incoming.headers.get("if-none-match", ""):
            return Outgoing(304, {"etag": headers["etag"]}, b"")
        return Outgoing(status, headers, body, self._receipt)

    async def stream(self, events: AsyncGenerator[Arrival | bytes, None], passed: Headers | None = None) -> Outgoing:
        headers = _frame_headers() if self._request.packet else {"content-type": "text/event-stream; charset=utf-8"}
        # Or nginx holds the events back.
        headers["x-accel-buffering"] = "no"
        return Outgoing(200, (passed or {}) | headers, await _started(self._stream(events)), self._receipt)

    async def _stream(self, events: AsyncGenerator[Arrival | bytes, None]) -> Chunks:
        """Yield each event once it is judged and on record. A refusal ends the stream.

        Bytes are chunks that a shortcut has cleared and written.
        """
        call, request = self._call, self._request
        ledger = self._ledger = Ledger()
        began = signs = False
        try:
            async with aclosing(events):
                arrival = await anext(events, None)
                began, signs = True, not isinstance(arrival, Arrival) or arrival.packet is None
                yield b""
                while arrival is not None:
                    if isinstance(arrival, bytes):
                        yield arrival
                    elif request.packet is not None:
                        yield await self._frames(arrival, last=False)
                    elif arrival.labelled is not None:
                        yield await self._plain(arrival.labelled, request.binding.codec.write_event)
                    else:
                        yield b":\n\n"
                    # That event is on record, and whatever is recorded next is not about it.
                    call.judged = tuple
                    arrival = await anext(events, None)
            if summary := ledger.close():
                await call.node.audit.record(summary)
            if request.packet is not None and signs:
                yield b"".join(encode_packet(await self._new_packet(b"", None, last=True)))
        except Exception as failure:
            if not began:
                raise
            if farewell := await self._farewell(await call.refuse(failure), signs):
                yield farewell
        finally:
            call.free_stream()
            if summary := ledger.close():
                call.node.audit.note(summary)
            if self._restoring and (count := self._restoring.close(call.snapshot, call.leg)):
                call.node.audit.note(count)

    async def _farewell(self, error: Refused, signs: bool) -> bytes | None:
        """Return the event that says why a stream ends. A routing node cannot sign one, so it just stops."""
        request = self._request
        if request.packet is None:
            return request.binding.codec.refusal_event(error, request.labelled.message)
        if not signs:
            return None
        status, _, body = refusal(error, None)
        skeleton = with_outline(Outline(request.outline.protocol, refusal=(status, body.decode())), b"")
        try:
            return b"".join(encode_packet(await self._new_packet(skeleton, None, last=True)))
        except Unavailable:  # the signing key is out of reach, so the stream just stops
            return None

    async def _plain(self, labelled: Labelled, write: Callable[[Cleared], _T]) -> _T:
        call, request = self._call, self._request
        if call.snapshot.sealer.keyring.signing.held and request.binding.has_card(labelled.message):
            await in_thread(partial(request.binding.present, call, labelled.message, request.url))
        else:
            request.binding.present(call, labelled.message, request.url)
        to = Destination("plain", opens=request.agent is not None or call.leg.recipient.name == call.node.name)
        decided = await driver.decide(call, labelled, to)
        released = cleared = await driver.release(call, decided, ledger=self._ledger)
        try:
            if request.table and self._restoring:
                restoring = self._restoring.restore(call.snapshot, call.leg, cleared)
                cleared = await driver.run(call, restoring, in_thread=size_of(cleared) >= LARGE)
                await request.table.answered(cleared.message)
                # A value must be known in each of the call's contexts before the agent has it there.
                await request.table.save()
            if request.context is not None:
                await request.context.take(
                    call.snapshot, call.leg, cleared, patient=request.outline.patient, elsewhere=True
                )
            written = await heavy(size_of(cleared), write, cleared)
        except BaseException:
            call.note_stopped(cleared)
            raise
        self._note_if_caller_left(cleared)
        if self._ledger is not None:
            self._passed = Passed(decided, released, written if isinstance(written, bytes) else b"")
        return written

    def _note_if_caller_left(self, cleared: Cleared) -> None:
        """A caller that gave up waiting never gets the reply, so it must not count as a reader."""
        if not cleared.continues and self._call.incoming.has_left():
            self._call.note_delivery(cleared.audit_id, "unreachable")

    async def _frames(self, arrival: Arrival, *, last: bool) -> bytes:
        """Return the packet for the node before, less any bodies that stream."""
        call, request, labelled, came = self._call, self._request, arrival.labelled, arrival.packet
        assert request.packet is not None
        keyring = call.snapshot.sealer.keyring
        if labelled is None:
            if came is None:
                packet = await self._new_packet(b"", None, last=last)
            else:
                packet = await signing(keyring, extend_packet, keyring, came, self._hop(), {})
            return b"".join(encode_packet(packet))
        parts = sum(item.role == "content" for item in labelled.items)
        if came is None and parts > MAX_ENTRIES:
            raise BadUpstream(
                "reply.too-large", f"between nodes a reply may have {MAX_ENTRIES} parts; ask for less history"
            )
        if came is None:
            # Nodes on the way need not learn this one's address.
            await signing(
                keyring, request.binding.present, call, labelled.message, f"partseal://{call.leg.sender.name}"
            )
        hops = request.packet.hops
        # Bodies that stream through cannot be left out.
        to = Destination("node", withholds=arrival.bodies is None, private=hops[0].node == call.leg.recipient.name)
        frame = came.envelopes[0][0].frame if came is not None and 0 in came.envelopes else None
        # A frame has no hop in which to say that something was withheld, so there a denial ends the stream.
        decided = await driver.decide(call, labelled, to._replace(withholds=False) if frame else to)
        cleared = await driver.release(call, decided, next_node=hops[-1].node, ledger=self._ledger)
        if frame is not None:
            self._passed = Passed(decided, cleared)
            return frame.encoded
        sequence = self.sequence
        try:
            if came is not None:
                hop = self._hop()._replace(withheld=cleared.withheld)
                packet = await signing(keyring, extend_packet, keyring, came, hop, cleared.envelopes)
            else:
                task = call.leg.task_id if request.outline.task is None else None
                outline = Outline(*request.outline[:2], parts, (*(cleared.bundles or ()),), task=task)
                outline = outline._replace(continues=cleared.continues, listing=labelled.message.listing)
                skeleton = with_outline(outline, request.binding.packets.skeleton(cleared))
                packet = await self._new_packet(skeleton, cleared, last=last)
            self._note_if_caller_left(cleared)
            if self._ledger is not None:
                self._passed = Passed(decided, cleared, packet=packet)
            return b"".join(encode_packet(packet)) if arrival.bodies is None else encode_head(packet)
        except BaseException:
            call.note_stopped(cleared)
            # The refusal takes this event's place in the stream.
            self.sequence = sequence
            raise

    async def _new_packet(self, skeleton: bytes, cleared: Cleared | None, *, last: bool) -> Packet:
        snapshot, leg, asked = self._call.snapshot, self._call.leg, self._request.packet
        assert asked is not None
        manifest = Manifest(
            kind="reply",
            sender=leg.sender.name,
            recipient=leg.recipient.name,
            message_id=leg.message_id or "",
            purpose=leg.purpose,
            issued=int(snapshot.now),
            expires=int(snapshot.now + snapshot.message_life),
            nonce=os.urandom(8),
            skeleton=b"",
            entries=cleared.entries if cleared else (),
            answers=asked.manifest_id,
            sequence=self.sequence,
            last=last,
            receipts=() if self.sequence else self._outcomes,
        )
        keyring, envelopes = snapshot.sealer.keyring, cleared.envelopes if cleared else {}
        packet = await signing(keyring, start_packet, keyring, manifest, self._hop(), skeleton, envelopes)
        self.sequence += 1
        return packet

    def _hop(self) -> Hop:
        assert self._request.packet is not None
        call, before = self._call, self._request.packet.hops[-1]
        return Hop(
            call.node.name, before.node, (*dict.fromkeys([*(each.name for each in call.proxies), *before.through]),)
        )

    async def _pass_on(self, bodies: Bodies, head: bytes) -> Chunks:
        """Yield a reply's bodies as they come. One that is not the signed one is cut short, and that is recorded."""
        try:
            yield b""
            async for chunk in bodies.behind(head):
                yield chunk
        except Exception as failure:
            await self._call.refuse(failure)
        finally:
            bodies.close()
            self._call.free_stream()


async def _started(chunks: Chunks) -> Chunks:
    """Run a generator up to its first, empty chunk, so that closing it always runs its clean-up."""
    await anext(chunks)
    return chunks


def _frame_headers() -> Headers:
    return {"content-type": FRAMES, "a2a-extensions": EXTENSION}
