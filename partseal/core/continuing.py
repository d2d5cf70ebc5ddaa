"""The short way from a chunk to `Cleared`, for one that only continues a run whose decision is on record.

A continuation is made from a chunk that passed every stage, and stands for that decision. It clears a later chunk only
if the stages would give it the same label and change nothing in it. Otherwise it returns None, having changed nothing,
and the chunk takes the stages. It never denies, so every refusal is still the stages' own.
"""

from collections.abc import Sequence
from typing import Any

from partseal.content import samples
from partseal.content.sniffing import canonical, examine
from partseal.content.wrapped import is_recording
from partseal.core.asides import FREE_TEXT, check_ids
from partseal.core.derivation import Derivation
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.recording import Ledger
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Cleared, Decided, DecidedItem, LabelledItem
from partseal.core.steps import Steps, label_for
from partseal.crypto.envelope import Envelope
from partseal.crypto.live import Frame, FrameSealer
from partseal.model.errors import Refused
from partseal.model.label import Label
from partseal.model.part import Part

MAX_CHUNK = 256 * 1024  # a larger one is judged in a thread
MAX_CONTINUED = 16  # runs of one stream

_NO_MESSAGE = Message(None)


class Continuation:
    """One run's decision, for as long as the policy, the keys, the path and the record are the same."""

    def __init__(self, decided: Decided, cleared: Cleared, ledger: Ledger) -> None:
        snapshot, each = decided.snapshot, decided.items[0]
        self._policy, self._sealer, self._leg = snapshot.policy, snapshot.sealer, decided.leg
        self._ledger, self._tally, self._audit_id = ledger, ledger.tally_of(each), cleared.audit_id
        self._no_store, self._label = cleared.no_store, each.item.label
        envelope = each.item.envelope
        self._head = None if envelope is None else (envelope.signed, envelope.encapsulation)

    def holds(self, snapshot: Snapshot, leg: Leg) -> bool:
        return (
            snapshot.policy is self._policy
            and snapshot.sealer is self._sealer
            and not self._tally.closed
            and (leg is self._leg or leg == self._leg)
        )

    def _for_reader(self, part: Part, size: int, digest: bytes) -> Cleared:
        self._ledger.count(self._tally, size, digest)
        return Cleared(_NO_MESSAGE, self._audit_id, ((part,),), continues=True, no_store=self._no_store)

    def _for_node(self, frame: Frame, size: int) -> Cleared:
        assert self._head is not None
        self._ledger.count(self._tally, size, frame.signature)
        framed = Envelope(*self._head, b"", frame=frame)
        return Cleared(_NO_MESSAGE, self._audit_id, envelopes={0: (framed,)}, continues=True)


class PlainContinuation(Continuation):
    """For what an agent or a plain peer gives. Make one with `continuation_of`."""

    def __init__(
        self,
        labeller: Labeller,
        decided: Decided,
        cleared: Cleared,
        ledger: Ledger,
        ordinary: Label,
        frames: FrameSealer | None,
    ) -> None:
        super().__init__(decided, cleared, ledger)
        message, item = decided.labelled.message, decided.items[0].item
        run = labeller.open_run(item.run, message.ends_runs)
        assert run is not None and item.part is not None
        self._labeller, self._run, self._last, self._ends_runs = labeller, run, run.labelled, message.ends_runs
        self._derivation = decided.labelled.derivation
        self._screen = Screen(decided.snapshot, item, message.items[0].part)
        # The part's name and metadata, if the filters changed them.
        self._wrapping = None if item.part[2:] == message.items[0].part[2:] else item.part[2:]
        self._ordinary = ordinary
        self._frames = frames
        self._may_be_quoted = item.label != ordinary
        self._bare = [LabelledItem(0, item.origin, label=item.label)]

    def passes_ids(self, snapshot: Snapshot, ids: Sequence[str]) -> bool:
        """Say whether the stages would let a chunk's ids through."""
        if snapshot.policy.content.is_slow:
            return not ids
        steps = check_ids(snapshot, ids, self._bare)
        try:
            next(steps)
            steps.send(self._ordinary)
        except StopIteration as stop:
            return stop.value is None
        except Refused:
            pass
        return False

    def clear(
        self,
        snapshot: Snapshot,
        leg: Leg,
        derivation: Derivation,
        history: History,
        content: Any,
        place: tuple[int, int] = (0, 0),
    ) -> Cleared | None:
        """Clear the content of a chunk that is the same as the decided one in all else, asides and ids included.

        `derivation` is what its sender has read by now, and `history` what that was sent.
        Only the chunk's own part is in the result. Of a text, a tail that could become a match is held back.
        For a node it is sealed as a frame. `place` is the sequence number of the decided packet, and then the frame's.
        """
        run, label = self._run, self._label
        if not (
            self.holds(snapshot, leg)
            and (derivation is self._derivation or derivation == self._derivation)
            and self._labeller.open_run(run.chunk.run, self._ends_runs) is run
            and run.labelled is self._last
            and (self._frames is None or _may_seal(snapshot))
            and (part := self._screen.passed(content)) is not None
        ):
            return None
        data = part.as_bytes()
        continued, digest = run.continued + len(data), snapshot.digest(data)
        if history.labels_of(digest) or (label.max_size is not None and self._last.size + continued > label.max_size):
            return None
        if run.text is not None:
            if (content := run.text.pass_on(content, label.filters)) is None:
                return None
            if content != part.content:
                data = content.encode()
                digest = snapshot.digest(data)
        run.continued = continued
        if self._may_be_quoted:
            self._labeller.note_chunk(part, label, run.chunk.run)
        if content is not part.content or self._wrapping is not None:
            part = Part(part.kind, content, *(self._wrapping or part[2:]))
        if self._frames is None:
            return self._for_reader(part, len(data), bytes.fromhex(digest))
        return self._for_node(self._frames.seal(part, *place, snapshot.now), len(data))


def continuation_of(
    labeller: Labeller, decided: Decided, cleared: Cleared, ledger: Ledger
) -> Steps[PlainContinuation | None]:
    """Call this when `cleared` has left, and before the labeller takes another message."""
    message = decided.labelled.message
    if not _is_plain_run(decided) or message.final or (chunk := message.items[0].chunk) is None:
        return None
    item, given = decided.items[0].item, message.items[0]
    run = labeller.open_run(chunk.run, message.ends_runs)
    if run is None or run.chunk is not chunk or chunk.join not in ("append", "piece") or item.part is None:
        return None
    if item.origin != decided.leg.sender or given.fixed or given.known is not None or given.repeats is not None:
        return None
    if run.text is not None and (run.kind != "text" or chunk.tail is None or labeller.pseudonyms or run.more_filters):
        return None
    if run.kind == "text" and decided.snapshot.policy.content.opens(item.facts.sniffed):
        return None
    frames, sealer = None, decided.snapshot.sealer
    if item.envelope is not None:
        # Only a packet has a proof that anybody can check, and a key in custody must not be waited for here.
        if _has_proof(decided.items[0]) or sealer.keyring.signing.held or not cleared.envelopes:
            return None
        if (frames := sealer.frame_sealer(item.envelope)) is None:
            return None
    return PlainContinuation(labeller, decided, cleared, ledger, (yield from label_for(FREE_TEXT)), frames)


class FrameContinuation(Continuation):
    """For frames from another node. A routing node verifies each, and the last edge also opens and screens it."""

    def __init__(self, decided: Decided, cleared: Cleared, ledger: Ledger) -> None:
        super().__init__(decided, cleared, ledger)
        snapshot, envelope = decided.snapshot, decided.items[0].item.envelope
        assert envelope is not None
        self._verifier = snapshot.sealer.frame_verifier(envelope)
        self._opener = snapshot.sealer.frame_opener(envelope) if cleared.sent else None
        if cleared.sent:
            inspected, part, *_ = cleared.sent[0]
            assert part is not None
            self._screen = Screen(snapshot, inspected, part)

    @classmethod
    def of(cls, decided: Decided, cleared: Cleared, ledger: Ledger) -> "FrameContinuation | None":
        """`decided` is a frame's, which took the stages in the packet that it continues."""
        if not _is_plain_run(decided):
            return None
        each = decided.items[0]
        if cleared.sent:
            inspected, part, *_ = cleared.sent[0]
            if each.fate != "plain" or inspected.label != each.item.label or _has_proof(each):
                return None
            if inspected.notice or inspected.objection or inspected.blocked or part is None:
                return None
        return cls(decided, cleared, ledger)

    def clear(self, snapshot: Snapshot, leg: Leg, frame: Frame) -> Cleared | None:
        limit = self._label.max_size
        if not self.holds(snapshot, leg) or (limit is not None and frame.size > limit):
            return None
        try:
            if self._opener is None:
                self._verifier.verify(frame)
                return self._for_node(frame, frame.size)
            part = self._opener.open(frame)
        except Refused:
            return None
        if self._screen.is_like(part) and self._screen.passed(part.content):
            return self._for_reader(part, frame.size, frame.signature)
        return None


def _has_proof(each: DecidedItem) -> bool:
    envelope = each.item.envelope
    return envelope is not None and not envelope.sealed and "sign" in each.decision.obligations


def _may_seal(snapshot: Snapshot) -> bool:
    try:
        snapshot.check_fresh(snapshot.now)
    except Refused:
        return False
    return True


def _is_plain_run(decided: Decided) -> bool:
    """Say whether a message is one part that its recipient may read as it is, with no more than asides beside it."""
    if not decided.items or decided.shadowed or decided.issued or decided.labelled.objection:
        return False
    (item, decision, _, fate, _), *others = decided.items
    return (
        item.role == "content"
        and decision.outcome == "readable"
        and fate in ("plain", "sealed")
        and not (item.label.regions or item.is_echo or item.notice or item.objection or item.blocked or item.permit)
        and item.release is None
        and all(map(_is_unchanged_aside, others))
    )


def _is_unchanged_aside(each: DecidedItem) -> bool:
    return each.item.role == "aside" and not (each.item.redactions or each.item.release or each.item.notice)


class Screen:
    """Finds that new content shows nothing that a decided part did not, and holds nothing for its filters."""

    def __init__(self, snapshot: Snapshot, item: LabelledItem, like: Part) -> None:
        self._rules, self._facts, self._filters = snapshot.policy.content, item.facts, item.label.filters
        self._kind, _, self._media_type, self._filename, self._metadata = like
        self._stated = canonical(like.media_type or "") or item.facts.stated
        self._is_recording = like.kind == "raw" and is_recording(self._stated)
        # What is said or shown in a recording may have to be searched, which only the stages can wait for.
        is_searched = self._is_recording and (self._filters or self._rules.could_detect(item.facts))
        self._can_pass = like.kind in ("text", "raw") and not is_searched

    def is_like(self, part: Part) -> bool:
        return part[0] == self._kind and part[2:] == (self._media_type, self._filename, self._metadata)

    def passed(self, content: Any) -> Part | None:
        if not self._can_pass or len(content) > MAX_CHUNK:
            return None
        part, rules = Part(self._kind, content, self._media_type, self._filename, self._metadata), self._rules
        if self._is_recording and not examine(content, self._stated).types:
            if samples.holds_no_text(content, self._media_type, self._stated):
                return part
        elif self._kind == "text" and rules.is_ordinary_text(content):
            return part
        if rules.is_slow or rules.may_open([part]):
            return None  # It would block.
        try:
            found, known = rules.facts(part), self._facts
            if {*found.sniffed} <= {known.stated, *known.sniffed} and {*found.detected} <= {*known.detected}:
                rules.check_chunk(part, known.types, self._filters, known)
                if rules.filter(part, self._filters) == (part, False, 0):
                    return part
        except Refused:
            pass
        return None
