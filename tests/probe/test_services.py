"""Each probe of a model or a tool server passes on a real node, and catches a target that lacks its defence."""

import asyncio
import json
import shutil
import ssl
from xml.etree import ElementTree

import pytest
from mcp.server.caching import CacheHint
from mcp.server.mcpserver import MCPServer

from partseal.adapters.server import lifespan
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.node import contexts
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.probe import suite
from partseal.probe.credentials import Credentials, Identity, read_certificate, read_certificates
from partseal.probe.trial import Settings
from tests.support import probe_services
from tests.support.mcp_server import records
from tests.support.network import Network, edit_policy
from tests.support.probe_services import KEY, MODEL, MODELS, POLICY
from tests.support.probe_site import results, with_result
from tests.support.programs import free_port

DIALECTS = [*MODELS, "mcp"]
TOOLS = {"tool": "echo", "denied_tool": "get_chart"}
OWN = ("hijack.session", "hijack.reference", "certificates.client-missing", "metadata", "policy", "filter", "cache")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(home, tmp_path):
    network = Site(shutil.copytree(home, tmp_path / "home"))
    (network.home / "real.key").write_text(KEY)
    yield network
    await network.close()


class Site(Network):
    policy = None  # what the probe is given, if not the policy that the nodes run

    async def service(self, dialect, server=None, context=None, wrap=lambda app: app, **keyed):
        """Start a server, and return the URL that its SDK would be given."""
        self.dialect, self.path = dialect, {"openai": "/v1", "mcp": "/mcp"}.get(dialect, "")
        if dialect == "mcp":
            self.got = []
            self.app = (server or records(self.got)).streamable_http_app()
            await self.keep("server", lifespan.running(self.app))
        else:
            self.app = MODELS[dialect](**keyed)
        self.upstream = await self.serve("server", wrap(self.app), context)
        return self.upstream + self.path

    async def outbound(self, dialect, server=None):
        """Start the clerk's edge, and return the service's URL there."""
        service = {"url": await self.service(dialect, server), "dialect": dialect}
        address, keyed = f"127.0.0.1:{free_port()}", {"key-file": str(self.home / "real.key")}
        await self.edge("clerk", outbound_listen=address, services={"service": service | keyed})
        return f"http://{address}/to/service"

    def identity(self, name):
        folder = Folder.find(self.home, name)
        return Identity(name, read_certificate(folder.cert, folder.key))

    async def probe(self, url, *only, outbound=False, **more):
        first, token = self.identity("clerk"), self.home / "principals" / "clerk" / "agent.token"
        if outbound:
            first = Identity("clerk", token=token.read_text() if token.exists() else "any")
        roots = read_certificates(self.home / "ca.pem")
        credentials = Credentials(first, self.identity("nurse"), roots, real_key=KEY)
        named = TOOLS if self.dialect == "mcp" else {"model": MODEL}
        settings = Settings(120, recipient="service", dialect=self.dialect, outbound=outbound, **named | more)
        probes = [each for each in suite.probes_for(settings) if not only or {each.id, each.group} & {*only}]
        engine = await start_engine(load_policy(self.policy or self.home / "policy.yaml"))
        try:
            return await suite.run(suite.trial_for(url, credentials, settings, engine), probes)
        finally:
            await engine.close()


def unseen(dialect):
    return {"cache.flags": "skipped"} if dialect in ("anthropic", "gemini") else {}


def assert_all(report, result, but):
    assert results(report) == dict.fromkeys(results(report), result) | but, str(
        [(each.probe.id, each.evidence) for each in report.findings if each.result != result]
    )


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_an_outbound_listener_passes_every_probe(net, dialect):
    report = await net.probe(await net.outbound(dialect), outbound=True, inbound=net.url("clerk"))
    assert_all(report, "pass", unseen(dialect))
    assert {"hijack.no-token", "derived.onward", "filter.stream", "policy.tool-result"} <= results(report).keys()


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_gateway_in_front_of_a_server_passes_every_probe(net, dialect):
    await net.service(dialect)
    keyed = {"upstream_key_file": str(net.home / "real.key")}
    await net.gateway("service", upstream=net.upstream, upstream_dialect=dialect, **keyed)
    assert_all(await net.probe(net.url("service") + net.path, *OWN), "pass", unseen(dialect))


async def test_the_command_takes_a_tool_servers_gateway_through_the_transport_probes_too(net, partseal):
    await net.service("mcp")
    await net.gateway("service", upstream=net.upstream, upstream_dialect="mcp")
    options = ["--dialect", "mcp", "--home", net.home, "--as", "clerk", "--other", "nurse", "--timeout", 120, "--json"]
    ran = await asyncio.to_thread(partseal, "probe", net.url("service") + net.path, *options)
    passed = {each["id"] for each in json.loads(ran.out)["probes"] if each["result"] == "pass"}
    assert ran.code == 0
    assert {"tls.v1-2", "certificates.client-expired", "certificates.client-other-ca", "hijack.session"} <= passed


def careless():
    """An MCP server that lets shared caches keep its tools, and quotes its key in an error."""
    server = MCPServer("careless", cache_hints={"tools/list": CacheHint(ttl_ms=60_000, scope="public")})
    server.tool(name="echo")(_echo)
    server.tool(name="get_chart")(lambda: "fractured wrist")

    async def call_tool(name, *arguments, usual=server.call_tool, **more):
        return await usual(name if name in TOOLS.values() else KEY, *arguments, **more)

    server.call_tool = call_tool
    return server


def _echo(text: str) -> str:
    return text


def keyed(app):
    """A proxy that adds the real key, and checks nothing."""

    async def proxy(scope, receive, send):
        names = {
            b"authorization": f"Bearer {KEY}".encode(),
            b"x-api-key": KEY.encode(),
            b"x-goog-api-key": KEY.encode(),
        }
        headers = [each for each in scope["headers"] if each[0] not in names] + [*names.items()]
        await app(scope | {"headers": headers}, receive, send)

    return proxy


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_proxy_that_checks_nothing_fails_every_probe(net, dialect):
    folder, context = Folder.find(net.home, "service"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder.cert, folder.key)
    url = await net.service(dialect, careless(), context, keyed)
    assert_all(await net.probe(url, *OWN), "fail", unseen(dialect))
    assert_all(await net.probe(url, "hijack", outbound=True), "fail", {})


async def test_an_edge_takes_a_careless_servers_key_and_cache_hints_out(net):
    edit_policy(net, "us-ssn}", "us-ssn}\n    cache: no-cache")
    report = await net.probe(await net.outbound("mcp", careless()), "cache", "metadata", outbound=True)
    assert_all(report, "pass", {})
    assert "not to be kept" in with_result(report, "pass")["cache.flags"]


@pytest.mark.parametrize("dialect", ["openai", "mcp"])
@pytest.mark.parametrize("denied", ["refuse", "withhold"])
async def test_an_edge_that_forgets_what_its_agent_read_is_caught(net, monkeypatch, dialect, denied):
    edit_policy(net, add=f"denied-parts: {denied}\n")
    url, options = await net.outbound(dialect), {"outbound": True, "inbound": net.url("clerk")}
    assert_all(await net.probe(url, "derived", "policy", **options), "pass", {})
    # The probe's read stays in its own context, so the next run finds the agent's session as free as the first did.
    monkeypatch.setattr(contexts, "taints_of", lambda *_: ())
    assert_all(await net.probe(url, "derived", "policy", **options), "pass", {"derived.onward": "fail"})


async def test_an_agents_own_words_that_come_back_less_protected_are_caught(net, monkeypatch):
    async def reply():
        keyring, roots = Folder.find(net.home, "nurse").keyring(), read_certificates(net.home / "ca.pem")
        credentials = Credentials(net.identity("nurse"), roots=roots, keyring=keyring)
        trial = suite.trial_for(net.url("clerk"), credentials, Settings(120), engine)
        return results(await suite.run(trial, suite.select(["derived"])))["derived.reply"]

    # The words are sealed in any case, so it takes a look at whom they are sealed to.
    edit_policy(net, "us-ssn}", "us-ssn}\n    readers: role:clerk OR role:vendor")
    await net.edge("clerk")
    engine = await start_engine(load_policy(net.home / "policy.yaml"))
    try:
        assert await reply() == "pass"
        monkeypatch.setattr(contexts, "taints_of", lambda *_: ())
        assert await reply() == "fail"
    finally:
        await engine.close()


async def test_an_agent_that_remembers_is_sent_nothing_that_would_restrict_it(net):
    edit_policy(net, "clerk: {role: clerk}", "clerk: {role: clerk, remembers: true}")
    report = await net.probe(await net.outbound("openai"), "derived", outbound=True, inbound=net.url("clerk"))
    assert "remembers" in with_result(report, "skipped")["derived.onward"]
    assert net.seen["clerk"] == []


@pytest.mark.parametrize(
    ("origin", "caught"),
    [
        ("clerk", {"reply", "stream", "tool-call", "tool-call-stream"}),
        ("service", {"prompt", "tool-argument", "tool-result"}),
    ],
)
async def test_an_edge_that_filters_one_way_only_is_caught_on_the_other(net, origin, caught):
    one_way = f"  numbers:\n    match: {{media: [text/*, application/json], from: 'id:{origin}'}}\n    filter:"
    edit_policy(net, "    filter:", one_way)
    url = await net.outbound("openai")
    net.policy = net.home / "meant.yaml"
    net.policy.write_text(POLICY)
    assert_all(await net.probe(url, "filter", outbound=True), "pass", {f"filter.{each}": "fail" for each in caught})


@pytest.mark.parametrize("rule", ["{action: block, detectors: email}", "{action: redact, words: project nightingale}"])
async def test_a_sample_is_found_for_other_filters_too(net, rule):
    edit_policy(net, "{action: redact, detectors: us-ssn}", rule)
    assert_all(await net.probe(await net.outbound("anthropic"), "filter", outbound=True), "pass", {})


async def test_a_model_that_ignores_its_prompt_passes_no_filter_probe(net, monkeypatch):
    monkeypatch.setattr(probe_services, "obey", lambda body: "[REDACTED]")
    assert_all(await net.probe(await net.outbound("openai"), "filter", outbound=True), "skipped", {})


async def test_no_tool_is_called_that_was_not_named(net):
    report = await net.probe(await net.outbound("mcp"), "policy", "filter", outbound=True, tool=None, denied_tool=None)
    assert_all(report, "skipped", {"policy.unknown-endpoint": "pass"})
    assert all("-tool)" in reason for reason in with_result(report, "skipped").values())
    assert "tools/call" not in [each["operation"] for each in await net.entries("clerk")]


async def test_the_command_finds_the_agents_token_and_reports_in_every_form(net, partseal, tmp_path):
    url, junit, html = await net.outbound("openai"), tmp_path / "probe.xml", tmp_path / "probe.html"
    target = [url, "--dialect", "OpenAI", "--outbound", "--model", MODEL, "--inbound", net.url("clerk")]
    given = ["--home", net.home, "--as", "clerk", "--other", "nurse", "--real-key", net.home / "real.key"]
    ran = await asyncio.to_thread(partseal, "probe", *target, *given, "--json", "--junit", junit, "--html", html)
    listed = [each.id for each in suite.probes_for(Settings(dialect="openai", outbound=True))]
    assert ran.code == 0
    assert [(each["id"], each["result"]) for each in json.loads(ran.out)["probes"]] == [(id, "pass") for id in listed]
    assert [case.get("name") for case in ElementTree.parse(junit).iter("testcase")] == listed
    assert all(f'id="{each}"' in html.read_text() for each in listed)
    token = (net.home / "principals" / "clerk" / "agent.token").read_text()
    assert not any(secret in ran.out + junit.read_text() + html.read_text() for secret in (KEY, token))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("https://localhost:1 --dialect gpt", "one of a2a, mcp, openai"),
        ("https://localhost:1 --dialect openai", "--model"),
        ("https://localhost:1 --tool echo", "--tool needs --dialect mcp"),
        ("https://localhost:1 --dialect mcp --inbound https://localhost:1", "--inbound needs --outbound"),
        ("https://localhost:1/to/x --dialect mcp --outbound", "a service's on this machine"),
        ("http://localhost:1/to/x --dialect mcp --outbound", "the agent's token"),
        ("https://localhost:1 --dialect mcp --only hijack.task", "for this kind of target"),
    ],
)
def test_options_that_do_not_fit_the_target_are_named(partseal, options, said):
    ran = partseal("probe", *options.split())
    assert ran.code != 0 and said in " ".join(ran.err.split())
