import json
from pathlib import Path

import pydicom
import pytest

from partseal.demo import hospital, stage

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


@pytest.mark.timeout(600)
def test_the_main_job_holds_and_its_set_up_can_be_explored(partseal, tmp_path):
    ran = partseal("demo", "--scan", SAMPLES / "MR_small.dcm", "--keep", tmp_path / "kept", "--json")
    checks = json.loads(ran.out)["checks"]
    assert ran.code == 0, checks
    assert [check["held"] for check in checks] == [True] * 32
    queried = partseal("audit", "query", "--home", tmp_path / "kept" / "home", "--patient", "MRN-0042", "--json")
    assert {"intake", "core-gateway", "coordinator", "radiologist", "billing"} <= {
        json.loads(line)["node"] for line in queried.out.splitlines()
    }


def test_the_demo_fails_under_a_policy_that_does_not_protect(partseal, tmp_path, monkeypatch):
    lax = tmp_path / "lax.yaml"
    policy = (stage.STARTERS / "health-care.yaml").read_text()
    policy = policy.replace("detectors: us-ssn", "detectors: email").replace("caches: true", "certified: [hipaa, pci]")
    lax.write_text(policy)
    monkeypatch.setattr(hospital, "Stage", lambda folder: stage.Stage(folder, lax))
    monkeypatch.setattr(hospital.research, "run", lambda *_: [])
    ran = partseal("demo", "--scenario", "hospital", "--json")
    failed = [check["claim"] for check in json.loads(ran.out)["checks"] if not check["held"]]
    assert ran.code == 1
    assert "The note arrives with its SSN redacted" in failed
    assert "The route through the caching public edge is refused" in failed


@pytest.mark.parametrize(
    "leak", [lambda image: image[4000:9000], lambda image: hospital.base64.b64encode(b"x" + image)]
)
def test_the_search_for_plaintext_finds_it(leak):
    image = (SAMPLES / "CT_small.dcm").read_bytes()
    assert hospital._shows(b"before" + leak(image), image)


def test_bad_arguments_are_named_before_anything_starts(partseal, tmp_path):
    (tmp_path / "note.txt").write_text("hello")
    for arguments, cause in [
        (("--scan", tmp_path / "note.txt"), "not a DICOM file"),
        (("--scan", tmp_path / "none.dcm"), "none.dcm"),
        (("--keep", tmp_path), "new or empty"),
    ]:
        ran = partseal("demo", *arguments)
        assert ran.code == 2 and cause in ran.err
