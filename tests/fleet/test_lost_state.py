"""A state store that is down, or that comes back empty."""

import json
import time

from tests.support.authority import eventually
from tests.support.fleet import hello, id_of, ids_given
from tests.support.network import message, refusal, rpc, task_of, text
from tests.support.valkey import Valkey

LOST = (503, "state.lost")
NOT_FOUND = -32001


def test_a_store_that_is_down_gives_503_and_one_that_comes_back_empty_is_noticed(back_end, partseal):
    with back_end() as (site, twice):
        node = twice("radiologist", limits={"clock-skew": 1})
        site.wait()
        clients, strangers = node.clients("intake"), node.clients("physician")
        plain, sealed = message(text("hello")), site.sealed("radiologist")
        task = task_of(clients[0].post("/", json=plain))
        assert sealed.post(clients[1]).status_code == 200

        with node.store_down():
            for client in clients:
                assert refusal(hello(client)) == (503, "state.unavailable")
            eventually(lambda: not any(map(site.ready, node.places)))
        eventually(lambda: all(map(site.ready, node.places)))
        assert ids_given(node.agent) == [id_of(plain), sealed.id]
        assert [refusal(client.post("/", json=plain))[0] for client in clients] == [409, 409]

        node.empty_store()
        eventually(lambda: all("state.lost" in site.readiness(each).text for each in node.places))
        eventually(lambda: not any(map(site.ready, node.places)))  # each worker notices by itself
        for client, stranger in zip(clients, strangers, strict=True):
            assert refusal(sealed.post(client)) == refusal(client.post("/", json=plain)) == LOST
            assert refusal(hello(client)) == LOST
            assert_nobodys(stranger, task)
        assert ids_given(node.agent) == [id_of(plain), sealed.id]

        # A manifest from after the loss, by more than clocks may differ, cannot be a repeat.
        time.sleep(2.1)
        assert [site.sealed("radiologist").post(client).status_code for client in clients] == [200, 200]

        settings = ("--config", site.folder / "nodes" / f"{node.places[0]}.json", "--json")
        assert partseal("state", "status", *settings).code == 1
        assert json.loads(partseal("state", "accept-loss", *settings).out)["accepted"]
        eventually(lambda: all(map(site.ready, node.places)))
        for client, stranger in zip(clients, strangers, strict=True):
            task_of(hello(client))
            assert stranger.post("/", json=rpc("GetTask", {"id": task["id"]})).json()["error"]["code"] == NOT_FOUND
        assert site.entries("radiologist", "state-loss-accepted", node.log)


def test_a_loss_while_the_node_was_down_is_noticed_and_ends_with_the_replay_window(site):
    window = 3
    with Valkey(site.folder) as valkey:
        site.edge("radiologist", state=valkey.url)
        site.wait()
        client = site.client("intake", "radiologist")
        task_of(hello(client))
        site.kill("radiologist")
        valkey.stop()
        site.edge("radiologist", state=valkey.url, limits={"replay-window": window})
        site.wait()
        assert refusal(hello(client)) == (503, "state.unavailable")
        back = time.time()
        valkey.start()
        eventually(lambda: hello(client).status_code == 200)
        assert time.time() > back + window


def assert_nobodys(stranger, task):
    for response in (
        stranger.post("/", json=rpc("GetTask", {"id": task["id"]})),
        hello(stranger, taskId=task["id"]),
        hello(stranger, contextId=task["contextId"]),
    ):
        assert response.json()["error"]["code"] == NOT_FOUND
    assert not stranger.post("/", json=rpc("ListTasks", {})).json()["result"].get("tasks")
