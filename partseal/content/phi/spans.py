"""Where an identifier lies in a text, and what kind it is."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["name", "place", "date", "age", "phone", "email", "ssn", "id", "url", "ip"]


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


def merged(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order, with those that overlap as one. Of two that are the same, the earlier names it."""
    found: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if found and span.start < found[-1].end:
            found[-1] = found[-1]._replace(end=max(found[-1].end, span.end))
        else:
            found.append(span)
    return found
