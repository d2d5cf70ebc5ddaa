"""Word lists in any script. One pass over the text finds any number of words."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice

import ahocorasick

from partseal.content import budget, scanning
from partseal.content.views import fold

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
        self._most_letters = max(map(len, self._spacings), default=0)
        # Decomposed, since an accent may arrive a chunk later than its letter.
        self._sorted = sorted(_decomposed(letters) for letters in self.letters)
        self._initials = {letters[:1] for letters in self._sorted}
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str) -> list[tuple[int, int]]:
        literal = (match.span() for word in self._literal for match in re.finditer(re.escape(word), text))
        spaced = self._spelt_in(text) if self._spacings else ()
        spans, found = [*islice(literal, budget.MAX_MATCHES + 1)], [*islice(spaced, budget.MAX_MATCHES + 1)]
        budget.check_matches(len(spans) + len(found))
        for start, end, letters in found:
            gaps = _gaps(text[start:end], spaced_only=True)
            if any(gaps <= spacing for spacing in self._spacings[letters]):
                spans.append((start, end))
        return [(start, end) for start, end in spans if _is_edge(text, start) and _is_edge(text, end)]

    def _spelt_in(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield where a word's letters stand in a row, whatever separators are between them."""
        before, tail = [0], ""  # how many letters precede each piece, and the last few of them
        places: dict[int, list[int]] = {}  # of the letters in the pieces that were looked at last

        def place(letter: int) -> int:
            if (piece := bisect_right(before, letter) - 1) not in places:
                if len(places) > 3:
                    places.clear()
                numbered = enumerate(text[piece * scanning.PIECE : (piece + 1) * scanning.PIECE])
                places[piece] = [at for at, each in numbered if each not in SEPARATORS]
            return piece * scanning.PIECE + places[piece][letter - before[piece]]

        for piece in scanning.pieces(text):
            budget.check()
            kept = piece.encode(errors="surrogatepass").translate(None, SEPARATORS.encode())
            joined, offset = tail + kept.decode(errors="surrogatepass"), before[-1] - len(tail)
            for last, letters in self._automaton.iter(joined):
                if last >= len(tail):
                    yield place(offset + last + 1 - len(letters)), place(offset + last) + 1, letters
            before.append(offset + len(joined))
            tail = joined[-self._most_letters :]

    def beginning(self, text: str) -> int:
        """Return where the longest tail of `text` begins that a word could still grow from."""
        earliest, tail = len(text), ""
        for at in range(len(text) - 1, -1, -1):
            if (character := text[at]) in SEPARATORS:
                continue
            tail = (character if character.isascii() else _decomposed(character)) + tail
            if len(tail) > self._longest:
                break
            if tail[0] in self._initials:
                after = bisect_left(self._sorted, tail)
                if after < len(self._sorted) and self._sorted[after].startswith(tail) and _is_edge(text, at):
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
