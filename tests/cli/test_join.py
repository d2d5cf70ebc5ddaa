import json
import shutil
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.crypto import certificates
from partseal.crypto.invitation import Invitation
from partseal.crypto.records import pack
from partseal.keys import client, joining
from partseal.keys.authority import invitations, vault
from partseal.keys.authority.change import make_keys
from partseal.keys.authority.founding import create_home
from partseal.keys.authority.hosts import invited_hosts
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.contact import read_contacts
from partseal.keys.home import Folder
from partseal.model.errors import Denied, InputError
from tests.support.authority import (
    POLICY,
    authority_at,
    client_of,
    edit_policy,
    eventually,
    make_home,
    opens,
    recorded,
    sealed,
    tls_files_agree,
)
from tests.support.programs import ROOT, free_port, serving

URL = "https://127.0.0.1:1"  # for invitations that are redeemed without the service
NAMES = [f"clerk-{number}" for number in range(20)]


class Site(NamedTuple):
    home: object
    url: str
    unused: list


def bare_home(place):
    clerks = "".join(f"  {name}: {{role: billing}}\n" for name in NAMES)
    (place / "source.yaml").write_text(POLICY.replace("modalities:", f"{clerks}modalities:"))
    create_home(place / "home", place / "source.yaml", authority_only=True)
    return place / "home"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = bare_home(tmp_path_factory.mktemp("site"))
    with authority_at(home) as url:
        yield Site(home, url, list(NAMES))


@pytest.fixture
def name(site):
    return site.unused.pop()


@pytest.fixture
def invite(partseal, site):
    def run(*arguments):
        ran = partseal("authority", "invite", *arguments, "--home", site.home)
        assert ran.code == 0, ran.err
        return ran.out

    return run


@pytest.fixture
def join(partseal, tmp_path):
    return lambda *words, folder="node": partseal("join", *words, "--home", tmp_path / folder, "--no-start")


@pytest.fixture
def admin(tmp_path):
    with AuthorityAdmin(bare_home(tmp_path)) as admin:
        yield admin


def invited(admin, name="billing", **options):
    return invitations.invite(admin, name, URL, life=3600, **options)[0]


def request_for(invitation, place, name=None):
    return pack(
        "join request", {"secret": invitation.secret, "request": make_keys(Folder(place, name or invitation.name))}
    )


def rule_for(admin, request):
    try:
        invitations.redeem(admin, request, lambda _: [])
    except Denied as refusal:
        return refusal.rule
    return "joined"


def nodes(partseal, home, name):
    ran = partseal("authority", "status", "--home", home, "--json")
    return next(row["nodes"] for row in json.loads(ran.out)["principals"] if row["name"] == name)


def test_a_host_joins_with_keys_that_the_authority_never_has(site, name, invite, join, partseal, tmp_path):
    assert "--authority" in partseal("authority", "invite", name, "--host", "10.0.0.7", "--home", site.home).err
    text = invite(name, "--host", "Ward.example.org,10.0.0.7", "--authority", site.url)
    assert name in json.loads(partseal("authority", "status", "--home", site.home, "--json").out)["invited"]
    assert join(text).code == 0
    folder = Folder.alone(tmp_path / "node")
    assert opens(folder.keyring(), sealed(folder.keyring())) and tls_files_agree(folder)
    assert folder.policy.read_bytes() == (site.home / "policy.yaml").read_bytes()
    assert folder.path.stat().st_mode & 0o077 == 0
    assert partseal("authority", "sync", "--home", site.home).code == 0
    assert "Nothing to do" in partseal("authority", "sync", "--home", folder.path).out
    assert certificates.hosts_of(folder.certificate()) == {"ward.example.org", "10.0.0.7"}

    stored = b"".join(path.read_bytes() for path in site.home.rglob("*") if path.is_file())
    secret = Invitation.from_text(text).secret
    for hidden in (secret, secret.hex().encode(), text.strip().encode(), folder.secrets().recipient[0].seed):
        assert hidden not in stored
    (made,), (used,) = ([e for e in recorded(site.home, k) if e["recipient"] == name] for k in ("invitation", "join"))
    assert made["detail"]["invitation"] == used["detail"]["invitation"]

    assert join(text) == join() == join(tmp_path / "deleted") == (0, "", "")
    again = join(text, folder="other")
    assert again.code == 1 and "invitation.spent" in again.err
    assert "has not joined" in join(folder="other").err


@pytest.mark.parametrize("way", ["file", "variable", "stdin"])
def test_an_invitation_need_not_be_an_argument(name, invite, join, tmp_path, monkeypatch, way):
    text, file = invite(name), tmp_path / "an invitation"
    file.write_text(text, encoding="utf-16", newline="\r\n")
    with file.open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        monkeypatch.setenv("PARTSEAL_INVITATION", text if way == "variable" else "")
        assert join(*{"file": [file], "variable": [], "stdin": ["-"]}[way]).code == 0
    assert Folder.alone(tmp_path / "node").name == name


SAMPLE = Invitation(URL, "médecin", bytes(32), bytes(range(20)))
PASTED = {
    "quoted in a reply": lambda text: (
        "On Monday you wrote:\r\n" + "".join(f"> > {x}\r\n" for x in textwrap.wrap(text, 60))
    ),
    "among words": lambda text: f"Here is your partseal invite: “`{text}`”. Thanks, 9am tomorrow?",
    "capitalised": str.upper,
    "soft breaks": lambda text: "=\n".join(textwrap.wrap(text, 75)),
    "invisible marks": lambda text: "\u200b\u00ad\u00a0".join(textwrap.wrap(text, 7)),
    "twice": lambda text: f"{text}\n> {text}",
}


@pytest.mark.parametrize("how", PASTED)
def test_an_invitation_survives_being_pasted(how):
    assert Invitation.from_text(PASTED[how](SAMPLE.to_text())) == SAMPLE


def test_a_damaged_invitation_is_named_and_never_repeated(join, tmp_path):
    text = SAMPLE.to_text()
    other = Invitation(URL, "other", bytes(32), bytes(20)).to_text()
    for damaged, cause in [
        (text[:-20], "cut short"),
        (text[:60] + "ab"[text[60] == "a"] + text[61:], "altered"),
        (text[5:], "neither an invitation nor a file"),
        (f"{text} {other}", "several"),
    ]:
        ran = join(damaged)
        assert ran.code == 2 and cause in ran.err and text[70:90] not in ran.err
    assert not (tmp_path / "node").exists()


def test_the_secret_goes_only_to_the_pinned_authority(site, name, invite, tmp_path, monkeypatch):
    real = Invitation.from_text(invite(name))
    with pytest.raises(Denied, match="lacks the invitation"):
        joining.join(tmp_path / "node", Invitation(real.url, name, bytes(32), real.secret))
    # The pinned CA is public, so a server can show it without holding a certificate from it.
    stranger = client.InvitedClient(real)
    stranger.ca = certificates.CertificateAuthority.create(certificates.TRUST_DOMAIN, time.time()).certificate
    with pytest.raises(client.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        stranger.join(request_for(real, tmp_path / "keys"))
    monkeypatch.setattr(client, "AUTHORITY", "billing")
    with pytest.raises(Denied, match="not the authority's"):
        joining.join(tmp_path / "node", real)
    monkeypatch.undo()
    assert joining.join(tmp_path / "node", real)


def test_of_hosts_that_race_exactly_one_joins(admin, tmp_path):
    invitation = invited(admin)
    requests = [request_for(invitation, tmp_path / str(number)) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda each: rule_for(admin, each), requests)) == ["invitation.spent"] * 5 + ["joined"]
    assert len(recorded(admin.home, "join")) == 1


@pytest.mark.parametrize("written", [False, True])
def test_a_crash_of_the_authority_neither_wastes_nor_doubles_it(admin, tmp_path, monkeypatch, written):
    invitation, save = invited(admin), vault.save
    first, second = (request_for(invitation, tmp_path / each) for each in "ab")

    def crash(*arguments):
        if written:
            save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(vault, "save", crash)
        rule_for(admin, first)
    expected = ["invitation.spent", "joined"] if written else ["joined", "invitation.spent"]
    assert [rule_for(admin, second), rule_for(admin, first)] == expected


@pytest.mark.parametrize("file", ["invitation.pending", "grant.cbor", "roster.cbor", "invitation.used"])
def test_a_host_that_crashed_finishes_with_the_same_command(name, invite, join, tmp_path, monkeypatch, file):
    text, write = invite(name), joining.write_file

    def crash(path, *arguments, **options):
        if path.name == file:
            raise OSError(28, "No space left on device")
        write(path, *arguments, **options)

    with monkeypatch.context() as patched:
        patched.setattr(joining, "write_file", crash)
        assert join(text).code == 2
    assert join().code == 2 and join(text).code == 0
    folder = Folder.alone(tmp_path / "node")
    assert tls_files_agree(folder) and folder.roster().member(name).enrolment == 1


def test_a_copy_of_the_folder_cannot_ask_again_once_the_host_has_called(name, invite, join, partseal, tmp_path):
    text = invite(name)
    join(text)
    partseal("authority", "sync", "--home", tmp_path / "node")
    copy = shutil.copytree(tmp_path / "node", tmp_path / "copy")
    (copy / "invitation.used").rename(copy / "invitation.pending")
    assert "invitation.spent" in join(text, folder="copy").err


@pytest.mark.parametrize("shift", [3601, -86400])
def test_an_invitation_expires(admin, tmp_path, monkeypatch, shift):
    request, now = request_for(invited(admin), tmp_path / "node"), time.time()
    monkeypatch.setattr(time, "time", lambda: now + shift)
    assert rule_for(admin, request) == "invitation.expired"


def test_an_invitation_is_for_one_principal_that_is_still_wanted(admin, partseal, tmp_path):
    def rule(invitation, name=None):
        return rule_for(admin, request_for(invitation, tmp_path / invitation.secret.hex() / str(name), name))

    def authority(*words):
        assert partseal("authority", *words, "--home", admin.home).code == 0

    older, newer = invited(admin), invited(admin)
    assert (rule(older), rule(newer, "physician")) == ("invitation.unknown", "invitation.mismatch")
    authority("invite", "billing", "--cancel")
    assert rule(newer) == "invitation.unknown"
    before = invited(admin)
    admin.revoke("billing")
    assert rule(before) == "invitation.spent"
    after = invited(admin, replace=True)
    authority("revoke", "billing")
    assert rule(after) == "invitation.unknown"
    dropped = invited(admin, "clerk-0")
    edit_policy(admin.home, "  clerk-0: {role: billing}\n", "")
    assert rule(dropped) == "principal.unknown"


def test_a_backup_brings_no_invitation_back(admin, partseal, tmp_path, monkeypatch):
    request = request_for(invited(admin), tmp_path / "node")
    assert partseal("authority", "backup", "--home", admin.home, "--out", tmp_path / "backup").code == 0
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", str(admin.home / "authority" / "wrapping.key"))
    assert partseal("authority", "restore", tmp_path / "backup", tmp_path / "restored", "--no-roster").code == 0
    with AuthorityAdmin(tmp_path / "restored") as restored:
        assert rule_for(restored, request) == "invitation.unknown"


def test_bad_input_to_invite_is_explained(partseal, tmp_path):
    home = make_home(tmp_path)
    (home / "authority" / "settings.yaml").write_text("hosts: {auditor: a.example.org}")
    for words, cause in [
        (["biling", "--authority", URL], 'did you mean "billing"'),
        (["billing", "--authority", URL], "already has keys"),
        (["billing", "--authority", URL, "--replace"], "move the folder away"),
        (["billing", "--authority", "http://127.0.0.1:1"], "https://HOST:PORT"),
        (["billing", "--authority", URL, "--life", "a year"], "--life"),
        (["billing", "--authority", URL, "--host", "a:8443"], "leave out"),
        (["auditor", "--authority", URL, "--host", "b.example.org"], "other hosts"),
        (["authority", "--authority", URL], "authority"),
        (["billing"], "--authority"),
        (["billing", "--cancel"], "no open invitation"),
    ]:
        ran = partseal("authority", "invite", *words, "--home", home)
        assert ran.code == 2 and cause in ran.err, ran


def test_a_wrong_folder_spends_nothing(site, name, invite, join, tmp_path):
    text = invite(name)
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "policy.yaml").touch()
    home = make_home(tmp_path, POLICY.replace("auditor", name))
    for folder, cause in [
        ("full", "holds other files"),
        (home, "an authority's home"),
        (home / "principals" / "billing", "the folder of 'billing'"),
        (home / "principals" / name, "another authority"),
    ]:
        assert cause in join(text, folder=folder).err
    assert "this host is" in join(text, "--as", "billing").err
    assert join(text).code == 0


def test_joining_again_revokes_the_earlier_keys_and_keeps_what_they_open(site, name, invite, join, tmp_path):
    join(invite(name))
    folder = Folder.alone(tmp_path / "node")
    serial, private = folder.certificate().serial_number, sealed(folder.keyring(), None, to=name)
    assert join(invite(name, "--replace")).code == 0
    assert folder.roster().is_revoked_certificate(serial) and tls_files_agree(folder)
    assert not folder.roster().is_revoked_certificate(folder.certificate().serial_number)
    assert opens(folder.keyring(), private)


def test_the_service_gives_strangers_no_policy(site):
    with client_of(site.home) as stranger:
        assert stranger.get(f"{site.url}/v1/policy").status_code == 401
        assert stranger.post(f"{site.url}/v1/join", content=b"\xff").status_code == 400
        assert stranger.post(f"{site.url}/v1/join", content=bytes(20_000)).status_code == 413


@pytest.mark.parametrize("file", ["../a.rego", "/a.rego", "key.pem"])
def test_a_policy_cannot_write_over_other_files(tmp_path, file):
    with pytest.raises(InputError, match="does not belong"):
        joining._store_policy(tmp_path / "node", {file.replace("/a", f"{tmp_path}/a") if file[0] == "/" else file: b""})


def test_a_joined_node_follows_the_authority_and_its_drift_shows(site, name, invite, join, partseal, tmp_path):
    # A plain `gateway` with no `authority` setting must hear of changes too.
    join(invite(name))
    folder, port = Folder.alone(tmp_path / "node"), free_port()
    command = [sys.executable, "-m", "partseal", "gateway", "--home", folder.path, "--as", name]
    command += ["--listen", f"127.0.0.1:{port}", "--upstream", f"http://127.0.0.1:{free_port()}"]
    with serving(command, port, stderr=subprocess.DEVNULL):
        (node,) = eventually(lambda: nodes(partseal, site.home, name))
        assert node["certificate"] == f"{folder.certificate().serial_number:x}"
        assert node["roster"] and node["policy"] and not node["drift"] and not node["silent"]

        edit_policy(site.home, "match: {media: image/png}", "match: {media: image/png}\n    confidentiality: high")
        ran = partseal("authority", "status", "--home", site.home)
        assert ran.code == 1 and "its policy differs" in ran.out and "partseal authority sync" in ran.out
        eventually(lambda: "policy-change" in partseal("authority", "sync", "--home", folder.path).out)
        eventually(lambda: not nodes(partseal, site.home, name)[0]["drift"])

        partseal("authority", "revoke", "auditor", "--home", site.home)
        eventually(lambda: folder.roster().is_revoked("auditor"))


def test_an_invitation_outlives_a_rotation_of_the_ca(site, name, invite, join, partseal, tmp_path):
    text = invite(name)
    assert partseal("authority", "rotate-ca", "--home", site.home).code == 0
    assert join(text).code == 0
    assert partseal("authority", "sync", "--home", tmp_path / "node").code == 0
    assert (tmp_path / "node" / "ca.pem").read_text().count("BEGIN") == 2


def test_the_stored_samples_still_open(monkeypatch):
    sample = ROOT / "tests" / "samples" / "v2" / "joining"
    invitation = Invitation.from_text((sample / "invitation.txt").read_text())
    assert (invitation.url, invitation.ca) == ("https://127.0.0.1:8440", bytes(range(32)))
    monkeypatch.setattr(time, "time", lambda: 1798700001)
    request = pack("join request", {"secret": invitation.secret, "request": b""})
    assert invitations.invitee(sample, request) == invitation.name == "clerk"
    assert invited_hosts(sample) == {"billing": ["10.0.0.7"]}
    assert read_contacts(sample / "authority") == [("billing", "ward/1a2b", "ab" * 32, 7, b"", 1798700000)]


@given(st.integers(0, len(SAMPLE.to_text())), st.integers(0, 8), st.text(max_size=8))
def test_an_edited_invitation_is_the_same_one_or_none(at, cut, put):
    text = SAMPLE.to_text()
    with suppress(InputError):
        assert Invitation.from_text(text[:at] + put + text[at + cut :]) == SAMPLE
