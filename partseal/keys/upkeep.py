"""What a node does about expiry without a service: it renews from the authority's files, or else it warns.

The vault is opened by a child process, so that the authority's secrets never enter a node's memory.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from partseal.crypto import certificates
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.home import PRINCIPALS, Folder, has_vault
from partseal.keys.keyfiles import read_file
from partseal.model.errors import InputError, Unavailable

_MONTH = 31 * 86400
_CHILD_TIMEOUT = 600.0
# An interim roster that is older than this was left by a command that crashed.
_INTERIM_LIFE = 60.0


def home_of(folder: Folder) -> Path | None:
    """Return the HOME that a folder lies in, if its vault can be read from here."""
    parents = folder.path.resolve().parents
    home = folder.home or (parents[1] if parents[0].name == PRINCIPALS else None)
    return home if home and os.access(home / AUTHORITY, os.R_OK | os.W_OK) and has_vault(home) else None


def is_abandoned(roster: Roster) -> bool:
    return roster.contents.interim and abs(time.time() - roster.issued) > _INTERIM_LIFE


def ca_needs_work(folder: Folder, roster: Roster) -> bool:
    with suppress(InputError):
        newest = read_file(folder.ca, x509.load_pem_x509_certificate)
        return len(roster.cas) > 1 or (certificates.is_own_ca(newest) and certificates.ca_is_due(newest, time.time()))
    return False


def renew_home(home: Path) -> None:
    command = [sys.executable, "-P", "-m", "partseal", "authority", "renew", "--home", str(home)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        ran = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment, timeout=_CHILD_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Unavailable("authority.unavailable", "`partseal authority renew` did not finish") from None
    if ran.returncode:
        raise Unavailable("authority.unavailable", f"`partseal authority renew` failed: {ran.stderr.strip()[-400:]}")


def ending_soon(folder: Folder) -> list[tuple[Path, str]]:
    """Return each of a folder's certificate files that ends within a month, or half its life, with the date."""
    found = []
    for path in (folder.cert, folder.ca):
        with suppress(InputError):
            first = read_file(path, x509.load_pem_x509_certificate)
            starts, ends = first.not_valid_before_utc.timestamp(), first.not_valid_after_utc.timestamp()
            if ends - time.time() < min(_MONTH, (ends - starts) / 2):
                found.append((path, f"{first.not_valid_after_utc:%Y-%m-%d}"))
    return found
