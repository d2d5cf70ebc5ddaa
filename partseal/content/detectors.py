"""The built-in detectors. They read folded text, and every repetition is bounded, so their time is linear."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from partseal.content import budget, fields, scanning

# Country and length, from the ISO 13616 registry.
_IBAN_REGISTRY = (
    "ad24 ae23 al28 at20 az28 ba20 be16 bg22 bh22 bi27 br29 by28 ch21 cr22 cy28 cz24 de22 dj27 dk18 do28 ee20 eg29 "
    "es24 fi18 fk18 fo18 fr27 gb22 ge22 gi23 gl18 gr27 gt28 hn28 hr21 hu28 ie22 il23 iq23 is26 it27 jo30 kw30 kz20 "
    "lb28 lc32 li21 lt20 lu20 lv21 ly25 mc27 md24 me22 mk19 mn20 mr27 mt31 mu30 ni28 nl18 no15 om23 pk24 pl28 ps29 "
    "pt25 qa29 ro24 rs22 ru33 sa24 sc31 sd18 se24 si19 sk24 sm27 so23 st25 sv28 tl23 tn24 tr26 ua29 va22 vg24 xk20 ye30"
)
_IBAN_LENGTHS = {entry[:2]: int(entry[2:]) for entry in _IBAN_REGISTRY.split()}
_CARD_ISSUERS = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?|(?:35|6\d)\d{14,17}"
)
_IDENTIFIER = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{32,}")
_SAID = {kind: re.compile(rf"(?:{words})[^0-9]{{0,24}}\Z") for kind, words in fields.WORDS.items()}
_UNIT = re.compile(r" ?(?:mg|mcg|ug|\u03bcg|ml|iu|units|meq|mmol)\b")
_MEASURES = re.compile(r"\b(?:labs?|doses?|dosage|dosing|vitals|levels|values|readings|counts|cbc|bmp|cmp)\W{1,3}\Z")
_DRAWING = re.compile(r"\s(?:d|points|viewbox)=\\?\Z")
_LONGEST_DRAWING = 1 << 16
_GAP = r"[\s_+-]"
CONTEXT = 64  # how far a detector looks to the left of what it finds


class Detector(NamedTuple):
    before: str  # a look-behind
    body: str  # in syntax that `beginnings` understands
    after: str  # a look-ahead of at most two characters
    confirm: Callable[[re.Match[str]], int]  # the true end of the match, or 0 for none
    hint: bytes  # what the text's outline must hold; see `matching.outline`
    first: str = ""  # a class that holds every match's first character, if prose has few such
    kind: str | None = None  # bare digits are too common to count, unless words or a field say that they are this

    def find(self, text: str, numbers: fields.Numbers | None = None) -> Iterator[tuple[int, int]]:
        whole, at = re.compile(f"{self.before}(?:{self.body}){self.after}", re.ASCII), 0
        # `re` skips ahead quickly only for a pattern that begins with a class of characters.
        start = re.compile(f"{self.first}(?<=(?={whole.pattern}).)", re.ASCII) if self.first else whole
        while (found := scanning.search(start, text, at)) and (match := whole.match(text, found.start())):
            budget.check()
            end = self.confirm(match)
            if end and self.kind and match[0].isdigit():
                numbers = numbers or fields.Numbers(text)
                end = end if numbers.of(self.kind).get(match[0], _follows(_SAID[self.kind], match)) else 0
            if end:
                yield match.start(), end
            at = end or match.start() + 1


def _follows(words: re.Pattern[str], match: re.Match[str]) -> bool:
    return bool(words.search(match.string[max(0, match.start() - CONTEXT) : match.start()]))


def _number(match: re.Match[str]) -> int:
    return 0 if _in_identifier(match) else match.end()


def _ssn(match: re.Match[str]) -> int:
    """Redacting a dose, lab values, a table's cells or a drawing would change the data, so those need the words."""
    spelt, text, start = match[0], match.string, match.start()
    if spelt.isdigit() or _follows(_SAID[fields.SSN], match):
        return _number(match)
    quote = max(text.rfind(mark, max(0, start - _LONGEST_DRAWING), start) for mark in "\"'")
    is_something_else = (
        len(spelt) == 10  # with one gap it is as likely a ZIP+4 code
        or "\t" in spelt
        or _UNIT.match(text, match.end())
        or (spelt.count(" ") == 2 and _follows(_MEASURES, match))
        or (quote > 0 and _DRAWING.search(text[max(0, quote - 12) : quote]))
    )
    return 0 if is_something_else else _number(match)


def _address(match: re.Match[str]) -> int:
    # In b'ada@example.org' the apostrophe opens a string.
    quoted = match.string.startswith("'", match.end()) and not match.string.endswith("'", 0, match.start())
    return 0 if quoted and "'" in match[0] else match.end()


def _card(match: re.Match[str]) -> int:
    # A last group of three digits may be the card's own, or its security code.
    for spelt in (match[0], re.sub(rf"{_GAP}\d{{3}}\Z", "", match[0])):
        digits = re.sub(r"\D", "", spelt)
        doubled = (sum(divmod(int(digit) * 2, 10)) for digit in digits[-2::-2])
        if _CARD_ISSUERS.fullmatch(digits) and (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0:
            return 0 if _in_identifier(match) else match.start() + len(spelt)
    return 0


def _iban(match: re.Match[str]) -> int:
    length = _IBAN_LENGTHS.get(match[0][:2], 99)
    kept = [*re.finditer("[a-z0-9]", match[0])][:length]
    if len(kept) < length or match[0][kept[-1].end() :][:1].isalnum() or _in_identifier(match):
        return 0
    number = "".join(str(int(character[0], 36)) for character in kept[4:] + kept[:4])
    return match.start() + kept[-1].end() if int(number) % 97 == 1 else 0


def _in_identifier(match: re.Match[str]) -> bool:
    """UUIDs and hashes hold every run of digits sooner or later."""
    around = _IDENTIFIER.finditer(match.string, max(0, match.start() - CONTEXT), match.end() + CONTEXT)
    return any(found.start() <= match.start() and match.end() <= found.end() for found in around)


def _key(match: re.Match[str]) -> int:
    # `sk-` also begins slugs and class names, which are words.
    return 0 if match[0].startswith("sk-") and not re.search(r"\d", match[0]) else match.end()


BUILT_IN = {
    "us-ssn": Detector(
        r"(?<!\d)",
        rf"\d{{3}}{_GAP}\d\d{_GAP}?\d{{4}}|\d{{5}}[ -]\d{{4}}|\d{{3}} - \d\d - \d{{4}}"
        r"|(?<!\d\.)(?:\d{3}\.\d\d\.\d{4}(?!\.\d)|\d{9})",
        r"(?!\d)",
        _ssn,
        b"0" * 9,
        "[0-9]",
        fields.SSN,
    ),
    "credit-card": Detector(
        r"(?<!\d)",
        rf"(?<!\d\.)[2-6]\d{{12,18}}|[2-6]\d{{3}}(?:{_GAP}{{1,3}}\d{{4}}){{3}}(?:{_GAP}\d{{3}})?"
        rf"|3\d{{3}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}|(?<!\d\.)[2-6]\d{{3}}(?:\.\d{{4}}){{3}}",
        r"(?!\d)",
        _card,
        b"0" * 13,
        "[2-6]",
    ),
    "iban": Detector(r"(?<![a-z0-9])", r"[a-z]{2}\d\d(?:[ -]?[a-z0-9]){11,31}", "", _iban, b"000"),
    "email": Detector(
        r"(?<![a-z0-9._%+-])",
        r"[a-z0-9._%+-]{1,256}(?:'[a-z0-9._%+-]{1,64}){0,2}"
        r"@(?:[^\0-,./:-@\[-`{-\x7f]{1,63}\.){1,8}(?:[a-z]{2,24}|[\u0430-\u044f]{2,8})",
        "",
        _address,
        b"@",
    ),
    "phone": Detector(
        r"(?<![0-9])(?<!\d[.-])",
        r"\+[1-9](?:[ .-]?\d){7,14}|\+[1-9]\d{0,2} ?\(\d{1,4}\)(?:[ .-]?\d){6,10}"
        r"|(?:1[ .-]?)?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]?|[2-9]\d\d[ .-]\d{3}[ .-])\d{4}|\d{10,11}",
        r"(?!\d|[.-]\d)",
        _number,
        b"0" * 8,
        "[0-9+(]",
        fields.PHONE,
    ),
    "api-key": Detector(
        r"(?<![a-z0-9])",
        r"a[ks]ia[a-z0-9]{16}(?![a-z0-9])|gh[pousr]_[a-z0-9]{36,255}|github_pat_[a-z0-9_]{36,255}"
        r"|glpat-[a-z0-9_-]{20,255}|xox[abeprs]-[a-z0-9-]{20,255}|[sr]k_(?:live|test)_[a-z0-9]{16,255}"
        r"|aiza[a-z0-9_-]{35}|sk-[a-z0-9_-]{32,255}|(?:hf|npm)_[a-z0-9]{34,64}"
        r"|-----begin [a-z ]{0,16}private key-----[a-z0-9+/=\s\\]{0,6000}",
        "",
        _key,
        b"",
    ),
}
