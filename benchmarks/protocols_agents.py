"""Agents made with the SDKs of ANP, Agora and ACP, which know nothing of partseal. None calls a model.

Run in .venv-protocols: `python -m benchmarks.protocols_agents ANP_PORT AGORA_PORT ACP_PORT`. Each repeats what it is
told, and keeps it in `SEEN`.
"""

import asyncio
import sys
import time
from datetime import timedelta
from threading import Thread

import uvicorn
from acp_sdk.models import Message, MessageAwaitRequest, MessagePart
from acp_sdk.server import Context as Run
from acp_sdk.server import MemoryStore, agent, create_app
from agora import Receiver, ReceiverServer
from agora.common.core import Conversation
from agora.common.storage import Storage
from agora.common.toolformers.base import Toolformer
from anp.openanp import AgentConfig, Context, anp_agent, interface
from fastapi import FastAPI

SEEN = []
SSN = "536-90-4399"


@anp_agent(AgentConfig(name="Clinic", did="did:wba:clinic.example", prefix="/clinic"))
class Clinic:
    @interface
    async def repeat(self, text: str) -> dict:
        """Repeats a text."""
        SEEN.append(text)
        return {"said": text}

    @interface(mode="link")
    async def get_chart(self) -> dict:
        """Gives a chart."""
        return {"chart": f"The number is {SSN}."}

    @interface
    async def note(self, text: str, ctx: Context) -> list:
        """Keeps a note in the caller's session."""
        ctx.session.set("notes", [*ctx.session.get("notes", []), text])
        return ctx.session.get("notes")


def anp_app():
    app = FastAPI()
    app.include_router(Clinic.router())
    return app


class Repeating(Conversation):
    def __init__(self, prompt, category):
        self._category, self._heard = category, []
        SEEN.append(prompt)

    def __call__(self, message, print_output=True):
        if self._category == "protocolChecking":
            return "YES"
        SEEN.append(message)
        self._heard.append(message)
        return f"The number is {SSN}." if message == "number" else "Heard: " + " / ".join(self._heard)


class NoModel(Toolformer):
    def new_conversation(self, prompt, tools, category=None):
        return Repeating(prompt, category)


class InMemory(dict, Storage):
    def save_memory(self):
        pass

    load_memory = save_memory

    def remove(self, key):
        self.pop(key, None)

    set = dict.__setitem__


def agora_app():
    return ReceiverServer(Receiver.make_default(NoModel(), storage=InMemory(), implementation_threshold=10**9)).app


@agent()
async def echo(input: list[Message], context: Run):
    """Says how much it remembers, and repeats each part."""
    SEEN.extend(part.model_dump(mode="json", exclude_none=True) for message in input for part in message.parts)
    yield MessagePart(content=f"After {len([each async for each in context.session.load_history()])} messages: ")
    for message in input:
        for part in message.parts:
            yield part


@agent()
async def spell(input: list[Message]):
    """Gives a number in pieces: as the parts of one message, or as a message each."""
    for piece in ("The number is ", SSN[:5], SSN[5:8], SSN[8:], "."):
        yield Message(parts=[MessagePart(content=piece)]) if str(input[0]) == "messages" else piece


@agent()
async def ask(input: list[Message]):
    """Waits for an answer."""
    resume = yield MessageAwaitRequest(message=Message(parts=[MessagePart(content=f"Is it {SSN}?")]))
    SEEN.append(str(resume.message))
    yield f"Thanks for: {resume.message}"


@agent()
async def linger(input: list[Message]):
    """Works until it is cancelled."""
    yield {"progress": 0}
    await asyncio.Event().wait()


class Store(MemoryStore):
    """The SDK's watchers share one event, so a busy one can miss a run's last change and wait for ever."""

    async def set(self, key, value):
        await super().set(key, value)
        self._event = asyncio.Event()

    async def watch(self, key, *, ready=None):
        if ready:
            ready.set()
        while True:
            changed = self._event
            yield await self.get(key)
            await changed.wait()


def acp_app():
    return create_app(echo, spell, ask, linger, store=Store(limit=10_000, ttl=timedelta(hours=1)))


def serve(app, port):
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error"))
    (thread := Thread(target=server.run, daemon=True)).start()
    while thread.is_alive() and not server.started:
        time.sleep(0.01)


def serve_all(anp_port, agora_port, acp_port):
    """Agora's port is the last to listen."""
    serve(anp_app(), anp_port)
    serve(acp_app(), acp_port)
    (thread := Thread(target=agora_app().run, kwargs={"port": agora_port}, daemon=True)).start()
    return thread


if __name__ == "__main__":
    serve_all(*map(int, sys.argv[1:])).join()
