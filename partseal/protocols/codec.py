"""What a node asks of a protocol. A codec reads bytes into a `Message`, and writes only what has been `Cleared`."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Protocol

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import Refused
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest


class EventStream(ABC):
    """Reads one reply's events. It may gather several into one message, as for a tool call that comes in pieces."""

    resumable = False  # it is given the events' ids too
    opens_at_once = False  # the caller gets the reply's headers without waiting for a first event
    joins_deltas = False  # its `feed_all` joins those that came together, so that they are judged as one
    is_sessions_own = False  # it answers no call, so what it says may come from any tool that its session has called
    tools_called: Sequence[str] = ()  # in that session so far. The node keeps this current

    @abstractmethod
    def feed(self, event: Event) -> Sequence[Message]: ...

    @abstractmethod
    def end(self) -> Sequence[Message]: ...

    def feed_all(self, events: Sequence[Event]) -> Sequence[Message]:
        return [message for event in events for message in self.feed(event)]

    def batches(self, events: list[Event]) -> list[list[Event]]:
        """Return the events of one read, grouped for `feed_all`."""
        return [events] if events and self.joins_deltas else [[event] for event in events]


class Codec(Protocol):
    """Whatever a codec cannot read in just one way, it refuses. No error quotes content."""

    name: str
    operations: Container[str]
    reply_headers: tuple[str, ...]  # the beginnings of the names of a provider's headers that go back with a stream

    def read_request(self, request: HttpRequest) -> Message: ...

    def read_reply(self, request: Message, reply: HttpReply) -> Message: ...

    def read_events(self, request: Message) -> EventStream: ...

    def write_request(self, cleared: Cleared) -> HttpRequest: ...

    def write_reply(self, cleared: Cleared) -> HttpReply: ...

    def write_event(self, cleared: Cleared) -> bytes: ...

    def refusal(self, error: Refused, request: Message | HttpRequest) -> HttpReply:
        """Return the refusal in the caller's own form, as far as the request could be read."""

    def refusal_event(self, error: Refused, request: Message) -> bytes:
        """Return the event that ends a stream which has already begun."""


class PacketCodec(Codec, Protocol):
    """A protocol that can cross nodes as packets. Services are plain recipients, and need none of this."""

    def skeleton(self, cleared: Cleared) -> bytes:
        """Return the message without any item, for the next node."""

    def restore_request(self, skeleton: bytes) -> Message:
        """Undo `skeleton`, checking as strictly as the first time. Each item holds an empty part."""

    def restore_reply(self, request: Message, skeleton: bytes) -> Message: ...
