"""Runs on real nodes: live, stored and pushed, what they cost the log, and how a stream ends."""

import asyncio
import time

import pytest

from partseal.audit.journey import trace
from partseal.audit.query import Logs
from partseal.protocols.a2a.document import Dialect
from tests.support.core import CARD
from tests.support.dialects import (
    BEGUN,
    DONE,
    answer_in,
    bodies_of,
    call_in,
    chunk,
    chunks,
    texts_in,
    tokens,
    update,
    whole_task,
)
from tests.support.network import bill, edit_policy, events_of, rpc, text
from tests.support.streams import WITH_CARDS, logs_of, stream

TOKENS = tokens("SSN ", "536-", "90-", "4399", "2 tools used")
FILTERED = "SSN [REDACTED]2 tools used"


async def streamed(agent, client, dialect, *events):
    body = b"".join(b"data: %s\n\n" % answer_in(dialect, each) for each in events)
    agent.script = lambda _: (200, {"content-type": "text/event-stream"}, body)
    call = call_in(dialect, stream=True, messageId=f"m{len(agent.calls)}")
    response = await client.post(call.target, content=call.body, headers={"a2a-version": dialect[:3], **call.headers})
    return bodies_of(response.content)


async def test_status_tokens_are_one_run_live_and_when_fetched(connect):
    agent, client = await connect("intake", "physician")
    for dialect in Dialect:
        assert "".join(texts_in(await streamed(agent, client, dialect, BEGUN, *map(update, TOKENS), DONE))) == FILTERED
    for history in (TOKENS, TOKENS[:-1]):
        agent.script = lambda _, history=history: whole_task(history=history, message=TOKENS[-1])["task"]
        task = (await client.post("/", json=rpc("GetTask", {"id": "t"}))).json()["result"]
        assert "".join(texts_in(task["history"][:4]) + texts_in(task["status"])) == FILTERED


async def test_a_card_number_in_four_chunks_stops_before_its_first_digit(net, connect):
    edit_policy(net, "modalities:", WITH_CARDS)
    agent, client = await connect("intake", "billing")
    pieces = chunks("Paid by ", *(CARD[at : at + 5] for at in range(0, 20, 5)), " today")
    for dialect in Dialect:
        events = await streamed(agent, client, dialect, BEGUN, *pieces, DONE)
        assert "".join(texts_in(events)) == "Paid by " and "reader.not-allowed" in str(events[-1])


async def test_nothing_follows_a_last_chunk_that_has_no_parts(connect):
    agent, client = await connect("intake", "physician")
    ending = chunk(append=True, lastChunk=True)
    for dialect in Dialect:
        *events, last, _ = await streamed(agent, client, dialect, BEGUN, *chunks("Room ", "536"), ending, DONE)
        assert "".join(texts_in(events)) == "Room 536" and "lastChunk" in str(last)


async def test_500_chunks_cost_each_node_a_few_entries_and_leave_no_gap(net):
    agent = await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    agent.script = lambda _: [BEGUN, *chunks(*["word "] * 500), DONE]
    response = await net.sealing("intake", "physician", "core-gateway").post("/", json=stream(messageId="m"))
    assert "".join(texts_in(events_of(response))) == "word " * 500
    names, digests = ("physician", "core-gateway", "intake"), set()
    for name in names:
        (end,) = await net.entries(name, "stream-end")
        (run,) = end["parts"]
        assert (end["detail"]["events"], end["detail"]["chunks"]) == (502, 500)
        # Other nodes know only the padded sizes.
        assert run["size"] == 2500 if name == "physician" else run["size"] > 2500
        assert end["detail"]["of"] in [entry["id"] for entry in await net.entries(name)]
        digests.add(run["digest"])
    assert len(digests) == 1
    with Logs(logs_of(net, *names)) as logs:
        journey = trace(logs, "m")
    nodes = [step.record.fields["node"] for step in journey.steps]
    assert not journey.gaps and all(3 <= nodes.count(name) <= 20 for name in names)


async def test_a_runs_first_chunk_is_on_record_before_it_arrives_and_a_broken_stream_is_counted(net, connect):
    async def events(_):
        yield BEGUN
        for each in chunks("one ", "two ", "three "):
            yield each
        await go_on.wait()
        yield chunk(bill(), append=True)

    agent, client = await connect("intake", "physician")
    agent.script, go_on = events, asyncio.Event()
    async with client.stream("POST", "/", json=stream()) as response:
        async for line in response.aiter_lines():
            if "one " in line:
                for name in net.gateways:
                    replies = [entry for entry in await net.entries(name) if entry["direction"] == "reply"]
                    assert [part["outcome"] for entry in replies for part in entry.get("parts", ())] == ["readable"]
                go_on.set()
    assert go_on.is_set()
    for name in net.gateways:
        async with asyncio.timeout(30):
            while not (ends := await net.entries(name, "stream-end")):
                await asyncio.sleep(0.05)
        assert [end["detail"]["chunks"] for end in ends] == [3]


@pytest.mark.parametrize("silent", [False, True])
async def test_a_stream_ends_when_its_callers_credential_expires(net, connect, silent):
    async def events(_):
        yield BEGUN
        while True:
            await asyncio.sleep(3600 if silent else 0.05)
            yield update()

    async def expiring(**request):
        return (await authenticate(**request))._replace(expires=time.time() + 2)

    agent, client = await connect("intake", "physician")
    agent.script, authenticator = events, net.node("physician").authenticator
    # The first call makes the keys, so that the second has its two seconds for the stream.
    await client.post("/", json=rpc("GetTask", {"id": "none", "more": "x"}))
    authenticate, authenticator.authenticate = authenticator.authenticate, expiring
    async with asyncio.timeout(60):
        first, *_, last = events_of(await client.post("/", json=stream()))
    assert "task" in first["result"] and "credential.expired" in last["error"]["message"]


async def test_a_stream_ends_when_a_routing_nodes_caller_expires(net):
    async def events(_):
        yield chunk(text("one "))
        await asyncio.Event().wait()

    async def expiring(**request):
        return (await authenticate(**request))._replace(expires=time.time() + 3)

    (await net.edge("physician")).script = events
    await net.gateway("core-gateway", "physician")
    authenticator = net.node("core-gateway").authenticator
    authenticate, authenticator.authenticate = authenticator.authenticate, expiring
    async with asyncio.timeout(60):
        response = await net.sealing("intake", "physician", "core-gateway").post("/", json=stream())
    assert "reply.cut-short" in events_of(response)[-1]["error"]["message"]
