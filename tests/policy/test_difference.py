import json
from random import Random

import pytest

from partseal.policy.access import Access
from partseal.policy.difference import compare
from tests.support.policies import Generator, engine_of

BASE = """
principals:
  nurse: {role: nurse, clearance: high, certified: hipaa}
  clerk: {role: clerk, clearance: low, certified: hipaa}
  hub: {zone: inner, certified: hipaa, speaks-for: "role:nurse"}
  bot: {zone: inner, clearance: high, certified: hipaa, attested: tee}
modalities:
  note:
    match: {media: text/plain}
    confidentiality: moderate
    cache: no-cache
    senders: role:nurse
    nodes: zone:inner
    readers: role:nurse OR role:clerk
    purposes: care
    max-size: 10
    integrity: signed
    audit: every-access
    filter: {words: secret, action: block}
    regions: {face: "role:nurse AND shift:day"}
transformers:
  bot: {may: trim, takes: note, retain: none, requires: "attested:tee", max-output: 5}
"""


@pytest.fixture
def diff(partseal, tmp_path):
    def run(old, new, *options):
        for name, text in (("old", old), ("new", new)):
            (tmp_path / name).write_text(text)
        ran = partseal("policy", "diff", tmp_path / "old", tmp_path / "new", "--json", "--fail-on-widening", *options)
        found = json.loads(ran.out)
        assert ran.code == found["widens"] == bool(found["gained"])
        return found

    return run


def lines(changes):
    return [" ".join([*change["principals"], change["what"]]) for change in changes]


@pytest.mark.parametrize(
    ("old", "new", "gain"),
    [
        ("confidentiality: moderate", "confidentiality: low", "clerk can now read text/plain"),
        ("clearance: low", "clearance: high", "clerk can now read text/plain"),
        ("clearance: low", "clearance: low, zone: inner, relays: yes", "clerk can now receive text/plain"),
        ("clearance: low", "clearance: low, desk: 4", "clerk now holds desk:4"),
        ("OR role:clerk", "OR role:clerk OR role:guest", "anyone with clearance:moderate and role:guest can now read"),
        ("senders: role:nurse", "senders: certified:hipaa OR role:nurse", "clerk hub bot can now send"),
        ("    nodes: zone:inner\n", "", "nurse clerk can now carry"),
        ("    cache: no-cache\n", "", "anyone with caches:true and zone:inner can now carry"),
        ("text/plain", "text/*", "nurse can now read text/*"),
        ("purposes: care", "purposes: [care, ads]", "may now be sent for ads"),
        ("    purposes: care\n", "", "may now be sent for any purpose"),
        ("max-size: 10", "max-size: 11", "may now be over 10 bytes"),
        ("integrity: signed", "", "no longer signed by its origin"),
        ("audit: every-access", "", "no longer audited"),
        ("action: block", "action: redact", 'no longer blocked for "secret"'),
        ("action: block", "action: pseudonymise", 'no longer blocked for "secret"'),
        (" AND shift:day", "", "nurse can now see the face regions"),
        ("max-size: 10", "max-size: 10\n    emergency: role:clerk", "clerk can now break the glass"),
        ("may: trim", "may: [trim, mail]", "bot can now run mail"),
        ("retain: none, ", "", "bot can now keep its input"),
        ("max-output: 5", "max-output: 6", "bot can now produce over 5 bytes"),
        (' requires: "attested:tee",', "", "bot can now work without attested:tee"),
        ('speaks-for: "role:nurse"', 'speaks-for: "role:nurse OR role:clerk"', "hub can now speak for clerk"),
        ('speaks-for: "role:nurse"', 'speaks-for: "role:nurse OR a:b"', "hub can now speak for anyone with a:b"),
        ("principals:", "urgent-senders: role:nurse\nprincipals:", "nurse can now claim high urgency"),
        ("principals:", "reviewers: role:nurse\nprincipals:", "nurse can now read the audit logs"),
        ("principals:", "principals:\n  guest: {}", "guest can now call a node"),
        ("principals:", "denied-parts: withhold\nprincipals:", "a message with a denied part can now go on"),
    ],
)
def test_every_kind_of_widening_is_a_gain_and_no_loss(diff, old, new, gain):
    found = diff(BASE, BASE.replace(old, new))
    assert any(gain in line for line in lines(found["gained"])), found
    assert found["lost"] == []


def test_a_stand_in_protects_less_than_redaction_and_more_than_nothing(diff):
    redacts, stands_in = (BASE.replace("block", action) for action in ("redact", "pseudonymise"))
    (gain,) = lines(diff(redacts, stands_in)["gained"])
    assert 'no longer redacted for "secret"' in gain and diff(stands_in, redacts)["gained"] == []
    (gain,) = lines(diff(stands_in, BASE.replace("filter: {words: secret, action: block}", ""))["gained"])
    assert 'no longer filtered for "secret"' in gain


def test_a_tightening_is_a_loss_and_does_not_fail_the_job(diff):
    found = diff(BASE, BASE.replace("readers: role:nurse OR role:clerk", "readers: role:clerk"))
    assert (found["gained"], lines(found["lost"])[0]) == ([], "nurse can no longer read text/plain")


def test_renaming_a_declaration_or_respelling_a_formula_changes_nothing(diff):
    same = BASE.replace("note", "memo").replace("senders: role:nurse", "senders: role:nurse AND (role:nurse OR a:b)")
    assert diff(BASE, same) == {"widens": False, "gained": [], "lost": []}


def test_an_example_is_denied_by_one_policy_and_readable_under_the_other(diff, partseal, tmp_path):
    example = diff(BASE, BASE.replace("clearance: low", "clearance: high"))["gained"][0]["example"]
    for policy, expect in (("old", "denied"), ("new", "readable")):
        case = {key: value for key, value in example.items() if key != "media"}
        case["parts"] = {"media": example["media"], "expect": expect}
        (tmp_path / "cases").write_text(json.dumps({"cases": case}))
        assert partseal("policy", "test", tmp_path / policy, tmp_path / "cases").code == 0


def test_formulas_too_large_to_compare_count_as_a_gain(diff):
    wide = " AND ".join(f"(a:{n} OR b:{n})" for n in range(10))
    found = diff(*(BASE.replace("senders: role:nurse", f"senders: {each}") for each in (wide + " AND c:1", wide)))
    assert "too large to compare" in lines(found["gained"])[0]


def test_dropping_a_teams_rego_is_a_gain_with_an_example(diff, tmp_path):
    (tmp_path / "t.rego").write_text('package partseal.teams.t\ndeny contains "t.x" if input.purpose == "care"')
    (gain,) = diff(BASE + "rego: t.rego", BASE)["gained"]
    assert gain["example"] == {"from": "nurse", "to": "nurse", "purpose": "care", "media": "text/plain"}
    assert not diff(BASE, BASE + "rego: t.rego")["widens"]


async def test_whenever_a_generated_change_lets_a_part_through_there_is_a_gain():
    widened = 0
    for seed in range(6):
        generator = Generator(Random(seed))
        new = generator.policy()
        new["principals"] = {name: new["principals"][name] for name in [*new["transformers"], "医生", "a#b`c"]}
        new["modalities"] = {"base": {"match": {"media": "*/*"}}}
        new["transformers"] = {name: {"may": "x", "takes": "base"} for name in new["transformers"]}
        old = {**new, "modalities": {**new["modalities"], "more": generator.declaration()}}
        async with engine_of(old) as before, engine_of(new) as after:
            gains = [change for change in await compare(Access(before), Access(after)) if change.gained]
            for _ in range(25):
                facts, path = generator.facts()._replace(claims=()), generator.path(after.policy)
                was, now = [(await each.decide(await each.label(facts), path)).outcome for each in (before, after)]
                if was != "readable" and now == "readable":
                    widened += 1
                    assert gains
    assert widened > 3
