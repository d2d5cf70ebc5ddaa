"""The workbench shows where derived data can go, and counts each new way as a gain."""

import json

import jsonschema
import pytest

from partseal.policy.access import Access
from partseal.policy.difference import compare
from partseal.policy.schema import policy_schema
from partseal.policy.weakening import weakenings
from tests.support.policies import engine_of, policy_of

BASE = """
principals:
  doctor: {role: clinician, clearance: high, remembers: true}
  desk: {clearance: low}
  mail: {role: clinician, clearance: high}
  lab: {}
modalities:
  text: {match: {media: [text/*, application/json]}}
  chart: {match: {media: x/chart}, confidentiality: high, readers: "role:clinician"}
  strict: {match: {media: x/chart}, nodes: "role:clinician"}
  rota: {match: {media: x/rota}, confidentiality: high, derived: {confidentiality: moderate, audit: every-access}}
releases:
  triage: {from: chart, by: "role:clinician", schema: {enum: [a, b]}, budget: 8, becomes: {confidentiality: low}}
passes-on:
  mail:
    tools: {send: [to, cc?], share: to}
    discloses: {share: [chart, rota]}
    destinations: {"*@mercy.example": {role: clinician, clearance: high}, intern@mercy.example: {}}
"""


async def gains(old, new):
    async with engine_of(old) as before, engine_of(new) as after:
        return [each.what for each in await compare(Access(before), Access(after)) if each.gained]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("derived: {confidentiality: moderate", "derived: {confidentiality: low", "read what is made from x/rota"),
        (", audit: every-access", "", "no longer audited"),
        ('readers: "role:clinician"', 'readers: "role:clinician", derived: none', "read what is made from x/chart"),
        (", remembers: true", "", "no longer said to remember"),
        ("releases:", "releases:\n  more: {from: rota, schema: {const: 1}}", "release more now lifts rota"),
        ("share: [chart, rota]", "share: rota", "no longer said to disclose chart"),
        ("from: chart", "from: [chart, rota]", "widens `from`"),
        ('by: "role:clinician", ', "", "widens `by`"),
        ("[a, b]", "[a, b, c]", "widens `schema`"),
        ("budget: 8, ", "", "widens `budget`"),
        (", becomes: {confidentiality: low}", "", "widens `becomes`"),
        ('"}\n  strict: {match: {media: x/chart}, nodes', '", nodes', "after release triage"),
        ("[to, cc?]", "[to]", "no longer judged by its destination cc?"),
        ("[to, cc?]", "[to?, cc?]", "no longer judged by its destination to"),
        ("intern@mercy.example: {}", "intern@mercy.example: desk", "more on to intern@mercy.example"),
        (", intern@mercy.example: {}", "", "more on to intern@mercy.example"),
        ("destinations: {", 'destinations: {"*@y.example": {a: b}, ', "more on to *@y.example"),
    ],
)
async def test_a_new_way_out_is_a_gain_and_waits(old, new, said):
    changed = BASE.replace(old, new)
    assert any(said in each for each in await gains(BASE, changed))
    assert weakenings(policy_of(BASE), policy_of(changed))
    assert policy_of(BASE).digest != policy_of(changed).digest


async def test_narrowing_them_gains_nothing():
    changed = BASE.replace("budget: 8", "budget: 4").replace("[to, cc?]", "[to, cc, bcc?]")
    changed = changed.replace("{confidentiality: moderate", "{confidentiality: high").replace(
        "lab: {}", "lab: {remembers: true}"
    )
    assert await gains(BASE, changed) == weakenings(policy_of(BASE), policy_of(changed)) == []


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text(BASE)
    return tmp_path / "policy.yaml"


def test_the_matrix_shows_where_derived_data_can_go(partseal, policy):
    rows = {row["part"]: row for row in json.loads(partseal("policy", "matrix", policy, "--json").out)["kinds"]}
    assert rows["x/chart"]["derived"] == ["doctor", "mail", "*@mercy.example (through mail)"]
    assert "desk" in rows["x/chart"]["released"]["triage"]
    assert "after release triage" in " ".join(partseal("policy", "matrix", policy).out.split())
    assert json.loads(partseal("policy", "check", policy, "--json").out)["releases"] == {
        "triage": {"bits": 1, "budget": 8}
    }


def test_explain_names_the_read_and_the_destination(partseal, policy, tmp_path):
    def explain(to, *more):
        (tmp_path / "call.json").write_text(json.dumps({"to": to}))
        return partseal(
            "policy",
            "explain",
            policy,
            tmp_path / "call.json",
            "--from",
            "doctor",
            "--to",
            "mail",
            "--calls",
            "send",
            *more,
        )

    assert explain("x@evil.test").code == explain("ada@mercy.example", "--read", "lab=Chart").code == 0
    denied = explain("x@evil.test", "--read", "chart")
    assert denied.code == 1
    assert "the public lacks clearance:high AND role:clinician; the sender has read chart (" in denied.out
    (tmp_path / "note.json").write_text(
        '{"role": "ROLE_USER", "messageId": "1", "parts": [{"text": "a", "mediaType": "x/rota"}]}'
    )
    assert "the sender has read rota" in explain("x@evil.test", "--read", tmp_path / "note.json").out
    slip = explain("x@evil.test", "--read", "chrat")
    assert (slip.code, 'did you mean "chart"' in slip.err) == (2, True)


def test_a_case_takes_what_the_sender_has_read(partseal, policy, tmp_path):
    (cases := tmp_path / "cases.yaml").write_text("""
cases:
  - {from: doctor, to: desk, read: "chart, text", parts: [{expect: denied}, {data: a, expect: readable}]}
  - {from: doctor, to: lab, read: {declaration: chart, from: lab}, parts: {expect: readable}}
  - {from: doctor, to: mail, read: {media: x/chart}, parts: {calls: send, data: {to: x@y}, expect: denied}}
  - {from: doctor, to: mail, parts: {calls: share, data: {to: x@y}, expect: denied}}
  - {from: doctor, to: mail, parts: {calls: share, data: {to: lee@mercy.example}, expect: readable}}
""")
    assert partseal("policy", "test", policy, cases).code == 0
    cases.write_text(cases.read_text().replace("x/chart", "x/chrat"))
    slip = partseal("policy", "test", policy, cases)
    assert (slip.code, "cases.yaml:5:" in slip.err) == (2, True)


def test_editors_accept_the_new_keys():
    jsonschema.validate(
        policy_of(
            BASE.replace("derived: {confidentiality: moderate, audit: every-access}", "derived: none")
        ).source.data,
        policy_schema(),
    )
