"""Half of an identifier still identifies, so each takes in the neighbours that belong to it."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi.addresses import ZIP
from partseal.content.phi.dates import OLD, WEEKDAY
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Kind, Span
from partseal.content.phi.towns import NOT_A_NAME
from partseal.content.phi.vocabulary import (
    CREDENTIALS,
    ENDINGS,
    LANDMARKS,
    NAMED_THINGS,
    PARTICLES,
    SAINTS,
    SERVICES,
    TRADES,
    listed,
)
from partseal.content.phi.words import Word, Words

_REACH = 3  # words
_QUARTERS = listed("north south east west northern southern eastern western")
_WAYS_AND_HOUSES = listed("st dr drive lane ln court ct way place circle trail home house high")
_ENDS_PLACE = ENDINGS | LANDMARKS | TRADES | _QUARTERS | _WAYS_AND_HOUSES
_BEFORE = {
    "date": re.compile(rf"\b(?:{WEEKDAY}\.?,? )?(?:the (?=\d\d?[snrt])|(?:mid|early|late|last)[ -](?=[a-z]))?"),
    "place": re.compile(r"(?<![\w/.:-])(?!(?:19|20)\d\d )\d{2,5}[a-z]? (?:block of )?(?:[nsew]\.? )?"),
}
# Before a town, a number and words with capitals are a street, whatever they end with.
_STREET = re.compile(
    r"(?<![\w/.:-])(?!(?:19|20)\d\d )\d{1,5} (?:[NSEW]\.? )?(?:[A-Z][a-z]{2,16} (?:\w{1,16} ){0,2})?[A-Z][a-z]{2,16}"
    r"(?: #\w{1,4})?, \Z"
)
_AFTER = {
    "place": re.compile(rf",? {ZIP}(?![\w-]|{UNIT})|,? [a-z]{{1,2}}\d\w? \d[a-z]{{2}}\b"),
    "id": re.compile(rf"(?<=\d{{4}}) \d\d(?![\w/:-]|\.\d|{UNIT}| (?:y|[mf]\b))"),
}
_NUMBER_FOLLOWS = re.compile(rf"[ ,(]{{1,3}}(\d{{5}})(?![\w-]|[.,]\d|{UNIT})")  # a pager or a short record number
_AGE_FOLLOWS = re.compile(
    rf"(?:,? | \(| is (?:now )?| will be )({OLD})"
    r"(?=[,)]|\.(?!\d)| and | \d| on (?!ra|room|\d)|\Z)"
)


def find_edges(words: Words, spans: list[Span]) -> Iterator[Span]:
    starts = [word.start for word in words.all]
    for span in spans:
        budget.check()
        start, end, kind = span
        if kind in ("name", "place"):
            start, end = _with_words(words, span, bisect_left(starts, start), bisect_left(starts, end) - 1)
        if kind == "date" or (kind == "place" and not words.text[start].isdigit()):
            leads = (_BEFORE[kind].match(words.lower, at) for at in range(max(0, start - 20), start))
            start = next((lead.start() for lead in leads if lead and lead.end() == start), start)
        if kind == "place" and (street := _STREET.search(words.text, max(0, start - 48), start)):
            start = street.start()
        if kind in _AFTER and (rest := _AFTER[kind].match(words.lower, end)):
            end = rest.end()
        if kind == "name" and (age := _AGE_FOLLOWS.match(words.lower, end)):
            yield Span(*age.span(1), "age")
        if kind == "name" and (number := _NUMBER_FOLLOWS.match(words.lower, end)):
            yield Span(*number.span(1), "id")
        yield Span(start, end, kind)


def _with_words(words: Words, span: Span, first: int, last: int) -> tuple[int, int]:
    start, end, kind = span
    for at in range(last + 1, last + 1 + _REACH):
        word = words[at]
        is_ending = word.low in _ENDS_PLACE and (
            word.capital or (not word.cased and (kind == "place" or word.low in TRADES | _QUARTERS))
        )
        is_ending = is_ending or (
            kind == "place"
            and word.capital
            and word.low in SERVICES
            and not (words[at + 1].capital and words[at + 1].follows)
        )
        is_ending = is_ending or (kind == "name" and _is_second_name(word, words[at - 1]))
        if word.taken or words.text[end : word.start] not in (" ", " & ") or not (is_ending or _belongs(word)):
            break
        end = words.take(at, at)[1]
    if (owner := _owner(words, kind, first, last)) is not None and words[first].start == start:
        first, start = owner, words.take(owner, first)[0]
    for at in range(first - 1, first - 1 - _REACH, -1):
        word = words[at]
        is_prefix = word.low in (PARTICLES if kind == "name" else SAINTS) and not word.taken
        is_part = is_prefix or (_belongs(word) and not (word.first and word.traits.known and ":" not in word.gap))
        if words.text[word.stop : start] not in (" ", " & ") or not is_part:
            break
        start = words.take(at, at)[0]
    return start, end


def _owner(words: Words, kind: Kind, first: int, last: int) -> int | None:
    """Return where the name begins in `Stone, Gregory` and `Sunrise of Paramus`."""
    word, before = words[first], words[first - 1]
    if kind == "name":
        is_reversed = first == last and word.gap == ", " and word.traits.given and before.traits.surname
        return first - 1 if is_reversed and before.capital and _belongs(before) else None
    owner = words[first - 2]
    is_site = words[first - 3].low in ("at", "to", "from") and owner.rare and not (owner.taken or owner.cased)
    if before.low == "in" and is_site:  # to deaconess in evansville
        return first - 2
    is_linked = before.low in ("of", "on") and word.follows and before.follows
    return first - 2 if is_linked and not owner.first and (_belongs(owner) or _is_acronym(owner, before)) else None


def _is_second_name(word: Word, before: Word) -> bool:
    is_given = word.traits.given and before.traits.given and not (word.cased or word.traits.clinical)
    return is_given and word.low not in NOT_A_NAME and word.low not in ("will", "may")


def _is_acronym(word: Word, neighbour: Word) -> bool:
    return word.text.isupper() and neighbour.text.islower() and word.proper and not word.taken


def _belongs(word: Word) -> bool:
    is_general = any(word.low in each for each in (NOT_A_NAME, SERVICES, CREDENTIALS, NAMED_THINGS))
    if word.taken or word.traits.clinical or is_general or len(word.low) < 2:
        return False
    return word.capital or (word.proper and not (word.cased and word.text.islower()) and len(word.low) > 3)
