"""One call through this node: what it is judged by, how far it has come, and the record of its refusal."""

import math
import time
from collections.abc import Callable, Mapping

import structlog

from partseal.audit.entry import PartRecord
from partseal.core.snapshot import NOBODY, Leg, Snapshot
from partseal.core.stages import Cleared, Recorded
from partseal.model.errors import Cause, Denied, Refused, TooFast, Unauthenticated, Unavailable
from partseal.model.principal import Principal
from partseal.node import metrics
from partseal.node.exchange import Incoming
from partseal.node.memory import Holding
from partseal.node.node import Node
from partseal.node.watchers import watchers
from partseal.policy import turns

log = structlog.get_logger("partseal")


class Call:
    """It keeps the policy and keys that it began with, until `renew`."""

    __slots__ = (
        "checked",
        "engine",
        "expires",
        "holding",
        "holds_stream",
        "incoming",
        "judged",
        "leg",
        "node",
        "proxies",
        "received",
        "snapshot",
        "started",
        "trace",
    )

    def __init__(self, node: Node, incoming: Incoming) -> None:
        self.node, self.incoming = node, incoming
        self.proxies: tuple[Principal, ...] = ()  # between the caller and this node
        self.expires = math.inf  # when the caller's token or certificate does
        self.started, self.trace = time.perf_counter(), incoming.headers.get("traceparent")
        self.leg = Leg()
        self.judged: Callable[[], tuple[PartRecord, ...]] = tuple  # the parts to record if the call is refused now
        self.holding = Holding(node.memory)
        self.received = 0  # bytes of the request's body, as they came
        self.holds_stream = False
        self._look(NOBODY)

    def admit(self, peer: Principal, proxies: tuple[Principal, ...] = (), expires: float = math.inf) -> None:
        self.snapshot: Snapshot = self.snapshot._replace(peer=peer)
        self.proxies, self.expires = proxies, expires
        self.charge_to(peer)
        if self.incoming.admitted and peer.known:
            self.incoming.admitted(peer.name)

    def charge_to(self, principal: Principal) -> None:
        """Count the call in this principal's shares. Those whom the policy does not know have one between them."""
        self.holding.hand_to(name := principal.name if principal.known else "")
        turns.caller.set(name)

    def turn_back(self) -> None:
        """Go on to the reply."""
        self.leg, self.judged = self.leg.back(), tuple
        self.holding.is_reply = True

    def renew(self) -> None:
        """Take up the newest policy and revocations. An agent may work for minutes, and a stream may last for hours."""
        node, before = self.node, self.snapshot
        if node.policy.engine is self.engine and node.sealer is self.checked:
            self.snapshot = before._replace(now=time.time())
            return
        name = before.peer.name
        self._look(node.policy.engine.policy.principal(name) if name in before.policy.principals else before.peer)
        _, sender, recipient, *nodes = (
            self.snapshot.principal(each.name) for each in (before.peer, *self.leg[:2], *self.leg.nodes)
        )
        self.leg = self.leg._replace(sender=sender, recipient=recipient, nodes=tuple(nodes))
        if self.incoming.certificate and node.is_revoked(self.incoming.certificate):
            raise Denied("principal.revoked", "the caller's certificate has been revoked")

    async def catch_up(self) -> bool:
        """Look for new keys now, since a peer may have heard of one before this node. Say if there were any."""
        await self.node.catch_up()
        before = self.snapshot.sealer
        self.snapshot = self.snapshot._replace(sealer=self.node.sealer)
        return self.node.sealer is not before

    def hold_stream(self) -> None:
        """Count a stream from before its agent answers, or any number could pass the limit together."""
        if not self.holds_stream:
            self.node.open_stream(self.holding.owner)
            self.holds_stream = True

    def free_stream(self, unsent: int = 0) -> None:
        """The call is over: give back its stream, and its memory too unless a large reply has still to leave."""
        if self.holds_stream:
            self.node.close_stream(self.holding.owner)
            self.holds_stream = False
        self.holding.shrink(unsent)

    def note_delivery(self, audit_id: str, outcome: str, status: int = 0, rule: str | None = None) -> None:
        """A message that is known not to have gone on is noted as denied. One that `failed` may have arrived."""
        detail: Mapping[str, str | int] = {"of": audit_id, "outcome": outcome, "status": status}
        entry = self.leg.entry(self.snapshot, "delivery", detail={**detail, "rule": rule} if rule else detail)
        self.node.audit.note(entry if outcome in ("delivered", "failed") else entry._replace(decision="deny"))

    def note_stopped(self, allowed: Recorded | Cleared) -> None:
        """The entry that a stream's event only continues stands for earlier events too, and those did go on."""
        if not allowed.continues:
            self.note_delivery(allowed.audit_id, "stopped")

    async def refuse(self, error: Exception) -> Refused:
        """Record a refusal, and return what the caller is to be told. Any unforeseen error is a refusal too."""
        place = _place(error)
        _drop_tracebacks(error)
        if not isinstance(error, Refused):
            # Only the type and the place: an exception's text may quote content.
            log.error("call failed", error=type(error).__name__, at=place)
            error = Unavailable("node.failed", "this node could not judge the call")
        metrics.count_refusal(error.rule)
        peer = self.snapshot.peer
        if isinstance(error, Unauthenticated | TooFast) or peer is NOBODY:
            self.node.audit.count_failure(error.rule, peer.name or None)
        elif error.audit_id is None:
            try:
                why = {error.part: error.why or (Cause(error.rule, ""),)}
                parts = tuple(each._replace(opened=False, why=why.get(each.index, ())) for each in self.judged())
                entry = self.leg.entry(self.snapshot, "decision", parts, error.rules, refused=True)
                error.audit_id = await self.node.audit.record(entry)
            except Exception:
                error = Unavailable("audit.unavailable", "this node cannot record, so it forwards nothing")
        # Somebody else's task must look like one that the agent never had.
        error.agent_ran |= self.leg.direction == "reply" and error.rule != "task.not-found"
        self.emit_span(error)
        for watcher in watchers:
            watcher.refused(error, self.leg.sender.name, self.leg.recipient.name)
        return error

    def emit_span(self, refusal: Refused | None = None) -> None:
        """A caller that has not authenticated gets none, or anybody could flood the collector."""
        if self.node.spans and self.snapshot.peer is not NOBODY:
            self.node.spans.emit(self.leg, self.trace, time.perf_counter() - self.started, refusal)

    def _look(self, peer: Principal) -> None:
        node, config = self.node, self.node.config
        self.engine = node.policy.engine
        self.checked = node.sealer  # whose revocations this call has been held to. `catch_up` takes only the keys
        self.snapshot = Snapshot(
            *(node.name, self.engine.policy, node.sealer, time.time(), node.audit.digest, node.keys.check_fresh),
            *(config.limits.message_life, peer, config.shadow, node.detect_faces),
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
