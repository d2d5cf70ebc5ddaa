import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from partseal.crypto import certificates
from partseal.crypto.roster import Roster
from partseal.keys.authority import operations, publishing, vault, wrapping
from partseal.keys.home import Folder
from partseal.model.errors import Denied, Unavailable
from tests.support.authority import edit_policy, keyring, make_home, moved_out, opens, recorded, sealed, tls_files_agree

CLERK = ("modalities:", "  clerk: {role: billing}\nmodalities:")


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


def test_a_new_principal_opens_earlier_epochs(authority, home):
    earlier = sealed(keyring(home, "intake"))
    authority("revoke", "auditor")
    assert "no 'clerk' under `principals`" in authority("add", "clerk", code=2)
    edit_policy(home, *CLERK)
    assert json.loads(authority("sync", "--json"))["unenrolled"] == ["clerk"]
    authority("add", "Clerk")
    assert opens(keyring(home, "clerk"), earlier)
    assert opens(keyring(home, "intake"), sealed(keyring(home, "clerk"), "id:intake"))
    assert "already has keys" in authority("add", "clerk", code=2)
    assert "clerk" in (home / "principals" / "intake" / "policy.yaml").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("billing: {org: mercy, role: billing", "billing: {org: mercy, role: clerk"),
        ("  billing: {org: mercy, role: billing, clearance: high}\n", ""),
        ("  thumbnailer: {may", "  billing: {may"),
    ],
    ids=["changed", "removed", "made a transformer"],
)
def test_what_the_policy_takes_away_opens_nothing_later(authority, home, old, new):
    kept = keyring(home, "billing")
    edit_policy(home, old, new)
    authority("sync")
    sender = keyring(home, "intake")
    later = sealed(sender)
    assert opens(keyring(home, "auditor"), later)
    assert not opens(kept.with_roster(sender.roster), later) and not opens(keyring(home, "billing"), later)
    assert "role:billing" in recorded(home, "attribute-change")[0]["detail"]["lost"]
    assert json.loads(authority("sync", "--json"))["changes"] == []


def test_revocation_is_recorded_and_works_with_a_broken_policy(authority, home):
    assert 'did you mean "billing"' in authority("revoke", "biling", code=2)
    (home / "policy.yaml").write_text("{")
    assert "\x1b" not in authority("revoke", "billing", "--reason", "left \x1b[2J")
    assert keyring(home, "intake").roster.is_revoked("billing")
    assert not opens(keyring(home, "billing"), sealed(keyring(home, "intake")))
    assert json.loads(authority("revoke", "billing", "--json"))["changes"] == []
    assert [entry["recipient"] for entry in recorded(home, "revocation")] == ["billing"]


def test_only_replacing_its_keys_brings_a_revoked_principal_back(authority, home):
    folder = Folder.find(home, "billing")
    addressed, serial = sealed(keyring(home, "intake"), None, to="billing"), folder.certificate().serial_number
    authority("revoke", "billing")
    authority("sync")
    assert "is revoked" in authority("add", "billing", code=2)
    authority("rotate", "--as", "billing", code=1)
    authority("add", "billing", "--replace")
    keys = folder.keyring()
    assert opens(keys, addressed) and opens(keys, sealed(keyring(home, "intake"))) and tls_files_agree(folder)
    assert keys.roster.is_revoked_certificate(serial)
    assert not keys.roster.is_revoked_certificate(folder.certificate().serial_number)


def test_a_principal_that_only_an_issuer_knows_can_be_revoked(authority, home):
    authority("revoke", "visitor", "--from-issuer")
    assert keyring(home, "intake").roster.is_revoked("visitor")
    assert "revoked" in authority("status")
    authority("revoke", "authority", code=2)
    authority("add", "authority", "--from-issuer", "--replace", code=2)


@pytest.mark.parametrize("spelling", ["file", "hex", "openssl"])
def test_revoking_one_certificate_replaces_it_and_its_key(authority, home, spelling):
    folder = Folder.find(home, "billing")
    old = folder.certificate()
    given = {"file": folder.cert, "hex": f"{old.serial_number:x}", "openssl": f"serial={old.serial_number:X}"}
    authority("revoke", "--certificate", given[spelling])
    roster, new = folder.keyring().roster, folder.certificate()
    assert roster.is_revoked_certificate(old.serial_number) and not roster.is_revoked_certificate(new.serial_number)
    assert new.public_key() != old.public_key() and tls_files_agree(folder)
    assert roster.epoch == 1 and not roster.is_revoked("billing")


def test_rotation_loses_nothing_that_was_sealed_or_logged(partseal, authority, home):
    before = keyring(home, "intake")
    parts = [sealed(before), sealed(before, None, to="billing")]
    for name in ("authority", "intake", "billing", "authority"):
        authority("rotate", "--as", name)
    after = keyring(home, "intake")
    assert after.roster.authority != before.roster.authority and after.signing.public != before.signing.public
    assert all(opens(keyring(home, "billing"), part) for part in [*parts, sealed(after)])
    assert partseal("audit", "verify", "--home", home).code == 0
    authority("status")


def test_a_principal_is_enrolled_from_public_keys_alone(partseal, authority, home, tmp_path):
    own, request = tmp_path / "own", tmp_path / "clerk.request"
    edit_policy(home, *CLERK)
    request.write_bytes(
        partseal("authority", "request", own, "--as", "clerk").out.replace("\n", "\r\n").encode("utf-16")
    )
    assert own.stat().st_mode & 0o777 == 0o700
    assert partseal("authority", "request", own, "--as", "clerk").code == 2
    assert "not for 'billing'" in authority("add", "billing", "--request", request, "--replace", code=2)
    authority("add", "clerk", "--request", request)
    delivered = home / "principals" / "clerk"
    assert sorted(path.name for path in delivered.iterdir()) == [
        *("ca.pem", "cert.pem", "grant.cbor", "policy.yaml", "roster.cbor")
    ]
    shutil.copytree(delivered, own, dirs_exist_ok=True)
    folder = Folder.find(own, "clerk")
    assert tls_files_agree(folder) and opens(folder.keyring(), sealed(keyring(home, "intake"), to="clerk"))

    request.write_text(partseal("authority", "request", own, "--as", "clerk", "--replace").out)
    assert "already has keys" in authority("add", "clerk", "--request", request, code=2)
    authority("add", "clerk", "--request", request, "--replace")
    shutil.copytree(delivered, own, dirs_exist_ok=True)
    assert opens(folder.keyring(), sealed(keyring(home, "intake"), to="clerk")) and tls_files_agree(folder)


def test_sync_renews_certificates_that_are_due_or_name_other_hosts(authority, home, monkeypatch):
    billing, intake = Folder.find(home, "billing"), Folder.find(home, "intake")
    first = intake.certificate()
    (home / "authority" / "settings.yaml").write_text("hosts: {Billing: [Billing.Example.org, 10.0.0.7]}")
    authority("sync")
    assert certificates.hosts_of(billing.certificate()) == {"billing.example.org", "10.0.0.7"}
    assert intake.certificate() == first
    then = time.time() + 61 * 86400
    monkeypatch.setattr(time, "time", lambda: then)
    assert "needs renewing" in authority("status", code=1)
    authority("sync")
    assert intake.certificate().not_valid_after_utc > first.not_valid_after_utc
    authority("status")


def test_another_cas_certificate_is_left_alone(authority, home):
    folder, key = Folder.find(home, "billing"), certificates.new_key()
    other = certificates.CertificateAuthority.create("mesh", time.time())
    certificate = other.issue("billing", key.public_key(), now=time.time() - 100, life=101)
    folder.cert.write_bytes(certificates.certificate_pem(certificate))
    authority("sync")
    authority("rotate", "--as", "billing")
    assert folder.certificate() == certificate


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("stalenes: 1h", "settings.yaml:1:1"),
        ("hosts: {billing: 'https://a'}", "not a host name"),
        ("hosts: {biling: a}", "no principal 'biling'"),
        ("version: 2", "version"),
    ],
)
def test_bad_settings_are_named(authority, home, settings, cause):
    (home / "authority" / "settings.yaml").write_text(settings)
    assert cause in authority("sync", code=2)


def test_nothing_changes_unrecorded(authority, home, monkeypatch):
    def unrecorded(*_):
        raise Unavailable("audit.unavailable")

    before = (home / vault.VAULT).read_bytes()
    monkeypatch.setattr(operations.AuditLog, "record_now", unrecorded)
    authority("rotate", "--as", "authority", code=1)
    assert (home / vault.VAULT).read_bytes() == before


def test_one_broken_folder_holds_up_no_revocation_and_sync_finishes_the_job(authority, home):
    grant = home / "principals" / "auditor" / "grant.cbor"
    grant.unlink()
    grant.mkdir()
    assert "partseal authority sync" in authority("revoke", "billing", code=2)
    assert keyring(home, "physician").roster.is_revoked("billing")
    grant.rmdir()
    authority("status", code=1)
    authority("sync")
    assert opens(keyring(home, "auditor"), sealed(keyring(home, "intake")))


@pytest.mark.parametrize(("head_start", "revoked_first"), [(0, True), (3600, False)])
def test_keys_go_out_first_unless_that_would_hold_up_a_revocation(
    authority, home, monkeypatch, head_start, revoked_first
):
    def watched(path, data, write=publishing.write_file, **options):
        roster = Roster((home / "roster.cbor").read_bytes())
        seen.add((roster.is_revoked("billing"), roster.epoch))
        write(path, data, **options)

    seen = set()
    monkeypatch.setattr(publishing, "_HEAD_START", head_start)
    monkeypatch.setattr(publishing, "write_file", watched)
    authority("revoke", "billing")
    assert seen == {(revoked_first, 1)}, "no sender may use the new epoch while a reader lacks its keys"
    assert keyring(home, "intake").roster.epoch == 2


def test_changes_made_at_once_are_all_kept(home):
    def revoke(name):
        with operations.AuthorityAdmin(home) as opened:
            opened.revoke(name)

    names = ["billing", "auditor", "physician", "thumbnailer"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(revoke, names))
    assert all(map(keyring(home, "intake").roster.is_revoked, names))


class TestBackup:
    @pytest.fixture
    def restore(self, partseal, authority, home, tmp_path, monkeypatch):
        """Back HOME up now, and return a way to restore that backup."""
        key = shutil.move(home / wrapping.DEFAULT_KEY, tmp_path / "wrapping.key")
        monkeypatch.setenv(wrapping.VARIABLE, str(key))
        authority("backup", "--out", tmp_path / "backup")
        return lambda *options: partseal("authority", "restore", tmp_path / "backup", tmp_path / "restored", *options)

    def test_all_that_was_sealed_and_logged_comes_back(self, partseal, restore, home, tmp_path):
        sender = keyring(home, "intake")
        parts = [sealed(sender), sealed(sender, None, to="billing")]
        stored = (tmp_path / "backup").read_bytes()
        assert b"PRIVATE KEY" not in stored and sender.signing.seed not in stored
        shutil.rmtree(home)
        assert "--roster" in restore().err
        assert restore("--no-roster").code == 0
        restored = tmp_path / "restored"
        assert all(opens(keyring(restored, "billing"), part) for part in parts)
        assert (restored / "principals" / "billing" / "key.pem").stat().st_mode & 0o777 == 0o600
        assert len(recorded(restored, "enrolment")) == 5 and partseal("audit", "verify", "--home", restored).code == 0
        assert restore("--no-roster").code == 2

    def test_later_revocations_are_carried_over(self, restore, authority, home, tmp_path):
        authority("revoke", "billing")
        later = sealed(keyring(home, "intake"))
        assert restore("--roster", home / "principals" / "intake" / "roster.seen.cbor").code == 0
        reader = keyring(tmp_path / "restored", "auditor")
        assert reader.roster.is_revoked("billing") and opens(reader, later) and reader.roster.epoch > later.epoch
        assert keyring(home, "intake").roster.updated(reader.roster.to_bytes()).version == reader.roster.version

    def test_without_a_roster_no_key_from_the_lost_time_opens_what_comes_next(self, restore, authority, home, tmp_path):
        authority("revoke", "auditor")
        node = moved_out(home, "billing")
        held = node.keyring()
        assert restore("--no-roster").code == 0
        sender = keyring(tmp_path / "restored", "intake")
        assert not opens(held.with_roster(sender.roster), sealed(sender))
        with pytest.raises(Denied, match=r"roster\.rolled-back"):
            held.roster.updated(sender.roster.to_bytes())

    def test_the_backups_policy_does_not_give_back_what_was_taken_away(self, restore, authority, home, tmp_path):
        edit_policy(home, "billing: {org: mercy, role: billing", "billing: {org: mercy, role: clerk")
        authority("sync")
        assert "--policy" in restore("--roster", home / "roster.cbor").err
        assert restore("--roster", home / "roster.cbor", "--policy", home / "policy.yaml").code == 0
        assert not opens(keyring(tmp_path / "restored", "billing"), sealed(keyring(tmp_path / "restored", "intake")))

    def test_a_backup_from_before_a_rotation_says_so(self, restore, authority, home):
        authority("rotate", "--as", "authority")
        assert "rotated after this backup" in restore("--roster", home / "roster.cbor").err

    def test_a_damaged_backup_makes_nothing(self, restore, tmp_path):
        data = (tmp_path / "backup").read_bytes()
        before = sorted(tmp_path.iterdir())
        for damaged, cause in [
            (data[:-1], "damaged or cut short"),
            (data[:18], "damaged or cut short"),
            (data[:999] + bytes([data[999] ^ 1]) + data[1000:], "damaged or cut short"),
            (data.replace(b"backup 1", b"backup 3", 1), "only versions 1 and 2"),
            (b"", "not a partseal backup"),
        ]:
            (tmp_path / "backup").write_bytes(damaged)
            ran = restore("--no-roster")
            assert ran.code == 2 and cause in ran.err and sorted(tmp_path.iterdir()) == before

    def test_a_backup_overwrites_nothing(self, restore, authority, home, tmp_path):
        assert "already exists" in authority("backup", "--out", tmp_path / "backup", code=2)
        assert "outside" in authority("backup", "--out", home / "backup", code=2)

    def test_another_users_link_is_not_followed(self, restore, authority, home, tmp_path, monkeypatch):
        link = home / "principals" / "billing" / "notes"
        link.symlink_to(home / "principals" / "intake" / "secrets.cbor")
        if os.geteuid() == 0:
            os.lchown(link, 4321, 4321)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: link.lstat().st_uid + 1)
        assert "belongs to another user" in authority("backup", "--out", tmp_path / "second", code=2)
        assert not (tmp_path / "second").exists()
