"""One caller cannot take a node's memory, places or streams from the others, or make it write out of proportion."""

import asyncio
import gzip
import json
from functools import reduce

import pytest

from partseal.node import task_records
from partseal.node.bodies import weight_of
from partseal.node.weighing import Scale
from partseal.protocols.messages import Limits
from tests.support.network import events_of, message, refusal, task_of, text
from tests.support.stock_agent import until

MIB = 1 << 20
SMALL_BUDGET = {"max_memory": 12 * MIB}  # 4 MiB for large calls, and 7 for the spare
PROSE = "All is well now " * (MIB // 32)  # half a MiB
JSON = {"content-type": "application/json"}


def packed(client, call, times=1):
    body = json.dumps(call).encode()
    for _ in range(times):
        body = gzip.compress(body)
    return client.post("/", content=body, headers=JSON | {"content-encoding": ",".join(["gzip"] * times)})


def chunked(client, call):
    async def chunks():
        yield json.dumps(call).encode()

    return client.post("/", content=chunks(), headers=JSON)


def plainly(client, call):
    return client.post("/", json=call)


def holding_up(agent):
    free = asyncio.Event()

    async def script(call):
        if call["params"]["message"]["parts"] != [text("quick")]:
            await free.wait()
        return agent.usual(call)

    agent.script = script
    return free


async def all_given_back(node):
    def is_free():
        return not node.memory.small.held and not node.memory.large.shares.held and node.memory.large._spare

    await until(is_free)


@pytest.mark.parametrize("way", ["plain", "gzip", "gzip-twice", "chunked", "sealed"])
async def test_large_bodies_wait_for_memory_and_small_calls_do_not(net, way):
    agent = await net.edge("physician", limits=SMALL_BUDGET)
    node, free = net.node("physician"), holding_up(agent)
    client = net.sealing("intake", "physician") if way == "sealed" else net.plain("intake", "physician")
    post = {"gzip": packed, "gzip-twice": lambda *given: packed(*given, 2), "chunked": chunked}.get(way, plainly)
    calls = [asyncio.create_task(post(client, message(text(PROSE)))) for _ in range(6)]

    def settled():
        return len(agent.calls) + node.memory.large.waiting == len(calls)

    await until(settled)
    assert 1 <= len(agent.calls) <= 3
    for other in (net.plain("billing", "physician"), client):
        assert (await other.post("/", json=message(text("quick")))).status_code == 200
    free.set()
    assert [task_of(each)["history"][0]["parts"] for each in await asyncio.gather(*calls)] == [[text(PROSE)]] * 6
    await all_given_back(node)


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_large_reply_or_event_waits_for_memory_too(net, method):
    agent = await net.edge("physician", limits=SMALL_BUDGET)
    node, agent.answer = net.node("physician"), lambda _: [text(PROSE)]
    gate = node.memory.large
    assert await gate.enter(False, "intake", 3 * MIB) and not await gate.enter(False, "intake", 3 * MIB)
    call = asyncio.create_task(net.plain("intake", "physician").post("/", json=message(text("go"), method=method)))

    def waits():
        return gate.waiting == 1

    await until(waits)
    gate.leave("intake", 3 * MIB)
    assert len((await call).content) > len(PROSE)
    gate.leave_spare()
    await all_given_back(node)


async def test_a_stream_may_be_far_longer_than_the_budget(net):
    agent = await net.edge("physician", limits={"max_memory": 3 * MIB})
    agent.chunks = [[text(PROSE[: MIB // 8])]] * 12
    response = await net.sealing("intake", "physician").post(
        "/", json=message(text("go"), method="SendStreamingMessage")
    )
    assert "statusUpdate" in json.dumps(events_of(response)[-1])
    await all_given_back(net.node("physician"))


async def test_a_call_that_waits_too_long_for_memory_gets_429(net):
    agent = await net.edge("physician", limits=SMALL_BUDGET)
    gate = net.node("physician").memory.large
    assert not await gate.enter(False, "billing", 5 * MIB) and await gate.enter(False, "intake", 3 * MIB)
    gate._patience = 0.01
    assert refusal(await packed(net.plain("intake", "physician"), message(text(PROSE)))) == (429, "node.busy")
    assert agent.calls == []


async def test_a_body_that_could_never_fit_is_refused_before_it_is_parsed(net):
    await net.edge("physician", limits=SMALL_BUDGET)
    response = await packed(net.plain("intake", "physician"), message({"data": {"a": [{}] * 50_000}}))
    assert refusal(response) == (413, "body.too-costly") and "max-memory" in response.text
    await all_given_back(net.node("physician"))


@pytest.mark.parametrize("ascii_only", [True, False])
def test_a_text_weighs_as_much_as_its_widest_character_makes_it(ascii_only):
    bodies = [json.dumps({"": "a" * 10_000 + last}, ensure_ascii=ascii_only).encode() for last in "a\u2019🙂"]
    assert [weight_of(body, Limits()) // 10_000 for body in bodies] == [3, 5, 9]


@pytest.mark.parametrize("piece", [1, 2, 3, 1000])
def test_commas_weigh_only_outside_strings_wherever_the_pieces_end(piece):
    def weight(body):
        return reduce(Scale.add, (body[at : at + piece] for at in range(0, len(body), piece)), Scale()).weight

    body = json.dumps(['a,"b,\\', "\\", 1, 2, ',",']).encode()
    assert weight(body) == 3 * len(body) + 5 * 160


@pytest.mark.parametrize("routed", [False, True])
async def test_one_sender_leaves_places_for_others_even_behind_the_same_routing_node(net, routed):
    agent = await net.edge("physician", limits={"max_calls": 5})
    await net.gateway("core-gateway", "physician")
    free, gate = holding_up(agent), net.node("physician").gate
    greedy, other = (
        net.sealing(name, "physician", "core-gateway") if routed else net.plain(name, "physician")
        for name in ("intake", "billing")
    )
    calls = [asyncio.create_task(greedy.post("/", json=message(text("slow")))) for _ in range(6)]

    def all_wait():
        return len(agent.calls) + gate.waiting == 6

    await until(all_wait)
    assert len(agent.calls) == 4
    assert (await other.post("/", json=message(text("quick")))).status_code == 200
    free.set()
    assert [each.status_code for each in await asyncio.gather(*calls)] == [200] * 6


async def test_one_caller_leaves_streams_for_others(net):
    agent = await net.edge("physician", limits={"max_streams": 5})
    free, greedy = holding_up(agent), net.plain("intake", "physician")

    def stream(client, said):
        return client.post("/", json=message(text(said), method="SendStreamingMessage"))

    calls = [asyncio.create_task(stream(greedy, "slow")) for _ in range(5)]
    assert refusal(await next(asyncio.as_completed(calls))) == (429, "streams.too-many")
    assert (await stream(net.plain("billing", "physician"), "quick")).status_code == 200
    free.set()
    await asyncio.gather(*calls)


async def test_a_tiny_request_cannot_put_a_thousand_parts_or_labels_on_record(net):
    await net.edge("physician")
    client, many = net.plain("intake", "physician"), [text("")] * 1024
    readers = {"security": {"readers": " OR ".join(["org:mercy", *(f"team:t{number}" for number in range(30))])}}
    assert refusal(await packed(client, message(*many))) == (413, "parts.too-many")
    assert refusal(await plainly(client, message(*many, metadata=readers))) == (413, "label.too-large")
    assert len(json.dumps(await net.entries("physician"))) < 2000
    assert (await packed(client, message(*many[:30]))).status_code == 200
    assert (await plainly(client, message(*many[:100]))).status_code == 200


async def test_a_long_tasks_next_message_reads_and_writes_only_what_is_new(net, monkeypatch):
    agent = await net.edge("physician")
    client, store, read, written = net.plain("intake", "physician"), net.node("physician").store, [], []
    task = task_of(await plainly(client, message(text("first"))))["id"]
    for number in range(12):
        task_of(await plainly(client, message(text(f"turn {number}"), taskId=task)))
    parse, update = task_records.read_turn, store.update_soon
    monkeypatch.setattr(task_records, "read_turn", lambda record: read.append(record) or parse(record))
    monkeypatch.setattr(store, "update_soon", lambda changes, ttl: written.extend(changes) or update(changes, ttl))
    assert task_of(await plainly(client, message(text("last"), taskId=task)))["history"] == agent.messages
    assert len(read) == 1 and len(written) <= 6

    # What this process remembers does not outlive the record.
    await store.delete(b"task\0physician\0" + task.encode())
    assert "TASK_NOT_FOUND" in (await plainly(client, message(text("late"), taskId=task))).text
