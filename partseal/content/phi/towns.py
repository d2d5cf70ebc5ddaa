"""Towns, with the state and ZIP code that follow one. A state or a country by itself identifies nobody."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import model
from partseal.content.phi.addresses import ZIP
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import CREDENTIALS, FUNCTION, KIN, ROLES, SAINTS, TITLES, listed
from partseal.content.phi.words import Words

NOT_A_NAME = FUNCTION | TITLES | KIN | ROLES

_ZIP_FOLLOWS = re.compile(rf"\.?,? {{1,2}}{ZIP}(?![\w-]|{UNIT})")
_STAYS = re.compile(
    r"\b(?:(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing|ent)|born|raised|grew up|home|moved|moving|relocated|native"
    r"|originally|travell?ed|trip|vacation\w*|based|located|homeless|apartment|house|farm)"
    r"(?: alone| independently| back)? (?:in|of|to|from|near|outside)|(?:city|town|village|suburb) of"
    r"|(?:city|town|village|county|hometown|residence|birthplace|address|birth) ?:)\s{1,4}\Z"
)
_PREPOSITIONS = listed("in at from to near of outside around")


def find_towns(words: Words, street_ends: set[int], *, surely: bool) -> Iterator[Span]:
    """Jackson and Austin are people too, so before names are sought, take only those that are `surely` towns."""
    for at, word in enumerate(words.all):
        if word.taken or word.low in FUNCTION or (word.traits.common and word.cased and word.text.islower()):
            continue
        budget.check(at)
        is_after_street = any(word.start - gap in street_ends for gap in (1, 2, 3))
        if (last := last_of_town(words, at)) is not None:
            if is_after_street or _is_town(words, at, last, surely=surely):
                yield whole_place(words, at, last)
        elif (word.proper or word.capital) and not word.traits.clinical and last_of_region(words, at) is None:
            last = last_of_run(words, at)
            is_expected = is_after_street or (word.capital and words[at - 1].low in _PREPOSITIONS)
            is_own = word.proper and not word.traits.given and is_home(words, at)
            if is_own or _has_state(words, last, needs_zip=not is_expected):
                yield whole_place(words, at, last)


def whole_place(words: Words, first: int, last: int) -> Span:
    """Take in the town, state and ZIP code that follow: `Mercy Hospital in Springfield, IL 62704`."""
    for _ in range(3):
        at = last + 1 + (words[last + 1].low in ("in", "of") and words[last + 1].follows)
        if words[at].taken or words[at].gap not in (" ", ", ", ",", "., "):
            break
        if not (ends := [each for each in (_last_of_own_town(words, at), _last_of_state(words, at)) if each]):
            break
        last = max(ends)
    start, end = words.take(first, last)
    if last_of_town(words, first) != last or words[first].low in SAINTS:
        end = words[last].stop
    zip_code = _ZIP_FOLLOWS.match(words.lower, end)
    return Span(start, zip_code.end() if zip_code else end, "place")


def last_of_town(words: Words, first: int) -> int | None:
    if words[first].low == "new" and words[first + 1].low.partition("-")[0] == "york":
        return first + 1 + (words[first + 2].low == "city")
    if words[first].low == "nyc":
        return first
    town = _longest(words, first, model.load().lexicon.towns)
    if town is None or (
        town == first and words[first].traits.clinical and (words[first].first or not words[first].capital)
    ):
        return None
    region = last_of_region(words, first)
    return None if region is not None and region >= town and words[first].low != "washington" else town


def last_of_region(words: Words, first: int) -> int | None:
    return _longest(words, first, model.load().lexicon.regions)


def is_in_region(words: Words, at: int) -> bool:
    ends = (last_of_region(words, first) for first in range(max(0, at - 2), at + 1))
    return any(last is not None and last >= at for last in ends)


def last_of_run(words: Words, first: int) -> int:
    """Return the last of the words with capitals that follow one another."""
    for at in range(first + 1, first + 5):
        word = words[at]
        is_name = word.capital or (word.proper and not words[first].capital)
        if word.gap not in (" ", " & ") or word.taken or word.low in NOT_A_NAME or not is_name:
            return at - 1
    return first + 4


def _is_town(words: Words, first: int, last: int, *, surely: bool) -> bool:
    """Of words that the list has as a town. So it has Mobile, Normal and Lyme."""
    word, lead = words[first], words[first - 1].low
    is_proper = (
        word.proper or words[last].proper or (last > first and (not word.text.islower() or lead in _PREPOSITIONS))
    )
    if _has_state(words, last, needs_zip=not (is_proper or word.capital)):
        return True
    if (is_proper or word.capital) and is_home(words, first):
        return True
    if not is_proper or words.is_eponym(first, last):
        return False
    if last > first and not word.traits.given:
        return True
    if lead in _PREPOSITIONS and word.follows:
        may_be_person = word.listed and (surely or lead in ("to", "of"))
        return last > first or not (may_be_person or (surely and last_of_run(words, first) > last))
    return not surely and word.capital and not word.listed and not (word.first and word.traits.known)


def is_home(words: Words, at: int) -> bool:
    return (words[at - 1].low in _PREPOSITIONS or ":" in words[at].gap) and bool(_STAYS.search(words.before(at)))


def _last_of_own_town(words: Words, at: int) -> int | None:
    """In `at Mercy Hospital, Austin Lee was seen`, Austin is no town."""
    last, word, after = last_of_town(words, at), words[at], words[at + 1]
    if last is None or word.owns or not (word.proper or words[last].capital or words[last].proper):
        return None
    has_surname = last_of_run(words, at) > at or (len(after.low) == 1 and after.text.isupper() and after.follows)
    return None if last == at and word.traits.given and has_surname else last


def _last_of_state(words: Words, at: int) -> int | None:
    """IN, OR, MD and CT have other meanings."""
    word = words[at]
    if word.low not in model.load().lexicon.state_codes:
        return last_of_region(words, at)
    if _ZIP_FOLLOWS.match(words.lower, word.end):
        return at
    if word.low in FUNCTION:
        return at if "," in word.gap and word.text.isupper() and words[at - 1].capital else None
    return (
        at if "," in word.gap or not (word.traits.clinical or word.traits.common or word.low in CREDENTIALS) else None
    )


def _has_state(words: Words, last: int, *, needs_zip: bool) -> bool:
    after, town = words[last + 1], words[last]
    if after.gap not in (" ", ", ", ",") or (state := _last_of_state(words, last + 1)) is None:
        return False
    if _ZIP_FOLLOWS.match(words.lower, words[state].end):
        return True
    is_degree = after.low in CREDENTIALS and (town.listed or not town.traits.town)
    return "," in after.gap and not (needs_zip or is_degree)


def _longest(words: Words, first: int, names: frozenset[str]) -> int | None:
    spelt, last = words[first].low, first if words[first].low in names else None
    for at in range(first + 1, first + 3):
        if not (words[at].follows or (words[at].gap == ". " and not words[at].first)):
            break
        if (spelt := f"{spelt} {words[at].low}") in names:
            last = at
    return last
