"""The way back: judge each reply or event for the caller, record it, and put it into the caller's form."""

import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple, TypeVar

from partseal.crypto.frames import encode_head, encode_packet
from partseal.crypto.manifest import MAX_ENTRIES, Entry, Hop, Manifest
from partseal.crypto.packet import Packet, extend_packet, start_packet
from partseal.model.errors import BadUpstream, Refused
from partseal.model.part import EXTENSION
from partseal.model.principal import Principal
from partseal.node.exchange import FRAMES, Chunks, Outgoing, heavy
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import decide, settle
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.inflow import Bodies
from partseal.node.pipeline.labelling import check_known, filter_text
from partseal.node.pipeline.releasing import prepare, release
from partseal.node.pipeline.sealing import enclose
from partseal.protocols.a2a.codec import decode_reply
from partseal.protocols.a2a.document import Operation, Reply
from partseal.protocols.a2a.refusals import refusal, refusal_event
from partseal.protocols.messages import Headers

_T = TypeVar("_T")


class Arrived(NamedTuple):
    """A reply or event, labelled and not yet judged."""

    reply: Reply | None  # None for a heartbeat, and where the node only passes the packet on
    parts: Sequence[Held]
    nodes: tuple[Principal, ...]  # all of them, from the agent back to the sender
    packet: Packet | None = None  # None when it came from an agent
    bodies: Bodies | None = None


async def answer(call: Call, arrived: Arrived) -> Outgoing:
    if call.packet is not None:
        frames = await _as_frames(call, arrived, last=True)
        if arrived.bodies is not None:
            return Outgoing(200, _frame_headers(), await started(_pass_on(call, arrived.bodies, frames)))
        return Outgoing(200, _frame_headers(), frames)
    status, headers, body = await as_plain(call, arrived, Reply.encode)
    await call.in_step()
    return Outgoing(status, headers, body, call.receipt)


async def answer_stream(call: Call, events: AsyncGenerator[Arrived, None]) -> Outgoing:
    headers = _frame_headers() if call.packet else {"content-type": "text/event-stream; charset=utf-8"}
    # Or nginx holds the events back.
    headers["x-accel-buffering"] = "no"
    body = await started(_stream(call, events))
    return Outgoing(200, headers, body, call.receipt)


async def as_plain(call: Call, arrived: Arrived, encode: Callable[[Reply], _T]) -> _T:
    """Return the reply that a plain caller may have, encoded."""
    reply, parts = arrived.reply, arrived.parts
    assert reply is not None
    await _judge(call, arrived)
    await prepare(call, parts, call.recipient, call.sender)
    if arrived.packet is not None:
        await filter_text(call, reply, parts)
    _rewrite_card(call, reply)
    await call.in_step()
    audit_id = await call.record()
    try:
        await release(call, reply, parts, arrived.nodes, call.sender)
        return await heavy(sum([held.size for held in parts]), encode, reply)
    except BaseException:
        call.note_delivery(audit_id, "stopped")
        raise


async def started(chunks: Chunks) -> Chunks:
    """Run a generator up to its first, empty chunk, so that closing it always runs its clean-up."""
    await anext(chunks)
    return chunks


async def _pass_on(call: Call, bodies: Bodies, head: bytes) -> Chunks:
    """Yield a reply's bodies as they come. One that is not the signed one is cut short, and that is recorded."""
    try:
        yield b""
        async for chunk in bodies.behind(head):
            yield chunk
    except Exception as failure:
        await call.refuse(failure)
    finally:
        bodies.close()


async def _judge(call: Call, arrived: Arrived) -> None:
    call.judged = arrived.parts
    check_known(call)
    await decide(call, arrived.parts, arrived.nodes, call.sender)
    # One task's part must not hide the whole list. Bodies that stream through cannot be left out.
    listing = call.request is not None and call.request.operation is Operation.LIST_TASKS
    settle(call, arrived.parts, withhold=False if arrived.bodies else listing or None)


async def _stream(call: Call, events: AsyncGenerator[Arrived, None]) -> Chunks:
    """Yield each event once it is judged and recorded. A refusal ends the stream."""
    call.end_reservation()
    call.node.count_stream(+1)
    began = ends_here = False
    try:
        async with aclosing(events):
            first = await anext(events, None)
            began = True
            yield b""
            async for arrived in _following(first, events):
                ends_here = arrived.packet is None
                if call.packet is None and arrived.reply is None:
                    yield b":\n\n"
                elif call.packet is None:
                    yield await as_plain(call, arrived, Reply.encode_event)
                else:
                    yield await _as_frames(call, arrived, last=False)
                # That event is on record, and whatever is recorded next is not about it.
                call.turn("reply")
            if call.packet is not None and (ends_here or first is None):
                yield b"".join(encode_packet(_reply_packet(call, b"", (), last=True)))
    except Exception as failure:
        if not began:
            raise
        if (farewell := _farewell(call, await call.refuse(failure), ends_here)) is not None:
            yield farewell
    finally:
        call.node.count_stream(-1)


async def _following(first: Arrived | None, rest: AsyncGenerator[Arrived, None]) -> AsyncGenerator[Arrived, None]:
    if first is not None:
        yield first
        async for arrived in rest:
            yield arrived


def _farewell(call: Call, error: Refused, ends_here: bool) -> bytes | None:
    """Return the event that says why a stream ends. A routing node cannot sign one, so it just stops."""
    if call.request is None or (call.packet is not None and not ends_here):
        return None
    if call.packet is None:
        return refusal_event(error, call.request)
    skeleton = decode_reply(call.request, refusal(error, call.request), call.node.limits).skeleton()
    return b"".join(encode_packet(_reply_packet(call, skeleton, (), last=True)))


async def _as_frames(call: Call, arrived: Arrived, *, last: bool) -> bytes:
    """Return the packet for the node before, less any bodies that stream. One that cannot be sent is never allowed."""
    assert call.packet is not None
    sequence = call.sequence
    try:
        packet = await _as_packet(call, arrived, last=last)
        frames = b"".join(encode_packet(packet)) if arrived.bodies is None else encode_head(packet)
        if packet.skeleton or arrived.parts:
            await call.record(call.packet.hops[-1].node)
    except BaseException:
        # The refusal takes this event's place in the stream.
        call.sequence = sequence
        raise
    return frames


async def _as_packet(call: Call, arrived: Arrived, *, last: bool) -> Packet:
    parts = arrived.parts
    if arrived.packet is not None:
        known = {held.index for held in parts if held.notice is not None}
        await _judge(call, arrived)
        withheld = {held.index: held.notice for held in parts if held.notice is not None and held.index not in known}
        envelopes = {index: group for index, group in arrived.packet.envelopes.items() if index not in withheld}
        hop = _hop_back(call)._replace(withheld=tuple(withheld.items()))
        return extend_packet(call.sealer.keyring, arrived.packet, hop, envelopes)
    if arrived.reply is None:
        return _reply_packet(call, b"", (), last=last)
    if len(parts) > MAX_ENTRIES:
        raise BadUpstream(
            "reply.too-large", f"between nodes a reply may have {MAX_ENTRIES} parts; ask for less history"
        )
    await _judge(call, arrived)
    for held in parts:
        if held.notice is None and held.repeats is None:
            await enclose(call, held, call.recipient, call.sender)
    _rewrite_card(call, arrived.reply)
    return _reply_packet(call, arrived.reply.skeleton(), parts, last=last)


def _reply_packet(call: Call, skeleton: bytes, parts: Sequence[Held], *, last: bool) -> Packet:
    assert call.packet is not None
    entries, envelopes = [], {}
    for held in parts:
        if held.notice is not None:
            entries.append(Entry(notice=held.notice))
        elif held.repeats is not None:
            entries.append(Entry(echo=held.repeats.index))
        else:
            assert held.envelope is not None
            entries.append(Entry(held.envelope.id))
            envelopes[held.index] = (held.envelope,)
    receipts = {held.index: _outcome(held) for held in call.parts}
    manifest = Manifest(
        kind="reply",
        sender=call.recipient.name,
        recipient=call.sender.name,
        message_id=call.message_id or "",
        purpose=call.purpose,
        issued=int(call.now),
        expires=int(call.now + call.node.config.limits.message_life),
        nonce=os.urandom(8),
        skeleton=b"",
        entries=tuple(entries),
        answers=call.packet.manifest_id,
        sequence=call.sequence,
        last=last,
        receipts=() if call.sequence else tuple(receipts.items()),
    )
    call.sequence += 1
    return start_packet(call.sealer.keyring, manifest, _hop_back(call), skeleton, envelopes)


def _outcome(held: Held) -> str:
    if held.notice is not None:
        return "withheld"
    envelope = held.envelope
    made_on_the_way = envelope is not None and envelope.statement.receipt is not None and not envelope.handovers
    return "transform" if made_on_the_way else held.decision.outcome


def _hop_back(call: Call) -> Hop:
    assert call.packet is not None
    before = call.packet.hops[-1]
    through = tuple(dict.fromkeys([*(proxy.name for proxy in call.proxies), *before.through]))
    return Hop(call.node.name, before.node, through)


def _rewrite_card(call: Call, reply: Reply) -> None:
    if reply.card is not None:
        # Nodes on the way need not learn this one's address.
        url = f"partseal://{call.recipient.name}" if call.packet else call.incoming.base_url + call.prefix
        reply.card = call.node.cards.rewrite(reply.card, url, call.recipient.name)


def _frame_headers() -> Headers:
    return {"content-type": FRAMES, "a2a-extensions": EXTENSION}
