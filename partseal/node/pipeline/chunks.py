"""An artifact may come in chunks. Later chunks keep the label of the first, and filters see across their joins."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from partseal.content.rules import ContentRules, StreamFilter
from partseal.content.sniffing import is_textual, sniff
from partseal.model.errors import TooLarge
from partseal.model.part import Part
from partseal.node.pipeline.held import Held
from partseal.protocols.a2a.codec import chunk_event
from partseal.protocols.a2a.document import Reply, Slot

MAX_OPEN = 1024

_Key = tuple[str | None, str | None]
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True, eq=False)
class _Run:
    """Chunks that belong together."""

    key: _Key
    slot: Slot
    last: Held
    first: Part
    fresh: list[tuple[Slot, Held]] = field(default_factory=list)  # those in the document at hand
    signed: bool = False  # the last one came in its own envelope, so nothing continues it
    reply: Reply | None = None
    stream: StreamFilter | None = None
    names: tuple[str, ...] = ()
    decoder: codecs.IncrementalDecoder | None = None


class Artifacts:
    """The artifacts of one reply, or of one stream of events. `whole` says that none was begun unseen."""

    def __init__(self, *, streaming: bool, whole: bool) -> None:
        self._streaming, self.whole = streaming, whole
        self._ended: dict[_Key, Held | None] = {}  # without content; an agent may yet append to them
        self._forgot = False
        self._open: dict[_Key, _Run] = {}
        self._touched: list[_Run] = []

    def missed_start(self, slot: Slot) -> bool:
        """Say whether a chunk may continue one that was not seen here, whose label is then unknown."""
        if not slot.append or (self.whole and not self._forgot):
            return False
        return _key(slot) not in self._open and _key(slot) not in self._ended

    def earlier(self, slot: Slot) -> Held | None:
        """Return the chunk that this part continues, if any."""
        run = self._open.get(_key(slot)) if self._open else None
        if run is None:
            return self._ended.get(_key(slot)) if slot.append else None
        if run.signed or not run.last.facts.stated:
            return None
        if run.fresh:
            # A stored task lists the chunks side by side, and no longer says which were appended.
            return run.last if slot.append or _continues(run.first, slot.part) else None
        return run.last if slot.append else None

    def add(self, slot: Slot, held: Held, continues: bool) -> None:
        key = _key(slot)
        run = self._open.get(key)
        if run is None or not continues or run.slot.part.kind != slot.part.kind:
            run = self._open[key] = _Run(key, slot, held, slot.part._replace(content=""))
            if self._streaming and len(self._open) > MAX_OPEN:
                raise TooLarge("stream.too-many-artifacts", f"a stream may have {MAX_OPEN} unfinished artifacts")
        if not run.fresh:
            self._touched.append(run)
        run.slot, run.last, run.signed = slot, held, held.envelope is not None
        run.fresh.append((slot, held))

    def filter(self, reply: Reply, content: ContentRules, shadow: bool) -> None:
        """Filter across the joins of the parts just added. An unfinished run holds back what could still match."""
        for run in self._touched:
            current = self._open.get(run.key) is run
            ends = not (self._streaming and current) or run.slot.last_chunk or reply.final
            if (run.stream or len(run.fresh) > 1 or not ends) and _is_filtered_text(run):
                _filter_run(run, content, ends, shadow)
            run.reply, run.fresh = reply, []
            if ends and current:
                self._end(run.key)
        self._touched = []

    def ended_by(self, event: Reply | None) -> Iterator[tuple[Reply, Held]]:
        """Yield an event for each held-back tail that has to go out before `event`, or at the stream's end."""
        firsts = {_key(slot): slot for slot in reversed(event.slots if event else ()) if slot.place == "artifact"}
        for key, run in self._open.items():
            following = firsts.get(key)
            if run.stream is None or run.reply is None:
                continue
            if following is None and not (event is None or event.final or event.is_error):
                continue
            if following is not None and (not following.append or following.part.kind == run.slot.part.kind):
                continue
            stream, before = run.stream, run.stream.redactions
            tail = _flush(run)
            if tail or (stream.blocked and not run.last.blocked):
                part = _with_text(Part(run.slot.part.kind, "", run.slot.part.media_type), tail)
                held = replace(run.last, index=0, part=part, given=part, envelope=None, digest=None, notice=None)
                held.blocked, held.redactions = stream.blocked, stream.redactions - before
                yield chunk_event(run.reply, run.slot, part), held

    def _end(self, key: _Key) -> None:
        run = self._open.pop(key)
        if self._streaming:
            last = run.last
            bare = Held(0, last.origin, last.purpose, last.label, last.facts, last.size)
            self._ended[key] = bare if last.facts.stated and not run.signed else None
            if len(self._ended) > MAX_OPEN:
                del self._ended[next(iter(self._ended))]
                self._forgot = True


def _key(slot: Slot) -> _Key:
    return slot.task_id, slot.holder_id


def _continues(first: Part, part: Part) -> bool:
    return (
        part.kind == first.kind
        and part.media_type in (None, first.media_type)
        and part.filename in (None, first.filename)
        and (part.metadata or {}).get("content_category") in (None, (first.metadata or {}).get("content_category"))
        and (part.kind != "raw" or {*sniff(part.content)} <= {"text/plain"})
    )


def _is_filtered_text(run: _Run) -> bool:
    kind = run.slot.part.kind
    textual = kind == "text" or (kind == "raw" and any(map(is_textual, run.last.types)))
    return textual and bool(run.last.label.filters) and all(held.part is not None for _, held in run.fresh)


def _filter_run(run: _Run, content: ContentRules, ends: bool, shadow: bool) -> None:
    carried = ""
    if run.stream is not None and run.names != run.last.label.filters:
        carried = _flush(run)
    began = run.stream is None and not carried
    if run.stream is None:
        run.stream, run.names = content.stream(run.last.label.filters, shadow=shadow), run.last.label.filters
    stream = run.stream
    inputs = [_text(run, slot.part, held) for slot, held in run.fresh]
    inputs[0] = carried + inputs[0]
    before = stream.redactions
    outputs = [stream.feed(text) for text in inputs]
    if ends:
        outputs[-1] += _flush(run)
    if began and not stream.blocked and not stream.redactions:
        if ends:
            return
        # Nothing was found, so no text need move from one part to the next.
        released, bounds = "".join(outputs), accumulate(map(len, inputs), initial=0)
        outputs = [released[start:end] for start, end in pairwise(bounds)]
    run.last.redactions += max(0, stream.redactions - before - sum(held.redactions for _, held in run.fresh))
    for (_, held), text in zip(run.fresh, outputs, strict=True):
        assert held.part is not None
        held.part = held.given = _with_text(held.part, text)
        held.digest, held.blocked = None, held.blocked or stream.blocked


def _text(run: _Run, part: Part, held: Held) -> str:
    """Return a chunk's text as it came, since a match in it may go on in the next."""
    if part.kind == "text":
        return str(part.content)
    if held.redactions and held.part is not None and not _is_utf8(part.content):
        # What was found in another charset would not be found again here.
        part = held.part
    # A chunk of bytes may end in the middle of a character.
    run.decoder = run.decoder or _Decoder("surrogateescape")
    return run.decoder.decode(part.content)


def _is_utf8(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _flush(run: _Run) -> str:
    assert run.stream is not None
    rest = run.stream.feed(run.decoder.decode(b"", final=True)) if run.decoder else ""
    rest += run.stream.flush()
    run.stream = run.decoder = None
    return rest


def _with_text(part: Part, text: str) -> Part:
    return part._replace(content=text if part.kind == "text" else text.encode("utf-8", "surrogateescape"))
