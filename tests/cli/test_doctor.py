"""`partseal doctor`: each check, with the thing broken."""

import asyncio
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from email.utils import formatdate
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import pytest

from partseal.adapters.doctor import exposure
from partseal.adapters.doctor.examination import examine
from partseal.adapters.launch.home import HOME, prepare
from partseal.adapters.launch.providers import PROVIDERS
from partseal.crypto.certificates import renewal_time
from partseal.crypto.roster import Roster
from partseal.keys.authority.founding import create_home
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.settings.config import load_config
from tests.support import outbound
from tests.support.authority import authority_at
from tests.support.openai_mock import OpenAIMock
from tests.support.outbound import KEY, Server, service
from tests.support.valkey import Valkey

outbound_home, plain_net = outbound.outbound_home, outbound.net
NOWHERE = "127.0.0.1:1"


@pytest.fixture
def net(plain_net):
    (plain_net.home / "real.key").chmod(0o600)
    return plain_net


async def amiss(net, **settings):
    """Return the status and text of each check that is not well."""
    found = await asyncio.to_thread(asyncio.run, examine(load_config(home=net.home, name="agent", **settings)))
    assert all(each.advice for each in found if each.status != "ok")
    return {each.check: f"{each.status}: {each.text}" for each in found if each.status != "ok"}


def own(net, name):
    return net.home / "principals" / "agent" / name


def files_under(folder):
    return {each: each.is_file() and (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.rglob("*")}


async def once_started(net):
    await net.gateway("agent")
    await net.stop("agent")


async def test_a_sound_set_up_has_no_fault_and_is_left_as_it_was(net):
    await net.edge("peer")
    services = {"api": await service(net, "api", OpenAIMock(KEY), "openai")}
    settings = {"services": services, "peers": net.urls("peer"), "upstream": await net.serve("own", Server())}
    assert await amiss(net, **settings) == {}
    await net.gateway("agent")
    assert await amiss(net, **settings) == {}
    await net.stop("agent")
    await net.stop("peer")
    before = files_under(net.home)
    assert await amiss(net) == {} and files_under(net.home) == before


def test_it_finds_what_run_made_and_exits_1_on_a_fault(partseal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert partseal("doctor").code == 2
    for provider in PROVIDERS.values():
        for variable in (*provider.url_variables, *provider.key_variables, *provider.bearer_variables):
            monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{NOWHERE}")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    prepare(HOME, None)
    monkeypatch.delenv("OPENAI_API_KEY")
    ran, said = partseal("doctor"), json.loads(partseal("doctor", "--json").out)
    assert ran.code == 1 and f"fault   service     openai at http://{NOWHERE}" in ran.out and "what to do" in ran.out
    assert "OPENAI_API_KEY, the key of openai, is not set" in ran.out and (said["faults"], said["warnings"]) == (1, 1)
    (HOME / "providers.yaml").write_text("{}")
    assert partseal("doctor").code == 0


def swapped(name):
    return lambda net: shutil.copyfile(net.home / "principals" / "peer" / name, own(net, name))


def revoked(net):
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("agent")


def of_another_ca(net):
    create_home(other := net.home.with_name("other"), net.home / "policy.yaml", authority_only=True)
    shutil.copyfile(other / "ca.pem", own(net, "ca.pem"))


def edited(old, new):
    return lambda net: (path := net.home / "policy.yaml").write_text(path.read_text().replace(old, new))


def cut_short(net):
    with closing(sqlite3.connect(own(net, "audit.db"))) as log, log:
        log.execute("DELETE FROM entries")


BREAKS = {
    "secrets gone": (lambda net: own(net, "secrets.cbor").unlink(), "keys", "fault: "),
    "secrets damaged": (lambda net: own(net, "secrets.cbor").write_text("x"), "keys", "fault: "),
    "grant gone": (lambda net: own(net, "grant.cbor").unlink(), "keys", "fault: its attribute keys are missing"),
    "revoked": (revoked, "keys", "fault: agent is revoked"),
    "another's key": (swapped("key.pem"), "certificate", "fault: "),
    "another CA": (of_another_ca, "certificate", "fault: no CA in"),
    "open to all": (lambda net: own(net, "key.pem").chmod(0o644), "secrets", "fault: "),
    "in git": (lambda net: subprocess.run(["git", "init", "-q", net.home], check=True), "secrets", "fault: git would"),
    "policy broken": (edited("readers: org:mercy", "reeders: org:mercy"), "policy", "fault: "),
    "not a principal": (edited("  agent:", "  other:"), "policy", "fault: it has no principal agent"),
    "policy waits": (edited("us-ssn", "email"), "policy", "warning: an edit is not in force"),
    "lookalike": (edited("agent: {org: mercy,", "agent: {org: mercy.,"), "policy", "warning: "),
    "log gone": (lambda net: own(net, "audit.db").unlink(), "audit", "fault: the log is gone"),
    "log damaged": (lambda net: own(net, "audit.db").write_text("x" * 9000), "audit", "fault: "),
    "log cut short": (cut_short, "audit", "fault: the audit log ends at entry 0"),
    "state gone": (lambda net: own(net, "state.db").unlink(), "state", "fault: "),
    "state damaged": (lambda net: own(net, "state.db").write_text("x" * 9000), "state", "fault: "),
}


@pytest.mark.parametrize("name", BREAKS)
async def test_a_broken_file_is_found(net, name):
    damage, check, said = BREAKS[name]
    await once_started(net)
    damage(net)
    before = files_under(net.home)
    assert (await amiss(net))[check].startswith(said) and files_under(net.home) == before


@pytest.mark.parametrize(
    ("settings", "check", "said"),
    [
        ({"shadow": True}, "policy", "warning: shadow mode"),
        ({"audit": "/absent/audit.db"}, "audit", "lies in no folder"),
        ({"audit": f"postgresql://u:the-password@{NOWHERE}/log"}, "audit", "fault: "),
        ({"state": f"valkey://:the-password@{NOWHERE}"}, "state", "Valkey does not answer"),
        ({"peers": {"peer": f"https://{NOWHERE}"}}, "peer", "took no connection"),
        ({"authority": f"https://{NOWHERE}"}, "authority", "took no connection"),
        ({"witnesses": [f"http://{NOWHERE}"]}, "peer", "takes no connection"),
        ({"upstream": f"http://{NOWHERE}"}, "agent", "takes no connection"),
        ({"upstream_key_file": "absent.key"}, "keys", "cannot read the upstream-key-file"),
        ({"services": {"api": {"dialect": "mcp", "command": ["./absent"]}}}, "service", "was not found"),
        ({"services": {"api": {"dialect": "mcp", "url": f"http://{NOWHERE}", "key-file": "absent"}}}, "keys", "absent"),
    ],
)
async def test_a_bad_setting_is_found(net, settings, check, said):
    found = await amiss(net, **settings)
    assert said in found[check] and "the-password" not in str(found)


async def test_a_valkey_that_evicts_is_found_and_nothing_is_written_to_it(net, tmp_path):
    with Valkey(tmp_path) as server:
        assert await amiss(net, state=server.url) == {} and server.run("DBSIZE") == "0"
        server.run("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        assert await amiss(net, state=server.url) == {"state": "fault: Valkey may evict records"}


async def test_a_full_disk_is_found(net, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert "0 MiB left" in (await amiss(net))["audit"]


async def test_a_wrong_clock_is_found(net, monkeypatch):
    await once_started(net)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now - 86400)
    found = await asyncio.to_thread(asyncio.run, examine(load_config(home=net.home, name="agent")))
    faults = " ".join(each.text for each in found if each.status == "fault")
    assert "not valid yet" in faults and "the roster was signed" in faults and "last entry was made" in faults
    monkeypatch.setattr(time, "time", lambda: now + 3000 * 86400)
    found = await amiss(net, authority=f"https://{NOWHERE}")
    assert "expired on" in found["certificate"] and "stale" in found["keys"]


async def test_a_neighbours_clock_is_compared(net):
    async def late(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.1 204 \r\ndate: {formatdate(time.time() - 3600, usegmt=True)}\r\n\r\n".encode())
        writer.close()

    async with await asyncio.start_server(late, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert (
            "seconds behind this one" in (await amiss(net, services={"api": {"dialect": "mcp", "url": url}}))["clock"]
        )


async def test_a_wrong_peer_and_a_refused_key_are_found(net):
    await net.edge("vendor")
    services = {"api": await service(net, "api", OpenAIMock("another key"), "openai")}
    found = await amiss(net, peers={"peer": net.url("vendor")}, services=services)
    assert "did not prove in TLS" in found["peer"] and "refuses its key" in found["service"] and KEY not in str(found)


async def test_a_peer_that_has_revoked_this_node_is_found(net):
    revoked(net)
    await net.edge("peer")
    assert (await amiss(net, peers=net.urls("peer")))["peer"].startswith("fault: ")


async def test_a_running_authority_is_no_fault_and_its_address_is_not_kept(net):
    with authority_at(net.home) as url:
        assert await amiss(net, authority=url) == {} and not own(net, "authority.url").exists()


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="only Linux lists what listens")
async def test_an_agent_that_listens_beyond_loopback_is_found(net):
    with socket.create_server(("0.0.0.0", 0)) as agent:
        found = await amiss(net, upstream=f"http://127.0.0.1:{agent.getsockname()[1]}")
    assert found["agent"].startswith("fault: the agent can be reached without its edge, on every address")


@pytest.mark.parametrize(("status", "said"), [(401, ""), (200, "fault"), (405, "warning")])
async def test_an_agent_that_others_can_reach_must_demand_its_key(net, monkeypatch, status, said):
    monkeypatch.setattr(exposure, "_listeners", lambda port: [ip_address("0.0.0.0")])
    (agent := Server()).reply = status, {}, b""
    found = await amiss(net, upstream=await net.serve("own", agent), upstream_key_file=net.home / "real.key")
    assert found.get("agent", "").partition(":")[0] == said and "authorization" not in agent.calls[0].headers


def test_a_home_alone_means_each_node_in_it(net, partseal):
    own(net, "grant.cbor").unlink()
    said = json.loads(partseal("doctor", "--home", net.home, "--json").out)
    assert [each["text"][:25] for each in said["checks"] if each["status"] != "ok"] == ["agent: its attribute keys"]
    assert partseal("doctor", "--home", net.home / "principals" / "peer").code == 0


def test_settings_that_cannot_be_read_are_reported_in_json_too(partseal, tmp_path):
    (path := tmp_path / "node.yaml").write_text("hmoe: x")
    ran = partseal("doctor", "--config", path, "--json")
    assert ran.code == 2 and "hmoe" in json.loads(ran.out)["checks"][0]["text"]


async def test_a_copy_from_before_a_rotation_is_found(net):
    before = own(net, "secrets.cbor").read_bytes()
    rotated = Folder.find(net.home, "agent").secrets().rotated()
    own(net, "secrets.cbor").write_bytes(replace(rotated, signing=rotated.signing[1:]).to_bytes())
    assert own(net, "secrets.cbor").read_bytes() != before and (await amiss(net))["keys"].startswith("fault: ")


async def test_a_certificate_that_is_due_or_revoked_is_found(net, monkeypatch):
    due = renewal_time(Folder.find(net.home, "agent").certificate())
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: due + 1)
        assert (await amiss(net))["certificate"].startswith("warning: ")
    monkeypatch.setattr(Roster, "is_revoked_certificate", lambda roster, serial: True)
    assert (await amiss(net))["certificate"].endswith("is revoked")


async def test_a_missing_sandbox_a_read_only_store_and_a_failing_service_are_found(net, monkeypatch):
    (api := Server()).reply = 503, {}, b""
    monkeypatch.setattr("partseal.sandbox.confinement.missing", lambda: "there is no Landlock")
    monkeypatch.setattr("partseal.sandbox.calls.is_unsafe", lambda: False)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    found = await amiss(net, services={"api": await service(net, "api", api, "mcp")})
    assert "needs a sandbox" in found["policy"] and "cannot write" in found["state"] and "503" in found["service"]
