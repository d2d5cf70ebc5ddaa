"""A transformer as a stock a2a-sdk agent. It knows nothing of permits or keys: its gateway does.

It checks no caller, so it listens only on loopback.
"""

import logging
import socket
import uuid
from collections.abc import Sequence
from importlib.metadata import version

import orjson
import structlog
import uvicorn
from a2a import types as a2a
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import TaskStore
from a2a.utils.errors import InternalError, InvalidParamsError, TaskNotCancelableError
from google.protobuf.json_format import MessageToDict, Parse
from starlette.applications import Starlette

from partseal.content import charsets
from partseal.content.sniffing import OCTET_STREAM, canonical, is_textual, media_matches, sniff
from partseal.model.errors import Malformed, Refused, TooFast, Unavailable
from partseal.model.part import EXTENSION, Json
from partseal.transformers.jobs import Jobs
from partseal.transformers.operations import Operation, bad_parameters

MAX_BODY = 96 << 20  # a gateway's 64 MiB, in base64
_log = structlog.get_logger()


async def serve(operations: Sequence[Operation], jobs: Jobs, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. `listener` is bound, and accepts only once a job could run."""
    # The SDK's logs and tracebacks can quote a request.
    logging.getLogger("a2a").setLevel(logging.CRITICAL + 1)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    async with jobs:
        app = build_app(operations, jobs, url)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
        listener.listen()
        _log.info("listening", url=url, operations=[operation.name for operation in operations])
        await server.serve([listener])


def build_app(operations: Sequence[Operation], jobs: Jobs, url: str) -> Starlette:
    card = _card(operations, url)
    handler = DefaultRequestHandler(_Executor(operations, jobs), _NoTasks(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)]
    return Starlette(routes=routes, max_body_size=MAX_BODY)


def _card(operations: Sequence[Operation], url: str) -> a2a.AgentCard:
    """Each operation is a skill for any reader of cards, and a conversion for partseal's registry."""
    extension = a2a.AgentExtension(uri=EXTENSION)
    converts = [{"op": each.name, "from": [*each.takes], "to": [*each.gives]} for each in operations]
    extension.params.update({"converts": converts})
    return a2a.AgentCard(
        name=f"partseal transformer: {', '.join(each.name for each in operations)}",
        description=" ".join(each.description for each in operations),
        version=version("partseal"),
        supported_interfaces=[a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=a2a.AgentCapabilities(streaming=False, extensions=[extension]),
        default_input_modes=[*dict.fromkeys(mode for each in operations for mode in each.takes)],
        default_output_modes=[*dict.fromkeys(mode for each in operations for mode in each.gives)],
        skills=[
            a2a.AgentSkill(
                id=each.name,
                name=each.name,
                description=each.description,
                tags=["transform", each.name],
                input_modes=each.takes,
                output_modes=each.gives,
            )
            for each in operations
        ],
    )


class _Executor(AgentExecutor):
    """Answers with a message, since a task would carry the input in its history."""

    def __init__(self, operations: Sequence[Operation], jobs: Jobs) -> None:
        self._operations = {operation.name: operation for operation in operations}
        self._jobs = jobs

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        message = context.message or a2a.Message()
        try:
            operation, parameters = self._job(MessageToDict(message.metadata).get("transform"))
            outputs = await self._jobs.run(operation, _input(message, operation), parameters)
            parts = [_output(output, operation, message.parts[0]) for output in outputs]
        except Refused as error:
            _log.info("job refused", rule=error.rule)
            raise (InternalError if isinstance(error, Unavailable | TooFast) else InvalidParamsError)(
                str(error)
            ) from None
        finally:
            del message.parts[:]
        _log.info("job done", operation=operation.name, outputs=len(parts))
        await event_queue.enqueue_event(
            a2a.Message(message_id=str(uuid.uuid4()), role=a2a.Role.ROLE_AGENT, parts=parts)
        )

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise TaskNotCancelableError

    def _job(self, transform: Json) -> tuple[Operation, dict[str, Json]]:
        parameters = dict(transform) if isinstance(transform, dict) else {"op": transform}
        name = parameters.pop("op", None)
        if name is None and len(self._operations) == 1:
            (name,) = self._operations
        if not isinstance(name, str) or name.strip().lower() not in self._operations:
            raise bad_parameters(f"the message's metadata needs transform.op, one of: {', '.join(self._operations)}")
        for key in ("params", "parameters"):
            if isinstance(parameters.get(key), dict) and not parameters[key].keys() & parameters.keys():
                parameters |= parameters.pop(key)
        return self._operations[name.strip().lower()], parameters


class _NoTasks(TaskStore):
    """The SDK records a request that failed as a task, input and all. This store forgets it."""

    async def save(self, task: a2a.Task, context: ServerCallContext) -> None:
        return None

    async def get(self, task_id: str, context: ServerCallContext) -> a2a.Task | None:
        return None

    async def list(self, params: a2a.ListTasksRequest, context: ServerCallContext) -> a2a.ListTasksResponse:
        return a2a.ListTasksResponse()

    async def delete(self, task_id: str, context: ServerCallContext) -> None:
        return None


def _input(message: a2a.Message, operation: Operation) -> bytes:
    if len(message.parts) != 1 or (kind := message.parts[0].WhichOneof("content")) in (None, "url"):
        raise Malformed("transform.input", "a job takes exactly one part, which holds its content and is not a URL")
    part = message.parts[0]
    if kind == "raw":
        data, default = part.raw, OCTET_STREAM
    elif kind == "text":
        data, default = part.text.encode(), "text/plain"
    else:
        data, default = orjson.dumps(MessageToDict(part.data)), "application/json"
    stated = canonical(part.media_type) or default
    types = sniff(data, stated) or (stated,)
    if not all(any(media_matches(pattern, each) for pattern in operation.takes) for each in types):
        raise Malformed("transform.input", f"{operation.name} takes {', '.join(operation.takes)}")
    if operation.keeps_type and kind == "raw" and (text := charsets.read(data, part.media_type).text) is not None:
        return text.encode(errors="surrogateescape")
    return bytes(data)


def _output(output: bytes | str, operation: Operation, given: a2a.Part) -> a2a.Part:
    if operation.keeps_type and isinstance(output, str):
        stated = canonical(given.media_type)
        part = a2a.Part(text=output, media_type=stated if is_textual(stated) else "")
        if given.HasField("data"):
            Parse(output, part.data)
        return part
    named = [each for each in operation.gives if "*" not in each]
    if isinstance(output, str):
        part = a2a.Part(text=output, media_type=next(filter(is_textual, named), "text/plain"))
    else:
        first = canonical(named[0]) if named else OCTET_STREAM
        part = a2a.Part(raw=output, media_type=(*sniff(output, first), first)[0])
    if not any(media_matches(pattern, part.media_type) for pattern in operation.gives):
        raise Malformed("transform.output", f"{operation.name} gives only {', '.join(operation.gives)}")
    return part
