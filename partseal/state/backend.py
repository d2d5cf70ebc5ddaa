"""What the store asks of a database. Times here are whole microseconds."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

from partseal.model.errors import Unavailable

VERSION = 1
TIMEOUT = 3.0  # seconds that one batch may wait for a lock or a server
# Seconds by which a clock may jump with no harm. The claim of something that has its own date lasts this much longer.
SMALL_JUMP = 3600


class Verb(IntEnum):
    """The Valkey script knows these by number."""

    CLAIM = 1
    APPEND = 2
    READ = 3  # the value is how many to skip
    DELETE = 4
    SPEND = 5  # the value is the cost, as the time that it takes to earn back
    MARK = 6  # the value is the new `Status.lost_at`
    HOLD = 7  # begin a list with the value, or renew one that begins with it
    FIELDS = 8
    CHANGE = 9  # the value is a field of a map and its new value, or None to remove it
    CHANGE_UNSYNCED = 10  # the same, but its loss is safe: it needs no sync and no batch number


# The verb, the key, the value and the time to live. A plain tuple, since every call makes several.
Step: TypeAlias = tuple[Verb, bytes, Any, int]


class Status(NamedTuple):
    """What a database says of one node's records."""

    generation: int  # when it first heard of the node; an emptied database starts a new one
    lost_at: int | None  # None if it never lost anything, and 0 once an operator accepted the loss
    # Each batch that changes a record gets a higher number than the one before.
    previous: int  # the last number before this batch
    latest: int  # the last number after it
    skipped: range = range(0)  # numbers that were left out when the server restarted or failed over
    jumped: bool = False  # the server's clock went forward by more than SMALL_JUMP, so records expired early

    def lacks(self, batch: int) -> bool:
        """Say whether a batch that this generation once committed is gone."""
        return batch > self.previous or batch in self.skipped


class Backend(Protocol):
    place: str  # where it is, without a password

    async def open(self) -> None:
        """Raise InputError if this place can never work as it is."""

    async def run(self, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        """Do the steps in order as one transaction and return a result for each, or raise Unavailable."""

    def peek(self, keys: Sequence[bytes]) -> tuple[Status, list[dict[bytes, bytes]]] | None:
        """Return these maps if that takes no wait, even while `run` is under way. After None, `run` is asked."""

    def version(self) -> object:
        """Return what differs after any write, by any worker. None says that this cannot be known without a wait."""

    async def close(self) -> None: ...


def unavailable(cause: str) -> Unavailable:
    return Unavailable("state.unavailable", f"the state store {cause}")
