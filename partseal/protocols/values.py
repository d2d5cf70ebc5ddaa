"""JSON and base64, read in the one way that every agent would read them, or not at all."""

import math
import re
from codecs import BOM_UTF8
from decimal import Decimal

import jiter
import pybase64

from partseal.model.json_size import holds_more_values
from partseal.model.part import Json
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit
from partseal.protocols.messages import Limits

_POSITION = re.compile(r" at line \d+ column \d+$")
_CAUSES = {
    "EOF": "it ends too soon",
    "expected value": "expected a value, which NaN, Infinity and comments are not",
    "trailing comma": "a comma is followed by nothing",
    "trailing characters": "something follows the document",
    "control character": "a control character must be escaped",
    **dict.fromkeys(("unexpected end of hex escape", "lone leading surrogate"), "lone surrogates are not text"),
}
_FROM_URL_SAFE = str.maketrans("-_", "+/")


def parse_json(text: bytes, limits: Limits) -> Json:
    """Parse UTF-8 JSON that has no duplicate key, NaN or lone surrogate."""
    if holds_more_values(text, limits.values):
        raise too_many_values(limits)
    try:
        # By default jiter would keep short values too, in a cache that outlives the call.
        text = text.removeprefix(BOM_UTF8)
        return jiter.from_json(text, allow_inf_nan=False, cache_mode="keys", catch_duplicate_keys=True)
    except ValueError as error:
        complaint = str(error)
    # The parser's own words may quote the document, so only its position is passed on.
    position = found[0] if (found := _POSITION.search(complaint[-64:])) else ""
    if complaint.startswith("Detected duplicate key"):
        raise Fault(f"a key stands twice{position}, and agents differ in which they take", rule=AMBIGUOUS)
    if complaint.startswith("recursion limit"):
        raise _too_deep(limits)
    if b"\0" in text[:4]:
        raise Fault("the body is UTF-16 or UTF-32: send UTF-8", rule="request.not-json")
    cause = next((f": {cause}" for start, cause in _CAUSES.items() if complaint.startswith(start)), "")
    raise Fault(f"not JSON in UTF-8{position}{cause}", rule="request.not-json")


def plain_value(value: Json, limits: Limits, level: int = 1) -> Json:
    """Return a value of any shape once it is known to be finite JSON within the depth limit."""
    kind = type(value)
    if kind is dict or kind is list:
        if level > limits.depth:
            raise _too_deep(limits)
        for key, each in value.items() if kind is dict else enumerate(value):
            if type(each) is str or (type(each) is int and each.bit_length() < 64):
                continue
            if (plain := plain_value(each, limits, level + 1)) is not each:
                value[key] = plain
    elif kind is int:
        if not -(2**63) <= value < 2**64:
            # A2A's numbers are doubles, and JavaScript writes large ones without an exponent.
            double = plain_value(float(value) if value.bit_length() < 1024 else math.inf, limits)
            if value not in (double, Decimal(repr(double))):
                raise Fault("an integer beyond 64 bits would be rounded: send it as a string")
            return double
    elif kind is float:
        if not math.isfinite(value):
            raise Fault("a number is too large for a double")
    elif not (kind is str or kind is bool or value is None):
        raise Fault("a value has no form in JSON")
    return value


def decode_base64(text: str, *, url_safe: bool) -> tuple[bytes, str]:
    """Return the bytes, and their standard spelling. That is `text` itself, uncopied, when it was standard."""
    try:
        return pybase64.b64decode(text, validate=True), text
    except ValueError:
        text = text.replace("\r", "").replace("\n", "")
    if "-" in text or "_" in text:
        if not url_safe or "+" in text or "/" in text:
            raise Fault('agents read "-" and "_" differently here: use standard base64', rule=AMBIGUOUS)
        text = text.translate(_FROM_URL_SAFE)
    if not text.endswith("="):
        text += "=" * (-len(text) % 4)
    try:
        return pybase64.b64decode(text, validate=True), text
    except ValueError:
        raise Fault("not base64") from None


def encode_base64(content: bytes) -> str:
    return pybase64.b64encode_as_string(content)


def too_many_values(limits: Limits) -> PastLimit:
    return PastLimit(f"a body may hold at most {limits.values} values", rule="body.too-many-values")


def _too_deep(limits: Limits) -> PastLimit:
    return PastLimit(f"a value may nest at most {limits.depth} deep", rule="body.too-deep")
