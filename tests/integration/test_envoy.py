"""What is particular to ext_proc, with real Envoy: above all, that a mistake in its settings fails closed."""

import asyncio
import json
import re
import ssl
import sys

import httpx
import pytest
import uvicorn
from grpclib import GRPCError
from structlog.testing import capture_logs

from partseal.settings.config import Limits
from tests.support.network import (
    Agent,
    answer_of,
    artifact_update,
    edit_policy,
    events_of,
    message,
    refusal,
    status_update,
    task_of,
    text,
)
from tests.support.proxies import EXAMPLES, behind_envoy, port_of
from tests.support.stock_agent import StockAgent, until

SSN = "SSN 123-45-6789"
TASK = {"id": "t", "contextId": "c"}


def mode(name, value):
    return f"{name}: {'FULL_DUPLEX_STREAMED' if 'body' in name else 'SEND'}", f"{name}: {value}"


@pytest.mark.parametrize(
    "changes",
    [
        [mode("request_body_mode", "NONE")],
        [mode("request_body_mode", "BUFFERED_PARTIAL")],
        [mode("response_body_mode", "NONE"), ("failure_mode_allow: false", "failure_mode_allow: true")],
        [mode("response_body_mode", "STREAMED")],
        [mode("request_header_mode", "SKIP")],
    ],
)
async def test_no_message_arrives_when_envoy_would_skip_something(net, changes):
    agent = await behind_envoy(net, changes=changes)
    intake = net.plain("intake", at="proxy")
    with capture_logs() as logged:
        for _ in range(2):
            assert refusal(await intake.post("/", json=message(text(SSN)))) == (503, "envoy.misconfigured")
        assert (await intake.get("/.well-known/agent-card.json")).status_code == 503
    assert not agent.calls
    (said,) = [line["cause"] for line in logged if "misconfigured" in line["event"]]
    assert changes[0][0].partition(":")[0] in said


async def test_no_reply_passes_when_envoy_skips_its_headers(net):
    agent = await behind_envoy(net, changes=[mode("response_header_mode", "SKIP")])
    agent.answer = lambda _: [text(SSN)]
    came = b""
    with capture_logs() as logged, pytest.raises(httpx.TransportError):
        async with net.plain("intake", at="proxy").stream("POST", "/", json=message(text("hello"))) as response:
            async for chunk in response.aiter_raw():
                came += chunk
    assert came == b"" and len(agent.calls) == 1
    await until(lambda: any("response_header_mode" in line.get("cause", "") for line in logged))


async def test_observability_mode_cannot_be_stopped_and_is_reported(net):
    changes = [("failure_mode_allow: false", "observability_mode: true"), ("FULL_DUPLEX_STREAMED", "STREAMED")]
    await behind_envoy(net, changes=changes)
    with capture_logs() as logged:
        assert (await net.plain("intake", at="proxy").post("/", json=message(text("hello")))).status_code == 200
        await until(lambda: any("observability_mode" in line.get("cause", "") for line in logged))


async def test_a_header_change_that_envoy_forbids_fails_the_call(net):
    agent = await behind_envoy(net, changes=[("allow_envoy: true", "disallow_all: true")])
    forged = {"partseal-caller": "physician"}
    response = await net.plain("intake", at="proxy").post("/", json=message(text("hello")), headers=forged)
    assert response.status_code == 500 and not agent.headers


async def test_credentials_that_envoy_hides_from_the_processor_are_removed_too(net):
    hidden = "forward_rules: {disallowed_headers: {patterns: [{exact: authorization}, {exact: partseal-caller}]}}"
    agent = await behind_envoy(net, changes=[("failure_mode_allow: false", hidden)])
    headers = {"authorization": "Bearer secret", "partseal-caller": "physician"}
    assert answer_of(await net.plain("intake", at="proxy").post("/", json=message(text("hello")), headers=headers))
    assert agent.headers[0]["partseal-caller"] == "intake" and "authorization" not in agent.headers[0]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"principal": "intake"}, "proxy.unknown"),
        ({"identity": {"proxies": {"core-gateway": "nginx", "public-edge": "envoy"}}}, "proxy.unknown"),
        ({"changes": [("SANITIZE_SET", "SANITIZE")]}, "identity.missing"),
    ],
)
async def test_only_the_configured_envoy_is_served_and_only_for_a_caller(net, options, rule):
    agent = await behind_envoy(net, **options)
    assert refusal(await net.plain("intake", at="proxy").post("/", json=message(text("hello")))) == (401, rule)
    assert not agent.headers


async def test_nothing_passes_while_the_processor_is_down(net):
    agent = await behind_envoy(net)
    await net.stop("radiologist")
    response = await net.plain("intake", at="proxy").post("/", json=message(text("hello")))
    assert response.status_code == 500 and not agent.headers


async def test_a_processor_that_stops_in_mid_stream_lets_no_more_through(net):
    stopped = asyncio.Event()

    async def script(call):
        yield status_update(TASK, "TASK_STATE_WORKING")
        await stopped.wait()
        yield artifact_update(TASK, [text(SSN)])

    agent = await behind_envoy(net)
    agent.script, came = script, []
    sent = message(text("go"), method="SendStreamingMessage")
    with pytest.raises(httpx.TransportError):
        async with net.plain("intake", at="proxy").stream("POST", "/", json=sent) as response:
            async for chunk in response.aiter_text():
                came.append(chunk)
                if not stopped.is_set():
                    await net.stop("radiologist")
                    stopped.set()
    assert "WORKING" in came[0] and "SSN" not in "".join(came)


async def test_a_grpc_stream_never_ends_well_before_its_call_is_answered(net):
    class Stalled:
        async def recv_message(self):
            await asyncio.Event().wait()

        async def send_message(self, message):
            await asyncio.Event().wait()

    await behind_envoy(net, limits={"caller_timeout": 0.1})
    envoys = ssl.PEM_cert_to_DER_cert((net.home / "principals" / "core-gateway" / "cert.pem").read_text())
    with pytest.raises(GRPCError):
        await net.gateways["radiologist"].process(Stalled(), envoys)


async def test_an_agent_that_is_down_or_silent_is_recorded_as_a_failed_delivery(net):
    agent = await behind_envoy(net, limits={"agent_timeout": 3})
    agent.script, intake = lambda call: asyncio.Event().wait(), net.plain("intake", at="proxy")
    assert refusal(await intake.post("/", json=message(text("hello")))) == (502, "upstream.timeout")
    await net.stop("radiologist-agent")
    sent = message(text("hello"))
    assert refusal(await intake.post("/", json=sent)) == (502, "upstream.unreachable")
    deliveries = await net.entries("radiologist", "delivery")
    assert [entry["detail"]["outcome"] for entry in deliveries] == ["failed", "unreachable"]

    # That one provably never arrived, so it may be sent again. One that the agent hung up on may have.
    await net.serve("radiologist-agent", agent)
    agent.script = None
    assert answer_of(await intake.post("/", json=sent)) == [text("noted")]
    agent.script, sent = lambda call: net.stop("radiologist-agent"), message(text("hello"))
    assert refusal(await intake.post("/", json=sent)) == (502, "upstream.failed")
    assert refusal(await intake.post("/", json=sent)) == (409, "message.replayed")


async def test_a_call_that_its_caller_leaves_is_still_recorded_to_its_end(net):
    agent = await behind_envoy(net)
    agent.script = lambda call: asyncio.Event().wait()
    calling = asyncio.create_task(net.plain("intake", at="proxy").post("/", json=message(text("hello"))))
    await until(lambda: agent.calls)
    calling.cancel()
    async with asyncio.timeout(60):
        while not (deliveries := await net.entries("radiologist", "delivery")):
            await asyncio.sleep(0.05)
    assert [entry["detail"]["outcome"] for entry in deliveries] == ["failed"]


async def test_a_drain_lets_the_calls_under_way_finish(net):
    async def script(call):
        await go_on.wait()
        return agent.usual(call)

    listeners, go_on = [], asyncio.Event()
    agent = await behind_envoy(net, listeners=listeners)
    agent.script = script
    calling = asyncio.create_task(net.plain("intake", at="proxy").post("/", json=message(text(SSN))))
    await until(lambda: agent.calls)
    draining = asyncio.create_task(listeners[0].drain(60))
    await asyncio.sleep(0.3)
    listeners[0].tick()
    assert not draining.done()
    go_on.set()
    assert answer_of(await calling) == [text("noted")] and await draining == 0


async def test_envoy_is_sent_to_a_new_connection_when_one_is_retired(net):
    listeners = []
    await behind_envoy(net, listeners=listeners)
    intake, used = net.plain("intake", at="proxy"), set()
    for _ in range(3):
        assert answer_of(await intake.post("/", json=message(text("hello")))) == [text("noted")]
        used |= listeners[0]._connections
        listeners[0].end_connections()
        await until(lambda: not listeners[0]._connections)
    assert len(used) == 3


async def test_a_path_prefix_is_taken_off_for_the_agent_and_shown_once_in_the_card(net):
    url = net.url("proxy") + "/radiology"
    await behind_envoy(net, StockAgent().app, changes=[("prefix: /}", "prefix: /radiology}")], public_url=url)
    intake = net.plain("intake")
    card = (await intake.get(url + "/.well-known/agent-card.json")).json()
    assert {each["url"] for each in card["supportedInterfaces"]} == {url + "/", url + "/rest"}
    assert answer_of(await intake.post(url + "/", json=message(text("hello"))))[0] == text("hello")


@pytest.mark.parametrize("body", [None, b"{}"])
async def test_a_rest_call_passes_with_or_without_a_body(net, body):
    await behind_envoy(net, StockAgent().app)
    intake = net.plain("intake", at="proxy")
    task = task_of(await intake.post("/", json=message(text("ask"))))
    response = await intake.post(f"/rest/tasks/{task['id']}:cancel", content=body)
    assert response.status_code == 200 and response.json()["id"] == task["id"], response.text


def test_the_recipes_time_outs_leave_it_to_partseal_to_end_a_call_or_a_connection():
    def seconds(setting):
        return int(re.search(rf"\b{setting}: (\d+)s", (EXAMPLES / "envoy.yaml").read_text())[1])

    ours = Limits()
    longest = 2 * ours.caller_timeout + max(ours.agent_timeout, ours.stream_idle_timeout)
    assert min(seconds("stream_idle_timeout"), seconds("message_timeout")) > longest
    assert seconds("max_connection_duration") < ours.idle_timeout
    assert seconds("idle_timeout") < uvicorn.Config(None, log_config=None).timeout_keep_alive


async def test_trailers_are_dropped_in_both_directions(net):
    heard = []

    async def agent(reader, writer):
        heard.append(await reader.readuntil(b"\r\n0\r\n") + await reader.readuntil(b"\r\n"))
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": Agent().usual(sent)}).encode()
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n" + chunked(body))
        writer.close()

    def chunked(body):
        return b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\nx-note: secret\r\n\r\n" % (len(body), body)

    sent, trailers = message(text("hello")), "http_protocol_options: {enable_trailers: true}"
    async with await asyncio.start_server(agent, "127.0.0.1") as server:
        changes = [
            ("use_remote_address: true", trailers),
            ("allow_content_length_header: true", ""),  # only a chunked body can have trailers
            ("http_protocol_options: {}", trailers),
            ("port_value: 9000", f"port_value: {server.sockets[0].getsockname()[1]}"),
        ]
        await behind_envoy(net, changes=changes)
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", port_of(net.url("proxy")), ssl=net.client_tls("intake")
        )
        writer.write(b"POST / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n" + chunked(json.dumps(sent).encode()))
        answer = await reader.read()
        writer.close()
    assert b"hello" in heard[0] and b"noted" in answer and b"secret" not in heard[0] + answer


async def test_a_call_for_another_recipient_goes_to_the_next_node_and_streams_back(net):
    edit_policy(net, "role: [clinician, radiologist],", 'role: [clinician, radiologist], speaks-for: "org:mercy",')
    other = await net.edge("physician")
    agent = await behind_envoy(net, peers=net.urls("physician"))
    intake = net.plain("intake", at="proxy")
    assert task_of(await intake.post("/to/physician/", json=message(text("hello"))))["id"] in other.tasks
    events = events_of(await intake.post("/to/physician/", json=message(text("go"), method="SendStreamingMessage")))
    assert events[-1]["result"]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert len(other.calls) == 2 and not agent.headers


async def test_more_calls_at_once_than_one_grpc_connection_holds(net):
    agent, many, all_there = await behind_envoy(net), 110, asyncio.Event()

    async def script(call):
        if len(agent.calls) == many:
            all_there.set()
        await all_there.wait()
        return agent.usual(call)

    agent.script = script
    clients = [net.plain("intake", at="proxy") for _ in range(2)]
    answers = await asyncio.gather(*(clients[n % 2].post("/", json=message(text(f"{n}"))) for n in range(many)))
    assert [task_of(each)["history"][0]["parts"] for each in answers] == [[text(f"{n}")] for n in range(many)]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [([], "identity.proxies"), (["--upstream", "http://127.0.0.1:9000"], 'leave "upstream" out')],
)
def test_the_command_refuses_settings_that_cannot_work(partseal, hospital_home, arguments, said):
    ran = partseal("gateway", "--home", hospital_home, "--as", "radiologist", "--ext-proc", *arguments)
    assert ran.code == 2 and said in ran.err


def test_the_command_names_the_missing_extra(partseal, hospital_home, monkeypatch):
    monkeypatch.setitem(sys.modules, "partseal.adapters.envoy.processor", None)
    monkeypatch.setenv("PARTSEAL_IDENTITY_PROXIES", '{"core-gateway": "envoy"}')
    ran = partseal("gateway", "--home", hospital_home, "--as", "radiologist", "--ext-proc")
    assert ran.code == 2 and "'.[envoy]'" in ran.err
