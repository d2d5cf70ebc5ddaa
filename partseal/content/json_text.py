"""Text that is JSON, or JSON Lines, and where it can be edited so that it still is."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from partseal.content import budget
from partseal.model.part import Json

_BEGINS = re.compile(r"\ufeff?\s*[\[{]")
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^\s\ufeff"\[\]{}:,]+')
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")


def documents(text: str) -> list[Json]:
    """Return the objects or lists that the text is, or none. NaN and Infinity count, since Python writes them."""
    if _BEGINS.match(text):
        budget.check_json(text)
        for pieces in ([text], text.split("\n")):
            try:
                return [json.loads(each.removeprefix("\ufeff")) for each in pieces if each.strip()]
            except (ValueError, RecursionError):
                continue
    return []


class Tokens:
    """Of a text that `documents` has read."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [each.span() for each in _TOKEN.finditer(text)]
        self._escapes = [each.span() for each in _ESCAPE.finditer(text)]

    def spans(self, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
        """Yield what to replace for this match, and whether it is a whole value that must become a string."""
        first = bisect_right(self._tokens, start, key=lambda span: span[1])
        for left, right in self._tokens[first : bisect_left(self._tokens, (end,))]:
            if self._text[left] != '"':
                yield left, right, True
            elif (low := self._after_escape(max(start, left + 1))) < (high := self._after_escape(min(end, right - 1))):
                yield low, high, False

    def _after_escape(self, at: int) -> int:
        """In `\\nada@example.org`, the `n` is no part of the address."""
        before = bisect_left(self._escapes, (at,))
        return max(at, self._escapes[before - 1][1]) if before else at
