"""Replacing the CA and the wrapping key."""

import os
import shutil
import ssl
import time
from contextlib import suppress
from pathlib import Path

import pytest
from cryptography import x509

from partseal.crypto import certificates
from partseal.crypto.authority import CA_OVERLAP
from partseal.crypto.envelope import Envelope
from partseal.identity import tls
from partseal.keys.authority import vault
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.authority.wrapping import DEFAULT_KEY, VARIABLE
from partseal.keys.home import Folder
from tests.support.authority import keyring, make_home, moved_out, opens, recorded, sealed, tls_files_agree

SAMPLES = Path(__file__).parents[2] / "samples"
FIRST = Envelope.from_bytes((SAMPLES / "v1" / "keys" / "first-era.sealed").read_bytes())


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


@pytest.fixture
def authority(partseal, home):
    def run(*arguments, code=0):
        ran = partseal("authority", *arguments, "--home", home)
        assert ran.code == code, ran.err
        return ran.err if code == 2 else ran.out

    return run


@pytest.fixture
def later(monkeypatch):
    now = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: now() + seconds)


def copy_of(home, name):
    return Folder.find(shutil.copytree(home / "principals" / name, home.parent / f"{name}-copy"), name)


def cas_in(path):
    return x509.load_pem_x509_certificates(path.read_bytes())


def shake_hands(one, other):
    """Say whether two folders accept each other in TLS, with OpenSSL's strict checks."""
    ends, forth, back = [], ssl.MemoryBIO(), ssl.MemoryBIO()
    for folder, side, pipes in (
        (one, ssl.PROTOCOL_TLS_CLIENT, (back, forth)),
        (other, ssl.PROTOCOL_TLS_SERVER, (forth, back)),
    ):
        context = tls.context_of(side, tls.Files(folder.cert, folder.key, folder.ca))
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        ends.append(context.wrap_bio(*pipes, server_side=side == ssl.PROTOCOL_TLS_SERVER))
    try:
        for end in ends * 2:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return all(end.getpeercert() for end in ends)


class Crash(BaseException):
    pass


def crashing_at(step, monkeypatch):
    """Let that many files be put in place, and then no more, as if the process had died."""
    steps = iter(range(step))

    def dying(real):
        def call(*arguments, **options):
            if next(steps, None) is None:
                raise Crash
            return real(*arguments, **options)

        return call

    for name in ("link", "replace"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))


def test_old_and_new_files_accept_each_other_through_several_rotations(authority, home):
    old, new = copy_of(home, "intake"), Folder.find(home, "billing")
    for _ in range(3):
        authority("rotate-ca")
        assert not certificates.issued_by(new.certificate(), cas_in(old.ca)[0])
        assert shake_hands(old, new) and shake_hands(new, old)
    assert cas_in(home / "ca.pem") == cas_in(new.ca) and len(recorded(home, "key-rotation")) == 3
    authority("status")


def test_the_old_ca_goes_a_week_after_the_last_principal_has_renewed(authority, home, later):
    old, away = copy_of(home, "intake"), moved_out(home, "auditor")
    assert "auditor" in authority("rotate-ca")
    later(2 * CA_OVERLAP)
    authority("sync")
    assert len(cas_in(home / "ca.pem")) == 2
    shutil.move(away.path, home / "principals" / "auditor")
    authority("sync")
    authority("sync")
    assert len(cas_in(home / "ca.pem")) == 2
    later(3 * CA_OVERLAP + 600)
    authority("sync")
    assert len(cas_in(home / "ca.pem")) == 1 and not shake_hands(old, Folder.find(home, "billing"))
    assert "ca" in recorded(home, "revocation")[0]["detail"]


def test_finishing_drops_the_old_ca_at_once_and_keeps_the_operators_own(authority, home):
    away, folder = moved_out(home, "auditor"), Folder.find(home, "billing")
    mesh = certificates.CertificateAuthority.create("mesh", time.time()).certificate
    folder.ca.write_bytes(folder.ca.read_bytes() + certificates.certificate_pem(mesh))
    (home / "principals" / "physician" / "ca.pem").write_bytes(certificates.certificate_pem(mesh))
    authority("rotate-ca")
    authority("rotate-ca", "--finish")
    assert cas_in(folder.ca) == [*cas_in(home / "ca.pem"), mesh]
    assert cas_in(home / "principals" / "physician" / "ca.pem") == [mesh]
    assert shake_hands(Folder.find(home, "intake"), folder) and not shake_hands(away, folder)


def test_a_ca_is_replaced_before_it_ends_and_a_corrected_clock_is_survived(authority, home, later):
    old = copy_of(home, "intake")
    later(certificates.CA_LIFE - 300 * 86400)
    authority("renew")
    assert len(cas_in(home / "ca.pem")) == 2
    later(0)
    assert "in the future" in authority("status", code=1)
    authority("renew")
    assert shake_hands(old, Folder.find(home, "billing"))


@pytest.mark.parametrize(
    ("command", "step"),
    [*(("rotate_ca", n) for n in (1, 2, 5, 20, 34, 44, 50)), *(("rotate_wrapping_key", n) for n in range(4))],
)
def test_a_crash_in_a_rotation_loses_nothing(partseal, authority, home, monkeypatch, command, step):
    old, part = copy_of(home, "intake"), sealed(keyring(home, "intake"))
    with AuthorityAdmin(home) as admin, monkeypatch.context() as patched, pytest.raises(Crash):
        crashing_at(step, patched)
        getattr(admin, command)()
    folder = Folder.find(home, "billing")
    assert opens(folder.keyring(), part) and tls_files_agree(folder) and shake_hands(old, folder)
    authority("sync")
    authority("status")
    with AuthorityAdmin(home) as admin:
        assert certificates.issued_by(folder.certificate(), admin.authority().ca.certificate)
    assert partseal("audit", "verify", "--home", home).code == 0


@pytest.mark.parametrize("place", ["beside the vault", "elsewhere", "behind a link"])
def test_only_the_new_wrapping_key_opens_the_vault_and_it_opens_every_backup(
    partseal, authority, home, tmp_path, monkeypatch, place
):
    file = home / DEFAULT_KEY
    if place != "beside the vault":
        file = Path(shutil.move(file, tmp_path / "key"))
        file.chmod(0o640)
        (tmp_path / "link").symlink_to(file)
        monkeypatch.setenv(VARIABLE, str(file if place == "elsewhere" else tmp_path / "link"))
    old, mode, part = file.read_text(), file.stat().st_mode, sealed(keyring(home, "intake"))
    with AuthorityAdmin(home) as service:
        service.authority()
        for number in range(2):
            authority("backup", "--out", tmp_path / f"backup-{number}")
            said = authority("rotate-wrapping-key")
            assert not any(key in said for key in file.read_text().split())
        service.revoke("auditor")
    assert len(recorded(home, "key-rotation")) == 2 and file.stat().st_mode == mode
    monkeypatch.setenv(VARIABLE, str(file))
    for number in range(2):
        restored = tmp_path / f"restored-{number}"
        assert partseal("authority", "restore", tmp_path / f"backup-{number}", restored, "--no-roster").code == 0
        assert opens(keyring(restored, "billing"), part)
    monkeypatch.setenv(VARIABLE, old)
    for each in (home, tmp_path / "restored-0"):
        assert "does not open it" in partseal("authority", "sync", "--home", each).err


def test_a_key_in_the_environment_is_rotated_to_the_one_that_is_put_before_it(authority, home, monkeypatch):
    old, new = (home / DEFAULT_KEY).read_text(), os.urandom(32).hex()
    monkeypatch.setenv(VARIABLE, old)
    assert "put a new key" in authority("rotate-wrapping-key", code=2) and not recorded(home, "key-rotation")
    monkeypatch.setenv(VARIABLE, f"{new} {old}")
    authority("revoke", "auditor")
    monkeypatch.setenv(VARIABLE, old)
    authority("sync")
    monkeypatch.setenv(VARIABLE, f"{new} {old}")
    authority("rotate-wrapping-key")
    monkeypatch.setenv(VARIABLE, new)
    authority("sync")


def test_a_late_reader_of_the_old_vault_does_not_bring_the_old_key_back(home, tmp_path, monkeypatch):
    before = shutil.copytree(home, tmp_path / "before")
    with AuthorityAdmin(home) as admin:
        admin.rotate_wrapping_key()
        vault.save(home, admin.key, vault.load(before, admin.key))
    monkeypatch.setenv(VARIABLE, (home / DEFAULT_KEY).read_text().split()[0])
    assert vault.load(home, vault.wrapping_key(home)).roster.epoch == 1


def test_a_backup_from_before_a_new_ca_is_restored_with_a_later_roster(
    partseal, authority, home, tmp_path, monkeypatch
):
    authority("backup", "--out", tmp_path / "backup")
    authority("rotate-ca")
    monkeypatch.setenv(VARIABLE, str(home / DEFAULT_KEY))
    restored = tmp_path / "restored"
    assert partseal("authority", "restore", tmp_path / "backup", restored, "--roster", home / "roster.cbor").code == 0
    assert shake_hands(Folder.find(home, "intake"), Folder.find(restored, "billing"))


def test_the_first_releases_home_and_backup_survive_both_rotations(partseal, tmp_path, monkeypatch):
    home = shutil.copytree(SAMPLES / "v1" / "keys" / "home", tmp_path / "old")
    for command in ("rotate-ca", "rotate-wrapping-key"):
        assert partseal("authority", command, "--home", home).code == 0
    monkeypatch.setenv(VARIABLE, str(home / DEFAULT_KEY))
    backup = SAMPLES / "v1" / "keys" / "backup"
    assert partseal("authority", "restore", backup, tmp_path / "restored", "--no-roster").code == 0
    assert all(opens(keyring(each, "billing"), FIRST) for each in (home, tmp_path / "restored"))


def test_the_sample_of_a_rotated_vault_opens():
    sample = SAMPLES / "v2" / "rotated"
    stored = vault.load(sample, vault.wrapping_key(sample))
    assert len(stored.roster.cas) == 2 and stored.awaited() == ["auditor"] and stored.interim.contents.interim
    assert certificates.issued_by(stored.ca.links[0], stored.earlier_cas[0])
