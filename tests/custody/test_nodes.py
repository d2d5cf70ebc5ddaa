"""Nodes whose signing keys are in custody."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from joserfc.jwk import KeySet

from partseal.audit.backends import open_store
from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.audit.tree import Tree
from partseal.custody import keys
from partseal.custody.keys import HeldKey
from partseal.custody.urls import KeyUrl
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.keys.renewal import renew
from partseal.node import readiness
from partseal.protocols.a2a.card_signatures import is_signed_by
from tests.support.network import SCAN, Agent, content_of, events_of, message, refusal, scan, task_of, text
from tests.support.programs import free_port, serving

CARD = "/.well-known/agent-card.json"


def move_in(home, custodian, *names):
    with AuthorityAdmin(home) as admin:
        for name in names:
            renew(Folder.find(home, name), admin.answer, rotate=True, signing_key=custodian.url())


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.05)


def covered(path, node):
    with open_store(path, node) as store:
        return Tree(store).latest().size == store.size()


async def test_parts_hops_cards_and_checkpoints_are_signed_off_the_event_loop(net, custodian, partseal, monkeypatch):
    names = ("intake", "core-gateway", "radiologist")
    move_in(net.home, custodian, *names)
    on_loop, sign = [], HeldKey.sign

    def watched(key, data):
        if threading.current_thread() is threading.main_thread():
            on_loop.append(data)
        return sign(key, data)

    monkeypatch.setattr(HeldKey, "sign", watched)
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    client, plain = net.sealing("intake", "radiologist", "core-gateway"), net.plain("intake", "radiologist")
    task_of(await client.post("/", json=message(text("see the scan"), scan())))
    assert content_of(agent.parts[1]) == SCAN
    assert len(events_of(await client.post("/", json=message(scan(), method="SendStreamingMessage")))) == 3
    task_of(await plain.post("/", json=message(scan())))
    assert (await client.get(CARD)).status_code == 200
    card, published = (await plain.get(CARD)).json(), net.node("radiologist").cards.signer.public_keys()
    trusted = KeySet.import_key_set(published)
    assert is_signed_by(card, card, trusted)
    assert trusted.keys[0].public_key.public_bytes_raw() == net.node("radiologist").keys.keyring.signing.held.public
    await until(lambda: covered(Folder.find(net.home, "radiologist").audit_db, "radiologist"))
    assert on_loop == []
    await net.close()
    assert partseal("audit", "verify", "--home", net.home).code == 0


async def test_an_outage_refuses_what_needs_a_signature_and_ends_by_itself(net, custodian, monkeypatch):
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    move_in(net.home, custodian, "radiologist")
    node = net.node("radiologist")
    await until(lambda: node.sealer.keyring.signing.held)
    client, plain = net.sealing("intake", "radiologist", "core-gateway"), net.plain("intake", "radiologist")
    with custodian.frozen(), monkeypatch.context() as patch:
        patch.setattr(keys, "TIMEOUT", 0.2)
        card = await plain.get(CARD)
        assert card.status_code == 503 and "custody.unavailable" in card.text
        assert [cause for cause in readiness.causes() if cause.startswith("custody.unavailable: the key")]
        delivered = len(agent.calls)
        assert refusal(await client.post("/", json=message(text("hello")))) == (503, "custody.unavailable")
        assert len(agent.calls) == delivered, "the agent ran, though its reply could not be signed"
        task_of(await plain.post("/", json=message(text("hello"))))
    await until(lambda: not readiness.causes() and covered(node.folder.audit_db, "radiologist"))
    task_of(await client.post("/", json=message(scan())))


async def test_no_entry_waits_for_a_checkpoint(transit, tmp_path):
    key = HeldKey.provide(KeyUrl.parse(transit.url()), "ed25519")
    with AuditLog.open(tmp_path / "a.db", node="a", signing_seed=key, digest_key=bytes(32)) as log, transit.frozen():
        await log.tick()
        await until(lambda: log._signing)
        await log.record(Entry("decision", "allow"))
        assert log._signing.is_alive() and log.healthy
    assert covered(tmp_path / "a.db", "a")


async def test_several_workers_sign(net, custodian, partseal):
    move_in(net.home, custodian, "radiologist")
    upstream, port = await net.serve("agent", Agent()), free_port()
    command = [sys.executable, "-m", "partseal", "gateway", "--home", net.home, "--as", "radiologist", "--workers", 2]

    def fetch(_):
        with httpx.Client(verify=net.client_tls("intake"), trust_env=False, timeout=90) as client:
            return client.get(f"https://127.0.0.1:{port}{CARD}").json()["signatures"][0]["signature"]

    def signatures():
        options = ["--listen", f"127.0.0.1:{port}", "--upstream", upstream]
        with serving([*command, *options], port), ThreadPoolExecutor(8) as pool:
            return set(pool.map(fetch, range(32)))

    assert len(await asyncio.to_thread(signatures)) == 1
    assert covered(Folder.find(net.home, "radiologist").audit_db, "radiologist")
    assert partseal("audit", "verify", "--home", net.home).code == 0
