"""Where each principal stands, read from the roster and the folders. It needs no wrapping key."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.home import ROSTER, Folder, is_home, policies_in_force
from partseal.keys.keyfiles import read_file
from partseal.keys.renewal import certificate_due
from partseal.model.errors import InputError, PartsealError
from partseal.policy.in_force import PolicyFiles


class Standing(NamedTuple):
    name: str
    state: Literal["enrolled", "keys elsewhere", "revoked"]
    certificate: str | None = None  # its serial, in hex
    certificate_ends: str | None = None
    problems: tuple[str, ...] = ()


def standing(home: Path) -> tuple[Roster, list[Standing]]:
    """Report on every principal of a HOME, or on the one whose folder this is."""
    if is_home(home):
        roster = read_file(home / ROSTER, Roster)
        return roster, [_of(Folder.within(home, name), roster) for name in sorted(roster.members)]
    folder = Folder.alone(home)
    roster = folder.roster()
    return roster, [_of(folder, roster)]


def waiting_changes(home: Path) -> list[str]:
    """Return what the policy files weaken of the versions in force. A broken file is refused, and does not wait."""
    found = []
    for record in policies_in_force(home):
        with suppress(InputError):
            found += record.waiting(PolicyFiles.read(record.source))
    return found


def _of(folder: Folder, roster: Roster) -> Standing:
    if roster.is_revoked(folder.name):
        return Standing(folder.name, "revoked")
    if not folder.secrets_file.exists():
        return Standing(folder.name, "keys elsewhere")
    try:
        if not folder.holds_current_key(roster):
            return Standing(folder.name, "keys elsewhere")
        folder.keyring_under(roster)
        certificate = folder.certificate()
    except PartsealError as error:
        return Standing(folder.name, "enrolled", problems=(str(error),))
    problems = []
    if due := certificate_due(folder, roster):
        problems.append(f"the certificate needs renewing: {due}")
    if folder.name == AUTHORITY and roster.contents.interim:
        problems.append("the next epoch has not begun")
    if folder.name != AUTHORITY and not folder.has_current_grant(roster):
        problems.append("its attribute keys are out of date")
    ends = certificate.not_valid_after_utc.isoformat()
    return Standing(folder.name, "enrolled", f"{certificate.serial_number:x}", ends, tuple(problems))
