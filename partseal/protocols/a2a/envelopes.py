"""The multimodal envelope and the legacy message: two older ways to send parts, translated at the edge."""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, NoReturn, TypeAlias

import cbor2
import orjson

from partseal.model.errors import Denied
from partseal.model.part import SEALED_MEDIA_TYPE, Json, Part
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.slots import Node
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit, UnknownField
from partseal.protocols.messages import Limits
from partseal.protocols.values import decode_base64, encode_base64, parse_json, plain_value, too_many_values

Sniffer: TypeAlias = Callable[[bytes], Sequence[str]]

CBOR = "application/cbor"
_HEAD = {"protocol_version": "a2a/1.1", "extensions": ["multimodal_routing_v1"]}
_LABELS = frozenset({"security", "content_category", "regions"})
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+\s*(;.*)?", re.ASCII)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_STATED = {"text": "text/plain", "data": "application/json", "raw": "application/octet-stream"}


class Envelope(StrEnum):
    MULTIMODAL = "multimodal"
    MULTIMODAL_CBOR = "multimodal-cbor"
    LEGACY = "legacy"


class Contents(NamedTuple):
    parts: Sequence[Part]
    fields: Node  # those of an A2A message: messageId, contextId, taskId and metadata


def envelope_of(tree: Json, in_cbor: bool = False) -> Envelope | None:
    """Return the envelope that a parsed body is, or None for anything else."""
    if type(tree) is not dict or "jsonrpc" in tree or "method" in tree:
        return None
    if "multimodal_payload" in tree:
        return Envelope.MULTIMODAL_CBOR if in_cbor else Envelope.MULTIMODAL
    return Envelope.LEGACY if "data" in tree and not in_cbor else None


def read_envelope(envelope: Envelope, tree: Node, limits: Limits, sniff: Sniffer | None) -> Contents:
    scan = s.Scan(limits, limits.parts)
    if envelope is Envelope.LEGACY:
        parts = [_upgrade(s.check(_LEGACY, scan, tree)["data"], sniff)]
    else:
        parts = s.check(_MULTIMODAL, scan, tree)["multimodal_payload"]
    names = (*_FIELDS, "extensions", *(key for _, key in scan.unknown))
    return Contents(parts, {name: tree[name] for name in names if name in tree})


def flatten(unknown: Iterable[tuple[Node, str]]) -> Node:
    """Return a document's unknown fields for an envelope, which has room for them at its top level alone."""
    flat: Node = {}
    for node, key in unknown:
        if key in node and (s.loosely(key) in _OWN_NAMES or flat.setdefault(key, node[key]) != node[key]):
            raise UnknownField(key, "has no place of its own in an envelope")
    return flat


def write_envelope(envelope: Envelope, contents: Contents, unknown: Node) -> tuple[str, bytes]:
    """Return the content type and the body, or raise Denied where the envelope cannot hold all that matters."""
    if envelope is Envelope.LEGACY:
        return "application/json", orjson.dumps({**unknown, "data": encode_base64(_downgrade(contents.parts))})
    in_cbor = envelope is Envelope.MULTIMODAL_CBOR
    fields = {key: contents.fields[name] for name, key in _FIELDS.items() if contents.fields.get(name)}
    tree = {**_HEAD, **fields, **unknown, "multimodal_payload": [_write_item(part, in_cbor) for part in contents.parts]}
    return (CBOR, cbor2.dumps(tree)) if in_cbor else ("application/json", orjson.dumps(tree))


def parse_cbor(body: bytes, limits: Limits) -> Json:
    """Parse one CBOR item that is made of JSON's types and byte strings."""
    _check_cbor(body, limits)
    try:
        return cbor2.loads(body, max_depth=limits.depth + 8, allow_duplicate_keys=False, object_hook=_text_keys)
    except cbor2.CBORDecodeError:
        raise Fault(f"not CBOR with distinct text keys, at most {limits.depth} deep") from None


def _check_cbor(body: bytes, limits: Limits) -> None:
    # The library has no bound on the number of items, ignores what follows the first, and gives tags meanings that
    # cost time (shared references, regular expressions). So the items' heads are counted first.
    position, awaited, items = 0, [1], 0
    while awaited and position < len(body):
        major, argument = divmod(body[position], 32)
        width = 1 << (argument - 24) if 24 <= argument < 28 else 0
        endless = argument == 31
        argument = int.from_bytes(body[position + 1 : position + 1 + width]) if width else argument
        position, items = position + 1 + width, items + 1
        if major == 6:
            raise Fault("CBOR tags have no form in A2A")
        if items > limits.values:
            raise too_many_values(limits)
        if len(awaited) > limits.depth + 8:
            raise PastLimit(f"a value may nest at most {limits.depth} deep", rule="body.too-deep")
        awaited[-1] = 0 if endless and major == 7 else awaited[-1] - 1
        if endless and major != 7:
            awaited.append(-1)
        elif major in (2, 3):
            position += argument
        elif major in (4, 5):
            awaited.append(argument * (major - 3))
        while awaited and awaited[-1] == 0:
            awaited.pop()
    if awaited or position != len(body):
        raise Fault("expected exactly one CBOR item")


def _text_keys(mapping: Any, _immutable: bool) -> Any:
    if not all(type(key) is str for key in mapping):
        raise cbor2.CBORDecodeError
    return mapping


def _extensions(scan: s.Scan, value: Json, node: Node, key: str) -> Json:
    """The envelope's own extension says nothing once the envelope is gone."""
    return [each for each in s.extensions(scan, value, node, key) if each not in _HEAD["extensions"]] or None


def _read_item(scan: s.Scan, item: Json, _node: Node, _key: str) -> Part:
    s.check(_ITEM, scan, item)
    media_type, encoding, data = item.get("modality") or item.get("mimeType"), item["encoding"], item["data"]
    if media_type is None or not _MEDIA_TYPE.fullmatch(media_type):
        raise Fault("expected a media type, such as image/png", "modality")
    if item.get("mimeType", media_type).lower() != media_type.lower():
        raise Fault("differs from modality", "mime_type", rule=AMBIGUOUS)
    fits = type(data) is (bytes if encoding == "binary" else str)
    if not fits:
        raise Fault("expected a byte string, which only CBOR has" if encoding == "binary" else "expected text", "data")
    described = media_type, item.get("filename") or None, item.get("metadata")
    try:
        if encoding != "utf-8":
            return Part("raw", data if encoding == "binary" else decode_base64(data, url_safe=False)[0], *described)
        if media_type.partition(";")[0].strip().lower() == "application/json":
            return Part("data", plain_value(parse_json(data.encode(), scan.limits), scan.limits), *described)
    except Fault as fault:
        raise fault.within("data") from None
    return Part("text", data, *described)


def _write_item(part: Part, in_cbor: bool) -> Node:
    modality = "text/uri-list" if part.kind == "url" else part.media_type or _STATED[part.kind]
    item: Node = {"modality": modality, "encoding": "utf-8", "data": part.content}
    if part.kind == "data":
        item["data"] = part.as_bytes().decode()
    elif part.kind == "raw":
        item |= {"encoding": "binary"} if in_cbor else {"encoding": "base64", "data": encode_base64(part.content)}
    described = {"filename": part.filename, "metadata": part.metadata}
    return item | {name: value for name, value in described.items() if value is not None}


def _upgrade(data: str, sniff: Sniffer | None) -> Part:
    try:
        content, _ = decode_base64(data, url_safe=False)
    except Fault as fault:
        raise fault.within("data") from None
    found = [each for each in (sniff(content) if sniff else ()) if each != "text/plain"]
    if found:
        return Part("raw", content, found[0])
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return Part("raw", content)
    return Part("raw", content) if _BINARY.search(text) else Part("text", text)


def _downgrade(parts: Sequence[Part]) -> bytes:
    def refuse(rule: str, lost: str, part: int | None = None) -> NoReturn:
        raise Denied(rule, f"a legacy message is the bytes of one part, so it would lose {lost}", part=part)

    for index, part in enumerate(parts):
        if part.media_type == SEALED_MEDIA_TYPE or not _LABELS.isdisjoint(part.metadata or ()):
            refuse("envelope.loses-label", "this part's label", index)
    if len(parts) > 1:
        refuse("envelope.loses-parts", "the other parts")
    return parts[0].as_bytes() if parts else b""


_FIELDS = {"messageId": "message_id", "contextId": "context_id", "taskId": "task_id", "metadata": "metadata"}
_OWN_NAMES = frozenset(map(s.loosely, (*_FIELDS, *_HEAD, "data", "multimodal_payload", "message", "jsonrpc", "method")))
_AROUND: dict[str, s.Rule] = {
    **dict.fromkeys(("messageId", "contextId", "taskId"), s.identifier),
    "metadata": s.struct,
    "extensions": _extensions,
    "role": s.redundant("user", "agent"),
}
_ITEM = s.shape(
    {
        "modality": s.media_type,
        "mimeType": s.media_type,
        "encoding": s.choice("utf-8", "base64", "binary", aliases={"UTF-8": "utf-8", "utf8": "utf-8"}),
        "data": lambda _scan, value, _node, _key: value,
        "filename": s.string,
        "metadata": s.struct,
    },
    required=["encoding", "data"],
    unknown="refused",
)
_MULTIMODAL = s.shape(
    {"protocol_version": s.choice("a2a/1.1"), "multimodal_payload": s.list_of(_read_item), **_AROUND},
    required=["multimodal_payload"],
    foreign=["data", "message", "parts"],
)
_LEGACY = s.shape({"data": s.string, **_AROUND}, required=["data"], foreign=["message", "parts"])
