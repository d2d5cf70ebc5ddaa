"""What the first release stored must open in every later one."""

import shutil
from pathlib import Path

import cbor2
import pytest

from partseal.crypto.envelope import Envelope
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from tests.support.authority import edit_policy, keyring, opens

SAMPLE = Path(__file__).parents[2] / "samples" / "v1" / "keys"
FIRST, SECOND = (Envelope.from_bytes((SAMPLE / f"{era}-era.sealed").read_bytes()) for era in ("first", "second"))


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(SAMPLE / "home", tmp_path / "home")


def test_the_folders_open_what_they_did(home):
    billing = keyring(home, "billing")
    roster = billing.roster
    assert (roster.fingerprint, roster.epoch) == ("24521d01b40765ace0dae6c73b8eaabb", 3)
    assert roster.is_revoked("leaver") and roster.is_revoked_certificate(0x1234)
    assert roster.is_revoked_certificate(Folder.find(home, "leaver").certificate().serial_number)
    assert opens(billing, FIRST) and opens(billing, SECOND) and not opens(keyring(home, "leaver"), SECOND)


def test_the_vault_still_enrols_and_issues(partseal, home):
    edit_policy(home, "modalities:", "  clerk: {role: billing}\n  temp: {role: billing}\nmodalities:")
    assert partseal("authority", "add", "clerk", "--request", SAMPLE / "clerk.request", "--home", home).code == 0
    assert partseal("authority", "add", "temp", "--home", home).code == 0
    assert opens(keyring(home, "temp"), SECOND)


def test_the_backup_is_restored(partseal, tmp_path, monkeypatch):
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", str(SAMPLE / "home" / "authority" / "wrapping.key"))
    assert partseal("authority", "restore", SAMPLE / "backup", tmp_path / "restored", "--no-roster").code == 0
    assert opens(keyring(tmp_path / "restored", "billing"), FIRST)


@pytest.mark.parametrize(
    "name", ["authority/vault.cbor", *(f"principals/billing/{each}.cbor" for each in ("secrets", "grant", "roster"))]
)
def test_a_later_format_is_refused_by_name(home, name):
    kind, _, fields = cbor2.loads((home / name).read_bytes())
    (home / name).write_bytes(cbor2.dumps([kind, 3, fields]))
    with pytest.raises(InputError, match=f"{name}: .* format version 3"):
        keyring(home, "billing") if name.startswith("principals") else AuthorityAdmin(home).authority()
