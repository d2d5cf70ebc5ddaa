"""A field that A2A does not define is judged as content and passed on, or refused. It is never dropped in silence."""

import json

import pytest

from partseal.model.errors import BadUpstream, Malformed, TooLarge
from partseal.model.part import Part
from partseal.protocols.a2a.decoding import decode_event, decode_notification, restore_reply, restore_request
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpRequest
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
NOTE = {"note": SECRET}
ITEM = {"modality": "text/plain", "encoding": "utf-8", "data": "a"}
SAID = {"messageId": "m", "parts": [{"text": "a"}]}


def get(target, body=b""):
    return HttpRequest("GET", target, {}, body)


def with_fields(request, /, *path, **fields):
    node = body = json.loads(request.body)
    for step in path:
        node = node.setdefault(step, {})
    node.update(fields)
    return request._replace(body=as_bytes(body))


def is_carried_as_content(read, restore):
    """Hold that the note is passed on, is shown to the filters, crosses nodes, and may be withheld."""
    document = read()
    assert str([*document.encode()]).count(SECRET) == 1
    assert "note" in document.identifiers()
    assert json.loads(restore(document.skeleton()).skeleton()) == json.loads(document.skeleton())
    document = read()
    through_the_items(document, lambda value: "filtered" if value == SECRET else value)
    assert "filtered" in str([*document.encode()]) and SECRET not in str([*document.encode()])
    without_asides(document)
    assert "filtered" not in str([*document.encode()])


@pytest.mark.parametrize(
    "request_",
    [
        *(send(dialect=each, **NOTE) for each in Dialect),
        *(with_fields(send(dialect=each), **NOTE) for each in Dialect),
        *(send(dialect=each)._replace(target=f"{send(dialect=each).target}?note={SECRET}") for each in Dialect),
        with_fields(send(), "params", **NOTE),
        with_fields(send(dialect=OLD), "params", "configuration", **NOTE),
        post(rpc("GetTask", {"id": "t", **NOTE})),
        post(b"", f"/tasks/t:cancel?note={SECRET}"),
        get(f"/tasks?pageSize=2&note={SECRET}"),
        get(f"/.well-known/agent-card.json?note={SECRET}"),
        post({"multimodal_payload": [ITEM], **NOTE}),
        post({"data": "QQ==", **NOTE}),
        post({"data": "QQ=="}, f"/?note={SECRET}"),
    ],
)
def test_an_unknown_field_of_a_call_is_carried_as_content(request_):
    is_carried_as_content(lambda: decoded(request_), lambda skeleton: restore_request(skeleton, LIMITS))


@pytest.mark.parametrize(
    ("body", "request_", "status"),
    [
        (result({"task": task()}) | NOTE, send(), 200),
        (result({"task": task(), **NOTE}), send(), 200),
        (result({"task": task(**NOTE)}), send(), 200),
        (result({"task": task(status=NOTE)}), send(), 200),
        (result({"task": task(history=[SAID | NOTE])}), send(), 200),
        (result(task(state="completed", artifacts=[NOTE])), send(dialect=OLD), 200),
        (result({"tasks": [task(**NOTE)]}), post(rpc("ListTasks", {})), 200),
        ({"error": {"code": 1, **NOTE}}, send(), 200),
        ({"error": {"code": 500}, **NOTE}, send(dialect=REST), 500),
        (result({"task": task(**NOTE, history=[SAID | {"note": 1}])}), post({"multimodal_payload": [ITEM]}), 200),
        (result({"message": SAID | NOTE}), post({"data": "QQ=="}), 200),
    ],
)
def test_an_unknown_field_of_a_reply_is_carried_as_content(body, request_, status):
    is_carried_as_content(
        lambda: answered(body, request_, status), lambda skeleton: restore_reply(decoded(request_), skeleton, LIMITS)
    )


def test_an_unknown_field_of_an_event_or_a_notification_is_carried_as_content():
    call, body = decoded(send(dialect=REST, stream=True)), {"statusUpdate": {"taskId": "t", "status": {}, **NOTE}}
    is_carried_as_content(
        lambda: decode_event(call, Event(as_bytes(body)), LIMITS), lambda bones: restore_reply(call, bones, LIMITS)
    )
    is_carried_as_content(
        lambda: decode_notification(as_bytes(body), JSON, LIMITS), lambda bones: restore_reply(None, bones, LIMITS)
    )


@pytest.mark.parametrize("envelope", ["multimodal", "legacy"])
def test_an_agent_that_speaks_an_envelope_gets_unknown_fields_unless_they_collide(envelope):
    assert json.loads(decoded(send(agentId="coder")).encode(envelope).body)["agentId"] == "coder"
    for request in (send(data="x"), with_fields(send(agentId="coder"), "params", agentId="other")):
        with pytest.raises(Malformed, match="no place of its own"):
            decoded(request).encode(envelope)


def test_an_envelopes_other_extensions_reach_the_agent():
    call = decoded(post({"multimodal_payload": [ITEM], "extensions": ["multimodal_routing_v1", "urn:a"]}))
    assert json.loads(call.encode().body)["params"]["message"]["extensions"] == ["urn:a"]


def test_a_blank_parameter_is_passed_on_unless_it_is_one_of_a2as():
    sent = decoded(get("/tasks?page_size=&verbose&includeArtifacts=True&A2A-Version=1.0")).encode()
    assert (sent.target, sent.headers["a2a-version"]) == ("/tasks?includeArtifacts=true&verbose=", "1.0")


@pytest.mark.parametrize(
    ("request_", "name"),
    [
        *((send({"text": "a", **NOTE}, dialect=each), "note") for each in Dialect),
        (send({"file": {"uri": "u", **NOTE}}, dialect=OLD), "note"),
        (send({"file": {"fileWithUri": "u", **NOTE}}, dialect=OLD_REST), "note"),
        (post({"multimodal_payload": [ITEM | NOTE]}), "note"),
        (post({"url": "u", "callbackUrl": SECRET}, "/tasks/t/pushNotificationConfigs"), "callbackUrl"),
        (post({"url": "u", "authentication": {"key": SECRET}}, "/tasks/t/pushNotificationConfigs"), "key"),
        (with_fields(send(), "params", pushNotificationConfig={"url": SECRET}), "pushNotificationConfig"),
        (send(push_notification={"url": SECRET}), "push_notification"),
        *((with_fields(send(), "params", **{name: SECRET}), name) for name in ("id", "taskId", "TASK_ID", "contextId")),
        (with_fields(send(), Params={"id": SECRET}), "Params"),
        (with_fields(send(), message={"taskId": SECRET}), "message"),
        (with_fields(send(dialect=REST), request={"taskId": SECRET}), "request"),
        (post(rpc("GetTask", {"id": "t", "name": f"tasks/{SECRET}"})), "name"),
        (post(rpc("tasks/get", {"id": "t", "taskId": SECRET})), "taskId"),
        (send(__proto__={"taskId": SECRET}), "__proto__"),
        (send(task={"id": SECRET}), "task"),
        (send(security={"readers": SECRET}), "security"),
        (send(agentId="a", agent_id=SECRET), "agent_id"),
        (send()._replace(target=f"/?method={SECRET}"), "method"),
        (send(dialect=REST)._replace(target=f"/message:send?message.taskId={SECRET}"), "message.taskId"),
        (post({"tenant": "a"}, f"/tasks/t:cancel?tenant={SECRET}"), "tenant"),
        (get(f"/tasks/t?id[]={SECRET}"), "id[]"),
        (get(f"/tasks/t?_method={SECRET}"), "_method"),
        (get(f"/tasks/t?access_token={SECRET}"), "access_token"),
        (get(f"/v1/tasks/t?name={SECRET}"), "name"),
    ],
)
def test_a_field_that_has_no_place_or_could_steer_the_agent_is_refused_by_name(request_, name):
    with pytest.raises(Malformed) as raised:
        decoded(request_)
    assert f'the field "{name}"' in str(raised.value)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "request_",
    [
        send({"text": "a", SECRET: 1}),
        send(**{SECRET: 10**400}),
        send(**{f"taskId\0{SECRET}": "t"}),
        send({"text": "a", "kind": "file"}),
        get("/tasks/t", as_bytes(NOTE)),
    ],
)
def test_a_refusal_quotes_no_name_that_is_not_a_plain_word(request_):
    with pytest.raises(Malformed) as raised:
        decoded(request_)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("body", "request_"),
    [
        (result({"message": {"messageId": "m", "parts": [{"text": "a", "HasCancer": 1}]}}), send()),
        (result({"message": SAID | {"id.HasCancer": "t"}}), send()),
        (result({"task": task(HasCancer=10**400)}), send()),
        (result({"task": task(taskId="another")}), send()),
        (result({"tasks": [], "HasCancer": ["another"]}), post(rpc("ListTasks", {}))),
        (result({"tasks": []}) | {"HasCancer": ["another"]}, post(rpc("ListTasks", {}))),
        ({"error": {"code": 1, "error": "HasCancer"}}, send()),
    ],
)
def test_a_field_of_a_reply_that_cannot_be_passed_on_is_refused_without_its_name(body, request_):
    with pytest.raises(BadUpstream, match=r"reply\.malformed") as raised:
        answered(body, request_)
    assert "HasCancer" not in str(raised.value)


def test_final_ends_a_task_only_in_a_status_update():
    call = decoded(send(dialect=REST, stream=True))
    update = {"artifactUpdate": {"taskId": "t", "artifact": {}, "final": True}}
    assert not decode_event(call, Event(as_bytes(update)), LIMITS).final


def test_what_only_repeats_or_is_empty_is_left_out():
    hybrid = send({"kind": "text", "type": "text", "text": "hi", "note": None, "tags": []}, kind="message")
    assert decoded(hybrid).encode() == decoded(send()).encode()


def test_a_0_3_data_parts_type_is_judged_and_kept():
    call = decoded(send({"kind": "data", "data": {}, "mimeType": "application/fhir+json"}, dialect=OLD))
    assert call.slots[0].part == Part("data", {}, "application/fhir+json")
    call.slots[0].hold(call.slots[0].part)
    assert decoded(call.encode()).slots[0].part == call.slots[0].part


def test_unknown_fields_are_limited_in_number():
    assert decoded(send(**{f"f{number}": 1 for number in range(1024)})).slots
    with pytest.raises(TooLarge, match=r"fields\.too-many"):
        decoded(send(**{f"f{number}": 1 for number in range(1025)}))
