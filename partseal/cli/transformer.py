"""`partseal transformer`: run a transformer's agent."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from partseal.cli.listening import bind
from partseal.cli.sdk import require_sdk
from partseal.model.errors import InputError, from_extra


def transformer(
    operations: Annotated[
        list[str],
        typer.Argument(
            metavar="OPERATION...",
            help="resize, transcode, keyframes, transcribe, deidentify, or MODULE:FUNCTION for your own.",
        ),
    ],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="A loopback address.")] = "127.0.0.1:9000",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For transcribe: a Whisper model's name or folder. Default: openai/whisper-small."
        ),
    ] = None,
    uid_key: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="For deidentify: the secret behind new UIDs, made if it is missing. "
            "Default: partseal/uid.key under $XDG_STATE_HOME or ~/.local/state.",
        ),
    ] = None,
    takes: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="A media type that it takes. Repeat it for more.")
    ] = None,
    gives: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="A media type that it gives. Repeat it for more.")
    ] = None,
    seconds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=86400,
            help="A job's time limit. Default: 30, or 60 for keyframes and 300 for transcribe and deidentify.",
        ),
    ] = None,
    memory: Annotated[int, typer.Option(min=16, metavar="MIB", help="A job's memory limit, beside its model.")] = 2048,
    jobs: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="How many jobs may run at once.")] = 1,
    reads: Annotated[
        list[Path] | None,
        typer.Option(exists=True, metavar="PATH", help="A file or folder that a job may read. Repeat it for more."),
    ] = None,
) -> None:
    """Run a transformer: an A2A agent on loopback, to put behind `partseal gateway --as NAME`."""
    from partseal.sandbox.confinement import forbid_core_dumps
    from partseal.transformers.jobs import JobLimits, Jobs
    from partseal.transformers.operations import choose

    chosen = choose(operations, takes or [], gives or [])
    if model and "transcribe" not in (operation.name for operation in chosen):
        raise InputError("--model is only for transcribe")
    # An operation's extra includes `transformer`.
    require_sdk("a transformer", next((each.extra for each in chosen if each.extra), "transformer"))
    if "deidentify" in map(str.lower, operations):
        from partseal.transformers.deidentify_key import load_key

        chosen = [each._replace(key=load_key(uid_key)) if each.name == "deidentify" else each for each in chosen]
    elif uid_key:
        raise InputError("--uid-key is only for deidentify")
    with bind(listen, loopback_because="The agent checks no caller, so only its gateway may reach it") as listener:
        with from_extra("a transformer", "transformer"):
            from partseal.transformers.agent import serve
        # Each input passes through this process too.
        forbid_core_dumps()
        limits = JobLimits(seconds, memory << 20, jobs, tuple(map(str, reads or ())))
        with suppress(KeyboardInterrupt):
            asyncio.run(serve(chosen, Jobs(chosen, limits, model), listener))
