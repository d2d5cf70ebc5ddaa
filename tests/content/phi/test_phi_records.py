"""Records and streams. The names here are everyday words, so that only their fields can give them away."""

import base64
import json
import random
import re
from itertools import pairwise

import pytest

from partseal.content import phi
from partseal.content.fields import ProtocolId
from partseal.content.rules import ContentRules, FilterRule
from partseal.model.part import Part
from tests.support.phi import phi_model  # noqa: F401


@pytest.fixture(scope="module")
def rules(phi_model):  # noqa: F811
    return ContentRules({"text": FilterRule(detectors=("phi",))}, ["phi"])


def cleaned(rules, content):
    return rules.filter(Part("text" if isinstance(content, str) else "data", content), ("text",)).part.content


def both(marked):
    return re.sub("[⟦⟧]", "", marked), re.sub("⟦.*?⟧", "[REDACTED]", marked)


FHIR = """[{"resourceType": "Patient", "id": "⟦pat-7⟧", "gender": "male", "birthDate": "1974",
"identifier": [{"system": "urn:oid:1.2.36.146.595", "value": "⟦A12⟧"}],
"name": [{"use": "official", "family": "⟦Long⟧", "given": ["⟦Will⟧", "⟦J⟧"]}],
"telecom": [{"system": "phone", "value": "⟦555 0100⟧"}], "maritalStatus": {"text": "Married"},
"address": [{"line": ["⟦1 The Green⟧"], "city": "⟦Normal⟧", "state": "IL", "postalCode": "⟦61761⟧"}]},
{"resourceType": "Observation", "code": {"coding": [{"system": "http://snomed.info/sct", "code": "44054006"}]},
"subject": {"reference": "Patient/⟦pat-7⟧", "display": "⟦Will Long⟧"},
"valueQuantity": {"value": 245123, "unit": "/uL"}},
{"name": "get_weather", "drug": {"name": "Lasix"}, "patient": "45yo with CHF",
"user": {"name": "⟦Sky⟧", "age": "⟦91⟧"}}]"""


def test_fhir_is_redacted_as_data_and_as_text(rules):
    given, expected = both(FHIR)
    expected = expected.replace('"id": "[REDACTED]', '"id": "REDACTED').replace("/[REDACTED]", "/REDACTED")
    assert cleaned(rules, given) == expected
    assert cleaned(rules, json.loads(given)) == json.loads(expected)


def test_a_fields_name_is_found_in_the_note_beside_it(rules):
    given, expected = both('{"last_name": "⟦Long⟧", "note": "⟦Long⟧ walked a long way"}')
    assert cleaned(rules, given) == expected
    assert cleaned(rules, json.loads(given)) == json.loads(expected)


def test_rows_take_their_meaning_from_the_first(rules):
    rows = [["name", "mrn", "dose"], ["Sky", 123, 500]]
    assert cleaned(rules, rows) == [rows[0], ["[REDACTED]", "[REDACTED]", 500]]


@pytest.mark.parametrize(
    "marked",
    [
        'name,age,city,state,platelets\r\n"⟦Long, Will⟧",⟦93⟧,⟦Normal⟧,,245123\r\n⟦Sky⟧,45,⟦Mobile⟧,,150001\r\n',
        "Found:\n\n| Patient ID | Last name | Dx |\n|---|---|---|\n| ⟦12⟧ | ⟦Long⟧ | gout |\n\nDone, thanks.",
        "PID|1||⟦A77⟧^^^⟦HOPE⟧^MR||⟦LONG⟧^⟦WILL⟧||⟦19741225⟧|M|||⟦1 THE GREEN⟧^^⟦NORMAL⟧^IL^⟦61761⟧"
        "\rOBX|1|NM|777-3||245123\r",
        '<patientRole><id extension="⟦A77⟧" root="2.16.840.1.113883.19.5"/>'
        "<name><given>⟦Will⟧</given></name></patientRole>",
    ],
    ids=["csv", "markdown", "hl7", "cda"],
)
def test_a_record_keeps_its_shape(rules, marked):
    given, expected = both(marked)
    assert cleaned(rules, given) == expected


def test_bytes_and_base64_spell_no_names(rules):
    noise = random.Random(1).randbytes(60_000)
    assert rules.facts(Part("raw", noise)).detected == ()
    text = (noise[:6000] + b"\0Seen by Dr. Okafor today\0").decode("latin-1")
    assert [text[start:end] for start, end, _ in phi.find(text)] == ["Dr. Okafor"]
    for encoded in (base64.b64encode(noise).decode(), base64.encodebytes(noise[:6000]).decode()):
        assert cleaned(rules, encoded) == encoded


def test_a_tools_definition_is_left_alone(rules):
    keys = ["name", "city", "patient_id", "birthDate", "lat", "lon", "max", "max_results"]
    properties = {key: {"type": "string", "title": key.title(), "description": f"The {key}"} for key in keys}
    tool = {"name": "find_patient", "inputSchema": {"type": "object", "properties": properties, "required": keys}}
    assert cleaned(rules, tool) == tool


def test_it_labels_a_part(rules):
    assert rules.facts(Part("data", {"family": "x", "note": "Seen by Dr. Okafor"})).detected == ("phi",)
    assert rules.facts(Part("text", "What is the dose of aspirin?")).detected == ()


def test_a_protocols_ids_pass_unless_they_say_what_they_are(rules):
    ordinary = [
        "task-20240131-0001",
        "msg-1234567",
        "1735689600123",
        "2025-06-18",
        "john",
        "https://example.org/ext/v1",
    ]
    assert rules.scrub([*map(ProtocolId, ordinary)], ("text",)).value == ordinary
    for each in ("mrn-1234567", "536-90-4399", "ada@example.org", "care of Mary Johnson"):
        assert rules.scrub([ProtocolId(each)], ("text",)).value != [each]


STREAMED = (
    "The wound is clean and the dressing was changed without any trouble at all. ⟦Mary Johnson⟧ was seen by ⟦Prof."
    " Okafor⟧ at ⟦Mercy General Hospital⟧ on ⟦Sept. 3, 2021⟧, and the long talk about her diet and her tablets"
    " and her sleep went on for a very long time without one pause,"
    " until ⟦Venkataraman⟧ came in. Wells score 3. MRN ⟦1234567⟧"
)


@pytest.mark.parametrize("size", [1, 3, 7, 50])
def test_a_stream_is_redacted_as_if_it_came_whole(rules, size):
    given, expected = both(STREAMED)
    run, pieces = rules.text_run(), []
    for start, end in pairwise(range(0, len(given) + 2 * size, size)):
        run.feed(given[start:end])
        run.ended = start >= len(given)
        pieces.append(run.take(run.settled(("text",)), ("text",)).text)
    assert "".join(pieces) == expected
    assert "".join(pieces[:-1]).startswith("The wound is clean")


def test_a_streamed_table_keeps_its_header_in_mind(rules):
    run, pieces = rules.text_run(), []
    for row in ["last name,dose\n", *["Long,5\n"] * 100, ""]:
        run.feed(row)
        run.ended = not row
        pieces.append(run.take(run.settled(("text",)), ("text",)).text)
    assert "".join(pieces) == "last name,dose\n" + "[REDACTED],5\n" * 100
