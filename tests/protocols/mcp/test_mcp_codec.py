"""The MCP codec with the real core, and no socket."""

import base64
import json

import pytest

from partseal.core.clearing import clear
from partseal.core.deciding import Destination, decide
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.recording import Ledger, record
from partseal.core.snapshot import Leg
from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, Refused
from partseal.protocols.events import Event, EventReader
from partseal.protocols.mcp.codec import Codec
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.core import CARD, POLICY, SSN, Core

JSON = {"content-type": "application/json"}
SESSION = {"mcp-session-id": "s1"}


@pytest.fixture(scope="module")
def core():
    with Core.of(POLICY) as made:
        yield made


class Wire:
    """A call from `clerk` to `desk`, or the other way. `desk` may not read a card's number."""

    def __init__(self, core, caller="clerk", server="desk"):
        self.core, self.codec, self.log, self.ledger = core, Codec(Limits()), [], None
        self.leg = Leg(*map(core.engine.policy.principal, (caller, server)), (), message_id="m")

    def read(self, body, headers=None, verb="POST", target="/"):
        content = json.dumps({"jsonrpc": "2.0", **body}).encode() if body else b""
        self.request = self.codec.read_request(HttpRequest(verb, target, {**JSON, **(headers or {})}, content))
        return self.request

    def send(self, method, params=None, headers=None, call_id=7):
        body = {"method": method, "params": params or {}} | ({} if call_id is None else {"id": call_id})
        written = self.codec.write_request(self.cleared(self.read(body, headers), self.leg))
        self.headers, self.sent = written.headers, json.loads(written.body)
        return self.sent["params"]

    def reply(self, result):
        body = json.dumps({"jsonrpc": "2.0", "id": self.sent["id"], "result": result}).encode()
        return json.loads(self.raw_reply(200, JSON, body).body)["result"]

    def raw_reply(self, *reply):
        message = self.codec.read_reply(self.request, HttpReply(*reply))
        return self.codec.write_reply(self.cleared(message, self.leg.back()))

    def events(self, *events):
        stream, labeller, self.ledger = self.codec.read_events(self.request), Labeller(streaming=True), Ledger()
        given = [
            each if type(each) is Event else Event(json.dumps({"jsonrpc": "2.0", **each}).encode()) for each in events
        ]
        messages = [message for event in given for message in stream.feed(event)]
        written = b"".join(self.codec.write_event(self.cleared(each, self.leg.back(), labeller)) for each in messages)
        return EventReader(Limits(), resumable=True).feed(written)

    def cleared(self, message, leg, labeller=None):
        at, run = self.core.at("agent"), lambda steps: self.core.run(steps, self.log)
        (labelled,) = run((labeller or Labeller()).label(at, leg, message, History()))
        return run(clear(run(record(run(decide(at, leg, labelled, Destination("plain"))), None, self.ledger))))


@pytest.fixture
def wire(core):
    return Wire(core)


@pytest.fixture
def back(core):
    """A tool call whose caller may not read a card's number."""
    made = Wire(core, "desk", "clerk")
    made.send("tools/call", {"name": "t"}, SESSION)
    return made


def wrapped(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def texts(*values):
    return {"content": [{"type": "text", "text": each} for each in values]}


def test_mirrored_headers_are_rebuilt_and_no_other_goes_on(wire):
    arguments = {"a": {"b": f"é {SSN}"}, "n": 5, "yes": True}
    headers = {"mcp-param-b": wrapped(f"é {SSN}"), "mcp-param-n": "5", "mcp-param-y": "true", "mcp-name": "t"}
    wire.send("tools/call", {"name": "t", "arguments": arguments}, {**headers, "mcp-param-x": SSN, "cookie": SSN})
    assert wire.headers == {
        **JSON,
        **headers,
        "accept": "application/json, text/event-stream",
        "mcp-param-b": wrapped("é [REDACTED]"),
    }


def test_a_uri_in_a_header_is_the_cleared_one(wire):
    wire.send("resources/read", {"uri": f"p://{SSN}"}, {"mcp-name": f"p://{SSN}"})
    assert wire.headers["mcp-name"] == wire.sent["params"]["uri"] == "p://[REDACTED]"


@pytest.mark.parametrize("header", ["mcp-name", "mcp-method"])
def test_a_header_that_contradicts_the_body_is_refused_with_the_protocols_code(wire, header):
    with pytest.raises(Malformed) as refused:
        wire.send("tools/call", {"name": "t"}, {header: "other"})
    reply = wire.codec.refusal(refused.value, HttpRequest("POST", "/", JSON, b'{"id": 7}'))
    assert (reply.status, json.loads(reply.body)["error"]["code"]) == (400, -32020)


@pytest.mark.parametrize(("version", "status"), [("2025-11-25", 200), ("2026-07-28", 404)])
def test_an_unknown_method_is_refused_by_name_without_ending_a_session(wire, version, status):
    with pytest.raises(NotFound, match='"tasks/get"') as refused:
        wire.send("tasks/get")
    reply = wire.codec.refusal(refused.value, HttpRequest("POST", "/", {"mcp-protocol-version": version}, b'{"id":7}'))
    assert (reply.status, json.loads(reply.body)["error"]["code"]) == (status, -32601)


@pytest.mark.parametrize("target", ["/patients/1", "/mcp/../admin", "/mcp%2f..", "//mcp"])
def test_no_other_path_of_the_server_can_be_reached(wire, target):
    with pytest.raises(NotFound):
        wire.read(None, SESSION, "DELETE", target)


def test_a_page_from_another_host_is_refused(wire):
    wire.send("ping", headers={"origin": "http://localhost:3000"})
    with pytest.raises(Denied, match="origin"):
        wire.send("ping", headers={"origin": "http://localhost.example"})


@pytest.mark.parametrize(
    ("method", "params", "call_id"),
    [
        ("ping", {}, SSN),
        ("ping", {}, "x" * 65),
        ("ping", {"_meta": {"progressToken": SSN}}, 1),
        ("ping", {}, "partseal:t:7"),
        ("tools/call", {"name": SSN}, 1),
        ("tools/call", {"name": "t"}, None),
        ("tools/call", {"name": "t", "requestState": SSN}, 1),
        ("logging/setLevel", {"level": "anything"}, 1),
    ],
)
def test_what_cannot_be_redacted_is_refused(wire, method, params, call_id):
    with pytest.raises(Refused):
        wire.send(method, params, call_id=call_id)


def test_a_handshake_keeps_what_it_needs_when_its_asides_may_not_go(wire):
    known = {"roots": {"listChanged": True}, "elicitation": {"form": {}}}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {**known, CARD: {}, "tasks": {}}}
    assert wire.send("initialize", {**hello, "clientInfo": {"name": CARD, "version": "1"}}) == {
        **hello,
        "capabilities": known,
        "clientInfo": {"name": "withheld", "version": "0"},
    }


def test_a_session_is_taken_from_a_streamed_handshake(wire):
    wire.send("initialize")
    body = b'id: 1\ndata:\n\ndata: {"jsonrpc": "2.0", "id": 7, "result": {}}\n\n'
    reply = HttpReply(200, {"content-type": "text/event-stream", **SESSION}, body)
    assert wire.codec.read_reply(wire.request, reply).creates == [(None, "s1")]
    assert wire.raw_reply(*reply).headers == {**JSON, **SESSION}


def test_a_cursor_is_content_unless_the_server_gave_it(wire):
    listing = {"id": 1, "method": "tools/list", "params": {"cursor": "page-2"}}
    assert len(wire.read(listing).items) == 1
    wire.send("tools/list")
    wire.reply({"tools": [], "nextCursor": "page-2"})
    assert not wire.read(listing).items


def test_a_list_loses_only_the_entries_that_may_not_be_read(back):
    back.send("resources/list")
    assert back.reply({"resources": [{"uri": CARD}, {"uri": f"p://{SSN}"}]}) == {
        "resources": [{"uri": "p://[REDACTED]"}]
    }


def test_a_form_whose_values_may_not_go_is_cancelled_so_that_the_server_does_not_wait(wire):
    answer = wire.read({"id": 1, "result": {"action": "accept", "content": {"card": CARD}}}, SESSION)
    written = wire.codec.write_request(wire.cleared(answer, wire.leg))
    assert json.loads(written.body)["result"] == {"action": "cancel"}


def test_json_in_a_text_stays_json_and_is_otherwise_untouched(back):
    clean = '{ "a" :1.50 }'
    found = back.reply(texts(json.dumps({"a": "Project\nNightingale", "b": SSN}), clean))["content"]
    assert json.loads(found[0]["text"]) == {"a": "[REDACTED]", "b": "[REDACTED]"} and found[1]["text"] == clean


def test_a_match_across_two_blocks_is_found(back):
    assert SSN not in "".join(each["text"] for each in back.reply(texts(f"is {SSN[:5]}", SSN[5:]))["content"])


def test_an_unknown_block_is_refused_by_name(back):
    with pytest.raises(BadUpstream, match='"video"'):
        back.reply({"content": [{"type": "video"}]})


def test_a_result_for_another_call_is_refused(back):
    assert back.sent["id"] != 7
    with pytest.raises(BadUpstream, match="another call"):
        back.events({"id": 7, "result": texts("a")})


def test_a_sessions_own_stream_takes_no_result(back):
    back.read(None, SESSION, "GET")
    with pytest.raises(BadUpstream):
        back.events({"id": None, "result": texts("a")})


def test_a_resumed_stream_is_its_calls_and_no_other_can_be_resumed(back):
    (priming,) = back.events(Event(b"", id=f"own-{SSN}", retry=50))
    assert SSN not in priming.id and priming.retry == 50
    for session, last in [("s2", priming.id), ("s1", f"own-{SSN}")]:
        with pytest.raises(Malformed, match="stream"):
            back.read(None, {"mcp-session-id": session, "last-event-id": last}, "GET")
    resumed = back.read(None, {**SESSION, "last-event-id": priming.id}, "GET")
    assert back.codec.write_request(back.cleared(resumed, back.leg)).headers["last-event-id"] == f"own-{SSN}"
    result = json.dumps({"jsonrpc": "2.0", "id": back.sent["id"], "result": texts("a")}).encode()
    (message,) = back.codec.read_events(resumed).feed(Event(result))
    assert [item.tool for item in message.items] == ["t"]


def test_many_notifications_need_few_entries_and_none_ends_the_call(back):
    progress = [{"progressToken": 1, "progress": 1, "message": each} for each in ["at work"] * 20 + [CARD]]
    before = len(back.log)
    events = back.events(
        *({"method": "notifications/progress", "params": each} for each in progress),
        {"method": "notifications/unknown", "params": {"a": CARD}},
        {"id": back.sent["id"], "result": texts("done")},
    )
    assert len(events) == 22 and b"withheld" in events[20].data and len(back.log) - before == 3
    assert json.loads(events[-1].data) == {"jsonrpc": "2.0", "id": 7, "result": texts("done")}


def test_a_message_that_may_be_from_several_tools_has_an_item_for_each(back):
    body = {"method": "notifications/message", "params": {"data": SSN}, "partseal/tools": ["other"]}
    (message,) = back.codec.read_events(back.request).feed(Event(json.dumps({"jsonrpc": "2.0", **body}).encode()))
    assert [item.tool for item in message.items] == ["t", "other"]
    assert json.loads(back.events(body)[0].data) == {
        "jsonrpc": "2.0",
        "method": "notifications/message",
        "params": {"data": "[REDACTED]"},
    }


def test_a_servers_errors_pass_filtered_and_its_redirects_do_not(back):
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": f"no {SSN}", "data": CARD}}
    reply = back.raw_reply(429, {**JSON, "retry-after": "3", "set-cookie": "a"}, json.dumps(error).encode())
    assert (reply.status, reply.headers) == (429, {**JSON, "retry-after": "3"})
    assert json.loads(reply.body)["error"] == {"code": -32000, "message": "no [REDACTED]"}
    assert back.raw_reply(500, {"content-type": "text/html"}, SSN.encode())[::2] == (500, b"[REDACTED]")
    with pytest.raises(BadUpstream, match="redirect"):
        back.raw_reply(307, {"location": "/other"}, b"")


def test_a_trace_in_meta_links_the_call_and_does_not_reach_the_server(wire):
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    assert wire.send("ping", {"_meta": {"traceparent": trace}}) == {"_meta": {}}
    assert wire.request.trace == trace
