"""What a node says of itself, for `authority status`: to the service as it polls, or else in a file in HOME."""

from __future__ import annotations

import hashlib
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from partseal.crypto.records import pack, typed, unpacked
from partseal.keys.keyfiles import read_file, write_file
from partseal.model.errors import InputError

CONTACTS = "contacts.cbor"
NODE_HEADER = "Partseal-Node"
POLICY_HEADER = "Partseal-Policy"
INTERVAL = 30.0  # a contact that brings no news is written down this often


class Contact(NamedTuple):
    name: str
    node: str  # tells a principal's replicas apart; empty for a command, or a node of an earlier release
    policy: str  # the digest of the policy in force, or empty
    roster: int | None
    certificate: bytes  # as DER, or empty
    at: int

    def is_news(self, before: Contact | None) -> bool:
        return before is None or before._replace(at=self.at) != self or abs(self.at - before.at) >= INTERVAL


def node_id(folder: Path) -> str:
    host = re.sub(r"[^\w.-]", "", socket.gethostname(), flags=re.ASCII)[:64]
    return f"{host}/{hashlib.sha256(bytes(folder)).hexdigest()[:4]}"


def read_contacts(folder: Path) -> list[Contact]:
    """A missing or damaged file counts as no contact: the next one replaces it."""

    def read(data: bytes) -> list[Contact]:
        with unpacked("contact list", data) as fields:
            return [
                Contact(
                    typed(name, str),
                    typed(node, str),
                    typed(policy, str),
                    None if roster is None else typed(roster, int),
                    typed(certificate, bytes),
                    typed(at, int),
                )
                for name, node, policy, roster, certificate, at in fields["contacts"]
            ]

    with suppress(InputError):
        return read_file(folder / CONTACTS, read)
    return []


def write_contacts(folder: Path, contacts: Iterable[Contact]) -> None:
    write_file(folder / CONTACTS, pack("contact list", {"contacts": list(contacts)}))
