"""The detectors that a policy defines: from words, patterns, nearby words and a check digit, or from a package."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import NamedTuple

from partseal.content import budget
from partseal.content.cells import cells
from partseal.content.fields import names_of, spaced
from partseal.content.patterns import Pattern
from partseal.content.views import fold, foldings, spellings
from partseal.content.words import WordList
from partseal.model.errors import InputError, MissingExtra, Refused, Unavailable

GROUP = "partseal.detectors"
NEAR = 40  # characters between a match and a nearby word
LONGEST_NEAR_WORD = 64


class DetectorRule(NamedTuple):
    words: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    near: tuple[str, ...] = ()
    check: str | None = None
    package: str | None = None


class TeamDetector:
    def __init__(self, name: str, rule: DetectorRule) -> None:
        self._name = name
        self.words = WordList(rule.words) if rule.words else None
        self.patterns = [Pattern(pattern) for pattern in rule.patterns]
        self._near = WordList(rule.near) if rule.near else None
        self._is_valid = load_check(rule.check) if rule.check else None
        self.package = load_package(rule.package) if rule.package else None

    def find(self, text: str, field: str = "") -> Iterator[tuple[int, int, str]]:
        for spelling in spellings(text):
            found = spelling.locate(self._from_package(spelling.text))
            for view in foldings(spelling):
                spans = [*(self.words.find(view.text) if self.words else ())]
                spans += (span for pattern in self.patterns for span in pattern.find(view.text))
                budget.check_matches(len(spans))
                found += view.locate(spans)
            if self._is_valid:
                found = [span for span in found if self._passes_check(text[span[0] : span[1]])]
            if found and self._near and not self._names_it(field):
                found = self._near_a_word(text, found)
            yield from ((start, end, self._name) for start, end in found)

    def beginning(self, text: str, first: int) -> int:
        """Return where the tail of this folded text begins that could still become a match, or get its nearby word."""
        starts = [len(text), *(pattern.beginning(text, first) for pattern in self.patterns)]
        if self.words:
            starts.append(self.words.beginning(text))
        if self._near:
            reach = self._near.beginning(text) - NEAR
            spans = [*(self.words.find(text) if self.words else ())]
            spans += (span for pattern in self.patterns for span in pattern.find(text))
            starts += (start for start, end in spans if end >= reach and start >= first)
        return min(starts)

    def _from_package(self, text: str) -> list[tuple[int, int]]:
        if self.package is None:
            return []
        try:
            spans = [(int(start), int(end)) for start, end, *_ in self.package(text)]
            if all(0 <= start < end <= len(text) for start, end in spans):
                budget.check_matches(len(spans))
                return spans
        except Refused:
            raise
        except Exception:  # noqa: S110  Its message may quote the text.
            pass
        raise Unavailable("content.detector-failed", f"detector {self._name} failed, or gave a place outside the text")

    def _passes_check(self, spelt: str) -> bool:
        assert self._is_valid is not None
        budget.check()
        value = fold(spellings(spelt)[-1].text).upper()
        return self._is_valid(value) or self._is_valid(re.sub(r"[\W_]", "", value))

    def _names_it(self, field: str) -> bool:
        assert self._near is not None
        return any(self._near.find(fold(spaced(each))) for each in names_of(field))

    def _near_a_word(self, text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        assert self._near is not None
        views = (view for spelling in spellings(text) for view in foldings(spelling))
        words = sorted(span for view in views for span in view.locate(self._near.find(view.text)))
        named = [cell[:2] for cell in cells(text, self._names_it) if self._names_it(cell.field)]

        def is_near(start: int, end: int) -> bool:
            before = bisect_right(named, (start, len(text)))
            close = words[bisect_left(words, (start - 8 * LONGEST_NEAR_WORD,)) : bisect_left(words, (end + NEAR + 1,))]
            return bool(before and start < named[before - 1][1]) or any(each >= start - NEAR for _, each in close)

        return [span for span in spans if is_near(*span)]


def load_check(name: str) -> Callable[[str], bool]:
    """Return python-stdnum's check of that name, or raise InputError."""
    if not find_spec("stdnum"):
        raise MissingExtra("a check digit", "checks")
    try:
        is_valid: Callable[[str], bool] = import_module(f"stdnum.{name}").is_valid
    except (ImportError, AttributeError, ValueError):
        raise InputError("expected a module of python-stdnum, such as luhn, iso7064.mod_11_2 or gb.nhs") from None
    return is_valid


def known_checks() -> list[str]:
    from stdnum.util import get_number_modules

    return [vars(each)["__name__"].removeprefix("stdnum.") for each in get_number_modules()]


def load_package(name: str) -> Callable[[str], Iterable[tuple[int, int]]]:
    """Return the installed entry point of that name, or raise InputError."""
    points = entry_points(group=GROUP, name=name)
    if len(targets := {each.value for each in points}) != 1:
        cause = "more than one installed package has" if targets else "no installed package has"
        raise InputError(f"{cause} this entry point in the group {GROUP}")
    try:
        find: Callable[[str], Iterable[tuple[int, int]]] = next(iter(points)).load()
    except Exception as error:
        raise InputError(f"its entry point cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(find):
        raise InputError("its entry point must be a function that takes a text and returns (start, end) pairs")
    return find


def known_packages() -> set[str]:
    return entry_points(group=GROUP).names
