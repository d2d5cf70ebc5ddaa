"""Keys go into custody, stay there and leave it, by the commands that a user types."""

import io
import os
from pathlib import Path

import cbor2
import pytest

from partseal.crypto import certificates
from partseal.crypto.keyring import Secrets
from partseal.keys.authority import backup, vault
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.authority.wrapping import WrappingKey
from partseal.keys.home import Folder
from tests.support.authority import POLICY, authority_at, keyring, make_home, opens, recorded, sealed

SAMPLE = Path(__file__).parents[1] / "samples" / "v2" / "custody"


@pytest.fixture
def run(partseal):
    def succeeding(*words):
        ran = partseal(*words)
        assert ran.code == 0, ran.err
        return ran.out

    return succeeding


def places(home):
    """Return the names in custody of the wrapping key, the CA's key and intake's signing key."""
    admin = AuthorityAdmin(home)
    ca, signing = admin.authority().ca.held, keyring(home, "intake").signing.held
    return [url and url.get("object") for url in (admin.key.url, ca and ca.url, signing and signing.url)]


def assert_it_works(run, home):
    assert opens(keyring(home, "billing"), sealed(keyring(home, "intake")))
    ca = AuthorityAdmin(home).authority().ca.certificate
    assert certificates.issued_by(Folder.find(home, "intake").certificate(), ca)
    run("authority", "status", "--home", home)
    run("audit", "verify", "--home", home)


def test_a_home_begins_in_custody_and_is_restored_by_one_url(run, custodian, tmp_path, monkeypatch):
    home, wrapping, copy = tmp_path / "home", custodian.url("wrap"), tmp_path / "backup"
    (tmp_path / "policy.yaml").write_text(POLICY)
    options = ["--wrapping-key", wrapping, "--ca-key", custodian.url("ca")]
    options += [f"--signing-key={name}={custodian.url(name)}" for name in ("intake", "authority")]
    assert 'the key "wrap"' in run("init", home, "--policy", tmp_path / "policy.yaml", *options)
    assert places(home) == ["wrap", "ca", "intake"]
    run("seal", tmp_path / "policy.yaml", "--home", home, "--as", "intake", "--to", "intake", "--out", tmp_path / "s")
    run("open", tmp_path / "s", "--home", home, "--as", "intake", "--out", tmp_path / "opened")
    assert_it_works(run, home)

    (home / "credential").symlink_to(custodian.credential)
    run("authority", "backup", "--home", home, "--out", copy)
    (home / "credential").unlink()
    backup._decrypt(copy, plain := io.BytesIO(), WrappingKey(home))
    stored = plain.read() + b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert custodian.secret.encode() not in stored

    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", wrapping)
    run("authority", "restore", copy, tmp_path / "restored", "--no-roster")
    assert places(tmp_path / "restored") == ["wrap", "ca", "intake"]
    assert_it_works(run, tmp_path / "restored")


def test_a_home_moves_in_rotates_there_and_moves_out(run, custodian, tmp_path, monkeypatch):
    home = make_home(tmp_path)
    earlier, seen = sealed(keyring(home, "intake")), []
    commands = [("rotate-wrapping-key", "--to"), ("rotate-ca", "--to"), ("rotate", "--as", "intake", "--signing-key")]
    names = ["wrap-2", "ca-2", "intake-2"]
    for step, given in enumerate([map(custodian.url, names), [None] * 3, ["file"] * 3]):
        run("authority", "backup", "--home", home, "--out", tmp_path / f"{step}.backup")
        for command, place in zip(commands, given, strict=True):
            run("authority", *([*command, place] if place else command[:-1]), "--home", home)
        seen.append(places(home))
        assert_it_works(run, home)
    assert seen[0] == names and [name[:-9] for name in seen[1]] == names and seen[2] == [None] * 3
    assert opens(keyring(home, "billing"), earlier)
    assert sum("custody" in entry["detail"] for entry in recorded(home, "key-rotation")) == 4
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", str(home / "authority" / "wrapping.key"))
    for step in range(3):
        run("authority", "restore", tmp_path / f"{step}.backup", tmp_path / f"restored-{step}", "--no-roster")


def test_a_key_that_was_moved_out_of_a_file_no_longer_opens_the_vault(run, partseal, transit, tmp_path, monkeypatch):
    home = make_home(tmp_path)
    digits = (home / "authority" / "wrapping.key").read_text()
    run("authority", "rotate-wrapping-key", "--to", transit.url(), "--home", home)
    for wrong in (digits, transit.url()):
        monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", wrong)
        assert "the wrapping key does not open it" in partseal("authority", "sync", "--home", home).err


def test_a_running_authority_follows_a_move_and_revokes_through_an_outage(run, transit, tmp_path):
    home = make_home(tmp_path)
    with AuthorityAdmin(home) as running:
        running.sync()
        run("authority", "rotate-wrapping-key", "--to", transit.url(), "--home", home)
        run("authority", "rotate-ca", "--to", transit.url(), "--home", home)
        running.sync()
        with transit.frozen():
            running.revoke("billing")
    assert AuthorityAdmin(home).authority().roster.is_revoked("billing")
    assert b"data_key" in (home / vault.VAULT).read_bytes()


def test_a_principal_enrols_with_a_key_in_custody(run, partseal, custodian, tmp_path):
    home, url = make_home(tmp_path), custodian.url()
    request = tmp_path / "request"
    request.write_text(run("authority", "request", tmp_path / "clerk", "--as", "clerk", "--signing-key", url))
    run("authority", "add", "clerk", "--from-issuer", "--request", request, "--home", home)
    (key,) = Folder.alone(tmp_path / "clerk").secrets().signing
    assert key.held and keyring(home, "intake").roster.signing_keys("clerk") == [key.public]

    rotate = ("authority", "rotate", "--as", "intake", "--home", home)
    run("authority", "add", "intake", "--replace", "--signing-key", url := custodian.url(), "--home", home)
    run(*rotate, "--signing-key", url)
    assert len(keyring(home, "intake").secrets.signing) == 2
    run(*rotate)
    assert "name a new one" in partseal(*rotate, "--signing-key", url).err
    assert_it_works(run, home)


def test_a_host_joins_a_service_whose_keys_are_in_custody(run, softhsm, transit, tmp_path):
    home, host = tmp_path / "home", tmp_path / "host"
    (tmp_path / "policy.yaml").write_text(POLICY)
    options = ["--wrapping-key", transit.url(), "--ca-key", softhsm.url(), "--authority-only"]
    run("init", home, "--policy", tmp_path / "policy.yaml", *options)
    with authority_at(home) as service:
        invitation = run("authority", "invite", "intake", "--authority", service, "--home", home).strip()
        run("join", invitation, "--home", host, "--no-start", "--signing-key", softhsm.url("joined"))
        assert keyring(host, "intake").signing.held.url.get("object") == "joined"
        run("authority", "rotate", "--as", "intake", "--home", host, "--signing-key", transit.url("moved"))
    intake = keyring(host, "intake")
    assert intake.signing.held.url.get("object") == "moved" and opens(intake, sealed(intake, "role:intake"))


def test_a_signing_key_that_moves_in_leaves_no_seed_behind(run, transit, tmp_path):
    home = make_home(tmp_path)
    seed = keyring(home, "intake").signing.seed
    run("authority", "rotate", "--as", "intake", "--signing-key", transit.url(), "--home", home)
    assert seed not in Folder.find(home, "intake").secrets_file.read_bytes()


def test_a_url_that_another_user_could_write_is_not_followed(run, partseal, transit, tmp_path, monkeypatch):
    home, url = make_home(tmp_path), transit.url()
    folder, rotate = Folder.find(home, "intake"), ("authority", "rotate", "--as", "intake", "--home", home)
    run(*rotate, "--signing-key", url)
    stored = cbor2.loads(folder.secrets_file.read_bytes())
    stored[2]["signing"][-1]["url"] = url.replace(str(transit.credential), str(home / vault.VAULT))
    folder.secrets_file.write_bytes(cbor2.dumps(stored))
    if os.geteuid() == 0:
        os.chown(folder.path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert "belongs to another user" in partseal(*rotate).err
    assert backup._credential_files(AuthorityAdmin(home)) == set()


def test_a_custodian_that_refuses_changes_nothing(run, partseal, transit, tmp_path, monkeypatch):
    home, url = make_home(tmp_path), transit.url().replace(f"token-source={transit.credential}&", "")
    monkeypatch.setenv("PARTSEAL_TRANSIT_TOKEN", "mistyped-secret")
    files = [home / vault.VAULT, home / "authority" / "wrapping.key", Folder.find(home, "intake").secrets_file]
    before = [path.read_bytes() for path in files]
    for command in [
        ("init", tmp_path / "new", "--wrapping-key", url),
        ("init", tmp_path / "new", "--ca-key", url),
        ("init", tmp_path / "new", "--signing-key", f"intake={url}"),
        ("authority", "rotate-wrapping-key", "--to", url, "--home", home),
        ("authority", "rotate-ca", "--to", url, "--home", home),
        ("authority", "rotate", "--as", "intake", "--signing-key", url, "--home", home),
        ("authority", "rotate", "--as", "authority", "--signing-key", url, "--home", home),
    ]:
        ran = partseal(*command)
        assert ran.code and "the token is wrong" in ran.err and "mistyped" not in ran.err
        assert before == [path.read_bytes() for path in files] and not (tmp_path / "new").exists()


def test_the_stored_formats_still_open(run, softhsm, tmp_path, monkeypatch):
    softhsm.run("""
        key = {A.CLASS: ObjectClass.SECRET_KEY, A.KEY_TYPE: KeyType.AES, A.VALUE: bytes(range(32))}
        session.create_object(key | {A.LABEL: "sample", A.TOKEN: True, A.ENCRYPT: True, A.DECRYPT: True})
    """)
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", softhsm.url("sample"))
    run("authority", "restore", SAMPLE / "backup", tmp_path / "restored", "--no-roster")
    authority = vault.load(SAMPLE, WrappingKey(None))
    assert authority.ca.held.url.get("object") == "ca"
    assert authority.ca.key.public_key() == authority.ca.certificate.public_key()
    secrets = Secrets.from_bytes((SAMPLE / "secrets.cbor").read_bytes())
    assert secrets.signing_key(authority.roster).held.url.get("object") == "intake"
