"""How much may be under way at once, and who goes first when more is waiting."""

import asyncio
from collections import deque
from typing import NamedTuple

from partseal.model.errors import TooFast
from partseal.node.shares import Shares

_WAITING_PER_PLACE = 16


class _Waiter(NamedTuple):
    amount: int
    turn: asyncio.Future[bool]


class Gate:
    """Each principal has a share of the places and of the queues. Urgent calls go first, and principals take turns.

    If it has a `spare`, one call at a time that does not fit is let through on that.
    """

    def __init__(self, places: int, patience: float, *, room: int | None = None, spare: bool = False) -> None:
        self.shares, self._patience, self._spare = Shares(places), patience, spare
        room = room or places * _WAITING_PER_PLACE
        # Each kind has its own room, so urgent calls cannot be crowded out.
        self._room = {True: Shares(room), False: Shares(room)}
        self._queues: dict[bool, dict[str, deque[_Waiter]]] = {True: {}, False: {}}

    @property
    def waiting(self) -> int:
        return sum(sum(room.held.values()) for room in self._room.values())

    async def enter(self, urgent: bool, owner: str = "", amount: int = 1) -> bool:
        """Take places, or raise TooFast. Return False for a call that got the spare instead."""
        queues, room = self._queues[urgent], self._room[urgent]
        if self.shares.take(owner, amount):
            return True
        if not room.take(owner):
            raise busy()
        waiter = _Waiter(amount, asyncio.get_running_loop().create_future())
        queues.setdefault(owner, deque()).append(waiter)
        self._admit()
        try:
            async with asyncio.timeout(self._patience):
                return await waiter.turn
        except BaseException as error:
            if not waiter.turn.done() or waiter.turn.cancelled():
                waiter.turn.cancel()
                self._admit()
            elif waiter.turn.result():
                self.leave(owner, amount)
            else:
                self.leave_spare()
            if isinstance(error, TimeoutError):
                raise busy() from None
            raise
        finally:
            room.give(owner)

    def leave(self, owner: str = "", amount: int = 1) -> None:
        self.shares.give(owner, amount)
        self._admit()

    def leave_spare(self) -> None:
        self._spare = True
        self._admit()

    def _admit(self) -> None:
        for queues in self._queues.values():
            while queues and any([self._admit_first_of(owner, queues) for owner in [*queues]]):  # noqa: C419
                pass

    def _admit_first_of(self, owner: str, queues: dict[str, deque[_Waiter]]) -> bool:
        amount, turn = queues[owner][0]
        if not turn.done():
            fits = self.shares.take(owner, amount)
            if not (fits or self._spare):
                return False
            self._spare &= fits
            turn.set_result(fits)
        # The owner goes to the back of the line.
        queue = queues.pop(owner)
        queue.popleft()
        if queue:
            queues[owner] = queue
        return True


def busy() -> TooFast:
    return TooFast("node.busy", "this caller has its share of the node, and too many of its calls are waiting")
