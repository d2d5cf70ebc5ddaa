"""`partseal audit patient`: who got one patient's data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from partseal.audit.disclosures import Access, PatientReport
from partseal.audit.export import accesses_as_csv, json_line, visible
from partseal.audit.query import Logs
from partseal.cli.audit_options import Asked, Since, Unrecorded, Until, Where, grouped, record_read
from partseal.cli.audit_views import show_coverage, warn, write
from partseal.cli.options import JsonOption
from partseal.model.errors import InputError

_ROW = "{:<19}  {:<20}  {:<9}  {:<28}  {:<14}  {}\n"


@grouped
def patient(
    patient_id: Annotated[str, typer.Argument(metavar="ID", help="The `patient_id`, as it was sent.")],
    where: Where,
    since: Since = None,
    until: Until = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also list what was refused, never arrived, or may have arrived.")
    ] = False,
    form: Annotated[
        Literal["table", "csv", "jsonl"], typer.Option("--format", case_sensitive=False, help="The format.")
    ] = "table",
    out: Annotated[Path | None, typer.Option(help="The file to write, in place of standard output.")] = None,
    as_json: JsonOption = False,
    unrecorded: Unrecorded = False,
) -> None:
    """List each time that a patient's data, or what was made from it, was read. Exit 1 if a log is not covered."""
    if not patient_id.strip():
        raise InputError("the patient's id is empty")
    if as_json and form == "csv":
        raise InputError("choose --json or --format csv")
    sources, asked = where.sources(), Asked(since, until, patient=patient_id)
    wanted = asked.filter()
    record_read(sources, "patient", asked.given(), unrecorded)
    with Logs(sources, tolerant=True) as logs:
        report = PatientReport(logs, wanted)
        if as_json or form == "jsonl":
            write((json_line(each.as_json()) for each in report.accesses(*() if everything else ["read"])), out)
        else:
            accesses = report.accesses(*() if everything else ["read", "unknown"])
            write(accesses_as_csv(logs, accesses) if form == "csv" else _table(accesses), out)
        if not report.known:
            warn("No message names this patient. Letter case counts.")
        for each in report.accesses("unknown"):
            when, fields = f"{each.record.time.astimezone():%Y-%m-%d %H:%M:%S}", each.record.fields
            warn(f"UNKNOWN: at {when}, {fields['node']} cannot tell whether {each.reader} got it (id={fields['id']}).")
        show_coverage(logs.coverage())


def _table(accesses: Iterable[Access]) -> Iterable[str]:
    """Columns have fixed widths, so that each row can be written as it comes. Nothing is cut."""
    yield _ROW.format("time", "reader", "status", "what", "why", "how, and under which rule")
    for access in accesses:
        said = access.as_json()
        notes = (
            f"{access.how} from {said['sender']}" if said["sender"] not in (None, access.reader) else access.how,
            said["acted_by"] and f"by {said['acted_by']}",
            said["on_behalf_of"] and f"for {said['on_behalf_of']}",
            said["tool"] and f"to the tool {said['tool']}",
            said["destinations"] and f"to pass on to {', '.join(said['destinations'])}",
            f"({access.rule})",
            said["message_id"] and f"message={said['message_id']}",
        )
        what = ", ".join(access.what) + " (derived)" * (access.basis == "derived")
        when = f"{access.record.time.astimezone():%Y-%m-%d %H:%M:%S}"
        cells = when, access.reader, access.fate, what, access.why, " ".join(filter(None, notes))
        yield _ROW.format(*map(visible, cells))
