import json
from xml.etree import ElementTree

import jsonschema
import pytest
from pydicom.data import get_testdata_file

from partseal.policy.source import read_yaml
from tests.support.policies import HEALTH_CARE, HOSPITAL
from tests.support.programs import ROOT

POLICY = HOSPITAL
SAMPLE = ROOT / "tests" / "samples" / "v1" / "policy"


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


@pytest.mark.parametrize("starter", ["health-care", "finance", "public-video"])
def test_a_starter_has_no_warning_fits_the_schema_and_passes_its_cases(partseal, tmp_path, starter):
    policy, cases = tmp_path / "p.yaml", tmp_path / "p.cases.yaml"
    assert partseal("policy", "new", starter, "--out", policy).code == 0
    assert partseal("policy", "check", policy, "--strict").code == 0
    assert partseal("policy", "test", policy, cases, "--strict").code == 0
    jsonschema.validate(read_yaml(policy).data, json.loads(partseal("policy", "schema").out))
    jsonschema.validate(read_yaml(cases).data, json.loads(partseal("policy", "schema", "--cases").out))
    policy.write_text("mine")
    assert (partseal("policy", "new", starter, "--out", policy).code, policy.read_text()) == (2, "mine")


@pytest.mark.parametrize(
    "typo", [("confidentiality:", "confidentialty:"), (": hipaa\n", ": gdpr\n"), (": low,", ": lo,")]
)
def test_the_schema_catches_a_typo(partseal, write, typo):
    with pytest.raises(jsonschema.ValidationError):
        schema = json.loads(partseal("policy", "schema").out)
        jsonschema.validate(read_yaml(write("p", HEALTH_CARE.replace(*typo))).data, schema)


def test_the_published_cases_pass_on_the_published_policy_and_on_the_tests_own(partseal, shared):
    for policy in (shared / "examples" / "hospital.yaml", POLICY):
        ran = partseal("policy", "test", policy, shared / "examples" / "hospital.cases.yaml")
        assert (ran.code, ran.out.splitlines()[-2:]) == (0, ["no case touches: voice", "15 passed, 0 failed"])


def test_the_first_releases_policy_and_cases_still_pass(partseal):
    assert partseal("policy", "test", SAMPLE / "policy.yaml", SAMPLE / "cases.yaml", "--strict").code == 0


def test_check_exits_2_with_each_error_as_text_or_json(partseal, write):
    broken = write("p.yaml", "modalities:\n  voice:\n    match: {media: audio/*}\n    confidentialty: high\n")
    said = f'{broken}:4:5: unknown key "confidentialty" in modalities.voice\n  did you mean "confidentiality"?\n'
    assert partseal("policy", "check", broken) == (2, "", said)
    ran = partseal("policy", "check", broken, "--json")
    (error,) = json.loads(ran.out)["errors"]
    assert (ran.code, error["line"], error["column"], error["suggestion"]) == (2, 4, 5, "confidentiality")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("role:billing", "role:biling", 'warning: no principal has "role:biling"\n  did you mean "role:billing"?'),
        (
            "org:mercy AND role:billing",
            "org:vendor AND role:billing",
            "no principal satisfies org:vendor AND role:billing",
        ),
        ("role: billing, clearance: high", "role: billing", "has no reader"),
        ("media: audio/*", "media: audoi/*", 'no media type starts with "audoi"\n  did you mean "audio/*"?'),
        ("application/dicom", "application/dicon", 'did you mean "application/dicom"?'),
        ("media: audio/*", "media: audio/*\n      detects: email", "voice can never match"),
        ("      media: video/*\n", "", "declares every type"),
        ("readers: recipient", "readers: recipient\n    emergency: org:mercy", "can never be broken"),
        ("    nodes: certified:pci", "    regions: {face: 'org:mercy'}", "cut only out of images"),
        ("modalities:", "modalities:\n  x: {match: {media: application/dicom}, purposes: a}", "no purpose in common"),
        (
            "readers: role:clinician",
            "readers: " + " OR ".join(f"a:{n}" for n in range(64)),
            "audio/* is always refused",
        ),
    ],
)
def test_check_warns_of_what_is_probably_a_mistake(partseal, write, old, new, said):
    ran = partseal("policy", "check", write("p.yaml", HEALTH_CARE.replace(old, new)), "--strict")
    assert (ran.code, said in ran.out) == (1, True), ran


def test_a_failed_case_says_why_in_text_json_and_junit(partseal, write, tmp_path):
    cases = write(
        "cases.yaml",
        """cases:
  - {name: "<a> [red]\\e[2J", from: intake, via: public-edge, to: billing, parts: {media: audio/wav, expect: readable}}
  - {from: intake, to: nobody, purpose: , parts: {expect: denied, because: node.caches}}
  - {from: intake, to: billing, parts: {media: image/png, regions: face, obligations: sign, expect: readable}}
  - {from: intake, to: billing, parts: {text: Project Nightingale, becomes: x, expect: readable}}
  - {from: INTAKE, to: billing, parts: {text: 0123, becomes: 0123, expect: Readable}}""",
    )
    ran = partseal("policy", "test", POLICY, cases, "--junit", tmp_path / "out" / "junit.xml")
    assert (ran.code, ran.out.splitlines()[-1], "\x1b" in ran.out) == (1, "1 passed, 4 failed", False)
    for said in (
        "part 0: expected readable, but it is denied",
        f"node.caches: public-edge caches, and the part is no-cache ({POLICY}:",
        "it is denied, but not for node.caches",
        "expected the obligation sign",
        "expected the regions [face], but they are []",
        'expected the text "x", but it is "[REDACTED]"',
        "no case touches: conversation, financial-text, medical-imaging, surveillance-video",
    ):
        assert said in ran.out
    suite = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite")
    assert (suite.get("tests"), len(suite.findall("testcase/failure")), suite[0].get("name")) == (
        "5",
        4,
        "<a> [red]\\x1b[2J",
    )
    assert json.loads(partseal("policy", "test", POLICY, cases, "--json").out)["failed"] == 4


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("cases: []", "cases"),
        ("cases: {from: a, to: b, parts: {expcet: denied}}", 'did you mean "expect"'),
        ("cases: {from: a, to: b, prupose: , parts: {expect: denied}}", 'did you mean "purpose"'),
        ("cases: {from: a, to: b, parts: {expect: sealed, because: x}}", "goes with `expect: denied`"),
        ("cases: {from: a, to: b, parts: {expect: denied, declares: {senders: 'a:b'}}}", 'unknown key "senders"'),
    ],
)
def test_a_case_that_checks_nothing_is_an_error(partseal, write, text, said):
    ran = partseal("policy", "test", POLICY, write("cases.yaml", text))
    assert (ran.code, said in ran.err) == (2, True), ran


def test_explain_sniffs_a_real_scan_and_names_the_lines(partseal):
    scan = get_testdata_file("CT_small.dcm", download=False)
    path = ["--from", "intake", "--via", "core-gateway", "--via", "public-edge", "--to", "physician"]
    ran = partseal("policy", "explain", POLICY, scan, "--media", "image/png", *path, "--json")
    (part,) = json.loads(ran.out)["parts"]
    assert (ran.code, part["types"], part["outcome"]) == (1, ["image/png", "application/dicom"], "denied")
    reasons = {reason["rule"]: reason["text"] for reason in part["reasons"]}
    assert reasons["node.not-certified"] == "public-edge lacks certified:hipaa"
    assert reasons["reader.not-allowed"] == "physician lacks role:radiologist"
    for line in part["lines"]:
        assert HEALTH_CARE.splitlines()[int(line["place"].split(":")[-2]) - 1].strip().startswith(f"{line['key']}:")
    ran = partseal(
        "policy", "explain", POLICY, scan, "--from", "intake", "--to", "radiologist", "--purpose", "Treatment"
    )
    assert (ran.code, "obligations  audit-every-access, no-store, seal" in ran.out) == (0, True)


def test_explain_reads_a_real_request_in_every_dialect(partseal, shared):
    requests = sorted((shared / "a2a-captures").glob("*-send.req.json"))
    ran = [
        partseal("policy", "explain", POLICY, each, "--from", "intake", "--to", "billing", "--json")
        for each in requests
    ]
    types = [[part["types"] for part in json.loads(each.out)["parts"]] for each in ran]
    assert len(types) == 4
    assert all(len(each) == 4 and each[0] == ["text/plain"] for each in types)


def test_explain_reads_a_bare_message_and_shows_no_content(partseal, tmp_path):
    part = {"text": "SSN 123-45-6789", "metadata": {"security": {"compliance": "hipaa"}}}
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [part], "metadata": {"purpose_of_use": "treatment"}}
    (file := tmp_path / "m.json").write_text(json.dumps(message), "utf-16")
    ran = partseal("policy", "explain", POLICY, file, "--from", "intake", "--to", "physician")
    assert (ran.code, "found 1" in ran.out, "the sender's own" in ran.out) == (0, True, True)
    assert "6789" not in ran.out
    assert "nightingale" not in ran.out
    for text in (json.dumps(message)[:-1], json.dumps(message).replace('"text"', '"text": "", "text"')):
        file.write_text(text)
        assert partseal("policy", "explain", POLICY, file, "--from", "intake", "--to", "physician").code == 2


def test_the_matrix_shows_who_sends_carries_and_reads(partseal, write):
    rows = {row["part"]: row for row in json.loads(partseal("policy", "matrix", POLICY, "--json").out)["kinds"]}
    bill = rows["application/json, text/* (category financial)"]
    assert (bill["carry"], bill["read"], bill["sealed"]) == (
        ["billing", "coordinator", "core-gateway"],
        ["billing"],
        ["coordinator"],
    )
    assert rows["video/* (category public-surveillance)"]["send"] == ["lobby-camera"]
    assert rows["image/jpeg, image/png"]["other"]["see the face regions of"] == ["radiologist", "physician"]
    assert "[red]x" in partseal("policy", "matrix", write("p", "modalities: {'[red]x': {match: {media: a/b}}}")).out


def test_compile_leaves_no_module_of_an_earlier_policy_unnoticed(partseal, write, tmp_path):
    assert [partseal("policy", "compile", POLICY, "--out", tmp_path / "out").code for _ in range(2)] == [0, 0]
    ran = partseal("policy", "compile", write("p", "modalities: {}"), "--out", tmp_path / "out")
    assert (ran.code, "is not part of this policy" in ran.err) == (2, True)


def test_keygen_and_bundle_overwrite_nothing_but_a_bundle(partseal, tmp_path):
    key, out = tmp_path / "bundle.key", tmp_path / "b.tar.gz"
    assert [partseal("policy", "keygen", key).code for _ in range(2)] == [0, 2]
    assert key.stat().st_mode & 0o777 == 0o600
    for version in (1, 2):
        ran = partseal("policy", "bundle", POLICY, "--key", key, "--out", out, "--version", version, "--json")
        assert json.loads(ran.out)["version"] == version
    for options in (["--out", key], ["--out", out, "--version", 0], ["--out", out, "--key", tmp_path / "bundle.pub"]):
        assert partseal("policy", "bundle", POLICY, "--key", key, *options).code == 2
