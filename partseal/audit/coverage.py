"""Which logs an answer rests on, and what it could not read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from partseal.audit.seen import require_held
from partseal.audit.sources import Source
from partseal.audit.store import Store, StoreFailed
from partseal.model.errors import InputError


class Gap(NamedTuple):
    """A log that should have been searched and was not, or its entries from `first` to `last`."""

    node: str
    cause: str
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        if self.first is None:
            return f"{self.node}: {self.cause}"
        which = f"entry {self.first:,}" if self.first == self.last else f"entries {self.first:,} to {self.last:,}"
        return f"{self.node}, {which}: {self.cause}"


class Coverage(NamedTuple):
    covered: list[str]  # the nodes whose logs were searched
    without_log: list[str]  # principals with no log here, and no sign that they ever had one
    gaps: list[Gap]
    pruned: dict[str, int]  # how many of a node's oldest entries were removed

    @property
    def complete(self) -> bool:
        return not self.gaps

    def lines(self) -> list[str]:
        """Return the coverage in words."""
        return [
            f"Covers the logs of: {', '.join(self.covered) or 'no node'}.",
            *([f"No log here for: {', '.join(self.without_log)}."] if self.without_log else []),
            *(f"The first {count:,} entries of {node} were pruned." for node, count in self.pruned.items()),
            *(f"NOT COVERED: {gap}." for gap in self.gaps),
        ]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"gaps": [gap._asdict() for gap in self.gaps], "complete": self.complete}


def coverage_of(
    sources: Sequence[Source], stores: Mapping[int, Store], met: set[Gap], expected: set[str], remote: Mapping[int, int]
) -> Coverage:
    """Add the logs that are gone, cut short or `expected` to the gaps that searches have `met`.

    `remote` gives the number of the oldest entry in each log that answered from elsewhere.
    """
    gaps, pruned = [*met], {sources[log].node: first - 1 for log, first in remote.items() if first > 1}
    for log, store in stores.items():
        try:
            require_held(store, sources[log].seen().stored())
            if (first := store.first()) > 1:
                pruned[store.node] = first - 1
        except (StoreFailed, InputError) as error:
            gaps.append(Gap(store.node, cause_of(error)))
    failed = {gap.node for gap in met if gap.first is None}
    gaps += (gap for gap in _missing(sources, stores) if gap.node not in failed)
    covered = {sources[log].node for log in (*stores, *remote)} - failed
    unheard = expected - covered - {gap.node for gap in gaps}
    gaps += (Gap(node, "it was handed a message, and its log is not here") for node in unheard)
    absent = {source.node for source in sources} - covered - {gap.node for gap in gaps}
    return Coverage(sorted(covered), sorted(absent), _merged(gaps), pruned)


def cause_of(error: StoreFailed | InputError) -> str:
    return error.reason if isinstance(error, StoreFailed) else str(error)


def _missing(sources: Sequence[Source], stores: Mapping[int, Store]) -> Iterator[Gap]:
    for source in sources:
        if not source.remote and logs_written(source) > sum(store.node == source.node for store in stores.values()):
            yield Gap(source.node, "it has written a log that is not here; if that is elsewhere, give it with --log")


def logs_written(source: Source) -> int:
    """A node leaves a `.seen` file in its folder for each log, wherever that is, and its state if it has run."""
    if isinstance(source.location, Path) and source.location.name == "audit.db":
        folder = source.location.parent
        return max(len([*folder.glob("log-*.seen")]), (folder / "state.db").exists())
    mark = source.seen().path
    return bool(mark and mark.exists())


def _merged(gaps: Iterable[Gap]) -> list[Gap]:
    merged: list[Gap] = []
    for gap in sorted({*gaps}, key=lambda each: (each.node, each.first or 0, each.cause)):
        before = merged[-1] if merged else None
        if before and before[:2] == gap[:2] and before.last and gap.first and gap.first <= before.last + 1:
            merged[-1] = before._replace(last=max(before.last, gap.last or 0))
        else:
            merged.append(gap)
    return merged
