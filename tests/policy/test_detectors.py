"""The detectors that a policy defines, and those that it names and cannot have."""

import sys

import pytest
from joserfc.jwk import ECKey

from partseal.content.phi import model
from partseal.model.errors import InputError, Unavailable
from partseal.model.part import Part
from partseal.policy.signed_bundle import read_bundle, write_bundle
from partseal.policy.weakening import weakenings
from tests.support.policies import policy_of

NHS = r"{patterns: '\b\d{3} ?\d{3} ?\d{4}\b', near: [nhs, patient number], check: gb.nhs}"
PLUGIN = """
import re
def find(text):
    return [each.span() for each in re.finditer("Badge [A-Z]+", text)]
def fails(text):
    raise ValueError(text)
def strays(text):
    return [(0, len(text) + 1)]
"""


def policy_with(detector=NHS, use="filter: {detectors: ours}", match=""):
    return policy_of(
        f"detectors:\n  ours: {detector}\n"
        f"modalities:\n  text:\n    match: {{media: [text/*, application/json]{match}}}\n    {use}\n"
    )


def cleaned(policy, content):
    return policy.content.filter(Part("text" if isinstance(content, str) else "data", content), ("text",)).part.content


def streamed(policy, text):
    run, pieces = policy.content.text_run(), []
    for chunk in [*text, ""]:
        run.feed(chunk)
        run.ended = not chunk
        pieces.append(run.take(run.settled(("text",)), ("text",)).text)
    return "".join(pieces)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "acme_badges.py").write_text(PLUGIN)
    (info := tmp_path / "acme_badges-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-badges\nVersion: 1\n")
    points = "".join(f"acme-{name} = acme_badges:{name}\n" for name in ("find", "fails", "strays", "absent"))
    (info / "entry_points.txt").write_text(f"[partseal.detectors]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_badges", None)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("NHS no. 943 476 5919", True),
        ("943 476 5919 is what she gave as her Patient Number", True),
        ("NHS ９４３４７６５９１９", True),
        ("NHS no. 943 476 5918", False),
        ("order 943 476 5919", False),
        ("The NHS has said nothing at all so far about the order 943 476 5919", False),
    ],
)
def test_a_match_needs_its_nearby_word_and_its_check_digit(text, found):
    policy = policy_with()
    assert (cleaned(policy, text) != text) == found
    assert streamed(policy, text) == cleaned(policy, text)


def test_a_key_or_a_column_is_a_nearby_word():
    policy, rows = policy_with(), "nhs_number,note\n" + "9434765919,seen today\n" * 5
    assert cleaned(policy, {"nhsNumber": 9434765919, "order": 9434765919}) == {
        "nhsNumber": "[REDACTED]",
        "order": 9434765919,
    }
    assert cleaned(policy, rows) == rows.replace("9434765919", "[REDACTED]")


def test_it_labels_a_part():
    policy = policy_with("{words: [blue heron]}", "readers: role:x", ", detects: Ours")
    assert policy.content.facts(Part("text", "on Blue-Heron")).detected == ("ours",)
    assert policy.content.facts(Part("text", "on herons")).detected == ()


def test_a_package_sees_the_text_as_written(plugin):
    policy = policy_with("{package: acme-find}")
    text = "has Badge XYZ, not badge xyz"
    assert cleaned(policy, text) == streamed(policy, text) == "has [REDACTED], not badge xyz"
    assert policy.content.is_slow


@pytest.mark.parametrize("name", ["fails", "strays"])
def test_a_package_that_fails_refuses_without_quoting(plugin, name):
    with pytest.raises(Unavailable, match=r"content\.detector-failed") as raised:
        cleaned(policy_with(f"{{package: acme-{name}}}"), "a secret")
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("detector", "use", "expected"),
    [
        (NHS, "filter: {detectors: [email, our]}", r':6:\d+: .*"our" is not one of .*\n  did you mean "ours"'),
        ("{patterns: a, check: lhun}", "", r':2:\d+: .*python-stdnum.*\n  did you mean "luhn"'),
        ("{package: acme-fnd}", "", r':2:\d+: .*no installed package.*\n  did you mean "acme-find"'),
        ("{package: acme-absent}", "", r":2:\d+: .*cannot be loaded"),
        ("{pattern: a}", "", r':2:\d+: unknown key "pattern".*\n  did you mean "patterns"'),
        ("{patterns: '(?=a)'}", "", r":2:\d+: .*not an RE2 pattern"),
        ("{near: a}", "", r":2:\d+: .*needs words, patterns or a package"),
        ("{words: a}\n  Email: {words: b}", "", r":3:\d+: .*is a built-in detector"),
        ("{words: a}\n  OURS: {words: b}", "", r":3:\d+: duplicate key"),
    ],
)
def test_a_mistake_is_pointed_at(plugin, detector, use, expected):
    with pytest.raises(InputError, match=expected):
        policy_with(detector, use)


@pytest.mark.parametrize(
    ("after", "weaker"),
    [
        ("{words: [A, b, c], near: [x, y]}", False),
        ("{words: [a, b]}", False),
        ("{words: [a], near: x}", True),
        ("{words: [a, b], near: y}", True),
        ("{words: [a, b], near: x, check: luhn}", True),
    ],
)
def test_a_detector_that_may_find_less_is_a_weakening(after, weaker):
    old, new = policy_with("{words: [a, b], near: x}"), policy_with(after)
    assert weakenings(old, new) == ["detector ours has changed, and may protect less"] * weaker
    assert old.digest != new.digest


def test_a_signed_bundle_carries_it():
    key = ECKey.generate_key("P-256")
    carried = read_bundle(write_bundle(policy_with(), 1, key), "bundle", key).policy
    assert cleaned(carried, "NHS 943 476 5919") == "NHS [REDACTED]"


def test_policy_diff_shows_a_narrower_one(partseal, tmp_path):
    for name, words in (("old", "[a, b]"), ("new", "a")):
        (tmp_path / name).write_text(policy_with(f"{{words: {words}}}").source.text)
    assert "+ detector ours may protect less" in partseal("policy", "diff", tmp_path / "old", tmp_path / "new").out


def test_so_is_one_that_matches_more_parts():
    old, new = (policy_with(each, "", ", detects: ours") for each in ("{words: a}", "{words: [a, b]}"))
    assert weakenings(old, new)


@pytest.mark.parametrize(
    ("lacks", "expected"),
    [
        ("model", "is not in .*: run `partseal phi fetch`"),
        ("whole", "is damaged"),
        ("extra", r"pip install '\.\[phi\]'"),
    ],
)
def test_phi_without_what_it_needs_names_the_command(tmp_path, monkeypatch, lacks, expected):
    monkeypatch.setenv(model.VARIABLE, str(tmp_path))
    monkeypatch.setattr(model, "load", model.load.__wrapped__)
    if lacks == "whole":
        (tmp_path / model.WORDS).write_text("{")
    if lacks == "extra":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=rf":6:\d+: .*{expected}"):
        policy_with(use="filter: {detectors: phi}")
