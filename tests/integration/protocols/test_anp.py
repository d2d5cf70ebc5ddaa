"""anp's own agent and client, with partseal between them."""

import base64
import json

import pytest

from tests.support.network import SCAN, edit_policy
from tests.support.outbound import SSN, Server

ENCRYPTED = "application/vnd.partseal.encrypted"
META = {
    "profile": "anp.direct.base.v1",
    "security_profile": "transport-protected",
    "sender_did": "did:wba:caller.example",
    "target": {"kind": "agent", "did": "did:wba:clinic.example"},
    "content_type": "text/plain",
}


def call(method, params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


@pytest.fixture
async def inbox(net):
    """The SDK has clients for the messaging profiles, and no server."""
    server = Server()
    server.reply = 200, {"content-type": "application/json"}, b'{"jsonrpc":"2.0","id":1,"result":{"accepted":true}}'
    server.url = await net.serve("inbox", server)
    return server


async def test_a_discovered_agent_is_called_through_the_edge_and_filtered(sdks, reach):
    clinic, vendor = await reach("anp")
    for url in (clinic, vendor):
        answer = await sdks("anp", url=url, method="repeat", params={"text": f"is {SSN}"})
        assert answer == {"result": {"said": "is [REDACTED]"}, "urls": [f"{url}/clinic/rpc"]}
        assert await sdks("seen") == ["is [REDACTED]"]
    assert (await sdks("anp", url=clinic, method="get_chart", params={}))["result"] == {
        "chart": "The number is [REDACTED]."
    }


async def test_a_refusal_is_the_methods_own_error(sdks, reach):
    _, vendor = await reach("anp")
    scan = {"text": base64.b64encode(SCAN).decode()}
    for method, params in (("repeat", scan), ("get_chart", {})):
        error = (await sdks("anp", url=vendor, method=method, params=params))["error"]
        assert error.startswith("RPC -32010: partseal refused this call: reader.not-allowed")
    assert await sdks("seen") == []


async def test_links_lead_through_the_gateway_when_its_upstream_has_a_path(net, sdks):
    await net.gateway("clinic", upstream=f"{sdks.url('anp')}/clinic", upstream_dialect="anp")
    caller = net.plain("agent", "clinic")
    description = await caller.get("/ad.json")
    assert sdks.url("anp") not in description.text
    (server,) = (await caller.get(description.json()["interfaces"][0]["url"])).json()["servers"]
    assert server["url"] == f"{net.url('clinic')}/rpc"
    assert (await caller.post(server["url"], json=call("repeat", {"text": "hi"}))).json()["result"] == {"said": "hi"}


async def test_an_agent_that_wants_did_wba_takes_the_gateways_token(net, sdks, reach):
    (net.home / "token").write_text(await sdks("anp_token"))
    clinic, vendor = await reach("anp", sdks.url("anp-guarded"), upstream_key_file=str(net.home / "token"))
    assert (await sdks("anp", url=clinic, method="repeat", params={"text": "hi"}))["result"] == {"said": "hi"}
    refused = await sdks("anp_rpc", url=f"{vendor}/clinic/rpc", method="repeat", params={"text": "hi"})
    assert "401" in refused["error"]["message"]


async def test_an_agent_that_takes_the_callers_name_keeps_their_sessions_apart(net, sdks):
    await net.gateway("clinic", upstream=sdks.url("anp-named"), upstream_dialect="anp")
    for name in ("agent", "peer"):
        caller = net.plain(name, "clinic")
        noted = await caller.post(
            "/clinic/rpc", json=call("note", {"text": name}), headers={"partseal-caller": "agent"}
        )
        assert noted.json()["result"] == [name]


async def test_a_signed_message_arrives_with_its_proof_or_not_at_all(sdks, reach, inbox):
    clinic, _ = await reach("anp", inbox.url)
    for text, arrives in ((f"is {SSN}", False), ("héllo", True)):
        signed = await sdks("anp_sign", meta=META, body={"text": text, "conversation_id": "c1"})
        answer = await sdks("anp_rpc", url=f"{clinic}/rpc", method="direct.send", params=signed)
        assert answer["success"] == bool(inbox.calls) == arrives
    assert await sdks("anp_verify", **json.loads(inbox.calls[0].body)["params"])
    assert not {"signature", "signature-input", "content-digest"} & {*inbox.calls[0].headers}


async def test_a_messages_payload_is_of_its_stated_type(reach, inbox, http):
    clinic, vendor = await reach("anp", inbox.url)
    body = {"payload_b64u": base64.urlsafe_b64encode(SCAN).decode().rstrip("=")}
    for url, stated, rule in ((vendor, "application/dicom", "reader.not-allowed"), (clinic, "a/b", "part.undeclared")):
        sent = call("direct.send", {"meta": {**META, "content_type": stated}, "body": body})
        assert rule in (await http.post(f"{url}/rpc", json=sent)).json()["error"]["message"]
    sent["params"]["meta"]["content_type"] = "application/dicom"
    assert (await http.post(f"{clinic}/rpc", json=sent)).json() == {
        "jsonrpc": "2.0",
        "id": 7,
        "result": {"accepted": True},
    }
    assert [json.loads(each.body) for each in inbox.calls] == [sent]


async def test_a_senders_conversation_is_its_own(net, reach, inbox):
    await reach("anp", inbox.url)
    sent = call("direct.send", {"meta": META, "body": {"text": "hello", "conversation_id": "c1"}})
    for name, status in (("agent", 200), ("peer", 404), ("agent", 200)):
        assert (await net.plain(name, "clinic").post("/rpc", json=sent)).status_code == status


@pytest.mark.parametrize("declared", [False, True])
async def test_an_encrypted_message_needs_a_declaration(net, sdks, reach, inbox, declared):
    if declared:
        edit_policy(net, add=f"  opaque:\n    match: {{media: {ENCRYPTED}}}\n")
    clinic, _ = await reach("anp", inbox.url)
    made = await sdks("anp_encrypt", text=SSN)
    meta = {**META, "security_profile": "direct-e2ee", "content_type": "application/anp-direct-cipher+json"}
    messages = [
        *({"type": kind, "content": spell(content)} for kind, content in made for spell in (dict, json.dumps)),
        {"meta": meta, "body": {"session_id": "s", "ciphertext_b64u": made[1][1]["ciphertext"]}},
    ]
    for params in messages:
        answer = await sdks("anp_rpc", url=f"{clinic}/rpc", method="direct.send", params=params)
        assert answer["success"] if declared else f"declare {ENCRYPTED}" in answer["error"]["message"]
    beside = await sdks("anp_rpc", url=f"{clinic}/rpc", method="direct.send", params={**messages[0], "note": SSN})
    assert not beside["success"]
    assert [json.loads(each.body)["params"] for each in inbox.calls] == (messages if declared else [])
    inbox.reply = *inbox.reply[:2], json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"messages": messages}}).encode()
    assert (await sdks("anp_rpc", url=f"{clinic}/rpc", method="inbox.get", params={}))["success"] == declared
