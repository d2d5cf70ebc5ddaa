"""Choose each part's path. Whatever is chosen here, this node and every later one still decides on it."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from partseal.content.measures import measure
from partseal.core.stages import Course, Job, LabelledItem
from partseal.model.errors import Denied, Unavailable
from partseal.model.label import Transform
from partseal.model.principal import LEVELS
from partseal.node.call import Call
from partseal.node.exchange import in_thread
from partseal.node.requests import Request
from partseal.routing.planner import PartToPlan, Trip
from partseal.routing.plans import Plans

NO_ROUTE = "route.unreachable"
MAX_DETOURS = 16  # how often one node plans again for one piece

_T = TypeVar("_T")


@dataclass(slots=True, eq=False, repr=False)
class Planned:
    """A part, with what planning has found for it so far."""

    item: LabelledItem
    job: Job | None
    objection: Denied | None = None  # why it has no path


class Piece(NamedTuple):
    """Parts that travel together, and the nodes between here and their recipient."""

    parts: Sequence[Planned]
    route: tuple[str, ...]
    fit_for: Sequence[Planned] = ()  # on the last piece of a split message: all the message's parts


class Router:
    """Plans for one request. `transformed` says that this node has just put a job's outputs into it."""

    def __init__(self, call: Call, request: Request, jobs: Mapping[int, Job], transformed: bool) -> None:
        self._call, self._request, self.recipient = call, request, call.leg.recipient
        self.parts = [
            Planned(item, jobs.get(item.position)) for item in request.labelled.items if item.role == "content"
        ]
        packet = request.packet
        self.planned = () if packet is None else packet.hops[-1].route
        # The packet must not come by these again: the nodes since a transformer last worked on it.
        self._behind: list[str] = []
        for hop in packet.hops if packet is not None and not transformed else ():
            self._behind = [hop.node] if hop.outputs else [*self._behind, hop.node]

    async def pieces(self) -> list[Piece]:
        """Return the pieces in which the message goes on. The last one waits for the reply."""
        node, planned = self._call.node, self.planned
        if node.name in self._behind:
            raise Denied("route.loop", "this message has been here before; check the nodes' routes")
        if not self.may_plan(self.parts):
            return [Piece(self.parts, planned or tuple(node.config.routes.get(self.recipient.name, ())))]
        if self._request.packet is None:
            return await self._split()
        if planned and planned[0] in node.links and planned[0] not in node.links.lately_down():
            return [Piece(self.parts, planned)]
        return [await self._unless_down(partial(self._together, self.parts))]

    def courses(self, pieces: Sequence[Piece]) -> dict[int, Course]:
        """Return where each item goes. Asides go with the last piece."""
        call, courses = self._call, dict[int, Course]()
        for piece in pieces:
            link = call.node.links.get(self.next(piece))
            ahead = piece.route if link is None or link.proxy is None else (link.proxy, *piece.route)
            nodes = (*call.leg.nodes, *map(call.snapshot.principal, ahead))
            courses |= {part.item.position: Course(nodes, part.job, part.objection) for part in piece.parts}
        return {item.position: Course(nodes) for item in self._request.labelled.items} | courses

    def next(self, piece: Piece) -> str:
        return piece.route[0] if piece.route else self.recipient.name

    def has_job_on_the_way(self, piece: Piece) -> bool:
        return any(part.job is not None and part.job.transformer != self.recipient for part in piece.parts)

    def may_plan(self, parts: Sequence[Planned]) -> bool:
        """A fixed route wins over a plan. Where only the sealing edge knows what a path must be, its choice stands."""
        node, name, (packet, bodies) = self._call.node, self.recipient.name, self._request[4:6]
        network = node.directory.network
        if (
            network is None
            or name not in network.neighbours
            or name in node.config.routes
            or (bodies and bodies.touched)
        ):
            return False
        if packet is not None and packet.hops[0].carries is not None and packet.hops[0].lead:
            return False
        return not any(part.item.permit is not None and part.item.permit.transformer != name for part in parts)

    async def plan_again(self, piece: Piece, down: Collection[str]) -> Piece:
        if piece.fit_for:
            return piece._replace(route=await self._fit_for_all(piece.fit_for, piece.parts, down))
        if not self.has_job_on_the_way(piece):
            return await self._together(piece.parts, down)
        route, *others = {await self._alone(part, down) for part in piece.parts if _is_carried(part)}
        if others:
            raise Denied("route.none", "the parts of this piece have no other path in common")
        return Piece(piece.parts, route)

    async def _split(self) -> list[Piece]:
        snapshot, groups, left = self._call.snapshot, dict[tuple[str, ...], list[Planned]](), []
        for part in self.parts:
            try:
                groups.setdefault(await self._unless_down(partial(self._alone, part)), []).append(part)
            except Denied as denial:
                part.objection = Denied(denial.rules[0], rules=denial.rules)
                left.append(part)
        if left and not snapshot.shadow and not snapshot.policy.withhold_denied:
            # The message will be refused, so there is no need to plan further.
            return [*(Piece(parts, route) for route, parts in groups.items()), Piece(left, ())]
        pieces = [Piece(parts, route) for route, parts in groups.items()]
        if not groups or (left and snapshot.shadow):
            # No part is left to go by, or shadow mode lets a denied one through.
            for part in self.parts:
                self._keep_direct_job(part)
            return [Piece(self.parts, (await self._unless_down(partial(self._together, ()))).route)]
        if (await self._plans()).limits_links:
            # Parts that each fit a link may be too large for it together.
            pieces = [
                each if self.has_job_on_the_way(each) else await self._unless_down(partial(self._together, each.parts))
                for each in pieces
            ]
        if len(pieces) > 1 or self.has_job_on_the_way(pieces[0]):
            pieces = await self._with_lead(pieces)
        return [*pieces[:-1], pieces[-1]._replace(parts=[*pieces[-1].parts, *left])]

    async def _with_lead(self, pieces: list[Piece]) -> list[Piece]:
        """The last piece takes the message's asides and brings the reply, so its path should be fit for every part."""
        parts, has_job = [part for piece in pieces for part in piece.parts], self.has_job_on_the_way
        try:
            route = await self._unless_down(partial(self._fit_for_all, parts, ()))
        except Denied:
            return sorted(pieces, key=lambda piece: (not has_job(piece), _level(piece)))
        lead = next((each for each in pieces if each.route == route and not has_job(each)), Piece((), ()))
        return [*(piece for piece in pieces if piece is not lead), Piece(lead.parts, route, parts)]

    async def _unless_down(self, find: Callable[[set[str]], Awaitable[_T]]) -> _T:
        """Prefer a path without the nodes that were down a moment ago. Where there is none, try them again."""
        if down := self._call.node.links.lately_down():
            try:
                return await find(down)
            except Denied:
                pass
        return await find(set())

    async def _alone(self, part: Planned, down: Collection[str]) -> tuple[str, ...]:
        """Return one part's route. If it needs a transformer, `part` gets the job."""
        self._keep_direct_job(part)
        if part.item.blocked:
            raise Denied("content.blocked")
        plans = await self._plans()
        # Only the edge that has the plaintext can permit a job.
        found = await plans.alone(
            await self._to_plan(part, plans), self._trip(plans, down), transform=part.item.part is not None
        )
        if found.transformer is not None and found.operation is not None:
            transformer = self._call.snapshot.principal(found.transformer)
            part.job = Job(transformer, Transform(found.operation, found.produces), dict(found.parameters))
        return found.path[1:-1]

    async def _together(self, parts: Sequence[Planned], down: Collection[str]) -> Piece:
        plans, carried = await self._plans(), [*filter(_is_carried, parts)]
        try:
            to_plan = [await self._to_plan(part, plans) for part in carried]
            found = await plans.together(to_plan, self._trip(plans, down))
        except Denied as denial:
            if denial.part is not None or len(carried) == 1:
                denial.part = carried[denial.part or 0].item.position
            raise
        return Piece(parts, found.path[1:-1])

    async def _fit_for_all(
        self, parts: Sequence[Planned], carried: Sequence[Planned], down: Collection[str]
    ) -> tuple[str, ...]:
        """Return a route that the label of each of `parts` allows, and that has room for those that it is to carry."""
        plans = await self._plans()
        labelled = [
            PartToPlan(
                part.item.label, part.item.facts.types, part.item.size if part in carried else 0, part.item.origin
            )
            for part in parts
        ]
        return (await plans.together(labelled, self._trip(plans, down), any_type=True)).path[1:-1]

    def _keep_direct_job(self, part: Planned) -> None:
        if part.job is not None and part.job.transformer != self.recipient:
            part.job = None

    def _plans(self) -> Awaitable[Plans]:
        return self._call.node.directory.plans(self._call.engine, self.recipient.name)

    def _trip(self, plans: Plans, down: Collection[str]) -> Trip:
        node, leg, neighbours = self._call.node, self._call.leg, plans.network.neighbours
        avoid = {*down, *self._behind, *filter(self._call.snapshot.sealer.keyring.roster.is_revoked, neighbours)}
        avoid |= {name for name in neighbours.get(node.name, ()) if name not in node.links} - {self.recipient.name}
        return Trip(leg.sender, node.name, self.recipient.name, leg.purpose, leg.nodes, avoid, relayed=True)

    async def _to_plan(self, part: Planned, plans: Plans) -> PartToPlan:
        item = part.item
        forwarded = item.envelope is not None and self.recipient.name not in item.envelope.statement.to
        job = part.job.transform if part.job is not None and part.job.transformer == self.recipient else None
        stated = item.facts.stated
        types = (stated, *(each for each in item.facts.sniffed if each != stated))
        measures: dict[str, float] = {}
        if item.part is not None and plans.limits_parts:
            work = partial(measure, item.part, types)
            measures = await in_thread(work) if item.part.kind == "raw" else work()
        return PartToPlan(item.label, types, item.size, item.origin, forwarded, job, measures)


class Detours:
    """The compliant paths that are left for one piece, as those before them fail."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._down: set[str] = set()
        self._tried: set[tuple[str, ...]] = set()
        self._avoided = frozenset[str]()
        self._guesses: deque[frozenset[str]] = deque()
        self._left = MAX_DETOURS

    async def after(self, piece: Piece, *, next_is_down: bool) -> Piece:
        """Return the piece on its next path, or raise Unavailable."""
        router, rules = self._router, tuple[str, ...]()
        self._tried.add(piece.route)
        if next_is_down:
            self._down.add(router.next(piece))
            self._guesses.appendleft(self._avoided)
        elif not router.planned:
            # Only the node that made the plan searches. If each on the way did, the attempts would multiply.
            self._suspect(piece.route)
        while router.may_plan(piece.parts) and self._guesses and self._left and router.recipient.name not in self._down:
            self._avoided, self._left = self._guesses.popleft(), self._left - 1
            try:
                detour = await router.plan_again(piece, self._down | self._avoided)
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


def _is_carried(part: Planned) -> bool:
    return part.item.notice is None and part.objection is None


def _level(piece: Piece) -> int:
    return max(LEVELS.index(part.item.label.confidentiality) for part in piece.parts)
