"""Which parts of A2A documents belong together: an artifact's chunks, and one author's consecutive texts in a task."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import takewhile

from partseal.content.sniffing import sniff
from partseal.core.message import Chunk, Join
from partseal.model.part import Part
from partseal.protocols.a2a.document import Document
from partseal.protocols.a2a.slots import Slot, task_of

_USER = ("user", "ROLE_USER")
_OF_A_NUMBER = re.compile(r"[\d\s().+-]+")


def in_order(
    slots: Sequence[Slot], repeats: Sequence[Sequence[int]] | None = None
) -> tuple[Sequence[Slot], Sequence[Sequence[int]]]:
    """Return the slots with each status after its task's history, since it was said last.

    Some servers list the status's message in the history too. It is then left out, and returned as a pair of places:
    its own and that of its twin, whose fate it shares. `repeats` gives those pairs where the parts are not at hand.
    """
    history = {id(slot.owner): place for place, slot in enumerate(slots) if slot.place == "history"}
    statuses = [place for place, slot in enumerate(slots) if slot.place == "status" and id(slot.owner) in history]
    if not statuses:
        return slots, ()
    if repeats is None:
        twins = {_identity(slot): place for place, slot in enumerate(slots) if slot.place == "history"}
        pairs = ((place, twins.get(_identity(slots[place]))) for place in statuses)
        repeats = [(place, twin) for place, twin in pairs if twin is not None and slots[twin].part == slots[place].part]
    later = {place: history[id(slots[place].owner)] + 0.5 for place in statuses}
    places = sorted(
        {*range(len(slots))} - {place for place, _ in repeats}, key=lambda place: (later.get(place, place), place)
    )
    return [slots[place] for place in places], repeats


def chunks_of(slots: Sequence[Slot], streaming: bool) -> Iterable[Chunk | None]:
    """Return each slot's place in its run. An artifact's chunks in a stream still need their `tail`."""
    # A picture or video keeps the regions of its artifact's one before, whatever stands between them.
    files = sum(slot.place == "artifact" and slot.part.kind == "raw" for slot in slots)
    if streaming or files > 1 or any(map(_may_join, slots, slots[1:])):
        return _chunks(slots, streaming)
    return [None] * len(slots)


def _may_join(before: Slot, slot: Slot) -> bool:
    """A run ends where the kind of part changes, and between an artifact and a message."""
    return before.part.kind == slot.part.kind and (before.place == "artifact") == (slot.place == "artifact")


def _chunks(slots: Sequence[Slot], streaming: bool) -> Iterator[Chunk]:
    before: Slot | None = None
    first: Part | None = None
    for slot in slots:
        follows = before is not None and before.owner is slot.owner
        join: Join
        if slot.place == "artifact":
            follows = follows and before is not None and before.holder is slot.holder
            if slot.append or (follows and first is not None and _continues(first, slot.part)):
                join = "append" if slot.append else "piece"
            else:
                join, first = "beside" if follows and not streaming else "first", slot.part
            yield Chunk((slot.task_id, "artifact", slot.holder_id), join, slot.last_chunk, frames=True)
        else:
            user, stored = slot.holder.get("role") in _USER, "id" in slot.owner
            follows = (
                follows
                and before is not None
                and before.place != "artifact"
                and (before.holder.get("role") in _USER) == user
            )
            tokens = not user and slot.place != "message"
            join = "token" if tokens and (follows or not stored) else "beside" if follows else "first"
            # A whole task is shown as it stands, and does not wait for the next token.
            yield Chunk((slot.task_id, "messages"), join, ends=not tokens, waits=not stored)
        before = slot


def ended_before(document: Document) -> list[Hashable]:
    """An artifact comes between a task's messages, and its last chunk may have no parts."""
    runs: list[Hashable] = []
    for owner in document.scan.owners:
        if type(artifact := owner.get("artifact")) is dict:
            runs.append((task_of(owner)[0], "messages"))
            runs += (
                [(task_of(owner)[0], "artifact", artifact.get("artifactId"))] if owner.get("lastChunk") is True else []
            )
    return runs


def drop_cut_numbers(document: Document, asked: int) -> bool:
    """Shorten each history that `historyLength` cut in the middle of a number in tokens. Say if there was one.

    No filter would know the rest of that number. A2A lets a server give fewer messages than were asked for.
    """
    dropped = False
    for owner in document.scan.owners:
        if len(history := owner.get("history", ())) == asked:
            slots = [slot for slot in document.slots if slot.owner is owner and slot.place != "artifact"]
            tokens = {id(slot.holder) for slot in takewhile(_is_of_a_number, in_order(slots)[0])}
            if len(tokens) > 1 and (kept := [each for each in history if id(each) not in tokens]) != history:
                owner["history"], dropped = kept, True
    return dropped


def _is_of_a_number(slot: Slot) -> bool:
    by_the_agent = slot.holder.get("role") not in _USER
    return by_the_agent and slot.part.kind == "text" and _OF_A_NUMBER.fullmatch(slot.part.content) is not None


def _identity(slot: Slot) -> Hashable:
    return id(slot.owner), slot.holder_id, slot.part.content if slot.part.kind == "text" else id(slot)


def _continues(first: Part, part: Part) -> bool:
    """A stored task lists an artifact's chunks side by side, and no longer says which were appended."""
    return (
        part.kind == first.kind
        and part.media_type in (None, first.media_type)
        and part.filename in (None, first.filename)
        and (part.metadata or {}).get("content_category") in (None, (first.metadata or {}).get("content_category"))
        and (part.kind != "raw" or {*sniff(part.content)} <= {"text/plain"})
    )
