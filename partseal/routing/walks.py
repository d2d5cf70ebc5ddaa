"""Walks through the network, cheapest first.

A walk through a transformer may cross a node twice, once with the input and once with the output. So the graph has two
layers, joined at the transformers, and a walk is a simple path in it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from partseal.routing.judge import Judge, PartToPlan, Walk, Way
from partseal.routing.network import Link

_PRECISION = 10**6
_MOST_HOPS = 10**6

_Stop = tuple[int, str]  # the layer, and the principal
_Choice = Callable[[list[Link], Sequence[PartToPlan]], Link | None]


def all_walks(judge: Judge, way: Way) -> Iterator[Walk]:
    """Yield every walk over nodes that are up, whatever the policy says of it."""
    return _walks(judge, way, (), way.jobs, lambda links, _parts: links[0])


def screened_walks(judge: Judge, way: Way, barred: Collection[str], transformers: Collection[str]) -> Iterator[Walk]:
    """Yield the walks that cross no barred node and no link that lacks a guarantee."""

    def fit(links: list[Link], parts: Sequence[PartToPlan]) -> Link | None:
        return next((link for link in links if not judge.against_link(link, parts)), None)

    return _walks(judge, way, barred, transformers, fit)


def order(walk: Walk) -> tuple[float, int]:
    """Of two walks that cost the same, the one with fewer hops comes first."""
    return walk.cost, len(walk.links)


def _walks(
    judge: Judge, way: Way, barred: Collection[str], transformers: Collection[str], choose: _Choice
) -> Iterator[Walk]:
    import networkx  # `load_network` has seen to it that the extra is installed

    trip, neighbours = judge.trip, judge.network.neighbours
    layers = (judge.parts, way.arriving) if way.jobs else (judge.parts,)
    source, target = (0, trip.start), (len(layers) - 1, trip.recipient)
    down = frozenset(trip.avoid)

    def is_open(stop: _Stop) -> bool:
        return stop == source or (stop[1] not in down and (stop == target or stop[1] not in barred))

    graph: networkx.DiGraph[_Stop] = networkx.DiGraph()
    graph.add_nodes_from((source, target))
    for layer, parts in enumerate(layers):
        for one, others in neighbours.items():
            for other, links in others.items() if is_open((layer, one)) else ():
                if is_open((layer, other)) and (link := choose(links, parts)):
                    # Whole numbers, so that rounding never decides, and with the hops as their last digits.
                    weight = round(link.cost * _PRECISION) * _MOST_HOPS + 1
                    graph.add_edge((layer, one), (layer, other), weight=weight, link=link)
    graph.add_edges_from(((0, name), (1, name), {"weight": 0}) for name in transformers)

    with suppress(networkx.NetworkXNoPath):
        for stops in networkx.shortest_simple_paths(graph, source, target, "weight"):
            hops = [(one, other) for one, other in pairwise(stops) if one[0] == other[0]]
            crossed = tuple(graph.edges[hop]["link"] for hop in hops)
            turn = sum(one[0] == 0 for one, _ in hops) if way.jobs else None
            cost = sum(round(link.cost * _PRECISION) for link in crossed) / _PRECISION
            path = (trip.start, *(other[1] for _, other in hops))
            yield Walk(int(cost) if cost.is_integer() else cost, path, crossed, turn, way)
