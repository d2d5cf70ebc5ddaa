"""The wrapping key, and every use of it: it encrypts the vault, and the keys of backups are derived from it.

By default it lies beside the vault, and so protects only copies that leave it out, such as backups. Set
PARTSEAL_WRAPPING_KEY to keep it elsewhere. The file or variable lists the newest key first. The earlier ones stay, to
open earlier backups. Each is 64 hex digits, or the URL of a key in custody.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from partseal.crypto.roster import AUTHORITY
from partseal.custody.keys import HeldKey
from partseal.custody.urls import KeyUrl, is_key_url, next_place
from partseal.keys.atomic import atomic_write
from partseal.keys.keyfiles import read_file, text_of, write_file
from partseal.model.errors import InputError, Unavailable

VARIABLE = "PARTSEAL_WRAPPING_KEY"
DEFAULT_KEY = Path(AUTHORITY, "wrapping.key")

_DIGITS = re.compile(r"[0-9a-fA-F]{64}")
_BY_HAND = (
    "put a new key (`openssl rand -hex 32`, or a URL) and a space or line break before the present one, "
    "restart the service if it has the keys in its environment, and run this again"
)

_Listed: TypeAlias = bytes | KeyUrl


class _InUse(NamedTuple):
    """A key in a file encrypts by itself. One in custody encrypts a random data key, which is stored with the data."""

    listed: _Listed
    secret: bytes
    data_key: bytes | None = None  # `secret`, as the key in custody encrypted it


class WrappingKey:
    """The key that the environment holds or names, or else the one in `home`."""

    def __init__(self, home: Path | None) -> None:
        given = os.environ.get(VARIABLE, "").strip()
        self.file: Path | None = None
        if given and all(_DIGITS.fullmatch(each) or is_key_url(each) for each in given.split()):
            try:
                self._keys = _parse(given.encode())
            except InputError as error:
                raise InputError(f"{VARIABLE}: {error}") from None
        elif given and not os.path.exists(given):
            # It is not shown, as it may be a mistyped key.
            raise InputError(
                f"{VARIABLE} is neither 64 hex digits nor the path of a file that exists, "
                "nor a pkcs11: or transit:// URL without spaces; `openssl rand -hex 32` makes a new key"
            )
        elif given:
            self.file = Path(given).absolute()
        elif home is not None and (home / DEFAULT_KEY).exists():
            self.file = home / DEFAULT_KEY
        else:
            raise InputError(f"the wrapping key is needed: set {VARIABLE} to the path of its file, or to its URL")
        self._read()
        self._in_use: _InUse | None = None  # the newest that has unwrapped anything

    @classmethod
    def create(cls, home: Path, place: str | None = None) -> "WrappingKey":
        url, given = next_place(place, None), os.environ.get(VARIABLE, "").strip()
        if not given:
            write_file(home / DEFAULT_KEY, _text([url or os.urandom(32)]), private=True)
        key = cls(home)
        if url and url != key._keys[0]:
            raise InputError(f"{VARIABLE} names another wrapping key; unset it, or give no URL")
        return key

    @property
    def urls(self) -> list[KeyUrl]:
        return [each for each in self._keys if isinstance(each, KeyUrl)]

    @property
    def url(self) -> KeyUrl | None:
        """Where the newest key is held, if it is in custody."""
        return self._keys[0] if isinstance(self._keys[0], KeyUrl) else None

    def wrap(self, data: bytes, context: bytes) -> tuple[bytes, bytes | None]:
        """Encrypt under the key in use, so that nothing but `rotate` changes it. Also return any data key."""
        key = self._current()
        return bytes(Aead(key.secret).encrypt(data, context)), key.data_key

    def unwrap(self, data: bytes, context: bytes, data_key: bytes | None = None) -> bytes:
        for key in self._candidates(data_key):
            with suppress(CryptoError):
                plain = Aead(key.secret).decrypt(data, context)
                # A thread that read the vault just before a rotation must not bring the old key back.
                newer = self._keys[: self._keys.index(key.listed)] if key.listed in self._keys else []
                if self._in_use is None or self._in_use.listed not in newer:
                    self._in_use = key
                return plain
        raise InputError(f"the wrapping key does not open it, or it is damaged; check {VARIABLE}")

    def derive(self, purpose: bytes) -> tuple[bytes, bytes | None]:
        """Return a key for `purpose` from the key in use, and any data key that is needed to derive it again."""
        key = self._current()
        return _derived(key.secret, purpose), key.data_key

    def derived(self, purpose: bytes, data_key: bytes | None = None) -> Iterator[bytes]:
        """Yield each key that `derive` may once have returned."""
        return (_derived(key.secret, purpose) for key in self._candidates(data_key))

    def use_newest(self) -> None:
        self._in_use = _begin(self._keys[0])

    def rotate(self, place: str | None = None) -> None:
        """Wrap under a new key from now on: at the URL `place`, in the file, or by default where the present one is.

        One that is listed and not yet used, as after a crash, is taken as the default.
        """
        self._read()
        url, unused = next_place(place, self.url), self._current().listed != self._keys[0]
        if (unused and place is None) or (url == self.url and (unused or url)):
            self.use_newest()
            return
        if self.file is None:
            raise InputError(f"{VARIABLE} holds the key itself, so a new one cannot be stored: {_BY_HAND}")
        key = _begin(url or os.urandom(32))
        try:
            _replace(self.file.resolve(), _text([*dict.fromkeys([key.listed, *self._keys])]))
        except OSError as error:
            raise InputError(f"{self.file}: a new key cannot be stored: {error.strerror}; {_BY_HAND}") from None
        self._read()
        self._in_use = key

    def _current(self) -> _InUse:
        self._in_use = self._in_use or _begin(self._keys[0])
        return self._in_use

    def _candidates(self, data_key: bytes | None) -> Iterator[_InUse]:
        """Yield the keys that may fit. If none was taken and one was out of reach, raise that."""
        # The data key stays in memory, so a running service can revoke while the wrapping key is out of reach.
        if self._in_use and self._in_use.data_key == data_key:
            yield self._in_use
        self._read()  # another process may have rotated the key
        failure = None
        for listed in self._keys:
            if isinstance(listed, bytes):
                if data_key is None:
                    yield _InUse(listed, listed)
            elif data_key is not None:
                try:
                    secret = HeldKey(listed, "aes256").decrypt(data_key)
                except Unavailable as error:
                    failure = failure or error
                else:
                    if secret:
                        yield _InUse(listed, secret, data_key)
        if failure:
            raise failure

    def _read(self) -> None:
        if self.file:
            self._keys = read_file(self.file, _parse)


def _begin(listed: _Listed) -> _InUse:
    if isinstance(listed, bytes):
        return _InUse(listed, listed)
    secret = os.urandom(32)
    return _InUse(listed, secret, HeldKey.provide(listed, "aes256").encrypt(secret))


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDFExpand(SHA256(), 32, purpose).derive(secret)


def _parse(data: bytes) -> list[_Listed]:
    words = text_of(data).split()
    if not words or not all(_DIGITS.fullmatch(each) or is_key_url(each) for each in words):
        raise InputError(
            "a wrapping key is 64 hex digits, as `openssl rand -hex 32` writes, or a URL without spaces; "
            "a passphrase will not do"
        )
    return [KeyUrl.parse(each) if is_key_url(each) else bytes.fromhex(each) for each in words]


def _text(keys: list[_Listed]) -> bytes:
    return "".join(f"{key.hex() if isinstance(key, bytes) else key}\n" for key in keys).encode()


def _replace(path: Path, data: bytes) -> None:
    """The service may read the file as its owner or through its group, so both are kept."""
    before = path.stat()
    with atomic_write(path, 0o600) as file:
        os.fchown(file.fileno(), before.st_uid, before.st_gid)
        os.fchmod(file.fileno(), before.st_mode & 0o660)
        file.write(data)
