"""How far a node's log had got, kept in a file outside it, so that a log that is gone or cut short is noticed.

This finds accidents. Whoever can change the log can change this file too, and only a witness finds that.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import orjson
import structlog

from partseal.audit.backends import open_store
from partseal.audit.merkle import HASH_SIZE
from partseal.audit.store import BLOCK, Absent, Damaged, Store, StoreFailed
from partseal.audit.tree import Tree
from partseal.model.errors import InputError

VERSION = 1
_WIDTH = 256  # the file is overwritten in place, within one sector
_UNKNOWN_SIZE = 2**62
_RECENT = 32 * BLOCK  # more entries than a write-ahead log holds
_HASH = "SELECT CAST(hash AS {bytes}) FROM entries WHERE number = ?"

_logger = structlog.get_logger()


class Lost(StoreFailed):
    """The log no longer holds all that the node committed to it."""

    def __init__(self, what: str, known: int) -> None:
        self.what, self.known = f"{what}, but its node had written {known:,} entries", known
        super().__init__(f"{self.what}; put it back, or go on without them with `partseal audit accept-loss`")


class Mark(NamedTuple):
    losses: int = 0  # how many an operator has accepted. A mark with fewer no longer counts
    entries: int = 0
    hash: str = ""  # of the last entry
    file_size: int = 0  # a database's file that is smaller than this is read through


class Seen:
    """The file is in `folder`, or else beside the log. With neither, only a running node notices a loss."""

    def __init__(self, location: str | Path, node: str, folder: Path | None) -> None:
        self._location, self._node = location, node
        if "://" in str(location):
            # The database's name alone, since its address and user differ between a node and an auditor.
            place = "postgresql:" + str(location).partition("?")[0].rpartition("/")[2]
        else:
            path = Path(location).parent.resolve() / Path(location).name
            folder = folder or path.parent
            place = path.name if path.parent == folder.resolve() else str(path)  # a home may be moved
        self.path = folder and folder / f"log-{sha256(os.fsencode(f'{node} {place}')).hexdigest()[:12]}.seen"
        self.mark = Mark()
        self._file: int | None = None
        self._synced: Mark | None = None
        self._doubted, self._warned = True, False

    def require_kept(self, newest: tuple[int, bytes] | None = None) -> None:
        """Raise Lost unless a new reader finds all that this process and the file know of. Nothing is written.

        `newest` is the number and hash of an entry that nobody relies on yet. Without it, this is a StoreFailed.
        """
        stored = self.stored()
        if stored.losses > self.mark.losses:
            self.mark = stored
        marks = {each for each in (self.mark, stored) if each.entries and each.losses == self.mark.losses}
        if not (marks or newest):
            return
        best = max(marks, default=self.mark)
        try:
            with open_store(self._location, self._node) as store:
                for mark in marks:
                    require_held(store, mark)
                if store.file_size() < max((each.file_size for each in marks), default=0):
                    store.read_through()
                elif self._doubted:
                    store.run("SELECT count(*) FROM entries WHERE number > ?", best.entries - _RECENT)
                self.mark, self._doubted = best._replace(file_size=store.file_size()), False
                if newest and store.run(_HASH, newest[0]) != [newest[1:]]:
                    raise StoreFailed("a commit did not reach the audit log's file")
        except Absent:
            raise Lost("the audit log is gone", best.entries) from None
        except Damaged:
            raise Lost("the audit log is damaged", best.entries) from None

    def advance(self, entries: int, last_hash: bytes) -> None:
        """Note a commit. It is one write to the page cache, which outlives the process."""
        self.mark = Mark(self.mark.losses, entries, last_hash.hex(), self.mark.file_size)
        self._write(self.mark)

    def doubt(self, *, whole: bool) -> None:
        """Have the recent entries read before the log is used again. The `whole` is read by a later start too."""
        self._doubted = True
        if whole:
            self.mark = self.mark._replace(file_size=_UNKNOWN_SIZE)
            # Another worker may have got further, and the file must not go back.
            with suppress(StoreFailed, InputError):
                if (stored := self.stored()).losses == self.mark.losses:
                    self._write(max(stored, self.mark)._replace(file_size=_UNKNOWN_SIZE))

    def save(self) -> None:
        """Bring the file up to date on the disk, even if it was removed meanwhile."""
        self.close()
        if self.path is None:
            return
        try:
            # Opened before it is read, so that a file which `begin_anew` has just put there is never overwritten.
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            if (stored := self.stored()).losses > self.mark.losses:
                self.mark = stored
                self.save()
                return
            if stored[:2] <= self.mark[:2] and not stored == self.mark == self._synced:
                self._write(self.mark)
                os.fsync(self._file)
                self._synced = self.mark
        except (OSError, InputError):
            if not self._warned:
                self._warned = True
                with suppress(OSError, ValueError):
                    _logger.warning("a log that is lost while this node is down will go unnoticed", path=str(self.path))

    def begin_anew(self, entries: int, last_hash: bytes) -> None:
        """Replace what every process of the node knows."""
        assert self.path is not None
        draft = self.path.with_suffix(f".{os.getpid()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb", buffering=0) as file:
            file.write(_encoded(Mark(self.stored().losses + 1, entries, last_hash.hex())))
            os.fsync(file.fileno())
        draft.replace(self.path)

    def stored(self) -> Mark:
        if self.path is None:
            return Mark()
        try:
            # A read can meet a worker's write half way, so two must agree.
            before, text = None, self.path.read_bytes()
            while text != before:
                before, text = text, self.path.read_bytes()
            if not text:
                return Mark()
            fields = orjson.loads(text)
            if fields["version"] != VERSION:
                raise InputError(f"{self.path}: this file's version is not {VERSION}; it needs a later partseal")
            return Mark(int(fields["losses"]), int(fields["entries"]), str(fields["hash"]), int(fields["file_size"]))
        except (FileNotFoundError, NotADirectoryError):
            return Mark()
        except OSError as error:
            raise StoreFailed(f"{self.path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path}: this file is unreadable; remove it if the log has lost nothing") from None

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _write(self, mark: Mark) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.pwrite(self._file, _encoded(mark), 0)


def require_held(store: Store, mark: Mark) -> None:
    """Raise Lost unless the log has the marked entry, or its hash if it was pruned."""
    found = store.run(_HASH, mark.entries)
    if not mark.entries or (found and (found[0][0] or b"").hex() == mark.hash):
        return
    if (size := store.size()) < mark.entries:
        raise Lost(f"the audit log ends at entry {size:,}", mark.entries)
    block, place = divmod(mark.entries - 1, BLOCK)
    if found or Tree(store).leaves(block)[place * HASH_SIZE : (place + 1) * HASH_SIZE].hex() != mark.hash:
        raise Lost("the audit log has been replaced by another", mark.entries)


def _encoded(mark: Mark) -> bytes:
    return orjson.dumps({"version": VERSION, **mark._asdict()}).ljust(_WIDTH - 1) + b"\n"
