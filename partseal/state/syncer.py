"""Wait for the disk in a thread, so that the event loop does not.

Each thread switch starts with cold processor caches, and an executor's locks and second future cost more CPU than the
sync does. So this thread makes one system call, and all else is done on the loop.
"""

import asyncio
import os
from queue import SimpleQueue
from threading import Thread
from typing import TypeAlias

_Request: TypeAlias = tuple[int, asyncio.Future[None]]

_sync = getattr(os, "fdatasync", os.fsync)  # macOS has only fsync


class Syncer:
    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request | None] | None = None

    def sync(self, path: str) -> asyncio.Future[None]:
        """Make what was written to the file survive a power cut. This and the future may raise OSError."""
        if self._requests is None:
            requests: SimpleQueue[_Request | None] = SimpleQueue()
            Thread(target=_serve, args=(requests,), name="partseal-state", daemon=True).start()
            self._requests = requests
        done = asyncio.get_running_loop().create_future()
        # Opened each time, so that a file which was deleted is an error.
        self._requests.put((os.open(path, os.O_RDONLY), done))
        return done

    def close(self) -> None:
        requests, self._requests = self._requests, None
        if requests is not None:
            requests.put(None)


def _serve(requests: SimpleQueue[_Request | None]) -> None:
    for descriptor, done in iter(requests.get, None):
        failure = None
        try:
            _sync(descriptor)
        except OSError as error:
            failure = error
        try:
            done.get_loop().call_soon_threadsafe(_answer, descriptor, done, failure)
        except RuntimeError:  # the loop was closed meanwhile
            os.close(descriptor)


def _answer(descriptor: int, done: asyncio.Future[None], failure: OSError | None) -> None:
    if not done.cancelled():
        done.set_exception(failure) if failure else done.set_result(None)
    os.close(descriptor)
