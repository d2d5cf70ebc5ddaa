"""Reading and writing files of any size, or pipes, in bounded memory."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, TypeAlias

from partseal.crypto import envelope
from partseal.crypto.envelope import Envelope
from partseal.crypto.verification import check_body, tampered
from partseal.keys.atomic import atomic_write
from partseal.model.errors import InputError

Place: TypeAlias = str | os.PathLike[str] | BinaryIO
Progress: TypeAlias = Callable[[str, int, int | None], object]  # the step, the bytes done, and their total if known


class Source:
    """A file or pipe that is read in whole blocks, and counted."""

    def __init__(self, file: BinaryIO, step: str, progress: Progress | None) -> None:
        self.file, self.step, self._progress = file, step, progress
        self.copy: BinaryIO | None = None
        self.done = 0
        self.total = None
        with suppress(OSError, AttributeError):
            self.total = os.fstat(file.fileno()).st_size or None

    def read(self, length: int) -> bytes:
        """Return `length` bytes, or fewer only at the end."""
        pieces, missing = [], length
        while missing:
            piece = self.file.read(missing)
            if not isinstance(piece, bytes):
                raise InputError("the input must be a blocking binary stream")
            if not piece:
                break
            pieces.append(piece)
            missing -= len(piece)
        data = b"".join(pieces)
        self.done += len(data)
        if self.copy is not None:
            self.copy.write(data)
        if self._progress is not None:
            self._progress(self.step, self.done, self.total)
        return data


class Scan:
    """One pass over a sealed file, which checks each body against its digest. The signatures are not yet verified."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._origin = source.file.tell() if source.copy is None and source.file.seekable() else 0
        self._body_start = 0
        self._running_digests: list[bytes] = []  # the digest of the part's body up to the end of each piece
        self._bodies: list[tuple[int, bytes]] = []
        self.head: Envelope = envelope.read(source.read, self._take)
        for each, (size, digest) in zip((self.head, *self.head.attachments), self._bodies, strict=True):
            check_body(each.signed, size, digest)

    def body(self, step: str) -> Iterator[bytes]:
        """Yield the very bytes that were checked. Each piece is compared first, since a file can change meanwhile."""
        source = self._source
        source.file, source.copy = source.copy or source.file, None
        source.step, source.total, source.done = step, source.done, self._body_start
        source.file.seek(self._origin + self._body_start)
        hasher = sha256()
        for expected, piece in zip(self._running_digests, envelope.pieces(source.read), strict=False):
            hasher.update(piece)
            if hasher.digest() != expected:
                raise tampered("the file changed while it was being opened")
            yield piece

    def _take(self, pieces: Iterator[bytes]) -> bytes:
        first = not self._bodies
        if first:
            self._body_start = self._source.done
        hasher, size = sha256(), 0
        for piece in pieces:
            hasher.update(piece)
            size += len(piece)
            if first:
                self._running_digests.append(hasher.digest())
        self._bodies.append((size, hasher.digest()))
        return b""


@contextmanager
def reading(place: Place, step: str, progress: Progress | None = None, *, twice: bool = False) -> Iterator[Source]:
    """With `twice`, what comes from a pipe is also kept in a nameless temporary file."""
    with ExitStack() as stack:
        file = stack.enter_context(open(place, "rb", buffering=0)) if isinstance(place, str | os.PathLike) else place
        source = Source(file, step, progress)
        if twice and not file.seekable():
            source.copy = stack.enter_context(tempfile.TemporaryFile())
        yield source


@contextmanager
def writing(place: Place, source: Source, *, private: bool) -> Iterator[Callable[[bytes | memoryview], None]]:
    """A path gets the whole output at once, and is left as it was on any failure. Streams are just written to."""
    if not isinstance(place, str | os.PathLike):
        _check_not_same_file(source, lambda: os.fstat(place.fileno()))
        yield _writer(place)
        place.flush()
        return
    _check_not_same_file(source, lambda: os.stat(place))
    if os.path.exists(place) and not os.path.isfile(place):
        with open(place, "wb") as device:
            yield _writer(device)
        return
    with ExitStack() as stack:
        try:
            file = stack.enter_context(atomic_write(Path(os.path.realpath(place)), 0o600 if private else 0o666))
        except OSError as error:
            raise InputError(f"{place}: cannot write there: {error.strerror}") from None
        yield _writer(file)


def _writer(file: BinaryIO) -> Callable[[bytes | memoryview], None]:
    def write(data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:  # an unbuffered stream may take only some
            written = file.write(rest)
            if not written:
                raise InputError("the output must be a blocking binary stream")
            rest = rest[written:]

    return write


def _check_not_same_file(source: Source, status: Callable[[], os.stat_result]) -> None:
    with suppress(OSError, AttributeError):
        out = status()
        if stat.S_ISREG(out.st_mode) and os.path.samestat(out, os.fstat(source.file.fileno())):
            raise InputError("the input and the output are the same file; give the output another name")
