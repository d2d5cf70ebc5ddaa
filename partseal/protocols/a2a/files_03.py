"""Files in 0.3 REST, which the JavaScript SDK puts in base64 once and the Python SDK twice.

A file is read as its sender wrote it, and written as its receiver reads it. Where either is not known, it leaves as it
came, and the filters are shown the other SDK's reading too.
"""

import binascii
import re
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum

import pybase64

from partseal.model.part import Part
from partseal.protocols.a2a.shapes import MAX_TOKEN, Scan
from partseal.protocols.a2a.slots import Node
from partseal.protocols.messages import Headers

SKELETON_HEADER = "partseal-base64"


class Base64(StrEnum):
    ONCE = "once"
    TWICE = "twice"


_JAVASCRIPT = re.compile(r"\b(node|undici|express|mozilla|bun|deno)\b", re.IGNORECASE)
_PYTHON = re.compile(r"\b(python-httpx|uvicorn|hypercorn|granian|daphne|gunicorn)\b", re.IGNORECASE)
_PICTURE_OR_SOUND = re.compile(r"(image|audio|video)/|application/(pdf|dicom|zip)", re.IGNORECASE)
_LEGIBLE = re.compile(rb"[\x20-\x7e]{8,}")


def base64_of(headers: Headers) -> Base64 | None:
    """Return the habit of the SDK that sent these headers, if they tell."""
    for name in ("user-agent", "x-powered-by", "server"):
        if _JAVASCRIPT.search(headers.get(name, "")):
            return Base64.ONCE
        if _PYTHON.search(headers.get(name, "")):
            return Base64.TWICE
    return None


def read_files(scan: Scan, headers: Headers, known: Base64 | None = None) -> Base64 | None:
    """Give each file, which has been decoded once, the bytes that its sender meant. Return the sender's habit."""
    if scan.parts == "counted":
        return next((each for each in Base64 if each == headers.get(SKELETON_HEADER)), None)
    habit = known or base64_of(headers)
    slots = [slot for slot in scan.slots if slot.part.kind == "raw"]
    again = [] if habit is Base64.ONCE else [_decoded_again(slot.part.content, habit) for slot in slots]
    if habit is Base64.ONCE or None in again:
        for slot in slots:
            scan.ids += _as_python_reads(slot.part.content)
            slot.hold(slot.part)
        return Base64.ONCE
    for slot, content in zip(slots, again, strict=True):
        # A short text, such as a card number, can be base64 by chance.
        if 0 < len(slot.part.content) <= MAX_TOKEN:
            scan.ids.append(slot.part.content.decode())
        if content and _PICTURE_OR_SOUND.match(slot.part.media_type or ""):
            habit = Base64.TWICE  # no such file is base64 text
        slot.hold(slot.part._replace(content=content))
    return habit


def file_writer(
    write: Callable[[Part], Node], sender: Base64 | None, receiver: Base64 | None
) -> Callable[[Part], Node]:
    """Return `write`, which encodes once, as the receiver needs it. An unknown sender's files were decoded twice."""
    if sender is not None and (receiver or sender) is Base64.ONCE:
        return write
    return lambda part: write(part._replace(content=pybase64.b64encode(part.content)) if part.kind == "raw" else part)


def _decoded_again(content: bytes, habit: Base64 | None) -> bytes | None:
    if habit is Base64.TWICE:
        content = content.translate(None, b"\r\n")  # as base64.encodebytes writes it
    with suppress(ValueError):
        decoded = pybase64.b64decode(content, validate=True)
        # "word" is base64, but "wor=" is not how any encoder would have written those bytes.
        if pybase64.b64encode(decoded) == content:
            return decoded
    return None


def _as_python_reads(content: bytes) -> list[str]:
    """Return the text in what the Python SDK, which skips junk, would make of a file that is in base64 once."""
    with suppress(ValueError):
        if content.isascii():
            return [run.decode() for run in _LEGIBLE.findall(binascii.a2b_base64(content))]
    return []
