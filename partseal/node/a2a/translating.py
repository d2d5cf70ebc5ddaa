"""Put a cleared call to an agent in a binding that the agent has, and bring its answer back in the caller's.

A call goes as it came unless it is at one of partseal's own paths, or the agent has nothing at its path.
"""

import asyncio
from functools import partial
from urllib.parse import urlsplit

import orjson

from partseal.model.errors import BadUpstream
from partseal.node import deadlines
from partseal.node.asking import read_answer
from partseal.node.bodies import inflating
from partseal.node.call import Call
from partseal.node.exchange import Agent, Answer, Unreachable, heavy, reader
from partseal.protocols.a2a import translation
from partseal.protocols.a2a.cards import Interface
from partseal.protocols.a2a.translation import ANY_INTERFACE, GRPC, JSONRPC, PATHS, REST
from partseal.protocols.events import Event, EventReader
from partseal.protocols.faults import Fault
from partseal.protocols.messages import HttpRequest, Limits, content_type
from partseal.protocols.values import parse_json

_NOTHING_THERE = (404, 405)
_COPIES = 3


async def ask(call: Call, agent: Agent, name: str, request: HttpRequest, caller: str) -> Answer:
    """Call the agent `name`, for no longer than a gRPC caller waits."""
    incoming = call.incoming
    if incoming.left is None and deadlines.HEADER not in incoming.headers:
        return await _ask(call, agent, name, request, caller)
    request.headers.update(deadlines.passed_on(incoming.headers, call.started))
    async with asyncio.timeout(deadlines.seconds_in(request.headers)) as waiting:
        watching = asyncio.create_task(_give_up(incoming.left or asyncio.Event(), waiting))
        try:
            return await _ask(call, agent, name, request, caller)
        finally:
            watching.cancel()


async def reserve(call: Call, name: str, request: HttpRequest) -> None:
    """Wait for the memory to translate a large call, while it can still be refused as one that never left."""
    if _is_translated(call, name, request):
        await call.holding.resize(call.holding.size + _COPIES * len(request.body))


def _is_translated(call: Call, name: str, request: HttpRequest) -> bool:
    return request.target.startswith(ANY_INTERFACE) or (call.node.cards.agent_speaks_grpc and name == call.node.name)


async def _give_up(left: asyncio.Event, waiting: asyncio.Timeout) -> None:
    await left.wait()
    if not waiting.expired():
        waiting.reschedule(0)


async def _ask(call: Call, agent: Agent, name: str, request: HttpRequest, caller: str) -> Answer:
    node, refused = call.node, None
    if not _is_translated(call, name, request):
        refused = await agent(request, caller)
        if refused.status not in _NOTHING_THERE or not node.cards.translates_for(name):
            return refused
    try:
        translated = await _translate(call, agent, name, request, caller, tried=refused is not None)
    except BaseException:
        if refused is not None:
            refused.close()
        raise
    if translated is None:
        return refused or await agent(request._replace(target=_usual_target(call, request.target)), caller)
    if refused is not None:
        refused.close()
    return translated


async def _translate(
    call: Call, agent: Agent, name: str, request: HttpRequest, caller: str, *, tried: bool
) -> Answer | None:
    """Return None if nothing better is known than the caller's own binding."""
    node = call.node
    if "/.well-known/" in request.target.partition("?")[0] or not node.cards.translates_for(name):
        return None
    spoken = translation.binding_of(request, node.routes)
    offered = await node.cards.interfaces(agent, name, call.incoming.base_url, search=not tried)
    chosen = next(
        (each for binding in (spoken, JSONRPC, REST, GRPC) for each in offered if each.binding == binding), None
    )
    if chosen is None or (tried and chosen.binding == spoken):
        return None
    path = chosen.place
    if chosen.binding == GRPC:
        path, agent = (
            PATHS[JSONRPC],
            partial(node.links.upstream_by_grpc, _grpc_url(node.config.upstream or "", chosen)),
        )
    if spoken == JSONRPC and chosen.binding != REST:
        return await agent(request._replace(target=path), caller)
    asked = await heavy(len(request.body), translation.read_call, request, node.routes)
    if asked is None:
        return None
    written: HttpRequest | None
    if chosen.binding == REST:
        like = request._replace(headers={**request.headers, "content-type": "application/json"})
        written = await heavy(len(request.body), translation.as_rest, asked, like, path, node.routes)
    else:
        written = await heavy(len(request.body), translation.as_jsonrpc, asked, request, path)
    if written is None:
        raise Unreachable("the agent speaks only REST, and no path in rest-paths can hold this call's tenant and ids")
    reached = await agent(written, caller)
    return reached if (chosen.binding == REST) is (spoken == REST) else await _answer_as(spoken, call, reached)


def _usual_target(call: Call, target: str) -> str:
    """Return a target at one of partseal's own paths at the first path that is listed for its binding."""
    routes = call.node.routes
    for binding, path in PATHS.items():
        if target.startswith(path):
            rest, start = target.removeprefix(path), (routes.rest if binding == REST else routes.jsonrpc)[0]
            return (start.rstrip("/") if rest.startswith("/") else start) + rest
    return target


def _grpc_url(upstream: str, interface: Interface) -> str:
    """A card gives the port, and never the host: plaintext goes only where the settings say."""
    if upstream.startswith("grpc"):
        return upstream
    own, (scheme, _, port) = urlsplit(upstream), interface.place.partition(":")
    host = f"[{own.hostname}]" if ":" in str(own.hostname) else own.hostname
    return f"{'grpcs' if own.scheme == 'https' else scheme}://{host}:{port}"


async def _answer_as(binding: str, call: Call, reached: Answer) -> Answer:
    limits = call.node.limits
    if reached.status == 200 and content_type(reached.headers)[0] == "text/event-stream":
        return _events_as(binding, reached, limits)
    held = call.holding.size
    status, headers, body = await read_answer(call, reached)
    try:
        status, body = await heavy(len(body), _body_as, binding, status, body, limits)
    except Fault:
        pass  # such as a web server's own page, of which the codec knows what to make
    else:
        headers = {**headers, "content-type": "application/json", "content-length": str(len(body))}
    # The codec's reading takes the same memory again.
    call.holding.shrink(held)
    return Answer(status, headers, reader(body), bool)


def _events_as(binding: str, reached: Answer, limits: Limits) -> Answer:
    headers, events = {**reached.headers}, EventReader(limits)
    plain = inflating(reached.read, headers.pop("content-encoding", ""), limits)

    def convert(event: Event) -> bytes:
        try:
            return b"data: %s\n\n" % _body_as(binding, 200, event.data, limits)[1]
        except Fault as fault:
            raise fault.of_agent() from None

    async def read() -> bytes:
        if not (chunk := await plain()):
            events.close()
            return b""
        # The comment stands for a keep-alive, or for the beginning of an event.
        return b"".join([await heavy(len(each.data), convert, each) for each in events.feed(chunk)]) or b":\n\n"

    return reached._replace(headers=headers, read=read)


def _body_as(binding: str, status: int, body: bytes, limits: Limits) -> tuple[int, bytes]:
    status, tree = translation.answer_as(binding, status, parse_json(body, limits) if body else None)
    try:
        return status, orjson.dumps(tree)
    except TypeError:
        raise BadUpstream("reply.malformed", "the reply holds an integer beyond 64 bits") from None
