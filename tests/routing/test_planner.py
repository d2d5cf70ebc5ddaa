import asyncio
import random
from itertools import combinations

import pytest

from partseal.model.errors import Denied, Unavailable
from partseal.model.formula import parse
from partseal.model.label import Facts, Label, PartPath, Transform
from partseal.routing.capabilities import Capabilities, Conversion
from partseal.routing.planner import PartToPlan, explain, plan_together
from tests.support.networks import POLICY, Planning

SCAN, VOICE, TEXT, PHOTO, BILL = "application/dicom", "audio/wav", "text/plain", "image/png", "application/pdf"
THREE_WAYS = [(end, node, cost) for node, cost in (("edge", 1), ("core", 5), ("spare", 7)) for end in "ab"]
TEXT_ONLY = {"b": ["text/*"]}


@pytest.fixture(scope="module")
def planning(tmp_path_factory):
    return asyncio.run(Planning.start(tmp_path_factory.mktemp("planning")))


async def denial(planned):
    with pytest.raises(Denied) as raised:
        await planned
    return raised.value


async def test_each_part_takes_the_cheapest_path_that_its_label_allows(planning):
    network = planning.network(*THREE_WAYS)
    assert (await planning.plan(network, TEXT))[:2] == (("a", "edge", "b"), 2)
    assert (await planning.plan(network, SCAN))[:2] == (("a", "core", "b"), 10)


async def test_a_dead_node_gives_the_next_compliant_path_and_never_a_cheaper_one(planning):
    network = planning.network(*THREE_WAYS)
    assert (await planning.plan(network, SCAN, avoid={"core"})).path == ("a", "spare", "b")
    refused = await denial(planning.plan(network, SCAN, avoid={"core", "spare"}))
    assert refused.rules == ("route.none", "node.caches", "node.not-certified")
    assert (await denial(planning.plan(network, TEXT, avoid={"b"}))).rules == ("route.none",)


@pytest.mark.parametrize(
    ("media", "settings", "rule"),
    [
        (SCAN, {"purpose": None}, "purpose.not-allowed"),
        (SCAN, {"size": 2 << 20}, "part.too-large"),
        (SCAN, {"recipient": "core"}, "reader.not-allowed"),
        (TEXT, {"recipient": "nobody"}, "principal.unknown"),
        (TEXT, {"recipient": "pci"}, "route.none"),
        ("video/mp4", {}, "part.undeclared"),
    ],
)
async def test_a_denial_names_its_rule(planning, media, settings, rule):
    assert (await denial(planning.plan(planning.network(*THREE_WAYS), media, **settings))).rule == rule


async def test_nodes_already_crossed_and_the_planning_node_count(planning):
    network = planning.network(*THREE_WAYS)
    assert (await planning.plan(network, SCAN, start="core")).path == ("core", "b")
    assert "node.caches" in (await denial(planning.plan(network, SCAN, start="edge"))).rules
    behind = (planning.policy.principal("edge"),)
    assert "node.caches" in (await denial(planning.plan(network, SCAN, start="core", travelled=behind))).rules


async def test_a_path_ends_sealed_only_when_that_is_asked_for(planning):
    network = planning.network(("a", "relay", 1), accepts={"relay": ["text/*"]})
    assert (await denial(planning.plan(network, SCAN, recipient="relay"))).rule == "reader.not-allowed"
    assert (await planning.plan(network, SCAN, recipient="relay", relayed=True)).outcome == "sealed"


async def test_a_transformer_is_put_in_where_the_recipient_cannot_take_the_type(planning):
    network = planning.network(*THREE_WAYS, ("core", "scribe", 2), ("edge", "scribe", 0), accepts=TEXT_ONLY)
    found = await planning.plan(network, VOICE)
    assert found[:5] == (("a", "core", "scribe", "core", "b"), 14, "scribe", "transcribe", (TEXT,))
    assert (await denial(planning.plan(network, VOICE, transform=False))).rule == "transform.needed"
    assert "transform.not-permitted" in (await denial(planning.plan(network, SCAN))).rules
    own_readers = (Label(readers=(parse("role:clinician"),)),)
    assert "transform.not-permitted" in (await denial(planning.plan(network, VOICE, claims=own_readers))).rules


async def test_a_job_can_be_the_end_of_a_path(planning):
    network = planning.network(*THREE_WAYS, ("core", "scribe", 2))
    found = await planning.plan(network, VOICE, recipient="scribe", job=Transform("transcribe"))
    assert (found.path, found.outcome) == (("a", "core", "scribe"), "transform")


async def test_a_card_stands_before_the_file_but_cannot_widen_a_transformers_permissions(planning):
    network = planning.network(("a", "scribe", 1), ("scribe", "b", 1), accepts=TEXT_ONLY)
    assert (await planning.plan(network, VOICE, capabilities={"b": Capabilities()})).transformer is None
    boast = Conversion.model_validate({"op": "describe", "from": ["*/*"], "to": ["text/*"]})
    for media in (VOICE, SCAN):
        await denial(planning.plan(network, media, capabilities={"scribe": Capabilities(converts=(boast,))}))


async def test_a_picture_over_the_recipients_resolution_is_resized_on_the_way(planning):
    limits = {"b": [{"media": "image/*", "max-width": 800, "max-height": 600}]}
    network = planning.network(("a", "b", 1), ("a", "shrinker", 2), ("shrinker", "b", 2), limits=limits)
    assert (await planning.plan(network, PHOTO, measures={"width": 800})).path == ("a", "b")
    found = await planning.plan(network, PHOTO, measures={"width": 801})
    assert (found.operation, found.produces, dict(found.parameters)) == (
        "resize",
        (PHOTO,),
        {"max_width": 800, "max_height": 600},
    )
    found = await planning.plan(network, PHOTO, capabilities={"b": Capabilities(("image/jpeg",))})
    assert (found.operation, found.produces) == ("transcode", ("image/jpeg",))
    assert dict(found.parameters) == {"format": "image/jpeg"}


async def test_the_limits_of_a_transformer_and_of_a_recipient_hold(planning):
    limits = {"scribe": {"max-seconds": 60}, "b": {"media": "text/*", "max-characters": 10, "max-size": "1 kB"}}
    network = planning.network(("a", "scribe", 1), ("scribe", "b", 1), accepts=TEXT_ONLY, limits=limits)
    assert (await planning.plan(network, VOICE, 5000, measures={"seconds": 60})).transformer == "scribe"
    assert "route.max-seconds" in (await denial(planning.plan(network, VOICE, measures={"seconds": 61}))).rules
    assert "route.max-characters" in (await denial(planning.plan(network, TEXT, measures={"characters": 11}))).rules
    assert "route.max-size" in (await denial(planning.plan(network, TEXT, 1001))).rules


async def test_a_bridge_gives_only_what_both_of_its_sides_do(planning):
    protocols = {"queue": ["encrypted", "authenticated", "intact"], "radio": ["intact", "no-store"]}

    def network(*sides):
        return planning.network(("a", "b", 1, {"protocol": sides}), ("a", "b", 9), protocols=protocols)

    assert (await planning.plan(network("partseal", "queue"), PHOTO)).guarantees == set(protocols["queue"])
    assert (await planning.plan(network("partseal", "queue"), VOICE)).cost == 9
    assert (await planning.plan(network("queue", "radio"), PHOTO)).cost == 9
    assert (await planning.plan(network("queue", "radio"), TEXT)).guarantees == {"intact"}
    sides = ("a", "core", 1, {"protocol": "queue"}), ("core", "b", 1, {"protocol": "radio"})
    joined = planning.network(*sides, protocols=protocols)
    assert (await planning.plan(joined, TEXT)).guarantees == {"intact"}
    assert (await denial(planning.plan(joined, PHOTO))).rules == ("route.none", "link.authenticated", "link.encrypted")


async def test_parts_that_travel_together_take_a_path_that_suits_them_all(planning):
    network = planning.network(*THREE_WAYS, ("a", "pci", 1), ("pci", "b", 2), ("a", "b", 0, {"max-size": 150}))

    async def together(*types, size=100, **settings):
        parts = [PartToPlan(await planning.engine.label(Facts(each)), (each,), size) for each in types]
        return await plan_together(planning.engine, network, parts, planning.trip(**settings))

    assert (await together(TEXT)).path == ("a", "b")
    assert (await together(TEXT, BILL)).path == ("a", "pci", "b")
    assert (await together(TEXT, BILL, SCAN)).path == ("a", "core", "b")
    assert (await together()).path == ("a", "b")
    refused = await denial(together(TEXT, SCAN, purpose=None))
    assert (refused.rule, refused.part) == ("purpose.not-allowed", 1)
    assert (await denial(together(recipient="nobody"))).rule == "principal.unknown"


@pytest.mark.parametrize(
    ("condition", "path"),
    [
        ('some node in input.nodes; "id:edge" in node.attributes', ("a", "core", "b")),
        ("count(input.nodes) < 2", ("a", "edge", "pci", "b")),
        ('count(input.nodes) > 0; some node in input.nodes; "caches:true" in node.attributes', ("a", "core", "b")),
    ],
)
async def test_a_teams_own_rule_about_the_whole_path_holds(tmp_path, condition, path):
    (tmp_path / "own.rego").write_text(f'package partseal.teams.own\ndeny contains "own.rule" if {{ {condition} }}\n')
    planning = await Planning.start(tmp_path, POLICY | {"rego": "own.rego"})
    assert (await planning.plan(planning.network(*THREE_WAYS, ("edge", "pci", 1), ("pci", "b", 20)), TEXT)).path == path


async def test_an_engine_that_cannot_answer_gives_no_plan(tmp_path, monkeypatch):
    planning = await Planning.start(tmp_path)
    await planning.engine.label(Facts(TEXT))
    monkeypatch.setattr("partseal.policy.embedded_rego.EmbeddedRego.evaluate", None)
    with pytest.raises(Unavailable):
        await planning.plan(planning.network(*THREE_WAYS), TEXT)


def simple_paths(costs, path, end, down):
    if path[-1] == end:
        yield path
        return
    for one, other in costs:
        if one == path[-1] and other not in path and other not in down:
            yield from simple_paths(costs, (*path, other), end, down)


async def brute_force(planning, costs, media, takes_it, down):
    """Return every walk with its cost, cheapest first, and how to ask the engine whether one is compliant."""
    engine, principal = planning.engine, planning.policy.principal
    label = await engine.label(Facts(media))

    async def outcome(label, path, job=None):
        ends = PartPath(principal("a"), tuple(map(principal, path[1:-1])), principal(path[-1]), "care", transform=job)
        return (await engine.decide(label, ends)).outcome

    async def compliant(path, turn):
        if turn is None:
            return await outcome(label, path) == "readable"
        output = await engine.label(Facts(TEXT, (TEXT,), claims=(label,)))
        permitted = await outcome(label, path[: turn + 1], Transform("transcribe", (TEXT,))) == "transform"
        return permitted and await outcome(output, path) == "readable"

    walks = [(path, None) for path in simple_paths(costs, ("a",), "b", down)]
    if not takes_it:
        there, on = simple_paths(costs, ("a",), "scribe", down), [*simple_paths(costs, ("scribe",), "b", down)]
        walks = [(first + second[1:], len(first) - 1) for first in there for second in on]
    priced = [(sum(costs[hop] for hop in zip(path, path[1:])), path, turn) for path, turn in walks]  # noqa: B905, RUF007
    return sorted(priced, key=lambda walk: walk[0]), compliant


async def test_the_planner_equals_brute_force_on_generated_networks(planning):
    chance, kinds = random.Random(7), []
    for _ in range(200):
        names = ["a", "b", "scribe", *chance.sample(["edge", "core", "spare", "pci", "relay", "shrinker"], 3)]
        spelt = [
            (*pair, chance.choice([0, 0.5, 1, 2, 3, 8])) for pair in combinations(names, 2) if chance.random() < 0.45
        ]
        media, text_only = chance.choice([SCAN, VOICE, VOICE, TEXT, BILL]), chance.random() < 0.5
        down = set(chance.sample(names[2:], chance.choice([0, 0, 1])))
        network = planning.network(*spelt, accepts=TEXT_ONLY if text_only else {})
        costs = {hop: cost for one, other, cost in spelt for hop in ((one, other), (other, one))}
        walks, compliant = await brute_force(planning, costs, media, media == TEXT or not text_only, down)
        best = await anext((cost for cost, path, turn in walks if await compliant(path, turn)), None)

        if best is None:
            await denial(planning.plan(network, media, avoid=down))
            kinds.append("none")
            continue
        found = await planning.plan(network, media, avoid=down)
        assert found.cost == best
        assert any([await compliant(path, turn) for cost, path, turn in walks if (cost, path) == (best, found.path)])
        kinds.append("transformed" if found.transformer else "direct" if best == walks[0][0] else "detour")

        part = PartToPlan(await planning.engine.label(Facts(media)), (media,))
        why = await explain(planning.engine, network, part, planning.trip(avoid=down), most=500)
        assert why.plan == found
        assert {path for cost, path, _ in walks if cost < best} <= {each.path for each in why.ruled_out}
        assert all(reason.rule != "route.none" for each in why.ruled_out for reason in each.reasons)
    assert min(map(kinds.count, ("none", "transformed", "direct", "detour"))) >= 5


async def test_a_release_lets_a_transformers_output_reach_who_could_not_read_its_input(tmp_path):
    policy = {**POLICY, "modalities": {**POLICY["modalities"], "mine": {"match": {"from": "id:a"}, "readers": "id:a"}}}
    policy["transformers"] = {"scribe": {"may": "transcribe", "takes": ["voice", "mine"], "produces": "text/*"}}
    for releases in ({}, {"spoken": {"from": "mine", "transformer": "scribe"}}):
        planning = await Planning.start(tmp_path, {**policy, "releases": releases})
        network = planning.network(("a", "scribe", 1), ("scribe", "b", 1), accepts=TEXT_ONLY)
        planned = planning.plan(network, VOICE, claims=(Label(("mine",), readers=(parse("id:a"),)),))
        if releases:
            assert (await planned).transformer == "scribe"
        else:
            assert "reader.not-allowed" in (await denial(planned)).rules
        await planning.engine.close()
