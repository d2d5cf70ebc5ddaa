"""Forms, multipart or URL-encoded, and queries, as lists of fields that a `Tree` can cut items out of.

A field is `{"name", "value"}`. A file's value is bytes, and it has `filename` and `type` too. A form is always written
anew, so a part's other headers, a preamble and the sender's own boundary go no further.
"""

import logging
import secrets
from collections.abc import Container, Iterable
from typing import Any
from urllib.parse import parse_qsl, urlencode

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from partseal.model.part import Json, Part
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit, WrongType
from partseal.protocols.messages import Headers, Limits, content_type, plain_body
from partseal.protocols.tree import MAX_ID, Tree

MULTIPART, URLENCODED = "multipart/form-data", "application/x-www-form-urlencoded"
_AS_IT_IS = (b"binary", b"7bit", b"8bit")
_SILENT = logging.Logger("forms", logging.CRITICAL)  # the parser's warnings quote bytes of the body

Field = dict[str, Json]


def read_form(body: bytes, headers: Headers, limits: Limits) -> list[Field]:
    """Return a form's fields in order, or raise Fault."""
    stated, body = content_type(headers)[0], plain_body(body, headers, limits)
    if stated == URLENCODED:
        return read_query(_text(body), limits)
    boundary = parse_options_header(headers.get("content-type", ""))[1].get(b"boundary")
    if stated != MULTIPART or not boundary:
        raise WrongType(f"expected {MULTIPART} with a boundary, or {URLENCODED}", "Content-Type")
    return [*map(_field, _Parts(boundary, limits).read(body))]


def read_query(query: str, limits: Limits) -> list[Field]:
    try:
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict", max_num_fields=limits.parts)
    except ValueError:
        raise Fault(f"a form or query must be UTF-8, and have at most {limits.parts} fields") from None
    return [{"name": _name(name), "value": value} for name, value in pairs]


def name_fields(
    tree: Tree, fields: Iterable[Field], content: Container[str] | None, words: Container[str] = ()
) -> None:
    """Name each field's places. Files are content, and so are the texts named in `content`, or all if that is None.

    Those in `words` are the protocol's own, and the rest become asides. A notice takes a file's place as a text file.
    """
    for field in fields:
        tree.keep(field, "name")
        if type(field["value"]) is bytes:
            _name_file(tree, field)
        elif field["name"] in words:
            tree.keep(field, "value")
        elif content is None or field["name"] in content:
            tree.text(field, "value")


def write_form(fields: Iterable[Field], *, multipart: bool = True) -> tuple[str, bytes]:
    """Return the content type and the body."""
    if not multipart:
        return URLENCODED, write_query(fields).encode()
    boundary, pieces = secrets.token_hex(16), list[bytes]()
    for field in filter(_is_whole, fields):
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{_quoted(field["name"])}"'
        if type(value := field["value"]) is bytes:
            head += f'; filename="{_quoted(field["filename"])}"'
            head += f"\r\nContent-Type: {field['type']}" if field["type"] else ""
        pieces += (f"{head}\r\n\r\n".encode(), value if type(value) is bytes else str(value).encode(), b"\r\n")
    return f"{MULTIPART}; boundary={boundary}", b"".join((*pieces, f"--{boundary}--\r\n".encode()))


def write_query(fields: Iterable[Field]) -> str:
    return urlencode([(field["name"], field["value"]) for field in filter(_is_whole, fields)])


class _Parts:
    def __init__(self, boundary: bytes, limits: Limits) -> None:
        self._boundary, self._most = boundary, limits.parts
        self._parts: list[tuple[list[list[bytes]], list[bytes]]] = []
        self._whole = False

    def read(self, body: bytes) -> list[tuple[list[list[bytes]], list[bytes]]]:
        """Return each part's headers, as names and values, and the pieces of its content."""

        def header(side: int) -> Any:
            def add(data: bytes, start: int, end: int) -> None:
                self._parts[-1][0][-1][side] += data[start:end]

            return add

        callbacks: Any = {
            "on_part_begin": self._begin,
            "on_header_begin": lambda: self._parts[-1][0].append([b"", b""]),
            "on_header_field": header(0),
            "on_header_value": header(1),
            "on_part_data": lambda data, start, end: self._parts[-1][1].append(data[start:end]),
            "on_end": lambda: setattr(self, "_whole", True),
        }
        try:
            parser = MultipartParser(self._boundary, callbacks)
            parser.logger = _SILENT
            parser.write(body)
        except FormParserError:
            raise Fault("the body is not a multipart form with this boundary") from None
        if not self._whole:
            raise Fault("the form ends too soon")
        return self._parts

    def _begin(self) -> None:
        if len(self._parts) >= self._most:
            raise PastLimit(f"a form may have at most {self._most} fields", rule="parts.too-many")
        self._parts.append(([], []))


def _field(part: tuple[list[list[bytes]], list[bytes]]) -> Field:
    headers, content = {name.lower(): value for name, value in part[0]}, b"".join(part[1])
    if len(headers) < len(part[0]) or headers.get(b"content-transfer-encoding", b"binary").lower() not in _AS_IT_IS:
        raise Fault(
            "a field repeats a header or has a transfer encoding, which servers read differently", rule=AMBIGUOUS
        )
    options = parse_options_header(headers.get(b"content-disposition", b""))[1]
    name, stated = _name(_text(options.get(b"name", b""))), _text(headers.get(b"content-type", b""))
    if not (stated.isascii() and stated.isprintable()):
        raise Fault("a field's Content-Type must be printable ASCII")
    if b"filename" in options:
        return {"name": name, "value": content, "filename": _text(options[b"filename"]), "type": stated}
    return {"name": name, "value": _text(content)}


def _name_file(tree: Tree, field: Field) -> None:
    def write(part: Part) -> None:
        field.update(value=part.content, filename=part.filename or "", type=part.media_type or "")

    def withhold(notice: str) -> None:
        write(Part("raw", notice.encode(), "text/plain", "withheld.txt"))

    tree.place(
        field, "value", Part("raw", field["value"], field["type"] or None, field["filename"] or None), write, withhold
    )
    # They are judged as part of the file.
    tree.opaque(field, "filename")
    tree.opaque(field, "type")


def _is_whole(field: Field) -> bool:
    """An aside that was withheld leaves its field without a value."""
    return "value" in field


def _name(name: str) -> str:
    if not 0 < len(name) <= MAX_ID:
        raise Fault(f"a field needs a name of at most {MAX_ID} characters")
    return name


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Fault("a form's text must be UTF-8") from None


def _quoted(text: str) -> str:
    """Escape as browsers do, so that a name stays inside its header."""
    return text.replace("\\", "%5C").replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A")
