"""Send a request on towards its recipient as a packet, in pieces if its parts need different paths."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

from partseal.core.clearing import entries_of
from partseal.core.deciding import Destination
from partseal.core.recording import piece_of, records_of
from partseal.core.stages import Cleared, Decided, Job, Sent
from partseal.crypto.manifest import Hop, Manifest
from partseal.crypto.packet import Packet, extend_packet, start_packet
from partseal.model.errors import BadUpstream, Denied, NotFound, Refused, TooLarge, Unavailable
from partseal.node import deadlines, driver
from partseal.node.call import Call
from partseal.node.delivering import deliver
from partseal.node.exchange import (
    FRAMES,
    Agent,
    Answer,
    Broken,
    Outgoing,
    Unreachable,
    agent_too_slow,
    read_whole,
    signing,
)
from partseal.node.packets import with_outline
from partseal.node.paths import NO_ROUTE, Detours, Piece, Router
from partseal.node.replay import claim_chain, give_back
from partseal.node.requests import Request
from partseal.node.returning import bring_back
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply

ACCEPTED = 202
_MAX_REFUSAL = 64 * 1024


async def forward(call: Call, request: Request, jobs: Mapping[int, Job], transformed: bool) -> Outgoing:
    """`jobs` are those that the sender asked for or permitted. `transformed` says that this node has just done one."""
    packet = request.packet
    if packet is None:
        call.snapshot.check_speaker(call.node.name, call.leg.sender)
    router = Router(call, request, jobs, transformed)
    *others, lead = pieces = await router.pieces()
    if not others and not lead.route and (agent := await _plain_recipient(call, request, lead)) is not None:
        return await deliver(call, request, agent)

    to = Destination("node", router.courses(pieces), withholds=request.bodies is None, audience=request.audience)
    async with request.audience.sealing if request.audience else nullcontext():
        decided = await driver.decide(call, request.labelled, to)
    if decided.denial is not None:
        await driver.release(call, decided)
    if request.outline.streams:
        call.hold_stream()
    if packet is None:
        sender = _Sender(call, request, router, decided, _manifest(call, decided, pieces), split=bool(others))
        # Jobs go first, since they take longest.
        for with_job in (True, False):
            await sender.send_ahead([each for each in others if router.has_job_on_the_way(each) is with_job])
        reached, sent = await sender.send(lead)
    else:
        claim = await claim_chain(call, packet)
        try:
            reached, sent = await _Sender(call, request, router, decided).send(lead)
        except Unavailable:
            await give_back(call, claim)
            raise
        if not packet.hops[0].lead:
            reached.close()
            return Outgoing(ACCEPTED, {}, b"")
    call.turn_back()
    return await bring_back(call, request, reached, sent, None if packet else _as_sent(request, decided))


async def _plain_recipient(call: Call, request: Request, piece: Piece) -> Agent | None:
    """Return the recipient as an agent when it is the next hop and lacks the extension, and otherwise None."""
    link = call.node.links.get(call.leg.recipient.name)
    if link is None or await link.has_extension():
        return None
    split = request.packet is not None and request.packet.hops[0].carries is not None
    if request.bodies or split or any(each.job for each in piece.parts):
        raise Denied("extension.required", "the recipient needs partseal for a split, streamed or permitted part")
    # Its replies will be labelled and signed here.
    if request.packet is not None:
        call.snapshot.check_speaker(call.node.name, call.leg.recipient)
    return link.as_agent


def _manifest(call: Call, decided: Decided, pieces: list[Piece]) -> Manifest:
    limits, leg, now = call.node.config.limits, call.leg, call.snapshot.now
    life = limits.message_life
    if any(part.job and part.job.transformer != leg.recipient for piece in pieces for part in piece.parts):
        # The job has to end before the message does.
        life = max(life, min(life + limits.agent_timeout, limits.replay_window))
    ends, times = (leg.sender.name, leg.recipient.name), (int(now), int(now + life))
    return Manifest(
        "request", *ends, leg.message_id or "", leg.purpose, *times, os.urandom(8), b"", entries_of(decided)
    )


def _as_sent(request: Request, decided: Decided) -> dict[int, Sent]:
    """Return the request's items by position, with each aside as it was before it shared an envelope."""
    parts = [each.item for each in decided.items if each.item.role == "content"]
    return {item.position: Sent(item, None, item.given) for item in (*request.labelled.items, *parts)}


def _outcome(error: Refused) -> str:
    """Return what a failure says of the request: a time-out or a broken connection leaves that open."""
    if error.agent_ran:
        return "delivered"
    if isinstance(error, Broken) or error.rule in ("upstream.timeout", "upstream.failed"):
        return "failed"
    return "unreachable" if isinstance(error, Unreachable) or error.rule == NO_ROUTE else "refused"


class _Sender:
    """Sends the pieces of one decided request. Without a `manifest`, it came as a packet that only gains a hop."""

    def __init__(
        self,
        call: Call,
        request: Request,
        router: Router,
        decided: Decided,
        manifest: Manifest | None = None,
        *,
        split: bool = False,
    ) -> None:
        self._call, self._request, self._router, self._decided = call, request, router, decided
        self._manifest, self._split = manifest, split
        self._planned = {part.item.position for part in router.parts}

    async def send_ahead(self, pieces: list[Piece]) -> None:
        """Send pieces that wait at the recipient's edge for the last one."""
        results = await asyncio.gather(*(self.send(each, lead=False) for each in pieces), return_exceptions=True)
        for result in results:
            if not isinstance(result, BaseException):
                result[0].close()
        for result in results:
            missing = isinstance(result, Unavailable | BadUpstream) and self._call.snapshot.policy.withhold_missing
            if isinstance(result, BaseException) and not missing:
                raise result

    async def send(self, piece: Piece, *, lead: bool = True) -> tuple[Answer, Packet]:
        """Send one piece. When a node is down, take the next compliant path, and never another."""
        call, router, detours = self._call, self._router, Detours(self._router)
        positions = {part.item.position for part in piece.parts}
        if lead:
            # Asides travel with the skeleton.
            positions |= {each.item.position for each in self._decided.items} - self._planned
        decided = piece_of(self._decided, positions)
        while True:
            hop = router.next(piece)
            if hop not in call.node.links:
                raise NotFound("route.none", "this node knows no way to the recipient")
            cleared = await driver.release(call, decided, next_node=hop)
            try:
                packet = await signing(call.snapshot.sealer.keyring, self._packet, cleared, piece, lead)
                reached = await self._post(hop, packet)
            except Refused as error:
                down = isinstance(error, Unreachable) or error.rule == NO_ROUTE
                outcome = _outcome(error)
                call.note_delivery(cleared.audit_id, outcome, error.status, None if error.agent_ran else error.rule)
                if not down:
                    error.audit_id = error.audit_id or cleared.audit_id
                    raise
                if isinstance(error, Unreachable):
                    call.node.links.mark_down(hop)
                call.judged = partial(records_of, decided.items)
                piece = await detours.after(piece, next_is_down=isinstance(error, Unreachable))
                to = Destination("node", router.courses([piece]), withholds=False)
                decided = await driver.decide(call, decided.labelled, to)
            except BaseException:
                call.note_delivery(cleared.audit_id, "failed")
                raise
            else:
                call.note_delivery(cleared.audit_id, "delivered", reached.status)
                return reached, packet

    def _packet(self, cleared: Cleared, piece: Piece, lead: bool) -> Packet:
        call, request = self._call, self._request
        name, keyring = self._router.next(piece), call.snapshot.sealer.keyring
        proxy, behind = call.node.links[name].proxy, tuple([each.name for each in call.proxies])
        hop = Hop(call.node.name, name, (proxy,) if proxy else (), behind, piece.route[1:])
        if request.packet is not None:
            hop = hop._replace(withheld=cleared.withheld)
            return extend_packet(keyring, request.packet, hop, cleared.envelopes, cleared.permits)
        assert self._manifest is not None
        if self._split:
            hop = hop._replace(carries=tuple(cleared.envelopes), lead=lead)
        outline = request.outline._replace(parts=len(self._planned), bundles=(*(cleared.bundles or ()),))
        skeleton = with_outline(outline, request.binding.packets.skeleton(cleared))
        return start_packet(keyring, self._manifest, hop, skeleton, cleared.envelopes, cleared.permits)

    async def _post(self, name: str, packet: Packet) -> Answer:
        """Return the next node's answer if it took the packet, or raise its refusal."""
        call, node, came = self._call, self._call.node, self._request.packet
        # On its way back from a transformer, a packet still has the place that it took on its way there.
        has_place = came is not None and any(hop.node == node.name for hop in came.hops)
        if not has_place:
            await node.gate.enter(self._decided.urgent, call.holding.owner)
        try:
            async with asyncio.timeout(node.config.limits.agent_timeout):
                headers = node.passed_headers(call.incoming.headers)
                headers |= deadlines.passed_on(call.incoming.headers, call.started)
                reached = await node.links[name].post(packet, headers, self._request.bodies)
        except TimeoutError:
            raise agent_too_slow() from None
        finally:
            if not has_place:
                node.gate.leave(call.holding.owner)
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
