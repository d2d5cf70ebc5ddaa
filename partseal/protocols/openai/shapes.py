"""The words in which this dialect's documents are described. A reader names the places of one member of a document."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from partseal.core.message import Chunk
from partseal.model.label import TOKENISED
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.tree import Key, Node, Tree, Withhold
from partseal.protocols.values import plain_value

_PLAIN_WORD = re.compile(r"[A-Za-z_.]{1,64}[0-9_]{0,11}")
_AUDIO_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "pcm16": "audio/pcm", "m4a": "audio/mp4"}


class Reading:
    """Where a walk through one document stands."""

    def __init__(self, tree: Tree, *, request: bool = False, audio: Json = None) -> None:
        self.tree, self.request = tree, request
        self.audio = audio  # the format that the request asked for
        self.tool: str | None = None  # the tool whose result is being read
        self.withhold: Withhold | None = None  # puts a notice in the place of the block that is being read
        self.chunk: Chunk | None = None
        self.defines: list[str] = []
        self.afterwards: list[Callable[[bool], object]] = []  # each is told whether any content was changed

    def item(self) -> dict[str, Any]:
        return {"tool": self.tool, "chunk": self.chunk}

    def text(self, node: Node, key: Key) -> None:
        self.tree.text(node, key, tool=self.tool, chunk=self.chunk)

    def file(self, node: Node, key: Key, media_type: str | None = None, *, url: bool = False) -> None:
        self.tree.file(node, key, self.withhold, media_type, url=url, **self.item())


Reader: TypeAlias = Callable[[Reading, Node, Key], None]


def word(reading: Reading, node: Node, key: Key) -> None:
    reading.tree.keep(node, key)


def words(names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), word)


def figures(reading: Reading, node: Node, key: Key) -> None:
    """A provider's counts and timings, however it nests them."""
    if type(value := node[key]) is dict:
        reading.tree.enter(value)
        for name in value:
            if type(value[name]) is not str and _PLAIN_WORD.fullmatch(name):
                figures(reading, value, name)
    elif type(value) is not str:
        reading.tree.keep(node, key)


def aside(reading: Reading, node: Node, key: Key) -> None:
    reading.tree.aside(node, key)


def text(reading: Reading, node: Node, key: Key) -> None:
    if node[key] != "":
        reading.text(node, key)


def data(reading: Reading, node: Node, key: Key) -> None:
    reading.tree.data(node, key, **reading.item())


def record(reading: Reading, node: Node, key: Key) -> None:
    """Data of a form that the API fixes, so that no notice fits into it."""
    reading.tree.record(node, key, reading.withhold, **reading.item())


def arguments(reading: Reading, node: Node, key: Key) -> None:
    # Ollama and llama.cpp take an object here too.
    if type(node[key]) is dict:
        data(reading, node, key)
    elif node[key] != "":
        reading.tree.arguments(node, key, **reading.item())


def encrypted(reading: Reading, node: Node, key: Key) -> None:
    withhold = reading.withhold or (lambda _: reading.tree.drop(node, key))
    reading.tree.text(node, key, withhold, fixed=True, **reading.item())


def address(reading: Reading, node: Node, key: Key) -> None:
    """A URL, which may be a `data:` URL."""
    reading.file(node, key, url=True)


def file(reading: Reading, node: Node, key: Key) -> None:
    reading.file(node, key)


def audio(reading: Reading, node: Node, key: Key) -> None:
    stated = node.get("format", reading.audio)
    name = stated if type(stated) is str and stated.isascii() and stated.isalnum() and len(stated) < 16 else "pcm"
    reading.file(node, key, _AUDIO_TYPES.get(name, f"audio/{name}"))


def reference(reading: Reading, node: Node, key: Key) -> None:
    if reading.request:
        reading.tree.reference(node, key, reading.withhold)
    else:
        reading.tree.keep(node, key)


def new_id(reading: Reading, node: Node, key: Key) -> None:
    """In a reply, the id of something that the provider made, and to which a later request may refer."""
    reading.tree.keep(node, key)
    if type(node[key]) is str:
        reading.defines.append(node[key])


def prompts(reading: Reading, node: Node, key: Key) -> None:
    """Text, token ids, or a list of either. No filter can read token ids, so they have a type of their own."""
    if type(value := node[key]) is str:
        reading.text(node, key)
    elif type(value) is list and all(type(each) is str for each in value):
        many(text)(reading, node, key)
    elif type(value) is list and all(_is_token(each) for row in value for each in _as_list(row)):
        reading.tree.place(node, key, Part("data", value, TOKENISED), lambda part: put(node, key, part.content), None)
    else:
        raise Fault("expected text, token ids, or a list of either", key)


def token_ids(reading: Reading, node: Node, key: Key) -> None:
    """A reply's token ids spell its text as it was before any filter, so they do not go on."""
    node[key] = []


def repetition(reading: Reading, node: Node, key: Key) -> None:
    """The text again in pieces, in which a filter would miss what it found in the whole."""
    reading.afterwards.append(lambda changed: put(node, key, None) if changed else None)


def logprobs(reading: Reading, node: Node, key: Key) -> None:
    """They go on only if they spell exactly the text beside them, as that is delivered."""
    if not (value := node[key]):
        return
    if reading.request:
        node[key] = []
        return

    def remove(_: object) -> None:
        node[key] = [] if type(value) is list else None

    def check(_: bool) -> None:
        said = node.get("message") or node.get("delta") or node
        if type(said) is dict:
            said = said.get("content") or said.get("refusal") or said.get("text")
        if type(said) is not str or said.encode() != spelt:
            remove(None)

    try:
        spelt, offered = _tokens(plain_value(value, reading.tree.limits))
    except (TypeError, KeyError, AttributeError, ValueError):
        remove(None)
        return
    reading.tree.place(node, key, Part("data", offered), remove, remove, role="aside")
    reading.afterwards.append(check)


def shape(*tables: Mapping[str, Reader], **more: Reader) -> Reader:
    """An object. The fields that are not listed become asides."""
    fields = {name: reader for table in (*tables, more) for name, reader in table.items()}

    def read(reading: Reading, node: Node, key: Key) -> None:
        if type(value := node[key]) is not dict:
            raise Fault("expected an object", key)
        reading.tree.enter(value)
        try:
            for name, member in value.items():
                if member is not None and name in fields:
                    fields[name](reading, value, name)
        except Fault as fault:
            raise fault.within(key) from None

    return read


def many(reader: Reader) -> Reader:
    def read(reading: Reading, node: Node, key: Key) -> None:
        if type(value := node[key]) is not list:
            raise Fault("expected a list", key)
        reading.tree.enter(value)
        try:
            for index in range(len(value)):
                reader(reading, value, index)
        except Fault as fault:
            raise fault.within(key) from None

    return read


def either(string: Reader, other: Reader) -> Reader:
    return lambda reading, node, key: (string if type(node[key]) is str else other)(reading, node, key)


def by_type(what: str, table: Mapping[str, Reader], default: str | None = None) -> Reader:
    def read(reading: Reading, node: Node, key: Key) -> None:
        if type(value := node[key]) is not dict:
            raise Fault("expected an object", key)
        if type(kind := value.get("type") or default) is not str or kind not in table:
            raise unknown(what, kind).within(key)
        reading.tree.keep(value, "type")
        table[kind](reading, node, key)

    return read


def replaceable(reader: Reader, stand_in: Callable[[Reading, Json, str], Json]) -> Reader:
    """If a file or a reference in it is withheld, `stand_in` makes what takes its place, or None to leave it out."""

    def read(reading: Reading, node: Node, key: Key) -> None:
        def withhold(notice: str) -> None:
            if (made := stand_in(reading, original, notice)) is None:
                reading.tree.drop(node, key)
            else:
                node[key] = made

        original, outer, reading.withhold = node[key], reading.withhold, withhold
        reader(reading, node, key)
        reading.withhold = outer

    return read


def blocks(table: Mapping[str, Reader], text_type: str) -> Reader:
    """A string, or a list of blocks. A model reads neighbouring texts as one, so the filters do too."""
    block = replaceable(by_type("block", table), lambda _, __, notice: {"type": text_type, "text": notice})

    def read(reading: Reading, node: Node, key: Key) -> None:
        outer = reading.chunk
        if outer is None and len(node) > 1:
            reading.chunk = Chunk(id(node), "beside")
        block(reading, node, key)
        reading.chunk = outer

    return either(text, many(read))


def named_file(reading: Reading, node: Node, key: Key) -> None:
    """A file in base64, whose name stands beside it and is judged with it."""
    reading.tree.file(node, key, reading.withhold, name_key="filename", **reading.item())


def unknown(what: str, name: Json) -> Fault:
    """A name that is more than a plain word may be content, so the refusal does not repeat it."""
    named = f'the {what} type "{name}"' if type(name) is str and _PLAIN_WORD.fullmatch(name) else f"this {what}'s type"
    return Fault(f"{named} is not one that partseal can inspect", rule="block.unknown")


def put(node: Node, key: Key, value: Json) -> None:
    node[key] = value


def hashable(*values: Json) -> Hashable:
    return repr(values)


def _tokens(value: Json) -> tuple[bytes, list[str]]:
    """Return the text that the chosen tokens spell, and every token that is shown."""
    if type(value) is dict and "tokens" in value:
        chosen = value["tokens"]
        return "".join(chosen).encode(), [
            *{*chosen, *(name for top in value["top_logprobs"] or () for name in top or ())}
        ]
    chosen = value if type(value) is list else [*(value.get("content") or ()), *(value.get("refusal") or ())]
    spelt = b"".join(bytes([*each["bytes"]]) if each.get("bytes") else each["token"].encode() for each in chosen)
    return spelt, [*{each["token"] for one in chosen for each in (one, *(one.get("top_logprobs") or ()))}]


def _is_token(value: Json) -> bool:
    return type(value) is int and value.bit_length() < 64


def _as_list(value: Json) -> list[Json]:
    return value if type(value) is list else [value]
