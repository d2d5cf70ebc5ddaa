"""The routes of Anthropic's API that can be inspected, their headers, and its errors."""

import re

import orjson

from partseal.core.message import Message
from partseal.model.errors import Refused
from partseal.model.part import Json
from partseal.protocols import forms
from partseal.protocols.anthropic.messages import read_message, read_request
from partseal.protocols.anthropic.stream import Stream, sse
from partseal.protocols.faults import Fault
from partseal.protocols.messages import HttpReply, HttpRequest
from partseal.protocols.places import Places, an_object, children
from partseal.protocols.routed import Route, RoutedCodec, stores
from partseal.protocols.service import refusal_text

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS = {
    "anthropic-version": re.compile(r"\d{4}-\d\d-\d\d", re.ASCII),
    "anthropic-beta": re.compile(r"[\w.-]{1,64}( *, *[\w.-]{1,64}){0,63}", re.ASCII),
    "anthropic-workspace-id": re.compile(r"[\w-]{1,128}", re.ASCII),
    "anthropic-user-profile-id": re.compile(r"[\w-]{1,128}", re.ASCII),
}
_BETA = ("beta",)
_PAGES = (*_BETA, "limit", "page", "before_id", "after_id", "scope_id")
_FILE = r"(?P<files>/v1/files/)(?P<stored>[\w-]{1,128})"


def _describes(at: Places, root: Json) -> None:
    """A file or a model, or a list of them. A file's name is an aside."""
    body = an_object(root)
    at.words(body, "first_id", "last_id")
    for each in (body, *children(body, "data")):
        at.words(each, "id", "type", "created_at", "expires_at", "mime_type", "size_bytes", "input_tokens")


def _uploaded(at: Places, root: Json) -> None:
    _describes(at, root)
    at.stored(root, "id")


class Codec(RoutedCodec):
    name = "anthropic"
    table = (
        Route("POST", "(?P<path>/v1/messages)", "messages.create", read_message, read_request, _BETA),
        Route("POST", "(?P<path>/v1/messages/count_tokens)", "messages.count_tokens", _describes, read_request, _BETA),
        Route("POST", "(?P<path>/v1/files)", "files.upload", _uploaded, query=_BETA),
        Route("GET", "(?P<path>/v1/files)", "files.list", _describes, query=_PAGES),
        Route("GET", _FILE, "files.get", _describes, query=_BETA),
        Route("GET", _FILE + "(?P<content>/content)", "files.download", None, query=_BETA),
        Route("DELETE", _FILE, "files.delete", _describes, query=_BETA),
        Route("GET", "(?P<path>/v1/models)", "models.list", _describes, query=_PAGES),
        Route("GET", r"(?P<path>/v1/models/)(?P<model>\w[\w.:@-]*)", "models.get", _describes, query=_BETA),
    )
    operations = frozenset(route.operation for route in table)
    reply_headers = ("retry-after", "x-should-retry", "request-id", "anthropic-ratelimit-", "anthropic-priority-")

    def read_head(self, at: Places, request: HttpRequest) -> None:
        reading = at.reading
        for name, pattern in _HEADERS.items():
            if value := request.headers.get(name):
                if not pattern.fullmatch(value):
                    raise Fault("this is not a value that the API takes", name)
                reading.headers[name] = value
                if name != "anthropic-version":
                    at.tree.ids(*value.replace(",", " ").split())
        if reading.fields["operation"] == "files.upload":
            fields = at.tree.root = forms.read_form(request.body, request.headers, self.limits)
            forms.name_fields(at.tree, fields, None, ("expires_in_seconds",))
            stores(at, "a file")

            def encode() -> bytes:
                reading.headers["content-type"], body = forms.write_form(fields)
                return body

            reading.encode = encode

    def read_events(self, request: Message) -> Stream:
        return Stream(request, self.limits)

    def error(self, status: int, text: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": text}}

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        headers = {"content-type": "application/json"}
        if error.agent_ran or error.status not in (408, 429, 502, 503):
            headers["x-should-retry"] = "false"
        return HttpReply(error.status, headers, orjson.dumps(self.error(error.status, refusal_text(error))))

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        return sse(self.error(error.status, refusal_text(error)))
