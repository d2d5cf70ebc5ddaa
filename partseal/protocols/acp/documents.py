"""ACP's messages, runs and events. Each part of a message is a part."""

import re
from collections.abc import Callable
from typing import Any, Literal
from uuid import UUID

from partseal.content.sniffing import canonical, sniff
from partseal.core.message import Chunk
from partseal.model.part import Json, Part
from partseal.protocols.agents import expect, marks_in, word
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.tree import Key, Node, Tree, text_of, text_part
from partseal.protocols.values import decode_base64, encode_base64, plain_value

NAME = r"[\w][\w.-]{0,127}", "a name of at most 128 letters, digits and dashes"

_OF_A_PART = ("name", "content_type", "content", "content_encoding", "content_url")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)?", re.ASCII)
_AT_WORK = ("created", "in-progress", "cancelling")
_WHOLE = ("message.created", "message.completed")


class Reader:
    """Names the places of one document, or of each event of one stream.

    A client joins the texts of a message, so they form a run of chunks. A stream repeats each text in events of
    several types, and each type has its own run.
    """

    def __init__(self, tree: Tree, side: Literal["caller", "agent"], marks: tuple[Json, ...] = ()) -> None:
        self.tree = tree
        self.runs: dict[tuple[str, str | None], None] = {}  # each ACP run that was named, with its session
        self.settled = False  # the agent no longer works on it
        self.ended: list[tuple[str, str]] = []  # the runs of chunks that cannot go on
        self._side, self._marks = side, marks
        self._last: dict[tuple[str, str], tuple[str | None, str | None]] = {}

    def messages(self, node: Node, key: str, place: str) -> None:
        self._each(node, key, lambda items, index: self.message(items, index, place))

    def message(self, node: Node, key: Key, place: str) -> None:
        self.tree.enter(message := expect(node, key, dict))
        if "role" in message:
            word(self.tree, message, "role", r"user|agent(/[\w-]{1,128})?", "user, agent or agent/NAME")
        self._times(message, "created_at", "completed_at")
        self._begin(place)
        self._each(message, "parts", lambda parts, index: self._part(parts, index, place))

    def awaited(self, node: Node, key: str) -> None:
        """What a run waits for, or is resumed with. The spec leaves its form open, and the SDK's is a message."""
        if type(expect(node, key, dict).get("message")) is dict:
            self.tree.keep(node[key], "type")
            self.message(node[key], "message", key)
        else:
            self.tree.data(node, key, marks=self._marks)

    def run(self, run: Node) -> None:
        session = identifier(self.tree, run, "session_id") if run.get("session_id") is not None else None
        self.runs[identifier(self.tree, run, "run_id"), session] = None
        self.tree.keep(run, "agent_name", "status")
        self.settled = run.get("status") not in _AT_WORK
        self._times(run, "created_at", "finished_at")
        if run.get("output") is not None:
            self.messages(run, "output", "output")
        if run.get("await_request") is not None:
            self.awaited(run, "await_request")
        if run.get("error") is not None:
            self.error(expect(run, "error", dict))

    def error(self, error: Node) -> None:
        self.tree.keep(error, "code")

    def events(self, node: Node, key: str) -> None:
        self._each(node, key, lambda events, index: self.event(expect(events, index, dict)))

    def event(self, event: Node) -> None:
        kind = word(self.tree, event, "type", r"[a-z._-]{1,32}", "the type of an event")
        if kind.startswith("run."):
            self.run(expect(event, "run", dict))
        elif kind == "message.part":
            self._part(event, "part", kind)
        elif kind in _WHOLE:
            self.message(event, "message", kind)
            self._begin("message.part")
            if not event["message"]["parts"]:
                # Its parts follow one by one, and must not wait for an earlier message's text to go on.
                self.ended += [(place, form) for place in _WHOLE for form in ("text", "raw")]
        elif kind == "generic":
            expect(event, "generic", dict)
            self.tree.data(event, "generic", chunk=Chunk(kind, "beside"))
        elif kind == "error":
            self.error(expect(event, "error", dict))
        else:
            raise Fault("this type of event is unknown, so it cannot be inspected", "type", rule="block.unknown")

    def _part(self, node: Node, key: Key, place: str) -> None:
        """The part's other fields, such as a citation or a trajectory, are judged and withheld with its content."""
        given = expect(node, key, dict)
        part = _read_part(given, self.tree)

        def write(new: Part) -> None:
            node[key] = {**(new.metadata or {}), **{name: given[name] for name in _OF_A_PART if name in given}}
            node[key] |= {"name": new.filename} if part.filename else {}
            node[key] |= {"content_type": new.media_type} if given.get("content_type") else {}
            if new.kind == "url":
                node[key]["content_url"] = new.content
            elif given.get("content") is not None:
                node[key]["content"] = encode_base64(new.content) if new.kind == "raw" else text_of(new)

        def withhold(notice: str) -> None:
            node[key] = {"content_type": "text/plain", "content": notice}

        marks = (*self._marks, *marks_in(given.get("metadata")))
        self.tree.place(node, key, part, write, withhold, chunk=self._chunk(part, place), marks=marks)

    def _chunk(self, part: Part, place: str) -> Chunk:
        run, described = (place, part.kind if part.content else "empty"), (part.media_type, part.filename)
        goes_on = self._side == "agent" and self._last.get(run) == described
        self._last[run] = described
        # A run's output is shown as it stands, and never goes on in a later event.
        ends = not place.startswith("message.")
        if run[1] == "text":
            return Chunk(run, "append" if goes_on else "beside", ends)
        if run[1] == "raw" and goes_on and {*sniff(part.content)} <= {"text/plain"}:
            return Chunk(run, "piece", ends)
        return Chunk(run, "first", ends or run[1] != "raw")

    def _begin(self, place: str) -> None:
        self._last = {run: last for run, last in self._last.items() if run[0] != place}

    def _times(self, node: Node, *keys: str) -> None:
        """A filter of dates would otherwise take out a field that clients need."""
        for key in keys:
            if type(node.get(key)) is str and _TIME.fullmatch(node[key]):
                self.tree.opaque(node, key)

    def _each(self, node: Node, key: str, read: Callable[[Node, int], Any]) -> None:
        items = expect(node, key, list)
        for index in range(len(items)):
            try:
                read(items, index)
            except Fault as fault:
                raise (fault if fault.path == [index] else fault.within(index)).within(key) from None


def identifier(tree: Tree, node: Node, key: str) -> str:
    """Return a UUID, and give it its one usual spelling: a server takes several for the same run or session."""
    try:
        usual = node[key] = str(UUID(expect(node, key, str)))
    except ValueError:
        raise Fault("expected a UUID", key) from None
    tree.keep(node, key)
    return usual


def _read_part(given: Node, tree: Tree) -> Part:
    name, stated, content, encoding, url = (
        None if given.get(key) is None else expect(given, key, str) for key in _OF_A_PART
    )
    if content is not None and url is not None:
        raise Fault("a part has content or a content_url, and not both", rule=AMBIGUOUS)
    if encoding not in (None, "plain", "base64"):
        raise Fault("expected plain or base64", "content_encoding")
    stated = stated or "text/plain"
    if url is not None:
        part = Part("url", url, stated)
    elif content is not None and encoding == "base64":
        data, given["content"] = decode_base64(content, url_safe=True)
        part = Part("raw", data, stated)
    elif canonical(stated).endswith(("/json", "+json")):
        part = text_part(content or "", stated, tree.limits)
    else:
        part = Part("text", content or "", stated)
    for key in [key for key in given if key not in _OF_A_PART]:
        given[key] = plain_value(given[key], tree.limits)
    rest = {key: value for key, value in given.items() if key not in _OF_A_PART and (key, value) != ("metadata", None)}
    return part._replace(filename=name or None, metadata=rest or None)
