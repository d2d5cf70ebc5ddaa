"""The thread that commits a log's entries, so that the event loop never waits for the disk.

Whatever arrives while one commit is under way shares the next. Nothing that is awaited waits for a timer.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import structlog

from partseal.audit.encoding import Encoder, Row
from partseal.audit.entry import Entry
from partseal.audit.store import BLOCK, MAX_APPEND, Store, StoreFailed
from partseal.audit.tree import Tree
from partseal.model.errors import Denied, Malformed, PartsealError

MAX_NOTES = 20_000
_MAX_WAITING = 4096
_NOTE_DELAY = 0.1

_logger = structlog.get_logger()


class Job(NamedTuple):
    """Rows to commit, then optionally work to do on the store. `finish` is told whether the rows are durable."""

    rows: list[Row]
    finish: Callable[[bool], object]
    work: Callable[[Store], object] | None = None


class Writer:
    def __init__(self, connect: Callable[[], Store], node: str, encoder: Encoder) -> None:
        self._connect, self._node, self._encoder = connect, node, encoder
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._notes: deque[tuple[Entry, int]] = deque()
        self._noted: list[Row] = []  # encoded, and not yet committed
        self._refused = self._lost = self._blocks = 0
        self._closed = False
        self._last_error = ""
        self._store: Store | None = None
        self.healthy = True
        try:
            self._connected()
        except StoreFailed as error:
            self._fail(error)
        self._thread = threading.Thread(target=self._serve, name="partseal-audit", daemon=True)
        self._thread.start()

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
        self.healthy = False

    def _serve(self) -> None:
        taken: list[Job | None] = []
        while None not in taken:
            taken = []
            with suppress(Empty):
                taken.append(self._jobs.get(timeout=_NOTE_DELAY if self.healthy else 5 * _NOTE_DELAY))
            taken += [self._jobs.get() for _ in range(self._jobs.qsize())]
            jobs = [job for job in taken if job]
            size = self._commit([row for job in jobs for row in job.rows])
            for job in jobs:
                if job.work and size is not None:
                    self._attempt(job.work)
                with suppress(RuntimeError):  # the caller's event loop has closed
                    job.finish(size is not None)
            if size and size // BLOCK != self._blocks:
                self._blocks = size // BLOCK
                self._attempt(lambda store: Tree(store).grow(self._blocks * BLOCK))
        self._disconnect()

    def _commit(self, awaited: list[Row]) -> int | None:
        """Return the last number given out (0 if there was nothing to write), or None if the commit failed."""
        for _ in range(len(self._notes)):
            try:
                self._noted.append(self._encoder.encode(*self._notes.popleft())[1])
            except Exception:
                self._lost += 1
        refused, lost = self._refused, self._lost
        rows = self._noted + awaited
        if refused or lost or not self.healthy:
            # This entry is also the probe by which a node that gets no traffic finds that it has recovered.
            rows.append(self._encoder.encode(Entry("outage", "deny", detail={"refused": refused, "lost": lost}))[1])
        size = written = 0
        try:
            while written < len(rows):
                size = self._connected().append(rows[written : written + MAX_APPEND])
                written += MAX_APPEND
        except Exception as error:
            self._refused += len(awaited)
            self._fail(error)
            return None
        finally:
            del self._noted[:written]
        self._refused -= refused
        self._lost -= lost
        if not self.healthy:
            self.healthy, self._last_error = True, ""
            _logger.warning("audit log recovered", node=self._node, refused=refused, lost=lost)
        return size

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
            self._store = self._connect()
        return self._store

    def _disconnect(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None

    def _fail(self, error: Exception) -> None:
        self.healthy = False
        self._disconnect()
        self._log_once("audit log unavailable", error)

    def _log_once(self, event: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, PartsealError) else type(error).__name__
        if cause != self._last_error:
            self._last_error = cause
            # The operational log may be on the same full disk, and this thread must outlive that.
            with suppress(OSError, ValueError):
                _logger.error(event, node=self._node, cause=cause)
