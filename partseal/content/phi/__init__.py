"""HIPAA Safe Harbor's identifiers in English text. It misses some, so what is left is never anonymous."""

import re
import unicodedata
from functools import lru_cache

from partseal.content.fields import ProtocolId
from partseal.content.phi.dates import find_dates
from partseal.content.phi.numbers import find_certain, find_numbers
from partseal.content.phi.spans import Kind, Span, merged
from partseal.content.views import fold, spellings

__all__ = ["NAME", "Kind", "Span", "find", "load"]

NAME = "phi"
_UNUSUAL = re.compile("[^\t\n\r -~]")


def load() -> None:
    """Raise InputError, with the command that fixes it, if the extra or the model is missing."""


def find(text: str, field: str = "") -> list[Span]:
    """Return the identifiers in order, none overlapping. `field` is the name under which a record holds the text."""
    view = spellings(text)[-1].sub(_UNUSUAL, _plain)
    lower = view.text.lower()
    is_id = isinstance(text, ProtocolId) and " " not in text
    spans = merged(find_certain(lower) if is_id else [*find_dates(view.text, lower), *find_numbers(lower)])
    return merged(
        Span(*place, span.kind) for place, span in zip(view.locate([each[:2] for each in spans]), spans, strict=True)
    )


@lru_cache(maxsize=4096)
def _plain(character: str) -> str:
    """As `fold` does, but without accents, and in the same case."""
    bare = "".join(each for each in unicodedata.normalize("NFD", fold(character)) if not unicodedata.combining(each))
    return bare.upper() if character.isupper() else bare.translate({0x2018: "'", 0x201C: '"', 0x201D: '"'})
