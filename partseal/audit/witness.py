"""A C2SP tlog-witness. It cosigns a log's checkpoint only if that extends the last one that it cosigned.

It takes up a changed file of keys by itself. Logs are named after their nodes, so each set-up needs its own witness.
"""

import os
import re
import sqlite3
import time
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import structlog
from fastapi import FastAPI, Request, Response
from nacl.signing import SigningKey
from starlette.concurrency import run_in_threadpool

from partseal.audit.checkpoints import COSIGNATURE, MAX_NOTE, Checkpoint, Verifier
from partseal.audit.merkle import EMPTY_ROOT, verify_consistency
from partseal.model.errors import Denied, InputError, Malformed, NotFound, PartsealError, Refused, TooLarge, Unavailable

_VERSION = 1
_REQUEST = re.compile(rb"old (0|[1-9][0-9]{0,17})\n((?:[A-Za-z0-9+/]{43}=\n){0,63})\n(.*)", re.DOTALL)
_RELOAD = 2.0

_logger = structlog.get_logger()


class _Conflict(Refused):
    status = 409


class _Inconsistent(Refused):
    status = 422


class Witness:
    """Keeps its key and its memory in one file: a key that outlived the memory would cosign a rollback."""

    def __init__(self, state: Path, load_keys: Callable[[], Sequence[Verifier]], name: str | None = None) -> None:
        if name is not None and not (re.fullmatch(r"[^\s+]{1,200}", name) and name.isprintable()):
            raise InputError("a witness's name has no space or plus sign, such as witness.example.org")
        self._state, self._load_keys = state, load_keys
        self._keys, self._loaded = load_keys(), time.monotonic()
        with suppress(FileExistsError):
            state.touch(0o600, exist_ok=False)
        try:
            with self._locked() as database:
                if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                    database.execute("CREATE TABLE witness (version INTEGER, name TEXT, seed BLOB)")
                    database.execute("CREATE TABLE logs (origin_hash TEXT PRIMARY KEY, note BLOB NOT NULL)")
                    made = (_VERSION, name or f"witness-{os.urandom(4).hex()}", os.urandom(32))
                    database.execute("INSERT INTO witness VALUES (?, ?, ?)", made)
                [(version, kept, seed)] = database.execute("SELECT version, name, seed FROM witness")
        except (Unavailable, ValueError):
            raise InputError(f"{state}: this is not a witness's state, or it cannot be written") from None
        if version != _VERSION:
            raise InputError(f"{state}: the witness's state is not version {_VERSION}; it needs a later partseal")
        if name not in (None, kept):
            raise InputError(f"{state}: this is the state of the witness {kept}")
        self._key = SigningKey(seed)
        self.verifier = Verifier(kept, COSIGNATURE, bytes(self._key.verify_key))

    def add_checkpoint(self, request: bytes, now: int) -> bytes:
        """Return the cosignature's line once the checkpoint is stored. A Refused has the protocol's status."""
        if not (found := _REQUEST.fullmatch(request)):
            raise Malformed("witness.malformed", "expected an old size, a proof, an empty line and a checkpoint")
        old, proof, checkpoint = int(found[1]), [*map(b64decode, found[2].split())], self._signed(found[3])
        if old > checkpoint.size:
            raise Malformed("witness.malformed", "the old size is past the checkpoint's")
        origin_hash = sha256(checkpoint.origin.encode()).hexdigest()
        with self._locked() as database:
            notes = database.execute("SELECT note FROM logs WHERE origin_hash = ?", (origin_hash,)).fetchall()
            last = Checkpoint.parse(notes[0][0]) if notes else Checkpoint.unsigned(checkpoint.origin, 0, EMPTY_ROOT)
            if old != last.size:
                raise _Conflict("witness.conflict", str(last.size))
            _check_extends(last, checkpoint, proof)
            cosigned = checkpoint.cosigned(self.verifier.name, self._key, now)
            database.execute("REPLACE INTO logs VALUES (?, ?)", (origin_hash, cosigned.to_bytes()))
        return cosigned._replace(signatures=cosigned.signatures[-1:]).signature_lines()

    def latest(self, origin_hash: str) -> bytes:
        with self._locked() as database:
            for (note,) in database.execute("SELECT note FROM logs WHERE origin_hash = ?", (origin_hash,)).fetchall():
                return bytes(note)
        raise NotFound("witness.unknown-log")

    def _signed(self, note: bytes) -> Checkpoint:
        checkpoint = Checkpoint.parse(note)
        if time.monotonic() - self._loaded > _RELOAD:  # take up new principals and rotated keys
            self._loaded = time.monotonic()
            with suppress(PartsealError, OSError):
                self._keys = self._load_keys()
        if all(key.name != checkpoint.origin for key in self._keys):
            raise NotFound("witness.unknown-log", "this witness has no key for that log")
        return checkpoint.verified(self._keys)

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        try:
            url = f"{self._state.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(url, uri=True, isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error:
            raise Unavailable("witness.unavailable", "the witness cannot use its state") from None


def witness_app(witness: Witness) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.post("/add-checkpoint")
    async def add_checkpoint(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_NOTE:
                raise TooLarge("witness.too-large")
        return Response(
            await run_in_threadpool(witness.add_checkpoint, body, int(time.time())), media_type="text/plain"
        )

    @app.get("/{origin_hash}/checkpoint")
    def latest(origin_hash: str) -> Response:
        return Response(witness.latest(origin_hash), media_type="text/plain")

    @app.exception_handler(Refused)
    def refuse(_: Request, error: Refused) -> Response:
        if isinstance(error, _Conflict):
            return Response(f"{error.reason}\n", error.status, {"content-type": "text/x.tlog.size"})
        return Response(f"{error}\n", error.status, media_type="text/plain")

    return app


def _check_extends(last: Checkpoint, checkpoint: Checkpoint, proof: list[bytes]) -> None:
    try:
        if last.size:
            verify_consistency(last.size, last.root, checkpoint.size, checkpoint.root, proof)
        elif proof or (not checkpoint.size and checkpoint.root != EMPTY_ROOT):
            raise Denied("audit.inconsistent", "an empty tree needs no proof, and has one root")
    except Denied as error:
        # The node signed a checkpoint that contradicts its earlier one, so it is logged as evidence.
        _logger.error("inconsistent checkpoint refused", checkpoint=checkpoint.to_bytes().decode())
        raise _Inconsistent(error.rule, error.reason) from None
