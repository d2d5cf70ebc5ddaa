"""`partseal probe` on the SDKs' agents, bare and behind a gateway."""

import asyncio
import json

import pytest

from partseal.probe import suite
from partseal.probe.trial import Settings

TARGETS = {"anp": ("/clinic/ad.json", "--tool", "repeat"), "agora": ("/",), "acp": ("/", "--agent", "echo")}
OWNED = {
    "anp": set(),
    "agora": {"hijack.context", "metadata.task-existence"},
    "acp": {"hijack.task", "hijack.context", "hijack.stream", "metadata.task-existence"},
}


@pytest.fixture
def probe(net, partseal):
    async def run(url, dialect, *options):
        identities = ("--home", net.home, "--as", "agent", "--other", "peer", "--timeout", 240, "--json")
        ran = await asyncio.to_thread(partseal, "probe", url, "--dialect", dialect, *options, *identities)
        return ran.code, {each["id"]: each for each in json.loads(ran.out)["probes"]}

    return run


def those(probes, result):
    return {name for name, each in probes.items() if each["result"] == result}


@pytest.mark.parametrize("dialect", TARGETS)
async def test_what_fails_on_a_bare_agent_passes_behind_a_gateway(net, sdks, probe, dialect):
    await net.gateway("clinic", upstream=sdks.url(dialect), upstream_dialect=dialect)
    path, *options = TARGETS[dialect]
    code, bare = await probe(sdks.url(dialect) + path, dialect, *options)
    assert code == 1 and not those(bare, "inconclusive")
    assert those(bare, "fail") >= {*OWNED[dialect], "sniffing.request", "hijack.forged-headers", "metadata.no-store"}
    code, behind = await probe(net.url("clinic") + path, dialect, *options)
    assert code == 0 and those(behind, "pass") >= those(bare, "fail")
    assert "cannot seal" in behind["end-to-end.canary"]["evidence"]


@pytest.mark.parametrize(
    ("dialect", "at", "options", "words"),
    [("acp", "acp", (), "--agent"), ("anp", "anp", ("--tool", "missing"), "--tool"), ("agora", "acp", (), "control")],
)
async def test_nothing_passes_without_a_control(sdks, probe, dialect, at, options, words):
    url = sdks.url(at) + "/clinic" * (at == "anp")
    code, probes = await probe(url, dialect, *options, "--only", "metadata")
    assert code == 1 and not those(probes, "pass") and words in probes["metadata.no-store"]["evidence"]


@pytest.mark.parametrize("dialect", TARGETS)
def test_each_probe_of_the_five_dimensions_is_run_or_says_why_not(dialect):
    assert [each.id for each in suite.probes_for(Settings(dialect=dialect))] == [
        each.id for each in suite.PROBES if each.dimension
    ]
