"""A log in one SQLite file, which several processes may append to."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from partseal.audit.encoding import Row
from partseal.audit.store import LOCK_WAIT, MAX_APPEND, SEGMENT, Absent, Change, Damaged, Store, StoreFailed
from partseal.model.errors import InputError

# A prepared statement keeps its last rows in memory, so there is one for each of a few sizes, not for every count.
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, MAX_APPEND)
_UNUSED = (0, 0, 0, 0, 0)
_SUFFIXES = ("", "-wal", "-shm")
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR_SHORT_READ)

_Files: TypeAlias = list[os.stat_result | None]


class SqliteStore(Store):
    dialect = {"key": "INTEGER", "bytes": "BLOB", "body": "TEXT", "compact": "WITHOUT ROWID", "find": "instr"}  # noqa: RUF012

    def __init__(self, path: Path, node: str, *, write: bool) -> None:
        super().__init__(node)
        self._path = path = path.absolute()
        if write:
            try:
                with suppress(FileExistsError):
                    path.touch(0o600, exist_ok=False)
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                raise InputError(f"{path}: cannot make an audit log here: {error.strerror}") from None
            except OSError as error:
                raise StoreFailed(f"{path}: {error.strerror}") from None
        elif not path.exists():
            raise Absent(f"{path}: there is no audit log here")
        elif path.is_dir():
            raise StoreFailed(f"{path}: this is a folder, not an audit log")
        real = os.path.realpath(path)  # SQLite keeps its other files beside a link's target
        self._names = [str(path), f"{real}-wal", f"{real}-shm"]
        before = _stat(self._names[0])
        self._connection = self._connect(write)
        self._connection.text_factory = lambda text: text.decode(errors="replace")
        try:
            if write:
                self._write_ahead()
            self._prepare(str(path), create=write)
            self._files: _Files = [before, *map(_stat, self._names[1:])]
        except BaseException:
            self.close()
            raise

    def run(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(sql.format_map(self.dialect), values).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def append(self, rows: Sequence[Row]) -> int:
        # One statement that commits itself: each call into SQLite gives up the GIL, and must then queue for it.
        room = min(size for size in _SIZES if size >= len(rows))
        values = [*chain.from_iterable(rows), *_UNUSED * (room - len(rows)), len(rows)]
        try:
            return self._connection.execute(_insert(room), values).lastrowid or 0
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def digest_of(self, after: int, last: int) -> tuple[bytes, str, int, int]:
        [(hashes, terms, earliest, latest)] = self.run(
            "SELECT group_concat(hex(hash), ''), group_concat(terms, ' '), min(time), max(time)"
            " FROM (SELECT hash, terms, time FROM entries WHERE number > ? AND number <= ? ORDER BY number)",
            after,
            last,
        )
        return bytes.fromhex(hashes or ""), terms or "", earliest, latest

    def post(self, block: int, terms: Sequence[str]) -> None:
        sql = "INSERT OR IGNORE INTO postings SELECT ?, value, ? FROM json_each(?)"
        self.run(sql, block // SEGMENT, block, orjson.dumps(terms).decode())

    def change(self) -> Change:
        before, self._files = self._files, [*map(_stat, self._names)]
        return _change(before, self._files)

    def is_unchanged(self) -> bool:
        return _change(self._files, [*map(_stat, self._names)]) is Change.NONE

    def file_size(self) -> int:
        return self._files[0].st_size if self._files[0] else 0

    def read_through(self) -> None:
        if self.run("PRAGMA quick_check(1)") != [("ok",)]:
            raise Damaged(f"{self._path}: pages of the file are missing")

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._connection.close()

    def _connect(self, write: bool) -> sqlite3.Connection:
        mode = "rw" if write else "ro"
        if not (write or os.access(self._path.parent, os.W_OK) or os.path.exists(f"{self._path}-wal")):
            mode += "&immutable=1"  # a copy on read-only media, where SQLite cannot make its lock file
        try:
            return sqlite3.connect(
                f"{self._path.as_uri()}?mode={mode}",
                uri=True,
                timeout=LOCK_WAIT,
                isolation_level=None,
                check_same_thread=False,
            )
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _write_ahead(self) -> None:
        self.run("PRAGMA page_size = 8192")  # half the writes of the default, for entries of about a kilobyte
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.Error as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                    raise InputError(f"{self._path}: this is not an audit log") from None
                # SQLite does not wait for this lock itself, and workers that start together all want it.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._failure(error) from None
                time.sleep(0.01)
        self.run("PRAGMA synchronous = FULL")
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA journal_size_limit = 16777216")

    def _begin(self) -> None:
        self.run("BEGIN IMMEDIATE")

    def _exists(self) -> bool:
        tables = self.run("SELECT name FROM sqlite_master")
        if tables and ("log",) not in tables:
            raise InputError(f"{self._path}: this is not an audit log")
        return bool(tables)

    def _failure(self, error: sqlite3.Error) -> StoreFailed:
        code = getattr(error, "sqlite_errorcode", 0)
        damaged = code in _DAMAGE or code & 0xFF in _DAMAGE or str(error).startswith("no such table")
        return (Damaged if damaged else StoreFailed)(f"{self._path}: {error}")


def set_aside(path: Path, mark: str) -> list[str]:
    """Rename a log's files, and return their new names."""
    moved, real = [], os.path.realpath(path)
    for suffix in _SUFFIXES:
        with suppress(FileNotFoundError):
            os.rename(real + suffix, name := f"{real}.{mark}{suffix}")
            moved.append(name)
    if path.is_symlink():
        path.touch(0o600)
    return moved


def _stat(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)
    except OSError:
        return None


def _change(before: _Files, after: _Files) -> Change:
    """SQLite goes on writing to files that were removed or cut short, where no reader would find the entries."""
    (was, wal_was, index_was), (file, wal, index) = before, after
    if not (was and file) or file.st_ino != was.st_ino or file.st_size < was.st_size:
        return Change.CUT
    if not (wal_was and wal and index_was and index) or (wal.st_ino, index.st_ino) != (
        wal_was.st_ino,
        index_was.st_ino,
    ):
        return Change.DETACHED
    # A commit just after a cut gives the file its length again, but not its blocks.
    if wal.st_size < wal_was.st_size or wal.st_blocks < wal_was.st_blocks:
        return Change.DETACHED
    # Only a checkpoint writes to the file itself, once in some hundreds of commits.
    return Change.NONE if file.st_ctime_ns == was.st_ctime_ns else Change.WRITTEN


@cache
def _insert(room: int) -> str:
    values = ",".join(["(?,?,?,?,CAST(? AS TEXT))"] * room)
    # Newer versions of SQLite prepare a statement again whenever a bare `LIMIT ?` is bound.
    return f"INSERT INTO entries (time, terms, hash, tag, body) SELECT * FROM (VALUES {values}) LIMIT ? + 0"  # noqa: S608
