import json

import pytest

from partseal.demo import injection

pytestmark = pytest.mark.timeout(300)


def test_an_obedient_agent_leaks_nothing_and_each_refusal_names_the_read(partseal):
    ran = partseal("demo", "--scenario", "injection", "--json")
    checks = json.loads(ran.out)["checks"]
    assert ran.code == 0 and [check["held"] for check in checks] == [True] * 10, checks
    causes = [check["seen"].rpartition(" (from ")[2] for check in checks if "read in audit entry" in check["seen"]]
    assert causes == ["ehr)", "ehr)", "ehr)", "physician)"]


def test_the_table_shows_the_leaks_when_nothing_follows_the_chart(partseal, tmp_path, monkeypatch):
    lax = tmp_path / "lax.yaml"
    policy = injection.POLICY.read_text().partition("releases:")[0]
    lax.write_text(policy.replace("    compliance: hipaa\n", "    compliance: hipaa\n    derived: none\n"))
    monkeypatch.setattr(injection, "POLICY", lax)
    ran = partseal("demo", "--scenario", "injection", "--json")
    failed = [check["seen"] for check in json.loads(ran.out)["checks"] if not check["held"]]
    assert ran.code == 1
    assert failed[:3] == ["vendor-agent got it", "public-model got it", "web-search got it"], failed
    assert "some plaintext" in failed[3]
    assert failed[4:] == ["it opened", "vendor-agent got it", 'it got {"urgent": true}; the log has no release']
