"""agora-protocol's own receiver and client, with partseal between them."""

import json

from tests.support.network import edit_policy
from tests.support.outbound import SSN, Server

PROTOCOL = "---\nname: Weather\ndescription: A place goes in.\nmultiround: false\n---\nSend é and 100% of a place."
FETCHED = "application/vnd.partseal.fetched"


def query(body="hello", **fields):
    return {"protocolHash": None, "protocolSources": [], "body": body, **fields}


async def test_a_conversation_is_filtered_both_ways(sdks, reach):
    for url in await reach("agora"):
        answers = await sdks("agora", url=f"{url}/", texts=[f"is {SSN}", json.dumps({"n": [SSN]}), "number"])
        assert (await sdks("seen"))[1:] == ["is [REDACTED]", '{"n":["[REDACTED]"]}', "number"]
        assert answers[1:] == ['Heard: is [REDACTED] / {"n":["[REDACTED]"]}', "The number is [REDACTED]."]


async def test_an_inline_protocol_document_goes_unchanged_or_not_at_all(sdks, reach):
    clinic, _ = await reach("agora")
    assert await sdks("agora", url=clinic, texts=["Oslo"], protocol=PROTOCOL) == ["Heard: Oslo"]
    assert any(PROTOCOL in each for each in await sdks("seen"))
    assert "content.blocked" in await sdks("agora", url=clinic, texts=["Oslo"], protocol=f"{PROTOCOL} {SSN}")
    assert await sdks("seen") == []


async def test_a_source_that_the_agent_would_fetch_needs_a_declaration(net, sdks, reach):
    host, protocol = Server(), f"{PROTOCOL} Fetched."
    host.reply = 200, {"content-type": "text/plain; charset=utf-8"}, protocol.encode()
    asked = {"texts": ["Oslo"], "protocol": protocol, "source": await net.serve("host", host) + "/weather.md"}
    clinic, _ = await reach("agora")
    assert f"declare {FETCHED}" in await sdks("agora", url=clinic, **asked)
    assert host.calls == []
    for name in ("client", "agent", "clinic"):
        await net.stop(name)
    edit_policy(net, add=f"  source:\n    match: {{media: {FETCHED}}}\n")
    clinic, _ = await reach("agora")
    assert await sdks("agora", url=clinic, **asked) == ["Heard: Oslo"]


async def test_a_conversation_answers_only_to_its_owner_and_keeps_its_labels(net, reach):
    await reach("agora")
    owner, other = net.plain("agent", "clinic"), net.plain("peer", "clinic")
    began = await owner.post("/", json=query("a bill", multiround=True, metadata={"content_category": "financial"}))
    path = f"/conversations/{began.json()['conversationId']}"
    for refused in (await other.post(path, json=query()), await other.delete(path)):
        assert (refused.status_code, refused.json()["status"]) == (404, "error")
    before = len(await net.entries("clinic"))
    assert (await owner.post(path, json=query())).json()["body"] == "Heard: a bill / hello"
    assert '"bill' in json.dumps(
        [each for each in (await net.entries("clinic"))[before:] if each["recipient"] == "agent"]
    )
    assert (await owner.delete(path)).json() == {"status": "success"}


async def test_what_an_agent_has_read_does_not_go_to_a_vendor(reach, http):
    clinic, vendor = await reach("agora")
    assert (await http.post(vendor, json=query())).status_code == 200
    assert (await http.post(vendor, json=query(metadata={"content_category": "financial"}))).status_code == 403
    began = await http.post(clinic, json=query("a bill", multiround=True, metadata={"content_category": "financial"}))
    assert (await http.post(f"{clinic}/conversations/{began.json()['conversationId']}", json=query())).is_success
    assert 'derives from \\"bill\\"' in (await http.post(vendor, json=query())).text
