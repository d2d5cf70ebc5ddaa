"""The parts in a method's parameters or result: messages of the messaging profiles, and whatever else as data."""

import re
from typing import Any

import orjson

from partseal.model.label import ENCRYPTED
from partseal.model.part import Json, Part
from partseal.protocols.agents import expect, marks_in
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.tree import MAX_ID, Key, Node, Tree, text_of, text_part
from partseal.protocols.values import decode_base64, encode_base64, plain_value

_PAYLOADS = ("text", "payload", "payload_b64u")
_TO_URL_SAFE = str.maketrans("+/", "-_", "=")
# The fields that hold ciphertext in each of ANP's schemes, and the profile that announces it. Some schemes put their
# object into a string, so a quotation mark may be escaped.
_ENCRYPTED = re.compile(
    rb'"(?:ciphertext|encryptedData|encrypted_(?:seed|sender_key)|(?:ciphertext|private_message|commit|welcome)_b64u)'
    rb'\\*"\s*:|"security_profile\\*"\s*:\s*\\*"[a-z-]{0,32}e2ee|"application/anp-[a-z]{1,16}-(?:init|cipher)\+json'
)


def name_value(tree: Tree, node: Node, key: Key, *, may_withhold: bool) -> None:
    """A notice can stand in for a result, but a method must not run with one in place of its parameters."""
    node[key] = plain_value(node[key], tree.limits)
    _name(tree, node, key, may_withhold)


def conversation_in(params: Json) -> str | None:
    """Return the name of a message's conversation. Senders choose the ids, so it is the sender's DID too."""
    if not _is_message(params) or params["body"].get("conversation_id") is None:
        return None
    names = params["meta"].get("sender_did"), params["body"]["conversation_id"]
    if not all(type(each) is str and len(each) <= MAX_ID for each in names):
        raise Fault(f"a sender_did and a conversation_id are strings of at most {MAX_ID} characters", "params")
    return orjson.dumps(names).decode()


def _name(tree: Tree, node: Node, key: Key, may_withhold: bool) -> None:
    value = node[key]
    if _is_message(value):
        _message(tree, value)
    elif _holds_message(value):
        for inner in _keys(tree, value):
            _name(tree, value, inner, may_withhold)
    else:
        _data(tree, node, key, may_withhold=may_withhold)


def _message(tree: Tree, message: Node) -> None:
    """An origin proof covers all of a message, which then goes unchanged or not at all."""
    meta, body, signed = message["meta"], message["body"], message.get("auth") is not None
    if sum(name in body for name in _PAYLOADS) > 1:
        raise Fault("a message has just one of text, payload and payload_b64u", "body", rule=AMBIGUOUS)
    for holder in (body, message):
        for key in _keys(tree, holder):
            if holder is body and key in _PAYLOADS:
                _payload(tree, body, key, expect(meta, "content_type", str), signed)
            elif holder[key] is not body:
                _data(tree, holder, key, may_withhold=False, fixed=signed)


def _payload(tree: Tree, body: Node, key: Key, stated: str, signed: bool) -> None:
    if key == "text":
        part = text_part(expect(body, key, str), stated, tree.limits)
    elif key == "payload":
        part = Part("data", body[key], stated)
    else:
        part = Part("raw", decode_base64(expect(body, key, str), url_safe=True)[0], stated)

    def write(new: Part) -> None:
        if key == "payload_b64u":
            body[key] = encode_base64(new.content).translate(_TO_URL_SAFE)
        else:
            body[key] = text_of(new) if key == "text" else new.content

    if opaque := _is_encrypted(body[key]):
        part = part._replace(media_type=ENCRYPTED)
    tree.place(body, key, part, write, None, fixed=signed or opaque, marks=marks_in(body.get("annotations")))


def _data(tree: Tree, node: Node, key: Key, *, may_withhold: bool, **item: Any) -> None:
    def put(value: Json) -> None:
        node[key] = value

    withhold = (lambda text: put({"notice": text})) if may_withhold else None
    if _is_encrypted({str(key): node[key]}):
        # It stays JSON too, so that what stands beside the ciphertext is filtered.
        tree.place(node, key, Part("data", node[key], ENCRYPTED), lambda _: None, withhold, fixed=True)
    else:
        tree.record(node, key, withhold, **item)


def _keys(tree: Tree, node: Node) -> list[Key]:
    if type(node) is list:
        return [*range(len(node))]
    if any(len(key) > MAX_ID for key in node):
        raise Fault(f"a field's name may have {MAX_ID} characters")
    tree.ids(*node)
    return [*node]


def _is_message(value: Json) -> bool:
    """An encrypted message has no payload of its own, and is one opaque part."""
    if type(value) is not dict or type(value.get("meta")) is not dict or type(value.get("body")) is not dict:
        return False
    return "content_type" in value["meta"] and any(name in value["body"] for name in _PAYLOADS)


def _holds_message(value: Json) -> bool:
    members = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(_is_message(each) or _holds_message(each) for each in members)


def _is_encrypted(value: Json) -> bool:
    return _ENCRYPTED.search(orjson.dumps(value)) is not None
