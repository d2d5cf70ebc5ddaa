"""A Strands agent. Install `strands-agents[a2a,openai]`.

Start it with `partseal run --config edge.yaml -- python strands_agent.py`.

Name the model, since the default is Bedrock, which does not go through the edge. Strands' `A2AAgent` has no setting
for metadata, and so cannot state a purpose. Strands keeps each token in the task's history, so an answer of more than
about 16,000 tokens cannot be fetched whole unless you raise `max-parts`, and between nodes never one of over 32,000.
"""

import os

from strands import Agent
from strands.models.openai import OpenAIModel
from strands.multiagent.a2a import A2AServer
from strands.tools.mcp import MCPClient

headers = {"Authorization": f"Bearer {os.environ['PARTSEAL_AGENT_TOKEN']}"}
ehr = MCPClient(url=os.environ["PARTSEAL_URL_EHR"], headers=headers)


def assistant(context_id):
    return Agent(OpenAIModel(model_id="gpt-5"), tools=[ehr], description="Reads charts.", callback_handler=None)


A2AServer(agent_factory=assistant, port=9000).serve()
