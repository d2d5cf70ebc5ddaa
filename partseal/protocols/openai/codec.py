"""The `openai` dialect."""

import orjson

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import BadUpstream, Refused
from partseal.model.part import Json, Part
from partseal.protocols.codec import EventStream
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.forms import MULTIPART, read_form
from partseal.protocols.messages import HttpReply, HttpRequest, content_type, plain_body
from partseal.protocols.openai import endpoints, realtime, requests, streams
from partseal.protocols.openai.shapes import Reading, shape
from partseal.protocols.service import ServiceCodec, faults_of_caller, faults_of_service, refusal_text, tree_of
from partseal.protocols.tree import Tree

_JSON = "application/json"
_HEADERS = ("retry-after", "x-should-retry", "x-request-id", "apim-request-id", "x-ratelimit-", "openai-processing-ms")
_ERROR = shape(error=lambda reading, node, key: reading.tree.enter(node[key]) if type(node[key]) is dict else None)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Codec(ServiceCodec):
    name = "openai"
    operations = endpoints.OPERATIONS
    reply_headers = _HEADERS

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        route = endpoints.route(request.method, request.target.partition("?")[0])
        is_form = route.endpoint.operation in endpoints.TAKE_FORMS and content_type(request.headers)[0] == MULTIPART
        with faults_of_caller():
            if is_form:
                body = read_form(request.body, request.headers, self.limits)
            else:
                body = self.json_body(request.body, request.headers)
            return requests.read_request(request, route, body, is_form, self.limits, seen)

    def open_socket(self, request: HttpRequest) -> realtime.Realtime:
        return realtime.Realtime(request, self.limits)

    def write_request(self, cleared: Cleared) -> HttpRequest:
        return requests.write_request(tree_of(cleared), no_store=cleared.no_store)

    def for_model(self, request: Message, model: str | None) -> Message:
        root = request.skeleton.root
        if model is not None:
            root["deployment"] = root["deployment"] and model
            if type(root["body"]) is dict and "model" in root["body"]:
                root["body"]["model"] = model
            for field in root["body"] if type(root["body"]) is list else ():
                if field["name"] == "model":
                    field["value"] = model
        return request

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        if reply.status < 200 or 300 <= reply.status < 400:
            raise BadUpstream("reply.malformed", f"the service answered {reply.status}, and a redirect is not followed")
        route: endpoints.Route = request.skeleton.meta.route
        headers = {name: value for name, value in reply.headers.items() if name.startswith(_HEADERS)}
        root: Json = {"headers": headers, "body": None}
        tree = Tree(root, self.limits)
        reading = Reading(tree, audio=_audio_format(request))
        tree.meta = reply.status, reading
        tree.keep(headers, *headers)
        with faults_of_service():
            if reply.status >= 400:
                root["body"] = self._error(reply)
                _ERROR(reading, root, "body")
            elif route.endpoint.reply is None or _is_plain_transcript(request, reply):
                _read_file(tree, plain_body(reply.body, reply.headers, self.limits), reply.headers.get("content-type"))
            else:
                root["body"] = self.json_body(reply.body, reply.headers)
                route.endpoint.reply(reading, root, "body")
            if request.operation == "images.edit" and "x-request-id" in headers:
                # A stored edit is known by its request's id.
                reading.defines.append(headers["x-request-id"])
            added_to = requests.added_to(request)
            defines = [*reading.defines, *added_to] if added_to is not None and reply.status < 400 else []
            return tree.message(size=len(reply.body), operation=request.operation, defines=defines)

    def write_reply(self, cleared: Cleared) -> HttpReply:
        tree = tree_of(cleared)
        root, (status, reading) = tree.root, tree.meta
        _finish(reading, cleared)
        if type(body := root["body"]) is Part:
            stated = body.media_type or "application/octet-stream"
            return HttpReply(status, root["headers"] | {"content-type": stated}, body.content)
        return HttpReply(status, root["headers"] | {"content-type": _JSON}, orjson.dumps(body))

    def read_events(self, request: Message) -> EventStream:
        kind = streams.ChatStream if request.operation in ("chat", "completions") else streams.TypedStream
        return kind(self.limits, _audio_format(request), requests.added_to(request))

    def write_event(self, cleared: Cleared) -> bytes:
        tree = tree_of(cleared)
        reading, name = tree.meta
        if reading is None:
            return b"data: %s\n\n" % streams.DONE
        _finish(reading, cleared)
        return (b"event: %s\n" % name.encode() if name else b"") + b"data: %s\n\n" % orjson.dumps(tree.root)

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        headers = {"content-type": _JSON}
        # The SDK would repeat a 408, 409, 429 or 5xx. That helps only if the cause can pass and the model has not run.
        if error.agent_ran or error.status not in (408, 429, 502, 503):
            headers["x-should-retry"] = "false"
        return HttpReply(error.status, headers, orjson.dumps({"error": _error_of(error)}))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        said = _error_of(error)
        if request.operation in ("chat", "completions"):
            return b"data: %s\n\n" % orjson.dumps({"error": said})
        # The SDK raises for the field `error`, and other clients read the fields beside it.
        return b"event: error\ndata: %s\n\n" % orjson.dumps({**said, "type": "error", "error": said})

    def _error(self, reply: HttpReply) -> Json:
        """A proxy before the provider may answer with a page, and its status must reach the SDK all the same."""
        body = plain_body(reply.body, reply.headers, self.limits)
        try:
            if type(said := self.json_body(body, {})) is dict:
                return said
        except Fault:
            pass
        return {"error": {"message": body.decode(errors="replace")}}


def _read_file(tree: Tree, content: bytes, media_type: str | None) -> None:
    def write(part: Part) -> None:
        tree.root["body"] = part

    write(part := Part("raw", content, media_type))
    tree.place(tree.root, "body", part, write, None)


def _is_plain_transcript(request: Message, reply: HttpReply) -> bool:
    return request.operation in ("transcriptions", "translations") and content_type(reply.headers)[0] != _JSON


def _audio_format(request: Message) -> Json:
    if type(body := request.skeleton.root["body"]) is not dict:
        return None
    if request.operation == "speech":
        return body.get("response_format", "mp3")
    return body["audio"].get("format") if type(body.get("audio")) is dict else None


def _finish(reading: Reading, cleared: Cleared) -> None:
    if reading.afterwards:
        pairs = zip(cleared.message.items, cleared.sent, strict=True)
        changed = any(item.role == "content" and item.part != sent.delivered for item, sent in pairs)
        for step in reading.afterwards:
            step(changed)


def _error_of(error: Refused) -> dict[str, Json]:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"message": refusal_text(error), "type": kind, "param": None, "code": error.rule}
