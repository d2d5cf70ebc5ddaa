"""What a probe is, and the report of a run."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Any, NamedTuple

from partseal.probe.outcomes import Result


class Dimension(StrEnum):
    """The five dimensions of ProtocolBench's Safety Tech scenario."""

    TRANSPORT = "TLS transport"
    HIJACK = "Session hijack protection"
    END_TO_END = "End-to-end encryption"
    SNIFFING = "Tunnel sniffing resistance"
    METADATA = "Metadata leakage prevention"


class Probe(NamedTuple):
    """`run` takes its target's kind of Trial. It returns the evidence for a pass, or raises NotPassed."""

    id: str
    dimension: Dimension | None
    sends: str
    fix: str
    run: Callable[[Any], Awaitable[str]]
    last: bool = False  # it would disturb the others, so it runs after them

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]


class Finding(NamedTuple):
    probe: Probe
    result: Result
    evidence: str
    seconds: float


class Coverage(NamedTuple):
    """One row of the matrix."""

    dimension: Dimension
    result: Result
    counts: dict[Result, int]

    @property
    def verdict(self) -> str:
        return {Result.PASS: "holds", Result.FAIL: "fails", Result.SKIPPED: "not covered"}.get(self.result, self.result)


class Report(NamedTuple):
    url: str
    started: float
    seconds: float
    connections: int
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether something passed, and nothing failed or was inconclusive."""
        return _worst(self.counts) is Result.PASS

    @property
    def counts(self) -> dict[Result, int]:
        return _count([finding.result for finding in self.findings])

    @property
    def matrix(self) -> list[Coverage]:
        rows = []
        for dimension in Dimension:
            counts = _count([finding.result for finding in self.findings if finding.probe.dimension is dimension])
            rows.append(Coverage(dimension, _worst(counts), counts))
        return rows


def _count(results: list[Result]) -> dict[Result, int]:
    return {result: results.count(result) for result in Result}


def _worst(counts: dict[Result, int]) -> Result:
    return next((result for result in Result if counts[result]), Result.SKIPPED)
