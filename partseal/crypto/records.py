"""How key material is stored: a CBOR array of the record's kind, its format version and its fields."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import cbor2

from partseal.custody.custodian import Kind
from partseal.custody.keys import HeldKey
from partseal.custody.urls import KeyUrl
from partseal.model.errors import InputError

# Version 2 is written only for a key in custody, so that other files still open in earlier releases.
_NEWEST = {"secrets file": 2, "authority": 2, "vault": 2}
MAX_SIZE = 32 << 20

T = TypeVar("T")


def pack(kind: str, fields: dict[str, Any], version: int = 1) -> bytes:
    return cbor2.dumps([f"partseal {kind}", version, fields], canonical=True)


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
        newest = _NEWEST.get(kind, 1)
        if not 1 <= version <= newest:
            known = "version 1" if newest == 1 else f"versions 1 to {newest}"
            raise InputError(f"this {kind} has format version {version}, and this release reads only {known}")
        yield typed(fields, dict)
    except (cbor2.CBORError, LookupError, TypeError, ValueError):
        raise InputError(f"this is not a partseal {kind}, or it is damaged") from None


def pack_held(key: HeldKey) -> dict[str, object]:
    return {"url": str(key.url), "public": key.public}


def unpack_held(fields: Any, kind: Kind) -> HeldKey:
    public = sized(fields["public"], 32 if kind == "ed25519" else 65)
    return HeldKey(KeyUrl.parse(typed(fields["url"], str)), kind, public)


def typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError
    return value


def sized(value: object, size: int) -> bytes:
    if len(data := typed(value, bytes)) != size:
        raise ValueError
    return data
