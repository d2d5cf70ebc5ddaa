"""At a transformer's edge: redeem a permit, give the agent that one part, and check what comes out."""

import os

from partseal.content.sniffing import canonical, sniff
from partseal.crypto.permits import Permit, make_receipt, redeem
from partseal.model.errors import BadUpstream, Denied, Malformed, Refused, TooFast, TooLarge, Unavailable
from partseal.model.label import PartPath, Transform
from partseal.model.part import Json, Part
from partseal.node.exchange import Agent, Outgoing, Unreachable, heavy
from partseal.node.pipeline.answering import Arrived, answer
from partseal.node.pipeline.asking import ask_agent, read_reply
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import decide, settle
from partseal.node.pipeline.delivering import deliver
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.labelling import check_speaker, take_part
from partseal.node.pipeline.once import claim_message, claim_permit
from partseal.node.pipeline.paths import NO_ROUTE
from partseal.node.pipeline.permits import NOT_PERMITTED, check_output, permit_for
from partseal.node.pipeline.releasing import inspect
from partseal.node.pipeline.sealing import enclose, seal
from partseal.protocols.a2a.codec import new_answer, new_send
from partseal.protocols.a2a.document import Operation, Reply, Request, Slot

# The rules that a transformer's error may begin with, as the bundled ones' do.
_FAILURES: dict[str, tuple[type[Refused], str]] = {
    "image.malformed": (Malformed, "this is not a whole picture, in a format that the transformer reads"),
    "image.too-large": (TooLarge, "the picture, or the one asked for, has too many pixels for the transformer"),
    "recording.malformed": (Malformed, "this is not a whole recording, in a format that the transformer reads"),
    "recording.too-long": (TooLarge, "the recording is too long for the transformer"),
    "transform.input": (Malformed, "the transformer does not take this type for this operation"),
    "transform.parameters": (Malformed, "the transformer does not take this operation, or these parameters"),
    "transform.too-large": (TooLarge, "the job needs more memory, or gives more output, than the transformer allows"),
    "transform.too-slow": (TooLarge, "the job takes longer than the transformer allows"),
    "transform.busy": (TooFast, "too many jobs are waiting at the transformer"),
    "transform.failed": (Malformed, "the transformer made nothing of it"),
}


async def run_direct_job(call: Call) -> Outgoing:
    """Answer a message that is addressed to this transformer. The outputs go back in the reply."""
    request = call.request
    assert call.agent is not None
    if request is not None and request.operation in (Operation.CARD, Operation.EXTENDED_CARD):
        return await deliver(call, call.agent)
    await decide(call, call.parts, call.nodes, call.recipient)
    settle(call, call.parts, withhold=False)
    if request is None or request.operation is not Operation.SEND or request.task_ids or request.webhook:
        raise Denied(NOT_PERMITTED, "a transformer takes single messages only: it keeps no task and sends no stream")
    if len(call.parts) != 1 or call.parts[0].decision.outcome != "transform":
        raise Denied(NOT_PERMITTED, "a message to a transformer holds exactly one part, and a `transform`")
    (held,) = call.parts
    if call.packet is None:
        await enclose(call, held, call.sender, call.recipient)
    permit = permit_for(call, held)
    if permit.recipient != call.sender.name:
        raise Denied(NOT_PERMITTED, "the permit is for another recipient", part=0)
    await claim_message(call)
    said, outputs = await _run(call, held, permit, request)

    # The reply is written here, since the transformer's own history, names and ids could all hold the input.
    as_task = any(slot.place == "artifact" for slot in said.slots)
    reply = new_answer(request, [Part("text", "")] * len(outputs), call.node.limits, as_task=as_task)
    for index, output in enumerate(outputs):
        output.index = index
    call.turn("reply")
    return await answer(call, Arrived(reply, outputs, call.nodes[::-1]))


async def run_jobs_on_the_way(call: Call) -> None:
    """Replace each part that this node is permitted to transform by its outputs, which then travel on."""
    jobs = [held for held in call.parts if held.permit is not None and held.permit.transformer == call.node.name]
    if not jobs:
        return
    await decide(call, jobs, call.nodes, call.recipient)
    settle(call, jobs, withhold=False)
    parts = []
    for held in call.parts:
        if held not in jobs:
            parts.append(held)
        elif held.permit is None or held.permit.recipient != call.recipient.name:
            raise Denied(NOT_PERMITTED, "the permit is for another recipient", part=held.index)
        else:
            request = new_send(os.urandom(16).hex(), [Part("text", "")], {})
            try:
                parts += (await _run(call, held, held.permit, request))[1]
            except Unreachable:
                # The sealing edge may know of another transformer.
                raise Unavailable(NO_ROUTE, "the transformer's agent is down", part=held.index) from None
    call.parts = call.judged = parts
    call.transformed = True


async def _run(call: Call, held: Held, permit: Permit, request: Request) -> tuple[Reply, list[Held]]:
    node, source = call.node, held.envelope
    if call.agent is None or source is None:
        raise Denied(NOT_PERMITTED, "this node has no transformer behind it", part=held.index)
    call.judged = [held]
    try:
        if call.packet is not None:
            check_speaker(call, permit.signer, held.origin)
        if permit.transformer != node.name:
            raise Denied(NOT_PERMITTED, "the permit is another transformer's")
        if call.now >= permit.expires:
            raise Denied(NOT_PERMITTED, "the permit has expired")
        await claim_permit(call, permit)
        held.opened = True
        audit_id = await call.record()
        try:
            part = await heavy(held.size, redeem, call.sealer, permit, source, call.now)
            part = await inspect(call, held, part, call.nodes, call.recipient)
            _refuse_unprotected_regions(held, part)
        except BaseException:
            call.note_delivery(audit_id, "stopped")
            raise

        # The job needs the content and its type, and nothing else that came with it.
        request.drop_text()
        request.slots[0].put(Part(part.kind, part.content, part.media_type))
        request.set_metadata("transform", {**permit.parameters, "op": permit.operation})
        reply = await _ask(call, call.agent, request, audit_id)
        outputs = [await _take_output(call, held, permit, slot.part) for slot in reply.slots if _is_output(slot)]
        if not outputs:
            raise _failure(reply)
        if sum(output.size for output in outputs) > permit.max_size:
            raise Denied(NOT_PERMITTED, "the outputs are larger than the permit allows")
    except Refused as error:
        error.part = held.index
        raise

    deleted = call.engine.policy.transformers[node.name].retain_none
    receipt = make_receipt(permit, source, deleted)
    for output in outputs:
        output.envelope = await seal(call, output, (permit.recipient,), receipt, source.statement.message_id)
        if call.packet is None:
            # The plain sender's first node made these, so it may hand them over in the clear.
            output.patches = held.patches
    detail: dict[str, str | bool] = {"permit": permit.id.hex(), "operation": permit.operation, "deleted": deleted}
    await node.audit.record(call.entry("receipt", parts=tuple(outputs), detail=detail))
    return reply, outputs


async def _ask(call: Call, agent: Agent, request: Request, audit_id: str) -> Reply:
    reached = await ask_agent(call, agent, request, audit_id)
    try:
        return await read_reply(call, request, reached)
    except BadUpstream as error:
        # The reason may name a key that the transformer chose.
        raise BadUpstream(error.rule, "the transformer's answer could not be read") from None


def _failure(reply: Reply) -> Refused:
    """Say why a job gave no output, in our own words: a transformer's free text is a way out for content."""
    said: list[Json] = []
    reply.map_text(said.append)
    named = {text.partition(":")[0] for text in said if isinstance(text, str)} if reply.is_error else set()
    rule = next((rule for rule in _FAILURES if rule in named), "transform.failed")
    kind, reason = _FAILURES[rule]
    return kind(rule, reason)


async def _take_output(call: Call, held: Held, permit: Permit, made: Part) -> Held:
    """Label an output with its input's label, or raise Denied unless it is what the permit allows."""
    # A type's parameters would pass no filter, and count towards no size.
    bare = Part(made.kind, made.content, canonical(made.media_type or "") or None)
    output = await take_part(call, held.index, bare, held.origin, claims=(held.label,))
    types = output.facts.types
    if made.kind == "url" or output.part is None or (made.kind == "raw" and not sniff(made.content)):
        raise Denied(NOT_PERMITTED, "an output must be content of a type that can be told from its bytes")
    check_output(permit, output.facts, output.size)
    path = PartPath(
        held.origin, (), call.principal(call.node.name), held.purpose, transform=Transform(permit.operation, types)
    )
    output.decision = await call.engine.decide(held.label, path, took=held.facts.types)
    if output.decision.outcome != "transform":
        raise Denied(NOT_PERMITTED, "the output is not of a type that the policy allows")
    if output.blocked:
        raise Denied("content.blocked", "a filter found something in the output")
    output.purpose, output.urgency = held.purpose, held.urgency
    output.attachments, output.given = held.attachments, None
    return output


def _is_output(slot: Slot) -> bool:
    return slot.place in ("artifact", "message")


def _refuse_unprotected_regions(held: Held, part: Part) -> None:
    if (part.metadata or {}).get("regions") and not held.attachments:
        raise Denied(NOT_PERMITTED, "the part declares protected regions that were not cut out")
