"""The short way through a node for an A2A stream's later chunks: from an agent's event, or from another node's frame.

Each shortcut learns from an event that has passed the stages. When it gives None, the chunk takes them too.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from partseal.content.wrapped import is_recording
from partseal.core.continuing import MAX_CONTINUED, FrameContinuation, PlainContinuation, continuation_of
from partseal.core.derivation import Derivation
from partseal.core.labeller import Labeller
from partseal.core.stages import Cleared
from partseal.crypto.live import Frame
from partseal.crypto.packet import Packet
from partseal.model.errors import Denied
from partseal.node import driver, metrics
from partseal.node.answering import Answering, Passed
from partseal.node.call import Call
from partseal.node.requests import Request
from partseal.protocols.a2a.templates import Template, template_of
from partseal.protocols.events import Event

_T = TypeVar("_T")

_MAX_KEPT = 8192  # bytes of a packet's skeleton and asides
_MAX_ENTRIES = 8


class Recent(Generic[_T]):
    """The packets that a frame may continue: those last sent or continued. Every node of a stream keeps the same."""

    def __init__(self) -> None:
        self._packets: OrderedDict[int, _T | None] = OrderedDict()
        self.get, self.touch = self._packets.get, self._packets.move_to_end

    def add(self, packet: Packet, kept: _T | None) -> None:
        asides = sum(each.body_size for place, group in packet.envelopes.items() if place for each in group)
        is_small = len(packet.manifest.entries) <= _MAX_ENTRIES and len(packet.skeleton) + asides <= _MAX_KEPT
        self._packets[packet.manifest.sequence] = kept if is_small else None
        if len(self._packets) > MAX_CONTINUED:
            self._packets.popitem(last=False)


class _Way(NamedTuple):
    continuation: PlainContinuation
    written: Template | None  # for a plain peer
    packet: int  # for a node: the sequence number of the packet to continue


class EventShortcut:
    """At the agent's edge. `ways` is empty until there is one."""

    def __init__(self, call: Call, request: Request, answering: Answering, labeller: Labeller) -> None:
        self._call, self._request, self._answering, self._labeller = call, request, answering, labeller
        self._recent: Recent[bool] = Recent()
        self._seen: set[int] = set()
        self.ways: dict[Template, _Way] = {}

    def take(self, event: Event, derivation: Derivation) -> bytes | None:
        """Return what goes to the caller for this event."""
        for template, (continuation, written, packet) in self.ways.items() if event.name == "message" else ():
            if (content := template.read(event.data)) is None:
                continue
            call, answering = self._call, self._answering
            if written is None and not self._recent.get(packet):
                return None
            history, place = self._request.tasks.history, (packet, answering.sequence)
            if (cleared := continuation.clear(call.snapshot, call.leg, derivation, history, content, place)) is None:
                return None
            metrics.count_part("readable")
            if written is not None:
                return written.write(cleared.parts[0][0])
            self._recent.touch(packet)
            answering.sequence += 1
            return _frame_in(cleared)
        return None

    async def learn(self, event: Event | None, passed: Passed) -> None:
        """Take each message that has left. `event` is the one that it came in, unless it had to wait."""
        decided, cleared, data, packet = passed
        if packet is not None:
            self._recent.add(packet, True)
        items = decided.labelled.message.items
        if event is None or not items or items[0].chunk is None or items[0].chunk.join != "append":
            return
        if (template := template_of(event.data, items[0].part)) is None:
            return
        self.ways.pop(template, None)
        if hash(template) not in self._seen:
            # In some streams no two events are alike, and those should not pay for what they cannot use.
            self._seen = {hash(template), *(self._seen if len(self._seen) < 4 * MAX_CONTINUED else ())}
            return
        written = None if packet else _written(self._request, cleared, data)
        steps = continuation_of(self._labeller, decided, cleared, self._answering.ledger)
        if (packet or written) and (continuation := await driver.run(self._call, steps)):
            self.ways[template] = _Way(continuation, written, packet.manifest.sequence if packet else 0)
            if len(self.ways) > MAX_CONTINUED:
                del self.ways[next(iter(self.ways))]


@dataclass(slots=True)
class _Continued:
    packet: Packet  # without its part's body
    continuation: FrameContinuation | None = None
    written: Template | None = None


class FrameShortcut:
    """At a routing node, and at the caller's edge."""

    def __init__(self, call: Call, request: Request, answering: Answering) -> None:
        self._call, self._request, self._answering = call, request, answering
        self._recent: Recent[_Continued] = Recent()

    def keep(self, packet: Packet) -> None:
        """Take each verified packet that is no heartbeat."""
        first, *others = packet.envelopes.get(0, (None,))
        # Only a part that the stream's own sender has just made goes on in frames.
        if first is None or others or first.handovers or first.attachments or first.statement.receipt:
            return self._recent.add(packet, None)
        bare = packet.with_first(first.holding(None))
        return self._recent.add(packet, _Continued(bare) if first.statement.signer == packet.hops[0].node else None)

    def take(self, frame: Frame) -> bytes | None:
        """Return what goes to the caller for this frame."""
        if (continued := self._recent.get(frame.continues)) is None:
            raise Denied("reply.mismatch", "the frame continues no part that this node has")
        self._recent.touch(frame.continues)
        continuation, call = continued.continuation, self._call
        if continuation is None or (cleared := continuation.clear(call.snapshot, call.leg, frame)) is None:
            return None
        metrics.count_part("readable")
        return _frame_in(cleared) if continued.written is None else continued.written.write(cleared.parts[0][0])

    def as_packet(self, frame: Frame) -> Packet:
        """Return the packet that a frame continues, with the frame as its part's content, to take the stages."""
        continued = self._recent.get(frame.continues)
        assert continued is not None
        packet = continued.packet
        return packet.with_first(packet.envelopes[0][0].holding(frame))

    def learn(self, frame: Frame, passed: Passed) -> None:
        decided, cleared, data, _ = passed
        continued = self._recent.get(frame.continues)
        assert continued is not None
        continued.continuation = None
        if self._request.packet is None:
            continued.written = _written(self._request, cleared, data)
        if self._request.packet is not None or continued.written is not None:
            continued.continuation = FrameContinuation.of(decided, cleared, self._answering.ledger)


def _written(request: Request, cleared: Cleared, data: bytes) -> Template | None:
    if len(cleared.parts[0]) != 1:
        return None
    (part,) = cleared.parts[0]
    if request.table is not None and not (part.kind == "raw" and is_recording(part.media_type or "")):
        return None  # It may hold stand-ins, whose real values must be put back.
    return template_of(data, part)


def _frame_in(cleared: Cleared) -> bytes:
    frame = cleared.envelopes[0][0].frame
    assert frame is not None
    return frame.encoded
