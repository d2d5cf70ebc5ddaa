"""The embedded engine and a real OPA server give the same answer to the same input, however odd."""

import json
from collections import Counter
from contextlib import asynccontextmanager
from random import Random

from partseal.policy.engine import facts_input, path_input
from partseal.policy.following import claim_of, taints_of
from tests.support.policies import Generator, engine_of, opa_server

JUNK = [None, True, False, 0, 1, -1.5, "", "high", "\0", [], [[]], ["x"], [1], {}, {"known": True}, [{"a": None}]]

# It uses every built-in and form that a team may.
TEAM = """package partseal.teams.trial

import rego.v1

limits := {"few": 3, "levels": ["moderate", "high"]} # a comment at the end of a line

default cleared := false

cleared if "clearance:high" in input.sender.attributes

roles contains trim_prefix(attribute, "role:") if {
	some attribute in input.recipient.attributes
	startswith(attribute, "role:")
}

shares(one, other) if {
	some attribute in one.attributes
	attribute in other.attributes
	split(attribute, ":")[0] == "org"
}

deny contains "team.other-org" if {
	input.urgency == "low"
	not shares(input.sender, input.recipient)
}

deny contains concat(".", ["team", input.label.confidentiality]) if {
	input.label.confidentiality in limits.levels
	not cleared
	count(roles) >= limits.few
}

deny contains "team.text" if {
	is_string(input.purpose)
	endswith(input.purpose, "line")
	contains(trim_suffix(input.purpose, "line"), "new")
	input.forwarded
}

deny contains "team.arithmetic" if {
	counts := array.concat([count(input.nodes)], [count(object.keys(input.label.regions)), abs(-1)])
	sum(array.slice(array.reverse(counts), 0, 2)) * 9 < 10
	object.get(input, "echo", false) == true
}

deny contains "team.types" if {
	is_object(input.transform)
	is_array(input.nodes)
	is_boolean(input.echo)
	is_number(limits.few)
	is_null(input.urgency)
	is_set(roles)
	count(intersection({roles, union({set(), {"a", "b"}})})) > 0
}
"""


def in_order(value):
    if isinstance(value, dict):
        return {key: in_order(each) for key, each in value.items()}
    return sorted(value, key=json.dumps) if isinstance(value, list) else value


def spoilt(value, random):
    """Return the value with one thing somewhere inside it replaced, or taken out."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.15:
        return random.choice(JUNK)
    copy = value.copy()
    key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if random.random() < 0.15:
        del copy[key]
    else:
        copy[key] = spoilt(copy[key], random)
    return copy


@asynccontextmanager
async def both_engines(document):
    # A server each, since OPA compiles everything that it holds again on every upload.
    with opa_server() as url:
        async with engine_of(document, team=TEAM) as embedded, engine_of(document, url, team=TEAM) as server:
            yield embedded, server


async def test_the_engines_agree_on_over_2000_decisions_and_on_their_labels():
    seen = Counter()

    async def both(entry_point, given):
        ours = await embedded.evaluator.evaluate(entry_point, given)
        assert in_order(ours) == in_order(await server.evaluator.evaluate(entry_point, given)), given
        seen[entry_point] += 1
        seen[f"{entry_point} has no answer"] += ours is None
        if ours and entry_point == "decide":
            seen.update([ours["decision"]["outcome"], *ours["decision"]["rules"], *ours["decision"]["obligations"]])

    for seed in range(10):
        random = Random(seed)
        generator, earlier = Generator(random), []
        document = generator.policy() | ({"rego": "team.rego"} if seed % 2 else {})
        async with both_engines(document) as (embedded, server):
            for _ in range(26):
                facts = generator.facts()
                if len(earlier) % 3 == 2:
                    origin, reader = Random(len(earlier)).sample([*embedded.policy.principals.values()], 2)
                    taints = taints_of(embedded.policy, earlier[-1], origin, reader)
                    facts = facts._replace(claims=(*facts.claims, claim_of(taints)))
                earlier.append(label := await embedded.label(facts))
                seen["derived"] += bool(label.taints)
                assert label == await server.label(facts)
                await both(
                    "label", spoilt(json.loads(json.dumps(facts_input(facts._replace(claims=(label,))))), random)
                )
                for turn in range(8):
                    path, rare = generator.path(embedded.policy), [random.random() < 0.05 for _ in range(2)]
                    given = json.loads(json.dumps(path_input(label, path, *rare, (facts.stated,))))
                    await both("decide", spoilt(given, random) if turn == 0 else given)

    assert seen["decide"] > 2000
    # Agreement means little unless the inputs reach every rule.
    reached = """readable sealed transform denied part.undeclared principal.unknown sender.not-allowed urgent
        node.not-allowed node.not-certified node.caches reader.not-allowed content.blocked part.too-large
        purpose.not-allowed category.undeclared
        transform.not-permitted team.other-org team.high team.text team.arithmetic team.types cut-regions retain-none
        derived"""
    assert [each for each in reached.split() if not seen[each]] == []
    assert seen["decide has no answer"] > 200
    assert seen["label has no answer"] > 100
