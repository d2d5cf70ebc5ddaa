"""The host names that came with principals' invitations. An entry under `hosts` in the settings overrides them."""

from collections.abc import Sequence
from pathlib import Path

from partseal.crypto.records import pack, typed, unpacked
from partseal.crypto.roster import AUTHORITY
from partseal.keys.keyfiles import read_file, update_file

_HOSTS = Path(AUTHORITY, "hosts.cbor")


def invited_hosts(home: Path) -> dict[str, list[str]]:
    def read(data: bytes) -> dict[str, list[str]]:
        with unpacked("host list", data) as fields:
            return {name: [typed(host, str) for host in hosts] for name, hosts in typed(fields["hosts"], dict).items()}

    return read_file(home / _HOSTS, read) if (home / _HOSTS).exists() else {}


def keep_hosts(home: Path, name: str, hosts: Sequence[str]) -> None:
    """Call it under the vault's lock."""
    update_file(home / _HOSTS, pack("host list", {"hosts": invited_hosts(home) | {name: list(hosts)}}))
