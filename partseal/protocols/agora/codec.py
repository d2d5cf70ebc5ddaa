"""The `agora` dialect. A query's body is a part, and so is each source of its protocol document."""

import re
from typing import Any
from urllib.parse import quote, unquote

from partseal.core.message import Message
from partseal.model.errors import Refused
from partseal.model.label import FETCHED
from partseal.model.part import Json, Part
from partseal.protocols.agents import AgentCodec, Asked, expect, marks_in, only, word
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.http.routes import find_route, parse_routes
from partseal.protocols.messages import HttpRequest
from partseal.protocols.service import faults_of_caller, refusal_text, said_of_the_call
from partseal.protocols.tree import Node, Tree
from partseal.protocols.values import decode_base64

_OPERATIONS = {"POST /": "query", "POST /conversations/*": "continue", "DELETE /conversations/*": "close"}
_ROUTES = parse_routes(_OPERATIONS)
_FIELDS = ("protocolHash", "protocolSources", "body", "multiround", "metadata")
_ID = r"[A-Za-z0-9_-][A-Za-z0-9._:-]{0,127}", "an id of at most 128 letters, digits and dashes"
_INLINE = re.compile(r"data:text/plain(?:;charset=utf-8)?(;base64)?,", re.IGNORECASE)


class Codec(AgentCodec):
    name = "agora"
    operations = tuple(_OPERATIONS.values())

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        # The SDK's client doubles the slash after a URL that ends with one.
        route, named = find_route(_ROUTES, request.method, "/" + request.target.partition("?")[0].lstrip("/"))
        root: Json = {}
        tree, session, metadata = Tree(root, self.limits, Asked(route.method, route.path(named))), None, None
        with faults_of_caller():
            if named:
                root["conversation"] = named[0]
                session = word(tree, root, "conversation", *_ID)
            if route.method == "POST":
                root["body"] = self.json_body(request.body, request.headers)
                metadata = expect(root, "body", dict).get("metadata")
                _query(tree, root["body"])
            if named:
                tree.reference(root, "conversation")
            return tree.message(
                size=len(request.body),
                operation=_OPERATIONS[route.listed],
                session=session,
                **said_of_the_call(request.headers, metadata),
            )

    def name_reply(self, request: Message, tree: Tree) -> dict[str, Any]:
        reply, session = tree.root["body"], request.session
        tree.keep(reply, "status")
        if reply.get("body") is not None:
            _body(tree, reply)
        if reply.get("conversationId") is not None:
            session = word(tree, reply, "conversationId", *_ID)
        known = [*dict.fromkeys(filter(None, (request.session, session)))]
        return {"creates": [(None, each) for each in known], "defines": known}

    def error_document(self, error: Refused, request: Message | HttpRequest) -> Json:
        return {"status": "error", "message": refusal_text(error)}


def _query(tree: Tree, query: Node) -> None:
    only(query, _FIELDS)
    if query.get("body") is None:
        raise Fault("a query needs one", "body")
    _body(tree, query)
    if query.get("protocolHash") is not None:
        word(tree, query, "protocolHash", r"[A-Za-z0-9+/=_-]{1,128}", 'a digest, "negotiation" or null')
    if type(query.get("multiround", False)) is not bool:
        raise Fault("expected true or false", "multiround")
    if query.get("protocolSources") is not None:
        sources = expect(query, "protocolSources", list)
        try:
            for index in range(len(sources)):
                _source(tree, sources, index)
        except Fault as fault:
            raise fault.within("protocolSources") from None


def _body(tree: Tree, node: Node) -> None:
    marks = marks_in(node.get("metadata"))
    (tree.text_or_json if type(node["body"]) is str else tree.data)(node, "body", marks=marks)


def _source(tree: Tree, sources: Node, index: int) -> None:
    """The hash covers the document, so it goes unchanged or not at all."""
    source = expect(sources, index, str)
    if found := _INLINE.match(source):
        spelt = source[found.end() :]
        try:
            text = decode_base64(spelt, url_safe=False)[0].decode() if found[1] else unquote(spelt, errors="strict")
        except UnicodeDecodeError:
            raise Fault("a protocol document must be UTF-8", index) from None
        # Spelt anew, so that the agent decodes just what was judged.
        sources[index], part = f"data:text/plain;charset=utf-8,{quote(text)}", Part("text", text)
    elif source.startswith(("https://", "http://")):
        # The agent would fetch it from behind this node, give it to its model, and run the code that that writes.
        part = Part("url", source, FETCHED)
    else:
        raise Fault("expected an http(s) URL, or a data: URL of text/plain", index)
    tree.place(sources, index, part, lambda _: None, None, fixed=True)
