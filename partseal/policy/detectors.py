"""The detectors that a policy names: that each one exists and can run here, and how they differ between policies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from partseal.content import phi, team_detectors
from partseal.content.detectors import BUILT_IN
from partseal.content.team_detectors import DetectorRule
from partseal.model.errors import InputError, MissingExtra
from partseal.model.formula import fold
from partseal.policy.document import shown
from partseal.policy.source import Keys, Problem, Source, closest

NAMES = (*BUILT_IN, phi.NAME)


def spelt(name: str) -> str:
    return fold(name.strip()).replace("_", "-")


def unknown(name: str, defined: Iterable[str]) -> tuple[str, str | None] | None:
    """Return the cause and a suggestion, if there is no such detector."""
    known = [*NAMES, *defined]
    if spelt(name) in known:
        return None
    return f'"{shown(name)}" is not one of {shown(", ".join(known), 400)}', closest(name, known)


def problems(source: Source, shaped: Any) -> Iterator[Problem]:
    """Look at the unvalidated policy, so that one run reports these along with the grammar's problems."""
    defined: dict[str, str] = {}
    for name, rule in _at(shaped, "detectors", kind=dict).items():
        keys: tuple[str, ...] = ("detectors", name)
        if spelt(name) in NAMES:
            yield source.problem(keys, f'"{shown(name)}" is a built-in detector; give yours another name')
        elif (first := defined.setdefault(spelt(name), name)) != name:
            yield source.problem(keys, f'duplicate key "{shown(name)}": it is the same as "{shown(first)}"')
        if check := _at(rule, "check", kind=str).strip().lower():
            yield from _unloadable(
                source, (*keys, "check"), check, team_detectors.load_check, team_detectors.known_checks
            )
        if package := _at(rule, "package", kind=str).strip():
            yield from _unloadable(
                source, (*keys, "package"), package, team_detectors.load_package, team_detectors.known_packages
            )
    for declaration in _at(shaped, "modalities", kind=dict):
        for place in (("filter", "detectors"), ("match", "detects"), ("match", "unless", "detects")):
            keys = ("modalities", declaration, *place)
            for index, name in enumerate(_at(shaped, *keys, kind=list)):
                if isinstance(name, str) and (found := unknown(name, defined)):
                    yield _in_value(source, (*keys, index), *found)
                elif isinstance(name, str) and spelt(name) == phi.NAME:
                    try:
                        phi.load()
                    except InputError as error:
                        yield _in_value(source, (*keys, index), str(error))


def changed(old: Mapping[str, DetectorRule], new: Mapping[str, DetectorRule], matching: set[str]) -> list[str]:
    """Name those that may now find less. One that is `matching` parts may also let more through by finding more."""
    return [
        name
        for name in sorted(old.keys() & new.keys())
        if not _finds_all(new[name], old[name]) or (name in matching and not _finds_all(old[name], new[name]))
    ]


def _finds_all(wide: DetectorRule, narrow: DetectorRule) -> bool:
    return (
        {*map(fold, narrow.words)} <= {*map(fold, wide.words)}
        and {*narrow.patterns} <= {*wide.patterns}
        and (not wide.near or bool(narrow.near and {*map(fold, narrow.near)} <= {*map(fold, wide.near)}))
        and wide.check in (None, narrow.check)
        and narrow.package in (None, wide.package)
    )


def _in_value(source: Source, keys: Keys, cause: str, suggestion: str | None = None) -> Problem:
    place = ".".join(shown(key) for key in keys if isinstance(key, str))
    return source.problem(keys, f"{place}: {cause}", suggestion)


def _unloadable(
    source: Source, keys: Keys, name: str, load: Callable[[str], object], known: Callable[[], Iterable[str]]
) -> Iterator[Problem]:
    try:
        load(name)
    except MissingExtra as error:
        yield _in_value(source, keys, str(error))
    except InputError as error:
        yield _in_value(source, keys, shown(error, 300), closest(name, {*known()} - {name}))


def _at(shaped: Any, *keys: str, kind: type) -> Any:
    for key in keys:
        shaped = shaped.get(key) if isinstance(shaped, dict) else None
    return shaped if isinstance(shaped, kind) else kind()
