"""`partseal run`: start an agent's edge, and then the agent with its SDKs pointed at it."""

import os
import socket
from typing import Annotated

import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption, serve_node


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The agent, and its arguments.")],
    config: ConfigOption = None,
    home: NodeHomeOption = None,
    name: NodeOption = None,
) -> None:
    """Run an agent behind its edge, without the providers' keys. Exit as the agent does."""
    from partseal.adapters.launch.environment import agent_environment
    from partseal.adapters.launch.process import AgentProcess
    from partseal.adapters.outbound import agent_token
    from partseal.keys.home import Folder
    from partseal.settings.config import load_config

    settings = load_config(config, home=home, name=name)
    if settings.outbound_listen is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            settings = settings.model_copy(update={"outbound_listen": f"127.0.0.1:{free.getsockname()[1]}"})
    folder = Folder.find(settings.home, settings.name)
    environment = agent_environment(settings, agent_token(folder), os.environ)
    with AgentProcess(command, environment, lambda: None) as agent:
        serve_node(settings, agent)
    raise typer.Exit(agent.status)
