"""A fast stream is read in steps, on a clock that these tests move."""

from types import SimpleNamespace

import pytest

from partseal.node import services


@pytest.fixture
def waits(monkeypatch):
    """Return what reads 30 chunks that each take `gap` seconds to come, and gives how late each was read."""
    clock = SimpleNamespace(now=100.0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(services, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(services, "asyncio", SimpleNamespace(sleep=sleep))

    async def run(gap, size=100):
        chunks, start, late = [bytes([number]) * size for number in range(30)], clock.now, []
        left = iter(enumerate(chunks))

        async def read():
            number, chunk = next(left)
            late.append(max(0, clock.now - (start + number * gap)))
            clock.now = max(clock.now, start + number * gap)
            return chunk

        paced = services.paced(read)
        assert [await paced() for _ in chunks] == chunks
        return late

    return run


async def test_a_fast_stream_is_gathered_after_its_first_words(waits):
    late = await waits(gap=0.01)
    assert late[:16] == [0] * 16 and late[16] == pytest.approx(0.0625 - 0.01)


async def test_a_slow_stream_never_waits(waits):
    assert not any(await waits(gap=0.07))


async def test_a_backlog_is_read_at_full_speed(waits):
    assert not any(await waits(gap=0, size=65536))
