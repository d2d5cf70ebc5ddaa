"""Find a filter's matches in a transcript, whose numbers and addresses are not spelt as they would be written."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import accumulate, pairwise

from text_to_num import alpha2digit  # type: ignore[import-untyped]

from partseal.content import budget, fields
from partseal.content.detectors import CONTEXT
from partseal.content.matching import Hit, Matcher, search
from partseal.content.words import WordList

_LANGUAGES = ("en", "de", "es", "fr", "it", "nl", "pt", "da")  # those whose number words text2num knows
_WORD = re.compile(r"\d+|[^\W\d_]+")
_GAP, _GAP_IN_A_SENTENCE = re.compile(r"[\s,./;:()\u2013\u2014-]*"), re.compile(r"[\s,/()\u2013\u2014-]*|\.")
# These count only between two numbers.
_SOUND_ALIKE = {"0": "oh o nero hero", "1": "won", "2": "to too", "3": "free tree", "4": "for", "7": "heaven"}
_SOUND_ALIKE |= {"8": "ate made", "9": "line mine", ",": "dash hyphen uh um"}
_WITHIN = {word: meant for meant, words in _SOUND_ALIKE.items() for word in words.split()}
_WITHIN |= {word: word for word in ("double", "triple", "and")}
_REPEATED = re.compile(r"(double|triple)\W+(\d)")
_SIGNS = re.compile(r"\W+(at|dot|underscore|dash)\W+", re.IGNORECASE)
_SIGN = {"at": "@", "dot": ".", "underscore": "_", "dash": "-"}
_GROUPS = {9: (3, 2, 4), 10: (3, 3, 4), 11: (1, 3, 3, 4), 16: (4, 4, 4, 4)}
# One misheard digit fails a check, and the others are still spoken. So for these detectors a number counts by its
# length: one of these, or at least so many digits after the words that announce it.
_BY_LENGTH = {
    "us-ssn": (range(9, 10), 6, re.compile(fields.WORDS[fields.SSN] + r"|\bsocial\b|\bs\W+s\W+n\b", re.IGNORECASE)),
    "credit-card": (range(13, 1 << 20), 9, re.compile(r"\b(?:card|visa|mastercard|amex)\b", re.IGNORECASE)),
    "phone": (range(9, 13), 7, re.compile(fields.WORDS[fields.PHONE] + r"|\bcall\b", re.IGNORECASE)),
    "iban": (range(0), 12, re.compile(r"\bi\W?ban\b", re.IGNORECASE)),
}
# "At" is often heard as a part of the word beside it, so any spoken domain counts, with the words before it.
_DOMAIN = re.compile(r"(?<!\S)(?:\S+ ){0,2}(?:at )?\S+(?:\.| dot )(?:com|org|net|edu|gov)\b", re.IGNORECASE)
# Whisper drops a repeated digit, so what it wrote as one number may be a digit short, unless that is a date.
_ONE_NUMBER = re.compile(r"(?!\d\d-\d\d-\d{4}\Z|\d{4}-\d\d-\d\d\Z)[\d-]+")
_WORD_BEFORE = re.compile(r"\w+\W{0,3}\Z")
_MISSPELT, _SHORTEST_MISSPELT = 0.88, 7  # a likeness, and the letters from which it is seldom chance

_Edit = tuple[int, int, str]


def matches(text: str, language: str, matchers: Sequence[Matcher]) -> list[Hit]:
    """Return each match in the text as it stands, and as it reads with its spoken numbers and signs written."""
    language = language if language in _LANGUAGES else "en"
    signs = [(*each.span(), _SIGN[each[1].lower()]) for each in _SIGNS.finditer(text)]
    readings: set[tuple[_Edit, ...]] = {(), tuple(signs)}
    hits = [hit for matcher in matchers for hit in _misheard(text, matcher)]
    # A full stop may be a pause in a number, or its end.
    for numbers in {tuple(_numbers(text, language, gap)) for gap in (_GAP, _GAP_IN_A_SENTENCE)}:
        readings |= {numbers, tuple((start, end, _grouped(digits)) for start, end, digits in numbers)}
        hits += _by_length(text, numbers, matchers)
    for edits in readings:
        read, origins = _edited(text, edits)
        found = (hit for hit in search(read, matchers) if hit.start < hit.end)
        hits += (hit._replace(start=origins[hit.start][0], end=origins[hit.end - 1][1]) for hit in found)
    return hits


def _numbers(text: str, language: str, gap: re.Pattern[str]) -> Iterator[_Edit]:
    """Yield each run of numbers, in words or in digits, as its digits alone."""
    runs: list[list[tuple[re.Match[str], bool]]] = [[]]
    for word in _WORD.finditer(text):
        is_number = word[0].isdecimal() or alpha2digit(word[0].lower(), language, 0).isdecimal()
        if runs[-1] and not gap.fullmatch(text, runs[-1][-1][0].end(), word.start()):
            runs.append([])
        if is_number or word[0].lower() in _WITHIN:
            runs[-1].append((word, is_number))
    for run in runs:
        if sure := [at for at, (_, is_number) in enumerate(run) if is_number]:
            first = sure[0] - (sure[0] > 0 and run[sure[0] - 1][0][0].lower() in ("oh", "double", "triple"))
            start, end = run[first][0].start(), run[sure[-1]][0].end()
            said = _WORD.sub(lambda word: _WITHIN.get(word[0], word[0]), text[start:end].lower())
            said = _REPEATED.sub(
                lambda each: each[2] * (2 if each[1] == "double" else 3), alpha2digit(said, language, 0)
            )
            if digits := re.sub(r"\D", "", said):
                yield start, end, digits


def _by_length(text: str, numbers: Sequence[_Edit], matchers: Sequence[Matcher]) -> Iterator[Hit]:
    for matcher in matchers:
        for name in matcher.detectors.keys() & _BY_LENGTH.keys():
            lengths, least, words = _BY_LENGTH[name]
            for start, end, digits in numbers:
                is_short = len(digits) + 1 in lengths and _ONE_NUMBER.fullmatch(text, start, end)
                if (
                    len(digits) in lengths
                    or is_short
                    or (len(digits) >= least and words.search(text, start - CONTEXT, start))
                ):
                    # The word before may be a misheard digit.
                    before = _WORD_BEFORE.search(text, max(0, start - CONTEXT), start)
                    yield Hit(before.start() if before else start, end, matcher.blocks, name)


def _misheard(text: str, matcher: Matcher) -> Iterator[Hit]:
    """Yield addresses that have lost their "at", and listed words that are spelt nearly right."""
    for found in _DOMAIN.finditer(text) if "email" in matcher.detectors else ():
        yield Hit(*found.span(), matcher.blocks, "email")
    listed: dict[str, list[str]] = {}
    # The values that have stand-ins are a list of another kind, and count only as they are spelt.
    for letters in matcher.words.letters if type(matcher.words) is WordList else ():
        listed.setdefault(letters[:2], []).extend([letters] * (len(letters) >= _SHORTEST_MISSPELT))
    words = [*_WORD.finditer(text)] if listed else []
    for at, first in enumerate(words):
        budget.check(at)
        heard = ""
        for last in words[at : at + 3]:
            heard += last[0].lower()
            near = [each for each in listed.get(heard[:2], ()) if abs(len(each) - len(heard)) < 2]
            if get_close_matches(heard, near, 1, _MISSPELT):
                yield Hit(first.start(), last.end(), matcher.blocks)


def _grouped(digits: str) -> str:
    edges = [0, *accumulate(_GROUPS.get(len(digits), (len(digits),)))]
    return "-".join(digits[start:end] for start, end in pairwise(edges))


def _edited(text: str, edits: Sequence[_Edit]) -> tuple[str, list[tuple[int, int]]]:
    """Return the new text, and for each of its characters the span that it came from."""
    pieces, origins, done = list[str](), list[tuple[int, int]](), 0
    for start, end, new in (*edits, (len(text), len(text), "")):
        pieces += (text[done:start], new)
        origins += [*pairwise(range(done, start + 1)), *[(start, end)] * len(new)]
        done = end
    return "".join(pieces), origins
