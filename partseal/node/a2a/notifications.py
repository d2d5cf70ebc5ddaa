"""A push notification is judged like any reply to the task's owner, and then posted to the owner's webhook."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256

from cachetools import LRUCache

from partseal.core.deciding import Destination
from partseal.core.labeller import Labeller
from partseal.core.snapshot import Leg
from partseal.core.stages import Labelled
from partseal.model.errors import BadUpstream, NotFound, Unauthenticated
from partseal.node import driver
from partseal.node.a2a.webhooks import Hook, allowed_url, find_hook, owner_of
from partseal.node.bindings import size_of
from partseal.node.call import Call
from partseal.node.exchange import Incoming, Outgoing, Unreachable, heavy
from partseal.node.node import Node
from partseal.node.pseudonyms import Table, table_of
from partseal.node.requests import read_request_body
from partseal.node.tasks import Tasks
from partseal.node.work import Work
from partseal.protocols.a2a.items import Marks
from partseal.protocols.a2a.refusals import refusal

_MAX_HOOKS_IN_PROGRESS = 1024


@dataclass(slots=True)
class _Progress:
    """One webhook's notifications, which are a stream. Any of them may have gone to another worker."""

    in_order: asyncio.Lock = field(default_factory=asyncio.Lock)
    labeller: Labeller = field(default_factory=lambda: Labeller(streaming=True, whole=False, homeward=True))
    table: Table | None = None
    marks: Marks = field(default_factory=dict)
    # If the agent posts a failed notification again, it must not count as the next chunk of its run.
    latest: bytes = b""
    unsent: deque[Labelled] = field(default_factory=deque)


class Notifications:
    """Takes what the agent posts to this node's own webhooks."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._progress: LRUCache[str, _Progress] = LRUCache(_MAX_HOOKS_IN_PROGRESS)

    async def handle(self, incoming: Incoming) -> Outgoing:
        call = Call(self._node, incoming)
        try:
            await self._relay(call)
        except Exception as error:
            return Outgoing(*refusal(await call.refuse(error), None))
        finally:
            call.free_stream()
        return Outgoing(204, {}, b"")

    async def _relay(self, call: Call) -> None:
        node, incoming = call.node, call.incoming
        token = incoming.target.rpartition("/")[2]
        hook = await find_hook(node, token) if incoming.method == "POST" else None
        if hook is None:
            raise Unauthenticated("webhook.unknown", "no such webhook")
        owner, message_id, purpose, patient, *_ = hook.turn
        call.admit(call.snapshot.principal(hook.agent))
        call.leg = Leg(
            call.snapshot.peer, direction="push", message_id=message_id, purpose=purpose, patient_digest=patient
        )
        call.leg = call.leg._replace(recipient=await owner_of(call, hook))
        tasks = Tasks(node, hook.agent, owner)
        tasks.begin(hook.turn)

        # It counts in the share of the caller who asked for it.
        call.charge_to(call.leg.recipient)
        headers, body = await read_request_body(call)
        progress, digest = self._progress.setdefault(token, _Progress()), sha256(body).digest()
        message = await heavy(len(body), node.a2a.read_notification, body, headers, progress.marks)
        for task, _ in message.creates:
            call.leg = call.leg._replace(task_id=task)
            # A notification can overtake the reply that makes the task its owner's.
            if task and (hook.task_id not in (None, task) or await tasks.owner(task) not in (None, owner)):
                raise NotFound("task.not-found")
        work = Work(call, tasks)
        # A lone message names no task, and a webhook that was set later names no work.
        task = call.leg.task_id or hook.task_id
        if task and await tasks.owner(task) not in (None, owner):
            raise NotFound("task.not-found")
        await work.follow(hook.turn.work, task)
        await tasks.save(message.creates, only_new=True)
        await work.answered(message)

        async with progress.in_order:
            if not (progress.unsent and digest == progress.latest):
                progress.latest = digest
                derived = await work.derivations(message)
                progress.table = table = progress.table or table_of(call)
                if table and work.context:
                    await table.of_context(work.context)
                    progress.labeller.pseudonyms = table.pseudonyms
                progress.unsent = deque(
                    await driver.label(call, progress.labeller, message, tasks.history, work.context, derived)
                )
            while progress.unsent:
                await _post(call, hook, progress.unsent[0])
                progress.unsent.popleft()
        if message.final:
            self._progress.pop(token, None)


async def _post(call: Call, hook: Hook, labelled: Labelled) -> None:
    node, webhook = call.node, hook.webhook
    url = allowed_url(node, webhook.url)
    call.leg = call.leg.noting(destinations=(str(url.origin()),))
    cleared = await driver.enforce(call, labelled, Destination("plain"))
    outcome, status = "stopped", 0
    try:
        _, headers, body = await heavy(size_of(cleared), node.a2a.write_reply, cleared)
        extra = {"x-a2a-notification-token": webhook.token, "authorization": webhook.authorization}
        headers |= {"cache-control": "no-store"} | {name: value for name, value in extra.items() if value}
        outcome = "failed"
        status = await node.links.post_to_webhook(url, headers, body)
        if not 200 <= status < 300:
            raise BadUpstream("webhook.failed", f"the webhook answered {status}")
        outcome = "delivered"
    except BadUpstream as error:
        error.audit_id = cleared.audit_id
        outcome = "unreachable" if isinstance(error, Unreachable) else outcome
        raise
    finally:
        call.note_delivery(cleared.audit_id, outcome, status)
