"""Ask the model about the words that no rule could place. It costs far more than the rules, so it sees little else."""

import re
from collections import Counter
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import model, people, places
from partseal.content.phi.memory import remembered
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import FUNCTION, RELATIONS, SERVICES, TITLES
from partseal.content.phi.words import Word, Words

_AROUND = 4  # words on each side
_WIDEST = 32
_MAX_ASKED = 2  # about one word in one text
_DOSED = re.compile(rf" \d[\d.,/-]*(?:{UNIT})| (?:po|iv|prn|bid|tid|daily|gtt|drip)\b")
_GIVEN = {
    "started",
    "start",
    "gave",
    "given",
    "continue",
    "hold",
    "held",
    "takes",
    "taking",
    "on",
    "prescribed",
    "stop",
}


def find_unplaced(words: Words) -> Iterator[Span]:
    asked: Counter[str] = Counter()
    doubtful = []
    for at, word in enumerate(words.all):
        if not word.taken and asked[word.low] < _MAX_ASKED and _is_doubtful(words, at):
            asked[word.low] += 1
            doubtful.append(at)
    while doubtful:
        budget.check()
        first, last = _window(words, doubtful[0])
        count = 1
        while count < len(doubtful) and doubtful[count] <= last + 1 and doubtful[count] - first < _WIDEST:
            last, count = _window(words, doubtful[count])[1], count + 1
        within, doubtful = doubtful[:count], doubtful[count:]
        pieces = [
            piece
            for word in words.all[first : last + 1]
            for piece in (word.gap[-12:], words.text[word.start : word.stop])
        ]
        scores = _tagged("\0".join(["", *pieces[1:], "."]))
        for at in within:
            if not words[at].taken and (span := _accepted(words, at, scores[at - first])):
                yield span


@remembered
def _tagged(pieces: str) -> list[dict[str, float]]:
    return model.load().tag(pieces.split("\0"))[1::2]


def _is_doubtful(words: Words, at: int) -> bool:
    word = words[at]
    if (
        word.low in FUNCTION
        or word.traits.clinical
        or len(word.low) < 2
        or (not word.low.isascii() and word.low > "\u0250")
    ):
        return False
    if word.capital:
        is_label = words.text.startswith(":", word.end) and not word.listed
        is_doubtful = (word.proper and not is_label) or (
            word.traits.given and word.low not in SERVICES and _stands_alone(words, at)
        )
        is_doubtful = is_doubtful or (not word.first and not word.traits.common)
    elif word.proper:
        is_listed = (word.listed or word.traits.town) and len(word.low) > 2
        is_acronym = word.text.isupper() and not (words[at - 1].text.isupper() or words[at + 1].text.isupper())
        is_doubtful = is_listed or (len(word.low) > 4 and not word.cased and not is_acronym)
    else:
        is_doubtful = word.traits.given and not word.cased and words[at - 1].low in RELATIONS - {"pt", "patient"}
        is_doubtful = is_doubtful and word.low not in ("will", "may") and word.follows
    if not is_doubtful or word.low in TITLES or word.low in RELATIONS or _DOSED.match(words.lower, word.end):
        return False
    is_given = words[at - 1].low in _GIVEN and word.follows and not word.listed
    return not (is_given or words.is_eponym(at, at) or places.is_region(words, at))


def _stands_alone(words: Words, at: int) -> bool:
    """Among other capitals, an everyday word is part of a heading."""
    after = words[at + 1]
    is_subject = after.low in ("is", "was", "has", "had", "reports", "states", "denies", "presents") or words[at].owns
    return (
        is_subject
        if words[at].first
        else not ((after.capital and after.follows) or (words[at - 1].capital and not words[at - 1].first))
    )


def _window(words: Words, at: int) -> tuple[int, int]:
    first = last = at
    while at - first < _AROUND and first > 0 and not _begins_sentence(words[first]):
        first -= 1
    while last - at < _AROUND and not words[last + 1].first:
        last += 1
    return first, last


def _begins_sentence(word: Word) -> bool:
    return word.first and ":" not in word.gap


def _accepted(words: Words, at: int, scores: dict[str, float]) -> Span | None:
    word, lead = words[at], words[at - 1].low
    person, place, body = scores["PER"], scores["LOC"], scores["ORG"]
    is_plain = word.traits.common or not (word.capital or word.listed or word.traits.town)
    if word.listed and word.proper and not word.traits.town:
        person += body + place  # the lists already say which kind of name it would be
    if person > (0.8 if is_plain else 0.4):
        return people.whole_name(words, at)
    if word.traits.town or lead in ("at", "from", "in", "near"):
        place += body * (word.capital or word.traits.town)
    if place + person > (0.9 if is_plain else 0.6) and not word.traits.common:
        return places.whole_place(words, at, at)
    return None
