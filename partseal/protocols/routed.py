"""A codec for a model's API that is a table of routes, each with a reader for its request and one for its reply."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

import orjson

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import BadUpstream, Denied, NotFound
from partseal.model.part import Json, Part
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import AMBIGUOUS, Fault, PastLimit
from partseal.protocols.forms import read_query
from partseal.protocols.messages import HttpReply, HttpRequest, Limits, plain_body
from partseal.protocols.places import Places, Reading, unknown
from partseal.protocols.service import ServiceCodec, faults_of_caller, faults_of_service, said_of_the_call, tree_of
from partseal.protocols.tree import Tree

_PLAIN_PATH = re.compile(r"[A-Za-z_/:]{1,80}|(/v1[a-z0-9]{0,8})[A-Za-z_/:]{1,80}")
MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(; ?[\w-]{1,20}=[\w.-]{1,30}){0,3}", re.ASCII)
_HEADER = re.compile(r"[\w .,:+-]{1,128}", re.ASCII)
_NUMBER_OR_TIME = re.compile(r"\d{1,8}(\.\d{1,3})?|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")


class Route(NamedTuple):
    """`path` is a pattern whose named groups cover all of it. The group `stored` is the id of something kept."""

    method: str
    path: str
    operation: str
    reply: Callable[[Places, Json], object] | None  # None if it is a file
    body: Callable[[Places, Json, Seen | None], object] | None = None  # reads a JSON body
    query: Sequence[str] = ()


class RoutedCodec(ServiceCodec):
    table: Sequence[Route]

    @abstractmethod
    def read_head(self, at: Places, request: HttpRequest) -> None:
        """Name the headers that go on, and read a body that is not JSON."""

    @abstractmethod
    def error(self, status: int, text: str) -> Json: ...

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        path, _, query = request.target.partition("?")
        for route in self.table:
            if route.method == request.method and (found := re.fullmatch(route.path, path, re.ASCII)):
                break
        else:
            named = path if _PLAIN_PATH.fullmatch(path) else "this path"
            raise NotFound("route.unknown", f"the {self.name} dialect cannot inspect {request.method[:7]} {named}")
        at = begin(None, self.limits, is_reply=False)
        reading = at.reading
        reading.method, reading.path, reading.reply = route.method, found.groupdict(""), route.reply
        reading.fields = {"operation": route.operation, **said_of_the_call(request.headers)}
        with faults_of_caller():
            at.stored(reading.path, "stored")
            at.words(reading.path, "model")
            _read_query(at, query, route.query)
            self.read_head(at, request)
            if route.body is not None:
                reading.headers["content-type"] = "application/json"
                at.tree.root = self.json_body(request.body, request.headers) or {}
                route.body(at, at.tree.root, seen)
            return message_of(at, len(request.body))

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        if not (200 <= reply.status < 300 or 400 <= reply.status < 600):
            raise BadUpstream("reply.malformed", f"the service answered {reply.status}, and no redirect is followed")
        at, read = begin(None, self.limits, is_reply=True), request.skeleton.meta.reply
        at.reading.status, at.reading.fields = reply.status, {"operation": request.operation}
        headers = at.reading.headers = {"content-type": "application/json"}
        with faults_of_service():
            for name, value in reply.headers.items():
                if name.startswith(self.reply_headers) and _HEADER.fullmatch(value):
                    headers[name] = value
                    if not _NUMBER_OR_TIME.fullmatch(value):
                        at.words(headers, name)
            if reply.status >= 400:
                at.tree.root = self._failure(reply)
                read_error(at, at.tree.root)
            elif read is None:
                read_file(at, plain_body(reply.body, reply.headers, self.limits), reply.headers.get("content-type"))
            else:
                at.tree.root = self.json_body(reply.body, reply.headers)
                self.read_reply_head(at, request, reply)
                read(at, at.tree.root)
            return message_of(at, len(reply.body))

    def read_reply_head(self, at: Places, request: Message, reply: HttpReply) -> None:
        """Name more of a successful reply's headers."""

    def write_request(self, cleared: Cleared) -> HttpRequest:
        reading, body = _written(cleared)
        target = "".join(reading.path.values()) + (f"?{urlencode(reading.query)}" if reading.query else "")
        return HttpRequest(reading.method, target, reading.headers, body)

    def write_reply(self, cleared: Cleared) -> HttpReply:
        reading, body = _written(cleared)
        return HttpReply(reading.status, reading.headers, body)

    def write_event(self, cleared: Cleared) -> bytes:
        return _written(cleared)[1]

    def _failure(self, reply: HttpReply) -> Json:
        """A proxy's own error page is left out, so that its status and `Retry-After` still reach the caller."""
        try:
            if type(root := self.json_body(reply.body, reply.headers)) in (dict, list):
                return root
        except PastLimit:
            raise
        except Fault:
            pass
        return self.error(reply.status, "the service's error could not be inspected")


def begin(root: Json, limits: Limits, *, is_reply: bool) -> Places:
    reading = Reading(is_reply)
    return Places(Tree(root, limits, reading), reading)


def message_of(at: Places, size: int, **fields: object) -> Message:
    return at.tree.message(size=size, defines=at.reading.defines, **at.reading.fields, **fields)


def read_error(at: Places, root: Json) -> None:
    if type(root) is dict and type(error := root.get("error")) is dict:
        at.words(root, "type", "request_id")
        at.words(error, "type", "code", "status")


def read_file(at: Places, content: bytes, media_type: str | None) -> None:
    """A body that is one file. A notice in its place would be taken for the file, so a denial refuses it."""
    if media_type is not None and not MEDIA_TYPE.fullmatch(media_type):
        raise Fault("expected a media type", "Content-Type")
    file = {"content": content}

    def write(part: Part) -> None:
        file["content"] = part.content

    at.tree.place(file, "content", Part("raw", content, media_type), write, None)
    at.reading.headers["content-type"] = media_type or "application/octet-stream"
    at.words(at.reading.headers, "content-type")
    at.reading.encode = lambda: file["content"]


def stores(at: Places, what: str) -> None:
    """Refuse the request under `no-cache`, since its whole purpose is that the provider keep it."""

    def check(cleared: Cleared) -> None:
        if cleared.no_store:
            raise Denied("node.caches", f"this content is no-cache, so the service may not keep it as {what}")

    at.reading.finish.append(check)


def take_purpose(at: Places, metadata: dict[str, Json]) -> None:
    """These two are for partseal alone: a provider would refuse them, or learn who the patient is."""
    stated = {key: metadata.pop(key) for key in ("purpose_of_use", "patient_id") if key in metadata}
    at.reading.fields.update({key: value for key, value in said_of_the_call({}, stated).items() if value})


def _read_query(at: Places, query: str, known: Sequence[str]) -> None:
    passed = at.reading.query
    for field in read_query(query, at.tree.limits) if query else ():
        name = field["name"]
        if name in passed:
            raise Fault("a query parameter stands twice", rule=AMBIGUOUS)
        if name == "key":
            continue  # the caller's own credential
        if name not in known:
            raise unknown("query parameter", name)
        passed[name] = field["value"]
        (at.signed if name.startswith(("page", "upload_id")) else at.words)(passed, name)


def _written(cleared: Cleared) -> tuple[Reading, bytes]:
    tree = tree_of(cleared)
    reading: Reading = tree.meta
    for finish in reading.finish:
        finish(cleared)
    if reading.encode is not None:
        return reading, reading.encode()
    return reading, b"" if tree.root is None else orjson.dumps(tree.root)
