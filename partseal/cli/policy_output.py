"""What the `partseal policy` commands share: an engine for the length of a command, and safe printing."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import typer

from partseal.policy.document import shown
from partseal.policy.engine import Engine, start_engine
from partseal.policy.language import Policy
from partseal.policy.lookalikes import lookalikes

PolicyArgument = Annotated[Path, typer.Argument(help="A policy, in YAML or JSON.")]
OpaOption = Annotated[str | None, typer.Option(metavar="URL", help="Let this OPA server decide.")]


@asynccontextmanager
async def running(policy: Policy, opa_url: str | None = None, *, warn: bool = True) -> AsyncIterator[Engine]:
    if warn:
        warn_of_lookalikes(policy)
    engine = await start_engine(policy, opa_url)
    try:
        yield engine
    finally:
        await engine.close()


def warn_of_lookalikes(policy: Policy) -> None:
    for each in lookalikes(policy):
        typer.echo(each._replace(cause=f"warning: {each.cause}"), err=True)


def say(*lines: str, colour: str | None = None) -> None:
    """Print lines that may hold users' text."""
    for line in lines:
        typer.secho(shown(line, len(line)), fg=colour)


def report(as_json: bool, value: object, *lines: str) -> None:
    if as_json:
        typer.echo(json.dumps(value, indent=2))
    else:
        say(*lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
