"""The pipeline's entrance: from an HTTP request to its answer. Whatever goes wrong in it is a refusal."""

import time
from urllib.parse import quote, unquote

from partseal.content.sniffing import sniff
from partseal.crypto.packet import Packet
from partseal.model.errors import Denied, Malformed, NotFound, TooFast, Unauthenticated
from partseal.model.formula import fold
from partseal.model.part import EXTENSION, Json
from partseal.node import metrics
from partseal.node.exchange import (
    FRAMES,
    Agent,
    Incoming,
    Outgoing,
    caller_too_slow,
    heavy,
    read_whole,
    too_large,
)
from partseal.node.node import Node
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.delivering import deliver
from partseal.node.pipeline.forwarding import forward
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.inflow import Inflow
from partseal.node.pipeline.labelling import check_known, filter_text, take_part
from partseal.node.pipeline.packets import crossed, take_packet, verify
from partseal.node.pipeline.permits import ask_for_job, is_bound_for_a_job
from partseal.node.pipeline.sealing import Company
from partseal.node.pipeline.side_routes import side_route
from partseal.node.pipeline.transforms import run_direct_job, run_jobs_on_the_way
from partseal.protocols.a2a.codec import decode_request, restore_request
from partseal.protocols.a2a.refusals import refusal
from partseal.protocols.messages import HttpRequest

_MAX_METADATA_VALUE = 256


async def handle(
    node: Node, incoming: Incoming, agent: Agent | None = None, *, own: bool = False, company: Company | None = None
) -> Outgoing:
    """Return what may go back to the caller. `own` is for the node's own agent, in this process: it needs no proof."""
    started = time.perf_counter()
    call = Call(node, incoming, agent)
    call.company = company
    node.calls += 1
    try:
        await _authenticate(call, own)
        outgoing = await _serve(call)
    except Exception as error:
        refused = await call.refuse(error)
        outgoing = Outgoing(*refusal(refused, None if _in_frames(incoming) else call.request or call.received))
        if refused.status == 401 and node.authenticator.challenge:
            outgoing.headers["www-authenticate"] = node.authenticator.challenge
    finally:
        node.calls -= 1
        call.end_reservation()
    if incoming.method == "OPTIONS":
        outgoing.headers["a2a-extensions"] = EXTENSION
    outgoing.headers["cache-control"] = "no-store"
    metrics.count_call(call.operation, outgoing.status, time.perf_counter() - started)
    return outgoing


async def _serve(call: Call) -> Outgoing:
    node = call.node
    if _in_frames(call.incoming):
        await _receive_packet(call)
    elif (outgoing := await side_route(call)) is not None:
        return outgoing
    else:
        await _receive_plain(call)
    await call.in_step()
    check_known(call)
    if call.recipient.name != node.name or is_bound_for_a_job(call):
        await run_jobs_on_the_way(call)
        return await forward(call)
    if call.agent is None:
        raise NotFound("route.unknown", "this is a routing node; address a recipient, as in /to/NAME/")
    if node.name in call.engine.policy.transformers:
        return await run_direct_job(call)
    return await deliver(call, call.agent)


async def _authenticate(call: Call, own: bool) -> None:
    node, incoming = call.node, call.incoming
    call.received = HttpRequest(incoming.method, incoming.target, incoming.headers, b"")
    if own:
        call.peer = call.principal(node.name)
        return
    caller = await node.authenticator.authenticate(
        method=incoming.method,
        url=incoming.base_url + incoming.target,
        headers=incoming.headers,
        certificate=incoming.certificate,
        policy=call.engine.policy,
        roster=call.sealer.keyring.roster,
        now=call.now,
    )
    if call.sealer.keyring.roster.is_revoked(node.name):
        raise Unauthenticated("principal.revoked", "this node has been revoked")
    call.peer, call.proxies = caller.principal, caller.proxies
    limits = node.config.limits
    if limits.rate is not None:
        key = b"rate\0" + call.peer.name.encode()
        if not await node.store.spend(key, 1, limits.burst, limits.burst / limits.rate):
            raise TooFast("rate.exceeded", f"a principal may make {limits.rate:g} calls a second")
    length = incoming.headers.get("content-length", "")
    if length.isascii() and length.isdigit() and (len(length) > 18 or int(length) > limits.max_body):
        raise too_large(limits.max_body)


async def _receive_plain(call: Call) -> None:
    node, incoming = call.node, call.incoming
    name, target = _address(call, incoming.target)
    call.sender, call.recipient = call.peer, call.principal(name)
    call.nodes = call.proxies if node.name in (call.sender.name, name) else (*call.proxies, call.principal(node.name))
    limits = node.config.limits
    body = await read_whole(incoming.read, limits.max_body, limits.caller_timeout, caller_too_slow)
    call.received = HttpRequest(incoming.method, target, incoming.headers, body)
    await call.in_step()
    call.request = request = await heavy(len(body), decode_request, call.received, node.limits, node.routes, sniff)
    call.weigh(request, len(body))
    await call.in_step()
    _read_metadata(call)
    if request.task_id and name == node.name and call.purpose is None and request.slots:
        await call.remember().check_owner()
    parts: list[Held] = []
    call.parts = call.judged = parts
    for index, slot in enumerate(request.slots):
        parts.append(await take_part(call, index, slot.part, call.sender))
    _keep_purpose(call)
    await call.in_step()
    stated = request.metadata.get("purpose_of_use")
    await filter_text(call, request, parts)
    if request.metadata.get("purpose_of_use") != stated:
        raise Denied("content.blocked", "a filter found something in the purpose, which cannot be redacted")
    if name in call.engine.policy.transformers:
        ask_for_job(call)


async def _receive_packet(call: Call) -> None:
    node, incoming = call.node, call.incoming
    extensions = incoming.headers.get("a2a-extensions", "")
    if incoming.method != "POST" or EXTENSION not in map(str.strip, extensions.split(",")):
        raise Malformed("extension.required", f"frames are posted with the header A2A-Extensions: {EXTENSION}")
    inflow = Inflow(node, incoming, node.config.limits.caller_timeout, caller_too_slow)
    packet, call.bodies = await inflow.only_packet(lambda packet: _only_carries(node, packet))
    await call.in_step()
    await verify(call, packet, call.peer.name, call.now, bodies=call.bodies is None)
    await call.in_step()
    manifest = packet.manifest
    if manifest.kind != "request" or any(entry.echo is not None for entry in manifest.entries):
        raise Malformed("packet.malformed", "this packet is not a request")
    if manifest.expires - manifest.issued > node.config.limits.replay_window:
        raise Denied("message.expired", "a message cannot be good for longer than the replay window")
    call.packet = packet
    call.message_id, call.purpose = manifest.message_id or None, manifest.purpose
    call.sender, call.recipient = call.principal(manifest.sender), call.principal(manifest.recipient)
    call.nodes = crossed(call, packet, call.proxies)
    if packet.hops[0].lead:
        call.request = request = restore_request(packet.skeleton, node.limits, node.routes)
        call.weigh(request, len(packet.skeleton))
        purpose = call.purpose
        _read_metadata(call)
        if (call.message_id or "", len(request.slots)) != (manifest.message_id, len(manifest.entries)):
            raise Denied("manifest.mismatch", "the message is not the one that its manifest describes")
        if call.purpose not in (None, purpose):
            raise Denied("manifest.mismatch", "the message states another purpose than its manifest")
        call.purpose = purpose
    call.parts = call.judged = await take_packet(call, packet)
    _keep_purpose(call)


def _only_carries(node: Node, packet: Packet) -> bool:
    """Say whether this node just passes the packet on, and so has no need of its bodies."""
    return node.name not in (packet.manifest.recipient, *(permit.transformer for permit in packet.permits.values()))


def _address(call: Call, target: str) -> tuple[str, str]:
    """Split a target into its recipient, and the path at that recipient's agent."""
    if not target.startswith("/to/"):
        return call.node.name, target
    path, mark, query = target[len("/to/") :].partition("?")
    name, _, rest = path.partition("/")
    name = fold(unquote(name))
    if len(name) > _MAX_METADATA_VALUE:
        raise NotFound("route.unknown", "no principal has so long a name")
    if not call.incoming.base_url.startswith("partseal:"):
        call.prefix = "/to/" + quote(name, safe="")
    return name, f"/{rest}{mark}{query}"


def _read_metadata(call: Call) -> None:
    request = call.request
    assert request is not None
    call.message_id, call.task_id = request.message_id, request.task_id
    if (patient := request.metadata.get("patient_id")) is not None:
        # An SDK turns an integer into a double on the way.
        spelt = str(int(patient)) if type(patient) in (int, float) and patient == int(patient) else patient
        call.patient_digest = call.node.audit.patient_digest(_short_text("patient_id", spelt))
    purpose = request.metadata.get("purpose_of_use")
    call.purpose = None if purpose is None else fold(_short_text("purpose_of_use", purpose).strip()) or None


def _short_text(key: str, value: Json) -> str:
    if not isinstance(value, str) or len(value) > _MAX_METADATA_VALUE:
        raise Malformed("metadata.malformed", f"{key} must be a string of at most {_MAX_METADATA_VALUE} characters")
    return value


def _keep_purpose(call: Call) -> None:
    """A part that is passed on keeps the purpose that its origin signed."""
    for held in call.parts:
        if held.envelope is not None and held.purpose is not None:
            call.purpose = call.purpose or held.purpose
            if held.purpose != call.purpose:
                raise Denied("purpose.not-allowed", "a part cannot be passed on for another purpose", part=held.index)


def _in_frames(incoming: Incoming) -> bool:
    return incoming.headers.get("content-type") == FRAMES
