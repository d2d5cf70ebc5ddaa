"""Whose each connection is, and which one makes way when a listener is full."""

import asyncio
from collections.abc import Callable, Hashable
from itertools import islice

_STRANGERS = None
_STRANGERS_PART = 8  # an eighth of a full listener is kept for callers who have not yet shown who they are
_LOOKED_AT = 64


class Owners:
    """A connection is a stranger's until a certificate or a call's credentials have been verified on it."""

    def __init__(self) -> None:
        self._owner: dict[asyncio.Transport, Hashable] = {}
        # Oldest first, each with what says whether it is idle.
        self._of: dict[Hashable, dict[asyncio.Transport, Callable[[], bool]]] = {}

    def __len__(self) -> int:
        return len(self._owner)

    def add(self, socket: asyncio.Transport, is_idle: Callable[[], bool], owner: Hashable = _STRANGERS) -> None:
        self._owner[socket] = owner
        self._of.setdefault(owner, {})[socket] = is_idle

    def assign(self, socket: asyncio.Transport, owner: Hashable) -> None:
        if self._owner.get(socket, owner) != owner:
            is_idle = self._of[self._owner[socket]][socket]
            self.remove(socket)
            self.add(socket, is_idle, owner)

    def remove(self, socket: asyncio.Transport) -> None:
        if socket in self._owner:
            owner = self._owner.pop(socket)
            del self._of[owner][socket]
            if not self._of[owner]:
                del self._of[owner]

    def drop_one(self) -> bool:
        """End a stranger's connection, or else one of whoever has the most. Nobody's only call is cut off."""
        group = self._of.get(_STRANGERS, {})
        if len(group) * _STRANGERS_PART <= len(self):
            group = max(self._of.values(), key=len, default={})
        idle = next((socket for socket, is_idle in islice(group.items(), _LOOKED_AT) if is_idle()), None)
        if idle is None and len(group) < 2:
            return False
        self.remove(dropped := idle or next(iter(group)))
        dropped.abort()
        return True
