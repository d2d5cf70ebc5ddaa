"""The endpoints that can be inspected, each with the shape of its request and of its reply."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from partseal.core.message import Chunk
from partseal.model.errors import NotFound
from partseal.protocols.openai import chat, responses
from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.shapes import Reader, Reading, either, many, shape, text, words
from partseal.protocols.tree import Key, Node


class Endpoint(NamedTuple):
    operation: str
    request: Reader | None  # None if it takes no body
    reply: Reader | None  # None if it is a file
    turns: str | None = None  # the field that holds the conversation
    creates: bool = False  # the ids in its reply are new
    stores: bool = False  # the provider keeps what it is sent, whatever it is asked


def _segment(reading: Reading, node: Node, key: Key) -> None:
    """A transcript's segments are one text, which was cut wherever the speaker paused."""
    outer = reading.chunk
    reading.chunk = outer or Chunk("segments", "beside")
    text(reading, node, key)
    reading.chunk = outer


def _vector(reading: Reading, node: Node, key: Key) -> None:
    (reading.tree.opaque if type(node[key]) is str and _BASE64.fullmatch(node[key]) else reading.tree.keep)(node, key)


def _as_notice(reading: Reading, picture: Node, notice: str) -> Node:
    return {"revised_prompt": notice}


def _texts_or_blocks(reading: Reading, node: Node, key: Key) -> None:
    is_blocks = type(node[key]) is list and any(type(each) is dict for each in node[key])
    (chat.CONTENT if is_blocks else s.prompts)(reading, node, key)


_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
_LOOKS = words("model background output_format quality size style response_format moderation input_fidelity")
_ABOUT = words("object model created created_at first_id last_id") | {"usage": s.figures}

# A form's fields are read by these too.
FIELDS: Mapping[str, Reader] = {
    **_LOOKS,
    **words("stream language purpose temperature encoding_format stream_format speed"),
    **dict.fromkeys(("prompt", "instructions", "keywords", "known_speaker_names"), text),
    **dict.fromkeys(("file_id", "previous_request_id"), s.reference),
    **dict.fromkeys(("image_url", "known_speaker_references"), s.address),
    "encrypted_edit_state": s.encrypted,
}
_PICTURES = shape(
    FIELDS, images=many(responses.PICTURE), mask=responses.PICTURE, image=either(s.address, many(s.address))
)
_PICTURE = shape(b64_json=s.file, url=s.address, revised_prompt=text, encrypted_edit_state=s.encrypted)
_DRAWN = shape(_ABOUT, _LOOKS, data=many(s.replaceable(_PICTURE, _as_notice)))
PICTURE_EVENT = shape(_ABOUT, _LOOKS, type=s.word, b64_json=s.file, encrypted_edit_state=s.encrypted)

SEGMENT = words("id type start end avg_logprob compression_ratio no_speech_prob temperature")
_SEGMENTS = many(shape(SEGMENT, text=_segment, tokens=s.token_ids, words=s.repetition))
_TRANSCRIPT = shape(
    _ABOUT, words("task language duration"), text=text, logprobs=s.logprobs, segments=_SEGMENTS, words=s.repetition
)
_EMBED = shape(FIELDS, input=s.prompts, messages=many(chat.MESSAGE))
_VECTORS = shape(_ABOUT, id=s.word, data=many(shape(object=s.word, embedding=_vector)))
_VERDICTS = shape(_ABOUT, id=s.word, results=many(shape(categories=s.figures, category_scores=s.figures)))

_THING = shape(_ABOUT, words("purpose status bytes expires_at owned_by"), id=s.new_id)
_THINGS = shape(_ABOUT, data=many(_THING))
_ITEMS = shape(_ABOUT, data=many(responses.item))
_NEW_ITEMS = shape(items=many(responses.item))

# `{}` stands for an id.
_ENDPOINTS = {
    "POST chat/completions": Endpoint("chat", chat.REQUEST, chat.REPLY, "messages", creates=True),
    "POST completions": Endpoint("completions", chat.LEGACY_REQUEST, chat.REPLY),
    "POST responses": Endpoint("responses", responses.REQUEST, responses.RESPONSE, "input", creates=True),
    "POST responses/compact": Endpoint("responses.compact", responses.REQUEST, responses.RESPONSE, "input", True),
    "POST responses/input_tokens": Endpoint("responses.count", responses.REQUEST, shape(_ABOUT), "input"),
    "GET responses/{}": Endpoint("responses.get", None, responses.RESPONSE),
    "POST responses/{}/cancel": Endpoint("responses.cancel", None, responses.RESPONSE),
    "DELETE responses/{}": Endpoint("responses.delete", None, _THING),
    "GET responses/{}/input_items": Endpoint("responses.items", None, _ITEMS),
    "POST conversations": Endpoint("conversations.create", _NEW_ITEMS, _THING, creates=True, stores=True),
    "GET conversations/{}": Endpoint("conversations.get", None, _THING),
    "POST conversations/{}": Endpoint("conversations.update", shape(), _THING),
    "DELETE conversations/{}": Endpoint("conversations.delete", None, _THING),
    "POST conversations/{}/items": Endpoint("conversations.add", _NEW_ITEMS, _ITEMS, creates=True, stores=True),
    "GET conversations/{}/items": Endpoint("conversations.items", None, _ITEMS),
    "GET conversations/{}/items/{}": Endpoint("conversations.item", None, responses.item),
    "DELETE conversations/{}/items/{}": Endpoint("conversations.remove", None, _THING),
    "POST embeddings": Endpoint("embeddings", _EMBED, _VECTORS),
    "POST moderations": Endpoint("moderations", shape(FIELDS, input=_texts_or_blocks), _VERDICTS),
    "POST audio/speech": Endpoint("speech", shape(FIELDS, input=text, voice=either(s.word, shape(id=s.word))), None),
    "POST audio/transcriptions": Endpoint("transcriptions", shape(FIELDS), _TRANSCRIPT),
    "POST audio/translations": Endpoint("translations", shape(FIELDS), _TRANSCRIPT),
    "POST images/generations": Endpoint("images.generate", _PICTURES, _DRAWN),
    "POST images/edits": Endpoint("images.edit", _PICTURES, _DRAWN, creates=True),
    "POST images/variations": Endpoint("images.vary", _PICTURES, _DRAWN),
    "POST files": Endpoint("files.create", shape(FIELDS), _THING, creates=True, stores=True),
    "GET files": Endpoint("files.list", None, _THINGS),
    "GET files/{}": Endpoint("files.get", None, _THING),
    "DELETE files/{}": Endpoint("files.delete", None, _THING),
    "GET files/{}/content": Endpoint("files.content", None, None),
    "GET models": Endpoint("models.list", None, _THINGS),
    "GET models/{}": Endpoint("models.get", None, _THING),
}
OPERATIONS = frozenset(each.operation for each in _ENDPOINTS.values())
TAKE_FORMS = frozenset(("transcriptions", "translations", "images.edit", "images.vary", "files.create"))

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,199}"
_PATH = re.compile(rf"((?:/openai)?(?:/v1)?)(?:/deployments/({_NAME}))?/(.{{1,512}}?)/?")
_ID, _MODEL = re.compile(_NAME), re.compile(rf"{_NAME}(?:/{_NAME})*")
_PLAIN_PATH = re.compile(r"(?:(?:/v1|/[a-z_]{1,24})(?=/|$)){1,4}")


class Route(NamedTuple):
    endpoint: Endpoint
    prefix: str
    deployment: str | None  # Azure's name for the model
    pattern: str
    ids: list[str]


def route(method: str, path: str) -> Route:
    if found := _PATH.fullmatch(path):
        prefix, deployment, rest = found[1], found[2], found[3]
        first, *steps = rest.split("/")
        if f"{method} {rest}" in _ENDPOINTS and "{" not in rest:
            return Route(_ENDPOINTS[f"{method} {rest}"], prefix, deployment, rest, [])
        # A model's name may have slashes, as `meta-llama/Llama-3` does.
        steps = ["/".join(steps)] if first == "models" else steps
        ids = [*map(unquote, steps[::2])]
        pattern = "/".join([first, *(step if index % 2 else "{}" for index, step in enumerate(steps))])
        if f"{method} {pattern}" in _ENDPOINTS and all(map((_MODEL if first == "models" else _ID).fullmatch, ids)):
            return Route(_ENDPOINTS[f"{method} {pattern}"], prefix, deployment, pattern, ids)
    # The rest of a path may be content, so only its plain words are repeated.
    named = f"{method[:8]} {plain[0]}" if (plain := _PLAIN_PATH.match(path)) else "this"
    raise NotFound("route.unknown", f"{named} is not an endpoint of the openai dialect that partseal can inspect")
