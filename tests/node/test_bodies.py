"""A body that is not read in time is refused for the true cause."""

import asyncio

import pytest

from partseal.model.errors import TimedOut, TooFast
from partseal.node.bodies import read_body
from partseal.node.exchange import Answer, caller_too_slow, reader
from partseal.node.memory import Holding, Memory
from partseal.protocols.messages import Limits

MIB = 2**20


async def test_a_body_that_waits_for_memory_until_its_time_is_up_gets_429():
    memory = Memory(12 * MIB, patience=600)
    await Holding(memory).resize(6 * MIB)  # the spare
    with pytest.raises(TooFast):
        await read_body(Holding(memory), Answer(200, {}, reader(bytes(2 * MIB)), tuple), Limits(), 1, caller_too_slow)


async def test_a_body_that_does_not_come_gets_408():
    silent = Answer(200, {}, asyncio.Event().wait, tuple)
    with pytest.raises(TimedOut):
        await read_body(Holding(Memory(12 * MIB, patience=600)), silent, Limits(), 0.01, caller_too_slow)
