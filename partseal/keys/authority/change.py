"""One change to the authority, with the entries that record it, and the policy and keys that go into it."""

import time
from collections.abc import Callable, Sequence, Set
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from partseal.audit.entry import Entry
from partseal.crypto import certificates
from partseal.crypto.enrolment import KeyRequest, key_request
from partseal.crypto.keyring import Secrets
from partseal.crypto.roster import AUTHORITY
from partseal.crypto.signing import key_id_of
from partseal.keys.authority import vault
from partseal.keys.authority.hosts import invited_hosts
from partseal.keys.authority.settings import SETTINGS, Settings
from partseal.keys.authority.wrapping import WrappingKey
from partseal.keys.home import Folder
from partseal.keys.keyfiles import new_folder, update_file, write_file
from partseal.model.errors import InputError
from partseal.policy.in_force import PolicyFiles


class Change:
    """One turn under the lock. Nothing that it does takes effect unrecorded."""

    def __init__(
        self, home: Path, key: WrappingKey, settings: Settings, record: Callable[[Sequence[Entry]], None]
    ) -> None:
        self.authority = vault.load(home, key)
        self.now = time.time()
        self.files: PolicyFiles | None = None
        self.to_certify: dict[str, ec.EllipticCurvePublicKey] = {}
        self.granted: set[str] = set()
        self.sign_anyway = False
        self._home, self._key, self._settings, self._write = home, key, settings, record
        self._entries: list[Entry] = []
        self._saved = self.authority.to_bytes()

    def note(self, event: str, name: str | None, **detail: str | int) -> None:
        given = {key: value for key, value in detail.items() if value != ""}
        self._entries.append(Entry(event, "allow", recipient=name, detail=given))

    def follow(self, files: PolicyFiles) -> None:
        """Give each principal the attributes that the policy now gives it, and the hosts that the settings do."""
        self.files, policy, settings = files, files.policy, self._settings
        if strangers := settings.hosts.keys() - self.authority.draft.members.keys() - policy.principals.keys():
            raise InputError(f"{self._home / SETTINGS}: hosts: there is no principal {min(strangers)!r}")
        for name in self.authority.current():
            before = self.authority.attributes.get(name, frozenset())
            attributes = frozenset() if name in policy.transformers else policy.principal(name).attributes
            if self.authority.assign(name, attributes) and name in self.authority.roster.names:
                self.note(
                    "attribute-change", name, gained=_listed(attributes - before), lost=_listed(before - attributes)
                )
        invited = invited_hosts(self._home)
        for name in (AUTHORITY, *self.authority.current()):
            by_invitation = None if name in settings.hosts else invited.get(name)
            self.authority.set_hosts(name, by_invitation or settings.hosts_of(name))

    def enrol(self, name: str, request: KeyRequest | None, signing_key: str | None = None) -> None:
        folder = Folder.within(self._home, name)
        if request is None:
            request = KeyRequest.from_bytes(make_keys(folder, signing_key))
        elif folder.secrets_file.exists() and request.signing not in [key.public for key in folder.secrets().signing]:
            raise InputError(f"{folder.path}: it holds other secret keys of {name!r}; move the folder away first")
        replaced = name in self.authority.roster.members
        self.authority.enrol(request, self._settings.hosts_of(name))
        self.note(
            "enrolment", name, key=key_id_of(request.signing).hex(), replaces="its earlier keys" if replaced else ""
        )
        self.deliver(request)

    def accept(self, request: KeyRequest) -> None:
        if self.authority.accept(request):
            self.note("key-rotation", request.name, key=key_id_of(request.signing).hex())

    def deliver(self, request: KeyRequest) -> None:
        """Have the answer to a request written to its principal's folder in HOME."""
        Folder.within(self._home, request.name).path.mkdir(0o700, parents=True, exist_ok=True)
        if request.tls:
            self.to_certify[request.name] = request.tls

    def rotate_ca(self, reason: str = "", place: str | None = None) -> None:
        if not self.authority.rotate_ca(self.now, place):
            reason = "the key is the same, and only its URL is replaced"
        ca = self.authority.ca
        serial, custody = f"{ca.certificate.serial_number:x}", ca.held.url.description if ca.held else ""
        self.note("key-rotation", AUTHORITY, ca=serial, reason=reason, custody=custody)

    def retire_cas(self) -> None:
        serials = [f"{each.serial_number:x}" for each in self.authority.roster.cas[1:]]
        self.note("revocation", None, ca=", ".join(serials), unrenewed=len(self.authority.awaited()) or "")
        self.authority.retire_cas()

    def commit(self) -> None:
        authority = self.authority
        if self.sign_anyway or authority.draft != authority.roster.contents:
            authority.sign_interim(self.now, self._settings.staleness)
            authority.sign(self.now, self._settings.staleness)
            self.sign_anyway = False
        entries, self._entries = self._entries, []
        self._record(*entries)
        if (state := authority.to_bytes()) != self._saved:
            vault.save(self._home, self._key, authority)
            self._saved = state

    def grant(self, name: str, vouched: Set[str] = frozenset()) -> bytes:
        self.granted.add(name)
        if attributes := self.authority.attributes.get(name, frozenset()) | vouched:
            detail = {"attributes": _listed(attributes)} | ({"from_issuer": _listed(vouched)} if vouched else {})
            self._record(Entry("key-issue", "allow", recipient=name, detail=detail))
        return self.authority.grant(name, attributes).to_bytes()

    def certificate(self, name: str, public: ec.EllipticCurvePublicKey) -> bytes:
        certificate = self.authority.certify(name, public, self.now, self._settings.certificate_life)
        detail = {"certificate": f"{certificate.serial_number:x}", "ends": certificate.not_valid_after_utc.isoformat()}
        self._record(Entry("certificate-issue", "allow", recipient=name, detail=detail))
        return b"".join(map(certificates.certificate_pem, [certificate, *self.authority.ca.links]))

    def _record(self, *entries: Entry) -> None:
        roster = self.authority.roster
        place = {"epoch": roster.epoch, "roster": roster.version}
        self._write([entry._replace(detail={**(entry.detail or {}), **place}) for entry in entries])


def copy_policy(files: PolicyFiles, folder: Path) -> None:
    # The policy goes last, after the files that it names.
    for name, data in reversed(list(files.files.items())):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        update_file(folder / name, data)


def request_enrolment(path: Path, name: str, *, replace: bool = False, signing_key: str | None = None) -> bytes:
    """Make a principal's secret keys in a new folder, or with `replace` in the one that it has."""
    if replace:
        return make_keys(Folder.find(path, name), signing_key)
    with new_folder(path) as scratch:
        scratch.chmod(0o700)
        return make_keys(Folder(scratch, name), signing_key)


def make_keys(folder: Folder, signing_key: str | None = None) -> bytes:
    """Make a principal's secret keys in its folder, beside any that it had, and return the request to enrol them."""
    had_keys = folder.secrets_file.exists()
    secrets = folder.secrets().rotated(signing_key) if had_keys else Secrets.generate(folder.name, signing_key)
    folder.path.mkdir(0o700, parents=True, exist_ok=True)
    write_file(folder.secrets_file, secrets.to_bytes(), private=True)
    return key_request(secrets, now=time.time(), tls=folder.new_tls_key())


def _listed(attributes: Set[str]) -> str:
    return ", ".join(sorted(attributes))
