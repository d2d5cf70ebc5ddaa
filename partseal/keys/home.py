"""Where keys lie: HOME, and the folder in it that holds all that one principal needs and no secret of any other."""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from partseal.crypto import certificates
from partseal.crypto.keyring import Grant, Keyring, Secrets
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.crypto.signing import Seed
from partseal.keys.keyfiles import locked, read_file, sync_folder, update_file, write_file
from partseal.model.errors import InputError, PartsealError
from partseal.model.formula import fold

if TYPE_CHECKING:
    from partseal.policy.in_force import InForce

POLICY = "policy.yaml"
ROSTER = "roster.cbor"
CA = "ca.pem"
PRINCIPALS = "principals"


class Folder:
    """One principal's folder. `home` is None for one that stands alone."""

    def __init__(self, path: Path, name: str, home: Path | None = None) -> None:
        self.name = name
        self.path = path
        self.home = home
        self.cert = path / "cert.pem"
        self.key = path / "key.pem"
        self.next_key = path / "key.next.pem"
        self.renewal_lock = path / ".renewal.lock"
        self.ca = path / CA
        self.secrets_file = path / "secrets.cbor"
        self.grant_file = path / "grant.cbor"
        self.token_file = path / "token.jwt"
        self.authority_file = path / "authority.url"
        self.audit_db = path / "audit.db"
        self.state_db = path / "state.db"
        self.policy = (home or path) / POLICY
        # Only this principal writes the first, so an old roster copied over the others takes nothing back.
        self.roster_files = (path / "roster.seen.cbor", path / ROSTER, *([home / ROSTER] if home else []))

    @classmethod
    def within(cls, home: Path, name: str) -> Folder:
        """Return the place of a principal's folder, or of the authority's own, whether or not it exists."""
        return cls(home / AUTHORITY if name == AUTHORITY else home / PRINCIPALS / _folder_name(name), name, home)

    @classmethod
    def find(cls, home: Path, name: str) -> Folder:
        """Return the folder of `name`, where `home` is HOME or that folder alone. Raise InputError if there is none."""
        home, name = Path(home).absolute(), fold(name.strip())
        if not is_home(home):
            folder = cls.alone(home)
            if folder.name != name:
                raise InputError(f"{home}: this is the folder of {folder.name!r}, not of {name!r}")
            return folder
        if name == AUTHORITY:
            raise InputError(f"the name {AUTHORITY!r} is kept for the key authority; act as one of the principals")
        folder = cls.within(home, name)
        if folder.secrets_file.exists():
            return folder
        names = [each for each in read_file(home / ROSTER, Roster).names if each != AUTHORITY]
        if name in names:
            raise InputError(f"{folder.path}: the secret keys of {name!r} are not here; run this where they are kept")
        listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
        raise InputError(
            f"{home}: no principal here is called {name!r}; there are: {listed or 'none'}\n"
            "  to enrol one that is new in the policy, run `partseal authority add NAME`"
        )

    @classmethod
    def alone(cls, path: Path) -> Folder:
        secrets_file = cls(path, "").secrets_file
        if not secrets_file.exists():
            cause = "it is neither a HOME nor a principal's folder" if path.exists() else "there is no such folder"
            raise InputError(f"{path}: {cause}; make one with `partseal init`")
        folder = cls(path, read_file(secrets_file, Secrets.from_bytes).name)
        return cls(path, AUTHORITY, path.parent) if folder.name == AUTHORITY and is_home(path.parent) else folder

    def keyring(self) -> Keyring:
        """Return the keys, with the newest roster in reach: never an older one than this folder has seen."""
        self.finish_renewal()
        roster = self.roster()
        self.remember(roster)
        return self.keyring_under(roster)

    def keyring_under(self, roster: Roster) -> Keyring:
        secrets = self.secrets()
        if not self.grant_file.exists():
            return Keyring(secrets, roster, {})
        return Keyring(secrets, roster, read_file(self.grant_file, lambda data: Grant.from_bytes(data).unwrap(secrets)))

    def secrets(self) -> Secrets:
        secrets = read_file(self.secrets_file, Secrets.from_bytes)
        if secrets.name != self.name:
            raise InputError(f"{self.secrets_file}: these are the keys of {secrets.name!r}, not of {self.name!r}")
        if any(key.held for key in secrets.signing):
            owners = {self.path.stat().st_uid, self.secrets_file.stat().st_uid}
            return secrets if owners <= {0, os.geteuid()} else secrets.as_foreign()
        return secrets

    def roster(self) -> Roster:
        present = [path for path in self.roster_files if path.exists()]
        if not present:
            raise InputError(f"{self.path}: it has no {ROSTER}; copy in the files that `partseal authority add` wrote")
        roster = read_file(present[0], Roster)
        for path in present[1:]:
            roster = read_file(path, roster.updated)
        return roster

    def remember(self, roster: Roster) -> None:
        """Keep `roster` as the oldest that this folder will ever accept, and trust the CAs that it lists.

        A read-only folder keeps nothing.
        """
        seen = self.roster_files[0]
        with suppress(OSError), locked(self.path / ".roster.lock"):
            known = read_file(seen, Roster) if seen.exists() else None
            if known is None or known.updated(roster.to_bytes()) is not known:
                write_file(seen, roster.to_bytes())
                known = roster
            update_trust(self.ca, known)

    def remember_authority(self, url: str) -> None:
        """Keep the address at which the service answered, so that commands ask it too without being told."""
        with suppress(OSError):
            update_file(self.authority_file, f"{url}\n".encode())

    def holds_current_key(self, roster: Roster) -> bool:
        """Return False for a folder with public files only, and for a copy of one that has since rotated its keys."""
        current = roster.signing_keys(self.name)[-1]
        return self.secrets_file.exists() and any(key.public == current for key in self.secrets().signing)

    def has_current_grant(self, roster: Roster) -> bool:
        with suppress(PartsealError):
            grant = read_file(self.grant_file, Grant.from_bytes)
            return grant.name == self.name and grant.is_current(roster)
        return False

    def certificate(self) -> x509.Certificate:
        return read_file(self.cert, x509.load_pem_x509_certificate)

    def new_tls_key(self) -> ec.EllipticCurvePrivateKey:
        """Make the key of the next certificate, so that revoking one leaves no other that the same key could use."""
        # Two files cannot change at once, so it waits beside the old key, where it is found even after a crash.
        key = certificates.new_key()
        write_file(self.next_key if self.key.exists() else self.key, certificates.key_pem(key), private=True)
        return key

    def finish_renewal(self) -> None:
        if self.next_key.exists() and self._certifies(self.next_key):
            with suppress(FileNotFoundError):  # another worker was first
                os.replace(self.next_key, self.key)
                sync_folder(self.path)

    def _certifies(self, key_file: Path) -> bool:
        with suppress(PartsealError):
            key = read_file(key_file, lambda pem: load_pem_private_key(pem, None))
            return key.public_key() == self.certificate().public_key()
        return False


class LogPlace(NamedTuple):
    """One node's audit log, which may not exist yet. The secrets are None where they are kept elsewhere."""

    node: str
    path: Path
    public_keys: tuple[bytes, ...]
    digest_key: bytes | None
    signing_seed: Seed | None

    def __repr__(self) -> str:
        return f"<log of {self.node}>"


def logs(home: Path) -> list[LogPlace]:
    """Return the logs of every principal and the authority under HOME, or the one log of a folder that stands alone."""
    home = Path(home).absolute()
    if is_home(home):
        roster = read_file(home / ROSTER, Roster)
        return [_log_place(Folder.within(home, name), roster) for name in roster.names]
    folder = Folder.alone(home)
    return [_log_place(folder, folder.roster())]


def policies_in_force(home: Path) -> list[InForce]:
    """Return the record of each policy file that is used under HOME, or in a folder that stands alone."""
    from partseal.policy.in_force import InForce

    home = Path(home).absolute()
    if is_home(home):
        return InForce.every(home, sorted(filter(os.path.isdir, (home / PRINCIPALS).glob("*"))))
    folder = Folder.alone(home)
    return policies_in_force(folder.home) if folder.home else InForce.every(home, [])


def update_trust(path: Path, roster: Roster) -> None:
    """Make a CA file hold the roster's CAs, beside any others that its operator has put there.

    A file with none of the authority's CAs is the operator's own, and is left alone, as is one that cannot be read.
    """
    with suppress(InputError):
        held = read_file(path, x509.load_pem_x509_certificates) if roster.cas else []
        others = [each for each in held if each.subject != roster.cas[0].subject]
        if others != held:
            update_file(path, b"".join(map(certificates.certificate_pem, [*roster.cas, *others])))


def is_home(path: Path) -> bool:
    return (path / PRINCIPALS).is_dir() or has_vault(path)


def has_vault(home: Path | None) -> bool:
    return home is not None and (home / AUTHORITY / "vault.cbor").exists()


def _log_place(folder: Folder, roster: Roster) -> LogPlace:
    public_keys = tuple(roster.signing_keys(folder.name))
    if not os.access(folder.secrets_file, os.R_OK):
        return LogPlace(folder.name, folder.audit_db, public_keys, None, None)
    secrets = folder.secrets()
    return LogPlace(folder.name, folder.audit_db, public_keys, secrets.digest_key, secrets.signing_key(roster).seed)


def _folder_name(name: str) -> str:
    """Return one path segment for a name, different for each name: the name itself, if that is safe."""
    safe = re.sub(r"^\.|[/\\%\x00-\x1f\x7f\ud800-\udfff]", lambda found: f"%{ord(found[0]):02X}", name)
    encoded = safe.encode()
    return safe if 0 < len(encoded) <= 200 else f"%%{hashlib.sha256(encoded).hexdigest()}"
