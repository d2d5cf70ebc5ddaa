"""A log that somebody else keeps, read through questions. Each entry is checked against a checkpoint of that log.

That shows that the node signed the entry. It does not show that a search found all that match, nor that the node gave
the right digest for a patient or the right counts. A rollback shows only against what this reviewer has seen before.
"""

import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self, TypeVar

from pydantic import ValidationError

from partseal.audit import questions
from partseal.audit.checkpoints import Checkpoint
from partseal.audit.coverage import Gap
from partseal.audit.encoding import patient_token
from partseal.audit.merkle import leaf_hash, verify_consistency, verify_inclusion
from partseal.audit.questions import Conditions, Included
from partseal.audit.records import Record
from partseal.audit.sources import Channel, Source, Unreached
from partseal.audit.store import StoreFailed
from partseal.model.errors import Denied, InputError, Malformed

_Answer = TypeVar("_Answer", bound=questions.Message)

SIGNING_WAIT = 6.0  # seconds. A running node signs what it has written within half of that
_FIRST_PAGE = 16
_REFRESH_EVERY = 2.0


class RemoteLog:
    """For one thread. Every failure is a StoreFailed, and after the first nothing more is asked."""

    def __init__(self, source: Source, channel: Channel, person: str | None) -> None:
        assert source.remote is not None
        self.node, self._remote, self._channel = source.node, source.remote, channel
        self._keys = source.remote.live_keys if self._is_live else source.keys
        self._visit, self._person = secrets.token_hex(16), (person or source.remote.person)[:512]
        self._digests: dict[str, list[str]] = {}
        self.failure: StoreFailed | None = None
        self.checkpoint = self._remembered()
        self._take_head()

    @classmethod
    def open(cls, source: Source, person: str | None = None) -> Self | None:
        """Use the first channel that answers. Return None for a principal with no sign of a log."""
        assert source.remote is not None
        advice = f"ask it as a reviewer with --peer {source.node}=URL, or give the log with --log"
        failure = Unreached(f"it keeps a log that is not here; {advice}")
        for place, connect in enumerate(source.remote.channels):
            channel = connect()
            try:
                return cls(source, channel, person)
            except BaseException as error:
                channel.close()
                if not isinstance(error, Unreached):
                    raise
                failure = failure if place else error
        if source.remote.channels or source.remote.expected:
            raise failure
        return None

    def close(self) -> None:
        self._channel.close()

    def size(self) -> int:
        return self.checkpoint.size if self.checkpoint else 0

    def gaps(self) -> Iterator[Gap]:
        """Yield what no search of this log can cover."""
        if self._unsigned > self.size():
            yield Gap(self.node, "no checkpoint covers this, so it cannot be checked", self.size() + 1, self._unsigned)
        if self.head.has_folder_log and not self._remote.knows_folder_log:
            yield Gap(self.node, "it has another log in its folder, which was not searched; ask again")

    def refresh(self) -> None:
        if time.monotonic() - self._refreshed > _REFRESH_EVERY:
            self._take_head()

    def digests(self, patient_id: str) -> list[str]:
        """Return what stands for a patient in this log. The id itself is sent only where the token is not enough."""
        if patient_id not in self._digests:
            known_as = patient_id if self.head.needs_patient_id else None
            asked = questions.AskPatient.model_construct(token=patient_token(patient_id), id=known_as)
            self._digests[patient_id] = self._ask(asked, questions.Digests).digests
        return self._digests[patient_id]

    def having(self, where: Conditions, after: int, last: int, backwards: bool, log: int) -> Iterator[Record | Gap]:
        """Yield the entries that the node says match, and a gap for each that it cannot read or prove."""
        checkpoint = self.checkpoint
        assert checkpoint is not None
        for each in self.included(where, after, last, backwards):
            yield each if isinstance(each, Gap) else self._proven(each, checkpoint, log)

    def included(self, where: Conditions, after: int, last: int, backwards: bool = False) -> Iterator[Included | Gap]:
        """Yield entries with their proofs, which are not yet checked."""
        size, limit = self.size(), _FIRST_PAGE
        last = min(last, size)
        while after < last:
            asked = questions.AskEntries(
                where=where, after=after, last=last, size=size, backwards=backwards, limit=limit
            )
            page = self._ask(asked, questions.Page)
            low, high = (page.rest[1], last) if backwards else (after, page.rest[0])
            numbers = [each.number for each in page.entries][:: -1 if backwards else 1]
            in_order = numbers == sorted({number for number in numbers if low < number <= high})
            # A page that gets nowhere would keep the reviewer asking for ever.
            if not (after <= low < high <= last and in_order and (numbers or high - low >= min(last - after, 1024))):
                raise self._fail("it answered with entries that were not asked for, or with none")
            yield from (Gap(self.node, _printable(cause), *span) for cause, *span in page.unreadable)
            yield from page.entries
            after, last = (after, low) if backwards else (high, last)
            limit = min(4 * limit, questions.PAGE)

    def counts(self, where: Conditions, start: int, step: int) -> list[tuple[int, int, int]]:
        """Return the node's own counts, which nothing proves."""
        since, until = max(where.since, start - step), min(where.until, start + step * questions.MAX_INTERVALS // 2)
        where = where.model_copy(update={"since": since, "until": until})
        return self._ask(questions.AskCounts(where=where, start=start, step=step), questions.Counts).counts

    def inspect(self, block: int) -> tuple[str, str, int | None] | None:
        """Return the damage that the log's keeper finds in one block's entries and search index."""
        damage = self._ask(questions.AskInspection(block=block), questions.Inspected).damage
        return damage and (_printable(damage[0]), _printable(damage[1]), damage[2])

    def extends(self, earlier: Checkpoint, later: Checkpoint | None = None) -> bool:
        """Say whether the log begins with the entries of an earlier checkpoint."""
        later = later or self.checkpoint
        if later is None or earlier.size > later.size:
            return False
        if earlier.size in (0, later.size):
            return not earlier.size or earlier.root == later.root
        proof = self._ask(questions.AskConsistency(old=earlier.size, size=later.size), questions.Consistency).proof
        with suppress(Denied):
            verify_consistency(earlier.size, earlier.root, later.size, later.root, proof)
            return True
        return False

    @property
    def _is_live(self) -> bool:
        """Whether the question itself is recorded in this log, and signed, before it is answered."""
        return self._channel.is_node and not self._remote.folder_log

    def _take_head(self) -> None:
        head, checkpoint = self._ask_head()
        self._unsigned = 0 if self._is_live else head.size
        deadline = time.monotonic() + SIGNING_WAIT
        while checkpoint.size < self._unsigned and time.monotonic() < deadline:
            time.sleep(0.2)
            head, checkpoint = self._ask_head()
        if self._is_live:
            # The visit is random, so a checkpoint that covers its entry was signed after it began.
            receipt = head.receipt and self._proven(head.receipt, checkpoint, 0)
            if not isinstance(receipt, Record) or receipt.detail.get("visit") != self._visit:
                raise self._fail("its checkpoint does not cover this query, so it may be an old one")
        if self.checkpoint and not self.extends(self.checkpoint, checkpoint):
            raise self._fail(
                f"its log was rolled back or replaced since this reviewer saw {self.checkpoint.size:,} entries."
                f" If that loss has been accepted, remove {self._remote.memory}"
            )
        self.head, self.checkpoint, self._refreshed = head, checkpoint, time.monotonic()
        self._remember(checkpoint)

    def _ask_head(self) -> tuple[questions.Head, Checkpoint]:
        head = self._ask(questions.AskHead(), questions.Head)
        try:
            checkpoint = Checkpoint.parse(head.checkpoint)
            checkpoint.verified(self._keys)
        except (Denied, Malformed):
            raise self._fail("its checkpoint is not signed by its key in the roster") from None
        return head, checkpoint

    def _proven(self, entry: Included, checkpoint: Checkpoint, log: int) -> Record | Gap:
        number = entry.number
        try:
            verify_inclusion(leaf_hash(entry.body), number - 1, checkpoint.size, entry.proof, checkpoint.root)
            record = Record.read(self.node, number, entry.body, log)
        except Denied:
            return Gap(self.node, "not what the node signed, so it is left out", number, number)
        if record.fields["node"] != self.node:
            return Gap(self.node, "it claims to be another node's, so it is left out", number, number)
        return record

    def _ask(self, about: questions.Ask, kind: type[_Answer]) -> _Answer:
        if self.failure:
            raise StoreFailed(self.failure.reason)
        question = questions.Question(
            visit=self._visit, person=self._person, folder_log=self._remote.folder_log, about=about
        )
        try:
            return kind.model_validate_json(self._channel.ask(question))
        except ValidationError:
            raise self._fail("its answer cannot be read") from None
        except StoreFailed as error:
            self.failure = type(error)(_printable(error.reason))
            raise self.failure from None

    def _fail(self, cause: str) -> StoreFailed:
        self.failure = StoreFailed(cause)
        return self.failure

    def _remembered(self) -> Checkpoint | None:
        try:
            return Checkpoint.parse(self._remote.memory.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, Malformed):
            raise self._fail(f"{self._remote.memory} cannot be read, so a rollback would not show") from None

    def _remember(self, checkpoint: Checkpoint) -> None:
        path = self._remote.memory
        if (known := self._remembered()) and known.size >= checkpoint.size:
            return
        try:
            path.parent.mkdir(exist_ok=True)
            with (draft := path.with_suffix(f".{self._visit}")).open("wb", buffering=0) as file:
                file.write(checkpoint.to_bytes())
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise self._fail(f"{path}: {error.strerror}, so a later rollback would not show") from None


def conditions(
    since: int, until: int, all_of: Iterable[tuple[str, str]], any_of: Iterable[tuple[str, str]]
) -> Conditions:
    try:
        return Conditions(since=max(since, 0), until=max(until, 0), all_of=sorted(all_of), any_of=sorted(any_of))
    except ValidationError:
        raise InputError("this filter is too long to ask a node") from None


def _printable(text: str) -> str:
    """A node's own words go to a terminal."""
    return "".join(each if each.isprintable() else " " for each in text[:400])
