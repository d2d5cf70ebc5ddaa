"""Models and tools at an edge: what was sent to them before, and which of several may read a call."""

from collections.abc import Iterable
from functools import partial

import orjson

from partseal.core.message import Item, Message
from partseal.core.stages import Cleared
from partseal.model.errors import Denied, NotFound, TooLarge
from partseal.model.label import Label
from partseal.node import driver
from partseal.node.bindings import Binding, size_of
from partseal.node.call import Call
from partseal.node.delivering import deliver, destination
from partseal.node.exchange import Agent, Outgoing, heavy
from partseal.node.requests import Request, address_to, take_plain
from partseal.node.tasks import Tasks
from partseal.node.work import context_life
from partseal.protocols.codec import EventStream
from partseal.protocols.messages import HttpRequest
from partseal.protocols.service import ServiceCodec

MAX_TOOLS = 256  # called in one session

_VERSION = 1
_LISTS_OF_STORED = ("files.list", "caches.list")


class ServiceBinding(Binding):
    """For one call: to one of the agent's services if `outbound`, and otherwise to the server behind this node."""

    codec: ServiceCodec

    def __init__(self, codec: ServiceCodec, *, outbound: bool) -> None:
        super().__init__(codec)
        self.passes_headers = not outbound
        self._sent: list[Label] = []
        self._defined: set[str] = set()

    async def read_request(self, call: Call, request: HttpRequest) -> Message:
        leg = call.leg
        seen = call.node.services.conversations.between(
            leg.sender.name, leg.recipient.name, call.snapshot.policy.digest
        )
        message = await heavy(len(request.body), self.codec.read_request, request, seen)
        if self.passes_headers and message.operation in _LISTS_OF_STORED:
            raise Denied("reference.not-yours", "a server's list would show what its other callers have stored")
        return await self.resolve(call, message)

    async def resolve(self, call: Call, message: Message) -> Message:
        if any(item.refers for item in message.items):
            message = message._replace(items=[await self._resolved(call, item) for item in message.items])
        return message

    def inherited(self, request: Message) -> tuple[Label, ...]:
        return tuple(label for item in request.items if item.refers for label in item.known or ())

    async def check_request(self, call: Call, request: Message, *, opened: bool) -> None:
        """Where only a server begins a session, a caller cannot claim one that is not on record."""
        if request.operation in self.codec.begin_sessions:
            return
        tasks = Tasks(call.node, call.leg.recipient.name, call.leg.sender.name)
        if request.session and not await tasks.owns_session(request.session):
            raise NotFound("task.not-found")

    async def before_events(self, call: Call, request: Message, stream: EventStream) -> None:
        if stream.is_sessions_own:
            (called,) = await call.node.store.fields(_tools_key(call.leg.sender.name, request.session))
            stream.tools_called = sorted(each.decode() for each in called)

    async def write_request(self, call: Call, cleared: Cleared, agent: Agent, tasks: Tasks) -> HttpRequest:
        if cleared.message.session:
            await _note_tool(call, cleared.message)
        self._sent = [*{each.item.label: None for each in cleared.sent if each.item.notice is None}]
        return await heavy(size_of(cleared), self.codec.write_request, cleared)

    async def take_reply(self, call: Call, request: Message, reply: Message, tasks: Tasks) -> Message:
        for _, session in reply.creates:
            if session is not None:
                await tasks.save_session(session)
        if new := {*reply.defines} - self._defined:
            await self.define(call, new, self._sent, tasks)
            self._defined |= new
        return reply

    async def define(self, call: Call, references: Iterable[str], labels: Iterable[Label], tasks: Tasks) -> None:
        """Keep the labels of what these ids stand for."""
        record = orjson.dumps([_VERSION, tasks.caller, [label.as_dict() for label in labels]])
        keys = [_key(tasks.agent, each) for each in references]
        await call.node.store.append([(key, record) for key in keys], call.node.config.limits.task_life)

    def present(self, call: Call, reply: Message, url: str) -> None:
        self.codec.present(reply, url)

    async def _resolved(self, call: Call, item: Item) -> Item:
        """Give a reference the labels of what it stands for. One that this node never saw is opaque content."""
        if item.refers is None:
            return item
        records = [
            orjson.loads(each) for each in await call.node.store.read(_key(call.leg.recipient.name, item.refers))
        ]
        if not records and (item.known is not None or not self.passes_headers):
            return item
        if not records or records[0][:2] != [_VERSION, call.leg.sender.name]:
            raise NotFound(
                "reference.unknown", "no such file, response or cache was made by this caller through this node"
            )
        return item._replace(known=tuple({Label.from_dict(each): None for *_, labels in records for each in labels}))


async def call_service(call: Call, request: Request, received: HttpRequest) -> Outgoing:
    """Deliver to the service that was called, or to the first of its alternatives that may read all of the call."""
    node, called, leg = call.node, call.leg.recipient.name, call.leg
    alternatives = node.config.services[called].alternatives
    if alternatives and not await _may_read(call, request):
        for name in alternatives:
            address_to(call, name)
            codec = node.services.codec(name)
            assert codec is not None
            binding = ServiceBinding(codec, outbound=True)
            message = codec.for_model(await binding.read_request(call, received), node.config.services[name].model)
            other = await take_plain(call, binding, message, request.url)
            if await _may_read(call, other):
                call.leg = call.leg._replace(instead_of=called)
                return await deliver(call, other, partial(node.services.ask, name))
        call.leg = leg
    return await deliver(call, request, partial(node.services.ask, called))


async def _may_read(call: Call, request: Request) -> bool:
    decided = await driver.decide(call, request.labelled, destination(call, request, {}))
    return decided.denial is None and all(
        each.fate != "notice" for each in decided.items if each.item.role == "content"
    )


async def _note_tool(call: Call, request: Message) -> None:
    """Keep the tools that a session has called, since what its server says unasked may come from any of them."""
    store, key = call.node.store, _tools_key(call.leg.recipient.name, request.session)
    (called,) = await store.fields(key)
    if request.tool and request.tool.encode() not in called:
        if len(called) >= MAX_TOOLS:
            raise TooLarge("session.too-many-tools", f"one session may call {MAX_TOOLS} different tools")
        await store.update([(key, request.tool.encode(), b"1")], context_life(call))
    elif called:
        store.update_soon([(key, next(iter(called)), b"1")], context_life(call))


def _tools_key(service: str, session: str | None) -> bytes:
    return f"tools\0{service}\0{session}".encode()


def _key(service: str, reference: str) -> bytes:
    return "\0".join(("reference", service, reference)).encode()
