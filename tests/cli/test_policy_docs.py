"""The policy reference's Rego really runs, and it names every key."""

import re

import pytest

from partseal.model.label import Label
from partseal.policy import cases, grammar
from partseal.policy.team_types import BUILT_INS
from tests.support.policies import HEALTH_CARE, engine_of, path_in
from tests.support.programs import ROOT

REFERENCE = (ROOT / "docs" / "policy-language.md").read_text()


async def test_the_references_rego_denies():
    team = re.search(r"```rego\n(.*?)```", REFERENCE, re.DOTALL)[1]
    async with engine_of(HEALTH_CARE + "rego: team.rego", team=team) as engine:
        decision = await engine.decide(Label(), path_in(engine.policy, "intake", "researcher", purpose="research"))
    assert decision.rules == ("privacy.no-research-abroad",)


@pytest.mark.parametrize(
    "model",
    [
        grammar.PolicyFile,
        grammar.Declaration,
        grammar.Match,
        grammar.Filter,
        grammar.Transformer,
        grammar.Release,
        grammar.PassesOn,
        cases.Case,
        cases.CasePart,
    ],
)
def test_the_reference_names_every_key(model):
    keys = [field.alias for field in model.model_fields.values()]
    assert [key for key in keys if not re.search(rf"`(match\.)?{key}[`:.]", REFERENCE)] == []


def test_the_reference_names_every_built_in():
    assert [name for name in BUILT_INS if f"`{name}`" not in REFERENCE and not name.startswith("is_")] == []
