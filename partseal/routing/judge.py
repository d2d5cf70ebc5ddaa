"""Whether a walk is compliant. Every hard rule is asked of the engine: this module only puts the questions.

A walk through a transformer takes two questions: whether it may do the job on the input, and whether the output, with
the input's label joined to its own, ends readable over the whole path. A picture past the recipient's width or height
needs a `resize` with `max_width` and `max_height`, and a change of picture type adds `format`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from partseal.content.sniffing import media_matches
from partseal.model.errors import Refused
from partseal.model.label import UNSTATED, Decision, Facts, Label, PartPath, Transform
from partseal.model.principal import Principal
from partseal.policy.engine import Engine
from partseal.policy.following import output_claim
from partseal.routing.capabilities import Capabilities
from partseal.routing.network import Link, Network

MAX_OUTPUT_TYPES = 16
RESIZE = "resize"

_PIXELS = ("width", "height")
_ANYTHING = Capabilities()


class PartToPlan(NamedTuple):
    label: Label
    types: tuple[str, ...]  # the one that the recipient would be told comes first
    size: int = 0
    origin: Principal | None = None  # where it is not the sender
    forwarded: bool = False
    job: Transform | None = None  # the recipient is a transformer, and is to do this
    measures: Mapping[str, float] = MappingProxyType({})  # width, height, seconds and characters, where known

    @property
    def media_type(self) -> str:
        return next((each for each in self.types if each != UNSTATED), UNSTATED)


class Trip(NamedTuple):
    """`start` is where the parts are now, and `travelled` the nodes that they have crossed."""

    sender: Principal
    start: str
    recipient: str
    purpose: str | None = None
    travelled: tuple[Principal, ...] = ()
    avoid: Collection[str] = ()  # nodes that are down
    relayed: bool = False  # a part may also end sealed, at a relay
    capabilities: Mapping[str, Capabilities] | None = None


class Reason(NamedTuple):
    rule: str
    at: tuple[str, ...] = ()  # one principal, the two ends of a link, or nobody in particular


class Way(NamedTuple):
    """One form in which the parts could arrive: as they are, or as what one of these transformers makes of them."""

    arriving: tuple[PartToPlan, ...]
    jobs: Mapping[str, Transform] = MappingProxyType({})


class Walk(NamedTuple):
    cost: float
    path: tuple[str, ...]
    links: tuple[Link, ...]
    turn: int | None  # the transformer's index in the path
    way: Way


class Judge:
    def __init__(self, engine: Engine, network: Network, parts: Sequence[PartToPlan], trip: Trip) -> None:
        self.network = network
        self.trip = trip
        self.parts = tuple(parts)
        self._engine = engine
        self._principal = engine.policy.principal
        self._recipient = self._principal(trip.recipient)
        self._behind = trip.travelled
        if trip.start != trip.sender.name and trip.start not in [each.name for each in trip.travelled[-1:]]:
            self._behind += (self._principal(trip.start),)

    async def outcome(self, walk: Walk) -> str:
        decisions = [await self._decide(part, walk.path[1:-1]) for part in walk.way.arriving]
        return min((each.outcome for each in decisions), key=lambda each: each == "readable", default="readable")

    async def against_any_walk(self, way: Way) -> list[Reason]:
        """Return what is against the parts' arriving in this form, even with no further node on the way."""
        reasons = [Reason(rule) for rule in await self._rules(way, ())]
        at, capabilities = (self._recipient.name,), self.capabilities(self._recipient.name)
        for part in way.arriving:
            # A relay is handed sealed bytes, whatever they hold.
            if not (self.trip.relayed and (await self._decide(part, ())).outcome == "sealed"):
                reasons += [Reason(rule, at) for rule in capabilities.objections(part.media_type, _measures(part))]
        return reasons

    async def against_node(self, way: Way, name: str) -> list[Reason]:
        # An output keeps its input's label and is judged on the whole path, so it speaks for both legs.
        # After a release it asks less, and `against` holds the first leg to the input's label.
        anyway = await self._rules(way, ())
        return [Reason(rule, (name,)) for rule in await self._rules(way, (name,)) if rule not in anyway]

    async def against_job(self, way: Way, name: str, before: Sequence[str] = ()) -> list[Reason]:
        (part,) = self.parts
        decision = await self._decide(part._replace(job=way.jobs[name]), before, self._principal(name))
        rules = decision.rules + self.capabilities(name).objections(part.media_type, _measures(part))
        return [Reason(rule, (name,)) for rule in rules]

    def against_link(self, link: Link, parts: Sequence[PartToPlan]) -> list[Reason]:
        lacking = sorted({each for part in parts for each in _needs(part.label) - link.guarantees})
        if link.max_size is not None and sum(part.size for part in parts) > link.max_size:
            lacking.append("max-size")
        return [Reason(f"link.{each}", link.between) for each in lacking]

    async def against(self, walk: Walk) -> list[Reason]:
        """Return every reason against a walk, each at its place. The engine is asked about the path as a whole."""
        way, nodes, turn = walk.way, walk.path[1:-1], len(walk.path) if walk.turn is None else walk.turn
        whole = [Reason(rule) for rule in await self._rules(way, nodes)]
        if walk.turn is not None:
            whole += await self.against_job(way, walk.path[turn], walk.path[1:turn])
        reasons = [each for each in await self.against_any_walk(way) if each.at]
        for index, link in enumerate(walk.links):
            reasons += self.against_link(link, self.parts if index < turn else way.arriving)
        # To say where, each node is then asked about alone.
        refused = {each.rule for each in whole}
        placed = [
            each for name in nodes if whole for each in await self.against_node(way, name) if each.rule in refused
        ]
        refused -= {each.rule for each in placed}
        return [*dict.fromkeys((*(each for each in whole if each.rule in refused), *placed, *reasons))]

    def may_be_released(self) -> bool:
        policy = self._engine.policy
        linked = policy.transformers.keys() & self.network.neighbours.keys()
        return any(output_claim(policy, part.label, name)[1] for part in self.parts for name in linked)

    async def transformed_ways(self) -> list[Way]:
        """Return a way for each type that the recipient takes and that a linked transformer may make of the part."""
        (part,) = self.parts
        policy = self._engine.policy
        jobs: dict[tuple[Facts, bool], dict[str, Transform]] = {}
        for name in sorted(policy.transformers.keys() & self.network.neighbours.keys()):
            if name not in (self.trip.start, self.trip.recipient):
                claim, release = output_claim(policy, part.label, name)
                # A released output is the transformer's own, or `match.from` would label it as its input again.
                origin = self._principal(name) if release else part.origin or self.trip.sender
                for operation, output in self._jobs_of(name, part):
                    facts = policy.with_origin(Facts(output, (output,), claims=(claim,)), origin)
                    jobs.setdefault((facts, operation == RESIZE), {}).setdefault(name, Transform(operation, (output,)))
        ways = []
        for (facts, resized), its_jobs in jobs.items():
            output = facts.stated
            try:
                label = await self._engine.label(facts)
            except Refused as error:
                if error.rule != "label.too-large":
                    raise
                continue
            # Only a resize is known to change a measure, and another kind of content has measures of its own.
            akin = output.partition("/")[0] == part.media_type.partition("/")[0]
            measures = {k: v for k, v in part.measures.items() if akin and not (resized and k in _PIXELS)}
            made = PartToPlan(label, (output,), part.size if akin else 0, part.origin, measures=measures)
            ways.append(Way((made,), its_jobs))
        return ways

    def capabilities(self, name: str) -> Capabilities:
        """An agent's own card says what it takes. The network file stands in for an agent that has not registered."""
        return (self.trip.capabilities or {}).get(name) or self.network.capabilities.get(name, _ANYTHING)

    def _jobs_of(self, name: str, part: PartToPlan) -> Iterator[tuple[str, str]]:
        policy, recipient = self._engine.policy, self.capabilities(self._recipient.name)
        rules = policy.transformers[name]
        patterns = rules.produces or (part.media_type,)
        # A permit names a real type, so a pattern is narrowed to the types that somebody has named.
        declared = (each for declaration in policy.declarations.values() for each in declaration.match.media)
        named = dict.fromkeys((*(recipient.takes or ()), part.media_type, *patterns, "text/plain", *declared))
        outputs = [
            each
            for each in named
            if "*" not in each and recipient.accepts(each) and any(media_matches(pattern, each) for pattern in patterns)
        ]
        for output in outputs[:MAX_OUTPUT_TYPES]:
            able = [each for each in rules.may if self.capabilities(name).can_convert(each, part.media_type, output)]
            # A job that leaves the size alone comes first, since it loses less.
            yield from ((each, output) for each in sorted(able, key=lambda each: each == RESIZE))

    async def _rules(self, way: Way, nodes: Sequence[str]) -> tuple[str, ...]:
        if not way.arriving:
            # A call without parts has no label, so it asks only that everybody on its way is known.
            everybody = (self.trip.sender, self._recipient, *self._behind, *map(self._principal, nodes))
            return () if all(each.known for each in everybody) else ("principal.unknown",)
        rules: tuple[str, ...] = ()
        for part in way.arriving:
            decision = await self._decide(part, nodes)
            rules += ("reader.not-allowed",) if decision.outcome == "sealed" and not self.trip.relayed else ()
            rules += decision.rules
        return tuple(dict.fromkeys(rules))

    async def _decide(self, part: PartToPlan, nodes: Sequence[str], to: Principal | None = None) -> Decision:
        crossed = (*self._behind, *map(self._principal, nodes))
        origin, recipient = part.origin or self.trip.sender, to or self._recipient
        path = PartPath(origin, crossed, recipient, self.trip.purpose, part.forwarded, transform=part.job)
        return await self._engine.decide(part.label, path, part.size, took=part.types if part.job else ())


def _needs(label: Label) -> frozenset[str]:
    """Return what a link must guarantee, so that a node can carry out the label's obligations over it."""
    needs = {"encrypted", "authenticated", "intact"} if label.sealed else set()
    needs |= {"intact"} if label.signed else set()
    needs |= {"authenticated"} if label.every_access or label.senders or label.nodes else set()
    return frozenset(needs | {"no-store"} if label.no_cache else needs)


def _measures(part: PartToPlan) -> Mapping[str, float]:
    return {**part.measures, "size": part.size}
