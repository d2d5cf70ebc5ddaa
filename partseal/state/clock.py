"""Time that does not jump. A wall clock that is set forward would otherwise make every record expire at once."""

import sqlite3
import time

_TABLE = "CREATE TABLE IF NOT EXISTS clock (one INTEGER PRIMARY KEY, ahead INTEGER NOT NULL, latest INTEGER NOT NULL)"
_SAVE_EVERY = 10_000_000
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # the first goes on while the machine sleeps


def steady() -> int:
    """Return microseconds since some moment before this process began."""
    return time.clock_gettime_ns(_STEADY) // 1000


def wall() -> int:
    return time.time_ns() // 1000


class FileClock:
    """A SQLite store's own time, which its workers share. It starts at the wall clock's, and then only counts.

    The time for which the machine was off is not counted, since only the wall clock could tell it. So a record may
    outlive its time, but never goes early.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._ahead = self._saved = 0
        connection.execute(_TABLE)
        if not self._read(connection):
            with connection:
                connection.execute("BEGIN IMMEDIATE")  # so that workers that start together agree
                if not self._read(connection):
                    self.save(connection, self.now())

    def now(self) -> int:
        return steady() + self._ahead

    def save(self, connection: sqlite3.Connection, now: int) -> None:
        """Now and then, within a transaction that writes."""
        if now - self._saved >= _SAVE_EVERY:
            self._saved = now
            connection.execute("REPLACE INTO clock VALUES (1, ?, ?)", (self._ahead, now))

    def _read(self, connection: sqlite3.Connection) -> bool:
        """Take up the stored clock, and say whether it could be used as it is."""
        rows = connection.execute("SELECT ahead, latest FROM clock").fetchall()
        ahead, latest = rows[0] if rows else (0, wall())
        # After a reboot or on another machine the steady clock is another one, and may be far from the last.
        fits = bool(rows and latest <= steady() + ahead <= max(latest, wall()) + 2 * _SAVE_EVERY)
        self._ahead = ahead if fits else latest - steady()
        self._saved = latest if fits else 0
        return fits
