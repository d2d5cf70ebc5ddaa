import json
from typing import get_args

import pytest
from anthropic.types.beta import BetaContentBlock, BetaContentBlockParam

from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound
from partseal.protocols.anthropic.blocks import _MEMBERS
from partseal.protocols.anthropic.codec import Codec
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.prompts import CLAUDE_BLOCKS, JSON, NOTICE, SECRET, cleared, is_secret, post, shows_secret
from tests.support.vendors import _hints, check_messages, claude_events, claude_message

CODEC = Codec(Limits())
MARKER = {"cache_control": {"type": "ephemeral"}}
CALL = {"type": "tool_use", "id": "t1", "name": "f", "input": {"a": SECRET}}


def prompt(*blocks, **more):
    return {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [*blocks]}], **more}


def read(body, seen=None):
    return CODEC.read_request(post("/v1/messages", body), seen)


def written(message, **treatment):
    return json.loads(CODEC.write_request(cleared(message, **treatment)).body)


def streamed(events, limits=None, **treatment):
    stream = Codec(limits or Limits()).read_events(read(prompt()))
    messages = [*stream.feed_all([Event(json.dumps(each).encode()) for each in events]), *stream.end()]
    lines = b"".join(CODEC.write_event(cleared(each, **treatment)) for each in messages).splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]


def with_arguments(text):
    start, stop = [*claude_events([CALL])][2], {"type": "content_block_stop", "index": 0}
    delta = {"type": "input_json_delta", "partial_json": text}
    return [start, {"type": "content_block_delta", "index": 0, "delta": delta}, stop]


def test_every_block_type_of_the_sdk_is_known():
    literals = [_hints(kind)["type"] for kind in get_args(BetaContentBlockParam) if isinstance(kind, type)]
    literals += [kind.model_fields["type"].annotation for kind in get_args(get_args(BetaContentBlock)[0])]
    names = {name for each in literals for name in get_args(each)}
    assert len(names) > 20 and names <= _MEMBERS.keys()


def test_every_block_goes_unchanged_and_holds_its_content_as_content():
    body = prompt(*CLAUDE_BLOCKS)
    check_messages(body)
    message = read(body)
    assert not any(is_secret(item) for item in message.items if item.role != "content")
    assert written(message) == body


def test_with_every_block_withheld_the_request_is_valid_and_shows_nothing():
    body = written(read(prompt(*CLAUDE_BLOCKS)), withheld=lambda item: True)
    check_messages(body)
    assert not shows_secret(json.dumps(body).encode())


def test_a_result_names_its_tool_also_when_the_call_needs_no_scan():
    seen, body = Conversations().between(), prompt(CALL)
    written(read(body, seen))
    body["messages"].append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "r"}]})
    assert [(item.part.content, item.tool) for item in read(body, seen).items if not item.known] == [("r", "f")]


def test_a_marker_that_moves_does_not_make_the_beginning_look_changed():
    seen, first = Conversations().between(), {"type": "text", "text": "first"}
    written(read(prompt(first | MARKER), seen))
    body = prompt(first)
    body["messages"].append({"role": "user", "content": [{"type": "text", "text": "next", **MARKER}]})
    message = read(body, seen)
    assert [item.part.content for item in message.items if not item.known] == ["next"]
    assert written(message) == body


def test_no_cache_leaves_a_tool_s_own_argument_of_that_name():
    body = prompt(CALL | {"input": MARKER} | MARKER, tools=[{"type": "advisor_20260301", "caching": {"ttl": "5m"}}])
    left = prompt(CALL | {"input": MARKER}, tools=[{"type": "advisor_20260301"}])
    assert written(read(body), no_store=True) == left


def test_a_thread_has_the_labels_of_its_earlier_messages_and_cannot_go_on_under_no_cache():
    message = read(prompt(thread={"type": "continue", "previous_message_id": "msg_0"}))
    assert [item.refers for item in message.items] == ["msg_0"]
    reply = HttpReply(200, JSON, json.dumps(claude_message([])).encode())
    assert (CODEC.read_reply(message, reply).defines, CODEC.read_reply(read(prompt()), reply).defines) == (
        ["msg_1"],
        [],
    )
    with pytest.raises(Denied, match="no-cache"):
        written(message, no_store=True)


def test_purpose_and_patient_are_read_from_metadata_and_go_no_further():
    message = read(prompt(metadata={"purpose_of_use": "Treatment", "patient_id": "p1", "user_id": "u"}))
    assert (message.purpose, message.subject, written(message)["metadata"]) == ("treatment", "p1", {"user_id": "u"})


@pytest.mark.parametrize(
    ("body", "passes_on"),
    [
        (prompt(tools=[{"name": "f"}, {"type": "bash_20250124"}]), False),
        (prompt(tools=[{"type": "web_fetch_20260318"}]), True),
        (prompt(tools=[{"type": "telephone_20300101"}]), True),
        (prompt(mcp_servers=[{"url": "https://a.example"}]), True),
        (
            prompt(
                {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"type": "mcp_toolset"}}}
            ),
            True,
        ),
    ],
)
def test_a_hosted_tool_that_reaches_others_passes_the_call_on_in_every_turn(body, passes_on):
    seen = Conversations().between()
    for _ in range(2):
        written(message := read(body, seen))
        assert message.passes_on is passes_on


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (prompt({"type": "hologram"}), r'messages\[0\].content\[0\]: the block type "hologram"'),
        (prompt({"type": "123-45-6789"}), "this block type"),
        (prompt({"type": "image", "source": {"type": "ftp"}}), 'source type "ftp"'),
        (prompt({"type": "text", "text": "a", "cache_control": {"type": SECRET}}), "cache_control"),
        (prompt(model="m" * 300), "model: expected at most"),
        (prompt(stream="true"), "stream"),
    ],
)
def test_what_cannot_be_inspected_is_refused_by_name(body, said):
    with pytest.raises(Malformed, match=said):
        read(body)


@pytest.mark.parametrize(
    "target", ["/v1/files/..", "/v1/files/a%2Fb", "/v1/models/../files", "//v1/models", "/v1/skills"]
)
def test_no_path_reaches_another_endpoint(target):
    with pytest.raises(NotFound):
        CODEC.read_request(HttpRequest("GET", target, {}, b""))


def test_only_named_headers_and_parameters_go_on():
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "a, b", "cookie": "c", "x-api-key": "k"}
    message = CODEC.read_request(post("/v1/messages?beta=true", prompt(), **headers))
    request = CODEC.write_request(cleared(message))
    assert (request.target, {*request.headers}) == ("/v1/messages?beta=true", {"content-type", *[*headers][:2]})
    assert {"a", "b"} <= {*message.ids}
    with pytest.raises(Malformed, match='"note"'):
        CODEC.read_request(post("/v1/messages?note=a", prompt()))


def test_a_call_that_is_withheld_from_a_reply_is_not_run():
    reply = CODEC.read_reply(read(prompt()), HttpReply(200, JSON, json.dumps(claude_message([CALL])).encode()))
    whole = json.loads(CODEC.write_reply(cleared(reply, is_secret)).body)
    assert (whole["content"], whole["stop_reason"]) == ([{"type": "text", "text": NOTICE}], "end_turn")
    _, _, start, delta, _, end, _ = streamed(claude_events([CALL]), withheld=is_secret)
    assert (start["content_block"]["type"], delta["delta"]["text"]) == ("text", NOTICE)
    assert end["delta"]["stop_reason"] == "end_turn"


def test_one_notice_stands_for_a_streamed_text():
    events = [
        each for event in claude_events([{"type": "text", "text": "a" * 12}]) for each in (event, {"type": "ping"})
    ]
    deltas = [each["delta"].get("text", "") for each in streamed(events, withheld=lambda _: True) if "delta" in each]
    assert "".join(deltas) == NOTICE


def test_arguments_that_were_cut_short_are_judged_as_a_client_reads_them_and_stay_cut():
    events = with_arguments('{"a": "\\u00733cr3t')
    assert streamed(events)[1]["delta"]["partial_json"] == '{"a":"s3cr3t"'
    assert streamed(events, withheld=is_secret)[1]["delta"]["text"] == NOTICE


@pytest.mark.parametrize(
    ("events", "said"),
    [
        (with_arguments("{}")[:2], "ended inside a block"),
        (with_arguments("{}")[:1] * 2, "did not end"),
        (with_arguments("{}")[1:], "input_json_delta"),
        (with_arguments('{"a": 1, "a": 2}'), "twice"),
        (with_arguments("1" * 2000), "too-large"),
        ([{"type": "telegram"}], 'event "telegram"'),
    ],
)
def test_a_stream_that_cannot_be_inspected_is_refused(events, said):
    with pytest.raises(BadUpstream, match=said):
        streamed(events, Limits(body=1000))


def test_a_proxy_s_error_page_is_left_out_and_its_status_stays():
    page = HttpReply(429, {"content-type": "text/html", "retry-after": "3"}, SECRET.encode())
    status, headers, body = CODEC.write_reply(cleared(CODEC.read_reply(read(prompt()), page)))
    assert (status, headers["retry-after"], json.loads(body)["error"]["type"]) == (429, "3", "rate_limit_error")
    assert not shows_secret(body)
