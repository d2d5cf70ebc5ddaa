"""Planning in running nodes: the registry, limits, loops, failover and urgency."""

import asyncio

import pytest

from partseal.model.part import EXTENSION
from partseal.node import directory
from partseal.node.directory import REGISTRY_PATH
from partseal.transformers.agent import build_app
from partseal.transformers.operations import BUNDLED
from tests.support.journeys import (
    HOSPITAL_LINKS,
    SPARE_GATEWAY,
    TRANSCRIPT,
    Map,
    add_principals,
    denials,
    packets_at,
    transcriber,
    voice,
)
from tests.support.network import Agent, edit_policy, message, refusal, scan, task_of, text, withheld

WITH_SPARE = [*HOSPITAL_LINKS, ("intake", "spare-gateway", 7), ("spare-gateway", "radiologist", 7)]
TEXT_ONLY = {"physician": ["text/*"]}


def last_path(net, name):
    return [hop.node for hop in packets_at(net, name)[-1].hops]


async def until(holds):
    async with asyncio.timeout(60):
        while not await holds():
            await asyncio.sleep(0.05)


def card(takes, **params):
    return {
        **Agent().card,
        "defaultInputModes": takes,
        "capabilities": {"extensions": [{"uri": EXTENSION, "params": params}]},
    }


@pytest.fixture
def always_asking(monkeypatch):
    monkeypatch.setattr(directory, "_ASK_EVERY", 0)
    monkeypatch.setattr(directory, "_ASK_AT_MOST_EVERY", 0)


async def test_each_part_takes_the_cheapest_path_that_is_compliant_for_it(net):
    hospital = Map(net)
    await net.edge("radiologist")
    await hospital.start("core-gateway", "public-edge")
    client = net.sealing("intake", "radiologist", **hospital("intake"))
    for part, node in ((text("hello"), "public-edge"), (text("again"), "public-edge"), (scan(), "core-gateway")):
        task_of(await client.post("/", json=message(part)))
        assert last_path(net, "radiologist") == ["intake", node]
    task_of(await client.post("/", json=message(text("about the reply to that scan"))))
    assert last_path(net, "radiologist") == ["intake", "core-gateway"]
    assert refusal(await client.post("/", json=message(scan(), metadata={"purpose_of_use": "marketing"}))) == (
        403,
        "purpose.not-allowed",
    )


async def test_edges_register_their_agents_real_cards(net):
    await net.gateway("core-gateway", registry="core-gateway")
    settings = {"registry": "core-gateway", "peers": net.urls("core-gateway")}
    await net.edge("transcriber", build_app([BUNDLED["transcribe"]], None, "http://inner/"), **settings)
    agent = await net.edge("physician", **settings)
    agent.card = card(["text/plain"], limits=[{"max-characters": 20}], clearance="high") | {"name": "radiologist"}
    client = net.plain("intake", "core-gateway")

    async def both():
        return len((await client.get(REGISTRY_PATH)).json()) == 2

    await until(both)
    listed = (await client.get(REGISTRY_PATH)).json()
    assert listed["transcriber"]["stated"]["converts"][0]["op"] == "transcribe"
    assert listed["physician"]["stated"]["takes"] == ["text/plain"] and "clearance" not in str(listed)
    assert listed["physician"]["stated"]["limits"][0]["max-characters"] == 20


async def test_plans_follow_the_registry_until_an_entry_expires(net, always_asking):
    hospital = Map(net)
    await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    reader = await net.edge("physician")
    await hospital.start("core-gateway", registry="core-gateway")
    client = net.sealing("intake", "physician", registry="core-gateway", **hospital("intake"))

    async def arrives_as():
        task_of(await client.post("/", json=message(voice())))
        return reader.parts

    assert await arrives_as() == [voice()]
    registrar = net.plain("physician", "core-gateway")
    assert (await registrar.post(REGISTRY_PATH, json=card(["text/plain"]))).status_code == 204
    assert await arrives_as() == [text(TRANSCRIPT)]
    net.node("core-gateway").directory.registry.life = 0.01
    await registrar.post(REGISTRY_PATH, json=card(["text/plain"]))
    await asyncio.sleep(0.05)
    assert await arrives_as() == [voice()]


async def test_only_a_known_principal_may_register_and_only_a_card(net):
    edit_policy(net, "  researcher:", "  # researcher:")
    await net.gateway("core-gateway", registry="core-gateway")
    stranger = net.plain("researcher", "core-gateway")
    assert refusal(await stranger.post(REGISTRY_PATH, json=card(["text/plain"]))) == (403, "principal.unknown")
    assert refusal(await stranger.get(REGISTRY_PATH)) == (403, "principal.unknown")
    for body in (b"[", b"[]", b'{"defaultInputModes": 3}'):
        response = await net.plain("physician", "core-gateway").post(REGISTRY_PATH, content=body)
        assert refusal(response) == (400, "card.malformed")


async def test_a_registry_that_is_down_stops_no_call(net):
    hospital = Map(net)
    await net.edge("physician")
    await hospital.start("public-edge")
    client = net.sealing("intake", "physician", registry="core-gateway", **hospital("intake"))
    task_of(await client.post("/", json=message(text("hello"))))


async def test_a_part_past_the_recipients_or_the_transformers_limit_is_refused(net):
    limits = {"physician": [{"max-characters": 20}], "transcriber": [{"max-seconds": 1}]}
    hospital = Map(net, accepts=TEXT_ONLY, limits=limits)
    agent = await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    await net.edge("physician")
    await hospital.start("core-gateway", "public-edge")
    client = net.sealing("intake", "physician", **hospital("intake"))
    for within, past, rule in ((text("a" * 20), text("a" * 21), "characters"), (voice(1), voice(1.1), "seconds")):
        task_of(await client.post("/", json=message(within)))
        response = await client.post("/", json=message(past))
        assert response.status_code == 403 and f"route.max-{rule}" in response.text
    assert len(agent.calls) == 1


async def test_parts_that_are_too_large_for_a_link_together_go_round_it(net):
    links = [
        ("intake", "physician", 1, {"max-size": 100}),
        ("intake", "core-gateway", 1),
        ("core-gateway", "physician", 1),
    ]
    network = Map(net, links)
    await net.edge("physician")
    await network.start("core-gateway")
    client = net.sealing("intake", "physician", **network("intake"))
    for count, path in ((1, ["intake"]), (2, ["intake", "core-gateway"])):
        task_of(await client.post("/", json=message(*[text("a" * 60)] * count)))
        assert last_path(net, "physician") == path


async def test_a_routing_node_has_no_key_so_it_answers_that_a_transformer_is_needed(net):
    hospital = Map(net, accepts=TEXT_ONLY)
    agent = await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    reader = await net.edge("physician")
    await hospital.start("core-gateway")
    call = message(text("listen"), voice())
    response = await net.sealing("intake", "physician", "core-gateway").post("/", json=call)
    assert refusal(response) == (403, "transform.needed") and "(part 1)" in response.text
    assert agent.calls == reader.calls == []
    # For a plain sender the same node is the sealing edge.
    task_of(await net.plain("intake", "core-gateway").post("/to/physician/", json=call))
    assert reader.parts == [text("listen"), text(TRANSCRIPT)]


async def test_a_loop_is_refused_at_the_first_node_that_it_crosses_again(net):
    await net.gateway("core-gateway", "public-edge", routes={"physician": ["public-edge"]})
    await net.gateway("public-edge", "core-gateway", routes={"physician": ["core-gateway"]})
    response = await net.sealing("intake", "physician", "core-gateway").post("/", json=message(text("hello")))
    assert refusal(response) == (403, "route.loop")
    assert await denials(net, "core-gateway") == ["route.loop"] and len(net.seen["public-edge"]) == 1


async def test_when_a_node_dies_the_next_compliant_path_is_taken_and_with_none_left_the_part_is_refused(net):
    add_principals(net, SPARE_GATEWAY)
    hospital = Map(net, WITH_SPARE)
    agent = await net.edge("radiologist")
    await hospital.start("core-gateway", "spare-gateway", "public-edge")
    client = net.sealing("intake", "radiologist", **hospital("intake"))
    for node in ("core-gateway", "spare-gateway"):
        task_of(await client.post("/", json=message(scan())))
        assert last_path(net, "radiologist") == ["intake", node]
        await net.stop(node)
    call = message(scan())
    response = await client.post("/", json=call)
    assert refusal(response) == (503, "route.unreachable") and "node.caches" in response.text
    assert net.seen["public-edge"] == [] and len(agent.calls) == 2
    await hospital.start("core-gateway")
    task_of(await client.post("/", json=call))


@pytest.mark.parametrize("planner", ["intake", "core-gateway", "both"])
async def test_a_dead_node_further_on_is_gone_round_by_whoever_plans(net, planner):
    add_principals(net, SPARE_GATEWAY, "dead-gateway: {org: mercy, certified: hipaa}")
    costs = {"public-edge": 1, "dead-gateway": 2, "spare-gateway": 3}
    links = [(end, name, cost) for name, cost in costs.items() for end in ("core-gateway", "radiologist")]
    network = Map(net, [("intake", "core-gateway", 1), *links])
    await net.edge("radiologist")
    await network.start("public-edge", "spare-gateway")
    await net.gateway("core-gateway", *costs, **({} if planner == "intake" else {"network": network.path}))
    client = net.sealing(
        "intake", "radiologist", "core-gateway", **({} if planner == "core-gateway" else network("intake"))
    )
    task_of(await client.post("/", json=message(scan())))
    assert last_path(net, "radiologist") == ["intake", "core-gateway", "spare-gateway"]
    assert net.seen["public-edge"] == []


@pytest.mark.parametrize("dead", ["transcriber", "transcriber-agent"])
async def test_a_job_moves_to_another_transformer_behind_the_same_node(net, dead):
    rights = "  scribe: {takes: voice, may: transcribe, produces: text/plain}\n"
    add_principals(net, "scribe: {clearance: moderate}", add=rights)
    hospital = Map(net, [*HOSPITAL_LINKS, ("core-gateway", "scribe", 3)], accepts=TEXT_ONLY)
    for name in ("transcriber", "scribe"):
        await net.edge(name, transcriber(), **hospital(name))
    reader = await net.edge("physician")
    await hospital.start("core-gateway")
    await net.stop(dead)
    task_of(await net.sealing("intake", "physician", **hospital("intake")).post("/", json=message(voice())))
    assert reader.parts == [text(TRANSCRIPT)] and len(await net.entries("scribe", "receipt")) == 1


async def test_a_part_without_a_path_becomes_a_notice_where_the_policy_withholds(net):
    edit_policy(net, add="denied-parts: withhold\n")
    network = Map(net, [link for link in HOSPITAL_LINKS if "public-edge" in link])
    agent = await net.edge("radiologist")
    await network.start("public-edge")
    client = net.sealing("intake", "radiologist", **network("intake"))
    task_of(await client.post("/", json=message(scan(), text("hello"))))
    assert [withheld(part) for part in agent.parts] == ["route.none", None]


async def test_a_changed_network_file_or_policy_changes_the_plan(net):
    hospital = Map(net)
    await net.edge("physician")
    await hospital.start("core-gateway", "public-edge")
    await net.edge("intake", **hospital("intake"))
    client = net.plain("intake", "intake")

    async def goes_by(node):
        response = await client.post("/to/physician/", json=message(text("hello")))
        return response.status_code == 200 and last_path(net, "physician") == ["intake", node]

    assert await goes_by("public-edge")
    Map(net, [(one, other, 100 - cost) for one, other, cost in HOSPITAL_LINKS])
    await until(lambda: goes_by("core-gateway"))
    edit_policy(net, "    confidentiality: low\n", "    confidentiality: low\n    nodes: zone:public\n")
    await until(lambda: goes_by("public-edge"))


@pytest.mark.parametrize("busy", ["physician", "core-gateway"])
async def test_under_load_urgent_parts_go_first_for_senders_who_may_claim_it(net, busy):
    edit_policy(net, add="urgent-senders: role:intake\n")
    limits = {name: {"max_calls": 1 if name == busy else 9} for name in ("physician", "core-gateway")}
    agent, free = await net.edge("physician", limits=limits["physician"]), asyncio.Event()
    await net.gateway("core-gateway", "physician", limits=limits["core-gateway"])
    clients = {name: net.sealing(name, "physician", "core-gateway") for name in ("intake", "billing")}
    gate, calls = net.node(busy).gate, []

    async def held_up(call):
        await free.wait()
        return agent.usual(call)

    async def all_wait():
        return len(agent.calls) + gate.waiting == len(calls)

    agent.script = held_up
    for sender, part in (
        ("intake", text("first")),
        ("intake", text("ordinary")),
        ("billing", text("pushy", urgency="high")),
        ("intake", text("urgent", urgency="High")),
    ):
        calls.append(asyncio.create_task(clients[sender].post("/", json=message(part))))
        await until(all_wait)
    free.set()
    assert [each.status_code for each in await asyncio.gather(*calls)] == [200] * 4
    assert [sent["parts"][0]["text"] for sent in agent.messages] == ["first", "urgent", "ordinary", "pushy"]


async def test_a_walk_that_crosses_a_full_node_twice_does_not_wait_for_itself(net):
    hospital = Map(net, accepts=TEXT_ONLY)
    await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    await net.edge("physician")
    await hospital.start("core-gateway", limits={"max_calls": 1, "caller_timeout": 20})
    task_of(await net.sealing("intake", "physician", **hospital("intake")).post("/", json=message(voice())))
