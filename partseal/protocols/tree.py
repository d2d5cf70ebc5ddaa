"""Cut the items out of a JSON document, and put cleared ones back.

A codec names each place that it knows. Whatever it does not name becomes an aside, so no string passes unseen.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import orjson

from partseal.core.message import Item, Message
from partseal.core.stages import Cleared
from partseal.model.errors import Denied
from partseal.model.label import UNKNOWN_REFERENCE, Label
from partseal.model.part import Json, Part
from partseal.protocols.conversations import Beginning, Seen
from partseal.protocols.faults import Fault, PastLimit
from partseal.protocols.messages import Limits
from partseal.protocols.values import decode_base64, encode_base64, parse_json, plain_value

Node: TypeAlias = Any  # a JSON object or list
Key: TypeAlias = str | int
Withhold: TypeAlias = Callable[[str], object]
"""Puts a notice's text in the place of a block, so that the document stays valid."""

MAX_ID = 256

_ITEMS_FOR_A_PART = 16
_SMALL = 10_000_000  # a number with more digits can be an identifier
_DATA_URL = re.compile(r"data:([^,]{0,256}?);base64,", re.IGNORECASE)
_MAY_BE_JSON = re.compile(r"\s*[\[{]")
_LONG_NUMBER = re.compile(r"[:,\[]\s*-?[0-9.]{21}")
_DROPPED = object()


class _Place(NamedTuple):
    item: Item
    write: Callable[[Part], object]
    withhold: Withhold | None  # None where nothing can stand in for it, so that a notice refuses the message
    turn: int | None


class Tree:
    """One document, as its codec reads it. Keyword arguments named `item` go to `Item`.

    `meta` is for the codec: whatever else it needs to write the document, or to read its reply.
    """

    def __init__(self, root: Json, limits: Limits, meta: Any = None, tool: str | None = None) -> None:
        self.root, self.limits, self.meta = root, limits, meta
        self._tool = tool  # the tool that all of it is a result of
        self._places: list[_Place] = []
        self._named: dict[int, set[Key]] = {}  # by the id of an object or list
        self._ids: dict[str, None] = {}
        self._thinned: list[list[Json]] = []
        self._turn: int | None = None
        self._conversation: tuple[Seen, bytes, Beginning, dict[int, tuple[Node, Key, bytes]]] | None = None

    def keep(self, node: Node, *keys: Key) -> None:
        """Leave these in the skeleton: the protocol's own words and ids, numbers, and lists of numbers."""
        for key in keys:
            value = node.get(key) if type(node) is dict else node[key]
            if type(value) is str:
                if len(value) > MAX_ID:
                    continue
                self._ids[value] = None
            elif type(value) is dict or (type(value) is list and not (kinds := {*map(type, value)}) <= {int, float}):
                continue
            elif type(value) is int or (type(value) is list and int in kinds):
                self._plain(node, key)
            self._name(node, key)

    def ids(self, *texts: str) -> None:
        """Have texts checked that cannot be changed, such as the names of fields that the sender chose."""
        self._ids |= dict.fromkeys(texts)

    def enter(self, node: Node) -> None:
        """Have an object's or a list's members become asides one by one, even if none of them is named."""
        self._named.setdefault(id(node), set())

    def aside(self, node: Node, key: Key) -> None:
        """Make a member one aside, however trivial it is."""
        self._name(node, key)
        self._aside(node, key)

    def opaque(self, node: Node, key: Key) -> None:
        """Leave in the skeleton what the recipient of a reply cannot read, such as a signature or a packed vector."""
        self._name(node, key)

    def place(
        self, node: Node, key: Key, part: Part, write: Callable[[Part], object], withhold: Withhold | None, **item: Any
    ) -> None:
        """Make `part` the content of this place. `write` is called only if the part has changed."""
        self._name(node, key)
        self._add(Item(part, **{**dict[str, Any](tool=self._tool), **item}), write, withhold)

    def text(self, node: Node, key: Key, withhold: Withhold | None = None, **item: Any) -> None:
        """A string. By default a notice takes its place."""
        if type(value := node[key]) is not str:
            raise Fault("expected a string", key)
        put = _setter(node, key)
        self.place(node, key, Part("text", value), lambda part: put(part.content), withhold or put, **item)

    def data(self, node: Node, key: Key, withhold: Withhold | None = None, **item: Any) -> None:
        """Any JSON value. By default an object that holds the notice takes its place."""
        put = _setter(node, key)
        self.record(node, key, withhold or (lambda text: put({"notice": text})), **item)

    def record(self, node: Node, key: Key, withhold: Withhold | None, **item: Any) -> None:
        """A JSON value of a form that the protocol fixes, so that no notice fits into it."""
        put, part = _setter(node, key), Part("data", self._plain(node, key))
        self.place(node, key, part, lambda part: put(part.content), withhold, **item)

    def arguments(self, node: Node, key: Key, **item: Any) -> None:
        """JSON inside a string, which is judged as data and stays valid. A model's broken JSON is judged as text."""
        if type(node[key]) is not str:
            raise Fault("expected a string", key)
        put = _setter(node, key)
        try:
            value = plain_value(parse_json(node[key].encode(), self.limits), self.limits)
        except PastLimit:
            raise
        except Fault:
            return self.text(node, key, lambda text: put(_dumps({"notice": text})), **item)
        write, withhold = lambda part: put(_dumps(part.content)), lambda text: put(_dumps({"notice": text}))
        return self.place(node, key, Part("data", value), write, withhold, **item)

    def text_or_json(self, node: Node, key: Key, **item: Any) -> None:
        """A string that may spell a JSON object or list. It is judged as text, and stays valid when it is filtered."""
        put, part = _setter(node, key), text_part(node[key], "text/plain", self.limits)
        self.place(node, key, part, lambda part: put(text_of(part)), put, **item)

    def file(
        self,
        node: Node,
        key: Key,
        withhold: Withhold | None,
        media_type: str | None = None,
        filename: str | None = None,
        *,
        url: bool = False,
        name_key: str | None = None,
        **item: Any,
    ) -> None:
        """Bytes in base64 or in a `data:` URL, or with `url` an address. The caller names the type's place.

        A file's name at `name_key` beside it is judged and filtered with it.
        """
        if type(value := node[key]) is not str:
            raise Fault("expected a string", key)
        put, found = _setter(node, key), _DATA_URL.match(value)
        if named := name_key is not None and type(node.get(name_key)) is str:
            filename = node[name_key]
            self._name(node, str(name_key))

        def write(part: Part) -> None:
            if named:
                node[name_key] = part.filename
            if part.kind == "url":
                return put(part.content)
            return put((f"data:{part.media_type or ''};base64," if found else "") + encode_base64(part.content))

        if url and not found:
            return self.place(node, key, Part("url", value, media_type, filename), write, withhold, **item)
        stated = found[1] or media_type if found else media_type
        content, usual = decode_base64(value[found.end() :] if found else value, url_safe=True)
        if not found:
            node[key] = usual
        return self.place(node, key, Part("raw", content, stated, filename), write, withhold, **item)

    def reference(self, node: Node, key: Key, withhold: Withhold | None = None, *, may_be_new: bool = False) -> None:
        """The id of content that was sent earlier, such as a file or a response. It has that content's labels.

        One that `may_be_new` is chosen by the caller, and stands for nothing the first time.
        """
        if type(value := node[key]) is not str or len(value) > 2 * MAX_ID:
            raise Fault(f"expected an id of at most {2 * MAX_ID} characters", key)
        self._ids[value] = None
        part = Part("text", "", UNKNOWN_REFERENCE)
        self.place(node, key, part, lambda _: None, withhold, refers=value, tool=None, known=() if may_be_new else None)

    def drop(self, node: Node, key: Key) -> None:
        """Take a member out while the document is filled. A list's other members keep their places until that ends."""
        if type(node) is dict:
            node.pop(key, None)
        else:
            node[key] = _DROPPED
            self._thinned.append(node)

    def conversation(
        self, seen: Seen | None, turns: Sequence[tuple[Node, Key]], read: Callable[[Node, Key], object]
    ) -> None:
        """Have `read` name the places of each turn, except of those that begin a conversation which went before.

        The system prompt and the tools count as turns, and come first.
        """
        # The same value under another name, such as `tools` and not `system`, is read differently.
        spelt = (orjson.dumps(key) * (type(key) is str) + self._bytes(node, key) for node, key in turns)
        digests = seen.digests(spelt) if seen else []
        # The last turn is always new, or an agent could send "yes" and "no", read a chart, and send one again.
        known = seen.longest(digests[:-1]) if seen else Beginning()
        read_now = {}
        for label in known.labels:
            self._add(Item(Part("data", None), known=(label,), repeats=()), lambda _: None, None)
        for turn, (node, key) in enumerate(turns):
            if turn >= known.turns or turn in known.changed:
                first, self._turn = len(self._places), turn
                read(node, key)
                self._sweep_member(node, key)
                if turn < known.turns:
                    # Each item keeps its own label, or a text would be withheld for the scan beside it.
                    self._places[first:] = [
                        each._replace(item=each.item._replace(repeats=(label,)))
                        for each, label in zip(
                            sorted(self._places[first:], key=_order), known.changed[turn], strict=True
                        )
                    ]
                read_now[turn] = node, key, self._bytes(node, key)
            self._name(node, key)
        self._turn = None
        if known.labels and not any(each.item.role == "content" and each.item.repeats is None for each in self._places):
            # Nor may an empty last turn stand in for a new one.
            self._add(Item(Part("data", None), known=tuple(known.labels)), lambda _: None, None)
        if seen and digests:
            self._conversation = seen, digests[-1], known._replace(turns=len(turns)), read_now

    def message(self, **fields: Any) -> Message:
        """Return the message, once every place that the codec knows has been named."""
        if type(self.root) in (dict, list):
            self._sweep(self.root)
        elif self.root is not None:
            raise Fault("expected an object")
        self._places.sort(key=_order)
        return Message(self, [place.item for place in self._places], [*self._ids], **fields)

    def fill(self, cleared: Cleared) -> Json:
        """Return the document with what was cleared in each item's place, or raise Denied."""
        changed = set()
        for place, sent in zip(self._places, cleared.sent, strict=True):
            part, rule = sent.delivered, sent.item.notice
            assert part is not None
            # A released value equals the one that was given, whose order of keys could say more than its schema does.
            if rule is None and (sent.item.release or (part is not place.item.part and part != place.item.part)):
                if part.kind != place.item.part.kind:
                    raise Denied(
                        "reader.not-allowed", "a sealed part has no form in this protocol", part=sent.item.position
                    )
                place.write(part)
            elif rule is not None and place.withhold is None:
                raise Denied(rule, "nothing can stand in for it here", part=sent.item.position)
            elif rule is not None and place.withhold is not None:
                place.withhold(part.content)
                changed.add(place.turn)
        self._remember(cleared, changed)
        for node in self._thinned:
            node[:] = [each for each in node if each is not _DROPPED]
        return self.root

    def _remember(self, cleared: Cleared, withheld: set[int | None]) -> None:
        if self._conversation is None:
            return
        seen, digest, known, read_now = self._conversation
        labels: dict[int, list[Label]] = {turn: [] for turn in read_now}
        for place, sent in zip(self._places, cleared.sent, strict=True):
            if place.turn is not None:
                labels[place.turn].append(sent.item.label)
                if place.item.refers is not None:
                    # What it stands for must be looked up each time.
                    withheld.add(place.turn)
        same, changed = dict.fromkeys(known.labels), {}
        for turn, (node, key, before) in read_now.items():
            if turn in withheld or orjson.dumps(node[key]) != before:
                changed[turn] = tuple(labels[turn])
            else:
                same |= dict.fromkeys(labels[turn])
        seen.keep(digest, Beginning(known.turns, tuple(same), changed))

    def _plain(self, node: Node, key: Key) -> Json:
        """Return a member once it can be written again, which an integer of more than 64 bits cannot."""
        value = node[key] = plain_value(node[key], self.limits)
        return value

    def _bytes(self, node: Node, key: Key) -> bytes:
        try:
            return orjson.dumps(node[key])
        except TypeError:
            return orjson.dumps(self._plain(node, key))

    def _name(self, node: Node, key: Key) -> None:
        self._named.setdefault(id(node), set()).add(key)

    def _add(self, item: Item, write: Callable[[Part], object], withhold: Withhold | None) -> None:
        if len(self._places) >= (most := self.limits.parts * _ITEMS_FOR_A_PART):
            raise PastLimit(f"the limit is {most} blocks and fields", rule="parts.too-many")
        self._places.append(_Place(item, write, withhold, self._turn))

    def _sweep(self, node: Node) -> None:
        named = self._named.get(id(node), ())
        for key in node if type(node) is dict else range(len(node)):
            if key not in named:
                self._sweep_member(node, key)

    def _sweep_member(self, node: Node, key: Key) -> None:
        if key in self._named.get(id(node), ()):
            return
        value = node[key]
        if type(key) is str and len(key) > MAX_ID:
            self._aside(node, key)
        elif _is_trivial(value) or self._has_named(value):
            if type(key) is str:
                self._ids[key] = None
            if value and type(value) in (dict, list):
                self._sweep(value)
        else:
            self._aside(node, key)

    def _has_named(self, value: Json, depth: int = 0) -> bool:
        if type(value) not in (dict, list) or depth > self.limits.depth:
            return False
        members = value.values() if type(value) is dict else value
        return id(value) in self._named or any(self._has_named(each, depth + 1) for each in members)

    def _aside(self, node: Node, key: Key) -> None:
        value, in_object = self._plain(node, key), type(node) is dict

        def write(part: Part) -> None:
            if in_object:
                # A notice may have taken the place of the block that it was in.
                if node.pop(key, _DROPPED) is not _DROPPED:
                    node.update(part.content)
            else:
                node[key] = part.content

        def withhold(text: str) -> None:
            # A field's name may be content too, and a strict server refuses a field that it does not know.
            if type(value) is str and key in ("message", "detail"):
                node[key] = text
            else:
                self.drop(node, key)

        self._add(Item(Part("data", {key: value} if in_object else value), "aside", tool=self._tool), write, withhold)


def text_part(text: str, media_type: str, limits: Limits) -> Part:
    """Return a text as a part: as data if it spells an object or a list that can be written again without loss."""
    if _MAY_BE_JSON.match(text) and not _LONG_NUMBER.search(text):
        with suppress(Fault):
            return Part("data", plain_value(parse_json(text.encode(), limits), limits), media_type)
    return Part("text", text, media_type)


def text_of(part: Part) -> str:
    """Undo `text_part`."""
    return _dumps(part.content) if part.kind == "data" else str(part.content)


def _order(place: _Place) -> bool:
    return place.item.role != "content"


def _is_trivial(value: Json) -> bool:
    return not value or value is True or (type(value) in (int, float) and abs(value) < _SMALL and len(repr(value)) < 9)


def _setter(node: Node, key: Key) -> Callable[[Json], None]:
    return lambda value: node.__setitem__(key, value)


def _dumps(value: Json) -> str:
    return orjson.dumps(value).decode()
