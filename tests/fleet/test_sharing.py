"""Two workers on SQLite, and two replicas on Valkey and PostgreSQL, behave as one node."""

import io
import json
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import pytest

from partseal.crypto.permits import issue_permit
from partseal.model.part import Part
from tests.support.authority import eventually
from tests.support.fleet import hello, id_of, ids_given, load, more
from tests.support.network import bill, message, refusal, rpc, task_of, text

BURST = 6
NOT_FOUND = -32001


@pytest.fixture(scope="module")
def nodes(back_end):
    with back_end() as (site, twice):
        radiologist = twice("radiologist", registry="radiologist")
        peers = {"radiologist": site.url(radiologist.places[0])}
        transcriber = twice("transcriber", peers=peers, limits={"rate": 0.001, "burst": BURST})
        site.wait()
        yield radiologist, transcriber


@pytest.fixture
def node(nodes):
    return nodes[0]


def test_a_message_replayed_to_the_other_is_refused(node):
    one, other = node.clients("intake")
    plain, sealed = message(text("hello")), node.site.sealed("radiologist")
    task_of(one.post("/", json=plain))
    assert sealed.post(other).status_code == 200
    assert refusal(other.post("/", json=plain)) == refusal(sealed.post(one)) == (409, "message.replayed")
    assert [ids_given(node.agent).count(each) for each in (id_of(plain), sealed.id)] == [1, 1]


def test_a_message_sent_to_both_at_once_runs_once(node):
    clients = node.clients("intake")
    for client in clients:
        task_of(hello(client))
    with ThreadPoolExecutor(2) as pool:
        for _ in range(25):
            sent = message(text("hello"))
            racing = [pool.submit(client.post, "/", json=sent) for client in clients]
            assert sorted(each.result().status_code for each in racing) == [200, 409]
            assert ids_given(node.agent).count(id_of(sent)) == 1


def test_a_task_and_its_context_have_the_same_owner_at_both(node):
    (one, other), (_, stranger) = node.clients("intake"), node.clients("physician")
    task = task_of(hello(one))
    get = rpc("GetTask", {"id": task["id"]})
    assert stranger.post("/", json=get).json()["error"]["code"] == NOT_FOUND
    assert hello(stranger, contextId=task["contextId"]).json()["error"]["code"] == NOT_FOUND
    assert task_of(other.post("/", json=get))["history"][0]["parts"] == [text("hello")]
    assert task_of(hello(other, contextId=task["contextId"]))["contextId"] == task["contextId"]


def test_the_pieces_of_a_split_message_meet(node):
    one, other = node.clients("intake")
    whole, half = (node.site.sealed("radiologist", Part("text", "first"), Part("text", "last")) for _ in range(2))
    for client in (one, other):
        task_of(hello(client))
    assert whole.post(one, carries=(0,), lead=False).status_code == 202
    assert whole.post(other, carries=(1,)).status_code == 200
    assert node.agent.parts == [text("first"), text("last")]
    assert refusal(half.post(other, carries=(1,))) == (403, "part.missing")


def test_a_permit_used_at_one_is_spent_at_the_other(nodes):
    radiologist, transcriber = nodes
    with wave.open(recording := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    sent = transcriber.site.sealed("radiologist", Part("raw", recording.getvalue(), "audio/wav"))
    job = {"operation": "transcribe", "parameters": {}, "produces": ("text/plain",), "max_size": 1000}
    parties = {"transformer": "transcriber", "recipient": "radiologist"}
    permit = issue_permit(sent.sealer, *sent.envelopes, **job, **parties, expires=int(time.time()) + 600)
    first, second = (sent.post(each, via="transcriber", permits={0: permit}) for each in transcriber.clients("intake"))
    assert first.status_code == 200, first.text
    assert radiologist.agent.parts[0]["text"] == "noted"
    assert refusal(second) == (403, "transform.not-permitted") and "used already" in second.text
    assert len(transcriber.agent.messages) == 1


def test_a_rate_limit_counts_a_principals_calls_at_both(nodes):
    clients = nodes[1].clients("researcher")
    statuses = [clients[number % 2].options("/").status_code for number in range(BURST + 2)]
    assert statuses == [204] * BURST + [429] * 2
    assert nodes[1].clients("billing")[0].options("/").status_code == 204


def test_a_card_registered_at_one_is_listed_by_the_other(node):
    one, other = node.clients("physician")
    assert "physician" not in other.get("/partseal/registry").json()
    card = {"name": "physician", "defaultInputModes": ["image/png"]}
    assert one.post("/partseal/registry", json=card).status_code == 204
    assert "image/png" in json.dumps(other.get("/partseal/registry").json()["physician"])


def test_both_write_one_log_that_verifies_and_can_be_searched(node, partseal):
    clients, forbidden = node.clients("intake"), message(bill())
    assert [refusal(client.post("/", json=forbidden)) for client in clients] == [(403, "reader.not-allowed")] * 2
    with load(*clients) as outcomes:
        more(outcomes, 100)
    assert {status for _, status in outcomes} == {200}

    where = ("--home", node.site.home, "--json", *(("--log", node.log) if node.log else ()))
    found = partseal("audit", "query", *where, "--node", "radiologist", "--event", "decision").out.splitlines()
    decided = [(entry.get("message_id"), entry["decision"]) for entry in map(json.loads, found)]
    assert decided.count((id_of(forbidden), "deny")) == 2
    assert all(decided.count((sent, "allow")) == 2 for sent, _ in outcomes)  # the request and its reply
    verified = partseal("audit", "verify", *where)
    (log,) = [each for each in json.loads(verified.out)["logs"] if each["node"] == "radiologist"]
    assert verified.code == 0 and log["entries"] > len(decided)


def test_while_the_log_is_down_nothing_is_delivered_and_then_the_node_recovers(node):
    clients, sent = node.clients("intake"), message(text("hello"))
    for client in clients:
        task_of(hello(client))
    given = len(node.agent.calls)
    with node.log_down(), ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(clients[0].post, "/", json=sent), pool.submit(hello, clients[1])]
        assert [refusal(each.result()) for each in answers] == [(503, "audit.unavailable")] * 2
        eventually(lambda: not any(map(node.site.ready, node.places)))
    assert len(node.agent.calls) == given
    eventually(lambda: all(map(node.site.ready, node.places)))
    for client in clients:
        eventually(lambda client=client: hello(client).status_code == 200)
    task_of(clients[1].post("/", json=sent))  # it never ran, so it is no repeat
    assert node.site.entries("radiologist", "outage", node.log)
