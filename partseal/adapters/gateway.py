"""The gateway: the edge of an agent that runs elsewhere, or a routing node. It is an ASGI app."""

from functools import partial

from partseal.adapters.asgi import Receive, Scope, Send, serve_socket
from partseal.adapters.edge import serve_call, start_edge
from partseal.model.errors import PartsealError
from partseal.node.exchange import Agent, Answer, Unreachable
from partseal.node.node import Node
from partseal.node.sockets import handle_socket
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import SERVICE_DIALECTS, Config


class Gateway:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._agent: Agent | None = self._upstream if config.upstream else None
        self.node: Node | None = None
        self.takes_sockets = bool(config.services) or config.upstream_dialect in SERVICE_DIALECTS

    def ready(self) -> bool:
        return self.node is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and self.node is not None:
            handle = partial(handle_socket, self.node, agent=self._agent)
            return await serve_socket(handle, scope, receive, send, self._config.public_url)
        if scope["type"] != "lifespan":
            return await serve_call(self.node, self._agent, scope, receive, send)
        await receive()
        try:
            self.node = node = await start_edge(self._config, self._agent, scope)
        except PartsealError as error:
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            self.node = None
            await node.close()
        return await send({"type": "lifespan.shutdown.complete"})

    async def _upstream(self, request: HttpRequest, caller: str) -> Answer:
        if self.node is None:
            raise Unreachable("this node is stopping")
        return await self.node.links.upstream(request, caller)
