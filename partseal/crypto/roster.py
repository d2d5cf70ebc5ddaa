"""The authority's signed statement of who holds which public keys, and who is revoked.

A roster is accepted only as the successor of one that is already trusted, and a successor can take nothing back: no
revocation, epoch or key. So neither a replayed roster nor an authority restored from an old backup undoes a revocation.

A roster grows by about 1.4 KB a principal. A principal may rotate 255 times in one enrolment.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hpke

from partseal.crypto import fabeo, recipient
from partseal.crypto.certificates import SERIAL_RANDOM_BITS
from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.crypto.signing import PUBLIC_SIZE, SIGNATURE_SIZE, SigningKey, key_id_of, verify
from partseal.model.errors import SYNC, Denied

AUTHORITY = "authority"  # the name under which the authority serves and logs; no policy may use it

_ROSTER = b"roster"
_SUCCESSOR = b"roster-key"
_OPTIONAL = ("cas", "interim")


class Era(NamedTuple):
    """The authority's public keys between two rotations."""

    roster_key: bytes
    endorsement: bytes  # of `roster_key`, by the era before; empty in the first
    attribute_key: bytes
    first_epoch: int

    @property
    def id(self) -> bytes:
        return key_id_of(self.attribute_key)


class Member(NamedTuple):
    """One principal's public keys. Replacing stolen or lost keys starts a new enrolment, and revokes the one before."""

    enrolment: int = 0
    revoked: bool = False
    signing: tuple[tuple[bytes, int], ...] = ()  # every key that it ever had, with its enrolment; oldest first
    recipient: bytes = b""
    hosts: tuple[str, ...] = ()
    changed: int = 0  # attribute keys issued before this version of the roster are out of date


class Contents(NamedTuple):
    """What a roster says, signed or not."""

    trust_domain: str
    version: int
    issued: int
    fresh_until: int | None
    epoch: int
    eras: tuple[Era, ...]
    members: Mapping[str, Member]
    revoked_certificates: frozenset[int]
    cas: tuple[bytes, ...] = ()  # the trusted CAs as PEM, newest first; none until the first is rotated
    interim: bool = False  # the next epoch's keys are going out, and its roster follows

    def signed_by(self, key: SigningKey) -> Roster:
        fields = self._asdict() | {"revoked_certificates": [f"{each:x}" for each in sorted(self.revoked_certificates)]}
        body = pack("roster body", {name: value for name, value in fields.items() if value or name not in _OPTIONAL})
        return Roster(pack("roster", {"body": body, "signature": key.sign(_ROSTER, body)}))


class Roster:
    """`Roster(data)` checks that the bytes are whole and signed by the keys that they name, and so is for a roster
    that is trusted for where it lies. Any other must come through `updated`.
    """

    def __init__(self, data: bytes) -> None:
        with unpacked("roster", data) as outer, unpacked("roster body", typed(outer["body"], bytes)) as fields:
            contents = _read(fields)
            verify(contents.eras[-1].roster_key, _ROSTER, outer["body"], sized(outer["signature"], SIGNATURE_SIZE))
            self.cas = [x509.load_pem_x509_certificate(pem) for pem in contents.cas]
        for earlier, later in pairwise(contents.eras):
            verify(earlier.roster_key, _SUCCESSOR, later.roster_key, later.endorsement)
        self.contents = contents
        self.trust_domain = contents.trust_domain
        self.version = contents.version
        self.issued = contents.issued
        self.fresh_until = contents.fresh_until
        self.epoch = contents.epoch
        self.authority = contents.eras[-1].id
        self.members = contents.members
        self.names = tuple(sorted(name for name, member in self.members.items() if member.signing))
        # It names the set-up for its whole life, through every rotation.
        self.fingerprint = hashlib.sha256(contents.eras[0].roster_key).hexdigest()[:32]
        self._data = data
        self._signing = {
            (name, key_id_of(public)): (public, not member.revoked and enrolment == member.enrolment)
            for name, member in self.members.items()
            for public, enrolment in member.signing
        }
        self._revoked_series = frozenset(
            self.series(name, enrolment)
            for name, member in self.members.items()
            for enrolment in {enrolment for _, enrolment in member.signing}
            if member.revoked or enrolment != member.enrolment
        )
        self._authority_keys: dict[bytes, fabeo.PublicKey] = {}
        self._recipient_keys: dict[str, tuple[bytes, hpke.MLKEM768X25519PublicKey]] = {}

    def __repr__(self) -> str:
        return f"<roster {self.version}, epoch {self.epoch}>"

    def to_bytes(self) -> bytes:
        return self._data

    def updated(self, data: bytes) -> Roster:
        """Return the newer of this roster and `data`. Raise Denied if `data` is another authority's, or rolls back."""
        if data == self._data:
            return self
        other = Roster(data)
        old, new = self.contents, other.contents
        shared = min(len(old.eras), len(new.eras))
        if old.eras[:shared] != new.eras[:shared] or old.trust_domain != new.trust_domain:
            raise Denied("roster.untrusted", "this roster is not from the same authority")
        # Eras count first, so a key that was rotated out can sign nothing newer, whatever version it claims.
        if (len(new.eras), new.version) <= (len(old.eras), old.version):
            return self
        if not (
            new.epoch >= old.epoch
            and new.revoked_certificates >= old.revoked_certificates
            and all(_follows(new.members.get(name), member) for name, member in old.members.items())
        ):
            raise Denied("roster.rolled-back", "this roster lacks a revocation, a key or an epoch that is known here")
        return other

    def authority_key(self, authority: bytes) -> fabeo.PublicKey:
        if authority not in self._authority_keys:
            era = next((era for era in self.contents.eras if era.id == authority), None)
            if era is None:
                cause = "it was sealed under an authority that this roster does not name"
                raise Denied("authority.unknown", f"{cause}; if yours was rotated, {SYNC}")
            self._authority_keys[authority] = fabeo.PublicKey.from_bytes(era.attribute_key)
        return self._authority_keys[authority]

    def signing_key(self, name: str, key_id: bytes, *, live: bool) -> bytes:
        """Return a principal's public key. Only what is stored (`live=False`) may be signed by a revoked one."""
        found = self._signing.get((name, key_id))
        if found is None:
            raise Denied("principal.unknown", f"the signer or its key is not in the roster; if it is new, {SYNC}")
        public, good = found
        if live and not good:
            raise Denied("principal.revoked", "the signer's key is revoked")
        return public

    def signing_keys(self, name: str) -> Sequence[bytes]:
        """Return every public key that a principal ever had, oldest first."""
        return [public for public, _ in self.members.get(name, Member()).signing]

    def recipient_key(self, name: str) -> tuple[bytes, hpke.MLKEM768X25519PublicKey]:
        if name not in self._recipient_keys:
            public = self.member(name).recipient
            self._recipient_keys[name] = key_id_of(public), recipient.public_key(public)
        return self._recipient_keys[name]

    def member(self, name: str) -> Member:
        """Return a principal that is enrolled and not revoked, or raise Denied."""
        member = self.members.get(name, Member())
        if member.revoked:
            raise Denied("principal.revoked", "the principal is revoked")
        if not member.signing:
            raise Denied("principal.unknown", f"the principal has no keys in the roster; once it is enrolled, {SYNC}")
        return member

    def is_revoked(self, name: str) -> bool:
        member = self.members.get(name)
        return member is not None and member.revoked

    def is_revoked_certificate(self, serial: int) -> bool:
        return serial in self.contents.revoked_certificates or serial >> SERIAL_RANDOM_BITS in self._revoked_series

    def series(self, name: str, enrolment: int) -> int:
        """Return the 63 bits that start the serial of each certificate of one enrolment, to revoke them all at once."""
        digest = hashlib.sha256(f"{self.fingerprint} {enrolment} {name}".encode()).digest()
        return int.from_bytes(digest[:8]) >> 2 | 1 << 62


def endorse(earlier: SigningKey, later: SigningKey) -> bytes:
    return earlier.sign(_SUCCESSOR, later.public)


def _follows(new: Member | None, old: Member) -> bool:
    return (
        new is not None
        and (new.enrolment, new.revoked) >= (old.enrolment, old.revoked)
        and new.signing[: len(old.signing)] == old.signing
    )


def _read(fields: dict[str, Any]) -> Contents:
    return Contents(
        typed(fields["trust_domain"], str),
        typed(fields["version"], int),
        typed(fields["issued"], int),
        None if fields["fresh_until"] is None else typed(fields["fresh_until"], int),
        typed(fields["epoch"], int),
        tuple(
            Era(sized(key, PUBLIC_SIZE), typed(endorsement, bytes), typed(attribute_key, bytes), typed(epoch, int))
            for key, endorsement, attribute_key, epoch in fields["eras"]
        ),
        {typed(name, str): _member(*member) for name, member in typed(fields["members"], dict).items()},
        frozenset(int(typed(serial, str), 16) for serial in fields["revoked_certificates"]),
        tuple(typed(pem, bytes) for pem in fields.get("cas", ())),
        typed(fields.get("interim", False), bool),
    )


def _member(enrolment: Any, revoked: Any, signing: Any, public: Any, hosts: Any, changed: Any) -> Member:
    return Member(
        typed(enrolment, int),
        typed(revoked, bool),
        tuple((sized(key, PUBLIC_SIZE), typed(number, int)) for key, number in signing),
        sized(public, recipient.PUBLIC_SIZE if signing else 0),
        tuple(typed(host, str) for host in hosts),
        typed(changed, int),
    )
