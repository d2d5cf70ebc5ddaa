"""Keeping one principal's keys current: from files that change under it, and from the authority's service.

A certificate is renewed, with a new TLS key, after two thirds of its life. A node that follows no authority never goes
stale. It renews from the authority's files, or from the service that its folder last reached, and otherwise warns.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.crypto import certificates
from partseal.crypto.enrolment import key_request
from partseal.crypto.keyring import Grant, Keyring
from partseal.crypto.records import typed, unpacked
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys import upkeep
from partseal.keys.client import AuthorityClient, HungUp, followed_address, known_address
from partseal.keys.contact import NODE_HEADER, POLICY_HEADER, Contact, node_id, write_contacts
from partseal.keys.home import ROSTER, Folder, has_vault
from partseal.keys.keyfiles import Stamp, locked, read_file, stamp, update_file, write_file
from partseal.model.errors import Denied, InputError, PartsealError, Unavailable

POLL_INTERVAL = 5.0
_CATCH_UP_INTERVAL = 0.5
_CATCH_UP_TIMEOUT = 20.0  # an authority that is down fails sooner; this is for one that is busy with a new epoch
_UPKEEP_INTERVAL = 3600.0
_RETRY_INTERVAL = 30.0  # after a refused renewal, since each refusal is an entry in the authority's log

_log = structlog.get_logger()


class LiveKeys:
    """A running node's keyring. It only moves forward: a broken, foreign or older file leaves the last good one."""

    def __init__(self, folder: Folder, authority_url: str | None = None, poll_interval: float = POLL_INTERVAL) -> None:
        self._folder = folder
        authority_url = followed_address(folder, authority_url)
        self._client = AuthorityClient(folder, authority_url) if authority_url else None
        self._poll_interval = poll_interval
        # The files' times are taken before they are read, so that a change in between is seen at the next refresh.
        self._roster_stamps, self._key_stamps = self._stamps()
        self.keyring = folder.keyring()
        self._reported = self.keyring
        self._polling: asyncio.Task[None] | None = None
        self._reloading = asyncio.Lock()
        self._polled = self._refused = self._checked = -float("inf")
        self._upkeep: asyncio.Task[None] | None = None
        self._due: object = None
        self._vouched: object = None
        self._last_errors: dict[str, str] = {}
        self._node = node_id(folder.path)
        self._contact: Contact | None = None
        self._noting: asyncio.Task[None] | None = None

    async def refresh(self, policy: str = "") -> bool:
        """Return True if the keyring has changed since the last refresh. Only the first waits for the authority.

        `policy` is the digest of the node's policy, for `authority status`.
        """
        first = self._upkeep is None
        if self._client and policy:
            self._client.report = {NODE_HEADER: self._node, POLICY_HEADER: policy}
        self._start_poll(self._poll_interval)
        if first and self._polling:
            await asyncio.shield(self._polling)
        await self._reload()
        self._start_upkeep()
        if first and self._upkeep and self._due and not self._in_date(time.time()):
            await asyncio.shield(self._upkeep)
        if policy and (self._noting is None or self._noting.done()):
            self._start_noting(policy)
        changed, self._reported = self.keyring is not self._reported, self.keyring
        return changed

    async def catch_up(self) -> bool:
        """Look for news now, as a peer has used an epoch or a key that is unknown here. True if the keyring changed."""
        before, asked = self.keyring, time.monotonic()
        await self._reload()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_TIMEOUT):
                # A poll that began before this call may have missed the change. Concurrent callers share the next.
                while self._client and self._polled < asked:
                    self._start_poll(_CATCH_UP_INTERVAL)
                    await asyncio.sleep(_CATCH_UP_INTERVAL / 10)
                if self._polling:
                    await asyncio.shield(self._polling)
        await self._reload()
        return self.keyring is not before

    def check_fresh(self, now: float) -> None:
        """Raise Unavailable if this node follows an authority, and may have missed a revocation for too long."""
        if self._client:
            _check_fresh(self.keyring.roster, now)

    async def close(self) -> None:
        for task in filter(None, (self._polling, self._upkeep, self._noting)):
            await task

    def _stamps(self) -> tuple[list[Stamp], list[Stamp]]:
        folder = self._folder
        return (
            [stamp(path) for path in folder.roster_files],
            [stamp(path) for path in (folder.grant_file, folder.secrets_file)],
        )

    async def _reload(self) -> None:
        async with self._reloading:
            roster_stamps, key_stamps = self._stamps()
            if (roster_stamps, key_stamps) != (self._roster_stamps, self._key_stamps):
                await asyncio.to_thread(self._read_keys, key_stamps != self._key_stamps)
                self._roster_stamps, self._key_stamps = roster_stamps, key_stamps

    def _start_noting(self, policy: str) -> None:
        """Leave in the folder what this node runs on. A read-only folder goes without."""
        folder, certificate = self._folder, b""
        with suppress(InputError):
            certificate = folder.certificate().public_bytes(Encoding.DER)
        contact = Contact(folder.name, self._node, policy, self.keyring.roster.version, certificate, int(time.time()))

        def write() -> None:
            with suppress(OSError):
                write_contacts(folder.path, [contact])

        if contact.is_news(self._contact):
            self._contact = contact
            self._noting = asyncio.create_task(asyncio.to_thread(write))

    def _start_upkeep(self) -> None:
        """Look each hour, and at once when something falls due. The hours are the wall clock's, to catch its jumps."""
        if self._upkeep is None or self._upkeep.done():
            roster = self.keyring.roster
            due = certificate_due(self._folder, roster) or upkeep.is_abandoned(roster)
            now = time.time()
            urgent = due and not self._in_date(now, now + _UPKEEP_INTERVAL)
            interval = _RETRY_INTERVAL if urgent else _UPKEEP_INTERVAL
            if (due and due != self._due) or abs(now - self._checked) >= interval:
                self._checked = now
                self._upkeep = asyncio.create_task(asyncio.to_thread(self._keep_up, roster))
            self._due = due

    def _in_date(self, *moments: float) -> bool:
        with suppress(InputError):
            return all(certificates.in_date(self._folder.certificate(), each) for each in moments)
        return False

    def _keep_up(self, roster: Roster) -> None:
        folder, home = self._folder, upkeep.home_of(self._folder)
        followed = self._client and "authority" not in self._last_errors
        with self._logging_failure("upkeep"):
            if home and not followed:
                _renew_home_if_due(home, folder, roster)
            elif not self._client and certificate_due(folder, roster) and known_address(folder):
                current_keyring(folder, None, sealing=False)
        if not followed and (due := certificate_due(folder, roster)):
            _log.warning("certificate needs renewing", cause=due, remedy="partseal authority sync")
        else:
            for path, ends in upkeep.ending_soon(folder):
                _log.warning("certificate ends soon", file=str(path), ends=ends)

    def _read_keys(self, keys_changed: bool) -> None:
        # Each file is tried by itself, so that no broken one can hide a revocation in another.
        roster = self.keyring.roster
        for path in self._folder.roster_files:
            if path.exists():
                with self._logging_failure(str(path)):
                    roster = read_file(path, roster.updated)
        keyring = self.keyring if roster is self.keyring.roster else self.keyring.with_roster(roster)
        if keys_changed:
            with self._logging_failure("keys"):
                keyring = self._folder.keyring_under(roster)
        self.keyring = keyring
        with self._logging_failure("remembering"):
            self._folder.remember(roster)

    def _start_poll(self, interval: float) -> None:
        idle = self._polling is None or self._polling.done()
        if self._client and idle and time.monotonic() - self._polled >= interval:
            self._polled = time.monotonic()
            self._polling = asyncio.create_task(self._poll(self._client))

    async def _poll(self, client: AuthorityClient) -> None:
        with self._logging_failure("authority"):
            known = self.keyring.roster
            if (roster := await asyncio.to_thread(newest_roster, self._folder, client, known)) is not known:
                # Update the keyring before the files: a revocation must hold even if the folder cannot be written.
                async with self._reloading:
                    self.keyring = self.keyring.with_roster(self.keyring.roster.updated(roster.to_bytes()))
                await asyncio.to_thread(self._folder.remember, roster)
            if time.monotonic() - self._refused >= _RETRY_INTERVAL:
                with self._logging_failure("renewal"):
                    await asyncio.to_thread(self._renew_if_due, client, roster)

    def _renew_if_due(self, client: AuthorityClient, roster: Roster) -> None:
        folder = self._folder
        # A key for an issuer's attributes can only be had with the token, whatever else is in the folder.
        token = stamp(folder.token_file)
        vouched = token and (token, roster.epoch, roster.member(folder.name).changed)
        if vouched == self._vouched and folder.has_current_grant(roster) and not certificate_due(folder, roster):
            return
        try:
            renew(folder, client.renew, keys=vouched != self._vouched)
        except (PartsealError, OSError) as error:
            if not isinstance(error, Unavailable):
                self._refused = time.monotonic()
            raise
        self._vouched = vouched

    @contextmanager
    def _logging_failure(self, what: str) -> Iterator[None]:
        """Log a failure once, not every second, and go on."""
        try:
            yield
        except (PartsealError, OSError) as error:
            if self._last_errors.get(what) != str(error):
                _log.warning("keys not updated", source=what, cause=str(error))
            self._last_errors[what] = str(error)
        else:
            if self._last_errors.pop(what, None):
                _log.info("keys updated again", source=what)


def current_keyring(folder: Folder, url: str | None, *, sealing: bool) -> Keyring:
    """Return the keys for one command, after asking the service at `url`, or the one that this folder last reached.

    As in a node, an outage stops only sealing, and only once the roster is stale. A refusal stops sealing at once.
    """
    keyring = folder.keyring()
    if not url and (has_vault(folder.home) or not known_address(folder)):
        return keyring
    client, roster = AuthorityClient(folder, url), keyring.roster
    try:
        roster = newest_roster(folder, client, roster)
    except (Denied, Unavailable) as error:
        if sealing and isinstance(error, Denied):
            raise
    else:
        folder.remember(roster)
        with suppress(PartsealError, OSError):  # the keys that it has still open earlier epochs
            renew(folder, client.renew)
    if sealing:
        _check_fresh(roster, time.time())
    # A read-only folder has not kept the new roster.
    return folder.keyring_under(roster.updated(folder.roster().to_bytes()))


def newest_roster(folder: Folder, client: AuthorityClient, known: Roster) -> Roster:
    """Ask the service for its roster. If it no longer takes the folder's certificate, get a new one first."""
    try:
        return known.updated(client.roster(known))
    except HungUp as error:
        if not _issued_by_authority(folder, known):
            raise
        try:
            renew(folder, client.renew_lapsed, lapsed=True)
        except Denied as refusal:
            # If the certificate is good, the connection broke for another reason.
            raise (error if refusal.rule == "certificate.current" else refusal) from None
    return known.updated(client.roster(known))


def renew(
    folder: Folder,
    ask: Callable[[bytes], bytes],
    *,
    keys: bool = False,
    rotate: bool = False,
    lapsed: bool = False,
    signing_key: str | None = None,
) -> bool:
    """Get what is due from the authority, through `ask`, and return whether there was anything.

    `keys` asks for attribute keys even if they are current. `rotate` replaces the principal's own keys as well.
    `lapsed` asks for a certificate even if none seems due here. `signing_key` says where `rotate` makes that key.
    Secrets are stored before their public halves are sent, so a crash at any point loses nothing.
    """
    with locked(folder.renewal_lock):
        folder.finish_renewal()
        roster, secrets = folder.roster(), folder.secrets()
        wants_certificate = certificate_due(folder, roster) or (
            (rotate or lapsed) and _issued_by_authority(folder, roster)
        )
        if not (keys or rotate or wants_certificate) and folder.has_current_grant(roster):
            return False
        if rotate:
            secrets = secrets.rotated(signing_key)
            write_file(folder.secrets_file, secrets.to_bytes(), private=True)
        tls = folder.new_tls_key() if wants_certificate else None
        answer = ask(key_request(secrets, now=time.time(), roster=roster, tls=tls, rotate=rotate))
        with unpacked("renewal", answer) as fields:
            roster = roster.updated(typed(fields["roster"], bytes))
            grant = Grant.from_bytes(typed(fields["grant"], bytes))
            chain = tls and x509.load_pem_x509_certificates(fields["certificate"])
        grant.unwrap(secrets)
        if tls and chain:
            if chain[0].public_key() != tls.public_key():
                raise InputError("the authority certified another key than the one that was sent")
            write_file(folder.cert, b"".join(map(certificates.certificate_pem, chain)))
            folder.finish_renewal()
        # The authority may have put newer keys there meanwhile.
        if grant.is_current(folder.roster()) or not folder.has_current_grant(folder.roster()):
            write_file(folder.grant_file, grant.to_bytes(), private=True)
        folder.remember(roster)
        update_file(folder.path / ROSTER, roster.to_bytes())
        if rotate and secrets.signing[-1].held:
            write_file(folder.secrets_file, secrets.without_earlier_seeds().to_bytes(), private=True)
        return True


def certificate_due(folder: Folder, roster: Roster) -> str | None:
    """Return why a folder needs a new certificate, if it does. One from another CA is its operator's to renew."""
    if not _issued_by_authority(folder, roster):
        return None
    with suppress(InputError):
        certificate = folder.certificate()
        if roster.is_revoked_certificate(certificate.serial_number):
            return "it is revoked"
        if time.time() >= certificates.renewal_time(certificate):
            return f"it ends on {certificate.not_valid_after_utc:%Y-%m-%d}"
        if not certificates.in_date(certificate, time.time()):
            return "it starts in the future"
        if roster.cas and not certificates.issued_by(certificate, roster.cas[0]):
            return "the CA has been replaced"
        if certificates.hosts_of(certificate) != set(roster.members[folder.name].hosts):
            return "its host names have changed"
        return None
    return "it is missing or damaged"


def renewable_at_home(folder: Folder, roster: Roster) -> bool:
    """Say whether a folder in HOME needs a certificate that the authority can give it there."""
    with suppress(InputError):
        due = not roster.is_revoked(folder.name) and certificate_due(folder, roster)
        return bool(due) and folder.holds_current_key(roster)
    return False


def _renew_home_if_due(home: Path, own: Folder, roster: Roster) -> None:
    """All of HOME is renewed, since a stock client's folder has no node to do it."""
    # Nodes take turns, and all but the first then find nothing to do.
    with locked(home / AUTHORITY / ".upkeep.lock"):
        roster = read_file(home / ROSTER, roster.updated)
        due = (renewable_at_home(Folder.within(home, name), roster) for name in roster.names)
        if upkeep.is_abandoned(roster) or upkeep.ca_needs_work(own, roster) or any(due):
            upkeep.renew_home(home)


def _check_fresh(roster: Roster, now: float) -> None:
    # A roster that was signed while the clock was far ahead would otherwise stay fresh until that date.
    if roster.fresh_until is not None and abs(now - roster.issued) > roster.fresh_until - roster.issued:
        cause = "the key authority has been out of reach for too long to seal safely"
        raise Unavailable(
            "keys.stale", f"{cause}; start its service, or run `partseal authority sync` with its address"
        )


def _issued_by_authority(folder: Folder, roster: Roster) -> bool:
    with suppress(InputError):
        series = folder.certificate().serial_number >> certificates.SERIAL_RANDOM_BITS
        return any(series == roster.series(folder.name, number) for _, number in roster.members[folder.name].signing)
    return True
