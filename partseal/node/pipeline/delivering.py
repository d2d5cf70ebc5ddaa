"""The last edge: hand a request to the agent, and bring its replies into the pipeline."""

import time
from collections.abc import AsyncGenerator

from partseal.model.errors import NotFound
from partseal.node.deadlines import Deadline
from partseal.node.exchange import Agent, Answer, Outgoing, agent_too_slow, heavy
from partseal.node.pipeline.answering import Arrived, answer, answer_stream
from partseal.node.pipeline.asking import ask_agent, read_reply
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.chunks import Artifacts
from partseal.node.pipeline.deciding import decide, settle
from partseal.node.pipeline.labelling import filter_text
from partseal.node.pipeline.once import claim_message, give_back
from partseal.node.pipeline.pages import hide_page_token, restore_page_token
from partseal.node.pipeline.pieces import gather_pieces, keep_piece
from partseal.node.pipeline.push import check_webhook, relay_webhook, reveal_webhooks
from partseal.node.pipeline.releasing import prepare, release
from partseal.node.pipeline.replies import take_reply
from partseal.protocols.a2a.codec import decode_event
from partseal.protocols.a2a.document import Operation, Reply, Request
from partseal.protocols.events import EventReader

_HEARTBEAT = 1.0
_SENDS = (Operation.SEND, Operation.STREAM)


async def deliver(call: Call, agent: Agent) -> Outgoing:
    if call.packet is not None and call.packet.hops[0].carries is not None:
        if not call.packet.hops[0].lead:
            return await keep_piece(call)
        await gather_pieces(call)
    request = call.request
    assert request is not None
    memory = call.remember()
    await memory.check_owner()
    check_webhook(call)
    for held in call.parts:
        held.transform = held.transformer = None
    await decide(call, call.parts, call.nodes, call.recipient)
    settle(call, call.parts)
    await prepare(call, call.parts, call.sender, call.recipient)
    if call.packet is not None:
        await filter_text(call, request, call.parts)
    if request.operation is Operation.LIST_TASKS:
        await restore_page_token(call, request)
    call.reserve_stream()

    claim = await claim_message(call)
    try:
        audit_id = await call.record()
        try:
            await release(call, request, call.parts, call.nodes, call.recipient)
            if request.operation in _SENDS:
                await memory.begin_turn()
            await relay_webhook(call)
        except BaseException:
            call.note_delivery(audit_id, "stopped")
            raise
        reached = await ask_agent(call, agent, request, audit_id)
    except BaseException:
        if not call.may_have_arrived:
            await give_back(call, claim)
        raise

    call.turn("reply")
    if request.streams and reached.status == 200 and _is_event_stream(reached):
        return await answer_stream(call, _events(call, request, reached))
    reply = await read_reply(call, request, reached)
    await _keep_own_tasks(call, request, reply)
    call.renew_if_stale()
    return await answer(call, await _arrived(call, reply, Artifacts(streaming=False, whole=True)))


def _is_event_stream(reached: Answer) -> bool:
    return reached.headers.get("content-type", "").partition(";")[0].strip().lower() == "text/event-stream"


async def _events(call: Call, request: Request, reached: Answer) -> AsyncGenerator[Arrived, None]:
    """Yield the agent's events one by one. The next is read only when the last has been taken."""
    artifacts = Artifacts(streaming=True, whole=request.task_id is None)
    try:
        events = EventReader(call.node.limits, reached.headers.get("content-encoding"))
        while chunk := await _next_chunk(call, reached):
            found = events.feed(chunk)
            if not found and time.time() - call.now > _HEARTBEAT:
                # The agent's keep-alive comments go no further, so this node sends its own.
                call.renew()
                yield Arrived(None, (), call.nodes[::-1])
            for event in found:
                call.renew()
                reply = await heavy(len(event.data), decode_event, request, event, call.node.limits)
                call.weigh(reply, len(event.data))
                await _keep_own_tasks(call, request, reply)
                artifacts.whole = artifacts.whole or reply.holds_task
                for tail, held in artifacts.ended_by(reply):
                    yield Arrived(tail, [held], call.nodes[::-1])
                yield await _arrived(call, reply, artifacts)
        events.close()
        for tail, held in artifacts.ended_by(None):
            yield Arrived(tail, [held], call.nodes[::-1])
    finally:
        reached.close()


async def _next_chunk(call: Call, reached: Answer) -> bytes:
    try:
        with Deadline(call.node.config.limits.stream_idle_timeout):
            return await reached.read()
    except TimeoutError:
        raise agent_too_slow() from None


async def _keep_own_tasks(call: Call, request: Request, reply: Reply) -> None:
    """Make new tasks the sender's, and keep everybody else's from it."""
    memory = call.remember()
    if request.operation in _SENDS:
        await memory.save(reply.tasks)
    elif request.operation is Operation.LIST_TASKS:
        own = {task for task, _ in reply.tasks if task and await memory.owns(task)}
        await hide_page_token(call, request, reply)
        reply.keep_tasks(own.__contains__)
        return
    elif any(task not in (None, request.task_id) for task, _ in reply.tasks):
        raise NotFound("task.not-found")
    if call.task_id is None and reply.tasks:
        call.task_id = reply.tasks[0][0]


async def _arrived(call: Call, reply: Reply, artifacts: Artifacts) -> Arrived:
    parts = await take_reply(call, reply, artifacts)
    await reveal_webhooks(call, reply)
    await call.in_step()
    return Arrived(reply, parts, call.nodes[::-1])
