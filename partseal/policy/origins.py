"""What `match.from` and `match.tool` can tell apart.

A part's facts hold the policy's own formulas and patterns that fit it, as they hold the detectors that found something.
So a tool's name, which is a caller's text, reaches no label, cache or log.
"""

import re
from collections.abc import Callable, Iterable, Sequence, Set
from fnmatch import fnmatchcase
from itertools import combinations, islice

from partseal.model.formula import fold, least_sets
from partseal.model.principal import Principal, holding
from partseal.policy.grammar import Conditions, Match

MAX_COMBINATIONS = 256

_WILD = re.compile(r"[*?]|\[.*\]")


def formulas_met(conditions: Iterable[Conditions], attributes: Set[str]) -> tuple[str, ...]:
    return tuple(sorted({each.from_.text for each in conditions if each.from_ and each.from_.satisfied_by(attributes)}))


def patterns_met(patterns: Iterable[str], tool: str) -> tuple[str, ...]:
    name = fold(tool.strip())
    return tuple(sorted({pattern for pattern in patterns if fnmatchcase(name, pattern)}))


def covers(patterns: Iterable[str], pattern: str) -> bool:
    """Whether one of `patterns` is sure to fit every name that `pattern` does."""
    blanked = _WILD.sub("\0", pattern)  # only a star is sure to fit what another wildcard stands for
    able = (each for each in patterns if blanked == pattern or not {*each} & {*"?["} or each == pattern)
    return any(each == pattern or fnmatchcase(blanked, each) for each in able)


def with_exceptions(matches: Sequence[Match]) -> list[Conditions]:
    return [*matches, *(match.unless for match in matches if match.unless)]


def kinds_of_origin(matches: Sequence[Match], principals: Iterable[Principal]) -> list[tuple[str, ...]]:
    """Return `Facts.origin` for a stranger, each principal, and each least way to meet a `from` and its exceptions."""
    conditions = with_exceptions(matches)
    if not any(each.from_ for each in conditions):
        return [()]
    held = [*map(holding, _least_origins(matches)), *principals]
    return list(dict.fromkeys(formulas_met(conditions, each.attributes) for each in held))


def kinds_of_tool(matches: Sequence[Match]) -> list[tuple[str, ...]]:
    """Return `Facts.tool` for no tool, for each pattern, and for each with the exceptions that one name may fit too."""
    patterns = sorted({pattern for each in with_exceptions(matches) for pattern in each.tool})
    met = (tuple(each for each in patterns if any(covers([each], one) for one in some)) for some in _tools(matches))
    return list(dict.fromkeys(met))


def too_many(matches: Sequence[Match]) -> bool:
    """Whether the two functions above may leave out a kind."""
    if any(each.from_ and least_sets([each.from_]) is None for each in with_exceptions(matches)):
        return True
    excepts = any(match.unless and (match.unless.from_ or match.unless.tool) for match in matches)
    return excepts and max(len(_least_origins(matches)), len(_tools(matches))) > MAX_COMBINATIONS


def _least_origins(matches: Sequence[Match]) -> list[frozenset[str]]:
    return _combined(
        matches,
        lambda each: (each.from_ and least_sets([each.from_])) or [],
        lambda held: sum(each.startswith("id:") for each in held) < 2,
    )


def _tools(matches: Sequence[Match]) -> list[frozenset[str]]:
    return _combined(
        matches,
        lambda each: [frozenset({pattern}) for pattern in each.tool],
        lambda some: all(_may_overlap(one, other) for one, other in combinations(some, 2)),
    )


def _combined(
    matches: Sequence[Match],
    ways: Callable[[Conditions], list[frozenset[str]]],
    possible: Callable[[frozenset[str]], bool],
) -> list[frozenset[str]]:
    """Return no way and each way to match, alone and with each combination of the ways to be excepted."""
    found = dict.fromkeys([frozenset[str](), *filter(possible, (way for match in matches for way in ways(match)))])
    for exception in (way for match in matches if match.unless for way in ways(match.unless)):
        found |= dict.fromkeys(filter(possible, [each | exception for each in islice(found, MAX_COMBINATIONS)]))
    return [*found]


def _may_overlap(one: str, other: str) -> bool:
    ours, theirs = _WILD.split(one), _WILD.split(other)
    if len(ours) == 1 or len(theirs) == 1:
        return fnmatchcase(one, other) if len(ours) == 1 else fnmatchcase(other, one)
    starts = ours[0].startswith(theirs[0]) or theirs[0].startswith(ours[0])
    return starts and (ours[-1].endswith(theirs[-1]) or theirs[-1].endswith(ours[-1]))
