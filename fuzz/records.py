"""Filtering tables, JSON, FHIR, CDA and HL7 as text. Nothing fails but by a refusal, and JSON stays JSON."""

from contextlib import suppress

import orjson

from partseal.content.rules import DETECTORS, ContentRules, FilterRule
from partseal.model.errors import Refused
from partseal.model.part import Part

WORDS = [
    b"ssn",
    b"536904399",
    b"536-90-4399",
    b"a@b.org",
    b"\\n",
    b"\\u0035",
    b'"',
    b"|",
    b"^",
    b"\t",
    b"=\r\n",
    b"1e8",
]
_RULES = ContentRules({"all": FilterRule(detectors=tuple(name for name in DETECTORS if name != "phi"))})


def seeds():
    return [
        b'name,ssn\r\n"Ada, L",536904399\r\n',
        b"| name | phone |\n| --- | --- |\n| Ada | 4155550142 |\n",
        b'{"identifier": [{"system": "http://hl7.org/fhir/sid/us-ssn", "value": "536904399"}], "ssn": 536904399}',
        b'[["ssn"], [536904399], "Regards\\nada@example.org", 4111111111111111]',
        b'<id root="2.16.840.1.113883.4.1" extension="536904399"/>',
        b"MSH|^~\\&|A\rPID" + b"|" * 19 + b"536904399\r",
    ]


def check(data):
    text = data.decode(errors="replace")
    with suppress(Refused):
        filtered = _RULES.filter(Part("text", text, "application/json"), ("all",)).part.content
        assert _is_json(filtered) or not _is_json(text)


def _is_json(text):
    """A text with a number that no double can hold is filtered as plain text."""
    with suppress(ValueError):
        return isinstance(orjson.loads(text), dict | list)
    return False
