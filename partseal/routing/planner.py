"""The cheapest walk on which a part ends readable: the hard rules first, then cost.

A plan is advice, since every node still decides for itself. It is never a path that the engine denies: each is put to
the engine whole before it is returned.

Under the policy language's own rules the plan is the cheapest. A team's Rego may judge nodes in combination, and then a
compliant path can be missed: a node that is denied alone is left out, and at most MAX_TRIES further paths are tried.

When the cheapest path is compliant, only it is put to the engine. Otherwise the engine is asked once about each node,
so the time grows about linearly with the network.
"""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from partseal.model.errors import Denied
from partseal.policy.engine import Engine
from partseal.routing.judge import RESIZE, Judge, PartToPlan, Reason, Trip, Walk, Way
from partseal.routing.network import GUARANTEES, Link, Network
from partseal.routing.walks import all_walks, order, screened_walks

__all__ = ["Explanation", "PartToPlan", "Plan", "Reason", "RuledOut", "Trip", "explain", "plan", "plan_together"]

NO_ROUTE = "route.none"
# Only a team's own Rego can deny a path whose every node passes alone. This many such paths are tried.
MAX_TRIES = 64

# No further node can mend a denial by one of these, which are the language's own rules and the planner's.
_SETTLED = ("part.", "principal.", "sender.", "purpose.", "node.", "reader.", "transform.", "content.", "route.")


class Plan(NamedTuple):
    path: tuple[str, ...]
    cost: float
    transformer: str | None = None
    operation: str | None = None
    produces: tuple[str, ...] = ()
    outcome: str = "readable"
    parameters: tuple[tuple[str, int | str], ...] = ()  # of a job on a picture: max_width, max_height and format
    links: tuple[Link, ...] = ()

    @property
    def guarantees(self) -> frozenset[str]:
        """What holds from end to end: a node that joins two protocols gives only what both do."""
        return GUARANTEES.intersection(*(link.guarantees for link in self.links))


class RuledOut(NamedTuple):
    path: tuple[str, ...]
    cost: float
    reasons: tuple[Reason, ...]


class Explanation(NamedTuple):
    plan: Plan | None
    reasons: tuple[Reason, ...]  # why there is no plan
    ruled_out: tuple[RuledOut, ...]  # cheapest first
    more: bool  # further paths were ruled out, and are not listed


async def plan(engine: Engine, network: Network, part: PartToPlan, trip: Trip, *, transform: bool = True) -> Plan:
    """Return the cheapest compliant path for one part, or raise Denied.

    Where no path at all could do, Denied has the engine's rules. Otherwise its rule is `route.none`, followed by the
    rules against the cheapest path, or `transform.needed` if only a transformer would do and `transform` is false.
    """
    return await _plan(Judge(engine, network, [part], trip), transform)


async def plan_together(engine: Engine, network: Network, parts: Sequence[PartToPlan], trip: Trip) -> Plan:
    """Return one path for all of several parts, or for a call that has none. It puts no transformer in."""
    try:
        return await _plan(Judge(engine, network, parts, trip), transform=False)
    except Denied as denial:
        if len(parts) > 1 and denial.rule != NO_ROUTE:
            # A part that cannot go even alone is named, and says whether a transformer would help.
            for index, part in enumerate(parts):
                try:
                    await _plan(Judge(engine, network, [part], trip), transform=False)
                except Denied as its_own:
                    its_own.part = index
                    raise its_own from None
        raise


async def explain(engine: Engine, network: Network, part: PartToPlan, trip: Trip, most: int = 10) -> Explanation:
    """Return the plan, if there is one, and why each cheaper path was ruled out, for `most` of them."""
    judge = Judge(engine, network, [part], trip)
    ways = await _ways(judge)
    best = await _cheapest(judge, ways)
    ruled_out: dict[tuple[str, ...], RuledOut] = {}
    # One path can stand in several ways, once for each type that a transformer could make.
    for walk in islice(_merged([all_walks(judge, way) for way in ways]), (most + 1) * len(ways)):
        if best is not None and walk.cost >= best.cost:
            break
        if len(ruled_out) <= most and walk.path not in ruled_out:
            # A path that the engine allows whole is ruled out only when a team's rule denies a node of it alone.
            reasons = await judge.against(walk) or [Reason(NO_ROUTE)]
            ruled_out[walk.path] = RuledOut(walk.path, walk.cost, tuple(reasons))
    listed, more = tuple(ruled_out.values())[:most], len(ruled_out) > most
    if best is None:
        return Explanation(None, await _why_not(judge, ways), listed, more)
    return Explanation(await _as_plan(judge, best), (), listed, more)


async def _plan(judge: Judge, transform: bool) -> Plan:
    ways = await _ways(judge)
    best = await _cheapest(judge, ways)
    if best is None:
        rules = tuple(dict.fromkeys(reason.rule for reason in await _why_not(judge, ways)))
        raise Denied(rules[0], "there is no compliant path", rules=rules)
    if best.turn is not None and not transform:
        raise Denied(
            "transform.needed", "the recipient cannot take this part; only its sealing edge can have it changed"
        )
    return await _as_plan(judge, best)


async def _ways(judge: Judge) -> list[Way]:
    """Return the parts as they are, and what transformers could make of one that the recipient does not take.

    A part that the recipient may not read can go by way of a transformer too, if the policy releases its output.
    """
    as_they_are = Way(judge.parts)
    reasons = await judge.against_any_walk(as_they_are)
    unwelcome = any(each.at or (each.rule == "reader.not-allowed" and judge.may_be_released()) for each in reasons)
    if unwelcome and len(judge.parts) == 1 and judge.parts[0].job is None:
        return [as_they_are, *await judge.transformed_ways()]
    return [as_they_are]


async def _cheapest(judge: Judge, ways: list[Way]) -> Walk | None:
    walks = [await _cheapest_by(judge, way) for way in ways if not _settled(await judge.against_any_walk(way))]
    return min(filter(None, walks), key=order, default=None)


async def _cheapest_by(judge: Judge, way: Way) -> Walk | None:
    transformers = [name for name in way.jobs if not _settled(await judge.against_job(way, name))]
    # Most parts may take the cheapest path, and then no other node need be asked about.
    first = next(screened_walks(judge, way, (), transformers), None)
    if first is None or not await judge.against(first):
        return first
    barred = set()
    for name in judge.network.neighbours:
        if await judge.against_node(way, name):
            barred.add(name)
        await asyncio.sleep(0)  # a large network must not hold up the node's other calls
    for walk in islice(screened_walks(judge, way, barred, transformers), MAX_TRIES):
        if not await judge.against(walk):
            return walk
    return None


async def _why_not(judge: Judge, ways: list[Way]) -> tuple[Reason, ...]:
    anyway = [await judge.against_any_walk(way) for way in ways]
    possible = [way for way, reasons in zip(ways, anyway, strict=True) if not _settled(reasons)]
    if not possible:
        return tuple(dict.fromkeys(reason for reasons in anyway for reason in reasons))
    cheapest = next(_merged([all_walks(judge, way) for way in possible]), None)
    return Reason(NO_ROUTE), *anyway[0], *(await judge.against(cheapest) if cheapest else ())


async def _as_plan(judge: Judge, walk: Walk) -> Plan:
    found = Plan(walk.path, walk.cost, outcome=await judge.outcome(walk), links=walk.links)
    if walk.turn is None:
        return found
    name = walk.path[walk.turn]
    operation, produces = walk.way.jobs[name]
    maxima = judge.capabilities(judge.trip.recipient).maxima(produces[0]) if operation == RESIZE else {}
    parameters: tuple[tuple[str, int | str], ...]
    parameters = tuple((f"max_{side}", int(maxima[side])) for side in ("width", "height") if side in maxima)
    source = judge.parts[0].media_type
    if produces[0] != source and source.startswith("image/") and produces[0].startswith("image/"):
        parameters += (("format", produces[0]),)
    return found._replace(transformer=name, operation=operation, produces=produces, parameters=parameters)


def _merged(walks: list[Iterator[Walk]]) -> Iterator[Walk]:
    return iter(heapq.merge(*walks, key=order))


def _settled(reasons: list[Reason]) -> bool:
    return any(reason.rule.startswith(_SETTLED) for reason in reasons)
