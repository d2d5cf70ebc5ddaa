"""Agents of Strands. Only the model is the tests' own."""

import base64
import json

from a2a.client import A2AClientError, ClientConfig
from strands import Agent, tool
from strands.agent.a2a_agent import A2AAgent
from strands.models import Model
from strands.multiagent.a2a import A2AServer


class Scripted(Model):
    """Streams `says`, a token for each part. Given a tool, it asks that the question, and says the result instead."""

    def __init__(self, says, prompts):
        self.says, self.prompts = says, prompts

    async def stream(self, messages, tool_specs=None, *_, **__):
        blocks = messages[-1]["content"]
        yield {"messageStart": {"role": "assistant"}}
        if "toolResult" in blocks[0]:
            says = blocks[0]["toolResult"]["content"]
        else:
            says = self.says
            self.prompts.extend(map(written, blocks))
        if tool_specs and not says:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "1", "name": "consult"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps({"question": blocks[0]["text"]})}}}}
        for token in says:
            yield {"contentBlockDelta": {"delta": token}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if says else "tool_use"}}

    def get_config(self):
        return {}

    update_config = structured_output = None  # abstract, and never called


async def serve(port, prompts, says=(), consults=None, as_artifact=False):
    @tool
    async def consult(question: str) -> str:
        """Ask the next agent."""
        return str(await remote(*consults).invoke_async(question))

    def agent(context_id):
        tools = [consult] if consults else []
        return Agent(Scripted(says, prompts), tools=tools, name="agent", description="Answers.", callback_handler=None)

    return A2AServer(agent_factory=agent, port=port, enable_a2a_compliant_streaming=as_artifact).to_starlette_app()


async def ask(peer, parts, streams=True):
    """Strands streams whenever the agent's card allows it."""
    answer = {"parts": [], "error": None, "events": []}
    try:
        async for event in remote(*peer).stream_async([*map(read, parts)]):
            if "result" in event:
                answer["parts"] = event["result"].message["content"]
            else:
                task, update = event["event"]
                answer["events"].append((update or task).model_dump(mode="json", exclude_none=True))
    except A2AClientError as error:
        answer["error"] = str(error)
    return answer


def remote(url, http):
    return A2AAgent(url, client_config=ClientConfig(httpx_client=http))


def read(part):
    if "text" in part:
        return part
    kind, form = part["mediaType"].split("/")
    return {kind: {"format": form, "source": {"bytes": base64.b64decode(part["raw"])}}}


def written(block):
    if "text" in block:
        return block
    ((kind, file),) = block.items()
    return {"raw": base64.b64encode(file["source"]["bytes"]).decode(), "mediaType": f"{kind}/{file['format']}"}
