"""A node, facing a registry or an agent that answers as it likes."""

import asyncio
import json

import pytest

from partseal.node import directory
from partseal.node.exchange import Answer, reader
from partseal.routing.capabilities import Capabilities
from partseal.routing.registry import dump
from tests.support.network import Agent
from tests.support.sealing import refused

LISTED = {"radiologist": Capabilities(("text/plain",))}
LISTING = b'{"radiologist": %b}' % dump(LISTED["radiologist"])
MAX_BODY = 64 << 10
LONG = 10  # seconds; only a node that has no deadline waits them out


class ScriptedRegistry:
    def __init__(self):
        self.status, self.body, self.delay, self.posted = 200, LISTING, 0, 0

    async def __call__(self, scope, receive, send):
        await receive()
        self.posted += scope["method"] == "POST"
        await asyncio.sleep(self.delay)
        await send({"type": "http.response.start", "status": self.status, "headers": []})
        await send({"type": "http.response.body", "body": self.body})


def serving(card, status=200, delay=0):
    async def agent(request, caller):
        await asyncio.sleep(delay)
        return Answer(status, {"content-type": "application/json"}, reader(json.dumps(card).encode()), lambda: None)

    return agent


async def directory_of(net):
    await net.gateway("physician", "core-gateway", registry="core-gateway", limits={"max_body": MAX_BODY})
    return net.node("physician").directory


@pytest.fixture
async def registry(net, monkeypatch):
    monkeypatch.setattr(directory, "_ASK_EVERY", -1)
    made = ScriptedRegistry()
    await net.serve("core-gateway", made, net.server_tls("core-gateway"))
    return made


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, b"{"), (200, b"[]"), (200, b'{"radiologist": 1}'), (200, b"{}".ljust(MAX_BODY + 1)), (500, b"{}")],
    ids=["no JSON", "no object", "no entry", "too large", "failure"],
)
async def test_the_last_good_listing_outlasts_a_bad_one_only_for_a_while(net, registry, monkeypatch, status, body):
    known = await directory_of(net)
    assert await known.capabilities("radiologist") == LISTED
    registry.status, registry.body = status, body
    assert await known.capabilities("radiologist") == LISTED
    monkeypatch.setattr(directory, "LIFE", 0)
    assert await known.capabilities("radiologist") == {}


async def test_a_registry_that_is_slow_to_answer_is_given_up_on(net, registry, monkeypatch):
    monkeypatch.setattr(directory, "_PATIENCE", 0.05)
    known, registry.delay = await directory_of(net), LONG
    assert await known.capabilities("radiologist") == {}
    with refused("upstream.timeout"):
        await known.register(serving(Agent().card))


async def test_an_agent_that_is_slow_to_show_its_card_is_given_up_on(net, registry, monkeypatch):
    monkeypatch.setattr(directory, "_PATIENCE", 0.05)
    known = await directory_of(net)
    with refused("upstream.timeout"):
        await known.register(serving(Agent().card, delay=LONG))


@pytest.mark.parametrize(
    ("agent", "rule"),
    [
        (serving({"error": {"code": 404, "status": "NOT_FOUND", "message": "no card"}}, 404), "card.missing"),
        (serving(Agent().card | {"description": "a" * directory.MAX_CARD}), "body.too-large"),
    ],
    ids=["none", "too large"],
)
async def test_nothing_is_registered_for_an_agent_without_a_fit_card(net, registry, agent, rule):
    known = await directory_of(net)
    with refused(rule):
        await known.register(agent)
    assert registry.posted == 0


async def test_a_registration_that_failed_is_not_counted_as_done(net, registry):
    known, registry.status = await directory_of(net), 404
    with refused("registry.failed"):
        await known.register(serving(Agent().card))
    registry.status = 200
    for _ in range(2):
        await known.register(serving(Agent().card))
    assert registry.posted == 2
