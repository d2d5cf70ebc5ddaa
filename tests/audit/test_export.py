import csv
import io
import json

import jsonschema
import pytest
from fhir.resources.R4B.auditevent import AuditEvent
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from partseal.audit.entry import Entry
from partseal.audit.export import OCSF_VERSION, export
from partseal.audit.query import Filter, Logs
from tests.support.audit import NODES, SECOND, Hospital, decision, source_at

ODD = ["<script>alert(1)</script>", "=1+1", " @SUM(A1)", "a;-2+3", '",=1', "a\r\nb\x1b[2J\u202e\u2028", "名前", " "]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    sources = [source_at(folder / node, node) for node in NODES]
    hospital = Hospital(sources, 1_790_000_000 * SECOND)
    for text in ODD:
        hospital.add("billing", decision(text, purpose=text, task_id=text, detail={"reason": text}))
    hospital.break_glass(hospital.admit("MRN-1", "m1"), "unconscious")
    hospital.refuse("node.caches", "radiologist")
    hospital.transcribe(receipt=True)
    hospital.summarise()
    hospital.add("intake", decision("unlinked", context="a b", derives_from=("1" * 22, "2" * 22)))
    shadowed = decision("shadowed", rules=("node.caches",), shadow=True)
    hospital.deliver("intake", decision("shadowed"), hospital.add("intake", shadowed))
    hospital.add("intake", Entry("delivery", "allow", "lost", detail={"outcome": "unreachable", "status": 0}))
    hospital.add("intake", Entry("authentication", "deny", rules=("token.invalid",), detail={"count": 900}))
    hospital.add("intake", Entry("something-new", "allow"))
    hospital.write()
    with Logs(sources) as logs:
        yield logs


@pytest.fixture(scope="module")
def records(logs):
    return list(logs.oldest(Filter()))


def objects(logs, records, form):
    text = "".join(export(logs, records, form))
    assert text.isascii() and "MRN-1" not in text
    return [json.loads(line) for line in text.splitlines()]


def test_every_json_line_has_a_message_id_and_a_decision(logs, records):
    lines = objects(logs, records, "jsonl")
    assert [line["message_id"] for line in lines[: len(ODD)]] == ODD
    assert (lines[-1]["message_id"], lines[-1]["decision"]) == (None, "allow")
    assert lines[0]["time"].startswith("2026-09-21T14:13:20.") and lines[0]["time"].endswith("Z")


def test_every_format_has_an_entrys_contexts_and_sources(logs, records):
    chosen, sources = [each for each in records if each.fields.get("message_id") == "unlinked"], ["1" * 22, "2" * 22]
    [row] = csv.DictReader(export(logs, chosen, "csv"))
    assert (row["context"], row["derives_from"].split()) == ("a b", sources)
    for fields in (objects(logs, chosen, "jsonl")[0], objects(logs, chosen, "ocsf")[0]["unmapped"]):
        assert (fields["context"], fields["derives_from"]) == ("a b", sources)
    named = [entity["what"] for entity in objects(logs, chosen, "fhir")[0]["entity"] if "what" in entity]
    assert named[1:3] == [{"identifier": {"system": "urn:partseal:context", "value": each}} for each in "ab"]
    assert named[3:] == [{"reference": f"AuditEvent/{each}"} for each in sources]


def test_no_csv_cell_can_be_taken_for_a_formula(logs, records):
    text = "".join(export(logs, records, "csv"))
    rows = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))
    assert [row["message_id"] for row in rows[:5]] == [ODD[0], "'=1+1", "' @SUM(A1)", "a;'-2+3", '",=1']
    assert rows[5]["message_id"] == r"a\r\nb\x1b[2J\u202e\u2028" and len(rows) == len(records)
    assert rows[len(ODD) + 2]["parts"] == "text: read; medical-imaging: sealed; financial-text: sealed"
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.strip().startswith(("=", "+", "-", "@"))]


def test_ocsf_events_fit_the_schema_and_say_what_happened(logs, records):
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=OCSF_VERSION))
    validator = jsonschema.Draft202012Validator(schema.get_class_schema("api_activity", profiles=["security_control"]))
    events = objects(logs, records, "ocsf")
    assert [error.message for event in events for error in validator.iter_errors(event)] == []
    assert not validator.is_valid(events[0] | {"status_id": 7})
    assert [event["api"]["request"]["uid"] for event in events[:7]] == ODD[:7]
    shadowed, _, lost, flood = events[-5:-1]
    assert (shadowed["action_id"], shadowed["status_id"], lost["status_id"]) == (3, 1, 2)
    assert (flood["action_id"], flood["count"], flood["status_detail"]) == (2, 900, "token.invalid")


def test_fhir_events_fit_the_model_and_use_its_codes(logs, records):
    events = objects(logs, records, "fhir")
    assert [AuditEvent.model_validate(event).id for event in events] == [record.fields["id"] for record in records]
    # The model does not check codes.
    assert {
        (event["subtype"][0]["code"], event["type"]["code"], event["action"], event.get("outcome")) for event in events
    } == {
        *((event, "transmit", "E", outcome) for event in ("decision", "delivery") for outcome in "04"),
        *((event, "110100", "E", "0") for event in ("permit", "receipt", "something-new")),
        ("decision", "transmit", "E", None),  # no delivery is on record
        ("emergency", "110113", "R", "0"),
        ("release", "110113", "E", "0"),
        ("authentication", "110114", "E", "4"),
    }
    assert [event["entity"][0]["what"]["identifier"]["value"] for event in events[:2]] == ODD[:2]
