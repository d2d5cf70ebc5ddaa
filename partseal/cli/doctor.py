"""`partseal doctor`: check a set-up, and say what to do."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption
from partseal.cli.options import JsonOption
from partseal.cli.policy_output import counted, report, say
from partseal.model.errors import InputError

if TYPE_CHECKING:
    from partseal.settings.config import Config

_COLOURS = {"ok": None, "warning": "yellow", "fault": "red"}


def doctor(
    config: ConfigOption = None, home: NodeHomeOption = None, name: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Check a node's keys, clocks, stores and peers, and whether its agent can be reached without it.

    It changes nothing, and exits 1 on a fault. With no options, it checks what `partseal run` made here.
    """
    from partseal.adapters.doctor.examination import examine
    from partseal.adapters.doctor.findings import fault

    try:
        nodes, found = _nodes(config, home, name), []
    except InputError as error:
        nodes, found = [], [fault("settings", error, "nothing else can be checked until that is mended")]
    # The stores would log what the report is about to say.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    for settings in nodes:
        prefix = f"{settings.name}: " * (len(nodes) > 1)
        found += (each._replace(text=prefix + each.text) for each in asyncio.run(examine(settings)))
    faults, warnings = (sum(each.status == status for each in found) for status in ("fault", "warning"))
    if as_json:
        report(True, {"faults": faults, "warnings": warnings, "checks": [each._asdict() for each in found]})
    else:
        for each in found:
            say(f"{each.status:8}{each.check:12}{each.text}", colour=_COLOURS[each.status])
            say(*[f"{'':20}what to do: {each.advice}"] * bool(each.advice))
        say(f"{counted(faults, 'fault')}, {counted(warnings, 'warning')}")
    raise typer.Exit(2 if not nodes else 1 if faults else 0)


def _nodes(config: Path | None, home: Path | None, name: str | None) -> list["Config"]:
    """A home without a name stands for every principal whose folder is in it."""
    from partseal.adapters.launch.home import find_settings, own_home
    from partseal.crypto.roster import AUTHORITY
    from partseal.keys.home import logs

    names: list[str] = []
    if home and not (config or name or os.environ.get("PARTSEAL_AS") or own_home(None, home, None)):
        names = [each.node for each in logs(home) if each.node != AUTHORITY and each.path.parent.is_dir()]
    return [find_settings(None, home, each) for each in names] or [find_settings(config, home, name)]
