"""What the codecs for models and tools have in common."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import unquote

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import Malformed, NotFound, Refused
from partseal.model.formula import fold
from partseal.model.part import Json
from partseal.protocols.codec import EventStream
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault, WrongType
from partseal.protocols.messages import Headers, HttpReply, HttpRequest, Limits, content_type, plain_body
from partseal.protocols.sockets import Session
from partseal.protocols.tree import MAX_ID, Tree
from partseal.protocols.values import parse_json


class ServiceCodec(ABC):
    """A dialect is a module `protocols.NAME.codec` with a subclass named `Codec`. See `protocols.codec.Codec`."""

    name: str
    operations: Container[str]  # they label metrics, so they are the codec's own words
    reply_headers: tuple[str, ...] = ()  # the beginnings of the names of those that go back
    begin_sessions: Container[str] = ()  # the operations in which a caller may choose a new session's id
    upstream = ""  # the server's own URL, which its node sets

    def __init__(self, limits: Limits, routes: tuple[str, ...] = ()) -> None:
        self.limits, self.routes = limits, routes

    @abstractmethod
    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message: ...

    @abstractmethod
    def read_reply(self, request: Message, reply: HttpReply) -> Message: ...

    @abstractmethod
    def read_events(self, request: Message) -> EventStream: ...

    @abstractmethod
    def write_request(self, cleared: Cleared) -> HttpRequest:
        """With `cleared.no_store`, ask in the API's own terms that nothing be kept."""

    @abstractmethod
    def write_reply(self, cleared: Cleared) -> HttpReply: ...

    @abstractmethod
    def write_event(self, cleared: Cleared) -> bytes: ...

    @abstractmethod
    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply: ...

    @abstractmethod
    def refusal_event(self, error: Refused, request: Message) -> bytes: ...

    def open_socket(self, request: HttpRequest) -> Session:
        """Read a WebSocket's handshake. Raises Fault or NotFound."""
        raise NotFound("route.unknown", f"the {self.name} dialect has no WebSocket that can be inspected")

    def for_model(self, request: Message, model: str | None) -> Message:
        """Return the request as it goes to a service that stands in for the one that was called."""
        root = request.skeleton.root
        if model is not None and type(root) is dict and "model" in root:
            root["model"] = model
        return request

    def present(self, reply: Message, url: str) -> None:  # noqa: B027
        """Point whatever names the service's address at `url`, where the caller reaches it through this node."""

    def json_body(self, body: bytes, headers: Headers) -> Json:
        """Return a body that must be JSON in UTF-8, or None for an empty one. Raise Fault otherwise."""
        if not (body := plain_body(body, headers, self.limits)):
            return None
        stated, charset = content_type(headers)
        if not (stated in ("", "application/json") or stated.endswith("+json")) or charset not in ("", "utf-8", "utf8"):
            raise WrongType("expected application/json in UTF-8", "Content-Type")
        return parse_json(body, self.limits)


def said_of_the_call(headers: Headers, metadata: Json = None) -> dict[str, str | None]:
    """Return a message's `purpose` and `subject`, from `metadata` as in A2A, or else from partseal's own headers."""
    stated: Mapping[str, Json] = metadata if type(metadata) is dict else {}
    purpose = stated.get("purpose_of_use", unquote(headers.get("partseal-purpose", "")))
    patient = stated.get("patient_id", unquote(headers.get("partseal-patient", "")))
    if type(patient) is int and patient.bit_length() < 64:
        patient = str(patient)
    if not all(type(each) is str and len(each) <= MAX_ID for each in (purpose, patient)):
        raise Malformed("metadata.malformed", f"a purpose or a patient's id is a string of at most {MAX_ID} characters")
    return {"purpose": fold(purpose.strip()) or None, "subject": patient or None}


def refusal_text(error: Refused) -> str:
    return f"partseal refused this call: {error}" + (f" [audit id {error.audit_id}]" if error.audit_id else "")


def tree_of(cleared: Cleared) -> Tree:
    """Return the message's tree, filled with what was cleared."""
    tree: Tree = cleared.message.skeleton
    tree.fill(cleared)
    return tree


@contextmanager
def faults_of_caller() -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise fault.of_caller() from None


@contextmanager
def faults_of_service() -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise fault.of_agent() from None
