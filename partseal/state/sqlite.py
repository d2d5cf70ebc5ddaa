"""State in one SQLite file that a node's workers share.

Commits run on the event loop, since they only write to the page cache and a thread would cost more than they do.
Whatever can wait on the disk or on a lock (opening, fsync, checkpoints, large values) runs in a thread.
"""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from partseal.model.errors import InputError
from partseal.state.backend import TIMEOUT, VERSION, Status, Step, Verb, unavailable
from partseal.state.clock import FileClock, wall
from partseal.state.syncer import Syncer

_APPLICATION_ID = 0x70735354
_PAGE_SIZE = 4096  # keys are random, so small pages are cheaper, until a task's record needs an overflow page
_MAX_PAGES = 64 * 2**30 // _PAGE_SIZE
_MAX_PAGES_ON_LOOP = 256
_CHECKPOINT_AFTER_STEPS = 8192
_CHECKPOINT_AFTER_SECONDS = 30
# A commit logs whole pages, however few its steps. Counting them keeps the log within the size that its file keeps,
# and a sync costs less when the file has not grown.
_STEPS_OF_A_COMMIT = 4
# Larger values are kept apart, in the order that they came. In `lists` each would split pages all the way up its tree.
_INLINE = 128
_BULKY = 8192  # only these are indexed by key, for their own round of sweeping
_NO_KEY = bytearray()
_SWEEP_AFTER_STEPS = 256
_SWEEP_BACKOFF = 8
_SWEEP_ROWS = 384  # of each table: more than were added meanwhile, so that sweeping keeps up

# Keys start with the node's name. There is no index on `expires`: it would double the cost of every write.
_TABLES = """
CREATE TABLE nodes (node TEXT PRIMARY KEY, generation INTEGER NOT NULL, lost_at INTEGER) WITHOUT ROWID;
CREATE TABLE claims (key BLOB PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE allowances (key BLOB PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE lists (
    key BLOB, position INTEGER, written INTEGER NOT NULL, expires INTEGER NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (key, position)
) WITHOUT ROWID;
CREATE TABLE bulky (id INTEGER PRIMARY KEY, key BLOB NOT NULL, content BLOB NOT NULL);
CREATE INDEX bulky_keys ON bulky (key);
CREATE TRIGGER forget_bulky AFTER DELETE ON lists WHEN typeof(old.value) = 'integer'
    BEGIN DELETE FROM bulky WHERE id = old.value; END;
"""
# These are made on opening, since a file of version 1 may lack them.
# A map's first row has the field 0, which sorts before any bytes. Its value is when the whole map expires.
_LATER_TABLES = """
CREATE TABLE IF NOT EXISTS batches (node TEXT PRIMARY KEY, latest INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS maps (key BLOB, field BLOB, value BLOB NOT NULL, PRIMARY KEY (key, field)) WITHOUT ROWID;
"""
_STATUS = "SELECT generation, lost_at, coalesce(latest, 0) FROM nodes LEFT JOIN batches USING (node) WHERE node = ?"
_CLAIM = "INSERT INTO claims VALUES (?, ?) ON CONFLICT DO UPDATE SET expires = excluded.expires WHERE expires <= ?"
_APPEND = "INSERT INTO lists VALUES (?, coalesce((SELECT max(position) + 1 FROM lists WHERE key = ?), 0), ?, ?, ?)"
_HOLD = """
INSERT INTO lists VALUES (?, 0, ?, ?, ?) ON CONFLICT DO UPDATE
SET (written, expires, value) = (excluded.written, excluded.expires, excluded.value)
WHERE value = excluded.value OR expires <= excluded.written
"""
_KEEP_BULKY = "INSERT INTO bulky VALUES (NULL, ?, ?)"
_READ = """
SELECT written, expires, iif(typeof(value) = 'integer', (SELECT content FROM bulky WHERE id = value), value)
FROM lists WHERE key = ? AND position >= ? ORDER BY position
"""
_RENEW_MAP = "INSERT INTO maps VALUES (?, 0, ?) ON CONFLICT DO UPDATE SET value = max(value, ?2) WHERE value > ?"
_SET_FIELD = "REPLACE INTO maps VALUES (?, ?, ?)"
_REMOVE_FIELD = "DELETE FROM maps WHERE key = ? AND field = ?"
_FIELDS = "SELECT field, value FROM maps WHERE key = ?"
# An allowance is stored as the time at which it will be full again.
_SPEND = """
INSERT INTO allowances VALUES (:key, :now + :cost)
ON CONFLICT DO UPDATE SET expires = max(expires, :now) + :cost WHERE max(expires, :now) + :cost <= :now + :period
"""
_SLICE_END = "SELECT max(key), count(*) FROM (SELECT key FROM {0} WHERE key > ? ORDER BY key LIMIT ?)"
_EXPIRED = "DELETE FROM {0} WHERE key IN (SELECT key FROM {0} WHERE {1} GROUP BY key HAVING max(expires) <= ?)"
_SWEEPS = {
    **{table: _EXPIRED.format(table, "key > ? AND key <= ?") for table in ("claims", "allowances", "lists")},
    # These have a round of their own, so that they do not fill the disk while a long table is being swept.
    "bulky": _EXPIRED.format("lists", "key IN (SELECT key FROM bulky WHERE key > ? AND key <= ?)"),
    # The limit keeps this from walking all the fields of a large map at the end of the slice.
    "maps": "DELETE FROM maps WHERE key IN (SELECT key FROM (SELECT * FROM maps"  # noqa: S608
    f" WHERE key > ? AND key <= ? ORDER BY key LIMIT {_SWEEP_ROWS}) WHERE field = 0 AND value <= ?)",
}
_CHANGES = frozenset({Verb.CHANGE, Verb.CHANGE_UNSYNCED})
_READS = frozenset({Verb.READ, Verb.FIELDS})
# A lost allowance only lets a few more calls through, so it is not worth a wait for the disk.
_UNSYNCED = _READS | {Verb.SPEND, Verb.CHANGE_UNSYNCED}


class Sqlite:
    _clock: FileClock

    def __init__(self, path: Path, node: str) -> None:
        self.place = str(path.absolute())
        self._node = node
        self._prefix = node.encode() + b"\0"
        self._cursor: sqlite3.Cursor | None = None
        self._in_thread = False  # the cursor is in use there
        self._inode = -1
        self._real_path = self.place
        self._unswept = 0
        self._logged = 0  # steps since the last checkpoint began
        self._checkpoint_at = time.monotonic() + _CHECKPOINT_AFTER_SECONDS
        self._checkpoint: asyncio.Task[None] | None = None
        self._restarting_log = False
        self._swept_to = dict.fromkeys(_SWEEPS, b"")
        self._syncer = Syncer()

    async def open(self) -> None:
        await self.close()
        try:
            self._cursor = await asyncio.to_thread(self._prepare)
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"{self.place}: cannot keep state here: {cause}") from None

    async def run(self, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        if self._checkpoint and (self._restarting_log or self._logged > _CHECKPOINT_AFTER_STEPS):
            await asyncio.wait([self._checkpoint], timeout=TIMEOUT)
        pages = sum([len(step[2]) for step in steps if type(step[2]) is bytes]) // _PAGE_SIZE
        deadline = time.monotonic() + TIMEOUT
        pause = 0.0
        while True:
            try:
                if self._cursor is None or not self._is_in_place():
                    await self.open()
                    continue
                if pages > _MAX_PAGES_ON_LOOP:
                    answer = await self._commit_in_thread(self._cursor, steps)
                else:
                    answer = self._commit(self._cursor, steps)
                break
            except InputError:
                raise unavailable("cannot be opened") from None
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    self._inode = -1  # the file may have been cut or overwritten, which only a new connection sees
                    raise unavailable(f"failed ({getattr(error, 'sqlite_errorname', 'misuse')})") from None
                if time.monotonic() > deadline:
                    raise unavailable("is locked") from None
            # SQLite's own wait for a lock would stop the event loop.
            await asyncio.sleep(pause)
            pause = min(pause + 0.001, 0.02)
        if answer[0].latest != answer[0].previous:
            try:
                async with asyncio.timeout(TIMEOUT):
                    # With `synchronous = FULL` SQLite would do this on the loop.
                    await self._syncer.sync(f"{self._real_path}-wal")
            except OSError as error:
                if isinstance(error, FileNotFoundError):
                    self._inode = -1  # a new connection makes a new write-ahead log
                raise unavailable(f"cannot be synced ({type(error).__name__})") from None
        self._logged += len(steps) + pages + _STEPS_OF_A_COMMIT
        if not self._checkpoint and (self._logged > _CHECKPOINT_AFTER_STEPS or time.monotonic() > self._checkpoint_at):
            if self._logged <= _CHECKPOINT_AFTER_STEPS:
                self._unswept = _SWEEP_AFTER_STEPS  # so that an idle node sweeps too
            self._logged, self._checkpoint_at = 0, time.monotonic() + _CHECKPOINT_AFTER_SECONDS
            self._checkpoint = asyncio.create_task(self._run_checkpoint())
        return answer

    def peek(self, keys: Sequence[bytes]) -> tuple[Status, list[dict[bytes, bytes]]] | None:
        cursor = self._cursor
        if cursor is None or self._in_thread or not self._is_in_place():
            return None
        try:
            # While this statement has a row left to give, the others on its connection see the same snapshot.
            with closing(cursor.connection.execute(_STATUS, (self._node,))) as status:
                now = self._clock.now()
                maps = [_fields(cursor, bytearray(self._prefix + key), now) for key in keys]
                row = status.fetchone()
        except sqlite3.Error:
            return None
        return (Status(row[0], row[1], row[2], row[2]), maps) if row else None

    def version(self) -> object:
        cursor = self._cursor
        if cursor is None or self._in_thread:
            return None
        try:
            # The pragma tells of other connections' commits, and `total_changes` of this one's.
            return cursor, cursor.connection.total_changes, cursor.execute("PRAGMA data_version").fetchall()
        except sqlite3.Error:
            return None

    async def close(self) -> None:
        if self._checkpoint:
            await self._checkpoint
        self._syncer.close()
        cursor, self._cursor = self._cursor, None
        if cursor:
            await asyncio.to_thread(cursor.connection.close)

    async def _commit_in_thread(self, cursor: sqlite3.Cursor, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        self._in_thread = True
        try:
            return await asyncio.to_thread(self._commit, cursor, steps)
        finally:
            self._in_thread = False

    def _is_in_place(self) -> bool:
        """SQLite goes on writing to a file that was deleted, where no other worker and no later start would look."""
        try:
            return os.stat(self.place).st_ino == self._inode
        except OSError:
            return False

    def _commit(self, cursor: sqlite3.Cursor, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        execute, prefix = cursor.execute, self._prefix
        claim, append, hold, read = Verb.CLAIM, Verb.APPEND, Verb.HOLD, Verb.READ
        results: list[Any] = []
        renewed = None  # the map that the step before renewed, and for how long
        writes = not _READS.issuperset([step[0] for step in steps])
        execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        try:
            now = self._clock.now()
            if writes:
                self._clock.save(cursor.connection, now)
            for verb, name, value, life in steps:
                # sqlite3 binds a bytearray directly, but looks for an adapter for bytes.
                key = bytearray(prefix + name)
                if verb in _CHANGES:
                    if renewed != (name, life):
                        _renew(cursor, key, life, now)
                        renewed = name, life
                        self._unswept += 1  # it can add a row, and sweeping must keep up
                    field, content = value
                    if content is None:
                        execute(_REMOVE_FIELD, (key, bytearray(field)))
                    else:
                        execute(_SET_FIELD, (key, bytearray(field), bytearray(content)))
                    results.append(None)
                    continue
                renewed = None
                if verb is claim:
                    results.append(execute(_CLAIM, (key, now + life, now)).rowcount)
                elif verb is append:
                    kept: bytearray | int | None = bytearray(value)
                    if len(value) > _INLINE:
                        kept = execute(_KEEP_BULKY, (key if len(value) > _BULKY else _NO_KEY, kept)).lastrowid
                    results.append(execute(_APPEND, (key, key, now, now + life, kept)).rowcount)
                elif verb is hold:
                    results.append(execute(_HOLD, (key, now, now + life, bytearray(value))).rowcount)
                elif verb is read:
                    rows = execute(_READ, (key, value)).fetchall()
                    results.append(rows and _unexpired(rows, now))
                else:
                    results.append(self._run_other_step(cursor, verb, key, value, life, now))
            self._unswept += len(steps) if writes else 0
            while writes and self._unswept >= _SWEEP_AFTER_STEPS:
                # Where nothing has expired, looking again soon would only cost time.
                self._unswept -= _SWEEP_AFTER_STEPS * (1 if self._sweep(cursor, now) else _SWEEP_BACKOFF)
            status = self._status(cursor)
            if any(done != 0 and step[0] not in _UNSYNCED for step, done in zip(steps, results, strict=True)):
                status = status._replace(latest=status.previous + 1)
                execute("REPLACE INTO batches VALUES (?, ?)", (self._node, status.latest))
            execute("COMMIT")
        except BaseException:
            cursor.connection.rollback()
            raise
        return status, results

    def _run_other_step(
        self, cursor: sqlite3.Cursor, verb: Verb, key: bytearray, value: Any, life: int, now: int
    ) -> Any:
        if verb is Verb.FIELDS:
            return _fields(cursor, key, now)
        if verb is Verb.SPEND:
            return cursor.execute(_SPEND, {"key": key, "now": now, "cost": value, "period": life}).rowcount
        if verb is Verb.DELETE:
            cursor.execute("DELETE FROM claims WHERE key = ?", (key,))
            cursor.execute("DELETE FROM lists WHERE key = ?", (key,))
            cursor.execute("DELETE FROM maps WHERE key = ?", (key,))
        else:
            self._status(cursor)
            cursor.execute("UPDATE nodes SET lost_at = ? WHERE node = ?", (value, self._node))
        return None

    def _status(self, cursor: sqlite3.Cursor) -> Status:
        for generation, lost_at, latest in cursor.execute(_STATUS, (self._node,)).fetchall():
            return Status(generation, lost_at, latest, latest)
        cursor.execute("INSERT INTO nodes VALUES (?, ?, NULL)", (self._node, generation := wall()))
        return Status(generation, None, 0, 0)

    def _connect(self) -> sqlite3.Connection:
        address = Path(self.place).as_uri() + "?mode=rw"
        return sqlite3.connect(address, uri=True, timeout=TIMEOUT, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> sqlite3.Cursor:
        folder = os.open(os.path.dirname(self.place), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # one worker at a time may create the file
            if not os.path.exists(self.place):
                # These belong to the file that is gone, and other workers may still have them open.
                for suffix in ("-wal", "-shm"):
                    Path(self.place + suffix).unlink(missing_ok=True)
                os.close(os.open(self.place, os.O_CREAT | os.O_WRONLY, 0o600))
            self._inode = os.stat(self.place).st_ino
            self._real_path = os.path.realpath(self.place)  # SQLite keeps its log beside a link's target
            connection = self._connect()
            try:
                self._set_up(connection)
                self._clock = FileClock(connection)
                connection.execute("PRAGMA busy_timeout = 0")
            except BaseException:
                connection.close()
                raise
            return connection.cursor()
        finally:
            os.close(folder)

    def _set_up(self, connection: sqlite3.Connection) -> None:
        kind, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchall()[0]
        if not tables:
            connection.executescript(
                f"PRAGMA page_size = {_PAGE_SIZE}; BEGIN IMMEDIATE; {_TABLES}"
                f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT"
            )
        elif kind != _APPLICATION_ID:
            raise InputError(f"{self.place}: this database is not a partseal state store")
        elif version != VERSION:
            raise InputError(f"{self.place}: this state store has version {version}; it needs a newer partseal")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;"
            f"PRAGMA journal_size_limit = {2**25}; PRAGMA max_page_count = {_MAX_PAGES}; PRAGMA cache_size = -8192;"
            f"{_LATER_TABLES}"
        )

    def _sweep(self, cursor: sqlite3.Cursor, now: int) -> int:
        """Delete what has expired in the next slice of each table, and return how many rows that was."""
        deleted = 0
        for table, start in self._swept_to.items():
            [(end, rows)] = cursor.execute(_SLICE_END.format(table), (start, _SWEEP_ROWS))
            deleted += cursor.execute(_SWEEPS[table], (start, end, now)).rowcount
            self._swept_to[table] = end if rows == _SWEEP_ROWS else b""
        return deleted

    async def _run_checkpoint(self) -> None:
        """Copy the write-ahead log into the file. A failure waits for the next round."""
        try:
            await asyncio.to_thread(self._copy_log, "PASSIVE")
            # PASSIVE copied most of the log without blocking. Only RESTART, which pauses writers, resets a busy log.
            self._restarting_log = True
            await asyncio.to_thread(self._copy_log, "RESTART")
        finally:
            self._restarting_log, self._checkpoint = False, None

    def _copy_log(self, mode: str) -> None:
        with suppress(sqlite3.Error), closing(self._connect()) as connection:
            connection.executescript(f"PRAGMA busy_timeout = 100; PRAGMA wal_checkpoint({mode})")


def _renew(cursor: sqlite3.Cursor, key: bytearray, life: int, now: int) -> None:
    if not cursor.execute(_RENEW_MAP, (key, now + life, now)).rowcount:
        # The map has expired and was not swept yet. Its fields must not come back.
        cursor.execute("DELETE FROM maps WHERE key = ?", (key,))
        cursor.execute(_RENEW_MAP, (key, now + life, now))


def _fields(cursor: sqlite3.Cursor, key: bytearray, now: int) -> dict[bytes, bytes]:
    fields = dict(cursor.execute(_FIELDS, (key,)))
    return fields if fields.pop(0, 0) > now else {}


def _unexpired(rows: list[tuple[int, int, bytes]], now: int) -> list[bytes]:
    """A later value renews the earlier ones, unless they had expired by then and were only not swept yet."""
    values: list[bytes] = []
    end = 0
    for written, expires, value in rows:
        if written >= end:
            values.clear()
        values.append(value)
        end = max(end, expires)
    return values if end > now else []
