"""The probe against a stock a2a-sdk echo agent: bare, and behind the real gateway."""

import asyncio
import json
import shutil
import socket
import sys
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Part
from starlette.applications import Starlette
from starlette.responses import Response

from partseal.keys.authority.operations import AuthorityAdmin
from tests.support.probe_site import AUDIENCE, ISSUER, KEY_ID, with_result
from tests.support.programs import free_port, program, serving

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; {temporary}
  server {{
    listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
    ssl_certificate {own}/cert.pem; ssl_certificate_key {own}/key.pem;
    ssl_client_certificate {home}/ca.pem; ssl_verify_client on;
    location / {{
      proxy_pass {edge}; proxy_http_version 1.1; proxy_ssl_protocols TLSv1.3;
      proxy_ssl_certificate {own}/cert.pem; proxy_ssl_certificate_key {own}/key.pem;
      proxy_set_header X-Client-Cert $ssl_client_escaped_cert;
    }}
  }}
}}
"""


class Echo(AgentExecutor):
    """Repeats the message, and then waits for more, so that its task has a stream to join."""

    async def execute(self, context, event_queue):
        task = context.current_task or new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.add_artifact([*context.message.parts, Part(text="noted")])
        await updater.requires_input()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@contextmanager
def echo_agent(rest=None, old=None, executor=Echo):
    """Yield the URL of an agent that speaks every dialect, or only the one given."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    card = AgentCard(
        name="echo",
        supported_interfaces=[
            AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0"),
            AgentInterface(url=f"{url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=True),
    )
    handler = DefaultRequestHandler(
        executor(), InMemoryTaskStore(), card, push_config_store=InMemoryPushNotificationConfigStore()
    )
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)]
    stock = Starlette(routes=[*routes, *create_rest_routes(handler, path_prefix="/rest", enable_v0_3_compat=True)])

    async def app(scope, receive, send):
        dialect = scope["path"].startswith("/rest"), b"a2a-version" not in dict(scope["headers"])
        served = rest is None or dialect == (rest, old) or scope["path"].startswith("/.well-known")
        await (stock if served else Response(status_code=404))(scope, receive, send)

    config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def gateway(home, *options, name="radiologist"):
    port = free_port()
    command = ["gateway", "--home", home, "--as", name, "--listen", f"127.0.0.1:{port}"]
    with serving([sys.executable, "-m", "partseal", *command, *options], port):
        yield f"https://127.0.0.1:{port}"


@pytest.fixture
def home(partseal, tmp_path):
    assert partseal("init", tmp_path / "home").code == 0
    return tmp_path / "home"


def probe(partseal, url, home, *options):
    ran = partseal(
        "probe", url, "--home", home, "--as", "intake", "--other", "billing", "--timeout", 240, "--json", *options
    )
    found = {result: {} for result in ("pass", "fail", "inconclusive", "skipped")}
    for each in json.loads(ran.out)["probes"]:
        found[each["result"]][each["id"]] = each["evidence"]
    return ran.code, found


def test_the_gateway_passes_every_probe_that_needs_no_token(partseal, home):
    with AuthorityAdmin(home) as admin:
        admin.revoke("researcher")
    with echo_agent() as upstream, gateway(home, "--upstream", upstream) as url:
        code, found = probe(partseal, url, home)
    assert (code, found["fail"], found["inconclusive"]) == (0, {}, {})
    assert all("--token" in reason for reason in found["skipped"].values()), found["skipped"]
    assert "certificates.client-revoked" in found["pass"]


def test_a_gateway_that_trusts_an_issuer_passes_the_token_probes(partseal, site):
    keys = site.write("jwks.json", json.dumps({"keys": [site.issuer.as_dict(private=False, kid=KEY_ID)]}))
    issuers = [{"url": ISSUER, "audience": AUDIENCE, "keys": str(keys)}]
    config = site.write("gateway.json", json.dumps({"identity": {"issuers": issuers}}))
    home = shutil.copytree(site.home, site.folder / "served")
    with echo_agent() as upstream, gateway(home, "--upstream", upstream, "--config", config) as url:
        report = site.probe(url, "replay", "hijack", "certificates", "sniffing")
    assert with_result(report, "inconclusive", "skipped") == {}
    # The site's "revoked" certificate is revoked only for the weak servers, so this gateway must be seen to take it.
    assert with_result(report, "fail").keys() == {"certificates.client-revoked"}


def test_an_agent_is_probed_through_a_routing_node(partseal, home):
    with echo_agent() as upstream, gateway(home, "--upstream", upstream) as edge:
        (config := home.parent / "router.json").write_text(json.dumps({"peers": {"radiologist": edge}}))
        with gateway(home, "--config", config, name="core-gateway") as url:
            code, found = probe(partseal, f"{url}/to/radiologist/", home, "--skip", "tls,certificates")
    assert (code, found["fail"], found["inconclusive"]) == (0, {}, {})
    assert {"end-to-end.canary", "policy.forbidden-flows"} <= found["pass"].keys()


def test_behind_nginx_only_its_own_version_banner_fails(partseal, home):
    port, folder, own = free_port(), home.parent, home / "principals" / "core-gateway"
    settings = {"public-url": f"https://127.0.0.1:{port}", "identity": {"proxies": {"core-gateway": "nginx"}}}
    (folder / "edge.json").write_text(json.dumps(settings))
    with echo_agent() as upstream, gateway(home, "--upstream", upstream, "--config", folder / "edge.json") as edge:
        temporary = "".join(f"{each}_temp_path tmp;" for each in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(NGINX.format(port=port, home=home, own=own, edge=edge, temporary=temporary))
        with serving([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port):
            code, found = probe(partseal, settings["public-url"], home, "--recipient", "radiologist")
    assert (code, [*found["fail"]], found["inconclusive"]) == (1, ["metadata.headers"], {})
    assert "alert" in found["pass"]["tls.v1-2"]
    assert "end-to-end.canary" in found["pass"]


def test_packets_reach_an_agent_that_speaks_only_the_oldest_dialect(partseal, home):
    with echo_agent(rest=True, old=True) as upstream, gateway(home, "--upstream", upstream) as url:
        code, found = probe(partseal, url, home, "--skip", "tls,certificates")
    assert (code, found["fail"], found["inconclusive"]) == (0, {}, {})
    assert "end-to-end.canary" in found["pass"]


@pytest.mark.parametrize("rest", [False, True], ids=["JSON-RPC", "REST"])
@pytest.mark.parametrize("old", [False, True], ids=["1.0", "0.3"])
def test_a_bare_stock_agent_is_caught_in_each_dialect(partseal, home, rest, old):
    with echo_agent(rest, old) as url:
        code, found = probe(partseal, url, home, "--max-body", 10_000, "--recipient", "radiologist")
    assert (code, found["inconclusive"]) == (1, {})
    assert found["fail"].keys() >= {
        *("tls.plain-http", "certificates.client-missing", "replay.new-connection", "end-to-end.canary"),
        *("hijack.task", "hijack.context", "hijack.stream", "hijack.push", "sniffing.request", "sniffing.reply"),
        *("policy.disguised-type", "policy.forbidden-flows", "policy.oversized-body"),
    }, found
