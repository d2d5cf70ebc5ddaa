"""A push notification is judged like any reply to the task's owner, and then posted to the owner's webhook."""

import asyncio
from collections import OrderedDict

from partseal.model.errors import BadUpstream, NotFound, Unauthenticated
from partseal.model.principal import Principal
from partseal.node.exchange import Incoming, Outgoing, agent_too_slow, heavy, read_whole
from partseal.node.node import Node
from partseal.node.pipeline.answering import Arrived, as_plain
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.chunks import Artifacts
from partseal.node.pipeline.push import Hook, allowed_url, find_hook
from partseal.node.pipeline.replies import take_reply
from partseal.protocols.a2a.codec import decode_notification
from partseal.protocols.a2a.document import Reply
from partseal.protocols.a2a.refusals import refusal

_MAX_HOOKS_IN_PROGRESS = 1024


class Notifications:
    """Takes what the agent posts to this node's own webhooks."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._artifacts: OrderedDict[str, tuple[asyncio.Lock, Artifacts]] = OrderedDict()

    async def handle(self, incoming: Incoming) -> Outgoing:
        call = Call(self._node, incoming)
        call.turn("push")
        try:
            await self._relay(call)
        except Exception as error:
            return Outgoing(*refusal(await call.refuse(error), None))
        return Outgoing(204, {}, b"")

    async def _relay(self, call: Call) -> None:
        node, incoming = call.node, call.incoming
        token = incoming.target.rpartition("/")[2]
        hook = await find_hook(node, token) if incoming.method == "POST" else None
        if hook is None:
            raise Unauthenticated("webhook.unknown", "no such webhook")
        call.peer = call.recipient = call.principal(hook.agent)
        call.sender = call.principal(hook.turn.owner)
        if hook.attributes is not None and not call.sender.known:
            call.sender = Principal(hook.turn.owner, frozenset(hook.attributes))
        _, call.message_id, call.purpose, call.patient_digest, _ = hook.turn
        memory = call.remember()
        memory.turn = hook.turn

        limits = node.config.limits
        body = await read_whole(incoming.read, limits.max_body, limits.caller_timeout, agent_too_slow)
        reply = await heavy(len(body), decode_notification, body, incoming.headers, node.limits)
        call.weigh(reply, len(body))
        for task_id, _ in reply.tasks:
            call.task_id = task_id
            # A notification can overtake the reply that makes the task its owner's.
            if task_id and (
                hook.task_id not in (None, task_id) or await memory.owner(task_id) not in (None, hook.turn.owner)
            ):
                raise NotFound("task.not-found")
        await memory.save(reply.tasks, only_new=True)

        in_order, artifacts = self._in_progress(token)
        async with in_order:
            for tail, held in artifacts.ended_by(reply):
                call.turn("push")
                await _post(call, hook, Arrived(tail, [held], ()))
            await _post(call, hook, Arrived(reply, await take_reply(call, reply, artifacts), ()))
        if reply.final:
            self._artifacts.pop(token, None)

    def _in_progress(self, token: str) -> tuple[asyncio.Lock, Artifacts]:
        if token not in self._artifacts:
            # Never whole: any notification may have gone to another worker.
            self._artifacts[token] = asyncio.Lock(), Artifacts(streaming=True, whole=False)
            if len(self._artifacts) > _MAX_HOOKS_IN_PROGRESS:
                self._artifacts.popitem(last=False)
        self._artifacts.move_to_end(token)
        return self._artifacts[token]


async def _post(call: Call, hook: Hook, arrived: Arrived) -> None:
    url = allowed_url(call.node, hook.webhook.url)
    _, headers, body = await as_plain(call, arrived, Reply.encode)
    headers["cache-control"] = "no-store"
    if hook.webhook.token:
        headers["x-a2a-notification-token"] = hook.webhook.token
    if hook.webhook.authorization:
        headers["authorization"] = hook.webhook.authorization
    try:
        status = await call.node.links.post_to_webhook(url, headers, body)
    except BadUpstream as error:
        call.note_delivery(call.audit_id, "failed")
        error.audit_id = call.audit_id
        raise
    call.note_delivery(call.audit_id, "delivered", status)
