"""Principals: the agents, nodes and people that a policy speaks of."""

from collections.abc import Iterable
from typing import NamedTuple

from partseal.model.formula import Formula

LEVELS = ("public", "low", "moderate", "high")


class Principal(NamedTuple):
    """A name, with the attributes that the policy or a trusted issuer gives it.

    `attributes` holds folded `name:value` strings. It always has `id:<name>`, and one `clearance:<level>` for each
    level that the principal may read. `caches:true`, `relays:true` and `remembers:true` are there only when they
    hold.
    """

    name: str
    attributes: frozenset[str] = frozenset()
    known: bool = True
    speaks_for: Formula | None = None

    def may_speak_for(self, other: "Principal") -> bool:
        if not (self.known and other.known):
            return False
        return self.name == other.name or (
            self.speaks_for is not None and self.speaks_for.satisfied_by(other.attributes)
        )


class Delegation(NamedTuple):
    """An agent acts for a person, as a token says with `sub` and `act` (RFC 8693). That grants nothing."""

    subject: str
    actor: str


def holding(attributes: Iterable[str]) -> Principal:
    """Return somebody who has these attributes, and only what they imply besides."""
    stated = sorted({*attributes} - {"clearance:public"})
    rank = max((rank for rank, level in enumerate(LEVELS) if f"clearance:{level}" in stated), default=0)
    held = frozenset([*stated, *(f"clearance:{level}" for level in LEVELS[: rank + 1])])
    return Principal(f"anyone with {' and '.join(stated)}" if stated else "anyone", held)
