"""Server-sent events, as the HTML standard defines them, from pieces of any size."""

from codecs import BOM_UTF8
from typing import NamedTuple

from partseal.model.errors import BadUpstream
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Inflater, Limits, too_large


class Event(NamedTuple):
    data: bytes
    name: str = "message"
    id: str | None = None
    retry: int | None = None  # milliseconds

    def __repr__(self) -> str:
        return f"<event of {len(self.data)} bytes>"


class EventReader:
    """Gives each event as soon as it is whole, and holds at most one. Comments are not passed on.

    Only if `resumable` does an event have its `id` and `retry`, and one that has nothing else is then given too.
    """

    def __init__(self, limits: Limits, content_encoding: str | None = None, *, resumable: bool = False) -> None:
        self._limits, self._resumable = limits, resumable
        self._id: str | None = None
        self._retry: int | None = None
        self._line = bytearray()
        self._data = bytearray()
        self._name = "message"
        self._first_line = True
        self._after_return = False
        try:
            self._inflater = Inflater(content_encoding or "", limits)
        except Fault as fault:
            raise fault.of_agent() from None

    def feed(self, chunk: bytes) -> list[Event]:
        try:
            return self._split(self._inflater.feed(chunk))
        except Fault as fault:
            raise fault.of_agent() from None

    def close(self) -> None:
        """Raise BadUpstream if the stream ended inside an event, which would otherwise be lost unnoticed."""
        try:
            self._inflater.close()
        except Fault as fault:
            raise fault.of_agent() from None
        if self._data.strip() or (self._line and not self._line.startswith(b":")):
            raise BadUpstream("reply.malformed", "the stream ended inside an event")

    def _split(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        # A carriage return ends a line at once, so a line feed that follows in the next piece ends nothing.
        after_return, self._after_return = self._after_return, chunk.endswith(b"\r")
        chunk = chunk.removeprefix(b"\n") if after_return else chunk
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        is_between_events = not (self._line or self._data or self._first_line or self._resumable)
        if is_between_events and self._name == "message" and len(chunk) <= self._limits.body:
            events, start = _bare_events(chunk)
        else:
            events, start = [], 0
        if start == len(chunk):
            return events
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            if self._line:
                line = b"".join((self._line, line))
                self._line.clear()
            if event := self._take(line):
                events.append(event)
            start = end + 1
        self._line += chunk[start:]
        self._check_size(len(self._line))
        return events

    def _take(self, line: bytes) -> Event | None:
        self._check_size(len(line))
        if self._first_line:
            line, self._first_line = line.removeprefix(BOM_UTF8), False
        if not line:
            event = Event(bytes(memoryview(self._data)[:-1]), self._name)
            self._data, self._name = bytearray(), "message"
            if self._id is not None or self._retry is not None:
                event = Event(b"" if event.data.isspace() else event.data, event.name, self._id, self._retry)
                self._id = self._retry = None
                return event
            return event if event.data and not event.data.isspace() else None
        if line == b"data" or line.startswith(b"data:"):
            self._data += memoryview(line)[6 if line.startswith(b"data: ") else 5 :]
            self._data += b"\n"
        elif line == b"event" or line.startswith(b"event:"):
            self._name = line[6:70].removeprefix(b" ").decode(errors="replace") or "message"
        elif self._resumable and line.startswith(b"id:"):
            self._id = line[3:].removeprefix(b" ").decode(errors="replace")
        elif self._resumable and line.startswith(b"retry:") and (digits := line[6:16].strip()).isdigit():
            self._retry = int(digits)
        return None

    def _check_size(self, line: int) -> None:
        if len(self._data) + line > self._limits.body + len(b"data: "):
            raise too_large(self._limits)


def _bare_events(chunk: bytes) -> tuple[list[Event], int]:
    """Return the events at the start that are one line of JSON each, as most are, and where they end."""
    events, start = [], 0
    while chunk.startswith(b"data: {", start) and chunk.startswith(b"\n\n", end := chunk.find(b"\n", start)):
        events.append(Event(chunk[start + 6 : end]))
        start = end + 2
    return events, start
