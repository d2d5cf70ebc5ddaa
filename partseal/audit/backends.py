"""Choose the database for a log's location."""

from pathlib import Path

from partseal.audit.sqlite import SqliteStore
from partseal.audit.store import Store
from partseal.model.errors import InputError, MissingExtra


def open_store(location: str | Path, node: str, *, write: bool = False) -> Store:
    """Open a path or a postgresql:// URL. Only with `write` is a log that is absent created.

    To read a file whose node is not known, leave `node` empty.
    """
    if isinstance(location, str) and "://" in location:
        if not location.startswith(("postgresql://", "postgres://")):
            raise InputError("an audit log's location is a file's path or a postgresql:// URL")
        try:
            from partseal.audit.postgres import PostgresStore
        except ImportError:
            raise MissingExtra("an audit log in PostgreSQL", "fleet") from None
        return PostgresStore(location, node, write=write)
    return SqliteStore(Path(location), node, write=write)
