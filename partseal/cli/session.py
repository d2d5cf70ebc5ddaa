"""`partseal session`: see what an agent has read, and clear it."""

import asyncio
import json
from typing import TYPE_CHECKING, Annotated

import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption
from partseal.cli.options import JsonOption

if TYPE_CHECKING:
    from partseal.node.sessions import Session

app = typer.Typer(no_args_is_help=True, help="See what an agent has read, which its later calls carry, and clear it.")

_TITLES = {"own": "the agent's own session", "unfinished": "unfinished work", "memory": "the agent's memory"}


@app.command("list")
def list_(
    config: ConfigOption = None, home: NodeHomeOption = None, name: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Show what was read in the agent's own session, its unfinished work and, if it remembers, its memory."""
    from partseal.adapters.launch.home import find_settings
    from partseal.node.sessions import list_sessions

    sessions = asyncio.run(list_sessions(find_settings(config, home, name)))
    _show(sessions, as_json, "In", "The agent's own session has read nothing protected, and no work is unfinished.")


@app.command()
def clear(
    config: ConfigOption = None,
    home: NodeHomeOption = None,
    name: NodeOption = None,
    own: Annotated[bool, typer.Option("--own", help="The agent's own session. This is the default.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Treat all work as finished, so that unlinked calls stop carrying it.")
    ] = False,
    memory: Annotated[bool, typer.Option("--memory", help="All that an agent with `remembers` has read.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stop labels from following what was read. Do it only once the agent itself has forgotten. It is recorded."""
    from partseal.adapters.launch.home import find_settings
    from partseal.node.sessions import KINDS, clear_sessions

    kinds = [kind for kind, wanted in zip(KINDS, (own, unfinished, memory), strict=True) if wanted] or KINDS[:1]
    sessions = asyncio.run(clear_sessions(find_settings(config, home, name), kinds, "operator"))
    _show(sessions, as_json, "Cleared", "There was nothing to clear in " + " or ".join(map(_TITLES.__getitem__, kinds)))


def _show(sessions: list["Session"], as_json: bool, verb: str, nothing: str) -> None:
    if as_json:
        said = [
            {
                "kind": kind,
                "context": context,
                "reads": [
                    {"declaration": declaration or None, "audit_id": audit_id} for declaration, audit_id in reads
                ],
            }
            for kind, context, reads, _ in sessions
        ]
        return typer.echo(json.dumps({"sessions": said}))
    for kind, context, reads, _ in sessions:
        typer.echo(f"{verb} {_TITLES[kind]} (context {context}):" + ("" if reads else " nothing protected"))
        for declaration, audit_id in reads:
            typer.echo(f"  {declaration or 'a label of its sender'}, last read at audit id {audit_id}")
    return None if sessions else typer.echo(nothing)
