"""The way of a WebSocket. Its handshake is judged like any request, and then its frames flow until one side ends."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from partseal.model.errors import BadUpstream, Denied, NotFound
from partseal.node import driver, metrics
from partseal.node.asking import ask_agent
from partseal.node.call import Call
from partseal.node.calls import authenticate, refusal_before_reading
from partseal.node.delivering import destination
from partseal.node.exchange import Agent, Answer, Incoming, Outgoing
from partseal.node.node import Node
from partseal.node.outbound import ServiceBinding
from partseal.node.requests import address, address_to, take_plain
from partseal.node.socket_contexts import SocketContexts
from partseal.node.socket_flows import Flow, Gone, Relay, beside
from partseal.node.work import Work
from partseal.protocols.messages import HttpRequest
from partseal.protocols.service import faults_of_caller
from partseal.protocols.sockets import CUT_OFF, FAILED, GOING_AWAY, OPEN_SOCKET, Closing, Frame, closing_for

_FAREWELL = 3.0  # seconds for a peer to take its last frames
_BROKEN = Closing(FAILED, "partseal: the other side's connection broke")


class Caller(Protocol):
    """The caller's end of a socket. `send` waits while it does not read, and raises OSError once it has left."""

    async def accept(self, subprotocol: str | None) -> None: ...

    async def receive(self) -> Frame | Closing: ...

    async def send(self, frame: Frame) -> None: ...

    async def close(self, closing: Closing) -> None: ...


class _NotOpened(BadUpstream):
    """The service's own status and `Retry-After` go back, so that an SDK raises its usual error. Its body does not."""

    def __init__(self, answer: Answer) -> None:
        super().__init__("upstream.refused", f"the service answered {answer.status} to the WebSocket's handshake")
        wait = answer.headers.get("retry-after", "")
        self.passed = answer.status if 400 <= answer.status < 600 else self.status
        self.headers = {"retry-after": wait} if wait.isascii() and wait.isdecimal() and len(wait) < 8 else {}


async def handle_socket(
    node: Node, incoming: Incoming, caller: Caller, agent: Agent | None = None, *, own: bool = False
) -> Outgoing | None:
    """Serve a socket to its end, or return the answer that refuses it."""
    call = Call(node, incoming)
    try:
        await authenticate(call, own)
        relay, work, reached = await _open(call, agent)
    except Exception as error:
        refused = await call.refuse(error)
        status, headers, body = refusal_before_reading(node, incoming, call.snapshot.peer.name == node.name, refused)
        if isinstance(refused, _NotOpened):
            status, headers = refused.passed, headers | refused.headers
        elif status == 401 and node.authenticator.challenge:
            headers["www-authenticate"] = node.authenticator.challenge
        metrics.count_call(call.leg.operation, status, time.perf_counter() - call.started)
        return Outgoing(status, headers | {"cache-control": "no-store"}, body)
    else:
        call.emit_span()
        metrics.count_call(call.leg.operation, reached.status, time.perf_counter() - call.started)
        await _relay(call, relay, work, caller, reached)
        return None
    finally:
        call.free_stream()


async def _open(call: Call, agent: Agent | None) -> tuple[Relay, Work, Answer]:
    node, incoming = call.node, call.incoming
    name, target, url = address(node, incoming)
    address_to(call, name)
    # A browser sends its user's certificate to any page's socket, and only this header tells which page that is.
    if (origin := incoming.headers.get("origin")) is not None and origin.lower() not in node.config.websocket_origins:
        raise Denied("origin.not-allowed", "a web page may open a WebSocket only if websocket-origins lists it")
    if name != node.name:
        # Only the node's own agent may call its services, since the node adds their keys.
        agent = partial(node.services.ask, name) if call.snapshot.peer.name == node.name else None
    if agent is None or (codec := node.services.codec(name)) is None:
        raise NotFound("route.unknown", "only a service, or the server behind this node, can be reached by WebSocket")
    with faults_of_caller():
        session = codec.open_socket(HttpRequest("GET", target, incoming.headers, b""))
    binding = ServiceBinding(codec, outbound=name != node.name)
    request = await take_plain(call, binding, await binding.resolve(call, session.opening), url)
    message, work = request.labelled.message, Work(call, request.tasks)
    to = destination(call, request, {})
    if message.tool:
        onward = tuple(each.name for each in to.onward)
        call.leg = call.leg.noting(tool=call.snapshot.fit_for_log(message.tool), destinations=onward)
    if call.leg.sender.known or call.snapshot.shadow:
        await work.open(message, begins=True)
    decided = await driver.decide(call, request.labelled, to)
    if decided.denial is None:
        call.hold_stream()
    cleared = await driver.release(call, decided)
    relay = Relay(session, request, binding, SocketContexts(call, request, work))

    async def write() -> HttpRequest:
        await work.read(message, cleared, request.outline.patient)
        await relay.contexts.take(call, cleared, True)
        written = session.write_opening(cleared)._replace(method=OPEN_SOCKET)
        if binding.passes_headers:
            written.headers.update(node.passed_headers(incoming.headers) | {"traceparent": str(work.traceparent)})
        return written

    try:
        reached = await ask_agent(call, agent, write(), cleared.audit_id, urgent=decided.urgent)
        if reached.socket is None:
            reached.close()
            refused = _NotOpened(reached)
            refused.audit_id = cleared.audit_id
            raise refused
    except BaseException:
        work.close()
        raise
    call.judged = tuple
    return relay, work, reached


async def _relay(call: Call, relay: Relay, work: Work, caller: Caller, reached: Answer) -> None:
    service = reached.socket
    assert service is not None

    async def from_service() -> Frame | Closing:
        await reached.read()  # which fails if the frame repeats the service's key
        return service.last

    ended, back = asyncio.Event(), beside(call)
    back.turn_back()
    there, home = Flow(call, relay, service.send, ended.set), Flow(back, relay, caller.send, ended.set)
    tasks: dict[asyncio.Task[Closing | None], Flow] = {}
    closing, farewell, is_clean = Closing(GOING_AWAY), tuple[Frame, ...](), False
    try:
        await caller.accept(relay.session.accepted(reached.headers))
        for flow, receive in ((there, caller.receive), (home, from_service)):
            tasks |= {asyncio.create_task(each): flow for each in (flow.run(receive), flow.inspect_pictures())}
        for task in tasks:
            task.add_done_callback(lambda _: ended.set())
        flow, end = await _first_end(tasks, ended, call.node.config.limits.stream_idle_timeout)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(end, Closing):
            closing, is_clean = (_BROKEN, False) if end.code == CUT_OFF else (end, True)
        else:
            refused = await flow.call.refuse(end)
            closing, farewell = closing_for(refused), (*relay.session.refusal(refused),)
    except OSError:
        pass  # The caller left during the handshake.
    finally:
        for each in (there, home):
            each.close()
        for task in tasks:
            task.cancel()
        work.close(broken=not is_clean)
        # The service is told that the socket ends, and not why: a refusal may be about what it is not to know of.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL):
                for_service = closing if is_clean else Closing(closing.code)
                await asyncio.gather(_part_from(caller, farewell, closing), service.close(for_service))


async def _first_end(
    tasks: dict[asyncio.Task[Closing | None], Flow], ended: asyncio.Event, patience: float
) -> tuple[Flow, Closing | Exception]:
    """Wait for a side to close, or for a refusal."""
    flows = [*dict.fromkeys(tasks.values())]
    while True:
        gone = set()
        for task, flow in tasks.items():
            if flow.watch.refusal is not None:
                return flow, flow.watch.refusal
            if task.done() and isinstance(error := task.exception(), Gone):
                gone.add(flow)
            elif task.done():
                return flow, error if isinstance(error, Exception) else task.result() or _BROKEN
        if len(gone) == len(flows):
            return flows[0], Closing(CUT_OFF)
        if (left := max(each.call.snapshot.now for each in flows) + patience - time.time()) <= 0:
            return flows[0], Closing(GOING_AWAY, "partseal: no frame passed within limits.stream-idle-timeout")
        ended.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(left):
                await ended.wait()


async def _part_from(caller: Caller, farewell: Sequence[Frame], closing: Closing) -> None:
    with suppress(OSError):
        for frame in farewell:
            await caller.send(frame)
        await caller.close(closing)
