"""Each framework runs in one process for all of a module's tests. The nodes are new for each test."""

import base64
import os
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import pytest

from partseal.keys.home import Folder
from tests.support.programs import ROOT, free_port, missing, serving

PYTHON = ROOT / ".venv-frameworks" / "bin" / "python"
ROUTER = "core-gateway"


class Framework(NamedTuple):
    url: str

    async def call(self, method, path, body=None):
        async with httpx.AsyncClient(timeout=240, trust_env=False) as http:
            return (await http.request(method, self.url + path, json=body)).raise_for_status().json()


class Served(NamedTuple):
    framework: Framework
    port: int

    async def prompts(self):
        """Return every part that the agent's model has been given."""
        return await self.framework.call("GET", f"/prompts/{self.port}")


class Hospital:
    """Agents behind their own edges, and one tapped routing node between all of them."""

    NAMES = ("intake", "physician", "radiologist")

    def __init__(self, net):
        self.net = net
        self.tapped = []  # the head and the body of each request to the routing node, and of each reply

    async def serve(self, framework, name, consults=None, **script):
        if consults:
            script["consults"] = self._peer(name, consults)
        port = await framework.call("POST", "/serve", script)
        await self._edge(name, upstream=f"http://127.0.0.1:{port}")
        return Served(framework, port)

    async def ask(self, framework, to, *parts, sender="intake", **options):
        """Return the answer's `parts`, any `error`, and all the `events` that the calling framework saw."""
        await self._edge(sender)
        return await framework.call("POST", "/ask", {"peer": self._peer(sender, to), "parts": parts, **options})

    async def rpc(self, to, method, params):
        """Call as intake in A2A 0.3, without a framework that would hide some of the reply."""
        await self._edge("intake")
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.net.plain("intake", "intake").post(f"/to/{to}/", json=body, headers={"a2a-version": "0.3"})

    def overheard(self, *secrets):
        """Return those that crossed the routing node as they are or in base64, at any alignment."""
        assert self.tapped, "nothing crossed the routing node"
        return [each for each in secrets if any(holds(seen, each) for seen in self.tapped)]

    def _peer(self, sender, to):
        return {"url": f"{self.net.url(sender)}/to/{to}/", "folder": str(Folder.find(self.net.home, sender).ca.parent)}

    async def _edge(self, name, **settings):
        if ROUTER not in self.net.gateways:
            await self.net.gateway(ROUTER, *self.NAMES, wrap=self._tap)
        if name not in self.net.gateways:
            routes = {other: [ROUTER] for other in self.NAMES if other != name}
            await self.net.gateway(name, ROUTER, routes=routes, **settings)

    def _tap(self, app):
        async def tapped(scope, receive, send):
            self.tapped += (request := bytearray(repr(scope).encode())), (reply := bytearray())

            async def receiving():
                request.extend((event := await receive()).get("body", b""))
                return event

            async def sending(event):
                reply.extend(event.get("body", repr(event).encode()))
                await send(event)

            await app(scope, receiving, sending)

        return tapped


def holds(seen, secret):
    secret = secret.encode() if isinstance(secret, str) else secret
    tails = [secret[start:] for start in range(3)] if len(secret) > 8 else []
    encoded = [encode(tail)[:-4] for tail in tails for encode in (base64.b64encode, base64.urlsafe_b64encode)]
    return any(form in seen for form in (secret, *encoded))


@contextmanager
def running(script, *arguments, port):
    if not PYTHON.exists():
        missing("the agent frameworks (run `make frameworks`)")
    # With none of the user's variables, no framework finds a key, a proxy or a telemetry endpoint.
    variables = {"PATH": os.defpath, "OTEL_SDK_DISABLED": "true", "PYTHONWARNINGS": "ignore"}
    command = [PYTHON, "-m", f"tests.integration.frameworks.{script}", *arguments]
    with serving(command, port, cwd=ROOT, env=variables) as process:
        yield
        process.kill()  # its servers would otherwise stop one after another


@contextmanager
def hosting(module):
    port = free_port()
    with running("host", module, port, port=port):
        yield Framework(f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def adk():
    with hosting("adk_agents") as framework:
        yield framework


@pytest.fixture(scope="module")
def strands():
    with hosting("strands_agents") as framework:
        yield framework


@pytest.fixture
def hospital(net):
    return Hospital(net)
