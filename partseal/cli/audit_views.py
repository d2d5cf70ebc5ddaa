"""How the audit commands look in a terminal. Whatever came from a log is shown as text, never as markup."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from partseal.audit.coverage import Coverage
from partseal.audit.export import visible
from partseal.audit.journey import Journey
from partseal.audit.lineage import Lineage, Link
from partseal.audit.outcomes import FAILURES, Step
from partseal.audit.records import Record, name_of
from partseal.audit.refusals import refusals_of
from partseal.audit.verification import Report, doubts
from partseal.keys.atomic import atomic_write
from partseal.model.errors import InputError

_STYLES = {str(each): "red" for each in FAILURES} | {"read": "green", "withheld": "yellow", "unknown": "yellow"}
_MAX_INDENT = 12


def say(text: str, style: str = "") -> None:
    Console().print(_text(text, style), soft_wrap=True)


def warn(text: str, style: str = "yellow") -> None:
    Console(stderr=True).print(_text(text, style), soft_wrap=True)


def show_coverage(coverage: Coverage) -> None:
    """Say on standard error which logs an answer covers, and exit 1 if that is not all."""
    for line in coverage.lines():
        warn(line, "dim" if coverage.complete else "red")
    if not coverage.complete:
        raise typer.Exit(1)


def write(lines: Iterable[str], out: Path | None = None) -> None:
    """Write UTF-8 to standard output, or to a private file that appears only when it is whole."""
    if out is None or (out.exists() and not out.is_file()):
        with open(out or sys.stdout.fileno(), "wb", closefd=out is not None) as stream:
            stream.writelines(line.encode() for line in lines)
        return
    if not out.parent.is_dir():
        raise InputError(f"{out}: its folder does not exist")
    if out.is_file():
        with out.open("rb") as present:
            if present.read(16) == b"SQLite format 3\0":
                raise InputError(f"{out}: this is a database, and is not overwritten")
    with atomic_write(out, 0o600) as file:
        file.writelines(line.encode() for line in lines)


def entry_line(step: Step) -> Text:
    record, fields = step.record, step.record.fields
    line = Text.assemble(
        (f"{record.time.astimezone():%Y-%m-%d %H:%M:%S}  ", "dim"),
        _text(f"{fields['node']:<14} {_event(record):<10} "),
        _result(step),
    )
    purpose = fields.get("purpose") and f"for {fields['purpose']}"
    for piece in (_text(_route(record)), _parts(step), _text(purpose or ""), _text(" ".join(step.rules), "red")):
        if piece:
            line.append("  ").append(piece)
    links = {"context": fields.get("context"), "derives-from": ",".join(fields.get("derives_from", ())) or None}
    tool = {"tool": fields.get("tool"), "destinations": ",".join(fields.get("destinations", ())) or None}
    notes = {"message": fields.get("message_id")} | record.detail | tool | links | {"id": fields["id"]}
    return line.append(
        _text("  " + " ".join(f"{name}={value}" for name, value in notes.items() if value is not None), "dim")
    )


def show_entries(steps: Iterable[Step]) -> None:
    console = Console()
    for step in steps:
        console.print(entry_line(step), soft_wrap=True)


def show_reports(reports: Sequence[Report]) -> None:
    table = Table("log", box=None, pad_edge=False, collapse_padding=True)
    for column in ("entries", "witnessed", "signed locally", "not yet signed", "pruned"):
        table.add_column(column, justify="right")
    table.add_column("result")
    for report in reports:
        counts = (report.entries, report.witnessed, report.signed, report.unsigned, report.pruned)
        result = Text("ok", "green") if report.ok else Text("not confirmed", "yellow")
        result = Text("FAILED", "bold red") if report.failed else result
        table.add_row(_text(report.node), *(f"{count:,}" for count in counts), result)
    Console().print(table)
    for report in reports:
        for problem in report.problems:
            if problem.is_damage:
                say(f"{report.node}: {problem.text}", "red")
    for text, nodes in doubts(reports).items():
        say(f"Not confirmed for {', '.join(nodes)}: {text}", "yellow")


def show_journey(journey: Journey) -> None:
    table = Table("time", "node", "event", "from → to", "parts", "result", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for step in journey.steps:
        record, fields = step.record, step.record.fields
        result = _result(step, *step.rules)
        if step.delivery and step.status == "delivered":
            result.append(", delivered", "default")
        if step.unseen:
            result.append(_text(f" (the log of {step.unseen} is not here)", "dim"))
        when = f"{record.time.astimezone():%H:%M:%S.%f}"[:-3]
        table.add_row(
            when,
            _text(fields["node"]),
            _text(_event(record)),
            _text(_route(record)),
            _parts(step, "\n"),
            result,
        )
        if step.silent:
            table.add_row("", _text(step.silent), "", "", "", "recorded nothing", style="bold red")
    first = journey.steps[0].record
    purpose = f", for {first.fields['purpose']}" if "purpose" in first.fields else ""
    say(f"Message {journey.message_id}, {first.time.astimezone():%Y-%m-%d}{purpose}", "bold")
    Console().print(table)
    for step in journey.gaps:
        say(f"{step.record.fields['node']} handed it to {step.silent}, which recorded nothing.", "red")
    for step in journey.endings:
        rules = f" ({', '.join(step.rules)})" if step.rules else ""
        where = f"The {step.record.direction} {_route(step.record)} ends at {step.record.fields['node']}"
        say(f"{where}: {step.words}{rules}.", _STYLES.get(step.status, ""))
    for step in journey.steps:
        # A refusal after opening is a step of its own, so it is not told again for the step that it stopped.
        for refusal in refusals_of(step._replace(refusal=None)):
            say(f"Why, at {step.record.fields['node']}: {refusal}.")
            for line in refusal.lines:
                say(f"  {line}", "dim")


def show_lineage(heading: str, lineage: Lineage) -> None:
    console = Console()
    console.print()
    say(heading if lineage.links else f"{heading} nothing on record.", "bold")
    for link in lineage.links:
        console.print(_link_line(link), soft_wrap=True)
    for cause in lineage.cuts:
        say(f"Cut short: {cause}.", "yellow")


def _link_line(link: Link) -> Text:
    record, fields = link.step.record, link.step.record.fields
    pieces = (
        _text(f"{record.time.astimezone():%Y-%m-%d %H:%M:%S}", "dim"),
        _text(f"{'  ' * min(link.depth - 1, _MAX_INDENT)}└ {_route(record)}"),
        _text(fields.get("direction", "request")),
        _parts(link.step),
        _result(link.step, *link.step.rules),
        _text(f"read by {', '.join(link.readers)}" if link.readers else ""),
        *(_text(f"release {each.get('release')}, {each.get('bits')} bits", "yellow") for each in link.releases),
        _text("(unlinked call)" if link.basis == "unlinked" else "", "yellow"),
        _text(f"message={fields.get('message_id', '')} id={fields['id']}", "dim"),
    )
    return Text("  ").join(filter(None, pieces))


def _text(text: str, style: str = "") -> Text:
    return Text(visible(text), style)


def _event(record: Record) -> str:
    event: str = record.fields["event"]
    return str(record.fields.get("direction", event)) if event == "decision" else event


def _result(step: Step, *rules: str) -> Text:
    """What was decided, and what came of it. Only what went well is green."""
    fields = step.record.fields
    decision = "deny (shadow)" if fields.get("shadow") else fields["decision"]
    if fields["event"] == "delivery":
        decision = step.status
    elif step.status not in ("allowed", "denied", "delivered"):
        decision += f", {step.status}"
    style = _STYLES.get(step.status, "yellow" if fields.get("shadow") else "green")
    return _text(" ".join((decision, *rules)).ljust(5), style)


def _route(record: Record) -> str:
    fields = record.fields
    sender = fields.get("acted_by") or record.actor
    if "on_behalf_of" in fields and record.direction == "request":
        return f"{sender} for {fields['on_behalf_of']} → {fields.get('recipient')}"
    return " → ".join(filter(None, (record.actor, fields.get("recipient"))))


def _parts(step: Step, between: str = ", ") -> Text:
    if not step.record.parts:
        return _text(step.record.fields.get("operation", ""))
    fates = ((part, step.fate(part)) for part in step.record.parts)
    return Text(between).join(
        _text(name_of(part, "+") + ": ").append(_text(word, _STYLES.get(word, "cyan"))) for part, word in fates
    )
