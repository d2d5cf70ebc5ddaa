"""Agents of Google's ADK. Only the model is the tests' own."""

import base64
from typing import Any

from a2a.client import ClientConfig, ClientFactory
from a2a.types import AgentCapabilities
from google.adk.a2a.agent import A2aRemoteAgentConfig, RemoteA2aAgent, RequestInterceptor
from google.adk.a2a.utils.agent_card_builder import AgentCardBuilder
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types


class Scripted(BaseLlm):
    says: list
    prompts: Any

    async def generate_content_async(self, llm_request, stream=False):
        self.prompts.extend(written(part) for content in llm_request.contents for part in content.parts)
        yield LlmResponse(content=types.Content(role="model", parts=[*map(read, self.says)]))


class Handing(BaseLlm):
    """A model that hands every question to the sub-agent."""

    async def generate_content_async(self, llm_request, stream=False):
        call = types.Part.from_function_call(name="transfer_to_agent", args={"agent_name": "remote"})
        yield LlmResponse(content=types.Content(role="model", parts=[call]))


async def serve(port, prompts, says=(), consults=None, purpose=None):
    if consults:
        agent = LlmAgent(name="agent", model=Handing(model="scripted"), sub_agents=[remote(*consults, purpose)])
    else:
        agent = LlmAgent(name="agent", model=Scripted(model="scripted", says=says, prompts=prompts))
    card = AgentCardBuilder(
        agent=agent, rpc_url=f"http://127.0.0.1:{port}/", capabilities=AgentCapabilities(streaming=True)
    )
    return to_a2a(agent, agent_card=await card.build())


async def ask(peer, parts, purpose=None, streams=False, after=None):
    """`after` gives the parts of an earlier question in the same session."""
    runner = InMemoryRunner(remote(*peer, purpose, streams))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="user")
    events = []
    for turn in filter(None, (after, parts)):
        question = types.Content(role="user", parts=[*map(read, turn)])
        events += [each async for each in runner.run_async(user_id="user", session_id=session.id, new_message=question)]
    answers = [event.content.parts for event in events if event.content and event.content.parts]
    return {
        "parts": [written(part) for part in answers[-1]] if answers else [],
        "error": events[-1].error_message,
        "events": [(event.custom_metadata or {}).get("a2a:response") for event in events],
    }


def remote(url, http, purpose, streams=False):
    async def state_purpose(context, message, parameters):
        message.metadata = {"purpose_of_use": purpose}
        return message, parameters

    interceptors = [RequestInterceptor(before_request=state_purpose)] if purpose else []
    return RemoteA2aAgent(
        "remote",
        f"{url}.well-known/agent-card.json",
        description="The next agent.",
        httpx_client=http,
        a2a_client_factory=ClientFactory(ClientConfig(httpx_client=http, streaming=True)) if streams else None,
        config=A2aRemoteAgentConfig(request_interceptors=interceptors),
    )


def read(part):
    if "text" in part:
        return types.Part(text=part["text"])
    return types.Part.from_bytes(data=base64.b64decode(part["raw"]), mime_type=part["mediaType"])


def written(part):
    if part.inline_data is None:
        return {"text": part.text}
    return {"raw": base64.b64encode(part.inline_data.data).decode(), "mediaType": part.inline_data.mime_type}
