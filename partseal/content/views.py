"""Views of a text with its disguises taken off, each of which can point back at the characters that it came from."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from operator import eq
from typing import NamedTuple

import orjson

from partseal.content import budget, scanning

_MAX_ESCAPINGS = 3
_MAX_CACHED_CHARACTERS = 1 << 16
_MAX_MARKS = 16
_MAX_LOOSE = 4096  # short strings, each of which takes far more memory than its characters
_FEW_CHANGES = 48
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
_UNCHANGED = bytes((*range(9, 14), *range(28, 127)))  # by folding, but for their case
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
        written: list[str] = []
        done = joined = 0
        for step, match in enumerate(scanning.finditer(pattern, self.text), 1):
            budget.check(step)
            if (changed := change(match[0])) != match[0]:
                written += (self.text[done : match.start()], changed)
                done = match.end()
                if len(written) - joined > _MAX_LOOSE:
                    written[joined:], joined = ["".join(written[joined:])], joined + 1
        if not done:
            return self
        text = "".join((*written, self.text[done:]))
        return View(text, (*self.steps, _Step(self.text, lambda: pattern, change)))

    def locate(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return where these non-empty spans lie in the original text."""
        for step in reversed(self.steps if spans else ()):
            sources = _sources(step, {at for start, end in spans for at in (start, end - 1)})
            spans = [(sources[start][0], sources[end - 1][1]) for start, end in spans]
        return spans


def spellings(text: str) -> list[View]:
    """Return the text as it is and, if that differs, without percent, backslash, HTML, terminal and e-mail escapes."""
    original = view = View(text)
    for _ in range(_MAX_ESCAPINGS):
        text, before = view.text, view
        if "%" in text or "\\" in text or "&" in text or "=" in text or "\x1b" in text:
            view = view.sub(_ESCAPE, _unescape)
        if view is before:
            break
    return [original] if view is original else [original, view]


def foldings(view: View) -> Iterator[View]:
    """Yield the view folded, and also just in lower case where that differs, since folding can join two words."""
    if view.text.isascii():
        lower = View(scanning.rewritten(view.text, str.lower), view.steps)
        has_controls = any(piece.encode().translate(None, _UNCHANGED) for piece in scanning.pieces(view.text))
        yield (folded := lower.sub(_CONTROL, lambda _: "") if has_controls else lower)
        if folded is not lower:
            yield lower
        return
    folded = _fold(view)
    yield folded
    lowered = map(_lower, scanning.pieces(view.text))
    same = len(folded.text) == len(view.text) and all(map(eq, lowered, scanning.pieces(folded.text)))
    del folded  # it may be a hundred megabytes
    if not same:
        yield View(scanning.rewritten(view.text, _lower), view.steps)


def fold(text: str) -> str:
    """Return the text without letter case, width, invisible characters or kinds of digit, dash and space."""
    if len(text) <= scanning.PIECE and text.isascii() and text.isprintable():
        return text.lower()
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
    seen: set[str] = set()
    text = scanning.rewritten(view.text, lambda piece: _fold_piece(piece, seen))
    folded = View(text, view.steps)
    if resized := "".join(character for character in seen if len(_FOLDS[ord(character)]) != 1):
        step = _Step(view.text, lambda: re.compile(f"[{re.escape(resized)}]"), lambda each: _FOLDS[ord(each)])
        folded = View(text, (*view.steps, step))
    if not any(_is_mark(each) for character in seen for each in _FOLDS[ord(character)]) or all(
        unicodedata.is_normalized("NFC", piece) and not _DECORATION.search(piece)
        for piece in scanning.pieces(text, _MAX_MARKS)
    ):
        return folded
    return folded.sub(_clusters(), lambda cluster: _DECORATION.sub("", unicodedata.normalize("NFC", cluster)))


def _fold_piece(piece: str, seen: set[str]) -> str:
    """Few characters of a language change, and replacing each is many times quicker than looking up every one."""
    encoded = _utf8(piece)
    unusual = set(encoded.translate(None, _UNCHANGED).decode())
    seen |= unusual
    changes = {each: folded for each in unusual if (folded := _FOLDS[ord(each)]) != each}
    if len(changes) > _FEW_CHANGES or not changes.keys().isdisjoint("".join(changes.values())):
        return piece.translate(_FOLDS)
    piece = encoded.lower().decode()
    for each, folded in changes.items():
        piece = piece.replace(each, folded)
    return piece


def _lower(text: str) -> str:
    return _utf8(text).lower().decode()


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or "\u1161" <= character <= "\u11ff"


@cache
def _clusters() -> re.Pattern[str]:
    marks = "".join(chr(code) for code in range(0x300, 0x1F000) if unicodedata.category(chr(code))[0] == "M")
    # Bounded, since sorting a run of marks takes quadratic time.
    return re.compile(f".?[{marks}\u1161-\u11ff]{{1,{_MAX_MARKS}}}", re.DOTALL)


def _unescape(escape: str) -> str:
    if escape[0] in "\x1b=":
        return ""
    if escape[0] == "&":
        return html.unescape(escape)
    if escape[0] == "\\":
        return str(orjson.loads(f'"{escape}"'))
    raw = bytes.fromhex(escape.replace("%", ""))
    return raw.decode("latin-1" if len(raw) == 1 else "utf-8", "replace")


def _sources(step: _Step, places: set[int]) -> dict[int, tuple[int, int]]:
    """Return the span of the step's source that the character at each place came from."""
    sources, shift, left = {}, 0, sorted(places, reverse=True)
    for number, match in enumerate(scanning.finditer(step.pattern(), step.source), 1):
        budget.check(number)
        start, length = match.start() + shift, len(step.change(match[0]))
        while left and left[-1] < start + length:
            at = left.pop()
            sources[at] = match.span() if at >= start else (at - shift, at - shift + 1)
        if not left:
            break
        shift += length - len(match[0])
    return sources | {at: (at - shift, at - shift + 1) for at in left}
