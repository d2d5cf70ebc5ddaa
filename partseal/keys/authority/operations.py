"""Every change that the authority makes to a HOME: take the lock, record, commit to the vault, publish.

Writing the vault is the one moment at which a change happens. What is published follows from the vault, so after a
crash `sync` finishes the job. Commands and the service may work on one HOME at once.

A new epoch issues keys for every principal, and each key grows with the number of epochs. A revoked certificate whose
key is in HOME is replaced at once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric import ec

from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.crypto.authority import Authority
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.records import pack
from partseal.crypto.roster import AUTHORITY, Member, Roster
from partseal.custody.keys import HeldKey
from partseal.custody.urls import next_place
from partseal.keys.authority import publishing, vault
from partseal.keys.authority.change import Change
from partseal.keys.authority.publishing import Undelivered, each_folder, folders_in
from partseal.keys.authority.settings import load_settings
from partseal.keys.home import POLICY, PRINCIPALS, ROSTER, Folder, is_home
from partseal.keys.keyfiles import locked, new_folder, write_file
from partseal.keys.renewal import certificate_due, renew, renewable_at_home
from partseal.model.errors import InputError
from partseal.policy.in_force import WAITING, InForce, PolicyFiles
from partseal.policy.source import closest

# The roster is signed afresh this many times within the staleness, so an outage may last nearly all of it.
_SIGNINGS = 24
# Certificates are renewed this many at a time, each under its folder's lock, so that a revocation never waits long.
_BATCH = 128
_WRITERS = 32


@contextmanager
def new_home(home: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `home` only if all of it could be made."""
    try:
        with new_folder(home) as scratch:
            (scratch / PRINCIPALS).mkdir(0o755)
            yield scratch
    except Undelivered as error:
        raise InputError(f"{home}: nothing was made: {error.first}") from None


class AuthorityAdmin:
    """The authority's commands on one HOME. `done` collects the entries that they have recorded."""

    def __init__(self, home: Path) -> None:
        self.home = home = home.absolute()
        if not (home / vault.VAULT).exists():
            cause = "the authority's vault is not here" if is_home(home) else "it is not a HOME made by `partseal init`"
            raise InputError(f"{home}: {cause}")
        self.folder = Folder.within(home, AUTHORITY)
        self.lock_file = self.folder.path / ".vault.lock"
        self.settings = load_settings(home)
        self.key = vault.wrapping_key(home)
        self.done: deque[Entry] = deque(maxlen=100_000)
        self.unenrolled: list[str] = []  # in the policy when it was last read, and not in the roster
        self.in_force = InForce(home / POLICY, [home])
        self.waiting: list[str] = []  # what the policy file weakened when it was last read
        self._log: AuditLog | None = None
        self._opening = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.close()

    @property
    def log(self) -> AuditLog:
        with self._opening:
            if self._log is None:
                secrets = self.folder.secrets()
                self._log = AuditLog.open(
                    self.folder.audit_db,
                    node=AUTHORITY,
                    signing_seed=secrets.signing_key(self.authority().roster).seed,
                    digest_key=secrets.digest_key,
                    witnesses=self.settings.witnesses,
                )
        return self._log

    def authority(self) -> Authority:
        return vault.load(self.home, self.key)

    def policy(self) -> PolicyFiles:
        """Return the policy in force, which is the file's unless a change to it waits."""
        offered = PolicyFiles.read(self.home / POLICY)
        if not self.in_force.paths[0].exists() and (whole := self._uncut_copy(offered)):
            self.in_force.apply(whole)
        files, self.waiting = self.in_force.take(offered)
        return files

    def _uncut_copy(self, offered: PolicyFiles) -> PolicyFiles | None:
        """Nothing has used the policy yet, so it may be edited freely. But a folder's copy shows if it is cut off."""
        with suppress(InputError, StopIteration):
            copy = PolicyFiles.read(next(self.home.glob(f"{PRINCIPALS}/*/{POLICY}")))
            if all(copy.files.get(name, b"").startswith(content) for name, content in offered.files.items()):
                return copy
        return None

    def sync(self) -> None:
        """Bring keys and folders in line with the policy and the settings, and renew the certificates that are due."""
        with self.changing() as change:
            change.follow(self.policy())
        self.renew_certificates()

    def add(
        self,
        name: str,
        request: KeyRequest | None = None,
        *,
        replace: bool = False,
        vouched: bool = False,
        signing_key: str | None = None,
    ) -> None:
        """Enrol a principal, with the keys in `request` or else with keys made here. `replace` revokes its old ones."""
        if name == AUTHORITY:
            raise InputError(f"the name {AUTHORITY!r} is kept for the key authority")
        if request and request.name != name:
            raise InputError(f"the request is for {request.name!r}, not for {name!r}")
        if request and signing_key:
            raise InputError("a request already has its keys; give --signing-key to `partseal authority request`")
        with self.changing() as change:
            files = self.policy()
            member = change.authority.roster.members.get(name, Member())
            if not (vouched or member.signing):
                self._check_listed(name, files.policy.principals.keys())
            if replace or member == Member():
                change.enrol(name, request, signing_key)
            elif request and not member.revoked and request.signer == member.signing[-1][0]:
                change.accept(request)
                change.deliver(request)
            else:
                state = "is revoked" if member.revoked else "already has keys"
                raise InputError(f"{name!r} {state}; --replace gives it new keys, and revokes all that it had")
            change.follow(files)

    def revoke(self, name: str, reason: str = "", *, vouched: bool = False) -> None:
        """Revoke a principal. For one that is enrolled it reads no policy, so a broken one cannot hold it up."""
        if name == AUTHORITY:
            raise InputError("the authority cannot be revoked; `partseal authority rotate` replaces its keys")
        with self.changing() as change:
            members = change.authority.roster.members
            if name not in members and not vouched:
                self._check_listed(name, {*members, *self.policy().policy.principals})
            if not change.authority.roster.is_revoked(name):
                change.authority.revoke(name)
                change.note("revocation", name, reason=reason)

    def revoke_certificate(self, serial: int, reason: str = "") -> None:
        with self.changing() as change:
            if serial not in change.authority.roster.contents.revoked_certificates:
                change.authority.revoke_certificate(serial)
                change.note("revocation", None, certificate=f"{serial:x}", reason=reason)
        self.renew_certificates()

    def rotate(self, signing_key: str | None = None) -> None:
        if url := next_place(signing_key, None):
            HeldKey.provide(url, "ed25519")  # one that cannot be used is refused before anything changes
        with self.changing() as change:
            change.authority.rotate()
            change.note("key-rotation", AUTHORITY, authority=change.authority.draft.eras[-1].id.hex())
        renew(self.folder, self.answer, rotate=True, signing_key=signing_key)
        self.log.use_key(self.folder.keyring().signing.seed)

    def rotate_ca(self, place: str | None = None) -> None:
        with self.changing() as change:
            change.rotate_ca(place=place)
        self.renew_certificates()

    def retire_cas(self) -> None:
        """Trust only the newest CA from now on, whoever has not yet renewed."""
        self.renew_certificates()
        with self.changing() as change:
            if len(change.authority.roster.cas) > 1:
                change.retire_cas()

    def rotate_wrapping_key(self, place: str | None = None) -> None:
        """The new key is stored beside the old before the vault is written, so a crash leaves a vault that opens."""
        with self.changing(publish="if changed") as change:
            self.key.rotate(place)
            custody = self.key.url.description if self.key.url else ""
            change.note("key-rotation", AUTHORITY, replaces="the wrapping key", custody=custody)
            change.commit()
            vault.save(self.home, self.key, change.authority)

    def keep_fresh(self) -> None:
        """Sign the roster again if that is due, and end an epoch in which an issuer's word has stood for too long."""
        with self.changing(publish="if changed") as change:
            if self._vouched_too_long(change.authority, change.now):
                change.authority.new_epoch()
                change.note("epoch", None, reason="attributes from an issuer must be shown again")
            change.sign_anyway = self.needs_freshening(change.authority, change.now)

    def needs_freshening(self, authority: Authority, now: float) -> bool:
        roster, staleness = authority.roster, int(self.settings.staleness)
        recent = 0 <= now - roster.issued < staleness / _SIGNINGS and roster.fresh_until == roster.issued + staleness
        return not recent or authority.interim is not None or self._vouched_too_long(authority, now)

    def _vouched_too_long(self, authority: Authority, now: float) -> bool:
        since = authority.vouched_since
        return since is not None and abs(now - since) >= self.settings.staleness

    def answer(self, data: bytes, vouched: Set[str] = frozenset()) -> bytes:
        """Answer a principal's signed request with a roster, its attribute keys and, if it asks, a certificate.

        `vouched` holds the attributes that a trusted issuer gives it, beyond the policy's.
        """
        request = KeyRequest.from_bytes(data)
        with self.changing(publish="if changed") as change:
            authority = change.authority
            change.accept(request)
            if vouched and authority.vouched_since is None:
                authority.vouched_since = int(change.now)
            change.commit()
            certificate = request.tls and change.certificate(request.name, request.tls)
            grant = change.grant(request.name, vouched)
        return pack("renewal", {"roster": authority.roster.to_bytes(), "grant": grant, "certificate": certificate})

    def renew_certificates(self) -> None:
        """Do all that time makes due: replace or retire a CA, and renew each certificate whose key is in HOME."""
        with self.changing(publish="if changed") as change:
            if change.authority.ca_is_due(change.now):
                change.rotate_ca("it was due")
            elif change.authority.may_retire_cas(change.now):
                change.retire_cas()
        roster = change.authority.roster
        due = [folder for folder in folders_in(self.home, roster) if renewable_at_home(folder, roster)]
        failed = None
        for at in range(0, len(due), _BATCH):
            try:
                self._renew(due[at : at + _BATCH], roster)
            except Undelivered as error:
                failed = failed or error
        if failed:
            raise failed

    def _renew(self, folders: list[Folder], roster: Roster) -> None:
        keys: dict[str, ec.EllipticCurvePublicKey] = {}

        def prepare(folder: Folder) -> None:
            held.enter_context(locked(folder.renewal_lock))
            folder.finish_renewal()
            if certificate_due(folder, roster):  # its node may have renewed it meanwhile
                keys[folder.name] = folder.new_tls_key().public_key()

        def certify(folder: Folder) -> None:
            if folder.name in keys and renewable_at_home(folder, change.authority.roster):
                write_file(folder.cert, change.certificate(folder.name, keys[folder.name]))
                folder.finish_renewal()

        # A principal takes its folder's lock and then the vault's, so the same order is kept here.
        with locked(self.folder.path / ".batch.lock"), ExitStack() as held:
            try:
                each_folder(folders, prepare)
            finally:
                with self.changing(publish="if changed") as change:
                    try:
                        each_folder(folders, certify)
                    finally:
                        change.commit()

    @contextmanager
    def changing(self, publish: Literal["always", "if changed"] = "always") -> Iterator[Change]:
        with locked(self.lock_file):
            change = Change(self.home, self.key, self.settings, self._record)
            before = change.authority.roster
            yield change
            change.commit()
            if change.files:
                self.unenrolled = sorted(change.files.policy.principals.keys() - change.authority.draft.members.keys())
            if publish == "always" or change.authority.roster is not before or self._unpublished(change.authority):
                publishing.publish(self.home, change)

    def _unpublished(self, authority: Authority) -> bool:
        """Say whether a crash came between writing the vault and announcing its roster."""
        with suppress(OSError):
            return bool(authority.interim) or (self.home / ROSTER).read_bytes() != authority.roster.to_bytes()
        return True

    def _record(self, entries: Sequence[Entry]) -> None:
        if len(entries) > _WRITERS:  # the log commits concurrent entries together
            with ThreadPoolExecutor(_WRITERS) as pool:
                list(pool.map(self.log.record_now, entries))
        else:
            for entry in entries:
                self.log.record_now(entry)
        self.done.extend(entries)

    def _check_listed(self, name: str, names: Set[str]) -> None:
        if name not in names:
            if self.waiting:
                raise InputError(f"{self.home / POLICY}: there is no {name!r} in the policy in force\n  {WAITING}")
            meant = closest(name, names)
            hint = f'did you mean "{meant}"?' if meant else "for one that only an issuer knows, give --from-issuer"
            raise InputError(f"{self.home / POLICY}: there is no {name!r} under `principals`\n  {hint}")
