"""What a record's own names say that a value is: keys in JSON and FHIR, columns, XML elements and HL7 v2's fields."""

import re
from functools import lru_cache
from itertools import islice
from typing import Literal

from partseal.content.fields import Field, names_of, spaced
from partseal.content.phi.spans import Kind

Meaning = Kind | Literal["person", "birth", "code"]
"""`person` may hold a name or other words, `birth` a date or a year, and `code` a number that is nobody's."""

_WHO = (
    "patient|pt|member|subscriber|insured|guarantor|beneficiary|client|customer|resident|person|contact|kin|nok|mother|father"
    "|spouse|parent|guardian|child|physician|doctor|provider|practitioner|attending|surgeon|nurse|clinician|pcp|gp|employee"
    "|caregiver|performer|requester|recorder|asserter|subject|individual|participant|actor"
)
_NUMBER = "(?:id|ids|identifier|number|num|nbr|no)"
_BY_KEY: dict[Meaning, str] = {
    "ssn": r"(?:.* )?(?:ssn|social security(?: \w+)?)",
    "email": r"(?:.* )?e ?mail(?: address)?",
    "ip": r"(?:.* )?ip(?: v ?[46])?(?: addr(?:ess)?)?",
    "phone": rf"(?:.* )?(?:(?:tele|cell)?phone|tel|telecom|mobile|fax|pager)(?: {_NUMBER}| home| work)?",
    "name": r"(?:.* )?(?:[fl]name|middle initial|initials|(?:first|last|middle|given|family|full|maiden|preferred|legal"
    rf"|nick|sur|fore|{_WHO})(?: s)? ?names?)",
    "birth": r"(?:.* )?(?:dob|yob|birth ?(?:date|day|time|year)|(?:date|year) of birth|born)",
    "date": r"(?:.* )?(?:date|date ?time|dod|dos|admitted|discharged)|date of .*|effective time",
    "age": r"(?:.* )?age(?: (?:in )?(?:years|yrs)| at .*)?",
    "place": r"lat|lon|lng|(?:.* )?(?:addr(?:ess)?(?: line)?|street(?: name)?|city|town|county|zip(?: ?code)?|latitude"
    r"|longitude|post(?:al)? ?code|birth ?place|place of birth|(?:hospital|facility|clinic|employer)(?: name)?)",
    "id": r"identifier|(?:.* )?(?:(?:mrn|npi|dea|vin|udi|imei|csn|mbi|passport|accession|licen[sc]e plate"
    rf"|medical record)(?: {_NUMBER})?|(?:{_WHO}|account|acct|policy|insurance|plan|group|claim|chart|record|encounter"
    r"|visit|admission|hadm|serial|device|licen[sc]e|certificate|specimen|nhs|medicare|medicaid|hospital|national|case)"
    rf" ?{_NUMBER})",
    "person": rf"(?:.* )?(?:{_WHO}|author|(?:signed|ordered|referred|seen) by)|first|last|given|family",
    "code": r"(?:.* )?(?:code|system|version|model|unit|tokens|count|size|length|bytes|ms|seed|total|amount|price|cost"
    r"|schema|xmlns(?: \w+)?|profile|root|value (?:integer|decimal)|fingerprint|traceparent"
    r"|(?:trace|span|request|call|task|message|context|session|invocation|event|run|tool use|response) id)",
}
_KEYS = {meaning: re.compile(pattern) for meaning, pattern in _BY_KEY.items()}
_WITHIN: dict[tuple[str, str], Meaning] = {
    **{("name", key): "name" for key in ("given", "family", "text", "first", "last", "middle")},
    **{(parent, key): "place" for parent in ("address", "addr") for key in ("line", "text", "district")},
    **{(parent, "display"): "person" for parent in _WHO.split("|")},
    **{(parent, "display"): "place" for parent in ("organization", "managing organization", "service provider")},
    **{(parent, "name"): "name" for parent in _WHO.split("|")},
}
_HL7_FIELDS: dict[Meaning, str] = {
    "name": "PID-5 PID-6 PID-9 NK1-2 NK1-30 GT1-3 GT1-4 IN1-16 MRG-7",
    "person": "PV1-7 PV1-8 PV1-9 PV1-17 PV1-52 PD1-4 ORC-10 ORC-11 ORC-12 OBR-16 OBR-28 OBX-16 EVN-5 TXA-9",
    "place": "PID-11 PID-12 PID-23 NK1-4 NK1-13 NK1-32 GT1-5 GT1-16 GT1-17 IN1-19 MSH-4 MSH-6 ORC-21 ORC-22",
    "phone": "PID-13 PID-14 NK1-5 NK1-6 NK1-31 GT1-6 GT1-7 GT1-18 ORC-14 OBR-17",
    "birth": "PID-7 NK1-16 GT1-8 IN1-18",
    "ssn": "PID-19 NK1-37 GT1-12 IN2-2",
    "id": "PID-2 PID-3 PID-4 PID-18 PID-20 PID-21 PV1-5 PV1-19 PV1-50 NK1-33 GT1-2 IN1-8 IN1-36 IN1-49 IN2-6 IN2-8"
    " MRG-1 ORC-2 ORC-3 OBR-2 OBR-3 SPM-2",
    "code": "MSH-10 OBX-3 OBR-4 DG1-3 AL1-3 RXA-5",
}
_HL7 = {name: meaning for meaning, names in _HL7_FIELDS.items() for name in names.split()}
_COMPONENTS = {"name": {1, 2, 3}, "place": {1, 2, 3, 5, 8, 9}, "phone": {1, 4, 6, 7, 8, 12}, "person": {1, 2, 3, 4}}
_OF_A_PERSON = {"birth", "ssn", "age", "id", "phone", "email"}
_MAX_SIBLINGS = 64
_PEOPLE = ("Patient", "Person", "RelatedPerson", "Practitioner")


def meaning_of(field: str) -> Meaning | None:
    if not isinstance(field, Field):
        return _of_key(field) if field else None
    if hl7 := re.fullmatch(r"([A-Z0-9]{3}-\d+)(?:\.(\d+))?", field.path[-1]):
        meaning, component = _HL7.get(hl7[1]), int(hl7[2] or 1)
        if meaning == "id" and component == 4:  # the facility that gave out the number
            return "place"
        if component not in _COMPONENTS.get(meaning or "", {1}):
            return None
        return ("id" if component == 1 else "name") if meaning == "person" else meaning
    key, record = spaced(field.path[-1]), field.record
    parent = spaced(field.path[-2]) if len(field.path) > 1 else ""
    if within := _WITHIN.get((parent, key)):
        return within
    if key == "name":
        if record.get("resourceType") in ("Organization", "Location"):
            return "place"
        beside = {_of_key(each) for each in islice(record, _MAX_SIBLINGS)}
        return "name" if beside & _OF_A_PERSON or {"sex", "gender", "diagnosis"} & record.keys() else "person"
    if key == "id" and (record.get("resourceType") in _PEOPLE or "extension" in record or _of_key(parent) == "person"):
        return "id"
    if (key == "url" and parent == "extension") or (
        key == "value" and ("unit" in record and "age" not in parent.split())
    ):
        return "code"
    found = (_of_key(name) for name in names_of(field))
    own = _of_key(field.path[-1])
    return own or next((each for each in found if each not in (None, "code")), None)


def names_beside(field: str) -> list[str]:
    """Return the names that the same object holds."""
    if not isinstance(field, Field) or len(field.record) > _MAX_SIBLINGS:
        return []
    beside = ((Field(key, (*field.path[:-1], key), field.record), value) for key, value in field.record.items())
    return [
        value
        for key, value in beside
        if isinstance(value, str) and len(value) < 100 and key != field and meaning_of(key) == "name"
    ]


def is_id(field: str) -> bool:
    return not field or bool(re.search(rf"\b{_NUMBER}\Z", spaced(field)))


def is_header(name: str) -> bool:
    return spaced(name) == "name" or _of_key(name) not in (None, "code")


@lru_cache(maxsize=4096)
def _of_spaced(name: str) -> Meaning | None:
    return next((meaning for meaning, pattern in _KEYS.items() if pattern.fullmatch(name)), None)


def _of_key(name: str) -> Meaning | None:
    return _of_spaced(re.sub(r" ?\d{1,2}\Z", "", spaced(name.replace("#", " no"))))
