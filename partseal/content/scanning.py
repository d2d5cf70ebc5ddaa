"""Go through a large text in pieces, and let small calls run in between.

One call into C holds the interpreter's lock to its end, so a thread alone does not keep a large text from stalling
the event loop. Each function here gives what its plain form would give on the whole text.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice

PIECE = 16384
LONG = 1 << 20  # a text of this length is never screened whole
REACH = 2048  # a pattern must show within this many characters that it matches, though the match may go on

_JOINED_AT_ONCE = 32
_SPELL = 0.0002  # seconds of work between two pauses
_LONGEST_PAUSE = 0.002
_RECENT = 0.1


class _Thread(threading.local):
    resumed = math.inf  # the event loop's thread never pauses


class _Calls:
    latest = -math.inf


_thread = _Thread()


def note_call(now: float) -> None:
    """Say that a call came at this reading of `time.perf_counter`."""
    _Calls.latest = now


def work_in_background() -> None:
    """Make this thread one that gives way."""
    _thread.resumed = 0.0


def give_way() -> None:
    """While calls are coming, leave them three quarters of the time. Each must take the lock dozens of times."""
    now = time.perf_counter()
    if (worked := now - _thread.resumed) > _SPELL:
        if now - _Calls.latest < _RECENT:
            time.sleep(min(3 * worked, _LONGEST_PAUSE))
        _thread.resumed = time.perf_counter()


def pieces(text: str, overlap: int = 0) -> Iterator[str]:
    """Yield the text in pieces, each with `overlap` characters of the next."""
    yield text[: PIECE + overlap]
    for start in range(PIECE, len(text), PIECE):
        give_way()
        yield text[start : start + PIECE + overlap]


def rewritten(text: str, change: Callable[[str], str]) -> str:
    """Return the text with each piece changed. It grows in place, where a join would hold all of it twice."""
    done, changed = "", map(change, pieces(text))
    # CPython 3.11 appends in place only in code that it has seen run, and it does not count a `while` loop's turns.
    for _ in range(0, len(text), _JOINED_AT_ONCE * PIECE):
        done += "".join(islice(changed, _JOINED_AT_ONCE))
    return done


def search(pattern: re.Pattern[str], text: str, at: int = 0) -> re.Match[str] | None:
    while len(text) - at > PIECE + REACH:
        give_way()
        found = pattern.search(text, at, at + PIECE + REACH)
        if found is None or found.start() >= at + PIECE:
            at += PIECE
        elif whole := pattern.match(text, found.start()):
            return whole
        else:
            at = found.start() + 1
    return pattern.search(text, at)


def finditer(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """The pattern must not match empty text."""
    at = 0
    while len(text) - at > PIECE + REACH:
        if (match := search(pattern, text, at)) is None:
            return
        yield match
        at = match.end()
    yield from pattern.finditer(text, at)
