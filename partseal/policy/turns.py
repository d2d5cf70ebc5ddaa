"""Turns at something slow that all calls share, so that a principal with many calls waits only behind its own."""

import asyncio
from contextvars import ContextVar
from weakref import WeakValueDictionary

caller: ContextVar[str] = ContextVar("caller", default="")
"""The principal for whom the running task works."""


class Turns:
    def __init__(self, each: int) -> None:
        self._each = each
        self._of: WeakValueDictionary[tuple[str, object], asyncio.Semaphore] = WeakValueDictionary()

    def next(self) -> asyncio.Semaphore:
        """Return what to hold during the caller's turn."""
        return self._of.setdefault((caller.get(), asyncio.get_running_loop()), asyncio.Semaphore(self._each))
