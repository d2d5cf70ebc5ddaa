"""The network file: who is linked to whom, at what cost and with what guarantees, and what each agent takes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args

from pydantic import BeforeValidator, Field

from partseal.model.errors import from_extra
from partseal.policy.document import shown
from partseal.policy.grammar import Section, Size, Word, word
from partseal.policy.language import Policy
from partseal.policy.source import BadValue, Keys, Problem, Problems, Source, closest, read_yaml
from partseal.routing.capabilities import Capabilities, Limit, Types

T = TypeVar("T")
Guarantee = Literal["encrypted", "authenticated", "intact", "no-store"]

GUARANTEES: frozenset[str] = frozenset(get_args(Guarantee))
OWN_PROTOCOL = "partseal"
MAX_COST = 1e9


class Link(NamedTuple):
    """Two principals that reach each other, both ways. A link with several protocols crosses a bridge."""

    between: tuple[str, str]
    cost: float = 1
    protocols: tuple[str, ...] = (OWN_PROTOCOL,)
    guarantees: frozenset[str] = GUARANTEES
    max_size: int | None = None


class Network:
    def __init__(self, links: Iterable[Link], capabilities: Mapping[str, Capabilities] | None = None) -> None:
        # Sorted, so that the order of a file's lines never decides between two paths of equal cost.
        self.links = tuple(sorted(links, key=lambda link: (sorted(link.between), link.cost, link.protocols)))
        self.capabilities = dict(capabilities or {})

    @cached_property
    def accepts(self) -> Mapping[str, tuple[str, ...]]:
        return {name: each.takes for name, each in self.capabilities.items() if each.takes is not None}

    @cached_property
    def neighbours(self) -> Mapping[str, Mapping[str, list[Link]]]:
        """For each principal, the links to each neighbour, cheapest first."""
        found: dict[str, dict[str, list[Link]]] = {}
        for link in self.links:
            for one, other in (link.between, link.between[::-1]):
                found.setdefault(one, {}).setdefault(other, []).append(link)
        return found


def load_network(path: Path, policy: Policy) -> Network:
    """Read a network file, or raise one InputError that names the line, column and cause of each problem."""
    with from_extra("a network file", "routing"):
        import_module("networkx")
    source = read_yaml(path)
    file = source.validate(_NetworkFile)
    problems = [*_strangers(source, file, policy)]
    protocols = {name: frozenset[str](given) for name, given in _by_word(source, "protocols", file.protocols, problems)}
    protocols.setdefault(OWN_PROTOCOL, GUARANTEES)
    links = [_link(source, index, entry, protocols, problems) for index, entry in enumerate(file.links)]
    takes = dict(_by_word(source, "accepts", file.accepts, problems))
    limits = dict(_by_word(source, "limits", file.limits, problems))
    if problems:
        raise Problems(problems)
    return Network(links, {name: Capabilities(takes.get(name), limits=limits.get(name, ())) for name in takes | limits})


def _not_truth(value: object) -> object:
    if isinstance(value, bool):
        raise BadValue("expected a number")
    return value


class _LinkEntry(Section):
    between: tuple[Word, ...]
    cost: Annotated[float, Field(ge=0, le=MAX_COST, allow_inf_nan=False), BeforeValidator(_not_truth)] = 1
    protocol: tuple[Word, ...] = ()
    guarantees: tuple[Guarantee, ...] | None = None
    max_size: Size | None = None


class _NetworkFile(Section):
    version: Literal[1] = 1
    links: tuple[_LinkEntry, ...]
    protocols: dict[str, tuple[Guarantee, ...]] = Field({})
    accepts: dict[str, Types] = Field({})
    limits: dict[str, tuple[Limit, ...]] = Field({})


def _link(
    source: Source, index: int, entry: _LinkEntry, protocols: Mapping[str, frozenset[str]], problems: list[Problem]
) -> Link:
    if len(entry.between) != 2 or len(set(entry.between)) != 2:
        problems.append(source.problem(("links", index, "between"), "a link is between two different principals"))
        return Link(("", ""))
    guarantees = GUARANTEES if entry.guarantees is None else frozenset(entry.guarantees)
    for position, name in enumerate(entry.protocol):
        if name in protocols:
            guarantees &= protocols[name]
        elif entry.guarantees is None or len(entry.protocol) > 1:
            cause = f'nothing says what "{shown(name)}" guarantees; list it under protocols'
            problems.append(source.problem(("links", index, "protocol", position), cause, closest(name, protocols)))
    between = entry.between[0], entry.between[1]
    return Link(between, entry.cost, entry.protocol or (OWN_PROTOCOL,), guarantees, entry.max_size)


def _by_word(source: Source, section: str, entries: Mapping[str, T], problems: list[Problem]) -> list[tuple[str, T]]:
    found: dict[str, T] = {}
    for spelt, value in entries.items():
        try:
            if word(spelt) in found:
                raise BadValue(f'"{shown(spelt)}" stands twice; letter case does not tell names apart')
            found[word(spelt)] = value
        except BadValue as error:
            problems.append(source.problem((section, spelt), str(error)))
    return [*found.items()]


def _strangers(source: Source, file: _NetworkFile, policy: Policy) -> Iterator[Problem]:
    named: list[tuple[Keys, str]] = [(("accepts", name), name) for name in file.accepts]
    named += [(("limits", name), name) for name in file.limits]
    for index, entry in enumerate(file.links):
        named += [(("links", index, "between", end), name) for end, name in enumerate(entry.between)]
    strangers = [(keys, name) for keys, name in named if not policy.principal(name.strip()).known]
    for count, (keys, name) in enumerate(strangers):
        # A suggestion looks through every principal, which is too slow for a file full of strangers.
        suggestion = closest(name, policy.principals) if count < 20 else None
        yield source.problem(keys, f'"{shown(name)}" is not a principal of the policy', suggestion)
