"""An agent of OpenAI's Agents SDK. Install `openai-agents`, and what `serving.py` needs.

Start it with `partseal run --config edge.yaml -- python openai_agent.py`.
"""

import asyncio
import os

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp
from serving import serve


async def main():
    headers = {"Authorization": f"Bearer {os.environ['PARTSEAL_AGENT_TOKEN']}"}
    async with MCPServerStreamableHttp({"url": os.environ["PARTSEAL_URL_EHR"], "headers": headers}) as ehr:
        agent = Agent("assistant", model="gpt-5", mcp_servers=[ehr])

        async def answer(question):
            return (await Runner.run(agent, question)).final_output

        await serve(answer)


asyncio.run(main())
