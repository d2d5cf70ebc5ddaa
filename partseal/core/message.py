"""A message as a codec gives it to the core: all of its content, as items, apart from a skeleton that holds none."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from partseal.model.label import Label
from partseal.model.part import Json, Part

Role: TypeAlias = Literal["content", "aside", "secret"]
"""`content` is a part, a prompt block or a tool's arguments. An `aside` is any other free value, such as metadata or an
error's text. A `secret` is a credential for the recipient's edge, which no filter may change."""

Join: TypeAlias = Literal["first", "beside", "token", "piece", "append"]
"""How a chunk follows the one before it in its run. Each does all that those above it do:

    first   it begins the run
    beside  it is a text of its own, but a match may reach across the join
    token   what a filter blocked or a detector found earlier holds for it too
    piece   it seems to be more of the same content, and so keeps the label
    append  the protocol says that it is, so the run's start must have been seen
"""


class Chunk(NamedTuple):
    run: Hashable
    join: Join = "first"
    ends: bool = False
    # In a stream, text that could still become a match is held back. With `tail`, only that text waits, and `tail`
    # makes a message for it if no later chunk comes. Otherwise the whole message waits, if `waits`.
    tail: Callable[[Part], Message] | None = None
    waits: bool = True
    frames: bool = False  # its run may be the frames of one video, even where no chunk is known to be appended


class Item(NamedTuple):
    part: Part  # for an aside or a secret, a data part
    role: Role = "content"
    chunk: Chunk | None = None
    task: str | None = None
    marks: tuple[Mapping[str, Json], ...] = ()  # metadata around it, whose `content_category` and `security` apply
    describes: Sequence[int] = ()  # for an aside, such as an artifact's name: the items whose labels it takes
    tool: str | None = None  # the tool that it is a result of
    fixed: bool = False  # it is signed, so it goes unchanged or not at all
    in_place: bool = False  # it stands where the protocol repeats what the recipient sent, as in a task's history
    refers: str | None = None  # it is the id of content that was sent earlier, such as a file
    known: tuple[Label, ...] | None = None  # the labels of content that it stands for, which is not scanned here
    repeats: tuple[Label, ...] | None = None  # it repeats in place what went before, and keeps these labels


class Message(NamedTuple):
    """A request, a reply, a stream's event or a notification. In `items`, all content comes before any other role."""

    skeleton: Any  # the codec's own
    items: Sequence[Item] = ()
    ids: Sequence[str] = ()  # short texts that cannot be changed without breaking the call
    size: int = 0  # of the bytes that it came in
    operation: str = "unknown"
    streams: bool = False  # it asks for a stream
    id: str | None = None  # on a request that begins a turn
    purpose: str | None = None
    trace: str | None = None  # a `traceparent` that it holds itself, and not in a header
    subject: str | None = None  # the patient's id
    job: int | None = None  # the aside that asks a transformer for a job
    tool: str | None = None  # the tool that it calls
    arguments: Json = None  # that call's, in which the policy may find where the tool passes data on to
    passes_on: bool = False  # it has the recipient pass data on to the public, as a hosted web search does
    defines: Sequence[str] = ()  # the ids by which a later request can refer to what this reply answers

    # Tasks and sessions belong to the caller that began them.
    task: str | None = None  # the one that a request is for
    uses: Sequence[str] = ()  # every task that a request names
    session: str | None = None
    creates: Sequence[tuple[str | None, str | None]] = ()  # each task that a reply speaks of, with its session

    ends_runs: Sequence[Hashable] = ()  # runs that ended before this message
    final: bool = True  # every run ends with it
    complete: bool = False  # it shows all that its task holds so far, so no run began unseen
    listing: bool = False  # a denied part is withheld, as in a list of tasks, where it must not hide the rest
