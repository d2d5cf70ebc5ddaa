"""Users' own patterns, on RE2, and the pattern for what could still become a match."""

import re
from collections.abc import Iterator
from typing import Any

from partseal.content import budget
from partseal.model.errors import InputError

MAX_LENGTH = 1024
_TOKEN = re.compile(
    r"(?P<quoted>\\Q(?P<literal>.*?)(?:\\E|\Z))|(?P<look>\(\?<?[=!][^()]*\))"
    r"|(?P<syntax>\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|[()|*+?]|\{\d+(?:,\d*)?\})|(?P<edge>\\[bBz]|\$)"
    r"|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]|\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\[0-7]{1,3}|\\.|.",
    re.DOTALL,
)


def check_pattern(pattern: str) -> None:
    """Raise InputError, with the cause, unless a filter can use this pattern."""
    Pattern(pattern)


def beginnings(pattern: str, end: str) -> str:
    """Return a pattern for any beginning of a match that reaches the text's end, which `end` spells.

    Each step of the original may also be satisfied by the text having run out.
    """

    def loosen(token: re.Match[str]) -> str:
        if token["quoted"]:
            return "".join(f"(?:\\x{{{ord(character):x}}}|{end})" for character in token["literal"])
        if token["look"]:
            return token[0] if token[0].startswith("(?<") else ""
        return token[0] if token["syntax"] else f"(?:{token[0]}|{end})"

    return f"(?:{_TOKEN.sub(loosen, pattern)})"


class Pattern:
    def __init__(self, pattern: str) -> None:
        if len(pattern) > MAX_LENGTH:
            raise InputError(f"a pattern may have at most {MAX_LENGTH} characters")
        self._whole = _compile(pattern)
        if self._whole.search(b""):
            raise InputError("this pattern matches empty text, and so every text")
        self._beginning = _compile(beginnings(pattern, r"\z") + r"\z")

    def occurs_in(self, text: bytes) -> bool:
        return self._whole.search(text) is not None

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        for match in self._whole.finditer(text):
            # One search is linear, but a pattern such as `a.*z|a` makes each of many read to the end of the text.
            budget.check()
            if match.end() > match.start():
                yield match.span()

    def beginning(self, text: str, start: int) -> int:
        """Return where the longest tail of `text[start:]` begins that could still become a match, or grow."""
        match = self._beginning.search(text, start)
        return int(match.start()) if match else len(text)


def _compile(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.case_sensitive, options.log_errors, options.never_capture = False, False, True
    try:
        return re2.compile(pattern, options)
    except UnicodeError:
        raise InputError("this pattern is not valid Unicode") from None
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        raise InputError(f"not an RE2 pattern: {cause} (RE2 has no look-around or back-references)") from None
