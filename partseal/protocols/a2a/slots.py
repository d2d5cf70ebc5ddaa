"""Where parts stand in a document."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from partseal.model.part import Json, Part

Node: TypeAlias = dict[str, Json]
Place: TypeAlias = Literal["message", "status", "history", "artifact"]


class Holder:
    """One list of parts: `node[key]`, in a message or artifact. `owner` is the task or update around it, if any."""

    __slots__ = ("key", "node", "owner", "place", "slots")

    def __init__(self, node: Node, key: str, place: Place, owner: Node) -> None:
        self.node = node
        self.key = key
        self.place: Place = place
        self.owner = owner
        self.slots: list[Slot] = []

    def fill(self, write: Callable[[Part], Node]) -> None:
        written = self.node[self.key] = []
        for slot in self.slots:
            for part in slot.parts:
                # A part that was left alone keeps its checked form, which saves encoding its bytes again.
                written.append(slot.written if part is slot.part and slot.written else write(part))


class Slot:
    """One part's place in a document. `part` is what came, and `parts` is what will leave."""

    __slots__ = ("holder", "owner", "part", "parts", "place", "written")

    def __init__(self, part: Part, written: Node | None, holder: Node, place: Place, owner: Node) -> None:
        self.part = part
        self.parts: tuple[Part, ...] = (part,)
        self.written = written
        # The message or artifact, and not the Holder: without a cycle, a large body is freed with its document.
        self.holder = holder
        self.place: Place = place
        self.owner = owner  # the task or update around that, if any

    def put(self, *parts: Part) -> None:
        """Replace the part with none, one or several."""
        self.parts = parts

    def hold(self, part: Part) -> None:
        """Make it as if `part` had come here."""
        self.part, self.parts, self.written = part, (part,), None

    @property
    def holder_id(self) -> str | None:
        """The id of the message or artifact."""
        return self.holder.get("messageId") or self.holder.get("artifactId")

    @property
    def task_id(self) -> str | None:
        return task_of(self.owner or self.holder)[0]

    @property
    def context_id(self) -> str | None:
        return task_of(self.owner or self.holder)[1]

    @property
    def append(self) -> bool:
        return bool(self.owner.get("append"))

    @property
    def last_chunk(self) -> bool:
        return bool(self.owner.get("lastChunk"))


def task_of(node: Node) -> tuple[str | None, str | None]:
    """Return the task id and context id of a task, an update or a message."""
    return node.get("taskId") or node.get("id"), node.get("contextId")
