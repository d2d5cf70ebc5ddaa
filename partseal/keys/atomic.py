"""Write a file so that it appears whole or not at all, and so that a killed process leaves no copy beside it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SHELL = "/bin/sh"
_OWN_FILES = "/proc/self/fd"


@contextmanager
def atomic_write(path: Path, mode: int, *, encrypted: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that durably replaces `path` when the block succeeds. On any failure `path` stays as it was.

    On Linux the file has no name until it is whole. Elsewhere, and on file systems such as NFS, it has a hidden one,
    which `removed_afterwards` guards if only the owner may read the file, and it is not `encrypted`.
    """
    hidden = path.with_name(f".partseal-{os.urandom(8).hex()}")
    secret = not (mode & 0o077 or encrypted)
    with ExitStack() as stack:
        nameless = descriptor = _open_nameless(path.parent, mode)
        if descriptor is None:
            stack.enter_context(removed_afterwards(hidden, if_killed=secret))
            try:
                descriptor = os.open(hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        file = stack.enter_context(open(descriptor, "wb"))
        yield file
        file.flush()
        os.fsync(descriptor)
        if nameless is not None:
            try:
                _link(nameless, path)
            except FileExistsError:
                # A link cannot replace a file, so the new one has the hidden name between these two calls.
                stack.enter_context(removed_afterwards(hidden, if_killed=secret))
                _link(nameless, hidden)
                os.replace(hidden, path)
        else:
            os.replace(hidden, path)
    with suppress(PermissionError):  # a folder may be writable and yet not readable
        sync_folder(path.parent)


@contextmanager
def removed_afterwards(path: Path, *, if_killed: bool = True) -> Iterator[None]:
    """Remove a file or folder when the block ends. If this process is killed first, a waiting shell removes it.

    The path stays after a power cut, if the shell is killed too, or if the system has no shell.
    """
    with ExitStack() as stack:
        if if_killed and os.path.exists(_SHELL):
            # `read` returns when the kernel closes this process's end of the pipe.
            command: list[str | Path] = [_SHELL, "-c", 'read _; command -p rm -rf -- "$0"', path.absolute()]
            shell = subprocess.Popen(command, stdin=subprocess.PIPE, env={}, start_new_session=True)
            stack.enter_context(shell)
            stack.callback(shell.kill)
        try:
            yield
        finally:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _open_nameless(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _link(descriptor: int, path: Path) -> None:
    # Python calls linkat, which follows the link in /proc, only if it gets a folder's descriptor. Linux ignores that
    # descriptor for an absolute path.
    os.link(f"{_OWN_FILES}/{descriptor}", path, src_dir_fd=descriptor)
