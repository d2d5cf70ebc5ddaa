"""Documents made from the SDK's own types, with every field filled in. No text in one may pass unjudged."""

import collections.abc
import json
import types
import typing
from itertools import count

import pydantic
import pytest
import typing_extensions
from openai.types import ImageEditStreamEvent, ImageGenStreamEvent, ImagesResponse
from openai.types.audio import TranscriptionDiarized, TranscriptionStreamEvent, TranscriptionVerbose
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessageParam
from openai.types.responses import Response, ResponseInputItemParam, ResponseOutputItem, ResponseStreamEvent, ToolParam

from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.protocols.openai.codec import Codec
from tests.support.trees import cleared

CODEC = Codec(Limits())
MARK = "Zm9v"  # it is base64 too
VARIANTS = 12
# Whatever else has one of these names must be content, since an aside may be dropped without a word.
SAID = {"text", "delta", "arguments", "refusal", "transcript", "stdout", "diff", "logs", "image_url", "file_data"}
SAID |= {"output", "input", "b64_json", "partial_image_b64", "audio_url", "file_url", "encrypted_content"}


def members(kind):
    if typing.get_origin(kind) in (typing.Annotated, typing_extensions.Required):
        return members(typing.get_args(kind)[0])
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [each for one in typing.get_args(kind) for each in members(one) if each is not type(None)]
    return [kind]


def example(kind, variant, numbers, name="", depth=0):
    choices = members(kind)
    kind, variant = choices[variant % len(choices)], variant // len(choices) + variant
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return inner[0]
    if origin in (dict, collections.abc.Mapping):
        return {"key": example(inner[1], variant, numbers, "", depth + 1)}
    if origin is not None:
        return [example(inner[0], variant + step, numbers, name, depth + 1) for step in range(2 * (depth < 8))]
    if typing_extensions.is_typeddict(kind):
        fields = typing_extensions.get_type_hints(kind)
    elif isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        fields = {each.alias or name: each.annotation for name, each in kind.model_fields.items()}
    else:
        return {int: 1, float: 0.5, bool: True}.get(kind) or f"{MARK}{'SAID' * (name in SAID)}{next(numbers):04}"
    return {name: example(each, variant, numbers, name, depth + 1) for name, each in fields.items()}


def examples(kind):
    return [example(kind, variant, count()) for variant in range(VARIANTS)]


def each_of(*kinds):
    return pytest.mark.parametrize("kind", [m for kind in kinds for m in members(kind)], ids=lambda kind: kind.__name__)


def ask(path, **body):
    return CODEC.read_request(HttpRequest("POST", path, {}, json.dumps(body).encode()))


def check(message, write):
    """Blank every item. What is still there must be an id that the core checks, or a reference."""
    assert not [each for each in message.ids if "SAID" in each]
    for item in message.items:
        if item.role == "aside" and type(item.part.content) is dict:
            assert not [each for each in item.part.content.values() if type(each) is str and "SAID" in each]

    def blank(item):
        return item.part._replace(content={"raw": b"", "data": {}}.get(item.part.kind, ""), filename=None)

    written = write(cleared(message, blank))
    left = (written if type(written) is bytes else written.body).decode().split('"')
    assert {each for each in left if MARK in each} <= {*message.ids}


@each_of(ChatCompletionMessageParam)
def test_every_chat_message(kind):
    for message in examples(kind):
        check(ask("/chat/completions", messages=[message]), CODEC.write_request)


@each_of(ResponseInputItemParam)
def test_every_input_item(kind):
    for item in examples(kind):
        check(ask("/responses", input=[item]), CODEC.write_request)


@each_of(ToolParam)
def test_every_tool(kind):
    for tool in examples(kind):
        message = ask("/responses", tools=[tool])
        assert message.passes_on >= tool["type"].startswith(("web_search", "mcp"))
        check(message, CODEC.write_request)


@each_of(ResponseOutputItem)
def test_every_output_item(kind):
    for item in examples(kind):
        reply = HttpReply(200, {}, json.dumps({"output": [item]}).encode())
        check(CODEC.read_reply(ask("/responses"), reply), CODEC.write_reply)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/chat/completions", ChatCompletion),
        ("/responses", Response),
        ("/images/generations", ImagesResponse),
        ("/audio/transcriptions", TranscriptionVerbose),
        ("/audio/transcriptions", TranscriptionDiarized),
    ],
)
def test_every_reply(path, kind):
    for body in examples(kind):
        reply = HttpReply(200, {"content-type": "application/json"}, json.dumps(body).encode())
        check(CODEC.read_reply(ask(path, messages=[]), reply), CODEC.write_reply)


@each_of(ChatCompletionChunk, ResponseStreamEvent, ImageGenStreamEvent, ImageEditStreamEvent, TranscriptionStreamEvent)
def test_every_event(kind):
    for event in examples(kind):
        stream = CODEC.read_events(ask("/chat/completions" if "choices" in event else "/responses", messages=[]))
        messages = [*stream.feed(Event(json.dumps(event).encode())), *stream.end()]
        assert messages
        for message in messages:
            assert all(item.chunk for item in message.items if item.role == "content")
            check(message, CODEC.write_event)
