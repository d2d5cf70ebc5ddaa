"""Ordinary spellings pass, and whatever agents would read differently is refused without being quoted."""

import gzip
import json
import tracemalloc
import zlib

import pytest

from partseal.model.errors import Malformed, NotFound, TooLarge
from partseal.model.part import Part
from partseal.protocols.a2a.decoding import Routes, decode_request, new_send
from partseal.protocols.a2a.document import Dialect, Operation
from partseal.protocols.messages import HttpRequest, Limits
from tests.support.a2a import LIMITS, SECRET, decoded, forwarded, post, rpc, send

NEW, REST, OLD, OLD_REST = Dialect
GOOD = send({"text": SECRET})


def parts_of(request):
    return [slot.part for slot in decoded(request).slots]


def spliced(old, new, request=GOOD):
    assert old in request.body
    return request._replace(body=request.body.replace(old, new, 1))


def headed(request=GOOD, body=None, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return request._replace(headers=request.headers | named, body=request.body if body is None else body)


def get(target, **headers):
    return HttpRequest("GET", target, headers, b"")


def test_snake_case_numbered_roles_and_nulls_reach_the_agent_in_the_usual_spelling():
    part = {"raw": "QQ==", "media_type": "image/png", "text": None, "metadata": None}
    message = {"message_id": "m", "role": 1, "task_id": "", "reference_task_ids": ["r"], "parts": [part]}
    call = post(rpc("SendMessage", {"message": message, "configuration": {"history_length": "3"}}))
    usual = {"messageId": "m", "role": "ROLE_USER", "referenceTaskIds": ["r"]}
    assert forwarded(call)["params"] == {
        "message": usual | {"parts": [{"raw": "QQ==", "mediaType": "image/png"}]},
        "configuration": {"historyLength": 3},
    }


def test_request_stands_for_message_in_0_3_rest():
    assert [*forwarded(spliced(b'"message"', b'"request"', send(dialect=OLD_REST)))] == ["message"]


def test_the_javascript_sdks_word_for_a_state_that_was_left_out_passes():
    assert forwarded(post(rpc("ListTasks", {"status": "UNRECOGNIZED"})))["params"] == {
        "status": "TASK_STATE_UNSPECIFIED"
    }


def test_a_0_3_part_without_its_kind_gets_it():
    assert forwarded(send({"text": "a"}, dialect=OLD))["params"]["message"]["parts"] == [{"text": "a", "kind": "text"}]


@pytest.mark.parametrize(
    "request_",
    [
        headed(content_type='Application/JSON; charset="UTF-8"'),
        headed(content_type="application/a2a+json"),
        GOOD._replace(headers={}),
        GOOD._replace(target="/a2a/?A2A-Version=1.0"),
        headed(body=b"\xef\xbb\xbf" + GOOD.body),
        headed(body=json.dumps(json.loads(GOOD.body), indent=2).replace("\n", "\r\n").encode()),
        headed(body=gzip.compress(GOOD.body), content_encoding="GZIP"),
        headed(body=zlib.compress(GOOD.body), content_encoding="deflate"),
        spliced(b"123", rb"\u0031\u00323"),
    ],
)
def test_ordinary_encodings_give_the_agent_the_same_bytes(request_):
    sent = decoded(request_).encode()
    assert sent.body == decoded(GOOD).encode().body
    assert "content-encoding" not in sent.headers
    assert "?" not in sent.target


@pytest.mark.parametrize("spelt", ["+//+QUJDQQ==", "-__-QUJDQQ==", "-__-QUJDQQ", "+//+QUJDQQ", "+//+\r\nQUJDQQ==\n"])
def test_base64_that_every_1_0_agent_reads_alike_is_made_standard(spelt):
    assert parts_of(send({"raw": spelt})) == [Part("raw", b"\xfb\xff\xfeABCA")]
    assert forwarded(send({"raw": spelt}))["params"]["message"]["parts"] == [{"raw": "+//+QUJDQQ=="}]


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (send({"raw": "", "mediaType": "a/b", "media_type": SECRET}), "parts[0].mediaType: is spelt in two ways"),
        (spliced(b'"text"', b'"text": "a", "text"'), "a key stands twice at line 1 column"),
        (spliced(b'"text"', b'"metadata": {"%s": 1, "%s": 2}, "text"' % (SECRET.encode(), SECRET.encode())), "twice"),
        (send({"text": "a"}, {"text": SECRET, "raw": ""}), "(part 1): params.message.parts[1]: expected exactly one"),
        (send({"text": SECRET, "data": None}), "exactly one of"),
        (send({"metadata": {"a": SECRET}}), "exactly one of"),
        (send({"text": "a", "Text": SECRET}), "misspelling of text"),
        (send({"text": "a", "file": {"bytes": SECRET}}), "another dialect"),
        (send(content=[{"text": SECRET}]), "another dialect"),
        (send(dialect=OLD_REST, parts=[{"text": SECRET}]), "another dialect"),
        (send({"kind": "data", "text": SECRET}, dialect=OLD), "kind: says otherwise"),
        (send({"file": {"bytes": "", "uri": SECRET}}, dialect=OLD), "file: expected exactly one of bytes, uri"),
        (send({"file": {"bytes": "-__-QUJD"}}, dialect=OLD), "file.bytes: agents read"),
        (send({"data": {"ssn": SECRET}}, dialect=OLD_REST), 'a second "data"'),
        (spliced(b'{"message"', b'{"request": {}, "message"', send(dialect=OLD_REST)), "two ways"),
        (send({"raw": "-_+/"}), "raw: agents read"),
        *((send({"raw": junk}), "raw: not base64") for junk in ("QU*JD", "QQ==QUJD", "Q", "QU JD", "QUJé", "QQ=")),
        (send({"text": [SECRET]}), "parts[0].text: expected a string"),
        (send({"text": 123456789}), "expected a string"),
        (send({"raw": "", "mediaType": f"a/b\r\nX: {SECRET}"}), "mediaType: expected a string of at most"),
        (send(role=SECRET), "role: expected ROLE_UNSPECIFIED or ROLE_USER"),
        (send(role=True), "role: expected"),
        (send(messageId=None), "messageId: is missing"),
        (send(messageId=SECRET * 30), "messageId: expected a string of at most 256"),
        (send(parts=[]), "at least one part"),
        (send(metadata=[SECRET]), "metadata: expected an object"),
        (send(metadata={SECRET: float("nan")}), "NaN"),
        (spliced(b"1.5", b"1e999", send(metadata={SECRET: [1.5]})), "metadata: a number is too large"),
        (send(metadata={SECRET: 10**400}), "metadata: a number is too large"),
        (spliced(b"123", rb"\ud800"), "lone surrogates"),
        (spliced(b"123", b"\xff"), "not JSON in UTF-8"),
        (headed(body=GOOD.body + GOOD.body), "something follows the document"),
        (headed(body=GOOD.body[:-1] + b",}"), "a comma is followed by nothing"),
        (post(rpc("SendMessage", {"configuration": {"pushNotification": {"url": SECRET}}})), "another dialect"),
        (headed(body=GOOD.body.decode().encode("utf-16")), "UTF-16"),
        (headed(body=GOOD.body.decode().encode("utf-16-le")), "UTF-16"),
        (headed(content_type="application/json; charset=utf-7"), "charset"),
        (headed(content_type="application/json; charset=utf-8; charset=latin1"), "charset"),
        (headed(content_type="text/plain"), "Content-Type: expected application/json"),
        (headed(content_encoding="br"), "only gzip and deflate"),
        (headed(content_encoding="gzip"), "not compressed"),
        (headed(body=gzip.compress(GOOD.body)[:-4], content_encoding="gzip"), "cut short"),
        (headed(body=b"[" + GOOD.body + b"]"), "no batches"),
        (headed(body=b""), "expected one JSON-RPC request"),
        (spliced(b'"2.0"', b'"1.0"'), "jsonrpc"),
        (spliced(b'"id": 7', b'"id": {"a": "%s"}' % SECRET.encode()), "id: expected a string or a whole number"),
        (post(rpc(SECRET, {})), "method.unknown"),
        (post(rpc("GetTask", {})), "params.id: is missing"),
        (post(rpc("GetTask", [SECRET])), "params: expected an object"),
        (headed(a2a_version="0.3"), "A2A-Version: says otherwise"),
        (headed(send(dialect=OLD_REST), a2a_version="1.0"), "A2A-Version: says otherwise"),
        (headed(a2a_version="1.0, 0.3"), "A2A-Version: expected 1.0 or 0.3"),
        (GOOD._replace(target="/?a2a-version=0.3"), "differs between the header and the query"),
        (headed(a2a_extensions="a\r\nb: c"), "a2a-extensions: expected"),
        (get("/tasks/t?historyLength=1&historyLength=2"), "stands twice"),
        (get("/tasks/t?historyLength=1&history_length=2"), "two ways"),
        (get(f"/tasks/t?id={SECRET}"), "different ids"),
        (post({"id": SECRET}, "/tasks/t:cancel"), "different ids"),
        (post({"taskId": SECRET, "url": "u"}, "/tasks/t/pushNotificationConfigs"), "different ids"),
        (post({"name": "tasks/t2"}, "/v1/tasks/t:cancel"), "different ids"),
        (post({"url": "u", "token": "a\r\nb"}, "/tasks/t/pushNotificationConfigs"), "token: expected"),
        *((get(f"/tasks/{name}"), "the path: an id") for name in ("t%3Asubscribe", "a%2Fb", "%2e%2e", "%252F", "%ff")),
        (get("/tasks/a%00"), "the path: expected a string"),
    ],
)
def test_what_is_ambiguous_or_malformed_is_refused_with_its_cause_and_place(request_, complaint):
    with pytest.raises(Malformed) as raised:
        decoded(request_)
    assert complaint in str(raised.value)
    assert SECRET not in str(raised.value)


def test_unknown_headers_never_reach_the_agent():
    assert SECRET not in str([*decoded(headed(send(), x_note=SECRET)).encode()])


@pytest.mark.parametrize("stated", ["text/plain", "application/x-www-form-urlencoded", "application/xml"])
def test_a_wrong_content_type_gets_415(stated):
    with pytest.raises(Malformed) as raised:
        decoded(headed(content_type=stated))
    assert raised.value.status == 415


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/rest/message%3Asend"),
        ("POST", "/rest/%6Dessage:send"),
        ("POST", "/REST/MESSAGE:SEND"),
        ("POST", "/tenant/message:send"),
        ("POST", "/.well-known/message:send"),
        ("POST", "/.well-known/agent-card.json"),
        ("POST", "//message:send"),
        ("POST", "/rest/../message:send"),
        ("POST", "/message:send/"),
        ("POST", "/message:send\n"),
        ("POST", "//"),
        ("PUT", "/"),
        ("GET", "/"),
        ("GET", "/.well-known/tasks"),
        ("GET", "/tenant/.well-known/agent-card.json"),
        ("GET", "/v1/tasks"),
    ],
)
def test_a_path_that_is_not_spelt_as_listed_is_no_route(method, path):
    with pytest.raises(NotFound, match=r"route\.unknown"):
        decoded(send(dialect=REST)._replace(method=method, target=path))


def test_an_operator_can_list_other_paths():
    routes = Routes(("/agent",), ("/tenant/", "", "/v1"))
    assert decode_request(GOOD._replace(target="/agent"), LIMITS, routes).dialect is NEW
    for path in ("/tenant/message:send", "/v1/message:send"):
        assert decode_request(send(dialect=REST)._replace(target=path), LIMITS, routes).dialect is REST
    assert (
        decode_request(send(dialect=OLD_REST)._replace(target="/v1/message:send"), LIMITS, routes).dialect is OLD_REST
    )
    with pytest.raises(NotFound):
        decode_request(GOOD, LIMITS, routes)


def test_an_id_in_a_path_is_read_as_the_agent_reads_it():
    call = decoded(get("/tasks/urn:%61%20é%3F/pushNotificationConfigs/p%31"))
    assert (call.operation, call.task_id) == (Operation.PUSH_GET, "urn:a é?")
    assert call.encode().target == "/tasks/urn%3Aa%20%C3%A9%3F/pushNotificationConfigs/p1"


def test_a_request_with_no_id_is_inspected_like_any_other():
    request = spliced(b'"id": 7, ', b"")
    assert parts_of(request) == [Part("text", SECRET)]
    assert "id" not in forwarded(request)


def test_the_version_and_extensions_reach_the_agent_only_as_they_came():
    sent = decoded(headed(a2a_extensions="urn:a, urn:b")).encode()
    assert (sent.headers["a2a-version"], sent.headers["a2a-extensions"]) == ("1.0", "urn:a, urn:b")
    assert "a2a-version" not in decoded(GOOD._replace(headers={})).encode().headers


def test_every_task_that_a_call_names_is_told():
    body = json.loads(send(taskId="own", contextId="c", referenceTaskIds=["other", "own"]).body)
    webhook = {"taskId": "third", "url": "u", "authentication": {"scheme": "Bearer", "credentials": SECRET}}
    body["params"]["configuration"] = {"taskPushNotificationConfig": webhook}
    call = decoded(post(body))
    assert (call.task_id, call.task_ids, call.context_id) == ("own", ("own", "other", "third"), "c")
    assert call.webhook.authorization == f"Bearer {SECRET}"
    call.set_webhook("https://gateway.test/", "ours")
    assert SECRET.encode() not in call.encode().body
    assert decoded(get("/tasks?contextId=c")).context_id == "c"


def test_the_javascript_sdks_0_3_push_setting_is_read():
    setting = {"name": "tasks/t/pushNotificationConfigs/p", "pushNotificationConfig": {"url": "u"}}
    assert decoded(post(setting, "/v1/tasks/t/pushNotificationConfigs")).webhook.url == "u"


def test_text_that_cannot_be_redacted_is_shown_as_identifiers():
    body = json.loads(send({"raw": "", "mediaType": "a/b; n=1"}, {"raw": "", "mediaType": "c/d"}, contextId="2").body)
    body["id"], body["params"]["tenant"], body["params"]["configuration"] = "3", "4", {"acceptedOutputModes": ["5"]}
    assert set(decoded(post(body, a2a_extensions="6")).identifiers()) == {"m", "a/b; n=1", *"23456"}


@pytest.mark.parametrize("number", [2**64 + 1, -(2**63) - 1, 89014103211118510720])
def test_an_integer_that_this_node_would_round_is_refused(number):
    with pytest.raises(Malformed, match="send it as a string"):
        parts_of(send({"data": {"id": number}}))
    assert parts_of(send({"data": [2**70, 123456789012345680000]})) == [Part("data", [2.0**70, 1.2345678901234568e20])]


def test_numbers_past_64_bits_become_the_doubles_that_agents_make_of_them():
    assert parts_of(send({"data": [10**20, 2**63, -1]})) == [Part("data", [1e20, 2**63, -1])]
    assert parts_of(send({"data": None})) == [Part("data", None)]


@pytest.mark.parametrize("dialect", Dialect)
def test_a_part_can_be_replaced_by_none_one_or_several(dialect):
    call = decoded(send({"text": "a"}, {"text": "b"}, {"text": "c"}, dialect=dialect))
    several = [Part("raw", b"\xff\0", "a/b", "n", {"k": 1}), Part("url", "https://x.test/"), Part("data", {"a": None})]
    call.slots[0].put()
    call.slots[2].put(Part("text", "first thought"))
    call.slots[2].put(*several)
    assert parts_of(call.encode()) == [Part("text", "b"), *several]


def test_a_new_call_holds_its_parts_and_metadata():
    call = new_send("m", [Part("raw", b"x", "a/b")], {"purpose_of_use": "care"})
    call.set_metadata("transform", {"op": "resize"})
    again = decoded(call.encode())
    assert [slot.part for slot in again.slots] == [slot.part for slot in call.slots] == [Part("raw", b"x", "a/b")]
    assert again.metadata == {"purpose_of_use": "care", "transform": {"op": "resize"}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("limits", "within", "past", "rule"),
    [
        (Limits(body=len(GOOD.body)), GOOD, headed(body=GOOD.body + b" "), "body.too-large"),
        (LIMITS, send({"data": nested(64)}), send({"data": nested(65)}), "body.too-deep"),
        (LIMITS, send(metadata={"a": nested(63)}), headed(body=b"[" * 100_000), "body.too-deep"),
        (LIMITS, send(*[{"text": ""}] * 1024), send(*[{"text": ""}] * 1025), "parts.too-many"),
        (Limits(values=100), send({"text": '",[{' * 1000}), send({"data": [[]] * 100}), "body.too-many-values"),
        (LIMITS, send(referenceTaskIds=["t"] * 256), send(referenceTaskIds=["t"] * 257), "list.too-long"),
        (LIMITS, GOOD, GOOD._replace(target="/?" + "a" * 9000), "target.too-long"),
    ],
)
def test_each_limit_holds_exactly(limits, within, past, rule):
    assert decoded(within, limits).slots
    with pytest.raises(TooLarge) as raised:
        decoded(past, limits)
    assert raised.value.rule == rule


@pytest.mark.parametrize(
    ("coding", "bomb"),
    [
        ("gzip", lambda: gzip.compress(bytes(32 << 20), 1)),
        ("gzip", lambda: gzip.compress(bytes(1 << 19)) * 64),
        ("gzip", lambda: gzip.compress(b"") * 40_000),
        ("gzip, gzip", lambda: gzip.compress(gzip.compress(bytes(32 << 20), 1))),
    ],
)
def test_the_limit_holds_after_decompression_without_inflating_it_all(coding, bomb):
    request = headed(body=bomb(), content_encoding=coding)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            decoded(request, Limits(body=1 << 20))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_nothing_that_holds_content_prints_it():
    call = decoded(GOOD)
    assert SECRET not in repr([GOOD, call, call.slots, call.encode(), call.slots[0].part])
