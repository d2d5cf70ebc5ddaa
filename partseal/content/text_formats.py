"""Formats that are text, such as FHIR. They are looked for only under a policy that declares them.

So sending one as `application/json`, as plain text or with no type does not hide it from its own declaration.
"""

import re
from collections.abc import Iterable

_MARKS = {
    "application/fhir+json": r'"resourceType"\s*:\s*"[A-Z][A-Za-z]+"',
    "application/fhir+xml": r"""xmlns[:\w]{0,32}\s*=\s*["']http://hl7\.org/fhir["']""",
    "application/dicom+json": r'"vr"\s*:\s*"[A-Z]{2}"',
    "application/dicom+xml": r"<(?:\w{1,32}:)?NativeDicomModel\b",
    "application/cda+xml": r"<(?:\w{1,32}:)?ClinicalDocument\b",
    "application/hl7v2+xml": r"urn:hl7-org:v2xml",
    "application/geo+json": r'"type"\s*:\s*"(?:Feature|FeatureCollection|(?:Multi)?(?:Point|LineString|Polygon))"',
    "application/ld+json": r'"@context"\s*:',
    "image/svg+xml": r"""xmlns[:\w]{0,32}\s*=\s*["']http://www\.w3\.org/2000/svg["']""",
}
RECOGNISED = frozenset(_MARKS)
_JSON_START = re.compile(r'[\s\ufeff]*(?:\{\s*["}]|\[\s*(?:[\[\]{"]|[-\d.]+\s*[,\]]))')
_XML_START = re.compile(r"[\s\ufeff]*<[?!A-Za-z]")


class TextFormats:
    def __init__(self, declared: Iterable[str]) -> None:
        self._declared = frozenset(declared)
        self._marks = {name: re.compile(_MARKS[name]) for name in self._declared & RECOGNISED}

    def __bool__(self) -> bool:
        """Whether there is anything for `within` to find."""
        return bool(self._marks)

    def within(self, text: str) -> set[str]:
        """Return the declared formats that stand anywhere in the text, since a record may be quoted or wrapped."""
        return {name for name, mark in self._marks.items() if mark.search(text)}

    def of_whole(self, text: str) -> set[str]:
        """Return JSON or XML, if it is declared and the text begins as one."""
        if _JSON_START.match(text):
            return {"application/json"} & self._declared
        return {"application/xml", "text/xml"} & self._declared if _XML_START.match(text) else set()
