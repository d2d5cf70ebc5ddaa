"""Ask the model about the words that no rule could place. It costs far more than the rules, so it sees little else."""

import re
from collections import Counter, deque
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import facilities, model, people, towns
from partseal.content.phi.memory import remembered
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import FUNCTION, KIN, SERVICES, listed
from partseal.content.phi.words import Word, Words

_AROUND = 4  # words on each side
_WIDEST = 32
_MAX_ASKED = 2  # about one word in one text
_LAST_LATIN = "\u024f"
# The model learnt from news, and takes a drug that it does not know for a person.
_DOSED = re.compile(rf" \d[\d.,/-]*(?:{UNIT})| (?:po|iv|prn|bid|tid|daily|gtt|drip)\b")
_PRESCRIBES = listed("started start given continue hold held takes taking prescribed stop add adding using dose switch")
_SAYS = listed("is was has had reports states denies presents says said called came lives")


def find_unplaced(words: Words) -> Iterator[Span]:
    asked: Counter[str] = Counter()
    doubtful: deque[int] = deque()
    for at, word in enumerate(words.all):
        budget.check(at)
        if not word.taken and asked[word.low] < _MAX_ASKED and _is_doubtful(words, at):
            asked[word.low] += 1
            doubtful.append(at)
    while doubtful:
        budget.check()
        within = [doubtful.popleft()]
        first, last = _window(words, within[0])
        while doubtful and doubtful[0] <= min(last + 1, first + _WIDEST):
            within.append(doubtful.popleft())
            last = _window(words, within[-1])[1]
        around = words.all[first : last + 1]
        pieces = [piece for word in around for piece in (word.gap[-8:], words.text[word.start : word.stop])]
        scores = _tagged("\0".join(["", *pieces[1:], "."]))
        for at in within:
            if not words[at].taken and (span := _accepted(words, at, scores[at - first])):
                yield span


@remembered
def _tagged(pieces: str) -> list[dict[str, float]]:
    return model.load().tag(pieces.split("\0"))[1::2]


def _is_doubtful(words: Words, at: int) -> bool:
    word = words[at]
    if word.low in towns.NOT_A_NAME or word.traits.clinical or len(word.low) < 2 or word.low > _LAST_LATIN:
        return False
    if word.gap[-1:] == "-" and word.gap[-2:-1].isdigit() and not word.listed:  # CHA2DS2-VASc
        return False
    if not (_may_be_written_name if word.capital else _may_be_plain_name)(words, at):
        return False
    lead = words[at - 1].low if word.follows and not word.listed else ""
    is_drug = lead in _PRESCRIBES or (lead == "on" and not word.capital) or _DOSED.match(words.lower, word.end)
    return not (is_drug or words.is_eponym(at, at) or towns.is_in_region(words, at))


def _may_be_written_name(words: Words, at: int) -> bool:
    word, before, after = words[at], words[at - 1], words[at + 1]
    if words.text.startswith(":", word.end) and not word.proper:
        return False
    if word.proper or not (word.traits.common or (word.first and not word.listed)):
        return True
    if not before.capital and facilities.last_of_name(words, at) is not None:
        return True
    if not word.first and before.low in ("by", "from", "in") and not (after.capital or word.low in SERVICES):
        return True
    if not word.listed or word.low in SERVICES:
        return False
    if word.first:
        return word.owns or after.low in _SAYS or (word.traits.given and word.low not in ("will", "may"))
    # Among other capitals, an everyday word is part of a heading.
    return not ((after.capital and after.follows) or (before.capital and not before.first))


def _may_be_plain_name(words: Words, at: int) -> bool:
    word = words[at]
    if not word.proper:  # son mark
        is_related = words[at - 1].low in KIN and word.follows and word.low not in ("will", "may")
        return is_related and word.traits.given and not word.cased
    is_acronym = word.text.isupper() and not (words[at - 1].text.isupper() or words[at + 1].text.isupper())
    if word.listed or word.traits.town:
        return len(word.low) > (3 if is_acronym else 2)
    is_code = not (word.text.islower() or word.text.isupper()) or "_" in word.gap + words[at + 1].gap[:1]
    is_alone = len(words.all) == 1  # a key, or one of a field's fixed values
    return len(word.low) > (2 if words[at - 1].low in KIN else 3) and not (
        word.cased or is_acronym or is_code or is_alone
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
    word, lead = words[at], words[at - 1 - (words[at - 1].low == "the")].low
    person, place, body = scores["PER"], scores["LOC"], scores["ORG"]
    is_plain = word.traits.common or not (word.capital or word.listed or word.traits.town)
    if _can_only_be_person(words, at):
        person += body + place
    has_capital = word.capital and not word.first
    is_expected = has_capital or lead in KIN
    if person > (0.8 if is_plain and not is_expected else 0.4) or (
        word.traits.given and not word.traits.known and place < 0.5
    ):
        return people.whole_name(words, at)
    if person + place + body > 0.5 and (last := facilities.last_of_name(words, at)) is not None:
        return towns.whole_place(words, at, last)
    is_own = word.capital and not (word.first or word.traits.common or _is_among_drugs(words, at))
    if word.traits.town or is_own or lead in ("at", "from"):
        place += body
    if place + person <= (0.8 if is_plain else 0.5) or (word.traits.common and not has_capital):
        return None
    first = at
    while at - first < 2 and words[first].follows and _leads_name(words[first - 1]):
        first -= 1
    return towns.whole_place(words, first, towns.last_of_run(words, at))


def _can_only_be_person(words: Words, at: int) -> bool:
    """The model often takes a rare name for a company's, so that counts too, unless it may be a place or a drug."""
    word, after = words[at], words[at + 1]
    if word.traits.town or words[at - 1].low in ("at", "from", "in", "near", "outside"):
        return False
    if word.listed and word.proper:
        return True
    if word.capital and not (word.first or word.traits.known or words[at - 1].traits.clinical or after.traits.clinical):
        return True
    if word.proper and word.capital and word.start == 0 and after.gap in (", ", " - ") and after.low in FUNCTION:
        return True  # A message begins with its reader.
    is_pair = word.proper and after.proper and (after.follows or after.gap == ", ") and word.capital and after.capital
    has_initial = len(after.low) == 1 and words.text.startswith(".", after.end)
    is_subject = after.low in _SAYS and (after.low not in ("is", "was", "has", "had") or word.traits.given)
    return is_pair or (after.follows and (is_subject or has_initial))


def _is_among_drugs(words: Words, at: int) -> bool:
    return words[at - 1].traits.clinical or any(words[at - back].low in _PRESCRIBES for back in (1, 2))


def _leads_name(word: Word) -> bool:
    return word.capital and not (word.first or word.taken or word.low in towns.NOT_A_NAME)
