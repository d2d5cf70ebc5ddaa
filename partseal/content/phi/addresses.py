"""Street addresses, postcodes and coordinates."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi.numbers import UNIT
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import FUNCTION, SERVICES, STREETS, either, listed

ZIP = r"\d{5}(?:-\d{4})?"

_OFTEN_STREETS = listed("st dr drive ln lane court way place pl circle cir trail trl square plaza pike")
_SOMETIMES_STREETS = listed("""
    ct sq loop close row gardens grove run ridge path crossing point hill park view walk mews cove bend hollow alley
    heights landing terr ter
""")
_FLAT = r"(?:apt|apartment|suite|ste|unit|flat|floor|fl|lot)\b\.? ?#?|#"
_ADDRESS = re.compile(
    rf"(?<![\w/.-])(?:(?:{_FLAT})\w{{1,5}},? )?(?P<number>\d{{1,6}})[a-z]?(?:-\d{{1,4}})?,? "
    r"(?P<name>(?:(?:[a-z][a-z'-]{0,24}\.?|\d{1,3}(?:st|nd|rd|th)) ){1,4}?)"
    rf"(?P<kind>{either(STREETS | _OFTEN_STREETS | _SOMETIMES_STREETS)})\b"
    rf"(?: (?:{either(STREETS | _OFTEN_STREETS)})\b)?(?: [ns][ew]\b)?"
    rf"(?:\.?,? (?:{_FLAT}) ?(?:[a-z]?-?\d{{1,5}}[a-z]?|[a-z])\b)?"
)
_OTHER = re.compile(
    r"\b(?:p\.? ?o\.? box #?\d{1,7}|(?:apt|apartment)\.? ?#?\d{1,5}[a-z]?|\d{1,3}(?:st|nd|rd|th) (?:street|avenue|ave)"
    r"|\d{1,5} (?:[nsew]\.? )?(?:broadway|(?:county road|highway|hwy|route|calle|rue) \w{1,16}(?: [nsew]\b)?)"
    r"|(?:(?<=on )|(?<=off )|(?<=near ))(?:i|us|sr)-\d{1,3}"
    r"|(?:county road|highway|hwy|interstate|(?<=on )route|(?<=off )route|rte) \d{1,3}"
    r"|(?:rr|hc|rural route) ?\d{1,3},? box \d{1,5})\b"
    r"|(?<![\w.])-?\d{1,2}\.\d{4,16},? ?-?\d{1,3}\.\d{4,16}"
)
_LABELLED = re.compile(
    rf"\b(?:(?:zip|postal|post) ?(?:code)?(?: is| of)?[\s:#=\"]{{0,4}}({ZIP}|[a-z]\w{{1,3}} ?\d\w\w)\b"
    r"|addr(?:ess)?\*{0,2}:[ *]{0,8}(\d{1,6}[a-z]? [a-z0-9' ]{3,40}?)(?=[,.;\r\n]|  |\Z))"
)
_IN_A_FORM = re.compile(
    r"(?:^|  |\t)\W{0,4}(?:city|(?:home)?town|village|county|street|employer|company|school|facility|work|lives in"
    r"|(?:birth|work)place|place of (?:birth|work|employment))\*{0,2}:[ *]{0,8}"
    r"([a-z][a-z.'&-]{0,24}(?: [a-z.'&-]{1,24}){0,4})(?=[,;\r\n\t]|  | ?\Z)",
    re.MULTILINE,
)
_NO_ANSWER = (FUNCTION - {"of", "and", "the"}) | listed("retired unemployed self-employed disabled student")
_CORNER = re.compile(
    r"\b(?:at|of|near|on) ([A-Z][a-z]{2,16} (?:and|&) \d{1,3}(?:st|nd|rd|th)"
    r"|\d{1,3}(?:st|nd|rd|th) (?:and|&) [A-Z][a-z]{2,16})\b"
)
# The United Kingdom's and Canada's.
_POSTCODE = re.compile(r"\b(?:[A-Z]{1,2}\d[A-Z\d]? \d(?!PT|NP|LP|HR|XL)[ABD-HJLNP-UW-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b")


def find_addresses(text: str, lower: str) -> Iterator[Span]:
    for match in _IN_A_FORM.finditer(lower) if ":" in lower else ():
        answer = match[1].rstrip(".").split()
        if not _NO_ANSWER.intersection(answer) or (len(answer) > 2 and text[slice(*match.span(1))].istitle()):
            yield Span(*match.span(1), "place")
    if re.search(r"\d", lower):
        yield from (Span(*match.span(), "place") for match in _ADDRESS.finditer(lower) if _is_street(text, match))
        yield from (Span(*match.span(), "place") for match in _OTHER.finditer(lower))
        yield from (Span(*match.span(match.lastindex or 0), "place") for match in _LABELLED.finditer(lower))
        yield from (Span(*match.span(1), "place") for match in _CORNER.finditer(text))
        yield from (Span(*match.span(), "place") for match in _POSTCODE.finditer(text))


def _is_title(text: str, match: re.Match[str]) -> bool:
    """In `in 2021 saw Dr. Okafor`, a name follows."""
    after = re.match(r"\.? ([a-z]+)", match.string[match.end() : match.end() + 32])
    is_unlikely = re.fullmatch(r"(?:19|20)\d\d", match["number"]) or not text[slice(*match.span("name"))].istitle()
    return bool(after and after[1] not in FUNCTION and is_unlikely)


def _is_street(text: str, match: re.Match[str]) -> bool:
    """`2 view chest CT`, `1 mm ST` and `12 lead in place` end as streets do."""
    budget.check()
    named = {*match["name"].replace(".", "").split()}
    if re.match(UNIT, " " + match["name"]) or any(len(each) > 1 for each in named & FUNCTION - {"the"}):
        return False
    if match["kind"] == "dr" and _is_title(text, match):
        return False
    if match["kind"] in STREETS or (text[match.start("name")].isupper() and text[slice(*match.span("kind"))].istitle()):
        return not re.match(r"minute|meter|foot", match["name"])
    if re.search(_FLAT, match.string[match.end("kind") : match.end()]):
        return True
    return match["kind"] in _OFTEN_STREETS and len(match["number"]) > 1 and not named & SERVICES
