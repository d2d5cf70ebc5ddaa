"""A run is content that comes in chunks. Filters and detectors see across its joins, and its label only rises."""

import codecs
from dataclasses import dataclass, field

from partseal.content import charsets
from partseal.content.sniffing import is_textual
from partseal.content.streaming import TextRun
from partseal.core.labelling import filtered
from partseal.core.message import Chunk
from partseal.core.snapshot import Snapshot
from partseal.core.stages import LabelledItem
from partseal.core.steps import Steps, label_for
from partseal.model.errors import Denied
from partseal.model.part import Part
from partseal.model.principal import Principal

INHERITING = ("token", "piece", "append")


@dataclass(slots=True, eq=False, repr=False)
class Run:
    labelled: LabelledItem  # the last chunk that took the stages, without its content
    chunk: Chunk
    kind: str
    media_type: str | None
    text: TextRun | None = None  # None if it is not text, or if the policy looks for nothing
    decoder: codecs.IncrementalDecoder | None = None
    encoding: str = "utf-8"
    detected: set[str] = field(default_factory=set)
    blocked: bool = False
    more_filters: tuple[str, ...] = ()  # besides those of each chunk's label
    continued: int = 0  # bytes that a `Continuation` has cleared since

    @property
    def last(self) -> LabelledItem:
        return self.labelled._replace(size=self.labelled.size + self.continued) if self.continued else self.labelled

    @classmethod
    def begin(cls, snapshot: Snapshot, item: LabelledItem, chunk: Chunk) -> "Run":
        assert item.part is not None
        kind, content, media_type, _, _ = item.part
        run = cls(item, chunk, kind, media_type, more_filters=snapshot.filters(()))
        if kind == "text" or (kind == "raw" and all(map(is_textual, item.facts.types))):
            run.text = snapshot.content.text_run()
        if run.text is not None and kind == "raw":
            run.encoding = charsets.read(content[:4], media_type).encoding
            # A chunk of bytes may end in the middle of a character.
            run.decoder = codecs.getincrementaldecoder(run.encoding)("surrogateescape")
        return run

    def add(self, item: LabelledItem, chunk: Chunk) -> tuple[int, int]:
        """Take the next chunk, and return where it lies in the run's text."""
        assert item.part is not None
        self.labelled, self.chunk, self.continued = LabelledItem(*item[:7], run=item.run), chunk, 0
        if self.text is None:
            return 0, 0
        start = self.text.length
        text = self.decoder.decode(item.part.content) if self.decoder else item.part.content
        self.text.feed(text, apart=chunk.join != "append")
        return start, self.text.length

    def settled(self, item: LabelledItem) -> int:
        """Return the place up to which the text need not wait for another chunk."""
        assert self.text is not None
        return self.text.settled(item.label.filters + self.more_filters)

    def end(self) -> None:
        if self.text is not None and not self.text.ended:
            self.text.feed(self.decoder.decode(b"", final=True) if self.decoder else "")
            self.text.ended = True

    def tail(self) -> LabelledItem:
        """Return an empty chunk, to carry the text that was held back."""
        part = Part("text", "") if self.kind == "text" else Part("raw", b"")
        return self.last._replace(position=0, part=part._replace(media_type=self.media_type))

    def release(
        self, snapshot: Snapshot, item: LabelledItem, chunk: Chunk, span: tuple[int, int], sender: Principal
    ) -> Steps[LabelledItem]:
        """Return the chunk with the text up to the end of `span`, labelled and filtered by all that it touches."""
        text, part = self.text, item.part
        assert text is not None and part is not None
        if chunk.join not in INHERITING:
            self.detected, self.blocked = set(), False
        self.detected |= text.detected(*span)
        changed = not self.detected.issubset(item.facts.detected)
        if changed:
            detected = tuple(sorted({*self.detected, *item.facts.detected}))
            facts = item.facts._replace(detected=detected, claims=(item.label,))
            item = item._replace(facts=facts, label=(yield from label_for(facts)))
        released, blocked, redactions = text.take(span[1], item.label.filters + self.more_filters)
        self.blocked |= blocked or item.blocked
        content = released.encode(self.encoding, "surrogateescape") if self.decoder else released
        if item.echo_of is not None and not changed and content == part.content:
            return item
        if changed or content != part.content:
            item = item._replace(origin=sender, homeward=False, echo_of=None)
        item = item._replace(blocked=self.blocked, redactions=item.redactions + redactions)
        if chunk.tail is None:
            # A chunk that stays where it is may be read by itself, so it is filtered by itself too.
            part = part._replace(content=content)
            return filtered(snapshot, item._replace(part=part, given=part), item.label.filters)
        # Text that is held back and cut anew cannot have a picture in it replaced.
        alone = Part(part.kind, part.content, part.media_type)
        if snapshot.policy.content.stripped(alone, item.label.filters) is not alone:
            raise Denied("picture.metadata", "a picture's metadata cannot be stripped in a stream of text; send a file")
        item = filtered(snapshot, item._replace(part=part._replace(content=content[:0])), item.label.filters)
        assert item.part is not None
        part = item.part._replace(content=content)
        return item._replace(part=part, given=part)
