"""The caller's side: start a fork server for each module, hand it calls, and trust nothing that comes back."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from partseal.model import errors
from partseal.model.errors import InputError, Malformed, PartsealError, TooFast, TooLarge, Unavailable
from partseal.sandbox import frames
from partseal.sandbox.readable import lies_among_code

AT_ONCE = max(2, min(os.cpu_count() or 1, 8))
MAX_ANSWER = 256 << 20
_SECONDS_TO_GET_READY = 300
_SECONDS_IN_LINE = 60
_UNSAFE = "PARTSEAL_UNSAFE_NO_SANDBOX"
_ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",
    # glibc reserves 64 MiB of addresses for each thread's heap, which would count as the call's memory.
    "MALLOC_ARENA_MAX": "2",
    # Freed buffers are used again, which saves the page faults of new ones.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    # A pool of threads does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

Function = Callable[..., Any] | str


def call(
    function: Function,
    *arguments: object,
    seconds: float = 20,
    memory: int = 1024 << 20,
    prepare: Sequence[Any] = (),
    reads: Sequence[str] = (),
) -> Any:
    """Run a module-level function, or "MODULE:FUNCTION", in a new confined process. This blocks, and is thread-safe.

    Arguments and the result are plain data: None, booleans, numbers, strings, bytes, lists and dicts. A tuple arrives
    as a list. The result comes from a process that a hostile file may have taken over, so check it before use.

    The module is imported once, before confinement, and so is `prepare` run: a function and its arguments, which may
    load a model. Neither may start a thread. `reads` are files or folders that the function may read, besides code.

    A PartsealError that the function raises is raised here. Otherwise a failure is a Refused, with the rule
    `sandbox.too-slow`, `sandbox.too-large` (memory, in bytes), `sandbox.failed`, `sandbox.busy` or
    `sandbox.unavailable`. A module that cannot be loaded is an InputError.
    """
    name = _name(function)
    request = frames.frame([name, arguments, seconds, memory])
    plan = {"module": name.partition(":")[0], "prepare": prepare and [_name(prepare[0]), *prepare[1:]], "reads": reads}
    server = _state.server(plan)
    if not _state.places.acquire(timeout=_SECONDS_IN_LINE):
        raise TooFast("sandbox.busy", "too many files are waiting to be read")
    try:
        channel, lifeline = server.fork()
        with channel, lifeline:
            return _exchange(channel, request, seconds)
    except TimeoutError:
        raise TooLarge("sandbox.too-slow", f"reading it was ended after {seconds:g} seconds") from None
    except (EOFError, OSError):
        raise Malformed("sandbox.failed", "the process that read it ended without an answer") from None
    finally:
        _state.places.release()


def require(what: str, *, unsafe: bool = False) -> None:
    """Raise InputError if `what` would run unconfined here. With `unsafe` it may, in all of this process."""
    from partseal.sandbox.confinement import missing

    _state.unsafe |= unsafe
    if not is_unsafe() and (cause := missing()):
        raise InputError(f"{what} needs a sandbox, but {cause}. To go without, set {_UNSAFE}=true")


def is_unsafe() -> bool:
    """Say whether the operator lets work go on where it cannot be confined. Where it can, it still is."""
    return _state.unsafe or os.environ.get(_UNSAFE, "").strip().lower() in ("1", "true", "yes", "on")


def hide(*paths: str | os.PathLike[str] | None) -> None:
    """Keep these files and folders from every later call, even if they lie among the code."""
    _state.hidden |= set(filter(lies_among_code, (os.path.realpath(path) for path in paths if path)))


class _Server:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self._plan: dict[str, Any] = {}

    def start(self, plan: dict[str, Any]) -> None:
        """Start it unless it runs with this plan."""
        with self._lock:
            if self._process and self._process.poll() is None and plan == self._plan:
                return
            if self._process:
                # The old server ends once its children have.
                self._control.close()
                threading.Thread(target=self._process.wait, daemon=True).start()
            self._plan = {}
            self._control, theirs = socket.socketpair()
            environment = _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
            try:
                with theirs:
                    self._process = subprocess.Popen(
                        (sys.executable, "-B", "-P", "-m", "partseal.sandbox.server"),
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=environment,
                        start_new_session=True,
                    )
                _exchange(self._control, frames.frame(plan), _SECONDS_TO_GET_READY)
            except (EOFError, OSError):
                raise Unavailable("sandbox.unavailable", "the sandbox's process did not start") from None
            self._plan = plan

    def fork(self) -> tuple[socket.socket, socket.socket]:
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with self._lock, their_channel, their_lifeline, suppress(OSError):  # A dead server shows as a closed channel.
            socket.send_fds(self._control, [b"."], [their_channel.fileno(), their_lifeline.fileno()])
        return channel, lifeline


class _State:
    def __init__(self) -> None:
        self.unsafe = False
        self.hidden: frozenset[str] = frozenset()
        self.forget_servers()

    def forget_servers(self) -> None:
        self.places = threading.BoundedSemaphore(AT_ONCE)
        self._servers: dict[bytes, _Server] = {}

    def server(self, plan: dict[str, Any]) -> _Server:
        server = self._servers.setdefault(frames.frame(plan), _Server())
        server.start(plan | {"unsafe": is_unsafe(), "hidden": sorted(self.hidden)})
        return server


_state = _State()
# A web server that forks its workers must not leave them sharing locks and sockets.
os.register_at_fork(after_in_child=_state.forget_servers)


def _name(function: Function) -> str:
    return function if isinstance(function, str) else f"{function.__module__}:{function.__qualname__}"


def _exchange(channel: socket.socket, request: bytes, seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    channel.settimeout(seconds)
    channel.sendall(request)
    size = int.from_bytes(_receive(channel, frames.HEADER, deadline))
    if size > MAX_ANSWER:
        raise TooLarge("sandbox.too-large", f"reading it gave more than {MAX_ANSWER >> 20} MiB")
    match frames.decode(_receive(channel, size, deadline)):
        case {"result": result}:
            return result
        case {"error": "InputError", "arguments": [str(cause)]}:
            raise InputError(cause)
        case {"error": str(name), "arguments": [str(first), str(second)]}:
            kind = vars(errors).get(name)
            if isinstance(kind, type) and issubclass(kind, PartsealError):
                raise kind(first[:100], second[:500])
    raise EOFError


def _receive(channel: socket.socket, size: int, deadline: float) -> bytes:
    pieces = []
    while size:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        channel.settimeout(left)
        if not (piece := channel.recv(min(size, 1 << 20))):
            raise EOFError
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
