"""Whether the logs can be trusted, and one entry as it is stored, even if it is damaged."""

from contextlib import suppress
from typing import NamedTuple

from fastapi import Response

from partseal.audit import outcomes
from partseal.audit.inspection import stored_entry
from partseal.audit.outcomes import Step
from partseal.audit.query import Filter, Logs
from partseal.audit.records import Record
from partseal.audit.review.visit import Visit
from partseal.model.errors import Denied, InputError


class _Shown(NamedTuple):
    place: str
    text: str | None
    fault: str | None
    step: Step | None
    last: int


def verification(visit: Visit) -> Response:
    watch = visit.site.watch
    return visit.show("verification", asks_witness=bool(watch.witnesses.urls), checking=watch.is_checking)


def check_now(visit: Visit) -> Response:
    visit.require_own_form()
    visit.site.watch.check_now()
    return visit.go_to("/verification")


def entry(visit: Visit) -> Response:
    wanted, number = Filter.parse(visit.asked), visit.number("number", 0)
    if wanted.node is None or not number:
        raise InputError("give a node, and the number of one of its entries")
    with visit.reading("entry", number=str(number)) as logs:
        # A node has several logs if it has replicas, or was moved to PostgreSQL.
        found = [_shown(logs, log, number) for log in logs.chosen(wanted)]
        return visit.show("entry", logs, node=wanted.node, number=number, found=found)


def _shown(logs: Logs, log: int, number: int) -> _Shown:
    source, step = logs.sources[log], None
    if log in logs.stores:
        body, fault = stored_entry(logs.stores[log], number, source.digest_key)
    else:
        # Another machine's entry comes only with a proof that it is under that node's checkpoint.
        only = dict.fromkeys(logs.sizes(), 0) | {log: number}
        proven = next(logs.oldest(Filter(), {log: number - 1}, only), None)
        body, fault = (proven.body, None) if proven else (None, "The node did not give this entry with a good proof.")
    with suppress(Denied):
        step = next(outcomes.steps(logs, [Record.read(source.node, number, body or b"", log)]))
    text = None if body is None else body.decode(errors="backslashreplace")
    return _Shown(source.place, text, fault, step, logs.sizes()[log])
