"""A release: the one declared way in which a declaration stops following what is made from its parts."""

from collections.abc import Callable
from typing import NamedTuple

from partseal.model.formula import Formula
from partseal.model.part import Json
from partseal.policy import bounded, grammar

PREFIX = "release:"  # with a release's name, the declaration of the taint that its `becomes` leaves


class Release(NamedTuple):
    name: str
    lifts: tuple[str, ...]  # `from`
    by: Formula | None
    transformer: str | None
    becomes: grammar.Needs
    bits: int  # what one value can say; 0 for a transformer's output, which has no bound
    budget: int  # the bits that one context may release
    schema: Json
    fits: Callable[[Json], bool]


def release_from(name: str, stated: grammar.Release) -> Release:
    schema = stated.schema_
    bits, fits = (0, lambda _: False) if schema is None else (bounded.bits(schema), bounded.validator(schema))
    return Release(name, stated.from_, stated.by, stated.transformer, stated.becomes, bits, stated.budget, schema, fits)


def summary(release: Release) -> str:
    lifts = f"release {release.name} lifts {', '.join(release.lifts)}"
    if release.transformer:
        return f"{lifts} from the output of {release.transformer}, which has no bound"
    return f"{lifts}: {release.bits:,} bit{'s' * (release.bits > 1)} a value, and {release.budget:,} a context"
