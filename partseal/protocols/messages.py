"""HTTP messages as plain values, and the undoing of content codings within a limit."""

import zlib
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from partseal.protocols.faults import Fault, PastLimit

Headers: TypeAlias = dict[str, str]  # lower-case names; repeats are joined by ", "

_GZIP = 16 + zlib.MAX_WBITS
_MOST_CODINGS = 2
_PIECE = 1 << 16


class Limits(NamedTuple):
    body: int = 64 << 20  # bytes of one body or one stream event, before and after decompression
    depth: int = 64  # levels inside one metadata or data value
    parts: int = 1024  # in a request; a reply holds whole histories, so it may have sixteen times as many
    values: int = 2_000_000  # in one JSON body, since each costs far more memory than its bytes


class HttpRequest(NamedTuple):
    method: str
    target: str  # the raw path and query, relative to the agent's root
    headers: Headers
    body: bytes

    def __repr__(self) -> str:
        return f"<{self.method} request of {len(self.body)} bytes>"


class HttpReply(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    def __repr__(self) -> str:
        return f"<{self.status} reply of {len(self.body)} bytes>"


def content_type(headers: Headers) -> tuple[str, str]:
    """Return the media type and the charset in lower case, each empty if it is not stated."""
    return _content_type(headers.get("content-type", "")[:256])


def plain_body(body: bytes, headers: Headers, limits: Limits) -> bytes:
    """Return the body without its Content-Encoding. Never holds more than the limit."""
    if len(body) > limits.body:
        raise too_large(limits)
    if "content-encoding" not in headers or not body:
        return body
    inflater = Inflater(headers["content-encoding"], limits)
    body = inflater.feed(body)
    inflater.close()
    return body


def too_large(limits: Limits) -> PastLimit:
    return PastLimit(f"the limit is {limits.body} bytes, also after decompression", rule="body.too-large")


class Inflater:
    """Undoes a Content-Encoding piece by piece. No one piece may grow past the limit."""

    def __init__(self, content_encoding: str, limits: Limits) -> None:
        codings = [each for each in content_encoding.lower().replace(",", " ").split() if each != "identity"]
        if len(codings) > _MOST_CODINGS or not {"gzip", "x-gzip", "deflate"}.issuperset(codings):
            raise Fault("only gzip and deflate can be inspected", "Content-Encoding")
        self._stages = [_Stage(coding, limits) for coding in reversed(codings)]

    def feed(self, data: bytes) -> bytes:
        try:
            for stage in self._stages:
                data = stage.feed(data)
        except zlib.error:
            raise Fault("the body is not compressed as this header says", "Content-Encoding") from None
        return data

    def close(self) -> None:
        if not all(stage.whole for stage in self._stages):
            raise Fault("the compressed body is cut short", "Content-Encoding")


class _Stage:
    def __init__(self, coding: str, limits: Limits) -> None:
        self._gzip = coding != "deflate"
        self._limits = limits
        self._member: zlib._Decompress | None = None

    @property
    def whole(self) -> bool:
        return self._member is None or self._member.eof

    def feed(self, data: bytes) -> bytes:
        pieces: list[bytes] = []
        room = self._limits.body
        # In pieces, because zlib copies whatever follows each gzip member.
        for start in range(0, len(data), _PIECE):
            rest = data[start : start + _PIECE]
            while rest:
                if self._member is None or self._member.eof:
                    self._member = zlib.decompressobj(self._window(rest[0]))
                    room -= 1024 * bool(pieces)  # so that a flood of empty members ends too
                pieces.append(self._member.decompress(rest, max(room, 0) + 1))
                room -= len(pieces[-1])
                if room < 0:
                    raise too_large(self._limits)
                rest = self._member.unused_data
        return b"".join(pieces)

    def _window(self, first_byte: int) -> int:
        if self._gzip:
            return _GZIP
        # Servers send `deflate` both with zlib's header and without.
        return zlib.MAX_WBITS if first_byte & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS


@lru_cache(maxsize=64)
def _content_type(header: str) -> tuple[str, str]:
    media_type, *parameters = header.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    charsets = {value.strip(' \t"') for name, _, value in pairs if name.strip() == "charset"}
    return media_type.strip(), ",".join(sorted(charsets))
