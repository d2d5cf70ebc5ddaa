"""The types that a part has beyond its stated one and its bytes' signature: its names', and those of text formats."""

import base64
import json

import pytest

from partseal.content.rules import ContentRules
from partseal.model.part import Part
from tests.support.media import encoded, photo

DICOM, FHIR, JSON, UNSTATED = (
    "application/dicom",
    "application/fhir+json",
    "application/json",
    "application/octet-stream",
)
PATIENT = {"resourceType": "Patient", "name": [{"family": "Example"}]}
PNG = encoded(photo().resize((8, 8)))


def types(part, *declared):
    return {*ContentRules({}, declared=declared).facts(part).types}


@pytest.mark.parametrize(
    "url",
    [
        *(f"https://a.example/x/scan{end}" for end in (".dcm", ".DCM", ".dcm?sig=a.b/c", ".dcm#f=1.txt", ".dcm;v=1")),
        *(f"https://a.example/x/scan{end}" for end in ("%2Edcm", ".%64cm", "%252edcm", ".dcm/", ".dcm%20", ".dicom")),
        *("s3://bucket/scan.dcm", "scan.dcm", " file:///C:\\x\\scan.dcm. ", "http://[bad/scan.dcm"),
    ],
)
def test_a_urls_name_counts_as_a_sniffed_type_does(url):
    assert types(Part("url", url)) == {"text/uri-list", DICOM}
    assert types(Part("url", url, "image/png")) == {"image/png", DICOM}
    assert types(Part("url", url, UNSTATED)) == {DICOM}


@pytest.mark.parametrize(
    "part", [Part("text", "x"), Part("data", {}), Part("raw", PNG), Part("url", "https://a.example")]
)
def test_a_file_name_counts_on_every_kind_of_part(part):
    assert types(part._replace(filename="C:\\Scans\\1.Dcm")) == types(part) | {DICOM}


@pytest.mark.parametrize("end", ["get?file=scan%2Edcm&x=1", "scan.dcm.bak", "scan.dcm.txt"])
def test_a_suffix_elsewhere_counts_if_its_type_is_declared(end):
    assert DICOM in types(Part("url", f"https://a.example/{end}"), DICOM)
    assert types(Part("url", f"https://a.example/{end}"), "text/*") == {"text/uri-list"}


@pytest.mark.parametrize(
    "url",
    [
        *(f"https://a.example/{end}" for end in ("page.html", "notes.txt", "wiki/Node.js", "a.json", "?site=b.com.au")),
        *("https://example.zip", "https://example.mov/", "https://a.example/v.dcm/about", "mailto:a@b.com.au"),
    ],
)
def test_an_ordinary_link_gets_no_type_that_could_be_undeclared(url):
    assert types(Part("url", url), "text/*", "audio/*", DICOM) == {"text/uri-list"}


def test_a_name_of_a_text_counts_where_it_has_a_declaration_of_its_own():
    part = Part("text", "a,b", filename="export.csv")
    assert types(part, "text/plain") == types(part, "text/*") == {"text/plain"}
    assert types(part, "text/*", "text/csv") == {"text/plain", "text/csv"}


def test_a_containers_name_does_not_make_sound_a_video():
    assert types(Part("url", "https://a.example/a.webm", "audio/webm"), "video/*") == {"audio/webm"}


def test_a_name_does_not_vouch_for_unknown_bytes():
    part = Part("raw", bytes(range(256)), filename="a.png")
    assert types(part, "image/png") == {UNSTATED}
    assert types(part, "image/png", UNSTATED) == {UNSTATED, "image/png"}


@pytest.mark.parametrize(
    "part",
    [
        Part("data", PATIENT),
        Part("data", {"results": [json.dumps(PATIENT, indent=1)]}, JSON),
        Part("data", {"file": base64.b64encode(json.dumps(PATIENT).encode()).decode()}),
        Part("text", f"Here it is: {json.dumps(PATIENT)}"),
        Part("text", "", metadata={"record": PATIENT}),
        Part("raw", json.dumps(PATIENT).encode()),
        Part("raw", json.dumps(PATIENT).encode("utf-16"), JSON),
        Part("raw", json.dumps(PATIENT).encode("utf-16-le"), JSON),
        Part("raw", rb'{"resource\u0054ype" : "Patient"}', "application/ld+json"),
    ],
)
def test_a_general_type_does_not_hide_a_declared_format(part):
    assert types(part, FHIR) == types(part) | {FHIR} != types(part)


def test_other_json_is_not_taken_for_it():
    assert types(Part("data", {"resourceType": "AWS::S3::Bucket"}), FHIR) == {JSON}


def test_json_and_xml_with_no_type_fall_under_their_own_declarations():
    declared = JSON, "application/xml", "application/fhir+xml"
    assert types(Part("raw", b' {"a": 1}'), *declared) == {"text/plain", JSON}
    assert types(Part("data", {"a": 1}, "text/plain"), *declared) == {"text/plain", JSON}
    assert types(Part("raw", b'<Patient xmlns="http://hl7.org/fhir"/>'), *declared) == {"text/plain", *declared[1:]}
    assert types(Part("raw", b"[sic] a note"), *declared) == {"text/plain"}
