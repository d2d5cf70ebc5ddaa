"""The audit log and the state store. Opening a SQLite file writes beside it, so a copy of it is opened."""

import asyncio
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from partseal.adapters.doctor.findings import Finding, fault, ok, warning
from partseal.adapters.doctor.keys import SET_THE_CLOCK
from partseal.audit.backends import open_store
from partseal.audit.seen import Lost, Seen, require_held
from partseal.audit.store import Absent
from partseal.keys.home import Folder
from partseal.model.errors import MissingExtra, PartsealError, Refused
from partseal.settings.config import Config
from partseal.settings.values import is_url
from partseal.state.sqlite import Sqlite
from partseal.state.store import Store
from partseal.state.watermark import Watermark

_LARGEST_COPY = 512 << 20
_LEAST_FREE = 64 << 20
_TIMEOUT = 5
_LOG_LOST = "put it back from a backup, or go on without it with `partseal audit accept-loss`"
_STATE_LOST = "put it back; or move what is left aside, start the node, and run `partseal state accept-loss`"


def audit(config: Config, folder: Folder) -> Iterator[Finding]:
    location = config.audit or folder.audit_db
    in_file = not is_url(str(location))
    if in_file and (found := _about_file("audit", Path(location))):
        yield found
        return
    known = 0
    try:
        mark = Seen(location, folder.name, folder.path).stored()
        known = mark.entries
        with _copied(location) as copy, open_store(copy, folder.name) as store:
            store.read_through()
            require_held(store, mark)
            size = store.size()
            newest = store.run("SELECT time FROM entries WHERE number = ?", size)
    except Absent:
        yield (
            fault("audit", f"the log is gone, with {known:,} entries", _LOG_LOST)
            if known
            else ok("audit", "no log yet")
        )
    except Lost as lost:
        yield fault("audit", lost.what, _LOG_LOST)
    except (PartsealError, sqlite3.Error) as error:
        cause = error.reason if isinstance(error, Refused) else str(error)
        if in_file:
            yield fault("audit", f"{location} cannot be read: {cause.rpartition('copy.db: ')[2]}", _LOG_LOST)
        else:
            yield fault("audit", cause, "start the database, or mend its URL in `audit`")
    else:
        yield ok("audit", f"the log has {size:,} entries; `partseal audit verify` checks their signatures")
        if newest and (ahead := newest[0][0] / 1e6 - time.time()) > config.limits.clock_skew:
            yield fault("clock", f"the log's last entry was made {ahead:,.0f} seconds from now", SET_THE_CLOCK)


async def state(config: Config, folder: Folder) -> AsyncIterator[Finding]:
    location = config.state or folder.state_db
    if is_url(str(location)):
        yield await _valkey(str(location), config)
        return
    path = Path(location).absolute()  # noqa: ASYNC240
    if found := _about_file("state", path):
        yield found
        return
    try:
        watermark = Watermark(None, "")
        watermark.position = Watermark(folder.state_db.parent, f"{folder.name} {path}").position
        with _copied(path) as copy:
            store = Store(backend := Sqlite(Path(copy), folder.name), watermark)
            try:
                await backend.open()
                await store.tick()
            finally:
                await store.close()
    except (PartsealError, sqlite3.Error) as error:
        yield fault("state", f"{path} cannot be read: {str(error).rpartition('copy.db: ')[2]}", _STATE_LOST)
        return
    if store.failure or store.lost_at:
        yield fault("state", f"{path} {store.failure or 'has lost records'}", _STATE_LOST)
    else:
        yield ok("state", "the store is whole" if path.exists() else "no store yet")


async def _valkey(url: str, config: Config) -> Finding:
    """A node's own way in writes to the server, so this only asks about it."""
    try:
        from valkey.asyncio import from_url
        from valkey.exceptions import ValkeyError
    except ImportError:
        return fault("state", MissingExtra("state in Valkey", "fleet"), "install it")
    try:
        async with asyncio.timeout(_TIMEOUT), from_url(url) as client:  # type: ignore[no-untyped-call]
            facts, (now, _) = await client.info(), await client.time()
    except (ValkeyError, OSError, ValueError, TypeError) as error:
        # Only the type: the text may repeat the URL, with its password.
        return fault(
            "state", f"Valkey does not answer ({type(error).__name__})", "start it, or mend the URL in `state`"
        )
    if facts.get("maxmemory") and facts.get("maxmemory_policy") != "noeviction":
        return fault("state", "Valkey may evict records", "set its maxmemory-policy to noeviction")
    if facts.get("role") != "master":
        return fault("state", "this Valkey server is a replica", "name the primary in `state`")
    if abs(apart := now - time.time()) > config.limits.clock_skew:
        return fault("clock", f"Valkey's clock is {abs(apart):,.0f} seconds from this machine's", SET_THE_CLOCK)
    return ok("state", "Valkey answers, and evicts nothing")


def _about_file(check: str, path: Path) -> Finding | None:
    if path.is_dir() or not path.parent.is_dir():
        cause = "is a folder" if path.is_dir() else "lies in no folder that exists"
        return fault(check, f"{path} {cause}", f"make its folder, or name another file in `{check}`")
    if stuck := [each for each in (path.parent, path) if each.exists() and not os.access(each, os.R_OK | os.W_OK)]:
        return fault(check, f"this user cannot write {stuck[0]}", "run this as the node's user, or give it the file")
    if (free := shutil.disk_usage(path.parent).free) < _LEAST_FREE:
        return fault(check, f"the disk of {path} has {free >> 20} MiB left", "make room: a full disk stops all calls")
    if path.exists() and path.stat().st_size > _LARGEST_COPY:
        advice = "run `partseal audit verify`" if check == "audit" else "ask the running node's /readyz"
        return warning(check, f"{path} is too large to be checked here", advice)
    return None


@contextmanager
def _copied(location: str | Path) -> Iterator[str | Path]:
    if is_url(str(location)):
        yield location
        return
    with tempfile.TemporaryDirectory() as folder:
        path, copy = Path(location).resolve(), Path(folder, "copy.db")
        if path.exists() and Path(f"{path}-wal").exists():
            # A node may be writing, and only SQLite can copy one moment of that.
            with (
                closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as source,
                closing(sqlite3.connect(copy)) as target,
            ):
                source.backup(target)
        else:
            with suppress(FileNotFoundError):
                shutil.copyfile(path, copy)
        yield copy
