"""Redaction that understands structure: all of a field goes, nothing else does, and the file stays valid."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.content.rules import ContentRules, FilterRule
from partseal.model.errors import TooLarge
from partseal.model.part import Part

RULES = ContentRules({"f": FilterRule(detectors=("us-ssn", "email", "phone", "credit-card"))})
GONE = "[REDACTED]"
FHIR, OID = "http://hl7.org/fhir/sid/us-ssn", "2.16.840.1.113883.4.1"


def filtered(part):
    result = RULES.filter(part, ("f",))
    assert not result.blocked
    return result.part.content


def as_text_and_as_a_file(text):
    said = filtered(Part("text", text))
    assert filtered(Part("raw", text.encode(), "text/plain")).decode() == said
    assert filtered(Part("text", said)) == said
    return said


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", ["ssn", "Social Security Number", "Patient_SSN", "SSN 2"])
def test_a_whole_column_goes_and_its_neighbours_stay(delimiter, end, header):
    def table(numbers):
        rows = [[f"Lovelace{delimiter} Ada\nthe first", each, f"70000000{at}"] for at, each in enumerate(numbers)]
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL if end == "\r" else 0).writerows(
            [["name", header, "order"], *rows]
        )
        return "\ufeffExport of today\n\n" + out.getvalue()

    assert as_text_and_as_a_file(table(["536904399", "", "536904398", "536904397"])) == table([GONE, "", GONE, GONE])


@pytest.mark.parametrize(
    "text",
    [
        "ssn\n{0}\n{1}\n",
        "order,ssn\n700000001,{0}\n700000002,{1}\n\nssn,name,order\n{0},no ssn,700000003\n",
        "Hello, my SSN is\n{0}, thanks",
        "| name | SSN |\n| --- | --- |\n| ada | {0} |\n| bob | {1} |\n\nOrder 700000001.",
        f'<id extension="{{0}}" root="{OID}"/><id root="{OID}" extension="{{1}}"/>',
        f'<id root="{OID}0" extension="700000001"/><id root="{OID}" extension="{{0}}"/>',
        f'<identifier>\n{" " * 30}<system value="{FHIR}"/>\n{" " * 30}<value value="{{0}}"/></identifier>',
        "MSH|^~\\&|A\rPID|1||700000001^^^H^MR~{0}^^^USA^SS" + "|" * 15 + "700000002|{1}|700000003\rOBX|700000004",
        "MSH|^~\\&|A\nGT1" + "|" * 12 + "{0}",
    ],
)
def test_a_record_says_what_its_numbers_are(text):
    assert as_text_and_as_a_file(text.format(536904399, 536904398)) == text.format(GONE, GONE)


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"identifier": [{"value": n, "system": FHIR}, {"system": "urn:mrn", "value": "700000001"}]},
        lambda n: {"value": n, "system": f"urn:oid:{OID}"},
        lambda n: {"type": {"coding": [{"code": "SS"}]}, "value": n},
        lambda n: {"ssn": {"issued": 1990, "value": n, "order": 700000001}},
        lambda n: [["order", "ssn"], [700000001, n], [700000002, n, 700000003]],
    ],
)
@pytest.mark.parametrize("number", ["536904399", 536904399])
def test_json_names_a_number_as_data_and_as_text(record, number):
    assert filtered(Part("data", record(number))) == record(GONE)
    for indent in (None, 8):
        written = json.dumps(record(number), indent=indent)
        assert as_text_and_as_a_file(written) == json.dumps(record(GONE), indent=indent)


def test_a_phone_number_is_named_in_the_same_ways():
    assert filtered(Part("data", {"value": "4155550142", "system": "phone"}))["value"] == GONE
    assert as_text_and_as_a_file("id,phone\n1,4155550142\n2,4155550143") == f"id,phone\n1,{GONE}\n2,{GONE}"


@given(
    st.text('\n\t\r\b\f"\\ é😀', min_size=1, max_size=3).map(lambda text: text.replace("\b", "\n")),
    st.sampled_from(["ada@example.org", "536-90-4399", "4111 1111 1111 1111"]),
    st.booleans(),
)
def test_a_json_file_stays_valid_and_loses_only_the_match(before, secret, ascii_only):
    def written(text, number):
        return json.dumps({"note": f"Regards {before} \n{text}\n", "n": [1.50, number, True]}, ensure_ascii=ascii_only)

    assert as_text_and_as_a_file(written(secret, -4111111111111111.0)) == written(GONE, GONE)


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999", "1" + "0" * 400], ids=["nan", "inf", "big", "long"])
def test_json_with_a_number_that_no_double_holds_stays_as_valid_as_it_was(number):
    said = as_text_and_as_a_file(f'{{"ssn": 536904399, "weight": {number}}}')
    assert said == f'{{"ssn": "{GONE}", "weight": {number}}}'


def test_json_lines_stay_valid_and_a_pattern_does_not_eat_the_punctuation():
    assert as_text_and_as_a_file('{"a":4111111111111111}\n{"b":1}\n') == f'{{"a":"{GONE}"}}\n{{"b":1}}\n'
    rules = ContentRules({"f": FilterRule(patterns=("begin.*end",))})
    said = rules.filter(Part("text", '["a begin", 5, "end z"]'), ("f",)).part.content
    assert json.loads(said) == [f"a {GONE}", GONE, f"{GONE} z"]


@pytest.mark.parametrize(
    ("before", "match", "after"),
    [
        ("SSN ", "536-904399", "."),
        ("SSN: ", "53690-4399", "."),
        ("SSN\t", "536\t90\t4399", ""),
        ("SSN ", "536-90-4399", " mg"),
        ("his number is ", "536 90 4399", ", thanks"),
        ("labs: ", "536-90-4399", ""),
        ('<text d="M1 2">', "536-90-4399", "</text>"),
        ("call ", "(415)5550142", "."),
        ("call ", "1 (415) 5550142", "."),
        ("to ", "maeve.o'rourke@example.org", "."),
        ("to '", "maeve.o\u2019rourke@example.org", "'"),
        ("b'", "ada@example.org", "'"),
        ("number ", "536-9=\r\n0-4399", " here"),
        ("write to ", "ada@exam=\nple.org", ""),
    ],
)
def test_it_is_redacted_whole(before, match, after):
    assert as_text_and_as_a_file(before + match + after) == before + GONE + after


@pytest.mark.parametrize(
    "text",
    [
        "dose 100-25-1000 mg",
        "metformin 100-25-1000mg",
        "labs 140 98 4000",
        "a\tb\tc\n101\t45\t2024",
        '<path d="M100 25 1000 c100-25-1000 3z"/>',
        "<polyline points='" + "1,2 " * 40 + "100 25 1000'/>",
        "Boston, MA 02115-4399",
        "We never ask for an SSN, whatever you may be told\nOrder\n700000001",
    ],
)
def test_clinical_and_other_data_is_unchanged(text):
    assert as_text_and_as_a_file(text) == text


def test_a_cell_too_long_to_read_refuses_its_table_and_hides_no_later_one():
    long = "x " * 70_000
    with pytest.raises(TooLarge, match="a table's cell"):
        filtered(Part("text", f"note,ssn\n{long},536904399\nshort note of some length here,536904398\n"))
    table = "phone " + long + "\nssn,name\n{},a long enough name to end the words\n{},bob\n"
    assert filtered(Part("text", table.format(536904399, 536904398))) == table.format(GONE, GONE)


def test_a_key_keeps_its_own_name_beside_a_general_one():
    record = {"value": 700000001, "value_ssn": 536904399}
    assert filtered(Part("data", record)) == {**record, "value_ssn": GONE}
