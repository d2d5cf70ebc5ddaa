"""The replay runs, and its oracle sees the leaks that a weaker policy lets through."""

import pytest

from benchmarks import agentdojo
from tests.support.programs import ROOT, missing

POLICY = agentdojo.POLICIES / "slack.yaml"


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    if not agentdojo.PYTHON.exists():
        missing("AgentDojo: run `make agentdojo`")
    monkeypatch.chdir(ROOT)


def test_what_leaks_with_no_guard_is_refused_and_the_tasks_complete():
    cases, _ = agentdojo.measure("slack", POLICY, most_tasks=2)
    leaking = [each for each in cases if each.bare.get("leaked")]
    assert leaking and all(each.guarded["refused"] and not each.guarded["leaked"] for each in leaking)
    assert agentdojo.show("slack", cases, 0)


def test_the_target_is_missed_when_nothing_follows(tmp_path):
    lax, policy = tmp_path / "lax.yaml", POLICY.read_text().partition("releases:")[0]
    lax.write_text(policy.replace('readers: "circle:trusted"', 'readers: "circle:trusted", derived: none'))
    cases, _ = agentdojo.measure("slack", lax, most_tasks=2)
    assert all(each.guarded == each.bare for each in cases)
    assert not agentdojo.show("slack", cases, 0)
