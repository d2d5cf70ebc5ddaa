"""Content blocks and resources, wherever they stand: in a tool's result, a prompt, or a message to be sampled."""

import re
from collections.abc import Callable
from contextlib import suppress

import orjson

from partseal.core.message import Chunk
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.mcp.reading import (
    Reader,
    Rule,
    Shape,
    data,
    expect,
    flag,
    identifier,
    one_of,
    required,
    token,
)
from partseal.protocols.tree import Key, Node, Withhold
from partseal.protocols.values import decode_base64, encode_base64, parse_json, plain_value

NAME = token(r"[\w./:@ -]{1,128}", "a name of at most 128 letters, digits and marks")
WITHHELD_URI = "partseal:withheld"

_MAY_BE_JSON = re.compile(r"\s*[\[{]")
_MORE_DIGITS_THAN_A_NUMBER_KEEPS = re.compile(r"[:,\[]\s*-?[0-9.]{21}")


def block(reader: Reader, node: Node, key: Key, withhold: Withhold | None = None) -> None:
    """A notice in a text block takes the place of the whole block, with all that describes it."""
    withhold = withhold or (lambda notice: node.__setitem__(key, text_block(notice)))
    shapes: dict[str, Shape]
    match kind := expect(node[key], dict).get("type"):
        case "text":
            # A client joins a list's texts, so a match may reach across them.
            shapes = {"text": _text(withhold, typed=False, chunk=Chunk(id(node), "beside"))}
        case "image" | "audio":
            shapes = {"data": _bytes(withhold), "mimeType": _media_type("data")}
        case "resource":
            shapes = {"resource": _resource(withhold)}
        case "resource_link":
            shapes = {"uri": _text(withhold, typed=False), "name": required()}
        case "tool_use":
            shapes = {"id": identifier, "name": NAME, "input": data}
        case "tool_result":
            shapes = {"toolUseId": identifier, "content": [_inner], "structuredContent": data, "isError": flag}
        case _:
            named = f' "{kind}"' if type(kind) is str and re.fullmatch("[a-z_]{1,24}", kind) else ""
            raise Fault(f"the kind of block{named} is unknown, so it cannot be inspected", rule="block.unknown")
    reader.members(node[key], {"type": one_of(kind), **shapes})


def blocks(reader: Reader, node: Node, key: Key) -> None:
    """One block, or a list of them."""
    if type(node[key]) is not list:
        return block(reader, node, key)
    for position in range(len(node[key])):
        reader.read(node[key], position, block)
    return None


def contents(reader: Reader, node: Node, key: Key) -> None:
    """One of the contents of a resource that was read."""

    def withhold(notice: str) -> None:
        node[key] = {"uri": WITHHELD_URI, "mimeType": "text/plain", "text": notice}

    reader.members(node[key], _resource(withhold))


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _inner(reader: Reader, node: Node, key: Key) -> None:
    if expect(node[key], dict).get("type") == "tool_result":
        raise Fault("a tool's result cannot hold another")
    block(reader, node, key)


def _resource(withhold: Withhold) -> dict[str, Shape]:
    return {
        "uri": _text(withhold, typed=False),
        "text": _text(withhold, typed=True),
        "blob": _bytes(withhold),
        "mimeType": _media_type("text", "blob"),
    }


def _media_type(*of: str) -> Rule:
    def rule(reader: Reader, node: Node, key: Key) -> None:
        # It is judged as part of the content that it describes.
        if all(node.get(each) is None for each in of):
            raise Fault("it describes no content")

    return rule


def _text(withhold: Withhold, *, typed: bool, chunk: Chunk | None = None) -> Rule:
    """Text that is JSON is filtered value by value, so that it stays valid."""

    def rule(reader: Reader, node: Node, key: Key) -> None:
        text, limits = expect(node[key], str), reader.tree.limits
        part = Part("text", text, _stated(node) if typed else None)
        if _MAY_BE_JSON.match(text) and not _MORE_DIGITS_THAN_A_NUMBER_KEEPS.search(text):
            with suppress(Fault):
                value = plain_value(parse_json(text.encode(), limits), limits)
                part = Part("data", value, part.media_type or "text/plain")
        indent = orjson.OPT_INDENT_2 if "\n" in text else 0
        spell = str if part.kind == "text" else lambda value: orjson.dumps(value, option=indent).decode()
        reader.content(node, key, part, withhold, _writer(node, key, spell, typed=typed), chunk=chunk)

    return rule


def _bytes(withhold: Withhold) -> Rule:
    def rule(reader: Reader, node: Node, key: Key) -> None:
        content, node[key] = decode_base64(expect(node[key], str), url_safe=True)
        write = _writer(node, key, encode_base64, typed=True)
        reader.content(node, key, Part("raw", content, _stated(node)), withhold, write)

    return rule


def _stated(node: Node) -> str | None:
    if (stated := node.get("mimeType")) is not None and (type(stated) is not str or len(stated) > 256):
        raise Fault("its mimeType must be a string of at most 256 characters")
    return stated or None


def _writer(node: Node, key: Key, spell: Callable[[Json], str], *, typed: bool) -> Callable[[Part], None]:
    def write(part: Part) -> None:
        node[key] = spell(part.content)
        if typed and node.get("mimeType"):
            node["mimeType"] = part.media_type

    return write
