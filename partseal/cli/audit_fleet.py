"""The options by which an audit command covers nodes on other machines."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partseal.audit.coverage import logs_written
from partseal.audit.sources import Remote, Source
from partseal.model.errors import InputError
from partseal.model.formula import fold

if TYPE_CHECKING:
    from partseal.settings.config import Config

_FLEET = "Other machines"

FleetConfig = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="A reviewer's settings: `home`, `as` and `peers`.", rich_help_panel=_FLEET
    ),
]
Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peer", metavar="NAME=URL", help="Ask this node, and those that it knows. Repeatable.", rich_help_panel=_FLEET
    ),
]
Reviewer = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="The principal that asks them.", rich_help_panel=_FLEET)
]


def fleet_settings(home: Path | None, config: Path | None, peers: Sequence[str], name: str | None) -> "Config | None":
    """Return a reviewer's settings, or None if only the logs at hand are meant."""
    from partseal.keys.home import Folder, is_home
    from partseal.settings.config import load_config

    alone = Folder.alone(home) if home and not is_home(home) else None
    if not (config or peers or name or (alone and _may_review(alone.policy, alone.name))):
        return None
    return load_config(config, home=home, name=name or (alone and alone.name), peers=_addresses(peers) or None)


def with_nodes_elsewhere(sources: list[Source], home: Path) -> list[Source]:
    """Mark each node that has called the authority of this home, and has left no sign of a log here."""
    from partseal.crypto.roster import AUTHORITY
    from partseal.keys.contact import read_contacts

    running = {each.name for each in read_contacts(home / AUTHORITY) if each.node}
    here = {each.node for each in sources if not each.witnessed or logs_written(each) or os.path.exists(each.location)}
    unknown = Remote("no address", (), Path(os.devnull), (), "")
    return [each._replace(remote=unknown) if each.node in running - here else each for each in sources]


def _addresses(peers: Sequence[str]) -> dict[str, str]:
    addresses: dict[str, str] = {}
    for peer in peers:
        name, _, url = map(str.strip, peer.partition("="))
        if not (name and url):
            raise InputError("--peer is like radiologist=https://HOST:PORT")
        if addresses.setdefault(fold(name), url) != url:
            raise InputError(f"--peer gives {name!r} two addresses")
    return addresses


def _may_review(path: Path, name: str) -> bool:
    """A reviewer's own folder stands for the whole fleet, so that its report never passes for a complete one."""
    from partseal.policy.language import load_policy

    with suppress(InputError, OSError):  # the log in this folder can be read without a policy
        policy = load_policy(path)
        return bool(policy.reviewers and policy.reviewers.satisfied_by(policy.principal(name).attributes))
    return False
