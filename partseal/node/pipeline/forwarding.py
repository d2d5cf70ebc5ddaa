"""Send a request on towards its recipient as a packet, and bring the packets of its reply into the pipeline."""

import asyncio
import os
from collections.abc import AsyncGenerator

from partseal.crypto.envelope import Envelope
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import Packet, extend_packet, start_packet
from partseal.model.errors import BadUpstream, Denied, NotFound, Refused, TooLarge, Unavailable
from partseal.node.deadlines import Deadline
from partseal.node.exchange import (
    FRAMES,
    Agent,
    Answer,
    Broken,
    Outgoing,
    Unreachable,
    agent_too_slow,
    read_whole,
)
from partseal.node.pipeline.answering import Arrived, answer, answer_stream
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import decide, is_urgent, settle
from partseal.node.pipeline.delivering import deliver
from partseal.node.pipeline.inflow import Inflow
from partseal.node.pipeline.labelling import check_speaker
from partseal.node.pipeline.once import claim_chain, give_back
from partseal.node.pipeline.packets import crossed, take_packet, verify
from partseal.node.pipeline.paths import NO_ROUTE, Detours, Piece, choose_paths
from partseal.node.pipeline.permits import permit_for
from partseal.node.pipeline.sealing import enclose
from partseal.protocols.a2a.codec import restore_reply
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply

ACCEPTED = 202
_MAX_REFUSAL = 64 * 1024


async def forward(call: Call) -> Outgoing:
    if call.packet is None:
        check_speaker(call, call.node.name, call.sender)
    pieces = await choose_paths(call)
    for piece in pieces:
        await decide(call, piece.parts, piece.nodes(call), call.recipient)
    settle(call, call.parts, withhold=False if call.bodies else None)
    call.reserve_stream()
    if len(pieces) == 1 and not pieces[0].route and (agent := await _plain_recipient(call)) is not None:
        return await deliver(call, agent)

    if call.packet is None:
        manifest = await _manifest(call, pieces)
        *others, lead = pieces
        if others:
            await _send_ahead(call, manifest, others)
        reached, sent = await _send(call, lead, manifest, split=bool(others))
    else:
        claim = await claim_chain(call)
        try:
            reached, sent = await _send(call, pieces[0], None)
        except Unavailable:
            await give_back(call, claim)
            raise
        if not call.packet.hops[0].lead:
            reached.close()
            return Outgoing(ACCEPTED, {}, b"")
    call.turn("reply")
    return await _bring_back(call, reached, sent)


async def _plain_recipient(call: Call) -> Agent | None:
    """Return the recipient as an agent when it is the next hop and lacks the extension, and otherwise None."""
    link = call.node.links.get(call.recipient.name)
    if link is None or await link.has_extension():
        return None
    split = call.packet is not None and call.packet.hops[0].carries is not None
    if call.bodies or split or any(held.transform for held in call.parts):
        raise Denied("extension.required", "the recipient needs partseal for a split, streamed or permitted part")
    # Its replies will be labelled and signed here.
    if call.packet is not None:
        check_speaker(call, call.node.name, call.recipient)
    return link.as_agent


async def _manifest(call: Call, pieces: list[Piece]) -> Manifest:
    limits = call.node.config.limits
    life = limits.message_life
    if any(piece.has_job_on_the_way(call) for piece in pieces):
        # The job has to end before the message does.
        life = max(life, min(life + limits.agent_timeout, limits.replay_window))
    entries = []
    for held in call.parts:
        if held.notice is None:
            entries.append(Entry((await enclose(call, held, call.sender, call.recipient)).id))
        else:
            entries.append(Entry(notice=held.notice))
    return Manifest(
        kind="request",
        sender=call.sender.name,
        recipient=call.recipient.name,
        message_id=call.message_id or "",
        purpose=call.purpose,
        issued=int(call.now),
        expires=int(call.now + life),
        nonce=os.urandom(8),
        skeleton=b"",
        entries=tuple(entries),
    )


async def _send_ahead(call: Call, manifest: Manifest, pieces: list[Piece]) -> None:
    """Send the pieces that wait at the recipient's edge for the last one. Jobs go first, since they take longest."""
    for with_job in (True, False):
        await _send_at_once(call, manifest, [each for each in pieces if each.has_job_on_the_way(call) is with_job])


async def _send_at_once(call: Call, manifest: Manifest, pieces: list[Piece]) -> None:
    sending = (_send(call, piece, manifest, split=True, lead=False) for piece in pieces)
    results = await asyncio.gather(*sending, return_exceptions=True)
    for result in results:
        if not isinstance(result, BaseException):
            result[0].close()
    for result in results:
        missing = isinstance(result, Unavailable | BadUpstream) and call.engine.policy.withhold_missing
        if isinstance(result, BaseException) and not missing:
            raise result


async def _send(
    call: Call, piece: Piece, manifest: Manifest | None, *, split: bool = False, lead: bool = True
) -> tuple[Answer, Packet]:
    """Send one piece. When a node is down, take the next compliant path, and never another."""
    detours: Detours | None = None
    while True:
        hop = piece.next(call)
        call.judged = piece.parts
        packet = _packet(call, piece, manifest, split, lead)
        audit_id = await call.record(hop)
        try:
            reached = await _post(call, hop, packet, is_urgent(call.parts))
        except Refused as error:
            down = isinstance(error, Unreachable) or error.rule == NO_ROUTE
            call.note_delivery(audit_id, _outcome(error) if down else "refused", error.status)
            if not down:
                error.audit_id = error.audit_id or audit_id
                raise
            if isinstance(error, Unreachable):
                call.node.links.mark_down(hop)
            call.judged, detours = piece.parts, detours or Detours(call)
            piece = await detours.after(piece, next_is_down=isinstance(error, Unreachable))
            await decide(call, piece.parts, piece.nodes(call), call.recipient)
            settle(call, piece.parts, withhold=False)
        except BaseException:
            call.note_delivery(audit_id, "failed")
            raise
        else:
            call.note_delivery(audit_id, "delivered", reached.status)
            return reached, packet


def _outcome(error: Refused) -> str:
    return "failed" if isinstance(error, Broken) else "unreachable"


def _packet(call: Call, piece: Piece, manifest: Manifest | None, split: bool, lead: bool) -> Packet:
    name = piece.next(call)
    if name not in call.node.links:
        raise NotFound("route.none", "this node knows no way to the recipient")
    proxy = call.node.links[name].proxy
    behind = tuple([each.name for each in call.proxies])
    hop = Hop(call.node.name, name, (proxy,) if proxy else (), behind, piece.route[1:])
    carried = [held for held in piece.parts if held.notice is None and held.envelope is not None]
    envelopes: dict[int, tuple[Envelope, ...]] = {}
    for held in carried:
        assert held.envelope is not None
        envelopes[held.index] = (*envelopes.get(held.index, ()), held.envelope)
    permits = {held.index: permit_for(call, held) for held in carried if held.transform is not None}
    if call.packet is not None:
        withheld = {held.index: held.notice for held in piece.parts if held.notice and held.envelope is not None}
        for index in withheld:
            envelopes.pop(index, None)
        hop = hop._replace(withheld=tuple(withheld.items()))
        return extend_packet(call.sealer.keyring, call.packet, hop, envelopes, permits)
    assert manifest is not None and call.request is not None
    if split:
        hop = hop._replace(carries=tuple(envelopes), lead=lead)
    return start_packet(call.sealer.keyring, manifest, hop, call.request.skeleton(), envelopes, permits)


async def _post(call: Call, name: str, packet: Packet, urgent: bool) -> Answer:
    """Return the next node's answer if it took the packet, or raise its refusal."""
    node = call.node
    # On its way back from a transformer, a packet still has the place that it took on its way there.
    has_place = call.packet is not None and any(hop.node == node.name for hop in call.packet.hops)
    if not has_place:
        await node.gate.enter(urgent)
    try:
        with Deadline(node.config.limits.agent_timeout):
            reached = await node.links[name].post(packet, node.passed_headers(call.incoming.headers), call.bodies)
    except TimeoutError:
        raise agent_too_slow() from None
    finally:
        if not has_place:
            node.gate.leave()
    expected = 200 if packet.hops[0].lead else ACCEPTED
    if reached.status == expected and (expected == ACCEPTED or reached.headers.get("content-type") == FRAMES):
        return reached
    try:
        body = await read_whole(reached.read, _MAX_REFUSAL, node.config.limits.caller_timeout, agent_too_slow)
    except TooLarge:
        body = b""
    finally:
        reached.close()
    raise read_refusal(HttpReply(reached.status, reached.headers, body)) or BadUpstream(
        "extension.required", "the next node did not answer as a partseal node does"
    )


async def _bring_back(call: Call, reached: Answer, sent: Packet) -> Outgoing:
    limits = call.node.config.limits
    streams = call.request is not None and call.request.streams
    inflow = Inflow(call.node, reached, limits.stream_idle_timeout if streams else limits.agent_timeout, agent_too_slow)
    try:
        first = await _next_reply(call, inflow, sent, 0, may_stream=call.packet is not None and not streams)
    except BaseException:
        reached.close()
        raise
    assert first.packet is not None
    if call.packet is None:
        call.receipt = first.packet
    if first.packet.manifest.last and first.packet.skeleton:
        try:
            if first.bodies is None:
                await inflow.finish()
                reached.close()
            return await answer(call, first)
        except BaseException:
            reached.close()
            raise
    if not streams:
        reached.close()
        raise BadUpstream("reply.malformed", "a stream came in answer to a single call")
    return await answer_stream(call, _events(call, first, inflow, reached, sent))


async def _events(
    call: Call, event: Arrived, inflow: Inflow, reached: Answer, sent: Packet
) -> AsyncGenerator[Arrived, None]:
    try:
        while True:
            assert event.packet is not None
            if event.packet.skeleton or call.packet is not None or not event.packet.manifest.last:
                yield event
            if event.packet.manifest.last:
                await inflow.finish()
                return
            event = await _next_reply(call, inflow, sent, event.packet.manifest.sequence + 1, may_stream=False)
    finally:
        reached.close()


async def _next_reply(call: Call, inflow: Inflow, sent: Packet, sequence: int, *, may_stream: bool) -> Arrived:
    packet, bodies = await inflow.reply_packet(may_stream)
    if sequence:
        call.renew()
    else:
        call.renew_if_stale()
    call.turn("reply")
    manifest = packet.manifest
    # A reply is tied to its request and to its place in the stream, so its age does not matter.
    await verify(call, packet, sent.hops[-1].next, manifest.issued, bodies=bodies is None)
    asked = ("reply", sent.manifest_id, sequence, call.recipient.name, call.sender.name, None)
    if (
        manifest.kind,
        manifest.answers,
        manifest.sequence,
        manifest.sender,
        manifest.recipient,
        packet.hops[0].carries,
    ) != asked:
        raise Denied("reply.mismatch", "the reply does not answer this request, or is out of order")
    # Only the agent's edge knows which message a fetch goes back to.
    call.message_id, call.purpose = call.message_id or manifest.message_id or None, call.purpose or manifest.purpose
    parts = await take_packet(call, packet)
    ahead = crossed(call, packet, tuple([call.principal(name) for name in sent.hops[-1].through]))
    nodes = tuple(dict.fromkeys((*ahead, *call.nodes[::-1])))
    if call.packet is not None or not packet.skeleton:
        return Arrived(None, parts, nodes, packet, bodies)
    reply = restore_reply(call.request, packet.skeleton, call.node.limits)
    call.weigh(reply, len(packet.skeleton))
    if len(reply.slots) != len(manifest.entries):
        raise Denied("manifest.mismatch", "the reply is not the one that its manifest describes")
    if call.task_id is None and reply.tasks:
        call.task_id = reply.tasks[0][0]
    return Arrived(reply, parts, nodes, packet)
