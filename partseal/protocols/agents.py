"""What the codecs for ANP, Agora and ACP have in common: each call and each reply is one JSON document."""

import re
from abc import abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import orjson

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import BadUpstream, Refused
from partseal.model.part import Json
from partseal.protocols.codec import EventStream
from partseal.protocols.faults import Fault, UnknownField
from partseal.protocols.messages import HttpReply, HttpRequest
from partseal.protocols.service import ServiceCodec, faults_of_service, tree_of
from partseal.protocols.tree import Key, Node, Tree

JSON = {"content-type": "application/json"}

_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
_SECONDS = re.compile(r"[0-9]{1,6}")


@dataclass
class Asked:
    """The `meta` of a request's tree. Its root holds the `body`, if there is one, beside the ids from the path."""

    method: str
    target: str
    accept: str = "application/json"


@dataclass
class Answered:
    """The `meta` of a reply's tree. Its root holds the `body`."""

    status: int
    retry_after: str = ""
    url: str = ""  # where the caller reaches the agent through this node
    relink: Callable[[Json, str], None] | None = None  # makes the links in the cleared body lead there


class AgentCodec(ServiceCodec):
    @abstractmethod
    def name_reply(self, request: Message, tree: Tree) -> dict[str, Any]:
        """Name the places of a reply whose body is an object. Return the fields of its message."""

    @abstractmethod
    def error_document(self, error: Refused, request: Message | HttpRequest) -> Json: ...

    def write_request(self, cleared: Cleared) -> HttpRequest:
        tree = tree_of(cleared)
        headers = {"accept": tree.meta.accept, **({"cache-control": "no-store"} if cleared.no_store else {})}
        if "body" not in tree.root:
            return HttpRequest(tree.meta.method, tree.meta.target, headers, b"")
        return HttpRequest(tree.meta.method, tree.meta.target, headers | JSON, orjson.dumps(tree.root["body"]))

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        if reply.status < 200 or 300 <= reply.status < 400:
            raise BadUpstream("reply.malformed", f"the agent answered {reply.status}, and a redirect is not followed")
        wait = reply.headers.get("retry-after", "")
        with faults_of_service():
            body = self.json_body(reply.body, reply.headers)
            meta = Answered(reply.status, wait if _SECONDS.fullmatch(wait) else "")
            tree = Tree({} if body is None else {"body": body}, self.limits, meta, request.tool)
            fields = {}
            if body is not None:
                tree.enter(expect(tree.root, "body", dict))
                fields = self.name_reply(request, tree)
            return tree.message(size=len(reply.body), operation=request.operation, **fields)

    def present(self, reply: Message, url: str) -> None:
        if isinstance(meta := reply.skeleton.meta, Answered):
            meta.url = url.rstrip("/")

    def write_reply(self, cleared: Cleared) -> HttpReply:
        tree = tree_of(cleared)
        meta: Answered = tree.meta
        headers = {"retry-after": meta.retry_after} if meta.retry_after else {}
        if "body" not in tree.root:
            return HttpReply(meta.status, headers, b"")
        if meta.relink:
            meta.relink(tree.root["body"], meta.url)
        return HttpReply(meta.status, headers | JSON, orjson.dumps(tree.root["body"]))

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        return HttpReply(error.status, {**JSON}, orjson.dumps(self.error_document(error, request)))

    def read_events(self, request: Message) -> EventStream:
        raise BadUpstream("reply.malformed", "this protocol has no streams")

    def write_event(self, cleared: Cleared) -> bytes:
        return b"data: %s\n\n" % orjson.dumps(tree_of(cleared).root)

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        return b"data: %s\n\n" % orjson.dumps({"type": "error", "error": self.error_document(error, request)})


def expect(node: Node, key: Key, kind: type) -> Any:
    """Return a member, which must be there and of this kind."""
    if type(value := node.get(key) if type(node) is dict else node[key]) is not kind:
        raise Fault(f"expected {_KINDS[kind]}", key)
    return value


def word(tree: Tree, node: Node, key: str, pattern: str, what: str) -> str:
    """Return a name or an id, which stays in the skeleton."""
    if type(value := node.get(key)) is not str or not re.fullmatch(pattern, value):
        raise Fault(f"expected {what}", key)
    tree.keep(node, key)
    return value


def only(node: Node, known: Container[str]) -> None:
    """Refuse any other field: a server that ignores case could take it for the id of somebody else's conversation."""
    for name in node:
        if name not in known:
            raise UnknownField(name, "is not one of this protocol's")


def marks_in(*holders: Json) -> tuple[dict[str, Json], ...]:
    """Return what these objects state of the content beside them."""
    stated = (each for each in holders if type(each) is dict)
    return tuple({key: each[key] for key in ("content_category", "security") if key in each} for each in stated)
