"""What passes to and from a confined process: a length, then CBOR without tags. The other side may be hostile."""

from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import cbor2

HEADER = 4


def frame(value: object) -> bytes:
    body = cbor2.dumps(value)
    return len(body).to_bytes(HEADER) + body


def decode(body: bytes | bytearray) -> Any:
    """Return None, booleans, numbers, strings, bytes, lists and dicts, or raise EOFError."""
    try:
        return cbor2.loads(body, semantic_decoders=_NoTags())
    except cbor2.CBORDecodeError:
        raise EOFError from None


def read(stream: BinaryIO) -> Any:
    return decode(stream.read(int.from_bytes(stream.read(HEADER))))


class _NoTags(Mapping[int, Any]):
    """cbor2 would otherwise compile patterns, parse e-mail and build cycles for whoever sends the tags."""

    def __getitem__(self, tag: int) -> Any:
        raise cbor2.CBORDecodeError("a tag is not plain data")

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 1
