"""A whole HOME in one file, encrypted under the wrapping key, which it leaves out.

PINs, tokens and the nodes' replay records stay behind too. A restore without a newer roster
forgets later revocations and rotates the authority; nodes that know of such a revocation refuse the result. One without
the current policy gives back what was taken away since.
"""

import os
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from partseal.keys.atomic import atomic_write, removed_afterwards
from partseal.keys.authority import vault
from partseal.keys.authority.change import copy_policy
from partseal.keys.authority.operations import AuthorityAdmin, new_home
from partseal.keys.authority.publishing import folders_in
from partseal.keys.authority.wrapping import DEFAULT_KEY, WrappingKey
from partseal.keys.home import policies_in_force
from partseal.keys.keyfiles import locked, read_file
from partseal.model.errors import InputError
from partseal.policy.in_force import PolicyFiles

_NAME = b"partseal backup "
_HEADER = _NAME + b"1\n"
_HELD_HEADER = _NAME + b"2\n"  # under a key in custody; the data key follows, after its length in two bytes
_BLOCK = 1 << 20
# A node's replay records are left out: put back, old ones would hide that the newer ones are lost.
# So are invitations: one that has since been used or cancelled would be good again.
_LEFT_OUT = (
    *(".*.lock", "state.db*", "*.db-wal", "*.db-shm", "*.db-journal", "token.jwt", DEFAULT_KEY.name),
    *("invitations.cbor", "contacts.cbor", ".partseal-*"),
)


def back_up(admin: AuthorityAdmin, out: Path) -> int:
    """Write a backup, which is whole or absent, and return how many files it holds. Nodes may keep running."""
    if os.path.lexists(out):
        raise InputError(f"{out}: it already exists, and nothing is ever overwritten")
    if not out.parent.is_dir():
        raise InputError(f"{out.parent}: there is no such folder")
    if out.resolve().is_relative_to(admin.home.resolve()):
        raise InputError(f"{out}: a backup must lie outside the HOME that it holds")
    with admin.changing() as change:
        change.note("backup", None)
    with atomic_write(out, 0o600) as file:
        sink: Any = _Encrypting(file, admin.key)
        with tarfile.open(fileobj=sink, mode="w|", dereference=True) as archive:
            with locked(admin.lock_file):
                credentials = _credential_files(admin)
                files = [path for path in _files(admin.home) if not any(map(path.samefile, credentials))]
                for path in files:
                    if path.suffix != ".db":
                        archive.add(path, path.relative_to(admin.home).as_posix())
            # Logs can be large, and a revocation must not wait for them.
            for path in files:
                if path.suffix == ".db":
                    _add_database(archive, path, path.relative_to(admin.home).as_posix())
        sink.finish()
    return len(files)


def restore(backup: Path, home: Path, rosters: Sequence[Path], policy: Path | None = None) -> None:
    """Make a HOME from a backup, and carry over all that `rosters` have revoked since. It starts a new epoch."""
    key = WrappingKey(None)
    files = policy and PolicyFiles.read(policy)
    with new_home(home) as scratch:
        with tempfile.TemporaryFile(dir=scratch) as plain:
            _decrypt(backup, plain, key)
            _extract(plain, scratch)
        authority = vault.load(scratch, key)
        key.use_newest()  # a key that has been rotated out must not open the restored vault
        vault.save(scratch, key, authority)
        if files:
            copy_policy(files, scratch)
            policies_in_force(scratch)[0].apply(files)
        with AuthorityAdmin(scratch) as admin:
            with admin.changing() as change:
                authority, backed_up = change.authority, change.authority.roster.version
                for path in rosters:
                    read_file(path, authority.catch_up)
                if not files and any(member.changed > backed_up for member in authority.roster.members.values()):
                    raise InputError("principals have changed since this backup; give the current policy with --policy")
                # What was granted since the backup is unknown, so no key that is out there may open what comes next.
                # Without a newer roster not even the last epoch is known, and only a new master secret is sure to do.
                authority.new_epoch() if rosters else authority.rotate()
                change.note("restore", None, backed_up=backed_up)
                change.follow(admin.policy())
            admin.sync()


class _Encrypting:
    def __init__(self, file: IO[bytes], key: WrappingKey) -> None:
        self._file = file
        derived, data_key = key.derive(_HEADER)
        header = _HELD_HEADER + len(data_key).to_bytes(2) + data_key if data_key else _HEADER
        self._cipher = Cobblestone256Encryptor(derived, header)
        file.write(header)

    def write(self, data: bytes) -> None:
        self._file.write(self._cipher.update(data))

    def finish(self) -> None:
        self._file.write(self._cipher.finalize())


def _credential_files(admin: AuthorityAdmin) -> set[Path]:
    """Return the files with the PINs and tokens of keys in custody, which somebody may have put inside HOME."""
    authority = admin.authority()
    urls = [*admin.key.urls, *([authority.ca.held.url] if authority.ca.held else [])]
    files = {url.credential_file for url in urls}
    for folder in folders_in(admin.home, authority.roster):
        with suppress(InputError):  # its secrets are elsewhere, or damaged
            for url in (key.held.url for key in folder.secrets().signing if key.held):
                # A node with an account of its own must not keep others' files out of the backup.
                if (path := url.credential_file) and (
                    not url.foreign or folder.path.resolve() in path.resolve().parents
                ):
                    files.add(path)
    return {path for path in files if path and os.path.exists(path)}


def _files(home: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(home, onerror=fail, followlinks=True):
        # These are another command's unfinished work, and may vanish at any moment.
        inner[:] = [name for name in inner if not name.startswith((".partseal-", ".snapshot"))]
        for path in sorted(Path(folder, name) for name in (*inner, *names)):
            # A node with an account of its own could link to another's keys, and find them in its folder on a restore.
            if path.is_symlink() and path.lstat().st_uid not in (0, os.geteuid()):
                raise InputError(f"{path}: this link belongs to another user, so it is not followed; remove it")
            if path.is_file() and not any(map(path.match, _LEFT_OUT)):
                yield path


def _add_database(archive: tarfile.TarFile, path: Path, name: str) -> None:
    # Copying the file alone would miss what is still in its write-ahead log.
    scratch = path.with_name(f".partseal-{os.urandom(8).hex()}")
    with removed_afterwards(scratch):
        scratch.mkdir(0o700)
        copy = scratch / path.name
        copy.touch(0o600)
        try:
            with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy)) as target:
                source.backup(target)
        except sqlite3.Error as error:
            raise InputError(f"{path}: it cannot be copied: {error}") from None
        archive.add(copy, name)


def _decrypt(backup: Path, plain: IO[bytes], key: WrappingKey) -> None:
    with open(backup, "rb") as file:
        header, data_key = file.readline(len(_HEADER) + 8), None
        if header == _HELD_HEADER:
            data_key = file.read(int.from_bytes(length := file.read(2)))
            header += length + data_key
        elif header != _HEADER:
            cause = "this release reads only versions 1 and 2 of backups" if header.startswith(_NAME) else None
            raise InputError(f"{backup}: {cause or 'this is not a partseal backup'}")
        # A wrong key fails within the first block, so the file is read only once, and may be a pipe.
        first = file.read(_BLOCK)
        for derived in key.derived(_HEADER, data_key):
            cipher = Cobblestone256Decryptor(derived, header)
            with suppress(InvalidTag, ValueError):
                plain.write(cipher.update(first))
                while block := file.read(_BLOCK):
                    plain.write(cipher.update(block))
                plain.write(cipher.finalize())
                plain.seek(0)
                return
    raise InputError(f"{backup}: the wrapping key does not open it, or it is damaged or cut short")


def _extract(plain: IO[bytes], home: Path) -> None:
    with tarfile.open(fileobj=plain, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            source = archive.extractfile(member) if member.isfile() else None
            if source is None or name.is_absolute() or ".." in name.parts:
                raise InputError("the backup holds something other than the files of a HOME")
            (home / name).parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(os.open(home / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o644), "wb") as file:
                shutil.copyfileobj(source, file, _BLOCK)
                file.flush()
                os.fsync(file.fileno())
