"""What an edge remembers of a task gives its owner no more, and no less, than is theirs."""

import asyncio
import time

import pytest

from partseal.identity import Caller
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.policy.language import principal_from
from tests.support.network import (
    answer_of,
    artifact_update,
    bill,
    edit_policy,
    message,
    refusal,
    rpc,
    scan,
    status_update,
    task_of,
    text,
    withheld,
)
from tests.support.streams import TASK, chunks_of, stream, with_webhook


@pytest.mark.parametrize("added", [{"metadata": {"finding": "fracture"}}, {"filename": "fracture.dcm"}])
async def test_what_an_agent_adds_to_an_echo_is_not_the_senders_to_read(net, added):
    agent, client = await net.edge("radiologist"), net.plain("intake", "radiologist")
    agent.answer = lambda sent: [sent["parts"][0] | added]
    own = scan() | {"filename": "wrist.dcm", "metadata": {"slice": 3}}
    task = task_of(await client.post("/", json=message(own)))
    for each in (task, task_of(await client.post("/", json=rpc("GetTask", {"id": task["id"]})))):
        assert withheld(each["artifacts"][0]["parts"][0]) == "reader.not-allowed"
        assert each["history"][0]["parts"] == [own]


async def test_a_list_does_not_show_that_somebody_else_sent_the_same(net):
    await net.edge("billing")
    intake = net.plain("intake", "billing")
    task_of(await net.plain("physician", "billing").post("/", json=message(bill("overdue"))))
    task_of(await intake.post("/", json=message(text("overdue"))))
    (listed,) = task_of(await intake.post("/", json=rpc("ListTasks", {})))["tasks"]
    assert listed["history"][0]["parts"] == [text("overdue")]


async def test_an_agent_that_answers_a_message_with_somebody_elses_task_gives_nothing_away(net):
    agent = await net.edge("physician")
    owner, other = net.plain("intake", "physician"), net.plain("billing", "physician")
    theirs = task_of(await owner.post("/", json=message(text("private"))))
    # As an agent does that knows a repeat by its message id alone.
    agent.script = lambda call: {"task": theirs}
    response = await other.post("/", json=message(text("hi"), metadata={"purpose_of_use": "marketing"}))
    assert response.json()["error"]["code"] == -32001
    agent.script = None
    task_of(await owner.post("/", json=rpc("GetTask", {"id": theirs["id"]})))
    assert (await net.entries("physician"))[-1]["purpose"] == "treatment"


async def test_an_agent_that_always_answers_with_one_task_and_context_does_not_fill_the_store(net, monkeypatch):
    monkeypatch.setattr("partseal.node.tasks.MAX_TURNS", 3)
    agent = await net.edge("physician")
    agent.script = lambda call: {"task": TASK} if call["method"] == "SendMessage" else TASK
    owner, other = net.plain("intake", "physician"), net.plain("billing", "physician")
    store, longest, answers = net.node("physician").store, 0, []
    for _ in range(10):
        answers.append((await owner.post("/", json=message(text("hi")))).status_code)
        assert (await other.post("/", json=message(text("hi")))).json()["error"]["code"] == -32001
        longest = max(longest, len(await store.read(b"task\0physician\0" + TASK["id"].encode())))
    assert answers == [200] * 3 + [413] * 7 and longest <= 6
    assert await store.read(b"context\0physician\0" + TASK["contextId"].encode()) == [b"intake"]
    assert task_of(await owner.post("/", json=rpc("GetTask", {"id": TASK["id"]})))["id"] == TASK["id"]


async def test_a_fetch_keeps_the_purpose_and_patient_that_a_later_message_stated(net, connect):
    agent, client = await connect("radiologist", "physician")
    task = task_of(await client.post("/", json=message(text("hello"), metadata={})))
    agent.answer = lambda _: [scan()]
    stated = {"purpose_of_use": "treatment", "patient_id": "p-1"}
    task_of(await client.post("/", json=message(text("the scan"), metadata=stated, taskId=task["id"])))
    assert answer_of(await client.post("/", json=rpc("GetTask", {"id": task["id"]}))) == [scan()]
    assert "patient" in (await net.entries("physician"))[-1]


async def test_a_notice_comes_back_with_its_own_rule(net):
    edit_policy(net, add="\ndenied-parts: withhold\n")
    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    task = task_of(await net.plain("intake", "core-gateway").post("/to/physician/", json=message(scan())))
    assert withheld(task["history"][0]["parts"][0]) == "reader.not-allowed"


async def test_a_caller_that_is_revoked_while_the_agent_works_gets_no_reply(net, connect):
    agent, client = await connect("intake", "physician")

    async def script(call):
        with AuthorityAdmin(net.home) as admin:
            admin.revoke("intake")
        await net.node("physician").catch_up()
        return agent.usual(call)

    agent.script = script
    assert refusal(await client.post("/", json=message(text("hi")))) == (403, "principal.revoked")


async def leave_the_policy(net, node):
    edit_policy(net, "  intake:", "  outtake:")
    await net.node(node).policy.refresh()


async def test_a_stream_ends_when_its_caller_leaves_the_policy(net):
    agent = await net.edge("physician")

    async def script(call):
        await leave_the_policy(net, "physician")
        yield {"task": TASK | {"metadata": {"note": "private"}}}

    agent.script = script
    response = await net.plain("intake", "physician").post("/", json=stream())
    assert "principal.unknown" in response.text and "private" not in response.text


async def test_notifications_end_when_their_owner_leaves_the_policy(net, connect):
    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    await leave_the_policy(net, "billing")
    assert (await notify(status_update(task)), sink.posts) == (403, [])


async def test_a_principal_that_only_a_token_vouches_for_gets_its_notifications(net):
    async def as_the_tokens_holder(**_):
        return Caller(principal_from("visitor", {"clearance": "low"}), (), time.time() + 600)

    async def connect(sender, name, **settings):
        agent = await net.edge(name, **settings)
        net.node(name).authenticator.authenticate = as_the_tokens_holder
        return agent, net.plain(sender, name)

    sink, _, _, task, _, _, notify = await with_webhook(net, connect)
    assert await notify(artifact_update(task, [text("ready")], lastChunk=True)) == 204
    assert await notify(artifact_update(task, [bill()], lastChunk=True)) == 403
    assert chunks_of(sink.posts) == [text("ready")]


async def test_a_node_that_left_the_policy_cannot_carry_even_a_call_without_parts(net):
    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    client = net.sealing("intake", "physician", "core-gateway")
    assert (await client.get("/.well-known/agent-card.json")).status_code == 200
    edit_policy(net, "  core-gateway:", "  other-gateway:")
    await net.node("physician").policy.refresh()
    response = await client.get("/.well-known/agent-card.json")
    assert response.status_code == 403 and "principal.unknown" in response.text


async def test_of_two_callers_who_both_find_a_context_free_only_one_gets_it(net, monkeypatch):
    async def read(key):
        found = await real(key)
        if key.startswith(b"context"):
            await both_have_looked.wait()
        return found

    agent, store = await net.edge("physician"), net.node("physician").store
    real, both_have_looked = store.read, asyncio.Barrier(2)
    monkeypatch.setattr(store, "read", read)
    clients = [net.plain(name, "physician") for name in ("intake", "billing")]
    responses = await asyncio.gather(*(each.post("/", json=message(text("hi"), contextId="new")) for each in clients))
    assert {each.json().get("error", {}).get("code") for each in responses} == {None, -32001}
    assert len(agent.calls) == 1
