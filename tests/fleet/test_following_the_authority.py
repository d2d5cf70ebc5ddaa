"""Gateways that run from their own folders, and hear of changes only from `partseal authority serve`."""

import time

from partseal.keys.home import Folder
from tests.support.authority import authority_at, eventually
from tests.support.fleet import hello
from tests.support.network import refusal, task_of

TO = "/to/radiologist/"


def test_nodes_work_on_without_the_authority_until_they_are_stale_and_obey_its_revocations(site, partseal):
    (site.home / "authority" / "settings.yaml").write_text("staleness: 60s\n")  # the least that can be set
    folders = {name: site.copy_of(name, name) for name in ("intake", "radiologist")}
    sealing, physician = site.client("intake", "intake"), site.client("physician", "radiologist")
    port, url = site.port("authority"), site.url("authority")

    def fresh_until(name):
        return Folder.find(folders[name], name).roster().fresh_until

    with authority_at(site.home, port=port):
        agent = site.edge("radiologist", home=folders["radiologist"], authority=url)
        site.gateway("intake", home=folders["intake"], authority=url, peers=site.urls("radiologist"))
        site.wait()
        task_of(hello(sealing, TO))
        task_of(hello(physician))
        assert partseal("authority", "revoke", "physician", "--home", site.home).code == 0
        eventually(lambda: hello(physician).status_code == 401)
        task_of(hello(sealing, TO))  # in the new epoch

    worked = False
    while time.time() < min(map(fresh_until, folders)) - 10:
        task_of(hello(sealing, TO))
        worked = True
        time.sleep(2)
    assert worked and fresh_until("intake") < time.time() + 60
    time.sleep(max(0, fresh_until("intake") + 0.1 - time.time()))
    given = len(agent.calls)
    assert refusal(hello(sealing, TO)) == (503, "keys.stale")
    assert hello(physician).status_code == 401
    assert len(agent.calls) == given

    with authority_at(site.home, port=port):
        eventually(lambda: hello(sealing, TO).status_code == 200)
