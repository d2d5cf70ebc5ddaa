"""A part's body: its descriptor (kind, media type, file name, metadata), its content and padding, as one stream.

Under a key the stream is Cobblestone-256 (c2sp.org/chunked-encryption); without one it is left as it is. Everyone who
can read a body could also forge one, so verify its signed digest before reading it here.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from io import BytesIO
from itertools import chain
from typing import TypeAlias

import orjson
from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from partseal.crypto import cbor
from partseal.crypto.cbor import INT, MAYBE_BYTES, MAYBE_TEXT
from partseal.crypto.fabeo import unopenable
from partseal.model.errors import Malformed
from partseal.model.json_size import holds_more_values
from partseal.model.part import Json, Kind, Part

Chunk: TypeAlias = bytes | memoryview

MAX_DESCRIPTOR = 16 << 20

_CONTEXT = b"partseal/v1 body"
_KINDS: tuple[Kind, ...] = ("text", "raw", "url", "data")
_DESCRIPTOR_STEP = 32
_LARGE = 64 << 10
_MAX_PADDING = 1024
_SLICE = 128 << 10  # small enough to be hashed while it is still in the processor's cache


def whole(key: bytes | None, part: Part) -> tuple[int, bytes, bytes]:
    """Return the length of a part's content, its body, and the body's SHA-256."""
    content = content_of(part)
    if len(content) > _SLICE:
        out = BytesIO()
        length, _, digest = write(key, describe(part), slices(content), out.write)
        return length, out.getvalue(), digest
    body = describe(part) + content + padding(len(content))
    if key is not None:
        cipher = Cobblestone256Encryptor(key, _CONTEXT)
        body = cipher.update(body) + cipher.finalize()
    return len(content), body, sha256(body).digest()


def write(
    key: bytes | None, descriptor: bytes, content: Iterable[Chunk], out: Callable[[bytes], object]
) -> tuple[int, int, bytes]:
    """Pass the body to `out` in pieces. Return the content's length, and the body's length and SHA-256."""
    cipher = None if key is None else Cobblestone256Encryptor(key, _CONTEXT)
    hasher = sha256()
    length = size = 0
    for chunk in chain([descriptor], content):
        length += len(chunk)
        piece = bytes(chunk) if cipher is None else cipher.update(chunk)
        hasher.update(piece)
        size += len(piece)
        out(piece)
    length -= len(descriptor)
    piece = padding(length)
    if cipher is not None:
        piece = cipher.update(piece) + cipher.finalize()
    hasher.update(piece)
    out(piece)
    return length, size + len(piece), hasher.digest()


def read(key: bytes | None, body: Iterable[Chunk]) -> tuple[Part, Iterator[Chunk]]:
    """Return the part without its content, and the content in pieces. Both steps raise Denied."""
    plain = iter(body) if key is None else _decrypt(key, body)
    start = _gather(b"", plain, 4)
    length = int.from_bytes(start[:4])
    if length > MAX_DESCRIPTOR:
        raise unopenable()
    end = 4 + length + -(4 + length) % _DESCRIPTOR_STEP
    start = _gather(start, plain, end)
    if any(start[4 + length : end]):
        raise unopenable()
    return _read_descriptor(bytes(start[4 : 4 + length])), _unpad(chain([start[end:]], plain))


def split_descriptor(plain: bytes) -> tuple[bytes, Part]:
    """Return the padded descriptor that starts a body, and the part without its content. Raises Denied."""
    end = 4 + int.from_bytes(plain[:4])
    return plain[: end + -end % _DESCRIPTOR_STEP], read(None, [plain])[0]


def describe(part: Part) -> bytes:
    """Return the padded descriptor that starts a part's body."""
    kind, _, media_type, filename, metadata = part
    if filename is None and metadata is None and (media_type is None or ";" not in media_type):
        return _bare_descriptor(kind, media_type)
    return _descriptor(kind, media_type, filename, None if metadata is None else _json(metadata))


def content_of(part: Part) -> bytes:
    try:
        return part.as_bytes()
    except (orjson.JSONEncodeError, UnicodeError):
        raise cbor.malformed("part's content") from None


def with_content(part: Part, content: bytes) -> Part:
    """Undo `content_of`."""
    if part.kind == "data" and holds_more_values(content):
        raise unopenable()
    try:
        value = content if part.kind == "raw" else orjson.loads(content) if part.kind == "data" else content.decode()
    except ValueError:
        raise unopenable() from None
    return Part(part.kind, value, part.media_type, part.filename, part.metadata)


def normalised(part: Part) -> Part:
    """Return the part in the one form that survives an SDK, which reorders keys and turns integers into doubles."""
    content = _normal(part.content) if part.kind == "data" else part.content
    return Part(part.kind, content, part.media_type or None, part.filename or None, _normal(part.metadata or None))


def rounded(length: int) -> int:
    """Return the length that nodes see for content of this length."""
    if length >= _LARGE:
        return length
    step = 64 if length < 1024 else 256 if length < 4096 else _MAX_PADDING
    return length - length % step + step


def stated_size(length: int, limit: int | None) -> int:
    """Rounding must not carry a part over its label's limit."""
    size = rounded(length)
    return limit if limit is not None and length <= limit < size else size


def padding(length: int) -> bytes:
    return b"\x80".ljust(rounded(length) - length, b"\0")


def slices(data: bytes) -> Iterable[Chunk]:
    if len(data) <= _SLICE:
        return (data,)
    view = memoryview(data)
    return (view[start : start + _SLICE] for start in range(0, len(data), _SLICE))


def _descriptor(
    kind: Kind, media_type: str | None, filename: str | None = None, metadata: bytes | None = None
) -> bytes:
    data = cbor.encode([_KINDS.index(kind), media_type, filename, metadata], MAX_DESCRIPTOR, "part's metadata")
    return len(data).to_bytes(4) + data + bytes(-(4 + len(data)) % _DESCRIPTOR_STEP)


# This cache is only for parts with no file name, metadata or parameters, which may be as secret as the content.
_bare_descriptor = lru_cache(maxsize=64)(_descriptor)


def _decrypt(key: bytes, body: Iterable[Chunk]) -> Iterator[Chunk]:
    try:
        cipher = Cobblestone256Decryptor(key, _CONTEXT)
        yield from map(cipher.update, body)
        yield cipher.finalize()
    except (InvalidTag, ValueError):
        raise unopenable() from None


def _gather(start: Chunk, rest: Iterator[Chunk], length: int) -> Chunk:
    pieces, size = [start] if start else [], len(start)
    while size < length:
        piece = next(rest, None)
        if piece is None:
            raise unopenable()
        pieces.append(piece)
        size += len(piece)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def _unpad(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Hold each chunk back until enough has followed it to show that it holds no padding."""
    held: Chunk = b""
    length = 0
    for chunk in chunks:
        if len(chunk) < _MAX_PADDING:
            chunk = b"".join((held, chunk))
        elif held:
            length += len(held)
            yield held
        held = chunk
    last, marker, zeros = bytes(held).rpartition(b"\x80")
    length += len(last)
    if marker + zeros != padding(length):
        raise unopenable()
    yield last


def _read_descriptor(data: bytes) -> Part:
    try:
        kind, media_type, filename, text = cbor.record(
            cbor.decode(data, MAX_DESCRIPTOR, "part"), (INT, MAYBE_TEXT, MAYBE_TEXT, MAYBE_BYTES), "part"
        )
        metadata = None if text is None else orjson.loads(text)
    except (Malformed, ValueError):
        raise unopenable() from None
    if not 0 <= kind < len(_KINDS) or not (text is None or type(metadata) is dict):
        raise unopenable()
    return Part(_KINDS[kind], None, media_type, filename, metadata)


def _json(value: Json) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise cbor.malformed("part's metadata") from None


def _normal(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _normal(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_normal(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
