"""How the audit commands look in a terminal. Whatever came from a log is shown as text, never as markup."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from partseal.audit.export import visible
from partseal.audit.journey import Journey, fate
from partseal.audit.lineage import Lineage, Link
from partseal.audit.records import Record, name_of
from partseal.audit.verification import Report

_STYLES = {"allow": "green", "read": "green", "deny": "red", "denied": "red", "stopped": "red", "withheld": "yellow"}
_MAX_INDENT = 12


def say(text: str, style: str = "") -> None:
    Console().print(_text(text, style), soft_wrap=True)


def entry_line(record: Record) -> Text:
    fields = record.fields
    decision = "deny (shadow)" if fields.get("shadow") else fields["decision"]
    line = Text.assemble(
        (f"{record.time.astimezone():%Y-%m-%d %H:%M:%S}  ", "dim"),
        _text(f"{fields['node']:<14} {_event(record):<10} "),
        (f"{decision:<5}", _STYLES[fields["decision"]]),
    )
    purpose = fields.get("purpose") and f"for {fields['purpose']}"
    for piece in (_text(_route(record)), _parts(record), _text(purpose or ""), _text(" ".join(record.rules), "red")):
        if piece:
            line.append("  ").append(piece)
    links = {"context": fields.get("context"), "derives-from": ",".join(fields.get("derives_from", ())) or None}
    notes = {"message": fields.get("message_id")} | record.detail | links | {"id": fields["id"]}
    return line.append(
        _text("  " + " ".join(f"{name}={value}" for name, value in notes.items() if value is not None), "dim")
    )


def show_entries(records: Iterable[Record]) -> int:
    console, count = Console(), 0
    for record in records:
        console.print(entry_line(record), soft_wrap=True)
        count += 1
    return count


def show_reports(reports: Sequence[Report]) -> None:
    table = Table("log", box=None, pad_edge=False, collapse_padding=True)
    for column in ("entries", "witnessed", "signed locally", "not yet signed", "pruned"):
        table.add_column(column, justify="right")
    table.add_column("result")
    for report in reports:
        counts = (report.entries, report.witnessed, report.signed, report.unsigned, report.pruned)
        result = Text("ok", "green") if report.ok else Text("FAILED", "bold red")
        table.add_row(_text(report.node), *(f"{count:,}" for count in counts), result)
    Console().print(table)
    for report in reports:
        for problem in report.problems:
            say(f"{report.node}: {problem.text}", "red")


def show_journey(journey: Journey) -> None:
    table = Table("time", "node", "event", "from → to", "parts", "result", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for step in journey.steps:
        record, fields = step.record, step.record.fields
        result = _text(" ".join((fields["decision"], *record.rules)), _STYLES[fields["decision"]])
        if step.delivery:
            result.append(_text(f", {step.delivery.get('outcome')}", "default"))
        if step.unseen:
            result.append(_text(f" (the log of {step.unseen} is not here)", "dim"))
        when = f"{record.time.astimezone():%H:%M:%S.%f}"[:-3]
        table.add_row(
            when,
            _text(fields["node"]),
            _text(_event(record)),
            _text(_route(record)),
            _parts(record, "\n", step.delivery),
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
    if not journey.complete:
        say("There are more entries than a journey shows; see them all with `audit query --message`.", "yellow")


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
    result = " ".join(("deny (shadow)" if fields.get("shadow") else fields["decision"], *record.rules))
    pieces = (
        _text(f"{record.time.astimezone():%Y-%m-%d %H:%M:%S}", "dim"),
        _text(f"{'  ' * min(link.depth - 1, _MAX_INDENT)}└ {_route(record)}"),
        _text(fields.get("direction", "request")),
        _parts(record, delivery=link.step.delivery),
        _text(result, _STYLES[fields["decision"]]),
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


def _route(record: Record) -> str:
    return " → ".join(filter(None, (record.actor, record.fields.get("recipient"))))


def _parts(record: Record, between: str = ", ", delivery: dict[str, Any] | None = None) -> Text:
    if not record.parts:
        return _text(record.fields.get("operation", ""))
    fates = ((part, fate(record, part, delivery)) for part in record.parts)
    return Text(between).join(
        _text(name_of(part, "+") + ": ").append(_text(word, _STYLES.get(word, "cyan"))) for part, word in fates
    )
