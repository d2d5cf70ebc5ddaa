"""How each node differs from what HOME holds. The policy and the roster are the node's own word."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from partseal.crypto import certificates
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.contact import INTERVAL, Contact, read_contacts
from partseal.keys.home import POLICY, Folder, is_home
from partseal.model.errors import InputError
from partseal.policy.in_force import PolicyFiles

_SILENCE = 4 * INTERVAL
_TIME_TO_HEAR = 15  # three polls
_REPLICA_MEMORY = 86400  # a replica that is silent for this much longer than the others is taken to be gone


class NodeStanding(NamedTuple):
    node: str
    policy: str | None
    roster: int | None
    certificate: str | None  # its serial, in hex
    certificate_ends: str | None
    last_contact: str
    silent: bool
    drift: tuple[str, ...]


def policy_digest(home: Path) -> str | None:
    with suppress(InputError):
        return PolicyFiles.read(home / POLICY).policy.digest
    return None


def nodes_of(home: Path, roster: Roster, policy: str | None) -> dict[str, list[NodeStanding]]:
    """Return the nodes of each principal that is not revoked, the last heard first."""
    heard: dict[str, list[Contact]] = {name: [] for name in roster.names if not roster.is_revoked(name)}
    found = read_contacts(home / AUTHORITY if is_home(home) else home)
    if is_home(home):
        for name in heard.keys() - {AUTHORITY}:
            found += [each for each in read_contacts(Folder.within(home, name).path) if each.name == name]
    for contact in sorted(found, key=lambda each: -each.at):
        heard.get(contact.name, []).append(contact)
    return {name: [_standing(each, roster, policy) for each in _current(its)] for name, its in heard.items()}


def _current(contacts: list[Contact]) -> list[Contact]:
    recent = [each for each in contacts if contacts[0].at - each.at < _REPLICA_MEMORY]
    newest = {each.node: each for each in reversed(recent) if each.node}
    return list(reversed(newest.values())) or recent[:1]


def _standing(contact: Contact, roster: Roster, policy: str | None) -> NodeStanding:
    drift, serial, ends = [], None, None
    silent = abs(time.time() - contact.at) > _SILENCE
    if policy and contact.policy and contact.policy != policy:
        drift.append("its policy differs")
    if contact.roster is not None and contact.roster > roster.version:
        drift.append("its roster is newer than the authority's")
    elif contact.node and contact.roster != roster.version and (silent or contact.at > roster.issued + _TIME_TO_HEAR):
        drift.append("its roster is behind")
    with suppress(ValueError):
        certificate = x509.load_der_x509_certificate(contact.certificate)
        serial, ends = f"{certificate.serial_number:x}", certificate.not_valid_after_utc.isoformat()
        drift += filter(None, [_certificate_drift(certificate, roster)])
    last = datetime.fromtimestamp(contact.at, UTC).isoformat()
    return NodeStanding(contact.node, contact.policy or None, contact.roster, serial, ends, last, silent, tuple(drift))


def _certificate_drift(certificate: x509.Certificate, roster: Roster) -> str | None:
    if roster.is_revoked_certificate(certificate.serial_number):
        return "its certificate is revoked"
    if not certificates.in_date(certificate, time.time()):
        return "its certificate is out of date"
    ours = roster.cas and certificate.issuer == roster.cas[0].subject
    if ours and not certificates.issued_by(certificate, roster.cas[0]):
        return "its certificate is from an earlier CA"
    return "its certificate is due for renewal" if time.time() >= certificates.renewal_time(certificate) else None
