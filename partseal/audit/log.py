"""A node's audit log: append-only, durable before it answers, and signed on a timer."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

import structlog

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import Checkpoint
from partseal.audit.cosigning import Cosigning
from partseal.audit.encoding import Encoder, Row, content_digest, patient_digest
from partseal.audit.entry import Entry
from partseal.audit.floods import Floods
from partseal.audit.seen import Seen
from partseal.audit.signers import HeldSigner, signer_of
from partseal.audit.store import Store
from partseal.audit.tree import Tree, signed
from partseal.audit.writer import Job, Writer
from partseal.crypto.signing import Seed
from partseal.model.errors import PartsealError, Unavailable

SIGN_BUSY = 2.0  # seconds between checkpoints while entries come
SIGN_IDLE = 60.0
TIMEOUT = 10.0

_T = TypeVar("_T")
_logger = structlog.get_logger()


class AuditLog:
    """Several processes, threads and event loops may append to one log at once.

    An entry whose commit was reported as failed may still be in the log. One that was reported as durable always is.
    """

    def __init__(
        self, location: str | Path, node: str, seed: Seed, digest_key: bytes, witnesses: Sequence[str], seen: Seen
    ) -> None:
        self._location, self._node, self._key, self._digest_key = location, node, signer_of(seed), digest_key
        self._cosigning = Cosigning(location, node, witnesses)
        self._encoder = Encoder(node, digest_key)
        self._floods = Floods()
        self._batches: dict[asyncio.AbstractEventLoop, _Batch] = {}
        self._signed: Checkpoint | None = None
        self._signed_at = -math.inf
        self._maintenance_queued = self._closed = False
        self._signing: threading.Thread | None = None
        self._reported: str | None = None
        self._seen = seen
        self._writer = Writer(self._connect, node, self._encoder, seen)

    @classmethod
    def open(
        cls,
        location: str | Path,
        *,
        node: str,
        signing_seed: Seed,
        digest_key: bytes,
        witnesses: Sequence[str] = (),
        remember_in: Path | None = None,
    ) -> Self:
        """Open or create the log at a path or a postgresql:// URL.

        InputError if the location can never work, or the log has lost entries. A database that is merely down gives
        a log that is not yet healthy. How far the log has got is kept in the folder `remember_in`, or else beside it.
        """
        return cls(location, node, signing_seed, digest_key, witnesses, Seen(location, node, remember_in))

    @property
    def healthy(self) -> bool:
        return self.failure is None

    @property
    def failure(self) -> str | None:
        return self._writer.failure

    @property
    def key_failure(self) -> str | None:
        """Why a key in custody cannot sign. Entries still go in, and the next checkpoint covers them."""
        return self._key.held.failure if isinstance(self._key, HeldSigner) else None

    async def record(self, entry: Entry) -> str:
        """Return the entry's audit id once it is durable, or raise Unavailable."""
        loop = asyncio.get_running_loop()
        batch = self._batches.get(loop)
        if batch is None:
            batch = self._batches[loop] = _Batch(loop)
            loop.call_soon(self._submit, loop)
        durable: asyncio.Future[str | None] = loop.create_future()
        batch.waiting.append((entry, time.time_ns() // 1000, durable))
        if (audit_id := await durable) is None:
            raise _unrecorded()
        return audit_id

    async def confirm(self) -> None:
        """Raise Unavailable unless what was recorded is still in the log, for a delivery under an earlier entry."""
        if self._writer.is_in_place():
            return
        answer: Future[bool] = Future()
        answer.set_running_or_notify_cancel()  # so that the writer can still answer after a time-out
        self._writer.submit(Job([], answer.set_result))
        with suppress(TimeoutError):
            if await asyncio.wait_for(asyncio.wrap_future(answer), TIMEOUT):
                return
        raise _unrecorded()

    def record_now(self, entry: Entry) -> str:
        """Do what `record` does, for code that has no event loop."""
        audit_id, row = self._encoder.encode(entry)
        answer: SimpleQueue[bool] = SimpleQueue()
        self._writer.submit(Job([row], answer.put))
        try:
            if answer.get(timeout=TIMEOUT):
                return audit_id
        except Empty:
            pass
        raise _unrecorded()

    def note(self, entry: Entry) -> None:
        """Record an entry soon, without waiting. A crash may lose it."""
        self._writer.note(entry, time.time_ns() // 1000)

    def count_failure(self, rule: str, peer: str | None = None) -> None:
        """Record a failed authentication: the first few of each minute singly, and a flood as counts."""
        for entry in self._floods.add(rule, peer, time.monotonic()):
            self.note(entry)

    def digest(self, content: bytes) -> str:
        """Return a keyed digest, by which nobody without this node's key can test a guess at the content."""
        return content_digest(self._digest_key, content)

    def patient_digest(self, token: str) -> str:
        """Return what this log stores in place of a patient's token."""
        return patient_digest(self._digest_key, token)

    def use_key(self, signing_seed: Seed) -> None:
        self._key = signer_of(signing_seed)

    async def tick(self) -> None:
        """Start whatever is due: flood counts, a checkpoint, its cosigning. Never waits, and never raises."""
        for entry in self._floods.due(time.monotonic()):
            self.note(entry)
        if not self._maintenance_queued:
            self._maintenance_queued = True
            self._writer.submit(Job([], self._maintenance_done, self._maintain))

    async def sign_soon(self) -> None:
        """Start a checkpoint of what is durable by now, for a reviewer who waits for one."""
        self._signed_at = -math.inf
        await self.tick()

    def close(self) -> None:
        """Commit what is waiting, sign a checkpoint and offer it to the witnesses."""
        if self._closed:
            return
        self._closed = True
        for entry in self._floods.due(math.inf):
            self.note(entry)
        if self._signing:
            self._signing.join(TIMEOUT)
        if isinstance(self._key, HeldSigner):
            self._sign_in_custody(self._key)
        else:
            self._writer.submit(Job([], self._maintenance_done, self._sign))
        self._writer.close(TIMEOUT)
        self._cosigning.close(TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Store:
        with ExitStack() as on_failure:
            store = on_failure.enter_context(open_store(self._location, self._node, write=True))
            Tree(store).start(self._key, int(time.time()))
            on_failure.pop_all()
        return store

    def _submit(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = self._batches.pop(loop)
        self._writer.submit(Job(batch.encode(self._encoder), batch.finish))

    def _maintain(self, store: Store) -> None:
        self._seen.save()
        idle = self._signed is not None and self._signed.size == store.size() and not self.key_failure
        if time.monotonic() - self._signed_at >= (SIGN_IDLE if idle else SIGN_BUSY):
            self._sign(store)

    def _maintenance_done(self, _: bool) -> None:
        self._maintenance_queued = False

    def _sign(self, store: Store) -> None:
        self._signed_at, key = time.monotonic(), self._key
        if not isinstance(key, HeldSigner):
            self._signed = Tree(store).sign(key, int(time.time()), self._signed)
            self._cosigning.offer()
        elif not (self._closed or (self._signing and self._signing.is_alive())):
            signing = threading.Thread(
                target=self._sign_in_custody, args=(key,), name="partseal-checkpoint", daemon=True
            )
            signing.start()
            self._signing = signing

    def _sign_in_custody(self, key: HeldSigner) -> None:
        """Sign off the writer's thread and outside the log's lock, so that no entry waits for the key."""

        def keep(store: Store) -> None:
            Tree(store).keep(checkpoint, latest, key)
            self._signed = checkpoint
            self._cosigning.offer()

        if drafted := self._on_writer(lambda store: (*Tree(store).draft(self._signed), int(time.time()))):
            draft, latest, now = drafted
            try:
                checkpoint = signed(draft, key, now)
            except PartsealError as error:
                if str(error) != self._reported:
                    _logger.error("audit log cannot be signed", node=self._node, cause=str(error))
                self._reported = str(error)
            else:
                self._reported = None
                self._on_writer(keep)

    def _on_writer(self, work: Callable[[Store], _T]) -> _T | None:
        """Return None if the work failed, which the writer reports."""
        results: list[_T] = []
        done = threading.Event()
        self._writer.submit(Job([], lambda _: done.set(), lambda store: results.append(work(store))))
        done.wait(TIMEOUT)
        return results[0] if results else None


class _Batch:
    """The entries of one turn of an event loop. They cross to the writer, and back, together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: list[tuple[Entry, int, asyncio.Future[str | None]]] = []
        self._ids: list[tuple[str, asyncio.Future[str | None]]] = []
        self._loop = loop
        self._deadline = loop.call_later(TIMEOUT, self._answer, False)

    def encode(self, encoder: Encoder) -> list[Row]:
        """Encode the entries together, which takes half the time of encoding each during its own call."""
        rows = []
        for entry, now, waiter in self.waiting:
            try:
                audit_id, row = encoder.encode(entry, now)
            except Exception as error:
                if not waiter.done():
                    waiter.set_exception(error)
            else:
                rows.append(row)
                self._ids.append((audit_id, waiter))
        return rows

    def finish(self, durable: bool) -> None:
        self._loop.call_soon_threadsafe(self._answer, durable)

    def _answer(self, durable: bool) -> None:
        self._deadline.cancel()
        for audit_id, waiter in self._ids:
            if not waiter.done():
                waiter.set_result(audit_id if durable else None)


def _unrecorded() -> Unavailable:
    # Callers see this text, so the cause goes only to the operational log.
    return Unavailable("audit.unavailable", "the audit log cannot be written")
