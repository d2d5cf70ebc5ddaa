"""A filter for text that arrives in chunks."""

import re
from collections.abc import Sequence
from functools import cache

from partseal.content import budget
from partseal.content.detectors import BUILT_IN, CONTEXT
from partseal.content.embedded import ALPHABET
from partseal.content.matching import Hit, Matcher, Screen, redact, search
from partseal.content.patterns import beginnings
from partseal.content.views import UNFINISHED_ESCAPE, View, foldings, spellings

MAX_HELD = 8192
_MAX_HELD_BASE64 = 1024
_RELEASED_KEPT = 2 * CONTEXT
# Any word could be the start of base64, so a run is held only once it is longer than words are.
_BASE64_BACKWARDS = re.compile(rf"=?[{ALPHABET}]{{16,}}")


class StreamFilter:
    """Releases what no later chunk can make part of a match, and holds the rest.

    After `blocked` has become true, it releases nothing more. That also happens when more than MAX_HELD characters
    could still be one match, since they can be neither released nor kept. With `shadow` it goes on releasing,
    and redacts what would have blocked.
    """

    def __init__(self, matchers: Sequence[Matcher], screen: Screen, shadow: bool = False) -> None:
        self._matchers, self._screen, self._shadow = matchers, screen, shadow
        self._released = ""  # the last of it, as it came: what precedes a match decides whether it is one
        self._held = ""
        self.blocked = False
        self.redactions = 0

    def __repr__(self) -> str:
        return "<stream filter>"

    def feed(self, text: str) -> str:
        if not self._matchers:
            return text
        text = self._released + self._held + text
        with budget.Limited():
            return self._release(text, self._open_from(text))

    def flush(self) -> str:
        """Return the rest: the text has ended."""
        text = self._released + self._held
        return self._release(text, len(text))

    def _release(self, text: str, end: int) -> str:
        start = len(self._released)
        clean = end == start or (text.isascii() and self._screen.passes(text.encode()))
        hits = [] if clean else [hit for hit in search(text, self._matchers) if hit.end > start]
        for hit in reversed(hits):
            if hit.start < end < hit.end:
                end = max(hit.start, start)
        if len(text) - end > MAX_HELD:
            self.blocked, end = True, len(text)
        hits = [hit for hit in hits if hit.start < end > start]
        self.blocked = self.blocked or any(hit.blocks for hit in hits)
        if self.blocked and not self._shadow:
            self._released = self._held = ""
            return ""
        self._released, self._held = text[:end][-_RELEASED_KEPT:], text[end:]
        released, count = redact(text[start:end], (_shifted(hit, start) for hit in hits))
        self.redactions += count
        return released

    def _open_from(self, text: str) -> int:
        """Return where the tail begins that could still become a match."""
        start = len(self._released)
        escape = UNFINISHED_ESCAPE.search(text, max(start, len(text) - 32))
        earliest = escape.start() if escape else len(text)
        if (run := _BASE64_BACKWARDS.match(text[-_MAX_HELD_BASE64:][::-1])) and run[0] != run[0].lower():
            earliest = min(earliest, len(text) - run.end())
        for end in {len(text), escape.start() if escape else len(text)}:
            for view in (view for spelling in spellings(text[:end]) for view in foldings(spelling)):
                earliest = min([earliest, *(at for at, _ in view.locate(self._beginnings(view, end - start)))])
        return max(start, earliest)

    def _beginnings(self, view: View, unreleased: int) -> list[tuple[int, int]]:
        text, starts = view.text, []
        # Nothing that has been released can begin a match, and folding makes at most four characters of one.
        first = max(0, len(text) - (4 * unreleased if view.steps else unreleased))
        for matcher in self._matchers:
            if matcher.words:
                starts.append(matcher.words.beginning(text))
            starts += (pattern.beginning(text, first) for pattern in matcher.patterns)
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
