"""End an open stream at once, even an idle one, on a revocation, an expiry or a stricter policy."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import TypeVar

from partseal.core.recording import records_of
from partseal.core.snapshot import Leg
from partseal.core.stages import Decided
from partseal.core.standing import Carried
from partseal.model.errors import Unauthenticated
from partseal.node import driver
from partseal.node.call import Call

_T = TypeVar("_T")

INTERVAL = 0.25
_TRUSTED = 0.1


class Watch:
    """Watches one call until `close`. `on_end` is called once, when the stream must end."""

    def __init__(self, call: Call, on_end: Callable[[], object] = bool) -> None:
        self._call, self._on_end, self._loop = call, on_end, asyncio.get_running_loop()
        self._carried: dict[str, tuple[Leg, Carried]] = {}  # by direction
        self._seen: tuple[object, object] = call.engine, call.checked
        self._waits: dict[asyncio.Task[object], float] = {}  # with their deadlines
        self._confirmed = -math.inf
        self._looking: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(INTERVAL, self._tick)
        self.refusal: Exception | None = None

    def note(self, decided: Decided) -> None:
        """Take a message that was let through. The stream ends when a newer policy would refuse its like."""
        leg = decided.leg
        carried = self._carried[leg.direction][1] if leg.direction in self._carried else Carried()
        carried.add(decided)
        self._carried[leg.direction] = leg, carried
        if decided.snapshot.policy is not self._call.node.policy.engine.policy:
            self._seen = None, None

    def check(self) -> None:
        """Raise the reason if the stream must end."""
        if self.refusal is None and time.time() >= self._call.expires:
            reason = "the caller's token or certificate expired during the stream"
            self.refusal = Unauthenticated("credential.expired", reason)
        if self.refusal is not None:
            raise self.refusal

    async def wait(
        self, work: Callable[[], Awaitable[_T]], patience: float = math.inf, late: Callable[[], Exception] | None = None
    ) -> _T:
        """Return what `work` gives, or cancel it and raise: the reason for the end, or `late()` after `patience`."""
        self.check()
        task = asyncio.current_task()
        assert task is not None
        # One timer serves all of a stream's waits. `asyncio.timeout` would be a tenth of what a frame costs.
        self._waits[task], cancelling = time.monotonic() + patience, task.cancelling()
        try:
            result = await work()
        except (Exception, asyncio.CancelledError) as error:
            is_ours = task not in self._waits and task.uncancel() <= cancelling
            if isinstance(error, Exception) or is_ours:
                self.check()
            if is_ours:
                raise (late or TimeoutError)() from None
            raise
        finally:
            self._waits.pop(task, None)
        self.check()
        return result

    async def confirm_log(self) -> None:
        """Raise Unavailable if the stream's entries have left the log. It looks ten times a second at most."""
        if (now := time.monotonic()) - self._confirmed > _TRUSTED:
            await self._call.node.audit.confirm()
            self._confirmed = now

    def close(self) -> None:
        self._timer.cancel()
        if self._looking is not None:
            self._looking.cancel()
        self._on_end, self.refusal = bool, None

    def _tick(self) -> None:
        node = self._call.node
        self._timer = self._loop.call_later(INTERVAL, self._tick)
        self._interrupt(time.monotonic())
        engine, sealer = self._seen
        changed = node.policy.engine is not engine or node.sealer is not sealer
        if self._looking is None and (changed or time.time() >= self._call.expires):
            self._looking = self._loop.create_task(self._look())

    def _interrupt(self, due: float) -> None:
        for task in [task for task, deadline in self._waits.items() if deadline <= due]:
            del self._waits[task]
            task.cancel()

    async def _look(self) -> None:
        try:
            self.check()
            await self._decide_again()
            self._looking = None
        except Exception as error:
            self.refusal = error
            self._timer.cancel()
            self._interrupt(math.inf)
            self._on_end()

    async def _decide_again(self) -> None:
        """The stream may be in the middle of an event, so a copy of its call takes up the news."""
        node = self._call.node
        self._seen = node.policy.engine, node.sealer
        for leg, carried in [*self._carried.values()] or [(self._call.leg, Carried())]:
            call = copy(self._call)
            call.leg, call.checked = leg, None  # type: ignore[assignment]
            call.renew()
            call.snapshot.principal(node.name)
            decided = await driver.run(call, carried.decide_again(call.snapshot, call.leg))
            if decided.denial is not None:
                self._call.judged = partial(records_of, decided.items, call.snapshot)
                raise decided.denial
