"""Lists as people type them in policies, cases and networks: `a, b`, or one item on each line.

YAML reads those as one text, which would match nothing. To keep a comma, quote the item inside a list.
"""

import re
from dataclasses import replace

from partseal.policy.document import Node

# Not the comma in 1,000, nor the semicolon before a media type's parameter.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d)|[，、；]|;(?!\s*[\w-]+=)")
_DECORATION = re.compile(r"^\s*[-*•]\s+|\s#\s.*")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_PATTERN_SYNTAX = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{[\d,]*\}")


class Ambiguous(ValueError):
    pass


def items(node: Node, keys: tuple[str | int, ...]) -> list[Node]:
    """Return the items of the value at `keys`, where a list is wanted."""
    listed = isinstance(node.value, list)
    found = []
    for item in node.value if listed else [node]:
        texts = _texts(item, keys, listed) if isinstance(item.value, str) else []
        found += [replace(item, value=text, spelling=text, lines=()) for text in texts] or [item]
    return found


def _texts(item: Node, keys: tuple[str | int, ...], listed: bool) -> list[str]:
    key, attribute = (
        str(keys[-1]).lower().replace("_", "-"),
        keys[0] == "principals" or keys[:3:2] == ("passes-on", "destinations"),
    )
    # An attribute such as "Acme, Inc" gives access, so one in quotes is never taken for two.
    if (attribute and key == "speaks-for") or (item.quoted and (listed or attribute)):
        return []
    lines = [line.strip() for line in item.lines or item.spelling.split("\n")]
    if key == "patterns" and not attribute:
        if not item.quoted and any(map(_has_bare_comma, lines)):
            raise Ambiguous(
                "a comma may part two patterns, or belong to one; give each a line, or put the one in quotes"
            )
        return [*filter(None, lines)] if len(lines) > 1 else []
    pieces = (piece for line in lines for piece in _SEPARATOR.split(_DECORATION.sub("", _INVISIBLE.sub("", line))))
    return [_unquoted(piece.strip()) for piece in pieces if piece.strip()]


def _unquoted(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def _has_bare_comma(pattern: str) -> bool:
    bare = _PATTERN_SYNTAX.sub("", pattern[:2048])
    return any(
        bare.count("(", 0, comma.start()) <= bare.count(")", 0, comma.start()) for comma in re.finditer(",", bare)
    )
