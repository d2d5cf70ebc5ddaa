"""What a PKCS#11 module and a transit engine both do."""

from typing import Literal, Protocol, TypeAlias

from partseal.custody.urls import KeyUrl

Kind: TypeAlias = Literal["ed25519", "p256", "aes256"]


class Custodian(Protocol):
    """A module or a server. Each method raises Unusable, within `timeout` if it is slow."""

    def provide(self, url: KeyUrl, kind: Kind, timeout: float) -> tuple[KeyUrl, bytes]:
        """Make the key unless it exists. Return the URL to keep, and the public key (raw, or an X9.62 point)."""

    def sign(self, url: KeyUrl, kind: Kind, message: bytes, timeout: float) -> bytes: ...

    def encrypt(self, url: KeyUrl, secret: bytes, timeout: float) -> bytes: ...

    def decrypt(self, url: KeyUrl, data: bytes, timeout: float) -> bytes | None:
        """Return None if this key did not encrypt `data`."""
