"""Find what filters and detectors look for in one text, however it is spelt, and redact it in place."""

import re
import string
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

import ahocorasick
import pybase64

from partseal.content import budget, embedded, fhir, fields, json_text, phi, scanning
from partseal.content.cells import Cell, cells
from partseal.content.detectors import BUILT_IN
from partseal.content.patterns import Pattern
from partseal.content.team_detectors import TeamDetector
from partseal.content.views import foldings, spellings
from partseal.content.words import SEPARATORS, WordList

REDACTED = "[REDACTED]"
TAG_LETTERS, TAG_LENGTH = "bcdfghjklmnpqrstvwxz", 10  # without vowels or digits, a tag spells no word or number
STAND_IN = re.compile(f"[A-Z]{{2,16}}_[{TAG_LETTERS}]{{{TAG_LENGTH}}}")
_BARE = REDACTED.strip("[]")
_LETTERS = re.compile(r"\w(?:.*\w)?", re.DOTALL)
_MARKER = re.compile(r"\[REDACTED\]|%5BREDACTED%5D")
_FEW_HINTS = 16  # up to here, a search for each is quicker than an automaton


def _table(*classes: tuple[str, str], rest: str | None = None) -> bytes:
    table = bytearray(range(256) if rest is None else rest.encode() * 256)
    for characters, replacement in classes:
        for character in characters:
            table[ord(character)] = ord(replacement)
    return bytes(table)


_BASE64 = string.ascii_letters + string.digits + "+/_-"
_CONTROLS = "".join(map(chr, (*range(9), *range(14, 32), 127)))
_OUTLINE = _table((string.digits, "0")).lower()
_NOT_IN_OUTLINE = (SEPARATORS + ".()").encode()
_RUNS = _table((_BASE64, "x"), (_CONTROLS, "!"), ("%\\&=", "%"), rest=" ")
_CASES = _table((_BASE64 + "\r\n", "x"), (string.ascii_uppercase, "X"), rest=" ")
_LONG_RUN = b"x" * embedded.MIN_RUN
_KEY_RUN = b"x" * 20
_ESCAPE = re.compile(rb"%[0-9A-Fa-f]{2}|%PDF|\\|&#?\w+;|=\r?\n")


class FilterRule(NamedTuple):
    words: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    detectors: tuple[str, ...] = ()
    action: Literal["redact", "pseudonymise", "block"] = "redact"


class Hit(NamedTuple):
    start: int
    end: int
    blocks: bool
    detector: str | None = None
    replacement: str | None = None  # for encoded text: the same, redacted and encoded again
    kind: str | None = None  # what `phi` took it for, such as a name or a date; or a team's detector
    action: str = "redact"


Redact: TypeAlias = Callable[[str, Iterable[Hit], str], tuple[str, int]]


class Matcher:
    """One filter, ready to search folded text."""

    def __init__(self, rule: FilterRule, defined: Mapping[str, TeamDetector] | None = None) -> None:
        self.action: str = rule.action
        self.blocks = rule.action == "block"
        self.words = WordList(rule.words) if rule.words else None
        self.patterns = [Pattern(pattern) for pattern in rule.patterns]
        self.detectors = {name: BUILT_IN[name] for name in rule.detectors if name in BUILT_IN}
        self.team = {name: (defined or {})[name] for name in rule.detectors if name not in (*BUILT_IN, phi.NAME)}
        # These are given the text as it was written, and the name of its field.
        self.finders: dict[str, Callable[[str, str], Iterable[tuple[int, int, str]]]] = {
            name: self.team[name].find if name in self.team else phi.find
            for name in rule.detectors
            if name not in BUILT_IN
        }
        self.reads_prose = phi.NAME in self.finders or any(each.package for each in self.team.values())

    def find(self, text: str, outlined: bytes) -> Iterator[tuple[tuple[int, int], str | None]]:
        for span in self.words.find(text) if self.words else ():
            yield span, None
        for pattern in self.patterns:
            for span in pattern.find(text):
                yield span, None
        numbers = fields.Numbers(text)
        for name, detector in self.detectors.items():
            for span in detector.find(text, numbers) if detector.hint in outlined else ():
                yield span, name


class Screen:
    """Rules out most ASCII texts in a few passes of C. It errs only towards a closer look."""

    def __init__(self, matchers: Sequence[Matcher]) -> None:
        detectors = {name: each for matcher in matchers for name, each in matcher.detectors.items()}
        seeking: list[Matcher | TeamDetector] = [*matchers, *(each for one in matchers for each in one.team.values())]
        words = (letters for each in seeking if each.words for letters in each.words.letters)
        hints = {b"data:", *(outline(word) for word in words if word.isascii())}
        hints |= {detector.hint or b"privatekey" for detector in detectors.values()}
        if len(hints) <= 4 * _FEW_HINTS:
            hints = {hint for hint in hints if not any(other in hint for other in hints - {hint})}
        self.patterns = [pattern for each in seeking for pattern in each.patterns]
        self.reads_prose = any(matcher.reads_prose for matcher in matchers)  # then any word may be a name
        self._keys = "api-key" in detectors
        self._hints, self._automaton = tuple(hints), None
        if len(hints) > _FEW_HINTS and b"" not in hints:
            self._hints, self._automaton = (), ahocorasick.Automaton(ahocorasick.STORE_LENGTH)
            for hint in hints:
                self._automaton.add_word(hint.decode())
            self._automaton.make_automaton()

    def passes(self, text: bytes) -> bool:
        """True only if this ASCII text holds no match, nothing escaped and nothing encoded."""
        if self.reads_prose:
            return False
        runs = text.translate(_RUNS)
        # `find`, since `in` on bytes first tries its argument as a number, which takes longer than the search.
        if runs.find(b"!") >= 0 or (runs.find(b"%") >= 0 and _ESCAPE.search(text)):
            return False
        if runs.find(_LONG_RUN) >= 0 and ((self._keys and runs.find(_KEY_RUN) >= 0) or _may_be_base64(text)):
            return False
        outlined = text.translate(_OUTLINE, _NOT_IN_OUTLINE)
        for hint in self._hints:
            if outlined.find(hint) >= 0:
                return False
        if self._automaton is not None and next(self._automaton.iter(outlined.decode()), None):
            return False
        return not (self.patterns and any(pattern.occurs_in(text.lower()) for pattern in self.patterns))


def _may_be_base64(text: bytes) -> bool:
    """`embedded.payloads` decodes only a long run that has two capitals of its own."""
    cases = text.translate(_CASES)
    runs, end = cases.lower() + b" ", 0
    while (start := runs.find(_LONG_RUN, end)) >= 0:
        end = runs.find(b" ", start)
        if cases.count(b"X", start, end) > 1:
            return True
    return False


def outline(text: str) -> bytes:
    """Return the text in lower case, without separators, and with every digit as 0."""
    pieces = (each.encode(errors="replace") for each in scanning.pieces(text))
    return b"".join([each.translate(_OUTLINE, _NOT_IN_OUTLINE) for each in pieces])


def search(
    text: str, matchers: Sequence[Matcher], types: set[str] | None = None, depth: int = 0, field: str = ""
) -> list[Hit]:
    """Return every match, in order of their starts. Add the types of the files that are encoded in it to `types`.

    `field` is the name that `fields.members` gave to the text.
    """
    hits = [
        Hit(start, end, each.blocks, name, kind=kind, action=each.action)
        for each in matchers
        for name, find in each.finders.items()
        for start, end, kind in find(text, field)
    ]
    every_spelling = spellings(text)
    for spelling in every_spelling:
        for view in foldings(spelling) if matchers else ():
            outlined = outline(view.text)
            every = ((span, each, name) for each in matchers for span, name in each.find(view.text, outlined))
            found = [*islice(every, budget.MAX_MATCHES + 1)]
            budget.check_matches(len(found))
            spans = view.locate([span for span, _, _ in found])
            for span, (_, each, name) in zip(spans, found, strict=True):
                hits.append(Hit(*span, each.blocks, name, action=each.action))
            del view, outlined  # before the next view of a large text is made
        if depth < embedded.MAX_ENCODINGS:
            if types is not None and ":" in spelling.text:
                types.update(embedded.data_url_types(spelling.text, unescaped=bool(spelling.steps)))
            windows = scanning.pieces(spelling.text, scanning.REACH)
            if not any(_may_be_base64(each.encode(errors="replace")) for each in windows):
                continue
            payloads = embedded.payloads(spelling.text, escaped=spelling is not every_spelling[-1])
            inner = [*_search_payloads(spelling.text, payloads, matchers, types, depth)]
            spans = spelling.locate([(hit.start, hit.end) for hit in inner])
            hits += (hit._replace(start=start, end=end) for (start, end), hit in zip(spans, inner, strict=True))
    if hits and "REDACTED" in text:
        # A second node filters the same text again, and must find nothing in the first one's marks.
        marked = bytearray(len(text))
        for marker in scanning.finditer(_MARKER, text):
            marked[marker.start() : marker.end()] = b"\1" * len(marker[0])
        hits = [hit for hit in hits if marked.find(0, hit.start, hit.end) >= 0]
    if hits and (stand_ins := [each.span() for each in scanning.finditer(STAND_IN, text)]):
        hits = [each for hit in hits for each in _around(hit, text, stand_ins)]
    if hits and json_text.documents(text):
        tokens = json_text.Tokens(text)
        hits = [each for hit in hits for each in _in_json(hit, tokens)]
    if hits and isinstance(field, fields.Field) and field.in_fhir:
        hits = [*_in_fhir(text, hits, [Cell(0, len(text), field)])]
    elif hits and fhir.is_in(text):
        hits = [*_in_fhir(text, hits, cells(text, lambda _: False))]
    return sorted(hits, key=lambda hit: (hit.start, -hit.end))


def redact(text: str, hits: Iterable[Hit], marker: str = REDACTED) -> tuple[str, int]:
    """Replace each group of overlapping hits, which are in order, and count the groups. All else stays as it was."""
    pieces: list[str] = []
    done, last = 0, None
    for hit in hits:
        if last is None or hit.start >= done:
            pieces += (text[done : hit.start], hit.replacement or marker)
        elif (hit.start, hit.end, hit.replacement) != (last.start, last.end, last.replacement):
            pieces[-1] = _BARE if hit.replacement == pieces[-1] == _BARE else marker
        done, last = max(done, hit.end), hit
    return ("".join((*pieces, text[done:])), len(pieces) // 2) if pieces else (text, 0)


def _around(hit: Hit, text: str, stand_ins: Sequence[tuple[int, int]]) -> Iterator[Hit]:
    """A stand-in looks like a name or an id. Words and patterns that redact or block make no exception for it."""
    first = bisect_right(stand_ins, hit.start, key=lambda span: span[1])
    within = stand_ins[first : bisect_right(stand_ins, (hit.end,))]
    if not within or hit.replacement or not (hit.detector or hit.action == "pseudonymise"):
        yield hit
        return
    edges = [hit.start, *(at for span in within for at in span), hit.end]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if rest := _LETTERS.search(text, start, end):
            yield hit._replace(start=rest.start(), end=rest.end())


def _in_json(hit: Hit, tokens: json_text.Tokens) -> Iterator[Hit]:
    """A match of punctuation alone cannot be redacted and leave JSON, so it stays as it was found."""
    for start, end, is_value in [*tokens.spans(hit.start, hit.end)] or [(hit.start, hit.end, False)]:
        budget.check(start)
        same = hit.replacement if (start, end) == hit[:2] else None
        yield hit._replace(start=start, end=end, replacement=f'"{REDACTED}"' if is_value else same)


def _in_fhir(text: str, hits: list[Hit], values: list[Cell]) -> Iterator[Hit]:
    """Give each match a replacement that its element may have. A second node finds nothing in that."""
    for hit in hits:
        budget.check(hit.start)
        at = bisect_right(values, hit.start, key=lambda cell: cell.end)
        if at < len(values) and values[at].start <= hit.start and hit.end <= values[at].end:
            start, end, element = values[at]
            new = fhir.whole_value(element, text[start:end], hit.kind) if hit.detector == phi.NAME else None
            if new == text[start:end] or (fhir.is_id(element) and text[hit.start : hit.end] == _BARE):
                continue
            if new and hit.action == "redact":
                hit = hit._replace(start=start, end=end, replacement=new)
            elif fhir.is_id(element) and hit.action == "redact" and not hit.replacement:
                hit = hit._replace(replacement=_BARE)
        yield hit


def _search_payloads(
    text: str, payloads: Iterable[embedded.Payload], matchers: Sequence[Matcher], types: set[str] | None, depth: int
) -> Iterator[Hit]:
    for payload in payloads:
        if types is not None:
            types.update(payload.types)
        reading, data, again = payload.reading, payload.data, None
        found = search(reading.text or "", matchers, types, depth + 1)
        if found and reading.text is not None:
            data, run = reading.encode(redact(reading.text, found)[0]), text[payload.start : payload.end]
            again = pybase64.b64encode_as_string(data, b"-_" if "-" in run or "_" in run else None)
        for encoding in reading.others:
            if more := search(data.decode(encoding, "replace"), matchers, types, depth + 1):
                # It cannot be edited in place, so the whole run goes.
                found, again = found + more, None
        for blocks, name in {(hit.blocks, hit.detector) for hit in found}:
            yield Hit(payload.start, payload.end, blocks, name, again)
