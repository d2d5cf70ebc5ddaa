import json

import pytest

from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, Unavailable
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.forms import write_form
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.protocols.openai.codec import Codec
from tests.support.trees import WITHHELD, cleared

CODEC = Codec(Limits(body=4096))
CHAT = "/chat/completions"


def post(path, seen=None, headers=None, **body):
    return CODEC.read_request(HttpRequest("POST", path, headers or {}, json.dumps(body).encode()), seen)


def get(target):
    return CODEC.read_request(HttpRequest("GET", target, {}, b""))


def sent(message, *change, **more):
    return json.loads(CODEC.write_request(cleared(message, *change, **more)).body)


def streamed(path, *events, together=False, change=lambda item: item.part):
    stream = CODEC.read_events(post(path, messages=[]))
    events = [Event(json.dumps(each).encode()) for each in events]
    messages = stream.feed_all(events) if together else [message for each in events for message in stream.feed(each)]
    written = [CODEC.write_event(cleared(each, change)) for each in (*messages, *stream.end())]
    return [json.loads(each.partition(b"data: ")[2]) for each in written]


def delta(index=0, finish_reason=None, **fields):
    return {"id": "c", "choices": [{"index": index, "delta": fields, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    "target",
    ["/models", "/v1/models", "/openai/v1/files/file-1/content", "/openai/models?api-version=2024-10-21"],
)
def test_a_known_path_goes_on_as_it_came(target):
    assert CODEC.write_request(cleared(get(target))).target == target


@pytest.mark.parametrize(
    "target",
    [
        *("/files/..", "/files/%2e%2e", "/files/a%2Fcontent", "/models/a/../../batches", "/models/a%2F..%2F..%2Fb"),
        *("/deployments/../models", "//models", "/files/{}", "/v1/v1/models", "/", "/files//content", "/files/a%0a"),
    ],
)
def test_no_path_can_reach_another_endpoint(target):
    with pytest.raises(NotFound, match=r"route\.unknown"):
        get(target)


def test_what_is_unknown_is_refused_by_its_name_and_place_unless_that_could_be_content():
    with pytest.raises(Malformed, match=r'messages\[0\]\.content\[0\]: the block type "image_embeds" is not'):
        post(CHAT, messages=[{"role": "user", "content": [{"type": "image_embeds"}]}])
    with pytest.raises(Malformed, match=r"input\[0\]: this item's type is not"):
        post("/responses", input=[{"type": "536-90-4399"}])
    with pytest.raises(BadUpstream, match=r'event type "response\.novel"'):
        streamed("/responses", {"type": "response.novel"})
    with pytest.raises(NotFound, match="GET /v1/threads is not"):
        get("/v1/threads/536-90-4399")
    with pytest.raises(NotFound, match="this is not"):
        get("/536-90-4399")


def test_only_named_headers_go_on_and_a_query_is_judged():
    headers = {"authorization": "Bearer t", "cookie": "c", "openai-beta": "b", "partseal-purpose": "Treatment"}
    message = post(CHAT + "?note=secret", headers=headers, messages=[], metadata={"patient_id": "p1"})
    written = CODEC.write_request(cleared(message, lambda item: None))
    assert (written.target, {*written.headers}) == (CHAT, {"openai-beta", "accept", "content-type"})
    assert (message.purpose, message.subject) == ("treatment", "p1")


def test_a_cache_marker_that_moves_does_not_make_the_beginning_look_changed():
    def turn(text, marked):
        marker = {"prompt_cache_breakpoint": {"mode": "explicit"}} if marked else {}
        return {"role": "user", "content": [{"type": "text", "text": text, **marker}]}

    seen = Conversations().between("agent", "model")
    sent(post(CHAT, seen, messages=[turn("a", True)]))
    message = post(CHAT, seen, messages=[turn("a", False), turn("b", True)])
    assert [item.part.content for item in message.items if item.known is None] == ["b"]
    assert sent(message)["messages"] == [turn("a", False), turn("b", True)]


@pytest.mark.parametrize(
    ("body", "passes_on"),
    [
        ({"tools": [{"type": "function", "name": "web_search"}, {"type": "code_interpreter"}]}, False),
        ({"tools": [{"type": "a_new_hosted_tool"}]}, True),
        ({"tools": [{"type": "shell", "environment": {"network_policy": {"type": "allowlist"}}}]}, True),
        ({"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, True),
        ({"input": [{"type": "configuration_update", "tools": {"add": [{"definition": {"type": "mcp"}}]}}]}, True),
        ({"web_search_options": {}}, True),
        ({"model": "gpt-4o-search-preview"}, True),
        ({"data_sources": [{"type": "azure_search"}]}, True),
        ({"prompt": {"id": "pmpt_1"}}, True),
    ],
)
def test_hosted_tools_that_reach_third_parties_are_seen_on_every_turn(body, passes_on):
    seen = Conversations().between("agent", "model")
    sent(first := post("/responses", seen, **body))
    assert first.passes_on is post("/responses", seen, **body).passes_on is passes_on


def test_every_id_of_stored_content_is_a_reference():
    items = [{"id": "a"}, {"type": "reasoning", "id": "b", "summary": []}, {"type": "image_generation_call", "id": "c"}]
    tools = [{"type": "file_search", "vector_store_ids": ["d"]}, {"type": "code_interpreter", "container": "e"}]
    message = post("/responses", input=items, tools=tools, conversation={"id": "f"}, previous_response_id="g")
    assert sorted(item.refers for item in message.items) == [*"abcdefg"]
    assert [item.refers for item in get("/files/h/content").items] == ["h"]
    stated, form = write_form([{"name": "images[][file_id]", "value": "i"}])
    assert (
        CODEC.read_request(HttpRequest("POST", "/images/edits", {"content-type": stated}, form)).items[0].refers == "i"
    )


def test_what_is_added_to_a_conversation_adds_to_its_labels():
    request = post("/conversations/conv_1/items", items=[{"role": "user", "content": "a"}])
    assert CODEC.read_reply(request, HttpReply(200, {}, b"{}")).defines == ["conv_1"]
    request = post("/responses", conversation="conv_1")
    assert "conv_1" in CODEC.read_reply(request, HttpReply(200, {}, b'{"id": "resp_1"}')).defines


def test_encrypted_reasoning_is_withheld_whole():
    message = post("/responses", input=[{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"}])
    assert [item.fixed for item in message.items] == [True]
    assert sent(message, lambda item: None)["input"] == [{"role": "assistant", "content": WITHHELD}]


def test_a_request_stays_valid_when_its_only_tool_is_withheld():
    message = post(CHAT, messages=[], tools=[{"type": "function", "function": {"name": "a"}}], tool_choice="required")
    assert sent(message, lambda item: None) == {"messages": []}


def test_no_cache_uses_each_servers_own_switch_where_the_caller_did():
    message = post(CHAT, messages=[], cache_prompt=True, prompt_cache_options={"ttl": "30m"})
    expected = {"messages": [], "store": False, "cache_prompt": False, "prompt_cache_options": {"mode": "explicit"}}
    assert sent(message, no_store=True) == expected
    assert sent(post("/images/edits", prompt="a"), no_store=True) == {"prompt": "a", "store": False}


@pytest.mark.parametrize(("error", "ran", "retried"), [(Denied, 0, 0), (Unavailable, 0, 1), (Unavailable, 1, 0)])
def test_a_refusal_is_retried_only_if_it_can_pass_and_the_model_has_not_run(error, ran, retried):
    refused = error("a.rule")
    refused.agent_ran = bool(ran)
    assert ("x-should-retry" not in CODEC.refusal(refused, get("/models")).headers) == retried


def test_texts_that_arrive_together_are_merged_only_within_one_run():
    events = [delta(content="a"), delta(content="b"), delta(1, content="c"), delta(1, reasoning="d")]
    assert streamed(CHAT, *events, together=True) == [delta(content="ab"), *events[2:]]
    events = [{"type": "response.output_text.delta", "item_id": item, "delta": "x"} for item in "aab"]
    assert [each["delta"] for each in streamed("/responses", *events, together=True)] == ["xx", "x"]


def test_calls_are_told_apart_by_index_or_by_id_and_come_before_the_finish():
    def call(arguments, **fields):
        return delta(tool_calls=[{**fields, "function": {"arguments": arguments}}])

    pieces = call("[1", index=0, id="a"), call("[2", index=1, id="b"), call("]", index=0), call("]", index=1)
    whole, last = streamed(CHAT, *pieces, call("[3]", index=0, id="c"), delta(finish_reason="tool_calls"))
    calls = [(*each.values(),) for each in whole["choices"][0]["delta"]["tool_calls"]]
    assert calls == [(index, name, {"arguments": f"[{index + 1}]"}) for index, name in enumerate("abc")]
    assert last == delta(finish_reason="tool_calls")


def test_gathered_arguments_are_bounded():
    with pytest.raises(BadUpstream, match=r"reply\.too-large"):
        streamed(CHAT, *[delta(tool_calls=[{"index": 0, "function": {"arguments": "a" * 100}}])] * 50)
    with pytest.raises(BadUpstream, match=r"reply\.too-large"):
        streamed("/responses", *[{"type": "response.function_call_arguments.delta", "delta": "a" * 100}] * 50)


def test_a_withheld_run_gets_one_notice():
    events = streamed(CHAT, delta(content="a"), delta(content="b"), change=lambda item: None)
    assert events == [delta(content=WITHHELD), delta(content="")]


def test_log_probabilities_of_a_tool_calls_tokens_do_not_go_on():
    event = delta(content="a", tool_calls=[{"index": 0, "function": {"arguments": "7"}}])
    event["choices"][0] |= {"logprobs": {"content": [{"token": "a"}, {"token": "7"}]}, "token_ids": [1, 2]}
    choice = streamed(CHAT, event)[0]["choices"][0]
    assert not choice["logprobs"] and not choice["token_ids"]
