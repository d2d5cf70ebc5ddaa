"""What a node must remember across workers, replicas and restarts: in SQLite, or in Valkey for a fleet."""

from pathlib import Path

from partseal.model.errors import InputError, MissingExtra
from partseal.settings.values import is_url
from partseal.state.backend import Backend
from partseal.state.sqlite import Sqlite
from partseal.state.store import Store
from partseal.state.watermark import Watermark

__all__ = ["Store", "open_store"]


async def open_store(location: str | Path, node: str, remember_in: Path | None = None) -> Store:
    """Open `node`'s records at a path or a Valkey URL, or raise InputError. A server that is down is no error yet.

    A small file in the folder `remember_in` lets a restarted node notice that the store lost records. It
    defaults to the database's own folder; for Valkey, without it only a running node notices.
    """
    backend: Backend
    if not is_url(str(location)):
        backend = Sqlite(Path(location), node)
        remember_in = remember_in or Path(backend.place).parent
    else:
        try:
            from partseal.state.valkey import Valkey
        except ModuleNotFoundError:
            raise MissingExtra("state in Valkey", "fleet") from None
        backend = Valkey(str(location), node)
    store = Store(backend, Watermark(remember_in, f"{node} {backend.place}"))
    try:
        await backend.open()
    except InputError:
        await backend.close()
        raise
    await store.tick()
    return store
