"""How many values JSON holds, found without parsing it. Each takes far more memory than its bytes."""

import re

MAX_VALUES = 2_000_000

# The closing quote is optional so that a string that never ends is scanned once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def holds_more_values(text: bytes, most: int = MAX_VALUES) -> bool:
    if len(text) <= most or _marks(text) <= most:
        return False
    bare, strings = _STRING.subn(b"", text, count=2 * most + 1)
    return strings > 2 * most or _marks(bare) > most


def _marks(text: bytes) -> int:
    # `in` is many times faster than `count`, which matters beside megabytes of base64.
    pieces = (text[start : start + 65536] for start in range(0, len(text), 65536))
    return sum(piece.count(mark) for piece in pieces for mark in b",[{" if mark in piece)
