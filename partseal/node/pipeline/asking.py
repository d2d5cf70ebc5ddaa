"""Put a request to an agent once it is on record, note what became of it, and read the answer within the limits."""

from partseal.model.errors import BadUpstream, TooLarge
from partseal.node.deadlines import Deadline
from partseal.node.exchange import Agent, Answer, Unreachable, agent_too_slow, heavy, read_whole
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import is_urgent
from partseal.protocols.a2a.codec import decode_reply
from partseal.protocols.a2a.document import Reply, Request
from partseal.protocols.messages import HttpReply, HttpRequest


async def ask_agent(call: Call, agent: Agent, request: Request | HttpRequest, audit_id: str) -> Answer:
    """Wait for a place, and send the request. Whatever happens, the decision `audit_id` gets its outcome."""
    node = call.node
    try:
        if isinstance(request, Request):
            dialect = node.config.upstream_dialect if agent is call.agent else "a2a"
            request = await heavy(sum([held.size for held in call.parts]), request.encode, dialect)
        request.headers.update(node.passed_headers(call.incoming.headers))
        await call.in_step()
        await node.gate.enter(is_urgent(call.parts))
    except BaseException:
        call.note_delivery(audit_id, "stopped")
        raise
    call.may_have_arrived = True
    try:
        with Deadline(node.config.limits.agent_timeout):
            reached = await agent(request, call.sender.name)
    except (TimeoutError, BadUpstream) as failure:
        error = agent_too_slow() if isinstance(failure, TimeoutError) else failure
        call.may_have_arrived = not isinstance(error, Unreachable)
        call.note_delivery(audit_id, "failed" if call.may_have_arrived else "unreachable")
        # The decision stands on record, and its outcome has just been noted.
        error.audit_id = audit_id
        raise error from None
    except BaseException:
        call.note_delivery(audit_id, "failed")
        raise
    finally:
        node.gate.leave()
    call.note_delivery(audit_id, "delivered", reached.status)
    return reached


async def read_reply(call: Call, request: Request, reached: Answer) -> Reply:
    body = await read_body(call, reached)
    await call.in_step()
    whole = HttpReply(reached.status, reached.headers, body)
    reply = await heavy(len(body), decode_reply, request, whole, call.node.limits)
    call.weigh(reply, len(body))
    return reply


async def read_body(call: Call, reached: Answer) -> bytes:
    limits = call.node.config.limits
    try:
        return await read_whole(reached.read, limits.max_body, limits.agent_timeout, agent_too_slow)
    except TooLarge as error:
        raise BadUpstream("reply.too-large", error.reason) from None
    finally:
        reached.close()
