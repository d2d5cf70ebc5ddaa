"""Files that hold keys: replaced whole or not at all, durable once written, and never readable by others on the way."""

import codecs
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from partseal.crypto.records import MAX_SIZE
from partseal.keys.atomic import atomic_write, removed_afterwards
from partseal.keys.atomic import sync_folder as sync_folder
from partseal.model.errors import InputError, PartsealError, Unavailable

T = TypeVar("T")
Stamp = tuple[int, ...] | None


def read_file(path: Path, read: Callable[[bytes], T]) -> T:
    """Return what `read` makes of a file. Whatever is wrong with it is an InputError that names the file."""
    try:
        with open(path, "rb") as file:
            return read(file.read(MAX_SIZE + 1))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except Unavailable:  # a key in custody is out of reach, which is no fault of the file
        raise
    except PartsealError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError):
        raise InputError(f"{path}: it is damaged, or another kind of file") from None


def text_of(data: bytes) -> str:
    """Return a small text file as an editor or a shell's redirection may have saved it."""
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return data.decode(encoding, "replace").strip().rstrip("\x1a").strip()


def write_file(path: Path, data: bytes, *, private: bool = False, encrypted: bool = False) -> None:
    mode = 0o600 if private else 0o644
    with atomic_write(path, mode, encrypted=encrypted) as file:
        os.fchmod(file.fileno(), mode)  # whatever the umask is
        if os.geteuid() == 0:
            # Root often runs these commands for a node that has an account of its own, and must still read them.
            owner = path.parent.stat()
            with suppress(PermissionError):
                os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(data)


def update_file(path: Path, data: bytes) -> None:
    """Write a public file unless it already holds `data`, so that nodes reload only for a real change."""
    with suppress(FileNotFoundError):
        if path.stat().st_size == len(data) and path.read_bytes() == data:
            return
    write_file(path, data)


def share_file(source: Path, path: Path) -> None:
    """Make `path` the same public file as `source`: a hard link where one account has both, and otherwise a copy."""
    with suppress(OSError):
        if path.exists() and path.samefile(source):
            return
        if path.parent.stat().st_uid == source.stat().st_uid:
            link = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
            os.link(source, link)
            try:
                os.replace(link, path)
            finally:
                link.unlink(missing_ok=True)
            sync_folder(path.parent)
            return
    update_file(path, source.read_bytes())


def stamp(path: Path) -> Stamp:
    """Return a value that changes whenever the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file against other threads and processes. A crash releases it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` when the block succeeds, and otherwise leaves nothing behind.

    `path` must not exist, or be an empty folder.
    """
    exists = path.is_dir()
    if any(path.iterdir()) if exists else os.path.lexists(path):
        raise InputError(f"{path}: it already exists, and nothing is ever overwritten; name a new or empty folder")
    missing = [parent for parent in path.absolute().parents if not os.path.lexists(parent)]
    made: list[Path] = []
    # An existing folder may be a mount point or somebody's working directory, so it is filled, not replaced.
    scratch = path / ".partseal-unfinished" if exists else path.parent / f".partseal-unfinished-{os.urandom(4).hex()}"
    try:
        try:
            scratch.mkdir(0o755, parents=True)
            made.append(scratch)
            if exists and len(os.listdir(path)) > 1:
                raise FileExistsError(0, "something else has just been put there")
        except OSError as error:
            raise InputError(f"{path}: it cannot be made: {error.strerror}") from None
        with removed_afterwards(scratch):
            yield scratch
            if exists:
                for entry in list(scratch.iterdir()):
                    made.append(entry.rename(path / entry.name))
            else:
                try:
                    scratch.rename(path)
                except OSError as error:
                    raise InputError(f"{path}: it cannot be made: {error.strerror}") from None
    except BaseException:
        with suppress(OSError):
            for entry in filter(Path.exists, made):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            for parent in missing:
                parent.rmdir()
        raise
    sync_folder(path if exists else path.parent)
