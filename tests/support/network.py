"""A network of real nodes in the test's own event loop: real TLS on loopback, real keys, logs and policy engine."""

import base64
import inspect
import json
import shutil
import socket
import ssl
import uuid
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import pydicom
import pytest

from partseal import PartsealTransport
from partseal.adapters.gateway import Gateway
from partseal.adapters.server import lifespan
from partseal.adapters.server.listener import Listener
from partseal.audit.query import entries_of
from partseal.identity import tls
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder, policies_in_force
from partseal.model.errors import InputError
from partseal.policy.in_force import PolicyFiles
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply
from partseal.settings.config import Limits, load_config
from tests.support.policies import HOSPITAL

SCAN = (Path(pydicom.__file__).parent / "data" / "test_files" / "CT_small.dcm").read_bytes()
SEALED = "application/vnd.partseal.sealed"
TREATMENT = {"purpose_of_use": "treatment"}
VERSION = {"a2a-version": "1.0"}


def text(content, **metadata):
    return {"text": content, **({"metadata": metadata} if metadata else {})}


def raw(content, media_type=None, **metadata):
    part = {"raw": base64.b64encode(content).decode()}
    return part | ({"mediaType": media_type} if media_type else {}) | ({"metadata": metadata} if metadata else {})


def content_of(part):
    return base64.b64decode(part["raw"])


def scan():
    return raw(SCAN, "application/dicom")


def bill(content="Invoice 1042: 380.00"):
    return text(content, content_category="financial")


def rpc(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(*parts, metadata=TREATMENT, method="SendMessage", configuration=None, **fields):
    sent = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [*parts], "metadata": metadata, **fields}
    return rpc(method, {"message": sent, **({"configuration": configuration} if configuration else {})})


def refusal(response):
    """Return the status and the first rule of a refusal."""
    refused = read_refusal(HttpReply(response.status_code, dict(response.headers), response.content))
    assert refused is not None, response.text
    return response.status_code, refused.rule


def task_of(response):
    assert response.status_code == 200 and "result" in response.json(), response.text
    return response.json()["result"].get("task") or response.json()["result"]


def answer_of(response):
    return task_of(response)["artifacts"][0]["parts"]


def events_of(response):
    return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]


def withheld(part):
    return part.get("metadata", {}).get("partseal", {}).get("withheld")


class Agent:
    """A small A2A 1.0 agent that keeps what it is sent, and like the SDK's returns each message in its history.

    `answer(message)` gives the artifact's parts. For a stream, `chunks` lists the parts of each artifact update.
    `script(body)` takes over altogether: it gives a result, a stream of them, or (status, headers, bytes).
    """

    def __init__(self):
        self.calls, self.headers, self.tasks = [], [], {}
        self.answer = lambda message: [text("noted")]
        self.chunks = None
        self.script = None
        self.card = {"name": "agent", "supportedInterfaces": [{"url": "http://inner/", "protocolBinding": "JSONRPC"}]}

    @property
    def messages(self):
        return [call["params"]["message"] for call in self.calls if "message" in call.get("params", {})]

    @property
    def parts(self):
        return self.messages[-1]["parts"]

    async def __call__(self, scope, receive, send):
        body, more = b"", True
        while more:
            event = await receive()
            body, more = body + event.get("body", b""), event.get("more_body")
        self.headers.append({name.decode(): value.decode() for name, value in scope["headers"]})
        if scope["method"] != "POST":
            return await _respond(send, 200, {}, json.dumps(self.card).encode())
        self.calls.append(call := json.loads(body))
        result = (self.script or self.usual)(call)
        result = await result if inspect.isawaitable(result) else result
        if isinstance(result, tuple):
            return await _respond(send, *result)
        if isinstance(result, dict):
            return await _respond(send, 200, {}, _result(call, result))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        async for each in result if inspect.isasyncgen(result) else _each(result):
            await send({"type": "http.response.body", "body": b"data: %s\n\n" % _result(call, each), "more_body": True})
        return await send({"type": "http.response.body"})

    def usual(self, call):
        method, params = call["method"], call["params"]
        if method == "ListTasks":
            return {"tasks": [*self.tasks.values()], "totalSize": len(self.tasks)}
        if method in ("GetTask", "CancelTask"):
            return self.tasks[params["id"]]
        if "message" not in params:
            return params
        sent = params["message"]
        ids = {"id": sent.get("taskId", str(uuid.uuid4())), "contextId": sent.get("contextId", str(uuid.uuid4()))}
        task = self.tasks.setdefault(ids["id"], {**ids, "history": []})
        chunks = self.chunks or [self.answer(sent)]
        task["history"].append(sent)
        task["status"] = {"state": "TASK_STATE_COMPLETED"}
        task["artifacts"] = [{"artifactId": "a", "parts": [part for chunk in chunks for part in chunk]}]
        if method == "SendMessage":
            return {"task": task}
        return [
            {"task": {**ids, "status": {"state": "TASK_STATE_SUBMITTED"}, "history": [sent]}},
            *(artifact_update(task, chunk, append=bool(number)) for number, chunk in enumerate(chunks)),
            status_update(task),
        ]


def artifact_update(task, parts, **flags):
    artifact = {"artifactId": "a", "parts": parts}
    return {"artifactUpdate": {"taskId": task["id"], "contextId": task["contextId"], "artifact": artifact, **flags}}


def status_update(task, state="TASK_STATE_COMPLETED"):
    return {"statusUpdate": {"taskId": task["id"], "contextId": task["contextId"], "status": {"state": state}}}


class Network:
    def __init__(self, home):
        self.home = home
        self.gateways, self.listeners = {}, {}
        self.seen = {}  # by node: the bodies of the requests that it was sent
        self._sockets, self._stops = {}, {}
        self._stack = AsyncExitStack()

    def url(self, name, scheme="https"):
        """Return where `name` listens, or will. Until then, and once it is stopped, connections are refused."""
        if name not in self._sockets:
            self._sockets[name] = _bound(0)
        return f"{scheme}://127.0.0.1:{self._sockets[name].getsockname()[1]}"

    def urls(self, *names):
        return {name: self.url(name) for name in names}

    def node(self, name):
        return self.gateways[name].node

    async def serve(self, name, app, context=None, kind=Listener):
        """Serve any ASGI app, and return its URL."""
        url = self.url(name, "https" if context else "http")
        listener = self.listeners[name] = kind(app, Limits(), context, {})
        await listener.start(_bound(self._sockets[name].getsockname()[1]))
        self._stops.setdefault(name, AsyncExitStack()).push_async_callback(listener.drain, 0)
        return url

    async def keep(self, name, running):
        """Enter an async context manager, and leave it when `name` is stopped."""
        return await self._stops.setdefault(name, AsyncExitStack()).enter_async_context(running)

    async def edge(self, name, agent=None, **settings):
        """Start an agent behind its gateway, and return the agent."""
        agent = agent or Agent()
        await self.gateway(name, upstream=await self.serve(f"{name}-agent", agent), **settings)
        return agent

    async def gateway(self, name, *peers, wrap=lambda app: app, at=None, **settings):
        """Start a gateway. `wrap` may put something in front of it, such as a dishonest node's own doings."""
        config = load_config(home=self.home, name=name, **{"peers": self.urls(*peers), **settings})
        gateway = self.gateways[at or name] = Gateway(config)
        await self._stops.setdefault(at or name, AsyncExitStack()).enter_async_context(lifespan.running(gateway))
        await self.serve(at or name, wrap(self._tapped(name, gateway)), self.server_tls(name))

    async def stop(self, name):
        await self._stops.pop(name).aclose()

    def server_tls(self, name):
        return tls.server_context(load_config(home=self.home, name=name), Folder.find(self.home, name))

    def client_tls(self, name):
        folder = Folder.find(self.home, name)
        context = ssl.create_default_context(cafile=folder.ca)
        context.load_cert_chain(folder.cert, folder.key)
        return context

    def plain(self, name, at=""):
        """Return a stock client with the certificate of `name`, for the node `at`."""
        options = {"base_url": at and self.url(at), "verify": self.client_tls(name), "trust_env": False}
        return self._closing(httpx.AsyncClient(headers=VERSION, timeout=120, **options))

    def sealing(self, name, to, *via, **settings):
        """Return a client with partseal's transport, for the agent `to`."""
        if "network" not in settings:
            settings = {"peers": self.urls((*via, to)[0]), "routes": {to: [*via]}, **settings}
        transport = PartsealTransport(home=self.home, name=name, **settings)
        return self._closing(httpx.AsyncClient(transport=transport, base_url=f"partseal://{to}", headers=VERSION))

    async def entries(self, name, event="decision"):
        if name in self.gateways and (node := self.node(name)) is not None:
            # Outcomes of deliveries ride with the next commit.
            await node.audit.record(node._policy_entry("test"))
        found = entries_of(Folder.find(self.home, name).audit_db, name)
        return [entry for entry in found if entry["event"] == event]

    async def close(self):
        await self._stack.aclose()
        for name in [*self._stops][::-1]:
            await self.stop(name)
        for each in self._sockets.values():
            each.close()

    def _closing(self, client):
        self._stack.push_async_callback(client.aclose)
        return client

    def _tapped(self, name, app):
        seen = self.seen.setdefault(name, [])

        async def tapped(scope, receive, send):
            body = bytearray()
            if scope.get("method") == "POST":
                seen.append(body)

            async def receiving():
                body.extend((event := await receive()).get("body", b""))
                return event

            await app(scope, receiving, send)

        return tapped


@pytest.fixture(scope="session")
def hospital_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("hospital") / "home"
    create_home(home, HOSPITAL)
    return home


@pytest.fixture
async def net(hospital_home, tmp_path):
    """An empty network under `hospital.yaml`. Edit `net.home / "policy.yaml"` before starting nodes."""
    network = Network(shutil.copytree(hospital_home, tmp_path / "home"))
    yield network
    await network.close()


@pytest.fixture(params=["plain", "sealed"])
def connect(net, request):
    """Start an agent, and return it with a client that is a plain peer, or comes sealed through a routing node."""

    async def start(sender, name, **settings):
        agent = await net.edge(name, **settings)
        if request.param == "plain":
            return agent, net.plain(sender, name)
        await net.gateway("core-gateway", name)
        return agent, net.sealing(sender, name, "core-gateway")

    return start


def edit_policy(net, old="", new="", *, add=""):
    path = net.home / "policy.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1) + add)
    with suppress(InputError):  # some tests break it on purpose
        policies_in_force(net.home)[0].apply(PolicyFiles.read(path))


def _bound(port):
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1", port))
    return bound


def _result(call, result):
    return json.dumps({"jsonrpc": "2.0", "id": call.get("id"), "result": result}).encode()


async def _each(items):
    for item in items:
        yield item


async def _respond(send, status, headers, body):
    headers = [
        (name.encode(), value.encode()) for name, value in {"content-type": "application/json", **headers}.items()
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
