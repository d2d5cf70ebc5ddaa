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
