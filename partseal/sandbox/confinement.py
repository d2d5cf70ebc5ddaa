"""Confine this process for good: Landlock for files, seccomp for all else, and limits on memory and time.

Not hidden: whether a file exists, its size, and the names in folders on Python's path. Freed memory is not wiped.
"""

import ctypes
import math
import os
import resource
import signal
import socket
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import landlock
from landlock import FSAccess
from landlock.plumbing import get_restrict_self

from partseal.model.errors import InputError, Unavailable
from partseal.sandbox import syscalls
from partseal.sandbox.readable import readable

_PR_SET_DUMPABLE, _PR_GET_SECCOMP = 4, 21
_ALL_THREADS, _ALL_THREADS_SINCE = 8, 8  # Landlock's flag, and the version of its ABI that brought it
_OMP_PAUSE_HARD = 2


@cache
def missing() -> str | None:
    """Say what this machine lacks to confine a process, if anything."""
    if sys.platform != "linux":
        return "only Linux has Landlock and seccomp"
    # The library takes an errno that an earlier call left behind for its own.
    ctypes.set_errno(0)
    try:
        landlock.landlock_abi_version()
    except (OSError, ValueError):
        return "Landlock is off: it needs Linux 5.13, `landlock` in the kernel's `lsm=`, and a runtime that allows it"
    try:
        import pyseccomp  # noqa: F401
    except (OSError, RuntimeError, AttributeError):
        return "libseccomp is not installed: run apt-get install libseccomp2, or dnf install libseccomp"
    return "this kernel has no seccomp" if ctypes.CDLL(None).prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) < 0 else None


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Linux ignores that limit when it pipes dumps to a collector, as most distributions have it do.
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise InputError("core dumps cannot be turned off")


class Confinement:
    """Made once the imports are done, and entered by this process or by each of its forks."""

    def __init__(
        self, *, unsafe: bool, reads: Sequence[str] = (), hidden: Iterable[str] = (), programs: bool = False
    ) -> None:
        self._files: landlock.Ruleset | None = None
        if cause := missing():
            if not unsafe:
                raise Unavailable("sandbox.unavailable", f"{cause}. To go without, set PARTSEAL_UNSAFE_NO_SANDBOX=true")
            return
        self._syscalls = syscalls.allowed(programs)
        ctypes.set_errno(0)
        self._files = landlock.Ruleset()
        self._files.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
        # An import lists each folder on the path.
        self._files.allow(*filter(os.path.isdir, sys.path), rules=FSAccess.READ_DIR)
        read = FSAccess.READ_FILE | FSAccess.EXECUTE
        for path in readable(reads, hidden):
            with suppress(FileNotFoundError):  # Another process has just replaced a cached module.
                self._files.allow(path, rules=read | FSAccess.READ_DIR if path.is_dir() else read)

    def close_sockets(self) -> None:
        """A model's download can leave a connection open. An unnamed pair, such as an event loop's, stays."""
        if self._files:
            _close_sockets()

    def leave_threads_behind(self) -> None:
        """Go on in a fork if an import has started threads, and this kernel could not confine them."""
        if self._files and landlock.landlock_abi_version() < _ALL_THREADS_SINCE and _has_threads():
            # GNU OpenMP, which PyTorch uses, hangs after a fork unless its pool has been ended.
            if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_HARD)
            if child := os.fork():
                os.waitpid(child, 0)
                os._exit(0)

    def enter(self, seconds: float, memory: int) -> None:
        """`memory` is in bytes, beyond what the process has now."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        # The caller ends a process that is late. This ends one whose caller has died.
        signal.alarm(math.ceil(seconds) + 1)
        if sys.platform == "linux":
            limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory
            # A lower limit that is already in force stays.
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        if self._files:
            has_threads = _has_threads()
            ctypes.set_errno(0)
            self._files.apply()
            if has_threads:
                # The library binds only this thread. A kernel that cannot bind them all raises here.
                get_restrict_self()(self._files._fd, _ALL_THREADS)
            syscalls.load(self._syscalls)


def _has_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1


def _close_sockets() -> None:
    with open(os.devnull, "rb") as nowhere:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if os.path.exists(f"/proc/self/fd/{descriptor}") and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as found:
                    if not _is_pair(found):
                        # The number stays taken, so its owner cannot later close another file by it.
                        os.dup2(nowhere.fileno(), descriptor)


def _is_pair(found: socket.socket) -> bool:
    with suppress(OSError):
        is_stream = found.family == socket.AF_UNIX and found.type == socket.SOCK_STREAM
        return is_stream and not found.getsockname() and not found.getpeername()
    return False
