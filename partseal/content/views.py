"""Views of a text with its disguises taken off, each of which can point back at the characters that it came from."""

import html
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

import orjson

from partseal.content import budget

_MAX_ESCAPINGS = 3
_MAX_CACHED_CHARACTERS = 1 << 16
_CONTINUATION = "%[89ab][0-9a-f]"
_ESCAPE = re.compile(
    rf"%(?:[cd][0-9a-f]{_CONTINUATION}|e[0-9a-f](?:{_CONTINUATION}){{2}}|f[0-4](?:{_CONTINUATION}){{3}}|[0-9a-f]{{2}})"
    r"|(?-i:\\u)(?:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})|(?-i:\\[nrt/\\])"
    r"|&(?:#[0-9]{1,7}|#x[0-9a-f]{1,6}|[a-z]{2,16});|\x1b\[[0-9;]{0,24}[a-z]|(?<=[^=\s])=\r?\n",
    re.IGNORECASE | re.ASCII,
)
UNFINISHED_ESCAPE = re.compile(
    rf"(?:%[c-f][0-9a-f](?:{_CONTINUATION}){{0,2}}|\\ud[89ab][0-9a-f]{{2}})?"
    r"(?:%[0-9a-f]?|\\(?:u[0-9a-f]{0,3})?|&#?[0-9a-z]{0,16}|\x1b(?:\[[0-9;]{0,24})?|=\r?)?\Z",
    re.IGNORECASE | re.ASCII,
)
_ASCII_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECORATION = re.compile("[\u0300-\u036f\u0488\u0489\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f]")
# Unicode's default-ignorable characters that are not of category Cf, and the blank Braille cell.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0000-\U000e0fff]"
)
_CONTROL = re.compile("[\0-\x08\x0e-\x1b\x7f]")


class _Step(NamedTuple):
    """One rewriting: `source`, with `change` applied to whatever `pattern()` finds in it."""

    source: str
    pattern: Callable[[], re.Pattern[str]]
    change: Callable[[str], str]


class View(NamedTuple):
    text: str
    steps: tuple[_Step, ...] = ()

    def sub(self, pattern: re.Pattern[str], change: Callable[[str], str]) -> "View":
        steps = count(1)

        def changed(match: re.Match[str]) -> str:
            budget.check(next(steps))
            return change(match[0])

        text = pattern.sub(changed, self.text)
        return self if text == self.text else View(text, (*self.steps, _Step(self.text, lambda: pattern, change)))

    def locate(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return where these non-empty spans lie in the original text."""
        for step in reversed(self.steps if spans else ()):
            starts, edits, shift, reach = [0], [(0, 0, 0)], 0, max(end for _, end in spans)
            for match in step.pattern().finditer(step.source):
                budget.check(len(starts))
                start = match.start() + shift
                if start >= reach:
                    break
                shift += len(step.change(match[0])) - len(match[0])
                starts.append(start)
                edits.append((match.end() + shift, *match.span()))
            spans = [(_source(starts, edits, start)[0], _source(starts, edits, end - 1)[1]) for start, end in spans]
        return spans


def spellings(text: str) -> list[View]:
    """Return the text as it is and, if that differs, without percent, backslash, HTML, terminal and e-mail escapes."""
    original = view = View(text)
    for _ in range(_MAX_ESCAPINGS):
        if any(mark in view.text for mark in "%\\&\x1b="):
            view, before = view.sub(_ESCAPE, _unescape), view
            if view is before:
                break
    return [original] if view is original else [original, view]


def foldings(view: View) -> Iterator[View]:
    """Yield the view folded, and also just in lower case where that differs, since folding can join two words."""
    if view.text.isascii():
        lower = View(view.text.lower(), view.steps)
        folded = lower.sub(_CONTROL, lambda _: "")
    else:
        lower = View(_SURROGATE.sub("\ufffd", view.text).translate(_ASCII_LOWER), view.steps)
        folded = _fold(view)
    yield folded
    if folded.text != lower.text:
        yield lower


def fold(text: str) -> str:
    """Return the text without letter case, width, invisible characters or kinds of digit, dash and space."""
    return next(foldings(View(text))).text


class _Folds(dict[int, str]):
    def __missing__(self, code: int) -> str:
        if len(self) >= _MAX_CACHED_CHARACTERS:
            self.clear()
        self[code] = folded = _fold_character(chr(code))
        return folded


_FOLDS = _Folds()


def _fold_character(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace():
        return character if character.isascii() else " "
    if category in ("Cc", "Cf") or _INVISIBLE.match(character):
        return ""
    if category == "Cs":
        return "\ufffd"
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category == "Pd" or character in "\u2212\u2043":
        return "-"
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", character).casefold())
    # A few characters stand for whole phrases, which would multiply the text's size.
    return character if len(folded) > 4 else folded.replace("\u2019", "'")


def _fold(view: View) -> View:
    def resized() -> re.Pattern[str]:
        characters = "".join(character for character in set(view.text) if len(_FOLDS[ord(character)]) != 1)
        return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")

    step = _Step(view.text, resized, lambda character: _FOLDS[ord(character)])
    folded = View(view.text.translate(_FOLDS), (*view.steps, step))
    if unicodedata.is_normalized("NFC", folded.text) and not _DECORATION.search(folded.text):
        return folded
    return folded.sub(_clusters(), lambda cluster: _DECORATION.sub("", unicodedata.normalize("NFC", cluster)))


@cache
def _clusters() -> re.Pattern[str]:
    marks = "".join(chr(code) for code in range(0x300, 0x1F000) if unicodedata.category(chr(code))[0] == "M")
    # Bounded, since sorting a run of marks takes quadratic time.
    return re.compile(f".?[{marks}\u1161-\u11ff]{{1,16}}", re.DOTALL)


def _unescape(escape: str) -> str:
    if escape[0] in "\x1b=":
        return ""
    if escape[0] == "&":
        return html.unescape(escape)
    if escape[0] == "\\":
        return str(orjson.loads(f'"{escape}"'))
    raw = bytes.fromhex(escape.replace("%", ""))
    return raw.decode("latin-1" if len(raw) == 1 else "utf-8", "replace")


def _source(starts: list[int], edits: list[tuple[int, int, int]], at: int) -> tuple[int, int]:
    """Return the span of the source that the character at `at` came from."""
    end, source_start, source_end = edits[bisect_right(starts, at) - 1]
    return (source_start, source_end) if at < end else (source_end + at - end, source_end + at - end + 1)
