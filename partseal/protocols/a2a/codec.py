"""A2A as the core sees it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import urandom

from partseal.content.sniffing import sniff
from partseal.core.message import Item, Message
from partseal.core.stages import Cleared
from partseal.model.errors import Malformed, Refused
from partseal.model.formula import fold
from partseal.model.part import Json, Part
from partseal.protocols.a2a import decoding, refusals
from partseal.protocols.a2a.document import Operation, Reply, Request
from partseal.protocols.a2a.items import Marks, Skeleton, cut, fill, restore
from partseal.protocols.a2a.routes import Routes
from partseal.protocols.a2a.runs import ended_before
from partseal.protocols.a2a.slots import Slot
from partseal.protocols.codec import EventStream
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, HttpReply, HttpRequest, Limits
from partseal.protocols.values import parse_json

_MAX_SHORT_TEXT = 256
_MOST_ASIDES = 1 << 17
_NOTHING = Part("text", "")


class A2A:
    name = "a2a"
    operations: Container[str] = frozenset(Operation)
    reply_headers: tuple[str, ...] = ()

    def __init__(self, limits: Limits = Limits(), routes: Routes = Routes()) -> None:  # noqa: B008
        self._limits, self._routes = limits, routes

    def read_request(self, request: HttpRequest) -> Message:
        document = decoding.decode_request(request, self._limits, self._routes, sniff)
        return _request(*cut(document, None))._replace(size=len(request.body))

    def read_reply(self, request: Message, reply: HttpReply) -> Message:
        document = decoding.decode_reply(request_of(request), reply, self._limits)
        return reply_message(document, request.skeleton, len(reply.body))

    def read_events(self, request: Message) -> "_Events":
        return _Events(request, self._limits)

    def read_notification(self, body: bytes, headers: Headers, stated: Marks) -> Message:
        """`stated` is kept from one of a webhook's notifications to the next."""
        document = decoding.decode_notification(body, headers, self._limits)
        return reply_message(document, None, len(body), streaming=True, stated=stated)

    def write_request(self, cleared: Cleared) -> HttpRequest:
        return filled_request(cleared).encode()

    def write_reply(self, cleared: Cleared) -> HttpReply:
        fill(cleared.message.skeleton, cleared.parts)
        return reply_of(cleared.message).encode()

    def write_event(self, cleared: Cleared) -> bytes:
        fill(cleared.message.skeleton, cleared.parts)
        return reply_of(cleared.message).encode_event()

    def skeleton(self, cleared: Cleared) -> bytes:
        skeleton: Skeleton = cleared.message.skeleton
        return skeleton.to_bytes()

    def restore_request(self, skeleton: bytes) -> Message:
        layout, _, bones = skeleton.partition(b"\n")
        document = decoding.restore_request(bones, self._limits, self._routes)
        try:
            return _request(*restore(document, parse_json(layout, self._limits), None, _MOST_ASIDES))
        except Fault as fault:
            raise fault.of_caller() from None

    def restore_reply(self, request: Message, skeleton: bytes) -> Message:
        layout, _, bones = skeleton.partition(b"\n")
        document = decoding.restore_reply(request_of(request), bones, self._limits)
        try:
            return _reply(*restore(document, parse_json(layout, self._limits), request.skeleton, _MOST_ASIDES))
        except Fault as fault:
            raise fault.of_agent() from None

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        return refusals.refusal(error, request_of(request) if isinstance(request, Message) else request)

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        return refusals.refusal_event(error, request_of(request))

    def job(self, request: Message | None, parameters: Mapping[str, Json] | None = None) -> Message:
        """Return a request, or a new one, with no aside. A job's `parameters` come from its permit, which is signed."""
        document = decoding.new_send(urandom(16).hex(), [_NOTHING], {}) if request is None else request_of(request)
        for node, key in document.scan.texts:
            del node[key]
        document.scan.texts, document.scan.unknown = [], []
        message = _request(*cut(document, None))
        if parameters is not None:
            document.params["message"]["metadata"] = {"transform": dict(parameters)}
        return message

    def job_answer(self, request: Message, outputs: int, *, as_task: bool) -> Message:
        """Return a reply with places for a job's outputs, and new ids, since the transformer's could hold its input."""
        document = decoding.new_answer(request_of(request), [_NOTHING] * outputs, self._limits, as_task=as_task)
        return reply_message(document, None)


@dataclass
class _Events(EventStream):
    request: Message
    limits: Limits

    def feed(self, event: Event) -> list[Message]:
        document = decoding.decode_event(request_of(self.request), event, self.limits)
        return [reply_message(document, self.request.skeleton, len(event.data), streaming=True)]

    def end(self) -> list[Message]:
        return []


def request_of(message: Message) -> Request:
    document = message.skeleton.document
    assert isinstance(document, Request)
    return document


def reply_of(message: Message) -> Reply:
    document = message.skeleton.document
    assert isinstance(document, Reply)
    return document


def filled_request(cleared: Cleared) -> Request:
    fill(cleared.message.skeleton, cleared.parts)
    return request_of(cleared.message)


def reply_message(
    document: Reply, request: Skeleton | None, size: int = 0, *, streaming: bool = False, stated: Marks | None = None
) -> Message:
    skeleton, items = cut(document, request, streaming=streaming, stated=stated)
    for position, slot in enumerate(skeleton.slots if streaming else ()):
        if slot.place == "artifact" and (chunk := items[position].chunk):
            items[position] = items[position]._replace(chunk=chunk._replace(tail=partial(_tail, document, slot)))
    return _reply(skeleton, items)._replace(size=size)


def _tail(like: Reply, slot: Slot, part: Part) -> Message:
    return _reply(*cut(decoding.chunk_event(like, slot, part), None))


def _request(skeleton: Skeleton, items: Sequence[Item]) -> Message:
    document = skeleton.document
    assert isinstance(document, Request)
    ids, purpose, patient = [*document.identifiers()], skeleton.purpose, document.metadata.get("patient_id")
    if purpose is not None:
        ids.append(_short_text("purpose_of_use", purpose))
    if isinstance(patient, int | float) and not isinstance(patient, bool):
        # An SDK turns an integer into a double on the way.
        patient = str(int(patient)) if patient == int(patient) else patient
    asked = Part("data", {"transform": document.metadata.get("transform")})
    jobs = (at for at, item in enumerate(items) if item.role == "aside" and item.part == asked)
    return Message(
        skeleton,
        items,
        ids,
        operation=str(document.operation),
        streams=document.streams,
        id=document.message_id,
        purpose=fold((purpose or "").strip()) or None,
        subject=None if patient is None else _short_text("patient_id", patient),
        job=None if asked.content["transform"] is None else next(jobs, None),
        task=document.task_id,
        uses=document.task_ids,
        session=document.context_id if document.message_id else None,
    )


def _reply(skeleton: Skeleton, items: Sequence[Item]) -> Message:
    document = skeleton.document
    assert isinstance(document, Reply)
    return Message(
        skeleton,
        items,
        [*document.identifiers()],
        creates=document.tasks,
        ends_runs=ended_before(document),
        final=document.final,
        complete=document.holds_task,
        listing=document.request is not None and document.request.operation is Operation.LIST_TASKS,
    )


def _short_text(key: str, value: Json) -> str:
    if not isinstance(value, str) or len(value) > _MAX_SHORT_TEXT:
        raise Malformed("metadata.malformed", f"{key} must be a string of at most {_MAX_SHORT_TEXT} characters")
    return value
