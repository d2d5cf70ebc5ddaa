"""A list's page token tells a caller nothing of other callers' tasks. The agent is the stock SDK's."""

import base64

import pytest

from partseal.model.errors import Unavailable
from tests.support.network import message, refusal, rpc, task_of, text
from tests.support.stock_agent import StockAgent


@pytest.fixture
async def clients(net, connect):
    _, own = await connect("intake", "physician", agent=StockAgent().app)
    return own, net.plain("billing", "physician")


async def start(client, **fields):
    return task_of(await client.post("/", json=message(text("hello"), **fields)))["id"]


async def page(client, **params):
    return task_of(await client.post("/", json=rpc("ListTasks", {"pageSize": 1, **params})))


async def rest_page(client, **params):
    return (await client.get("/rest/tasks", params={"pageSize": 1, **params})).raise_for_status().json()


@pytest.mark.parametrize("fetch", [page, rest_page])
async def test_paging_finds_all_of_the_callers_tasks_and_names_no_other(clients, fetch):
    own, other = clients
    ids = [await start(client) for client in (own, other, other, own, other, own)]
    pages = [await fetch(own)]
    while token := pages[-1].get("nextPageToken"):
        pages.append(await fetch(own, pageToken=token))
    assert [task["id"] for each in pages for task in each["tasks"]] == [ids[5], ids[3], ids[0]]
    for theirs in (ids[1], ids[2], ids[4]):
        assert theirs not in str(pages) and base64.b64encode(theirs.encode()).decode() not in str(pages)


async def test_a_token_that_the_caller_was_not_handed_is_refused_whether_its_task_exists_or_not(clients):
    own, other = clients
    theirs = [await start(other), await start(other)]
    handed = (await page(other))["nextPageToken"]
    for token in (handed, *(base64.b64encode(name.encode()).decode() for name in (theirs[0], "no-such-task"))):
        assert refusal(await own.post("/", json=rpc("ListTasks", {"pageToken": token}))) == (400, "page.unknown")
    assert [task["id"] for task in (await page(other, pageToken=handed))["tasks"]] == theirs[:1]


async def test_somebody_elses_context_is_listed_like_one_that_does_not_exist(clients):
    own, other = clients
    for _ in range(2):
        await start(other, contextId="theirs")
    assert await page(own, contextId="theirs") == await page(own, contextId="nobodys")
    assert (await page(other, contextId="theirs"))["nextPageToken"]


@pytest.mark.parametrize("failing", ["read", "put"])
async def test_no_page_is_given_while_its_token_cannot_be_looked_up_or_kept(net, clients, monkeypatch, failing):
    async def down(key, *rest):
        if key.startswith(b"page"):
            raise Unavailable("state.unavailable")
        return await real(key, *rest)

    own, _ = clients
    for _ in range(3):
        await start(own)
    asked = rpc("ListTasks", {"pageSize": 1, "pageToken": (await page(own))["nextPageToken"]})
    store = net.node("physician").store
    real = getattr(store, failing)
    monkeypatch.setattr(store, failing, down)
    assert refusal(await own.post("/", json=asked)) == (503, "state.unavailable")
