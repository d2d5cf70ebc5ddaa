"""The thread that commits a log's entries, so that the event loop never waits for the disk.

Whatever arrives while one commit is under way shares the next. Nothing that is awaited waits for a timer.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import structlog

from partseal.audit.encoding import Encoder, Row
from partseal.audit.entry import Entry
from partseal.audit.seen import Lost, Seen, require_held
from partseal.audit.store import BLOCK, LOCK_WAIT, MAX_APPEND, Change, Store, StoreFailed
from partseal.audit.tree import Tree
from partseal.model.errors import Denied, InputError, Malformed, PartsealError

MAX_NOTES = 20_000
STALLED = LOCK_WAIT  # seconds without an answer, after which the log counts as failing
_MAX_WAITING = 4096
_NOTE_DELAY = 0.1

_logger = structlog.get_logger()


class Job(NamedTuple):
    """Rows to commit, then optionally work to do on the store. `finish` is told whether the rows are durable."""

    rows: list[Row]
    finish: Callable[[bool], object]
    work: Callable[[Store], object] | None = None


class Writer:
    def __init__(self, connect: Callable[[], Store], node: str, encoder: Encoder, seen: Seen) -> None:
        self._connect, self._node, self._encoder, self._seen = connect, node, encoder, seen
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._notes: deque[tuple[Entry, int]] = deque()
        self._noted: list[Row] = []  # encoded, and not yet committed
        self._refused = self._lost = self._blocks = 0
        self._closed = False
        self._last_error = ""
        self._store: Store | None = None
        self._failure: str | None = None
        self._busy_since: float | None = None
        self._looking = False
        try:
            self._connected()
        except Lost as error:
            raise InputError(f"{node}: {error.reason}") from None
        except StoreFailed as error:
            self._fail(error)
        self._thread = threading.Thread(target=self._serve, name="partseal-audit", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """Why nothing can be committed now, if that is so. It names no path and no address."""
        since = self._busy_since
        if self._failure is None and since is not None and time.monotonic() - since > STALLED:
            return "the audit log does not answer"
        return self._failure

    def is_in_place(self) -> bool:
        """Say whether the log is known to hold what was committed. If not, an empty job finds out."""
        store = self._store
        return store is not None and store.is_unchanged() and not self._looking and self._failure is None

    def submit(self, job: Job) -> None:
        if self._closed or self._jobs.qsize() > _MAX_WAITING:
            self._refused += len(job.rows)
            job.finish(False)
        else:
            self._jobs.put(job)

    def note(self, entry: Entry, now: int) -> None:
        """Queue an entry for the next commit. It is kept through an outage; past MAX_NOTES it is only counted."""
        if len(self._notes) + len(self._noted) < MAX_NOTES:
            self._notes.append((entry, now))
        else:
            self._lost += 1

    def close(self, timeout: float) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join(timeout)
        self._failure = "the audit log is closed"

    def _serve(self) -> None:
        taken: list[Job | None] = []
        while None not in taken:
            taken = []
            with suppress(Empty):
                taken.append(self._jobs.get(timeout=5 * _NOTE_DELAY if self._failure else _NOTE_DELAY))
            taken += [self._jobs.get() for _ in range(self._jobs.qsize())]
            jobs = [job for job in taken if job]
            self._busy_since = time.monotonic()
            size = self._commit([row for job in jobs for row in job.rows], asked=bool(jobs))
            for job in jobs:
                if job.work and size is not None:
                    self._attempt(job.work)
                with suppress(RuntimeError):  # the caller's event loop has closed
                    job.finish(size is not None)
            if size and size // BLOCK != self._blocks:
                self._blocks = size // BLOCK
                self._attempt(lambda store: Tree(store).grow(self._blocks * BLOCK))
            self._busy_since = None
        if self._store is not None:
            self._seen.save()
        self._disconnect()
        self._seen.close()

    def _commit(self, awaited: list[Row], *, asked: bool) -> int | None:
        """Return the last number given out (0 if there was nothing to write), or None if the commit failed."""
        for _ in range(len(self._notes)):
            try:
                self._noted.append(self._encoder.encode(*self._notes.popleft())[1])
            except Exception:
                self._lost += 1
        refused, lost = self._refused, self._lost
        rows = self._noted + awaited
        if refused or lost or self._failure:
            # This entry is also the probe by which a node that gets no traffic finds that it has recovered.
            rows.append(self._encoder.encode(Entry("outage", "deny", detail={"refused": refused, "lost": lost}))[1])
        size = written = 0
        try:
            if rows or asked:
                self._look()
            while written < len(rows):
                size = self._append(rows[written : written + MAX_APPEND])
                written += MAX_APPEND
        except Exception as error:
            self._refused += len(awaited)
            self._fail(error)
            return None
        finally:
            del self._noted[:written]
        self._refused -= refused
        self._lost -= lost
        if self._failure:
            self._failure, self._last_error = None, ""
            _logger.warning("audit log recovered", node=self._node, refused=refused, lost=lost)
        return size

    def _append(self, rows: list[Row]) -> int:
        store, known = self._connected(), self._seen.mark.entries
        size = store.append(rows)
        if size - len(rows) < known:
            raise Lost(f"the audit log ends at entry {size:,}", known)
        # If the files changed during the commit, only a new reader can say whether it reached them.
        self._look((size, rows[-1][2]))
        self._seen.advance(size, rows[-1][2])
        return size

    def _look(self, newest: tuple[int, bytes] | None = None) -> None:
        """Raise unless the log in its place holds all that was committed, and the `newest` entry too."""
        self._looking = True  # and it stays so after a failure, since a change is reported only once
        change = self._connected().change()
        if change is Change.ASK:
            require_held(self._connected(), self._seen.mark)
        elif change is not Change.NONE:
            if change is not Change.WRITTEN:
                # Before closing, since SQLite then copies its newest pages into the file, and so hides a cut.
                self._seen.doubt(whole=change is Change.CUT)
                self._disconnect()
            self._seen.require_kept(newest)
            self._connected()
        self._looking = False

    def _attempt(self, work: Callable[[Store], object]) -> None:
        try:
            work(self._connected())
        except (Denied, Malformed) as error:
            # Somebody has changed the log. It is not signed any more, but new entries still go in.
            self._log_once("audit log cannot be signed", error)
        except Exception as error:
            self._fail(error)

    def _connected(self) -> Store:
        if self._store is None:
            self._seen.require_kept()
            self._store = self._connect()
            self._seen.save()
        return self._store

    def _disconnect(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None

    def _fail(self, error: Exception) -> None:
        self._failure = error.reason if isinstance(error, Lost) else "the audit log cannot be written"
        if self._store is not None and (change := self._store.change()) in (Change.CUT, Change.DETACHED):
            self._seen.doubt(whole=change is Change.CUT)
        self._disconnect()
        self._log_once("audit log unavailable", error)

    def _log_once(self, event: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, PartsealError) else type(error).__name__
        if cause != self._last_error:
            self._last_error = cause
            # The operational log may be on the same full disk, and this thread must outlive that.
            with suppress(OSError, ValueError):
                _logger.error(event, node=self._node, cause=cause)
