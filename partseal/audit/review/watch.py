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


class Verdict(NamedTuple):
    reports: list[Report]
    at: float

    @property
    def failed(self) -> list[Report]:
        return [report for report in self.reports if not report.ok]


class Watch:
    def __init__(self, sources: Callable[[], Sequence[Source]], witnesses: Witnesses) -> None:
        self.sources = sources()
        self._find, self._witnesses = sources, witnesses
        self._verdict: Verdict | None = None
        self._first, self._stopped = threading.Event(), threading.Event()
        self._began = time.monotonic()

    def start(self) -> None:
        threading.Thread(target=self._serve, name="partseal-audit-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def verdict(self) -> Verdict | None:
        """Return the last finished check, or None while the first is under way."""
        self._first.wait(self._began + _FIRST_WAIT - time.monotonic())
        return self._verdict

    def _serve(self) -> None:
        rest = 0.0
        while not self._stopped.wait(rest):
            began = time.time()
            try:
                self.sources = self._find()  # take up new principals and rotated keys
                reports = [verify_log(source, self._witnesses) for source in self.sources]
            except Exception as error:
                # If verification cannot run, the page must stop showing the last good result.
                cause = str(error) if isinstance(error, PartsealError) else type(error).__name__
                reports = [Report("all logs", "", problems=[Problem("unreadable", f"the check failed: {cause}")])]
            self._verdict = Verdict([report for report in reports if report.exists or report.problems], began)
            self._first.set()
            rest = max(_REST, 10 * (time.time() - began))
