"""What the adapters that stand in front of an agent have in common: starting the node, and answering over ASGI."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from partseal.adapters import asgi
from partseal.adapters.asgi import Receive, Scope, Send
from partseal.adapters.outbound import Outbound
from partseal.adapters.server.lifespan import HOSTING, Hosting
from partseal.adapters.server.listener import Listener
from partseal.keys.keyfiles import locked, write_file
from partseal.model.errors import InputError, MissingExtra
from partseal.node.a2a.notifications import Notifications
from partseal.node.calls import handle
from partseal.node.exchange import Agent, Incoming, Outgoing
from partseal.node.node import Node, log
from partseal.settings.config import Config
from partseal.settings.values import split_address

_LOOPBACK = "127.0.0.1"


async def start_edge(config: Config, agent: Agent | None, scope: Scope) -> Node:
    """Start a node. If it has an agent, relay that agent's push notifications and keep it in the registry."""
    node, hosting = await Node.start(config), scope.get(HOSTING)
    shared = max(config.workers, hosting.workers if hosting else 1) > 1
    try:
        if config.grpc_listen:
            await _listen_for_grpc(node, agent, _bind("grpc-listen", config.grpc_listen, shared), hosting)
        if agent is not None and config.webhook_hosts:
            address = config.push_listen
            bound = _bind("push-listen", address, shared) if address else _bind_as_before(node, shared)
            await _listen(node, bound, Notifications(node).handle, hosting)
            host, port = split_address(address) if address else bound.getsockname()
            node.push_url = config.push_url or f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if config.outbound_listen:
            bound = _bind("outbound-listen", config.outbound_listen, shared)
            outbound = Outbound(node)
            await _listen(node, bound, outbound.handle, hosting, outbound)
        if agent is not None and config.registry:

            async def register() -> None:
                await node.directory.register(agent)

            node.every_second(register)
    except BaseException:
        await node.close()
        raise
    return node


async def serve_call(node: Node | None, agent: Agent | None, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return await asgi.refuse_other(scope, receive, send)
    if node is None:
        return await asgi.respond(asgi.not_ready(asgi.incoming_of(scope, receive, None)), receive, send, 0)
    outgoing = await handle(node, asgi.incoming_of(scope, receive, node.config.public_url), agent)
    return await asgi.respond(outgoing, receive, send, node.config.limits.stream_idle_timeout)


async def _listen(
    node: Node,
    bound: socket.socket,
    answer: Callable[[Incoming], Awaitable[Outgoing]],
    hosting: Hosting | None,
    sockets: Outbound | None = None,
) -> None:
    """Take plain HTTP from the node's own agent until the node closes."""
    config = node.config

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and sockets:
            return await asgi.serve_socket(sockets.handle_socket, scope, receive, send, None)
        if scope["type"] != "http":
            return await asgi.refuse_other(scope, receive, send)
        outgoing = await answer(asgi.incoming_of(scope, receive, None))
        return await asgi.respond(outgoing, receive, send, config.limits.stream_idle_timeout)

    node.resources.enter_context(bound)
    listener = Listener(app, config.limits, None, {})
    if sockets:
        listener.takes_sockets, listener.tls_if_asked = True, sockets.tls_context
    await listener.start(bound)
    node.resources.push_async_callback(listener.drain, 0 if hosting else config.limits.drain_timeout)
    if hosting:
        hosting.listeners.append(listener)

    async def close_idle_connections() -> None:
        listener.tick()

    node.every_second(close_idle_connections)


async def _listen_for_grpc(node: Node, agent: Agent | None, bound: socket.socket, hosting: Hosting | None) -> None:
    node.resources.enter_context(bound)
    try:
        from partseal.adapters.grpc.listener import A2AListener
    except ImportError:
        raise MissingExtra("grpc-listen", "grpc") from None
    await A2AListener(node, agent).serve(bound, hosting)


def _bind(setting: str, address: str, shared: bool) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, reuse_port=shared)
    except OSError as error:
        raise InputError(f"{setting} {address}: {error.strerror}") from None


def _bind_as_before(node: Node, shared: bool) -> socket.socket:
    """Listen on the last run's port, since the agent keeps posting to the addresses that it was given then."""
    record, bound = node.folder.path / "push.port", None
    # A read-only folder keeps nothing.
    with suppress(OSError), locked(record.with_name(".push.lock")):
        if record.exists():
            try:
                return socket.create_server((_LOOPBACK, int(record.read_text())), reuse_port=shared)
            except (OSError, ValueError, OverflowError):
                log.warning("earlier webhooks get no notifications: their port is not free", remedy="set push-listen")
        bound = socket.create_server((_LOOPBACK, 0), reuse_port=shared)
        write_file(record, b"%d\n" % bound.getsockname()[1])
    return bound or socket.create_server((_LOOPBACK, 0))
