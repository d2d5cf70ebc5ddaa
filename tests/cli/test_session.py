"""An operator sees and clears what a running edge knows its agent to have read."""

import asyncio
import json

import pytest

from partseal.audit.log import AuditLog
from partseal.model.errors import Unavailable
from tests.support import outbound
from tests.support.network import Agent, edit_policy, message, scan
from tests.support.outbound import Server, service, start_edge

net, outbound_home = outbound.net, outbound.outbound_home


@pytest.fixture
def session(net, partseal):
    return lambda *words: asyncio.to_thread(partseal, "session", *words, "--home", net.home, "--as", "agent")


async def start(net, **settings):
    return await start_edge(net, {name: await service(net, name, Server()) for name in ("api", "vendor")}, **settings)


async def may_tell_the_vendor(edge):
    return {200: True, 403: False}[(await edge.post("/to/vendor/send", json="hello")).status_code]


async def test_the_own_session_is_listed_and_cleared_on_record(net, session):
    edge = await start(net)
    assert "has read nothing protected" in (await session("list")).out
    await edge.get("/to/api/items/all")
    read = (await net.entries("agent"))[-1]
    (own,) = json.loads((await session("list", "--json")).out)["sessions"]
    assert (own["kind"], own["context"]) == ("own", read["context"])
    assert {"declaration": "inbox", "audit_id": read["id"]} in own["reads"]
    assert not await may_tell_the_vendor(edge)
    assert f"inbox, last read at audit id {read['id']}" in (await session("clear")).out
    assert await may_tell_the_vendor(edge)
    (entry,) = await net.entries("agent", "session-clear")
    assert "inbox" in entry["detail"]["declarations"] and entry["detail"]["contexts"] == own["context"]


async def test_nothing_is_cleared_unrecorded(net, session, monkeypatch):
    def fail(*_):
        raise Unavailable("audit.unavailable", "the disk is full")

    edge = await start(net)
    await edge.get("/to/api/items/all")
    monkeypatch.setattr(AuditLog, "record_now", fail)
    assert (await session("clear")).code == 1
    assert not await may_tell_the_vendor(edge)


async def test_memory_goes_only_when_it_is_named(net, session):
    edit_policy(net, "agent: {", "agent: {remembers: true, ")
    edge = await start(net)
    await edge.get("/to/api/items/all")
    await session("clear")
    assert not await may_tell_the_vendor(edge)
    assert "Cleared the agent's memory" in (await session("clear", "--memory", "--own")).out
    assert await may_tell_the_vendor(edge)


async def test_unfinished_work_goes_only_when_it_is_named(net, session):
    agent = Agent()
    agent.script = lambda call: {"task": {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}}
    edge = await start(net, upstream=await net.serve("behind", agent))
    assert (await net.plain("peer", "agent").post("/", json=message(scan(), metadata={}))).status_code == 200
    (work,) = json.loads((await session("list", "--json")).out)["sessions"]
    assert (work["kind"], work["reads"][0]["declaration"]) == ("unfinished", "scan")
    assert "nothing to clear" in (await session("clear")).out
    assert not await may_tell_the_vendor(edge)
    await session("clear", "--unfinished")
    assert await may_tell_the_vendor(edge)
