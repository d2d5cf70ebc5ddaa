"""Entries as JSON Lines, CSV, OCSF API Activity and FHIR R4 AuditEvent. What callers chose stays text in each."""

import csv
import io
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

from partseal.audit import outcomes
from partseal.audit.coverage import Gap
from partseal.audit.disclosures import Access
from partseal.audit.outcomes import FAILURES, Step
from partseal.audit.query import Logs
from partseal.audit.records import UNREADABLE, Record, modalities_of, name_of

Format: TypeAlias = Literal["jsonl", "csv", "ocsf", "fhir"]

OCSF_VERSION = "1.8.0"

_COLUMNS = (
    *("time", "node", "number", "id", "event", "decision", "shadow", "message_id", "task_id", "direction", "operation"),
    *("origin", "peer", "recipient", "next", "purpose", "rules", "parts", "patient", "policy", "detail"),
    *("context", "derives_from", "status", "on_behalf_of", "acted_by", "tool", "destinations"),
)
_ACCESS_COLUMNS = (
    *("time", "reader", "status", "what", "why", "rule", "how", "basis", "sender", "on_behalf_of", "acted_by", "tool"),
    *("destinations", "message_id", "node", "id", "policy"),
)
_UNMAPPED = ("purpose", "task_id", "direction", "next", "patient", "detail", "context", "derives_from")
_CIRCUMSTANCES = ("on_behalf_of", "acted_by", "tool", "destinations")
_DICOM = "http://dicom.nema.org/resources/ontology/DCM"
_TRANSMIT = ("http://terminology.hl7.org/CodeSystem/iso-21089-lifecycle", "transmit", "Transmit Record Lifecycle Event")
_AUDIT_LOG_USED = (_DICOM, "110101", "Audit Log Used")
_SECURITY_ALERT = (_DICOM, "110113", "Security Alert")
_FHIR_TYPES = {
    "decision": _TRANSMIT,
    "delivery": _TRANSMIT,
    "stream-end": _TRANSMIT,
    "restore": _TRANSMIT,
    "authentication": (_DICOM, "110114", "User Authentication"),
    **dict.fromkeys(("log-read", "prune"), _AUDIT_LOG_USED),
    **dict.fromkeys(("emergency", "emergency-review", "key-issue", "revocation", "policy-change"), _SECURITY_ALERT),
    **dict.fromkeys(("outage", "release", "release-review", "session-clear"), _SECURITY_ALERT),
}
_READS = frozenset({"log-read", "open", "emergency"})


def export(logs: Logs, records: Iterable[Record], form: Format) -> Iterator[str]:
    """Yield the export a line at a time. All but CSV are one JSON object a line.

    It ends with an `unreadable` event for each gap in the logs' coverage, so that the file cannot pass for whole.
    """

    def with_gaps() -> Iterator[Step]:
        yield from outcomes.steps(logs, records)
        yield from map(_marker, logs.coverage().gaps)

    if form == "csv":
        return _csv(_COLUMNS, map(_csv_row, with_gaps()))
    spell: dict[str, Callable[[Step], Any]] = {"jsonl": Step.as_json, "ocsf": as_ocsf, "fhir": as_fhir}
    return (json_line(spell[form](step)) for step in with_gaps())


def accesses_as_csv(logs: Logs, accesses: Iterable[Access]) -> Iterator[str]:
    """Yield a patient's report. Its last rows say which logs it covers, and have no reader."""

    def rows() -> Iterator[dict[str, Any]]:
        yield from (access.as_json() for access in accesses)
        yield from ({"status": "coverage", "what": line} for line in logs.coverage().lines())

    return _csv(_ACCESS_COLUMNS, rows())


def json_line(value: object) -> str:
    # ASCII only: other characters can steer a terminal, or end a line for some readers.
    return json.dumps(value, separators=(",", ":")) + "\n"


def visible(text: str) -> str:
    """Return the text with control and direction characters spelt out, so that it cannot steer what shows it."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_ocsf(entry: Step | Record) -> dict[str, Any]:
    """A request that is streamed out as it is written has no known outcome yet. Its `delivery` follows."""
    step = entry if isinstance(entry, Step) else Step(entry)
    record, fields, allowed = step.record, step.record.fields, step.record.fields["decision"] == "allow"
    activity, activity_name = (2, "Read") if fields["event"] in _READS else (99, fields["event"])
    # In shadow mode a denial is only observed, and the message goes on.
    action, disposition = (1, 1) if allowed else (3, 17) if fields.get("shadow") else (2, 2)
    if step.status == "stopped":
        action, disposition = 2, 2
    elif fields["event"] == UNREADABLE:
        action, disposition = 0, 0
    event = {
        "category_uid": 6,
        "class_uid": 6003,
        "activity_id": activity,
        "activity_name": activity_name,
        "type_uid": 600300 + activity,
        "time": fields["time"] // 1000,
        "severity_id": 4 if fields["event"] == "emergency" else 1 if allowed else 2,
        "status_id": 0 if step.status == "unknown" else 2 if step.status in FAILURES else 1,
        "status_code": step.status,
        "status_detail": ", ".join(step.rules),
        "action_id": action,
        "disposition_id": disposition,
        "count": record.count,
        "metadata": {
            "version": OCSF_VERSION,
            "profiles": ["security_control"],
            "product": {"name": "partseal"},
            "uid": fields["id"],
            "log_name": fields["node"],
            "sequence": record.number,
            "event_code": fields["event"],
            "correlation_uid": fields.get("message_id"),
        },
        "actor": {"user": {"name": record.actor}} if record.actor else {"app_name": fields["node"]},
        "api": {"operation": fields.get("operation", fields["event"]), "request": {"uid": fields.get("message_id")}},
        "src_endpoint": {"name": fields.get("peer") or record.actor or "unknown"},
        "dst_endpoint": {"name": fields.get("recipient")},
        "policy": {"uid": fields.get("policy")},
        "resources": [
            {
                "name": f"part {part['index']}",
                "uid": part.get("part_id"),
                "type": ", ".join(part.get("types", ())),
                "labels": modalities_of(part),
                "data": part | {"fate": step.fate(part)},
            }
            for part in record.parts
        ],
        "unmapped": {name: fields.get(name) for name in (*_UNMAPPED, *_CIRCUMSTANCES)},
    }
    return dict(_without_empty(event, keep=("data", "detail")))


def as_fhir(step: Step) -> dict[str, Any]:
    record, fields = step.record, step.record.fields
    system, code, display = _FHIR_TYPES.get(fields["event"], (_DICOM, "110100", "Application Activity"))
    entities = [_entity("message", fields.get("message_id")), _entity("task", fields.get("task_id"))]
    if "patient" in fields:
        # Each node has its own key, so a digest means something only beside the node's name.
        entities.append(_entity(f"patient:{quote(fields['node'], safe='')}", fields["patient"]))
        entities[-1]["role"] = {"system": "http://terminology.hl7.org/CodeSystem/object-role", "code": "1"}
    for part in record.parts:
        details = {
            "outcome": step.fate(part),
            "types": ", ".join(part.get("types", ())),
            "label": json.dumps(part["label"]),
        }
        described = {"name": name_of(part), "detail": _details(details)}
        entities.append(_entity("part", part.get("part_id")) | described)
    entities += (_entity("context", each) for each in fields.get("context", "").split())
    entities += (
        {"what": {"reference": f"AuditEvent/{each}"}, "name": "derives from"} for each in fields.get("derives_from", ())
    )
    rest = {name: fields.get(name) for name in ("operation", "direction", "peer", "next", "policy", "shadow")}
    rest |= {name: fields.get(name) for name in _CIRCUMSTANCES} | {"result": step.status}
    entities.append({"name": "entry", "detail": _details({"number": record.number} | rest | record.detail)})
    event = {
        "resourceType": "AuditEvent",
        "id": fields["id"],
        "type": {"system": system, "code": code, "display": display},
        "subtype": [{"system": "urn:partseal:event", "code": fields["event"]}],
        "action": "R" if fields["event"] in _READS else "D" if fields["event"] == "prune" else "E",
        "recorded": record.as_json()["time"],
        # FHIR has no code for an outcome that is not known.
        "outcome": None if step.status == "unknown" else "4" if step.status in FAILURES else "0",
        "outcomeDesc": step.words if step.status == "unknown" else ", ".join(step.rules),
        "purposeOfEvent": [{"text": fields.get("purpose")}],
        "agent": [
            {"who": {"display": record.actor or "unknown"}, "requestor": True},
            {"who": {"display": fields["recipient"]}, "requestor": False} if "recipient" in fields else None,
        ],
        "source": {"observer": {"display": fields["node"]}},
        "entity": entities,
    }
    return dict(_without_empty(event, spell=visible))


def _marker(gap: Gap) -> Step:
    now = time.time_ns() // 1000
    fields = {"id": f"{now << 32:022x}", "time": now, "node": gap.node, "event": UNREADABLE, "decision": "unknown"}
    return Step(Record(gap.first or 0, fields | {"detail": {"cause": str(gap)}}, b""))


def _entity(kind: str, value: str | None) -> dict[str, Any]:
    return {"what": {"identifier": {"system": f"urn:partseal:{kind}", "value": value}}} if value else {}


def _details(values: dict[str, Any]) -> list[dict[str, str]]:
    spelt = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    return [
        {"type": name, "valueString": text} for name, text in spelt.items() if text.strip() and values[name] is not None
    ]


def _without_empty(value: Any, keep: tuple[str, ...] = (), spell: Callable[[str], str] = str) -> Any:
    """Drop nulls and whatever is empty: neither format allows them."""
    if isinstance(value, dict):
        pairs = ((name, each if name in keep else _without_empty(each, keep, spell)) for name, each in value.items())
        return {name: each for name, each in pairs if each is not None} or None
    if isinstance(value, list):
        return [each for item in value if (each := _without_empty(item, keep, spell)) is not None] or None
    return (spell(value) if value.strip() else None) if isinstance(value, str) else value


def _csv_row(step: Step) -> dict[str, Any]:
    record = step.record
    return step.as_json() | {
        "rules": " ".join(step.rules),
        "parts": [f"{name_of(part, '+')}: {step.fate(part)}" for part in record.parts],
        "derives_from": " ".join(record.fields.get("derives_from", ())),
        "detail": json.dumps(record.detail, ensure_ascii=False) if record.detail else None,
    }


def _csv(columns: tuple[str, ...], rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    # Without a byte-order mark, Excel takes UTF-8 for the local code page.
    yield "\ufeff" + _csv_line(columns)
    yield from (_csv_line(_csv_cell(row.get(column)) for column in columns) for row in rows)


def _csv_cell(value: object) -> str:
    text = "" if value is None else visible("; ".join(value) if isinstance(value, list) else str(value))
    # A spreadsheet runs a cell that starts like a formula, and one set for semicolons starts a cell after each.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", text)


def _csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue()
