"""Cut every piece of content out of an A2A document as an item, and put cleared items back in their places.

Parts are content. Each key of a metadata object is an aside of its own, and so is every other free value. A webhook's
address and credentials are a secret.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import orjson

from partseal.core.message import Item
from partseal.model.errors import Denied, TooLarge
from partseal.model.part import Json, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.document import Document, Request, Webhook, read_webhook, write_webhook
from partseal.protocols.a2a.runs import chunks_of, in_order
from partseal.protocols.a2a.slots import Node, Slot, task_of
from partseal.protocols.faults import Fault

Marks: TypeAlias = dict[Hashable, Node]
"""The labels that a stream's tasks and artifacts have stated, for its later events: by a task's id, or by both ids."""

_MOST_MARKS = 1024
_PURPOSE = "purpose_of_use"
_MARKS = frozenset({"content_category", "security"})
# A relay needs these to pass a message on, so they do not take on the labels that the message gives its parts.
_STEERING = _MARKS | {_PURPOSE, "patient_id", "transform"}
_EMPTY = Part("data", None)
_ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"
# Clients of the REST binding tell errors apart by these alone.
_REASONS = (
    *("TASK_NOT_FOUND", "TASK_NOT_CANCELABLE", "PUSH_NOTIFICATION_NOT_SUPPORTED", "UNSUPPORTED_OPERATION"),
    *("CONTENT_TYPE_NOT_SUPPORTED", "INVALID_AGENT_RESPONSE", "EXTENDED_AGENT_CARD_NOT_CONFIGURED"),
    *("EXTENSION_SUPPORT_REQUIRED", "VERSION_NOT_SUPPORTED", "INVALID_PARAMS", "INVALID_REQUEST"),
    *("METHOD_NOT_FOUND", "INTERNAL_ERROR"),
)


class Skeleton(NamedTuple):
    """A document, and where its items go."""

    document: Document
    slots: Sequence[Slot]  # in the items' order
    counts: Sequence[int]  # how many asides each of the document's free values has become
    repeats: Sequence[Sequence[int]]  # a slot that repeats another, and that other, by their places in the document
    purpose: Json  # as the request spelt it. It is signed in the clear anyway, so it stays where it is
    marks: Marks

    def to_bytes(self) -> bytes:
        document = self.document
        _blank(self)
        for node in document.scan.webhooks:
            write_webhook(node, Webhook(""), document.grammar)
        return orjson.dumps([self.counts, self.repeats]) + b"\n" + document.skeleton()


def cut(
    document: Document, request: Skeleton | None, *, streaming: bool = False, stated: Marks | None = None
) -> tuple[Skeleton, list[Item]]:
    """Return a document's items. `request` is the call that it answers. A notification has `stated` in its place."""
    purpose = _purpose(document, request)
    stated = request.marks if request is not None else {} if stated is None else stated
    _note_marks(document, stated)
    if streaming and len(stated) > _MOST_MARKS:
        raise TooLarge("stream.too-many-artifacts", f"a stream may label {_MOST_MARKS} artifacts ahead of their parts")
    slots, repeats = in_order(document.slots)
    outer = document.params if isinstance(document, Request) else {}
    items: list[Item] = []
    held_by: dict[int, list[int]] = {}
    holder = None
    for slot, chunk in zip(slots, chunks_of(slots, streaming), strict=True):
        if slot.holder is not holder:
            holder, task = slot.holder, slot.task_id
            noted = (stated.get(task, {}), stated.get((task, slot.holder_id), {})) if stated else ()
            marks, positions = _marks(holder, slot.owner, outer, *noted), held_by.setdefault(id(holder), [])
            in_place = slot.place == "history" and holder.get("role") in ("user", "ROLE_USER")
        positions.append(len(items))
        items.append(Item(slot.part, "content", chunk, task, marks, in_place=in_place))

    counts, tasks = [], {id(owner): task_of(owner)[0] for owner in document.scan.owners}
    for node, key in document.scan.texts:
        values = _split(key, node[key], purpose)
        counts.append(len(values))
        parts = held_by.get(id(node), []) if values else []
        task, marks = (items[parts[0]].task, items[parts[0]].marks) if parts else (tasks.get(id(node)), _marks(node))
        # What a caller says beside its parts is for the agent. What an agent says beside its own describes them.
        describes = () if isinstance(document, Request) or node.get("role") in ("user", "ROLE_USER") else parts
        for value in values:
            steers = key == "metadata" and not _STEERING.isdisjoint(value)
            aside = Item(Part("data", value), "aside", None, task, in_place=bool(parts) and items[parts[0]].in_place)
            items.append(aside if steers else aside._replace(marks=marks, describes=describes))
    items += (Item(Part("data", [*read_webhook(node)]), "secret") for node in document.scan.webhooks)
    return Skeleton(document, slots, counts, repeats, purpose, stated), items


def restore(document: Document, layout: Json, request: Skeleton | None, most: int) -> tuple[Skeleton, list[Item]]:
    """Undo `Skeleton.to_bytes`, with an empty part in each item. Raise Fault if `layout` does not fit the document."""
    try:
        counts, repeats = layout
        sources = dict(repeats)
        numbers = [*counts, *sources, *sources.values()]
        fits = len(counts) == len(document.scan.texts) and all(type(each) is int and each >= 0 for each in numbers)
        fits &= type(counts) is type(repeats) is list and len(sources) == len(repeats)
        fits &= sum(counts) <= most and not sources.keys() & sources.values()
        fits &= all(max(pair) < len(document.slots) for pair in repeats)
        fits &= all(
            count < 2 or type(node[key]) is dict for count, (node, key) in zip(counts, document.scan.texts, strict=True)
        )
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise Fault("not the skeleton that was expected", rule="skeleton.malformed")
    slots, _ = in_order(document.slots, repeats)
    skeleton = Skeleton(document, slots, counts, repeats, _purpose(document, request), {})
    # Whatever else stands in an aside's place came unlabelled.
    _blank(skeleton)
    roles = [Item(_EMPTY)] * len(skeleton.slots) + [Item(_EMPTY, "aside")] * sum(counts)
    return skeleton, roles + [Item(_EMPTY, "secret")] * len(document.scan.webhooks)


def fill(skeleton: Skeleton, cleared: Sequence[Sequence[Part]]) -> None:
    """Put something cleared in the place of every item. An aside's notice is a text part."""
    document, first = skeleton.document, len(skeleton.slots)
    if len(cleared) != first + sum(skeleton.counts) + len(document.scan.webhooks):
        raise _misfit()
    for slot, parts in zip(skeleton.slots, cleared, strict=False):
        slot.put(*parts)
    for repeat, source in skeleton.repeats:
        document.slots[repeat].put(*document.slots[source].parts)
    asides = (parts[0] for parts in cleared[first:])
    try:
        for (node, key), count in zip(document.scan.texts, skeleton.counts, strict=True):
            if count:
                rest = _residue(key, node[key], skeleton.purpose)
                node[key] = _joined(rest, [next(asides) for _ in range(count)], document.scan)
        for node, part in zip(document.scan.webhooks, asides, strict=True):
            fields = part.content if part.kind == "data" else [part.content]
            webhook = Webhook(*(each and s.check(s.token, document.scan, each) for each in fields))
            write_webhook(node, webhook, document.grammar)
    except (Fault, TypeError):
        raise _misfit() from None
    if isinstance(document, Request) and document.metadata.get(_PURPOSE) not in (None, skeleton.purpose):
        raise _misfit()


def _purpose(document: Document, request: Skeleton | None) -> Json:
    return document.metadata.get(_PURPOSE) if isinstance(document, Request) else request and request.purpose


def _note_marks(document: Document, stated: Marks) -> None:
    """An artifact that has parts needs no note, since its later chunks keep the label of its first."""
    for owner in document.scan.owners:
        task, artifacts = task_of(owner)[0], [owner["artifact"]] if "artifact" in owner else owner.get("artifacts", ())
        nodes: Marks = {(task, each.get("artifactId")): each for each in artifacts if not each.get("parts")}
        for key, node in (nodes | {task: owner} if "id" in owner else nodes).items():
            if _marks(node):
                stated[key] = {"metadata": {name: node["metadata"].get(name) for name in _MARKS}}


def _marks(*nodes: Node) -> tuple[Mapping[str, Json], ...]:
    found = [node["metadata"] for node in nodes if not _MARKS.isdisjoint(node.get("metadata") or ())]
    return tuple(found)


def _split(key: str, value: Json, purpose: Json) -> list[Json]:
    if type(value) is not dict:
        return [value] if value else []
    kept = _residue(key, value, purpose)
    return [{name: each} for name, each in value.items() if name not in kept]


def _residue(key: str, value: Json, purpose: Json) -> Json:
    """Return what the skeleton keeps of a free value: its type, and the few words that are not content."""
    if key == "metadata" and type(value) is dict and purpose is not None and value.get(_PURPOSE) == purpose:
        return {_PURPOSE: purpose}
    if key == "details" and type(value) is list:
        stated = [each.get("reason") for each in value if type(each) is dict]
        known = [reason for reason in _REASONS if reason in stated]
        return [{"@type": _ERROR_INFO, "reason": reason, "domain": "a2a-protocol.org"} for reason in known[:1]]
    # A query drops an empty value.
    return "-" if type(value) is str and value else type(value)()


def _blank(skeleton: Skeleton) -> None:
    for node, key in skeleton.document.scan.texts:
        node[key] = _residue(key, node[key], skeleton.purpose)


def _joined(rest: Json, parts: Sequence[Part], scan: s.Scan) -> Json:
    if type(rest) is not dict:
        (part,) = parts
        if part.kind != "data":
            return rest if type(rest) is list else part.content
        if (type(part.content) is list) != (type(rest) is list) or type(part.content) in (dict, type(None)):
            raise _misfit()
        return s.check(s.anything, scan, part.content)
    joined = dict(rest)
    for part in parts:
        if part.kind != "data":
            joined.update(part.metadata or {})
            continue
        for name, value in s.check(s.struct, scan, part.content).items():
            # Keys that became the same when they were redacted are numbered, so that no value is lost.
            joined[f"{name} {len(joined) + 1}" if name in joined else name] = value
    return joined


def _misfit() -> Denied:
    return Denied("manifest.mismatch", "the items are not those that the skeleton has places for")
