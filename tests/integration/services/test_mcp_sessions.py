"""What MCP's sessions and streams need of a node, in front of a scripted server."""

import asyncio
import json

import pytest

from partseal.keys.authority.founding import create_home
from partseal.protocols.events import EventReader
from partseal.protocols.messages import Limits
from tests.support.network import Network

POLICY = """\
version: 1
principals:
  clerk: {role: clerk}
  doctor: {role: clinician}
  ehr: {role: clinician, remembers: true}
modalities:
  text: {match: {media: [text/*, application/json]}}
  chart: {match: {from: "id:ehr", tool: "get_*"}, readers: "role:clinician"}
  secret: {match: {media: [text/*, application/json], category: secret}, readers: "role:clinician"}
"""
SESSION = {"mcp-session-id": "s1"}
WRIST = {"content": [{"type": "text", "text": "fractured wrist"}]}


class Server:
    """Ends the stream of `get_chart` before its result, which comes when the stream is resumed."""

    def __init__(self):
        self.calls, self.logs = [], None

    async def __call__(self, scope, receive, send):
        call = json.loads((await receive())["body"] or "{}")
        self.calls.append(call)
        headers = [(b"content-type", b"text/event-stream"), (b"mcp-session-id", b"s1")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if dict(scope["headers"]).get(b"last-event-id") == b"first":
            body = event(id=self.calls[-2]["id"], result=WRIST)
        elif not call and self.logs:
            body = event(method="notifications/message", params={"level": "info", "data": self.logs})
        elif not call:
            return await receive()
        elif call["params"].get("name") == "get_chart":
            body = b"id: first\nretry: 5\ndata:\n\n"
        else:
            body = event(method="notifications/message", params={"level": "info", "data": "fractured wrist"})
            body += event(id=call["id"], result={})
        return await send({"type": "http.response.body", "body": body})


def event(**message):
    return b"data: %s\n\n" % json.dumps({"jsonrpc": "2.0", **message}).encode()


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@pytest.fixture
async def net(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    create_home(tmp_path / "home", tmp_path / "policy.yaml")
    network = Network(tmp_path / "home")
    network.server = await network.edge("ehr", Server(), upstream_dialect="mcp")
    yield network
    await network.close()


async def test_a_session_that_this_node_did_not_see_begin_is_nobodys(net):
    assert (await net.plain("clerk", "ehr").post("/", json=request("ping"), headers=SESSION)).status_code == 404
    assert not net.server.calls


async def test_a_sessions_own_stream_opens_before_its_first_event(net):
    client = net.plain("clerk", "ehr")
    await client.post("/", json=request("initialize"))
    async with asyncio.timeout(20), client.stream("GET", "/", headers=SESSION) as stream:
        assert stream.status_code == 200


@pytest.mark.parametrize("caller", ["doctor", "clerk"])
async def test_a_resumed_result_has_its_tools_label(net, caller):
    client = net.plain(caller, "ehr")
    await client.post("/", json=request("initialize"))
    begun = await client.post("/", json=request("tools/call", name="get_chart"), headers=SESSION)
    (priming,) = EventReader(Limits(), resumable=True).feed(begun.content)
    rest = await client.get("/", headers={**SESSION, "last-event-id": priming.id})
    (result,) = EventReader(Limits()).feed(rest.content)
    assert json.loads(result.data)["id"] == 1
    assert ("wrist" in rest.text, "isError" in rest.text) == (caller == "doctor", caller == "clerk")


@pytest.mark.parametrize("caller", ["doctor", "clerk"])
async def test_a_log_line_on_a_sessions_own_stream_has_the_labels_of_the_tools_called_in_it(net, caller):
    client, net.server.logs = net.plain(caller, "ehr"), "fractured wrist"
    await client.post("/", json=request("initialize"))
    assert "wrist" in (await client.get("/", headers=SESSION)).text
    await client.post("/", json=request("tools/call", name="get_chart"), headers=SESSION)
    assert ("wrist" in (await client.get("/", headers=SESSION)).text) == (caller == "doctor")
    await net.stop("ehr")
    await net.gateway("ehr", upstream=net.url("ehr-agent", "http"), upstream_dialect="mcp")
    again = await net.plain(caller, "ehr").get("/", headers=SESSION)
    assert again.status_code == 200 and ("wrist" in again.text) == (caller == "doctor")


async def test_a_session_that_calls_too_many_tools_is_refused(net, monkeypatch):
    monkeypatch.setattr("partseal.node.outbound.MAX_TOOLS", 2)
    client = net.plain("doctor", "ehr")
    await client.post("/", json=request("initialize"))
    for name in ("a", "b", "a", "c"):
        reply = await client.post("/", json=request("tools/call", name=name), headers=SESSION)
        assert ("session.too-many-tools" in reply.text) == (name == "c")


async def test_a_notification_carries_the_labels_of_what_its_server_has_read(net):
    clerk, call = net.plain("clerk", "ehr"), request("tools/call", name="note")
    assert "wrist" in (await clerk.post("/", json=call)).text
    secret = request("tools/call", name="note", _meta={"content_category": "secret"})
    assert "wrist" in (await net.plain("doctor", "ehr").post("/", json=secret)).text
    assert "wrist" not in (await clerk.post("/", json=call)).text
