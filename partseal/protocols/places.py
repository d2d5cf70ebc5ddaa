"""Name the places in a prompt or an answer whose blocks nest, and are withheld whole."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from partseal.core.stages import Cleared
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers
from partseal.protocols.tree import MAX_ID, Key, Node, Tree, Withhold
from partseal.protocols.values import decode_base64, encode_base64, plain_value

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)", re.ASCII)
_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}
_NAME = re.compile(r"[A-Za-z_]{1,48}")


@dataclass(slots=True, repr=False)
class Reading:
    """A tree's `meta`: what goes round its document, and what was found in it."""

    is_reply: bool
    headers: Headers = field(default_factory=dict)
    status: int = 200
    method: str = ""
    path: dict[str, str] = field(default_factory=dict)  # its pieces, in order
    query: dict[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # of its `Message`
    defines: list[str] = field(default_factory=list)
    reply: "Callable[[Places, Json], object] | None" = None  # reads a request's reply
    finish: list[Callable[[Cleared], object]] = field(default_factory=list)  # run once the tree is filled
    encode: Callable[[], bytes] | None = None  # for what is not written as one JSON value


class Places(NamedTuple):
    """Each method passes over a member that is absent or null. Without `withhold`, a denial refuses the message."""

    tree: Tree
    reading: Reading
    withhold: Withhold | None = None
    tool: str | None = None  # the tool that all of it is a result of

    def within(self, withhold: Withhold | None) -> "Places":
        return Places(self.tree, self.reading, withhold, self.tool)

    def words(self, node: Node, *keys: str) -> None:
        """The protocol's own words, ids and numbers. An id is never dropped, so a long one is refused."""
        for key in keys:
            value = node.get(key)
            if type(value) is str and self.reading.is_reply and _TIME.fullmatch(value):
                self.tree.opaque(node, key)
            elif type(value) is str and len(value) > MAX_ID:
                raise Fault(f"expected at most {MAX_ID} characters", key)
            elif value is not None:
                node[key] = plain_value(value, self.tree.limits)
                self.tree.keep(node, key)

    def text(self, node: Node, key: Key, **item: Any) -> None:
        if (value := _member(node, key, str)) is not None:
            self._place(node, key, Part("text", value), **item)

    def signed(self, node: Node, *keys: str) -> None:
        for key in keys:
            if node.get(key) != "":
                self.text(node, key, fixed=True)

    def data(self, node: Node, key: str, **item: Any) -> None:
        if (value := node.get(key)) is not None:
            node[key] = plain_value(value, self.tree.limits)
            self._place(node, key, Part("data", node[key]), **item)

    def url(self, node: Node, key: str, media_type: str | None) -> None:
        if (value := _member(node, key, str)) is not None:
            self._place(node, key, Part("url", value, media_type))

    def base64(self, node: Node, key: str, type_key: str) -> None:
        def write(part: Part) -> None:
            node[key], node[type_key] = encode_base64(part.content), part.media_type

        content, node[key] = decode_base64(string(node, key), url_safe=True)
        self.words(node, type_key)
        part = Part("raw", content, _member(node, type_key, str))
        self.tree.place(node, key, part, write, self.withhold, tool=self.tool)

    def stored(self, node: Node, key: str) -> None:
        """The id of something that the provider keeps: a reply makes it, and a request refers to it."""
        if _member(node, key, str) is None:
            return
        if self.reading.is_reply:
            self.words(node, key)
            self.reading.defines.append(node[key])
        else:
            self.tree.reference(node, key, self.withhold)

    def _place(self, node: Node, key: Key, part: Part, **item: Any) -> None:
        def write(cleared: Part) -> None:
            node[key] = cleared.content

        self.tree.place(node, key, part, write, self.withhold, tool=self.tool, **item)


def an_object(value: Json, key: Key = "body") -> dict[str, Json]:
    if type(value) is not dict:
        raise Fault("expected an object", key)
    return value


def child(node: Node, key: Key) -> dict[str, Json]:
    """Return the object under `key`, or an empty one."""
    return _member(node, key, dict) or {}


def children(node: Node, key: str) -> list[dict[str, Json]]:
    """Return the list of objects under `key`, or an empty one."""
    members: list[Json] = _member(node, key, list) or []
    if not {*map(type, members)} <= {dict}:
        raise Fault("expected a list of objects", key)
    return members


def string(node: Node, key: str) -> str:
    if type(value := node.get(key)) is not str:
        raise Fault("expected a string", key)
    return value


def unknown(what: str, name: Json) -> Fault:
    """The name may be content, so it is given only if it looks like one of the protocol's own."""
    named = f'the {what} "{name}"' if type(name) is str and _NAME.fullmatch(name) else f"this {what}"
    return Fault(f"{named} is not known here, so it cannot be inspected", rule="field.unknown")


def _member(node: Node, key: Key, kind: type) -> Any:
    value = node.get(key) if type(node) is dict else node[key]
    if value is not None and type(value) is not kind:
        raise Fault(f"expected {_KINDS[kind]}", key)
    return value
