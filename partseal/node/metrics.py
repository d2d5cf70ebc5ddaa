"""Prometheus metrics that add up across workers. Labels never hold an id, a principal or content.

Each worker counts in its own page of shared memory, without a lock, and whichever worker is scraped sums the pages.
prometheus-client's own multi-process mode takes a lock for every count and is switched on for the whole program.
"""

import mmap
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, float("inf"))
_CELLS = 2048
_MAX_RULES = 256  # a peer can name any rule in its refusal
_NAME_SIZE = 120
_WORD = re.compile(r"[\w./-]{1,48}", re.ASCII)
_FAMILIES = {
    "calls_total": ("Calls answered.", "operation", "status"),
    "parts_total": ("Parts decided.", "outcome"),
    "refusals_total": ("Calls refused.", "rule"),
    "unlinked_calls_total": ("Calls out of the agent that carried all its unfinished work, for lack of a link.",),
    "connections_dropped_total": ("Connections ended before or between calls.", "reason"),
    "worker_starts_total": ("Workers started, replacements included.",),
    "open_streams": ("Streams that are open now.",),
    "policy_waiting": ("Workers that hold back a weaker policy until `partseal policy apply`.",),
}


class _Page:
    """One worker's series. Cell 0 holds how many cells are named, and cell 1 takes what does not fit."""

    def __init__(self) -> None:
        self._names = mmap.mmap(-1, _CELLS * _NAME_SIZE)
        self.cells = memoryview(mmap.mmap(-1, _CELLS * 8)).cast("d")
        self.cells[0] = 2
        self.index: dict[tuple[str, ...], int] = {}

    def find(self, family: str, *labels: object) -> int:
        series = (family, *(str(label) if _WORD.fullmatch(str(label)) else "other" for label in labels))
        if series not in self.index:
            cell = int(self.cells[0])
            if cell == _CELLS:
                return 1
            self._names[cell * _NAME_SIZE : (cell + 1) * _NAME_SIZE] = " ".join(series).encode().ljust(_NAME_SIZE)
            self.index[series] = cell
            self.cells[0] = cell + 1  # last, so that no reader sees half a name
        return self.index[series]

    def series(self) -> Iterator[tuple[tuple[str, ...], int]]:
        for cell in range(2, int(self.cells[0])):
            yield tuple(self._names[cell * _NAME_SIZE : (cell + 1) * _NAME_SIZE].decode().split()), cell


_page = _Page()
_pages = [_page]


def count_call(operation: str, status: int, seconds: float) -> None:
    calls, total, buckets = _call_cells(operation, status)
    cells = _page.cells
    cells[calls] += 1
    cells[total] += seconds
    cells[buckets[bisect_left(_BUCKETS, seconds)]] += 1


def count_part(outcome: str) -> None:
    _page.cells[_cell("parts_total", outcome)] += 1


def count_refusal(rule: str) -> None:
    family = "refusals_total"
    if (family, rule) not in _page.index and sum(series[0] == family for series in _page.index) >= _MAX_RULES:
        rule = "other"
    _page.cells[_page.find(family, rule)] += 1


def count_unlinked_call() -> None:
    _page.cells[_cell("unlinked_calls_total")] += 1


def count_dropped_connection(reason: str) -> None:
    _page.cells[_cell("connections_dropped_total", reason)] += 1


def streams(change: int) -> None:
    _page.cells[_cell("open_streams")] += change


def policies_waiting(change: int) -> None:
    _page.cells[_cell("policy_waiting")] += change


def policy_waits() -> bool:
    return _page.cells[_cell("policy_waiting")] > 0


def share_between(workers: int) -> None:
    """Make a page for each worker. Call it before they are forked."""
    _pages[:] = [_Page() for _ in range(workers)]


def count_as(worker: int) -> None:
    """Count in this worker's page from now on. A replacement carries on from the totals of the one that died."""
    global _page
    _page = _pages[worker]
    _page.index = dict(_page.series())
    _cell.cache_clear()
    _call_cells.cache_clear()
    _page.cells[_cell("open_streams")] = _page.cells[_cell("policy_waiting")] = 0
    _page.cells[_cell("worker_starts_total")] += 1


def exposition(days_left: Sequence[tuple[str, str, float]] = ()) -> bytes:
    """Return the totals of all workers in Prometheus's text format. `days_left` is the same for all, and not summed."""
    from prometheus_client import generate_latest

    return generate_latest(_Totals(days_left))


@lru_cache(maxsize=_CELLS)
def _cell(family: str, *labels: str) -> int:
    return _page.find(family, *labels)


@lru_cache(maxsize=_CELLS)
def _call_cells(operation: str, status: int) -> tuple[int, int, tuple[int, ...]]:
    buckets = tuple(_page.find("bucket", operation, index) for index in range(len(_BUCKETS)))
    return _page.find("calls_total", operation, status), _page.find("seconds", operation), buckets


class _Totals:
    def __init__(self, days_left: Sequence[tuple[str, str, float]]) -> None:
        self._days_left = days_left

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
        from prometheus_client.utils import floatToGoString

        totals: dict[tuple[str, ...], float] = defaultdict(float)
        for page in _pages:
            for series, cell in page.series():
                totals[series] += page.cells[cell]
        for name, (meaning, *labels) in _FAMILIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"partseal_{name}", meaning, labels=labels)
            for series in sorted(each for each in totals if each[0] == name):
                family.add_metric(series[1:], totals[series])
            yield family
        for what in ("certificate", "key"):
            left = GaugeMetricFamily(f"partseal_{what}_days_left", f"Days until a {what} runs out.", labels=[what])
            for _, name, days in (each for each in self._days_left if each[0] == what):
                left.add_metric([name], days)
            yield left
        times = HistogramMetricFamily("partseal_call_seconds", "How long calls took.", labels=["operation"])
        for operation in sorted(series[1] for series in totals if series[0] == "seconds"):
            counts = accumulate(totals["bucket", operation, str(index)] for index in range(len(_BUCKETS)))
            buckets = [*zip(map(floatToGoString, _BUCKETS), counts, strict=True)]
            times.add_metric([operation], buckets, totals["seconds", operation])
        yield times
