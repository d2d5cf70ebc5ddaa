"""The benchmark of streams runs. It is not about speed."""

import pytest

from benchmarks import live_sealed
from benchmarks.rows import measure


@pytest.mark.timeout(300)
@pytest.mark.parametrize("row", ["events", "hour"])
def test_a_row_measures_both_sides(row):
    result = measure(live_sealed.ROWS[row], live_sealed.Effort(rounds=1, streams=2, events=20, hour=100))
    assert [figures["calls_per_second"] > 0 for figures in result["contenders"].values()] == [True, True]
