"""Choose the database for a log's location."""

from pathlib import Path

from partseal.audit import sqlite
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
    return sqlite.SqliteStore(Path(location), node, write=write)


def set_aside(location: str | Path, node: str, mark: str) -> list[str]:
    """Put `mark` into the names of whatever is left of a log, so that a new one can begin. Return the new names."""
    if "://" not in str(location):
        return sqlite.set_aside(Path(location), mark)
    from partseal.audit.postgres import PostgresStore

    with PostgresStore(str(location), node, write=True, prepare=False) as store:
        return store.set_aside(mark)
