"""At a transformer's edge: redeem a permit, give the agent that one part, and check what comes out."""

from partseal.core.clearing import NOT_PERMITTED
from partseal.core.deciding import Destination
from partseal.core.jobs import job_asked_for, label_outputs, with_items
from partseal.core.message import Message
from partseal.core.stages import Cleared, Course, Decided, Job, LabelledItem
from partseal.crypto.permits import Permit
from partseal.model.errors import BadUpstream, Denied, Malformed, Refused, TooFast, TooLarge, Unavailable
from partseal.model.label import Transform
from partseal.node import driver
from partseal.node.answering import Answering, outcomes_of
from partseal.node.asking import ask_agent, read_answer
from partseal.node.call import Call
from partseal.node.delivering import deliver
from partseal.node.exchange import Agent, Outgoing, Unreachable, heavy
from partseal.node.packets import Arrival
from partseal.node.paths import NO_ROUTE
from partseal.node.replay import claim_message, claim_permit
from partseal.node.requests import Request, restored
from partseal.node.tasks import Tasks
from partseal.node.work import Work
from partseal.protocols.a2a.codec import reply_of
from partseal.protocols.a2a.document import Operation
from partseal.protocols.messages import HttpRequest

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
    "transform.cannot-clean": (Malformed, "the transformer cannot remove the identifiers from this input"),
    "transform.not-installed": (
        Malformed,
        "the transformer lacks an extra or a model for this input; its log names it",
    ),
    "transform.failed": (Malformed, "the transformer made nothing of it"),
}


def is_bound_for_a_job(request: Request) -> bool:
    """Say whether a packet still has a transformer ahead of it. Its way there may lead through its own recipient."""
    ahead = request.packet.hops[-1].route if request.packet is not None else ()
    return any(item.permit is not None and item.permit.transformer in ahead for item in request.labelled.items)


async def on_the_way(call: Call, request: Request) -> tuple[Request, dict[int, Job], bool]:
    """Do this node's jobs. Return the request with their outputs, the jobs still ahead, and whether any ran."""
    request, jobs = _with_jobs(call, request)
    own = {position: job for position, job in jobs.items() if job.transformer.name == call.node.name}
    if not own:
        return request, jobs, False
    decided = {
        item.position: await _decide(call, request, item, own[item.position], None)
        for item in request.labelled.items
        if item.position in own
    }
    items = []
    for item in request.labelled.items:
        try:
            items += (
                (await _run(call, request, decided[item.position], call.leg.recipient.name))[1]
                if item.position in own
                else [item]
            )
        except Unreachable:
            # The sealing edge may know of another transformer.
            raise Unavailable(NO_ROUTE, "the transformer's agent is down", part=item.position) from None
    ahead = {position: job for position, job in jobs.items() if position not in own}
    return request._replace(labelled=with_items(request.labelled, items)), ahead, True


async def run_direct_job(call: Call, request: Request, agent: Agent) -> Outgoing:
    """Answer a message that is addressed to this transformer. The outputs go back in the reply."""
    if request.outline.operation in (Operation.CARD, Operation.EXTENDED_CARD):
        return await deliver(call, request, agent)
    request, jobs = _with_jobs(call, await restored(call, request))
    message, items = request.labelled.message, request.labelled.items
    if message.operation != Operation.SEND or message.uses or any(each.role == "secret" for each in message.items):
        raise Denied(NOT_PERMITTED, "a transformer takes single messages only: it keeps no task and sends no stream")
    if sum(item.role == "content" for item in items) != 1:
        raise Denied(NOT_PERMITTED, "a message to a transformer holds exactly one part, and a `transform`")
    decided = await _decide(call, request, items[0], jobs.get(0), message)
    await claim_message(call, message.id, request.packet)
    said, outputs = await _run(call, request, decided, call.leg.sender.name)

    as_task = any(slot.place == "artifact" for slot in reply_of(said).slots)
    reply = call.node.a2a.job_answer(message, len(outputs), as_task=as_task)
    outputs = [item._replace(position=position) for position, item in enumerate(outputs)]
    call.turn_back()
    return await Answering(call, request, outcomes_of(decided)).one(
        Arrival(with_items(request.labelled, outputs, reply))
    )


def _with_jobs(call: Call, request: Request) -> tuple[Request, dict[int, Job]]:
    """Return each part's job: the one in its permit, or the one that a plain peer asks of a transformer."""
    labelled, recipient = request.labelled, call.leg.recipient
    if request.packet is not None:
        return request, {
            item.position: Job(
                call.snapshot.principal(permit.transformer), Transform(permit.operation, permit.produces)
            )
            for item in labelled.items
            if (permit := item.permit)
        }
    if recipient.name not in call.snapshot.policy.transformers or (job := job_asked_for(labelled, recipient)) is None:
        return request, {}
    # A transformer gets no aside. What it needs of the `transform` is in the permit.
    message = call.node.a2a.job(labelled.message)
    items = [item for item in labelled.items if item.role != "aside"]
    items = [item._replace(position=position) for position, item in enumerate(items)]
    jobs = {item.position: job for item in items if item.role == "content"}
    return request._replace(labelled=with_items(labelled, items, message)), jobs


async def _decide(call: Call, request: Request, item: LabelledItem, job: Job | None, asked: Message | None) -> Decided:
    """Decide on one part's job, or raise the refusal."""
    permit = item.permit
    parameters = job and {**(permit.parameters if permit else job.parameters or {}), "op": job.transform.operation}
    labelled = with_items(request.labelled, [item], call.node.a2a.job(asked, parameters))
    decided = await driver.decide(
        call, labelled, Destination("plain", {item.position: Course(job=job)}, withholds=False)
    )
    if decided.denial is not None:
        await driver.release(call, decided)
    if decided.items[0].fate != "job":
        raise Denied(NOT_PERMITTED, "a message to a transformer holds exactly one part, and a `transform`")
    return decided


async def _run(call: Call, request: Request, decided: Decided, recipient: str) -> tuple[Message, list[LabelledItem]]:
    item, agent, codec = decided.items[0].item, request.agent, call.node.a2a
    assert item.permit is not None
    work, whole = Work(call, Tasks(call.node, call.node.name, call.leg.sender.name)), None
    try:
        if agent is None:
            raise Denied(NOT_PERMITTED, "this node has no transformer behind it")
        _check_permit(call, request, item, item.permit, recipient)
        await claim_permit(call, item.permit, request.packet)
        cleared = await driver.release(call, decided)
        writing = _write(call, request, cleared, agent, work)
        agent = request.binding.reach(call, agent, call.node.name)
        reached = await ask_agent(call, agent, writing, cleared.audit_id, urgent=decided.urgent)
        try:
            whole = await read_answer(call, reached)
            reply = await heavy(len(whole.body), codec.read_reply, cleared.message, whole)
        except BadUpstream as error:
            # The reason may name a key that the transformer chose.
            raise BadUpstream(error.rule, "the transformer's answer could not be read") from None
        made = [slot.part for slot in reply_of(reply).slots if slot.place in ("artifact", "message")]
        if not made:
            raise _failure(reply)
        await work.refresh()
        assert work.context is not None
        labelling = label_outputs(decided, cleared, made, work.context.summary.derivation)
        return reply, await driver.run(call, labelling, in_thread=True)
    except Refused as error:
        error.part = item.position
        raise
    finally:
        work.close(broken=whole is None)


async def _write(call: Call, request: Request, cleared: Cleared, agent: Agent, work: Work) -> HttpRequest:
    """Each job is a context of its own, so that what the transformer asks of a model or a tool carries its input."""
    leg, alone = call.leg, Message(None)
    await work.open(alone, begins=True)
    call.leg = leg
    await work.read(alone, cleared, request.outline.patient)
    written = await request.binding.write_request(call, cleared, agent, request.tasks)
    written.headers["traceparent"] = str(work.traceparent)
    return written


def _check_permit(call: Call, request: Request, item: LabelledItem, permit: Permit, recipient: str) -> None:
    if request.packet is not None:
        call.snapshot.check_speaker(permit.signer, item.origin)
    if permit.recipient != recipient:
        raise Denied(NOT_PERMITTED, "the permit is for another recipient")
    if permit.transformer != call.node.name:
        raise Denied(NOT_PERMITTED, "the permit is another transformer's")
    if call.snapshot.now >= permit.expires:
        raise Denied(NOT_PERMITTED, "the permit has expired")


def _failure(reply: Message) -> Refused:
    """Say why a job gave no output, in our own words: a transformer's free text is a way out for content."""
    said = [item.part.content for item in reply.items] if reply_of(reply).is_error else []
    named = {text.partition(":")[0] for text in said if isinstance(text, str)}
    rule = next((rule for rule in _FAILURES if rule in named), "transform.failed")
    kind, reason = _FAILURES[rule]
    return kind(rule, reason)
