"""The agent's way out: its token, the services' keys and TLS, alternatives, and each adapter."""

import asyncio
import base64
import gzip
import json
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.applications import Starlette
from structlog.testing import capture_logs

from partseal import PartsealMiddleware, PartsealTransport
from partseal.adapters.outbound import agent_token
from partseal.adapters.server import lifespan
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from partseal.settings.config import load_config
from tests.support import outbound
from tests.support.network import SCAN, VERSION, answer_of, edit_policy, message, text
from tests.support.outbound import (
    KEY,
    ROUTES,
    SSN,
    Server,
    client_for,
    rule_of,
    service,
    start_api,
    start_edge,
    token_of,
)
from tests.support.programs import free_port

net, outbound_home = outbound.net, outbound.outbound_home
JSON = {"content-type": "application/json"}
CALLS = {
    "openai": ("/chat/completions", {"model": "m", "messages": [{"role": "user", "content": "hi"}]}),
    "anthropic": ("/v1/messages", {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "hi"}]}),
    "gemini": ("/v1beta/models/m:generateContent", {"contents": [{"parts": [{"text": "hi"}]}]}),
}


async def test_the_token_is_taken_in_each_place_and_goes_no_further(net):
    api, edge = await start_api(net)
    token, item = token_of(net), "/to/api/items/1"
    with capture_logs() as logs:
        assert (await edge.get(item)).status_code == 200
        del edge.headers["authorization"]
        for given, status in ((token, 200), (token[:-1], 401), ("", 401)):
            responses = [
                await edge.get(item, headers={name: given}) for name in ("x-api-key", "x-goog-api-key", "api-key")
            ]
            responses += [await edge.get(f"{item}?key={given}"), await edge.get(f"/token/{given}{item}")]
            assert {each.status_code for each in responses} == {status}
    assert [(call.target, call.headers["authorization"]) for call in api.calls] == [("/items/1", f"Bearer {KEY}")] * 6
    assert token[:-1] not in f"{api.calls} {logs} {await net.entries('agent')}"


@pytest.mark.parametrize(
    ("dialect", "field", "value"),
    [("openai", "code", "token.missing"), ("anthropic", "type", "authentication_error"), ("gemini", "code", 401)],
)
async def test_401_is_in_the_dialects_form(net, dialect, field, value):
    api, edge = await start_api(net, dialect=dialect)
    got = await edge.post("/to/api" + CALLS[dialect][0], json=CALLS[dialect][1], headers={"authorization": "no"})
    assert (got.status_code, got.json()["error"][field], api.calls) == (401, value, [])


def test_the_token_is_made_once_and_an_empty_one_admits_nobody(tmp_path):
    folder, path = Folder(tmp_path, "agent"), tmp_path / "agent.token"
    with ThreadPoolExecutor(8) as pool:
        (token,) = {*pool.map(agent_token, [folder] * 8)}
    assert (path.read_text(), path.stat().st_mode & 0o777) == (token, 0o600)
    (tmp_path / ".agent-token.lock").unlink()
    assert agent_token(folder) == token and [*tmp_path.iterdir()] == [path]
    path.write_text("\n")
    with pytest.raises(InputError, match="16 to 256"):
        agent_token(folder)
    with pytest.raises(InputError, match="read-only folder"):
        agent_token(Folder(tmp_path / "absent", "agent"))


@pytest.mark.parametrize(
    ("dialect", "header", "value"),
    [("openai", "authorization", f"Bearer {KEY}"), ("anthropic", "x-api-key", KEY), ("gemini", "x-goog-api-key", KEY)],
)
async def test_the_key_goes_in_the_dialects_header_on_either_side(net, dialect, header, value):
    api, edge = await start_api(net, dialect=dialect)
    await edge.post("/to/api" + CALLS[dialect][0], json=CALLS[dialect][1])
    behind = await net.edge("peer", Server(), upstream_dialect=dialect, upstream_key_file=net.home / "real.key")
    await net.plain("agent", "peer").post(CALLS[dialect][0], json=CALLS[dialect][1])
    assert [call.headers[header] for call in (*api.calls, *behind.calls)] == [value, value]


@pytest.mark.parametrize("coding", ["identity", "gzip"])
async def test_the_key_is_in_no_reply(net, coding):
    api, edge = await start_api(net)
    body = b'{"a":"bad %s","b":"%s","c":"sk-th****6789"}' % (KEY.encode(), KEY.replace("/", "\\/").encode())
    headers = {**JSON, "content-encoding": coding, "x-request-id": KEY}
    body = gzip.compress(body) if coding == "gzip" else body
    api.reply = 401, headers, body[:15], body[15:]
    got = await edge.get("/to/api/items/1")
    assert (got.status_code, got.json()) == (401, {"a": "bad [key]", "b": "[key]", "c": "[key]"})
    assert "x-request-id" not in got.headers
    api.reply = 200, *api.reply[1:]
    assert rule_of(await edge.get("/to/api/items/1")) == (502, "reply.holds-key")


async def test_a_redirect_is_not_followed_and_a_new_key_needs_no_restart(net):
    api, edge = await start_api(net)
    api.reply = 307, {"location": await net.serve("elsewhere", elsewhere := Server())}
    (net.home / "real.key").write_text("second")
    assert (await edge.get("/to/api/items/1")).status_code == 502
    assert (api.calls[0].headers["authorization"], elsewhere.calls) == ("Bearer second", [])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"url": "https://127.0.0.1", "key-file": "absent"}, 'absent: cannot read the key-file of "api"'),
        ({"url": "https://127.0.0.1", "ca": "absent"}, "services.api.ca must be a file of PEM"),
        ({"command": ["./absent"]}, "services.api.command: its program was not found"),
    ],
)
async def test_a_missing_file_stops_the_start(net, settings, said):
    with pytest.raises(InputError, match=said):
        await start_edge(net, {"api": {"dialect": "mcp", **settings}})


@pytest.mark.parametrize("trusted", ["ca", "system", None])
async def test_a_services_certificate_is_checked(net, tmp_path, monkeypatch, trusted):
    create_home(tmp_path / "other", net.home / "policy.yaml", "other.example")
    other = Folder.find(tmp_path / "other", "vendor")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(other.cert, other.key)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    if trusted == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(other.ca))
    api, edge = await start_api(net, context=context, ca=other.ca if trusted == "ca" else None)
    assert ((await edge.get("/to/api/items/1")).status_code, len(api.calls)) == ((200, 1) if trusted else (502, 0))


async def test_a_gateway_gets_the_nodes_certificate_and_must_be_the_service(net):
    behind = await net.edge("api", Server(), upstream_dialect="http", upstream_routes=ROUTES)
    there = {"url": net.url("api"), "dialect": "http", "routes": ROUTES}
    edge = await start_edge(net, {"api": there, "vendor": there})
    assert (await edge.get("/to/api/items/1")).status_code == 200
    assert rule_of(await edge.get("/to/vendor/items/1")) == (502, "upstream.unreachable")
    assert [call.headers["partseal-caller"] for call in behind.calls] == ["agent"]


async def test_a_remote_service_is_reached_through_the_proxy(net, monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 403 No\r\n\r\n")
        writer.close()

    proxy = await net.keep("proxy", await asyncio.start_server(refuse, "127.0.0.1", 0))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    _, edge = await start_api(net, url="https://api.invalid")
    assert "HTTPS_PROXY answered 403" in (await edge.get("/to/api/items/1")).text
    assert asked[0].startswith(b"CONNECT api.invalid:443 ") and KEY.encode() not in asked[0]


async def test_a_command_runs_in_its_folder_with_its_variables(net, tmp_path):
    (tmp_path / "server.py").write_text(
        "import json, os\n"
        "info = {'name': os.environ['NAME'], 'version': '1'}\n"
        "result = {'protocolVersion': '2025-06-18', 'capabilities': {}, 'serverInfo': info}\n"
        "print(json.dumps({'jsonrpc': '2.0', 'id': json.loads(input())['id'], 'result': result}), flush=True)\n"
        "input()\n"
    )
    started = {"dialect": "mcp", "command": [sys.executable, "server.py"], "env": {"NAME": "ehr"}, "cwd": tmp_path}
    edge = await start_edge(net, {"api": started})
    params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    got = await edge.post("/to/api", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params})
    assert got.json()["result"]["serverInfo"]["name"] == "ehr"


async def test_a_peer_gets_sealed_calls_and_its_card_leads_back_through_the_edge(net):
    peer = await net.edge("peer")
    edge = await start_edge(net, {}, "peer")
    del edge.headers["authorization"]
    base = f"{edge.base_url}/token/{token_of(net)}/to/peer"
    card = (await edge.get(f"{base}/.well-known/agent-card.json", headers=VERSION)).json()
    assert (url := card["supportedInterfaces"][0]["url"]).startswith(base)
    assert answer_of(await edge.post(url, json=message(text(f"is {SSN}"), metadata={}), headers=VERSION))
    assert peer.parts[0]["text"] == "is [REDACTED]"
    seen = f"{net.seen['peer']} {peer.headers} {await net.entries('agent')} {await net.entries('peer')}"
    assert token_of(net) not in seen and not net.seen["peer"][-1].startswith(b"{")


async def test_a_peer_cannot_use_the_agents_services(net):
    api, _ = await start_api(net)
    got = await net.plain("peer", "agent").get("/to/api/items/1", headers={"x-api-key": token_of(net)})
    assert (got.status_code, api.calls) == (404, [])


@pytest.mark.parametrize("adapter", ["middleware", "envoy", "transport"])
async def test_each_adapter_reaches_the_services(net, adapter):
    address = f"127.0.0.1:{free_port()}"
    settings = {"home": net.home, "name": "agent", "services": {"api": await service(net, "api", api := Server())}}
    if adapter == "transport":
        client = await net.keep("agent", httpx.AsyncClient(transport=PartsealTransport(**settings)))
        url = "partseal://api/send"
    else:
        settings["outbound_listen"], url = address, "/to/api/send"
        if adapter == "envoy":
            from partseal.adapters.envoy.processor import ExternalProcessor

            app = ExternalProcessor(load_config(ext_proc=True, identity={"proxies": {"peer": "envoy"}}, **settings))
        else:
            app = PartsealMiddleware(Starlette(), **settings)
        await net.keep("agent", lifespan.running(app))
        client = await client_for(net, address)
    assert (await client.post(url, json=[SSN])).status_code == 200
    assert (api.calls[0].body, api.calls[0].headers["authorization"]) == (b'["[REDACTED]"]', f"Bearer {KEY}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("denied_parts", ["refuse", "withhold"])
async def test_a_call_goes_to_the_first_alternative_that_may_read_it(net, stream, denied_parts):
    edit_policy(net, "denied-parts: refuse", f"denied-parts: {denied_parts}")
    more = {"vendor": {"alternatives": ["vendor-2", "api"]}, "vendor-2": {}, "api": {"model": "private"}}
    servers = {name: Server() for name in more}
    services = {name: await service(net, name, servers[name], "openai", **more[name]) for name in more}
    edge = await start_edge(net, services)
    servers["api"].reply = (
        (200, {"content-type": "text/event-stream"}, b"data: [DONE]\n\n") if stream else (200, JSON, b"{}")
    )
    scan = {"type": "file", "file": {"file_data": "data:application/dicom;base64," + base64.b64encode(SCAN).decode()}}
    for content in (SSN, [{"type": "text", "text": SSN}, scan]):
        call = {
            "model": "cheap",
            "stream": stream and content != SSN,
            "messages": [{"role": "user", "content": content}],
        }
        assert (await edge.post("/to/vendor/chat/completions", json=call)).status_code == 200
    sent = {name: [json.loads(call.body) for call in server.calls] for name, server in servers.items()}
    assert {name: [each["model"] for each in calls] for name, calls in sent.items()} == {
        "vendor": ["cheap"],
        "vendor-2": [],
        "api": ["private"],
    }
    assert sent["api"][0]["messages"][0]["content"] == [{"type": "text", "text": "[REDACTED]"}, scan]
    requests = [each for each in await net.entries("agent") if each["origin"] == "agent"]
    assert [(each["recipient"], each["decision"], each.get("detail", {}).get("instead_of")) for each in requests] == [
        ("vendor", "allow", None),
        ("api", "allow", "vendor"),
    ]


async def test_a_call_that_no_alternative_may_read_is_refused_for_the_service_that_was_called(net):
    server = Server()
    services = {"vendor": await service(net, "vendor", server, alternatives="vendor-2")}
    edge = await start_edge(net, services | {"vendor-2": await service(net, "vendor-2", server)})
    assert ((await edge.post("/to/vendor/send", content=SCAN)).status_code, server.calls) == (403, [])
    assert [(each["recipient"], each["decision"]) for each in await net.entries("agent")] == [("vendor", "deny")]
