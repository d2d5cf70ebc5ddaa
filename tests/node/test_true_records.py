"""The log says what really happened, and holds nothing that a filter is there to catch."""

import asyncio
import json

import pytest

from partseal.audit.disclosures import PatientReport
from partseal.audit.journey import trace
from partseal.audit.query import Filter, Logs
from partseal.cli.audit_options import Where
from partseal.core import clearing
from partseal.crypto import frames
from partseal.model.errors import Denied, TooFast, TooLarge
from tests.support.network import answer_of, artifact_update, message, refusal, rpc, scan, task_of, text
from tests.support.streams import TASK, stream

PATIENT = {"purpose_of_use": "treatment", "patient_id": "p-1"}


async def logs_of(net):
    for name in net.gateways:
        await net.entries(name)
    return Logs(Where(net.home).sources())


async def readers_of_the_scan(net):
    with await logs_of(net) as logs:
        accesses = PatientReport(logs, Filter(patient="p-1")).accesses("read")
    return [each.reader for each in accesses if "medical-imaging" in each.what]


@pytest.mark.parametrize("method", ["GetTask", "ListTasks"])
async def test_a_later_read_of_a_task_is_in_the_patients_report(net, connect, method):
    agent, client = await connect("radiologist", "physician")
    agent.answer = lambda _: [scan()]
    task = task_of(await client.post("/", json=message(text("the scan"), metadata=PATIENT)))
    task_of(await client.post("/", json=rpc(method, {"id": task["id"]} if method == "GetTask" else {})))
    assert await readers_of_the_scan(net) == ["radiologist"] * 2


async def test_a_fetch_by_another_route_leaves_no_gap_in_the_trace(net):
    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    sent = message(text("hi"))
    task = task_of(await net.plain("intake", "physician").post("/", json=sent))
    task_of(await net.sealing("intake", "physician", "core-gateway").post("/", json=rpc("GetTask", {"id": task["id"]})))
    with await logs_of(net) as logs:
        journey = trace(logs, sent["params"]["message"]["messageId"])
    last = [(each["node"], each.get("next"), each["purpose"]) for each in (s.record.fields for s in journey.steps[-3:])]
    assert journey.gaps == []
    assert last == [
        ("physician", "core-gateway", "treatment"),
        ("core-gateway", "intake", "treatment"),
        ("intake", None, "treatment"),
    ]


@pytest.mark.parametrize("direction", ["request", "reply"])
async def test_a_part_that_is_refused_once_it_is_opened_does_not_count_as_read(net, monkeypatch, direction):
    def inspect(decided, each, part):
        if decided.leg.direction == direction:
            raise Denied("label.lowered")
        return real(decided, each, part)

    real = clearing._inspect
    monkeypatch.setattr(clearing, "_inspect", inspect)
    sender, name = ("intake", "radiologist") if direction == "request" else ("radiologist", "physician")
    (await net.edge(name)).answer = lambda _: [scan()]
    sent = message(scan() if direction == "request" else text("the scan"), metadata=PATIENT)
    assert refusal(await net.sealing(sender, name).post("/", json=sent)) == (403, "label.lowered")
    assert await readers_of_the_scan(net) == []


async def test_a_call_that_finds_the_node_busy_does_not_count_as_read_and_may_be_sent_again(net, monkeypatch):
    async def enter(*_):
        raise TooFast("node.busy")

    await net.edge("radiologist")
    client, sent = net.plain("intake", "radiologist"), message(scan(), metadata=PATIENT)
    with monkeypatch.context() as patch:
        patch.setattr(net.node("radiologist").gate, "enter", enter)
        assert refusal(await client.post("/", json=sent)) == (429, "node.busy")
    assert await readers_of_the_scan(net) == []
    task_of(await client.post("/", json=sent))


async def test_a_request_that_the_agents_dialect_cannot_hold_does_not_count_as_read_or_as_sent(net):
    await net.edge("radiologist", upstream_dialect="legacy")
    client, sent = net.plain("intake", "radiologist"), message(scan(), text("and a note"), metadata=PATIENT)
    for _ in range(2):
        assert refusal(await client.post("/", json=sent)) == (403, "envelope.loses-parts")
    assert await readers_of_the_scan(net) == []


async def test_a_reply_that_the_callers_dialect_cannot_hold_does_not_count_as_read(net):
    (await net.edge("physician")).answer = lambda _: [scan(), text("and a note")]
    response = await net.plain("radiologist", "physician").post("/", json={"data": "aGk=", "metadata": PATIENT})
    assert response.status_code == 403 and "envelope.loses-parts" in response.text
    assert await readers_of_the_scan(net) == []


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_reply_that_no_packet_can_hold_is_on_record_as_stopped(net, monkeypatch, method):
    def encode_packet(packet):
        if packet.envelopes:
            raise TooLarge("format.too-large")
        return frames.encode_packet(packet)

    monkeypatch.setattr("partseal.node.answering.encode_packet", encode_packet)
    (await net.edge("physician")).answer = lambda _: [scan()]
    response = await net.sealing("radiologist", "physician").post("/", json=message(text("hi"), method=method))
    assert "format.too-large" in response.text
    with_scan = [each for each in await net.entries("physician") if "application/dicom" in json.dumps(each)]
    assert [each["decision"] for each in with_scan][:2] == ["allow", "deny"]
    assert (await net.entries("physician", "delivery"))[-1]["detail"] == {
        "of": with_scan[0]["id"],
        "outcome": "stopped",
        "status": 0,
    }


async def test_a_route_that_is_passed_uninspected_has_an_outcome_and_waits_for_a_place(net, monkeypatch):
    async def enter(*_):
        raise TooFast("node.busy")

    agent = await net.edge("physician", pass_routes=["GET /healthz"])
    client = net.plain("intake", "physician")
    assert (await client.get("/healthz")).status_code == 200
    monkeypatch.setattr(net.node("physician").gate, "enter", enter)
    assert ((await client.get("/healthz")).status_code, len(agent.headers)) == (429, 1)
    outcomes = [each["detail"]["outcome"] for each in await net.entries("physician", "delivery")]
    assert outcomes == ["delivered", "stopped"]


async def test_a_cancelled_call_has_an_outcome_and_frees_its_places(net):
    agent, arrived, done = await net.edge("physician"), asyncio.Event(), asyncio.Event()

    async def script(call):
        arrived.set()
        await done.wait()
        return agent.usual(call)

    agent.script = script
    client = net.sealing("intake", "physician", limits={"max_calls": 1, "max_streams": 1})
    sending = asyncio.create_task(client.post("/", json=stream()))
    await arrived.wait()
    sending.cancel()
    await asyncio.wait([sending])
    done.set()
    assert (await client.post("/", json=stream())).status_code == 200
    assert [each["detail"]["outcome"] for each in await net.entries("intake", "delivery")] == ["failed", "delivered"]


async def test_calls_at_once_each_get_their_own_answer_and_record(net, connect):
    agent, client = await connect("intake", "physician")
    agent.answer = lambda sent: [text("re: " + sent["parts"][0]["text"])]
    sent = [message(scan() if number % 4 == 3 else text(f"note {number}"), metadata={}) for number in range(16)]
    responses = await asyncio.gather(*(client.post("/", json=each) for each in sent))
    for number, response in enumerate(responses):
        if number % 4 == 3:
            assert response.status_code == 403
        else:
            assert answer_of(response) == [text(f"re: note {number}")]
    allowed = [each["message_id"] for each in await net.entries("physician") if each["decision"] == "allow"]
    ids = [each["params"]["message"]["messageId"] for each in sent]
    assert [allowed.count(each) for each in ids] == [2, 2, 2, 0] * 4


async def test_streams_that_wait_for_their_agent_count_towards_the_limit(net, connect):
    agent, client = await connect("intake", "physician", limits={"max_streams": 1})
    arrived, done = asyncio.Event(), asyncio.Event()

    async def script(call):
        if not arrived.is_set():
            arrived.set()
            await done.wait()
        return agent.usual(call)

    agent.script = script
    first = asyncio.create_task(client.post("/", json=stream()))
    await arrived.wait()
    second = await client.post("/", json=stream())
    done.set()
    assert (await first).status_code == 200
    assert refusal(second) == (429, "streams.too-many")


async def test_a_stream_that_breaks_does_not_disown_the_event_before(net):
    agent = await net.edge("physician")
    agent.script = lambda call: [artifact_update(TASK, [text("fine")], lastChunk=True), {"odd": 1}]
    await net.plain("intake", "physician").post("/", json=stream())
    *_, passed, refused = await net.entries("physician")
    assert (len(passed["parts"]), refused["rules"], refused.get("parts", [])) == (1, ["reply.malformed"], [])


async def test_shadow_mode_keeps_a_filtered_id_out_of_the_log(net):
    await net.edge("physician", shadow=True)
    task_of(await net.plain("intake", "physician").post("/", json=message(text("hi"), messageId="ssn 123-45-6789")))
    entries = [*await net.entries("physician"), *await net.entries("physician", "delivery")]
    assert entries[0]["shadow"] and "123-45-6789" not in json.dumps(entries)


async def test_a_routing_node_does_not_see_a_category_that_the_policy_does_not_know(net):
    agent = await net.edge("billing")
    await net.gateway("core-gateway", "billing")
    part = text("12.00", content_category=["financial", "ssn 123-45-6789"])
    response = await net.sealing("intake", "billing", "core-gateway").post("/", json=message(part))
    assert (response.status_code, "123-45-6789" in response.text) == (403, False)
    assert not (net.seen["core-gateway"] or agent.messages)
