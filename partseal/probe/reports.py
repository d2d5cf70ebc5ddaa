"""A report for the terminal, and as JSON, JUnit XML and one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from partseal.probe.dialects import MARK, NOTE
from partseal.probe.endpoint import MAX_CONNECTIONS
from partseal.probe.outcomes import Result
from partseal.probe.results import Coverage, Dimension, Finding, Probe, Report

_STYLES = {Result.PASS: "green", Result.FAIL: "bold red", Result.INCONCLUSIVE: "yellow", Result.SKIPPED: "dim"}
_WORDS = {Result.PASS: "passed", Result.FAIL: "failed", Result.INCONCLUSIVE: "inconclusive", Result.SKIPPED: "skipped"}
_JUNIT = {Result.FAIL: "failure", Result.INCONCLUSIVE: "error", Result.SKIPPED: "skipped"}


def print_report(report: Report, console: Console) -> None:
    table = _table("Probe", "Result", "Evidence")
    for _, findings in groupby(report.findings, lambda finding: finding.probe.group):
        for finding in findings:
            evidence = Text(finding.evidence, "dim" if finding.result is Result.SKIPPED else "")
            if finding.result is Result.FAIL:
                evidence.append(f"\nFix: {finding.probe.fix}", "bold")
            table.add_row(finding.probe.id, Text(finding.result, _STYLES[finding.result]), evidence)
        table.add_section()
    console.print(table)
    console.print(matrix_table({"Result": report}))
    summary = f"{report.url}: {tally(report.counts)}, in {report.seconds:.1f} s"
    console.print(Text(summary, "green" if report.ok else "bold red"))


def matrix_table(reports: Mapping[str, Report]) -> Table:
    """Return the five dimensions, with a column for each report."""
    table = _table("Dimension", *reports)
    for dimension, *row in zip(Dimension, *(report.matrix for report in reports.values()), strict=True):
        table.add_row(dimension, *map(_cell, row))
    return table


def print_plan(probes: Sequence[Probe], console: Console) -> None:
    table = _table("Probe", "Sends, beside its controls")
    for probe in probes:
        table.add_row(probe.id, Text(probe.sends))
    console.print(table)
    console.print(Text(f"A message reads: {NOTE} {MARK}..."))
    console.print(Text(f"A run makes at most {MAX_CONNECTIONS} connections, all to the URLs that it is given."))


def plan_as_json(probes: Sequence[Probe]) -> dict[str, Any]:
    return {"version": 1, "message": NOTE, "max_connections": MAX_CONNECTIONS, "probes": [*map(_describe, probes)]}


def as_json(report: Report) -> dict[str, Any]:
    return {
        "version": 1,
        "url": report.url,
        "started": _timestamp(report),
        "seconds": round(report.seconds, 3),
        "connections": report.connections,
        "ok": report.ok,
        "counts": report.counts,
        "matrix": {row.dimension: row.result for row in report.matrix},
        "probes": [
            {
                **_describe(finding.probe),
                "result": finding.result,
                "evidence": finding.evidence,
                "fix": finding.probe.fix if finding.result is Result.FAIL else None,
            }
            for finding in report.findings
        ],
    }


def as_junit(report: Report) -> str:
    """An inconclusive probe is an `error`, so that CI does not take it for a pass."""
    root = ElementTree.Element("testsuites", {"name": f"partseal probe {report.url}", **_totals(report.findings)})
    for group, findings in _groups(report):
        suite = ElementTree.SubElement(root, "testsuite", _totals(findings), name=group, timestamp=_timestamp(report))
        for finding in findings:
            case = ElementTree.SubElement(
                suite, "testcase", classname=group, name=finding.probe.id, time=f"{finding.seconds:.3f}"
            )
            if finding.result is Result.PASS:
                ElementTree.SubElement(case, "system-out").text = finding.evidence
            else:
                detail = ElementTree.SubElement(case, _JUNIT[finding.result], message=finding.evidence)
                detail.text = f"Fix: {finding.probe.fix}" if finding.result is Result.FAIL else None
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def as_html(report: Report) -> str:
    import jinja2

    source = files("partseal.probe").joinpath("report.html.j2").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        report=report, groups=_groups(report), started=_timestamp(report), tally=tally
    )


def tally(counts: Mapping[Result, int]) -> str:
    return ", ".join(f"{count} {_WORDS[result]}" for result, count in counts.items() if count) or "no probes"


def _cell(row: Coverage) -> Text:
    return Text.assemble((row.verdict, _STYLES[row.result]), (f" ({tally(row.counts)})", "dim"))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), no_wrap=index == 0, overflow="fold")
    return table


def _describe(probe: Probe) -> dict[str, Any]:
    return {"id": probe.id, "group": probe.group, "dimension": probe.dimension, "sends": probe.sends}


def _groups(report: Report) -> list[tuple[str, list[Finding]]]:
    return [(group, [*findings]) for group, findings in groupby(report.findings, lambda finding: finding.probe.group)]


def _totals(findings: Sequence[Finding]) -> dict[str, str]:
    results = [finding.result for finding in findings]
    return {
        "tests": str(len(results)),
        "failures": str(results.count(Result.FAIL)),
        "errors": str(results.count(Result.INCONCLUSIVE)),
        "skipped": str(results.count(Result.SKIPPED)),
    }


def _timestamp(report: Report) -> str:
    return datetime.fromtimestamp(report.started, UTC).isoformat(timespec="seconds")
