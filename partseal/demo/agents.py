"""Stock a2a-sdk agents for the scenarios. Each saves the parts that it is given, so that the checks can look.

Run as `python -m partseal.demo.agents NAME FOLDER`, with `--port` on plain HTTP, or `--config` with the middleware.
"""

import argparse
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
import uvicorn
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    Message,
    Part,
    Role,
    SendMessageRequest,
    Task,
)
from fastapi import FastAPI
from google.protobuf.json_format import MessageToDict, ParseDict

import partseal

Work = Callable[[Message], Awaitable[Sequence[Part]]]

trace_headers: ContextVar[dict[str, str]] = ContextVar("trace headers")
"""The W3C trace header of the call that is being worked on, to pass on as OpenTelemetry would."""


class _Executor(AgentExecutor):
    def __init__(self, work: Work) -> None:
        self._work = work

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        if context.message is None:
            return
        headers = context.call_context.state["headers"]
        trace_headers.set({name: value for name, value in headers.items() if name == "traceparent"})
        task = context.current_task or new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.add_artifact(list(await self._work(context.message)), last_chunk=True)
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id or "", context.context_id or "").cancel()


def stock_app(
    name: str, url: str, work: Work | AgentExecutor, accepts: Sequence[str] = ("*/*",), **options: Any
) -> FastAPI:
    """Return an A2A agent that knows nothing of partseal. What `Work` gives for a message is its one artifact."""
    card = AgentCard(
        name=name,
        description=f"The demo's {name}.",
        version="1.0.0",
        supported_interfaces=[
            AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0"),
            AgentInterface(url=f"{url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
        ],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=accepts,
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="take", name="take", description="Takes a message.", tags=["demo"])],
    )
    executor = work if isinstance(work, AgentExecutor) else _Executor(work)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
    return FastAPI(routes=[*routes, *create_rest_routes(handler, path_prefix="/rest")], openapi_url=None, **options)


async def send(
    http: httpx.AsyncClient, url: str, parts: Iterable[Part], metadata: Mapping[str, Any], message_id: str | None = None
) -> Task:
    """Send a message with the stock client, and return the finished task."""
    client = await create_client(url, ClientConfig(httpx_client=http, streaming=False))
    message = Message(message_id=message_id or str(uuid4()), role=Role.ROLE_USER, parts=parts, metadata=dict(metadata))
    (answer,) = [each async for each in client.send_message(SendMessageRequest(message=message))]
    return answer.task


def save(folder: Path, name: str, message: Message) -> None:
    with (folder / "received" / f"{name}.jsonl").open("a") as kept:
        kept.write(json.dumps(MessageToDict(message)) + "\n")


def received(folder: Path, name: str) -> list[Message]:
    """Return the messages that the agent `name` was given, in order."""
    path = folder / "received" / f"{name}.jsonl"
    return [ParseDict(json.loads(line), Message()) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--accepts", nargs="+", default=["*/*"])
    parser.add_argument("--passes", nargs="+", default=[], help="who gets each sealed part, in order")
    given = parser.parse_args()
    http = httpx.AsyncClient(transport=partseal.PartsealTransport(config=given.config)) if given.passes else None

    async def work(message: Message) -> list[Part]:
        save(given.folder, given.name, message)
        answer = [Part(text=f"{given.name} took {len(message.parts)} part(s).")]
        sealed = [part for part in message.parts if part.media_type == "application/vnd.partseal.sealed"]
        for part, reader in zip(sealed, given.passes, strict=False):
            if http is not None:
                task = await send(http, f"partseal://{reader}", [part], MessageToDict(message.metadata))
                answer += task.artifacts[0].parts
        return answer

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if http is not None:
            await http.aclose()

    app = stock_app(given.name, f"http://127.0.0.1:{given.port or 80}", work, given.accepts, lifespan=lifespan)
    serve_agent(app, given.port, given.config)


def serve_agent(app: FastAPI, port: int, config: Path | None) -> None:
    """Serve the app bare on loopback or, given a node's settings, with the middleware as its edge."""
    if config is None:
        uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
    else:
        app.add_middleware(partseal.PartsealMiddleware, config=config)
        partseal.serve(app, config=config)


if __name__ == "__main__":
    main()
