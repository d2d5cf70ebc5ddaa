"""Several processes on one socket. A worker that dies is replaced, and none outlives its parent."""

import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import structlog

from partseal.model.errors import InputError, PartsealError
from partseal.node import metrics

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_RESTART_PAUSE = 1.0  # between two starts of one worker, so that one that cannot start does not spin
_log = structlog.get_logger()


class Parent(NamedTuple):
    """What a worker has of its parent."""

    lifeline: int  # becomes readable when the parent is gone
    all_ready: int  # becomes readable when every worker can take calls
    report_ready: Callable[[], None]


class _Worker(NamedTuple):
    process: BaseProcess
    reports: Connection  # one message: empty when it is ready, or else why it could not start
    started: float


class Workers:
    def __init__(self, work: Callable[[Parent], None], sockets: Sequence[socket.socket]) -> None:
        self._work = work
        self._sockets = sockets
        self._running: dict[int, _Worker] = {}
        self._stopping = False
        # Nothing is sent on these: the parent's end closing is the news.
        self._lifeline, self._while_alive = Pipe(duplex=False)
        self._all_ready, self._while_starting = Pipe(duplex=False)

    def run(self, count: int, grace: float, started: Callable[[], None], done: Callable[[], bool]) -> None:
        """Keep `count` workers running until SIGTERM, SIGINT or `done`. Raise InputError if they cannot start."""
        metrics.share_between(count)
        handlers = {number: signal.signal(number, self._ask_to_stop) for number in STOP_SIGNALS}
        try:
            # The first starts alone: it creates the files that all share, and a mistake is reported once.
            for numbers in (range(1), range(1, count)):
                for worker in [self._start(number) for number in numbers if not self._stopping]:
                    self._wait_until_ready(worker)
            if not self._stopping:
                started()
                # Had the first one begun alone, it would keep all the connections that were waiting for the node.
                self._while_starting.close()
            while not (self._stopping or done()):
                self._replace_the_dead()
                time.sleep(0.1)
        finally:
            self._stop(grace)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _ask_to_stop(self, *_: object) -> None:
        self._stopping = True

    def _start(self, number: int) -> _Worker:
        reports, to_parent = Pipe(duplex=False)
        # Forked, so that the app need not be importable by name. The parent has no thread and no event loop.
        process = get_context("fork").Process(target=self._be_worker, args=(number, to_parent))
        # Held back until the child has dropped the parent's handlers, or it would not notice them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        to_parent.close()
        self._running[number] = _Worker(process, reports, time.monotonic())
        return self._running[number]

    def _be_worker(self, number: int, to_parent: Connection) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._while_alive.close()
        self._while_starting.close()
        metrics.count_as(number)
        try:
            self._work(Parent(self._lifeline.fileno(), self._all_ready.fileno(), lambda: to_parent.send_bytes(b"")))
        except (PartsealError, OSError) as error:
            to_parent.send_bytes(str(error).encode(errors="replace")[:16000])
            sys.exit(2)
        except Exception:
            _log.exception("a worker failed")
            sys.exit(1)

    def _wait_until_ready(self, worker: _Worker) -> None:
        while not self._stopping:
            if wait([worker.reports, worker.process.sentinel], 0.1):
                if (failure := _failure(worker)) and not self._stopping:
                    raise InputError(failure)
                return

    def _replace_the_dead(self) -> None:
        for number, worker in list(self._running.items()):
            if not worker.process.is_alive() and time.monotonic() > worker.started + _RESTART_PAUSE:
                cause = _failure(worker) if worker.process.exitcode == 2 else None
                _log.error("replacing a worker", pid=worker.process.pid, exit=worker.process.exitcode, cause=cause)
                worker.reports.close()
                worker.process.close()
                self._start(number)

    def _stop(self, grace: float) -> None:
        for each in self._sockets:
            each.close()
        for worker in self._running.values():
            worker.process.terminate()
        deadline = time.monotonic() + grace
        for worker in self._running.values():
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join()
        for end in (self._lifeline, self._while_alive, self._all_ready, self._while_starting):
            end.close()


def _failure(worker: _Worker) -> str:
    try:
        if worker.reports.poll():
            return worker.reports.recv_bytes().decode(errors="replace")
    except EOFError:
        pass
    return "a worker ended before it was ready"
