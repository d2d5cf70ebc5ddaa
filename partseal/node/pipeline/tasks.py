"""What an edge remembers of a task: whose it is, for what purpose, and what was delivered in it.

Tasks and contexts answer only to their owner. One that this node has no record of is treated like somebody else's, so
a lost record never hands a task to a stranger.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import orjson

from partseal.model.errors import NotFound, TooLarge
from partseal.model.label import Label
from partseal.model.part import Json, Part
from partseal.node.exchange import heavy

if TYPE_CHECKING:
    from partseal.node.pipeline.call import Call

MAX_TURNS = 1000

_VERSION = 1


class Echo(NamedTuple):
    origin: str
    label: Label


class Turn(NamedTuple):
    """One message's share of a task's record."""

    owner: str
    message_id: str | None
    purpose: str | None
    patient_digest: str | None
    delivered: list[list[str]]  # keyed digest, origin, label, and the digest of any file name and metadata

    def to_bytes(self) -> bytes:
        return orjson.dumps([_VERSION, *self])

    @classmethod
    def from_bytes(cls, data: bytes) -> Turn:
        version, *fields = orjson.loads(data)
        if version != _VERSION:
            raise ValueError("unknown version")
        return cls(*fields)


class Memory:
    """The tasks that one call touches."""

    def __init__(self, call: Call) -> None:
        # The call holds this. Without a cycle it is freed, plaintext and all, as soon as it is answered.
        self._call: Call = weakref.proxy(call)
        self._turns: dict[str, list[Turn]] = {}
        self._saved: set[bytes] = set()
        self._index: dict[str, set[tuple[str, ...]]] | None = None  # of all turns, by digest
        self.turn: Turn | None = None  # this call's own, once its message is ready for the agent

    async def check_owner(self) -> None:
        """Raise NotFound unless every task and context that the request names is its sender's."""
        call, request = self._call, self._call.request
        assert request is not None
        for task_id in request.task_ids:
            if not await self.owns(task_id):
                raise NotFound("task.not-found")
        if request.context_id and request.message_id and not await self._take_context(request.context_id):
            raise NotFound("task.not-found")
        if request.task_id:
            if request.message_id and len(self._turns[request.task_id]) >= MAX_TURNS:
                raise _too_long()
            turns = self._turns[request.task_id]
            call.message_id = call.message_id or turns[0].message_id
            call.patient_digest = call.patient_digest or _about_the_patient(turns).patient_digest
            call.purpose = call.purpose or self.purpose(request.task_id)

    async def owns(self, task_id: str) -> bool:
        if await self.owner(task_id) == self._call.sender.name:
            return True
        # What others sent must have no bearing on this call.
        del self._turns[task_id]
        return False

    async def owns_context(self, context_id: str) -> bool:
        owners = await self._call.node.store.read(self._key(b"context", context_id))
        return owners[:1] == [self._call.sender.name.encode()]

    async def owner(self, task_id: str) -> str | None:
        if not self._turns.get(task_id):
            records = await self._call.node.store.read(self._key(b"task", task_id))
            turns = [Turn.from_bytes(record) for record in records]
            self._turns[task_id], self._index = [turn for turn in turns if turn.owner == turns[0].owner], None
        return self._turns[task_id][0].owner if self._turns[task_id] else None

    def purpose(self, task_id: str | None) -> str | None:
        """Return the purpose that was stated last, under which the task was last shown."""
        return next((turn.purpose for turn in reversed(self._turns.get(task_id or "", ())) if turn.purpose), None)

    def message_id(self, task_id: str | None) -> str | None:
        """Return the message by which the log ties a read of this task to its patient."""
        turns = self._turns.get(task_id or "")
        return _about_the_patient(turns).message_id if turns else None

    async def begin_turn(self) -> Turn:
        """Note what is about to be delivered, so that its echoes can be known."""
        call = self._call
        delivered = []
        for held in call.parts:
            if held.notice is None and held.delivered is not None:
                known = held.digest if held.delivered is held.part else None
                digest = known or await digest_of(call, held.delivered)
                delivered.append([digest, held.origin.name, _write_label(held.label), *_wrapping(call, held.delivered)])
        self._index = None
        self.turn = Turn(call.sender.name, call.message_id, call.purpose, call.patient_digest, delivered)
        return self.turn

    async def save(self, tasks: Iterable[tuple[str | None, str | None]], *, only_new: bool = False) -> None:
        """Record this turn under the tasks and contexts that the agent's reply names.

        The first owner stays. An agent that knows a repeat by its message id alone may answer with somebody else's
        task, and that raises NotFound.
        """
        if self.turn is None:
            return
        items, contexts, unseen = [], [], None
        for task_id, context_id in tasks:
            if only_new and self._turns.get(task_id or ""):
                continue
            if task_id and (key := self._key(b"task", task_id)) not in self._saved:
                items.append((key, self.turn.to_bytes()))
                unseen = unseen if self._turns.get(task_id) else key
                self._saved.add(key)
            if context_id and (key := self._key(b"context", context_id)) not in self._saved:
                contexts.append((key, self.turn.owner.encode()))
                self._saved.add(key)
        node = self._call.node
        before = await node.store.append(items, node.config.limits.task_life, hold=contexts, read=unseen)
        if unseen and before:
            await self._check_reused(unseen, before)

    def echoes(self, digest: str) -> list[Echo]:
        return [Echo(origin, _read_label(label)) for origin, label, *_ in self._delivered(digest)]

    def is_senders_own(self, digest: str, part: Part, label: Label) -> bool:
        """Say whether the sender itself sent this part. The agent may have dropped its name and metadata, no more."""
        own = (self._call.sender.name, _write_label(label), *_wrapping(self._call, part))
        return any(known[: len(own)] == own for known in self._delivered(digest))

    async def is_whole_message(self, parts: Sequence[Part]) -> bool:
        """Say whether these are just the parts that one message delivered, in their order."""
        alike = [turn for turn in self._all_turns() if len(turn.delivered) == len(parts)]
        digests = [await digest_of(self._call, part) for part in parts] if alike else []
        return any([known[0] for known in turn.delivered] == digests for turn in alike)

    def _all_turns(self) -> list[Turn]:
        stored = [turn for turns in self._turns.values() for turn in turns]
        return stored if self.turn is None else [*stored, self.turn]

    def _delivered(self, digest: str) -> Iterable[tuple[str, ...]]:
        if self._index is None:
            self._index = {}
            for turn in self._all_turns():
                for known in turn.delivered:
                    self._index.setdefault(known[0], set()).add(tuple(known[1:]))
        return self._index.get(digest, ())

    async def _take_context(self, context_id: str) -> bool:
        node, name = self._call.node, self._call.sender.name.encode()
        key = self._key(b"context", context_id)
        owners = await node.store.read(key)
        free = not owners and node.config.caller_contexts and node.store.lost_at is None
        if not free and owners[:1] != [name]:
            return False
        self._saved.add(key)
        # Read again, since two callers may race for it.
        owners = await node.store.append((), node.config.limits.task_life, hold=[(key, name)], read=key)
        return owners[:1] in ([], [name])

    async def _check_reused(self, key: bytes, records: list[bytes]) -> None:
        """The agent answered with a task that the request did not name, and this turn was added before that showed."""
        node, owner = self._call.node, Turn.from_bytes(records[0]).owner
        own = [each for each in records if Turn.from_bytes(each).owner == owner] if len(records) >= MAX_TURNS else []
        if len(records) >= 2 * MAX_TURNS:
            # The others were all refused. An agent that answers everybody with one task must not fill the store.
            await node.store.put(key, own[0], node.config.limits.task_life, then=own[1:MAX_TURNS])
        if self.turn is None or self.turn.owner != owner:
            raise NotFound("task.not-found")
        if len(own) >= MAX_TURNS:
            raise _too_long()

    def _key(self, kind: bytes, identifier: str) -> bytes:
        return b"\0".join((kind, self._call.recipient.name.encode(), identifier.encode()))


def _too_long() -> TooLarge:
    return TooLarge("task.too-long", f"a task may have {MAX_TURNS} messages; begin a new one")


def _about_the_patient(turns: list[Turn]) -> Turn:
    return next((turn for turn in reversed(turns) if turn.patient_digest), turns[0])


async def digest_of(call: Call, part: Part) -> str:
    """Return the keyed digest of a part's content, the same after an SDK has reordered keys and widened integers."""
    data = orjson.dumps(_widened(part.content), option=orjson.OPT_SORT_KEYS) if part.kind == "data" else part.as_bytes()
    return await heavy(len(data), call.node.audit.digest, data)


def _wrapping(call: Call, part: Part) -> tuple[str, ...]:
    if not (part.filename or part.metadata):
        return ()
    around = [part.filename, _widened(part.metadata or None)]
    return (call.node.audit.digest(orjson.dumps(around, option=orjson.OPT_SORT_KEYS)),)


def _widened(value: Json) -> Json:
    kind = type(value)
    if kind is dict:
        return {key: _widened(each) for key, each in value.items()}
    if kind is list:
        return [_widened(each) for each in value]
    return float(value) if kind is int else value


@lru_cache(maxsize=1024)
def _write_label(label: Label) -> str:
    return orjson.dumps(label.as_dict()).decode()


@lru_cache(maxsize=1024)
def _read_label(text: str) -> Label:
    return Label.from_dict(orjson.loads(text))
