"""The `acp` dialect. A run is a task, so it and its session answer only to the caller that began them."""

import re
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from partseal.core.message import Message
from partseal.model.errors import Refused
from partseal.model.part import Json, Part
from partseal.protocols.acp.documents import NAME, Reader, identifier
from partseal.protocols.acp.sessions import RESOURCE, name_session, present_session, take_session
from partseal.protocols.agents import AgentCodec, Asked, expect, marks_in, only, word
from partseal.protocols.codec import EventStream
from partseal.protocols.conversations import Seen
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault
from partseal.protocols.http.routes import find_route, parse_routes
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.service import faults_of_caller, faults_of_service, refusal_text, said_of_the_call
from partseal.protocols.tree import Node, Tree
from partseal.protocols.values import parse_json

_OPERATIONS = {
    "GET /ping": "ping",
    "GET /agents": "agents.list",
    "GET /agents/{agent}": "agents.get",
    "POST /runs": "runs.create",
    "GET /runs/{run}": "runs.get",
    "POST /runs/{run}": "runs.resume",
    "POST /runs/{run}/cancel": "runs.cancel",
    "GET /runs/{run}/events": "runs.events",
    "GET /session/{session}": "sessions.get",  # as the spec has it
    "GET /sessions/{session}": "sessions.get",  # as the SDK has it
    "GET /resources/{resource}": "resources.get",
}
_ROUTES = parse_routes(_OPERATIONS)
_FIELDS = {
    "runs.create": ("agent_name", "session_id", "session", "input", "mode", "metadata"),
    "runs.resume": ("run_id", "await_resume", "mode", "metadata"),
}
_WORDS = {"agent": NAME, "resource": RESOURCE}
_PAGE = re.compile(r"((limit|offset)=[0-9]{1,6}(&|\Z)){0,2}")


class Codec(AgentCodec):
    name = "acp"
    operations = frozenset(_OPERATIONS.values())
    begin_sessions = ("runs.create",)

    def read_request(self, request: HttpRequest, seen: Seen | None = None) -> Message:
        path, _, query = request.target.partition("?")
        route, values = find_route(_ROUTES, request.method, path)
        operation, root = _OPERATIONS[route.listed], dict[str, Json](zip(route.variables, values, strict=True))
        tree, fields = Tree(root, self.limits), said_of_the_call(request.headers)
        with faults_of_caller():
            if query and not (operation == "agents.list" and _PAGE.fullmatch(query)):
                raise Fault("only the list of agents has a query, of limit and offset")
            named = [
                word(tree, root, key, *_WORDS[key]) if key in _WORDS else identifier(tree, root, key) for key in root
            ]
            if "resource" in root:
                root["session"], _, named[0] = root["resource"].partition(".")
            if "agent" in root:
                # The call has no other content that could carry what its sender has read.
                tree.place(root, "agent", Part("text", root["agent"]), lambda _: None, None, fixed=True)
            target = route.path(named)
            tree.meta = asked = Asked(route.method, f"{target}?{query}" if query else target)
            may_be_new = False
            if operation in _FIELDS:
                root["body"] = self.json_body(request.body, request.headers)
                only(body := expect(root, "body", dict), _FIELDS[operation])
                may_be_new = _name_turn(tree, root, body)
                asked.accept = "text/event-stream" if body.get("mode") == "stream" else asked.accept
                # ACP has no message ids, and a task's record needs one for each turn.
                fields = {**said_of_the_call(request.headers, body.get("metadata")), "id": str(uuid4())}
            for key in ("run", "session", "resource"):
                if key in root:
                    tree.reference(root, key, may_be_new=may_be_new)
            return tree.message(
                size=len(request.body),
                operation=operation,
                streams=asked.accept == "text/event-stream",
                task=root.get("run"),
                uses=[root["run"]] if "run" in root else [],
                session=root.get("session"),
                **fields,
            )

    def name_reply(self, request: Message, tree: Tree) -> dict[str, Any]:
        reply, reader = tree.root["body"], Reader(tree, "agent")
        match "error" if tree.meta.status >= 400 else request.operation:
            case "error":
                reader.error(reply)
            case "agents.list":
                for index in range(len(manifests := expect(reply, "agents", list))):
                    tree.keep(expect(manifests, index, dict), "name")
            case "agents.get":
                tree.keep(reply, "name")
            case "sessions.get":
                tree.meta.relink = present_session
                return {"defines": name_session(tree, reply, request.session or "")}
            case "resources.get" if "parts" in reply:
                reader.message(tree.root, "body", "history")
            case "resources.get":
                tree.record(tree.root, "body", None)
            case "runs.events":
                reader.events(reply, "events")
            case "runs.create" | "runs.get" | "runs.resume" | "runs.cancel":
                reader.run(reply)
        return _about_runs(request, reader)

    def read_events(self, request: Message) -> EventStream:
        return _Events(request, self.limits)

    def error_document(self, error: Refused, request: Message | HttpRequest) -> Json:
        code = "not_found" if error.status == 404 else "invalid_input" if error.status < 500 else "server_error"
        return {"code": code, "message": refusal_text(error)}


class _Events(EventStream):
    def __init__(self, request: Message, limits: Limits) -> None:
        self._request, self._limits = request, limits
        self._reader = Reader(Tree(None, limits), "agent")

    def feed(self, event: Event) -> Sequence[Message]:
        reader = self._reader
        with faults_of_service():
            root = expect({"event": parse_json(event.data, self._limits)}, "event", dict)
            reader.tree, reader.runs, reader.ended, reader.settled = Tree(root, self._limits), {}, [], False
            reader.event(root)
            fields = _about_runs(self._request, reader) | {"final": reader.settled, "ends_runs": reader.ended}
            return [reader.tree.message(size=len(event.data), operation=self._request.operation, **fields)]

    def end(self) -> Sequence[Message]:
        return ()


def _name_turn(tree: Tree, root: Node, body: Node) -> bool:
    """Name the places of a request that begins or resumes a run. Return whether its session may be a new one."""
    reader = Reader(tree, "caller", marks_in(body.get("metadata")))
    if "mode" in body:
        word(tree, body, "mode", "sync|async|stream", "sync, async or stream")
    if "run" in root:
        if "run_id" in body and identifier(tree, body, "run_id") != root["run"]:
            raise Fault("it is not the run in the path", "run_id")
        reader.awaited(body, "await_resume")
        return False
    word(tree, body, "agent_name", *NAME)
    reader.messages(body, "input", "input")
    session, known = take_session(tree, body)
    if session:
        root["session"] = session
    return not known


def _about_runs(request: Message, reader: Reader) -> dict[str, Any]:
    """The ids of a run and of its session come to stand for what each turn sent."""
    names = [request.task, request.session, *(name for pair in reader.runs for name in pair)] if request.id else []
    return {
        "creates": [*reader.runs],
        "defines": [*dict.fromkeys(filter(None, names))],
        "final": reader.settled or not reader.runs,
    }
