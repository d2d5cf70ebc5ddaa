"""What the adapters that stand in front of an agent have in common: starting the node, and answering over ASGI."""

import socket

from partseal.adapters import asgi
from partseal.adapters.asgi import Receive, Scope, Send
from partseal.adapters.server.listener import Listener
from partseal.model.errors import InputError
from partseal.node.a2a.notifications import Notifications
from partseal.node.calls import handle
from partseal.node.exchange import Agent
from partseal.node.node import Node
from partseal.settings.config import Config
from partseal.settings.values import split_address


async def start_edge(config: Config, agent: Agent | None) -> Node:
    """Start a node. If it has an agent, relay that agent's push notifications and keep it in the registry."""
    node = await Node.start(config)
    try:
        if agent is not None and config.webhook_hosts:
            await _listen_for_notifications(node)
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


async def _listen_for_notifications(node: Node) -> None:
    config, notifications = node.config, Notifications(node)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await asgi.refuse_other(scope, receive, send)
        outgoing = await notifications.handle(asgi.incoming_of(scope, receive, None))
        return await asgi.respond(outgoing, receive, send, 0)

    host, port = split_address(config.push_listen) if config.push_listen else ("127.0.0.1", 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family, reuse_port=config.workers > 1)
    except OSError as error:
        raise InputError(f"push-listen {config.push_listen}: {error.strerror}") from None
    node.resources.enter_context(bound)
    listener = Listener(app, config.limits, None, {})
    await listener.start(bound)
    node.resources.push_async_callback(listener.drain, 0)

    async def close_idle_connections() -> None:
        listener.tick()

    node.every_second(close_idle_connections)
    spelt = f"[{host}]" if ":" in host else host
    node.push_url = config.push_url or f"http://{spelt}:{bound.getsockname()[1]}"
