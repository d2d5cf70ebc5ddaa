"""How key material is stored: a CBOR array of the record's kind, its format version and its fields."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import cbor2

from partseal.model.errors import InputError

VERSION = 1
MAX_SIZE = 32 << 20

T = TypeVar("T")


def pack(kind: str, fields: dict[str, Any]) -> bytes:
    return cbor2.dumps([f"partseal {kind}", VERSION, fields], canonical=True)


@contextmanager
def unpacked(kind: str, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield a record's fields. A missing or mistyped one, met inside the block, becomes an InputError too."""
    try:
        if len(data) > MAX_SIZE:
            raise ValueError
        stream = io.BytesIO(data)
        found, version, fields = cbor2.load(stream, max_depth=8, allow_duplicate_keys=False)
        if found != f"partseal {kind}" or stream.read(1) or not 0 <= typed(version, int) < 1 << 16:
            raise ValueError
        if version != VERSION:
            raise InputError(f"this {kind} has format version {version}, and this release reads only version {VERSION}")
        yield typed(fields, dict)
    except (cbor2.CBORError, LookupError, TypeError, ValueError):
        raise InputError(f"this is not a partseal {kind}, or it is damaged") from None


def typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError
    return value


def sized(value: object, size: int) -> bytes:
    if len(data := typed(value, bytes)) != size:
        raise ValueError
    return data
