"""An MCP server that the edge starts, made to answer as one over streamable HTTP would.

Over stdio a process is a session, so each session gets its own. Calls without a session share one for each caller.
"""

import asyncio
import os
import secrets
from collections.abc import Mapping, Sequence

import orjson

from partseal.model.errors import TooFast
from partseal.model.part import Json
from partseal.node.exchange import Answer, Unreachable, heavy
from partseal.node.stdio_child import Child, meta_of, whole_answer
from partseal.protocols.mcp.headers import SESSION, VERSION, is_current
from partseal.protocols.mcp.shapes import OURS
from partseal.protocols.messages import HttpRequest, Limits

MAX_PROCESSES = 16

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "TZ")


class StdioServer:
    """Takes requests as the `mcp` codec writes them. A process starts when it is first needed."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], limits: Limits) -> None:
        given = {**{name: os.environ[name] for name in _INHERITED if name in os.environ}, **env}
        self._env = {name: value for name, value in given.items() if not name.startswith("PARTSEAL_")}
        self._command, self._limits = command, limits
        self._children: dict[tuple[str, str | None], Child] = {}  # by caller and session; the last used is last
        self._running: set[asyncio.Task[None]] = set()
        self._starting = asyncio.Lock()
        self._closed = False

    async def ask(self, request: HttpRequest, caller: str) -> Answer:
        message = await heavy(len(request.body), orjson.loads, request.body) if request.method == "POST" else {}
        session = request.headers.get(SESSION)
        if message.get("method") == "initialize" and "id" in message:
            if is_current(request.headers):
                return _failure(404, message, -32601, "this revision has no initialize")
            return await self._initialize(message, caller)
        if session is None:
            if request.method != "POST":
                return whole_answer(405, headers={"allow": "POST"})
            if "method" not in message or "id" not in message:
                return whole_answer(202)
            meta = meta_of(message.get("params"))
            if not {OURS + "protocolVersion", OURS + "clientCapabilities"} <= {*meta}:
                return _failure(400, message, -32602, "without a session, _meta must state a revision and capabilities")
            if request.headers.get(VERSION, meta[OURS + "protocolVersion"]) != meta[OURS + "protocolVersion"]:
                return _failure(400, message, -32020, "the header MCP-Protocol-Version is not the revision in _meta")
            return await (await self._child(caller, None)).call(message)
        if (child := self._used(caller, session)) is None:
            return _failure(404, message, -32600, "the session has ended")
        if request.method == "DELETE":
            child.stop()
            return whole_answer(200)
        if request.method == "GET":
            return child.listen()
        if "method" in message and "id" in message:
            return await child.call(message)
        await child.tell(message)
        return whole_answer(202)

    async def close(self) -> None:
        async with self._starting:
            self._closed = True
        for child in self._children.values():
            child.stop()
        await asyncio.gather(*self._running)

    async def _initialize(self, message: Json, caller: str) -> Answer:
        child = await self._child(caller, session := secrets.token_hex(16))
        try:
            response = await child.response_to(message)
        except BaseException:
            child.stop()
            raise
        if "result" not in response:
            child.stop()
        return whole_answer(200, response, {} if child.stopped.is_set() else {SESSION: session})

    def _used(self, caller: str, session: str | None) -> Child | None:
        child = self._children.pop((caller, session), None)
        if child is None or child.stopped.is_set():
            return None
        self._children[caller, session] = child
        return child

    async def _child(self, caller: str, session: str | None) -> Child:
        async with self._starting:
            if self._closed:
                raise Unreachable("this node is stopping")
            if child := self._used(caller, session):
                return child
            self._make_room()
            try:
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.DEVNULL,  # it may hold content
                    env=self._env,
                    limit=self._limits.body,
                    start_new_session=True,
                )
            except OSError as error:
                raise Unreachable(f"the service's command cannot be started: {error.strerror}") from None
            child = self._children[caller, session] = Child(process, self._limits, in_session=session is not None)
            self._running.add(task := asyncio.create_task(child.run()))
            task.add_done_callback(self._running.discard)
            return child

    def _make_room(self) -> None:
        """Many clients never end their sessions, so the one that has been idle longest gives way."""
        self._children = {key: child for key, child in self._children.items() if not child.stopped.is_set()}
        if len(self._children) >= MAX_PROCESSES:
            idle = [
                child for child in self._children.values() if not any(call.is_read for call in child.calls.values())
            ]
            if not idle:
                raise TooFast("sessions.too-many", f"the service's {MAX_PROCESSES} processes are all at work")
            min(idle, key=lambda child: child.own_stream is not None).stop()


def _failure(status: int, message: Json, code: int, reason: str) -> Answer:
    return whole_answer(status, {"jsonrpc": "2.0", "id": message.get("id"), "error": {"code": code, "message": reason}})
