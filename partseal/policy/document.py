"""Bytes to a tree of YAML values that remember where they were typed.

The tree is built from the parser's events, so that size, nesting and alias expansion are bounded before anything is
expanded. No tag ever constructs an object.
"""

from __future__ import annotations

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from partseal.model.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?")
_JSON_START = re.compile(r'\s*\{\s*"')
_PROPERTIES = re.compile(r"^(?:[&!]\S*\s*)+")
_ODD_SPACE = r"[\u00a0\u00ad\u1680\u180e\u2000-\u200b\u200e\u200f\u2028\u2029\u202f\u205f\u2060\u3000\ufeff]"
_ODD_INDENT = re.compile(rf"^ *{_ODD_SPACE}", re.MULTILINE)
_ODD_GAP = re.compile(rf"^[ -]*+[\w-]*+:{_ODD_SPACE}", re.MULTILINE)
_HARMLESS = "\u00a0\u200c\u200d\u3000"  # spaces and joiners that ordinary names hold


@dataclass(slots=True)
class Node:
    """A scalar, a list of nodes or a mapping to nodes. A mapping's value is placed where its key is."""

    value: Any
    line: int
    column: int
    spelling: str = ""  # a scalar as it was typed
    start: tuple[int, int] | None = None  # where a one-line scalar's first character is
    weight: int = 1  # how many values it stands for once aliases are expanded
    height: int = 0
    quoted: bool = False
    lines: tuple[str, ...] = ()  # the lines of a scalar that YAML folded into one

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value


def shown(text: object, limit: int = 80) -> str:
    """Return users' text in a form that is short and cannot steer a terminal."""
    whole = str(text)
    safe = "".join(each if each.isprintable() or each in _HARMLESS else ascii(each)[1:-1] for each in whole[:limit])
    return safe + ("..." if len(whole) > limit else "")


def decode(content: bytes, name: str) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with plain line ends."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}:1:1: the file is over the limit of {MAX_BYTES >> 20} MiB")
    unmarked = "utf-16-be" if content[:1] == b"\0" else "utf-16-le" if content[1:2] == b"\0" else "utf-8"
    encoding = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), unmarked)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding, "replace")
        raise InputError(f"{name}:{_place(before)}: this is not UTF-8 or UTF-16; save the file as UTF-8") from None
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff")).rstrip("\x1a")


def parse(text: str, name: str) -> tuple[Node, list[tuple[int, int, str]]]:
    """Return the document, and the problems that did not stop the parser: line, column and cause."""
    if odd := _ODD_INDENT.search(text):
        cause = f"this line is indented with {_named(odd[0][-1])}; indent with plain spaces"
        raise InputError(f"{name}:{_place(text[: odd.end() - 1])}: {cause}")
    builder = _Builder(text, name)
    try:
        return builder.document(), builder.problems
    except ReaderError as error:
        raise InputError(f"{name}:{_place(text[: error.position])}: a control character cannot stand here") from None
    except MarkedYAMLError as error:
        if odd := _ODD_GAP.search(text):
            cause = f"{_named(odd[0][-1])} follows this key; YAML needs a plain space after the colon"
            raise InputError(f"{name}:{_place(text[: odd.end() - 1])}: {cause}") from None
        mark = error.problem_mark or error.context_mark
        line, column, cause = _json_error(text) or (mark.line + 1, mark.column + 1, _syntax(error, text))
        lines = text.split("\n")
        odd_space = name_odd_space(lines, line) or name_odd_space(lines, line - 1)
        raise InputError(f"{name}:{line}:{column}: {cause}{odd_space}") from None
    except (YAMLError, ValueError, OverflowError, AssertionError):
        # The parser raises these raw for an escape past U+10FFFF and for a %YAML version that it does not know.
        raise InputError(f"{name}:{builder.line}:1: a bad escape or directive follows this place") from None


def name_odd_space(lines: Sequence[str], line: int) -> str:
    """Return words to add to a problem, if its line has a character that looks like a plain space or like nothing."""
    if not (0 < line <= len(lines) and (odd := re.search(_ODD_SPACE, lines[line - 1]))):
        return ""
    return f"; line {line} has {_named(odd[0])} at column {odd.end()}, which is not a plain space"


def _named(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character).lower()})"


def _json_error(text: str) -> tuple[int, int, str] | None:
    """YAML is a superset of JSON, so its parser notices a slip in JSON late, and describes it in YAML's terms."""
    try:
        if _JSON_START.match(text):
            json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        return error.lineno, error.colno, f"not valid JSON: {error.msg[0].lower()}{error.msg[1:].removesuffix(' at')}"
    except RecursionError:
        pass
    return None


def _place(before: str) -> str:
    return f"{before.count(chr(10)) + 1}:{len(before) - before.rfind(chr(10))}"


def _syntax(error: MarkedYAMLError, text: str) -> str:
    if "'\\t'" in str(error.problem):
        return "YAML does not allow a tab here; use spaces"
    if text.lstrip().startswith("```"):
        return "this is a Markdown code block; remove the lines with ```"
    cause = f"not valid YAML: {shown(error.problem, 160)}"
    if error.context and (began := error.context_mark):
        cause += f" ({error.context} from line {began.line + 1})"
        if text[began.index : began.index + 1] == "*":
            cause += "; put a value that starts with * in quotes"
    return cause


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self.problems: list[tuple[int, int, str]] = []
        self.line = 1
        self._text = text
        self._stream: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._name = name
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent) and (node := self._node(event, 0)).value is not None:
                if found:
                    raise self._fatal(event, "a second document starts here; a file holds one")
                found = node
        return found or Node(None, 1, 1)

    def _node(self, event: Any, depth: int) -> Node:
        self.line, column = event.start_mark.line + 1, event.start_mark.column + 1
        node = Node(None, self.line, column)
        if isinstance(event, events.AliasEvent):
            if not (named := self._anchors.get(event.anchor)):
                cause = f'no anchor "{shown(event.anchor)}" ends before here; put a value that starts with * in quotes'
                raise self._fatal(event, cause)
            self._count(event, named.weight, depth + named.height)
            return replace(named, line=node.line, column=column)
        before = self._values
        # A long text counts for more, or one alias of it could stand for gigabytes.
        self._count(event, 1 + len(getattr(event, "value", "")) // 64, depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._fatal(event, "YAML tags are not supported; put a value that starts with ! in quotes")
        if isinstance(event, events.ScalarEvent):
            self._scalar(event, node)
        else:
            children = []
            while not isinstance(inner := next(self._stream), events.CollectionEndEvent):
                children.append(self._node(inner, depth + 1))
            node.height = 1 + max((child.height for child in children), default=0)
            node.value = self._mapping(children) if isinstance(event, events.MappingStartEvent) else children
        node.weight = self._values - before
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, node: Node) -> None:
        try:
            # JSON spells a character past U+FFFF as two escapes, which the parser leaves apart.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._fatal(event, "this text has half of a surrogate pair") from None
        node.value = node.spelling = text
        if event.start_mark.line == event.end_mark.line and not (event.anchor or event.tag):
            node.start = node.line, node.column + bool(event.style)
        node.quoted = event.style in ("'", '"')
        if event.style in (None, ">") and event.start_mark.line < event.end_mark.line:
            typed = self._text[event.start_mark.index : event.end_mark.index].split("\n")
            # The first line also holds any anchor, tag or `>`.
            node.lines = tuple(typed[1:] if event.style else [_PROPERTIES.sub("", typed[0]), *typed[1:]])
        if event.style or event.tag:
            return
        if text[:1] in ("“", "”", "‘", "„"):
            self.problems.append((node.line, node.column, 'YAML does not read curly quotes as quotes; type "'))
        elif text.lower() in _CONSTANTS:
            node.value = _CONSTANTS[text.lower()]
        elif number := _NUMBER.fullmatch(text):
            node.value = float(text) if number[1] else int(text)

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.value, dict | list):
                self.problems.append((key.line, key.column, "a key must be plain text"))
            elif first := own.get(key.spelling):
                cause = f'duplicate key "{shown(key.spelling)}" (first on line {first.line})'
                self.problems.append((key.line, key.column, cause))
            else:
                child.line, child.column = key.line, key.column
                own[key.spelling] = child
        if merge := own.pop("<<", None):
            for base in merge.value if isinstance(merge.value, list) else [merge]:
                if isinstance(base.value, dict):
                    own |= {key: child for key, child in base.value.items() if key not in own}
                else:
                    self.problems.append((merge.line, merge.column, "<< takes a mapping, or a list of mappings"))
        return own

    def _count(self, event: Any, weight: int, depth: int) -> None:
        self._values += weight
        if self._values > MAX_VALUES:
            raise self._fatal(event, f"the file has over {MAX_VALUES:,} values, with its aliases expanded")
        if depth > MAX_DEPTH:
            raise self._fatal(event, f"values may nest at most {MAX_DEPTH} deep")

    def _fatal(self, event: Any, cause: str) -> InputError:
        return InputError(f"{self._name}:{event.start_mark.line + 1}:{event.start_mark.column + 1}: {cause}")
