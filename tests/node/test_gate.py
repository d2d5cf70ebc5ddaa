import asyncio

import pytest

from partseal.model.errors import TooFast
from partseal.node.gate import Gate


async def test_a_full_queue_refuses_ordinary_calls_and_still_has_room_for_urgent_ones():
    gate = Gate(1, 600)
    await gate.enter(False)
    waiting = [asyncio.create_task(gate.enter(urgent)) for urgent in [False] * 13 + [True]]
    await asyncio.sleep(0)
    with pytest.raises(TooFast):
        await gate.enter(False)
    gate.leave()
    await waiting.pop()
    assert not any(each.done() for each in waiting)
    for each in waiting:
        each.cancel()


async def test_a_call_that_gives_up_or_leaves_loses_no_place():
    gate = Gate(1, 0.01)
    await gate.enter(False)
    with pytest.raises(TooFast):
        await gate.enter(True)
    leaving = asyncio.create_task(gate.enter(False))
    await asyncio.sleep(0)
    gate.leave()
    leaving.cancel()
    await asyncio.wait([leaving])
    await gate.enter(False)
    with pytest.raises(TooFast):
        await gate.enter(False)


async def test_one_principal_gets_four_fifths_of_the_places_and_of_the_queue_and_others_the_rest():
    gate = Gate(10, 600)
    calls = [asyncio.create_task(gate.enter(False, "greedy")) for _ in range(200)]
    await asyncio.sleep(0)
    assert (gate.shares.held, gate.waiting) == ({"greedy": 8}, 128)
    assert await gate.enter(False, "second") and await gate.enter(False, "third")
    fourth = asyncio.create_task(gate.enter(False, "fourth"))
    await asyncio.sleep(0)
    gate.leave("greedy")
    assert await fourth
    for each in calls:
        each.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    assert gate.waiting == 0


async def test_the_spare_goes_to_one_call_at_a_time_and_to_principals_in_turn():
    gate, order = Gate(10, 600, spare=True), []

    async def too_large(owner):
        assert not await gate.enter(False, owner, 20)
        order.append(owner)
        await asyncio.sleep(0)
        order.append("out")
        gate.leave_spare()

    await asyncio.gather(*map(too_large, "aaaab"))
    assert order[::2] == [*"aabaa"] and order[1::2] == ["out"] * 5
