"""Put a request to an agent once it is on record, note what became of it, and read the answer within the limits."""

import asyncio
from collections.abc import Awaitable, Callable

from partseal.model.errors import BadUpstream, TooLarge
from partseal.node.call import Call
from partseal.node.exchange import Agent, Answer, Unreachable, agent_too_slow, read_whole
from partseal.protocols.messages import HttpReply, HttpRequest


async def ask_agent(
    call: Call,
    agent: Agent,
    writing: Awaitable[HttpRequest] | HttpRequest,
    audit_id: str,
    *,
    urgent: bool = False,
    never_arrived: Callable[[], Awaitable[object]] | None = None,
) -> Answer:
    """Wait for a place, and send the request. Whatever happens, the decision `audit_id` gets its outcome."""
    node, outcome = call.node, "stopped"
    try:
        request = writing if isinstance(writing, HttpRequest) else await writing
        await node.gate.enter(urgent)
        try:
            outcome = "failed"
            async with asyncio.timeout(node.config.limits.agent_timeout):
                reached = await agent(request, call.leg.sender.name)
        except (TimeoutError, BadUpstream) as failure:
            error = agent_too_slow() if isinstance(failure, TimeoutError) else failure
            outcome = "unreachable" if isinstance(error, Unreachable) else outcome
            # The decision stands on record, and its outcome is about to be noted.
            error.audit_id = audit_id
            raise error from None
        finally:
            node.gate.leave()
    except BaseException:
        call.note_delivery(audit_id, outcome)
        if outcome != "failed" and never_arrived is not None:
            await never_arrived()
        raise
    call.note_delivery(audit_id, "delivered", reached.status)
    return reached


async def read_answer(call: Call, reached: Answer) -> HttpReply:
    limits = call.node.config.limits
    try:
        body = await read_whole(reached.read, limits.max_body, limits.agent_timeout, agent_too_slow)
    except TooLarge as error:
        raise BadUpstream("reply.too-large", error.reason) from None
    finally:
        reached.close()
    return HttpReply(reached.status, reached.headers, body)
