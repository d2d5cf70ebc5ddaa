"""The `anp` dialect. A call is one to a tool whose name is its method, or for a document its route.

A DID-WBA signature covers the URL and the body, which this node changes, so it goes no further.
"""

from typing import Any

from partseal.core.message import Message
from partseal.model.errors import Refused
from partseal.model.part import Json, Part
from partseal.protocols.agents import AgentCodec, Asked, expect, only, word
from partseal.protocols.anp import links
from partseal.protocols.anp.messages import conversation_in, name_value
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.http.routes import find_route, parse_routes
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.protocols.service import faults_of_caller, refusal_text, said_of_the_call
from partseal.protocols.tree import MAX_ID, Node, Tree
from partseal.protocols.values import plain_value

_DOCUMENTS = ("ad.json", "did.json", "interface.json", "interface/*", "info/*")
_ROUTES = (
    *(f"GET {prefix}/{document}" for prefix in ("", "/*") for document in _DOCUMENTS),
    *("GET /.well-known/agent-descriptions", "POST /rpc", "POST /*/rpc"),
)
_REFUSED = -32010
_CODES = {"request.not-json": -32700, "route.unknown": -32601}


class Codec(AgentCodec):
    name = "anp"
    operations = ("describe", "call")
    begin_sessions = ("call",)

    def __init__(self, limits: Limits, routes: tuple[str, ...] = ()) -> None:
        """Listed routes take the place of the SDK's usual ones: a GET is for a document, and any other for JSON-RPC."""
        super().__init__(limits, routes)
        self._routes = parse_routes(routes or _ROUTES)

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        path, _, query = request.target.partition("?")
        route, values = find_route(self._routes, request.method, path)
        root: Json = {"path": values}
        tree = Tree(root, self.limits, Asked(route.method, route.path(values)))
        fields: dict[str, Any] = {"operation": "describe", "tool": route.listed}
        with faults_of_caller():
            if query:
                raise Fault("an ANP call has no query")
            if route.method != "GET":
                root["body"] = self.json_body(request.body, request.headers)
                fields = _call(tree, root)
            for index, value in enumerate(values):
                tree.place(values, index, Part("text", value), lambda _: None, None, fixed=True)
            return tree.message(size=len(request.body), **fields, **said_of_the_call(request.headers))

    def name_reply(self, request: Message, tree: Tree) -> dict[str, Any]:
        reply = tree.root["body"]
        if request.operation == "describe" and tree.meta.status < 400:
            links.make_relative(plain_value(reply, self.limits), self.upstream)
            tree.record(tree.root, "body", None)
            tree.meta.relink = links.make_absolute
            return {}
        tree.keep(reply, "jsonrpc")
        if reply.get("id") is not None:
            reply["id"] = _id_of(request)
            tree.opaque(reply, "id")
        if "result" in reply:
            name_value(tree, reply, "result", may_withhold=True)
        if type(reply.get("error")) is dict:
            tree.enter(reply["error"])
        session = [request.session] if request.session else []
        return {"creates": [(None, each) for each in session], "defines": session}

    def error_document(self, error: Refused, request: Message | HttpRequest) -> Json:
        code = _CODES.get(error.rule, -32600 if error.status == 400 else _REFUSED)
        return {"jsonrpc": "2.0", "id": _id_of(request), "error": {"code": code, "message": refusal_text(error)}}

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        """The SDK's client reads a method's error only with the status 200."""
        reply = super().refusal(error, request)
        is_call = (request.operation == "call") if isinstance(request, Message) else request.method == "POST"
        return reply._replace(status=200) if is_call and error.status in (400, 403) else reply


def _id_of(request: Message | HttpRequest) -> Json:
    return request.skeleton.root.get("body", {}).get("id") if isinstance(request, Message) else None


def _call(tree: Tree, root: Node) -> dict[str, Any]:
    if type(root["body"]) is list:
        raise Fault("a batch is not supported: send each call by itself")
    only(call := expect(root, "body", dict), ("jsonrpc", "id", "method", "params"))
    word(tree, call, "jsonrpc", r"2\.0", '"2.0"')
    method = word(tree, call, "method", r"[\w./:-]{1,128}", "a name of at most 128 letters, digits and marks")
    given = call.get("id")
    if not (
        given is None
        or (type(given) is int and given.bit_length() < 64)
        or (type(given) is str and len(given) <= MAX_ID)
    ):
        raise Fault(f"expected a number, or a string of at most {MAX_ID} characters", "id")
    tree.keep(call, "id")
    if "params" in call:
        expect(call, "params", dict)
        name_value(tree, call, "params", may_withhold=False)
    if session := conversation_in(call.get("params")):
        root["conversation"] = session
        tree.reference(root, "conversation", may_be_new=True)
    return {"operation": "call", "tool": method, "arguments": call.get("params", {}), "session": session}
