"""`partseal run`: start an agent's edge, and then the agent with its SDKs pointed at it."""

import asyncio
import fcntl
import logging
import os
import socket
from typing import TYPE_CHECKING, Annotated, BinaryIO

import structlog
import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption, serve_node

if TYPE_CHECKING:
    from partseal.settings.config import Config


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The agent, and its arguments.")],
    config: ConfigOption = None,
    home: NodeHomeOption = None,
    name: NodeOption = None,
) -> None:
    """Run an agent behind its edge, without the providers' keys. Exit as the agent does.

    With no options, it keeps a starter policy and the log in ./.partseal, and finds the providers in the environment.
    """
    from partseal.adapters.launch.console import Console
    from partseal.adapters.launch.environment import agent_environment
    from partseal.adapters.launch.home import own_home, prepare
    from partseal.adapters.launch.process import AgentProcess, check_program
    from partseal.adapters.launch.trust import trust_in_edge
    from partseal.adapters.outbound import agent_token
    from partseal.keys.home import Folder
    from partseal.node.watchers import watchers
    from partseal.settings.config import load_config

    check_program(command[0])
    place = own_home(config, home, name)
    settings, is_new = prepare(place, name) if place else (load_config(config, home=home, name=name), False)
    if settings.outbound_listen is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            settings = settings.model_copy(update={"outbound_listen": f"127.0.0.1:{free.getsockname()[1]}"})
    folder = Folder.find(settings.home, settings.name)
    environment = agent_environment(settings, agent_token(folder), os.environ, every_sdk=place is not None)
    environment |= trust_in_edge(settings, folder, environment)
    in_use = {*environment, *(each.key_env for each in settings.services.values())}
    hidden = sorted(variable for variable, value in os.environ.items() if value and variable not in in_use)
    console = Console(settings)
    # The terminal is the agent's, so the node's routine lines stay out of it.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))

    def before() -> None:
        _begin_session(settings, lock)
        console.introduce(hidden, is_new=is_new)

    with (folder.path / "agent.token").open("rb") as lock, AgentProcess(command, environment, before) as agent:
        watchers.append(console)
        try:
            serve_node(settings, agent)
        finally:
            watchers.remove(console)
    raise typer.Exit(agent.status)


def _begin_session(settings: "Config", lock: BinaryIO) -> None:
    """Clear the agent's own session, unless an agent that has read it may still run: here, or at another replica."""
    from partseal.node.sessions import clear_sessions
    from partseal.settings.values import is_url

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        alone = not is_url(settings.state or "")
    except BlockingIOError:
        alone = False
    if alone:
        asyncio.run(clear_sessions(settings, ["own"], "run"))
    else:
        structlog.get_logger("partseal").warning("keeping the agent's own session, which another agent may share")
    fcntl.flock(lock, fcntl.LOCK_SH)
