"""Put a request to an agent once it is on record, note what became of it, and read the answer within the limits."""

import asyncio
from collections.abc import Awaitable, Callable

from partseal.model.errors import BadUpstream, TooLarge
from partseal.node.bodies import read_body
from partseal.node.call import Call
from partseal.node.exchange import Agent, Answer, Unreachable, agent_too_slow
from partseal.protocols.faults import Fault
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
        await node.gate.enter(urgent, call.holding.owner)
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
            node.gate.leave(call.holding.owner)
    except BaseException:
        call.note_delivery(audit_id, outcome)
        if outcome != "failed" and never_arrived is not None:
            await never_arrived()
        raise
    call.note_delivery(audit_id, "delivered", reached.status)
    return reached


async def read_answer(call: Call, reached: Answer) -> HttpReply:
    node, call.holding.is_reply = call.node, True
    try:
        patience = node.config.limits.agent_timeout
        headers, body, _ = await read_body(call.holding, reached, node.limits, patience, agent_too_slow)
    except TooLarge as error:
        raise BadUpstream("reply.too-large", error.reason) from None
    except Fault as fault:
        raise fault.of_agent() from None
    finally:
        reached.close()
    return HttpReply(reached.status, headers, body)
