import base64
import json
from io import BytesIO

import pydicom
import pytest
from fhir.resources.bundle import Bundle

from benchmarks.deidentify import KEY, SAMPLES
from partseal.model.errors import InputError
from partseal.transformers.deidentify_key import Key, load_key
from partseal.transformers.deidentify_text import deidentify
from tests.support import phi
from tests.support.media import encoded, photo
from tests.support.sealing import refused
from tests.transformers.test_agent import outputs, raw, send, started

phi_model, pytestmark = phi.phi_model, pytest.mark.usefixtures("phi_model")
NOTE = "Maria Alvarez (SSN 536-90-4399) was seen on 03/14/2024, and takes metoprolol 25 mg."
PATIENT = {
    "resourceType": "Patient",
    "id": "pat-7731",
    "meta": {"lastUpdated": "2024-03-14T09:30:00Z"},
    "text": {"status": "generated", "div": '<div xmlns="http://www.w3.org/1999/xhtml">Hope <b>Winter</b></div>'},
    "extension": [{"url": "http://hl7.org/fhir/StructureDefinition/birthPlace", "valueAddress": {"city": "Fenwick"}}],
    "identifier": [{"system": "urn:oid:1.2.36.1", "value": "A0048"}],
    "name": [{"family": "Winter", "given": ["Hope"]}],
    "telecom": [{"system": "phone", "value": "5550142"}],
    "gender": "female",
    "birthDate": "1921-07-09",
    "photo": [{"contentType": "image/png", "data": "RmVud2ljaw=="}],
}
OBSERVATION = {
    "resourceType": "Observation",
    "status": "final",
    "code": {"coding": [{"system": "http://snomed.info/sct", "code": "434912009", "display": "Blood glucose"}]},
    "subject": {"reference": "Patient/pat-7731", "display": "H. W."},
    "effectiveDateTime": "2024-03-14",
    "valueQuantity": {"value": 6.25, "unit": "mmol/L"},
    "note": [{"text": "winter fasted, see A0048"}],
}


def test_fhir_stays_valid_and_linked_without_its_identifiers():
    entries = [{"fullUrl": "https://mercy.example/Patient/pat-7731", "resource": PATIENT}, {"resource": OBSERVATION}]
    bundle = json.dumps({"resourceType": "Bundle", "type": "collection", "entry": entries}).replace("6.25", "6.50")
    text = deidentify(bundle, KEY)
    gone = ("pat-7731", "03-14", "hope", "winter", "fenwick", "a0048", "5550142", "1921", "rmvud2", "h. w.", "mercy")
    assert not [each for each in gone if each in text.lower()]
    patient, observation = (each.resource for each in Bundle.model_validate_json(text).entry)
    assert observation.subject.reference == f"Patient/{patient.id}" and patient.gender == "female"
    assert json.loads(text)["entry"][1]["resource"]["code"] == OBSERVATION["code"] and "6.50" in text


def test_json_lines_stay_json_lines():
    lines = deidentify(f'{{"ssn": 536904399, "dose": 1.50}}\n{json.dumps({"wrapped": [PATIENT]})}\n', KEY).split("\n")
    assert lines[0] == '{"ssn":"[REDACTED]","dose":1.50}' and "Winter" not in json.dumps(json.loads(lines[1]))


UNREAD = {
    "hl7": "MSH|^~\\&|LAB\rPID|1||0048||WINTER^HOPE",
    "cda": "<ClinicalDocument><given>Hope</given></ClinicalDocument>",
    "dicom-json": '{"00100010": {"vr": "PN", "Value": [{"Alphabetic": "Winter^Hope"}]}}',
    "quoted-fhir": json.dumps({"body": json.dumps(PATIENT)}),
    "picture": f"see {base64.b64encode(encoded(photo().resize((8, 8)))).decode()}",
}


@pytest.mark.parametrize("kind", UNREAD)
def test_a_record_that_would_be_read_only_as_prose_is_refused(kind):
    with refused("transform.cannot-clean"):
        deidentify(UNREAD[kind], KEY)


def test_the_key_is_made_once_and_a_bad_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    path = tmp_path / "partseal" / "uid.key"
    assert load_key(None) == load_key(str(path)) != load_key(str(tmp_path / "other"))
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("password")
    with pytest.raises(InputError, match="64 hex digits"):
        load_key(None)


def test_the_command_cleans_each_kind_of_part_and_keeps_its_type(tmp_path):
    scan = (SAMPLES / "test_files" / "MR_small.dcm").read_bytes()
    with started("deidentify", "--uid-key", str(tmp_path / "key")) as agent:
        (image,) = outputs(send(agent, "deidentify", raw(scan, "application/dicom")))
        (note,) = outputs(send(agent, "deidentify", raw(f"{NOTE} 37°".encode("latin1"), "text/csv; charset=latin1")))
        (record,) = outputs(send(agent, "deidentify", {"data": PATIENT, "mediaType": "application/fhir+json"}))
    old, new = pydicom.dcmread(BytesIO(scan)), pydicom.dcmread(BytesIO(base64.b64decode(image["raw"])))
    assert new.StudyInstanceUID == Key(load_key(str(tmp_path / "key"))).uid(old.StudyInstanceUID)
    assert [each["mediaType"] for each in (image, note, record)] == [
        *("application/dicom", "text/csv", "application/fhir+json")
    ]
    assert record["data"]["gender"] == "female" and "Winter" not in json.dumps(record)
    assert "metoprolol 25 mg. 37°" in note["text"]
    assert not [each for each in ("Alvarez", "536-90", "03/14") if each in note["text"]]
