import json

import pytest

from partseal.audit.query import entries_of
from partseal.keys.home import Folder
from tests.support.clinic import make_home
from tests.support.valkey import Valkey


@pytest.fixture
def node(tmp_path):
    return "--home", make_home(tmp_path), "--as", "node"


def test_a_loss_is_reported_until_it_is_accepted_and_the_acceptance_is_audited(partseal, node):
    folder = Folder.find(node[1], "node")
    assert partseal("state", "status", *node).code == 0
    assert "no loss to accept" in partseal("state", "accept-loss", *node).out
    folder.state_db.unlink()

    lost = partseal("state", "status", *node, "--json")
    assert (lost.code, json.loads(lost.out)["refusing_plain_peers"]) == (1, True)
    assert "accept-loss" in partseal("state", "status", *node).out
    accepted = json.loads(partseal("state", "accept-loss", *node, "--json").out)
    assert (accepted["accepted"], accepted["lost_at"]) == (True, json.loads(lost.out)["lost_at"])
    assert partseal("state", "status", *node).code == 0
    [entry] = entries_of(folder.audit_db, "node")
    assert (entry["event"], entry["detail"]) == ("state-loss-accepted", {"lost_at": accepted["lost_at"]})


def test_the_commands_follow_the_nodes_settings_to_valkey(partseal, node, tmp_path, monkeypatch):
    with Valkey(tmp_path, "--requirepass", "hunter2") as server:
        monkeypatch.setenv("PARTSEAL_STATE", server.url.replace("//", "//:hunter2@"))
        assert partseal("state", "status", *node).out.startswith(f"{server.url} answers")
        server.stop()
        down = partseal("state", "accept-loss", *node)
        assert (down.code, down.out) == (1, "")
        assert "does not answer" in down.err
        assert "hunter2" not in down.err
        server.start()
        assert partseal("state", "status", *node).code == 1
        monkeypatch.setenv("PARTSEAL_LIMITS_REPLAY_WINDOW", "0.001ms")
        assert partseal("state", "status", *node).code == 0
