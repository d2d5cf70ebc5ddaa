"""One call through this node: who asked for what, and what is written down about it."""

from __future__ import annotations

import time
import types
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING

import structlog

from partseal.audit.entry import Entry
from partseal.model.errors import Denied, Refused, TooFast, Unauthenticated, Unavailable
from partseal.model.principal import Principal
from partseal.node import metrics
from partseal.node.exchange import LARGE
from partseal.node.pipeline.tasks import Memory

if TYPE_CHECKING:
    from partseal.crypto.packet import Packet
    from partseal.crypto.permits import Permit
    from partseal.node.exchange import Agent, Incoming
    from partseal.node.node import Node
    from partseal.node.pipeline.held import Held
    from partseal.node.pipeline.inflow import Bodies
    from partseal.node.pipeline.sealing import Company
    from partseal.protocols.a2a.document import Document, Request
    from partseal.protocols.messages import HttpRequest

log = structlog.get_logger("partseal")

_NOBODY = Principal("", known=False)


class Call:
    """The state of one request and its replies. It keeps the policy and keys that it began with, until `renew`."""

    # These are class-level defaults, so that a call pays only for what it sets.
    peer: Principal = _NOBODY  # the authenticated caller
    sender: Principal = _NOBODY
    recipient: Principal = _NOBODY
    proxies: tuple[Principal, ...] = ()  # between the caller and this node
    nodes: tuple[Principal, ...] = ()  # crossed so far, this one included unless it is the sender or recipient
    received: HttpRequest | None = None  # what a refusal goes by when the request could not be decoded
    request: Request | None = None
    prefix = ""  # the part of the path that named the recipient
    packet: Packet | None = None  # None when the caller is a plain peer
    bodies: Bodies | None = None  # the packet's bodies, when they stream through unread
    parts: Sequence[Held] = ()
    company: Company | None = None
    memory: Memory | None = None
    message_id: str | None = None
    task_id: str | None = None
    purpose: str | None = None
    patient_digest: str | None = None
    receipt: Packet | None = None
    sequence = 0
    loose = 0  # about how many bytes of the document at hand are metadata and data parts
    reserved = False  # it counts as an open stream, though it has not begun
    transformed = False  # this node has put a transformer's outputs in the place of a part
    permits: tuple[Permit, ...] = ()  # signed here, and not yet recorded
    unfit_ids = False  # a filter found something in one, and shadow mode let it pass
    may_have_arrived = False  # at the agent
    audit_id = ""  # of the latest decision

    # What is being judged at the moment, for the record.
    direction = "request"
    judged: Sequence[Held] = ()
    shadowed: tuple[str, ...] = ()

    def __init__(self, node: Node, incoming: Incoming, agent: Agent | None = None) -> None:
        self.agent = agent
        self.node = node
        self.incoming = incoming
        self.engine = node.policy.engine
        self.sealer = node.sealer
        self.now = time.time()

    @property
    def operation(self) -> str:
        return str(self.request.operation) if self.request else "unknown"

    @types.coroutine
    def in_step(self) -> Generator[None, None, None]:
        """Let the other calls under way catch up.

        A whole call's code is too much for a processor's caches. One step's code, run for several calls in a row,
        takes about two thirds of the time. A lone call does not wait.
        """
        if self.node.calls > 1:
            yield

    def principal(self, name: str) -> Principal:
        """Return who `name` is, or raise Denied if it has been revoked."""
        if self.sealer.keyring.roster.is_revoked(name):
            raise Denied("principal.revoked", "a principal on the path has been revoked")
        # A token's holder may be known by its token alone.
        return self.peer if name == self.peer.name else self.engine.policy.principal(name)

    def remember(self) -> Memory:
        if self.memory is None:
            self.memory = Memory(self)
        return self.memory

    def renew(self) -> None:
        """Take up the newest policy and revocations. A stream can outlive both, so each event does this."""
        before = self.engine.policy
        self.engine, self.sealer, self.now = self.node.policy.engine, self.node.sealer, time.time()
        if self.peer.name in before.principals and self.engine.policy is not before:
            self.peer = self.engine.policy.principal(self.peer.name)
        ends = (self.peer, self.sender, self.recipient)
        self.peer, self.sender, self.recipient = (self.principal(each.name) for each in ends)
        self.nodes = tuple(self.principal(each.name) for each in self.nodes)
        if self.incoming.certificate and self.node.is_revoked(self.incoming.certificate):
            raise Denied("principal.revoked", "the caller's certificate has been revoked")

    def renew_if_stale(self) -> None:
        """An agent may work for minutes, and its reply must not go by what was in force before."""
        if self.sealer is not self.node.sealer or self.engine is not self.node.policy.engine:
            self.renew()

    def reserve_stream(self) -> None:
        """Count a stream from before its agent answers, or any number could pass the limit together."""
        if self.request is not None and self.request.streams and not self.reserved:
            self.node.check_room()
            self.node.count_stream(+1)
            self.reserved = True

    def end_reservation(self) -> None:
        if self.reserved:
            self.node.count_stream(-1)
            self.reserved = False

    def weigh(self, document: Document, size: int) -> None:
        """Note how much JSON there is to filter in a document of `size` bytes, so that a lot goes to a thread."""
        if size >= LARGE:
            parts = [slot.part for slot in document.slots if slot.part.kind != "data"]
            size -= sum(len(part.content) * (4 if part.kind == "raw" else 3) // 3 for part in parts)
        self.loose = size

    def turn(self, direction: str) -> None:
        """Begin to judge a reply, an event or a notification."""
        self.direction, self.judged, self.shadowed = direction, (), ()

    async def record(self, next_node: str | None = None) -> str:
        """Make the decision durable, and return its audit id. Nothing may be forwarded or opened before this."""
        entry = self.entry("decision", self.shadowed, tuple(self.judged), next_node)
        for part in entry.parts:
            metrics.count_part(part.outcome)
        # Taken before the first wait, since the pieces of a split message are recorded side by side.
        permits, self.permits = self.permits, ()
        for permit in permits:
            job: dict[str, str | int] = {
                "transformer": permit.transformer,
                "operation": permit.operation,
                "expires": permit.expires,
            }
            await self.node.audit.record(self.entry("permit", detail={"permit": permit.id.hex(), **job}))
        self.audit_id = await self.node.audit.record(entry)
        return self.audit_id

    def note_delivery(self, audit_id: str, outcome: str, status: int = 0) -> None:
        self.node.audit.note(self.entry("delivery", detail={"of": audit_id, "outcome": outcome, "status": status}))

    async def refuse(self, error: Exception) -> Refused:
        """Record a refusal, and return what the caller is to be told. Any unforeseen error is a refusal too."""
        place = _place(error)
        _drop_tracebacks(error)
        if not isinstance(error, Refused):
            # Only the type and the place: an exception's text may quote content.
            log.error("call failed", error=type(error).__name__, at=place)
            error = Unavailable("node.failed", "this node could not judge the call")
        metrics.count_refusal(error.rule)
        if isinstance(error, Unauthenticated | TooFast) or self.peer is _NOBODY:
            self.node.audit.count_failure(error.rule, self.peer.name or None)
        elif error.audit_id is None:
            for held in self.judged:
                held.opened = False
            try:
                self.message_id, self.task_id, self.purpose = map(
                    self._fit_for_log, (self.message_id, self.task_id, self.purpose)
                )
                error.audit_id = await self.node.audit.record(
                    self.entry("decision", error.rules, tuple(self.judged), refused=True)
                )
            except Exception:
                return Unavailable("audit.unavailable", "this node cannot record, so it forwards nothing")
        return error

    def _fit_for_log(self, chosen: str | None) -> str | None:
        """A refused caller's ids and purpose may have passed no filter, or be the very reason for the refusal."""
        policy = self.engine.policy
        value, blocked, _ = policy.content.scrub(chosen or "", tuple(policy.declarations))
        return None if blocked or not chosen else str(value)

    def entry(
        self,
        event: str,
        rules: tuple[str, ...] = (),
        parts: tuple[Held, ...] = (),
        next_node: str | None = None,
        *,
        refused: bool = False,
        detail: Mapping[str, str | int | bool] | None = None,
    ) -> Entry:
        origin, recipient = self.sender.name or None, self.recipient.name or None
        if self.direction != "request":
            origin, recipient = recipient, origin
        message_id, task_id = self.message_id, self.task_id
        records = tuple([held.record() for held in parts])
        if self.unfit_ids:
            message_id, task_id = self._fit_for_log(message_id), self._fit_for_log(task_id)
            records = tuple(
                each._replace(first_message_id=self._fit_for_log(each.first_message_id)) for each in records
            )
        return Entry(
            event=event,
            decision="deny" if rules else "allow",
            message_id=message_id,
            task_id=task_id,
            direction=self.direction,
            operation=self.operation,
            origin=origin,
            peer=self.peer.name,
            recipient=recipient,
            next=next_node,
            purpose=self.purpose,
            rules=rules,
            policy=self.engine.policy.digest,
            parts=records,
            patient_digest=self.patient_digest,
            shadow=bool(rules) and not refused,
            detail=detail,
        )


def _drop_tracebacks(error: BaseException | None) -> None:
    """An error and the frames that it passed hold each other, and the plaintext too, until garbage is collected."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _place(error: BaseException) -> str:
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None:
        frame = frame.tb_next
    return "" if frame is None else f"{frame.tb_frame.f_globals.get('__name__')}:{frame.tb_lineno}"
