"""What all calls share, taken so that a principal who asks much waits behind, and pushes out, only its own."""

import asyncio
from collections import deque
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

caller: ContextVar[str] = ContextVar("caller", default="")
"""The principal for whom the running task works."""

_K = TypeVar("_K")
_V = TypeVar("_V")


class Turns:
    def __init__(self, each: int) -> None:
        self._each = each
        self._of: WeakValueDictionary[tuple[str, object], asyncio.Semaphore] = WeakValueDictionary()

    def next(self) -> asyncio.Semaphore:
        """Return what to hold during the caller's turn."""
        return self._of.setdefault((caller.get(), asyncio.get_running_loop()), asyncio.Semaphore(self._each))


class SharedCache(dict[_K, _V]):
    """When it is full, the oldest entry of the principal who added the most goes. A hit costs no more than a dict's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._added: dict[str, deque[_K]] = {}

    def keep(self, key: _K, value: _V) -> None:
        if key not in self:
            self._added.setdefault(caller.get(), deque()).append(key)
        self[key] = value
        if len(self) > self._size:
            del self[max(self._added.values(), key=len).popleft()]
