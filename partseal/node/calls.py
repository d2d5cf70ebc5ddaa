"""The way of a call, from an HTTP request to its answer. Whatever goes wrong on it is a refusal."""

import time
from collections.abc import Callable
from functools import partial

from partseal.core.sealing import Audience
from partseal.model.errors import NotFound, Refused, TooFast, Unauthenticated
from partseal.model.part import EXTENSION
from partseal.node import metrics
from partseal.node.a2a import jobs
from partseal.node.a2a.binding import A2ABinding
from partseal.node.a2a.webhooks import note_attributes
from partseal.node.call import Call
from partseal.node.delivering import deliver
from partseal.node.exchange import FRAMES, Agent, Incoming, Outgoing, heavy, too_large
from partseal.node.forwarding import forward
from partseal.node.node import Node
from partseal.node.requests import Request, address, read_plain, take_packet, take_plain
from partseal.node.side_routes import side_route
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import HttpReply, HttpRequest


async def handle(
    node: Node, incoming: Incoming, agent: Agent | None = None, *, own: bool = False, audience: Audience | None = None
) -> Outgoing:
    """Return what may go back to the caller. `own` is for the node's own agent, in this process: it needs no proof."""
    started, call, binding = time.perf_counter(), Call(node, incoming), A2ABinding(node.a2a)
    codec, in_frames = binding.codec, incoming.headers.get("content-type") == FRAMES
    # A refusal takes the caller's own form, as far as its request has been read.
    refuse: Callable[[Refused], HttpReply]
    refuse = partial(refusal, request=None if in_frames else HttpRequest(*incoming[:3], b""))
    outgoing = None
    try:
        await _authenticate(call, own)
        if in_frames:
            outgoing = await _route(call, (await take_packet(call, {codec.name: binding}))._replace(agent=agent))
        elif (outgoing := await side_route(call, agent)) is None:
            name, target, url = address(call)
            received = await read_plain(call, name, target)
            refuse = partial(codec.refusal, request=received)
            message = await heavy(len(received.body), codec.read_request, received)
            refuse = partial(codec.refusal, request=message)
            del received
            request = await take_plain(call, binding, message, url)
            outgoing = await _route(call, request._replace(agent=agent, audience=audience))
    except Exception as error:
        refused = await call.refuse(error)
        outgoing = Outgoing(*refuse(refused))
        if refused.status == 401 and node.authenticator.challenge:
            outgoing.headers["www-authenticate"] = node.authenticator.challenge
    finally:
        if outgoing is None or isinstance(outgoing.body, bytes):
            call.free_stream()
    if incoming.method == "OPTIONS":
        outgoing.headers["a2a-extensions"] = EXTENSION
    outgoing.headers["cache-control"] = "no-store"
    metrics.count_call(call.leg.operation, outgoing.status, time.perf_counter() - started)
    return outgoing


async def _route(call: Call, request: Request) -> Outgoing:
    name, recipient = call.node.name, call.leg.recipient.name
    if recipient != name or jobs.is_bound_for_a_job(request):
        return await forward(call, *await jobs.on_the_way(call, request))
    if request.agent is None:
        raise NotFound("route.unknown", "this is a routing node; address a recipient, as in /to/NAME/")
    if name in call.snapshot.policy.transformers:
        return await jobs.run_direct_job(call, request, request.agent)
    return await deliver(call, request, request.agent)


async def _authenticate(call: Call, own: bool) -> None:
    node, incoming, snapshot = call.node, call.incoming, call.snapshot
    if own:
        call.admit(snapshot.principal(node.name))
        return
    roster = snapshot.sealer.keyring.roster
    caller = await node.authenticator.authenticate(
        method=incoming.method,
        url=incoming.base_url + incoming.target,
        headers=incoming.headers,
        certificate=incoming.certificate,
        policy=snapshot.policy,
        roster=roster,
        now=snapshot.now,
    )
    if roster.is_revoked(node.name):
        raise Unauthenticated("principal.revoked", "this node has been revoked")
    call.admit(caller.principal, caller.proxies, caller.expires)
    limits = node.config.limits
    if limits.rate is not None:
        key = b"rate\0" + caller.principal.name.encode()
        if not await node.store.spend(key, 1, limits.burst, limits.burst / limits.rate):
            raise TooFast("rate.exceeded", f"a principal may make {limits.rate:g} calls a second")
    length = incoming.headers.get("content-length", "")
    if length.isascii() and length.isdigit() and (len(length) > 18 or int(length) > limits.max_body):
        raise too_large(limits.max_body)
    await note_attributes(call)
