"""Real nodes that run from their own folders, far from HOME, and follow the authority's service."""
# ruff: noqa: F811

import asyncio
import json
import os
import sys

from partseal.keys.authority.operations import AuthorityAdmin
from tests.support.authority import authority_at, moved_out
from tests.support.network import (  # noqa: F401
    SCAN,
    Agent,
    content_of,
    edit_policy,
    hospital_home,
    message,
    net,
    refusal,
    scan,
    task_of,
    text,
)
from tests.support.programs import free_port, serving


def far_client(net, name, to, url, **settings):
    home = net.home
    net.home = moved_out(home, name).path
    try:
        return net.sealing(name, to, peers={to: url}, routes={}, **settings)
    finally:
        net.home = home


async def test_a_gateway_runs_from_its_folder_alone_and_learns_of_changes(net):
    agent, port, plain = Agent(), free_port(), net.plain("physician")
    folder, url = moved_out(net.home, "radiologist"), f"https://127.0.0.1:{port}"
    command = [sys.executable, "-m", "partseal", "gateway", "--home", folder.path, "--as", "radiologist"]
    command += ["--listen", f"127.0.0.1:{port}", "--upstream", await net.serve("agent", agent)]
    with (
        authority_at(net.home) as authority,
        serving(command, port, env=os.environ | {"PARTSEAL_AUTHORITY": authority}),
    ):
        task_of(await plain.post(url, json=message(text("hello"))))
        with AuthorityAdmin(net.home) as admin:
            admin.revoke("physician")
            admin.rotate()
        # The sender is already in the new era, so the gateway has to catch up within this one call.
        intake = far_client(net, "intake", "radiologist", url, authority=authority)
        task_of(await intake.post("/", json=message(scan())))
        assert content_of(agent.parts[0]) == SCAN
        assert refusal(await plain.post(url, json=message(text("hello again"))))[0] == 401


async def test_a_node_that_has_not_heard_from_the_authority_for_too_long_does_not_seal(net):
    with AuthorityAdmin(net.home) as admin, admin.changing() as change:
        change.now -= 2 * 86400
        change.sign_anyway = True
    agent = await net.edge("radiologist")
    intake = far_client(
        net, "intake", "radiologist", net.url("radiologist"), authority=f"https://127.0.0.1:{free_port()}"
    )
    assert refusal(await intake.post("/", json=message(scan()))) == (503, "keys.stale") and not agent.calls


async def test_the_glass_is_broken_on_a_scan_that_a_relay_holds(net, partseal, tmp_path):
    edit_policy(net, "# emergency:", "emergency:")
    relay = await net.edge("coordinator")
    task_of(await net.sealing("intake", "coordinator").post("/", json=message(scan())))
    (tmp_path / "held").write_bytes(content_of(relay.parts[0]))
    usual = (tmp_path / "held", "--home", net.home, "--as", "physician", "--out", tmp_path / "scan")
    assert partseal("open", *usual).code == 1
    ran = await asyncio.to_thread(partseal, "authority", "emergency", *usual, "--reason", "unconscious", "--json")
    assert ran.code == 0 and (tmp_path / "scan").read_bytes() == SCAN
    assert partseal("audit", "review", json.loads(ran.out)["audit_id"], "--home", net.home, "--note", "fine").code == 0
