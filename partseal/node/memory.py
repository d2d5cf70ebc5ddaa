"""A worker's budget for the bodies in hand. A call takes its part before it reads, inflates or parses one.

The budget has three parts. One is for small calls, which so never wait behind large ones, and one is for the rest.
Calls that each hold some and need more could wait for each other for ever, so the last part is a spare that one call
at a time may have. It is also what lets a body through that is larger than a principal's share.
"""

import time

from partseal.model.errors import TooLarge
from partseal.node.gate import Gate
from partseal.node.shares import Shares

_SMALL_CALL = 128 * 1024
_ROOM = 320  # for waiting calls, each of which has its connection's buffers full


class Memory:
    def __init__(self, budget: int, patience: float) -> None:
        self.small = Shares(budget // 12)
        # The wait ends before the time for reading the body does, so that the caller is told the true cause.
        self.large = Gate(budget // 3, 0.9 * patience, room=_ROOM, spare=True)
        self.most = budget * 7 // 12


class Holding:
    """What one call has of the budget. A reply goes before new requests, since its end frees memory."""

    __slots__ = ("_memory", "_taken", "_tier", "is_reply", "owner", "size", "waited")

    def __init__(self, memory: Memory) -> None:
        self._memory, self.owner, self.is_reply = memory, "", False
        self.size = self._taken = 0  # they differ while the call has the spare
        self._tier = "small"
        self.waited = 0.0  # seconds, for memory

    async def resize(self, size: int) -> None:
        """Hold `size` bytes from now on. Raise TooFast after too long a wait."""
        memory, more = self._memory, size - self.size
        if more <= 0:
            return self.shrink(size)
        if self._tier == "small" and size <= _SMALL_CALL and memory.small.take(self.owner, more):
            self._taken = size
        elif self._tier != "spare":
            amount = size if self._tier == "small" else more
            began = time.monotonic()
            try:
                fits = await memory.large.enter(self.is_reply, self.owner, amount)
            finally:
                self.waited += time.monotonic() - began
            if self._tier == "spare":
                # Another task of this call got it meanwhile.
                memory.large.leave(self.owner, amount)
            else:
                if self._tier == "small" or not fits:
                    self._give(self._taken)
                self._tier, self._taken = ("large", self._taken + amount) if fits else ("spare", 0)
        self.size = size
        return None

    def shrink(self, size: int = 0) -> None:
        large = self._memory.large
        self.size = size = min(size, self.size)
        if self._tier != "spare":
            self._give(max(0, self._taken - size))
        elif not size or large.shares.take(self.owner, size):
            self._tier, self._taken = "large", size
            large.leave_spare()

    def hand_to(self, owner: str) -> None:
        """Put a packet on its sender's account, once that is proved. Until then it is on that of the node before."""
        shares = self._memory.small if self._tier == "small" else self._memory.large.shares
        if owner != self.owner and (taken := self._taken):
            shares.give(self.owner, taken)
            shares.free -= taken
            shares.held[owner] = shares.held.get(owner, 0) + taken
        self.owner = owner

    def check(self, weight: int) -> None:
        """Refuse one body that could not be judged within the budget even alone."""
        if weight > self._memory.most:
            reason = f"judging this body takes about {weight >> 20} MiB; send less at once, or raise limits.max-memory"
            raise TooLarge("body.too-costly", reason)

    def _give(self, amount: int) -> None:
        if amount:
            self._taken -= amount
            (self._memory.small.give if self._tier == "small" else self._memory.large.leave)(self.owner, amount)
