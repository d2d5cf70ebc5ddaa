"""The text that the rules read: without disguises or accents, in its own case, and with what is no prose blanked."""

import re
import unicodedata
from functools import lru_cache

from partseal.content.views import View, fold, spellings

_UNUSUAL = re.compile("[^\t\n\r -~]")
MARK = re.compile(r"\[REDACTED\]|%5BREDACTED%5D|\b[A-Z]{2,16}_[b-df-hj-np-tv-xz]{10}\b")  # left by an earlier filter
# A model's name has the date of its release.
_MODEL = re.compile(
    r"\b(?:gpt|claude|gemini|gemma|llama|mistral|qwen|deepseek|grok|o[1-9])[a-z\d.-]{0,32}-20\d\d-?\d\d-?\d\d\b"
)
# A line's end in the middle of a sentence: after a long line and before no label or item, or before a small letter.
_WRAP = re.compile(
    r" ?\r?\n(?:(?<=\S\n)|(?<=\S[ \r]\n))(?![\w/ ]{1,32}:)"
    r"(?:(?=[a-z])(?<=[^\n]{32}\n)|"
    r"(?=[A-Za-z]|\d+[^.)])(?:(?<=[^\n]{60}[\w,.]\n)|(?<=[^\n]{60}[\w,.][ \r]\n)))"
)
_TOKEN = re.compile(r"[A-Za-z0-9+/_-]{40,}")
_NOT_TEXT = re.compile("[\x01-\x08\x0e-\x1a\x7f-\x9f\ufffd\ue000-\uf8ff]")
_PHRASE = re.compile(r"[ -~\t\r\n]{16,}")


def plain(text: str) -> View:
    view = spellings(_without_noise(text))[-1].sub(_UNUSUAL, _plain_character)
    blanked = _TOKEN.sub(lambda run: _blank(run) if _is_base64(run[0]) else run[0], view.text)
    return view._replace(text=_MODEL.sub(_blank, MARK.sub(_blank, blanked)))


def unwrapped(view: View) -> View:
    return view.sub(_WRAP, lambda _: " ")


def _blank(match: re.Match[str]) -> str:
    return "~" * len(match[0])


def _without_noise(text: str) -> str:
    """Bytes that are not text spell every short name sooner or later, so only their long runs of text are kept."""
    if len(text) < 64 or 16 * len(_NOT_TEXT.findall(text)) < len(text):
        return text
    pieces: list[str] = []
    done = 0
    for run in _PHRASE.finditer(text):
        pieces += ("~" * (run.start() - done), run[0])
        done = run.end()
    return "".join(pieces).ljust(len(text), "~")


def _is_base64(run: str) -> bool:
    """`search` reads what it decodes to. A path or a file's name has fewer capitals, or nothing else."""
    sample = run[:256]
    capitals, small = sum(map(str.isupper, sample)), sum(map(str.islower, sample))
    return len(run) > 256 or 5 * min(capitals, 2 * small) > len(sample)


@lru_cache(maxsize=4096)
def _plain_character(character: str) -> str:
    """As `fold` does, but without accents, and in the same case."""
    bare = "".join(each for each in unicodedata.normalize("NFD", fold(character)) if not unicodedata.combining(each))
    return bare.upper() if character.isupper() else bare.translate({0x2018: "'", 0x201C: '"', 0x201D: '"'})
