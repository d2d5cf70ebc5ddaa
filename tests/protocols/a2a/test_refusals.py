import json

import pytest

from partseal.model import errors
from partseal.protocols.a2a.decoding import decode_event, decode_reply, restore_reply
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.refusals import read_refusal, refusal, refusal_event
from partseal.protocols.events import EventReader
from partseal.protocols.messages import HttpReply
from tests.support.a2a import LIMITS, SECRET, decoded, post, rpc, send

KINDS = [kind for kind in errors.Refused.__subclasses__() if kind.__module__ == errors.__name__]


def refused(kind=errors.Denied):
    error = kind("node.caches", "a reason", part=0, rules=("node.caches", "own_team.rule"))
    error.audit_id = "gateway/17"
    return error


@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_crosses_nodes_whole(kind):
    read = read_refusal(refusal(refused(kind), None))
    assert (type(read), vars(read)) == (kind, vars(refused(kind)))


@pytest.mark.parametrize(
    "reply",
    [
        HttpReply(403, {}, b"Forbidden"),
        HttpReply(403, {}, b'{"error": {"data": [{"metadata": {"rules": 1}}]}}'),
        refusal(refused(), None)._replace(status=200),
        refusal(errors.Denied("\x1b[2J"), None),
    ],
)
def test_anything_else_is_not_taken_for_a_refusal(reply):
    assert read_refusal(reply) is None


@pytest.mark.parametrize("dialect", Dialect)
def test_a_call_that_did_not_decode_is_refused_in_the_same_dialect(dialect):
    request = send({"text": SECRET}, dialect=dialect)
    assert refusal(refused(), request) == refusal(refused(), decoded(request))
    assert SECRET.encode() not in refusal(refused(), request).body


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"id": {"a": 1}}', b'{"id": null, "method": []}'])
def test_a_body_that_is_no_call_is_refused_too(body):
    reply = refusal(refused(errors.Malformed), post(body))
    assert (reply.status, json.loads(reply.body)["id"]) == (400, None)


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_is_a_reply_that_can_travel_on(dialect, kind):
    call = decoded(send(dialect=dialect, stream=True))
    reply = restore_reply(call, decode_reply(call, refusal(refused(kind), call), LIMITS).skeleton(), LIMITS)
    assert reply.encode_event() == refusal_event(refused(kind), call)
    assert decode_event(call, *EventReader(LIMITS).feed(reply.encode_event()), LIMITS).is_error


def details_of(reply):
    error = json.loads(reply.body)["error"]
    found = error.get("details") or error["data"]
    return found if isinstance(found, dict) else found[0]["metadata"]


@pytest.mark.parametrize("dialect", Dialect)
def test_a_replay_names_the_task_that_its_message_began(dialect):
    error = refused(errors.Replayed)
    assert "taskId" not in details_of(refusal(error, send(dialect=dialect)))
    error.task_id = "task 1"
    crossed = refusal(read_refusal(refusal(error, None)), send(dialect=dialect))
    assert (crossed.status, details_of(crossed)["taskId"]) == (409, "task 1")
    assert "[task id task 1]" in json.loads(crossed.body)["error"]["message"]


@pytest.mark.parametrize("task_id", ["a\nb", "a" * 257])
def test_a_refusal_with_an_unfit_task_id_is_not_taken_for_one(task_id):
    error = refused(errors.Replayed)
    error.task_id = task_id
    assert read_refusal(refusal(error, None)) is None


@pytest.mark.parametrize("dialect", Dialect)
def test_a_refusal_says_whether_the_agent_ran(dialect):
    error = refused()
    assert b"agentRan" not in refusal(error, send(dialect=dialect)).body
    assert "did run" not in str(error)
    error.agent_ran = True
    crossed = refusal(read_refusal(refusal(error, None)), send(dialect=dialect))
    assert details_of(crossed)["agentRan"] == "true"
    assert json.loads(crossed.body)["error"]["message"].count("the agent did run") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", Dialect)
def test_a_refused_reply_comes_in_a_form_that_the_old_json_rpc_client_reads(dialect, stream):
    error, call = refused(), decoded(send(dialect=dialect, stream=stream))
    assert refusal(error, call).status == 403
    error.agent_ran = True
    reply, old = refusal(error, call), dialect is Dialect.JSONRPC_03
    assert reply.status == (200 if old else 403) and b"the agent did run" in reply.body
    assert (reply.headers["content-type"] == "text/event-stream") == (old and stream)
    assert (reply.body == refusal_event(error, call)) == (old and stream)


def refusal_of(request):
    with pytest.raises(errors.Refused) as raised:
        decoded(request)
    return refusal(raised.value, request)


@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (refusal_of(post(b"{}", content_type="text/plain")), 415, -32005),
        (refusal_of(post(rpc("GetTask", {}))), 400, -32602),
        (refusal_of(send({"text": "a", "note": 1})), 400, -32602),
        (refusal_of(send({"text": 1}, dialect=Dialect.REST_03)), 400, -32602),
        (refusal_of(post({"jsonrpc": "1.0"})), 400, -32600),
        (refusal(errors.Denied("part.undeclared"), send()), 403, -32005),
        (refusal(errors.Denied("webhook.not-allowed"), send()), 403, -32003),
        (refusal(errors.Denied("webhook.not-allowed"), send(dialect=Dialect.REST)), 400, 400),
        (refusal(errors.Denied("reader.not-allowed"), send()), 403, -32600),
    ],
)
def test_a_refusal_has_the_specifications_own_code_where_one_fits(reply, status, code):
    body = json.loads(reply.body)
    assert (reply.status, body.get("code") or body["error"]["code"]) == (status, code)


def test_an_undeclared_type_in_the_reply_is_not_blamed_on_the_callers_own():
    error = errors.Denied("part.undeclared")
    error.agent_ran = True
    assert json.loads(refusal(error, send()).body)["error"]["code"] == -32600
