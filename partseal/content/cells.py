"""Where a text that holds records keeps each value, and under which name: JSON, XML, tables and HL7 v2.

A parser would give no places, and would refuse a text that is cut off or quoted in prose, so these only scan.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from partseal.content import budget
from partseal.content.fields import Field
from partseal.model.part import Json

_JSON = re.compile(r'"((?:[^"\\\n]++|\\.)*+)(?:"(\s{0,8}:)?)?|(-?\d[\d.eE+-]*)|[\[\]{}]')
_TAG = re.compile(r"<(/?)(?:\w{1,32}:)?([A-Za-z][\w.-]{0,64}+)([^<>]{0,1024}+)>([^<]*)")
_ATTRIBUTE = re.compile(r"""(?<![\w:-])([\w:-]+)\s*=\s*(?:"([^"]*)"|'([^']*)')""")
_SEGMENT = re.compile(r"(?<![A-Za-z0-9|])([A-Z][A-Z][A-Z1-9])(\|[^\r\n]*)")
_COMPONENT = re.compile(r"[^|^~&]+|[|^~]")
_LINE = re.compile(r"[^\r\n]+")
_LONGEST_HEADER = 48
_DELIMITERS = {
    each: re.compile(rf' *(?:"((?:[^"]++|"")*+)" *|([^{each}\r\n]*))([{each}]|\r?\n|\r|\Z)') for each in ",\t;|"
}


class Cell(NamedTuple):
    start: int
    end: int
    field: str


def cells(text: str, is_wanted: Callable[[str], object]) -> list[Cell]:
    """Return the values in order. A table counts from a row with a header that `is_wanted`."""
    found = [*_in_hl7(text)] if "|" in text else []
    found += _in_json(text) if '":' in text or '" :' in text else ()
    found += _in_xml(text) if "</" in text or "/>" in text else ()
    if not found and ("\n" in text or "\r" in text):
        found += _in_tables(text, is_wanted)
    return sorted((cell for cell in found if cell.end > cell.start), key=lambda cell: cell.start)


def _in_json(text: str) -> Iterator[Cell]:
    outer: list[tuple[tuple[str, ...], dict[str, Json], str | None, bool]] = []
    path: tuple[str, ...] = ()
    record: dict[str, Json] = {}
    key, in_list = None, False
    for step, token in enumerate(_JSON.finditer(text)):
        budget.check(step)
        if token[2]:
            key = token[1]
            record[key] = None
        elif token[0] in ("{", "["):
            outer.append((path, record, key if in_list else None, in_list))
            if not (in_list := token[0] == "["):
                path, record, key = (*path[-2:], key) if key else (), {}, None
        elif token[0] in ("}", "]"):
            path, record, key, in_list = outer.pop() if outer else ((), {}, None, False)
        elif key is not None:
            value = 3 if token[3] else 1
            record[key] = token[value]
            yield Cell(*token.span(value), Field(key, (*path, key), record))
            key = key if in_list else None


def _in_xml(text: str) -> Iterator[Cell]:
    path: list[str] = []
    for step, tag in enumerate(_TAG.finditer(text)):
        budget.check(step)
        if tag[1]:
            del path[-1:]
            continue
        here = (*path[-2:], tag[2])
        attributes = [*_ATTRIBUTE.finditer(text, *tag.span(3))]
        record: dict[str, Json] = {each[1]: each[each.lastindex or 0] for each in attributes}
        for each in attributes:
            own = here if each[1] in ("value", "extension") else (*here, each[1])
            yield Cell(*each.span(each.lastindex or 0), Field(own[-1], own, record))
        if not tag[3].endswith("/"):
            path.append(tag[2])
            if value := tag[4].strip():
                start = text.index(value, tag.start(4))
                yield Cell(start, start + len(value), Field(tag[2], here, record))


def _in_hl7(text: str) -> Iterator[Cell]:
    """A component is named as in PID-5.1."""
    for segment in _SEGMENT.finditer(text):
        if segment[1] not in ("MSH", "PID", "NK1", "PV1", "OBX", "GT1", "IN1") and not text.startswith("MSH|"):
            continue
        field, component = int(segment[1] == "MSH"), 1
        for step, token in enumerate(_COMPONENT.finditer(text, *segment.span(2))):
            budget.check(step)
            if token[0] in "|^~":
                field, component = field + (token[0] == "|"), component + 1 if token[0] == "^" else 1
            else:
                name = f"{segment[1]}-{field}.{component}"
                yield Cell(*token.span(), Field(name, (name,), {}))


def _in_tables(text: str, is_wanted: Callable[[str], object]) -> Iterator[Cell]:
    at = 0
    while line := _LINE.search(text, at):
        budget.check()
        at, delimiter = line.end(), max(_DELIMITERS, key=line[0].count)
        header = [each.strip(' "*\ufeff') for each in line[0].split(delimiter)]
        is_header = all(len(each) <= _LONGEST_HEADER and ":" not in each and not each[:1].isdigit() for each in header)
        if not (len(header) > 1 and is_header and any(map(is_wanted, header))):
            continue
        record: dict[str, Json] = dict.fromkeys(header)
        fields = [Field(each, (each,), record) for each in header]
        while following := _LINE.search(text, at):
            row, end = _row(text, following.start(), delimiter)
            # The last row may be cut off, and a row with a stray delimiter does not end the table.
            if len(row) == 1 and end < len(text):
                break
            if len(row) == len(header) or delimiter + " " not in line[0]:
                is_rule = not following[0].strip("|-: ")
                yield from (Cell(*span, field) for span, field in zip(row, fields, strict=False) if not is_rule)
            at = end


def _row(text: str, at: int, delimiter: str) -> tuple[list[tuple[int, int]], int]:
    spans: list[tuple[int, int]] = []
    while cell := _DELIMITERS[delimiter].match(text, at):
        budget.check(len(spans))
        start, value = (cell.start(1), cell[1]) if cell[2] is None else (cell.start(2), cell[2].rstrip())
        spans.append((start, start + len(value)))
        at = cell.end()
        if cell[3] != delimiter:
            break
    return spans, at
