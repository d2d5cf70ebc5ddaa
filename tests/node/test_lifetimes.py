"""A call's plaintext goes when the call is answered, and does not wait for the garbage collector."""

import asyncio
import gc

import pytest

from partseal.core.stages import LabelledItem
from partseal.node.call import Call
from tests.support.network import bill, message, text


def fail(*_):
    raise RuntimeError


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
@pytest.mark.parametrize("end", ["answered", "denied", "reply denied", "replayed", "agent down", "node failed"])
async def test_a_call_is_freed_at_once_however_it_ends(net, connect, monkeypatch, method, end):
    agent, client = await connect("intake", "radiologist")
    sent = message(bill() if end == "denied" else text("hello"), method=method)
    if end == "reply denied":
        agent.answer = lambda _: [bill()]
    elif end == "replayed":
        await client.post("/", json=sent)
    elif end == "agent down":
        await net.stop("radiologist-agent")
    elif end == "node failed":
        monkeypatch.setattr("partseal.node.delivering.claim_message", fail)
    gc.collect()
    before = in_memory()
    gc.disable()
    try:
        response = await client.post("/", json=sent)
        assert ('"error"' in response.text) == (end != "answered")
        async with asyncio.timeout(10):
            while in_memory() > before:
                await asyncio.sleep(0.05)
    finally:
        gc.enable()


def in_memory():
    return sum(type(each) in (Call, LabelledItem) for each in gc.get_objects())
