"""A patient's report, held against what the agents, models, tools and webhooks really received."""

import asyncio
import json
import random
import re
import time
import uuid
from collections import Counter

import httpx
import pytest

from partseal.audit import outcomes
from partseal.audit.disclosures import PatientReport
from partseal.audit.journey import trace
from partseal.audit.query import Filter, Logs
from partseal.cli.audit_options import Where
from partseal.core import clearing
from partseal.identity.authenticator import Caller
from partseal.model.errors import Denied
from partseal.model.principal import Delegation
from tests.support.network import Agent, message, refusal, rpc, scan, status_update, task_of, text
from tests.support.ward import Service, own_ward, ward_home  # noqa: F401

PATIENTS = [f"patient-{letter}" for letter in "abcd"]


def about(patient):
    return {"purpose_of_use": "treatment", "patient_id": patient}


def marks(content):
    """Each patient's data holds a mark, which every agent, model and tool copies into all that it writes."""
    return {*re.findall(r"<(patient-\w)>", content if isinstance(content, str) else json.dumps(content))}


def marked(patients, note=""):
    return f"{note} {uuid.uuid4().hex[:6]}x " + " ".join(f"<{each}>" for each in sorted(patients))


def echo_marks(call):
    if "jsonrpc" in call:
        return {"content": [{"type": "text", "text": marked(marks(call))}]}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": marked(marks(call))}}
    return 200, {}, json.dumps({"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice]}).encode()


async def logs_of(net):
    for name in net.gateways:
        await net.entries(name)
    return Logs(Where(net.home).sources(), tolerant=True)


async def accesses(net, patient, *fates):
    with await logs_of(net) as logs:
        return [*PatientReport(logs, Filter(patient=patient)).accesses(*fates)]


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


@pytest.fixture
def faulty_parts(monkeypatch):
    """A part that says so is refused, or withheld, only once it is open."""

    def inspect(decided, each, part):
        item, denial = yield from real(decided, each, part)
        if b"refuse once open" in part.as_bytes():
            return item, Denied("label.lowered")
        return item, Denied("content.blocked") if b"withhold once open" in part.as_bytes() else denial

    real = clearing._inspect
    monkeypatch.setattr(clearing, "_inspect", inspect)


class Traffic:
    """Random calls to the doctor, who calls on others. `got` counts what callers read in their replies."""

    def __init__(self, ward, chance):
        self.ward, self.chance, self.got = ward, chance, Counter()
        self.sessions = {"nurse": {}, "archive": {}}  # by caller and context: the patients that the doctor knows there
        self.ids = {"nurse": set(), "archive": set()}
        self.clients = {"nurse": ward.sealing("nurse", "doctor", "router"), "archive": ward.plain("archive", "doctor")}

    def read(self, reader, response):
        if response.status_code == 200:
            self.got.update((patient, reader) for patient in marks(response.text))

    async def visit(self):
        chance, ward = self.chance, self.ward
        caller, other = chance.sample(sorted(self.clients), 2)
        patient, sessions = chance.choice(PATIENTS), self.sessions[caller]
        # Callers choose their ids, so another caller's may well come again, for another patient.
        fields = {"messageId": chance.choice([*sorted(self.ids[other] - self.ids[caller]), f"m{chance.random()}x"])}
        self.ids[caller].add(fields["messageId"])
        if sessions and chance.random() < 0.4:
            fields["contextId"] = chance.choice([*sessions])
        if hooked := caller == "archive" and chance.random() < 0.5:
            fields["configuration"] = {"taskPushNotificationConfig": {"url": ward.url("webhook", "http")}}
        note = chance.choices(["", "refuse once open"], [5, 1])[0]
        part = text(marked([patient], note), **chance.choice([{}, {"content_category": "referral"}]))
        turn = await ward.offer(self.clients[caller], part, metadata=about(patient), **fields)
        if not turn.arrived.is_set():
            return
        known = sessions[turn.context] = sessions.get(turn.context, set()) | {patient}
        for _ in range(chance.randrange(4)):
            self.read("doctor", await self.call_out(turn, known))
        self.read(caller, await turn.reply(text(marked(known, chance.choices(["", "refuse once open"], [5, 1])[0]))))
        if chance.random() < 0.3:
            self.read(caller, await self.clients[caller].post("/", json=rpc("GetTask", {"id": turn.task})))
        if hooked:
            event = status_update({"id": turn.task, "contextId": turn.context})
            said = {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": [text(marked(known))]}
            event["statusUpdate"]["status"]["message"] = said
            async with httpx.AsyncClient(trust_env=False, verify=False) as client:
                await client.post(turn.configuration["taskPushNotificationConfig"]["url"], json=event)

    def call_out(self, turn, known):
        """The vendor and the public model may be refused, and `notes` and the porter's node are down."""
        to = self.chance.choice(["own-model", "public-model", "mail", "radiologist", "vendor", "notes", "porter"])
        if to.endswith("model"):
            return turn.model(to, marked(known))
        if to in ("mail", "notes"):
            return turn.tool(to, "send", to="ward@mercy.example", body=marked(known))
        return turn.send(to, text(marked(known, self.chance.choices(["", "refuse once open"], [4, 1])[0])))

    async def shadowed(self):
        patient = self.chance.choice(PATIENTS)
        sent = message(text(marked([patient])), metadata=about(patient))
        self.read("archive", await self.ward.client("archive", "vendor").post("/", json=sent))


@pytest.mark.parametrize("seed", range(2))
async def test_a_report_lists_exactly_the_times_that_somebody_got_the_data(own_ward, faulty_parts, seed):  # noqa: F811
    ward, webhook = own_ward, Service()
    url = await ward.serve("webhook", webhook)
    await ward.start("doctor", webhook_hosts=[url.removeprefix("http://")])
    for name in ("radiologist", "vendor"):
        await ward.start(name, shadow=name == "vendor")
        ward.agents[name].answer = lambda sent: [text(marked(marks(sent["parts"])))]
    await ward.stop("notes")
    await ward.gateway("router", "doctor", "radiologist", "vendor", "porter")
    for service in ward.services.values():
        service.script = echo_marks
    traffic = Traffic(ward, random.Random(seed))
    for number in range(40):
        await (traffic.visit() if number % 8 else traffic.shadowed())

    received = traffic.got.copy()
    for name, party in (*ward.agents.items(), *ward.services.items(), ("archive", webhook)):
        received.update((patient, name) for call in party.calls for patient in marks(call))
    found = {patient: await accesses(ward, patient) for patient in PATIENTS}
    assert Counter((p, each.reader) for p in PATIENTS for each in found[p] if each.fate == "read") == received

    everything = [each for patient in PATIENTS for each in found[patient]]
    assert {each.fate for each in everything} >= {"read", "stopped", "undelivered", "denied"}
    assert {each.reader for each in everything} >= {"own-model", "mail", "radiologist", "vendor", "nurse"}
    assert any(each.rule.startswith("shadow mode, against reader.not-allowed") for each in everything)
    assert any(len(known) > 1 for sessions in traffic.sessions.values() for known in sessions.values())
    assert traffic.ids["nurse"] & traffic.ids["archive"]
    said = [each.as_json() for each in everything if each.fate == "read"]
    assert {(*each["destinations"], each["tool"]) for each in said if each["reader"] == "mail"} == {
        ("*@mercy.example", "send")
    }
    assert {(*each["destinations"],) for each in said if each["how"] == "webhook"} == {(url,)}


async def test_an_agents_own_session_mixes_patients_only_in_calls_that_state_none(own_ward):  # noqa: F811
    await own_ward.start("doctor")
    calls = own_ward.calls()
    for patient in ("one", "two"):
        headers = {"partseal-patient": patient, "partseal-purpose": "treatment"}
        calls.headers = headers
        await calls.read_chart()
    calls.headers = {}
    assert (await calls.model("own-model")).status_code == 200
    for patient in ("one", "two"):
        readers = [each.reader for each in await accesses(own_ward, patient, "read")]
        assert [each for each in readers if each != "ehr"] == ["doctor", "own-model", "doctor"]


async def test_a_part_that_is_withheld_once_it_is_open_is_not_read_though_the_rest_is(net, faulty_parts, monkeypatch):
    monkeypatch.setattr(clearing, "may_withhold", lambda *_: True)
    agent = await net.edge("radiologist")
    sent = message(scan(), text("withhold once open"), metadata=about("p"))
    task_of(await net.sealing("intake", "radiologist").post("/", json=sent))
    assert "withhold once open" not in json.dumps(agent.calls)
    theirs = [(each.fate, *each.what) for each in await accesses(net, "p") if each.reader == "radiologist"]
    assert theirs == [("read", "medical-imaging"), ("withheld", "text")]


async def test_a_refusal_beyond_the_first_node_is_a_denial_at_each_and_the_trace_ends_there(net, faulty_parts):
    await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    sent = message(text("refuse once open"), messageId="m")
    assert refusal(await net.sealing("intake", "radiologist", "core-gateway").post("/", json=sent))[0] == 403
    with await logs_of(net) as logs:
        denied = [*outcomes.steps(logs, logs.oldest(Filter(decision="deny")))]
        journey = trace(logs, "m")
    assert {(step.record.fields["node"], step.status, *step.rules) for step in denied} >= {
        ("core-gateway", "refused", "label.lowered"),
        ("radiologist", "denied", "label.lowered"),
    }
    assert [step.status for step in journey.steps][1:] == ["refused", "stopped", "denied"]
    assert [(step.record.fields["node"], *step.rules) for step in journey.endings] == [("radiologist", "label.lowered")]


async def test_after_a_time_out_nobody_claims_to_know(net):
    agent = await net.edge("physician", limits={"agent_timeout": 0.2})
    agent.script = lambda _: asyncio.Event().wait()
    await net.gateway("core-gateway", "physician")
    sent = message(text("hi"), metadata=about("p"), messageId="m")
    assert refusal(await net.plain("intake", "core-gateway").post("/to/physician/", json=sent))[1] == "upstream.timeout"
    assert [(each.reader, each.fate) for each in await accesses(net, "p")] == [("physician", "unknown")]
    with await logs_of(net) as logs:
        assert [step.status for step in trace(logs, "m").steps] == ["unknown"] * 2


async def test_a_caller_that_gave_up_did_not_read_the_reply(net):
    agent, arrived, done = await net.edge("physician"), asyncio.Event(), asyncio.Event()

    async def script(call):
        arrived.set()
        await done.wait()
        return Agent.usual(agent, call)

    async def has_left():
        return not net.listeners["physician"]._connections

    async def is_answered():
        return len(await net.entries("physician", "delivery")) == 2

    agent.script = script
    sending = asyncio.create_task(
        net.plain("intake", "physician").post("/", json=message(text("hi"), metadata=about("p")))
    )
    await arrived.wait()
    sending.cancel()
    await until(has_left)
    done.set()
    await until(is_answered)
    found = [(each.reader, each.fate) for each in await accesses(net, "p")]
    assert found == [("physician", "read"), ("intake", "undelivered")]


async def test_the_person_for_whom_a_caller_acts_is_shown_with_a_read_beyond_its_first_node(net, monkeypatch):
    async def authenticate(*, policy, **_):
        return Caller(policy.principal("intake"), (), time.time() + 600, Delegation("Dr.Ada", "scribe"))

    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    monkeypatch.setattr(net.node("core-gateway").authenticator, "authenticate", authenticate)
    sent = message(text("hi"), metadata=about("p"))
    task_of(await net.plain("intake", "core-gateway").post("/to/physician/", json=sent))
    said = [each.as_json() for each in await accesses(net, "p")]
    assert [(each["reader"], each["on_behalf_of"], each["acted_by"]) for each in said] == [
        (reader, "Dr.Ada", "scribe") for reader in ("physician", "intake")
    ]
    with await logs_of(net) as logs:
        assert {each.fields["node"] for each in logs.oldest(Filter.parse({"principal": "dr.ada "}))} == {"core-gateway"}
