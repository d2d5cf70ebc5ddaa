"""A file means what was typed, or its error names the cause and the place."""

import pytest

from partseal.model.errors import InputError
from partseal.routing.network import load_network
from tests.support.policies import HEALTH_CARE, HOSPITAL, policy_of

POLICY = """principals:
  clerk:
    role: {role}
modalities:
  text:
    match:
      media: {media}
      category: {category}
      detects: {detects}
    purposes: {purposes}
    filter:
      words: {words}
      detectors: {detectors}
      patterns: {patterns}
"""
VALUES = {
    "role": ("clerk", "head nurse"),
    "media": ("text/*", "application/json"),
    "category": ("financial", "billing"),
    "detects": ("email", "iban"),
    "purposes": ("care", "payment"),
    "words": ("alpha", "beta gamma"),
    "detectors": ("email", "us-ssn"),
    "patterns": (r"a\d{2,3}", "b(,c)+"),
}
LINES = ["|\n@{}\n@{}", "|-\n@{}\n\n@{}", ">\n@{}\n@{}", "\n@{}\n@{}", "&a {}\n@{}"]
COMMAS = ["{}, {}", "{},{},", "{}; {}", "{}，{}", "{},\u00a0{}", "{},\n@{}", "\n@- {}, {}", "|\n@- {}\n@- '{}'  # two"]


def policy(**typed):
    listed = {key: "['{}', '{}']".format(*values) for key, values in VALUES.items()}
    return policy_of(POLICY.format(**listed | typed).replace("@", " " * 8))


@pytest.mark.parametrize("key", VALUES)
def test_a_list_may_have_commas_or_lines(key):
    forms = LINES if key == "patterns" else [*LINES, *COMMAS, "{}\u200b, {}", "\n@-\u00a0{}\n@-\u00a0{}"]
    forms = forms if key in ("patterns", "role") else [*forms, '"{}, {}"']
    assert [form for form in forms if policy(**{key: form.format(*VALUES[key])}).digest != policy().digest] == []


def test_a_comma_that_belongs_to_an_item_stays():
    assert policy(words='["Smith, John"]').filters["text"].words == ("Smith, John",)
    assert policy(words="1,000 doses").filters["text"].words == ("1,000 doses",)
    assert policy(patterns="'a, b'").filters["text"].patterns == ("a, b",)
    assert "role:a, b" in {each.replace('"', "") for each in policy(role='"a, b"').principal("clerk").attributes}
    assert policy(media="text/plain; charset=utf-8").declarations["text"].match.media == ("text/plain",)
    assert policy(role="a\n    speaks-for: role:a OR\n@role:b").principal("clerk").speaks_for.text == "role:a OR role:b"


def test_a_word_is_the_same_however_its_spaces_and_accents_are_saved():
    assert policy(words="e\u0301cole\u00a0du  nord").digest == policy(words="\u00e9cole du nord").digest


def test_a_comma_between_patterns_is_named_as_ambiguous():
    with pytest.raises(InputError, match=r"policy.yaml:14:7: .*patterns: a comma may part two patterns"):
        policy(patterns=r"MRN-\d{6}, ACC-\d+")


def test_cases_and_networks_are_read_the_same_way(partseal, tmp_path):
    (file := tmp_path / "file.yaml").write_text("""cases:
  - from: intake
    via: core-gateway, public-edge
    to: billing
    parts:
      - category: financial, conversation
        expect: denied
        because: |
          node.caches
          node.not-allowed
""")
    assert partseal("policy", "test", HOSPITAL, file).code == 0
    file.write_text(
        "links:\n- between: intake, billing\n  guarantees: encrypted, intact\naccepts:\n  billing: a/b, c/d"
    )
    network = load_network(file, policy_of(HEALTH_CARE))
    assert (network.links[0].between, network.links[0].guarantees) == (("intake", "billing"), {"encrypted", "intact"})
    assert network.accepts == {"billing": ("a/b", "c/d")}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"modalities": {\n "a": {"match": {"media": "a/b"}}\n "b": {}\n}}', "3:2: not valid JSON: expecting ','"),
        ('{"modalities": {\n "a": {"match": {"media": "a/b}},\n "b": {}\n}}', "2:34: not valid JSON: invalid control"),
        ('{"modalities": {"a": {"match": {"media": ["a/b"}}}}', "1:48: not valid JSON"),
        ("modalities:\n\u00a0 a: {}", r"2:1: .*U\+00A0 \(no-break space\)"),
        ("modalities:\n  a: {match: {media:\u00a0text/*}}", r"line 2 has U\+00A0 \(no-break space\) at column 21"),
        ("modalities:\n  a:\n    match: {media: a/b}\n    readers\u200b: a:b", r"line 4 has U\+200B \(zero width"),
        ("modalities:\n  a:\n    match:\n      media:\u202fa/b", r"U\+202F \(narrow no-break space\)"),
        ('{"modalities":\n{"a":\u00a0{"match": {"media": "a/b"}}}}', r"U\+00A0 \(no-break space\)"),
    ],
)
def test_an_error_names_the_place_and_any_invisible_character(text, said):
    with pytest.raises(InputError, match=said):
        policy_of(text)
