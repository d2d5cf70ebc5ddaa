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
            data_key = typed(fields["data_key"], bytes) if "data_key" in fields else None
            return Authority.from_bytes(key.unwrap(typed(fields["sealed"], bytes), _CONTEXT, data_key))

    return read_file(home / VAULT, read)


def save(home: Path, key: WrappingKey, authority: Authority) -> None:
    sealed, data_key = key.wrap(authority.to_bytes(), _CONTEXT)
    record = (
        pack("vault", {"sealed": sealed, "data_key": data_key}, 2) if data_key else pack("vault", {"sealed": sealed})
    )
    write_file(home / VAULT, record, private=True)
