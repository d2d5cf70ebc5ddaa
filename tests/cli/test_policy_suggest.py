"""`partseal policy suggest`."""

import asyncio
import base64
import json

import pytest

from partseal.audit.records import Record
from partseal.audit.traffic import traffic_of
from partseal.keys.authority.founding import create_home
from partseal.model.label import Facts, Label, PartPath, Taint
from partseal.policy.engine import start_engine
from partseal.policy.language import parse_policy
from partseal.policy.suggestion import draft
from tests.support.network import VERSION, Network, message, raw, text
from tests.support.outbound import SSN, Server, client_for, service, start_edge
from tests.support.policies import AWKWARD, STARTERS
from tests.support.programs import free_port

CANARY = "the-content-of-a-call"
PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAADElEQVR4nGNgGB4AAADIAAGtQHYiAAAAAElFTkSuQmCC")
BEFORE = """
principals: {agent: {}, api: {org: mercy}, vendor: {}, idle: {}}
modalities:
  text: {match: {media: [text/*, application/json]}, filter: {detectors: us-ssn}}
  inbox: {match: {from: "id:api"}, readers: "org:mercy OR id:agent"}
"""
HOSPITAL = (STARTERS / "health-care.yaml").read_text()


async def test_the_draft_allows_what_shadow_mode_saw_and_no_more(tmp_path, partseal):
    (tmp_path / "policy.yaml").write_text(BEFORE)
    create_home(home := tmp_path / "home", tmp_path / "policy.yaml")
    (home / "real.key").write_text("the-real-key")
    net, vendor = Network(home), Server()
    services = {
        name: await service(net, name, vendor if name == "vendor" else Server()) for name in ("api", "vendor", "idle")
    }

    async def post(to, body, media_type):
        return (await edge.post(f"/to/{to}/send", content=body, headers={"content-type": media_type})).status_code

    async def usual():
        return [await post("api", PNG, "image/png"), await post("vendor", f"{CANARY} {SSN}", "text/plain")]

    async def command(*arguments):
        return await asyncio.to_thread(partseal, *arguments)

    try:
        assert "the logs show no traffic" in (await command("policy", "suggest", "--home", home)).err
        edge = await start_edge(net, services, shadow=True)
        assert await usual() == [200, 200]
        await net.stop("agent")
        said = json.loads((await command("policy", "suggest", "--home", home, "--json")).out)
        assert said["notes"] == ["LOOSENED inbox, which denied some of it: see its derived"]
        assert CANARY not in said["policy"] and SSN not in said["policy"]
        assert (await command("policy", "suggest", "--home", home, "--out", home / "policy.yaml")).code == 2
        (home / "policy.yaml").write_text(said["policy"])
        assert (await command("policy", "check", home / "policy.yaml", "--strict")).code == 0
        await command("policy", "apply", "--home", home, "--yes")
        await command("session", "clear", "--home", home, "--as", "agent")
        edge = await start_edge(net, services)
        assert await usual() == [200, 200] and vendor.calls[-1].body == f"{CANARY} [REDACTED]".encode()
        others = [("vendor", PNG, "image/png"), ("idle", "hello", "text/plain"), ("vendor", "a,b", "text/csv")]
        assert [await post(*each) for each in others] == [403] * 3
    finally:
        await net.close()


def decision(origin, recipient, *types, label=None, rules=(), size=1, **fields):
    part = {"index": 0, "outcome": "denied" if rules else "readable", "label": label or {}, "size": size}
    entry = {"node": origin, "origin": origin, "recipient": recipient, "operation": "SendMessage", **fields}
    verdict = {"decision": "deny", "shadow": True, "rules": [*rules]} if rules else {"decision": "allow"}
    return Record(1, verdict | entry | {"parts": [part | {"types": [*(types or ["text/plain"])]}]}, b"")


@pytest.fixture
async def drafted():
    engines = []

    async def make(before, *records):
        engines.append(await start_engine(parse_policy(before.encode(), "before", None)))
        made = await draft(engines[-1], traffic_of(records, "another"))
        engines.append(engine := await start_engine(policy := parse_policy(made.text.encode(), "draft", None)))

        async def allows(origin, recipient, media_type="text/plain", purpose=None, size=1, **facts):
            label = await engine.label(policy.with_origin(Facts(media_type, **facts), policy.principal(origin)))
            path = PartPath(policy.principal(origin), (), policy.principal(recipient), purpose)
            return (await engine.decide(label, path, size)).outcome == "readable"

        return made, allows

    yield make
    for each in engines:
        await each.close()


async def test_names_stay_text_in_yaml_and_in_formulas(drafted):
    names = ["x or id:api", "a) or (id:api", "a: b # c", "a, b", "<<", "010", "null", "*x", "or", "a\u00a0b", *AWKWARD]
    names = [each for each in names if "\\" not in each]
    records = [decision(name, "agent", rules=["principal.unknown"], purpose=name) for name in names]
    made, allows = await drafted(BEFORE, *records, *(decision("vendor", name) for name in names[:2]))
    assert {*made.policy.principals} == {*names, "agent", "api", "vendor", "idle"}
    assert all([await allows(name, "agent", purpose=name) for name in names])
    assert await allows("vendor", names[0]) and not await allows("vendor", "api") and not await allows("api", "agent")
    assert not await allows("a, b", "agent", purpose="a")


async def test_what_a_caller_chose_neither_widens_the_draft_nor_shows_in_it(drafted):
    types = ("*/*", "text/*", f"text/x-{SSN}", "no type\nx: y")
    records = [decision("agent", "api", each) for each in types] + [decision("../x", "api")]
    made, allows = await drafted(BEFORE, *records, decision("agent", "api", "image/png"))
    assert await allows("agent", "api", "image/png") and not await allows("agent", "api", "text/csv")
    assert SSN not in made.text and "../x" not in made.text and "some traffic is left out" in made.notes[0]


async def test_refused_traffic_is_not_drafted_and_many_readers_fit(drafted):
    readers = [decision("agent", f"r{number}", rules=["principal.unknown"]) for number in range(80)]
    made, allows = await drafted(BEFORE, *readers, decision("agent", "idle", decision="deny"))
    assert await allows("agent", "r79") and not await allows("agent", "idle") and "new principals" in made.notes[0]


async def test_a_declaration_is_loosened_only_where_it_denied_and_nobody_is_certified(drafted):
    scan = {"declarations": ["medical-imaging"]}
    made, allows = await drafted(
        HOSPITAL,
        decision("intake", "researcher", "application/dicom", label=scan, purpose="research", size=2**30),
        decision("intake", "billing", label={"declarations": ["text"]}, purpose="payment"),
    )
    assert await allows("intake", "researcher", "application/dicom", "research", 2**30)
    assert not await allows("intake", "radiologist", "application/dicom", "treatment")
    assert "certified:hipaa" not in made.policy.principal("researcher").attributes
    kept = made.policy.declarations["medical-imaging"]
    assert (kept.audit, kept.cache, str(kept.senders)) == ("every-access", "no-cache", "org:mercy")
    assert await allows("intake", "billing", purpose="payment")
    assert not await allows("intake", "billing", purpose="payment", categories=("clinical",))
    assert not await allows("intake", "billing", purpose="payment", sniffed=("application/fhir+json",))
    assert [each.split(",")[0] for each in made.notes if "LOOSENED" in each] == ["LOOSENED medical-imaging"]


async def test_what_was_read_follows_only_to_those_who_were_sent_something_in_its_context(drafted):
    bare = "principals: {agent: {}, ehr: {}, private: {}, cheap: {}}\nmodalities: {text: {match: {media: text/*}}}"
    made, _ = await drafted(
        bare,
        decision("ehr", "agent", node="agent", context="one"),
        decision("agent", "private", context="one"),
        decision("agent", "cheap", context="two"),
    )
    assert str(made.policy.declarations["from-ehr-plain"].derived.readers) == "id:agent OR id:ehr OR id:private"


async def test_a_destination_that_was_seen_is_a_reader_and_the_public_is_not(drafted):
    mail = BEFORE + 'passes-on: {api: {tools: {send: to}, destinations: {"*@mercy.example": {org: mercy}}}}'
    taint = Taint("inbox", Label(), frozenset({"api"})).text
    sent = decision("agent", "api", label={"taints": [taint]}, destinations=["*@mercy.example"])
    made, _ = await drafted(mail, sent)
    assert str(made.policy.declarations["from-agent-plain"].readers) == "id:api OR org:mercy"
    assert made.policy.outlets and made.notes == []


async def test_agents_go_on_talking_through_their_edges_under_the_draft(tmp_path, partseal):
    (tmp_path / "policy.yaml").write_text(BEFORE)
    create_home(home := tmp_path / "home", tmp_path / "policy.yaml")
    net, address = Network(home), f"127.0.0.1:{free_port()}"

    async def talk(**settings):
        agents = {name: await net.edge(name, **settings) for name in ("api", "vendor")}
        await net.gateway("agent", *agents, outbound_listen=address, **settings)
        client, parts = await client_for(net, address), [text(CANARY), raw(PNG, "image/png")]
        sent = [("api", parts), *[("vendor", parts[:1])] * (not settings)]
        replies = [await client.post(f"/to/{to}/", json=message(*each), headers=VERSION) for to, each in sent]
        for name in ("agent", *agents, "api-agent", "vendor-agent"):
            await net.stop(name)
        return ["result" in each.json() and "withheld" not in each.text for each in replies], len(agents["api"].parts)

    try:
        assert await talk(shadow=True) == ([True], 2)
        (home / "policy.yaml").write_text((await asyncio.to_thread(partseal, "policy", "suggest", "--home", home)).out)
        await asyncio.to_thread(partseal, "policy", "apply", "--home", home, "--yes")
        assert await talk() == ([True, False], 2)
    finally:
        await net.close()
