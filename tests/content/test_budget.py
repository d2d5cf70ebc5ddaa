"""The bound on a part's search, on clocks that these tests move."""

from types import SimpleNamespace

import pytest

from partseal.content import budget
from partseal.model.errors import TooLarge


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(wall=100.0, cpu=5.0, cpu_reads=0)

    def thread_time():
        clock.cpu_reads += 1
        return clock.cpu

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.wall, thread_time=thread_time))
    monkeypatch.setattr(budget, "_latest", budget._Reading())
    return clock


def test_small_parts_share_one_reading_of_the_cpu_clock(clock):
    for _ in range(50):
        with budget.Limited():
            budget.check()
    assert clock.cpu_reads == 1


def test_only_a_parts_own_cpu_time_counts(clock):
    for _ in range(2):
        with budget.Limited():
            clock.wall, clock.cpu = clock.wall + 60, clock.cpu + budget.MAX_SECONDS - 1
            budget.check()
            clock.cpu += 2
            with pytest.raises(TooLarge, match="takes more than"):
                budget.check()
