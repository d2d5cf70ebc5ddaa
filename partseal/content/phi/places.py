"""Places smaller than a state: addresses, postcodes, towns, counties, facilities and employers."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import model
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import (
    BODIES,
    CREDENTIALS,
    ENDINGS,
    EPONYMS,
    FACILITIES,
    FACILITY_NAMES,
    FACILITY_PHRASE,
    FUNCTION,
    NAMED_THINGS,
    RELATIONS,
    SERVICES,
    TITLES,
)
from partseal.content.phi.words import Word, Words

_STREETS = "street|avenue|ave|road|rd|boulevard|blvd|lane|parkway|pkwy|highway|hwy|terrace|crescent"
_MAYBE_STREETS = (
    "st|dr|drive|ln|ct|court|way|place|pl|circle|cir|trail|trl|square|sq|loop|close|row|gardens|grove|plaza|pike"
)
_FLAT = r"(?:apt|apartment|suite|ste|unit|flat|floor|fl|lot)\b\.? ?#?|#"
_ADDRESS = re.compile(
    rf"(?<![\w/.-])(?:(?:{_FLAT})\w{{1,5}},? )?\d{{1,6}}[a-z]?(?:-\d{{1,4}})?,? ((?:(?:[a-z][a-z'-]{{0,24}}\.?|\d{{1,3}}(?:st|nd|rd|th)) ){{1,4}}?)"
    rf"(?:({_STREETS})|({_MAYBE_STREETS})|(?=broadway))(?:broadway)?\b(?: (?:{_STREETS})\b)?(?: [ns][ew]\b)?"
    rf"(?:\.?,? (?:{_FLAT}) ?(?:[a-z]?-?\d{{1,5}}[a-z]?|[a-z])\b)?"
)
_CODES = re.compile(
    r"\bp\.? ?o\.? box #?\d{1,7}\b|\b(?:apt|apartment)\.? ?#?\d{1,5}[a-z]?\b"
    r"|\b\d{1,5} (?:broadway|(?:county road|highway|hwy|route) \d{1,4})\b|(?<![\w.])-?\d{1,2}\.\d{4,},? ?-?\d{1,3}\.\d{4,}"
)
_ZIP = r"\d{5}(?:-\d{4})?"
_NAMED_ZIP = re.compile(
    rf"\b(?:zip|postal|post) ?(?:code)?(?: is| of)?[\s:#=\"]{{0,4}}({_ZIP}|[a-z]\w{{1,3}} ?\d\w\w)\b"
)
_POSTCODE = re.compile(
    r"\b(?:[A-Z]{1,2}\d[A-Z\d]? \d[ABD-HJLNP-UW-Z]{2}(?<!\d(?:PT|NP|LP|HR|XL))|[A-Z]\d[A-Z] ?\d[A-Z]\d)\b"
)
_ZIP_FOLLOWS = re.compile(rf"\.?,? {{1,2}}{_ZIP}(?![\w-]|{UNIT})")
_STAYS = re.compile(
    r"\b(?:(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing|ent)|born|raised|grew up|home|moved|moving|relocated|native|originally"
    r"|travell?ed|trip|visiting|vacation\w*|based|located|homeless|apartment|house|farm)(?: alone| independently| back)?"
    r" (?:in|of|to|from|near|outside)|(?:city|town|village|county|hometown|residence|location|birthplace|address|birth) ?:"
    r"|(?:city|town|village|suburb) of)\s{1,4}\Z"
)
_ATTENDS = re.compile(
    r"\b(?:(?:seen|treated|admitted|evaluated|diagnosed|managed|followed|operated|performed|done|presented|hospitali[sz]ed"
    r"|scheduled|care|visit|appointment|surgery|follow-up|check-?up|consult\w*|delivered|born|stay|patient|student|resident"
    r"|resides|lives|works?|worked|working|employed|teaches|teacher|studies|records?|notes?)\b[^.;\n]{0,32} (?:at|@)"
    r"|(?:admitted|transferred|transfer|discharged|presented|brought|taken|airlifted|records) (?:to|from)"
    r"|(?:works?|worked|working) for|employed by|retired from|attends|(?:employer|facility|hospital|school|site) ?:)"
    r"(?: the| our)?\s{1,4}\Z"
)
_PREPOSITIONS = {"in", "at", "from", "to", "near", "of", "outside", "around"}
_SAINTS = {"st", "saint", "mt", "mount", "ft", "fort"}
_AREAS = {"county", "parish", "township", "borough"}
_STREET_WORDS = {*_STREETS.split("|")} - {"lane"}
_PHRASE_STARTS = {*re.findall(r"[a-z]{3,}", FACILITY_PHRASE.pattern)}
_NOT_A_NAME = FUNCTION | TITLES | RELATIONS


def find_addresses(text: str, lower: str) -> Iterator[Span]:
    if not re.search(r"\d", lower):
        return
    for match in _ADDRESS.finditer(lower):
        budget.check()
        named = match[1].replace(".", "").split()
        if re.match(UNIT, " " + match[1]) or any(
            each in FUNCTION and len(each) > 1 and each != "the" for each in named
        ):
            continue
        # `2 view chest CT`, `1 mm ST` and `12 lead in place` end as streets do.
        is_written_so = text[match.start(1)].isupper() and text[slice(*match.span(3))].istitle()
        is_numbered = bool(re.match(r"\d\d", match[0])) and match[3] not in ("ct", "close", "loop", "row", "sq")
        if match[2] or is_written_so or (is_numbered and not SERVICES.intersection(named)):
            yield Span(*match.span(), "place")
    yield from (Span(*match.span(), "place") for match in _CODES.finditer(lower))
    yield from (Span(*match.span(1), "place") for match in _NAMED_ZIP.finditer(lower))
    yield from (Span(*match.span(), "place") for match in _POSTCODE.finditer(text))


def find_facilities(words: Words) -> Iterator[Span]:
    for at, word in enumerate(words.all):
        if word.taken:
            continue
        budget.check(at)
        phrase = word.low in _PHRASE_STARTS and FACILITY_PHRASE.match(words.lower, word.start)
        if phrase or word.low in FACILITIES or word.low in ENDINGS or word.low in _STREET_WORDS:
            first = _first_of_facility(words, at, is_sure=bool(phrase) or word.low in FACILITIES)
            if first is not None:
                yield whole_place(words, first, _last_of_facility(words, at + bool(phrase)))
        elif word.low in _SAINTS and _is_saint(words, at):
            yield whole_place(words, at, _last_of_facility(words, at + 1))


def find_towns(words: Words, ends: set[int], *, surely: bool) -> Iterator[Span]:
    """`ends` are those of street addresses. Jackson and Austin are people too, so most towns wait for the names."""
    for at, word in enumerate(words.all):
        if word.taken or word.low in FUNCTION or (word.traits.common and word.cased and word.text.islower()):
            continue
        budget.check(at)
        lead, last = words[at - 1], _last_of_town(words, at)
        is_after_street = any(word.start - gap in ends for gap in (1, 2, 3))
        if last is None:
            if not (word.proper or word.capital) or word.traits.clinical or _last_of_region(words, at) is not None:
                continue
            last = _last_of_run(words, at)
            is_place = _has_state(
                words, last, needs_zip=not (is_after_street or (word.capital and lead.low in _PREPOSITIONS))
            )
            is_place = is_place or (word.proper and _is_home(words, at) and not word.traits.given)
        else:
            is_proper = word.proper or (last > at and not word.text.islower()) or words[last].proper
            is_place = is_after_street or _has_state(words, last, needs_zip=not (is_proper or word.capital))
            is_place = is_place or ((is_proper or word.capital) and _is_home(words, at))
            if not is_place and is_proper and not words.is_eponym(at, last):
                is_led = lead.low in _PREPOSITIONS and word.follows
                is_person = word.listed and last == at and (surely or lead.low in ("to", "of"))
                is_place = (is_led and not is_person) or (last > at and not word.traits.given)
                is_place = is_place or (
                    not surely and word.capital and not word.listed and not (word.first and word.traits.known)
                )
        if is_place:
            yield whole_place(words, at, last)


def find_attended(words: Words) -> Iterator[Span]:
    """`seen at UCSF` and `works for Acme`: a facility with no word that says so."""
    for at, word in enumerate(words.all):
        lead = words[at - 1 - (words[at - 1].low in ("the", "our"))]
        is_led = lead.low in ("at", "to", "from", "for", "by", "attends") or ":" in word.gap or "@" in word.gap
        if word.taken or not is_led or word.low in _NOT_A_NAME or word.low in SERVICES or word.traits.clinical:
            continue
        budget.check()
        last = _last_of_run(words, at)
        is_named = (
            word.proper
            or (word.capital and (last > at or not word.first))
            or (word.low in FACILITY_NAMES and word.owns)
        )
        is_at = lead.low == "at" and word.follows and word.capital and (word.proper or last > at)
        if is_named and len(word.low) > 2 and (is_at or _ATTENDS.search(words.before(at, 64))):
            if _last_of_region(words, at) != last and not (
                words[last + 1].low in NAMED_THINGS and words.is_eponym(at, last)
            ):
                yield whole_place(words, at, last)


def whole_place(words: Words, first: int, last: int) -> Span:
    """Take in the town, state and ZIP code that follow: `Mercy Hospital in Springfield, IL 62704`."""
    for _ in range(3):
        at = last + 1 + (words[last + 1].low in ("in", "of") and words[last + 1].follows)
        if words[at].taken or words[at].gap not in (" ", ", ", ",", "., "):
            break
        town, state = _last_of_town(words, at), _last_of_state(words, at)
        is_town = town is not None and (words[at].proper or words[town].capital) and not words[at].owns
        if (
            is_town
            and words[at].traits.given
            and town == at
            and (
                (at == last + 1 and _last_of_run(words, at) > at)
                or (len(words[at + 1].low) == 1 and words[at + 1].text.isupper())
            )
        ):
            break  # `at Mercy Hospital, Austin Lee was seen`
        if (found := max(town if is_town and town else -1, -1 if state is None else state)) < 0:
            break
        last = found
    start, end = words.take(first, last)[0], words[last].stop
    if words[last].owns and _last_of_town(words, first) == last and words[first].low not in _SAINTS:
        end = words[last].end
    zip_code = _ZIP_FOLLOWS.match(words.lower, end)
    return Span(start, zip_code.end() if zip_code else end, "place")


def is_region(words: Words, at: int) -> bool:
    return (
        any((_last_of_region(words, first) or -1) >= at for first in range(max(0, at - 2), at))
        or words[at].traits.region
    )


def _is_home(words: Words, at: int) -> bool:
    return (words[at - 1].low in _PREPOSITIONS or ":" in words[at].gap) and bool(_STAYS.search(words.before(at)))


def _is_saint(words: Words, at: int) -> bool:
    """Not `ST elevation`, `St. John's wort` or a `St. Jude valve`."""
    word, name = words[at], words[at + 1]
    if name.gap not in (" ", ". ", ".") or name.taken or name.low in FUNCTION or name.traits.clinical:
        return False
    is_name = (word.capital and name.capital) or (name.proper and (name.listed or name.traits.town or name.owns))
    is_name = is_name or (name.proper and word.low in ("mt", "mount", "saint"))
    return is_name and words[at + 2].low not in ("wort", "valve", "mechanical", "dance", "encephalitis")


def _first_of_facility(words: Words, head: int, *, is_sure: bool) -> int | None:
    first = head
    for at in range(head - 1, max(-1, head - 8), -1):
        word, after = words[at], words[at + 1]
        is_joined = after.gap in (" ", " & ", "-") or (after.gap in (". ", ".") and not after.first)
        if not is_joined or (word.taken and not word.owns):
            break
        if word.low == "and" and (words[at - 1].proper or words[at - 1].owns) and after.owns:
            continue
        if word.low in _NOT_A_NAME or not _may_name_facility(word, words[head]):
            break
        first = at
    while first < head and words[first].first and _is_verb(words[first]):
        first += 1
    named, top = words.all[first:head], words[head]
    if (
        top.capital
        and words[head + 1].low in ("of", "for")
        and words[head + 2].capital
        and (is_sure or top.low == "university")
    ):
        return None if any(each.low in BODIES for each in named) else first
    if not named or (any(each.low in BODIES for each in named) and not is_sure):
        return None
    if words[head + 1].low in BODIES or (
        not is_sure and words[head + 1].low in NAMED_THINGS and words[head + 1].follows
    ):
        return None
    is_led = words[first - 1 - (words[first - 1].low in ("the", "our"))].low in ("at", "from", "to", "in")
    own = [each for each in named if each.low not in SERVICES and not each.traits.clinical]
    is_proper = any(
        each.proper and (each.capital or each.listed or each.traits.town or is_sure or is_led) for each in own
    )
    is_proper = is_proper or any(_last_of_town(words, at) not in (None, at) for at in range(first, head))
    is_proper = is_proper or (top.capital and any(each.text.isupper() and len(each.low) > 1 for each in own))
    if top.low in _AREAS or top.low in _STREET_WORDS:
        return first if is_proper or (top.capital and own) else None
    if is_sure:
        is_usual = any(each.low in FACILITY_NAMES for each in own) and words[first - 1].low not in ("a", "an")
        is_bare = words[first - 1].low in ("at", "from", "to") and top.low not in (
            "clinic",
            "clinics",
            "pharmacy",
            "hospice",
        )
        is_written_so = any(each.capital and (top.capital or not each.first) for each in own)
        return first if is_proper or is_usual or is_written_so or (own and is_bare) else None
    if is_proper and top.low in ("surgery", "practice", "group", "er", "ed", "labs", "office", "house", "med", "va"):
        is_proper = (is_led and not any(each.low in EPONYMS for each in own)) or (top.capital and not named[0].first)
    is_known = named[-1].low == "mass" and top.low in ("general", "gen")
    return first if is_known or (is_proper and (top.capital or is_led)) or (own and is_led and top.capital) else None


def _may_name_facility(word: Word, head: Word) -> bool:
    if word.capital or word.proper or (word.text.isupper() and not head.text.isupper()):
        return not word.traits.clinical or word.capital or word.low == "va"
    return not (head.capital or word.cased or word.traits.clinical or _is_verb(word))


def _is_verb(word: Word) -> bool:
    is_order = word.low in ("call", "contact", "see", "visit", "follow", "continue", "return", "refer", "left", "need")
    return word.traits.known and not word.traits.town and (is_order or word.low.endswith(("ed", "ing")))


def _last_of_facility(words: Words, last: int) -> int:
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
            if word.low == "for" and not (
                after.traits.common and _last_of_run(words, last + 2) > last + 2 and not after.listed
            ):
                break
            last = _last_of_run(words, last + 2)
        elif word.low in FACILITIES or FACILITY_PHRASE.match(words.lower, words[last].start):
            last += 1
        elif FACILITY_PHRASE.match(words.lower, word.start) or (
            word.capital and (word.low in ENDINGS or word.low in ("care", "system"))
        ):
            last += 1
        else:
            break
    return last


def _last_of_run(words: Words, first: int) -> int:
    last = first
    while (
        last - first < 4
        and (word := words[last + 1]).gap in (" ", " & ")
        and not word.taken
        and word.low not in _NOT_A_NAME
    ):
        if not (
            (word.capital or (word.proper and not words[first].capital)) and _last_of_state(words, last + 1) is None
        ):
            break
        last += 1
    return last


def _longest(words: Words, first: int, names: frozenset[str]) -> int | None:
    spelt, last = words[first].low, first if words[first].low in names else None
    for at in range(first + 1, first + 3):
        if not (words[at].follows or (words[at].gap == ". " and not words[at].first)):
            break
        if (spelt := f"{spelt} {words[at].low}") in names:
            last = at
    return last


def _last_of_region(words: Words, first: int) -> int | None:
    return _longest(words, first, model.load().lexicon.regions)


def _last_of_town(words: Words, first: int) -> int | None:
    if words[first].low == "new" and words[first + 1].low == "york":
        return first + 1 + (words[first + 2].low == "city")
    if words[first].text in ("NYC", "nyc"):
        return first
    town, region = _longest(words, first, model.load().lexicon.towns), _last_of_region(words, first)
    is_state = town is not None and region is not None and region >= town and words[first].low != "washington"
    return None if is_state or (town == first and words[first].traits.clinical) else town


def _last_of_state(words: Words, at: int) -> int | None:
    word = words[at]
    if word.low in model.load().lexicon.state_codes or word.low == "dc":
        is_plain = word.low not in FUNCTION and not word.traits.clinical and word.low not in CREDENTIALS
        has_comma = "," in word.gap and word.text.isupper() and words[at - 1].capital
        return at if is_plain or has_comma or _ZIP_FOLLOWS.match(words.lower, word.end) else None
    return _last_of_region(words, at)


def _has_state(words: Words, last: int, *, needs_zip: bool) -> bool:
    state = _last_of_state(words, last + 1) if words[last + 1].gap in (" ", ", ", ",") else None
    if state is None:
        return False
    if _ZIP_FOLLOWS.match(words.lower, words[state].end):
        return True
    return (
        not needs_zip
        and "," in words[last + 1].gap
        and (words[state].low not in CREDENTIALS or (words[last].traits.town and not words[last].listed))
    )
