"""Keys in custody. Each call waits for the module or server, so none may be made on a node's event loop.

Whatever goes wrong is Unavailable. Every signature is checked against the public key that was first seen.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256

from partseal.custody.custodian import Custodian, Kind
from partseal.custody.urls import KeyUrl, Unusable
from partseal.model.errors import Unavailable

RULE = "custody.unavailable"
TIMEOUT = 5.0
PAUSE = 1.0  # after a failure, calls are refused for this long without asking

_T = TypeVar("_T")


class HeldKey(NamedTuple):
    url: KeyUrl
    kind: Kind
    public: bytes = b""

    @classmethod
    def provide(cls, url: KeyUrl, kind: Kind) -> "HeldKey":
        """Return the key at `url`, which is made there unless it exists, once it has been seen to work."""
        url, public = _breaker(url).call(lambda custodian: custodian.provide(url, kind, TIMEOUT))
        key, trial = cls(url, kind, public), b"\0partseal custody trial"
        if kind != "aes256":
            key.sign(trial)
        elif key.decrypt(key.encrypt(trial)) != trial:
            raise Unavailable(RULE, f"{url.description}: it does not decrypt what it encrypts")
        return key

    @property
    def failure(self) -> str | None:
        """Why this process's last call failed, if it did."""
        return _breaker(self.url).failure

    def sign(self, message: bytes) -> bytes:
        """Return an Ed25519 signature, or for P-256 an ECDSA one over SHA-256, as DER."""

        def checked(custodian: Custodian) -> bytes:
            signature = custodian.sign(self.url, self.kind, message, TIMEOUT)
            try:
                if self.kind == "ed25519":
                    ed25519.Ed25519PublicKey.from_public_bytes(self.public).verify(signature, message)
                else:
                    point = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), self.public)
                    point.verify(signature, message, ec.ECDSA(SHA256()))
            except (InvalidSignature, ValueError):
                raise Unusable("it is the wrong key: its signature does not match the known public key") from None
            return signature

        return _breaker(self.url).call(checked)

    def encrypt(self, secret: bytes) -> bytes:
        return _breaker(self.url).call(lambda custodian: custodian.encrypt(self.url, secret, TIMEOUT))

    def decrypt(self, data: bytes) -> bytes | None:
        return _breaker(self.url).call(lambda custodian: custodian.decrypt(self.url, data, TIMEOUT))


class _Breaker:
    """After a failure, one call at a time tries again, so that a hung custodian cannot hold every thread."""

    def __init__(self, url: KeyUrl) -> None:
        self.failure: str | None = None
        self._url, self._failed_at, self._trying = url, 0.0, threading.Lock()

    def call(self, work: Callable[[Custodian], _T]) -> _T:
        failure = self.failure
        if failure and (time.monotonic() - self._failed_at < PAUSE or not self._trying.acquire(blocking=False)):
            raise Unavailable(RULE, failure)
        try:
            result = work(_custodian(self._url))
        except Unusable as error:
            self._failed_at = time.monotonic()
            self.failure = cause = f"{self._url.description}: {error}"
            raise Unavailable(RULE, cause) from None
        else:
            self.failure = None
            return result
        finally:
            if failure:
                self._trying.release()


def _breaker(url: KeyUrl) -> _Breaker:
    return _breaker_in(os.getpid(), url)


@cache
def _breaker_in(process: int, url: KeyUrl) -> _Breaker:
    """A forked worker must share no lock with its parent."""
    return _Breaker(url)


def _custodian(url: KeyUrl) -> Custodian:
    if url.foreign:
        raise Unusable("its URL is in a folder that belongs to another user; run this as that user")
    if url.server:
        from partseal.custody.transit import engine_for

        return engine_for(url)
    from partseal.custody.pkcs11_module import module_for

    return module_for(url)
