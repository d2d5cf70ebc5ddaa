"""What /readyz and the metrics say of a node, and a stream whose log goes."""

import asyncio
import math
import time
from types import SimpleNamespace

import httpx
import pytest

from partseal.adapters.server.admin import Admin
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.node import readiness
from tests.support.network import artifact_update, message, refusal, text
from tests.support.streams import TASK, stream

DAY = 86400


@pytest.fixture
async def ask():
    """Ask an admin port whose app knows nothing of the node, as with the middleware."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(Admin(lambda: True)), base_url="http://admin") as client:
        yield client.get


async def causes(ask):
    response = await ask("/readyz")
    first, *rest = response.text.splitlines()
    assert (response.status_code, first) == ((503, "not ready") if rest else (200, "ready"))
    return [line.partition(":")[0] for line in rest]


def set_clock(monkeypatch, days):
    monkeypatch.setattr(readiness, "time", SimpleNamespace(time=lambda: time.time() + days * DAY))


@pytest.mark.parametrize(("days", "count"), [(91, 1), (100_000, 2), (-30, 2)])
async def test_a_certificate_that_is_out_of_date_is_a_cause(net, ask, monkeypatch, days, count):
    await net.edge("physician")
    set_clock(monkeypatch, days)
    assert await causes(ask) == ["certificate.expired"] * count
    set_clock(monkeypatch, 0)
    assert await causes(ask) == []


async def test_the_metrics_give_the_days_left(net, ask):
    await net.edge("physician")
    lines = [line.split() for line in (await ask("/metrics")).text.splitlines() if line.startswith("partseal_")]
    days = {name.partition("=")[2].strip('"}'): float(value) for name, value in lines if "_days_left" in name}
    ends = net.node("physician").folder.certificate().not_valid_after_utc.timestamp()
    assert days["node"] == pytest.approx((ends - time.time()) / DAY, abs=0.01)
    assert days["node"] < days["ca"] < days["sealing"] == math.inf


async def test_a_stale_roster_is_a_cause_for_a_node_that_follows_an_authority(net, ask, monkeypatch):
    await net.edge("physician", authority=net.url("authority"))
    monkeypatch.setattr(net.node("physician").keys.keyring.roster, "fresh_until", time.time() - DAY)
    assert await causes(ask) == ["keys.stale"]
    assert 'partseal_key_days_left{key="sealing"} -1.0' in (await ask("/metrics")).text


async def test_a_revoked_node_is_not_ready(net, ask):
    await net.edge("physician")
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("physician")
    await net.node("physician").catch_up()
    assert "principal.revoked" in await causes(ask)


async def test_lost_state_is_a_cause_until_it_is_accepted(net, ask):
    await net.edge("physician")
    node = net.node("physician")
    node.folder.state_db.unlink()
    await node.store.tick()
    assert await causes(ask) == ["state.lost"]
    await node.store.accept_loss()
    assert await causes(ask) == []


async def test_a_stream_stops_when_the_log_is_removed(net, connect, ask):
    agent, client = await connect("intake", "physician")
    go_on = asyncio.Event()

    async def script(call):
        yield {"task": TASK}
        yield artifact_update(TASK, [text("The first part is here. ")])
        await go_on.wait()
        yield artifact_update(TASK, [text("secret")], append=True, lastChunk=True)

    agent.script = script
    async with client.stream("POST", "/", json=stream()) as response:
        lines = response.aiter_lines()
        while "first part" not in await anext(lines):
            pass
        net.node("physician").folder.audit_db.unlink()
        go_on.set()
        rest = "".join([line async for line in lines])
    assert '"error"' in rest and "secret" not in rest
    assert refusal(await client.post("/", json=message(text("hello")))) == (503, "audit.unavailable")
    assert await causes(ask) == ["audit.unavailable"]
