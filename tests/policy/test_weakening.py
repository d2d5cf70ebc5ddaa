from random import Random

import pytest

from partseal.model.errors import InputError, TooLarge
from partseal.policy.weakening import weakenings
from tests.support.policies import Generator, engine_of, policy_of

BASE = """\
rego: team.rego
urgent-senders: role:doctor AND org:a
reviewers: role:privacy AND org:a
modalities:
  text:
    match: {media: text/*}
    confidentiality: low
    filter: {words: [nightingale, lark], detectors: us-ssn, action: block}
  sound:
    match: {media: audio/wav}
    readers: recipient
  chart:
    match: {media: [text/*, application/pdf], category: [chart, result]}
    compliance: hipaa
    readers: (role:doctor OR role:nurse) AND org:a
    senders: org:a
    nodes: org:a
    purposes: [care, billing]
    emergency: role:doctor
  photo:
    match: {media: image/png}
    confidentiality: moderate
    cache: no-cache
    integrity: signed
    audit: every-access
    max-size: 1000
    regions:
      face: role:doctor
transformers:
  small:
    may: [resize, crop]
    takes: [photo]
    produces: image/png
    max-output: 1000
    retain: none
    requires: org:a
principals:
  small: {org: a}
  cdn:
    speaks-for: org:a AND role:nurse
    role: nurse-trainee
    caches: true
"""
TEAM = """package partseal.teams.t
abroad if "region:eu" in input.recipient.attributes
deny contains "t.one" if not abroad
deny contains "t.two" if input.purpose == "ads"
"""


def found(old="", new="", team=TEAM):
    assert old in BASE
    return weakenings(policy_of(BASE, team=TEAM), policy_of(BASE.replace(old, new, 1), team=team))


def test_the_first_reviewers_are_a_weakening_and_none_is_not():
    some, none = (policy_of(BASE.replace("reviewers:", key), team=TEAM) for key in ("reviewers:", "#"))
    assert weakenings(none, some) == ["`reviewers` is wider"] and not weakenings(some, none)


def test_a_stand_in_is_weaker_than_redaction():
    redacts, stands_in = (policy_of(BASE.replace("block", each), team=TEAM) for each in ("redact", "pseudonymise"))
    assert weakenings(redacts, stands_in) and not weakenings(stands_in, redacts)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("confidentiality: low", "confidentiality: public", "text has changed, and weakens `confidentiality: low`"),
        ("nightingale, ", "", "`filter`"),
        ("action: block", "action: redact", "`filter`"),
        ("action: block", "action: pseudonymise", "`filter`"),
        ("readers: recipient", "readers: id:small", "`readers: recipient`"),
        ("compliance: hipaa", "confidentiality: high", "`compliance`"),
        ("role:nurse) AND org:a", "role:nurse)", "`readers: "),
        ("senders: org:a", "senders: org:a OR org:b", "`senders: org:a`"),
        ("    nodes: org:a\n", "", "`nodes: org:a`"),
        ("[care, billing]", "[care, ads]", "`purposes`"),
        ("emergency: role:doctor", "emergency: org:a", "`emergency: role:doctor`"),
        ("integrity: signed", "integrity: signed\n    emergency: org:a", "`emergency`"),
        *((f"    {line}\n", "", line) for line in ("cache: no-cache", "integrity: signed", "audit: every-access")),
        ("max-size: 1000", "max-size: 1001", "`max-size: 1000`"),
        ("face: role:doctor", "plate: role:doctor", "`regions`"),
        ("[chart, result]", "[chart]", "chart matches other parts, and weakens `compliance`"),
        ("[text/*, application/pdf]", "[text/plain, application/pdf]", "chart matches other parts"),
        ("{media: image/png}", "{media: image/png, detects: us-ssn}", "no longer covers image/png"),
        ("{media: image/png}", "{media: image/*}", "lets through image/*"),
        ("  sound:", "  film: {match: {media: video/*}}\n  sound:", "lets through video/*"),
        ("[resize, crop]", "[resize, blur]", "transformer small weakens `may`"),
        ("takes: [photo]", "takes: [photo, text]", "`takes`"),
        ("    produces: image/png\n", "", "`produces`"),
        ("    retain: none\n", "", "`retain`"),
        ("    requires: org:a\n", "", "`requires`"),
        ("max-output: 1000", "max-output: 1001", "`max-output`"),
        ("transformers:\n", "transformers:\n  cdn: {may: x, takes: text}\n", "transformer cdn is new"),
        ("transformers:", "definitions:", "no longer a transformer"),
        ("role:doctor AND org:a", "role:doctor", "`urgent-senders`"),
        ("role:privacy AND org:a", "role:privacy", "`reviewers`"),
        ("    caches: true\n", "", "no longer said to cache"),
        ("org:a AND role:nurse", "org:a", "speaks for more"),
        ("nurse-trainee", "nurse", "may be cut off"),
        ("{media: text/*}", "{media: text/*, unless: {category: chart}}", "no longer covers text/*"),
        ("rego:", "categories: memo\nrego:", "category memo now needs no declaration"),
        ("rego: team.rego", "", "a rule of team.rego"),
    ],
)
def test_each_way_to_weaken_is_named_and_no_filter_word_is(old, new, said):
    assert said in (report := "\n".join(found(old, new)))
    assert "nightingale" not in report


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("confidentiality: low", "compliance: hipaa"),
        ("nightingale, ", "Nightingale, owl, "),
        ("(role:doctor OR role:nurse)", "role:doctor AND site:b"),
        ("[care, billing]", "care"),
        ("    emergency: role:doctor\n", ""),
        ("max-size: 1000", "max-size: 999"),
        ("  chart:", "  record:"),
        ("  sound:", "  hiv: {match: {media: text/plain, category: hiv}, readers: role:doctor}\n  sound:"),
        ("  sound:\n    match: {media: audio/wav}\n    readers: recipient\n", ""),
        ("[resize, crop]", "resize"),
        ("principals:", "principals:\n  clerk: {role: doctor}"),
        ("small: {org: a}", "small: {org: b, clearance: high}"),
        (BASE[BASE.index("  cdn:") :], ""),
    ],
)
def test_a_stricter_change_and_a_change_of_principals_weaken_nothing(old, new):
    assert found(old, new) == []


def test_an_exception_may_go_by_itself_if_another_declaration_had_its_parts():
    claim = "  claim: {match: {media: text/*, category: claim}}\n"
    strict = "modalities:\n  text: {match: {media: text/*}, compliance: hipaa}\n"
    lax = strict.replace("text/*", "text/*, unless: {category: claim}")
    assert weakenings(policy_of(lax + claim), policy_of(strict + claim)) == []
    assert "lets through text/*" in weakenings(policy_of(lax), policy_of(strict + claim))[0]


def test_a_type_that_falls_back_on_its_base_type_is_weakened():
    fhir, base = (
        "  fhir: {match: {media: application/fhir+json}, compliance: hipaa}\n",
        "  a: {match: {media: application/json}}",
    )
    assert "fhir is gone" in weakenings(policy_of(f"modalities:\n{fhir}{base}"), policy_of(f"modalities:\n{base}"))[0]


def test_a_teams_module_may_only_gain_denials():
    more = '# why\nlate if input.echo\ndeny contains "t.three" if late\n'
    assert found(team=TEAM.replace(" == ", "  ==  ") + more) == []
    for team in (TEAM[: TEAM.rindex("deny")], TEAM.replace("ads", "ad"), TEAM + "abroad if input.echo"):
        assert "a rule of team.rego" in found(team=team)[0]


def test_wherever_the_declarations_are_cut_off_the_change_is_broken_or_waits():
    whole = BASE[BASE.index("modalities:") : BASE.index("transformers:")].rstrip()
    valid = 0
    for end in range(len(whole)):
        try:
            cut = policy_of(whole[:end])
        except InputError:
            continue
        valid += 1
        assert weakenings(policy_of(whole), cut), whole[:end]
    assert valid > 50


async def test_a_generated_change_that_weakens_nothing_lets_no_more_through():
    passed = 0
    for seed in range(40):
        generator = Generator(random := Random(seed))
        old = generator.policy()
        old["modalities"]["base"] = {"match": {"media": "*/*"}}
        name, other = random.choice(list(old["modalities"])), generator.declaration()
        key = random.choice(sorted(other))
        new = {**old, "modalities": {**old["modalities"], name: {**old["modalities"][name], key: other[key]}}}
        if passed == 6 or weakenings(policy_of(old), policy_of(new)):
            continue
        passed += 1
        async with engine_of(old) as before, engine_of(new) as after:
            for _ in range(25):
                facts, path = generator.facts(), generator.path(before.policy)
                try:
                    was, now = [(await each.decide(await each.label(facts), path)).outcome for each in (before, after)]
                except TooLarge:
                    continue
                assert now in (was, "denied") or (was, now) == ("readable", "sealed")
    assert passed == 6
