"""Numbers and codes that point at one person, and their addresses on a network."""

import ipaddress
import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.detectors import BUILT_IN
from partseal.content.phi.spans import Span

UNIT = (
    r" ?(?:%|(?:[mnpu\u03bck]?g|mcg|gm|[mdu\u03bc]l|cc|iu|u|units?|meq|mmol|[u\u03bc]mol|mmhg|cmh2o|[cm]m|lbs?|kcal|bpm"
    r"|tabs?|tablets?|caps?|puffs?|drops|copies|cells|cfu|colonies|gy|cgy|miu|times|hours?|hrs?|min|minutes|days?"
    r"|weeks?|wks?|months?|years?|patients|people|cases|participants|tokens|bytes|ms|steps)"
    r"(?![a-z0-9])|/ ?[mu\u03bcd]?[lm])"
)
SPOKEN = (
    r"(?:zero|oh|one|two|three|ten|eleven|twelve|(?:four|six|seven|nine)(?:teen)?|five|eight(?:een)?|(?:thir|fif)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)\b"
)
_NUMBER_WORD = r"(?:numbers?|num|nbr|no|id|identifier|code|#)"
# These name an identifier by themselves.
_NAMES_ONE = (
    r"mrn|mr ?#|urn|ssn|ss ?#|social security|npi|dea|vin|csn|fin|mbi|hicn|nhs|udi|imei|s/n|sn|id|identifier|acct"
    r"|accession|passport|licen[sc]e|lic|plates?|serial(?! [a-z]{4})|medicare|medicaid|med(?:ical)?\.? ?rec(?:ord)?"
    r"|emr|ehr|badge|room|rm"
)
# These do so with a word for number, or before a longer value.
_MAY_NAME_ONE = (
    r"account|record|chart|policy|member(?:ship)?|subscriber|beneficiary|group|insurance|ins|plan|claim|case|patient|pt"
    r"|hospital|encounter|visit|specimen|sample|certificate|cert|device|implant|badge|employee|student|subject|study"
    r"|participant|ref(?:erence)?|auth(?:orization)?|order|rx|prescription|invoice|registration|tag|card|dl|unit|lot"
    r"|run|report|file|ticket|confirmation|trial|transmitter|number|no\.|hosp|band|page"
)
_CALLS = r"phone|ph|tel(?:ephone)?|cell|mobile|fax|pager|pgr|beeper|call(?:back|ed)?|contact|reached|ext(?:ension)?"
_FILLER = rf"(?:[\s:=.,(\"'*-]{{0,4}}(?:{_NUMBER_WORD}|is|was|of|as|at|on)(?![a-z])){{0,3}}[\s:=.(\"'*_-]{{0,6}}"
_VALUE = (
    r"(?:(?:[a-z]{2} (?=[a-z]{3} ))?[a-z]{1,4}[ -](?=\d))?[a-z0-9]{1,40}"
    r"(?:(?:[-/_.]|(?<=\d) (?=\d{3}|\d\d \d)|(?<=\d \d\d) (?=\d\d\b))[a-z0-9]{1,16}){0,7}"
)
_LABEL = re.compile(rf"(?<![a-z0-9])(?:({_NAMES_ONE})|({_MAY_NAME_ONE}))(?:(?<=#)|(?![a-z]))({_FILLER})")
_LABELLED = re.compile(rf"(?!(?:in|on|at|to|for|and|or|by|from|with|has|had|age|aged|day|per) ){_VALUE}")
_CALLED = re.compile(
    rf"\b(?:{_CALLS})\b{_FILLER}((?:\(?\+?\d{{1,5}}\)?[ .-]?){{0,4}}\d{{3,8}})(?![\w/:]|{UNIT})|\b(x\d{{4,5}})\b"
)
_PHONE = re.compile(
    r"(?<![\w.-])(?:(?:\+?1[ .-]?)?(?:\(\d{3}\)[ .-]?|\d{3}[./-])\d{3}[ .-]\d{4}|0\d{2,4} \d{3,4} ?\d{3,4}"
    r"|[2-9]\d\d[ -][2-9]\d{6}|[2-9]\d{5}-\d{4}"
    rf"|[2-9]\d\d-(?!\d\d[05]0)\d{{4}})(?: ?(?:x|ext\.?) ?\d{{1,5}})?(?![\w-]|{UNIT})"
)
_CODE = re.compile(r"(?<![\w#$<>=^+-])(?<!\d[.,/])#?[a-z0-9]{1,24}(?:-[a-z0-9]{1,16}){0,5}(?![\w-]|[.,/]\d)")
_FOUR_DIGITS = re.compile(r"\d(?:[a-z-]{0,3}\d){3}")
# Trials, gene variants, standards, ranges of values and of years, and doses.
_PUBLIC_CODE = re.compile(
    r"(?:nct|isrctn|rs|pmc|iso|rfc|cve|icd|keynote|checkmate|sha|gpt|claude|gemini)[\d-].*|\d{1,6}-\d{1,4}0|[1-9]\d{0,3}-[1-9]\d{0,3}"
    r"|\d+(?:-\d+)*-?(?:[mu]?g|mcg|ml|iu|u|units?|k|cc|meq)|[a-z]?\d+(?:del|ins|dup)\w*"
    r"|[a-z]\d{1,5}[a-z]|(?:[a-z]\d){2,}[a-z\d]*"
)
_MEASURED = re.compile(
    r"\b(?:snomed(?: ct)?|sct|loinc|rxnorm|rxcui|ndc|cpt|hcpcs|icd\S{0,6}|pmid|doi|isbn|omim"
    r"|plts?|platelets?|wbc|rbc|anc|count"
    r"|load|vl|rna|dna|hcg|ck|cpk|bnp|ferritin|dimer|afp|titer|level|labs?|doses?|vitals|total|cost|population)"
    r"(?:\W{1,3}(?:code|is|was|of|at|to|peaked|rose))*\W{0,3}\Z"
)
_URL = re.compile(
    r"\b(?:(?:https?|ftp)://|www\.)[^\s<>\"'|^]{1,2048}(?<![.,;:!?)\]}])"
    r"|(?<![\w@./-])(?:[a-z0-9-]{1,63}\.){1,4}(?:com|org|net|edu|gov|nhs\.uk|co\.uk)\b(?:/[^\s<>\"']{0,2048}(?<![.,;:!?)]))?"
)
_VOCABULARY_HOST = re.compile(
    r"(?:https?://)?(?:[\w-]+\.)*(?:hl7\.org|loinc\.org|snomed\.info|unitsofmeasure\.org|w3\.org|nlm\.nih\.gov|nema\.org"
    r"|json-schema\.org|schema\.org|ama-assn\.org|who\.int|a2a-protocol\.org|modelcontextprotocol\.io)(?:[/#][\w./#-]*)?"
)
_IP = re.compile(r"(?<![\w.:])(?:\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}(?![\w:]))")
_OTHER = re.compile(
    r"\b[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5}\b"  # a device's hardware address
    r"|\b(?=[a-z]{0,16}\d)(?=\d{0,16}[a-z])[a-hj-npr-z0-9]{12}\d{5}\b"  # a vehicle's number
    r"|\b\d[a-z][a-z0-9]\d-?[a-z][a-z0-9]\d-?[a-z]{2}\d\d\b"  # a Medicare beneficiary's
    r"|(?<=ed by )[a-z]{5,16}\d{1,3}\b"  # a login
    r"|\(01\)\d{14}(?:\(\d\d\)[a-z0-9]{1,20}){0,4}"  # a device's bar code
    r"|(?:\bx{3}-x{2}-|\*{3}-\*{2}-)\d{4}\b"
)
_DICTATED_NUMBER = re.compile(rf"\b{SPOKEN}(?:[ -](?:(?:dash|double|hundred) )?{SPOKEN}){{4,24}}")
_DICTATED_EMAIL = re.compile(
    r"\b[\w.]{1,32}(?: (?:dot|underscore|dash) \w{1,32}){0,3} [(\[]?at[)\]]? \w{1,32}(?: [(\[]?dot[)\]]? \w{1,32}){0,2}"
    r" [(\[]?dot[)\]]? (?:com|org|net|edu|gov|uk)\b"
)
_HANDLE = re.compile(
    r"\b(?:instagram|insta|ig|twitter|tiktok|facebook|snapchat|telegram|venmo|handle|user ?name|login)\b"
    r"(?:[a-z :]{1,12}(@[\w.]{2,32}\w)|(?: is |: ?| )([a-z][\w.]{0,32}[\d_.]\w{1,32}))"
)
# A photograph's or a recording's file, if it is numbered.
_RECORDING = re.compile(r"(?<![\w-])(?=[\w-]{0,64}\d{3})[\w-]{3,64}\.(?:jpe?g|png|heic|tiff?|dcm|wav|mp[34]|mov)\b")
_REFERENCE = re.compile(r"\b(?:patient|relatedperson|practitioner|encounter)/([a-z.-]{0,32}\d[a-z\d.-]{0,64})(?<!\.)")
_LAST_DIGITS = re.compile(
    r"\b(?:end(?:s|ing) (?:in|with)|last (?:4|four)(?: digits)?(?: of [a-z ]{1,16})?)[a-z :]{1,6}(\d{4})\b"
)


def find_numbers(lower: str) -> Iterator[Span]:
    yield from find_certain(lower)
    for match in _URL.finditer(lower) if "." in lower else ():
        if not _VOCABULARY_HOST.fullmatch(match[0]):
            yield Span(*match.span(), "url")
    yield from (Span(*match.span(), "id") for match in _DICTATED_NUMBER.finditer(lower))
    yield from (Span(*match.span(match.lastindex or 0), "id") for match in _HANDLE.finditer(lower))
    if "dot" in lower:
        yield from (Span(*match.span(), "email") for match in _DICTATED_EMAIL.finditer(lower))
    if not any(digit in lower for digit in "0123456789"):
        return
    for name in ("credit-card", "iban"):
        yield from (Span(*span, "id") for span in BUILT_IN[name].find(lower))
    for match in _CALLED.finditer(lower):
        if (digits := sum(map(str.isdigit, match[match.lastindex or 0]))) >= 7 or (
            digits >= 4 and match[0].startswith(("pager", "pgr", "beeper", "ext", "x"))
        ):
            yield Span(*match.span(match.lastindex or 0), "phone")
    yield from (Span(*match.span(), "phone") for match in _PHONE.finditer(lower) if not _is_measured(match))
    yield from (Span(*match.span(), "ip") for match in _IP.finditer(lower) if _is_address(match[0]))
    yield from _labelled(lower)
    yield from (Span(*match.span(), "id") for each in (_OTHER, _RECORDING) for match in each.finditer(lower))
    yield from (Span(*match.span(1), "id") for each in (_LAST_DIGITS, _REFERENCE) for match in each.finditer(lower))
    yield from (Span(*match.span(), "id") for match in _CODE.finditer(lower) if len(match[0]) > 4 and _is_code(match))


def find_certain(lower: str) -> Iterator[Span]:
    """Yield what is an identifier even inside a machine's own id, which any other number may be part of."""
    if "@" in lower:
        yield from (Span(*span, "email") for span in BUILT_IN["email"].find(lower))
    for match in re.finditer(r"(?<![a-z0-9])(?:mrn[\s:#=_-]{0,3})([a-z]{0,4}-?\d{4,16})(?![a-z0-9])", lower):
        yield Span(*match.span(1), "id")
    if _FOUR_DIGITS.search(lower):
        yield from (Span(*span, "ssn") for span in BUILT_IN["us-ssn"].find(lower))
        yield from (Span(*span, "phone") for span in BUILT_IN["phone"].find(lower))


def _labelled(lower: str) -> Iterator[Span]:
    for label in _LABEL.finditer(lower):
        budget.check()
        if not (value := _LABELLED.match(lower, label.end())) or re.match(UNIT, lower[value.end() : value.end() + 16]):
            continue
        digits, is_named = sum(map(str.isdigit, value[0])), label[1] or re.search(_NUMBER_WORD, label[3])
        is_year = re.fullmatch(r"(?:19|20)\d\d(?:-(?:19|20)?\d\d)?", value[0]) and not re.search("[:#]", label[3])
        if is_year or _is_quantity(value[0]):
            continue
        if digits >= 5 or (is_named and (digits >= 3 or (digits and len(value[0]) >= 6 and " " not in value[0]))):
            start = value.start() - lower.endswith("#", 0, value.start())
            yield Span(start, value.end(), "ssn" if label[0].startswith(("ss", "social")) else "id")


def _is_quantity(value: str) -> bool:
    return bool(re.fullmatch(rf"\d{{1,3}}[./]\d{{1,3}}|[\d./-]+(?:{UNIT}|-?years?-old|yo)|covid-19", value))


def _is_code(match: re.Match[str]) -> bool:
    code = match[0]
    if code.isalpha() or not _FOUR_DIGITS.search(code):
        return False
    budget.check()
    if (
        _PUBLIC_CODE.fullmatch(code)
        or _is_measured(match)
        or re.match(UNIT, match.string[match.end() : match.end() + 16])
    ):
        return False
    digits = sum(map(str.isdigit, code))
    if code[0] == "#" or match.string.endswith("# ", 0, match.start()):
        return True
    if code.isdigit():
        return digits >= 6 and not code.endswith("000")
    # A longer run of letters is a word, and a longer code is a hash or a UUID.
    return digits >= 5 and len(code) <= 24 and not re.search("[a-z]{6}", code)


def _is_measured(match: re.Match[str]) -> bool:
    return bool(_MEASURED.search(match.string[max(0, match.start() - 32) : match.start()]))


def _is_address(spelt: str) -> bool:
    try:
        return not ipaddress.ip_address(spelt).is_loopback
    except ValueError:
        return False
