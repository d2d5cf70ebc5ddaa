"""A webhook's notifications are a stream, whose agent learns what became of each."""

import time

from partseal.identity import Caller
from partseal.policy.language import principal_from
from tests.support.core import CARD
from tests.support.dialects import texts_in, tokens
from tests.support.network import artifact_update, edit_policy, rpc, status_update, text
from tests.support.streams import WITH_CARDS, with_webhook


def saying(task, *texts):
    updates = [status_update(task, "TASK_STATE_WORKING") for _ in texts]
    for each, message in zip(updates, tokens(*texts), strict=True):
        each["statusUpdate"]["status"]["message"] = message
    return updates


async def test_pushed_tokens_are_one_run(net, connect):
    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    for event in (*saying(task, "SSN ", "536-", "90-", "4399"), status_update(task)):
        assert await notify(event) == 204
    assert "".join(texts_in(sink.posts)) == "SSN [REDACTED]" and len(sink.posts) == 5


async def test_a_notifications_asides_are_decided_and_its_tasks_label_lasts(net, connect):
    edit_policy(net, "modalities:", WITH_CARDS)
    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    working = {"id": task["id"], "status": {"state": "TASK_STATE_WORKING"}}
    assert await notify({"task": working | {"metadata": {"card": CARD, "content_category": "financial"}}}) == 204
    assert await notify(artifact_update(task, [text("left knee")], lastChunk=True)) == 403
    assert len(sink.posts) == 1 and CARD not in str(sink.posts)


async def test_a_webhooks_503_reaches_the_agent_and_the_log_and_a_retry_is_no_new_chunk(net, connect):
    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    first = artifact_update(task, [text("SSN 536-")])
    sink.status = 503
    assert await notify(first) == 502
    sink.status, sink.posts = 204, []
    assert await notify(first) == 204
    assert await notify(artifact_update(task, [text("90-4399")], append=True, lastChunk=True)) == 204
    assert "".join(texts_in(sink.posts)) == "SSN [REDACTED]"
    pushed = [each["detail"] for each in await net.entries("billing", "delivery") if each["direction"] == "push"]
    assert [(each["outcome"], each["status"]) for each in pushed] == [("failed", 503), *[("delivered", 204)] * 2]


async def test_a_retry_of_a_middle_chunk_is_not_added_twice(net, connect):
    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    assert await notify(artifact_update(task, [text("SSN 536-")])) == 204
    for sink.status, told in ((503, 502), (204, 204)):
        assert await notify(artifact_update(task, [text("90-")], append=True)) == told
    assert await notify(artifact_update(task, [text("4399")], append=True, lastChunk=True)) == 204
    assert "".join(texts_in(sink.posts)) == "SSN [REDACTED]"


async def test_a_token_holders_notifications_go_by_its_newest_token_while_that_is_valid(net, monkeypatch):
    async def as_the_tokens_holder(**_):
        return Caller(principal_from("visitor", claims), (), time.time() + 600)

    async def connect(sender, name, **settings):
        agent = await net.edge(name, **settings)
        net.node(name).authenticator.authenticate = as_the_tokens_holder
        return agent, net.plain(sender, name)

    claims = {"clearance": "low"}
    _, _, client, task, _, _, notify = await with_webhook(net, connect)
    ready = artifact_update(task, [text("ready")], lastChunk=True)
    for claims, status in (({}, 403), ({"clearance": "low"}, 204)):  # noqa: B007
        await client.post("/", json=rpc("GetTask", {"id": task["id"]}))
        assert await notify(ready) == status
    monkeypatch.setattr("partseal.node.call.time", type("Later", (), vars(time) | {"time": lambda: time.time() + 601}))
    assert await notify(ready) == 403
