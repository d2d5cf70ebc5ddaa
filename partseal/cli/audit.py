"""`partseal audit`: verify, search, trace, prove, export and prune the nodes' logs."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from partseal.audit import export as exports
from partseal.audit import journey, lineage, outcomes, proofs, pruning, recovery, reviews
from partseal.audit.export import json_line
from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record
from partseal.audit.sources import reviewers_log
from partseal.audit.times import parse_time
from partseal.audit.verification import entries_in, verify_log
from partseal.cli import audit_patient, audit_servers, audit_stream
from partseal.cli.audit_options import (
    Asked,
    Home,
    KeysFile,
    Unrecorded,
    Where,
    Witnessing,
    WitnessKeys,
    grouped,
    record_read,
    reviewer,
    witness_keys,
)
from partseal.cli.audit_views import say, show_coverage, show_entries, show_journey, show_lineage, show_reports, write
from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption
from partseal.cli.options import JsonOption
from partseal.model.errors import InputError, NotFound
from partseal.model.formula import fold

app = typer.Typer(no_args_is_help=True, help="Verify, search, trace, prove and export the audit logs.")

_SCREENFUL = 50
_POLL = 0.3


@app.command()
@grouped
def verify(where: Where, witnessing: Witnessing, as_json: JsonOption = False) -> None:
    """Check every log against its signatures and witnesses. Exit 1 if one was tampered with, 2 if unconfirmed."""
    sources, witnesses = where.sources(), witnessing.witnesses(where.keys)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Verifying", total=sum(map(entries_in, sources)))
        checked = [verify_log(each, witnesses, advance=lambda count: progress.advance(bar, count)) for each in sources]
    shown = [report for report in checked if report.exists or report.problems]
    failed, verified = sum(report.failed for report in shown), sum(report.ok for report in shown)
    ok = verified == len(shown)
    absent = sorted({source.node for source in sources} - {report.node for report in shown})
    if as_json:
        write([json_line({"ok": ok, "logs": [report.as_json() for report in shown], "without_log": absent})])
    else:
        show_reports(shown)
        if absent:
            say(f"No log: {', '.join(absent)}", "dim")
        if not witnesses.urls:
            say(
                "No witness was asked, so a log that was signed anew, or rolled back with its folder, would not show.",
                "dim",
            )
        clean = f"Logs verified: {verified}." if ok else "No damage was found, but the check is not complete."
        say(f"Logs that failed: {failed} of {len(shown)}." if failed else clean, "bold")
    raise typer.Exit(1 if failed else 0 if ok else 2)


@app.command()
@grouped
def query(
    where: Where,
    asked: Asked,
    limit: Annotated[int | None, typer.Option(min=0, max=10**6, help="Only the newest N. Without --json: 50.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing entries as they come.")] = False,
    as_json: JsonOption = False,
    unrecorded: Unrecorded = False,
) -> None:
    """Show the entries that match, oldest first. Exit 1 if a log or an entry could not be read."""

    def show(records: Iterable[Record]) -> None:
        steps = outcomes.steps(logs, records)
        write(json_line(step.as_json()) for step in steps) if as_json else show_entries(steps)

    sources, wanted = where.sources(), asked.filter()
    with Logs(sources, tolerant=True) as logs:
        seen = logs.sizes()
        record_read(sources, "query", asked.given(), unrecorded)
        if limit is None and as_json:
            show(logs.oldest(wanted, last=seen))
        else:
            found = logs.newest(wanted, {log: size + 1 for log, size in seen.items()})
            newest = [*islice(found, _SCREENFUL if limit is None else limit)]
            if limit is None and next(found, None):
                say(f"These are the newest {_SCREENFUL}; --limit shows more.", "dim")
            if not (newest or as_json or follow):
                say("No entry matches.", "dim")
            show(reversed(newest))
        with suppress(KeyboardInterrupt):
            while follow:
                time.sleep(_POLL)
                logs.look_again()
                after, seen = seen, logs.sizes()
                show(logs.oldest(wanted, after, seen))
        show_coverage(logs.coverage())


@app.command()
@grouped
def trace(
    message: Annotated[str, typer.Argument(help="The message's id, or the audit id of one of its entries.")],
    where: Where,
    direction: Annotated[
        Literal["both", "forward", "back", "none"],
        typer.Option(case_sensitive=False, help="Forward to what was made from it, or back to what it was made from."),
    ] = "both",
    part: Annotated[str | None, typer.Option(help="Follow only this sealed or signed part, by its id.")] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Follow at most this many links in a row.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**5, help="List at most N links each way.")] = lineage.LIMIT,
    as_json: JsonOption = False,
    unrecorded: Unrecorded = False,
) -> None:
    """Show a message's journey, its sources, and what was made from it. Exit 1 if a hop of it recorded nothing."""
    sources = where.sources()
    asked = Asked(message=message, part=part)
    bounds = lineage.Bounds(limit, depth, asked.filter().part)
    record_read(sources, "trace", asked.given(), unrecorded)
    with Logs(sources, tolerant=True) as logs:
        found = journey.trace(logs, journey.message_of(logs, message))
        if not found.steps:
            show_coverage(logs.coverage())
            raise NotFound("audit.not-found", "no log has an entry for this message")
        if part and all(each.get("part_id") != bounds.part for step in found.steps for each in step.record.parts):
            raise NotFound("audit.not-found", "this message has no part with that id; --json shows each `part_id`")
        walks = {"back": lineage.back, "forward": lineage.forward}
        links = {way: walk(logs, found.message_id, bounds) for way, walk in walks.items() if direction in (way, "both")}
        coverage = logs.coverage()
    if as_json:
        more = {way: each.as_json() for way, each in links.items()} | {"coverage": coverage.as_json()}
        write([json_line(found.as_json() | more)])
    else:
        show_journey(found)
        for way, each in links.items():
            show_lineage("Made from it:" if way == "forward" else "It was made from:", each)
    show_coverage(coverage)
    raise typer.Exit(1 if found.gaps else 0)


@app.command()
@grouped
def export(
    where: Where,
    asked: Asked,
    form: Annotated[exports.Format, typer.Option("--format", case_sensitive=False, help="The format.")] = "jsonl",
    out: Annotated[Path | None, typer.Option(help="The file to write, in place of standard output.")] = None,
    unrecorded: Unrecorded = False,
) -> None:
    """Write the entries that match as JSON Lines, CSV, OCSF API Activity or FHIR AuditEvent."""
    sources, wanted = where.sources(), asked.filter()
    record_read(sources, "export", asked.given() | {"format": form}, unrecorded)
    with Logs(sources, tolerant=True) as logs:
        write(exports.export(logs, logs.oldest(wanted), form), out)
        show_coverage(logs.coverage())


@app.command()
@grouped
def prove(
    where: Where,
    asked: Asked,
    out: Annotated[Path, typer.Option(help="The proof to write.")],
    as_json: JsonOption = False,
    unrecorded: Unrecorded = False,
) -> None:
    """Write a proof of the entries that match. `audit check` verifies it with public keys alone."""
    if not asked.given():
        raise InputError("choose the entries to prove, such as with --message or --id")
    sources, wanted = where.sources(), asked.filter()
    with Logs(sources, tolerant=(on_fleet := any(each.remote for each in sources))) as logs:
        chosen = [*islice(logs.oldest(wanted), proofs.MAX_ENTRIES + 1)]
        if len(chosen) > proofs.MAX_ENTRIES:
            raise InputError(f"a proof holds at most {proofs.MAX_ENTRIES:,} entries; choose fewer")
        record_read(sources, "prove", asked.given(), unrecorded)
        if not chosen:
            raise NotFound("audit.not-found", "no entry matches")
        write([proofs.prove(logs, chosen).model_dump_json(indent=1), "\n"], out)
        if on_fleet:
            show_coverage(logs.coverage())
    write([json_line({"entries": len(chosen), "out": str(out)})]) if as_json else say(
        f"Entries in {out}: {len(chosen)}"
    )


@app.command()
def check(
    proof: Annotated[Path, typer.Argument(help="A proof from `audit prove`.")],
    keys: KeysFile = None,
    home: Home = None,
    witness_key: WitnessKeys = None,
    as_json: JsonOption = False,
) -> None:
    """Verify a proof offline, and show its entries. With witness keys, each entry must be cosigned."""
    if not (keys or home):
        raise InputError("give the logs' public keys with --keys; `partseal audit keys` prints them")
    proven = proofs.check(proofs.read_bundle(proof), Where(home, keys=keys).log_keys(), witness_keys(witness_key, keys))
    if as_json:
        write(json_line(each.record.as_json() | {"witnesses": each.witnesses}) for each in proven)
    else:
        show_entries(outcomes.joined(each.record for each in proven))
        say(
            f"Entries proven: {len(proven)}, of which witnessed: {sum(bool(each.witnesses) for each in proven)}.",
            "bold",
        )


@app.command("keys")
def list_keys(home: Home = None, as_json: JsonOption = False) -> None:
    """Print the logs' public keys, for an auditor or a witness."""
    keys = [str(key) for key in Where(home).log_keys()]
    write([json_line({"keys": keys})] if as_json else (f"{key}\n" for key in keys))


@app.command()
@grouped
def review(
    audit_id: Annotated[str, typer.Argument(help="The audit id of an emergency access or a release.")],
    note: Annotated[str, typer.Option(help="What the review found. It is stored as it is: leave patients out.")],
    where: Where,
    as_json: JsonOption = False,
) -> None:
    """Record that an emergency access or a release has been reviewed."""
    sources = where.sources()
    with Logs(sources, tolerant=True) as logs:
        entry = reviews.review_of(logs, audit_id, reviewer(), note)
    with reviewers_log(sources) as log:
        recorded = log.record_now(entry)
    write([json_line({"id": recorded})]) if as_json else say(f"The review is recorded as {recorded}.")


@app.command()
@grouped
def prune(
    before: Annotated[str, typer.Option(help="Remove what is older: 2020-01-01, 6 years ago.")],
    where: Where,
    node: Annotated[str | None, typer.Option(help="Only this node's log.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Really remove them. Without it they are only counted.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old entries for good. The rest stays verifiable."""
    cutoff = parse_time(before)
    if cutoff > time.time_ns() // 1000:
        raise InputError(f"{before!r} is in the future")
    with Logs(where.at_hand()) as logs:
        for log in logs.chosen(Filter.parse({"node": node or ""})):
            source = logs.sources[log]
            count = pruning.prune(source, cutoff, reviewer()) if yes else pruning.prunable(logs.stores[log], cutoff)
            if as_json:
                write([json_line({"node": source.node, "entries": count, "removed": yes})])
            else:
                say(f"{source.node}: {count:,} {'removed' if yes else 'would be removed with --yes'}")


@app.command("accept-loss")
def accept_loss(
    config: ConfigOption = None, home: NodeHomeOption = None, name: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Let a node go on after its log was lost or cut short. The loss is recorded, and what is left is kept."""
    from partseal.settings.config import load_config

    settings = load_config(config, home=home, name=name)
    node = fold(settings.name.strip())
    if (own := next((each for each in Where(settings.home).at_hand() if each.node == node), None)) is None:
        raise InputError(f"{settings.home}: no principal here is called {node!r}")
    for source in [own, *([own._replace(location=settings.audit)] if settings.audit else [])]:
        accepted = recovery.accept_loss(source, reviewer())
        if as_json:
            write(
                [
                    json_line(
                        {"log": source.place, "accepted": bool(accepted), **(accepted._asdict() if accepted else {})}
                    )
                ]
            )
        elif accepted:
            say(f"{source.place} had {accepted.known:,} entries, and goes on from {accepted.kept:,}. That is recorded.")
            for place in accepted.set_aside:
                say(f"Set aside: {place}")
        else:
            say(f"{source.place} has no loss to accept.")


app.command()(audit_stream.stream)
app.command()(audit_patient.patient)
app.command()(audit_servers.serve)
app.command()(audit_servers.witness)
