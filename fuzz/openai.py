"""OpenAI's dialect. Whatever is read can be written, with all of it cleared or all of it withheld, and read again.

An input is a line, `request PATH`, `reply PATH` or `events PATH`, and then JSON. Events are a JSON list.
"""

import json
from contextlib import suppress

from fuzz import trees
from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, TooLarge
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.protocols.openai.codec import Codec
from tests.support.trees import cleared

CODEC = Codec(Limits(body=1 << 20))
_NAMES = """type role content text messages input tools tool_calls function arguments name id index delta choices audio
finish_reason logprobs tokens bytes image_url url file file_id file_data filename output item item_id response stream
reasoning encrypted_content cache_control metadata prompt variables conversation function_call usage error data"""
WORDS = [word.encode() for word in _NAMES.split()]

_FILE = "data:text/plain;base64,aGk="
_CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_BLOCKS = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
_BLOCKS += [{"type": "image_url", "image_url": {"url": _FILE}}, {"type": "file", "file": {"file_id": "f"}}]
_SAID = {"role": "assistant", "content": "a", "reasoning": "b", "tool_calls": [_CALL], "audio": {"data": "aGk="}}
_LOGPROBS = {"content": [{"token": "a", "bytes": [97], "top_logprobs": [{"token": "b"}]}]}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_file", "file_data": _FILE, "filename": "f"}]},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "x"},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "a"},
]
_TOOLS = [{"type": "function", "name": "f"}, {"type": "code_interpreter", "container": {"file_ids": ["f"]}}]
_SEEDS = {
    "request /chat/completions": {"messages": [{"role": "user", "content": _BLOCKS}, _SAID], "tools": _TOOLS[:1]},
    "request /v1/responses": {"input": _ITEMS, "tools": _TOOLS, "prompt": {"id": "p", "variables": {"a": "b"}}},
    "request /embeddings?api-version=1": {"model": "m", "input": [[1, 2]], "metadata": {"patient_id": 1}},
    "reply /chat/completions": {"choices": [{"message": _SAID, "logprobs": _LOGPROBS}], "usage": {"a": {"b": 1}}},
    "reply /responses": {"id": "r", "output": _ITEMS},
    "reply /images/edits": {"data": [{"b64_json": "aGk=", "revised_prompt": "a"}]},
    "reply /audio/translations": {"text": "a", "segments": [{"text": "a", "tokens": [1]}], "words": [{"word": "a"}]},
    "events /chat/completions": [
        {"choices": [{"index": 0, "delta": each, "logprobs": None, "finish_reason": None}]}
        for each in ({"content": "a"}, {"content": "b"}, _SAID)
    ],
    "events /responses": [
        {"type": "response.output_text.delta", "item_id": "m", "delta": "a", "logprobs": _LOGPROBS["content"]},
        {"type": "response.function_call_arguments.delta", "item_id": "r", "delta": "{}"},
        {"type": "response.output_item.done", "item": _ITEMS[1]},
        {"type": "response.completed", "response": {"output": _ITEMS}},
    ],
}


def seeds():
    return [f"{line}\n{json.dumps(body)}".encode() for line, body in _SEEDS.items()]


def check(data):
    line, _, body = data.partition(b"\n")
    kind, _, path = line.decode("latin-1").partition(" ")
    seen = Conversations().between("agent")
    for change in (lambda item: item.part, lambda item: None, lambda item: item.part):
        try:
            asked = CODEC.read_request(HttpRequest("POST", path, {}, body if kind == "request" else _EMPTY), seen)
        except (Malformed, NotFound, TooLarge):
            return
        with suppress(BadUpstream, Denied):
            if kind == "request":
                written = CODEC.write_request(cleared(asked, change, no_store=bool(len(body) % 2)))
                assert CODEC.read_request(written).operation == asked.operation
            elif kind == "reply":
                reply = CODEC.read_reply(asked, HttpReply(200, {"content-type": "application/json"}, body))
                CODEC.write_reply(cleared(reply, change))
            else:
                stream = CODEC.read_events(asked)
                for message in (*stream.feed_all(_events(body)), *stream.end()):
                    assert CODEC.write_event(cleared(message, change)).count(b"\n\n") == 1


_EMPTY = b'{"messages": []}'


def _events(body):
    with suppress(ValueError, TypeError, RecursionError):
        return [Event(json.dumps(each).encode()) for each in json.loads(body)]
    return [Event(body)]


def change(data, chance):
    line, _, body = data.partition(b"\n")
    return line + b"\n" + trees.changed_json(body, chance, WORDS)
