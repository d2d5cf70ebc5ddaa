"""The plans that a running node has made, kept because a cold one asks the engine about every node of the network.

A plan's key is all that the planner reads. Sizes and other measures count only by the limits that they pass, so that
they do not defeat the cache. A new policy, network or registry listing starts an empty one.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any

from partseal.model.errors import Denied
from partseal.policy.engine import Engine
from partseal.routing.capabilities import MEASURES, Capabilities
from partseal.routing.network import Network
from partseal.routing.planner import PartToPlan, Plan, Trip, plan, plan_together

MAX_PLANS = 1024
_MAX_PARTS = 16  # a key for more parts than this is not worth its memory

_Refusal = tuple[tuple[str, ...], str, int | None]


class Plans:
    def __init__(self, engine: Engine, network: Network, capabilities: Mapping[str, Capabilities]) -> None:
        self.engine, self.network, self.capabilities = engine, network, capabilities
        stated = [limit for each in (*network.capabilities.values(), *capabilities.values()) for limit in each.limits]
        limits = {measure: {getattr(each, f"max_{measure}") for each in stated} for measure in MEASURES}
        link_sizes = {link.max_size for link in network.links} - {None}
        limits["size"] |= link_sizes | {each.max_size for each in engine.policy.declarations.values()}
        self._limits = {measure: sorted(found - {None}) for measure, found in limits.items()}
        self._made: OrderedDict[Hashable, Plan | _Refusal] = OrderedDict()
        self.limits_links = bool(link_sizes)
        self.limits_parts = bool(stated)

    async def alone(self, part: PartToPlan, trip: Trip, *, transform: bool) -> Plan:
        """Return the path of one part, with a transformer on it if need be and `transform` allows."""

        def make() -> Awaitable[Plan]:
            its_trip = trip._replace(sender=part.origin or trip.sender, capabilities=self.capabilities)
            return plan(self.engine, self.network, part, its_trip, transform=transform)

        return await self._kept(("alone", transform), [part], trip, make)

    async def together(self, parts: Sequence[PartToPlan], trip: Trip, *, any_type: bool = False) -> Plan:
        """Return one path for all of `parts`. With `any_type`, what the recipient takes is not asked."""

        def make() -> Awaitable[Plan]:
            takes = {trip.recipient: Capabilities()} if any_type else self.capabilities
            return plan_together(self.engine, self.network, parts, trip._replace(capabilities=takes))

        return await self._kept(("together", any_type), parts, trip, make)

    async def _kept(
        self, question: Hashable, parts: Sequence[PartToPlan], trip: Trip, make: Callable[[], Awaitable[Plan]]
    ) -> Plan:
        if len(parts) > _MAX_PARTS:
            return await make()
        whole = self._passed("size", sum(part.size for part in parts))
        key: Any = (question, trip._replace(avoid=frozenset(trip.avoid)), whole, *map(self._key, parts))
        if (made := self._made.get(key)) is None:
            try:
                made = await make()
            except Denied as denial:
                made = denial.rules, denial.reason, denial.part
        self._made[key] = made
        self._made.move_to_end(key)
        if len(self._made) > MAX_PLANS:
            self._made.popitem(last=False)
        if isinstance(made, Plan):
            return made
        rules, reason, part = made
        raise Denied(rules[0], reason, part=part, rules=rules)

    def _key(self, part: PartToPlan) -> Hashable:
        amounts = {**part.measures, "size": part.size}
        passed = tuple([self._passed(measure, amounts.get(measure, 0)) for measure in MEASURES])
        too_large = part.label.max_size is not None and part.size > part.label.max_size
        return part.label, part.types, part.origin, part.forwarded, part.job, passed, too_large

    def _passed(self, measure: str, amount: float) -> int:
        return bisect_left(self._limits[measure], amount)
