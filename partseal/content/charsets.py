"""The ways in which bytes may be read as text, so that no choice of encoding gets text past a filter."""

import re
from collections.abc import Callable
from encodings import aliases
from typing import NamedTuple

_WINDOW = 512
_CONTROLS = bytes({*range(32), 127} - {*b"\t\n\v\f\r\x1b"})
_HIGH = bytes(range(128, 256))
_MARKS = (
    (b"\xff\xfe\0\0", "utf-32-le"),
    (b"\0\0\xfe\xff", "utf-32-be"),
    (b"\xff\xfe", "utf-16-le"),
    (b"\xfe\xff", "utf-16-be"),
)
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_ASCII_RUN = re.compile(rb"[ -~]{11}")
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([\w.:-]{1,24})"?', re.IGNORECASE | re.ASCII)
# Python's own table, less the entries that are no character sets or exist only on Windows.
_CODECS = {name for name in aliases.aliases.values() if not name.endswith("_codec")} - {"rot_13", "mbcs"} | {"koi8_u"}


class Readings(NamedTuple):
    encodings: tuple[str, ...]  # all that are worth searching; () for bytes that hold no text
    plain: bool  # the bytes are text throughout, and not just in places


def readings(data: bytes, media_type: str | None = None, *, stated_text: bool = False) -> Readings:
    """Judge by the start, the middle and the end. Bytes that are said to be text are always searched."""
    last = len(data) - _WINDOW
    # Whole code units, so that the sample of a UTF-16 or UTF-32 text is one too.
    starts = (0, last // 8 * 4, last // 4 * 4)
    windows = [data] if len(data) <= 3 * _WINDOW else [data[at : at + _WINDOW] for at in starts]
    sample = b"".join(windows)
    wide = _wide_encoding(sample)
    stated = _stated_encodings(media_type)
    plain = bool(data) and (wide is not None or _is_narrow_text(sample))
    in_places = len(windows) == 1 or any(map(_has_few_controls, windows)) or _ASCII_RUN.fullmatch(data[-11:])
    if not (plain or in_places or stated_text or stated):
        return Readings((), False)
    if wide:
        # A byte-order mark proves nothing about what follows it.
        guessed = (wide, "utf-8") if _ASCII_RUN.search(data) else (wide,)
        stated = tuple(encoding for encoding in stated if encoding not in _WIDE)
    else:
        guessed = ("utf-8",) if _is_utf8(data) else ("utf-8", "cp1252")
    return Readings(tuple(dict.fromkeys((*stated, *guessed))), plain)


def rewrite(data: bytes, encoding: str, change: Callable[[str], str]) -> bytes:
    """Apply `change` to the text that `data` holds. What it leaves alone stays, undecodable bytes included."""
    whole = len(data) - len(data) % (4 if "32" in encoding else 2) if encoding in _WIDE else len(data)
    errors = "surrogatepass" if encoding in _WIDE else "surrogateescape"
    try:
        text = data[:whole].decode(encoding, errors)
    except UnicodeError:
        text = data[:whole].decode(encoding, "replace")
    changed = change(text)
    if changed is text:
        return data
    try:
        return changed.encode(encoding, errors) + data[whole:]
    except UnicodeError:
        return changed.encode(encoding, "replace")


def without_charset(media_type: str) -> tuple[str, str]:
    """Split a media type into the type with its charset, and its other parameters."""
    name, _, rest = media_type.partition(";")
    charset = _CHARSET.search(media_type)
    if charset and _stated_encodings(media_type):
        return name + charset[0], _CHARSET.sub("", ";" + rest, count=1)
    return name, rest


def _stated_encodings(media_type: str | None) -> tuple[str, ...]:
    if not media_type or not (charset := _CHARSET.search(media_type)):
        return ()
    name = charset[1].lower().replace("-", "_")
    name = aliases.aliases.get(name, name)
    if name not in _CODECS:
        return ()
    name = name.replace("_", "-")
    return (f"{name}-le", f"{name}-be") if name in ("utf-16", "utf-32") else (name,)


def _wide_encoding(sample: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if sample.startswith(mark) and _reads_well(sample, encoding):
            return encoding
    if b"\0" not in sample:
        return None
    # Without a mark, only spaces give it away: in the wrong byte order, or in samples of sound, there are next to none.
    for encoding in reversed(_WIDE):
        text = sample.decode(encoding, "ignore")
        mostly_ascii = len(text.encode("ascii", "ignore")) * 2 > len(text) and len(set(text)) > 4
        if (mostly_ascii or text.count(" ") * 16 > len(text)) and _reads_well(sample, encoding):
            return encoding
    return None


def _reads_well(sample: bytes, encoding: str) -> bool:
    text = "".join(sample.decode(encoding, "replace").split())
    odd = sum(character == "\ufffd" or character < " " or "\ue000" <= character < "\uf900" for character in text)
    return odd * 32 <= len(text) + 32 and odd < len(text)


def _is_narrow_text(sample: bytes) -> bool:
    if (len(sample) - len(sample.translate(None, _CONTROLS))) * 64 > len(sample):
        return False
    mostly_ascii = len(sample.translate(None, _HIGH)) * 4 >= len(sample) * 3
    return mostly_ascii or sample.decode("utf-8", "replace").count("\ufffd") * 100 <= len(sample)


def _has_few_controls(window: bytes) -> bool:
    """One in ten of compressed or encrypted bytes is a control character."""
    window = window.replace(b"\0", b"")
    return len(set(window)) > 8 and (len(window) - len(window.translate(None, _CONTROLS))) * 32 < len(window)


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or data.decode() is not None
    except UnicodeError:
        return False
