"""Remove identifiers from text and JSON with the `phi` detector, and from FHIR also by what each element is."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from partseal.content import fhir, json_text, phi
from partseal.content.matching import REDACTED
from partseal.content.rules import DETECTORS, ContentRules, FilterRule
from partseal.content.sniffing import is_textual
from partseal.content.text_formats import TextFormats
from partseal.model.errors import Denied
from partseal.transformers.deidentify_key import Key

# These keep names in fields that say nothing to a reader of prose.
_UNREAD = TextFormats(
    f"application/{each}" for each in ("fhir+json", "fhir+xml", "cda+xml", "hl7v2+xml", "dicom+json", "dicom+xml")
)
_HL7 = re.compile(r"(?:\A|[\r\n\x0b\"]|\\[rn])\s*(?:MSH|PID)\|")
_MASKED = {"extension": [{"url": "http://hl7.org/fhir/StructureDefinition/data-absent-reason", "valueCode": "masked"}]}
_NAMES = re.compile(r"name|\w*(HumanName|[iI]dentifier)")
_IDENTIFIES = re.compile(rf"{_NAMES.pattern}|\w*([aA]ddress|ContactPoint)|telecom|photo|udiCarrier")
_IDENTIFYING_TEXT = re.compile(
    r"alias|authorString|(serial|lot)Number|distinctIdentifier|subscriberId|dependent|preAuthRef|ifNoneExist|address"
)
_WHO_OR_WHERE = re.compile("Patient|Practitioner|(Related)?Person|Organization|Location|HealthcareService|Endpoint")
_DROPPED = re.compile(r"_\w+|position|signature|hash|\w*Base64Binary")
_STANDARD = re.compile(
    r"https?://([\w.]+\.)?(hl7\.org|loinc\.org|snomed\.info|unitsofmeasure\.org|nlm\.nih\.gov|ama-assn\.org|nema\.org"
    r"|cms\.gov|whocc\.no)(/\S*)?|urn:(ietf:\S+|iso:\S+|oid:2\.16\.840\.1\.113883\.6\.[\d.]+)"
)
_CODED = re.compile(r"resourceType|\w*[sS]tatus|use|gender|type|intent|method|mode|priority|language|contentType")
_CODE = re.compile(r"[A-Za-z][A-Za-z/+-]*")
_ADDRESS = re.compile(r"(?P<base>https?://\S+/)?(?P<type>[A-Z][A-Za-z]+)/(?P<id>[\w.-]+)(/_history/[\w.-]+)?")


def deidentify(text: str, key: Key) -> str:
    documents = json_text.documents(text)
    if not documents:
        return str(_Prose(()).cleaned(text))
    # Each number keeps its spelling: in FHIR, 1.50 says more than 1.5.
    pieces = [text] if len(documents) == 1 else [line for line in text.split("\n") if line.strip()]
    values = [json.loads(each, parse_float=_Decimal, parse_constant=_Decimal) for each in pieces]
    records = _Records(key, _Prose(tuple({word for each in values for word in _known_names(each)})))
    return "\n".join(orjson.dumps(records.anywhere(each), _Decimal.written).decode() for each in values)


class _Decimal(float):
    text: str

    def __new__(cls, text: str) -> "_Decimal":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def written(self) -> orjson.Fragment:
        return orjson.Fragment(self.text)


class _Prose:
    def __init__(self, known: tuple[str, ...]) -> None:
        self._rules = ContentRules({"": FilterRule(known, detectors=(*{*DETECTORS, phi.NAME},))})

    def cleaned(self, value: Any) -> Any:
        for text in _strings(value):
            if _UNREAD.within(text) or _HL7.search(text):
                raise Denied("transform.cannot-clean", "of health records, only DICOM files and FHIR as JSON are read")
        cleaned, _, files = self._rules.scrub(value, ("",))
        if not all(map(is_textual, files)):
            raise Denied("transform.cannot-clean", "the text has a file encoded in it")
        return cleaned


class _Records:
    def __init__(self, key: Key, prose: _Prose) -> None:
        self._key, self._prose = key, prose

    def anywhere(self, value: Any, name: str = "") -> Any:
        """Clean any JSON, in which FHIR resources may stand at any depth."""
        if isinstance(value, dict) and isinstance(value.get("resourceType"), str):
            return self._element("", value, {}, value["resourceType"])
        if not _has(value, "resourceType"):
            if _has(value, "vr"):
                raise Denied("transform.cannot-clean", "DICOM is read as a file, and not as JSON")
            return next(iter(self._prose.cleaned({name: value}).values()))
        if isinstance(value, list):
            return [self.anywhere(each, name) for each in value]
        return {self._prose.cleaned(key): self.anywhere(each, key) for key, each in value.items()}

    def _element(self, name: str, value: Any, parent: dict[str, Any], resource: str) -> Any:
        if isinstance(value, list):
            return [self._element(name, each, parent, resource) for each in value]
        if isinstance(value, str):
            return self._string(name, value, parent, resource)
        if not isinstance(value, dict):
            return value
        if _IDENTIFIES.fullmatch(name) and not value.keys() & {"coding", "reference"}:
            return _MASKED
        if name.endswith("Age") and isinstance(value.get("value"), int | float) and value.get("code", "a") == "a":
            value = value | {"value": fhir.OLDEST, "comparator": ">="} if value["value"] >= fhir.OLDEST else value
        dropped = {key for key in value if _DROPPED.fullmatch(key)}
        if "origin" not in value:  # Samples, as of an ECG, have an origin. Other data is an attached file.
            dropped |= {"data", *(("url", "title") if "contentType" in value else ())}
        resource = str(value.get("resourceType", resource))
        kept = {key: self._element(key, each, value, resource) for key, each in value.items() if key not in dropped}
        # An extension must have a value.
        return kept | _MASKED if not kept or kept.keys() == {"url"} else kept

    def _string(self, name: str, text: str, parent: dict[str, Any], resource: str) -> str:
        if name in ("id", "valueId"):
            return str(self._key.uuid(text))
        if name in ("uid", "valueOid"):
            return "urn:oid:" * (name != "uid") + self._key.uid(text.removeprefix("urn:oid:"))
        if name in ("reference", "fullUrl", "valueUuid") or (
            name in ("url", "location") and parent.keys() & {"method", "relation", "etag", "lastModified"}
        ):
            return self._address(text)
        if name == "div":
            return f'<div xmlns="http://www.w3.org/1999/xhtml">{REDACTED}</div>'
        if _STANDARD.fullmatch(text) or (_CODED.fullmatch(name) and _CODE.fullmatch(text)):
            return text
        if name in ("code", "version", "unit") and _STANDARD.fullmatch(str(parent.get("system"))):
            return text
        if name == "data" or name == "versionId":
            return text if re.fullmatch(r"[\d ELU.e+-]*", text) else "0"
        if year := fhir.year_only(name, text):
            return year
        is_a_label = name == "display" and not parent.keys() & {"system", "code"}  # of what a reference points at
        if is_a_label or (name == "name" and _WHO_OR_WHERE.fullmatch(resource)) or _IDENTIFYING_TEXT.fullmatch(name):
            return REDACTED
        # The detector would take a drug's or a test's `name` for a person's.
        field = "" if name in ("name", "code", "url", "system") else name
        return str(next(iter(self._prose.cleaned({field: text}).values())))

    def _address(self, text: str) -> str:
        """References still lead to the resources that they led to."""
        if text == "#" or re.fullmatch("[A-Z][A-Za-z]+", text):
            return text
        if text.startswith("#"):
            return f"#{self._key.uuid(text[1:])}"
        if found := _ADDRESS.fullmatch(text):
            base = fhir.NOWHERE if found["base"] else ""
            return f"{base}{found['type']}/{self._key.uuid(found['id'])}"
        return self._key.uuid(text.removeprefix("urn:uuid:")).urn


def _known_names(value: Any, name: str = "") -> Iterator[str]:
    """Yield the names and numbers that a record states, so that they go from its notes too."""
    if isinstance(value, list):
        yield from (word for each in value for word in _known_names(each, name))
    elif isinstance(value, dict) and _NAMES.fullmatch(name):
        words = _strings([value.get(key) for key in ("family", "given", "value")])
        yield from (word for word in words if sum(map(str.isalnum, word)) > (4 if word.isdecimal() else 2))
    elif isinstance(value, dict):
        yield from (word for key, each in value.items() for word in _known_names(each, key))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        yield from (text for each in _members(value) for text in _strings(each))


def _has(value: Any, key: str) -> bool:
    if isinstance(value, dict) and isinstance(value.get(key), str):
        return True
    return isinstance(value, dict | list) and any(_has(each, key) for each in _members(value))


def _members(value: dict[str, Any] | list[Any]) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else value
