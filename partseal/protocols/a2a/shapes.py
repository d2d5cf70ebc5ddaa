"""The rules that the dialects' tables are made of.

A rule checks one value and returns its usual spelling, or None when it counts as absent. Objects are mended in place,
so that afterwards a document holds each known field under one name and of one type.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias

from partseal.model.part import Json, Part
from partseal.protocols.a2a.slots import Holder, Node, Place, Slot
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit, UnknownField
from partseal.protocols.messages import Limits
from partseal.protocols.values import plain_value

MAX_ID = 256
MAX_TOKEN = 4096
MAX_NAMES = 256

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_INTEGER = re.compile(r"-?[0-9]{1,10}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?([Zz]|[+-]\d\d:?\d\d)?", re.ASCII)
# The policy judges a media type itself. Parameters or a number can carry something else, so they make it an id.
FREE_IN_TYPE = re.compile(r";|\d{4}")
_PLACEHOLDER = Part("text", "")
_NOBODY: Node = {}
_EMPTY: tuple[Json, ...] = (None, "", [], {})

WEBHOOK_KEYS = ("taskPushNotificationConfig", "pushNotificationConfig", "pushNotification")
# Where one of these is not in its place, a lenient agent could still find parts or a webhook in it.
_FOREIGN_EVERYWHERE = ("parts", "content", "multimodal_payload", *WEBHOOK_KEYS)
# Passing one of these on as mere content would lose the protection that its sender asked for.
_LABELS = ("security", "content_category", "regions", "purpose_of_use")


class Scan:
    """What the rules find on one walk through a document."""

    __slots__ = (
        "holders",
        "ids",
        "limits",
        "owner",
        "owners",
        "parts",
        "room",
        "slots",
        "texts",
        "unknown",
        "webhooks",
    )

    def __init__(self, limits: Limits, room: int, parts: Literal["read", "counted", "skipped"] = "read") -> None:
        self.limits = limits
        self.room = room  # the most parts that the document may hold
        self.parts = parts  # a skeleton has a count in place of each list of parts
        self.slots: list[Slot] = []
        self.holders: list[Holder] = []
        self.texts: list[tuple[Node, str]] = []
        self.unknown: list[tuple[Node, str]] = []  # those of `texts` that A2A does not define
        self.ids: list[str] = []
        self.webhooks: list[Node] = []
        self.owners: list[Node] = []  # tasks, updates, and messages that stand alone
        self.owner = _NOBODY


Rule: TypeAlias = Callable[[Scan, Json, Node, str], Json]  # the scan, the value, and the object and key that hold it
PartReader: TypeAlias = Callable[[Scan, Json], Part]


def check(rule: Rule, scan: Scan, value: Json) -> Json:
    return rule(scan, value, _NOBODY, "")


def shape(
    fields: Mapping[str, Rule],
    *,
    required: Iterable[str] = (),
    one_of: tuple[str, ...] = (),
    aliases: Mapping[str, str] | None = None,
    foreign: Iterable[str] = (),
    nullable: str | None = None,
    unknown: Literal["passed", "refused", "dropped"] = "passed",
) -> Rule:
    """Return the rule for an object. An unknown field is passed on: its value is free text, and its name an id.

    `foreign` fields mean something elsewhere in A2A, and fields that differ from a known one only by letter case are
    read by some JSON libraries. An agent could act on those though the gateway had not, so they are refused.
    """
    names, needed, choices = frozenset(fields), tuple(required), frozenset(one_of)
    spellings = {re.sub(r"[A-Z]", lambda capital: "_" + capital[0].lower(), name): name for name in fields}
    spellings |= {name: name for name in fields} | dict(aliases or {})
    doubtful: dict[str, str] = {}
    if unknown != "dropped":
        foreign = (*foreign, *_FOREIGN_EVERYWHERE)
        doubtful = {loosely(name): f"belongs in the metadata ({name})" for name in _LABELS}
        doubtful["proto"] = "would give a JavaScript object other fields"
    doubtful |= {loosely(name): f"belongs to another dialect or place of A2A ({name})" for name in foreign}
    doubtful |= {loosely(spelt): f"is a misspelling of {name}" for spelt, name in spellings.items()}

    def rule(scan: Scan, node: Json, _holder: Node, _key: str) -> Json:
        if type(node) is not dict:
            raise Fault("expected an object")
        others = None if names.issuperset(node) else _respell(node, spellings, doubtful)
        absent: tuple[str, ...] = ()
        for key, value in node.items():
            if value is not None:
                its_rule = fields[key]
                if its_rule is string and type(value) is str:
                    continue
                try:
                    usual = its_rule(scan, value, node, key)
                except Fault as fault:
                    raise fault.within(key) from None
                if usual is value:
                    continue
                if usual is not None:
                    node[key] = usual
                    continue
            if key != nullable:
                absent += (key,)
        for key in absent:
            del node[key]
        for key in needed:
            if key not in node:
                raise Fault("is missing", key)
        if choices and len(choices.intersection(node)) != 1:
            rule = AMBIGUOUS if choices.intersection(node) else "request.malformed"
            raise Fault(f"expected exactly one of {', '.join(one_of)}", rule=rule)
        if others and unknown == "passed":
            _pass_on(scan, node, others)
        elif others and unknown == "refused":
            for key, value in others.items():
                if value not in _EMPTY:
                    raise UnknownField(key, "is not A2A's, and cannot be passed on from here")
        return node

    return rule


def owning(inner: Rule) -> Rule:
    """The object is a task, an update or a lone message: the parts inside it belong to its task."""

    def rule(scan: Scan, value: Json, node: Node, key: str) -> Json:
        scan.owner = value
        scan.owners.append(value)
        return inner(scan, value, node, key)

    return rule


def webhook(inner: Rule) -> Rule:
    def rule(scan: Scan, value: Json, node: Node, key: str) -> Json:
        scan.webhooks.append(inner(scan, value, node, key))
        return value

    return rule


def list_of(inner: Rule, most: int | None = None) -> Rule:
    def rule(scan: Scan, values: Json, node: Node, key: str) -> Json:
        if type(values) is not list:
            raise Fault("expected a list")
        if len(values) > (most or scan.room):
            raise PastLimit(f"may have at most {most or scan.room} entries", rule="list.too-long")
        for index, value in enumerate(values):
            try:
                values[index] = inner(scan, value, node, key)
                if values[index] is None:
                    raise Fault("is empty")
            except Fault as fault:
                raise fault.within(index) from None
        return values

    return rule


def parts(read: PartReader, place: Place) -> Rule:
    def rule(scan: Scan, values: Json, node: Node, key: str) -> Json:
        if scan.parts == "skipped":
            return values
        counted = scan.parts == "counted"
        fits = type(values) is (int if counted else list)
        if not fits:
            raise Fault("expected a count" if counted else "expected a list")
        count, first = values if counted else len(values), len(scan.slots)
        if not 0 <= count <= scan.room - first:
            raise PastLimit(f"the limit is {scan.room} parts", rule="parts.too-many")
        holder = Holder(node, key, place, scan.owner)
        slots = holder.slots
        if counted:
            slots += [Slot(_PLACEHOLDER, None, node, place, scan.owner) for _ in range(count)]
        else:
            try:
                for value in values:
                    slots.append(Slot(read(scan, value), value, node, place, scan.owner))
            except Fault as fault:
                fault.part = first + len(slots)
                raise fault.within(len(slots)) from None
        scan.holders.append(holder)
        scan.slots += slots
        return values

    return rule


def choice(*names: str, numbered: bool = False, aliases: Mapping[str, str] | None = None) -> Rule:
    """One of some words. Protobuf's enumerations are `numbered`: a word's position stands for it too."""
    usual: dict[object, str] = {name: name for name in names}
    usual.update(aliases or {})
    if numbered:
        usual.update(enumerate(names))
        usual.update({str(number): name for number, name in enumerate(names)})

    def rule(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
        if type(value) not in (str, int) or value not in usual:
            raise Fault(f"expected {' or '.join(names)}")
        return value if value == usual[value] else usual[value]

    return rule


def redundant(*words: str) -> Rule:
    """A field of another dialect that may only repeat what the object's place says already."""
    one_of_them = choice(*words)

    def rule(scan: Scan, value: Json, node: Node, key: str) -> None:
        one_of_them(scan, value, node, key)

    return rule


def part_kind(_scan: Scan, value: Json, node: Node, _key: str) -> None:
    """Another dialect's name for what a part holds. It may only repeat what the part's fields say."""
    fields = ("file", "raw", "url") if value == "file" else (value,) if value in ("text", "data", "raw", "url") else ()
    if all(node.get(field) is None for field in fields):
        raise Fault("says otherwise than the part's other fields", rule=AMBIGUOUS)


def string(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if type(value) is not str:
        raise Fault("expected a string")
    return value


def identifier(scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if type(value) is not str or len(value) > MAX_ID or (not value.isprintable() and _CONTROL.search(value)):
        raise Fault(f"expected a string of at most {MAX_ID} characters, none of them a control character")
    if not value:
        return None
    scan.ids.append(value)
    return value


def media_type(scan: Scan, value: Json, node: Node, key: str) -> Json:
    if type(value) is str and 0 < len(value) <= MAX_ID and value.isprintable() and not FREE_IN_TYPE.search(value):
        return value
    return identifier(scan, value, node, key)


def token(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    """Text that is safe in a header or a request line."""
    if type(value) is not str or len(value) > MAX_TOKEN or not (value.isascii() and value.isprintable()):
        raise Fault(f"expected at most {MAX_TOKEN} printable ASCII characters")
    return value


def opaque(scan: Scan, value: Json, node: Node, key: str) -> Json:
    """A token that is passed on as it is, and so is shown to the filters like an identifier."""
    if token(scan, value, node, key):
        scan.ids.append(value)
    return value


def integer(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if (type(value) is str and _INTEGER.fullmatch(value)) or (type(value) is float and value.is_integer()):
        value = int(value)
    if type(value) is not int or not -(2**31) <= value < 2**31:
        raise Fault("expected a whole number of 32 bits")
    return value


def boolean(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if type(value) is not bool:
        raise Fault("expected true or false")
    return value


def timestamp(_scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if type(value) is not str or not _TIME.fullmatch(value):
        raise Fault("expected a time such as 2026-01-31T09:30:00Z")
    return value


def anything(scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    return plain_value(value, scan.limits)


def struct(scan: Scan, value: Json, _node: Node, _key: str) -> Json:
    if type(value) is not dict:
        raise Fault("expected an object")
    return plain_value(value, scan.limits)


def free(inner: Rule) -> Rule:
    """A place outside the parts where content can hide."""

    def rule(scan: Scan, value: Json, node: Node, key: str) -> Json:
        scan.texts.append((node, key))
        return inner(scan, value, node, key)

    return rule


metadata = free(struct)
text = free(string)
extensions = free(list_of(string, MAX_NAMES))
identifiers = list_of(identifier, MAX_NAMES)


def loosely(name: str) -> str:
    """Return the field that a lenient reader may take this name for. In a query, `id[]` and `id.x` are `id` to some."""
    return name[:MAX_ID].partition(".")[0].partition("[")[0].casefold().strip().replace("_", "").replace("-", "")


def _respell(node: Node, spellings: Mapping[str, str], doubtful: Mapping[str, str]) -> Node:
    """Leave the known fields in `node`, under their usual names, and return the others."""
    known: Node = {}
    others: Node = {}
    for key, value in node.items():
        name = spellings.get(key)
        if name in known:
            raise Fault("is spelt in two ways, and agents differ in which they take", name, rule=AMBIGUOUS)
        if name is not None:
            known[name] = value
        elif doubt := doubtful.get(loosely(key)):
            if value not in _EMPTY:
                raise UnknownField(key, doubt, rule=AMBIGUOUS)
        elif value is not None:
            others[key] = value
    node.clear()
    node.update(known)
    return others


def _pass_on(scan: Scan, node: Node, others: Node) -> None:
    if len(scan.unknown) + len(others) > (most := max(scan.room, MAX_NAMES)):
        raise PastLimit(f"the limit is {most} fields that A2A does not define", rule="fields.too-many")
    seen = set()
    for key, value in others.items():
        if not key.isprintable() or not 0 < len(key) <= MAX_ID:
            raise UnknownField(key, f"needs a name of 1 to {MAX_ID} printable characters")
        if (folded := key.casefold().replace("_", "")) in seen:
            raise UnknownField(key, "is spelt in two ways, and agents differ in which they take", rule=AMBIGUOUS)
        if key == "metadata" and type(value) is not dict:
            raise Fault("expected an object", key)
        seen.add(folded)
        node[key] = plain_value(value, scan.limits)
        scan.ids.append(key)
        scan.texts.append((node, key))
        scan.unknown.append((node, key))
