"""The way of a call, from an HTTP request to its answer. Whatever goes wrong on it is a refusal."""

import time
from collections.abc import Callable
from functools import partial

from partseal.content import scanning
from partseal.core.recording import undecided_records
from partseal.core.sealing import Audience
from partseal.model.errors import SYNC, Denied, NotFound, Refused, TooFast, Unauthenticated, Unavailable
from partseal.model.part import EXTENSION
from partseal.node import metrics
from partseal.node.a2a import jobs
from partseal.node.a2a.binding import A2ABinding
from partseal.node.a2a.webhooks import note_attributes
from partseal.node.bindings import Binding
from partseal.node.bodies import in_slices
from partseal.node.call import Call
from partseal.node.delivering import deliver
from partseal.node.exchange import FRAMES, LARGE, Agent, Incoming, Outgoing, too_large
from partseal.node.forwarding import forward
from partseal.node.node import Node
from partseal.node.outbound import ServiceBinding, call_service
from partseal.node.requests import Request, address, read_plain, take_packet, take_plain
from partseal.node.side_routes import side_route
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import HttpReply, HttpRequest


async def handle(
    node: Node, incoming: Incoming, agent: Agent | None = None, *, own: bool = False, audience: Audience | None = None
) -> Outgoing:
    """Return what may go back to the caller. `own` is for the node's own agent, in this process: it needs no proof."""
    call = Call(node, incoming)
    scanning.note_call(call.started)
    in_frames = incoming.headers.get("content-type") == FRAMES
    # A refusal takes the caller's own form, as far as its request has been read.
    refuse: Callable[[Refused], HttpReply] = partial(refusal, request=None)
    outgoing = None
    try:
        if not in_frames:
            refuse = partial(refusal_before_reading, node, incoming, own)
        await authenticate(call, own)
        if in_frames:
            request = await take_packet(call, {node.a2a.name: A2ABinding(node.a2a)})
            if failure := node.audit.key_failure:  # no agent must run for a reply that cannot be signed
                raise Unavailable("custody.unavailable", failure)
            outgoing = await _route(call, request._replace(agent=agent))
        elif (outgoing := await side_route(call, agent)) is None:
            name, target, url = address(node, incoming)
            received = await read_plain(call, name, target)
            binding = _binding(node, name, own=call.snapshot.peer.name == node.name)
            refuse = partial(binding.codec.refusal, request=received)
            message = await binding.read_request(call, received)
            refuse, call.trace = partial(binding.codec.refusal, request=message), call.trace or message.trace
            request = (await take_plain(call, binding, message, url))._replace(agent=agent, audience=audience)
            if isinstance(binding, ServiceBinding) and name != node.name:
                outgoing = await call_service(call, request, received)
            else:
                del received
                outgoing = await _route(call, request)
        call.emit_span()
    except Exception as error:
        refused = await call.refuse(error)
        outgoing = Outgoing(*refuse(refused))
        if refused.status == 401 and node.authenticator.challenge:
            outgoing.headers["www-authenticate"] = node.authenticator.challenge
    finally:
        if outgoing is None:
            call.free_stream()
    if isinstance(body := outgoing.body, bytes):
        call.free_stream(unsent=len(body) if len(body) > LARGE else 0)
        if len(body) > LARGE:
            outgoing.headers["content-length"] = str(len(body))
            await anext(slices := in_slices(body, call.holding))
            outgoing = outgoing._replace(body=slices)
    if incoming.method == "OPTIONS":
        outgoing.headers["a2a-extensions"] = EXTENSION
    outgoing.headers["cache-control"] = "no-store"
    metrics.count_call(call.leg.operation, outgoing.status, time.perf_counter() - call.started)
    return outgoing


def refusal_before_reading(node: Node, incoming: Incoming, own: bool, error: Refused) -> HttpReply:
    """Return a refusal in the dialect that the request's address calls for."""
    try:
        name, target, _ = address(node, incoming)
    except NotFound:
        name, target = node.name, incoming.target
    return _binding(node, name, own).codec.refusal(error, HttpRequest(incoming.method, target, incoming.headers, b""))


def _binding(node: Node, recipient: str, own: bool) -> Binding:
    """Only the node's `own` agent may call its services, since the node adds their keys."""
    codec = node.services.codec(recipient) if own or recipient == node.name else None
    return A2ABinding(node.a2a) if codec is None else ServiceBinding(codec, outbound=recipient != node.name)


async def _route(call: Call, request: Request) -> Outgoing:
    name, recipient = call.node.name, call.leg.recipient.name
    if not (call.leg.sender.known or call.snapshot.shadow):
        # The decision would say so too, but only after a stranger had taken a session or been told of routes.
        call.judged = partial(undecided_records, request.labelled.items)
        raise Denied("principal.unknown", f"the policy does not know the sender; if it is new, {SYNC}")
    if recipient != name or jobs.is_bound_for_a_job(request):
        return await forward(call, *await jobs.on_the_way(call, request))
    if request.agent is None:
        raise NotFound("route.unknown", "this is a routing node; address a recipient, as in /to/NAME/")
    if name in call.snapshot.policy.transformers:
        return await jobs.run_direct_job(call, request, request.agent)
    return await deliver(call, request, request.agent)


async def authenticate(call: Call, own: bool) -> None:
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
    if caller.delegation is not None:
        call.leg = call.leg.noting(on_behalf_of=caller.delegation.subject, acted_by=caller.delegation.actor)
    limits = node.config.limits
    if limits.rate is not None:
        key = b"rate\0" + caller.principal.name.encode()
        if not await node.store.spend(key, 1, limits.burst, limits.burst / limits.rate):
            raise TooFast("rate.exceeded", f"a principal may make {limits.rate:g} calls a second")
    length = incoming.headers.get("content-length", "")
    if length.isascii() and length.isdigit() and (len(length) > 18 or int(length) > limits.max_body):
        raise too_large(limits.max_body)
    await note_attributes(call)
