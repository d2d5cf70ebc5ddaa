"""A caller can tell whether its agent ran, which task its lost reply was about, and that a card is unchanged."""

import pytest

from tests.support.network import bill, events_of, message, refusal, rpc, scan, task_of, text
from tests.support.streams import stream

CARD = "/.well-known/agent-card.json"


def details(body):
    return body["error"]["data"][0]["metadata"]


async def test_a_refused_reply_says_that_the_agent_ran_and_a_refused_request_does_not(connect):
    agent, client = await connect("intake", "physician")
    assert "agentRan" not in details((await client.post("/", json=message(bill()))).json())
    agent.answer = lambda _: [bill()]
    assert details((await client.post("/", json=message(text("hi")))).json())["agentRan"] == "true"
    assert details(events_of(await client.post("/", json=stream()))[-1])["agentRan"] == "true"
    agent.script = lambda _: (200, {}, b"<html>")
    assert details((await client.post("/", json=message(text("hi")))).json())["agentRan"] == "true"


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_repeat_is_told_which_task_its_message_began(connect, method):
    agent, client = await connect("intake", "physician")
    sent = message(text("hi"), method=method)
    await client.post("/", json=sent)
    again = await client.post("/", json=sent)
    assert refusal(again) == (409, "message.replayed") and [details(again.json())["taskId"]] == [*agent.tasks]
    assert task_of(await client.post("/", json=rpc("GetTask", {"id": details(again.json())["taskId"]})))["artifacts"]


async def test_a_card_has_an_etag_that_changes_with_it(connect):
    agent, client = await connect("intake", "physician")
    etag = (await client.get(CARD)).headers["etag"]
    for known in (etag, f'"other", W/{etag}'):
        same = await client.get(CARD, headers={"if-none-match": known})
        assert (same.status_code, same.content, same.headers["etag"]) == (304, b"", etag)
    agent.card["description"] = "new"
    changed = await client.get(CARD, headers={"if-none-match": etag})
    assert changed.json()["description"] == "new" and changed.headers["etag"] != etag


async def test_a_missing_purpose_is_told_from_a_wrong_one(net):
    await net.edge("radiologist")
    for metadata in ({}, {"purpose_of_use": "marketing"}):
        response = await net.plain("intake", "radiologist").post("/", json=message(scan(), metadata=metadata))
        assert refusal(response) == (403, "purpose.not-allowed")
        assert ("no purpose is stated" in response.text) == (not metadata)
