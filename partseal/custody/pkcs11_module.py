"""A PKCS#11 token, used through a child process.

A vendor's library may hang, crash, or not survive a fork. A child can be ended and started afresh, and a thread cannot.
"""

import os
import subprocess
import sys
import threading
from functools import cache
from importlib.util import find_spec
from multiprocessing import Pipe
from typing import Any

from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from partseal.custody.custodian import Kind
from partseal.custody.urls import KeyUrl, Unusable
from partseal.model.errors import MissingExtra

_PYTHON_START = 60.0  # the module is not loaded until the first question, so this is only for a busy machine
_OF_THE_KEY = ("object", "id", "type")


class _Slow(Unusable):
    def __init__(self, timeout: float) -> None:
        super().__init__(f"the module did not answer within {timeout:g} seconds")


class _Child:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            # In a session of its own, it outlasts Ctrl-C and signs the last checkpoint. It ends with its pipe.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "partseal.custody.pkcs11_session", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self.used = False
        self._pipe.poll(_PYTHON_START)

    def ask(self, question: tuple[object, ...], timeout: float) -> tuple[str, Any]:
        try:
            if not self.used and self._pipe.poll():
                self._pipe.recv()  # it has started
            self.used = True
            self._pipe.send(question)
            if not self._pipe.poll(timeout):
                raise _Slow(timeout)
            answer: tuple[str, Any] = self._pipe.recv()
        except (OSError, EOFError):
            return "failed", "the module crashed"
        return answer

    def end(self) -> None:
        self._pipe.close()
        self._process.kill()
        # A process that hangs in a driver may take long to die.
        threading.Thread(target=self._process.wait, daemon=True).start()


class Module:
    """One login to one token, which answers one question at a time."""

    def __init__(self, path: str, token: tuple[tuple[str, bytes], ...]) -> None:
        if find_spec("pkcs11") is None:
            raise MissingExtra("a pkcs11: URL", "pkcs11")
        self._path, self._token = path, dict(token)
        self._child: _Child | None = None
        self._starting, self._turn = threading.Lock(), threading.Lock()
        self._wrong_pin: str | None = None

    def provide(self, url: KeyUrl, kind: Kind, timeout: float) -> tuple[KeyUrl, bytes]:
        return url, self._ask(url, "provide", kind, b"", timeout)

    def sign(self, url: KeyUrl, kind: Kind, message: bytes, timeout: float) -> bytes:
        signature: bytes = self._ask(url, "sign", kind, message, timeout)
        if kind == "ed25519":
            return signature
        return encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))

    def encrypt(self, url: KeyUrl, secret: bytes, timeout: float) -> bytes:
        return bytes(self._ask(url, "encrypt", "aes256", secret, timeout))

    def decrypt(self, url: KeyUrl, data: bytes, timeout: float) -> bytes | None:
        secret: bytes | None = self._ask(url, "decrypt", "aes256", data, timeout)
        return secret

    def _ask(self, url: KeyUrl, action: str, kind: Kind, data: bytes, timeout: float) -> Any:
        pin, names = url.credential(), dict(url.path)
        question = (self._path, self._token, pin, action, kind, names.get("object"), names.get("id") or None, data)
        self._started()
        if not self._turn.acquire(timeout=timeout):
            raise _Slow(timeout)
        try:
            # A token locks after a few wrong PINs, so none is tried twice.
            while pin != self._wrong_pin:
                child = self._started()
                was_used, outcome = child.used, "failed"
                try:
                    outcome, value = child.ask(question, timeout)
                finally:
                    if outcome != "done":
                        self._child = None
                        child.end()
                if outcome == "done":
                    return value
                if outcome == "wrong PIN":
                    self._wrong_pin = pin
                elif not was_used:  # an older session may merely have lapsed, so a new one gets the same question
                    raise Unusable(value)
            raise Unusable("the PIN is wrong; it is not tried again until it changes")
        finally:
            self._turn.release()

    def _started(self) -> _Child:
        with self._starting:
            try:
                child = self._child = self._child or _Child()
            except OSError as error:
                raise Unusable(f"no process can be started for the module: {error.strerror}") from None
            return child


_making = threading.Lock()
os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


def module_for(url: KeyUrl) -> Module:
    token = tuple(each for each in url.path if each[0] not in _OF_THE_KEY)
    with _making:
        return _module_in(os.getpid(), url.get("module-path"), token, url.credential_file)


@cache
def _module_in(process: int, path: str, token: tuple[tuple[str, bytes], ...], pin_source: object) -> Module:
    """A forked worker has a child of its own."""
    return Module(path, token)
