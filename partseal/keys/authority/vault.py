"""The authority's secrets at rest, encrypted under a wrapping key.

By default that key lies beside the vault, and so protects only copies that leave it out, such as backups. Set
PARTSEAL_WRAPPING_KEY to keep it elsewhere.
"""

import os
import re
from pathlib import Path

from nacl.exceptions import CryptoError
from nacl.secret import Aead

from partseal.crypto.authority import Authority
from partseal.crypto.records import pack, typed, unpacked
from partseal.crypto.roster import AUTHORITY
from partseal.keys.keyfiles import read_file, text_of, write_file
from partseal.model.errors import InputError

VARIABLE = "PARTSEAL_WRAPPING_KEY"
VAULT = Path(AUTHORITY, "vault.cbor")
DEFAULT_KEY = Path(AUTHORITY, "wrapping.key")

_KEY = re.compile(r"[0-9a-fA-F]{64}")
_CONTEXT = b"partseal vault 1"


def load(home: Path, key: bytes) -> Authority:
    def read(data: bytes) -> Authority:
        with unpacked("vault", data) as fields:
            try:
                return Authority.from_bytes(Aead(key).decrypt(typed(fields["sealed"], bytes), _CONTEXT))
            except CryptoError:
                raise InputError(f"the wrapping key does not open it, or it is damaged; check {VARIABLE}") from None

    return read_file(home / VAULT, read)


def save(home: Path, key: bytes, authority: Authority) -> None:
    sealed = bytes(Aead(key).encrypt(authority.to_bytes(), _CONTEXT))
    write_file(home / VAULT, pack("vault", {"sealed": sealed}), private=True)


def wrapping_key(home: Path | None) -> bytes:
    """Return the key that the environment holds or names, or else the one in `home`."""
    if given := os.environ.get(VARIABLE, "").strip():
        if _KEY.fullmatch(given):
            return bytes.fromhex(given)
        if not os.path.exists(given):
            # It is not shown, as it may be a mistyped key.
            raise InputError(
                f"{VARIABLE} is neither 64 hex digits nor the path of a file that exists; "
                "`openssl rand -hex 32` makes a new key"
            )
        return read_file(Path(given), _read_key)
    if home is None or not (home / DEFAULT_KEY).exists():
        raise InputError(f"the wrapping key is needed: set {VARIABLE} to the path of its file")
    return read_file(home / DEFAULT_KEY, _read_key)


def new_wrapping_key(home: Path) -> bytes:
    if not os.environ.get(VARIABLE, "").strip():
        write_file(home / DEFAULT_KEY, os.urandom(32).hex().encode() + b"\n", private=True)
    return wrapping_key(home)


def _read_key(data: bytes) -> bytes:
    text = text_of(data)
    if not _KEY.fullmatch(text):
        raise InputError("a wrapping key is 64 hex digits, as `openssl rand -hex 32` writes; a passphrase will not do")
    return bytes.fromhex(text)
