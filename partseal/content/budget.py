"""A bound on the work that one part may cause. Searching is linear, but a text can be nothing but near misses."""

import time
from contextvars import ContextVar

from partseal.model.errors import TooLarge

MAX_SECONDS = 10.0
MAX_MATCHES = 500_000
_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class Limited:
    """Counts this thread's CPU time, so that a busy machine refuses no more than an idle one."""

    def __enter__(self) -> None:
        self._token = _deadline.set(time.thread_time() + MAX_SECONDS)

    def __exit__(self, *_: object) -> None:
        _deadline.reset(self._token)


def check(step: int = 0) -> None:
    """Call this in every loop over a text. A loop of cheap steps counts them, to read the clock less often."""
    if step % 256 == 0 and time.thread_time() > _deadline.get():
        raise TooLarge("content.too-costly", f"searching this part takes more than {MAX_SECONDS:g} seconds")


def check_matches(count: int) -> None:
    if count > MAX_MATCHES:
        raise TooLarge("content.too-costly", f"a text may have at most {MAX_MATCHES:,} matches")
    check(count)
