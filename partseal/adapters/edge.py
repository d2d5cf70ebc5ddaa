"""What the adapters that stand in front of an agent have in common: starting the node, and answering over ASGI."""

import socket
from collections.abc import Awaitable, Callable

from partseal.adapters import asgi
from partseal.adapters.asgi import Receive, Scope, Send
from partseal.adapters.outbound import Outbound
from partseal.adapters.server.lifespan import HOSTING, Hosting
from partseal.adapters.server.listener import Listener
from partseal.model.errors import InputError
from partseal.node.a2a.notifications import Notifications
from partseal.node.calls import handle
from partseal.node.exchange import Agent, Incoming, Outgoing
from partseal.node.node import Node
from partseal.settings.config import Config
from partseal.settings.values import split_address


async def start_edge(config: Config, agent: Agent | None, scope: Scope) -> Node:
    """Start a node. If it has an agent, relay that agent's push notifications and keep it in the registry."""
    node, hosting = await Node.start(config), scope.get(HOSTING)
    try:
        if agent is not None and config.webhook_hosts:
            address = config.push_listen or "127.0.0.1:0"
            url = await _listen(node, "push-listen", address, Notifications(node).handle, hosting)
            node.push_url = config.push_url or url
        if config.outbound_listen:
            await _listen(node, "outbound-listen", config.outbound_listen, Outbound(node).handle, hosting)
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
    node: Node, setting: str, address: str, answer: Callable[[Incoming], Awaitable[Outgoing]], hosting: Hosting | None
) -> str:
    """Take plain HTTP from the node's own agent until the node closes, and return the URL."""
    config = node.config

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await asgi.refuse_other(scope, receive, send)
        outgoing = await answer(asgi.incoming_of(scope, receive, None))
        return await asgi.respond(outgoing, receive, send, config.limits.stream_idle_timeout)

    host, port = ("127.0.0.1", 0) if address == "127.0.0.1:0" else split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    workers = config.workers if hosting is None else max(config.workers, hosting.workers)
    try:
        bound = socket.create_server((host, port), family=family, reuse_port=workers > 1)
    except OSError as error:
        raise InputError(f"{setting} {address}: {error.strerror}") from None
    node.resources.enter_context(bound)
    listener = Listener(app, config.limits, None, {})
    await listener.start(bound)
    node.resources.push_async_callback(listener.drain, 0 if hosting else config.limits.drain_timeout)
    if hosting:
        hosting.listeners.append(listener)

    async def close_idle_connections() -> None:
        listener.tick()

    node.every_second(close_idle_connections)
    return f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
