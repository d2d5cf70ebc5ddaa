"""The routes of the Gemini API that can be inspected, and its errors."""

from urllib.parse import quote

import orjson

from partseal.core.message import Message
from partseal.model.errors import Refused
from partseal.model.part import Json
from partseal.protocols.faults import Fault
from partseal.protocols.gemini import files, generation, live
from partseal.protocols.gemini.files import UPLOAD_URL, read_descriptions, read_made
from partseal.protocols.gemini.generation import read_embedding, read_generation, read_responses, read_vectors
from partseal.protocols.gemini.parts import Spelling
from partseal.protocols.messages import HttpReply, HttpRequest
from partseal.protocols.places import Places, Reading, child, children
from partseal.protocols.routed import Route, RoutedCodec
from partseal.protocols.service import refusal_text

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
}
_VERSION = "/v1(?:beta|alpha)?/"
_MODEL = rf"(?P<path>{_VERSION})(?P<model>(?:models|tunedModels)/\w[\w.@-]*)"
_FILE = rf"(?P<path>{_VERSION})(?P<stored>files/[\w-]{{1,128}})"
_CACHE = rf"(?P<path>{_VERSION})(?P<stored>cachedContents/[\w-]{{1,128}})"
_PAGES = ("pageSize", "pageToken", "page_size", "page_token")
_UPLOAD = ("upload_id", "upload_protocol", "type")


class Codec(RoutedCodec):
    name = "gemini"
    table = (
        *(
            Route("POST", f"{_MODEL}(?P<verb>:{verb})", verb, reply, body, ("alt",))
            for verb, reply, body in (
                ("generateContent", read_responses, read_generation),
                ("streamGenerateContent", read_responses, read_generation),
                ("countTokens", read_descriptions, generation.read_count),
                ("embedContent", read_vectors, read_embedding),
                ("batchEmbedContents", read_vectors, read_embedding),
            )
        ),
        Route("GET", _MODEL, "models.get", read_descriptions),
        Route("GET", f"(?P<path>{_VERSION}models)", "models.list", read_descriptions, query=_PAGES),
        Route("POST", f"(?P<path>/upload{_VERSION}files)", "files.upload", read_made, query=_UPLOAD),
        Route("GET", f"(?P<path>{_VERSION}files)", "files.list", read_descriptions, query=_PAGES),
        Route("GET", _FILE, "files.get", read_descriptions),
        Route("GET", f"{_FILE}(?P<verb>:download)", "files.download", None, query=("alt",)),
        Route("DELETE", _FILE, "files.delete", read_descriptions),
        Route("POST", f"(?P<path>{_VERSION}cachedContents)", "caches.create", read_made, generation.read_cache),
        Route("GET", f"(?P<path>{_VERSION}cachedContents)", "caches.list", read_descriptions, query=_PAGES),
        Route("GET", _CACHE, "caches.get", read_descriptions),
        Route("PATCH", _CACHE, "caches.update", read_descriptions, read_descriptions, ("updateMask", "update_mask")),
        Route("DELETE", _CACHE, "caches.delete", read_descriptions),
    )
    operations = frozenset(route.operation for route in table)
    reply_headers = ("retry-after", "x-goog-upload-status", "x-goog-request-id", "x-request-id", "x-ratelimit-")

    def read_head(self, at: Places, request: HttpRequest) -> None:
        fields, form = at.reading.fields, at.reading.query.get("alt", "json")
        if form not in ("json", "sse", "media"):
            raise Fault("expected json, sse or media", "alt")
        fields["streams"] = form == "sse"
        if fields["operation"] == "files.upload":
            files.read_upload(at, request)

    def open_socket(self, request: HttpRequest) -> live.Live:
        return live.Live(request, self.limits)

    def read_reply_head(self, at: Places, request: Message, reply: HttpReply) -> None:
        if files.is_start(request.skeleton.meta):
            files.lead_back(at, request.skeleton.meta, reply.headers)

    def present(self, reply: Message, url: str) -> None:
        if UPLOAD_URL in (headers := reply.skeleton.meta.headers):
            headers[UPLOAD_URL] = url + headers[UPLOAD_URL]

    def read_events(self, request: Message) -> generation.Stream:
        return generation.Stream(self.limits)

    def for_model(self, request: Message, model: str | None) -> Message:
        if model is None:
            return request
        name = model if "/" in model else f"models/{model}"
        reading: Reading = request.skeleton.meta
        if "model" in reading.path:
            reading.path["model"] = quote(name, safe="/@")
        if type(root := request.skeleton.root) is dict:
            inner = (
                [child(root, Spelling(root)["generateContentRequest"])] if request.operation == "countTokens" else []
            )
            for each in (root, *inner, *(children(root, "requests") if "Embed" in request.operation else ())):
                if type(each.get("model")) is str:
                    each["model"] = name
        return request

    def error(self, status: int, text: str) -> Json:
        name = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": text, "status": name}}

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        # Without an upload's status, the SDK sends the file again whatever the error.
        headers = {"content-type": "application/json", "x-goog-upload-status": "final"}
        return HttpReply(error.status, headers, orjson.dumps(self.error(error.status, refusal_text(error))))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        return generation.sse(self.error(error.status, refusal_text(error)))
