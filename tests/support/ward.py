"""A doctor's agent with its callers, peers, models and tools. A test plays the agent's part, one call at a time."""

import asyncio
import contextvars
import json
import shutil
import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
import pytest_asyncio

from partseal.keys.authority.founding import create_home
from tests.support.network import VERSION, Agent, Network, message, rpc, text
from tests.support.programs import free_port

POLICY = """
version: 1
principals:
  doctor: {role: clinician, clearance: high, certified: hipaa}
  radiologist: {role: clinician, clearance: high, certified: hipaa}
  nurse: {role: clinician, clearance: high, certified: hipaa}
  diarist: {role: clinician, clearance: high, certified: hipaa, remembers: true}
  scribe: {role: transformer, zone: inside, clearance: high, remembers: true}
  archive: {role: clinician, clearance: high, certified: hipaa}
  porter: {role: porter, zone: inside, clearance: low, certified: hipaa, relays: true}
  desk: {role: desk, clearance: low}
  scheduler: {role: desk, clearance: low}
  vendor: {role: vendor, clearance: low}
  router: {zone: inside, certified: hipaa}
  core-gateway: {zone: inside, certified: hipaa}
  ehr: {role: clinician, clearance: high, certified: hipaa}
  mail: {role: clinician, clearance: high, certified: hipaa}
  notes: {role: clinician, clearance: high, certified: hipaa, remembers: true}
  own-model: {role: clinician, clearance: high, certified: hipaa}
  public-model: {role: vendor}
  search: {role: vendor}
  rota-tool: {role: desk, clearance: low}
  deidentifier: {role: transformer, zone: inside, clearance: high, certified: hipaa}
modalities:
  text:
    match: {media: [text/*, application/json]}
    nodes: zone:inside
  picture: {match: {media: image/*}}
  chart:
    match: {from: "id:ehr", tool: "get_*"}
    compliance: hipaa
    purposes: treatment
    readers: role:clinician
  letter:
    match: {media: text/*, from: "id:archive"}
    readers: role:clinician
  referral:
    match: {media: text/*, category: referral}
    readers: role:clinician
  aside-to-one:
    match: {media: text/*, category: private}
    readers: recipient
  guideline:
    match: {media: text/*, category: guideline}
    readers: role:clinician
    derived: none
  rota:
    match: {media: text/*, category: rota}
    readers: role:clinician
    derived: {readers: "role:clinician OR role:desk"}
passes-on:
  mail:
    tools: {send: [to], share: [to]}
    discloses: {share: guideline}
    destinations:
      "*@mercy.example": {role: clinician, clearance: high, certified: hipaa}
transformers:
  deidentifier: {takes: [letter, text], may: deidentify, produces: text/plain}
  scribe: {takes: [referral, text], may: rewrite, produces: text/plain}
releases:
  anonymous:
    from: [letter]
    transformer: deidentifier
    becomes: {confidentiality: low}
  triage:
    from: [chart]
    by: role:clinician
    schema:
      type: object
      properties: {urgent: {type: boolean}, slot: {enum: [am, pm]}}
      required: [urgent, slot]
      additionalProperties: false
    becomes: {confidentiality: low}
    budget: 6
"""
SUMMARY = "a broken wrist"
FLAG = {"urgent": True, "slot": "am"}
DONE, WORKING = "TASK_STATE_COMPLETED", "TASK_STATE_WORKING"
SERVICES = {
    "ehr": "mcp",
    "mail": "mcp",
    "notes": "mcp",
    "search": "mcp",
    "rota-tool": "mcp",
    "own-model": "openai",
    "public-model": "openai",
}
MCP = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-11-25"}

one_loop = pytest.mark.asyncio(loop_scope="module")


class Service(Agent):
    """A tool server, a model and a webhook in one. `calls` holds what it was sent."""

    def usual(self, call):
        if "jsonrpc" in call:
            return {"content": [{"type": "text", "text": "fractured left radius"}]}
        if "input" in call:
            return (
                200,
                {},
                json.dumps({"id": f"resp_{uuid.uuid4().hex}", "object": "response", "output": [_SAID]}).encode(),
            )
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "in short"}}
        return 200, {}, json.dumps({"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice]}).encode()


_SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "in short"}]}


class Played(Agent):
    """Hands each message to the test that waits for it, and keeps tasks for later fetches."""

    def __init__(self):
        super().__init__()
        self.waiting = {}

    def usual(self, call):
        turn = self.waiting.pop(call["params"].get("message", {}).get("messageId"), None)
        return super().usual(call) if turn is None else turn.arrive(call, self.headers[-1])


class Calls:
    """Calls out of an agent through its outbound listener, with these headers."""

    def __init__(self, client, headers=None):
        self.client, self.headers = client, headers or {}

    async def post(self, path, body, headers=()):
        return await self.client.post(f"/to/{path}", json=body, headers=self.headers | dict(headers))

    async def tool(self, server, name, **arguments):
        return await self.post(server, rpc("tools/call", {"name": name, "arguments": arguments}), MCP)

    async def read_chart(self):
        response = await self.tool("ehr", "get_chart")
        assert "fractured" in response.text, response.text

    async def model(self, name, content=None, **more):
        said = [{"role": "user", "content": content or f"{SUMMARY} {uuid.uuid4()}"}]
        return await self.post(f"{name}/chat/completions", {"model": "m", "messages": said, **more})

    async def send(self, name, *parts, metadata=None, **fields):
        return await self.post(
            f"{name}/", message(*parts or [text(SUMMARY)], metadata=metadata or {}, **fields), VERSION
        )

    async def is_free(self):
        """Say whether the public model may have what the agent writes here."""
        response = await self.model("public-model")
        assert response.status_code in (200, 403), response.text
        return response.status_code == 200


class Turn(Calls):
    """One message that the agent has been given and has not yet answered. Its calls pass the trace header on."""

    def __init__(self, agent, client):
        super().__init__(client)
        self.agent, self.arrived, self._results = agent, asyncio.Event(), asyncio.Queue()

    def arrive(self, call, headers):
        self.sent, self.configuration = call["params"]["message"], call["params"].get("configuration")
        self.headers, self.variables = {"traceparent": headers["traceparent"]}, contextvars.copy_context()
        self.task = self.sent.get("taskId") or str(uuid.uuid4())
        self.context = self.agent.tasks.get(self.task, self.sent).get("contextId") or str(uuid.uuid4())
        self.ids = {"taskId": self.task, "contextId": self.context}
        self.arrived.set()
        return self._events() if call["method"] == "SendStreamingMessage" else self._results.get()

    async def _events(self):
        while (result := await self._results.get()) is not None:
            yield result

    def as_task(self, *parts, state=DONE):
        task = self.agent.tasks.setdefault(self.task, {"id": self.task, "contextId": self.context, "history": []})
        task["history"] += [self.sent] * (self.sent not in task["history"])
        task["status"], task["artifacts"] = {"state": state}, [{"artifactId": "a", "parts": [*parts]}] if parts else []
        return task

    def emit(self, *results):
        for each in results:
            self._results.put_nowait(each)

    async def answer(self, *results):
        """Return what the caller gets."""
        self.emit(*results, None)
        return await self.response

    async def reply(self, *parts, state=DONE):
        return await self.answer({"task": self.as_task(*parts, state=state)})


class Ward(Network):
    def __init__(self, home):
        super().__init__(home)
        self.agents, self.services, self.outbound, self._clients, self._turns = {}, {}, {}, {}, []

    async def calling_out(self, name, at=None):
        """Return the settings with which an agent reaches every service, and the peers by way of the router."""
        for each in SERVICES.keys() - self.services.keys():
            await self.serve(each, self.services.setdefault(each, Service()))
        self.outbound[at or name] = f"127.0.0.1:{free_port()}"
        peers = [each for each in ("doctor", "radiologist", "scheduler", "vendor", "porter") if each != name]
        return {
            "outbound_listen": self.outbound[at or name],
            "services": {each: {"url": self.url(each, "http"), "dialect": kind} for each, kind in SERVICES.items()},
            "peers": self.urls("router"),
            "routes": {each: ["router"] for each in peers},
        }

    async def start(self, name, at=None, **settings):
        """Start a gateway. All those of one name share its agent and its state, as workers do."""
        if name not in self.agents:
            await self.serve(f"{name}-agent", self.agents.setdefault(name, Played()))
        upstream = self.url(f"{name}-agent", "http")
        await self.gateway(name, at=at, upstream=upstream, **await self.calling_out(name, at) | settings)

    def calls(self, name="doctor", at=None):
        """Return the agent's calls that have no trace header."""
        if (address := self.outbound[at or name]) not in self._clients:
            token = (self.home / "principals" / name / "agent.token").read_text()
            options = {"headers": {"authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 60}
            self._clients[address] = self._closing(
                httpx.AsyncClient(base_url=f"http://{address}", verify=False, **options)
            )
        return Calls(self._clients[address])

    def client(self, name, at="doctor"):
        if (name, at) not in self._clients:
            self._clients[name, at] = self.plain(name, at)
        return self._clients[name, at]

    async def turn(self, caller="desk", *parts, **options):
        turn = await self.offer(caller, *parts, **options)
        assert turn.arrived.is_set(), turn.response.result().text
        return turn

    async def offer(self, caller, *parts, to="doctor", at=None, headers=None, **fields):
        """Send a message from a plain peer, or another agent's `Calls`. Return once it has arrived or is refused."""
        sent = message(*parts or [text("how is the patient?")], **fields)
        turn = Turn(self.agents[to], self.calls(to, at).client)
        turn.id = sent["params"]["message"]["messageId"]
        self.agents[to].waiting[turn.id] = turn
        if isinstance(caller, Calls):
            turn.response = asyncio.create_task(caller.post(f"{to}/", sent, VERSION))
        else:
            client = self.client(caller, at or to) if isinstance(caller, str) else caller
            turn.response = asyncio.create_task(client.post("/", json=sent, headers=headers))
        arrival = asyncio.create_task(turn.arrived.wait())
        await asyncio.wait([arrival, turn.response], return_when=asyncio.FIRST_COMPLETED)
        arrival.cancel()
        self._turns.append(turn)
        return turn

    async def after_a_chart(self, caller="desk", *parts, **options):
        turn = await self.turn(caller, *parts, **options)
        await turn.read_chart()
        return turn

    async def fetch(self, caller, method, at="doctor", headers=None, **params):
        return await self.client(caller, at).post("/", json=rpc(method, params), headers=headers)

    async def finish_turns(self):
        while self._turns:
            if not (turn := self._turns.pop()).response.done():
                await turn.reply()


@pytest.fixture(scope="session")
def ward_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@asynccontextmanager
async def empty_ward(home, folder):
    ward = Ward(shutil.copytree(home, folder / "home"))
    try:
        yield ward
        await ward.finish_turns()
    finally:
        await ward.close()


@pytest.fixture
async def own_ward(ward_home, tmp_path):
    """A ward with nothing running, for a test that needs the doctor's edge to itself."""
    async with empty_ward(ward_home, tmp_path) as ward:
        yield ward


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_ward(ward_home, tmp_path_factory):
    async with empty_ward(ward_home, tmp_path_factory.mktemp("shared")) as ward:
        ward.webhook = Service()
        url = await ward.serve("webhook", ward.webhook)
        await ward.start("doctor", webhook_hosts=[url.removeprefix("http://")], caller_contexts=True)
        for name in ("radiologist", "scheduler", "vendor", "porter"):
            await ward.start(name)
        await ward.gateway("router", "doctor", "radiologist", "scheduler", "vendor", "porter")
        yield ward


@pytest_asyncio.fixture(loop_scope="module")
async def ward(shared_ward):
    """The whole ward, which a module's tests share. Each has contexts of its own."""
    yield shared_ward
    await shared_ward.finish_turns()
