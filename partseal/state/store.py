"""The state store: records that expire, written in groups, and never silently lost."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import structlog

from partseal.model.errors import Unavailable
from partseal.state.backend import SMALL_JUMP, Backend, Status, Step, Verb, unavailable
from partseal.state.clock import steady, wall
from partseal.state.watermark import Watermark

Pairs: TypeAlias = Sequence[tuple[bytes, bytes]]  # keys and values
Changes: TypeAlias = Sequence[tuple[bytes, bytes, bytes | None]]  # a map's key, a field, and its value or None
_Waiting: TypeAlias = list[tuple[asyncio.Future[Any], int | slice]]  # who waits, and for which steps' results

_MAX_WAITING = 50_000
_SECOND = 1_000_000
_log = structlog.get_logger()


class Store:
    """One node's records. Any failure or time-out raises Unavailable, and a write that was awaited survives a crash.

    Claims, lists, maps and allowances do not share keys. `lost_at` is when the store was found to have lost records,
    until an operator accepts the risk. It is up to date whenever a call returns, so check it after `claim`, not before.
    """

    def __init__(self, backend: Backend, watermark: Watermark) -> None:
        self.lost_at: float | None = None
        self.failure: str | None = None  # why the last batch failed
        self.place = backend.place
        self._backend = backend
        self._watermark = watermark
        self._steps: list[Step] = []
        self._waiting: _Waiting = []
        self._queued_maps: set[bytes] = set()  # the keys of the maps that `_steps` changes
        self._running_maps: set[bytes] = set()  # and those that the batch under way changes
        self._writer: asyncio.Task[None] | None = None
        self._closed = self._unmarked = False
        self._wall_ahead = wall() - steady()
        self._loss: tuple[float | None, float] = None, 0  # `lost_at`, and the same moment by the steady clock

    @property
    def healthy(self) -> bool:
        return self.failure is None

    def time(self) -> float:
        """Return the wall clock's time, less any jump forward since the store was opened."""
        return min(wall(), steady() + self._wall_ahead) / _SECOND

    def since_loss(self) -> float:
        """Return the seconds since `lost_at`, which no jump of the clock changes once the loss has been seen."""
        if self.lost_at is None:
            return math.inf
        if self._loss[0] != self.lost_at:
            self._loss = self.lost_at, steady() / _SECOND - max(0, self.time() - self.lost_at)
        return steady() / _SECOND - self._loss[1]

    def may_have_lost(self, issued: float) -> bool:
        """Say whether the record of something with this date may be among those that were lost."""
        # A loss that was found while the clock was ahead has a date that is yet to come.
        return self.lost_at is not None and issued <= min(self.lost_at, wall() / _SECOND - self.since_loss())

    async def claim(self, key: bytes, ttl: float, *, dated: bool = False) -> bool:
        """Return True exactly once in `ttl` seconds, across workers, replicas and restarts.

        A `dated` thing is valid by the wall clock. If that is set back it is valid again, so its claim lasts longer.
        """
        if dated:
            ttl += SMALL_JUMP + max(0, wall() - steady() - self._wall_ahead) / _SECOND
        return bool(await self._submit((Verb.CLAIM, key, 0, int(ttl * _SECOND))))

    async def delete(self, key: bytes) -> None:
        """Undo `claim`, `put`, `append` and `update`."""
        self._queued_maps.add(key)
        await self._submit((Verb.DELETE, key, 0, 0))

    async def put(self, key: bytes, value: bytes, ttl: float, *, then: Sequence[bytes] = ()) -> None:
        """Forget the key, and make `value` and those in `then` all of its list."""
        life = int(ttl * _SECOND)
        await self._submit((Verb.DELETE, key, 0, 0), *[(Verb.APPEND, key, each, life) for each in (value, *then)])

    async def append(self, items: Pairs, ttl: float, *, hold: Pairs = (), read: bytes | None = None) -> list[bytes]:
        """Add a value to each key's list, all or none. Each whole list then lives for at least `ttl` seconds.

        A key in `hold` has one short value, the first that it was given, and only that value renews it. The result is
        the list that `read` had just before.
        """
        life = int(ttl * _SECOND)
        steps: list[Step] = [] if read is None else [(Verb.READ, read, 0, 0)]
        for key, value in items:
            steps.append((Verb.APPEND, key, value, life))
        for key, value in hold:
            steps.append((Verb.HOLD, key, value, life))
        before = await self._submit(*steps) if steps else []
        return [] if read is None else before

    async def read(self, key: bytes, skip: int = 0) -> list[bytes]:
        """Return the key's list, oldest first. Values that have expired may count among those to `skip`."""
        values: list[bytes] = await self._submit((Verb.READ, key, skip, 0))
        return values

    def update(
        self, changes: Changes, ttl: float, *, read: Sequence[bytes] = ()
    ) -> Awaitable[list[dict[bytes, bytes]]]:
        """Set or remove fields of maps, all or none. Each map that is touched then lives for at least `ttl` seconds.

        The result is the maps in `read`, as they are just after the changes. A map's fields have no order. The
        changes are queued at once, so they share a commit with what is written before the next wait.
        """
        if not changes:
            return self.fields(*read)
        steps = self._changing(Verb.CHANGE, changes, ttl) + [(Verb.FIELDS, key, 0, 0) for key in read]
        return self._submit(*steps, last=len(read))

    def update_soon(self, changes: Changes, ttl: float) -> None:
        """Queue changes whose loss is safe. Later calls on this object see them, but any failure drops them."""
        if not self._closed and len(self._steps) < _MAX_WAITING:
            self._queue(self._changing(Verb.CHANGE_UNSYNCED, changes, ttl))

    async def fields(self, *keys: bytes) -> list[dict[bytes, bytes]]:
        """Return the maps as they all are at one moment, after the changes that this object was given before."""
        if not keys:
            return []
        if self.healthy and self._queued_maps.isdisjoint(keys) and self._running_maps.isdisjoint(keys):
            seen = self._backend.peek(keys)
            if seen and self._is_as_known(seen[0]):
                return seen[1]
        maps: list[dict[bytes, bytes]] = await self._submit(*[(Verb.FIELDS, key, 0, 0) for key in keys], last=len(keys))
        return maps

    def version(self) -> object:
        """Return what stays equal for as long as no map changes. With None, only `fields` can tell."""
        return None if self.failure or self._queued_maps or self._running_maps else self._backend.version()

    async def spend(self, key: bytes, amount: int, limit: int, period: float) -> bool:
        """Take `amount` from an allowance that holds `limit` and refills evenly over `period`. False takes nothing."""
        if amount > limit or amount <= 0:
            return amount <= 0
        span = int(period * _SECOND)
        return bool(await self._submit((Verb.SPEND, key, max(1, amount * span // limit), span)))

    async def accept_loss(self) -> None:
        """Clear `lost_at` for every worker and replica of this node."""
        await self._submit((Verb.MARK, b"", 0, 0))

    async def tick(self) -> None:
        """Bring `healthy` and `lost_at` up to date on an idle node, and save the watermark. Never raises."""
        with suppress(Unavailable):
            await self.claim(b"partseal:tick", 60)
        await self._save_watermark()

    async def close(self) -> None:
        self._closed = True
        if self._writer:
            await self._writer
        await self._save_watermark()
        await self._backend.close()

    async def _save_watermark(self) -> None:
        with suppress(OSError, ValueError):  # from a host program's own logging, as in `_log_safely`
            await asyncio.to_thread(self._watermark.save)

    def _changing(self, verb: Verb, changes: Changes, ttl: float) -> list[Step]:
        life = int(ttl * _SECOND)
        self._queued_maps.update([key for key, _, _ in changes])
        return [(verb, key, (field, value), life) for key, field, value in changes]

    def _submit(self, *steps: Step, last: int | None = None) -> asyncio.Future[Any]:
        """Queue the steps, and return a future for the first one's result, or for a list of the `last` ones'."""
        if self._closed or len(self._waiting) >= _MAX_WAITING:
            raise unavailable("is closed" if self._closed else "is too far behind")
        result = asyncio.get_running_loop().create_future()
        end = len(self._steps) + len(steps)
        self._waiting.append((result, len(self._steps) if last is None else slice(end - last, end)))
        self._queue(steps)
        return result

    def _queue(self, steps: Sequence[Step]) -> None:
        self._steps += steps
        # The writer starts on the loop's next turn, so all the calls of this turn share a commit and none waits.
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._steps:
            steps, waiting, self._steps, self._waiting = self._steps, self._waiting, [], []
            self._running_maps, self._queued_maps = self._queued_maps, set()
            try:
                status, results = await self._backend.run(steps)
                await self._check_for_loss(status)
            except Exception as error:
                cause = error.reason if isinstance(error, Unavailable) else f"failed ({type(error).__name__})"
                self._fail(waiting, cause.removeprefix("the state store "))
                continue
            finally:
                self._running_maps.clear()
            if self.failure:
                self.failure = None
                self._log_safely("info", "the state store is back")
            for result, index in waiting:
                if not result.done():
                    result.set_result(results[index])

    def _fail(self, waiting: _Waiting, cause: str) -> None:
        if self.healthy:
            self._log_safely("error", "the state store is unavailable", cause=cause)
        self.failure = cause
        for result, _ in waiting:
            if not result.done():
                result.set_exception(unavailable(cause))

    def _log_safely(self, level: str, event: str, **fields: str) -> None:
        # A host program's own logging may fail with the disk, and whoever waits must still be answered.
        with suppress(OSError, ValueError):
            getattr(_log, level)(event, store=self.place, **fields)

    def _is_as_known(self, status: Status) -> bool:
        """Say whether `_check_for_loss` would find nothing new. The watermark stays: the last batch may be unsynced."""
        known, batch = self._watermark.position
        return status.generation == known and not status.lacks(batch) and _lost_at(status) == self.lost_at

    async def _check_for_loss(self, status: Status) -> None:
        """Compare what the store says with what this node saw before, and tell the other replicas of a loss."""
        known, batch = self._watermark.position
        if status.generation == known:
            lost = status.lacks(batch)
        else:
            # A later generation that is already marked was noticed by another worker, and perhaps accepted since.
            lost = known is not None and (status.lost_at is None or status.generation < known)
        # A jump is reported once, so it is remembered until the store has been told.
        self._unmarked |= status.jumped
        if lost or self._unmarked:
            status, _ = await self._backend.run([(Verb.MARK, b"", wall(), 0)])
            self._unmarked = False
        self._watermark.position = status.generation, status.latest
        if lost or status.generation != known:
            await self._save_watermark()
        lost_at = _lost_at(status)
        if lost_at and not self.lost_at:
            self._log_safely("error", "the state store has lost records; see `partseal state accept-loss`")
        if lost_at != self.lost_at:
            self.lost_at = lost_at
            self.since_loss()


def _lost_at(status: Status) -> float | None:
    return status.lost_at / _SECOND if status.lost_at else None
