"""A tool's result, and its output schema. Clients check the one against the other, unless the result is an error."""

from functools import partial

import orjson

from partseal.model.part import Json, Part
from partseal.protocols.mcp.blocks import block, text_block
from partseal.protocols.mcp.reading import Reader, expect, optional
from partseal.protocols.tree import Key, Node
from partseal.protocols.values import plain_value

_FORM_OF_A_STRING = ("pattern", "format", "minLength", "maxLength")
_MISFIT = "The tool ran. partseal redacted a value that is not text, so its result may not fit its schema: "


def result_blocks(reader: Reader, result: Node, key: Key) -> None:
    """A result of which no block may be read is an error, so that a model does not take it for an answer."""
    found, withheld = expect(result[key], list), set()

    def withhold(position: int, notice: str) -> None:
        found[position] = text_block(notice)
        withheld.add(position)

    for position in range(len(found)):
        reader.read(found, position, partial(block, withhold=partial(withhold, position)))
    reader.after.append(lambda: found and len(withheld) == len(found) and result.update(isError=True))


def structured(reader: Reader, result: Node, key: Key) -> None:
    value = plain_value(result[key], reader.tree.limits)

    def as_error(text: str) -> None:
        del result[key]
        reader.after.append(
            lambda: result.update(isError=True, content=[*(result.get("content") or ()), text_block(text)])
        )

    def write(part: Part) -> None:
        if _same_types(value, part.content):
            result[key] = part.content
        else:
            as_error(_MISFIT + orjson.dumps(part.content).decode())

    reader.content(result, key, Part("data", value), as_error, write)


def listed_tool(reader: Reader, node: Node, key: Key) -> None:
    """A redacted string no longer has its form, so an output schema must not demand one."""
    tool = plain_value(expect(node[key], dict), reader.tree.limits)
    _loosen(tool.get("outputSchema"))
    optional(reader, node, key)


def _same_types(before: Json, after: Json) -> bool:
    if type(before) is dict and type(after) is dict:
        before, after = [*before.values()], [*after.values()]
    if type(before) is list and type(after) is list:
        return len(before) == len(after) and all(map(_same_types, before, after))
    return type(before) is type(after)


def _loosen(schema: Json) -> None:
    """Below `oneOf`, `not` and `if`, asking less could make a result fail, so those stay as they are."""
    if type(schema) is list:
        for each in schema:
            _loosen(each)
    elif type(schema) is dict:
        if schema.get("type") not in ("integer", "number"):
            for keyword in _FORM_OF_A_STRING:
                schema.pop(keyword, None)
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf"):
            _loosen(schema.get(keyword))
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            if type(named := schema.get(keyword)) is dict:
                _loosen([*named.values()])
