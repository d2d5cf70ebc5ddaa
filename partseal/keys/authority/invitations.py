"""Invitations: each lets one host enrol its own keys as one principal, once.

An invitation holds only while its principal is at the enrolment that it was made for. So the write to the vault that
enrols the host also spends the invitation, and no race or crash can come between the two.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from partseal.crypto.certificates import SERIAL_RANDOM_BITS
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.invitation import SECRET_SIZE, Invitation, digest_of, pin_of
from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.crypto.roster import AUTHORITY, Member, Roster
from partseal.keys.authority.hosts import keep_hosts
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.authority.publishing import Undelivered
from partseal.keys.authority.settings import SETTINGS
from partseal.keys.client import split_url
from partseal.keys.home import POLICY, Folder
from partseal.keys.keyfiles import read_file, write_file
from partseal.model.errors import Denied, InputError, Malformed
from partseal.policy.in_force import WAITING
from partseal.policy.source import closest

INVITATIONS = Path(AUTHORITY, "invitations.cbor")

_CLOCK_SKEW = 300
_ASK_AGAIN = "ask for a new one from `partseal authority invite`"


class Invited(NamedTuple):
    """What the authority keeps of an invitation."""

    digest: bytes
    issued: int
    expires: int
    enrolment: int
    revoked: bool
    hosts: tuple[str, ...]

    @property
    def id(self) -> str:
        return self.digest[:8].hex()

    def is_unspent(self, member: Member) -> bool:
        return (member.enrolment, member.revoked) == (self.enrolment, self.revoked)

    def in_date(self, now: float) -> bool:
        # One that was made while the clock was far ahead would otherwise last until that date.
        return self.issued - _CLOCK_SKEW <= now < self.expires


def invite(
    admin: AuthorityAdmin, name: str, url: str, *, life: float, hosts: Sequence[str] = (), replace: bool = False
) -> tuple[Invitation, Invited]:
    """Make an invitation, in the place of any earlier one for `name`."""
    split_url(url)
    if name == AUTHORITY:
        raise InputError(f"the name {AUTHORITY!r} is kept for the key authority")
    if hosts and set(admin.settings.hosts.get(name, hosts)) != set(hosts):
        raise InputError(f"{admin.home / SETTINGS}: it gives {name!r} other hosts; change them there, or drop --host")
    with admin.changing(publish="if changed") as change:
        if name not in (listed := admin.policy().policy.principals):
            meant = closest(name, listed)
            hint = f"\n  {WAITING}" if admin.waiting else f'\n  did you mean "{meant}"?' if meant else ""
            raise InputError(f"{admin.home / POLICY}: there is no {name!r} under `principals`{hint}")
        member = change.authority.roster.members.get(name, Member())
        if member != Member() and not replace:
            state = "is revoked" if member.revoked else "already has keys"
            raise InputError(f"{name!r} {state}; with --replace, joining gives it new keys and revokes all that it had")
        if (folder := Folder.within(admin.home, name)).secrets_file.exists():
            raise InputError(f"{folder.path}: it holds secret keys of {name!r}; move the folder away first")
        secret, now = os.urandom(SECRET_SIZE), int(change.now)
        invited = Invited(digest_of(secret), now, now + int(life), member.enrolment, member.revoked, tuple(hosts))
        ends = datetime.fromtimestamp(invited.expires, UTC).isoformat()
        change.note("invitation", name, invitation=invited.id, ends=ends, hosts=", ".join(hosts))
        change.commit()
        _store(admin.home, _stored(admin.home) | {name: invited})
        return Invitation(url, name, pin_of(change.authority.ca.certificate), secret), invited


def cancel(admin: AuthorityAdmin, name: str) -> bool:
    """Withdraw the invitation for `name`, and say whether it could still have been used."""
    if not (admin.home / INVITATIONS).exists():
        return False
    with admin.changing(publish="if changed") as change:
        kept, usable = _stored(admin.home), name in pending(admin.home, change.authority.roster)
        if usable:
            change.note("revocation", None, invitation=kept[name].id, invited=name)
            change.commit()
        if kept.pop(name, None):
            _store(admin.home, kept)
        return usable


def pending(home: Path, roster: Roster) -> dict[str, Invited]:
    return {
        name: each
        for name, each in _stored(home).items()
        if each.in_date(time.time()) and each.is_unspent(roster.members.get(name, Member()))
    }


def invitee(home: Path, data: bytes) -> str:
    """Return whose invitation a join request holds. It takes no lock, so a stranger cannot hold up a revocation."""
    return _find(home, _read_request(data)[0])[0]


def redeem(admin: AuthorityAdmin, data: bytes, serials_seen: Callable[[str], list[int]]) -> bytes:
    """Enrol the sender of a join request, and return its roster, attribute keys, certificate and policy.

    A host whose answer was lost may ask again with the same keys, until it has been seen to use a certificate.
    """
    digest, asked = _read_request(data)
    try:
        request = KeyRequest.from_bytes(asked)
    except InputError as error:
        raise Malformed("request.malformed", str(error)) from None
    answer = None
    try:
        with admin.changing(publish="if changed") as change:
            name, invited = _find(admin.home, digest)
            if request.name != name or request.tls is None or request.signer != request.signing:
                raise Denied("invitation.mismatch", "the request is not one to enrol the invited principal")
            roster = change.authority.roster
            unspent = invited.is_unspent(roster.members.get(name, Member()))
            if not (unspent or _is_repeat(request, invited, roster, serials_seen(name))):
                raise Denied("invitation.spent", f"it has been used, or its principal has changed; {_ASK_AGAIN}")
            if name not in (files := admin.policy()).policy.principals:
                raise Denied("principal.unknown", "the invited principal is no longer in the policy")
            if unspent:
                if invited.hosts:
                    keep_hosts(admin.home, name, invited.hosts)
                change.note("join", name, invitation=invited.id)
                change.enrol(name, request)
                change.to_certify.clear()  # the certificate goes in the answer
            change.follow(files)
            change.commit()
            keys = {"grant": change.grant(name), "certificate": change.certificate(name, request.tls)}
            renewal = pack("renewal", {"roster": change.authority.roster.to_bytes(), **keys})
            answer = pack("welcome", {"renewal": renewal, "policy": dict(files.files)})
    except Undelivered:
        if answer is None:  # otherwise it is some other principal's folder, which the service reports by itself
            raise
    return answer


def _read_request(data: bytes) -> tuple[bytes, bytes]:
    try:
        with unpacked("join request", data) as fields:
            return digest_of(sized(fields["secret"], SECRET_SIZE)), typed(fields["request"], bytes)
    except InputError as error:
        raise Malformed("request.malformed", str(error)) from None


def _is_repeat(request: KeyRequest, invited: Invited, roster: Roster, serials: list[int]) -> bool:
    with suppress(Denied):
        member = roster.member(request.name)
        series = roster.series(request.name, member.enrolment)
        return (
            member.signing[-1] == (request.signing, invited.enrolment + 1)
            and member.recipient == request.recipient
            and all(serial >> SERIAL_RANDOM_BITS != series for serial in serials)
        )
    return False


def _find(home: Path, digest: bytes) -> tuple[str, Invited]:
    for name, invited in _stored(home).items():
        if invited.digest == digest:
            if not invited.in_date(time.time()):
                raise Denied("invitation.expired", f"it has expired; {_ASK_AGAIN}")
            return name, invited
    raise Denied("invitation.unknown", f"it was cancelled or replaced, or is not this authority's; {_ASK_AGAIN}")


def _stored(home: Path) -> dict[str, Invited]:
    def read(data: bytes) -> dict[str, Invited]:
        with unpacked("invitation list", data) as fields:
            return {
                name: Invited(sized(digest, 32), typed(issued, int), typed(ends, int), number, revoked, tuple(hosts))
                for name, (digest, issued, ends, number, revoked, hosts) in typed(fields["invited"], dict).items()
            }

    return read_file(home / INVITATIONS, read) if (home / INVITATIONS).exists() else {}


def _store(home: Path, invited: dict[str, Invited]) -> None:
    write_file(home / INVITATIONS, pack("invitation list", {"invited": invited}), private=True, encrypted=True)
