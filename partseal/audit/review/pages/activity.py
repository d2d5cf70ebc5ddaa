"""The entries that match a filter, a page at a time or as a download."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, get_args

from fastapi import Response
from fastapi.responses import StreamingResponse

from partseal.audit import export, outcomes, reports, reviews
from partseal.audit.query import END, Filter, Logs
from partseal.audit.records import Record
from partseal.audit.refusals import only_refusals
from partseal.audit.review.visit import ROWS, Visit
from partseal.model.errors import InputError

_Cut = dict[int, int]  # for each log, the number of the last entry on the older side


def entries(visit: Visit) -> Response:
    try:
        wanted = _filter(visit.asked)
        with visit.reading("activity") as logs:
            records, newer, older = _page(visit, logs, wanted)
            bars = reports.over_time(logs, wanted)
            if wanted.any_of and not wanted.decision and "decision" in visit.asked:
                # A message that had a part withheld counts as allowed elsewhere, but here it is listed as a refusal.
                bars = [bar._replace(allowed=0, denied=bar.allowed + bar.denied) for bar in bars]
            queues = {kind: reviews.queue(logs, kind) for kind in get_args(reviews.Kind)}
            return visit.show(
                "activity",
                logs,
                cause=None,
                steps=[*outcomes.steps(logs, records)],
                newer=newer and visit.link("/", visit.asked, after=_spelt(newer)),
                older=older and visit.link("/", visit.asked, before=_spelt(older)),
                bars=bars,
                denials=reports.top_denials(logs, wanted),
                awaiting={kind: sum(not case.reviews for case in cases) for kind, cases in queues.items()},
                permits=len(reports.permits_without_receipt(logs, END)),
                names=sorted({source.node for source in logs.sources}),
            )
    except InputError as error:
        return visit.show("activity", status=400, cause=str(error), names=(), steps=())


def download(visit: Visit) -> Response:
    form: Any = visit.given.get("format", "jsonl")
    if form not in get_args(export.Format):
        raise InputError("the formats are jsonl, csv, ocsf and fhir")
    wanted = _filter(visit.asked)
    with visit.reading("export", format=form) as logs:
        logs.chosen(wanted)  # an error must come before the download starts
    name = {"csv": "audit.csv", "jsonl": "audit.ndjson"}.get(form, f"audit.{form}.ndjson")
    return attachment(visit, name, lambda logs: export.export(logs, logs.oldest(wanted), form))


def attachment(visit: Visit, name: str, lines_of: Callable[[Logs], Iterator[str]]) -> Response:
    def chunks() -> Iterator[str]:
        with visit.logs() as logs:
            lines = lines_of(logs)
            while chunk := "".join(islice(lines, 500)):
                yield chunk

    kind = "text/csv" if name.endswith(".csv") else "application/x-ndjson"
    return StreamingResponse(chunks(), 200, {"content-disposition": f'attachment; filename="{name}"'}, kind)


def _filter(asked: dict[str, str]) -> Filter:
    """With no event chosen, the page lists decisions. A search for denials or for an audit id looks at all events."""
    wanted = Filter.parse(asked)
    if wanted.event is None and not (wanted.id or wanted.rule or wanted.decision == "deny"):
        wanted = wanted._replace(event="decision")
    return only_refusals(wanted._replace(event=None) if wanted.event == "all" else wanted)


def _page(visit: Visit, logs: Logs, wanted: Filter) -> tuple[list[Record], _Cut | None, _Cut | None]:
    """Return one page's entries, newest first, and the cuts above and below it where there are more beyond."""
    sizes = logs.sizes()

    def below(cut: _Cut) -> Iterator[Record]:
        return logs.newest(wanted, {log: number + 1 for log, number in cut.items()})

    if after := _cut(visit.given.get("after", "")):
        bottom = dict.fromkeys(sizes, 0) | after
        records = [*islice(logs.oldest(wanted, bottom, sizes), ROWS)]
        top = bottom | {record.log: record.number for record in records}
        records.reverse()
    else:
        before = _cut(visit.given.get("before", ""))
        top = dict.fromkeys(sizes, 0) | before if before else sizes
        records = [*islice(below(top), ROWS)]
        bottom = top | {record.log: record.number - 1 for record in records}
    has_newer, has_older = next(logs.oldest(wanted, top, sizes), None), next(below(bottom), None)
    return records, top if has_newer else None, bottom if has_older else None


def _spelt(cut: _Cut) -> str:
    return "_".join(f"{log}.{number}" for log, number in cut.items())


def _cut(text: str) -> _Cut:
    try:
        return {int(log): int(number[:18]) for log, number in (pair.split(".") for pair in text.split("_") if pair)}
    except ValueError:
        raise InputError("this link to more entries is not whole; apply the filters again") from None
