import gzip
import json
import zlib

import pytest

from partseal.model.errors import BadUpstream, Malformed, NotFound
from partseal.model.part import Part
from partseal.protocols.a2a.decoding import chunk_event, decode_event, decode_notification
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.events import Event, EventReader
from partseal.protocols.messages import HttpRequest, Limits
from tests.support.a2a import (
    JSON,
    LIMITS,
    SECRET,
    answered,
    as_bytes,
    decoded,
    post,
    result,
    rpc,
    send,
    task,
    through_the_items,
    without_asides,
)

NEW, REST, OLD, OLD_REST = Dialect
TEXT = json.dumps(result({"message": {"messageId": "r", "parts": [{"text": "Zoë"}]}}), ensure_ascii=False)
LIST = post(rpc("ListTasks", {}))
CARD = HttpRequest("GET", "/.well-known/agent-card.json", {}, b"")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (gzip.compress(TEXT.encode()), {"content_encoding": "gzip"}),
        (gzip.compress(TEXT[:9].encode()) + gzip.compress(TEXT[9:].encode()), {"content_encoding": "x-gzip"}),
        (zlib.compress(TEXT.encode()), {"content_encoding": "deflate"}),
        (zlib.compress(TEXT.encode(), wbits=-15), {"content_encoding": "deflate"}),
        (gzip.compress(zlib.compress(TEXT.encode())), {"content_encoding": "deflate, identity, gzip"}),
        (TEXT.encode("utf-8-sig"), {"content_type": "text/plain"}),
        (TEXT.encode("utf-16"), {"content_type": "application/json; charset=UTF-16"}),
        (TEXT.encode("latin1"), {"content_type": "application/json;charset=ISO-8859-1"}),
    ],
)
def test_any_ordinary_encoding_of_a_reply_comes_out_as_plain_utf_8(body, headers):
    sent = answered(body, **headers).encode()
    assert (sent.headers, json.loads(sent.body.decode())) == (JSON, json.loads(TEXT))


@pytest.mark.parametrize(
    ("body", "request_", "status"),
    [
        (result({"note": SECRET}), None, 200),
        (result(SECRET), None, 200),
        (result(None), None, 200),
        (result({"task": task(), "message": {"messageId": SECRET}}), None, 200),
        (result({"statusUpdate": {"taskId": "t", "status": {}}}), None, 200),
        (result({"task": task(state=SECRET)}), None, 200),
        (result({"task": task(status={"timestamp": SECRET})}), None, 200),
        (result({"task": task(artifacts=[{"parts": [{"video": SECRET}]}])}), None, 200),
        (result({"task": task(artifacts=[{"content": [{"text": SECRET}]}])}), None, 200),
        (result({"task": task()}) | {"error": {"code": 1, "message": SECRET}}, None, 200),
        (result({"task": task()}), None, 500),
        (result({"task": task()}), None, 307),
        (result({"kind": SECRET, **task(state="completed")}), send(dialect=OLD), 200),
        (result({"note": SECRET}), LIST, 200),
        ({"error": SECRET}, None, 200),
        ({"note": SECRET}, send(dialect=REST), 200),
        ({"note": SECRET}, send(dialect=REST), 500),
        ({"note": SECRET}, CARD, 200),
        (SECRET.encode(), None, 500),
        (b"", None, 204),
    ],
)
def test_a_reply_of_an_unknown_shape_is_refused(body, request_, status):
    with pytest.raises(BadUpstream, match=r"reply\.malformed") as raised:
        answered(body, request_, status)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("event", [Event(b"[DONE]"), Event(b'{"note": 1}'), Event(as_bytes({"task": task()}), "error")])
def test_an_event_of_an_unknown_shape_is_refused(event):
    with pytest.raises(BadUpstream):
        decode_event(decoded(send(dialect=REST, stream=True)), event, LIMITS)


def test_a_reply_past_the_limit_is_refused_as_the_agents_fault():
    with pytest.raises(BadUpstream, match=r"reply\.too-large"):
        answered(gzip.compress(TEXT.encode() + b" " * 2000), limits=Limits(body=1000), content_encoding="gzip")


@pytest.mark.parametrize("request_", [send(), send(dialect=OLD_REST), CARD])
def test_a_web_servers_own_page_keeps_its_status_and_loses_its_text(request_):
    reply = answered(f"<h1>{SECRET}</h1>".encode(), request_, 429, retry_after="3")
    assert (reply.is_error, reply.card, reply.encode().status, reply.encode().headers["retry-after"]) == (
        True,
        None,
        429,
        "3",
    )
    assert SECRET.encode() not in reply.encode().body


def test_unknown_headers_and_ids_of_a_reply_never_reach_the_caller():
    body = result({"task": task()}) | {"id": SECRET}
    sent = answered(body, set_cookie=SECRET, a2a_extensions="urn:a").encode()
    assert json.loads(sent.body) == result({"task": task()})
    assert sent.headers == JSON | {"a2a-extensions": "urn:a"}


def test_every_place_where_text_can_hide_is_offered_once():
    def said(name):
        part = {"text": "a", "metadata": {"of": "a part"}}
        return {"messageId": "m", "parts": [part], "metadata": {"of": name}, "extensions": [name]}

    artifact = {"name": "1", "description": "2", "metadata": {"of": "3"}, "extensions": ["4"]}
    fields = {"status": {"message": said("5")}, "history": [said("6")], "artifacts": [artifact, {"name": ""}]}
    reply, offered = answered(result({"task": task(**fields, metadata={"of": "7"})})), []

    def change(value):
        offered.append(json.dumps(value))
        return json.loads(offered[-1].translate(str.maketrans("123456", "******")))

    through_the_items(reply, change)
    assert sorted(digit for each in offered for digit in each if digit.isdigit()) == [*"123455667"]
    assert not set(b"123456") & set(reply.encode().body.replace(b'"2.0"', b""))
    assert reply.encode().body.count(b"a part") == 2


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (NEW, {"error": {"code": -32603, "message": SECRET, "data": [{"note": SECRET}]}}),
        (REST, {"error": {"code": 500, "message": SECRET, "details": [{"reason": SECRET}]}}),
        (REST, {"type": "about:blank", "title": SECRET, "status": 500, "detail": SECRET}),
        (OLD_REST, {"code": -32603, "message": SECRET, "data": {"note": SECRET}}),
    ],
)
def test_an_errors_text_can_be_filtered_or_dropped(dialect, body):
    filtered, dropped = (answered(body, send(dialect=dialect), 500) for _ in range(2))
    through_the_items(filtered, lambda value: json.loads(json.dumps(value).replace(SECRET, "gone")))
    without_asides(dropped)
    assert filtered.encode().body.count(b"gone") == 2
    assert b"withheld" in dropped.encode().body
    assert SECRET.encode() not in filtered.encode().body + dropped.encode().body


def test_a_dropped_rest_error_still_says_which_error_it_is():
    error = {"code": 404, "details": [{"reason": "TASK_NOT_FOUND", "metadata": {"note": SECRET}}]}
    reply = answered({"error": error}, send(dialect=REST), 404)
    without_asides(reply)
    assert b"TASK_NOT_FOUND" in reply.encode().body
    assert SECRET.encode() not in reply.encode().body


def test_a_list_keeps_no_trace_of_the_tasks_that_are_dropped():
    def listed(name):
        return task(name, metadata={"of": name}, artifacts=[{"artifactId": name, "parts": [{"text": name}]}])

    tasks = [listed("theirs"), listed("mine"), listed("theirs too")]
    reply, offered = answered(result({"tasks": tasks, "totalSize": 90, "nextPageToken": ""}), LIST), []
    reply.keep_tasks(lambda name: name == "mine")
    through_the_items(reply, lambda value: offered.append(value) or value)
    assert json.loads(reply.encode().body)["result"] == {"tasks": [listed("mine")], "totalSize": 1, "nextPageToken": ""}
    assert (offered, reply.tasks) == ([{"of": "mine"}], (("mine", "context of mine"),))
    assert [slot.task_id for slot in reply.slots] == ["mine"]
    assert "theirs" not in str([*reply.identifiers(), reply.skeleton()])


def test_a_part_belongs_to_the_task_around_it_whatever_its_message_says():
    message = {"messageId": "m", "taskId": "another", "parts": [{"text": "a"}]}
    assert answered(result({"task": task(history=[message])})).slots[0].task_id == "t"


def test_a_lone_webhook_that_is_dropped_is_not_found():
    reply = answered(result({"url": "u"}), post(rpc("GetTaskPushNotificationConfig", {"taskId": "t", "id": "p"})))
    with pytest.raises(NotFound):
        reply.map_webhooks(lambda webhook: None)


@pytest.mark.parametrize("dialect", Dialect)
def test_a_held_back_tail_is_appended_to_its_own_artifact(dialect):
    call = decoded(send(dialect=dialect, stream=True))
    update = {"taskId": "t", "contextId": "c", "artifact": {"artifactId": "a", "parts": [{"text": "SSN 123-"}]}}
    body = call.grammar.wrap("artifactUpdate", update)
    first = decode_event(call, Event(as_bytes(result(body) if call.grammar.jsonrpc else body)), LIMITS)
    (event,) = EventReader(LIMITS).feed(chunk_event(first, first.slots[0], Part("text", "tail")).encode_event())
    tail = decode_event(call, event, LIMITS)
    assert [(s.part.content, s.holder_id, s.append) for s in tail.slots] == [("tail", "a", True)]
    assert (tail.tasks, tail.final) == ((("t", "c"),), False)


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (OLD, task(state="completed", kind="task", artifacts=[{"parts": [{"kind": "text", "text": "a"}]}])),
        (OLD_REST, {"task": task(history=[{"messageId": "m", "content": [{"text": "a"}]}])}),
        (REST, {"task": task(history=[{"messageId": "m", "parts": [{"text": "a"}]}])}),
    ],
)
def test_a_notification_is_read_and_passed_on_in_its_own_dialect(dialect, body):
    notification = decode_notification(as_bytes(body), JSON, LIMITS)
    assert (notification.dialect, notification.slots[0].part, notification.final) == (dialect, Part("text", "a"), True)
    assert json.loads(notification.encode().body) == body


@pytest.mark.parametrize("body", [{"note": SECRET}, [], b"", {"error": {"code": 1}}])
def test_a_notification_of_an_unknown_shape_is_refused(body):
    with pytest.raises(Malformed):
        decode_notification(as_bytes(body), JSON, LIMITS)
