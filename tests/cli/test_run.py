"""`partseal run` and an outbound-only gateway, as real processes."""

import asyncio
import json
import os
import pty
import re
import signal
import sys

import psutil
import pytest

from partseal.adapters.launch.environment import agent_environment
from partseal.settings.config import load_config
from tests.adapters.test_serving import is_alive, is_refused, until
from tests.support import outbound
from tests.support.openai_mock import OpenAIMock
from tests.support.outbound import KEY, SSN, Server, client_for, service
from tests.support.programs import ROOT, free_port, serving

net, outbound_home = outbound.net, outbound.outbound_home
PARTSEAL = [sys.executable, "-m", "partseal"]
GATEWAY = [*PARTSEAL, "gateway", "--config"]
SERVED = """import sys, partseal, starlette.applications as web
partseal.serve(partseal.PartsealMiddleware(web.Starlette(), config=sys.argv[1]), config=sys.argv[1])"""
WAITS = "sleep 600 & echo $!; wait"


def settings_file(net, services, **more):
    (path := net.home / "agent.yaml").write_text(json.dumps({"home": ".", "as": "agent", "services": services, **more}))
    return path


@pytest.fixture
async def run(net):
    started = []

    async def start(*command, services=None, **options):
        path = settings_file(net, services or {"api": {"url": net.url("api", "http"), "dialect": "mcp"}})
        options = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE, "cwd": ROOT, **options}
        started.append(
            await asyncio.create_subprocess_exec(*PARTSEAL, "run", "--config", path, "--", *command, **options)
        )
        return started[-1]

    yield start
    for each in started:
        if each.returncode is None:
            each.kill()
        await each.wait()


async def test_an_unchanged_agent_calls_its_model_without_the_key(net, run):
    mock = OpenAIMock(KEY)
    gpt = await service(net, "api", mock, "openai")
    script = (
        "import openai, os, sys\n"
        f"openai.OpenAI().chat.completions.create(model='m', messages=[{{'role': 'user', 'content': '{SSN}'}}])\n"
        "print(dict(os.environ), sys.argv[1:]); sys.exit(7)"
    )
    services, env = {"api": gpt | {"url": gpt["url"] + "/v1"}}, os.environ | {"OPENAI_API_KEY": KEY}
    agent = await run(sys.executable, "-c", script, "", "--home", services=services, env=env)
    said = (await agent.communicate())[0].decode()
    assert agent.returncode == 7 and KEY not in said and said.endswith("['', '--home']\n")
    assert "[REDACTED]" in str(mock.requests) and SSN not in str(mock.requests)


async def test_the_anthropic_and_gemini_clients_find_the_edge(net, run):
    server = Server()
    services = {
        name: await service(net, name, server, each) for name, each in (("api", "anthropic"), ("vendor", "gemini"))
    }
    server.reply = 404, {"content-type": "application/json"}, b"{}"
    script = (
        "import anthropic, contextlib, os; from google import genai\n"
        "claude, gemini = anthropic.Anthropic(), genai.Client()\n"
        "for url in (claude.base_url, gemini._api_client._http_options.base_url):\n"
        "    assert str(url).startswith(os.environ['PARTSEAL_OUTBOUND_URL'])\n"
        "with contextlib.suppress(anthropic.NotFoundError): claude.models.list()\n"
        "with contextlib.suppress(genai.errors.ClientError): gemini.models.list()\n"
    )
    assert await (await run(sys.executable, "-c", script, services=services)).wait() == 0
    assert (server.calls[0].headers["x-api-key"], server.calls[1].headers["x-goog-api-key"]) == (KEY, KEY)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 9), (signal.SIGKILL, -9)])
async def test_a_signal_reaches_the_agent_and_nothing_is_left_running(run, number, status):
    agent = await run("sh", "-c", f"trap 'exit 9' HUP; {WAITS}")
    sleeper = int(await agent.stdout.readline())
    await asyncio.to_thread(until, lambda: len(psutil.Process(agent.pid).children()) == 3)
    family = [each.pid for each in psutil.Process(agent.pid).children(recursive=True)]
    assert sleeper in family
    agent.send_signal(number)
    assert await agent.wait() == status
    await asyncio.to_thread(until, lambda: not any(map(is_alive, family)))


async def test_the_agent_has_the_terminal(net):
    ours, theirs = pty.openpty()
    path = settings_file(net, {"api": {"url": net.url("api", "http"), "dialect": "mcp"}})
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [*PARTSEAL, "run", "--config", path, "--", "sh", "-c", 'read a; echo "got $a"; exec sleep 600']
    agent = await asyncio.create_subprocess_exec(sys.executable, "-c", login, *command, stdin=theirs, cwd=ROOT)
    os.close(theirs)
    os.write(ours, b"this\n")
    shown = b""
    while b"got this" not in shown:
        shown += await asyncio.to_thread(os.read, ours, 4096)
    os.write(ours, b"\x03")
    assert await agent.wait() == 130
    os.close(ours)


async def test_a_new_start_clears_the_own_session_unless_another_agent_still_runs(net, run):
    services = {name: await service(net, name, Server()) for name in ("api", "vendor")}
    script = (
        "import os, sys, httpx\n"
        "edge = httpx.Client(headers={'x-api-key': os.environ['PARTSEAL_AGENT_TOKEN']})\n"
        "status = edge.post(os.environ['PARTSEAL_URL_VENDOR'] + '/send', json='hello').status_code\n"
        "edge.get(os.environ['PARTSEAL_URL_API'] + '/items/all').raise_for_status()\n"
        "print(status, flush=True); sys.stdin.read()"
    )

    async def start():
        agent = await run(sys.executable, "-c", script, services=services, stdin=asyncio.subprocess.PIPE)
        return agent, int(await agent.stdout.readline())

    (first, fresh), (second, shared) = await start(), await start()
    await asyncio.gather(first.communicate(b""), second.communicate(b""))
    third, anew = await start()
    await third.communicate(b"")
    assert (fresh, shared, anew) == (200, 403, 200)
    assert [each["detail"]["cause"] for each in await net.entries("agent", "session-clear")] == ["run"]


def test_a_missing_program_is_named(net, partseal):
    path = settings_file(net, {"api": {"url": "https://127.0.0.1", "dialect": "mcp"}})
    assert partseal("run", "--config", path, "--", "./absent")[::2] == (
        2,
        "./absent: this program was not found, or cannot be run\n",
    )


def test_the_environment_points_each_sdk_at_its_first_service_and_holds_no_providers_key(net):
    dialects = {"z": "openai", "a": "openai", "g": "gemini", "my-ehr": "mcp"}
    services = {
        name: {"url": "https://a.example", "dialect": dialect, "key-file": "real.key"}
        for name, dialect in dialects.items()
    }
    config = load_config(settings_file(net, services, peers={"peer": "https://b"}), outbound_listen="127.0.0.1:1")
    gone = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "GROQ_API_KEY")
    kept = {"PATH": "/bin", "OPENAI_MAX_TOKENS": "5", "DB_PASSWORD": "p", "http_proxy": "http://p"}
    given = {**dict.fromkeys(gone, "k"), "MINE": f"Bearer {KEY}", "GOOGLE_GENAI_USE_VERTEXAI": "1", "NO_PROXY": "x"}
    edge = "http://127.0.0.1:1"
    environment = agent_environment(config, "T", given | kept)
    assert {name: value for name, value in environment.items() if not re.search("TRACING|SPANS|OTEL", name)} == kept | {
        **dict.fromkeys(("OPENAI_API_KEY", "GOOGLE_API_KEY", "GEMINI_API_KEY", "PARTSEAL_AGENT_TOKEN"), "T"),
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE", "PARTSEAL_URL_Z"), f"{edge}/to/z"),
        **dict.fromkeys(("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL", "PARTSEAL_URL_G"), f"{edge}/to/g"),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "x,127.0.0.1"),
        "GEMINI_API_BASE": f"{edge}/to/g/v1beta",
        "PARTSEAL_URL_A": f"{edge}/to/a",
        "PARTSEAL_URL_MY_EHR": f"{edge}/to/my-ehr",
        "PARTSEAL_URL_PEER": f"{edge}/to/peer",
        "PARTSEAL_OUTBOUND_URL": edge,
    }


def test_traces_hold_no_prompts_and_go_only_to_an_exporter_that_was_named(net):
    config = load_config(settings_file(net, {}), outbound_listen="127.0.0.1:1")
    langsmith = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2")
    content = ("ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
    given = dict.fromkeys(langsmith + content, "true") | {"OPENAI_AGENTS_DISABLE_TRACING": "0"}
    given |= {"OTEL_METRICS_EXPORTER": "otlp", "OTEL_SEMCONV_STABILITY_OPT_IN": "http"}
    expected = dict.fromkeys(langsmith + content, "false") | {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_METRICS_EXPORTER": "otlp",
        "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_unredacted_attributes=,http",
    }
    assert expected.items() <= agent_environment(config, "T", given).items()


@pytest.mark.parametrize(("command", "workers"), [(GATEWAY, 1), (GATEWAY, 2), ([sys.executable, "-c", SERVED], 2)])
async def test_an_edge_that_only_calls_out_keeps_its_port_and_drains(net, partseal, command, workers):
    api, port, arrived, go_on = Server(), free_port(), asyncio.Event(), asyncio.Event()

    async def slowly():
        arrived.set()
        await go_on.wait()
        return 200, {"content-type": "text/plain"}, b"late"

    api.reply = slowly
    more = {"outbound-listen": f"127.0.0.1:{port}", "workers": workers}
    path = settings_file(net, {"api": await service(net, "api", api)}, **more)
    with serving([*command, path], port, cwd=ROOT) as gateway:
        assert "Address already in use" in partseal("gateway", "--config", path).err
        call = asyncio.create_task((await client_for(net, f"127.0.0.1:{port}")).get("/to/api/items/1"))
        await arrived.wait()
        gateway.terminate()
        await asyncio.to_thread(until, lambda: is_refused(port))
        go_on.set()
        assert ((await call).text, await asyncio.to_thread(gateway.wait)) == ("late", 0)
