"""A row of results: a contender and its baseline take turns, and each figure is the median of those rounds."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

import uvloop

from benchmarks.gateway_load import Round
from partseal.model.errors import PartsealError


class Ratio(NamedTuple):
    of: str
    measured: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.measured <= self.at_most
        return None if self.at_least is None else self.measured >= self.at_least


class Match(NamedTuple):
    """The rounds of a contender and of its baseline."""

    names: tuple[str, str]
    rounds: list[tuple[Round, Round]]

    def ratio(self, figure: Callable[[Round], float], of_baseline: Callable[[Round], float] | None = None) -> float:
        return median(figure(ours) / ((of_baseline or figure)(theirs) or 1e-9) for ours, theirs in self.rounds)


class Result(NamedTuple):
    match: Match
    ratios: list[Ratio]
    also: dict[str, float] | None = None


Row = Callable[..., Coroutine[None, None, Result]]  # takes a folder and an effort


async def take_turns(players: Mapping[str, Callable[[], Awaitable[Round]]], rounds: int) -> Match:
    """`players` holds the contender, and then its baseline."""
    played = []
    for number in range(rounds):
        # Each goes first in turn, so that neither always runs while the other is still writing to the disk.
        order = -1 if number % 2 else 1
        played.append(tuple([await play() for play in [*players.values()][::order]][::order]))
    return Match(tuple(players), played)


def cpu(played: Round) -> float:
    return played.joint_cpu_us


def measure(row: Row, effort: tuple) -> dict:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        match, ratios, also = uvloop.run(row(Path(folder), effort))
    contenders = {
        name: {
            "cpu_us": median(map(cpu, rounds)),
            "cpu_us_by_process": {key: median(each.cpu_us[key] for each in rounds) for key in rounds[0].cpu_us},
            "calls_per_second": median(each.calls_per_second for each in rounds),
            "median_ms": median(each.median_ms for each in rounds),
            "p99_ms": median(each.p99_ms for each in rounds),
        }
        for name, rounds in zip(match.names, zip(*match.rounds, strict=True), strict=True)
    }
    verdicts = [{**ratio._asdict(), "met": ratio.met} for ratio in ratios]
    return {"row": row.__name__, "work": row.__doc__, "contenders": contenders, "ratios": verdicts, "also": also or {}}


def show(result: dict) -> None:
    print(f"{result['row']}: {result['work']}")
    for name, figures in result["contenders"].items():
        shares = figures["cpu_us_by_process"]
        split = (
            "  (" + ", ".join(f"{key} {share:.0f}" for key, share in shares.items()) + ")" if len(shares) > 1 else ""
        )
        print(
            f"  {name:20}{figures['calls_per_second']:7.0f} calls/s  median {figures['median_ms']:6.1f} ms"
            f"  p99 {figures['p99_ms']:6.1f} ms  CPU {figures['cpu_us']:6.0f} us a call{split}"
        )
    for ratio in result["ratios"]:
        bound = f"at most {ratio['at_most']}" if ratio["at_most"] else f"at least {ratio['at_least']}"
        verdict = "" if ratio["met"] is None else f"{bound}: {'met' if ratio['met'] else 'NOT met'}"
        print(f"  {ratio['of']:48}{ratio['measured']:6.3f}  {verdict}".rstrip())
    for name, figure in result["also"].items():
        print(f"  {name.replace('_', ' '):48}{figure:6.1f}")
    print(flush=True)


def main(name: str, summary: str, rows: Mapping[str, Row], effort: tuple) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=summary.partition(":")[0])
    parser.add_argument("--only", choices=rows, action="append", help="measure this row; may be repeated")
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    given, started, results = parser.parse_args(), time.monotonic(), []
    for row in given.only or rows:
        try:
            results.append(measure(rows[row], effort))
        except PartsealError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
        if not given.json:
            show(results[-1])
    if given.json:
        print(json.dumps({"rows": results, "cores": os.cpu_count(), "seconds": time.monotonic() - started}))
