"""Text among the bytes of sound or video that has no file's signature, as the frames of a live stream have none.

Read in every charset, some frames of any long call would spell a card number or an e-mail address by chance.
"""

import re

from partseal.content import charsets
from partseal.content.charsets import LEGIBLE, Reading

# Samples with no compression or header. Quiet ones of 16 bits are also valid UTF-16.
_WIDE = frozenset({"audio/pcm", "audio/x-pcm", "audio/raw", "audio/x-raw", "audio/l16", "audio/l24"})
# With a byte for each sample, half of every wave is a run of letters or digits.
_NARROW = frozenset({"audio/pcmu", "audio/pcma", "audio/basic", "audio/l8", "audio/mulaw", "audio/x-mulaw"})
# Text without a space, such as compact JSON. As sound, a digit is a loud sample, and no loud wave stays below zero.
_RECORD = re.compile(rb"(?=.{9})[\t\r\n!-/:-~]*+[0-9][\t\r\n!-~]*+", re.DOTALL)
_NO_TEXT = Reading()


def _marking(pattern: bytes) -> bytes:
    return bytes(re.fullmatch(pattern, bytes([each])) is not None for each in range(256))


# The runs of ASCII that `charsets.legible` finds, as a table to translate by and the shortest run.
_RUNS = ((_marking(rb"[\w .,:@()+-]"), b"\1" * 11), (_marking(rb"[\t\r\n -~]"), b"\1" * 24))


def read(data: bytes, media_type: str | None, stated: str) -> Reading:
    """Return how to search bytes whose canonical `stated` type is a recording's."""
    if stated not in _WIDE and stated not in _NARROW:
        reading = charsets.read(data, media_type)
        return reading._replace(others=(LEGIBLE,)) if reading.others and not reading.plain else reading
    if _is_prose(data) or _RECORD.fullmatch(data):
        return Reading(data.decode(), plain=True)
    if stated in _WIDE:
        for table, run in _RUNS:
            if data.translate(table).find(run) >= 0:
                return Reading(others=(LEGIBLE,))
    return _NO_TEXT


def holds_no_text(data: bytes, media_type: str | None, stated: str) -> bool:
    text, _, plain, others = read(data, media_type, stated)
    return not (text or plain or (others and charsets.legible(data)))


def _is_prose(data: bytes) -> bool:
    try:
        return data.find(0) < 0 and " " in data.decode()
    except UnicodeError:
        return False
