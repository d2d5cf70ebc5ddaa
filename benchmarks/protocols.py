"""Probe an agent of each protocol, made with its own SDK: bare, as that SDK serves it by default, and behind a gateway.

Prints each dimension's probes that passed, of those that applied. Exits 1 if one fails behind the gateway, or
is inconclusive.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from partseal.demo.stage import Stage
from partseal.probe.results import Dimension

PYTHON = Path(__file__).parents[1] / ".venv-protocols" / "bin" / "python"
NAMES = {"a2a": "A2A", "anp": "ANP", "agora": "Agora", "acp": "ACP"}
PATHS = {"anp": "/clinic/ad.json"}
OPTIONS = {"anp": ["--tool", "repeat"], "acp": ["--agent", "echo"]}
GROUPS = "tls,certificates,replay,hijack,end-to-end,sniffing,metadata"
POLICY = """\
version: 1
principals:
  first: {clearance: high}
  second: {clearance: high}
  a2a: {clearance: high}
  anp: {clearance: high}
  agora: {clearance: high}
  acp: {clearance: high}
modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low
    filter: {action: redact, detectors: us-ssn}
"""


def probe(stage: Stage, dialect: str, url: str) -> list[dict]:
    command = ["probe", url + PATHS.get(dialect, "/"), "--dialect", dialect, *OPTIONS.get(dialect, ()), "--json"]
    command += ["--home", stage.home, "--as", "first", "--other", "second", "--only", GROUPS, "--timeout", "120"]
    ran = subprocess.run([sys.executable, "-m", "partseal", *command], stdout=subprocess.PIPE, check=False)
    return json.loads(ran.stdout)["probes"]


def measure(folder: Path) -> dict[str, dict[str, list[dict]]]:
    (folder / "policy.yaml").write_text(POLICY)
    with Stage(folder, folder / "policy.yaml") as stage:
        bare = {"a2a": stage.agent("a2a"), **{name: stage.url(f"{name}-agent", "http") for name in [*NAMES][1:]}}
        ports = [stage.port(f"{name}-agent") for name in [*NAMES][1:]]
        stage.start("agora-agent", "benchmarks.protocols_agents", *ports, python=str(PYTHON))
        for name in NAMES:
            stage.gateway(name, upstream=bare[name], upstream_dialect=name)
        stage.wait()
        return {
            name: {
                "bare": probe(stage, name, bare[name]),
                "behind partseal": probe(stage, name, stage.url(name)),
            }
            for name in NAMES
        }


def cell(probes: list[dict], dimension: Dimension) -> str:
    results = [each["result"] for each in probes if each["dimension"] == dimension and each["result"] != "skipped"]
    return f"{results.count('pass')}/{len(results)}" if results else "n/a"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocols", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print each probe's result and evidence")
    given = parser.parse_args()
    if not PYTHON.exists():
        parser.error("this needs the SDKs of ANP, Agora and ACP: run `make protocols`")
    with tempfile.TemporaryDirectory() as folder:
        runs = measure(Path(folder))
    if given.json:
        print(json.dumps(runs, indent=2))
    else:
        print(f"| bare → behind partseal | {' | '.join(NAMES.values())} |\n|{' --- |' * (len(NAMES) + 1)}")
        for dimension in Dimension:
            cells = (" → ".join(cell(probes, dimension) for probes in each.values()) for each in runs.values())
            print(f"| {dimension} | {' | '.join(cells)} |")
    troubles = [
        f"{name}, {how}: {each['id']}: {each['evidence']}"
        for name, both in runs.items()
        for how, probes in both.items()
        for each in probes
        if each["result"] == "inconclusive" or (each["result"] == "fail" and how != "bare")
    ]
    sys.exit("\n".join(troubles) or 0)


if __name__ == "__main__":
    main()
