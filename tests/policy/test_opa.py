import asyncio
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import ClientSession, web

from partseal.model.errors import InputError, Unavailable
from partseal.model.label import Facts, Label
from partseal.policy import opa
from tests.support.policies import HEALTH_CARE, engine_of, opa_server, path_in
from tests.support.programs import free_port

FAULTY = 'package partseal.teams.t\ndeny contains "t.x" if { input.forwarded; startswith(input.purpose, "x") }'


@pytest.fixture(scope="module")
def url():
    with opa_server() as started:
        yield started


def test_opa_decides_the_published_cases(partseal, shared, url):
    examples = shared / "examples"
    ran = partseal("policy", "test", examples / "hospital.yaml", examples / "hospital.cases.yaml", "--opa", url)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "15 passed, 0 failed")


async def test_two_versions_share_a_server_and_a_built_ins_error_refuses(url):
    async with engine_of(HEALTH_CARE, url) as old, engine_of(HEALTH_CARE + "rego: t.rego", url, t=FAULTY) as new:
        path = path_in(old.policy, "intake", "billing", forwarded=True, purpose="x")
        assert [(await each.decide(Label(), path)).rules for each in (old, new)] == [(), ("t.x",)]
        with pytest.raises(Unavailable):
            await new.decide(Label(), path._replace(purpose=None))


async def test_a_dead_server_refuses_and_a_restarted_one_is_given_the_policy_again():
    port = free_port()
    with pytest.raises(Unavailable):
        await engine_of(HEALTH_CARE, f"http://127.0.0.1:{port}").__aenter__()
    with opa_server(port=port) as url:
        engine = await (running := engine_of(HEALTH_CARE, url)).__aenter__()
    with pytest.raises(Unavailable):
        await engine.label(Facts("text/plain"))
    with opa_server(port=port):
        assert (await engine.label(Facts("text/plain"))).declarations == ("text",)
    await running.__aexit__(None, None, None)


@asynccontextmanager
async def in_front_of(url, answers):
    """Pass requests on to OPA, until `answers` holds a function to answer with instead."""

    async def handle(request):
        if answers:
            return await answers[0]()
        async with session.request(request.method, url + request.path_qs, data=await request.read()) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type="application/json")

    async with ClientSession() as session:
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            await runner.cleanup()


async def test_slow_empty_and_oddly_shaped_answers_refuse(url, monkeypatch):
    bodies = ["", "{}", "[]", "null", "<html>", '{"result": true}', '{"result": false}', '{"result": {}}']
    bodies.append('{"result": {"decision": {"outcome": "readable", "rules": [], "obligations": [], "regions": []}}}')
    answers = []
    async with in_front_of(url, answers) as front, engine_of(HEALTH_CARE, front) as engine:
        path = path_in(engine.policy, "intake", "billing")
        for status, body in [(500, "{}"), *((200, body) for body in bodies)]:
            reply = {"status": status, "text": body, "content_type": "application/json"}
            answers[:] = [lambda reply=reply: asyncio.sleep(0, web.Response(**reply))]
            with pytest.raises(Unavailable):
                await engine.decide(Label(), path)
        with monkeypatch.context() as patched, pytest.raises(Unavailable):
            patched.setattr(opa, "TIMEOUT", 0.05)
            answers[:] = [asyncio.Event().wait]
            await engine.decide(Label(), path)
        answers.clear()
        assert (await engine.decide(Label(), path)).outcome == "readable"


@pytest.mark.parametrize("bad", ["localhost:8181", "http://", "http://u:secret@h", "http://h:x", "http://h/v1/data"])
async def test_a_bad_url_is_named_without_being_repeated(bad):
    with pytest.raises(InputError, match="must look like") as raised:
        await engine_of(HEALTH_CARE, bad).__aenter__()
    assert "secret" not in str(raised.value)


async def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opa_client.opa_async", None)
    with pytest.raises(InputError, match=r"\.\[opa\]"):
        await engine_of(HEALTH_CARE, "http://127.0.0.1:1").__aenter__()
