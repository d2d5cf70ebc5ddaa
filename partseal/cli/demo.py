"""`partseal demo`: run a scenario with real processes, and check what happened."""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from rich.console import Console

from partseal.cli.options import JsonOption
from partseal.cli.sdk import require_sdk
from partseal.demo.checks import Check, show
from partseal.model.errors import InputError, from_extra


class Scenario(StrEnum):
    HOSPITAL = "hospital"
    INJECTION = "injection"
    LIVE_CALL = "live-call"
    CUSTOMER_SERVICE = "customer-service"
    ROUTING = "routing"
    SAFETY_TECH = "safety-tech"


_AFTER_HOSPITAL = (Scenario.INJECTION, Scenario.LIVE_CALL)


def demo(
    scenario: Annotated[
        Scenario | None, typer.Option(help="Run this story alone. By default: hospital, injection and live-call.")
    ] = None,
    scan: Annotated[Path | None, typer.Option(metavar="FILE", help="A DICOM file for the hospital scenario.")] = None,
    keep: Annotated[Path | None, typer.Option(metavar="DIR", help="Leave the set-up and the logs here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run real agents and nodes on loopback. Exit 1 if anything that should hold does not."""
    started, first = time.monotonic(), scenario or Scenario.HOSPITAL
    others = _AFTER_HOSPITAL if scenario is None else ()
    if scan is not None and first is not Scenario.HOSPITAL:
        raise InputError("--scan goes with the hospital scenario only")
    console = Console(highlight=False, quiet=as_json)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    # So that the scenario's processes end with this one.
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with _folder(keep) as folder:
            checks = _play(first, folder, console, **({"scan": scan} if scan else {}))
            for each in others:
                checks += _play(each, folder / each, console)
    finally:
        signal.signal(signal.SIGTERM, before)
    seconds, failed = time.monotonic() - started, sum(not check.held for check in checks)
    if as_json:
        report = {"scenario": first, "seconds": round(seconds, 1), "checks": [check._asdict() for check in checks]}
        typer.echo(json.dumps(report))
    console.print(f"{len(checks) - failed} of {len(checks)} checks held, in {seconds:.1f} s.")
    if keep is not None:
        for home in [keep / "home", *(keep / each / "home" for each in others)]:
            console.print(f"Look around: partseal audit query --home {home}", markup=False, soft_wrap=True)
    if scenario is Scenario.CUSTOMER_SERVICE and len(checks) > 1:
        where = f"are in {keep / 'pictures'}" if keep else "were thrown away: to keep them, run again with --keep DIR"
        console.print(f"The pictures of what each party saw {where}", markup=False, soft_wrap=True)
    if failed or not checks:
        raise typer.Exit(1)


def _play(scenario: Scenario, folder: Path, console: Console, **options: Path) -> list[Check]:
    require_sdk("the demo", "demo")
    with from_extra("the demo", "demo"):
        # Its agents and nodes import these in processes of their own.
        for module in ("fastapi", "networkx"):
            import_module(module)
        story = import_module(f"partseal.demo.{scenario.name.lower()}")
    try:
        checks: list[Check] = story.run(folder, console, **options)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        checks = [Check("The scenario runs to its end", False, f"{type(error).__name__}: {error}")]
    show(console, checks)
    return checks


@contextmanager
def _folder(keep: Path | None) -> Iterator[Path]:
    if keep is None:
        with TemporaryDirectory(prefix="partseal-demo-") as temporary:
            yield Path(temporary)
    elif keep.exists() and not (keep.is_dir() and not any(keep.iterdir())):
        raise InputError(f"{keep}: --keep needs a new or empty folder")
    else:
        keep.mkdir(parents=True, exist_ok=True)
        yield keep.resolve()
