"""`match.from` and `match.tool`, on both engines and in the workbench."""

import json

import pytest

from partseal.model.label import REFERENCE, Facts, Label
from partseal.policy.access import SEND, Access, describe
from partseal.policy.advice import warnings
from partseal.policy.difference import compare
from partseal.policy.source import Problems
from partseal.policy.weakening import weakenings
from tests.support.policies import engine_of, opa_server, policy_of

CLINIC = """
principals:
  ehr: {kind: records}
  lab: {kind: records}
  wiki: {}
  doctor: {role: clinician, clearance: high}
modalities:
  text: {match: {media: text/*}}
  chart: {match: {from: "id:ehr", tool: [get_*, Search], unless: {tool: "*_hours"}}, readers: "role:clinician"}
  record: {match: {media: text/*, from: "kind:records", unless: {from: "id:lab"}}, confidentiality: low}
"""


@pytest.fixture(scope="module", params=["embedded", "opa"])
def opa_url(request):
    if request.param == "embedded":
        yield None
    else:
        with opa_server() as url:
            yield url


async def test_a_part_is_labelled_by_its_origin_and_tool(opa_url):
    expected = {
        ("text/plain", "ehr", "get_chart"): ("chart", "record", "text"),
        ("image/png", "ehr", "SEARCH"): ("chart",),
        ("text/plain", "ehr", "get_hours"): ("record", "text"),
        ("text/plain", "ehr", "forget_chart"): ("record", "text"),
        ("text/plain", "ehr", "get_" + "x\n" * 500): ("chart", "record", "text"),
        ("text/plain", "ehr", None): ("record", "text"),
        ("text/plain", "lab", "get_chart"): ("text",),
        ("text/plain", "stranger", "get_chart"): ("text",),
    }
    async with engine_of(CLINIC, opa_url) as engine:
        for (media, origin, tool), names in expected.items():
            facts = engine.policy.with_origin(Facts(media), engine.policy.principal(origin), tool)
            assert (await engine.label(facts)).declarations == names


async def test_a_reference_needs_no_declaration(opa_url):
    async with engine_of(CLINIC, opa_url) as engine:
        label = await engine.label(Facts(REFERENCE, claims=(Label(confidentiality="low"),)))
    assert (label.undeclared, label.confidentiality) == ((), "low")


def test_facts_hold_only_what_the_policy_tells_apart():
    policy, facts = policy_of(CLINIC), Facts("text/plain")
    wiki, doctor = policy.principal("wiki"), policy.principal("doctor")
    assert policy.with_origin(facts, wiki, "get_a") == policy.with_origin(facts, doctor, "get_b")
    assert policy_of("modalities: {t: {match: {media: text/*}}}").with_origin(facts, wiki, "get_a") is facts


@pytest.mark.parametrize("typed", ["Search.", "\uff53earch"])
def test_a_tools_name_that_would_never_fit_is_refused(typed):
    with pytest.raises(Problems, match='did you mean "search"'):
        policy_of(CLINIC.replace("Search", typed))


async def test_the_matrix_shows_who_is_such_an_origin():
    async with engine_of(CLINIC) as engine:
        rows = {row.label.declarations: row for row in await Access(engine).matrix()}
        assert not await warnings(engine)
    assert rows["chart",].who[SEND] == rows["record", "text"].who[SEND] == ["ehr"]
    assert "from id:ehr, tool get_*" in describe(rows["chart",].kinds)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[get_*, Search]", "[get_c*, Search]"),
        ("[get_*, Search]", "get_*"),
        ('"*_hours"', '["*_hours", "*_notes"]'),
        ('from: "kind:records"', 'from: "kind:records AND zone:a"'),
        ('from: "id:lab"', 'from: "id:lab OR zone:a"'),
        ("ehr: {kind: records}", "ehr: {}"),
    ],
)
async def test_a_narrower_match_is_a_gain(old, new):
    changed = CLINIC.replace(old, new)
    assert weakenings(policy_of(CLINIC), policy_of(changed))
    async with engine_of(CLINIC) as before, engine_of(changed) as after:
        assert any(change.gained for change in await compare(Access(before), Access(after)))


def test_a_wider_match_weakens_nothing():
    old = CLINIC.replace('{from: "id:ehr",', '{media: text/*, from: "id:ehr",')
    new = old.replace("[get_*, Search]", "[g*, s*]").replace('"id:ehr"', '"id:ehr OR id:lab"')
    assert weakenings(policy_of(old), policy_of(new)) == []


def test_cases_and_explain_take_a_tool(partseal, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(CLINIC)
    (cases := tmp_path / "cases.yaml").write_text(
        "cases: [{from: ehr, to: wiki, parts: [{media: image/png, tool: get_x, expect: denied,"
        " because: reader.not-allowed}]}]"
    )
    assert partseal("policy", "test", policy, cases).code == 0
    ran = partseal("policy", "explain", policy, cases, "--from", "ehr", "--to", "wiki", "--tool", "get_x", "--json")
    assert "chart" in json.loads(ran.out)["parts"][0]["label"]["declarations"]
