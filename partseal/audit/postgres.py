"""Logs in PostgreSQL. Each node has a schema of its own, so that it can be granted its own log and no other."""

import math
import re
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from partseal.audit.encoding import Row
from partseal.audit.store import LOCK_WAIT, SEGMENT, TABLES, Change, Damaged, Store, StoreFailed
from partseal.model.errors import InputError

_TIMEOUTS: dict[str, Any] = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
_TRUSTED_FOR = 0.05  # seconds. A server's storage cannot be looked at, so after this long the server is asked


def schema_of(node: str) -> str:
    return f"partseal_{re.sub('[^a-z0-9]+', '_', node)[:32]}_{sha256(node.encode()).hexdigest()[:12]}"


class PostgresStore(Store):
    dialect = {"key": "BIGINT", "bytes": "BYTEA", "body": "BYTEA", "compact": "", "find": "strpos"}  # noqa: RUF012

    def __init__(self, url: str, node: str, *, write: bool, prepare: bool = True) -> None:
        super().__init__(node)
        self._looked = -math.inf
        self._schema = schema_of(node)
        try:
            # A SQL_ASCII database would otherwise give text as bytes.
            settings: dict[str, Any] = _TIMEOUTS | conninfo_to_dict(url) | {"client_encoding": "utf8"}
        except psycopg.Error:
            # The library's own text quotes the URL, password and all.
            raise InputError("the audit log's URL is not of the form postgresql://USER@HOST:PORT/DATABASE") from None
        try:
            self._connection = psycopg.connect(autocommit=True, **settings)
        except psycopg.Error:
            # A mistyped URL can put part of the password where the host should be, so the cause is not quoted.
            raise StoreFailed("PostgreSQL: cannot connect; check the server, the database and the password") from None
        try:
            self.run(
                f"SET search_path = {self._schema}; SET lock_timeout = {int(LOCK_WAIT * 1000)};"
                " SET idle_in_transaction_session_timeout = 30000;"
                f" SET default_transaction_read_only = {not write};"
                " SET default_transaction_isolation = 'read committed'"
            )
            if self.run("SHOW synchronous_commit") == [("off",)]:
                self.run("SET synchronous_commit = on")
            if prepare:
                self._prepare("PostgreSQL", create=write)
        except BaseException:
            self.close()
            raise

    def run(self, sql: str, *values: object) -> list[Any]:
        try:
            cursor = self._connection.execute(sql.format_map(self.dialect).replace("?", "%b").encode(), values or None)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            kind = Damaged if isinstance(error, psycopg.errors.UndefinedTable) else StoreFailed
            raise kind(f"PostgreSQL: {error.diag.message_primary or 'the connection was lost'}") from None

    def append(self, rows: Sequence[Row]) -> int:
        # A sequence would leave gaps, and a gap must mean that an entry was removed.
        with self.locked():
            [(last,)] = self.run(
                "WITH added AS (INSERT INTO entries"
                " SELECT (SELECT coalesce(max(number), 0) FROM entries) + place, time, terms, hash, tag, body"
                " FROM unnest(?::bigint[], ?::text[], ?::bytea[], ?::bytea[], ?::bytea[])"
                " WITH ORDINALITY AS new (time, terms, hash, tag, body, place) RETURNING number)"
                " SELECT max(number) FROM added",
                *map(list, zip(*rows, strict=True)),
            )
        return int(last)

    def digest_of(self, after: int, last: int) -> tuple[bytes, str, int, int]:
        [(hashes, terms, earliest, latest)] = self.run(
            "SELECT string_agg(hash, '' ORDER BY number), string_agg(terms, ' '), min(time), max(time)"
            " FROM entries WHERE number > ? AND number <= ?",
            after,
            last,
        )
        return hashes or b"", terms or "", earliest, latest

    def post(self, block: int, terms: Sequence[str]) -> None:
        sql = "INSERT INTO postings SELECT ?, unnest(?::text[]), ? ON CONFLICT DO NOTHING"
        self.run(sql, block // SEGMENT, list(terms), block)

    def change(self) -> Change:
        if self.is_unchanged():
            return Change.NONE
        self._looked = time.monotonic()
        return Change.ASK

    def is_unchanged(self) -> bool:
        return time.monotonic() - self._looked < _TRUSTED_FOR

    def set_aside(self, mark: str) -> list[str]:
        """Rename the log's tables, and return their new names."""
        with self.locked():
            present = {
                name for (name,) in self.run("SELECT tablename FROM pg_tables WHERE schemaname = ?", self._schema)
            }
            names = sorted(present.intersection(table.split()[0] for table in TABLES))
            for name in names:
                self.run(f"ALTER TABLE {name} RENAME TO {name}_{mark}")
        return [f"{self._schema}.{name}_{mark}" for name in names]

    def close(self) -> None:
        self._connection.close()

    def _begin(self) -> None:
        self.run(f"BEGIN; SELECT pg_advisory_xact_lock({int(self._schema[-12:], 16)})")

    def _exists(self) -> bool:
        return bool(self.run("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'log'", self._schema))

    def _create(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where an administrator has made this one.
        if not self.run("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
            self.run(f"CREATE SCHEMA {self._schema}")
        super()._create()
