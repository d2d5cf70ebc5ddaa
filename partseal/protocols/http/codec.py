"""The `http` dialect. A call is one to a tool whose name is its route."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.errors import BadUpstream, Refused
from partseal.model.part import Json, Part
from partseal.protocols.codec import EventStream
from partseal.protocols.conversations import Seen
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault, PastLimit, WrongType
from partseal.protocols.forms import (
    MULTIPART,
    URLENCODED,
    Field,
    name_fields,
    read_form,
    read_query,
    write_form,
    write_query,
)
from partseal.protocols.http.frames import Frames
from partseal.protocols.http.routes import Route, find_route, parse_routes
from partseal.protocols.messages import Headers, HttpReply, HttpRequest, Limits, content_type, plain_body
from partseal.protocols.service import (
    ServiceCodec,
    faults_of_caller,
    faults_of_service,
    refusal_text,
    said_of_the_call,
    tree_of,
)
from partseal.protocols.sockets import subprotocols_of
from partseal.protocols.tree import Tree
from partseal.protocols.values import parse_json

_JSON = "application/json"
_MEDIA_TYPE = re.compile(r"[a-z0-9.+_-]{1,32}/[a-z0-9.+_-]{1,96}(; charset=[a-z0-9_-]{1,24})?")
# Any other `Accept` could hold content.
_ACCEPTED = (_JSON, "text/event-stream", "application/xml", "application/fhir+json", "text/plain", "text/csv")
_PASSED_BACK = ("retry-after", "x-request-id", "x-ratelimit-", "ratelimit", "location", "link", "content-disposition")


class _Asked(NamedTuple):
    route: Route
    media_type: str
    accept: str


class Codec(ServiceCodec):
    name = "http"
    operations = ("request",)

    def __init__(self, limits: Limits, routes: tuple[str, ...] = ()) -> None:
        super().__init__(limits, routes)
        self._routes = parse_routes(routes)

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        return self._read(request, [])

    def open_socket(self, request: HttpRequest) -> Frames:
        opening = self._read(request, subprotocols_of(request.headers))
        return Frames(opening, request.headers, self.write_request, self.limits)

    def _read(self, request: HttpRequest, subprotocols: list[str]) -> Message:
        path, _, query = request.target.partition("?")
        route, values = find_route(self._routes, request.method, path)
        wanted = [each.partition(";")[0].strip() for each in request.headers.get("accept", "").lower().split(",")]
        accept = ", ".join(dict.fromkeys(each for each in wanted if each in (*_ACCEPTED, "*/*")))
        root: Json = {"path": values}
        with faults_of_caller():
            tree = Tree(root, self.limits, _Asked(route, stated := _media_type(request.headers), accept))
            for index, value in enumerate(values):
                _place(tree, values, index, Part("text", value))
            if subprotocols:
                root["subprotocols"] = subprotocols
                tree.keep(subprotocols, *range(len(subprotocols)))
            root["query"] = read_query(query, self.limits)
            is_form = content_type(request.headers)[0] in (MULTIPART, URLENCODED) and request.body
            root["form"] = read_form(request.body, request.headers, self.limits) if is_form else []
            if fields := [*root["query"], *root["form"]]:
                name_fields(tree, fields, None)
                # The sender chooses the names too, so a call is refused if they may not go as they are.
                root["names"] = "\n".join(field["name"] for field in fields)
                _place(tree, root, "names", Part("text", root["names"]), fixed=True)
            if not is_form and (body := plain_body(request.body, request.headers, self.limits)):
                if _is_json(stated):
                    root["json"] = self.json_body(body, {"content-type": stated})
                    tree.record(root, "json", None)
                else:
                    root["bytes"] = body
                    _place(tree, root, "bytes", Part("raw", body, stated or None))
            return tree.message(
                size=len(request.body),
                operation="request",
                streams=True,  # any reply may turn out to be one
                tool=route.listed,
                arguments=_arguments(route, root, fields),
                **said_of_the_call(request.headers),
            )

    def write_request(self, cleared: Cleared) -> HttpRequest:
        tree = tree_of(cleared)
        root, (route, stated, accept) = tree.root, tree.meta
        if root["form"]:
            stated, body = write_form(root["form"], multipart=stated.startswith(MULTIPART))
        else:
            body = _body(root)
        headers = {"content-type": body and stated, "accept": accept, "cache-control": cleared.no_store and "no-store"}
        target = route.path(root["path"]) + (f"?{write_query(root['query'])}" if root["query"] else "")
        return HttpRequest(route.method, target, {name: str(text) for name, text in headers.items() if text}, body)

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        if reply.status < 200 or 300 <= reply.status < 400:
            raise BadUpstream("reply.malformed", f"the service answered {reply.status}, and a redirect is not followed")
        root: Json = {"headers": {name: text for name, text in reply.headers.items() if name.startswith(_PASSED_BACK)}}
        with faults_of_service():
            tree = Tree(root, self.limits, (reply.status, stated := _media_type(reply.headers)), request.tool)
            tree.enter(root["headers"])
            if root["headers"].get("retry-after", "").isdecimal():
                tree.keep(root["headers"], "retry-after")
            body = plain_body(reply.body, reply.headers, self.limits)
            if _is_json(stated) and (value := _json_in(body, self.limits)) is not None:
                root["json"] = value
                tree.data(root, "json")
            elif body:
                root["bytes"] = body
                _place(tree, root, "bytes", Part("raw", body, stated or None))
            return tree.message(size=len(reply.body), operation="request")

    def write_reply(self, cleared: Cleared) -> HttpReply:
        tree = tree_of(cleared)
        status, stated = tree.meta
        headers = {name: text for name, text in tree.root["headers"].items() if text.isascii() and text.isprintable()}
        return HttpReply(status, headers | ({"content-type": stated} if stated else {}), _body(tree.root))

    def read_events(self, request: Message) -> "_Events":
        return _Events(self.limits, request.tool)

    def write_event(self, cleared: Cleared) -> bytes:
        root = tree_of(cleared).root
        data = root["data"] if type(root["data"]) is str else orjson.dumps(root["data"]).decode()
        lines = [f"event: {root['event']}"] if root["event"] != "message" else []
        return "\n".join((*lines, *(f"data: {line}" for line in re.split(r"\r\n?|\n", data)), "\n")).encode()

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        return HttpReply(error.status, {"content-type": _JSON}, _error(error))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        return b"event: error\ndata: %s\n\n" % _error(error)


class _Events(EventStream):
    """An event's data is an object or a list, or else the next piece of one text for each name of event."""

    def __init__(self, limits: Limits, tool: str | None) -> None:
        self._limits, self._tool = limits, tool
        self._begun: set[tuple[str, bool]] = set()

    def feed(self, event: Event) -> Sequence[Message]:
        with faults_of_service():
            value = _json_in(event.data, self._limits) if event.data.lstrip()[:1] in (b"{", b"[") else None
            root = {"event": event.name, "data": event.data.decode(errors="replace") if value is None else value}
            tree, run = Tree(root, self._limits, tool=self._tool), (event.name, value is None)
            tree.keep(root, "event")
            chunk = Chunk(run, "first" if run not in self._begun else "append" if value is None else "beside")
            self._begun.add(run)
            if len(self._begun) > self._limits.parts:
                raise PastLimit(f"a stream may have {self._limits.parts} names of events")
            (tree.text if value is None else tree.data)(root, "data", chunk=chunk)
            return [tree.message(size=len(event.data), operation="request", final=False)]

    def end(self) -> Sequence[Message]:
        return ()


def _place(tree: Tree, node: Json, key: str | int, part: Part, **item: Any) -> None:
    """Content for which no notice can stand in."""
    tree.place(node, key, part, lambda new: node.__setitem__(key, new.content), None, **item)


def _arguments(route: Route, root: Json, fields: list[Field]) -> dict[str, Json]:
    """A name that comes twice has all its values, since nobody knows which of them the service reads."""
    body = root.get("json")
    pairs = [
        *zip(route.variables, root["path"], strict=True),
        *((field["name"], field["value"]) for field in fields if type(field["value"]) is str),
        *(body.items() if type(body) is dict else [("body", body)] if "json" in root else ()),
    ]
    values: dict[str, list[Json]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


def _media_type(headers: Headers) -> str:
    """Return the type with its charset and no other parameter."""
    stated, charset = content_type(headers)
    stated += f"; charset={charset}" if charset else ""
    if stated and not _MEDIA_TYPE.fullmatch(stated):
        raise WrongType("expected a media type, with at most one charset", "Content-Type")
    return stated


def _is_json(stated: str) -> bool:
    return (media_type := stated.partition(";")[0]) == _JSON or media_type.endswith("+json")


def _json_in(data: bytes, limits: Limits) -> Json:
    try:
        return parse_json(data, limits)
    except PastLimit:
        raise
    except Fault:
        return None


def _body(root: Json) -> bytes:
    return orjson.dumps(root["json"]) if "json" in root else root.get("bytes", b"")


def _error(error: Refused) -> bytes:
    return orjson.dumps({"error": {"message": refusal_text(error), "code": error.rule}})
