"""An event with a hole for its one part's content. A stream's later chunks are read and written without a parser.

Bytes that are the same around a JSON string are the same document around it, so they need not be checked again.
"""

import re
from itertools import islice
from typing import NamedTuple

import orjson
import pybase64

from partseal.model.part import Part

MAX_AROUND = 4096

# 0.3 REST is left out, since how it writes a file has to be told from each event.
_CONTENT = re.compile(rb'"(?:text|raw|bytes)"\s*:\s*"((?:[^"\\]++|\\.)*+)"')


class Template(NamedTuple):
    is_text: bool
    before: bytes
    after: bytes

    def __repr__(self) -> str:
        return "<template>"

    def read(self, data: bytes) -> str | bytes | None:
        """Return the content of an event that differs in nothing else, or None."""
        is_text, before, after = self
        if not (data.startswith(before) and data.endswith(after, len(before))):
            return None
        try:
            if is_text:
                text: str = orjson.loads(data[len(before) - 1 : 1 - len(after)])
                return text
            return pybase64.b64decode(data[len(before) : -len(after)], validate=True)
        except ValueError:
            return None

    def write(self, part: Part) -> bytes:
        is_text, before, after = self
        return b"".join(
            (before, orjson.dumps(part.content)[1:-1] if is_text else pybase64.b64encode(part.content), after)
        )


def template_of(data: bytes, part: Part) -> Template | None:
    """Return the template of an event that holds this part, if the content's place is beyond doubt."""
    found = [*islice(_CONTENT.finditer(data), 2)] if part.kind in ("text", "raw") else []
    if len(found) != 1 or len(data) - len(found[0][1]) > MAX_AROUND:
        return None
    template = Template(part.kind == "text", data[: found[0].start(1)], data[found[0].end(1) :])
    return template if template.read(data) == part.content else None
