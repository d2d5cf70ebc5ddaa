"""In 0.3 REST the JavaScript SDK puts a file in base64 once, and the Python SDK twice."""

import base64
import json

import pytest

from partseal.protocols.a2a.decoding import decode_event, restore_reply, restore_request
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.files_03 import Base64
from partseal.protocols.events import Event
from tests.support.a2a import LIMITS, SECRET, answered, as_bytes, b64, decoded, send

ONCE, TWICE = Base64
CALLERS = {ONCE: "node", TWICE: "python-httpx/0.28.1", None: "curl/8.5.0"}
AGENTS = {ONCE: {"x_powered_by": "Express"}, TWICE: {"server": "uvicorn"}}
FILES = [b"\x89PNG\r\n\x1a\n\xfb\xff", b"hello, world", b"test", b64(b"itself base64").encode(), b""]


def spelt(content, habit, media_type="text/plain"):
    once = b64(content)
    return {"file": {"fileWithBytes": once if habit is ONCE else b64(once.encode()), "mimeType": media_type}}


def call_from(caller, *parts):
    request = send(*parts, dialect=Dialect.REST_03)
    return request._replace(headers=request.headers | {"user-agent": CALLERS[caller]})


def across_nodes(document, restore):
    parts = [slot.part for slot in document.slots]
    restored = restore(document.skeleton())
    for slot, part in zip(restored.slots, parts, strict=True):
        slot.put(part)
    return restored


def parts_in(sent):
    return json.loads(sent.body)["message"]["content"]


@pytest.mark.parametrize("content", FILES)
@pytest.mark.parametrize("caller", Base64)
@pytest.mark.parametrize("agent", [*Base64, None])
def test_the_agent_gets_the_file_that_the_caller_meant(content, caller, agent):
    call = decoded(call_from(caller, spelt(content, caller)))
    assert call.slots[0].part.content == content
    for each in (call, across_nodes(call, lambda bones: restore_request(bones, LIMITS))):
        each.agent_base64 = agent
        assert parts_in(each.encode()) == [spelt(content, agent or caller)]
        assert "partseal-base64" not in each.encode().headers


@pytest.mark.parametrize("content", FILES)
@pytest.mark.parametrize("caller", [*Base64, None])
@pytest.mark.parametrize("agent", Base64)
def test_the_caller_gets_the_file_that_the_agent_meant(content, caller, agent):
    request, body = call_from(caller), {"message": {"messageId": "r", "content": [spelt(content, agent)]}}
    call, reply = decoded(request), answered(body, request, **AGENTS[agent])
    call.agent_base64 = agent
    event = decode_event(call, Event(as_bytes(body)), LIMITS)
    assert reply.slots[0].part.content == event.slots[0].part.content == content
    for each in (reply, event, across_nodes(reply, lambda bones: restore_reply(call, bones, LIMITS))):
        assert parts_in(each.encode()) == [spelt(content, caller or agent)]


@pytest.mark.parametrize("habit", Base64)
def test_a_picture_tells_how_an_unknown_sender_writes_all_its_files(habit):
    call = decoded(call_from(None, spelt(b"test", habit), spelt(FILES[0], habit, "image/png")))
    assert (call.base64, [slot.part.content for slot in call.slots]) == (habit, [b"test", FILES[0]])


@pytest.mark.parametrize("agent", [*Base64, None])
def test_where_nothing_tells_both_readings_are_shown_and_the_file_leaves_as_it_came(agent):
    part = spelt(b"4111111111111111", ONCE)
    call = decoded(call_from(None, part))
    call.agent_base64 = agent
    assert call.slots[0].part.content == base64.b64decode("4111111111111111")
    assert "4111111111111111" in call.identifiers()
    assert parts_in(call.encode()) == [part]


def test_what_the_python_sdk_would_find_in_a_file_that_is_in_base64_once_is_shown_too():
    assert SECRET in decoded(call_from(ONCE, spelt(b"!" + b64(SECRET.encode()).encode(), ONCE))).identifiers()


def test_python_may_break_its_inner_base64_into_lines():
    call = decoded(call_from(TWICE, spelt(base64.encodebytes(bytes(100)), ONCE)))
    assert call.slots[0].part.content == bytes(100)
