"""An agent's edge with services that keep what they are sent."""

import inspect
import shutil
from types import SimpleNamespace

import httpx
import pytest

from partseal.keys.authority.founding import create_home
from tests.support.network import Network
from tests.support.programs import free_port

POLICY = """
version: 1
denied-parts: refuse
principals:
  agent: {org: mercy, clearance: high}
  peer: {org: mercy, clearance: high}
  api: {org: mercy, clearance: high}
  vendor: {org: vendor, clearance: low}
  vendor-2: {org: vendor, clearance: low}
modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low
    filter: {action: redact, detectors: us-ssn}
  chart:
    match: {tool: "GET /charts/*"}
    readers: id:peer OR id:api
  inbox:
    match: {tool: GET /items/all}
    readers: org:mercy
  scan:
    match: {media: application/dicom}
    cache: no-cache
    readers: org:mercy
passes-on:
  api:
    tools: {POST /mail: to, "PUT /users/{to}/note": to}
    destinations: {"*@mercy.example": {org: mercy, clearance: high}}
"""
SSN, KEY = "536-90-4399", "sk-the/real-key-0123456789"
ROUTES = ["POST /send", "POST /mail", "GET /items/*", "GET /items/all", "GET /charts/*", "PUT /users/{to}/note"]


class Server:
    """`reply` is a status, headers and the body's pieces, or a function that gives them."""

    def __init__(self):
        self.calls, self.reply = [], (200, {"content-type": "application/json"}, b"{}")

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        body, more = b"", True
        while more:
            event = await receive()
            body, more = body + event.get("body", b""), event.get("more_body")
        target = scope["raw_path"].decode() + (f"?{query.decode()}" if (query := scope["query_string"]) else "")
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        self.calls.append(SimpleNamespace(method=scope["method"], target=target, headers=headers, body=body))
        status, headers, *pieces = await self.reply() if inspect.iscoroutinefunction(self.reply) else self.reply
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": raw})
        for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


@pytest.fixture(scope="session")
def outbound_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outbound")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(outbound_home, tmp_path):
    network = Network(shutil.copytree(outbound_home, tmp_path / "home"))
    (network.home / "real.key").write_text(KEY + "\n")
    yield network
    await network.close()


def token_of(net):
    return (net.home / "principals" / "agent" / "agent.token").read_text()


async def service(net, name, server, dialect="http", context=None, **more):
    routes = {"routes": ROUTES} if dialect == "http" else {}
    url = await net.serve(name, server, context)
    return {"url": url, "dialect": dialect, "key-file": str(net.home / "real.key"), **routes, **more}


async def start_edge(net, services, *peers, **settings):
    """Start the agent's gateway, and return a client that has its token."""
    address = f"127.0.0.1:{free_port()}"
    await net.gateway("agent", *peers, outbound_listen=address, services=services, **settings)
    return await client_for(net, address)


async def client_for(net, address):
    headers = {"authorization": f"Bearer {token_of(net)}"}
    client = httpx.AsyncClient(base_url=f"http://{address}", headers=headers, trust_env=False, timeout=60)
    return await net.keep("client", client)


async def start_api(net, name="api", dialect="http", **more):
    server = Server()
    return server, await start_edge(net, {name: await service(net, name, server, dialect, **more)})


def rule_of(response):
    return response.status_code, response.json()["error"]["code"]
