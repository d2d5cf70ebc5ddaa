"""Dates more exact than a year, and ages over 89, in English text."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import lru_cache

from partseal.content import budget
from partseal.content.phi import model
from partseal.content.phi.numbers import SPOKEN, UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import listed

OLDEST = 89
OLD = r"(?:9\d|1[01]\d)"
WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tues?|wed|thu(?:rs?)?|fri|sat|sun)"

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day"
_ORDINAL = (
    r"(?:(?:twenty|thirty)[ -])?(?:first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf)th"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teenth|twentieth|thirtieth)"
)
_D, _M, _Y = r"(?:3[01]|[12]\d|0?[1-9])", r"(?:1[0-2]|0?[1-9])", r"(?:19|20)\d\d"
_DAY = rf"{_D}(?:st|nd|rd|th)?"
_DAYS = rf"{_DAY}(?: ?(?:-|to|and|&) ?{_DAY})?"
_SPOKEN_YEAR = rf"(?:nineteen|twenty|two thousand(?: and)?)(?:[ -]{SPOKEN}){{1,2}}"
_YEAR = rf"(?:,?\s{{0,3}}(?:of )?(?:{_Y}|'\d\d|{_SPOKEN_YEAR})(?!\d|{UNIT}))"
_ENDS = r"(?=[.,;)]\s|\.?(?:[\r\n\t]|  |$))"  # only then are two digits a year
_TIME = r"(?:t\d\d:?\d\d(?::?\d\d(?:\.\d{1,9})?)?(?:z|[+-]\d\d:?\d\d)?)?"
_WRITTEN = re.compile(
    rf"(?<![a-z0-9])(?:"
    rf"{_D}[-/.]?{_MONTH}[-/.]?(?:{_Y}|\d\d)(?!\d)|(?:{_Y}[-/ ])?{_MONTH}[-/]{_D}(?:[-/](?:{_Y}|\d\d))?(?!\d)"
    rf"|(?<!\d[/.:])(?:{_DAYS}(?:\s{{1,3}}(?:day )?of)?[\s-]{{0,3}}|(?:the )?{_ORDINAL}\s(?:day )?of\s){_MONTH}"
    rf"(?:\.?{_YEAR}| \d\d(?![\w-]|[:/.]\d|{UNIT}| y))?"
    rf"|{_MONTH}[.,]?\s{{0,3}}(?:the )?(?:{_DAYS}|{_ORDINAL}|{SPOKEN}(?:[ -]{SPOKEN})??(?={_YEAR}))"
    rf"(?![a-z0-9]|[./]\d|{UNIT})"
    rf"(?:{_YEAR}|, \d\d{_ENDS})?"
    rf"|{_MONTH}[.\-/]?{_YEAR})"
)
_NUMERIC = re.compile(
    rf"(?<![\d/])(?<!\d\.)(?:{_Y}([-/._]){_M}\1{_D}{_TIME}|(?:{_M}([-/._]){_D}\2|{_D}([-/._]){_M}\3){_Y}"
    rf"|(?<![a-z])(?:{_M}([-/]){_D}\4|{_D}([-/]){_M}\5|(?=\d\d\.\d\d){_D}\.{_D}\.)\d\d"
    rf"|{_D} ?//? ?{_D} ?//? ?{_Y}|{_D}(?://{_D}/|/{_D}//)\d\d"
    rf"|{_M}/{_Y}|(?<![\w-]){_Y}-(?:0[1-9]|1[0-2])(?![\w-])|(?<![\w-])(?:0[1-9]|1[0-2])-{_Y}"
    rf"|(?<![a-z]){_Y}(?:0[1-9]|1[0-2])(?:3[01]|[12]\d|0[1-9])(?:\d{{4}}|\d{{6}})?(?![a-z]))(?!\d|[/.]\d{{1,3}}\b|{UNIT})"
)
_LONG_MONTHS = listed("january february march april august september october november december")
_MISSPELT = re.compile(
    rf"\b(?:{_DAY} (?:of )?([a-z]{{4,10}})\b{_YEAR}?|([a-z]{{4,10}})(?:{_YEAR}| {_DAY}\b(?!{UNIT}){_YEAR}?))"
)
# Versions, ranges and lab values look the same, so these count only after a word that expects a date.
_LOOSE = re.compile(
    r"\b(?:on|since|dated?|dob|d\.o\.b\.?|dos|birth|bday|born|seen|admit|done|due|drawn|appt|lmp|edd|edc"
    r"|(?!\w*(?:creas|reduc|dropp|improv|rang|us|rat)ed)[a-z]{3,12}ed)"
    rf"[\s:]{{1,3}}({_D}\.{_D}\.\d\d|{_D} {_D} (?:{_Y}|\d\d)|{_M}{_D}(?:{_Y}|\d\d)(?<=\d{{6}})|({_M})-({_D}))"
    rf"(?![\w/-]|\.\d|{UNIT}| ?(?:l|x|percent|lpm|liters?|feet|ft)\b)"
)
_SHORT = re.compile(rf"(?<![\w/.+])(\d\d?)/(\d\d?)(?:-\d\d?(?:/\d\d?)?)?(?![\w/+]|\.\d|{UNIT})")
_ALONE = re.compile(
    rf"\b(?:(?:in|since|from|until|till|through|during|by|of|for|early|late|mid|around|before|after)[ -]"
    rf"|(?=last|next|this))((?:(?:last|next|this) )?{_MONTH}|(?:last|next|this) {_WEEKDAY})"
    rf"|\b(?:on|since|until|till?|from|by|for|before|after|through) (the {_D}(?:st|nd|rd|th))"
    r"(?=[.,;)]|\s(?:and|at|for|with|to|when|but|so|i)\b|\s*$)"
    rf"|\b({_D}(?:st|nd|rd|th) (?:inst|ult|of (?:this|last|next) month))\b"
    rf"|\b({WEEKDAY},? (?:the )?{_D}(?:st|nd|rd|th))\b"
    r"|\b((?:christmas(?! disease| factor| tree)|thanksgiving|easter|halloween)(?: eve| \w{0,3}day)?"
    r"|new year'?s (?:eve|day)"
    r"|(?:labor|memorial|independence|boxing|valentine'?s) day)\b"
)
_DATED = re.compile(
    r"\b(?:on|since|from|until|till|thru|through|by|dated?|dob|dos|doa|born|admit\w*|adm|discharged?|d/c'?d?|seen|due"
    r"|as of|started|stopped|placed|done|drawn|scheduled(?: for)?|appt|appointment|visit|f/u|follow[ -]up|lmp|edd|last"
    rf"|surgery|ct|mri|cxr|echo|ekg|ecg|cx|cultures?|died|expired|return|rtc|planned|edc|starting|{WEEKDAY})[\s:,(]{{1,3}}\Z"
)
_SCORED = re.compile(
    r"\b(?:pain|strength|power|grade|score[ds]?|gcs|mmse|moca|apgars?|bp|ratio|murmur|rate[ds]|rating|vision|acuity|va"
    r"|b?i?pap|cpap|psv?|peep|settings?|titers?|titres?|reflexes|pulses|motor|cycles?|day|week|dose|page|[a-z]\d)"
    r"(?:\W{1,3}(?:is|was|of|at|now|to|from|improved|decreased|increased|down|up)){0,3}\W{0,3}\Z"
)
_COUNTED = re.compile(
    r" ?(?:pain|strength|power|murmur|systolic|diastolic|holosystolic|sem\b|ns\b|normal saline|bottles|sets|cultures"
    r"|inch|tsp|daily|prn|po\b|[bt]id\b|nodes|lymph|cores|criteria|of\b|history|hx"
    r"|ago\b|to \d\d?/10\b|bilat|throughout|(?:chest|back|abd\w*) pain)"
)
_OLD_IN_WORDS = r"(?:ninety|(?:one |a )?hundred(?: and)?)(?:[ -](?:one|two|three|four|five|six|seven|eight|nine|ten))?"
_AGE = re.compile(
    rf"(?<![\w.])((?:{OLD}|{_OLD_IN_WORDS})[ -]?(?:(?:years?|yrs?|y)\.?[ -]?(?:old|of age)|y[./]?o[mf]?|y(?= ?[mf]\b))"
    rf"|{OLD}(?:th|st|nd|rd)(?= birthday)|{OLD}(?= ?(?:years?|yrs?)? (?:fe)?male\b)|(?:nonagenarian|centenarian))\b"
    rf"|\b(?:aged?(?: of| is|/sex|/gender)?|turn(?:ed|s|ing)?|in (?:his|her|their)(?: early| late| mid)?"
    rf"|s?hes|(?:s?he|who|patient|pt|mother|father|wife|husband|mom|mum|dad|grand[a-z]{{2,6}}|aunt|uncle|i)"
    rf"(?: is| was| am| will be|'s|'m)(?: now| almost| nearly)?"
    r"|died at|lived to(?: be)?)"
    rf"[\s:=-]{{1,3}}((?:{OLD}|{_OLD_IN_WORDS})s?(?: years old)?|nineties)\b"
    rf"(?![./]\d|(?! ?years?){UNIT}| on (?:ra|room|\d))"
    rf"|(?:^|\b(?:a|this|is|pt|patient|hpi|id)[ :,]{{1,3}})({OLD} ?[mf])\b"
    r"(?= (?:with|w/|p/w|h/o|hx|pmh|who|s/p|here|from|pres|adm)|,)"
    r"|(?<![\w.])(?<!ed )(?<!temp )(?<!\bt )(9[0-5]f|9[1-9]m)\b",  # too cold for a temperature
    re.MULTILINE,
)
_BORN = re.compile(r"\b(?:born(?: in)?|dob|yob|year of birth|birth year)[\s:]{1,3}(19\d\d)\b")


def find_dates(text: str, lower: str) -> Iterator[Span]:
    for match in _WRITTEN.finditer(lower):
        budget.check()
        if _is_date(text, match):
            yield Span(*match.span(), "date")
    for match in _NUMERIC.finditer(lower):
        budget.check()
        if re.search(_Y, match[0]) or not _SCORED.search(_before(match)) or _DATED.search(_before(match)):
            yield Span(*match.span(), "date")
    for match in _MISSPELT.finditer(lower):
        budget.check()
        if _is_misspelt_month(match[1] or match[2]):
            yield Span(*match.span(), "date")
    for match in _LOOSE.finditer(lower):
        if not (match[2] and int(match[3]) - int(match[2]) in (1, 2, int(match[2]))):  # 2-3 and 5-10 are ranges
            yield Span(*match.span(1), "date")
    yield from (Span(*match.span(), "date") for match in _SHORT.finditer(lower) if _is_day(match))
    for match in _ALONE.finditer(lower):
        start, end = match.span(match.lastindex or 0)
        # `this may help`, `in MAR` (the record of medication) and `by OCT` (a scan) name no month.
        word = text[start:end].rpartition(" ")[2]
        if (
            word.istitle()
            or word.lower() not in ("may", "mar", "oct", "dec")
            or re.match(r"(?:in|since) may", match[0])
        ):
            yield Span(start, end, "date")
    yield from (Span(*match.span(match.lastindex or 0), "age") for match in _AGE.finditer(lower))
    yield from (Span(*match.span(1), "date") for match in _BORN.finditer(lower) if shows_great_age(int(match[1])))


def shows_great_age(year_of_birth: int) -> bool:
    return datetime.now(UTC).year - year_of_birth > OLDEST


@lru_cache(maxsize=1024)
def _is_misspelt_month(word: str) -> bool:
    is_word = word in model.load().lexicon.common or word in _LONG_MONTHS
    return not is_word and bool(get_close_matches(word, _LONG_MONTHS, 1, 0.8))


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 40) : match.start()]


def _is_date(text: str, match: re.Match[str]) -> bool:
    """In `type 2 may need` and `sats dec 10`, those words are no months."""
    spelt = text[match.start() : match.end()]
    if not re.fullmatch(
        r"\d\d? (?:may|dec|mar)|(?:may|dec) (?:\d\d?|[a-z]+)", spelt.swapcase() if spelt.isupper() else spelt
    ):
        return True
    return bool(_DATED.search(_before(match)))


def _is_day(match: re.Match[str]) -> bool:
    """Tell `on 3/14` from `pain 3/10`, `1/2 tab` and `5/5 strength`."""
    budget.check()
    first, second, before = int(match[1]), int(match[2]), _before(match)
    if not (first and second) or _SCORED.search(before) or _COUNTED.match(match.string, match.end()):
        return False
    if _DATED.search(before):
        return first <= 12 or (first <= 31 and second <= 12)
    if first > 12 or second > 31:
        return False
    begins_entry = before.rstrip(" -*")[-1:] in "\n" and match.string.startswith((":", " -"), match.end())
    is_padded = match[1][0] == "0" or match[2][0] == "0"
    return begins_entry or is_padded or not _is_measure(first, second, before)


def _is_measure(first: int, second: int, before: str) -> bool:
    if second in (7, 12) and re.search(r"(?:\d|\b(?:for|x|in|after|over|last|past)) ?\Z", before):  # days or months
        return True
    if second % 5 == 0 and before.rstrip().rpartition(" ")[2] in model.load().lexicon.drugs:  # a pill of two drugs
        return True
    is_fraction = first <= second and (second <= 6 or second == 10)
    return is_fraction or (second == 5 and first in (8, 10, 12))  # or a ventilator's pressures
