"""The `partseal` command. Exit 0 is success, 1 a negative answer, and 2 bad usage or input."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from partseal.model.errors import InputError, PartsealError, Refused
from partseal.node.logs import configure_logging

# Each command's module is imported only when it is used, so that `partseal seal` does not wait for a web framework.
# The value is `module:attribute`, where the attribute is a function or a typer.Typer.
_COMMANDS = {
    "demo": "demo:demo",
    "init": "init:init",
    "gateway": "gateway:gateway",
    "join": "join:join",
    "run": "run:run",
    "doctor": "doctor:doctor",
    "policy": "policy:app",
    "route": "route:route",
    "seal": "files:seal",
    "open": "files:open_sealed",
    "inspect": "files:inspect",
    "authority": "authority:app",
    "transformer": "transformer:transformer",
    "audit": "audit:app",
    "phi": "phi:app",
    "probe": "probe:probe",
    "session": "session:app",
    "state": "state:app",
}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        module, attribute = _COMMANDS[cmd_name].split(":")
        target = getattr(import_module(f"partseal.cli.{module}"), attribute)
        holder = typer.Typer(add_completion=False)
        if isinstance(target, typer.Typer):
            holder.add_typer(target, name=cmd_name)
        else:
            holder.command(cmd_name)(target)
        return typer.main.get_group(holder).commands[cmd_name]


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"partseal {version('partseal')}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_version, help="Show the version.")) -> None:
    """Per-part policy, sealing and audit for agent-to-agent traffic."""


def main(arguments: list[str] | None = None) -> None:
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except PartsealError as error:
        print(error, file=sys.stderr)
        sys.exit(1 if isinstance(error, Refused) else 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{place}{error.strerror or type(error).__name__}", file=sys.stderr)
        sys.exit(2)


def _run(arguments: list[str]) -> None:
    _refuse_empty(arguments)
    # Left to itself, structlog writes to standard output, in among a report or an opened file.
    configure_logging()
    try:
        app(arguments, prog_name="partseal")
    except SystemExit as stop:
        # typer and rich exit with 1 on a closed pipe, which here would mean "denied" or "tampered with".
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        if sys.stdout is not None:
            sys.stdout.flush()
        raise


def _refuse_empty(arguments: list[str]) -> None:
    """An empty argument is most likely an unset shell variable, and as a path it would mean the current folder."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument == "--":
            return
        option, equals, value = argument.partition("=")
        if not argument or (option.startswith("--") and equals and not value):
            name = option or (before if before.startswith("--") else "an argument")
            raise InputError(f"{name} is empty; is a shell variable not set?")
