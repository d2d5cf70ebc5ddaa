"""An MCP server that the edge starts. A small scripted process stands in for one that misbehaves."""

import asyncio
import json
import os
import sys

import pytest

from partseal.model.errors import BadUpstream, TooFast
from partseal.node import stdio, stdio_child
from partseal.node.exchange import Unreachable
from partseal.node.stdio import StdioServer
from partseal.protocols.messages import HttpRequest, Limits

CHILD = """
import json, os, signal, sys, time
def say(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
print("a banner, which is no message", flush=True)
held, heard = [], []
for line in sys.stdin:
    heard.append(call := json.loads(line))
    if "id" not in call or "method" not in call: continue
    params = call.get("params", {})
    name = params.get("name")
    if name == "die": os._exit(1)
    if name == "long": print("x" * 200_000, flush=True)
    if name == "stubborn": signal.signal(signal.SIGTERM, signal.SIG_IGN); say(id=call["id"], result={}); time.sleep(60)
    if name == "flood":
        for _ in range(200): say(method="notifications/message", params={"level": "info", "data": "x"})
        say(id=call["id"], result={}); continue
    if name == "hold":
        say(method="notifications/progress", params={"progressToken": params["_meta"]["progressToken"], "progress": 1})
        held.append(call); continue
    if name == "log": say(method="notifications/message", params={"level": "info", "data": "x"})
    if name == "release":
        for each in reversed(held): say(id=each["id"], result=each["params"]["arguments"])
    if call["method"] == "other": say(id=call["id"], error={"code": -32601, "message": "no"}); continue
    print("219-09-9999" * 10_000, file=sys.stderr)
    say(id=call["id"], result={"pid": os.getpid(), "env": dict(os.environ), "heard": heard})
"""
CURRENT = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
    "progressToken": "p",
}


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setenv("PARTSEAL_HOME", "/keys")
    monkeypatch.setenv("OPENAI_API_KEY", "real")
    started = StdioServer([sys.executable, "-Sc", CHILD], {"GIVEN": "1", "PARTSEAL_AS": "x"}, Limits(body=100_000))
    yield started
    await started.close()


def post(method, session=None, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return HttpRequest("POST", "/", {"mcp-session-id": session} if session else {}, json.dumps(body).encode())


def call(name, session=None, **arguments):
    return post("tools/call", session, name=name, arguments=arguments, _meta=CURRENT)


async def messages(answer):
    found = []
    while chunk := await answer.read():
        found.append(json.loads(chunk.removeprefix(b"event: message\ndata: ")))
    answer.close()
    return found


async def result(server, request, caller="a"):
    return (await messages(await server.ask(request, caller)))[-1]["result"]


async def session(server, caller="a"):
    return (await server.ask(post("initialize"), caller)).headers["mcp-session-id"]


async def test_the_process_gets_a_minimal_environment_and_its_stderr_goes_nowhere(server, capfd):
    env = (await result(server, call("x")))["env"]
    assert env["GIVEN"] == "1" and env["PATH"] == os.environ["PATH"]
    assert not [name for name in env if name.startswith(("PARTSEAL", "OPENAI"))]
    assert "219-09" not in "".join(capfd.readouterr())


async def test_calls_with_one_id_and_one_token_each_get_their_own_answers(server):
    answers = [await server.ask(call("hold", number=number), "a") for number in range(3)]
    await result(server, call("release"))
    for number, answer in enumerate(answers):
        progress, response = await messages(answer)
        assert progress["params"]["progressToken"] == "p"
        assert (response["id"], response["result"]) == (1, {"number": number})


async def test_each_session_and_each_caller_has_its_own_process(server):
    first, second = await session(server), await session(server)
    asked = [(call("x", first), "a"), (call("x", second), "a"), (call("x"), "a"), (call("x"), "b")]
    pids = [(await result(server, *each))["pid"] for each in asked * 2]
    assert len({*pids}) == 4 and pids[:4] == pids[4:]
    assert (await server.ask(call("x", first), "b")).status == 404
    assert (await server.ask(HttpRequest("DELETE", "/", {"mcp-session-id": first}, b""), "a")).status == 200
    assert (await server.ask(call("x", first), "a")).status == 404


async def test_hanging_up_cancels_a_call_without_a_session(server):
    (await server.ask(call("hold"), "a")).close()
    held, cancelled, _ = (await result(server, call("x")))["heard"]
    assert (cancelled["method"], cancelled["params"]) == ("notifications/cancelled", {"requestId": held["id"]})


async def test_a_log_line_names_every_tool_at_work(server):
    answer = await server.ask(call("hold"), "a")
    await result(server, call("log"))
    await result(server, call("release"))
    assert (await messages(answer))[1]["partseal/tools"] == ["log"]


@pytest.mark.parametrize("tool", ["die", "long"])
async def test_a_process_that_dies_or_never_ends_its_line_fails_its_calls_and_is_replaced(server, tool):
    waiting = await server.ask(call("hold"), "a")
    with pytest.raises(BadUpstream):
        await server.ask(call(tool), "a")
    with pytest.raises(BadUpstream):
        await messages(waiting)
    assert len((await result(server, call("x")))["heard"]) == 1


async def test_a_flood_is_not_kept_and_the_answer_still_comes(server, monkeypatch):
    monkeypatch.setattr(stdio_child, "MAX_BACKLOG", 5)
    answer = await server.ask(call("flood"), "a")
    await result(server, call("x"))
    found = await messages(answer)
    assert len(found) <= 8 and found[-1]["result"] == {}


async def test_an_idle_session_gives_way_and_one_at_work_does_not(server, monkeypatch):
    monkeypatch.setattr(stdio, "MAX_PROCESSES", 1)
    idle, busy = await session(server), await session(server)
    assert (await server.ask(call("x", idle), "a")).status == 404
    await server.ask(call("hold", busy), "a")
    with pytest.raises(TooFast):
        await session(server)


async def test_closing_ends_a_process_that_ignores_signals(server, monkeypatch):
    monkeypatch.setattr(stdio_child, "_GRACE", 0.2)
    pid = (await result(server, call("x")))["pid"]
    await result(server, call("stubborn"))
    await server.close()
    async with asyncio.timeout(20):
        while os.path.exists(f"/proc/{pid}"):
            await asyncio.sleep(0.01)
    with pytest.raises(Unreachable):
        await server.ask(call("x"), "a")


async def test_statuses_are_those_of_a_server_over_http(server):
    assert (await server.ask(post("other", _meta=CURRENT), "a")).status == 404
    assert (await server.ask(post("other", await session(server)), "a")).status == 200
    assert (await server.ask(post("ping"), "a")).status == 400
    later = {"mcp-protocol-version": "2027-01-01"}
    assert (await server.ask(call("x")._replace(headers=later), "a")).status == 400
    assert (await server.ask(post("initialize")._replace(headers=later), "a")).status == 404
    assert (await server.ask(HttpRequest("GET", "/", {}, b""), "a")).status == 405


async def test_a_command_that_cannot_start_is_named_as_the_cause():
    with pytest.raises(Unreachable, match="cannot be started: No such file"):
        await StdioServer(["./no-such-program"], {}, Limits()).ask(call("x"), "a")
