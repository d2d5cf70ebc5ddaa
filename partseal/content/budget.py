"""A bound on the work that one part may cause. Searching is linear, but a text can be nothing but near misses."""

import math
import threading
import time
from contextvars import ContextVar

from partseal.content import scanning
from partseal.model.errors import TooLarge
from partseal.model.json_size import holds_more_values

MAX_SECONDS = 10.0
MAX_MATCHES = 500_000
MAX_JSON_VALUES = 1_000_000
_FRESH = 0.1  # seconds for which a reading of the CPU clock serves as a part's start
_deadline: ContextVar[tuple[float, float]] = ContextVar("deadline", default=(math.inf, math.inf))  # wall and CPU time


class _Reading(threading.local):
    at, cpu = -math.inf, 0.0


_latest = _Reading()


class Limited:
    """Counts this thread's CPU time, so that a busy machine refuses no more than an idle one.

    That clock is seldom read: it takes a system call, at which a busy machine gives the core to another process.
    """

    def __enter__(self) -> None:
        now = time.monotonic()
        if now - _latest.at > _FRESH:
            _latest.at, _latest.cpu = now, time.thread_time()
        self._token = _deadline.set((now + MAX_SECONDS, _latest.cpu + MAX_SECONDS))

    def __exit__(self, *_: object) -> None:
        _deadline.reset(self._token)


def check(step: int = 0) -> None:
    """Call this in every loop over a text. A loop of cheap steps counts them, to read the clock less often."""
    if step % 256:
        return
    scanning.give_way()
    if time.monotonic() > (due := _deadline.get())[0] and time.thread_time() > due[1]:
        raise TooLarge("content.too-costly", f"searching this part takes more than {MAX_SECONDS:g} seconds")


def check_matches(count: int) -> None:
    if count > MAX_MATCHES:
        raise TooLarge("content.too-costly", f"a text may have at most {MAX_MATCHES:,} matches")
    check(count)


def check_json(text: str) -> None:
    """Call this before parsing a text as JSON."""
    if len(text) > MAX_JSON_VALUES and holds_more_values(text.encode(errors="replace"), MAX_JSON_VALUES):
        raise TooLarge("content.too-costly", f"JSON inside a text may hold at most {MAX_JSON_VALUES:,} values")
