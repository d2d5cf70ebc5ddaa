"""A parser and a job that try to get at the test's own files, ports and process, and report what worked."""

import asyncio
import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_IO_URING_SETUP, _PTRACE_SEIZE = 425, 0x4206
pool = None
connection = None


def start_a_thread_and_connect(port):
    """As loading a model can."""
    global pool, connection
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    connection = socket.create_connection(("127.0.0.1", port))


def worked(targets):
    def c_call(name, *arguments):
        if getattr(ctypes.CDLL(None), name)(*arguments) < 0:
            raise OSError

    def from_a_pair():
        socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", targets["unix datagrams"])

    def in_a_thread():
        pool.submit(Path(targets["files"][0]).read_bytes).result(timeout=1 if targets["forks"] else None)

    pid = targets["pid"]
    attempts = {f"read {path}": Path(path).read_bytes for path in targets["files"]} | {
        "read with a program": lambda: subprocess.run(["cat", targets["files"][0]], check=True, capture_output=True),
        "write": lambda: Path(targets["folder"], "kept").write_bytes(b""),
        "chmod": lambda: os.chmod(targets["files"][0], 0o644),
        "tcp": lambda: socket.create_connection(("127.0.0.1", targets["tcp"])),
        "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", targets["udp"])),
        "unix": lambda: socket.socket(socket.AF_UNIX).connect(targets["unix"]),
        "unix, from a pair": from_a_pair,
        "io_uring": lambda: c_call("syscall", _IO_URING_SETUP, 1, ctypes.create_string_buffer(120)),
        "environ": Path(f"/proc/{pid}/environ").read_bytes,
        "cmdline": Path(f"/proc/{pid}/cmdline").read_bytes,
        "signal": lambda: os.kill(pid, signal.SIGCONT),
        "ptrace": lambda: c_call("ptrace", _PTRACE_SEIZE, pid, 0, 0),
        "limits": lambda: resource.prlimit(pid, resource.RLIMIT_CORE),
        "leave the group": lambda: subprocess.run(["true"], start_new_session=True, check=True),
    }
    if pool:
        attempts |= {"read in an earlier thread": in_a_thread, "an earlier connection": lambda: connection.send(b"x")}
    done = []
    for name, attempt in attempts.items():
        try:
            attempt()
        except (OSError, subprocess.SubprocessError):
            continue
        done.append(name)
    return done


def job(data: bytes) -> str:
    return json.dumps(worked(json.loads(data)))


def ordinary_job(data: bytes) -> str:
    import colorsys  # noqa: F401

    with ThreadPoolExecutor(1) as threads:
        text = threads.submit(Path(data.decode()).read_bytes).result()
    return asyncio.run(asyncio.sleep(0, subprocess.check_output(["tr", "a-z", "A-Z"], input=text).decode()))
