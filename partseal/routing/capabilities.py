"""What an agent takes, gives and converts. These are facts about its software: none of them grants it anything."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import Field

from partseal.content.sniffing import media_matches
from partseal.policy.grammar import Media, Section, Size, Word

MAX_TYPES = 256
MEASURES = ("size", "width", "height", "seconds", "characters")

Types = Annotated[tuple[Media, ...], Field(max_length=MAX_TYPES)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]


class Limit(Section):
    """The most that an agent takes of some types. Width and height are in pixels."""

    media: Types = ("*/*",)
    max_size: Size | None = None
    max_width: _Amount | None = None
    max_height: _Amount | None = None
    max_seconds: _Amount | None = None
    max_characters: _Amount | None = None


class Conversion(Section):
    op: Word
    from_: Types
    to: Types


class Capabilities(NamedTuple):
    takes: tuple[str, ...] | None = None  # None is anything
    gives: tuple[str, ...] = ()
    converts: tuple[Conversion, ...] = ()
    limits: tuple[Limit, ...] = ()
    extension: bool = False  # its card announces partseal

    def accepts(self, media_type: str) -> bool:
        return self.takes is None or _any_matches(self.takes, media_type)

    def maxima(self, media_type: str) -> dict[str, float]:
        """Return the smallest stated limit of each measure."""
        maxima: dict[str, float] = {}
        for limit in self.limits:
            for measure in MEASURES if _any_matches(limit.media, media_type) else ():
                if (most := getattr(limit, f"max_{measure}")) is not None:
                    maxima[measure] = min(most, maxima.get(measure, most))
        return maxima

    def objections(self, media_type: str, measures: Mapping[str, float]) -> tuple[str, ...]:
        """Return why it would not take such a part. A measure that is not known passes."""
        if not self.accepts(media_type):
            return ("route.not-accepted",)
        maxima = self.maxima(media_type)
        return tuple(f"route.max-{measure}" for measure, most in maxima.items() if measures.get(measure, 0) > most)

    def can_convert(self, operation: str, source: str, target: str) -> bool:
        """An agent that lists no conversions is taken to do all that the policy lets it."""
        return not self.converts or any(
            each.op == operation and _any_matches(each.from_, source) and _any_matches(each.to, target)
            for each in self.converts
        )


def _any_matches(patterns: tuple[str, ...], media_type: str) -> bool:
    return any(media_matches(pattern, media_type) for pattern in patterns)
