"""Bring a request in, from a plain peer or as a packet, as far as its labels."""

from typing import NamedTuple
from urllib.parse import quote, unquote
from uuid import uuid4

import orjson

from partseal.audit.encoding import patient_token
from partseal.core.derivation import Derivation
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.packets import Outline, label_packet, mismatch, with_message
from partseal.core.sealing import Audience
from partseal.core.snapshot import Leg
from partseal.core.stages import Labelled
from partseal.crypto.packet import Packet
from partseal.model.errors import Denied, Malformed, NotFound, TooLarge
from partseal.model.formula import fold
from partseal.model.part import EXTENSION
from partseal.node import contexts, driver, metrics
from partseal.node.bindings import Binding
from partseal.node.bodies import read_body, weight_of
from partseal.node.call import Call
from partseal.node.contexts import OWN_SESSION, Context
from partseal.node.exchange import Agent, Incoming, caller_too_slow, heavy
from partseal.node.inflow import Bodies, Inflow
from partseal.node.node import Node
from partseal.node.packets import crossed, read_outline, verify
from partseal.node.pseudonyms import Table, table_of
from partseal.node.tasks import Tasks
from partseal.node.weighing import weight_of_sealed
from partseal.node.work import context_life
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, HttpRequest

_MAX_NAME = 256
_FEW_ITEMS = 8
_FREE_ITEMS, _ITEM_BYTES = 32, 8  # a compressed body may hold 32 items, and one more for every 8 bytes
_FREE_LABELS, _LABEL_COPIES = 8192, 8


class Request(NamedTuple):
    """A request that is labelled and not yet judged."""

    binding: Binding
    outline: Outline
    labelled: Labelled
    tasks: Tasks
    packet: Packet | None = None  # None when the caller is a plain peer
    bodies: Bodies | None = None  # the packet's, when they stream through unread
    url: str = ""  # where a plain peer reached the recipient
    agent: Agent | None = None  # this node's own
    audience: Audience | None = None
    context: Context | None = None  # where it comes from, if the caller is this node's own agent
    table: Table | None = None  # the values behind a plain peer's stand-ins


def address(node: Node, incoming: Incoming) -> tuple[str, str, str]:
    """Return the recipient, the path at that recipient's agent, and the URL that leads there."""
    target, base = incoming.target, incoming.base_url
    if not target.startswith("/to/"):
        return node.name, target, base
    path, mark, query = target[len("/to/") :].partition("?")
    name, _, rest = path.partition("/")
    name = fold(unquote(name))
    if len(name) > _MAX_NAME:
        raise NotFound("route.unknown", "no principal has so long a name")
    return name, f"/{rest}{mark}{query}", base if base.startswith("partseal:") else f"{base}/to/{quote(name, safe='')}"


async def read_plain(call: Call, name: str, target: str) -> HttpRequest:
    address_to(call, name)
    return HttpRequest(call.incoming.method, target, *await read_request_body(call))


async def read_request_body(call: Call) -> tuple[Headers, bytes]:
    node = call.node
    try:
        headers, body, call.received = await read_body(
            call.holding, call.incoming, node.limits, node.config.limits.caller_timeout, caller_too_slow
        )
    except Fault as fault:
        raise fault.of_caller() from None
    return headers, body


def address_to(call: Call, name: str) -> None:
    snapshot = call.snapshot
    at_an_end = snapshot.node in (snapshot.peer.name, name)
    nodes = call.proxies if at_an_end else (*call.proxies, snapshot.principal(snapshot.node))
    call.leg = Leg(snapshot.peer, snapshot.principal(name), nodes, circumstances=call.leg.circumstances)


async def take_plain(call: Call, binding: Binding, message: Message, url: str) -> Request:
    if len(message.items) > _FEW_ITEMS:
        _check_proportion(call, message)
    node, purpose, message_id = call.node, message.purpose, message.id
    patient = None if message.subject is None else patient_token(message.subject)
    if binding.codec.name != "a2a":
        # The log ties a request to its reply by a message id, which these protocols lack.
        message_id = str(uuid4())
    context = await _own_context(call, message) if call.leg.sender.name == node.name else None
    if context is not None:
        purpose = purpose_in(call, context, purpose)
        call.leg = call.leg.noting(own_session=OWN_SESSION in context.names, patient_unstated=patient is None)
        patient = patient or context.summary.patient
    outline = Outline(
        binding.codec.name, message.operation, streams=message.streams, task=message.task, patient=patient
    )
    tasks = _begin(call, call.leg, outline, message_id, purpose)
    if message.task and message.id and tasks.agent == node.name and message.purpose is None:
        # A later message of a task keeps the purpose that was stated for it. Its session is taken on delivery.
        call.leg = await tasks.check_owner(message._replace(session=None), call.leg)
    call.leg = context.stamp(call.leg) if context else call.leg
    labeller = Labeller(releases=binding.codec.name == "a2a" or message.tool is not None)
    if table := table_of(call):
        await (table.of_context(context) if context else table.of_caller(message, a2a=binding.codec.name == "a2a"))
        labeller.pseudonyms, message = table.pseudonyms, await table.with_signed_known(message)
    derived: dict[str | None, Derivation] = {None: context.summary.derivation} if context else {}
    (labelled,) = await driver.label(call, labeller, message, History(), context, derived)
    if table:
        await table.save()
    return Request(binding, outline, _with_one_purpose(call, labelled), tasks, url=url, context=context, table=table)


def _check_proportion(call: Call, message: Message) -> None:
    """Each item goes on record with its label, so a request must not hold far more of either than it has bytes."""
    if "content-encoding" in call.incoming.headers and len(message.items) > _FREE_ITEMS + call.received // _ITEM_BYTES:
        raise TooLarge("parts.too-many", "this body is too small for so many parts and fields: send it uncompressed")
    sizes: dict[int, int] = {}
    stated = 0
    for item in message.items:
        for marks in (*item.marks, item.part.metadata or {}):
            if (security := marks.get("security")) is not None:
                stated += sizes.get(id(security)) or sizes.setdefault(id(security), len(orjson.dumps(security)))
    if stated > _FREE_LABELS + _LABEL_COPIES * call.received:
        raise TooLarge("label.too-large", "this `security` is too long to hold for so many parts: send fewer at once")


async def _own_context(call: Call, message: Message) -> Context:
    name, running = call.node.name, contexts.in_process.get()
    traceparent = (
        running[1] if running and running[0] == name else call.incoming.headers.get("traceparent") or message.trace
    )
    context = await contexts.context_of_own_call(call.node.store, call.leg.sender, context_life(call), traceparent)
    if context.unlinked:
        metrics.count_unlinked_call()
    return context


def purpose_in(call: Call, context: Context, stated: str | None) -> str | None:
    """The purpose follows the data. An agent cannot state another for what was given to it for one."""
    derivation, _, given, _ = context.summary
    bound = any(each.needs.purposes is not None or each.needs.compliance for each in derivation.taints)
    if stated and given and stated != given and bound and OWN_SESSION not in context.names and not call.snapshot.shadow:
        raise Denied("purpose.not-allowed", "what the agent has read in this context was given for another purpose")
    return stated or given or call.node.config.purpose


async def take_packet(call: Call, bindings: dict[str, Binding]) -> Request:
    node, incoming = call.node, call.incoming
    extensions = incoming.headers.get("a2a-extensions", "")
    if incoming.method != "POST" or EXTENSION not in map(str.strip, extensions.split(",")):
        raise Malformed("extension.required", f"frames are posted with the header A2A-Extensions: {EXTENSION}")
    patience = node.config.limits.caller_timeout
    inflow = Inflow(incoming, node.limits.body, node.encapsulations, patience, caller_too_slow, call.holding)
    packet, bodies = await inflow.only_packet(lambda packet: _only_carries(node.name, packet))
    await verify(call, packet, call.snapshot.peer.name, call.snapshot.now, bodies=bodies is None)
    manifest, snapshot = packet.manifest, call.snapshot
    if manifest.kind != "request" or any(entry.echo is not None for entry in manifest.entries):
        raise Malformed("packet.malformed", "this packet is not a request")
    if manifest.expires - manifest.issued > node.config.limits.replay_window:
        raise Denied("message.expired", "a message cannot be good for longer than the replay window")
    outline, _ = read_outline(packet)
    binding = bindings.get(outline.protocol)
    if binding is None or (packet.hops[0].lead and outline.operation not in binding.codec.operations):
        raise Malformed("skeleton.malformed", "this node does not know the message's protocol or operation")
    ends = snapshot.principal(manifest.sender), snapshot.principal(manifest.recipient)
    leg = Leg(*ends, crossed(call, packet, call.proxies))
    call.charge_to(leg.sender)
    tasks = _begin(call, leg, outline, manifest.message_id or None, manifest.purpose)
    labelled = await driver.run(call, label_packet(snapshot, packet, outline))
    return Request(binding, outline, _with_one_purpose(call, labelled), tasks, packet, bodies)


async def restored(call: Call, request: Request) -> Request:
    """Return the request with its message. Only the node that hands a packet to an agent reads its skeleton."""
    if (packet := request.packet) is None:
        return request
    outline, skeleton = read_outline(packet)
    weight = await heavy(len(skeleton), weight_of, skeleton, call.node.limits)
    await call.holding.resize(call.holding.size + weight + weight_of_sealed(request.labelled.items))
    message = await heavy(len(skeleton), request.binding.packets.restore_request, skeleton)
    said = message.id or "", message.operation, message.streams, message.task
    if said != (packet.manifest.message_id, outline.operation, outline.streams, outline.task):
        raise mismatch("the message is not the one that its manifest describes")
    if message.purpose not in (None, packet.manifest.purpose):
        raise mismatch("the message states another purpose than its manifest")
    joining = with_message(call.snapshot, request.labelled, message._replace(size=len(skeleton)), outline)
    return request._replace(labelled=await driver.run(call, joining))


def _begin(call: Call, leg: Leg, outline: Outline, message_id: str | None, purpose: str | None) -> Tasks:
    digest = outline.patient and call.node.audit.patient_digest(outline.patient)
    circumstances = call.leg.circumstances
    call.leg = Leg(*leg[:4], outline.operation, message_id, outline.task, purpose, digest, circumstances=circumstances)
    return Tasks(call.node, leg.recipient.name, leg.sender.name)


def _with_one_purpose(call: Call, labelled: Labelled) -> Labelled:
    """A part that is passed on keeps the purpose that its origin signed."""
    for item in labelled.items:
        if item.envelope is not None and item.purpose is not None:
            if call.leg.purpose is None:
                call.leg = call.leg._replace(purpose=item.purpose)
            elif item.purpose != call.leg.purpose:
                raise Denied(
                    "purpose.not-allowed", "a part cannot be passed on for another purpose", part=item.position
                )
    return labelled


def _only_carries(name: str, packet: Packet) -> bool:
    """Say whether this node just passes the packet on, and so has no need of its bodies."""
    return name not in (packet.manifest.recipient, *(permit.transformer for permit in packet.permits.values()))
