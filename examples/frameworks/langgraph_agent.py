"""A LangGraph agent. Install `langchain[mcp,openai]`, and what `serving.py` needs.

Start it with `partseal run --config edge.yaml -- python langgraph_agent.py`.
"""

import asyncio
import os

from fastmcp import Client
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from serving import serve


async def main():
    async with MCPAdapter(Client(os.environ["PARTSEAL_URL_EHR"], auth=os.environ["PARTSEAL_AGENT_TOKEN"])) as ehr:
        agent = create_agent("openai:gpt-5", await ehr.list_tools())

        async def answer(question):
            return (await agent.ainvoke({"messages": [question]}))["messages"][-1].text

        await serve(answer)


asyncio.run(main())
