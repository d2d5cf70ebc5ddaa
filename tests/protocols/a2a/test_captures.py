"""Every captured exchange of the stock SDK decodes, and comes out again meaning the same."""

import json

import pytest

from partseal.model.part import Part
from partseal.protocols.a2a.decoding import (
    decode_event,
    decode_notification,
    decode_reply,
    decode_request,
    restore_reply,
    restore_request,
)
from partseal.protocols.a2a.document import Dialect, Operation
from partseal.protocols.events import EventReader
from partseal.protocols.messages import HttpReply, HttpRequest
from tests.support.a2a import LIMITS, SECRET, without_asides


@pytest.fixture(scope="module")
def exchanges(shared):
    """Each capture's name, request, reply, and the documents in its reply."""
    folder, used = shared / "a2a-captures", {"INDEX.json"}

    def body(name, side):
        files = [*folder.glob(f"{name}.{side}.*")]
        used.update(file.name for file in files)
        return files[0].read_bytes() if files else b""

    found = {}
    for name, entry in json.loads((folder / "INDEX.json").read_text()).items():
        target = entry["path"] + (f"?{entry['query']}" if entry["query"] else "")
        request = HttpRequest(entry["method"], target, entry["request_headers"], body(name, "req"))
        found[name] = request, HttpReply(entry["status"], entry["response_headers"], body(name, "resp"))
    assert used == {file.name for file in folder.iterdir()}
    return found


def calls(exchanges):
    return [(name, *exchange) for name, exchange in exchanges.items() if "webhook" not in name]


def answers(call, reply):
    """Return each document of a reply, with the JSON that it was made from."""
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return [(decode_reply(call, reply, LIMITS), reply.body)]
    reader = EventReader(LIMITS)
    events = reader.feed(reply.body)
    reader.close()
    return [(decode_event(call, event, LIMITS), event.data) for event in events]


def meaning(body):
    tree = json.loads(body or "null")
    if isinstance(tree, dict) and "error" in tree:
        tree["error"] = {name: value for name, value in tree["error"].items() if value is not None}
    return tree


def refilled(restored, original):
    for slot, source in zip(restored.slots, original.slots, strict=True):
        assert (slot.place, slot.task_id, slot.holder_id) == (source.place, source.task_id, source.holder_id)
        slot.put(source.part)
    return restored


def test_every_request_is_forwarded_with_its_meaning_and_headers(exchanges):
    for name, request, _ in calls(exchanges):
        call = decode_request(request, LIMITS)
        for sent in (call.encode(), refilled(restore_request(call.skeleton(), LIMITS), call).encode()):
            assert (sent.method, sent.target, meaning(sent.body)) == (*request[:2], meaning(request.body)), name
            for header in ("a2a-version", "a2a-extensions", "x-a2a-extensions"):
                assert sent.headers.get(header) == request.headers.get(header), name
        assert name == "card" or name.startswith(f"v{call.dialect}-")


def test_every_reply_and_event_is_returned_with_its_meaning(exchanges):
    for name, request, reply in calls(exchanges):
        call = decode_request(request, LIMITS)
        documents = answers(call, reply)
        assert documents, name
        for document, source in documents:
            for each in (document, refilled(restore_reply(call, document.skeleton(), LIMITS), document)):
                assert (each.encode().status, meaning(each.encode().body)) == (reply.status, meaning(source)), name
                (event,) = EventReader(LIMITS).feed(each.encode_event())
                assert meaning(event.data) == meaning(source), name
        assert documents[-1][0].is_error == name.endswith("error"), name


def test_every_notification_is_passed_on_with_its_meaning(exchanges):
    notifications = [request for name, (request, _) in exchanges.items() if "webhook" in name]
    assert len(notifications) == 16
    for request in notifications:
        document = decode_notification(request.body, request.headers, LIMITS)
        restored = refilled(restore_reply(None, document.skeleton(), LIMITS), document)
        assert meaning(document.encode().body) == meaning(restored.encode().body) == meaning(request.body)
        assert document.tasks[0][0]


def test_the_captures_cover_every_operation_of_every_dialect(exchanges):
    seen = {(call.dialect, call.operation) for call in (decode_request(r, LIMITS) for _, r, _ in calls(exchanges))}
    expected = {(dialect, operation) for dialect in Dialect for operation in Operation if operation != Operation.CARD}
    expected -= {(Dialect.JSONRPC_03, Operation.LIST_TASKS), (Dialect.REST_03, Operation.LIST_TASKS)}
    assert seen == expected | {(Dialect.REST, Operation.CARD)}


@pytest.mark.parametrize("dialect", Dialect)
def test_the_same_parts_come_out_of_every_dialect(exchanges, dialect):
    call = decode_request(exchanges[f"v{dialect}-send"][0], LIMITS)
    assert [slot.part for slot in call.slots] == [
        Part("text", "Patient note 001", metadata={"n": 1}),
        Part("raw", b"\x89PNG\r\n\x1a\n\xfb\xff", "image/png", "scan.png"),
        Part("url", "https://files.invalid/r.pdf", "application/pdf", "r.pdf"),
        Part("data", {"dx": ["E11.9"], "mrn": 12345}, "application/json" if dialect.startswith("1") else None),
    ]
    assert (call.message_id, call.metadata, call.task_ids) == ("m-1", {"ward": 7}, ())


def test_no_content_is_left_once_parts_and_free_text_are_gone(exchanges):
    content = (SECRET, "Patient note", "iVBOR", "aVZCT1", "E11.9", "ward", "trace", "why", 'working"}]', "dob?")
    for name, request, reply in calls(exchanges):
        call = decode_request(request, LIMITS)
        for document in (call, *(document for document, _ in answers(call, reply))):
            without_asides(document)
            for slot in document.slots:
                slot.put()
            left = document.encode().body + document.skeleton()
            assert not [each for each in content if each.encode() in left], name


@pytest.mark.parametrize("dialect", Dialect)
def test_calls_about_a_task_name_it(exchanges, dialect):
    for kind in ("get", "cancel", "subscribe", "pushcfg-create", "pushcfg-get", "pushcfg-list", "pushcfg-delete"):
        request, _ = exchanges[f"v{dialect}-{kind}"]
        call = decode_request(request, LIMITS)
        assert len(call.task_id) == 36
        assert call.task_id in request.target + request.body.decode()
        assert call.task_id != call.rpc_id
        assert call.task_ids == (call.task_id,)


@pytest.mark.parametrize("dialect", Dialect)
def test_chunks_say_where_they_belong_and_only_the_last_event_is_final(exchanges, dialect):
    request, reply = exchanges[f"v{dialect}-chunks"]
    events = [document for document, _ in answers(decode_request(request, LIMITS), reply)]
    chunks = [slot for event in events for slot in event.slots if slot.place == "artifact"]
    assert [(s.part.content, s.holder_id, s.append, s.last_chunk) for s in chunks] == [
        ("SSN 123-4", "echo", False, False),
        ("5-6789", "echo", True, True),
    ]
    assert [event.final for event in events] == [False] * (len(events) - 1) + [True]
    assert {slot.task_id for event in events for slot in event.slots} == {events[0].tasks[0][0]}
    assert {slot.place for event in events for slot in event.slots} == {"history", "status", "artifact"}


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("kind", ["push", "pushcfg-create"])
def test_a_callers_webhook_can_be_replaced(exchanges, dialect, kind):
    call = decode_request(exchanges[f"v{dialect}-{kind}"][0], LIMITS)
    assert call.webhook == ("http://127.0.0.1:43283/sink", "dummy-token", None)
    call.set_webhook("https://gateway.test/push", "ours")
    assert decode_request(call.encode(), LIMITS).webhook == ("https://gateway.test/push", "ours", None)
    assert b"sink" not in call.encode().body


@pytest.mark.parametrize("dialect", Dialect)
def test_webhooks_in_a_list_can_be_changed_or_dropped(exchanges, dialect):
    request, reply = exchanges[f"v{dialect}-pushcfg-list"]
    call = decode_request(request, LIMITS)
    document, seen = decode_reply(call, reply, LIMITS), []
    document.map_webhooks(lambda webhook: webhook._replace(url="https://caller.test/", authorization="Bearer a b"))
    decode_reply(call, document.encode(), LIMITS).map_webhooks(lambda webhook: seen.append(webhook) or webhook)
    assert seen == [("https://caller.test/", "dummy-token", "Bearer a b")]
    document.map_webhooks(lambda webhook: None)
    assert b"dummy-token" not in document.encode().body
