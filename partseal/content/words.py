"""Word lists in any script. One pass over the text finds any number of words."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

import ahocorasick

from partseal.content import budget
from partseal.content.views import View, fold

SEPARATORS = " \t\n\r\v\f\x1c\x1d\x1e\x1f_+-"
_SEPARATOR = re.compile(f"[{re.escape(SEPARATORS)}]+")
_WITHOUT_SEPARATORS = dict.fromkeys(map(ord, SEPARATORS))
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese put no space between words, and Korean attaches particles.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\ua4cf\uac00-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff]"
)


class WordList:
    """Finds whole words and phrases in folded text. A phrase may have any separators between its words, or none."""

    def __init__(self, words: Iterable[str]) -> None:
        # By its letters: each way of spacing them, as the offsets at which a separator may stand.
        self._spacings: dict[str, list[set[int]]] = {}
        self._literal: list[str] = []
        for word in map(fold, words):
            word = word.strip()
            # In `c++` or `-rf` the separator is the point.
            if word and (word[0] in SEPARATORS or word[-1] in SEPARATORS):
                self._literal.append(word)
            elif word:
                self._spacings.setdefault(word.translate(_WITHOUT_SEPARATORS), []).append(_gaps(word))
        self.letters = [*self._spacings, *self._literal]
        self._automaton = ahocorasick.Automaton()
        for letters in self._spacings:
            self._automaton.add_word(letters, letters)
        self._automaton.make_automaton()
        # Decomposed, since an accent may arrive a chunk later than its letter.
        self._sorted = sorted(_decomposed(letters) for letters in self.letters)
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str) -> list[tuple[int, int]]:
        literal = (match.span() for word in self._literal for match in re.finditer(re.escape(word), text))
        spaced = self._automaton.iter(text.translate(_WITHOUT_SEPARATORS)) if self._spacings else ()
        spans, found = [*islice(literal, budget.MAX_MATCHES + 1)], [*islice(spaced, budget.MAX_MATCHES + 1)]
        budget.check_matches(len(spans) + len(found))
        if found:
            joined = View(text).sub(_SEPARATOR, lambda _: "")
            located = joined.locate([(last + 1 - len(letters), last + 1) for last, letters in found])
            for (start, end), (_, letters) in zip(located, found, strict=True):
                gaps = _gaps(text[start:end], spaced_only=True)
                if any(gaps <= spacing for spacing in self._spacings[letters]):
                    spans.append((start, end))
        return [(start, end) for start, end in spans if _is_edge(text, start) and _is_edge(text, end)]

    def beginning(self, text: str) -> int:
        """Return where the longest tail of `text` begins that a word could still grow from."""
        earliest, tail = len(text), ""
        for at in range(len(text) - 1, -1, -1):
            tail = _decomposed(text[at]) + tail
            if len(tail) > self._longest:
                break
            if tail and text[at] not in SEPARATORS and _is_edge(text, at):
                after = bisect_left(self._sorted, tail)
                if after < len(self._sorted) and self._sorted[after].startswith(tail):
                    earliest = at
        return earliest


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text.translate(_WITHOUT_SEPARATORS))


def _gaps(text: str, *, spaced_only: bool = False) -> set[int]:
    gaps, removed = set(), 0
    for match in _SEPARATOR.finditer(text):
        # A line may break anywhere in a script without spaces.
        if not (spaced_only and _UNSPACED.match(text, match.end())):
            gaps.add(match.start() - removed)
        removed += len(match[0])
    return gaps


def _is_edge(text: str, at: int) -> bool:
    if at == 0 or at == len(text):
        return True
    pair = text[at - 1 : at + 1]
    letters = all(unicodedata.category(character)[0] in "LM" for character in pair)
    return not (pair.isdecimal() or (letters and not _UNSPACED.search(pair)))
