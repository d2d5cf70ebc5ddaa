"""Who got one patient's data: on the screen, fit to print, and as CSV."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from partseal.audit import export
from partseal.audit.disclosures import PatientReport
from partseal.audit.query import Filter, Logs
from partseal.audit.review.pages.activity import attachment
from partseal.audit.review.visit import Visit
from partseal.model.errors import InputError


def report(visit: Visit) -> Response:
    try:
        wanted = Filter.parse(visit.asked)
    except InputError as error:
        return visit.show("patient", status=400, cause=str(error), report=None)
    if wanted.patient is None:
        return visit.show("patient", cause=None, report=None)
    with visit.reading("patient") as logs:
        found = _findings(PatientReport(logs, wanted))
        pages = {name: visit.page_of(found[name][::-1], name) for name in ("reads", "unknown", "attempts")}
        return visit.show("patient", logs, 200, cause=None, **found | pages)


def printable(visit: Visit) -> Response:
    wanted = _one_patient(visit)
    with visit.reading("patient", format="print") as logs:
        return visit.show("patient-print", logs, wanted=wanted, **_findings(PatientReport(logs, wanted)))


def download(visit: Visit) -> Response:
    wanted, fates = _one_patient(visit), () if visit.given.get("all") else ("read", "unknown")
    visit.reading("patient", format="csv").close()

    def lines(logs: Logs) -> Iterator[str]:
        return export.accesses_as_csv(logs, PatientReport(logs, wanted).accesses(*fates))

    # A browser lists downloads by name, so the name holds no id either.
    return attachment(visit, "patient-report.csv", lines)


def _one_patient(visit: Visit) -> Filter:
    if (wanted := Filter.parse(visit.asked)).patient is None:
        raise InputError("give the patient's id")
    return wanted


def _findings(found: PatientReport) -> dict[str, Any]:
    lists: dict[str, list[Any]] = {"reads": [], "unknown": [], "attempts": []}
    readers = defaultdict(list)
    for access in found.accesses():
        lists[{"read": "reads", "unknown": "unknown"}.get(access.fate, "attempts")].append(access)
        if access.fate == "read":
            readers[access.reader].append(access)
    return {"report": found, "readers": readers, "lookups": Counter(each.actor for each in found.lookups), **lists}
