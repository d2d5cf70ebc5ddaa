"""The last edge: hand a request to the agent."""

from collections.abc import Mapping

from partseal.core.deciding import Destination
from partseal.core.derivation import onward_of
from partseal.core.echoes import turn_of
from partseal.core.stages import Cleared, Course
from partseal.model.errors import Replayed
from partseal.node import driver
from partseal.node.answering import Answering, outcomes_of
from partseal.node.asking import ask_agent
from partseal.node.bindings import size_of
from partseal.node.bodies import metered_events
from partseal.node.call import Call
from partseal.node.exchange import Agent, Outgoing, heavy
from partseal.node.pieces import gather_pieces, keep_piece
from partseal.node.replay import claim_message, give_back
from partseal.node.replies import Replies
from partseal.node.requests import Request, restored
from partseal.node.work import Work
from partseal.protocols.messages import HttpRequest, content_type


async def deliver(call: Call, request: Request, agent: Agent) -> Outgoing:
    packet, binding, tasks = request.packet, request.binding, request.tasks
    courses: dict[int, Course] = {}
    if packet is not None and packet.hops[0].carries is not None:
        if not packet.hops[0].lead:
            return await keep_piece(call, request.labelled, packet)
        request, courses = await gather_pieces(call, request, packet)
    request = await restored(call, request)
    message, claim = request.labelled.message, None
    await binding.check_request(call, message, opened=packet is None)
    call.leg = await tasks.check_owner(message, call.leg)
    work = Work(call, tasks)
    await work.open(message, begins=message.id is not None or (binding.codec.name != "a2a" and not message.task))

    to = destination(call, request, courses)
    if message.tool or to.onward:
        onward = tuple(each.name for each in to.onward)
        call.leg = call.leg.noting(tool=call.snapshot.fit_for_log(message.tool), destinations=onward)
    decided = await driver.decide(call, request.labelled, to)
    if decided.denial is None:
        if message.streams:
            call.hold_stream()
        claim = await _claim(call, request)

    async def never_arrived() -> None:
        work.close()
        await give_back(call, claim)

    try:
        cleared = await driver.release(call, decided)
    except BaseException:
        await never_arrived()
        raise
    writing = _write(call, request, cleared, agent, work)
    agent = binding.reach(call, agent, call.leg.recipient.name)
    try:
        reached = await ask_agent(
            call, agent, writing, cleared.audit_id, urgent=decided.urgent, never_arrived=never_arrived
        )
    except BaseException:
        work.close(broken=True)
        raise

    call.turn_back()
    answering, replies = Answering(call, request, outcomes_of(decided)), Replies(call, request, work)
    if message.streams and reached.status == 200 and content_type(reached.headers)[0] == "text/event-stream":
        events = replies.events(metered_events(call.holding, reached, call.node.limits), answering)
        return await answering.stream(events, await replies.stream_headers(reached))
    return await answering.one(await replies.whole(reached))


async def _write(call: Call, request: Request, cleared: Cleared, agent: Agent, work: Work) -> HttpRequest:
    """Remember what the agent is about to read, and return the request for it."""
    turn, binding = None, request.binding
    if cleared.message.id:
        turn = (await heavy(size_of(cleared), turn_of, call.snapshot, call.leg, cleared.sent))._replace(work=work.name)
    request.tasks.begin(turn, cleared.sent)
    await work.read(cleared.message, cleared, request.outline.patient)
    written = await binding.write_request(call, cleared, agent, request.tasks)
    written.headers.update(call.node.passed_headers(call.incoming.headers) if binding.passes_headers else {})
    if call.leg.recipient.name == call.node.name:
        written.headers.pop("traceparent", None)
        written.headers.update({"traceparent": work.traceparent} if work.traceparent else {})
    return written


def destination(call: Call, request: Request, courses: Mapping[int, Course]) -> Destination:
    onward, is_service = (
        onward_of(call.snapshot, call.leg, request.labelled.message),
        request.binding.codec.name != "a2a",
    )
    return Destination("plain", courses, request.agent is not None, onward=onward, fetches=is_service)


async def _claim(call: Call, request: Request) -> bytes | None:
    message = request.labelled.message
    try:
        return await claim_message(call, message.id, request.packet)
    except Replayed as error:
        error.task_id = await request.tasks.begun_by(message) if message.id else None
        raise
