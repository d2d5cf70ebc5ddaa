"""A running gateway's log under a full disk, kill -9 and a flood."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from partseal.audit.floods import SINGLY
from partseal.keys.authority.operations import AuthorityAdmin
from tests.support.authority import eventually
from tests.support.fleet import hello, ids_given, load, more
from tests.support.network import refusal, task_of


def allowed_requests(site):
    entries = site.entries("radiologist", "decision")
    return {each["message_id"] for each in entries if (each["direction"], each["decision"]) == ("request", "allow")}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limits")
def test_a_full_disk_gives_503_and_the_node_recovers_by_itself(site, partseal):
    agent = site.edge("radiologist")
    site.wait()
    clients = [site.client("intake", "radiologist", timeout=30) for _ in range(4)]
    with load(*clients) as outcomes:
        more(outcomes, 20)
        # No file can be written at all: neither the log, nor the state, nor the one that standard error goes to.
        usual = resource.prlimit(site.pid("radiologist"), resource.RLIMIT_FSIZE)
        resource.prlimit(site.pid("radiologist"), resource.RLIMIT_FSIZE, (1, usual[1]))
        eventually(lambda: [status for _, status in outcomes[-20:]] == [503] * 20)
        assert refusal(hello(clients[0])) == (503, "audit.unavailable")
        assert not site.ready("radiologist")
        resource.prlimit(site.pid("radiologist"), resource.RLIMIT_FSIZE, usual)
        more(outcomes, 20)
    assert {status for _, status in outcomes} == {200, 503}
    assert site.ready("radiologist")
    assert set(ids_given(agent)) <= allowed_requests(site)
    assert site.entries("radiologist", "outage")
    assert partseal("audit", "verify", "--home", site.home).code == 0


def test_after_kill_9_under_load_all_that_was_delivered_is_in_the_log_and_stays_a_repeat(site, partseal):
    agent = site.edge("radiologist")
    site.wait()
    clients = [site.client("intake", "radiologist") for _ in range(8)]
    with load(*clients) as outcomes:
        for _ in range(3):
            more(outcomes, 50)
            site.kill("radiologist")
            assert set(ids_given(agent)) <= allowed_requests(site)
            last = ids_given(agent)[-8:]
            site.edge("radiologist")
            site.wait()
            assert {hello(site.client("intake", "radiologist"), messageId=each).status_code for each in last} == {409}
    assert {status for _, status in outcomes} == {200, 0}
    assert {sent for sent, status in outcomes if status == 200} <= set(ids_given(agent)) <= allowed_requests(site)
    assert partseal("audit", "verify", "--home", site.home).code == 0


def test_a_flood_of_failed_authentications_is_counted_and_not_stored(site):
    flood, revoked = 400, [site.client("physician", "radiologist") for _ in range(4)]
    with AuthorityAdmin(site.home) as admin:
        admin.revoke("physician")
    site.edge("radiologist")
    site.wait()
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda client: {hello(client).status_code for _ in range(flood // 4)}, revoked)
        task_of(hello(honest := site.client("intake", "radiologist")))
        assert [*answers] == [{401}] * 4
    for client in (honest, *revoked):
        client.close()
    site.stop()
    failures = site.entries("radiologist", "authentication")
    assert sum(entry.get("detail", {}).get("count", 1) for entry in failures) == flood
    assert len(failures) <= 2 * (SINGLY + 1)  # a slow machine may take two periods
    assert len(site.entries("radiologist", "decision")) == 2
