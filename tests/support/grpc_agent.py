"""The Python SDK's own agent with any of A2A 1.0's three bindings, and the SDK's own client for each."""

import uuid
from contextlib import asynccontextmanager

import grpc
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.grpc_handler import GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Message, Role, SendMessageRequest, a2a_pb2_grpc
from starlette.applications import Starlette

from partseal.keys.home import Folder
from tests.support.stock_agent import StockAgent

BINDINGS = ("JSONRPC", "HTTP+JSON", "GRPC")


def request(*parts, **fields):
    return SendMessageRequest(message=Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=parts, **fields))


async def send(client, *parts, **fields):
    (answer,) = [each async for each in client.send_message(request(*parts, **fields))]
    return answer.task


@asynccontextmanager
async def grpc_server(servicer, credentials=None, port=0):
    """Yield the port of a gRPC server on loopback."""
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(servicer, server)
    address = f"127.0.0.1:{port}"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(0)


async def stock_agent(net, binding, *, extended=False):
    """Start an agent that has only this binding. Return it, with the URLs of its HTTP server and of its gRPC server."""
    agent, able = StockAgent(), AgentCapabilities(streaming=True, push_notifications=True, extended_agent_card=extended)
    card = AgentCard(name="stock", description="A stock agent.", version="1", capabilities=able)
    handler = DefaultRequestHandler(
        agent,
        InMemoryTaskStore(),
        card,
        push_config_store=InMemoryPushNotificationConfigStore(),
        extended_agent_card=card if extended else None,
    )
    port = await net.keep("agent", grpc_server(GrpcHandler(handler))) if binding == "GRPC" else None
    # The card names hosts that do not exist: only the settings say where the agent is.
    url, routes = {
        "JSONRPC": ("http://inner.invalid/a2a/jsonrpc", create_jsonrpc_routes(handler, "/a2a/jsonrpc")),
        "HTTP+JSON": ("http://inner.invalid/rest", create_rest_routes(handler, path_prefix="/rest")),
        "GRPC": (f"inner.invalid:{port}", []),
    }[binding]
    card.supported_interfaces.append(AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0"))
    http = await net.serve("agent", Starlette(routes=[*create_agent_card_routes(card), *routes]))
    return agent, http, f"grpc://127.0.0.1:{port}"


def channel_to(net, address, name=None, **options):
    """Return a stock channel with the certificate of `name`, or with none."""
    folder = Folder.find(net.home, name or "intake")
    own = (folder.key.read_bytes(), folder.cert.read_bytes()) if name else ()
    settings = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1, "grpc.max_receive_message_length": -1}
    credentials = grpc.ssl_channel_credentials(folder.ca.read_bytes(), *own)
    channel = grpc.aio.secure_channel(address, credentials, [*settings.items()], **options)
    net._stack.push_async_callback(channel.close)
    return channel


async def stock_clients(net, name, url, binding):
    """Return a client that does not stream and one that does, made from the card at `url`."""
    http = net.plain(name)
    card = await A2ACardResolver(http, url).get_agent_card()
    settings = {
        "httpx_client": http,
        "supported_protocol_bindings": [binding],
        "grpc_channel_factory": lambda address: channel_to(net, address, name),
    }
    return [ClientFactory(ClientConfig(streaming=streams, **settings)).create(card) for streams in (False, True)]
