"""The last edge: hand a request to the agent, and bring its replies in."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from functools import partial

from partseal.core.deciding import Destination
from partseal.core.echoes import turn_of
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.stages import Course
from partseal.model.errors import NotFound, Replayed
from partseal.model.principal import Principal
from partseal.node import driver
from partseal.node.answering import Answering, outcomes_of
from partseal.node.asking import ask_agent, read_answer
from partseal.node.bindings import size_of
from partseal.node.call import Call
from partseal.node.exchange import Agent, Answer, Outgoing, agent_too_slow, heavy
from partseal.node.packets import Arrival
from partseal.node.pieces import gather_pieces, keep_piece
from partseal.node.replay import claim_message, give_back
from partseal.node.requests import Request, restored
from partseal.protocols.events import EventReader
from partseal.protocols.messages import content_type

_HEARTBEAT = 1.0
_PUBLIC = Principal("the public")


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

    decided = await driver.decide(call, request.labelled, destination(call, request, courses))
    if decided.denial is None:
        if message.streams:
            call.hold_stream()
        claim = await _claim(call, request)
    try:
        cleared = await driver.release(call, decided)
        turn = await heavy(size_of(cleared), turn_of, call.snapshot, call.leg, cleared.sent) if message.id else None
    except BaseException:
        await give_back(call, claim)
        raise
    tasks.begin(turn, cleared.sent)
    writing = binding.write_request(call, cleared, agent, tasks)
    passed = call.node.passed_headers(call.incoming.headers) if binding.passes_headers else {}
    undo = partial(give_back, call, claim)
    reached = await ask_agent(
        call, agent, writing, cleared.audit_id, passed=passed, urgent=decided.urgent, never_arrived=undo
    )

    call.turn_back()
    answering = Answering(call, request, outcomes_of(decided))
    if message.streams and reached.status == 200 and content_type(reached.headers)[0] == "text/event-stream":
        return await answering.stream(_events(call, request, reached))
    whole = await read_answer(call, reached)
    reply = await _own(call, request, await heavy(len(whole.body), binding.codec.read_reply, message, whole))
    call.renew()
    (labelled,) = await driver.label(call, Labeller(homeward=packet is None), reply, tasks.history)
    return await answering.one(Arrival(labelled))


def destination(call: Call, request: Request, courses: Mapping[int, Course]) -> Destination:
    message, onward = request.labelled.message, tuple[Principal, ...]()
    return Destination("plain", courses, request.agent is not None, onward=(*onward, *[_PUBLIC] * message.passes_on))


async def _claim(call: Call, request: Request) -> bytes | None:
    message = request.labelled.message
    try:
        return await claim_message(call, message.id, request.packet)
    except Replayed as error:
        error.task_id = await request.tasks.begun_by(message) if message.id else None
        raise


async def _events(call: Call, request: Request, reached: Answer) -> AsyncGenerator[Arrival, None]:
    """Yield the agent's events one by one. The next is read only when the last has been taken."""
    message, tasks = request.labelled.message, request.tasks
    stream = request.binding.codec.read_events(message)
    labeller = Labeller(streaming=True, whole=message.task is None, homeward=request.packet is None)
    try:
        events, heard = EventReader(call.node.limits, reached.headers.get("content-encoding")), time.monotonic()
        while chunk := await _next_chunk(call, reached):
            for event in events.feed(chunk):
                call.renew()
                call.judged = tuple
                for reply in await heavy(len(event.data), stream.feed, event):
                    for labelled in await driver.label(call, labeller, await _own(call, request, reply), tasks.history):
                        yield Arrival(labelled)
                        heard = time.monotonic()
            if time.monotonic() - heard > _HEARTBEAT:
                # The agent's keep-alive comments go no further, so this node sends its own.
                call.renew()
                yield Arrival(None)
                heard = time.monotonic()
        events.close()
        for last in (*stream.end(), None):
            for labelled in await driver.label(call, labeller, last and await _own(call, request, last), tasks.history):
                yield Arrival(labelled)
    finally:
        reached.close()


async def _next_chunk(call: Call, reached: Answer) -> bytes:
    try:
        async with asyncio.timeout(call.node.config.limits.stream_idle_timeout):
            return await reached.read()
    except TimeoutError:
        raise agent_too_slow() from None


async def _own(call: Call, request: Request, reply: Message) -> Message:
    """Make new tasks the caller's, and keep everybody else's from it."""
    message = request.labelled.message
    if message.id is not None:
        await request.tasks.save(reply.creates)
    elif not reply.listing and any(task not in (None, message.task) for task, _ in reply.creates):
        raise NotFound("task.not-found")
    if call.leg.task_id is None and reply.creates and not reply.listing:
        call.leg = call.leg._replace(task_id=reply.creates[0][0])
    return await request.binding.take_reply(call, message, reply, request.tasks)
