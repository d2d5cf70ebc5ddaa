"""The listener at `grpc-listen`: HTTP/2 in the place of HTTP/1.1, with the same TLS, limits, renewal and drain."""

import asyncio
import socket
import ssl
from functools import partial

from partseal.adapters.grpc.call import serve
from partseal.adapters.grpc.connection import Connection
from partseal.adapters.server.lifespan import Hosting
from partseal.adapters.server.listener import Listener
from partseal.identity import tls
from partseal.node.exchange import Agent
from partseal.node.node import Node


class A2AListener(Listener):
    context: ssl.SSLContext

    def __init__(self, node: Node, agent: Agent | None) -> None:
        self._node, self._serve = node, partial(serve, node, agent)
        self._stamp = tls.stamp(node.config, node.folder)
        super().__init__(self._serve, node.config.limits, self._new_context(), {})

    async def serve(self, bound: socket.socket, hosting: Hosting | None) -> None:
        """Take calls until the node closes."""
        await self.start(bound)
        self._node.resources.push_async_callback(self.drain, 0 if hosting else self._limits.drain_timeout)
        self._node.every_second(self._keep_current)
        if hosting:
            hosting.listeners.append(self)

    async def _keep_current(self) -> None:
        """Close idle connections, and take up a renewed certificate. If that raises, the one in use stays."""
        self.tick()
        if (stamp := tls.stamp(self._node.config, self._node.folder)) != self._stamp:
            context = self._new_context()
            if set(self.context.get_ca_certs(True)) - set(context.get_ca_certs(True)):
                self.end_connections()  # any of them may rest on the CA that was withdrawn
            self.context, self._stamp = context, stamp

    def _new_context(self) -> ssl.SSLContext:
        context = tls.server_context(self._node.config, self._node.folder)
        context.set_alpn_protocols(["h2"])
        return context

    def _connection(self, transport: asyncio.Transport) -> asyncio.Protocol:
        return Connection(self._serve, self._limits, self._state, transport, self._owners)
