"""Send logs' entries to a SIEM, each at least once. A log's position moves only when the receiver has taken a batch."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import httpx

from partseal.audit.export import as_ocsf, json_line
from partseal.audit.records import Record
from partseal.audit.sources import Source
from partseal.audit.store import Store
from partseal.model.errors import BadUpstream, Denied, TooLarge

Format: TypeAlias = Literal["otlp", "ocsf"]

BATCH = 512

_SEVERITIES = {"allow": (9, "INFO"), "deny": (13, "WARN")}


class Position(NamedTuple):
    """The last entry that was sent. Its hash tells a log from another that has taken its place."""

    number: int = 0
    hash: str = ""


class Receiver:
    def __init__(self, http: httpx.Client, url: str, form: Format, headers: Mapping[str, str]) -> None:
        self._http, self._url, self._form, self._headers = http, url, form, headers

    def send(self, records: Sequence[Record]) -> None:
        """Return once the receiver has them all. BadUpstream is worth another try, and TooLarge is not."""
        if self._form == "otlp":
            kind, body = "application/json", json_line(as_otlp(records))
        else:
            kind, body = "application/x-ndjson", "".join(json_line(as_ocsf(record)) for record in records)
        try:
            reply = self._http.post(self._url, content=body, headers={"content-type": kind, **self._headers})
        except httpx.HTTPError as error:
            raise BadUpstream("siem.unreachable", f"the receiver did not answer ({type(error).__name__})") from None
        if reply.status_code == 413 and len(records) > 1:
            self.send(records[: len(records) // 2])
            self.send(records[len(records) // 2 :])
        elif reply.status_code == 413:
            entry = f"entry {records[0].number} of {records[0].fields['node']}"
            raise TooLarge("siem.refused", f"{entry} is too large for the receiver; raise its limit")
        elif not reply.is_success:
            raise BadUpstream("siem.refused", f"the receiver answered {reply.status_code}")
        elif self._form == "otlp" and _rejects_some(reply):
            raise BadUpstream("siem.refused", "the receiver rejected some of the entries")


def unsent(source: Source, store: Store, position: Position) -> tuple[list[Record], Position]:
    """Return the next batch, and the position after it. What cannot be sent is there as a `log-gap` event."""
    number, records = position.number, []
    held = store.run("SELECT hash FROM entries WHERE number = ?", number)
    if store.size() < number or (held and bytes(held[0][0]).hex() != position.hash):
        records.append(_gap(source, number, "the log was replaced or cut short, and is sent again from its start"))
        number, position = 0, Position()
    for found, digest, body in store.run(
        "SELECT number, hash, body FROM entries WHERE number > ? ORDER BY number LIMIT ?", number, BATCH
    ):
        if found > number + 1:
            records.append(_gap(source, number + 1, f"entries {number + 1} to {found - 1} were pruned or removed"))
        try:
            records.append(Record.read(source.node, found, body if isinstance(body, bytes) else str(body).encode()))
        except Denied:
            records.append(_gap(source, found, f"entry {found} is damaged"))
        number, position = found, Position(found, bytes(digest).hex())
    return records, position


def as_otlp(records: Sequence[Record]) -> dict[str, Any]:
    """Return OTLP's JSON for one log's entries. Each body is the entry as `audit export` writes it."""
    resource = _attributes({"service.name": "partseal", "service.instance.id": records[0].fields["node"]})
    scope = {"scope": {"name": "partseal.audit"}, "logRecords": [*map(_log_record, records)]}
    return {"resourceLogs": [{"resource": {"attributes": resource}, "scopeLogs": [scope]}]}


def _log_record(record: Record) -> dict[str, Any]:
    fields = record.fields
    named = ("decision", "message_id", "operation", "origin", "recipient", "purpose")
    said = {f"partseal.{name}": fields.get(name) for name in named} | {"partseal.rules": " ".join(record.rules)}
    number, text = _SEVERITIES[fields["decision"]]
    return {
        "timeUnixNano": str(fields["time"] * 1000),
        "severityNumber": number,
        "severityText": text,
        "eventName": f"partseal.{fields['event']}",
        "body": {"stringValue": json.dumps(record.as_json(), separators=(",", ":"))},
        "attributes": _attributes({"log.record.uid": fields["id"], **said}),
    }


def _attributes(values: Mapping[str, str | None]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items() if value]


def _gap(source: Source, number: int, cause: str) -> Record:
    now = time.time_ns() // 1000
    fields = {"id": f"gap-{now:x}-{number}", "time": now, "node": source.node, "event": "log-gap", "decision": "deny"}
    return Record(number, fields | {"detail": {"cause": cause}}, b"")


def _rejects_some(reply: httpx.Response) -> bool:
    """OTLP says 200 also when it drops a part of a batch."""
    with suppress(ValueError, KeyError, TypeError):
        return int(reply.json()["partialSuccess"]["rejectedLogRecords"]) > 0
    return False
