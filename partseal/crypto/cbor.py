"""The subset of CBOR that partseal reads: no tags, definite and shortest lengths, shallow nesting, nothing left over.

A value therefore has one encoding, and nothing but plain data is ever built from untrusted bytes.
"""

from functools import lru_cache
from hashlib import sha256
from operator import contains
from types import NoneType
from typing import Any, NoReturn, TypeAlias

import cbor2

from partseal.model.errors import Malformed, TooLarge

Shape: TypeAlias = tuple[tuple[type, ...], ...]

INT, BOOL, BYTES, TEXT, LIST = (int,), (bool,), (bytes,), (str,), (list,)
MAYBE_BYTES, MAYBE_TEXT, MAYBE_LIST = (bytes, NoneType), (str, NoneType), (list, NoneType)

_MAX_DEPTH = 8


class _NoTags(dict[int, Any]):
    """cbor2 asks this table about every tag before its own, which would build dates, patterns and shared values."""

    def __getitem__(self, tag: int) -> NoReturn:
        raise ValueError


_NO_TAGS = _NoTags()


def encode(value: object, limit: int, what: str) -> bytes:
    """Return the encoding, or raise TooLarge for one that `decode` would refuse under the same limit."""
    try:
        data = cbor2.dumps(value)
    except (cbor2.CBORError, UnicodeError):
        raise malformed(what) from None
    if len(data) > limit:
        raise too_large(what, limit)
    return data


def encode_text(text: str, what: str) -> bytes:
    """Return what `encode` would, without the cost of setting up an encoder."""
    try:
        data = text.encode()
    except UnicodeError:
        raise malformed(what) from None
    return _text_head(len(data)) + data


@lru_cache(maxsize=256)
def _text_head(length: int) -> bytes:
    return cbor2.dumps("x" * length).removesuffix(b"x" * length)


def decode(data: bytes, limit: int, what: str) -> Any:
    if len(data) > limit:
        raise too_large(what, limit)
    try:
        value = cbor2.loads(data, semantic_decoders=_NO_TAGS, max_depth=_MAX_DEPTH, allow_indefinite=False)
        if cbor2.dumps(value) == data:
            return value
    except (cbor2.CBORError, ValueError, OverflowError):
        pass
    raise malformed(what)


def decode_versioned(data: bytes, limit: int, what: str) -> list[Any]:
    """Return the items of an array after its first, which is the format's version."""
    value = decode(data, limit, what)
    if type(value) is not list or not value or type(value[0]) is not int:
        raise malformed(what)
    check_version(value[0], what)
    return value[1:]


def record(value: object, shape: Shape, what: str) -> list[Any]:
    """Return `value` if it is an array with exactly one item of each type in `shape`."""
    if type(value) is list and len(value) == len(shape) and all(map(contains, shape, map(type, value))):
        return value
    raise malformed(what)


def items(values: list[Any], kind: type, what: str) -> tuple[Any, ...]:
    """Return an array's items if all are of one type."""
    for value in values:
        if type(value) is not kind:
            raise malformed(what)
    return tuple(values)


def digest(domain: bytes, *pieces: bytes) -> bytes:
    """Hash under a domain. At most one of the pieces may vary in length."""
    return sha256(b"".join((b"partseal/v1 ", domain, b"\0", *pieces))).digest()


def malformed(what: str) -> Malformed:
    return Malformed("format.malformed", f"the {what} is damaged or cut short")


def too_large(what: str, limit: int, unit: str = "bytes") -> TooLarge:
    return TooLarge("format.too-large", f"the {what} may have at most {limit} {unit}")


def check_version(version: int, what: str) -> None:
    if version != 1:
        raise Malformed("format.version", f"the {what} has format version {version}, and this release reads version 1")
