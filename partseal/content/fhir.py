"""What can stand in for an identifier in FHIR, where most elements would not be valid as `[REDACTED]`."""

import re
from datetime import UTC, datetime

OLDEST = 90  # Safe Harbor's "90 or older"
NOWHERE = "https://removed.invalid/"

_DATE = re.compile(r"\d{4}(-[01]\d(-[0-3]\d(?P<time>T[\d:.Z+-]+)?)?)?")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_IDS = re.compile(r"id|valueId|versionId|reference")
_URLS = re.compile(r"url|system|endpoint|\w+(Url|Uri)")


def is_in(text: str) -> bool:
    return '"resourceType"' in text or 'xmlns="http://hl7.org/fhir"' in text


def year_only(element: str, value: str) -> str | None:
    """Return a date without its day and month, or None if the value is no date."""
    if not (date := _DATE.fullmatch(value)) or not (date[1] or element == "birthDate"):
        return None
    year = max(int(value[:4]), datetime.now(UTC).year - OLDEST) if element == "birthDate" else value[:4]
    return f"{year}-01-01T00:00:00Z" if date["time"] else str(year)  # An instant must have all its fields.


def whole_value(element: str, value: str, kind: str | None) -> str | None:
    """Return what replaces all of a value in which `phi` found that kind of identifier, if it is no plain string."""
    if kind == "date":
        return year_only(element, value)
    if kind == "age" and element == "value" and _NUMBER.fullmatch(value):
        return str(OLDEST)
    if element in ("latitude", "longitude") and _NUMBER.fullmatch(value):
        return "0"
    return NOWHERE if kind == "url" and _URLS.fullmatch(element) else None


def is_id(element: str) -> bool:
    """An id may not hold brackets, nor may the id in a reference."""
    return _IDS.fullmatch(element) is not None
