import asyncio
import time

import pytest

from partseal.node.deadlines import Deadline


async def wait_within(seconds, wait):
    with Deadline(seconds):
        await asyncio.sleep(wait)


@pytest.mark.parametrize("seconds", [0, 0.01, 1])
async def test_a_wait_that_is_too_long_times_out_and_leaves_the_task_uncancelled(seconds):
    with pytest.raises(TimeoutError):
        await wait_within(seconds, 200)
    assert asyncio.current_task().cancelling() == 0


async def test_a_deadline_that_was_met_is_forgotten_while_the_one_that_shares_its_timer_ends():
    async def quick():
        with Deadline(1):
            pass
        await asyncio.sleep(1.1)
        return "undisturbed"

    met, missed = await asyncio.gather(quick(), wait_within(1, 200), return_exceptions=True)
    assert (met, type(missed)) == ("undisturbed", TimeoutError)


async def test_a_later_deadline_does_not_end_with_an_earlier_one():
    await wait_within(1, 0)
    await asyncio.sleep(0.5)
    started = time.monotonic()
    with pytest.raises(TimeoutError):
        await wait_within(1, 200)
    assert time.monotonic() - started > 0.99


async def test_another_cancellation_goes_through_even_as_the_deadline_ends():
    deadlines = []

    async def wait():
        deadlines.append(Deadline(100))
        with deadlines[0]:
            await asyncio.sleep(200)

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    deadlines[0].expire()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_timer_of_a_loop_that_has_closed_is_not_joined():
    asyncio.run(wait_within(1, 0))
    with pytest.raises(TimeoutError):
        asyncio.run(wait_within(1, 200))
