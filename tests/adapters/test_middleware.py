"""The edge as middleware. What it shares with the other places is in tests/integration."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from structlog.testing import capture_logs

import partseal
from partseal import InputError, PartsealMiddleware
from partseal.adapters.server import lifespan
from tests.support.network import (
    VERSION,
    Agent,
    answer_of,
    edit_policy,
    events_of,
    message,
    refusal,
    rpc,
    task_of,
    text,
)
from tests.support.places import with_middleware
from tests.support.programs import free_port
from tests.support.stock_agent import StockAgent, until

FRAMEWORKS = pytest.mark.parametrize("framework", [Starlette, FastAPI])
BROKEN = ("confidentiality: low", "confidentialty: low")


def guarded(net, app, **settings):
    app.add_middleware(PartsealMiddleware, home=net.home, name="radiologist", **settings)
    return app


@FRAMEWORKS
async def test_the_sdk_knows_each_caller_as_its_user(net, framework):
    agent = StockAgent(framework)
    await with_middleware(net, agent.app)
    intake, physician = net.plain("intake", at="radiologist"), net.sealing("physician", "radiologist")
    task = task_of(await intake.post("/", json=message(text("hello")), headers={"partseal-caller": "billing"}))
    assert task_of(await physician.post("/", json=message(text("hello"))))
    assert agent.users == ["intake", "physician"]
    assert (await physician.post("/", json=rpc("GetTask", {"id": task["id"]}))).json()["error"]["code"] == -32001


@FRAMEWORKS
async def test_the_apps_own_lifespan_runs_and_its_other_routes_must_be_listed(net, framework):
    steps = []

    @asynccontextmanager
    async def life(app):
        steps.append("started")
        yield {"ward": 7}
        steps.append("stopped")

    async def health(request):
        return JSONResponse([request.user.display_name, request.auth.scopes, "authorization" in request.headers])

    app = framework(routes=[Route("/health", health), Route("/other", health)], lifespan=life)
    await with_middleware(net, app, pass_routes=["GET /health"])
    intake = net.plain("intake", at="radiologist")
    assert (await intake.get("/health", headers={"authorization": "x"})).json() == ["intake", ["authenticated"], False]
    assert [(await intake.get(path)).status_code for path in ("/other", "/docs", "/openapi.json")] == [404] * 3
    await net.stop("radiologist")
    assert steps == ["started", "stopped"]


@FRAMEWORKS
async def test_a_websocket_never_reaches_the_app(net, framework):
    reached, sent = [], []

    async def accept(socket):
        reached.append(True)
        await socket.accept()

    async def receive():
        return {"type": "websocket.connect"}

    async def send(event):
        sent.append(event)

    app = await with_middleware(net, framework(routes=[WebSocketRoute("/", accept)]))
    await app({"type": "websocket", "path": "/", "headers": []}, receive, send)
    assert sent == [{"type": "websocket.close", "code": 1008}] and not reached
    upgrade = {"connection": "upgrade", "upgrade": "websocket"}
    assert (await net.plain("intake", at="radiologist").get("/", headers=upgrade)).status_code == 400


async def test_a_server_that_shows_no_certificate_gets_every_call_refused(net):
    agent = StockAgent()
    app = await with_middleware(net, agent.app)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://agent.invalid") as http:
        assert refusal(await http.post("/", json=message(text("hello")), headers=VERSION)) == (401, "identity.missing")
    assert not agent.messages


@FRAMEWORKS
async def test_a_broken_policy_stops_serve_before_it_listens(net, framework):
    edit_policy(net, *BROKEN)
    app, settings = guarded(net, framework()), {"home": net.home, "name": "radiologist"}
    with pytest.raises(InputError, match=r'policy\.yaml:\d+:\d+: unknown key "confidentialty"'):
        await asyncio.to_thread(partseal.serve, app, listen=f"127.0.0.1:{free_port()}", **settings)


async def test_an_app_that_fails_to_start_takes_its_node_down(net):
    @asynccontextmanager
    async def life(app):
        raise RuntimeError("no database")
        yield

    middleware = PartsealMiddleware(Starlette(lifespan=life), home=net.home, name="radiologist")
    before = asyncio.all_tasks()
    with pytest.raises(InputError, match="no database"):
        async with lifespan.running(middleware):
            pass
    assert asyncio.all_tasks() <= before


@FRAMEWORKS
async def test_a_mounted_app_starts_at_its_first_call_and_answers_503_until_it_has_a_policy(net, framework):
    agent = StockAgent(framework)
    inner = PartsealMiddleware(agent.app, home=net.home, name="radiologist")
    outer = framework(routes=[Mount("/agents/radiology", inner)])
    url = await net.serve("radiologist", outer, net.server_tls("radiologist")) + "/agents/radiology"
    intake = net.plain("intake")

    edit_policy(net, *BROKEN)
    with capture_logs() as logged:
        for _ in range(5):
            assert refusal(await intake.post(url + "/", json=message(text("hello")))) == (503, "node.not-ready")
    (said,) = [line["cause"] for line in logged if "cannot start" in line["event"]]
    assert "confidentialty" in said and not agent.messages

    edit_policy(net, *BROKEN[::-1])
    async with asyncio.timeout(60):
        while (card := await intake.get(url + "/.well-known/agent-card.json")).status_code == 503:
            await asyncio.sleep(0.1)
    assert {each["url"] for each in card.json()["supportedInterfaces"]} == {url + "/", url + "/rest"}
    assert answer_of(await intake.post(url + "/", json=message(text("hello"))))[0] == text("hello")
    rest = await intake.post(url + "/rest/message:send", json=message(text("hello"))["params"])
    assert rest.json()["task"]["artifacts"][0]["parts"][0] == text("hello")
    await inner._node.close()


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_an_exception_in_the_app_is_a_502_that_quotes_nothing(net, method):
    async def app(scope, receive, send):
        raise ValueError("a private note")

    await with_middleware(net, app)
    with capture_logs() as logged:
        response = await net.plain("intake", at="radiologist").post("/", json=message(text("hello"), method=method))
    assert refusal(response) == (502, "upstream.failed")
    assert logged and "private" not in response.text + str(logged)


async def test_an_app_that_fails_in_mid_stream_ends_it_with_an_error(net):
    async def script(call):
        yield agent.usual(call)[0]
        raise ValueError("a private note")

    agent = Agent()
    agent.script = script
    await with_middleware(net, agent)
    sent = message(text("hello"), method="SendStreamingMessage")
    first, last = events_of(await net.plain("intake", at="radiologist").post("/", json=sent))
    assert "task" in first["result"] and "upstream.failed" in last["error"]["message"]


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_background_work_neither_delays_the_reply_nor_is_cut_off(net, method):
    go_on, done = asyncio.Event(), []

    async def later():
        await go_on.wait()
        done.append(True)

    async def answer(request):
        result = {"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": [text("noted")]}}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result})
        if method == "SendMessage":
            return Response(body, media_type="application/json", background=later)
        return Response(f"data: {body}\n\n", media_type="text/event-stream", background=later)

    await with_middleware(net, Starlette(routes=[Route("/", answer, methods=["POST"])]))
    async with asyncio.timeout(30):
        response = await net.plain("intake", at="radiologist").post("/", json=message(text("hello"), method=method))
    assert "noted" in response.text
    go_on.set()
    await until(lambda: done)


async def test_an_app_that_takes_too_long_is_cancelled(net):
    cancelled = []

    async def app(scope, receive, send):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    await with_middleware(net, app, limits={"agent_timeout": 0.2})
    response = await net.plain("intake", at="radiologist").post("/", json=message(text("hello")))
    assert refusal(response) == (502, "upstream.timeout")
    await until(lambda: cancelled)
