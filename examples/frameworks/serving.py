"""Serve a function over A2A, for frameworks that have no server. Install `a2a-sdk[http-server]<1` and `uvicorn`.

An agent that only makes calls needs no server, and no `listen` or `upstream`.
"""

import uvicorn
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard
from a2a.utils import new_agent_text_message


async def serve(answer):
    class Executor:
        async def execute(self, context, events):
            text = await answer(context.get_user_input())
            await events.enqueue_event(new_agent_text_message(text, context.context_id))

    about = {"name": "assistant", "description": "Reads charts.", "version": "1", "url": "http://127.0.0.1:9000/"}
    card = AgentCard(**about, capabilities={}, skills=[], default_input_modes=[], default_output_modes=[])
    app = A2AStarletteApplication(card, DefaultRequestHandler(Executor(), InMemoryTaskStore())).build()
    await uvicorn.Server(uvicorn.Config(app, port=9000)).serve()
