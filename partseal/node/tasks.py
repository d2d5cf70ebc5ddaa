"""What an edge remembers of a task: whose it is, for what purpose, and what was delivered in it.

Tasks and sessions answer only to their owner. One that this node has no record of is treated like somebody else's, so
a lost record never hands a task to a stranger.
"""

from collections.abc import Iterable, Sequence

import orjson

from partseal.core.echoes import History, Turn
from partseal.core.message import Message
from partseal.core.snapshot import Leg
from partseal.core.stages import Sent
from partseal.model.errors import NotFound, TooLarge
from partseal.node.node import Node
from partseal.node.task_records import VERSION, read_turn, turns_of

MAX_TURNS = 1000

_SESSION = b"context"


class Tasks:
    """The tasks that one call touches, between one caller and one agent."""

    def __init__(self, node: Node, agent: str, caller: str) -> None:
        self._node, self.agent, self.caller = node, agent, caller
        self._turns: dict[str, list[Turn]] = {}
        self._saved: set[bytes] = set()
        self._sent: Sequence[Sent] = ()
        self._history: History | None = None
        self.turn: Turn | None = None  # this call's own, once its message is ready for the agent

    @property
    def history(self) -> History:
        if self._history is None:
            self._history = History(self._sent, self._turns if self.turn is None else {**self._turns, "": [self.turn]})
        return self._history

    async def check_owner(self, request: Message, leg: Leg) -> Leg:
        """Raise NotFound unless all that the request names is its sender's. Return the leg with what its task adds."""
        for task in request.uses:
            if not await self.owns(task):
                raise NotFound("task.not-found")
        if request.session and not await self._take_session(request.session):
            raise NotFound("task.not-found")
        if not request.task:
            return leg
        turns = self._turns[request.task]
        if request.id and len(turns) >= MAX_TURNS:
            raise _too_long()
        return leg._replace(
            message_id=leg.message_id or turns[0].message_id,
            patient_digest=leg.patient_digest
            or (self.history.about_the_patient(request.task) or turns[0]).patient_digest,
            purpose=leg.purpose or self.history.purpose(request.task),
        )

    async def owns(self, task: str) -> bool:
        if await self.owner(task) == self.caller:
            return True
        # What others sent must have no bearing on this call.
        del self._turns[task]
        return False

    async def owns_session(self, session: str) -> bool:
        owners = await self._node.store.read(self._key(_SESSION, session))
        return owners[:1] == [self.caller.encode()]

    async def owner(self, task: str) -> str | None:
        if not self._turns.get(task):
            self._turns[task], self._history = await turns_of(self._node, self._key(b"task", task)), None
        return self._turns[task][0].owner if self._turns[task] else None

    def begin(self, turn: Turn | None, sent: Sequence[Sent] = ()) -> None:
        """Note what is about to be delivered, so that its echoes can be known."""
        self.turn, self._sent, self._history = turn, sent, None

    def has_news(self, tasks: Iterable[tuple[str | None, str | None]]) -> bool:
        named = [(kind, each) for pair in tasks for kind, each in zip((b"task", _SESSION), pair, strict=True) if each]
        return any(self._key(*each) not in self._saved for each in named)

    async def save(self, tasks: Iterable[tuple[str | None, str | None]], *, only_new: bool = False) -> None:
        """Record this turn under the tasks and sessions that the agent's reply names.

        The first owner stays. An agent that knows a repeat by its message id alone may answer with somebody else's
        task, and that raises NotFound.
        """
        if self.turn is None:
            return
        items, held, unseen = [], [], None
        for task, session in tasks:
            if only_new and self._turns.get(task or ""):
                continue
            if task and (key := self._key(b"task", task)) not in self._saved:
                items.append((key, orjson.dumps([VERSION, *self.turn])))
                if not self._turns.get(task):
                    unseen = key
                    held.append((self._began_key(self.turn.message_id), task.encode()))
                self._saved.add(key)
            if session and (key := self._key(_SESSION, session)) not in self._saved:
                held.append((key, self.caller.encode()))
                self._saved.add(key)
        before = await self._node.store.append(items, self._node.config.limits.task_life, hold=held, read=unseen)
        if unseen and before:
            await self._check_reused(unseen, before)

    async def save_session(self, session: str) -> None:
        """Make a session that the agent has begun the caller's, unless it is somebody else's already."""
        if (key := self._key(_SESSION, session)) not in self._saved:
            held = [(key, self.caller.encode())]
            owners = await self._node.store.append((), self._node.config.limits.task_life, hold=held, read=key)
            if owners[:1] not in ([], [self.caller.encode()]):
                raise NotFound("task.not-found")
            self._saved.add(key)

    async def begun_by(self, request: Message) -> str | None:
        """Return the task of an earlier message with this one's id, for a caller that lost the reply."""
        found = [each.decode() for each in await self._node.store.read(self._began_key(request.id))]
        task = found[0] if found else request.task
        return task if task and await self.owns(task) else None

    async def _take_session(self, session: str) -> bool:
        node, name, key = self._node, self.caller.encode(), self._key(_SESSION, session)
        if key in self._saved:
            return True
        owners = await node.store.read(key)
        free = not owners and node.config.caller_contexts and node.store.lost_at is None
        if not free and owners[:1] != [name]:
            return False
        # Read again, since two callers may race for it.
        owners = await node.store.append((), node.config.limits.task_life, hold=[(key, name)], read=key)
        if owners[:1] not in ([], [name]):
            return False
        self._saved.add(key)
        return True

    async def _check_reused(self, key: bytes, records: list[bytes]) -> None:
        """The agent answered with a task that the request did not name, and this turn was added before that showed."""
        node, owner = self._node, read_turn(records[0]).owner
        own = [each for each in records if read_turn(each).owner == owner] if len(records) >= MAX_TURNS else []
        if len(records) >= 2 * MAX_TURNS:
            # The others were all refused. An agent that answers everybody with one task must not fill the store.
            await node.store.put(key, own[0], node.config.limits.task_life, then=own[1:MAX_TURNS])
        if owner != self.caller:
            raise NotFound("task.not-found")
        if len(own) >= MAX_TURNS:
            raise _too_long()

    def _began_key(self, message_id: str | None) -> bytes:
        return self._key(b"began", f"{self.caller}\0{message_id}")

    def _key(self, kind: bytes, identifier: str) -> bytes:
        return b"\0".join((kind, self.agent.encode(), identifier.encode()))


def _too_long() -> TooLarge:
    return TooLarge("task.too-long", f"a task may have {MAX_TURNS} messages; begin a new one")
