"""Load and faults, through real nodes on loopback: `python -m benchmarks.faults [SCENARIO]...`.

Each scenario checks its own conditions, and the command exits 1 if one fails. The first two follow ProtocolBench's
streaming queue and fail-storm.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import (
    faults_clock,
    faults_fairness,
    faults_keys,
    faults_kills,
    faults_log,
    faults_memory,
    faults_queue,
    faults_readiness,
    faults_storm,
)
from partseal.demo.checks import Check
from partseal.model.errors import PartsealError

SCENARIOS = {
    "queue": faults_queue,
    "storm": faults_storm,
    "memory": faults_memory,
    "fairness": faults_fairness,
    "log": faults_log,
    "readiness": faults_readiness,
    "clock": faults_clock,
    **faults_keys.SCENARIOS,
    "kills": faults_kills,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; by default, all")
    sizes = ", ".join(f"{each.SIZE:,} {each.UNIT}" for each in SCENARIOS.values())
    parser.add_argument("--size", type=int, metavar="N", help=f"for one scenario, in place of {sizes}")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each scenario")
    given = parser.parse_args(arguments)
    if unknown := set(given.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {unknown.pop()!r}; choose from {', '.join(SCENARIOS)}")
    if given.size is not None and (len(given.names) != 1 or given.size < 1):
        parser.error("--size takes a positive number, and goes with exactly one scenario")

    held = True
    for name in given.names or SCENARIOS:
        scenario = SCENARIOS[name]
        size = given.size or scenario.SIZE
        with tempfile.TemporaryDirectory(prefix="partseal-faults-") as folder:
            try:
                figures, checks = uvloop.run(scenario.run(Path(folder), size))
            except PartsealError as error:
                figures, checks = {}, [Check("It can run", False, str(error))]
        held &= all(check.held for check in checks)
        if given.json:
            listed = [check._asdict() for check in checks]
            print(json.dumps({"scenario": name, "size": size, "figures": figures, "checks": listed}), flush=True)
            continue
        print(f"{name}: {size:,} {scenario.UNIT}")
        for what, figure in figures.items():
            print(f"        {what}: {figure}")
        for claim, holds, seen in checks:
            print(f"  {'ok  ' if holds else 'FAIL'}  {claim} ({seen})", flush=True)
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
