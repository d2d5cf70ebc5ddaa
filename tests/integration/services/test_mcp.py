"""The official MCP client and server, with an edge between them, in the current revision and the one before."""

import asyncio
import json
import shutil
import socket
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from partseal.adapters.server import lifespan
from partseal.keys.authority.founding import create_home
from tests.support import mcp_server
from tests.support.mcp_server import SSN, records
from tests.support.network import Network, edit_policy

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

POLICY = """\
version: 1
principals:
  clerk: {role: clerk}
  doctor: {role: clinician}
  ehr: {role: records}
  search: {role: public}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  chart:
    match: {from: "id:ehr", tool: "get_*"}
    readers: role:clinician
  secret:
    match: {media: [text/*, application/json], category: secret}
    readers: role:clinician
"""
ACCEPT = {"accept": "application/json, text/event-stream"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(home, tmp_path):
    network = Network(shutil.copytree(home, tmp_path / "home"))
    network.got, network.headers = [], []
    app = records(network.got).streamable_http_app()

    async def tapped(scope, receive, send):
        network.headers.append({name.decode(): value.decode() for name, value in scope["headers"]})
        await app(scope, receive, send)

    await network.keep("server", lifespan.running(app))
    network.server = await network.serve("server", tapped)
    yield network
    await network.close()


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param


@asynccontextmanager
async def connected(net, mode, name="clerk", to="ehr", service=None, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    services = {to: {"dialect": "mcp", **(service or {"url": f"{net.server}/mcp"})}}
    await net.gateway(name, outbound_listen=address, services=services)
    token = (net.home / "principals" / name / "agent.token").read_text()
    async with httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=30) as http:
        transport = streamable_http_client(f"http://{address}/to/{to}", http_client=http)
        async with Client(transport, mode=mode, read_timeout_seconds=30, **options) as client:
            assert (client.protocol_version == "2026-07-28") == (mode == "auto")
            yield client


def answering(seen):
    async def elicit(context, params):
        seen.append(params.message)
        return types.ElicitResult(action="accept", content={"note": f"yes, {SSN}"})

    async def sample(context, params):
        seen.append(params.messages[0].content.text)
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text=f"it is {SSN}"))

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///charts", name=f"of {SSN}")])

    return {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": roots}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def test_an_ssn_is_redacted_in_arguments_and_in_the_header_that_mirrors_them(net, mode):
    async with connected(net, mode) as client:
        await client.list_tools()
        result = await client.call_tool("echo", {"text": f"é {SSN}"})
    assert net.got == ["é [REDACTED]"] == [result.content[0].text]
    assert any("mcp-param-text" in each for each in net.headers) == (mode == "auto")
    assert not any("authorization" in each for each in net.headers)


async def test_a_redacted_result_is_still_json_and_fits_its_schema(net, mode):
    async with connected(net, mode) as client:
        result = await client.call_tool("person")
    assert not result.is_error
    assert result.structured_content == {"name": "Test Patient", "ssn": "[REDACTED]"}
    assert json.loads(result.content[0].text) == result.structured_content


async def test_a_result_that_can_no_longer_fit_its_schema_is_an_error_that_still_holds_it(net, mode):
    edit_policy(net, "detectors: us-ssn", "detectors: us-ssn, words: '219099999'")
    async with connected(net, mode) as client:
        result = await client.call_tool("count")
    assert result.is_error and result.structured_content is None
    assert json.loads(result.content[0].text) == {"ssn": "[REDACTED]", "visits": 3}


@pytest.mark.parametrize("denied", ["refuse", "withhold"])
async def test_a_refused_call_is_a_result_and_the_tool_does_not_run(net, mode, denied):
    edit_policy(net, add=f"denied-parts: {denied}\n")
    async with connected(net, mode) as client:
        result = await client.call_tool("echo", {"text": "x"}, meta={"content_category": "secret"})
    assert result.is_error and "did not run" in result.content[0].text and not net.got


@pytest.mark.parametrize("denied", ["refuse", "withhold"])
async def test_a_tools_result_goes_only_to_its_readers(net, mode, denied):
    edit_policy(net, add=f"denied-parts: {denied}\n")
    async with connected(net, mode) as client:
        result = await client.call_tool("get_chart")
        assert result.is_error and "reader.not-allowed" in result.content[0].text
        assert "wrist" not in result.model_dump_json()
        assert not (await client.call_tool("echo", {"text": "next"})).is_error
    async with connected(net, mode, "doctor") as client:
        assert (await client.call_tool("get_chart")).structured_content == {"note": "fractured wrist"}


async def test_a_notice_takes_the_place_of_one_block(net, mode):
    edit_policy(net, add="denied-parts: withhold\n")
    async with connected(net, mode) as client:
        result = await client.call_tool("picture")
    assert not result.is_error
    assert [each.text[:21] for each in result.content] == ["the wrist", "[withheld by partseal"]


async def test_resources_prompts_and_completions_are_filtered_both_ways(net, mode):
    async with connected(net, mode) as client:
        read = await client.read_resource(f"notes://{SSN}")
        prompt = await client.get_prompt("letter", {"to": SSN})
        found = await client.complete(types.PromptReference(name="letter"), {"name": "to", "value": SSN})
        assert [each.name for each in (await client.list_prompts()).prompts] == ["letter"]
    assert net.got == ["[REDACTED]"] * 3 and SSN not in str(net.headers)
    assert read.contents[0].text == "notes on [REDACTED]"
    assert prompt.messages[0].content.text == "write about [REDACTED]"
    assert found.completion.values == ["[REDACTED]", "other"]


async def test_what_a_server_asks_and_is_answered_is_filtered(net, mode):
    seen = []
    async with connected(net, mode, **answering(seen)) as client:
        assert (await client.call_tool("ask")).content[0].text == "thanks"
    assert sorted(seen) == ["is it [REDACTED]?", "sum up [REDACTED]"]
    (answers,) = net.got
    assert answers["user"]["content"] == {"note": "yes, [REDACTED]"}
    assert answers["model"]["content"]["text"] == "it is [REDACTED]"
    assert answers["roots"]["roots"] == [{"uri": "file:///charts", "name": "of [REDACTED]"}]


async def test_progress_and_logs_are_filtered_and_have_their_tools_label(net, mode):
    seen = []

    async def progress(done, total, message):
        seen.append(message)

    async def log(params):
        seen.append(params.data)

    async with connected(net, mode, logging_callback=log, log_level="info") as client:
        await client.call_tool("work", progress_callback=progress)
        await client.call_tool("get_slowly", progress_callback=progress)
        await until(lambda: len(seen) == 3)
    assert sorted(seen) == ["[withheld by partseal: reader.not-allowed]", "found [REDACTED]", "read [REDACTED]"]


async def test_a_sessions_own_stream_is_filtered(net):
    seen = []

    async def handle(message):
        seen.append(str(message.params.uri))

    async with connected(net, "legacy", message_handler=handle) as client:
        await until(lambda: len(net.headers) >= 3)
        await client.call_tool("announce")
        await until(lambda: seen)
    assert seen == ["notes://[REDACTED]"]


async def test_a_cancelled_call_stops_its_tool(net, mode):
    started = asyncio.Event()

    async def progress(*_):
        started.set()

    async with connected(net, mode) as client:
        call = asyncio.create_task(client.call_tool("work", {"seconds": 60}, progress_callback=progress))
        await started.wait()
        call.cancel()
        await until(lambda: net.got == ["cancelled"])


@pytest.mark.parametrize(("cache", "ttl"), [("", 60_000), ("\n    cache: no-cache", 0)])
async def test_a_result_is_never_for_a_shared_cache_and_no_cache_means_none(net, cache, ttl):
    edit_policy(net, "detectors: us-ssn}", "detectors: us-ssn}" + cache)
    async with connected(net, "auto") as client:
        read = await client.read_resource("notes://a")
    assert (read.ttl_ms, read.cache_scope) == (ttl, "private")


async def test_the_handshake_and_lists_work_when_nothing_of_the_agents_may_go(net, mode):
    edit_policy(net, "detectors: us-ssn}", "detectors: us-ssn}\n    readers: role:clerk")
    info = types.Implementation(name="fractured wrist", version="1")
    async with connected(net, mode, client_info=info, **answering([])) as client:
        assert "echo" in [each.name for each in (await client.list_tools()).tools]
        assert (await client.call_tool("echo", {"text": "hello"})).is_error
        with pytest.raises(MCPError, match="not-allowed"):
            await client.read_resource("notes://a")
    assert not net.got


async def test_purpose_and_patient_come_in_meta(net, mode):
    async with connected(net, mode) as client:
        await client.call_tool("person", meta={"purpose_of_use": "treatment", "patient_id": "p1"})
    calls = [each for each in await net.entries("clerk") if each["operation"] == "tools/call"]
    assert len(calls) == 2 and all(each["purpose"] == "treatment" and each["patient"] for each in calls)


async def test_in_front_of_a_server_a_session_is_its_callers(net):
    await net.gateway("ehr", upstream=net.server, upstream_dialect="mcp")
    doctor, clerk = net.plain("doctor", "ehr"), net.plain("clerk", "ehr")
    hello = await doctor.post(
        "/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}, headers=ACCEPT
    )
    session = {**ACCEPT, "mcp-session-id": hello.headers["mcp-session-id"]}
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "get_chart"}}
    for verb in ("POST", "GET", "DELETE"):
        assert (await clerk.request(verb, "/mcp", json=call, headers=session)).status_code == 404
    assert len(net.headers) == 1
    await doctor.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=session)
    assert "fractured wrist" in (await doctor.post("/mcp", json=call, headers=session)).text
    assert (await doctor.delete("/mcp", headers=session)).status_code == 200
    assert (await doctor.post("/mcp", json=call, headers=session)).status_code == 404


async def test_a_server_that_the_edge_starts_is_guarded_alike(net, mode):
    seen = []

    async def progress(done, total, message):
        seen.append(message)

    started = {"command": [sys.executable, mcp_server.__file__], "env": {"ROOM": "4"}}
    async with connected(net, mode, service=started, **answering(seen)) as client:
        results = await asyncio.gather(
            client.call_tool("echo", {"text": SSN}),
            client.call_tool("ask"),
            client.call_tool("work", {"seconds": 0.2}, progress_callback=progress),
        )
        assert (await client.call_tool("get_chart")).is_error
        process = json.loads((await client.call_tool("process")).content[0].text)
    assert [each.content[0].text for each in results] == ["[REDACTED]", "thanks", "done"]
    assert sorted(seen) == ["found [REDACTED]", "is it [REDACTED]?", "sum up [REDACTED]"]
    assert process["environment"]["ROOM"] == "4" and not process["saw_ssn"]


async def test_after_a_chart_is_read_calls_are_refused_and_the_protocol_still_works(net, mode):
    info = types.Implementation(name="fractured wrist", version="1")
    async with connected(net, mode, "doctor") as client:
        assert not (await client.call_tool("get_chart")).is_error
    await net.stop("doctor")
    async with connected(net, mode, "doctor", to="search", client_info=info, **answering([])) as client:
        assert "echo" in [each.name for each in (await client.list_tools()).tools]
        assert (await client.call_tool("echo", {"text": "hello"})).is_error
    assert not net.got
