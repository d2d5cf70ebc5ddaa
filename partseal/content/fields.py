"""What a record calls its bare numbers: by a column's header, a sibling in JSON or XML, or a place in HL7 v2."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from partseal.content import budget
from partseal.content.json_text import documents
from partseal.model.errors import TooLarge
from partseal.model.part import Json

SSN, PHONE = "ssn", "phone"
WORDS = {
    SSN: r"ssn|ss#|social[ _-]?security|2\.16\.840\.1\.113883\.4\.1(?!\d|\.\d)",
    PHONE: r"phone|\btel\b|mobile|\bcell\b|\bfax\b",
}

_NAMES = {kind: re.compile(rf"(?:{words})[^0-9]{{0,24}}(?:\d\d?\W{{0,2}})?\Z", re.I) for kind, words in WORDS.items()}
_ANY_WORD = re.compile("|".join(WORDS.values()))
_NUMBER = re.compile(r"\d{9,11}")
_LONGEST_NAME = 64
_FILLS_A_COLUMN = re.compile(r"[\d .-]*|\[redacted\]|n/?a|null|none")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_HOLDS = re.compile(r"value\w*|extension|number", re.I)
_SAYS_WHAT = ("system", "root", "type", "name", "key", "label", "field", "code", "coding", "text", "display", "url")
_TAG = re.compile(r"<[^<>]{1,1024}>")
_FHIR_XML = re.compile(r"<(?:\w+:)?system\s+value=([^<>]{1,128})>\s*(?:</[\w:]+>\s*)?<(?:\w+:)?value\s[^<>]{1,64}>")
_SEGMENT = re.compile(r"(?:\A|(?<=[\r\n]))(pid|nk1|gt1|in2)\|[^\r\n]*")
_HL7_FIELDS: dict[str, dict[str, tuple[int, ...]]] = {
    SSN: {"pid": (19,), "nk1": (37,), "gt1": (12,), "in2": (2,)},
    PHONE: {"pid": (13, 14), "nk1": (5, 6), "gt1": (6, 7)},
}


def kind_of(name: str) -> str | None:
    """Return what a key, a header or a coding system says that a number is."""
    if name.lower() == "ss":  # the code for this kind of identifier in HL7 and FHIR
        return SSN
    return next((kind for kind, words in _NAMES.items() if words.search(name[-_LONGEST_NAME:])), None)


def members(value: dict[str, Json] | list[Json], name: str) -> Iterator[tuple[str, Json]]:
    """Yield each member of an object or a list that is called `name`, with what its own name then is."""
    if isinstance(value, list):
        header = value[0] if value and isinstance(value[0], list) else ()
        kinds = [kind_of(each) if isinstance(each, str) else None for each in header]
        yield from ((_Row(kinds) if any(kinds) else _cell(name, at), each) for at, each in enumerate(value))
        return
    said = None
    for key, each in value.items():
        if _HOLDS.fullmatch(key):
            if said is None:
                said = next(filter(None, map(kind_of, (name, *_descriptions(value)))), "")
            yield kind_of(key) or said or key, each
        else:
            yield key, each


def numbers_of(kind: str, text: str) -> dict[str, bool]:
    """Return the bare numbers that this folded text calls `kind`, and as False those in the columns beside them."""
    values = [(value, True) for value in _in_hl7(kind, text)] if "|" in text else []
    if _ANY_WORD.search(text) or '"ss"' in text:
        values += (*_in_json(kind, text), *((value, True) for value in _in_xml(kind, text)))
        for delimiter in ",\t;|":
            lines = dropwhile(lambda line: not _ANY_WORD.search(line), _LINE.findall(text))
            values += _in_table(kind, _rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    values.sort(key=lambda each: each[1])
    return {number: is_one for value, is_one in values for number in _NUMBER.findall(value)}


class _Row(str):
    """The name of a list whose members are named by a header."""

    __slots__ = ("kinds",)
    kinds: list[str | None]

    def __new__(cls, kinds: list[str | None]) -> "_Row":
        row = super().__new__(cls)
        row.kinds = kinds
        return row


def _cell(name: str, at: int) -> str:
    return (name.kinds[at] or "" if at < len(name.kinds) else "") if isinstance(name, _Row) else name


def _descriptions(value: Json, depth: int = 4) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list):
        within = value[:8] if isinstance(value, list) else (value[key] for key in _SAYS_WHAT if key in value)
        yield from (text for each in within for text in _descriptions(each, depth - 1))


def _in_json(kind: str, text: str) -> Iterator[tuple[str, bool]]:
    waiting: list[tuple[str, Json]] = [("", each) for each in documents(text)]
    while waiting:
        budget.check(len(waiting))
        name, value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += members(value, name)
            if isinstance(value, list) and all(isinstance(row, list) for row in value):
                yield from _in_table(kind, ([str(cell) for cell in row] for row in value))
        elif _NUMBER.search(str(value)) and kind_of(name) == kind:
            yield str(value), True


def _in_xml(kind: str, text: str) -> Iterator[str]:
    for tag in _TAG.finditer(text):
        if _NUMBER.search(tag[0]) and kind in map(kind_of, re.findall(r"(?:root|name|type)\s*=\s*.([^\"']*)", tag[0])):
            yield tag[0]
    yield from (found[0] for found in _FHIR_XML.finditer(text) if kind_of(found[1]) == kind)


def _in_hl7(kind: str, text: str) -> Iterator[str]:
    for segment in _SEGMENT.finditer(text):
        fields = segment[0].split("|")
        yield from (fields[at] for at in _HL7_FIELDS[kind].get(segment[1], ()) if at < len(fields))
        identifiers = (each.split("^") for field in fields for each in field.split("~"))
        yield from (each[0] for each in identifiers if len(each) > 4 and kind_of(each[4]) == kind)


def _rows(reader: Iterator[list[str]]) -> Iterator[list[str] | None]:
    """Yield None for a row with a cell past the reader's limit."""
    while True:
        try:
            yield from reader
            return
        except csv.Error:
            yield None


def _in_table(kind: str, rows: Iterable[list[str] | None]) -> Iterator[tuple[str, bool]]:
    """A table begins at any row with such a header, since it may follow a title, prose or another table."""
    columns: set[int] = set()
    width = 0
    for step, row in enumerate(rows):
        budget.check(step)
        if row is None and width > 1 and columns:
            raise TooLarge("content.too-costly", f"a table's cell may have {csv.field_size_limit():,} characters")
        if not row:
            continue
        cells = [row[at].strip() for at in columns if at < len(row)]
        fits = len(row) == width and all(map(_FILLS_A_COLUMN.fullmatch, cells))
        if not fits and min(len(row), width) == 1:
            columns, cells = set(), []
        yield from ((cell, True) for cell in cells)
        if fits and columns:
            yield from ((cell, False) for cell in row if cell.isdecimal())
        elif named := {at for at, cell in enumerate(row) if len(cell) <= 40 and kind_of(cell.strip()) == kind}:
            # A row of data may hold such a word too, so a header of the same width ends no column.
            columns, width = named | (columns if len(row) == width else set()), len(row)
