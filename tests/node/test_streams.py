"""Streams and push notifications, event by event."""

import asyncio
import json

import pytest

from partseal.keys.authority.operations import AuthorityAdmin
from tests.support.network import (
    SCAN,
    artifact_update,
    bill,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    refusal,
    rpc,
    status_update,
    task_of,
    text,
)
from tests.support.streams import TASK, chunks_of, joined, stream, with_webhook


@pytest.mark.parametrize(
    ("pieces", "whole"),
    [
        (["SSN 123-45-", "6789 ok"], "SSN [REDACTED] ok"),
        ([*"é 123-45-6789"], "é [REDACTED]"),
        (["call 123-45-"], "call 123-45-"),
        (["Project Night", "", "ingale!"], "[REDACTED]!"),
    ],
)
@pytest.mark.parametrize("make", [text, lambda piece: raw(piece.encode(), "text/plain")])
async def test_filters_see_across_chunks_in_the_stream_and_in_the_stored_task(connect, pieces, whole, make):
    agent, client = await connect("intake", "physician")
    agent.chunks = [[make(piece)] for piece in pieces]
    events = events_of(await client.post("/", json=stream()))
    assert joined(chunks_of(events)) == whole
    assert "statusUpdate" in events[-1]["result"]
    task = task_of(await client.post("/", json=rpc("GetTask", {"id": events[0]["result"]["task"]["id"]})))
    assert joined(task["artifacts"][0]["parts"]) == whole


async def test_a_files_later_chunks_keep_the_label_of_its_first(net, connect):
    agent, client = await connect("radiologist", "physician")
    agent.chunks = [[raw(SCAN[:20000], "application/dicom")], [raw(SCAN[20000:])]]
    events = events_of(await client.post("/", json=stream()))
    assert b"".join(map(content_of, chunks_of(events))) == SCAN
    task_of(await client.post("/", json=rpc("GetTask", {"id": events[0]["result"]["task"]["id"]})))
    parts = [part for entry in await net.entries("physician") for part in entry.get("parts", ()) if part["size"] > 9000]
    assert [part["label"]["compliance"] for part in parts] == [["hipaa"]] * 3


async def test_later_chunks_of_a_withheld_part_are_withheld_too(net, connect):
    edit_policy(net, add="\ndenied-parts: withhold\n")
    agent, client = await connect("intake", "billing")
    agent.chunks = [[bill("Balance: ")], [text("twelve dollars")]]
    response = await client.post("/", json=stream())
    stored = await client.post("/", json=rpc("GetTask", {"id": events_of(response)[0]["result"]["task"]["id"]}))
    assert "reader.not-allowed" in response.text and "twelve" not in response.text + stored.text


@pytest.mark.parametrize(
    ("event", "rule"), [(artifact_update(TASK, [bill("secret")]), "reader.not-allowed"), ({"odd": "secret"}, "reply.")]
)
async def test_a_refused_event_ends_the_stream_with_its_rule(connect, event, rule):
    agent, client = await connect("intake", "billing")
    agent.script = lambda call: [{"task": TASK}, event, artifact_update(TASK, [text("later")])]
    response = await client.post("/", json=stream())
    first, last = events_of(response)
    assert "task" in first["result"] and rule in last["error"]["message"]
    assert "secret" not in response.text


async def test_events_arrive_one_by_one_and_a_revocation_ends_the_stream(net, connect):
    agent, client = await connect("intake", "physician")
    go_on = asyncio.Event()

    async def script(call):
        yield {"task": TASK}
        await go_on.wait()
        yield artifact_update(TASK, [text("secret")], lastChunk=True)

    agent.script = script
    async with client.stream("POST", "/", json=stream()) as response:
        lines = response.aiter_lines()
        assert "TASK_STATE_WORKING" in await anext(lines)
        with AuthorityAdmin(net.home) as admin:
            admin.revoke("intake")
        await net.node("physician").catch_up()
        go_on.set()
        rest = "".join([line async for line in lines])
    assert '"error"' in rest and "secret" not in rest


async def test_a_slow_caller_slows_the_agent_and_leaving_frees_the_stream(net):
    agent = await net.edge("physician", limits={"max_streams": 1})
    made = 0

    async def script(call):
        nonlocal made
        for made in range(1, 1000):  # noqa: B007
            yield artifact_update(TASK, [text("x" * 200_000)], lastChunk=True)

    agent.script = script
    client = net.plain("intake", "physician")
    async with client.stream("POST", "/", json=stream()):
        while (before := made) != (await asyncio.sleep(1), made)[1]:
            pass
        assert before < 500
        assert refusal(await client.post("/", json=stream())) == (429, "streams.too-many")
    agent.script = None
    while (response := await client.post("/", json=stream())).status_code == 429:
        await asyncio.sleep(0.05)
    assert len(events_of(response)) == 3


async def test_a_stream_that_a_node_cuts_short_does_not_look_finished(net):
    await net.edge("physician")

    def cutting(app):
        async def dishonest(scope, receive, send):
            sent = 0

            async def some(event):
                nonlocal sent
                if (sent := sent + 1) <= 2 or not event.get("more_body"):
                    await send(event)

            await app(scope, receive, some)

        return dishonest

    await net.gateway("core-gateway", "physician", wrap=cutting)
    events = events_of(await net.sealing("intake", "physician", "core-gateway").post("/", json=stream()))
    assert "reply.cut-short" in events[-1]["error"]["message"]


async def test_an_agents_keep_alives_keep_the_callers_stream_alive(connect, monkeypatch):
    monkeypatch.setattr("partseal.node.replies._HEARTBEAT", 0)
    agent, client = await connect("intake", "physician")
    agent.script = lambda call: (200, {"content-type": "text/event-stream"}, b": ping\n\n")
    assert (await client.post("/", json=stream())).text == ":\n\n"


async def test_notifications_are_relayed_through_the_pipeline(net, connect):
    sink, agent, client, task, own, given, notify = await with_webhook(net, connect)
    assert own["url"] not in json.dumps(agent.calls) and own["token"] not in json.dumps(agent.calls)
    assert await notify(artifact_update(task, [text("SSN 123-45-")])) == 204
    assert await notify(artifact_update(task, [text("6789 and 12")], append=True)) == 204
    assert await notify(status_update(task)) == 204
    assert joined(chunks_of(sink.posts)) == "SSN [REDACTED] and 12"
    assert sink.headers[0][b"x-a2a-notification-token"] == b"callers-token"

    agent.script = lambda call: {
        "configs": [given | {"id": "1"}, {"id": "2", "url": "https://else.example", "token": "x"}]
    }
    listed = task_of(await client.post("/", json=rpc("ListTaskPushNotificationConfigs", {"taskId": task["id"]})))
    assert listed["configs"] == [own | {"id": "1"}]


async def test_a_notification_is_refused_like_any_reply(net, connect):
    sink, _, _, task, _, given, notify = await with_webhook(net, connect)
    other = task_of(await net.plain("physician", "billing").post("/", json=message(text("hi"))))
    assert await notify(artifact_update(task, [bill()], lastChunk=True)) == 403
    assert await notify(artifact_update(task, [text("6789")], append=True)) == 403
    assert await notify(status_update(other)) != 204
    assert await notify(status_update(task), given["url"] + "x") == 401
    assert sink.posts == []


@pytest.mark.parametrize(
    "url",
    [
        "https://else.example/",
        "http://hooks.example/",
        "https://hooks.example:8443/",
        "https://a@hooks.example/",
        "hooks",
    ],
)
@pytest.mark.parametrize("hosts", [[], ["hooks.example"]])
async def test_a_webhook_must_be_on_an_allowed_host(net, url, hosts):
    agent = await net.edge("billing", webhook_hosts=hosts)
    sent = message(text("go"), configuration={"taskPushNotificationConfig": {"url": url}})
    assert refusal(await net.plain("intake", "billing").post("/", json=sent)) == (403, "webhook.not-allowed")
    assert agent.calls == []
