"""`match.unless` and categories, in check, matrix, diff and explain."""

import json

import pytest

from tests.support.manual import blocks
from tests.support.programs import ROOT

CLINIC = """
principals:
  desk: {role: desk, clearance: low}
  billing: {role: billing, clearance: low}
  nurse: {role: nurse, clearance: high}
modalities:
  phi: {match: {media: text/*, unless: {category: claim}}, confidentiality: high}
  claim: {match: {media: text/*, category: claim}, senders: role:billing}
"""


@pytest.fixture
def run(partseal, tmp_path):
    def run(command, *texts, options=()):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}").write_text(text)
        return partseal("policy", command, *(tmp_path / f"{number}" for number in range(len(texts))), *options)

    return run


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", "0 warnings"),
        (", senders: role:billing", "", "any sender can take a part out of phi, as text/* (category claim)"),
        ("senders: role:billing", "senders: clearance:low", "any sender can take"),
        ("modalities:", "categories: claim\nmodalities:\n  text: {match: {media: text/*}}", "0 warnings"),
        ("text/*, category: claim}", "text/csv, category: claim}", "0 warnings"),
        ("{category: claim}}", "{media: text/csv}}}\n  csv: {match: {media: text/csv}", "out of phi, as text/csv"),
        ("{category: claim}}", "{detects: iban}}}\n  rest: {match: {media: text/*}", "as text/* (with iban)"),
        ("{category: claim}}", "{media: text/*}}", "phi can never match"),
        (
            "modalities:",
            "modalities:\n  a: {match: {media: application/json}}\n  b: {match: {media: application/x+json}}",
            "b applies only to parts that state",
        ),
    ],
)
def test_check_warns_of_an_exception_that_any_sender_can_claim(run, old, new, said):
    assert said in run("check", CLINIC.replace(old, new)).out


def test_the_matrix_has_a_row_for_the_exception(run):
    rows = {
        row["part"]: (row["send"], row["read"])
        for row in json.loads(run("matrix", CLINIC, options=["--json"]).out)["kinds"]
    }
    everybody = ["desk", "billing", "nurse"]
    assert rows == {"text/*": (everybody, ["nurse"]), "text/* (category claim)": (["billing"], everybody)}


def gains(run, old, new):
    return " ".join(each["what"] for each in json.loads(run("diff", old, new, options=["--json"]).out)["gained"])


def test_a_new_exception_is_a_gain(run):
    strict = CLINIC.replace(", unless: {category: claim}", "")
    assert "can now read text/* (category claim)" in gains(run, strict, CLINIC)
    assert gains(run, CLINIC, strict) == ""


def test_exceptions_that_widen_only_together_are_a_gain(run):
    def policy(*unless):
        modalities = {
            f"d{n}": {"match": {"media": "text/*", **each}, "confidentiality": "high"} for n, each in enumerate(unless)
        }
        modalities["text"] = {"match": {"media": "text/*"}}
        return json.dumps({"principals": {"desk": {}}, "categories": [*"abcdefg"], "modalities": modalities})

    unless = [{"unless": {"category": each}} for each in "abcdefg"]
    assert "can now read text/* (category a, category b)" in gains(run, policy({}, {}), policy(*unless[:2]))
    assert "too many exceptions to compare" in gains(run, policy({}), policy(*unless))


def test_accepting_more_categories_is_a_gain(run):
    assert "(category memo)" in gains(run, CLINIC, CLINIC + "categories: memo")
    plain = "principals: {desk: {}}\nmodalities: {text: {match: {media: text/*}}}\n"
    assert "(category x-other)" in gains(run, plain + "categories: memo", plain)


def explained(run, metadata, sender="billing"):
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "a"}, {"text": "b"}], "metadata": metadata}
    return run("explain", CLINIC, json.dumps(message), options=["--from", sender, "--to", "desk"])


def test_explain_applies_what_the_message_states_to_every_part(run):
    assert "unless (media */*; category claim)" in explained(run, {}).out
    claimed = explained(run, {"content_category": "claim"}).out
    assert "0 of 2 parts denied" in claimed
    assert ":7:32  phi  unless: media */*; category claim; the part fits this, so it does not match" in claimed
    assert explained(run, {"content_category": "claim"}, "desk").out.count("desk does not satisfy role:billing") == 2
    assert explained(run, {"content_category": "claims"}).out.count('did you mean the category "claim"?') == 2
    raised = explained(run, {"content_category": "claim", "security": {"confidentiality": "high"}})
    assert raised.out.count("desk lacks clearance:high") == 2


def test_the_manuals_exception_is_for_billing_alone(run):
    (policy,) = (each.text for each in blocks(ROOT / "docs" / "policy-language.md") if each.saved_as == "claims.yaml")
    cases = """cases:
  - {from: billing, to: insurer, parts: [{category: claim, expect: readable}, {expect: denied}]}
  - {from: nurse, to: insurer, parts: {category: claim, expect: denied, because: sender.not-allowed}}"""
    assert (run("check", policy, options=["--strict"]).code, run("test", policy, cases).code) == (0, 0)
