"""An agent of Google's ADK. Install `google-adk[a2a,mcp]`.

Start it with `partseal run --config edge.yaml -- python adk_agent.py`.

To state a purpose when it calls another agent, set `message.metadata = {"purpose_of_use": "treatment"}` in a
`RequestInterceptor`'s `before_request`; `a2a_request_meta_provider` writes elsewhere. ADK copies that agent's reply
into its own task's metadata, where it is labelled, sealed and withheld like the parts in it.
"""

import os

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

headers = {"Authorization": f"Bearer {os.environ['PARTSEAL_AGENT_TOKEN']}"}
ehr = StreamableHTTPConnectionParams(url=os.environ["PARTSEAL_URL_EHR"], headers=headers)
agent = LlmAgent(name="assistant", model="gemini-2.5-flash", tools=[McpToolset(connection_params=ehr)])
uvicorn.run(to_a2a(agent, port=9000), port=9000)
