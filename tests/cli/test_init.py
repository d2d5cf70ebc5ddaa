import json
import os
import shutil

import pytest

from partseal.keys.authority import operations, publishing
from partseal.keys.home import Folder, logs
from partseal.model.errors import InputError
from partseal.policy.language import load_policy
from tests.support.authority import POLICY, keyring, make_home, opens, recorded, sealed

PUBLIC = {"ca.pem", "cert.pem", "policy.yaml", "roster.cbor", "settings.yaml", ".vault.lock"}


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "source.yaml").write_text(POLICY)
    return tmp_path / "source.yaml"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_with_no_setting_every_principal_gets_exactly_its_attributes(partseal, tmp_path):
    home = tmp_path / "new" / "home"
    ran = partseal("init", home, "--json")
    policy = load_policy(home / "policy.yaml")
    assert ran.code == 0 and json.loads(ran.out)["principals"] == sorted(policy.principals)
    for name, principal in policy.principals.items():
        keys = keyring(home, name)
        held = [key.attributes for key in keys.attribute_keys(keys.roster.authority, 1)]
        assert held == ([] if name in policy.transformers else [principal.attributes | {"epoch 1"}])
    assert {entry["recipient"] for entry in recorded(home, "key-issue")} == {*policy.principals} - {
        *policy.transformers
    }
    assert [place.node for place in logs(home)] == sorted([*policy.principals, "authority"])


def test_secrets_are_private_whatever_the_umask(partseal, tmp_path, policy):
    before = os.umask(0)
    try:
        assert partseal("init", tmp_path / "home", "--policy", policy).code == 0
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in (tmp_path / "home").rglob("*")}
    assert {mode for path, mode in modes.items() if path.is_file() and path.name not in PUBLIC} == {0o600}
    assert {modes[path.parent] for path in modes if path.name == "key.pem"} == {0o700}
    assert not [path for path, mode in modes.items() if mode & 0o022]


def test_it_never_overwrites(partseal, tmp_path, policy):
    home = make_home(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    before = contents(tmp_path)
    for place in (home, policy, tmp_path, tmp_path / "dangling", policy / "below"):
        ran = partseal("init", place, "--policy", policy)
        assert ran.code == 2 and str(place) in ran.err
    assert contents(tmp_path) == before


def test_it_fills_an_empty_working_directory(partseal, tmp_path, policy, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert partseal("init", ".", "--policy", policy).code == 0
    assert sorted(os.listdir()) == ["authority", "ca.pem", "policy.yaml", "principals", "roster.cbor"]


@pytest.mark.parametrize("place", ["empty", "a/b/home"])
def test_a_failure_half_way_leaves_nothing(partseal, tmp_path, policy, monkeypatch, place):
    def filling_up(path, data, write=publishing.write_file, **options):
        if path.name == "grant.cbor":
            raise OSError(28, "No space left on device")
        write(path, data, **options)

    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(publishing, "write_file", filling_up)
    ran = partseal("init", tmp_path / place, "--policy", policy)
    assert ran.code == 2 and "No space left" in ran.err and "sync" not in ran.err
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "empty", policy]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("readers:", "raeders:", "source.yaml:11:"), ("intake: {", "Authority: {", "source.yaml:3:")],
)
def test_a_bad_policy_is_named_and_nothing_is_made(partseal, tmp_path, policy, old, new, cause):
    policy.write_text(POLICY.replace(old, new, 1))
    ran = partseal("init", tmp_path / "home", "--policy", policy)
    assert ran.code == 2 and cause in ran.err and os.listdir(tmp_path) == ["source.yaml"]


def test_names_in_any_script_work(tmp_path):
    names = ["Ärztin", "放射線科医", "dr who", "100%", "語" * 80]
    listed = "".join(f'  "{name}": {{role: billing}}\n' for name in names)
    home = make_home(tmp_path, POLICY.replace("principals:\n", "principals:\n" + listed))
    part = sealed(keyring(home, "intake"))
    assert all(opens(keyring(home, name.upper()), part) for name in names)


def test_a_folder_runs_alone_and_holds_no_secret_of_another(tmp_path):
    home = make_home(tmp_path)
    part, others = sealed(keyring(home, "intake")), [place for place in logs(home) if place.node != "billing"]
    alone = shutil.copytree(home / "principals" / "billing", tmp_path / "alone")
    shutil.rmtree(home)
    folder = Folder.find(alone, "billing")
    assert opens(folder.keyring(), part) and "billing" in load_policy(folder.policy).principals
    assert [place.node for place in logs(alone)] == ["billing"]
    everything = b"".join(contents(alone).values())
    assert not [place for place in others if place.signing_seed in everything or place.digest_key in everything]


def test_finding_a_folder_says_what_is_there(tmp_path):
    home = make_home(tmp_path)
    for place, name, cause in [
        (home, "biling", "there are: auditor, billing, intake"),
        (home, "../authority", "no principal here"),
        (home, "Authority", "kept for the key authority"),
        (home / "principals" / "intake", "billing", "the folder of 'intake'"),
        (tmp_path / "absent", "billing", "partseal init"),
    ]:
        with pytest.raises(InputError, match=cause):
            Folder.find(place, name)


def test_the_wrapping_key_can_be_kept_elsewhere(partseal, tmp_path, policy, monkeypatch):
    home, key = tmp_path / "home", "0123456789abcdef" * 4
    (tmp_path / "key").write_bytes(f"{key}\r\n".encode("utf-16"))
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", str(tmp_path / "key"))
    assert json.loads(partseal("init", home, "--policy", policy, "--json").out)["wrapping_key"] is None
    with operations.AuthorityAdmin(home) as opened:
        authority = opened.authority()
    stored = b"".join(contents(home).values())
    secrets = [authority.masters[0].to_bytes()[-32:], authority.roster_key.seed, key.encode(), bytes.fromhex(key)]
    assert not [secret for secret in secrets if secret in stored]
    for value, code in [(key, 0), ("f" * 64, 2), (key[:-1], 2), ("", 2)]:
        monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", value)
        ran = partseal("authority", "sync", "--home", home)
        assert ran.code == code and key[:20] not in ran.err and ("PARTSEAL_WRAPPING_KEY" in ran.err) == bool(code)


def test_folders_share_a_large_roster_and_a_change_reaches_each(partseal, tmp_path, monkeypatch):
    monkeypatch.setattr("partseal.keys.authority.publishing._SHARED_ROSTER", 0)
    home = tmp_path / "home"
    assert partseal("init", home).code == partseal("authority", "revoke", "billing", "--home", home).code == 0
    copies = list(home.glob("principals/*/roster.cbor"))
    assert len(copies) == 11 and len({copy.stat().st_ino for copy in copies}) == 1
    assert copies[0].read_bytes() == (home / "roster.cbor").read_bytes()
    assert not copies[0].samefile(home / "roster.cbor")
