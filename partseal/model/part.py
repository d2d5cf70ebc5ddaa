"""A part of a message, the same in every dialect."""

from typing import Any, Literal, NamedTuple, TypeAlias

import orjson

Json: TypeAlias = Any
Kind: TypeAlias = Literal["text", "raw", "url", "data"]

SEALED_MEDIA_TYPE = "application/vnd.partseal.sealed"
EXTENSION = "urn:partseal:v1"


class Part(NamedTuple):
    """`content` is a str for `text` and `url`, bytes for `raw`, and any JSON value for `data`."""

    kind: Kind
    content: Any
    media_type: str | None = None
    filename: str | None = None
    metadata: dict[str, Json] | None = None

    def __repr__(self) -> str:
        # Tracebacks and test reports print this, so it shows no content.
        return f"<{self.kind} part>"

    def as_bytes(self) -> bytes:
        """Return the content as the bytes that are measured, digested and sealed."""
        content: bytes = self.content
        if self.kind == "data":
            return orjson.dumps(content)
        return content if self.kind == "raw" else self.content.encode()


def notice(rule: str) -> Part:
    """Return the part that stands in for one that was withheld."""
    return Part("text", f"[withheld by partseal: {rule}]", metadata={"partseal": {"withheld": rule}})
