"""The wrapping key, and every use of it: it encrypts the vault, and the keys of backups are derived from it.

By default it lies beside the vault, and so protects only copies that leave it out, such as backups. Set
PARTSEAL_WRAPPING_KEY to keep it elsewhere. The file or variable lists the newest key first. The earlier ones stay, to
open earlier backups.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from partseal.crypto.roster import AUTHORITY
from partseal.keys.atomic import atomic_write
from partseal.keys.keyfiles import read_file, text_of, write_file
from partseal.model.errors import InputError

VARIABLE = "PARTSEAL_WRAPPING_KEY"
DEFAULT_KEY = Path(AUTHORITY, "wrapping.key")

_KEYS = re.compile(r"[0-9a-fA-F]{64}(?:\s+[0-9a-fA-F]{64})*")
_BY_HAND = (
    "put a new key (`openssl rand -hex 32`) and a space or line break before the present one, "
    "restart the service if it has the digits in its environment, and run this again"
)


class WrappingKey:
    """The key that the environment holds or names, or else the one in `home`."""

    def __init__(self, home: Path | None) -> None:
        given = os.environ.get(VARIABLE, "").strip()
        self.file: Path | None = None
        if _KEYS.fullmatch(given):
            self._keys = _parse(given.encode())
        elif given and not os.path.exists(given):
            # It is not shown, as it may be a mistyped key.
            raise InputError(
                f"{VARIABLE} is neither 64 hex digits nor the path of a file that exists; "
                "`openssl rand -hex 32` makes a new key"
            )
        elif given:
            self.file = Path(given).absolute()
        elif home is not None and (home / DEFAULT_KEY).exists():
            self.file = home / DEFAULT_KEY
        else:
            raise InputError(f"the wrapping key is needed: set {VARIABLE} to the path of its file")
        self._read()
        self._in_use: bytes | None = None  # the newest that has unwrapped anything

    @classmethod
    def create(cls, home: Path) -> "WrappingKey":
        if not os.environ.get(VARIABLE, "").strip():
            write_file(home / DEFAULT_KEY, _text([os.urandom(32)]), private=True)
        return cls(home)

    def wrap(self, data: bytes, context: bytes) -> bytes:
        """Encrypt under the key in use, so that nothing but `rotate` changes the vault's key."""
        return bytes(Aead(self._in_use or self._keys[0]).encrypt(data, context))

    def unwrap(self, data: bytes, context: bytes) -> bytes:
        for reread in (False, True):
            if reread:  # another process may have rotated the key
                self._read()
            for place, key in enumerate(self._keys):
                with suppress(CryptoError):
                    plain = Aead(key).decrypt(data, context)
                    # A thread that read the vault just before a rotation must not bring the old key back.
                    if self._in_use not in self._keys[:place]:
                        self._in_use = key
                    return plain
        raise InputError(f"the wrapping key does not open it, or it is damaged; check {VARIABLE}")

    def derived(self, purpose: bytes) -> list[bytes]:
        """Return a key for `purpose` from the key in use, and then one from each of the others."""
        keys = dict.fromkeys(filter(None, [self._in_use, *self._keys]))
        return [HKDFExpand(SHA256(), 32, purpose).derive(key) for key in keys]

    def use_newest(self) -> None:
        self._in_use = self._keys[0]

    def rotate(self) -> None:
        """Wrap under a new key from now on. One that is listed and not yet used, as after a crash, is taken as it."""
        self._read()
        if self._in_use == self._keys[0]:
            if self.file is None:
                raise InputError(f"{VARIABLE} holds the key itself, so a new one cannot be stored: {_BY_HAND}")
            try:
                _replace(self.file.resolve(), _text([os.urandom(32), *self._keys]))
            except OSError as error:
                raise InputError(f"{self.file}: a new key cannot be stored: {error.strerror}; {_BY_HAND}") from None
            self._read()
        self.use_newest()

    def _read(self) -> None:
        if self.file:
            self._keys = read_file(self.file, _parse)


def _parse(data: bytes) -> list[bytes]:
    text = text_of(data)
    if not _KEYS.fullmatch(text):
        raise InputError("a wrapping key is 64 hex digits, as `openssl rand -hex 32` writes; a passphrase will not do")
    return [bytes.fromhex(each) for each in text.split()]


def _text(keys: list[bytes]) -> bytes:
    return "".join(f"{key.hex()}\n" for key in keys).encode()


def _replace(path: Path, data: bytes) -> None:
    """The service may read the file as its owner or through its group, so both are kept."""
    before = path.stat()
    with atomic_write(path, 0o600) as file:
        os.fchown(file.fileno(), before.st_uid, before.st_gid)
        os.fchmod(file.fileno(), before.st_mode & 0o660)
        file.write(data)
