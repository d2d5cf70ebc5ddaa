"""Files and texts that are encoded inside a text: runs of base64, and `data:` URLs."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import pybase64

from partseal.content import budget, scanning
from partseal.content.charsets import Reading, read
from partseal.content.sniffing import OCTET_STREAM, canonical, examine, is_textual
from partseal.content.views import spellings
from partseal.content.wrapped import MAIL, is_mail, to_read

MIN_RUN = 12
ALPHABET = "A-Za-z0-9+/_-"
# A line break continues a run only after a long line, as in MIME and PEM.
_RUN = re.compile(rf"[{ALPHABET}]{{{MIN_RUN},}}(?:(?<=[{ALPHABET}]{{40}})\r?\n[{ALPHABET}]+)*+={{0,2}}")
_CAPITALS = re.compile("[A-Z][^A-Z]*[A-Z]")
_JOINT = re.compile("[/_+-]")
_DATA_URL = re.compile(
    r"(?<![a-z0-9])data:(?P<type>(?:application|audio|font|image|message|model|multipart|text|video)/[\w.+-]{1,127})?"
    r"(?P<parameters>(?:; ?[\w.+%=-]{1,64}){0,8}),(?=(?P<payload>[^\s\"')]{4}))",
    re.IGNORECASE | re.ASCII,
)
_URL_END = re.compile(r"[\s\"]|\Z|data:", re.IGNORECASE)
_STANDARD = bytes.maketrans(b"-_", b"+/")
MAX_ENCODINGS = 3  # base64 inside base64
# The smallest file that could hold an identifier, a gzip stream, has this many characters. Escapes may be among them.
_FILE_RUN = b"x" * 38
_RUNS = bytes(ord("x" if re.fullmatch(f"[%\\\\&#;{ALPHABET}]", chr(code)) else " ") for code in range(256))
_UNWRAPPED = re.compile(rf"(?:[{ALPHABET}]{{4}}){{64,}}+(?=\r?\n[{ALPHABET}]{{1,255}}+(?:\r?\n|\Z))")
_TEXT_START = re.compile(
    rb"(?:\xff\xfe|\xfe\xff)?(?:\0{0,3}[\t\n\r -~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3}){8}"
    rb"|(?:[\xe0-\xf4][\x80-\xbf]{2,3}){3}|[ -~\xc0-\xff]{20}|\xff\xfe.{2,}\0|\xfe\xff.{2,}\0",
    re.DOTALL,
)


class Payload(NamedTuple):
    start: int
    end: int
    data: bytes
    types: tuple[str, ...]
    reading: Reading


class Encoded(NamedTuple):
    start: int
    end: int
    data: bytes
    types: tuple[str, ...]
    editable: bool  # it is one layer of base64


def may_hold_file(text: bytes) -> bool:
    return text.translate(_RUNS).find(_FILE_RUN) >= 0


def files(text: str, depth: int = 1) -> list[Encoded]:
    """Return the documents, archives, pictures, recordings and e-mails that are encoded in a text, in order."""
    if not may_hold_file(text.encode(errors="replace")):
        return []
    views, found = spellings(text), []
    for view in views:
        within = [*_files(view.text, depth, escaped=view is not views[-1])]
        spans = view.locate([each[:2] for each in within])
        found += [each._replace(start=start, end=end) for each, (start, end) in zip(within, spans, strict=True)]
    kept: list[Encoded] = []
    # Both spellings may show one file, and one line of an escaped file may look like the start of another.
    for each in sorted(found, key=lambda each: each.start):
        if not kept or each.start >= kept[-1].end or (not each.editable and each[:2] == kept[-1][:2]):
            kept.append(each)
    return kept


def encoded_like(data: bytes, run: str) -> str:
    """Return base64 with the alphabet, line length and escapes of this run."""
    text = pybase64.b64encode_as_string(data, b"-_" if "-" in run or "_" in run else None)
    if wrapped := re.match(r"([^\r\n]+)(\r?\n)", run):
        width = len(wrapped[1])
        return wrapped[2].join(text[at : at + width] for at in range(0, len(text), width))
    return quote(text, safe="") if "%" in run else text


def _files(text: str, depth: int, *, escaped: bool) -> Iterator[Encoded]:
    for start, end, data, _, reading in payloads(text, escaped=escaped):
        if line := _UNWRAPPED.match(text, start, end):
            # A word on the line after one long line is no part of the file.
            end, data = line.end(), _decode(line[0])
        if types := to_read(examine(data)) or ((MAIL,) if is_mail(data) else ()):
            yield Encoded(start, end, data, types, True)
        elif reading.text and depth < MAX_ENCODINGS:
            yield from (Encoded(start, end, *each[2:4], False) for each in files(reading.text, depth + 1))
    for url in _DATA_URL.finditer(text) if "%" in text else ():
        budget.check()
        stop = _URL_END.search(text, url.end())
        end = stop.start() if stop else len(text)
        if not url["parameters"].lower().endswith("base64"):
            data = unquote_to_bytes(text[url.end() : end].encode(errors="replace"))
            if types := to_read(examine(data)):
                yield Encoded(url.end(), end, data, types, False)


def payloads(text: str, *, escaped: bool = False) -> Iterator[Payload]:
    """Yield each run of base64 that decodes to a known format or to text. Hashes, keys and ids decode to neither.

    With `escaped`, a run that an escape cuts short is left to the search of the unescaped text, which sees all of it.
    """
    for run in scanning.finditer(_RUN, text):
        budget.check()
        if escaped and text.startswith(("%", "\\"), run.end()) and text[run.start() - 1 : run.start()] not in [*"%\\;"]:
            continue
        if not _CAPITALS.search(text, run.start(), min(run.end(), run.start() + 1024)):
            continue
        stated = text[max(0, run.start() - 160) : run.start()]
        stated = stated.rpartition("data:")[2][:-1] if stated.endswith("base64,") else ""
        # In a path or a name, the payload begins after a character that base64 has too.
        joints = islice(_JOINT.finditer(text, run.start(), min(run.end() - MIN_RUN, run.start() + 256)), 12)
        for start in (run.start(), *(joint.end() for joint in joints)):
            head = _decode(text[start : min(run.end(), start + 2048)])
            if _TEXT_START.match(head) or examine(head).types:
                data = _decode(text[start : run.end()])
                types, sound = examine(data, canonical(stated))
                yield Payload(
                    start, run.end(), data, types, Reading() if sound else read(data, stated, typed=bool(types))
                )
                break


def data_url_types(text: str, *, unescaped: bool = False) -> Iterator[str]:
    """Yield what each `data:` URL states, and what it holds if that is not in base64."""
    for url in scanning.finditer(_DATA_URL, text) if _names_data(text) else ():
        budget.check()
        stated = canonical(url["type"] or "")
        end = _URL_END.search(text, url.end())
        payload = text[url.end() : end.start() if end else None]
        if url["parameters"].lower().endswith("base64"):
            run = _RUN.match(payload[:2048])
            data = _decode(run[0]) if run else b""
        elif unescaped:
            # Its end can no longer be told from the spaces and quotes in it.
            continue
        else:
            data = unquote_to_bytes(payload.encode(errors="replace"))
            yield from examine(data, stated).types
        is_text = read(data).plain
        if stated and not (stated == OCTET_STREAM and (is_text or examine(data).types)):
            yield stated
        if stated and is_text and not is_textual(stated):
            yield "text/plain"


def _names_data(text: str) -> bool:
    return any(b"data:" in piece.encode(errors="replace").lower() for piece in scanning.pieces(text, 4))


def _decode(run: str) -> bytes:
    letters = run.encode().translate(_STANDARD, b"\r\n=")
    spare = len(letters) % 4
    return pybase64.b64decode(letters[:-1] if spare == 1 else letters + b"=" * (-spare % 4), validate=True)
