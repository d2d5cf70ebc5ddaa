"""Traffic as a policy sees it: who sent which type to whom."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from partseal.policy.destinations import PUBLIC


class Step(NamedTuple):
    """One type's way from its origin to a reader, and to those whom that reader is told to pass it on to."""

    origin: str
    media_type: str
    recipient: str
    destinations: tuple[str, ...]


class Flow(NamedTuple):
    """All the parts that went the same way under the same label."""

    origin: str
    recipient: str
    types: tuple[str, ...]
    nodes: tuple[str, ...]
    purpose: str | None
    destinations: tuple[str, ...]
    outcome: str = "readable"  # or sealed, or transform
    is_aside: bool = False
    is_fetched: bool = False  # a URL that a model's provider fetches, and so tells the public
    declarations: tuple[str, ...] = ()
    taints: tuple[tuple[str, frozenset[str]], ...] = ()  # each declaration that it derives from, with its origins
    in_doubt: bool = False  # the policy at hand is not known to allow it

    @property
    def names(self) -> tuple[str, ...]:
        return self.origin, self.recipient, *self.nodes

    @property
    def steps(self) -> list[Step]:
        destinations = (*self.destinations, *[PUBLIC.name] * self.is_fetched)
        return [Step(self.origin, each, self.recipient, destinations) for each in self.types]


class Traffic(NamedTuple):
    decisions: int
    flows: Mapping[Flow, int]  # each with its largest part's size
    onward: Mapping[Step, Set[Step]]  # what the recipient sent in the contexts in which it read this
    unknown: Set[str]  # the names that the policy may lack. Any other is in it, or is known by its token
    shadowed: Set[str]  # the rules that shadow mode let pass
