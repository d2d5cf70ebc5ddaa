"""The transit engine of OpenBao or Vault, over its HTTP API. Nothing that the server says goes into an error."""

import os
import ssl
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import httpx
from cryptography.hazmat.primitives import serialization

from partseal.custody.custodian import Kind
from partseal.custody.urls import KeyUrl, Unusable, is_local

_TYPES = {"ed25519": "ed25519", "p256": "ecdsa-p256", "aes256": "aes256-gcm96"}
_CAUSES = {
    400: "there is no such key or version, or it is of the wrong type",
    403: "the token is wrong or has expired, or its policy does not allow this",
    404: "there is no such mount or key",
    503: "the server is sealed or not ready",
}


class Engine:
    def __init__(self, server: str, ca: str | None) -> None:
        try:
            trusted = ssl.create_default_context(cafile=ca)
        except OSError:
            raise Unusable("the file in ca cannot be read as PEM certificates") from None
        try:
            self._client = httpx.Client(base_url=server, verify=trusted, trust_env=not is_local(httpx.URL(server).host))
        except (httpx.InvalidURL, ValueError, ImportError):
            raise Unusable("the server's address, or the proxy's, is unusable") from None

    def provide(self, url: KeyUrl, kind: Kind, timeout: float) -> tuple[KeyUrl, bytes]:
        if (key := self._ask(url, "keys", None, timeout, absent=404)) is None:
            self._ask(url, "keys", {"type": _TYPES[kind], "exportable": False}, timeout)
            key = self._ask(url, "keys", None, timeout)
        with _reading():
            if key["type"] != _TYPES[kind] or key.get("derived"):
                raise Unusable(f"it must be of the type {_TYPES[kind]}, and not derived")
            if kind == "aes256":
                return url, b""
            # The version is kept, or a rotation at the server would change the key under the roster.
            version = int(url.get("version") or key["latest_version"])
            if str(version) not in key["keys"]:
                raise Unusable("there is no such version")
            text = key["keys"][str(version)]["public_key"]
            if kind == "ed25519":
                return url.at_version(version), b64decode(text)
            return url.at_version(version), serialization.load_pem_public_key(text.encode()).public_bytes(
                serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
            )

    def sign(self, url: KeyUrl, kind: Kind, message: bytes, timeout: float) -> bytes:
        asked = {"input": b64encode(message).decode(), "key_version": int(url.get("version") or 0)}
        answer = self._ask(url, "sign", asked, timeout)
        with _reading():
            return b64decode(answer["signature"].rpartition(":")[2])

    def encrypt(self, url: KeyUrl, secret: bytes, timeout: float) -> bytes:
        answer = self._ask(url, "encrypt", {"plaintext": b64encode(secret).decode()}, timeout)
        with _reading():
            return str(answer["ciphertext"]).encode("ascii")

    def decrypt(self, url: KeyUrl, data: bytes, timeout: float) -> bytes | None:
        answer = self._ask(url, "decrypt", {"ciphertext": data.decode("latin-1")}, timeout, absent=400)
        with _reading():
            return None if answer is None else b64decode(answer["plaintext"])

    def _ask(self, url: KeyUrl, action: str, body: object, timeout: float, absent: int | None = None) -> Any:
        """Return the answer's data, or None if its status is `absent`."""
        headers = {"x-vault-token": url.credential(), "x-vault-namespace": url.get("namespace") or ""}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise Unusable("the token and the namespace must each be one line of ASCII")
        path = f"/v1/{url.get('mount')}/{action}/{url.get('object')}"
        method = "GET" if body is None else "POST"
        request = self._client.build_request(method, path, json=body, headers=headers, timeout=2 * timeout)
        outcome: SimpleQueue[httpx.Response | str] = SimpleQueue()
        # The client's own time-outs cover neither a name's lookup nor an answer that drips.
        threading.Thread(target=lambda: outcome.put(self._send(request)), daemon=True).start()
        try:
            answer = outcome.get(timeout=timeout)
        except Empty:
            raise Unusable(f"the server did not answer within {timeout:g} seconds") from None
        if isinstance(answer, str):
            raise Unusable(answer)
        if answer.status_code == absent:
            return None
        if not answer.is_success:
            raise Unusable(_CAUSES.get(answer.status_code, f"the server answered with status {answer.status_code}"))
        with _reading():
            return answer.json()["data"] if answer.content else {}

    def _send(self, request: httpx.Request) -> httpx.Response | str:
        try:
            try:
                return self._client.send(request)
            except (httpx.RemoteProtocolError, httpx.ReadError):  # the server had closed an idle connection
                return self._client.send(request)
        except Exception as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return "the server's certificate is not trusted for that host; give its CA's file as ca in the URL"
            return "TLS with the server failed" if "SSL" in str(error) else "the server cannot be reached"


def engine_for(url: KeyUrl) -> Engine:
    return _engine_in(os.getpid(), url.server, url.get("ca"))


@cache
def _engine_in(process: int, server: str, ca: str | None) -> Engine:
    """A forked worker must share no connection with its parent."""
    return Engine(server, ca)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Unusable("the server's answer is not that of a transit engine") from None
