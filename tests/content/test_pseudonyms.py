import base64
import hashlib
import json
import random

import pytest

from partseal.content import pseudonyms as module
from partseal.content.matching import STAND_IN, TAG_LETTERS, FilterRule
from partseal.content.pseudonyms import KNOWN, Pseudonyms, kinds_of, numbered
from partseal.content.rules import ContentRules
from partseal.model.part import Part

SSN = "536-90-4399"
FILTERS = {
    "soft": FilterRule(("May", "李明"), (r"mrn-\d+", r"key=\S+"), ("us-ssn", "email"), "pseudonymise"),
    "hard": FilterRule(patterns=(r"4399 secret",)),
    "stop": FilterRule(words=("mrn-7",), action="block"),
}
RULES = ContentRules(FILTERS)


def tag_of(value):
    return "".join(TAG_LETTERS[each % 20] for each in hashlib.sha256(value.encode()).digest()[:10])


@pytest.fixture
def table():
    return Pseudonyms(kinds_of(FILTERS.values()), tag_of)


def sent(table, content, kind="text", names=(*FILTERS,)):
    return table.rules(RULES).filter(Part(kind, content), (*names, KNOWN)).part.content


def kinds(text):
    return STAND_IN.sub(lambda found: found[0][:-11], text)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (f"{SSN}, a@b.org, MRN-12, May", "SSN, EMAIL, ID, TERM"),
        ("请问李明在吗", "请问TERM在吗"),
        ("５３６-９０-４３９９", "SSN"),
        ("SSN 536904399, and later 536904399", "SSN SSN, and later SSN"),
        (json.dumps({"a": "Regards\nada@b.org", "b": "李明"}), '{"a": "Regards\\nEMAIL", "b": "TERM"}'),
    ],
)
def test_a_stand_in_says_its_kind_and_gives_its_value_back(table, written, shown):
    heard = sent(table, written)
    assert kinds(heard) == shown and sent(table, heard) == heard
    assert RULES.filter(Part("text", heard), (*FILTERS,)).part.content == heard
    back = table.restorer().restore(heard, [])
    assert back == written or json.loads(back) == json.loads(written)


def test_a_number_in_json_becomes_a_string_and_a_url_keeps_its_escapes(table):
    assert kinds(json.loads(sent(table, '{"ssn": 536904399}'))["ssn"]) == "SSN"
    heard = sent(table, url := "https://x.example/?q=a%40b.org", "url")
    assert heard.endswith(sent(table, "a@b.org")) and table.restorer(url=True).restore(heard, []) == url


@pytest.mark.parametrize("copy", ["SSN_{}", "ssn_{}", "SSN\\_{}", "SSN {}", "SSN-{}"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_stand_in_survives_a_models_copying(table, copy, case):
    sent(table, SSN)
    assert table.restorer().restore(f"**{copy.format(case(tag_of(SSN)))}**'s", []) == f"**{SSN}**'s"


def test_what_can_have_no_stand_in_is_redacted(table, monkeypatch):
    assert sent(table, f"{SSN} secret") == sent(table, "key=" + "x" * 300) == "[REDACTED]"
    assert base64.b64decode(sent(table, base64.b64encode(f"it is {SSN}".encode()).decode())) == b"it is [REDACTED]"
    assert RULES.filter(Part("text", SSN), ("soft",)).part.content == "[REDACTED]"
    assert table.rules(RULES).filter(Part("text", "mrn-7"), (*FILTERS,)).blocked
    monkeypatch.setattr(module, "MAX_VALUES", len(table.used) + 1)
    assert kinds(sent(table, "a@b.org c@d.org a@b.org")) == "EMAIL [REDACTED] EMAIL"


def test_two_values_never_share_a_stand_in():
    table = Pseudonyms(kinds_of(FILTERS.values()), lambda _: "b" * 10)
    assert sent(table, "a@b.org c@d.org") == "EMAIL_bbbbbbbbbb [REDACTED]"


def test_a_short_value_is_found_again_only_as_a_word_of_its_own(table):
    sent(table, "May")
    assert kinds(sent(table, "May may see Mayo, MAY", names=())) == "TERM may see Mayo, TERM"


def test_trying_a_policy_counts_the_stand_ins():
    assert sent(numbered(FILTERS.values()), f"{SSN} a@b.org {SSN}") == "SSN_1 EMAIL_2 SSN_1"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_a_model_writes_round_a_stand_in_it_never_reads_the_value_in_the_history(table, seed):
    dice, values = random.Random(seed), [SSN, "May", "李明", 'key="a\\b', *(f"mrn-{n}00" for n in range(40))]
    stand_ins = [sent(table, each) for each in values][:6]
    beside = ["x", "9", " ", "\\n", "\\", "%", "&#", "\u200b", "\u0301", '{"', '"', "_", "SSN_", "=\n", "-"]
    for _ in range(10):
        written = "".join(dice.choice(dice.choice((beside, stand_ins))) for _ in range(8))
        run, restorer, tags, said, at = table.rules(RULES).text_run(), table.restorer(), [], "", 0
        while not run.ended:
            run.feed(written[at : (at := at + dice.randint(1, 5))])
            run.ended = at >= len(written)
            said += restorer.restore(run.take(run.settled((KNOWN,)), (KNOWN,)).text, tags)
        assert len(tags) == sum(map(written.count, stand_ins)), written
        again = sent(table, said, names=())
        assert not any(each in again for each in ("4399", "May", "李明", "key=", "mrn-")), written


def test_a_case_file_says_what_a_text_becomes(partseal, tmp_path):
    (tmp_path / "p.yaml").write_text(
        "principals: {a: {}, b: {}}\n"
        "modalities: {text: {match: {media: text/*}, filter: {detectors: us-ssn, action: pseudonymise}}}"
    )
    for becomes, code in (("SSN_1", 0), ("[REDACTED]", 1)):
        part = {"text": SSN, "becomes": becomes, "expect": "readable"}
        (tmp_path / "c.yaml").write_text(json.dumps({"cases": [{"from": "a", "to": "b", "parts": [part]}]}))
        assert partseal("policy", "test", tmp_path / "p.yaml", tmp_path / "c.yaml").code == code
