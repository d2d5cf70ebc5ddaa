"""An agent's reply repeats what it was sent. Such an echo keeps its label, and may go back to its own origin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import orjson

from partseal.content.copies import canonical_json
from partseal.core.message import Item
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import LabelledItem, Sent
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.model.principal import Principal


class Turn(NamedTuple):
    """One message's share of a task's record."""

    owner: str
    message_id: str | None
    purpose: str | None
    patient_digest: str | None
    delivered: list[list[str]]  # keyed digest, origin, label, and the digest of any file name and metadata
    work: str | None = None  # the name under which the edge keeps what its agent read for this message


class Turns(list[Turn]):
    """A task's turns, with what is worked out from them as each is added."""

    def __init__(self) -> None:
        super().__init__()
        self.delivered: dict[str, set[tuple[str, ...]]] = {}  # by digest
        self.unsettled: list[str] = []  # the work of the turns since this process last saw the task settle

    def add(self, turn: Turn) -> Turns:
        self.append(turn)
        self.unsettled += [turn.work] if turn.work else []
        for digest, *rest in turn.delivered:
            self.delivered.setdefault(digest, set()).add(tuple(rest))
        return self

    def as_of_now(self) -> Turns:
        """Return a list that later turns do not lengthen. What they deliver still counts as delivered."""
        now = Turns()
        now[:], now.delivered, now.unsettled = self, self.delivered, self.unsettled
        return now

    def settle(self) -> list[str]:
        """Return the work of these turns that has not been returned before."""
        later = {*self.unsettled}.difference(turn.work for turn in self[-len(self.unsettled) :])
        settled = [work for work in self.unsettled if work not in later]
        self.unsettled[:] = [work for work in self.unsettled if work in later]
        return settled


def turn_of(snapshot: Snapshot, leg: Leg, sent: Sequence[Sent]) -> Turn:
    delivered = [
        [digest or digest_of(snapshot, part), item.origin.name, _write_label(item.label), *_wrapping(snapshot, part)]
        for item, part, _, digest in sent
        if item.role == "content" and item.notice is None and part is not None
    ]
    return Turn(leg.sender.name, leg.message_id, leg.purpose, leg.patient_digest, delivered)


def digest_of(snapshot: Snapshot, part: Part) -> str:
    """Return the keyed digest of a part's content, the same after an SDK has reordered keys and widened integers."""
    return snapshot.digest(canonical_json(part.content) if part.kind == "data" else part.as_bytes())


class History:
    """What the agent was given: `sent` in this call, and `turns` in the caller's own tasks."""

    def __init__(self, sent: Sequence[Sent] = (), turns: Mapping[str, Sequence[Turn]] | None = None) -> None:
        self.sent = sent
        self.turns = {task: _as_turns(each) for task, each in (turns or {}).items()}

    def sent_as(self, item: Item) -> Sent | None:
        """Return the item of this call's request that this one is exactly."""
        part = item.part
        for sent in self.sent:
            if (delivered := sent.delivered) == part and sent.item.role == item.role:
                assert delivered is not None
                # A transformer's output is not what the sender gave, so it cannot go back as a reference to that.
                made_on_the_way = sent.item.envelope is not None and sent.item.envelope.statement.receipt is not None
                if not made_on_the_way and _is_same_json(part, delivered):
                    return sent
        return None

    @staticmethod
    def echo(position: int, sent: Sent, recipient: Principal) -> LabelledItem:
        item = sent.item
        if item.notice is not None:
            return LabelledItem(position, item.origin, item.role, notice=item.notice, is_echo=True)
        homeward = item.origin.name == recipient.name
        return LabelledItem(position, *item[1:7], sent.delivered, is_echo=True, homeward=homeward, echo_of=sent)

    def labels_of(self, digest: str) -> tuple[Label, ...]:
        """Return the labels under which this content was delivered."""
        return tuple({_read_label(label): None for _, label, *_ in self._delivered(digest)})

    def is_own(self, snapshot: Snapshot, digest: str, part: Part, label: Label, owner: Principal) -> bool:
        """Say whether `owner` itself sent this part. The agent may have dropped its name and metadata, no more."""
        own = (owner.name, _write_label(label), *_wrapping(snapshot, part))
        return any(known[: len(own)] == own for known in self._delivered(digest))

    def is_whole_message(self, snapshot: Snapshot, parts: Sequence[Part]) -> bool:
        """Say whether these are just the parts that one message delivered, in their order."""
        alike = [turn for turns in self.turns.values() for turn in turns if len(turn.delivered) == len(parts)]
        digests = [digest_of(snapshot, part) for part in parts] if alike else []
        return any([known[0] for known in turn.delivered] == digests for turn in alike) or parts == [
            each.delivered for each in self.sent if each.item.role == "content"
        ]

    def purpose(self, task: str | None) -> str | None:
        """Return the purpose that was stated last, under which the task was last shown."""
        return next((turn.purpose for turn in reversed(self.turns.get(task or "", ())) if turn.purpose), None)

    def latest_id(self, task: str | None) -> str | None:
        """Return the id of the message that the task last answered: this call's own, if it has one."""
        turns = self.turns.get("") or self.turns.get(task or "")
        return turns[-1].message_id if turns else None

    def about_the_patient(self, task: str | None) -> Turn | None:
        """Return the turn by which the log ties a read of this task to its patient."""
        turns = self.turns.get(task or "", ())
        return next((turn for turn in reversed(turns) if turn.patient_digest), turns[0] if turns else None)

    def _delivered(self, digest: str) -> set[tuple[str, ...]]:
        return {known for turns in self.turns.values() for known in turns.delivered.get(digest, ())}


def _as_turns(turns: Sequence[Turn]) -> Turns:
    return turns if isinstance(turns, Turns) else reduce(Turns.add, turns, Turns())


def _is_same_json(one: Part, other: Part) -> bool:
    """For parts that are equal in Python, where true equals 1. In JSON it does not."""
    if one.kind != "data" and not one.metadata:
        return True
    ones, others = ([each.content if each.kind == "data" else None, each.metadata] for each in (one, other))
    return orjson.dumps(ones) == orjson.dumps(others) or canonical_json(ones) == canonical_json(others)


def _wrapping(snapshot: Snapshot, part: Part) -> tuple[str, ...]:
    if not (part.filename or part.metadata):
        return ()
    return (snapshot.digest(canonical_json([part.filename, part.metadata or None])),)


@lru_cache(maxsize=1024)
def _write_label(label: Label) -> str:
    return orjson.dumps(label.as_dict()).decode()


@lru_cache(maxsize=1024)
def _read_label(text: str) -> Label:
    return Label.from_dict(orjson.loads(text))
