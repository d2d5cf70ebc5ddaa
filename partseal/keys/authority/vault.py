"""The authority's secrets at rest, encrypted under the wrapping key."""

from pathlib import Path

from partseal.crypto.authority import Authority
from partseal.crypto.records import pack, typed, unpacked
from partseal.crypto.roster import AUTHORITY
from partseal.keys.authority.wrapping import WrappingKey
from partseal.keys.keyfiles import read_file, write_file

VAULT = Path(AUTHORITY, "vault.cbor")

_CONTEXT = b"partseal vault 1"


def wrapping_key(home: Path | None) -> WrappingKey:
    return WrappingKey(home)


def load(home: Path, key: WrappingKey) -> Authority:
    def read(data: bytes) -> Authority:
        with unpacked("vault", data) as fields:
            return Authority.from_bytes(key.unwrap(typed(fields["sealed"], bytes), _CONTEXT))

    return read_file(home / VAULT, read)


def save(home: Path, key: WrappingKey, authority: Authority) -> None:
    write_file(home / VAULT, pack("vault", {"sealed": key.wrap(authority.to_bytes(), _CONTEXT)}), private=True)
