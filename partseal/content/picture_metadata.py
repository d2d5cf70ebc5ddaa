"""Strip the metadata of each picture in a part, whether it is the part's content or in base64 inside it.

A picture that cannot be stripped refuses the part. Pictures inside documents and archives are not looked for.
"""

import re
from urllib.parse import unquote_to_bytes

from partseal import sandbox
from partseal.content import budget, charsets, embedded
from partseal.content.picture_formats import COPIES, bare
from partseal.content.sniffing import OCTET_STREAM, canonical, sniff
from partseal.content.views import spellings
from partseal.model.errors import Denied
from partseal.model.part import Json, Part

_PERCENT_URL = re.compile(r'data:[^,\s"]{0,256}(?<!base64),([^\s"]{1,256})', re.IGNORECASE)
_SVG = "image/svg+xml"


def stripped(part: Part) -> Part:
    """Return the same object if there is nothing to strip. Raise Denied for a picture that cannot be stripped."""
    with budget.Limited():
        content = _file(part.content, part.media_type) if part.kind == "raw" else _value(part.content)
        new = part._replace(content=content, metadata=_value(part.metadata))
    return part if new == part else new


def _file(data: bytes, media_type: str | None, depth: int = 0) -> bytes:
    stated = canonical(media_type or "") or OCTET_STREAM
    types = sniff(data, stated)
    if picture := next((each for each in types if each.startswith("image/")), None):
        if picture not in COPIES:
            raise _refusal(f"{picture} cannot be stripped; send a JPEG, PNG, WebP, TIFF, GIF or BMP")
        copy = sandbox.call(bare, data, picture)
        if copy is not True and not isinstance(copy, bytes):
            raise _refusal("it is damaged, a camera's raw file, or one chunk of several; send it whole")
        return data if copy is True else copy
    if types or not data:
        return data
    reading = charsets.read(data, media_type)
    # A picture's later chunks show no format, and may still hold its metadata.
    if (stated.startswith("image/") and stated != _SVG) or (stated == OCTET_STREAM and not reading.plain):
        raise _refusal("its format cannot be told from its bytes; send it whole")
    if reading.text is None:
        # Base64 is the same in every charset that ASCII is part of.
        return _text(data.decode("latin-1"), depth).encode("latin-1")
    text = _text(reading.text, depth)
    return data if text == reading.text else reading.encode(text)


def _value(value: Json) -> Json:
    if isinstance(value, dict):
        return {_text(key): _value(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_value(each) for each in value]
    return _text(value) if isinstance(value, str) else value


def _text(text: str, depth: int = 0) -> str:
    others = [text[:256].encode("latin-1", "replace")] if "\0" in text[:256] else []
    others += (unquote_to_bytes(url[1].encode(errors="replace")) for url in _PERCENT_URL.finditer(text))
    if any(each.startswith("image/") for data in others for each in sniff(data)):
        raise _refusal("it is in a text, and not in base64")
    if "http://www.w3.org/2000/svg" in text and ("<metadata" in text or "xmpmeta" in text):
        raise _refusal("it is an SVG with a metadata element")
    if depth >= embedded.MAX_ENCODINGS:
        return text
    # Only the last spelling has every escape undone, so only there is a run of base64 whole.
    spelling, pieces, done = spellings(text)[-1], list[str](), 0
    for payload in embedded.payloads(spelling.text):
        if not payload.types and payload.reading.text is None:
            continue
        if (data := _file(payload.data, "text/plain", depth + 1)) != payload.data:
            ((start, end),) = spelling.locate([(payload.start, payload.end)])
            pieces += (text[done:start], embedded.encoded_like(data, text[start:end]))
            done = end
    return "".join((*pieces, text[done:]))


def _refusal(cause: str) -> Denied:
    return Denied("picture.metadata", f"a picture's metadata must be stripped, but {cause}")
