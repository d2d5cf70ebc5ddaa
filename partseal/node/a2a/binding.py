"""A2A at an edge."""

from functools import partial

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import Malformed
from partseal.node.a2a import translating
from partseal.node.a2a.pages import hide_page_token, restore_page_token
from partseal.node.a2a.webhooks import check_webhook, relay_webhook, reveal_webhooks
from partseal.node.bindings import Binding, size_of
from partseal.node.call import Call
from partseal.node.exchange import LARGE, Agent, heavy
from partseal.node.tasks import Tasks
from partseal.protocols.a2a.codec import A2A, filled_request, reply_message, reply_of, request_of
from partseal.protocols.a2a.document import Operation
from partseal.protocols.a2a.translation import ANY_INTERFACE
from partseal.protocols.messages import HttpRequest


class A2ABinding(Binding):
    codec: A2A

    @property
    def packets(self) -> A2A:
        return self.codec

    async def read_request(self, call: Call, request: HttpRequest) -> Message:
        if call.incoming.left is not None:
            from partseal.node.a2a.grpc_requests import as_jsonrpc

            request = await as_jsonrpc(call, request)
        return await heavy(len(request.body), self.codec.read_request, request)

    async def check_request(self, call: Call, request: Message, *, opened: bool) -> None:
        document = request_of(request)
        if document.grammar.major != "1" and (
            document.path.startswith(ANY_INTERFACE)
            or (call.node.cards.agent_speaks_grpc and call.leg.recipient.name == call.node.name)
        ):
            raise Malformed("version.unsupported", "only A2A 1.0 is translated from one binding into another")
        if document.webhook is not None:
            check_webhook(call, document.webhook if opened else None)
        if document.operation is Operation.LIST_TASKS:
            await restore_page_token(call, document)

    async def write_request(self, call: Call, cleared: Cleared, agent: Agent, tasks: Tasks) -> HttpRequest:
        node, name, document = call.node, call.leg.recipient.name, filled_request(cleared)
        if document.webhook is not None:
            await relay_webhook(call, document, document.webhook, tasks.turn)
        document.agent_base64 = await node.cards.agent_base64(document, agent, name)
        dialect = node.config.upstream_dialect if name == node.name else None
        written = await heavy(size_of(cleared), document.encode, dialect)
        if len(written.body) > LARGE:
            await translating.reserve(call, name, written)
        return written

    def reach(self, call: Call, agent: Agent, name: str) -> Agent:
        return partial(translating.ask, call, agent, name)

    async def take_reply(self, call: Call, request: Message, reply: Message, tasks: Tasks) -> Message:
        document = reply_of(reply)
        if reply.listing:
            own = {task for task, _ in reply.creates if task and await tasks.owns(task)}
            await hide_page_token(call, request_of(request), document, tasks)
            document.keep_tasks(own.__contains__)
        elif document.webhooks:
            await reveal_webhooks(call, document)
        else:
            return reply
        return await heavy(reply.size, reply_message, document, request.skeleton, reply.size)

    def present(self, call: Call, reply: Message, url: str) -> None:
        if (document := reply_of(reply)).card is not None:
            url = url if call.incoming.left is None else call.node.cards.over_http(url)
            document.card = call.node.cards.rewrite(document.card, url, call.leg.sender.name)

    def has_card(self, reply: Message) -> bool:
        return reply_of(reply).card is not None
