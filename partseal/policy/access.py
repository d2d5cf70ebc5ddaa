"""Who may do what with each kind of part, asked of the real engine."""

from collections.abc import Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from partseal.content.sniffing import falls_under
from partseal.model.errors import TooLarge
from partseal.model.label import ASIDE, Facts, Label, PartPath, Transform
from partseal.model.principal import Principal
from partseal.policy import origins
from partseal.policy.compiler import follows
from partseal.policy.destinations import PUBLIC
from partseal.policy.engine import Engine
from partseal.policy.following import taints_of
from partseal.policy.grammar import Match
from partseal.policy.language import Policy
from partseal.policy.releases import Release

SEND, CARRY, RECEIVE, READ, BREAK_GLASS = "send", "carry", "receive", "read", "break the glass on"

# It stands for whichever end of a path is not being asked about.
ANYONE = Principal("anyone", frozenset({"clearance:public"}))

MAX_EXCEPTIONS = 6

_OTHER = "x-other"
_FIXED = ("clearance:", "certified:", "caches:", "relays:")


class Row(NamedTuple):
    kinds: tuple[Facts, ...]  # they all get this label
    label: Label
    who: dict[str, list[str]]  # principals' names, by ability
    derived: list[str]  # who may read what is made from it
    released: dict[str, list[str]]  # the same, after each release that lifts one of its declarations


def kinds_of_part(*policies: Policy) -> Iterator[Facts]:
    """Yield a part of every kind that these policies tell apart: one type, with one category and detector at most.

    A part with several gets the join of those kinds' labels, unless they make an exception. So each kind also comes
    with every combination of the categories and detectors under `unless`, or past MAX_EXCEPTIONS with each and with
    all. `type/x-other` stands for the types that only `type/*` names, and `x-other` for any other category.
    Each of those comes from every kind of origin and tool.
    """
    matches = [each.match for policy in policies for each in policy.declarations.values()]
    patterns = [pattern for policy in policies for each in policy.conditions for pattern in each.media]
    free = [each for policy in policies for each in policy.free_categories.items()]
    stray = [(_OTHER,)] if len({bool(policy.categories) for policy in policies}) > 1 else []
    principals = [each for policy in policies for each in policy.principals.values()]
    for media in dict.fromkeys(pattern.replace("*", _OTHER) for pattern in patterns):
        if not (near := [match for match in matches if falls_under(media, match.media)]):
            continue
        categories = [(category,) for match in near for category in match.category]
        categories += [(category,) for category, types in free if falls_under(media, types)]
        detectors = [(detector,) for match in near for detector in match.detects]
        terms = exception_terms(near)
        sizes = range(len(terms) + 1) if len(terms) <= MAX_EXCEPTIONS else (0, 1, len(terms))
        exceptions = [chosen for size in sizes for chosen in combinations(terms, size)]
        kinds = product(dict.fromkeys([(), *categories, *stray]), dict.fromkeys([(), *detectors]), exceptions)
        sources = list(product(origins.kinds_of_origin(near, principals), origins.kinds_of_tool(near)))
        yield from dict.fromkeys(
            Facts(media, (), _with(category, more, "category"), _with(detected, more, "detects"), (), *source)
            for category, detected, more in kinds
            for source in sources
        )


def can_originate(principal: Principal, kind: Facts, *policies: Policy) -> bool:
    """Whether the principal is an origin of the sort that `kinds_of_part` gave this kind, for these policies."""
    matches = (each.match for policy in policies for each in policy.declarations.values())
    near = origins.with_exceptions([match for match in matches if falls_under(kind.stated, match.media)])
    return origins.formulas_met(near, principal.attributes) == kind.origin


def exception_terms(matches: Iterable[Match]) -> list[tuple[str, str]]:
    """Return each category and detector that an `unless` of these matches asks for."""
    exceptions = [match.unless for match in matches if match.unless]
    keys = ("category", "detects")
    return sorted({(key, value) for each in exceptions for key in keys for value in getattr(each, key)})


def _with(values: tuple[str, ...], terms: Iterable[tuple[str, str]], key: str) -> tuple[str, ...]:
    return tuple(sorted({*values, *(value for each, value in terms if each == key)}))


def describe(kinds: Iterable[Facts]) -> str:
    media: dict[str, list[str]] = {}
    for kind in kinds:
        qualifiers = [*(f"category {each}" for each in kind.categories), *(f"with {each}" for each in kind.detected)]
        qualifiers += [*(f"from {each}" for each in kind.origin), *(f"tool {each}" for each in kind.tool)]
        media.setdefault(", ".join(qualifiers), []).append(kind.stated.replace(_OTHER, "*"))
    return "; ".join(", ".join(types) + (f" ({qualifier})" if qualifier else "") for qualifier, types in media.items())


def purpose_for(label: Label) -> str | None:
    """Return a purpose that the label allows, if it needs one."""
    return label.purposes[0] if label.purposes else "any" if label.compliance else None


class Access:
    """Give it an engine without teams' Rego, whose rules may hang on the whole path and not on one principal."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.policy = engine.policy
        self._known: dict[tuple[Label, frozenset[str]], frozenset[str]] = {}

    async def label(self, kind: Facts) -> Label:
        """A part whose label is too large is refused, which comes to the same as an undeclared one."""
        try:
            return await self.engine.label(kind)
        except TooLarge:
            return Label(undeclared=(kind.stated,))

    async def matrix(self) -> list[Row]:
        by_label: dict[Label, list[Facts]] = {}
        for kind in kinds_of_part(self.policy):
            if not (label := await self.label(kind)).undeclared:
                by_label.setdefault(label, []).append(kind)
        rows = [await self._row(tuple(kinds), label) for label, kinds in by_label.items()]
        if any(each.from_ for each in self.policy.conditions):
            for kinds, _, who, *_ in rows:
                senders = map(self.policy.principal, who[SEND])
                who[SEND] = [one.name for one in senders if any(can_originate(one, k, self.policy) for k in kinds)]
        return rows

    async def derived(self, label: Label, release: Release | None = None) -> Label:
        """Return what follows from a part into all that is made from it, for all but its origin."""
        taints = taints_of(self.policy, label, Principal("", known=False), Principal("its reader"))
        left = [each.needs for each in taints if not release or each.declaration not in release.lifts]
        becomes = [follows(release.becomes)] if release and len(left) < len(taints) else []
        # An aside needs no declaration, so this label asks only what the claims do.
        return (await self.label(Facts(ASIDE, claims=(*left, *becomes))))._replace(own_readers=False)

    async def _row(self, kinds: tuple[Facts, ...], label: Label) -> Row:
        releases = [each for each in self.policy.releases.values() if {*each.lifts} & {*label.declarations}]
        released = {each.name: await self._readers(await self.derived(label, each)) for each in releases}
        return Row(kinds, label, await self.who(label), await self._readers(await self.derived(label)), released)

    async def _readers(self, label: Label) -> list[str]:
        """Return the principals that may read it, and the destinations that those may pass it on to."""
        found = (await self.who(label))[READ]
        for service in [name for name in found if name in self.policy.outlets]:
            for who in (*(each.principal for each in self.policy.outlets[service].destinations), PUBLIC):
                found += [f"{who.name} (through {service})"] if READ in await self.abilities(label, who) else []
        return found

    async def who(self, label: Label) -> dict[str, list[str]]:
        who: dict[str, list[str]] = {SEND: [], CARRY: [], RECEIVE: [], READ: []}
        for principal in self.policy.principals.values():
            for ability in sorted(await self.abilities(label, principal)):
                who.setdefault(ability, []).append(principal.name)
        return who

    async def abilities(self, label: Label, principal: Principal) -> frozenset[str]:
        """To receive a part is to be its recipient, whether it arrives readable or sealed."""
        if label.undeclared or label.purposes == () or not principal.known:
            return frozenset()
        if any(f"id:{name}" in principal.attributes for name in self.policy.transformers):
            return frozenset(await self._ask(label, principal))
        # Principals that differ only in attributes that no rule looks at are asked about once.
        formulas = (
            *label.senders,
            *label.nodes,
            *label.readers,
            *label.emergency,
            *(each for _, each in label.regions),
        )
        named = {attribute for formula in formulas for attribute in formula.leaves()}
        key = label, frozenset(each for each in principal.attributes if each in named or each.startswith(_FIXED))
        if key not in self._known:
            self._known[key] = frozenset(await self._ask(label, principal))
        return self._known[key]

    async def _ask(self, label: Label, principal: Principal) -> list[str]:
        purpose, found = purpose_for(label), []
        on_the_way = await self.engine.decide(label, PartPath(principal, (principal,), ANYONE, purpose))
        if "sender.not-allowed" not in on_the_way.rules:
            found.append(SEND)
        if not any(rule.startswith("node.") for rule in on_the_way.rules):
            found.append(CARRY)
        from_anyone, path = label._replace(senders=()), PartPath(ANYONE, (), principal, purpose)
        arrival = await self.engine.decide(from_anyone, path)
        found += {"readable": [RECEIVE, READ], "sealed": [RECEIVE]}.get(arrival.outcome, [])
        found += [f"see the {kind} regions of" for kind in arrival.regions]
        if label.emergency and all(each.satisfied_by(principal.attributes) for each in label.emergency):
            found.append(BREAK_GLASS)
        if transformer := self.policy.transformers.get(principal.name):
            for operation, output in product(transformer.may, transformer.produces or ("",)):
                job = Transform(operation, (output,) if output else ())
                if (await self.engine.decide(from_anyone, path._replace(transform=job))).outcome == "transform":
                    found.append(f"run {operation} (to {output or 'the same type'}) on")
        return found
