"""The codecs of ANP, Agora and ACP by themselves: what each refuses, and the forms that no SDK sends."""

import base64
import json
from importlib import import_module

import pytest

from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound
from partseal.model.label import ENCRYPTED
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.trees import cleared

ID, OTHER = "0b7e5c1a-3f52-4c7d-9a41-6d2e8f90b1c3", "1c8f6d2b-4a63-4d8e-8b52-7e3f9a01c2d4"
RPC = {"jsonrpc": "2.0", "id": 1, "method": "m"}
META = {"content_type": "text/plain"}


def codec_of(dialect, *routes):
    return import_module(f"partseal.protocols.{dialect}.codec").Codec(Limits(), routes)


def read(codec, call, body=None):
    return codec.read_request(HttpRequest(*call.split(), {}, b"" if body is None else json.dumps(body).encode()))


def answer(codec, asked, body, status=200, **headers):
    return codec.read_reply(asked, HttpReply(status, headers, json.dumps(body).encode()))


def run(part=None, **fields):
    return {"agent_name": "a", "input": [{"role": "user", "parts": [part or {"content": "hi"}]}], **fields}


@pytest.mark.parametrize(
    ("dialect", "call", "body", "words"),
    [
        ("anp", "POST /rpc", [RPC], "batch"),
        ("anp", "POST /rpc", {**RPC, "Method": "other"}, '"Method" is not one of'),
        ("anp", "POST /rpc", {**RPC, "id": {"a": "text"}}, "id: expected a number"),
        ("anp", "POST /rpc", {**RPC, "params": ["a"]}, "params: expected an object"),
        ("anp", "POST /rpc", {**RPC, "params": {"meta": META, "body": {"text": "a", "payload": {}}}}, "just one of"),
        ("anp", "POST /rpc?a=b", RPC, "no query"),
        ("anp", "GET /%2e%2e/ad.json", None, "segment"),
        ("agora", "POST /", {"body": "a", "conversationId": "c"}, '"conversationId" is not one of'),
        ("agora", "POST /", {"protocolHash": None}, "body: a query needs one"),
        ("agora", "POST /", {"body": "a", "protocolHash": "free text"}, "protocolHash: expected a digest"),
        ("agora", "POST /", {"body": "a", "protocolSources": ["file:///a"]}, r"protocolSources\[0\]: expected an http"),
        ("agora", "POST /", {"body": "a", "protocolSources": ["data:text/plain,%FF"]}, "must be UTF-8"),
        ("acp", "POST /runs", run(Session_ID=ID), '"Session_ID" is not one of'),
        ("acp", "POST /runs", run({"content": "a", "content_url": "https://a"}), r"input\[0\].parts\[0\]: a part has"),
        ("acp", "POST /runs", run({"content": "a", "content_encoding": "gzip"}), "plain or base64"),
        ("acp", "POST /runs", run({"content": "a b", "content_encoding": "base64"}), "not base64"),
        ("acp", "POST /runs", run(session={"id": ID, "history": ["https://a/b"]}), "another server"),
        ("acp", "POST /runs", run(session={"id": ID, "history": [], "state": "https://a/b"}), "another server"),
        ("acp", "POST /runs", run(session={"id": ID, "history": []}, session_id=OTHER), "session_id: it is not"),
        ("acp", f"POST /runs/{ID}", {"run_id": OTHER, "await_resume": {}}, "not the run in the path"),
        ("acp", "GET /runs/mine", None, "expected a UUID"),
        ("acp", f"GET /resources/{ID}", None, "a resource of a session"),
        ("acp", "GET /agents?note=text", None, "limit and offset"),
    ],
)
def test_what_cannot_be_read_in_one_way_is_refused(dialect, call, body, words):
    with pytest.raises(Malformed, match=words):
        read(codec_of(dialect), call, body)


@pytest.mark.parametrize("dialect", ["anp", "agora", "acp"])
def test_an_unknown_endpoint_is_refused(dialect):
    with pytest.raises(NotFound):
        read(codec_of(dialect), "GET /openapi.json")


def test_listed_routes_take_the_place_of_anps_usual_ones():
    codec = codec_of("anp", "POST /v1/im", "GET /menu.json")
    assert [read(codec, "POST /v1/im", RPC).tool, read(codec, "GET /menu.json").tool] == ["m", "GET /menu.json"]
    with pytest.raises(NotFound):
        read(codec, "POST /rpc", RPC)


def test_a_client_cannot_be_sent_round_the_node_by_a_description():
    codec = codec_of("anp")
    links = {"interfaces": [{"url": "https://far.example/i.json"}], "brand": {"url": "https://far.example/"}}
    reply = answer(codec, read(codec, "GET /ad.json"), links)
    codec.present(reply, "https://gateway/")
    shown = json.loads(codec.write_reply(cleared(reply)).body)
    assert shown == {**links, "interfaces": [{"url": "https://gateway/i.json"}]}


def test_each_message_in_an_anp_result_has_its_own_type():
    codec = codec_of("anp")
    picture = {"meta": {"content_type": "image/png"}, "body": {"payload_b64u": "_-8"}}
    secret = {"meta": {"security_profile": "group-e2ee"}, "body": {}}
    reply = answer(codec, read(codec, "POST /rpc", RPC), {"result": {"messages": [picture, secret]}})
    assert [item.part.media_type for item in reply.items] == ["image/png", None, ENCRYPTED]
    changed = cleared(
        reply, lambda item: item.part._replace(content=b"\xff\xff") if item.part.kind == "raw" else item.part
    )
    assert json.loads(codec.write_reply(changed).body)["result"]["messages"][0]["body"] == {"payload_b64u": "__8"}


def test_a_method_never_runs_with_a_notice_for_its_parameters():
    codec = codec_of("anp")
    with pytest.raises(Denied):
        codec.write_request(cleared(read(codec, "POST /rpc", {**RPC, "params": {"a": 1}}), lambda item: None))


def test_an_inline_source_is_judged_as_its_text_and_spelt_anew():
    codec, source = codec_of("agora"), "DATA:text/plain;base64," + base64.b64encode("é %41".encode()).decode()
    asked = read(codec, "POST /", {"body": "a", "protocolSources": [source]})
    assert asked.items[1].part.content == "é %41"
    written = codec.write_request(cleared(asked, no_store=True))
    assert json.loads(written.body)["protocolSources"] == ["data:text/plain;charset=utf-8,%C3%A9%20%2541"]
    assert written.headers["cache-control"] == "no-store"


def test_the_forms_of_acps_spec_that_its_sdk_lacks_are_carried():
    codec, resume = codec_of("acp"), {"run_id": ID, "await_resume": {"approved": True}, "mode": "async"}
    asked = read(codec, f"POST /runs/{ID}", resume)
    assert (asked.task, asked.items[0].part.content) == (ID, {"approved": True})
    assert json.loads(codec.write_request(cleared(asked)).body) == resume
    assert codec.write_request(cleared(read(codec, f"GET /session/{ID.upper()}"))).target == f"/session/{ID}"


def test_an_agents_status_and_retry_after_go_back_but_no_redirect():
    codec = codec_of("acp")
    asked, error = read(codec, "GET /ping"), {"code": "server_error", "message": "busy"}
    written = codec.write_reply(cleared(answer(codec, asked, error, 429, **{"retry-after": "7"})))
    assert (written.status, written.headers["retry-after"], json.loads(written.body)) == (429, "7", error)
    with pytest.raises(BadUpstream):
        answer(codec, asked, {}, 307)


def test_an_unknown_event_and_a_history_kept_elsewhere_are_refused():
    codec = codec_of("acp")
    with pytest.raises(BadUpstream, match="unknown"):
        codec.read_events(read(codec, "POST /runs", run(mode="stream"))).feed(Event(b'{"type": "thought"}'))
    with pytest.raises(BadUpstream, match="cannot inspect"):
        answer(codec, read(codec, f"GET /sessions/{ID}"), {"id": ID, "history": ["https://store.example/1"]})
