"""Walk a message by a table of its shape. A member that the table lacks is an aside, and so is its name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import Denied
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.tree import Key, Node, Tree, Withhold
from partseal.protocols.values import plain_value

Rule: TypeAlias = Callable[["Reader", Node, Key], object]
Shape: TypeAlias = Rule | dict[str, Any] | list[Any]
"""A rule for one value, the shapes of an object's members, or a list that holds the shape of each of its members."""


class Reader:
    """`also_from` names tools that the content may come from, besides the tree's own. It gets the labels of all."""

    def __init__(self, tree: Tree, also_from: Sequence[str] = ()) -> None:
        self.tree, self._also_from = tree, also_from
        self.marks: tuple[Mapping[str, Json], ...] = ()  # the `_meta` of each object around the place at hand
        self.after: list[Callable[[], object]] = []  # to be done once the tree is filled

    def read(self, node: Node, key: Key, shape: Shape) -> None:
        value = node[key]
        if type(value) is int:
            node[key] = plain_value(value, self.tree.limits)
        self.tree.opaque(node, key)
        try:
            if value is None:
                return
            if callable(shape):
                shape(self, node, key)
            elif isinstance(shape, dict):
                self.members(value, shape)
            else:
                for position in range(len(expect(value, list))):
                    self.read(value, position, shape[0])
        except Fault as fault:
            # Some rules of a tree name their own key.
            raise fault if fault.path == [key] else fault.within(key) from None

    def members(self, node: Json, shapes: Mapping[str, Shape]) -> None:
        outer = self.marks
        if type(meta := expect(node, dict).get("_meta")) is dict:
            self.marks = (*outer, meta)
        for key in node:
            if key in shapes:
                self.read(node, key, shapes[key])
            else:
                self._unknown(node, key)
        self.marks = outer

    def content(
        self,
        node: Node,
        key: Key,
        part: Part,
        withhold: Withhold | None,
        write: Callable[[Part], object] | None = None,
        **item: Any,
    ) -> None:
        write = write or (lambda part: node.__setitem__(key, part.content))
        if not self._also_from:
            return self.tree.place(node, key, part, write, withhold, marks=self.marks, **item)
        item.pop("chunk", None)
        filtered: list[Part] = []

        def write_once(changed: Part) -> None:
            if filtered and changed != filtered[0]:
                raise Denied("content.blocked", "it may come from several tools, whose filters differ")
            filtered.append(changed)

        notices: list[str] = []
        for origin in ({}, *({"tool": tool} for tool in self._also_from)):
            keep_notice = withhold and notices.append
            self.tree.place(node, key, part, write_once, keep_notice, marks=self.marks, **item, **origin)
        self.after.append(lambda: withhold(notices[0]) if withhold and notices else filtered and write(filtered[0]))
        return None

    def aside(self, node: Node, key: Key, withhold: Withhold) -> None:
        node[key] = plain_value(node[key], self.tree.limits)
        part = Part("data", node[key])
        self.tree.place(node, key, part, lambda part: node.__setitem__(key, part.content), withhold, role="aside")

    def message(self, **fields: Any) -> Message:
        return self.tree.message(**fields)._replace(skeleton=self)

    def _unknown(self, node: Node, key: str) -> None:
        def write(part: Part) -> None:
            node.pop(key, None)
            # A name that was redacted must not take another member's place.
            node.update({name: value for name, value in part.content.items() if name not in node})

        node[key] = plain_value(node[key], self.tree.limits)
        part = Part("data", {key: node[key]})
        self.tree.place(node, key, part, write, lambda _: node.pop(key, None), role="aside")


def filled(cleared: Cleared) -> Json:
    """Return the message with what was cleared in each item's place, or raise Denied."""
    reader: Reader = cleared.message.skeleton
    root = reader.tree.fill(cleared)
    for finish in reader.after:
        finish()
    return root


def envelope(root: Json) -> Json:
    """Return a JSON-RPC message that is just one of a request, a notification, a result and an error."""
    if type(root) is not dict or root.get("jsonrpc") != "2.0":
        raise Fault("expected one JSON-RPC 2.0 message, and no batch")
    if sum(key in root for key in ("method", "result", "error")) != 1 or type(root.get("method", "")) is not str:
        raise Fault("expected just one of a method, a result and an error")
    for key in ("params", "result", "error"):
        if type(root.get(key, {})) is not dict and (key != "params" or root[key] is not None):
            raise Fault("expected an object", key)
    return root


def expect(value: Json, kind: type) -> Json:
    if type(value) is not kind:
        raise Fault("expected " + {dict: "an object", list: "a list", str: "a string", bool: "true or false"}[kind])
    return value


def flag(reader: Reader, node: Node, key: Key) -> None:
    expect(node[key], bool)


def number(reader: Reader, node: Node, key: Key) -> None:
    if type(node[key]) not in (int, float):
        raise Fault("expected a number")
    node[key] = plain_value(node[key], reader.tree.limits)


def one_of(*words: str) -> Rule:
    def rule(reader: Reader, node: Node, key: Key) -> None:
        if node[key] not in words:
            raise Fault(f"expected one of: {', '.join(words)}")

    return rule


def token(pattern: str, what: str) -> Rule:
    """A short text that the protocol needs as it is. The call is refused if a filter finds something in it."""
    form = re.compile(pattern)

    def rule(reader: Reader, node: Node, key: Key) -> None:
        if type(node[key]) is not str or not form.fullmatch(node[key]):
            raise Fault(f"expected {what}")
        reader.tree.ids(node[key])

    return rule


def is_id(value: Json) -> bool:
    if type(value) is str:
        return len(value) <= 64 and value.isascii() and value.isprintable()
    return type(value) is int and value.bit_length() < 64


def identifier(reader: Reader, node: Node, key: Key) -> None:
    if not is_id(node[key]):
        raise Fault("expected an integer, or at most 64 characters of ASCII")
    reader.tree.ids(str(node[key]))


def by_id(shape: Shape) -> Rule:
    """An object whose members all have one shape, and ids for names."""

    def rule(reader: Reader, node: Node, key: Key) -> None:
        if not all(map(is_id, expect(node[key], dict))):
            raise Fault("a name may have at most 64 characters of ASCII")
        reader.tree.ids(*node[key])
        reader.members(node[key], dict.fromkeys(node[key], shape))

    return rule


def optional(reader: Reader, node: Node, key: Key) -> None:
    """An aside that is left out if it may not go."""
    reader.aside(node, key, lambda _: reader.tree.drop(node, key))


def required(stand_in: Callable[[str], Json] = str) -> Rule:
    """An aside that the protocol cannot do without. `stand_in` makes a value from the notice."""
    return lambda reader, node, key: reader.aside(node, key, lambda notice: node.__setitem__(key, stand_in(notice)))


def text(reader: Reader, node: Node, key: Key) -> None:
    """Content for which a notice can stand in."""
    reader.content(node, key, Part("text", expect(node[key], str)), lambda notice: node.__setitem__(key, notice))


def data(reader: Reader, node: Node, key: Key) -> None:
    """Content of any form. A string is judged as text."""
    part = _part(reader, node[key])

    def withhold(notice: str) -> None:
        node[key] = notice if part.kind == "text" else {"notice": notice}

    reader.content(node, key, part, withhold)


def judged(withhold: Callable[[Reader, Node, Key], object], media_type: str | None = None) -> Rule:
    """Content of a form that the protocol fixes, so that no notice fits into it."""

    def rule(reader: Reader, node: Node, key: Key) -> None:
        reader.content(node, key, _part(reader, node[key], media_type), lambda _: withhold(reader, node, key))

    return rule


def _part(reader: Reader, value: Json, media_type: str | None = None) -> Part:
    return Part("text" if type(value) is str else "data", plain_value(value, reader.tree.limits), media_type)


def vital(reader: Reader, node: Node, key: Key, *, fixed: bool = False) -> None:
    """Content without which the call would be another one, so that it is refused and never withheld."""
    reader.content(node, key, _part(reader, node[key]), None, fixed=fixed)


def exact(reader: Reader, node: Node, key: Key) -> None:
    """Content that goes unchanged or not at all, such as a name, or signed state that a client must hand back."""
    vital(reader, node, key, fixed=True)
