"""A FHIR resource is still valid after a filter, by an outside library's models."""

import json
from datetime import UTC, datetime

import pytest
from fhir.resources.bundle import Bundle

from partseal.content.rules import ContentRules, FilterRule
from partseal.model.part import Part
from tests.support.phi import phi_model  # noqa: F401

PATIENT = {
    "resourceType": "Patient",
    "id": "pat-7",
    "meta": {"versionId": "3", "lastUpdated": "2021-03-04T10:11:12.345+01:00"},
    "text": {"status": "generated", "div": '<div xmlns="http://www.w3.org/1999/xhtml"><p>Mary Johnson</p></div>'},
    "identifier": [{"system": "https://mercy.example.org/mrn", "value": "1974-11", "period": {"start": "2001-05-06"}}],
    "name": [{"family": "Johnson", "given": ["Mary"]}],
    "birthDate": "1974-12-25",
    "_birthDate": {"extension": [{"url": "http://example.org/born", "valueDateTime": "1974-12-25T14:35:45-05:00"}]},
    "deceasedDateTime": "2022-02-14",
}
RESOURCES = [
    PATIENT,
    {"resourceType": "Patient", "id": "536-90-4399", "birthDate": "1921-07-08"},
    {
        "resourceType": "Condition",
        "clinicalStatus": {"text": "active"},
        "subject": {"reference": "Patient/pat-7"},
        "onsetAge": {"value": 93, "unit": "a"},
        "recordedDate": "2020-08",
    },
    {"resourceType": "Location", "position": {"latitude": 42.256501, "longitude": -83.69471}},
]
ENTRIES = [{"fullUrl": f"https://mercy.example.org/fhir/x/{at}", "resource": each} for at, each in enumerate(RESOURCES)]
BUNDLE = {"resourceType": "Bundle", "type": "collection", "entry": ENTRIES}


@pytest.fixture(scope="module")
def rules(phi_model):  # noqa: F811
    return ContentRules({"f": FilterRule(detectors=("phi", "us-ssn"))})


@pytest.mark.parametrize("kind", ["data", "text", "raw"])
def test_a_redacted_bundle_is_valid_and_a_second_node_leaves_it_alone(rules, kind):
    content = {"data": BUNDLE, "text": json.dumps(BUNDLE), "raw": json.dumps(BUNDLE, indent=2).encode()}[kind]
    part = rules.filter(Part(kind, content, "application/fhir+json"), ("f",)).part
    bundle = part.content if kind == "data" else json.loads(part.content)
    Bundle.model_validate(bundle)
    patient, oldest, condition, _ = (each["resource"] for each in bundle["entry"])
    assert (patient["birthDate"], patient["identifier"][0]["value"]) == ("1974", "[REDACTED]")
    assert (oldest["birthDate"], condition["onsetAge"]["value"]) == (str(datetime.now(UTC).year - 90), 90)
    for secret in ("12-25", "03-04", "05-06", "02-14", "2020-08", "Johnson", "pat-7", "4399", "/x/", "42.2", "83.6"):
        assert secret not in json.dumps(bundle)
    assert rules.filter(part, ("f",)) == (part, False, 0)


def test_outside_fhir_a_date_goes_whole(rules):
    assert rules.filter(Part("data", {"birthDate": "1974-12-25"}), ("f",)).part.content == {"birthDate": "[REDACTED]"}
