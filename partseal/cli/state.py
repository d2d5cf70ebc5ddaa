"""`partseal state`: look at a node's state store, and accept that it lost records."""

import asyncio
import json
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption, NodeOption
from partseal.cli.options import JsonOption

if TYPE_CHECKING:
    from partseal.keys.home import Folder
    from partseal.settings.config import Config

app = typer.Typer(no_args_is_help=True, help="Look after a node's replay records, task owners and rate limits.")


@app.command()
def status(
    config: ConfigOption = None, home: NodeHomeOption = None, name: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Say whether the store answers and has all its records. Exit 1 while plain peers are refused."""
    from partseal.settings.config import load_config

    settings = load_config(config, home=home, name=name)
    place, lost_at = asyncio.run(_check_store(settings, accept=False))
    until = lost_at and min(lost_at, time.time()) + settings.limits.replay_window
    refusing = bool(until and until > time.time())
    if as_json:
        typer.echo(json.dumps({"store": place, "lost_at": _iso_time(lost_at), "refusing_plain_peers": refusing}))
    elif refusing:
        typer.echo(f"{place} was found to have lost records at {_iso_time(lost_at)}.")
        typer.echo(f"Plain peers get 503 until {_iso_time(until)}, or until `partseal state accept-loss`.")
    else:
        typer.echo(f"{place} answers, and has lost nothing that is still in the replay window.")
    raise typer.Exit(int(refusing))


@app.command("accept-loss")
def accept_loss(
    config: ConfigOption = None, home: NodeHomeOption = None, name: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Serve plain peers again after the store came back empty. A message from before the loss can then run twice."""
    from partseal.settings.config import load_config

    place, lost_at = asyncio.run(_check_store(load_config(config, home=home, name=name), accept=True))
    if as_json:
        typer.echo(json.dumps({"store": place, "lost_at": _iso_time(lost_at), "accepted": lost_at is not None}))
    elif lost_at:
        typer.echo(
            f"Accepted the loss of {_iso_time(lost_at)} in {place}. An earlier message can now run a second time."
        )
    else:
        typer.echo(f"{place} has no loss to accept.")


async def _check_store(config: "Config", *, accept: bool) -> tuple[str, float | None]:
    from partseal.keys.home import Folder
    from partseal.state import open_store
    from partseal.state.backend import unavailable

    folder = Folder.find(config.home, config.name)
    store = await open_store(config.state or folder.state_db, folder.name, remember_in=folder.state_db.parent)
    try:
        if not store.healthy:
            raise unavailable(f"at {store.place} does not answer")
        lost_at = store.lost_at
        if accept and lost_at:
            _record(config, folder, lost_at)
            await store.accept_loss()
        return store.place, lost_at
    finally:
        await store.close()


def _record(config: "Config", folder: "Folder", lost_at: float) -> None:
    from partseal.audit.entry import Entry
    from partseal.audit.log import AuditLog

    keys = folder.keyring()
    with AuditLog.open(
        config.audit or folder.audit_db,
        node=folder.name,
        signing_seed=keys.signing.seed,
        digest_key=keys.digest_key,
        remember_in=folder.path,
    ) as log:
        log.record_now(Entry("state-loss-accepted", "allow", detail={"lost_at": str(_iso_time(lost_at))}))


def _iso_time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")
