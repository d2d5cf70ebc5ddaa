"""Time-outs that share their timers. A call passes several, and `asyncio.timeout` makes a timer for each."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

_SLACK = 1.02
_MAX_KINDS = 64


class Deadline:
    """`with Deadline(seconds):` acts as `asyncio.timeout` does. It never ends early, and may end a fiftieth late."""

    __slots__ = ("_cancelling", "_expired", "_task", "_waiting")

    def __init__(self, seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelling, self._expired = task, task.cancelling(), False
        loop, timer = task.get_loop(), _newest.get(seconds)
        if timer is None or timer.loop is not loop or timer.ends < loop.time() + seconds:
            timer = _new_timer(loop, seconds)
        self._waiting = timer.waiting

    def __enter__(self) -> None:
        self._waiting.add(self)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._waiting.discard(self)
        # If somebody else has cancelled the task as well, that must go through.
        if self._expired and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()


class _Timer(NamedTuple):
    loop: asyncio.AbstractEventLoop
    ends: float
    waiting: set[Deadline]

    def ring(self) -> None:
        while self.waiting:
            self.waiting.pop().expire()


_newest: dict[float, _Timer] = {}  # by the time-out's length


def _new_timer(loop: asyncio.AbstractEventLoop, seconds: float) -> _Timer:
    if len(_newest) >= _MAX_KINDS:
        _newest.clear()
    timer = _Timer(loop, loop.time() + seconds * _SLACK, set())
    loop.call_at(timer.ends, timer.ring)
    # A loop's clock may be rounded to milliseconds, so a very short timer could be joined after it has rung.
    if seconds >= 1:
        _newest[seconds] = timer
    return timer
