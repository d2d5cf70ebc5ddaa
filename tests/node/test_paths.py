"""The paths that a node does not take, and the times that it does not plan."""

import asyncio
import json
from itertools import pairwise

import pytest

from partseal.keys.authority.operations import AuthorityAdmin
from partseal.model.errors import Unavailable
from partseal.node import paths
from partseal.node.inflow import STREAMED
from partseal.protocols.a2a import refusals
from tests.support.journeys import (
    HOSPITAL_LINKS,
    SPARE_GATEWAY,
    Map,
    add_principals,
    packets_at,
    transcriber,
    voice,
)
from tests.support.network import SCAN, edit_policy, message, raw, refusal, scan, task_of, text

UNREACHABLE = (503, "route.unreachable")
TEXT_ONLY = {"physician": ["text/*"]}
DEAD_GATEWAY = "dead-gateway: {org: mercy, certified: hipaa}"


def chain(*names, cost=1):
    return [(one, other, cost) for one, other in pairwise(names)]


def last_path(net, name):
    return [hop.node for hop in packets_at(net, name)[-1].hops]


def hello():
    return message(text("hello"))


async def test_a_fixed_route_wins_over_a_cheaper_plan(net):
    hospital = Map(net)
    await net.edge("physician")
    await hospital.start("core-gateway", "public-edge")
    client = net.sealing("intake", "physician", routes={"physician": ["core-gateway"]}, **hospital("intake"))
    task_of(await client.post("/", json=hello()))
    assert last_path(net, "physician") == ["intake", "core-gateway"]


async def test_a_peer_that_the_network_file_does_not_name_is_called_without_a_plan(net):
    await net.edge("billing")
    client = net.sealing("intake", "billing", network=Map(net).path, peers=net.urls("billing"))
    task_of(await client.post("/", json=hello()))
    assert last_path(net, "billing") == ["intake"]


async def test_no_plan_leads_through_a_revoked_node(net):
    network = Map(net, [*chain("intake", "core-gateway", "public-edge", "physician"), ("core-gateway", "physician", 9)])
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("public-edge")
    await net.edge("physician")
    await network.start("core-gateway")
    task_of(await net.sealing("intake", "physician", **network("intake")).post("/", json=hello()))
    assert [packet.hops[0].route for packet in packets_at(net, "core-gateway")] == [()]


async def test_a_node_plans_again_without_a_neighbour_whose_address_it_lacks(net):
    network = Map(net, [*chain("intake", "core-gateway", "public-edge", "physician"), ("core-gateway", "physician", 9)])
    await net.edge("physician")
    await net.gateway("core-gateway", "physician", network=network.path)
    task_of(await net.sealing("intake", "physician", **network("intake")).post("/", json=hello()))
    assert [(hop.next, hop.route) for hop in packets_at(net, "physician")[0].hops] == [
        ("core-gateway", ("public-edge",)),
        ("physician", ()),
    ]


async def test_no_plan_leads_back_through_a_node_that_the_packet_has_crossed(net):
    network = Map(net, [*chain("core-gateway", "public-edge", "physician"), ("core-gateway", "physician", 9)])
    await net.edge("physician")
    await network.start("core-gateway", "public-edge")
    task_of(await net.sealing("intake", "physician", "public-edge", "core-gateway").post("/", json=hello()))
    assert last_path(net, "physician") == ["intake", "public-edge", "core-gateway"]


async def test_no_plan_outlives_the_policy_that_it_was_made_under(net):
    hospital = Map(net)
    await net.edge("radiologist")
    await hospital.start("core-gateway", "public-edge")
    await net.edge("intake", **hospital("intake"))
    client, part = net.plain("intake", "intake"), text("hello", security={"nodes": "org:vendor"})
    task_of(await client.post("/to/radiologist/", json=message(part)))
    engines = {name: net.node(name).policy.engine for name in ("intake", "core-gateway", "radiologist")}
    edit_policy(net, "core-gateway: {org: mercy,", "core-gateway: {org: [mercy, vendor],")
    edit_policy(net, "public-edge: {org: vendor,", "public-edge: {org: other,")
    async with asyncio.timeout(60):
        while any(net.node(name).policy.engine is old for name, old in engines.items()):
            await asyncio.sleep(0.05)
    task_of(await client.post("/to/radiologist/", json=message(part)))
    assert last_path(net, "radiologist") == ["intake", "core-gateway"]


async def test_a_blocked_part_is_refused_as_blocked_and_not_for_want_of_a_path(net):
    edit_policy(net, "action: redact", "action: block")
    hospital = Map(net, limits={"physician": [{"max-characters": 5}]})
    client = net.sealing("intake", "physician", **hospital("intake"))
    assert refusal(await client.post("/", json=message(text("project nightingale")))) == (403, "content.blocked")


async def test_a_relay_plans_for_a_sealed_part_but_never_a_job_on_it(net):
    hospital = Map(net, [*HOSPITAL_LINKS, ("coordinator", "core-gateway", 1)], accepts=TEXT_ONLY)
    coordinator, reader = await net.edge("coordinator"), await net.edge("radiologist")
    await hospital.start("core-gateway")
    task_of(await net.sealing("intake", "coordinator").post("/", json=message(voice())))
    relay = {name: net.sealing("coordinator", name, **hospital("coordinator")) for name in ("radiologist", "physician")}
    task_of(await relay["radiologist"].post("/", json=message(*coordinator.parts)))
    assert reader.parts == [voice()]
    assert refusal(await relay["physician"].post("/", json=message(*coordinator.parts))) == (403, "transform.needed")


@pytest.mark.parametrize(("detours", "status"), [(1, 503), (2, 200)])
async def test_a_node_plans_again_only_so_often(net, monkeypatch, detours, status):
    monkeypatch.setattr(paths, "MAX_DETOURS", detours)
    costs = {"billing": 1, "coordinator": 2, "core-gateway": 3}
    network = Map(net, [link for name, cost in costs.items() for link in chain("intake", name, "physician", cost=cost)])
    await net.edge("physician")
    await network.start("core-gateway")
    response = await net.sealing("intake", "physician", **network("intake")).post("/", json=hello())
    assert response.status_code == status


async def test_a_path_that_failed_is_not_tried_twice(net):
    cheap, dear = ("public-edge", "billing"), ("core-gateway", "coordinator")
    network = Map(net, [*chain("intake", *cheap, "physician"), *chain("intake", *dear, "physician", cost=2)])
    for live, dead in (cheap, dear):
        await net.gateway(live, dead)
    client = net.sealing("intake", "physician", **network("intake"))
    assert refusal(await client.post("/", json=hello())) == UNREACHABLE
    assert [len(net.seen[name]) for name in ("public-edge", "core-gateway")] == [1, 1]


async def test_no_way_round_is_sought_to_a_recipient_that_is_down(net):
    network = Map(net, [*chain("intake", "physician"), *chain("intake", "core-gateway", "physician")])
    await net.edge("physician")
    await network.start("core-gateway")
    client = net.sealing("intake", "physician", **network("intake"))
    task_of(await client.post("/", json=hello()))
    await net.stop("physician")
    response = await client.post("/", json=hello())
    assert refusal(response) == UNREACHABLE and "route.none" not in response.text
    assert net.seen["core-gateway"] == []


async def test_only_the_node_that_made_a_plan_searches_for_a_dead_node_further_on(net):
    links = chain("intake", "core-gateway", "public-edge", "billing", "physician")
    network = Map(net, [*links, ("core-gateway", "physician", 9)])
    await net.edge("physician")
    await network.start("core-gateway")
    await net.gateway("public-edge", "billing")
    task_of(await net.sealing("intake", "physician", **network("intake")).post("/", json=hello()))
    assert [packet.hops[0].route for packet in packets_at(net, "core-gateway")] == [("public-edge", "billing"), ()]


async def test_only_the_sealing_edge_finds_another_path_for_the_metadata_of_a_split_message(net):
    add_principals(net, SPARE_GATEWAY, DEAD_GATEWAY)
    links = [
        *chain("intake", "public-edge", "radiologist"),
        *chain("intake", "core-gateway", "dead-gateway", "radiologist"),
        *chain("core-gateway", "spare-gateway", "radiologist", cost=2),
    ]
    network = Map(net, links)
    await net.edge("radiologist")
    await network.start("public-edge", "core-gateway", "spare-gateway")
    client = net.sealing("intake", "radiologist", **network("intake"))
    task_of(await client.post("/", json=message(text("one"), scan())))
    first = packets_at(net, "radiologist")[-1].hops[0]
    assert (first.lead, first.carries, first.route) == (True, (1,), ("spare-gateway",))


async def test_a_routing_node_does_not_take_a_part_round_the_transformer_that_its_permit_names(net):
    reader = await net.edge("physician")
    await Map(net).start("core-gateway", "public-edge")
    knowing = net.home / "knowing.json"
    knowing.write_text(json.dumps(json.loads(Map(net).path.read_text()) | {"accepts": TEXT_ONLY}))
    client = net.sealing("intake", "physician", network=knowing, peers=net.urls("core-gateway"))
    assert refusal(await client.post("/", json=message(voice()))) == UNREACHABLE
    assert net.seen["physician"] == reader.calls == []


async def test_a_piece_is_not_sent_on_when_its_parts_would_need_different_transformers(net):
    spares = ("scribe", "typist")
    rights = "".join(f"  {name}: {{takes: voice, may: transcribe, produces: text/plain}}\n" for name in spares)
    add_principals(net, *(f"{name}: {{clearance: moderate}}" for name in spares), add=rights)
    links = [*HOSPITAL_LINKS, ("core-gateway", "scribe", 3), ("core-gateway", "typist", 4)]
    hospital = Map(net, links, accepts=TEXT_ONLY, limits={"scribe": [{"max-seconds": 1}]})
    for name in spares:
        await net.edge(name, transcriber(), **hospital(name))
    await net.edge("physician")
    await hospital.start("core-gateway")
    client = net.sealing("intake", "physician", **hospital("intake"))
    assert refusal(await client.post("/", json=message(voice(), voice(1.1)))) == UNREACHABLE
    assert net.seen["scribe"] == net.seen["typist"] == []


@pytest.mark.parametrize(("size", "status"), [(0, 200), (STREAMED, 503)], ids=["held whole", "streamed"])
async def test_a_body_that_has_streamed_away_is_not_sent_down_another_path(net, size, status):
    def failing(app):
        async def answer(scope, receive, send):
            while (await receive()).get("more_body"):
                pass
            await send({"type": "http.response.start", "status": 503, "headers": headers})
            await send({"type": "http.response.body", "body": lost.body})

        return answer

    lost = refusals.refusal(Unavailable(paths.NO_ROUTE), None)
    headers = [(name.encode(), value.encode()) for name, value in lost.headers.items()]
    add_principals(net, SPARE_GATEWAY, DEAD_GATEWAY)
    cheap, dear = (("core-gateway", name, "radiologist") for name in ("dead-gateway", "spare-gateway"))
    network = Map(net, [*chain(*cheap), *chain(*dear, cost=2)])
    await net.edge("radiologist")
    await network.start("core-gateway", "spare-gateway")
    await network.start("dead-gateway", wrap=failing)
    call = message(raw(SCAN + bytes(size), "application/dicom"))
    response = await net.sealing("intake", "radiologist", "core-gateway").post("/", json=call)
    assert (response.status_code, len(net.seen["spare-gateway"])) == (status, status == 200)
