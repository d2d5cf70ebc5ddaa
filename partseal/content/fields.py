"""What a record calls its bare numbers: by a column's header, a sibling in JSON or XML, or a place in HL7 v2."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, dropwhile, repeat
from typing import Self, TypeAlias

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
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])")
_Table: TypeAlias = list[list[str] | None]


class Field(str):
    """The name of a value in a record, with the last keys that lead to it and the object that holds it."""

    __slots__ = ("in_fhir", "path", "record")
    path: tuple[str, ...]
    record: dict[str, Json]
    in_fhir: bool

    def __new__(cls, name: str, path: tuple[str, ...], record: dict[str, Json], in_fhir: bool = False) -> Self:
        field = super().__new__(cls, name)
        field.path, field.record, field.in_fhir = path, record, in_fhir
        return field


class ProtocolId(str):
    """An id that a protocol needs as it is, such as a task's or a model's. Its digits are no date or record number."""

    __slots__ = ()


class _Row(str):
    """The name of a list whose members are named by a header."""

    __slots__ = ("header",)
    header: list[str]

    def __new__(cls, names: list[str]) -> Self:
        row, record = super().__new__(cls), dict.fromkeys(names)
        row.header = [Field(kind_of(name) or name, (name,), record) for name in names]
        return row


def kind_of(name: str) -> str | None:
    """Return what a key, a header or a coding system says that a number is."""
    if name.lower() == "ss":  # the code for this kind of identifier in HL7 and FHIR
        return SSN
    return next((kind for kind, words in _NAMES.items() if words.search(name[-_LONGEST_NAME:])), None)


def members(value: dict[str, Json] | list[Json], name: str) -> Iterator[tuple[str, Json]]:
    """Yield each member of an object or a list that is called `name`, with what its own name then is."""
    path = name.path[-2:] if isinstance(name, Field) else (name,) if name else ()
    if isinstance(name, _Row) and isinstance(value, list):
        yield from zip(chain(name.header, repeat("")), value, strict=False)
    elif isinstance(value, list):
        header = value[0] if value and isinstance(value[0], list) else ()
        row = _Row([each if isinstance(each, str) else "" for each in header]) if header else name
        yield from ((name if at == 0 or not isinstance(each, list) else row, each) for at, each in enumerate(value))
    else:
        said, in_fhir = None, "resourceType" in value or (isinstance(name, Field) and name.in_fhir)
        for key, each in value.items():
            own = key
            if _HOLDS.fullmatch(key):
                if said is None:
                    said = next(filter(None, map(kind_of, (name, *_descriptions(value)))), "")
                own = kind_of(key) or said or key
            yield Field(own, (*path, key), value, in_fhir), each


def names_of(field: str) -> list[str]:
    """Return a field's key and, for a key such as `value`, what its parent and its siblings say that it holds."""
    if not isinstance(field, Field):
        return [field] if field else []
    return [*field.path[-2:], *_descriptions(field.record)] if _HOLDS.fullmatch(field.path[-1]) else [field.path[-1]]


def spaced(name: str) -> str:
    """Return `birthDate` or `BIRTH_DATE` as `birth date`."""
    return _BETWEEN_WORDS.sub(" ", name[-_LONGEST_NAME:]).lower().strip()


class Numbers:
    """The bare numbers of one folded text. It is parsed when a detector first asks, and once for them all."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._named: dict[str, dict[str, bool]] = {}

    def of(self, kind: str) -> dict[str, bool]:
        """Return those that the text calls `kind`, and as False those in the columns beside them."""
        if kind not in self._named:
            named, tables = self._parsed
            values = [(value, True) for value in _in_hl7(kind, self._text)] if "|" in self._text else []
            values += ((value, True) for name, value in named if name == kind)
            values += (value for rows in tables for value in _in_table(kind, rows))
            values.sort(key=lambda each: each[1])
            self._named[kind] = {number: is_one for value, is_one in values for number in _NUMBER.findall(value)}
        return self._named[kind]

    @cached_property
    def _parsed(self) -> tuple[list[tuple[str | None, str]], list[_Table]]:
        text = self._text
        if not (_ANY_WORD.search(text) or '"ss"' in text):
            return [], []
        named, tables = _in_json(text)
        lines = [*dropwhile(lambda line: not _ANY_WORD.search(line), _LINE.findall(text))]
        tables += ([*_rows(csv.reader(lines, delimiter=each, skipinitialspace=True))] for each in ",\t;|")
        return [*named, *_in_xml(text)], tables


def _descriptions(value: Json, depth: int = 4) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list):
        within = value[:8] if isinstance(value, list) else (value[key] for key in _SAYS_WHAT if key in value)
        yield from (text for each in within for text in _descriptions(each, depth - 1))


def _in_json(text: str) -> tuple[list[tuple[str | None, str]], list[_Table]]:
    named: list[tuple[str | None, str]] = []
    tables: list[_Table] = []
    waiting: list[tuple[str, Json]] = [("", each) for each in documents(text)]
    while waiting:
        budget.check(len(waiting))
        name, value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += members(value, name)
            if isinstance(value, list) and all(isinstance(row, list) for row in value):
                tables.append([[str(cell) for cell in row] for row in value])
        elif _NUMBER.search(str(value)):
            named.append((kind_of(name), str(value)))
    return named, tables


def _in_xml(text: str) -> Iterator[tuple[str | None, str]]:
    for tag in _TAG.finditer(text):
        if _NUMBER.search(tag[0]):
            yield from ((kind_of(name), tag[0]) for name in re.findall(r"(?:root|name|type)\s*=\s*.([^\"']*)", tag[0]))
    yield from ((kind_of(found[1]), found[0]) for found in _FHIR_XML.finditer(text))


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
            for step, row in enumerate(reader):
                budget.check(step)
                yield row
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
