"""Writing what the vault holds to the folders in HOME.

Keys go out before the roster that calls for them, so that no reader lags behind a sender. In a large HOME that takes
seconds, so a revocation goes out meanwhile, in an interim roster that is still at the old epoch.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock

from partseal.crypto import certificates
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.authority.change import Change, copy_policy
from partseal.keys.home import CA, ROSTER, Folder, update_trust
from partseal.keys.keyfiles import share_file, update_file, write_file
from partseal.model.errors import InputError, PartsealError

# A revocation waits this many seconds for the new epoch's keys, and then goes out without them.
_HEAD_START = 0.5
# A roster grows with the number of principals, so a copy for each grows with its square. Past this, they share one.
_SHARED_ROSTER = 100_000
# The work is mostly waiting for the disk, which commits concurrent writes together.
_THREADS = 32


class Undelivered(InputError):
    """A change is in the vault, and some folders could not be given it."""

    def __init__(self, failures: list[str]) -> None:
        advice = "the change is made, but not every folder has it; mend this and run `partseal authority sync`"
        super().__init__("\n".join([*failures[:20], advice]))
        self.first = failures[0]


def publish(home: Path, change: Change) -> None:
    authority, roster = change.authority, change.authority.roster
    folders = folders_in(home, roster)
    current = set(authority.current()) - change.granted
    ca = certificates.certificate_pem(authority.ca.certificate)
    interim = [authority.interim] if authority.interim else []
    announcing, announce_at = Lock(), time.monotonic() + _HEAD_START

    def issue(folder: Folder) -> None:
        with announcing:
            if interim and time.monotonic() >= announce_at:
                with suppress(Undelivered):  # the last roster meets the same folders, and reports them
                    _announce(home, folders, interim.pop())
        if folder.name in current and not folder.has_current_grant(roster):
            write_file(folder.grant_file, change.grant(folder.name), private=True, encrypted=True)
        if tls := change.to_certify.get(folder.name):
            write_file(folder.cert, change.certificate(folder.name, tls))
            folder.finish_renewal()

    def trust(path: Path) -> None:
        if not path.exists():
            write_file(path, ca)
        update_trust(path, roster)

    def fill(folder: Folder) -> None:
        trust(folder.ca)
        if change.files and folder.name != AUTHORITY:
            copy_policy(change.files, folder.path)

    try:
        each_folder(folders, issue)
    finally:
        # The service must give the new roster before a sender here uses it, or a reader elsewhere could not catch up.
        authority.interim = None
        change.commit()
        try:
            _announce(home, folders, roster)
        finally:
            trust(home / CA)
            each_folder(folders, fill)


def folders_in(home: Path, roster: Roster) -> list[Folder]:
    return [folder for name in roster.names if (folder := Folder.within(home, name)).path.is_dir()]


def each_folder(folders: Iterable[Folder], work: Callable[[Folder], object]) -> None:
    """Work on every folder. One that fails does not hold up the others."""

    def failure_of(folder: Folder) -> str | None:
        try:
            work(folder)
        except (OSError, PartsealError) as error:
            return f"{folder.path}: {error.strerror}" if isinstance(error, OSError) else str(error)
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        if failures := [*dict.fromkeys(filter(None, pool.map(failure_of, folders)))]:
            raise Undelivered(failures)


def _announce(home: Path, folders: list[Folder], roster: Roster) -> None:
    data, first = roster.to_bytes(), home / AUTHORITY / ROSTER
    update_file(home / ROSTER, data)
    if len(data) > _SHARED_ROSTER:
        update_file(first, data)
        each_folder(folders, lambda folder: share_file(first, folder.path / ROSTER))
    else:
        each_folder(folders, lambda folder: update_file(folder.path / ROSTER, data))
