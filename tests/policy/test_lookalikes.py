"""An attribute that only looks like another is read as typed, and never silently."""

import pytest

from partseal.policy.language import parse_policy
from partseal.policy.lookalikes import lookalikes

POLICY = """principals:
  doctor: {{role: clinician}}
  nurse: {{{}}}
modalities:
  note: {{match: {{media: text/*}}, readers: '{}'}}
"""


def found_in(attributes, readers="role:clinician"):
    return lookalikes(parse_policy(POLICY.format(attributes, readers).encode(), "p.yaml", None))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("role: clinician.", "role:clinician"),
        ("role: ｃｌｉｎｉｃｉａｎ", "role:clinician"),
        ("role: [clinician。]", "role:clinician"),
        ("ｃａｃｈｅｓ: true", "caches:true"),
        ("certified: hipaa.", "certified:hipaa"),
    ],
)
def test_a_lookalike_is_named_with_its_line(typed, meant):
    assert [(each.line, each.suggestion) for each in found_in(typed)] == [(3, meant)]


def test_a_formulas_lookalike_is_named_too():
    assert [each.line for each in found_in("", "role:clinician.")] == [5]


def test_a_full_stop_that_both_sides_have_is_meant():
    assert found_in("org: Acme Inc., version: 1.2", 'org:"acme inc."') == []


@pytest.mark.parametrize("command", [["policy", "check"], ["policy", "matrix"], ["init", "home", "--policy"]], ids=str)
def test_commands_say_so_and_go_on(partseal, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.yaml").write_text(POLICY.format("role: clinician.", "role:clinician"))
    ran = partseal(*command, "p.yaml")
    assert ran.code == 0 and (ran.out + ran.err).count('p.yaml:3:11: warning: "role:clinician." has a full stop') == 1
