"""From `Message` to `Labelled`, for what a plain peer or an agent gives: one message, or each of a stream's."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from partseal.content.copies import Quotations
from partseal.content.pseudonyms import Pseudonyms
from partseal.content.video_regions import Scene
from partseal.core.asides import check_ids, label_asides
from partseal.core.derivation import Derivation, released
from partseal.core.echoes import History, digest_of
from partseal.core.labelling import filtered, label_part
from partseal.core.message import Chunk, Item, Message
from partseal.core.runs import Run
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Labelled, LabelledItem
from partseal.core.steps import Steps
from partseal.model.errors import Denied, Malformed, Refused, TooLarge
from partseal.model.label import Label
from partseal.model.part import Part

MAX_RUNS = 1024
MAX_WAITING = 1024


class _Draft(NamedTuple):
    """Content that is labelled as it stands alone, and not yet filtered."""

    item: LabelledItem
    run: Run | None = None
    chunk: Chunk | None = None
    span: tuple[int, int] = (0, 0)


class Labeller:
    """Labels one direction of one call.

    `streaming` says that more messages may follow, `whole` that no run began before the first, and `homeward` that the
    recipient is a plain peer here, so that an echo from an earlier turn can be handed straight back to it.
    Without `releases` no taint is lifted, since a model's prompt holds earlier calls' arguments.
    """

    def __init__(
        self, *, streaming: bool = False, whole: bool = True, homeward: bool = False, releases: bool = True
    ) -> None:
        self.pseudonyms: Pseudonyms | None = None  # the sender's
        self._releases = releases
        self._streaming, self._whole, self._homeward = streaming, whole, homeward
        self._derived: Mapping[str | None, Derivation] = {None: Derivation()}
        self._released: dict[bytes, int] = {}
        self._forgot = False
        self._open: dict[Hashable, Run] = {}
        self._ended: dict[Hashable, LabelledItem | None] = {}  # an agent may yet append to them
        self._scenes: dict[Hashable, Scene] = {}
        self._waiting: deque[tuple[Message, list[_Draft]]] = deque()
        self._quotes: Quotations | None = None
        self._checked: set[tuple[str, tuple[str, ...]]] = set()  # ids, with the filters that they passed
        self._whole_echoes: set[Hashable] | None = None  # of the message at hand

    def label(
        self,
        snapshot: Snapshot,
        leg: Leg,
        message: Message | None,
        history: History,
        derived: Mapping[str | None, Derivation] | None = None,
    ) -> Steps[list[Labelled]]:
        """Take a message, or None at a stream's end. Return, in order, the messages that need wait no longer.

        `derived` is what its sender has read: under None, and under a task's id if that task's context is another.
        """
        if self.pseudonyms is not None:
            snapshot = snapshot._replace(pseudonyms=self.pseudonyms)
        self._derived = derived or self._derived
        chunks = [item.chunk for item in message.items if item.chunk] if message else []
        ending = [*self._open] if message is None or message.final else message.ends_runs
        for key in {*ending} - {chunk.run for chunk in chunks} if self._open else ():
            self._end(key)
        if message is not None:
            self._whole, self._whole_echoes = self._whole or message.complete, None
            drafts: list[_Draft] = []
            for position, item in enumerate(message.items):
                if item.role == "content":
                    try:
                        drafts.append((yield from self._draft(snapshot, leg, message, position, history)))
                    except Refused as error:
                        error.part = position
                        raise
            for key, chunk in {chunk.run: chunk for chunk in chunks}.items():
                if chunk.ends or message.final or not self._streaming:
                    self._end(key, carried=True)
            self._waiting.append((message, drafts))
        if len(self._open) > MAX_RUNS:
            raise TooLarge("stream.too-many-artifacts", f"a stream may have {MAX_RUNS} unfinished artifacts")
        if len(self._waiting) > MAX_WAITING:
            raise Denied("content.blocked", f"what could be a match has stayed open for {MAX_WAITING} events")
        ready = []
        while self._waiting and all(map(_is_settled, self._waiting[0][1])):
            ready.append((yield from self._finish(snapshot, leg, *self._waiting.popleft(), history)))
        return ready

    @property
    def holds_back(self) -> bool:
        return bool(self._waiting)

    def hurry(self, snapshot: Snapshot, leg: Leg, history: History) -> Steps[list[Labelled]]:
        """Return the messages that wait. Their runs go on, so a later chunk that completes a match is still caught."""
        ready, snapshot = [], snapshot._replace(pseudonyms=self.pseudonyms)
        while self._waiting:
            ready.append((yield from self._finish(snapshot, leg, *self._waiting.popleft(), history)))
        return ready

    def open_run(self, key: Hashable, ending: Iterable[Hashable]) -> Run | None:
        """Return the run, if a chunk that ends the runs in `ending` would neither wait nor end anything."""
        return None if self._waiting or not self._open.keys().isdisjoint(ending) else self._open.get(key)

    def note_chunk(self, part: Part, label: Label, run: Hashable) -> None:
        """Take a chunk that a `Continuation` has cleared, since a later aside may quote it."""
        assert self._quotes is not None
        self._quotes.add(part, label, run)

    def _draft(self, snapshot: Snapshot, leg: Leg, message: Message, position: int, history: History) -> Steps[_Draft]:
        item = message.items[position]
        chunk, earlier, objection = item.chunk, None, None
        if chunk is not None and chunk.join in ("piece", "append"):
            if chunk.join == "append" or not self._is_whole_echo(snapshot, message, chunk, history):
                earlier = self._open[chunk.run].last if chunk.run in self._open else self._ended.get(chunk.run)
            if chunk.run not in self._open and chunk.run not in self._ended and (self._forgot or not self._whole):
                reason = "this node did not see the first chunk, so it cannot label this one"
                objection = Denied("part.out-of-order", reason, part=position)
        found = yield from self._label(snapshot, leg, message, position, earlier, history)
        if chunk is None:
            return _Draft(found)
        found = found._replace(run=chunk.run, objection=objection or found.objection)
        if objection is not None:
            return _Draft(found)
        run = self._open.get(chunk.run)
        if run is not None and (chunk.join == "first" or found.part is None or run.kind != item.part.kind):
            before = message.items[position - 1].chunk if position else None
            self._end(chunk.run, carried=before is not None and before.run == chunk.run)
            run = None
        if found.part is None:
            self._ended[chunk.run] = None
            return _Draft(found)
        if run is None:
            run = self._open[chunk.run] = Run.begin(snapshot, found, chunk)
        if found.label.regions and (chunk.frames or chunk.join == "append"):
            scene = Scene(found.part, self._scenes.get(chunk.run), appended=chunk.join == "append")
            found, self._scenes[chunk.run] = found._replace(scene=scene), scene
        content = snapshot.policy.content
        if run.text is not None and content.opens(found.facts.sniffed) and content.may_open([item.part]):
            # The search across chunks reads no files, so a file in base64 is filtered in the chunk that holds it.
            found = filtered(snapshot, found, found.label.filters)
        return _Draft(found, run, chunk, run.add(found, chunk))

    def _label(
        self,
        snapshot: Snapshot,
        leg: Leg,
        message: Message,
        position: int,
        earlier: LabelledItem | None,
        history: History,
    ) -> Steps[LabelledItem]:
        item = message.items[position]
        derivation = self._derived.get(item.task) or self._derived[None]
        may_echo = derivation.may_echo(item) and item.known is None
        if may_echo and earlier is None and (sent := history.sent_as(item)) is not None:
            return history.echo(position, sent, leg.recipient)
        digest = digest_of(snapshot, item.part) if history.turns and may_echo else ""
        echoed = history.labels_of(digest) if digest else ()
        purpose, release = leg.purpose or history.purpose(item.task), None
        claims = echoed if (echoed and earlier is None) or item.repeats is not None else (*echoed, *derivation.claims)
        if derivation.taints and not echoed and self._releases and snapshot.policy.releases:
            latest = leg._replace(message_id=history.latest_id(item.task) or leg.message_id, purpose=purpose)
            lifted = yield from released(snapshot, latest, message, item, derivation, self._released)
            item, claims, release = lifted or (item, claims, None)
        try:
            found = yield from label_part(snapshot, position, item, leg.sender, purpose, claims, earlier)
        except (Denied, Malformed) as error:
            if not echoed:
                raise
            return LabelledItem(position, leg.sender, notice=error.rule, is_echo=True)
        if leg.message_id is None and found.envelope is None and (turn := history.about_the_patient(item.task)):
            found = found._replace(message_id=turn.message_id)
        if not echoed:
            return found._replace(release=release) if release else found
        # The waiver is for what the recipient itself wrote. Between nodes, each judges the part as the agent's own.
        if (
            self._homeward
            and earlier is None
            and history.is_own(snapshot, digest, item.part, found.label, leg.recipient)
        ):
            return found._replace(is_echo=True, homeward=True, origin=leg.recipient)
        return found._replace(is_echo=True)

    def _is_whole_echo(self, snapshot: Snapshot, message: Message, chunk: Chunk, history: History) -> bool:
        """A run's later pieces are echoes only if the run is a whole message again.

        Otherwise a caller could send many short parts, and read a denied text from which of its chunks come back.
        """
        if self._whole_echoes is None:
            runs: dict[Hashable, list[Item]] = {}
            for item in message.items:
                runs.setdefault(item.chunk and item.chunk.run, []).append(item)
            self._whole_echoes = {
                key for key, run in runs.items() if history.is_whole_message(snapshot, [each.part for each in run])
            }
        return chunk.run in self._whole_echoes

    def _end(self, key: Hashable, *, carried: bool = False) -> None:
        """End a run. Unless the message at hand has `carried` its last chunk, held text needs a message of its own."""
        if (run := self._open.pop(key, None)) is None:
            return
        run.end()
        if run.text is not None and run.text.released < run.text.length and run.chunk.tail and not carried:
            tail, chunk = run.tail(), run.chunk._replace(join="append")
            assert tail.part is not None
            self._waiting.append((run.chunk.tail(tail.part), [_Draft(tail, run, chunk, (run.text.length,) * 2)]))
        if self._streaming:
            self._ended[key] = run.last
            if len(self._ended) > MAX_RUNS:
                self._scenes.pop(oldest := next(iter(self._ended)), None)
                del self._ended[oldest]
                self._forgot = True

    def _finish(
        self, snapshot: Snapshot, leg: Leg, message: Message, drafts: list[_Draft], history: History
    ) -> Steps[Labelled]:
        items = []
        for item, run, chunk, (start, end) in drafts:
            try:
                if run is not None and run.text is not None and chunk is not None:
                    if chunk.tail is not None and item.echo_of is None:
                        end = min(end, run.settled(item))
                    item = yield from run.release(snapshot, item, chunk, (start, end), leg.sender)
                elif item.echo_of is None:
                    item = filtered(snapshot, item, item.label.filters)
            except Refused as error:
                error.part = item.position
                raise
            given = message.items[item.position]
            if given.fixed and item.part is not None and item.part != given.part:
                item = item._replace(part=given.part, given=given.part, blocked=True)
            items.append(item)
        if self._quotes is None:
            self._quotes = Quotations(streaming=self._streaming)
            for sent in history.sent:
                if sent.delivered and sent.item.role == "content" and sent.item.origin.name != leg.recipient.name:
                    self._quotes.add(sent.delivered, sent.item.label)
        asides = yield from label_asides(snapshot, leg, message, items, history, self._quotes, self._derived)
        # A stream's events repeat their ids.
        ids = {(each, items[0].label.filters if items else ()) for each in message.ids} - self._checked
        objection = yield from check_ids(snapshot, [each for each, _ in ids], items)
        if objection is None and self._streaming and len(items) < 2 and len(self._checked) < MAX_RUNS:
            self._checked |= ids
        return Labelled(message, items + asides, objection, derivation=self._derived[None])


def _is_settled(draft: _Draft) -> bool:
    item, run, chunk, (_, end) = draft
    if run is None or run.text is None or chunk is None or chunk.tail or not chunk.waits:
        return True
    return end <= run.settled(item)
