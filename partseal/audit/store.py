"""One node's log in a database. The tables and their SQL are the same in SQLite and PostgreSQL.

Entries are numbered from 1. Appending writes only to `entries`, which has no index but its number. The tree and the
search index are made from it a block at a time, so that a commit touches few pages however long the log is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, Self

from partseal.audit.encoding import Row
from partseal.model.errors import InputError, Unavailable

VERSION = 1
BLOCK = 1024  # entries
SEGMENT = 64  # blocks
MAX_APPEND = 256
LOCK_WAIT = 3.0

TABLES = (
    "log (version INTEGER NOT NULL, node TEXT NOT NULL)",
    "entries (number {key} PRIMARY KEY, time BIGINT NOT NULL, terms TEXT NOT NULL, hash {bytes} NOT NULL,"
    " tag {bytes} NOT NULL, body {body} NOT NULL)",
    "tiles (block {key} PRIMARY KEY, nodes {bytes} NOT NULL, leaves {bytes} NOT NULL)",
    "blocks (block {key} PRIMARY KEY, earliest BIGINT NOT NULL, latest BIGINT NOT NULL)",
    "postings (segment BIGINT, term TEXT, block BIGINT, PRIMARY KEY (segment, term, block)) {compact}",
    "checkpoints (serial {key} PRIMARY KEY, note {bytes} NOT NULL)",
    "cosigned (witness TEXT PRIMARY KEY, note {bytes} NOT NULL)",
)


class StoreFailed(Unavailable):
    """The database did not answer. The text never holds a password."""

    def __init__(self, cause: str) -> None:
        super().__init__("audit.unavailable", cause)


class Absent(StoreFailed):
    """The node has no log here."""


class Damaged(StoreFailed):
    """The log is here, but a part of it is not."""


class Change(Enum):
    """What may have become of a log's storage since it was last looked at."""

    NONE = auto()
    ASK = auto()  # only the database can tell
    WRITTEN = auto()  # as it is in ordinary use, but also when an older copy is put in its place
    DETACHED = auto()  # this connection's writes may no longer reach it
    CUT = auto()  # the same, and any part of it may be missing


class Store(ABC):
    """One connection, for one thread at a time. Every failure of the database is a StoreFailed.

    In SQL, `?` is a parameter, `{bytes}` the binary type and `{find}` the function that finds text in text.
    """

    dialect: dict[str, str]

    def __init__(self, node: str) -> None:
        self.node = node

    @abstractmethod
    def run(self, sql: str, *values: object) -> list[Any]: ...

    @abstractmethod
    def append(self, rows: Sequence[Row]) -> int:
        """Add up to MAX_APPEND rows, all or none, durably. Return the number of the last."""

    @abstractmethod
    def digest_of(self, after: int, last: int) -> tuple[bytes, str, int, int]:
        """Return these entries' hashes end to end, their terms, and their earliest and latest time."""

    @abstractmethod
    def post(self, block: int, terms: Sequence[str]) -> None:
        """Note that a block has these terms."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _begin(self) -> None:
        """Start a transaction that keeps every other writer out."""

    @abstractmethod
    def _exists(self) -> bool: ...

    @abstractmethod
    def change(self) -> Change:
        """Look at the storage, without asking the database. A change is reported once."""

    @abstractmethod
    def is_unchanged(self) -> bool:
        """Say whether `change` would find none. Any thread may ask."""

    def file_size(self) -> int:
        return 0

    def read_through(self) -> None:  # noqa: B027
        """Raise Damaged if any part of the log's file is missing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._begin()
            yield
            self.run("COMMIT")
        except BaseException:
            with suppress(StoreFailed):
                self.run("ROLLBACK")
            raise

    def size(self) -> int:
        return int(self.run("SELECT coalesce(max(number), 0) FROM entries")[0][0])

    def first(self) -> int:
        """Return the number of the oldest entry that is kept."""
        return int(self.run("SELECT coalesce(min(number), 1) FROM entries")[0][0])

    def indexed(self) -> int:
        """Return how many blocks the search index covers."""
        return int(self.run("SELECT coalesce(max(block) + 1, 0) FROM blocks")[0][0])

    def _prepare(self, place: str, *, create: bool) -> None:
        if not self._exists():
            if not create:
                raise Absent(f"{place}: there is no audit log here")
            with self.locked():
                if not self._exists():
                    self._create()
        found = self.run("SELECT version, node FROM log")
        if not found:
            raise Damaged(f"{place}: the audit log has been emptied")
        if len(found) != 1 or found[0][0] != VERSION:
            raise InputError(f"{place}: the audit log's format is not version {VERSION}; it needs a later partseal")
        self.node = self.node or str(found[0][1])
        if found[0][1] != self.node:
            raise InputError(f"{place}: this is the log of {found[0][1]!r}, not of {self.node!r}")

    def _create(self) -> None:
        for table in TABLES:
            self.run(f"CREATE TABLE {table}")
        self.run("INSERT INTO log VALUES (?, ?)", VERSION, self.node)
