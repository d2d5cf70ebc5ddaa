"""Who may do what with each kind of part, asked of the real engine."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from partseal.content.sniffing import media_matches
from partseal.model.errors import TooLarge
from partseal.model.label import Facts, Label, PartPath, Transform
from partseal.model.principal import Principal
from partseal.policy.engine import Engine
from partseal.policy.language import Policy

SEND, CARRY, RECEIVE, READ, BREAK_GLASS = "send", "carry", "receive", "read", "break the glass on"

# It stands for whichever end of a path is not being asked about.
ANYONE = Principal("anyone", frozenset({"clearance:public"}))

_OTHER = "x-other"
_FIXED = ("clearance:", "certified:", "caches:", "relays:")


class Row(NamedTuple):
    kinds: tuple[Facts, ...]  # they all get this label
    label: Label
    who: dict[str, list[str]]  # principals' names, by ability


def kinds_of_part(*policies: Policy) -> Iterator[Facts]:
    """Yield a part of every kind that these policies tell apart, with one type, category and detector at most.

    A part with several gets the join of those kinds' labels. `type/x-other` stands for the types that only
    `type/*` names.
    """
    matches = [each.match for policy in policies for each in policy.declarations.values()]
    for media in dict.fromkeys(pattern.replace("*", _OTHER) for match in matches for pattern in match.media):
        near = [match for match in matches if any(media_matches(pattern, media) for pattern in match.media)]
        categories = dict.fromkeys((category,) for match in near for category in match.category)
        detectors = dict.fromkeys((detector,) for match in near for detector in match.detects)
        for category, detected in product([(), *categories], [(), *detectors]):
            yield Facts(media, (), category, detected)


def describe(kinds: Iterable[Facts]) -> str:
    media: dict[str, list[str]] = {}
    for kind in kinds:
        qualifiers = [*(f"category {each}" for each in kind.categories), *(f"with {each}" for each in kind.detected)]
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
        return [Row(tuple(kinds), label, await self.who(label)) for label, kinds in by_label.items()]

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
        if principal.name in self.policy.transformers:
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
