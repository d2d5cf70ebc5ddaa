"""Properties of labelling and deciding, over generated policies."""

from random import Random

import pytest

from partseal.model.formula import parse
from partseal.model.label import Label, PartPath
from partseal.model.principal import Principal
from tests.support.policies import Generator, engine_of


@pytest.mark.parametrize("seed", range(8))
async def test_one_more_declaration_or_claim_never_makes_a_declared_part_readable(seed):
    generator = Generator(Random(seed))
    document = generator.policy()
    document["modalities"]["base"] = {"match": {"media": ["text/*", "image/*", "audio/*"]}}
    added = generator.declaration()
    added["match"]["media"].append("text/*")
    tighter = {**document, "modalities": {**document["modalities"], "added": added}}
    compared = 0
    async with engine_of(document) as before, engine_of(tighter) as after:
        for _ in range(12):
            facts = generator.facts()
            if (label := await before.label(facts)).undeclared:
                continue
            claimed = await before.label(facts._replace(claims=(*facts.claims, generator.claim())))
            for _ in range(4):
                path = generator.path(before.policy)
                was = await before.decide(label, path, 20)
                for now in (
                    await after.decide(await after.label(facts), path, 20),
                    await before.decide(claimed, path, 20),
                ):
                    assert now.outcome in ("denied", "sealed") or now.outcome == was.outcome
                    assert {*now.regions} & dict(label.regions).keys() <= {*was.regions}
                    compared += was.outcome != "readable"
    assert compared > 10


@pytest.mark.parametrize("seed", range(4))
async def test_a_label_carried_as_a_claim_gives_itself(seed):
    generator = Generator(Random(100 + seed))
    async with engine_of(generator.policy()) as engine:
        for _ in range(25):
            facts = generator.facts()
            label = await engine.label(facts)
            assert await engine.label(facts._replace(claims=(label,))) == label
            assert Label.from_dict(label.as_dict()) == label


async def test_rego_and_the_parser_agree_on_who_satisfies_a_formula():
    generator = Generator(Random(7))
    answers = []
    async with engine_of(generator.policy()) as engine:
        for _ in range(200):
            formula = parse(generator.formula(3))
            leaves = sorted({*formula.leaves()})
            holder = Principal("p", frozenset(generator.some(leaves, 0, len(leaves))))
            decision = await engine.decide(Label(readers=(formula,)), PartPath(holder, (), holder))
            answers.append(formula.satisfied_by(holder.attributes))
            assert (decision.outcome == "readable") == answers[-1]
    assert 40 < sum(answers) < 160
