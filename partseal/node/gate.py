"""How many calls may be on their way at once, and who goes first when more are waiting."""

import asyncio
from collections import deque

from partseal.model.errors import TooFast

_WAITING_PER_PLACE = 16


class Gate:
    def __init__(self, places: int, patience: float) -> None:
        self._free, self._patience = places, patience
        self._room = places * _WAITING_PER_PLACE
        self._urgent: deque[asyncio.Future[None]] = deque()
        self._ordinary: deque[asyncio.Future[None]] = deque()

    async def enter(self, urgent: bool) -> None:
        """Take a place, or raise TooFast. Each queue has its own bound, so urgent calls cannot be crowded out."""
        if self._free:
            self._free -= 1
            return
        queue = self._urgent if urgent else self._ordinary
        if len(queue) >= self._room:
            raise _busy()
        turn = asyncio.get_running_loop().create_future()
        queue.append(turn)
        try:
            async with asyncio.timeout(self._patience):
                await turn
        except BaseException as error:
            if turn.done() and not turn.cancelled():
                self.leave()
            elif turn in queue:
                queue.remove(turn)
            if isinstance(error, TimeoutError):
                raise _busy() from None
            raise

    def leave(self) -> None:
        while queue := self._urgent or self._ordinary:
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
                return
        self._free += 1


def _busy() -> TooFast:
    return TooFast("node.busy", "too many calls are waiting at this node")
