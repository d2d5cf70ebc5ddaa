"""Filters and detectors for text that arrives in chunks.

A column's header counts only while it is within the last 128 characters, and JSON may not stay valid. Up to 11 bytes at
the start of a text in base64 may leave before it is searched. A match may begin or end where one message's digits meet
the next one's, so a history that is cut in the middle of a number comes without the rest of that number.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from partseal.content import budget, scanning
from partseal.content.detectors import BUILT_IN, CONTEXT
from partseal.content.embedded import ALPHABET
from partseal.content.matching import REDACTED, Hit, Matcher, Redact, Screen, redact, search
from partseal.content.patterns import beginnings
from partseal.content.views import UNFINISHED_ESCAPE, View, foldings, spellings

MAX_HELD = 8192
_MAX_HELD_BASE64 = 1024
_RELEASED_KEPT = 2 * CONTEXT
_PROSE_KEPT = 2048  # a table's header or a name's first mention counts for this long
_PROSE_AHEAD = 128  # what follows a word decides whether it is a name
_PROSE_STEP = 64  # a model is not run again for each token
_SENTENCES = re.compile(r".*(?:[a-z]{5}[.!?]\s|\n\r?\n)", re.DOTALL)  # a shorter word may be `Prof.` or `Sept.`
_WORDS = re.compile(r".*\s", re.DOTALL)
# Any word could be the start of base64, so a run is held only once it is longer than words are.
_BASE64_BACKWARDS = re.compile(rf"=?[{ALPHABET}]{{16,}}")
# A detector takes no match that other digits touch. Between two messages, they may have nothing to do with it.
_DIGITS_MEET = re.compile(r"\d(?:[.-]?\0|\0[.-])\d")
_NUMBER = re.compile(r"\s*[\d.,-]*")
_LONGEST_NUMBER = 48
_PLAIN = bytes({*range(32, 127), *b"\t\n\r"} - {*b"%\\&="})


class Taken(NamedTuple):
    text: str
    blocked: bool
    redactions: int


class TextRun:
    """Text that arrives in chunks, and is searched as if it came whole. Places count characters from its start.

    When more than MAX_HELD characters could still be one match, they can be neither released nor kept, and block.
    """

    def __init__(
        self, filters: Mapping[str, Matcher], detectors: Sequence[Matcher], screen: Screen, replace: Redact = redact
    ) -> None:
        self._filters, self._detectors, self._screen, self._redact = filters, detectors, screen, replace
        self._pieces: list[str] = []  # what is not yet released, and the end of what is: it decides what is a match
        self._base = 0
        self._hits: dict[tuple[str, ...] | None, deque[Hit]] = {}  # by the filters' names; None is the detectors
        self._settled: dict[tuple[str, ...], int] = {}
        self._seams: list[tuple[int, bool]] = []  # where two messages' digits meet, and whether both are just numbers
        self._last = ""  # the end of the latest chunk
        self._overflowed = False
        self.length = self.released = 0
        self.ended = False

    def __repr__(self) -> str:
        return "<text run>"

    def feed(self, text: str, *, apart: bool = False) -> None:
        """`apart` says that this chunk may be a text of its own, so that a match may begin or end at the join."""
        kept = _PROSE_KEPT if self._screen.reads_prose else _RELEASED_KEPT
        if (spent := self.released - kept - self._base) > 0:
            self._pieces, self._base = [self._text()[spent:]], self._base + spent
            del self._seams[: bisect_right(self._seams, (self._base, True))]
        if apart and _DIGITS_MEET.search(f"{self._last[-2:]}\0{text[:2]}"):
            self._seams.append((self.length, all(map(_NUMBER.fullmatch, (self._last, text)))))
        self._last = text[-_LONGEST_NUMBER:] or self._last
        self._pieces.append(text)
        self.length += len(text)
        self._hits, self._settled = {}, {}

    def settled(self, names: tuple[str, ...]) -> int:
        """Return the place up to which no later chunk can change what these filters, or the detectors, find."""
        if self.ended or not (names or self._detectors):
            return self.length
        if names not in self._settled:
            matchers = [*self._matchers(names), *self._detectors]
            first = max(self.released, self.length - _LONGEST_NUMBER)
            with budget.Limited():
                bases = [self._base, *(at for at, _ in self._seams if at >= first)]
                end = min(self._open_from(base, matchers) for base in bases)
            if any(each.reads_prose for each in matchers):
                end = min(end, self._settled_prose())
            hits = [*self._found(names), *self._found(None)] if end > self.released else []
            for hit in sorted(hits, reverse=True, key=lambda hit: hit.start):
                if hit.start < end < hit.end:
                    end = max(hit.start, self.released)
            if self.length - end > MAX_HELD:
                self._overflowed, end = True, self.length
            self._settled[names] = end
        return self._settled[names]

    def pass_on(self, text: str, names: tuple[str, ...]) -> str | None:
        """Append a chunk and release what is settled, if that brings no match near. Else change nothing."""
        window = self._text()[max(0, self.released - _RELEASED_KEPT - self._base) :] + text
        if self._screen.reads_prose or self._seams or self._overflowed or len(window) > MAX_HELD:
            return None
        matchers = [*self._matchers(names), *self._detectors]
        if not (window.isascii() and self._screen.passes(window.encode())):
            with budget.Limited():
                if search(window, matchers):
                    return None
        self.feed(text)
        start = self.released
        self.released = self._open_from(self._base, matchers) if matchers else self.length
        return self._text()[start - self._base : self.released - self._base]

    def detected(self, start: int, end: int) -> set[str]:
        """Return the detectors that find something between these places, or in what is unreleased before them."""
        start = min(start, self.released)
        return {hit.detector for hit in self._reaching(None, start, end) if hit.detector} if end > start else set()

    def take(self, end: int, names: tuple[str, ...]) -> Taken:
        """Release the text up to `end`, redacted. A match that reaches further is released, and redacted, whole."""
        start = self.released
        hits = self._reaching(names, start, end) if end > start else []
        end = self.released = max([start, end, *(hit.end for hit in hits)])
        text, count = self._redact(
            self._text()[start - self._base : end - self._base], (_shifted(hit, start) for hit in hits), REDACTED
        )
        return Taken(text, self._overflowed or any(hit.blocks for hit in hits), count)

    def _text(self) -> str:
        if len(self._pieces) != 1:
            self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def _matchers(self, names: tuple[str, ...] | None) -> Sequence[Matcher]:
        return self._detectors if names is None else [self._filters[name] for name in names if name in self._filters]

    def _found(self, names: tuple[str, ...] | None) -> deque[Hit]:
        if names not in self._hits:
            matchers = self._matchers(names)
            with budget.Limited():
                hits = [*self._search(self._base, self.length, matchers), *self._at_seams(matchers)] if matchers else []
            self._hits[names] = deque(sorted(hits, key=lambda hit: (hit.start, -hit.end)))
        return self._hits[names]

    def _search(self, start: int, end: int, matchers: Sequence[Matcher]) -> list[Hit]:
        text = self._text()[start - self._base : end - self._base]
        if len(text) < scanning.LONG and text.isascii() and self._screen.passes(text.encode()):
            return []
        return [hit._replace(start=hit.start + start, end=hit.end + start) for hit in search(text, matchers)]

    def _at_seams(self, matchers: Sequence[Matcher]) -> Iterator[Hit]:
        """Yield the matches that begin or end at a seam. A long number that comes in tokens is not cut up."""
        seams, text, base = self._seams, self._text(), self._base
        for number, (at, in_number) in enumerate(seams):
            if at + _LONGEST_NUMBER < self.released:
                continue
            found = [hit for hit in self._search(max(base, at - _RELEASED_KEPT), at, matchers) if hit.end == at]
            found += (hit for hit in self._search(at, at + CONTEXT, matchers) if hit.start == at)
            yield from (hit for hit in found if not (in_number and text[hit.start - base : hit.end - base].isdigit()))
            for end, also in seams[number + 1 : bisect_right(seams, (at + _LONGEST_NUMBER, True))]:
                if not ((in_number or also) and text[at - base : end - base].isdigit()):
                    yield from (hit for hit in self._search(at, end, matchers) if hit[:2] == (at, end))

    def _reaching(self, names: tuple[str, ...] | None, start: int, end: int) -> list[Hit]:
        """Return the hits that overlap these places, and forget those that end before them."""
        hits, reaching = self._found(names), []
        while hits and hits[0].start < end:
            if (hit := hits.popleft()).end > start:
                reaching.append(hit)
        hits.extendleft(reversed(reaching))
        return reaching

    def _settled_prose(self) -> int:
        """Return the end of the last whole sentence, or of a word well before the text's end."""
        text, start = self._text(), self.released - self._base
        far = max(start, (self.length - _PROSE_AHEAD) // _PROSE_STEP * _PROSE_STEP - self._base)
        ends = (_SENTENCES.match(text, start), _WORDS.match(text, start, far))
        return self._base + max([start, far - _MAX_HELD_BASE64, *(each.end() for each in ends if each)])

    def _open_from(self, base: int, matchers: Sequence[Matcher]) -> int:
        """Return where the tail begins that could still become a match, if the text began at `base`."""
        text, start = self._text()[base - self._base :], max(0, self.released - base)
        is_plain = text.isascii() and not text.encode().translate(None, _PLAIN)
        escape = None if is_plain else UNFINISHED_ESCAPE.search(text, max(start, len(text) - 32))
        earliest = escape.start() if escape else len(text)
        if (run := _BASE64_BACKWARDS.match(text[-_MAX_HELD_BASE64:][::-1])) and run[0] != run[0].lower():
            earliest = min(earliest, len(text) - run.end())
        if is_plain:
            # With no escape and nothing to fold, the text has one view, whose places are its own.
            starts = _beginnings(matchers, View(text.lower()), len(text) - start)
            return base + max(start, min([earliest, *(at for at, _ in starts)]))
        for end in {len(text), escape.start() if escape else len(text)}:
            for view in (view for spelling in spellings(text[:end]) for view in foldings(spelling)):
                earliest = min([earliest, *(at for at, _ in view.locate(_beginnings(matchers, view, end - start)))])
        return base + max(start, earliest)


def _beginnings(matchers: Sequence[Matcher], view: View, unreleased: int) -> list[tuple[int, int]]:
    text, starts = view.text, []
    # Nothing that has been released can begin a match, and folding makes at most four characters of one.
    first = max(0, len(text) - (4 * unreleased if view.steps else unreleased))
    for matcher in matchers:
        if matcher.words:
            starts.append(matcher.words.beginning(text))
        starts += (pattern.beginning(text, first) for pattern in matcher.patterns)
        starts += (each.beginning(text, first) for each in matcher.team.values())
        for name in matcher.detectors:
            if match := _detector_beginnings(name).search(text, max(first, len(text) - MAX_HELD)):
                starts.append(match.start())
    return [(at, at + 1) for at in starts if at < len(text)]


def _shifted(hit: Hit, by: int) -> Hit:
    if hit.start < by:
        return Hit(0, hit.end - by, hit.blocks)
    return hit._replace(start=hit.start - by, end=hit.end - by)


@cache
def _detector_beginnings(name: str) -> re.Pattern[str]:
    detector = BUILT_IN[name]
    # A dot or dash after a number leaves open whether more digits follow.
    return re.compile(detector.before + beginnings(detector.body, r"\Z") + r"[.-]?\Z", re.ASCII)
