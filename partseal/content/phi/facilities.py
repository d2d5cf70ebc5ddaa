"""Hospitals, clinics, schools, employers, counties and streets that have a name of their own."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import model
from partseal.content.phi.spans import Span
from partseal.content.phi.towns import (
    NOT_A_NAME,
    is_home,
    is_in_region,
    last_of_region,
    last_of_run,
    last_of_town,
    whole_place,
)
from partseal.content.phi.vocabulary import (
    AREAS,
    BODIES,
    ENDINGS,
    EPONYMS,
    ESTATES,
    FACILITIES,
    FACILITY_NAMES,
    FACILITY_PHRASE,
    FUNCTION,
    LANDMARKS,
    NAMED_THINGS,
    SAINTS,
    SERVICES,
    STREETS,
    TITLES,
    TRADES,
    WEAK_ENDINGS,
    listed,
)
from partseal.content.phi.words import Word, Words

_ATTENDS = re.compile(
    r"\b(?:(?:seen|treated|admitted|evaluated|diagnosed|managed|followed|operated|performed|done|hospitali[sz]ed|care"
    r"|visit|appointment|surgery|follow-up|check-?up|consult\w*|born|stay|patient|pt|student|resident|resides|lives"
    r"|works?|working|teaches|teacher|studies|records?|notes?)\b(?:[^.;\n]|(?<![a-z]{4})\.){0,32} (?:at|@)"
    r"|(?:\w+ed|is|now) (?:at|@)|(?:labs|results|sent|call(?:ed)?|fax) (?:to|from)"
    r"|(?:admitted|transferred|transfer|discharged|presented|brought|taken|airlifted|records|faxed)"
    r" (?:to|from)"
    r"|(?:works?|worked|working) for|employed by|retired from|attends|(?:employer|facility|hospital|school) ?:)"
    r"(?: the| our)?\s{1,4}\Z"
)
_WORKS = re.compile(
    r"\b(?:(?:works?|worked|working|job|student|teaches|teacher|employed) at|employed by|retired from) \Z"
)
_PHRASE_STARTS = {*re.findall(r"[a-z]{3,}", FACILITY_PHRASE.pattern)}
_HEADS = FACILITIES | ENDINGS | WEAK_ENDINGS | AREAS | STREETS | LANDMARKS | TRADES
_LEADS_PLACE = listed("at from to in near")
_ORDERS = listed("call contact see visit follow continue return refer left need attend")
_NAMED_FOR_SAINTS = listed("wort valve mechanical dance encephalitis")


def find_facilities(words: Words) -> Iterator[Span]:
    for at, word in enumerate(words.all):
        if word.taken:
            continue
        budget.check(at)
        is_phrase = word.low in _PHRASE_STARTS and bool(FACILITY_PHRASE.match(words.lower, word.start))
        if is_phrase or word.low in _HEADS:
            first = _first(words, at)
            if _is_named(words, first, at, is_sure=is_phrase or word.low in FACILITIES):
                yield whole_place(words, first, _last(words, at + is_phrase))
        elif word.low in SAINTS and _is_saint(word, words[at + 1], _lead(words, at)):
            if words[at + 2].low in _NAMED_FOR_SAINTS:
                words.take(at, at + 1)
            else:
                yield whole_place(words, at, _last(words, at + 1))


def find_attended(words: Words) -> Iterator[Span]:
    """`seen at UCSF` and `works for Acme`: a facility with no word that says so."""
    for at, word in enumerate(words.all):
        lead = _lead(words, at)
        is_led = lead in ("at", "to", "from", "for", "by", "attends") or ":" in word.gap or "@" in word.gap
        if not is_led or word.taken or word.low in FUNCTION or word.low in TITLES:
            continue
        budget.check()
        if not word.cased and (last := _last_of_employer(words, at)) is not None:
            yield whole_place(words, at, last)
            continue
        last = _last_attended(words, at)
        named = words.all[at : last + 1]
        if not (own := _own(named)) or last_of_region(words, at) == last or _names_a_thing(words, at, last):
            continue
        is_proper = any(each.proper and len(each.low) > 2 for each in own)
        is_written_so = any(each.capital for each in own) and (last > at or not word.first)
        is_at = lead == "at" and word.follows and is_written_so and (is_proper or last > at or word.capital)
        may_be_one = (
            is_proper
            or is_written_so
            or words[last].low in _HEADS
            or (word.rare and not word.cased and len(word.low) > 3)
        )
        may_be_one = may_be_one or (word.text.isupper() and len(word.low) > 2 and words[at - 1].text.islower())
        if is_at or (may_be_one and _ATTENDS.search(words.before(at, 72))):
            yield whole_place(words, at, last)


def last_of_name(words: Words, first: int) -> int | None:
    """Return the end of several words with capitals inside a sentence, unless medicine has them as a term."""
    word = words[first]
    if not word.capital or word.taken or word.first or word.low in NOT_A_NAME:
        return None
    named = words.all[first : (last := last_of_run(words, first)) + 1]
    is_term = any(each.traits.clinical or each.low in NAMED_THINGS or each.low in BODIES for each in named)
    if last == first or is_term or words.is_eponym(first, last) or is_in_region(words, last):
        return None
    return last if 2 * len(_own(named)) > len(named) else None


def _lead(words: Words, at: int) -> str:
    return words[at - 1 - (words[at - 1].low in ("the", "our"))].low


def _own(named: list[Word]) -> list[Word]:
    """Leave out the words that any facility could have, as in `Heart Failure Clinic`."""
    general = (SERVICES, FACILITIES, NOT_A_NAME)
    return [each for each in named if not (each.traits.clinical or any(each.low in words for words in general))]


def _names_a_thing(words: Words, first: int, last: int) -> bool:
    is_thing = words[last].low in NAMED_THINGS or words[last + 1].low in NAMED_THINGS
    return is_thing and (words[first].low in EPONYMS or words.is_eponym(first, last))


def _last_of_employer(words: Words, first: int) -> int | None:
    """Without capitals, `works at dollar tree` differs from `works at a bakery` only by the article."""
    last = None
    for at in range(first, first + 3) if _WORKS.search(words.before(first)) else ():
        word = words[at]
        if word.taken or not word.follows or word.low in NOT_A_NAME or not _own([word]) or _is_verb(word):
            break
        last = at
    return last


def _last_attended(words: Words, first: int) -> int:
    if words[first].cased:
        return last_of_run(words, first)
    last = first
    for at in range(first + 1, first + 4):
        word = words[at]
        if word.gap not in (" ", " & ") or word.taken or word.low in NOT_A_NAME or _is_verb(word):
            break
        if word.proper or word.owns or word.low in _HEADS:
            last = at
    return last


def _is_saint(saint: Word, name: Word, lead: str) -> bool:
    """Not `ST elevation`."""
    if name.gap not in (" ", ". ", ".") or name.taken or name.low in FUNCTION or name.traits.clinical:
        return False
    if (saint.capital and name.capital) or (lead == "at" and not name.traits.common):
        return True
    if name.low[-1:] == "s" and name.low[:-1] in model.load().lexicon.given and not name.traits.common:  # st vincents
        return True
    return name.proper and (name.listed or name.traits.town or name.owns or saint.low not in ("st", "ft"))


def _first(words: Words, head: int) -> int:
    first = head
    for at in range(head - 1, max(-1, head - 8), -1):
        word, after = words[at], words[at + 1]
        if word.taken or not (after.gap in (" ", " & ", "-") or (after.gap in (". ", ".") and not after.first)):
            break
        if word.low == "and" and words[at - 1].proper and after.owns:  # Brigham and Women's
            continue
        if (word.low in NOT_A_NAME and word.text != "MD") or not _may_name(word, words[head]):
            break
        first = at
    while first < head and words[first].first and _is_verb(words[first]):
        first += 1
    return first


def _may_name(word: Word, head: Word) -> bool:
    if word.capital or word.proper or (word.text.isupper() and not head.text.isupper()):
        return not word.traits.clinical or word.capital or word.text in ("VA", "MD")
    return not (head.capital or word.cased or word.traits.clinical or _is_verb(word))


def _is_verb(word: Word) -> bool:
    return word.traits.known and not word.traits.town and (word.low in _ORDERS or word.low.endswith(("ed", "ing")))


def _is_named(words: Words, first: int, at: int, *, is_sure: bool) -> bool:
    """`is_sure` says that the word at `at` can only be a facility, as `hospital` can and `general` cannot."""
    named, head, after = words.all[first:at], words[at], words[at + 1]
    if after.low in BODIES or (not is_sure and any(each.low in BODIES for each in named)):
        return False
    if head.capital and after.low in ("of", "for") and words[at + 2].capital and (is_sure or head.low == "university"):
        return True
    if (is_sure or head.low in ("office", "practice")) and words[at - 1].taken and words[at - 1].owns and head.capital:
        return True  # Dr. Okafor's Office
    is_hospital = head.low in ("hospital", "medical") and is_sure and head.capital
    if is_hospital and any(each.capital and not (each.first or each.low in SERVICES) for each in named):
        return True  # Resurrection Medical Center, although that word ends as clinical ones do
    if not (own := _own(named)) or (not is_sure and after.follows and after.low in NAMED_THINGS):
        return False
    is_home_or_site = _lead(words, first) == "at" or is_home(words, first)
    if head.low in LANDMARKS and head.traits.surname and named[-1].traits.given and not is_home_or_site:
        return False  # Grace Park
    is_led = _lead(words, first) in _LEADS_PLACE or is_home_or_site or (head.low in LANDMARKS and own[-1].proper)
    is_proper = (
        any(each.proper and (is_sure or is_led or each.capital or each.listed or each.traits.town) for each in own)
        or any(last_of_town(words, each) not in (None, each) for each in range(first, at))
        or (head.capital and any(each.text.isupper() and len(each.low) > 1 for each in own))
    )
    if head.low in AREAS or head.low in STREETS:
        return is_proper or head.capital
    if is_sure:
        is_usual = any(each.low in FACILITY_NAMES for each in own) and words[first - 1].low not in ("a", "an")
        leads = ("at",) if head.low in ("clinic", "pharmacy", "hospice") else ("at", "from", "to")
        is_bare = words[first - 1].low in leads and not head.cased
        is_written_so = any(each.capital and (head.capital or not each.first) for each in own)
        return is_proper or is_usual or is_bare or is_written_so
    if head.low in WEAK_ENDINGS and any(each.low in EPONYMS for each in own):  # Mohs surgery
        return False
    if is_proper and (head.capital or is_led):
        return True
    is_usual = head.low in ESTATES or (head.low in ENDINGS and own[-1].low in FACILITY_NAMES)
    if is_usual and is_led and not head.cased and words[first - 1].low != "the":  # from sunny acres, at mercy general
        return True
    return (is_led and head.capital) or (named[-1].low == "mass" and head.low in ("general", "gen"))


def _last(words: Words, last: int) -> int:
    for _ in range(6):
        word, after = words[last + 1], words[last + 2]
        if word.taken or not (word.follows or word.gap == " & "):
            break
        if (
            word.low in ("of", "for")
            and after.follows
            and after.capital
            and not after.taken
            and after.low not in TITLES
        ):
            end = last_of_run(words, last + 2)
            # Hospital for Special Surgery, but not `at Mercy Hospital for Crohn's`.
            if word.low == "for" and not (after.traits.common and not after.listed and end > last + 2):
                break
            last = end
        elif (
            word.low in FACILITIES
            or any(FACILITY_PHRASE.match(words.lower, each.start) for each in (words[last], word))
            or (word.capital and word.low in ENDINGS)
        ):
            last += 1
        else:
            break
    return last
