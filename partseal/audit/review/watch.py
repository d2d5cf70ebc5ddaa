"""Verify the logs again and again in the background, so that every page can say whether they can be trusted."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from partseal.audit.sources import Source
from partseal.audit.verification import Problem, Report, Witnesses, verify_log
from partseal.model.errors import PartsealError

_REST = 30.0
_FIRST_WAIT = 3.0
_WAIT = 10.0


class Verdict(NamedTuple):
    reports: list[Report]
    at: float

    @property
    def failed(self) -> list[Report]:
        return [report for report in self.reports if report.failed]

    @property
    def unconfirmed(self) -> list[Report]:
        return [report for report in self.reports if not (report.ok or report.failed)]


class Watch:
    def __init__(self, sources: Callable[[], Sequence[Source]], witnesses: Witnesses) -> None:
        self.sources, self.witnesses = sources(), witnesses
        self._find = sources
        self._verdict: Verdict | None = None
        self._changed = threading.Condition()
        self._asked, self._answered = 1, 0  # checks that were asked for, and how many of them a verdict covers
        self._stopped = False
        self._began = time.monotonic()

    @property
    def is_checking(self) -> bool:
        return self._answered < self._asked

    def start(self) -> None:
        threading.Thread(target=self._serve, name="partseal-audit-watch", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def verdict(self) -> Verdict | None:
        """Return the last finished check, or None while the first is under way."""
        with self._changed:
            return self._changed.wait_for(lambda: self._verdict, self._began + _FIRST_WAIT - time.monotonic())

    def check_now(self) -> None:
        """Wait a little for a check that begins after this call. One that is under way may have passed the damage."""
        with self._changed:
            self._asked = asked = self._asked + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._answered >= asked, _WAIT)

    def _serve(self) -> None:
        while not self._stopped:
            asked, began = self._asked, time.time()
            verdict = Verdict([report for report in self._check() if report.exists or report.problems], began)
            with self._changed:
                self._verdict, self._answered = verdict, asked
                self._changed.notify_all()
                rest = max(_REST, 10 * (time.time() - began))
                self._changed.wait_for(lambda: self._stopped or self.is_checking, rest)

    def _check(self) -> list[Report]:
        try:
            self.sources = self._find()  # take up new principals and rotated keys
            return [verify_log(source, self.witnesses) for source in self.sources]
        except Exception as error:
            # If verification cannot run, the page must stop showing the last good result.
            cause = str(error) if isinstance(error, PartsealError) else type(error).__name__
            return [Report("all logs", "", problems=[Problem("unreadable", f"the check failed: {cause}")])]
