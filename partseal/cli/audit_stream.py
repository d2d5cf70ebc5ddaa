"""`partseal audit stream`."""

import fcntl
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from pydantic import BaseModel, ValidationError
from yarl import URL

from partseal.audit.sources import Source, read_text
from partseal.audit.store import Store
from partseal.cli.audit_options import Where, grouped, record_read
from partseal.keys.atomic import atomic_write
from partseal.model.errors import BadUpstream, InputError, Refused, Unavailable
from partseal.settings.egress import http_client
from partseal.settings.values import is_loopback

if TYPE_CHECKING:
    from partseal.audit.siem import Receiver

_POLL = 0.5
_LONGEST_PAUSE = 30.0
_LOOK_AGAIN = 10.0  # seconds after which new logs, and files that were replaced, are found
_HEADER = re.compile(r"([\w-]+):\s*([ -~]+)", re.ASCII)


class _Positions(BaseModel):
    version: Literal[1] = 1
    logs: dict[str, tuple[int, str]] = {}


@grouped
def stream(
    where: Where,
    to: Annotated[str, typer.Option(help="The receiver's URL, such as https://collector.example:4318/v1/logs.")],
    position: Annotated[Path, typer.Option(help="A file that remembers how far each log has been sent.")],
    form: Annotated[
        Literal["otlp", "ocsf"],
        typer.Option("--format", case_sensitive=False, help="OTLP logs, or OCSF events one a line."),
    ] = "otlp",
    headers: Annotated[Path | None, typer.Option(help="A file of lines such as `Authorization: Bearer ...`.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Stop when all has been sent, or at the first failure.")] = False,
) -> None:
    """Send every entry to a SIEM as it is written. After an outage or a restart, go on from where it stopped."""
    from partseal.audit.siem import Receiver

    url, pause = _receiver_url(to), _POLL
    with http_client(str(url), timeout=30) as http, _alone(position), suppress(KeyboardInterrupt):
        receiver, positions = Receiver(http, str(url), form, _read_headers(headers)), _read_positions(position)
        record_read(where.at_hand(), "stream", {"to": str(url.origin())}, unrecorded=False)
        while True:
            try:
                _send(where.at_hand(), receiver, positions, position, 0 if once else _LOOK_AGAIN)
                pause = _POLL
            except (BadUpstream, Unavailable) as error:
                if once:
                    raise
                typer.echo(f"{error.reason}; trying again in {pause:g} s", err=True)
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            if once:
                return


def _send(sources: list[Source], receiver: "Receiver", positions: _Positions, path: Path, seconds: float) -> None:
    """Send until all has gone and `seconds` have passed. A log that cannot be read holds up no other."""
    from partseal.audit.siem import Position, unsent

    end, failure = time.monotonic() + seconds, None
    with ExitStack() as opened:
        stores: dict[Source, Store] = {}
        while sources:
            idle = True
            for source in [*sources]:
                name = f"{source.node} in {source.place if '://' in str(source.location) else Path(source.place).name}"
                try:
                    if source not in stores and (store := source.store()):
                        stores[source] = opened.enter_context(store)
                    before = Position(*positions.logs.get(name, ()))
                    records, after = unsent(source, stores[source], before) if source in stores else ([], before)
                except (Refused, InputError) as error:
                    failure = Unavailable("audit.unavailable", f"the log of {source.node} cannot be read: {error}")
                    sources.remove(source)
                    continue
                if records:
                    receiver.send(records)
                    idle, positions.logs[name] = False, after
                    with atomic_write(path, 0o644) as file:
                        file.write(positions.model_dump_json().encode())
            if time.monotonic() >= end and (idle or seconds):
                break
            if idle:
                time.sleep(_POLL)
    if failure:
        raise failure


def _receiver_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text.strip())
        if url.host and (url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))):
            return url
    raise InputError("--to must be an https:// URL, or http:// on loopback")


def _read_headers(path: Path | None) -> dict[str, str]:
    found = {}
    for number, line in enumerate(read_text(path, 2**20).splitlines() if path else (), 1):
        if (text := line.strip()) and not text.startswith("#"):
            if not (header := _HEADER.fullmatch(text)):
                raise InputError(f"{path}:{number}: expected `Name: value`, in ASCII")
            found[header[1].lower()] = header[2]
    return found


def _read_positions(path: Path) -> _Positions:
    try:
        return _Positions.model_validate_json(path.read_bytes()) if path.exists() else _Positions()
    except ValidationError:
        cause = "this is not a file of positions, or it needs a later partseal. With a new file, all is sent again"
        raise InputError(f"{path}: {cause}") from None


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{path}: another `audit stream` uses this file") from None
        yield
