"""HIPAA Safe Harbor's identifiers in English text. It misses some, so what is left is never anonymous.

Rules find dates, numbers and addresses, and then the names that their neighbours or the word lists give away. A model
decides on the words that are left.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.cells import Cell, cells
from partseal.content.fields import ProtocolId
from partseal.content.phi import model, records
from partseal.content.phi.dates import OLDEST, shows_great_age
from partseal.content.phi.numbers import find_certain
from partseal.content.phi.plain import MARK, plain, unwrapped
from partseal.content.phi.prose import find_in_prose
from partseal.content.phi.spans import Kind, Span, merged
from partseal.content.phi.vocabulary import FUNCTION
from partseal.content.views import View

__all__ = ["NAME", "Kind", "Span", "find", "load"]

NAME = "phi"
_NOTHING = re.compile(r"[\W_]*(?:n/?a|none|null|nil|unknown|unk|true|false|yes|no|not \w+|self|declined)?[\W_]*", re.I)
_WORD = re.compile(r"\b[^\W\d_]{3,32}\b")
_LONGEST_VALUE = 160


def load() -> None:
    """Raise InputError, with the command that fixes it, if the extra or the model is missing."""
    model.load()


def find(text: str, field: str = "") -> list[Span]:
    """Return the identifiers in order, none overlapping. `field` is the name under which a record holds the text."""
    view = plain(text)
    if isinstance(text, ProtocolId) and " " not in text:
        return _located(view, merged(find_certain(view.text.lower())))
    values = cells(text, records.is_header)
    view = view if values else unwrapped(view)
    values = values or ([Cell(0, len(text), field)] if field else [])
    spans = _located(view, find_in_prose(view.text))
    if not values:
        return spans
    meanings = [records.meaning_of(cell.field) for cell in values]
    named = [span for cell, meaning in zip(values, meanings, strict=True) for span in _by_meaning(text, cell, meaning)]
    known = [text[span.start : span.end] for span in named if span.kind == "name"]
    known += records.names_beside(field) if " " in text else ()
    spans = merged([*spans, *_mentions(text, known)])
    found = merged([*named, *_within(text, spans, values, meanings)])
    budget.check_matches(len(found))
    return found


def _mentions(text: str, names: list[str]) -> Iterator[Span]:
    """A name that a record has in a field may be in its notes too. Without a capital, Long may be a word."""
    known = {word.lower() for name in names for word in _WORD.findall(MARK.sub("", name))} - FUNCTION
    for step, word in enumerate(_WORD.finditer(text) if known else ()):
        budget.check(step)
        if (low := word[0].lower()) in known and (word[0] != low or low not in model.load().lexicon.common):
            yield Span(*word.span(), "name")


def _by_meaning(text: str, cell: Cell, meaning: records.Meaning | None) -> Iterator[Span]:
    """Yield the whole value, if its field says that it is an identifier."""
    value = text[cell.start : cell.end]
    if meaning in (None, "code") or len(value) > _LONGEST_VALUE or _NOTHING.fullmatch(MARK.sub("", value)):
        return
    budget.check()
    kind: Kind | None = None
    if meaning == "person":
        lead = "Contact: "
        for start, end, found in find(lead + value):
            yield Span(cell.start + max(0, start - len(lead)), cell.start + end - len(lead), found)
    elif meaning == "age":
        years = re.fullmatch(r"(\d{2,3})(?:\.\d+)?\+? ?(?:y\w*)?", value, re.I)
        kind = "age" if years and int(years[1]) > OLDEST else None
    elif meaning in ("birth", "date"):
        if re.fullmatch(r"\d{4}", value):
            kind = "date" if meaning == "birth" and shows_great_age(int(value)) else None
        elif re.fullmatch(r"[\d\W_TZ]{5,}", value):
            kind = "date"
    elif meaning in ("name", "place") or re.search(r"[\d@]", value):
        kind = meaning
    if kind:
        yield Span(cell.start, cell.end, kind)


def _within(text: str, spans: list[Span], values: list[Cell], meanings: list[records.Meaning | None]) -> Iterator[Span]:
    """Cut each span to the values that it touches, so that a table keeps its columns. Leave out codes and counts."""
    for span in spans:
        budget.check()
        at = bisect_right(values, span.start, key=lambda cell: cell.end)
        if at == len(values) or values[at].start >= span.end:
            yield span
            continue
        if re.search(r"\w", outside := text[span.start : values[at].start]):
            yield span._replace(end=span.start + len(outside.rstrip(' ,;|^"\t\r\n')))
        while at < len(values) and (cell := values[at]).start < span.end:
            value = text[cell.start : cell.end]
            is_code = (
                meanings[at] == "code" and " " not in value and span.kind in ("id", "date", "url", "place", "name")
            )
            is_count = span.kind == "id" and value.isdecimal() and len(value) < 8 and not records.is_id(cell.field)
            if not (is_code or is_count):
                yield Span(max(span.start, cell.start), min(span.end, cell.end), span.kind)
            at += 1
        if re.search(r"\w", outside := text[values[at - 1].end : span.end]):
            yield span._replace(start=span.end - len(outside.lstrip(' ,;|^"\t\r\n')))


def _located(view: View, spans: list[Span]) -> list[Span]:
    places = view.locate([span[:2] for span in spans])
    return merged(Span(*place, span.kind) for place, span in zip(places, spans, strict=True))
