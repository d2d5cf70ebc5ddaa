"""Choose each part's path. Whatever is chosen here, this node and every later one still decides on it."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from partseal.content.measures import measure
from partseal.model.errors import Denied, Unavailable
from partseal.model.label import Decision, Transform
from partseal.model.principal import LEVELS, Principal
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import decide, settle
from partseal.node.pipeline.held import Held
from partseal.routing.planner import PartToPlan, Trip
from partseal.routing.plans import Plans

NO_ROUTE = "route.unreachable"
MAX_DETOURS = 16  # how often one node plans again for one piece

_T = TypeVar("_T")


class Piece(NamedTuple):
    """Parts that travel together, and the nodes between here and their recipient."""

    parts: Sequence[Held]
    route: tuple[str, ...]
    fit_for: Sequence[Held] = ()  # on the last piece of a split message: all the message's parts

    def next(self, call: Call) -> str:
        return self.route[0] if self.route else call.recipient.name

    def nodes(self, call: Call) -> tuple[Principal, ...]:
        nodes = [*call.nodes]
        if (link := call.node.links.get(self.next(call))) is not None and link.proxy is not None:
            nodes.append(call.principal(link.proxy))
        return (*nodes, *map(call.principal, self.route))

    def has_job_on_the_way(self, call: Call) -> bool:
        return any(held.transformer not in (None, call.recipient) for held in self.parts)


async def choose_paths(call: Call) -> list[Piece]:
    """Return the pieces in which the message goes on. The last one waits for the reply."""
    if call.node.name in _behind(call):
        raise Denied("route.loop", "this message has been here before; check the nodes' routes")
    planned = _planned(call)
    if not _may_plan(call, call.parts):
        return [Piece(call.parts, planned or tuple(call.node.config.routes.get(call.recipient.name, ())))]
    if call.packet is None:
        return await _split(call)
    if planned and planned[0] in call.node.links and planned[0] not in call.node.links.lately_down():
        return [Piece(call.parts, planned)]
    return [await _unless_down(call, partial(_together, call, call.parts))]


class Detours:
    """The compliant paths that are left for one piece, as those before them fail."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._down: set[str] = set()
        self._tried: set[tuple[str, ...]] = set()
        self._avoided = frozenset[str]()
        self._guesses: deque[frozenset[str]] = deque()
        self._left = MAX_DETOURS

    async def after(self, piece: Piece, *, next_is_down: bool) -> Piece:
        """Return the piece on its next path, or raise Unavailable."""
        call, rules = self._call, tuple[str, ...]()
        self._tried.add(piece.route)
        if next_is_down:
            self._down.add(piece.next(call))
            self._guesses.appendleft(self._avoided)
        elif not _planned(call):
            # Only the node that made the plan searches. If each on the way did, the attempts would multiply.
            self._suspect(piece.route)
        may_repeat = _may_plan(call, piece.parts) and not (call.bodies and call.bodies.touched)
        while may_repeat and self._guesses and self._left and call.recipient.name not in self._down:
            self._avoided, self._left = self._guesses.popleft(), self._left - 1
            try:
                detour = await _plan_again(call, piece, self._down | self._avoided)
            except Denied as denial:
                rules = denial.rules
                continue
            if detour.route not in self._tried:
                return detour
            self._suspect(detour.route)
        raise Unavailable(NO_ROUTE, "a node is down, and no other compliant path is left", rules=(NO_ROUTE, *rules))

    def _suspect(self, route: tuple[str, ...]) -> None:
        """A refusal does not say which later node is down, so plan without each in turn, the furthest first."""
        self._guesses += [self._avoided | {name} for name in reversed(dict.fromkeys(route))]


async def _plan_again(call: Call, piece: Piece, down: Collection[str]) -> Piece:
    if piece.fit_for:
        return piece._replace(route=await _fit_for_all(call, piece.fit_for, piece.parts, down))
    if not piece.has_job_on_the_way(call):
        return await _together(call, piece.parts, down)
    route, *others = {await _alone(call, held, down) for held in piece.parts if held.notice is None}
    if others:
        raise Denied("route.none", "the parts of this piece have no other path in common")
    return Piece(piece.parts, route)


def _planned(call: Call) -> tuple[str, ...]:
    return () if call.packet is None else call.packet.hops[-1].route


def _may_plan(call: Call, parts: Sequence[Held]) -> bool:
    """A fixed route wins over a plan. Where only the sealing edge knows what a path must be, its choice stands."""
    network, name = call.node.directory.network, call.recipient.name
    if network is None or name not in network.neighbours or name in call.node.config.routes:
        return False
    if call.packet is not None and call.packet.hops[0].carries is not None and call.packet.hops[0].lead:
        return False
    return not any(held.permit is not None and held.transformer != call.recipient for held in parts)


async def _split(call: Call) -> list[Piece]:
    groups: dict[tuple[str, ...], list[Held]] = {}
    left = []
    for held in call.parts:
        try:
            route = await _unless_down(call, partial(_alone, call, held))
        except Denied as denial:
            held.decision = Decision("denied", denial.rules)
            left.append(held)
        else:
            groups.setdefault(route, []).append(held)
    settle(call, left)
    pieces = [Piece(parts, route) for route, parts in groups.items()]
    if not groups or any(held.notice is None for held in left):
        # No part is left to go by, or shadow mode lets a denied one through.
        for held in call.parts:
            if held.transformer != call.recipient:
                held.transformer = held.transform = None
        return [Piece(call.parts, (await _unless_down(call, partial(_together, call, ()))).route)]
    if (await _plans(call)).limits_links:
        pieces = [await _within_links(call, piece) for piece in pieces]
    if len(pieces) > 1 or pieces[0].has_job_on_the_way(call):
        pieces = await _with_lead(call, pieces)
    return [*pieces[:-1], pieces[-1]._replace(parts=[*pieces[-1].parts, *left])]


async def _within_links(call: Call, piece: Piece) -> Piece:
    """Parts that each fit a link may be too large for it together."""
    if piece.has_job_on_the_way(call):
        return piece
    return await _unless_down(call, partial(_together, call, piece.parts))


async def _with_lead(call: Call, pieces: list[Piece]) -> list[Piece]:
    """The last piece takes the message's metadata and brings the reply, so its path should be fit for every part."""
    parts = [held for piece in pieces for held in piece.parts]
    try:
        route = await _unless_down(call, partial(_fit_for_all, call, parts, ()))
    except Denied:
        return sorted(pieces, key=lambda piece: (not piece.has_job_on_the_way(call), _level(piece)))
    lead = next((each for each in pieces if each.route == route and not each.has_job_on_the_way(call)), Piece((), ()))
    return [*(piece for piece in pieces if piece is not lead), Piece(lead.parts, route, parts)]


def _level(piece: Piece) -> int:
    return max(LEVELS.index(held.label.confidentiality) for held in piece.parts)


async def _unless_down(call: Call, find: Callable[[set[str]], Awaitable[_T]]) -> _T:
    """Prefer a path without the nodes that were down a moment ago. Where there is none, try them again."""
    if down := call.node.links.lately_down():
        try:
            return await find(down)
        except Denied:
            pass
    return await find(set())


async def _alone(call: Call, held: Held, down: Collection[str]) -> tuple[str, ...]:
    """Return one part's route. If it needs a transformer, `held` gets the job."""
    if held.transformer != call.recipient:
        held.transformer = held.transform = None
    if held.blocked:
        await decide(call, [held], call.nodes, call.recipient)
        raise Denied(held.decision.rules[0], rules=held.decision.rules)
    plans = await _plans(call)
    # Only the edge that has the plaintext can permit a job.
    found = await plans.alone(_to_plan(call, held, plans), _trip(call, plans, down), transform=held.part is not None)
    if found.transformer is not None and found.operation is not None:
        held.transformer = call.principal(found.transformer)
        held.transform, held.parameters = Transform(found.operation, found.produces), dict(found.parameters)
    return found.path[1:-1]


async def _together(call: Call, parts: Sequence[Held], down: Collection[str]) -> Piece:
    plans = await _plans(call)
    carried = [held for held in parts if held.notice is None]
    try:
        found = await plans.together([_to_plan(call, held, plans) for held in carried], _trip(call, plans, down))
    except Denied as denial:
        if denial.part is not None or len(carried) == 1:
            denial.part = carried[denial.part or 0].index
        raise
    return Piece(parts, found.path[1:-1])


async def _fit_for_all(
    call: Call, parts: Sequence[Held], carried: Sequence[Held], down: Collection[str]
) -> tuple[str, ...]:
    """Return a route that the label of each of `parts` allows, and that has room for those that it is to carry."""
    plans = await _plans(call)
    labelled = [PartToPlan(held.label, held.types, held.size if held in carried else 0, held.origin) for held in parts]
    return (await plans.together(labelled, _trip(call, plans, down), any_type=True)).path[1:-1]


def _plans(call: Call) -> Awaitable[Plans]:
    return call.node.directory.plans(call.engine, call.recipient.name)


def _trip(call: Call, plans: Plans, down: Collection[str]) -> Trip:
    node, neighbours = call.node, plans.network.neighbours
    avoid = {*down, *_behind(call), *filter(call.sealer.keyring.roster.is_revoked, neighbours)}
    avoid |= {name for name in neighbours.get(node.name, ()) if name not in node.links} - {call.recipient.name}
    return Trip(call.sender, node.name, call.recipient.name, call.purpose, call.nodes, avoid, relayed=True)


def _to_plan(call: Call, held: Held, plans: Plans) -> PartToPlan:
    forwarded = held.envelope is not None and call.recipient.name not in held.envelope.statement.to
    job = held.transform if held.transformer == call.recipient else None
    stated = held.facts.stated
    types = (stated, *(each for each in held.facts.sniffed if each != stated))
    measures = measure(held.part, types) if held.part is not None and plans.limits_parts else {}
    return PartToPlan(held.label, types, held.size, held.origin, forwarded, job, measures)


def _behind(call: Call) -> list[str]:
    """Return the nodes that the packet must not come by again: those since a transformer last worked on it."""
    names: list[str] = []
    if call.packet is not None and not call.transformed:
        for hop in call.packet.hops:
            names = [hop.node] if hop.outputs else [*names, hop.node]
    return names
