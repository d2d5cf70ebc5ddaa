"""Files and texts that are encoded inside a text: runs of base64, and `data:` URLs."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import pybase64

from partseal.content import budget
from partseal.content.charsets import Reading, read
from partseal.content.sniffing import OCTET_STREAM, canonical, examine, is_textual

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


def payloads(text: str, *, escaped: bool = False) -> Iterator[Payload]:
    """Yield each run of base64 that decodes to a known format or to text. Hashes, keys and ids decode to neither.

    With `escaped`, a run that an escape cuts short is left to the search of the unescaped text, which sees all of it.
    """
    for run in _RUN.finditer(text):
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
                yield Payload(start, run.end(), data, types, Reading() if sound else read(data, stated))
                break


def data_url_types(text: str, *, unescaped: bool = False) -> Iterator[str]:
    """Yield what each `data:` URL states, and what it holds if that is not in base64."""
    for url in _DATA_URL.finditer(text):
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


def _decode(run: str) -> bytes:
    letters = run.encode().translate(_STANDARD, b"\r\n=")
    spare = len(letters) % 4
    return pybase64.b64decode(letters[:-1] if spare == 1 else letters + b"=" * (-spare % 4), validate=True)
