"""Bytes as text: by their byte-order mark, else their stated charset, else UTF-8. No charset is guessed.

Only that one reading is ever edited. A recipient may read the bytes in another way, so `Reading.others` names the
encodings in which a match must still stop them.
"""

import codecs
import re
from encodings import aliases
from typing import NamedTuple

import re2

LEGIBLE = "partseal-legible"  # a codec that reads only the runs of text among other bytes
_WINDOW = 512
_CONTROLS = bytes({*range(32), 127} - {*b"\t\n\v\f\r\x1b"})
_HIGH = bytes(range(128, 256))
_MARKS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
_ASCII_RUN = re.compile(rb"[ -~]{11}")
_OF_BYTES = re2.Options()
_OF_BYTES.encoding = re2.Options.Encoding.LATIN1
_IN_UTF8 = rb"(?:[\t\r\n -~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2})"
# Long enough that compressed bytes hold about one in a megabyte.
_LEGIBLE = re2.compile(rb"%b{24,}|[\w .,:@()+-]{11,}" % _IN_UTF8, _OF_BYTES)
_LEGIBLE_IN_UTF16 = re2.compile(rb"(?:[\t\r\n -~]\x00){6,}[ -~]?", _OF_BYTES)
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([\w.:-]{1,24})"?', re.IGNORECASE | re.ASCII)
# Python's own table, less the entries that are no character sets or exist only on Windows.
_CODECS = {name for name in aliases.aliases.values() if not name.endswith("_codec")} - {"rot_13", "mbcs"} | {"koi8_u"}


class Reading(NamedTuple):
    text: str | None = None  # None if the bytes are not text in `encoding`
    encoding: str = "utf-8"
    plain: bool = False  # they are text throughout, though perhaps in a charset that nobody named
    others: tuple[str, ...] = ()

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, "surrogateescape")


def read(data: bytes, media_type: str | None = None, *, stated_text: bool = False, typed: bool = False) -> Reading:
    """Of large bytes that are not said to be text, only the start, middle and end say whether to search them.

    `typed` says that they begin as a known file does.
    """
    stated = _stated_encoding(media_type) or "utf-8"
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = marked or {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(stated, stated)
    others = dict.fromkeys((stated, "utf-8", "cp1252"))
    if (text := _decode(data, encoding)) is None:
        windows = _windows(data)
        plain = _looks_like_text(b"".join(windows))
        if said := plain or marked or stated_text or stated != "utf-8":
            others |= dict.fromkeys(("utf-16-le", "utf-16-be"))
        in_places = len(windows) == 1 or any(map(_has_few_controls, windows)) or _ASCII_RUN.fullmatch(data[-11:])
        if typed and in_places and not said and len(windows) > 1:
            return Reading(None, encoding, plain, (LEGIBLE,))
        return Reading(None, encoding, plain, (*others,) if said or in_places else ())
    if encoding in _MARKS.values():
        # A byte-order mark proves nothing about what follows it.
        others = others if _ASCII_RUN.search(data) else {}
        others |= {} if marked else dict.fromkeys(_MARKS.values())
    elif encoding == "utf-8" and not any("\udc80" <= end <= "\udcff" for end in text[:1] + text[-1:]):
        others = {}
    return Reading(text, encoding, bool(text), tuple(each for each in others if each != encoding))


def legible(data: bytes) -> str:
    """Return the runs of text among bytes that are not text, a line for each."""
    runs = [*_LEGIBLE.findall(data), *(run.replace(b"\0", b"") for run in _LEGIBLE_IN_UTF16.findall(data))]
    return b"\n".join(runs).decode(errors="replace")


# Any long stretch of compressed bytes, read as text, holds something like an e-mail address.
_CODEC = codecs.CodecInfo(codecs.utf_8_encode, lambda data, errors="": (legible(bytes(data)), len(data)), name=LEGIBLE)
codecs.register(lambda name: _CODEC if name.replace("_", "-") == LEGIBLE else None)


def without_charset(media_type: str) -> tuple[str, str]:
    """Split a media type into the type with its charset, and its other parameters."""
    name, _, rest = media_type.partition(";")
    charset = _CHARSET.search(media_type)
    if charset and _stated_encoding(media_type):
        return name + charset[0], _CHARSET.sub("", ";" + rest, count=1)
    return name, rest


def _stated_encoding(media_type: str | None) -> str | None:
    if not media_type or not (charset := _CHARSET.search(media_type)):
        return None
    name = charset[1].lower().replace("-", "_")
    name = aliases.aliases.get(name, name)
    return name.replace("_", "-") if name in _CODECS else None


def _decode(data: bytes, encoding: str) -> str | None:
    try:
        if encoding == "utf-8":
            # A stream's chunk may begin and end in the middle of a character.
            start = len(data[:3]) - len(data[:3].lstrip(_HIGH[:64]))
            middle, used = codecs.utf_8_decode(memoryview(data)[start:], "strict", False)
            text = middle if used == len(data) else data.decode(encoding, "surrogateescape")
        else:
            text = data.decode(encoding)
    except UnicodeError:
        return None
    # UTF-16 without a mark can be valid UTF-8, with a control character beside each letter.
    sample = text[:4096].encode("ascii", "replace")
    return None if "\0" in text or _count(sample, _CONTROLS) * 16 > len(sample) else text


def _windows(data: bytes) -> list[bytes]:
    last = len(data) - _WINDOW
    return [data] if len(data) <= 3 * _WINDOW else [data[at : at + _WINDOW] for at in (0, last // 2, last)]


def _looks_like_text(sample: bytes) -> bool:
    """Mostly letters, or as many two-byte spaces as prose has. This tells text from a file, and names no charset."""
    letters = sample.replace(b"\0", b"")
    if len(set(letters)) <= 4 or len(letters) * 5 < len(sample):
        return False
    if max(sample.count(b" \0"), sample.count(b"\0 ")) * 32 > len(sample):
        return True
    return _count(letters, _CONTROLS) * 64 <= len(letters) and _count(letters, _HIGH) * 4 <= len(letters)


def _has_few_controls(window: bytes) -> bool:
    """One in ten of compressed or encrypted bytes is a control character."""
    window = window.replace(b"\0", b"")
    return len(set(window)) > 8 and _count(window, _CONTROLS) * 32 < len(window)


def _count(data: bytes, wanted: bytes) -> int:
    return len(data) - len(data.translate(None, wanted))
