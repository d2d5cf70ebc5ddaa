import pytest

from partseal.model.errors import InputError
from partseal.policy.language import load_policy, principal_from
from tests.support.policies import HEALTH_CARE, HOSPITAL, policy_of

TEXT = "modalities: {t: {match: {media: text/*}}}\n"


def declaring(keys):
    return f"modalities: {{t: {{match: {{media: text/*}}, {keys}}}}}"


def error_of(text):
    with pytest.raises(InputError) as raised:
        policy_of(text)
    return str(raised.value)


def test_the_tests_hospital_means_the_same_as_the_published_example(shared):
    assert load_policy(HOSPITAL).digest == load_policy(shared / "examples" / "hospital.yaml").digest


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("relays: true", "Relays: YES"),
        ("org:mercy AND role:billing", '(Role:"Billing") and ORG:Mercy'),
        ("confidentiality: moderate", "confidentiality: Medium"),
        ("512 MiB", "536870912"),
        ("512 MiB", "0.5gib"),
        ("cache: no-cache", "cache: no-store"),
        ("compliance: hipaa", "compliance: [HIPAA, hipaa]"),
        ("media: audio/*", 'media: ["Audio/*; rate=8000"]'),
        ("image/jpeg", "image/jpg"),
        ("  billing:", "  BILLING:"),
        ("role: camera}", "role: camera, certified: no, caches: no, clearance: public}"),
        ("speaks-for", "speaks_for"),
        ("version: 1", "definitions: [&unused 1]"),
    ],
)
def test_another_spelling_has_the_same_digest(clean, typed):
    assert clean in HEALTH_CARE
    assert policy_of(HEALTH_CARE.replace(clean, typed)).digest == policy_of(HEALTH_CARE).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nightingale", "lark"),
        ("role: camera}", "role: webcam}"),
        ('"org:mercy"}', '"org:vendor"}'),
        ("512 MiB", "512 MB"),
        ("may: resize", "may: resize\n    max-output: 1 MiB"),
        ("version: 1", "denied-parts: withhold"),
        ("version: 1", "missing-parts: withhold"),
        ("version: 1", "urgent-senders: org:mercy"),
        ("version: 1", "reviewers: org:mercy"),
    ],
)
def test_another_meaning_has_another_digest(old, new):
    assert policy_of(HEALTH_CARE.replace(old, new)).digest != policy_of(HEALTH_CARE).digest


def test_problems_of_every_kind_come_in_one_report():
    text = HEALTH_CARE
    for old, new in {
        "caches: true": "cahces: true",
        "clearance: moderate}": "clearance: moderat}",
        "confidentiality: moderate": "confidentialty: moderate",
        "compliance: hipaa": "compliance: hippa",
        "org:mercy AND role:billing": "org:mercy AND NOT role:billing",
        "takes: voice": "takes: voices",
        "max-size: 512 MiB": "max-size: 512 MiB\n    max-size: 1 GiB",
    }.items():
        text = text.replace(old, new)
    said = error_of(text)
    assert said.count("policy.yaml:") == 7
    for meant in ("caches", "moderate", "confidentiality", "hipaa", "voice"):
        assert f'\n  did you mean "{meant}"?' in said
    line = next(number for number, each in enumerate(text.split("\n"), 1) if "NOT" in each)
    assert f"policy.yaml:{line}:28: modalities.financial-text.readers: there is no NOT" in said


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (declaring("readers: "), "it has no value"),
        (declaring("readers: [a:1, b:1]"), "expected one formula"),
        (declaring("readers: recipent"), 'did you mean "recipient"'),
        (declaring("readers: " + " OR ".join(f"a:{n}" for n in range(65))), "at most 64 attributes"),
        (declaring("compliance: gdpr"), '"gdpr" is not one of hipaa'),
        (declaring("purposes: []"), "the list is empty"),
        (declaring("max-size: 20 M"), "expected a size"),
        (declaring("max-size: -1"), "expected a size"),
        (declaring("max-size: 1.000"), "whole number of bytes"),
        (declaring("filter: {action: block}"), "a filter needs"),
        (declaring("filter: {words: ' '}"), "a word cannot be empty"),
        (declaring("filter: {patterns: '(a'}"), "filter.patterns"),
        (declaring("filter: {detectors: us-snn}"), 'did you mean "us-ssn"'),
        (declaring("regions: {face: a:1, Face: b:1}"), 'duplicate key "Face"'),
        ("modalities: {t: {match: {}}}", "give media, category, detects, from or tool"),
        ("modalities: {t: {confidentiality: low}}", 'missing key "match"'),
        ("modalities: {t: {match: {media: png}}}", "not a media type"),
        ('modalities: {"a\\nb": {match: {media: a/b}}}', "control character"),
        (TEXT + "version: 2", '"2" is not one of 1'),
        (TEXT + "principals: {a: {}, A: {}}", 'duplicate key "A"'),
        (TEXT + "principals: {a: {org: x, Org: y}}", "duplicate key"),
        (TEXT + "principals: {../a: {}}", "cannot start with a dot"),
        (TEXT + "principals: {authority: {}}", "kept for the key authority"),
        (TEXT + "principals: {a: {id: b}}", "cannot be given"),
        (TEXT + "principals: {a: {certified: true}}", "name the certification"),
        (TEXT + "principals: {a: {caches: sometimes}}", "expected true or false"),
        (TEXT + "principals: {a: {caches: [yes, no]}}", "expected true or false"),
        (TEXT + "principals: {a: {caches: }}", "principals.a.caches: expected"),
        (TEXT + "principals: {a: {role: {x: y}}}", "expected one piece of text"),
        (TEXT + "principals: [a]", "expected keys and values"),
        (TEXT + "transformers: {x: {may: a, takes: t}}", 'transformer "x" is not under principals'),
        (TEXT + "rego: ../team.rego", "beside or under the policy"),
    ],
)
def test_a_mistake_is_an_error_and_never_ignored(text, said):
    assert said in error_of(text)


def test_an_attribute_that_resembles_a_fixed_one_is_allowed_once_a_formula_uses_it():
    policy = policy_of("principals: {a: {cache: warm}}\n" + declaring("nodes: 'cache:warm'"))
    assert "cache:warm" in policy.principal("a").attributes


def test_a_principal_holds_its_id_and_every_lower_clearance():
    made = principal_from(
        "Zoë", {"Clearance": "medium", "role": ["A", 7], "relays": True, "caches": False, "land": "NO"}
    )
    held = "id:zoë clearance:public clearance:low clearance:moderate role:a role:7 relays:true land:no land:false"
    assert made.attributes == {*held.split()}


@pytest.mark.parametrize("attributes", [{"id": "intake"}, {"role": None}, {"a b": "c"}, {"role": [*range(300)]}])
def test_a_token_is_held_to_the_same_rules(attributes):
    with pytest.raises(InputError):
        principal_from("p", attributes)


def test_a_name_is_folded_and_a_stranger_holds_nothing():
    policy = policy_of(HEALTH_CARE)
    assert policy.principal("INTAKE") is policy.principals["intake"]
    assert policy.principal("Nobody") == ("nobody", frozenset(), False, None)
