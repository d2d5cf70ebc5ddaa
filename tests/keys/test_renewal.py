import asyncio
import shutil
import time

import pytest

from partseal.crypto import certificates
from partseal.keys import renewal
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.keys.renewal import LiveKeys, renew
from partseal.model.errors import InputError, Unavailable
from tests.support.authority import (
    authority_at,
    edit_policy,
    keyring,
    make_home,
    moved_out,
    opens,
    sealed,
    tls_files_agree,
)
from tests.support.programs import free_port


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


@pytest.fixture
def admin(home):
    with AuthorityAdmin(home) as opened:
        yield opened


async def until(keys, condition):
    async with asyncio.timeout(60):
        while not condition():
            await keys.refresh()
            await asyncio.sleep(0.02)


async def test_a_running_node_notices_a_revocation_at_its_next_refresh(home, admin):
    keys = LiveKeys(Folder.find(home, "auditor"))
    assert not await keys.refresh()
    admin.revoke("billing")
    assert await keys.refresh() and keys.keyring.roster.is_revoked("billing")
    assert opens(keys.keyring, sealed(keyring(home, "intake")))
    assert not await keys.refresh()


async def test_what_catching_up_finds_is_still_reported_by_the_next_refresh(home, admin):
    keys = LiveKeys(Folder.find(home, "auditor"))
    admin.rotate()
    assert await keys.catch_up() and opens(keys.keyring, sealed(keyring(home, "intake")))
    assert await keys.refresh()


async def test_an_old_roster_put_back_undoes_nothing_even_after_a_restart(home, admin):
    folder, old = Folder.find(home, "auditor"), (home / "roster.cbor").read_bytes()
    keys = LiveKeys(folder)
    admin.revoke("billing")
    await keys.refresh()
    for path in (home / "roster.cbor", folder.path / "roster.cbor"):
        path.write_bytes(old)
    await keys.refresh()
    assert keys.keyring.roster.is_revoked("billing") and folder.keyring().roster.is_revoked("billing")


@pytest.mark.parametrize("name", ["roster.cbor", "roster.seen.cbor", "grant.cbor", "secrets.cbor"])
async def test_a_broken_file_hides_no_revocation_and_stops_a_start(home, admin, name):
    folder = Folder.find(home, "auditor")
    keys, earlier = LiveKeys(folder), sealed(keyring(home, "intake"))
    admin.revoke("billing")
    (folder.path / name).write_bytes(b"broken")
    await keys.refresh()
    assert keys.keyring.roster.is_revoked("billing") and opens(keys.keyring, earlier)
    with pytest.raises(InputError, match=name):
        LiveKeys(folder)


async def test_another_authoritys_roster_is_not_taken(home, tmp_path):
    keys = LiveKeys(Folder.find(home, "auditor"))
    (tmp_path / "other").mkdir()
    with AuthorityAdmin(make_home(tmp_path / "other")) as other:
        other.revoke("billing")
    shutil.copy(other.home / "roster.cbor", home)
    await keys.refresh()
    assert keys.keyring.roster.fingerprint != other.authority().roster.fingerprint


@pytest.mark.parametrize("crash", ["before asking", "answer lost", "between certificate and key"])
def test_a_crash_during_rotation_loses_nothing(home, admin, monkeypatch, crash):
    folder = Folder.find(home, "billing")
    addressed = sealed(keyring(home, "intake"), None, to="billing")

    def ask(request):
        answer = None if crash == "before asking" else admin.answer(request)
        if crash != "between certificate and key":
            raise KeyboardInterrupt
        monkeypatch.setattr(folder, "finish_renewal", interrupt)
        return answer

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        renew(folder, ask, rotate=True)
    restarted = Folder.find(home, "billing")
    keys = restarted.keyring()
    assert tls_files_agree(restarted) and opens(keys, addressed) and opens(keyring(home, "auditor"), sealed(keys))
    assert opens(keys, sealed(keyring(home, "intake"), to="billing"))
    assert renew(restarted, admin.answer, rotate=True)


async def test_only_a_node_that_follows_an_authority_goes_stale(home):
    folder = Folder.find(home, "billing")
    local, remote = LiveKeys(folder), LiveKeys(folder, f"https://127.0.0.1:{free_port()}")
    assert not await remote.refresh()
    issued = remote.keyring.roster.issued
    remote.check_fresh(issued + 86400)
    local.check_fresh(issued + 10**9)
    with pytest.raises(Unavailable, match=r"keys\.stale"):
        remote.check_fresh(issued + 86401)
    await remote.close()


def test_commands_far_from_home_ask_the_service_that_their_folder_last_reached(partseal, home, admin, monkeypatch):
    sender, revoked, reader = (moved_out(home, name) for name in ("intake", "billing", "auditor"))
    note, out = home.parent / "note", home.parent / "note.sealed"
    note.write_text("invoice")

    def seal(folder=sender):
        return partseal(
            "seal", note, "--home", folder.path, "--as", folder.name, "--readers=role:billing", "--out", out
        )

    def open_as(folder, *options):
        return partseal("open", out, "--home", folder.path, "--as", folder.name, "--out", note, *options)

    with authority_at(home) as url:
        for folder in (sender, revoked):
            assert partseal("authority", "sync", "--home", folder.path, "--authority", url).code == 0
        admin.revoke("billing")
        assert seal().code == 0
        assert "reader.not-allowed" in open_as(revoked).err
        assert open_as(reader, "--authority", url).code == 0
        assert "revoked" in seal(revoked).err
    assert seal().code == 0, "it works while the authority is down"
    later = time.time() + 86401
    monkeypatch.setattr(time, "time", lambda: later)
    assert "keys.stale" in seal().err
    assert open_as(reader).code == 0


async def test_a_node_far_from_home_follows_the_service_through_its_whole_life(partseal, home, admin, monkeypatch):
    monkeypatch.setattr(renewal, "_RETRY_INTERVAL", 0.5)
    monkeypatch.setattr(renewal, "_CATCH_UP_TIMEOUT", 60)
    folder, port = moved_out(home, "auditor"), free_port()
    keys = LiveKeys(folder, f"https://127.0.0.1:{port}", poll_interval=0.1)
    first = sealed(keyring(home, "intake"))

    def keeps_up():
        part = sealed(keyring(home, "intake"))
        return until(keys, lambda: opens(keys.keyring, part))

    await keys.refresh()
    assert opens(keys.keyring, first), "it works while the authority is down"
    with authority_at(home, port=port) as url:
        admin.revoke("billing")
        await keeps_up()
        assert keys.keyring.roster.is_revoked("billing")

        admin.rotate()
        await keeps_up()

        unhurried = LiveKeys(moved_out(home, "physician"), url, poll_interval=3600)
        await unhurried.refresh()
        admin.revoke("thumbnailer")
        part = sealed(keyring(home, "intake"), "role:clinician")
        assert not await unhurried.refresh()
        assert await unhurried.catch_up() and opens(unhurried.keyring, part)

        signing = keys.keyring.signing.public
        ran = await asyncio.to_thread(
            partseal, "authority", "rotate", "--home", folder.path, "--as", "auditor", "--authority", url
        )
        assert ran.code == 0, ran.err
        await until(keys, lambda: keys.keyring.signing.public != signing)
        assert opens(keyring(home, "intake"), sealed(keys.keyring, "id:intake"))

        old, usual = folder.certificate(), certificates.renewal_time
        monkeypatch.setattr(certificates, "renewal_time", lambda each: 0 if each == old else usual(each))
        await until(keys, lambda: folder.certificate() != old and tls_files_agree(folder))
        assert folder.certificate().public_key() != old.public_key()

        (home / "authority" / "settings.yaml").write_text("staleness: 48h")
        await until(keys, lambda: keys.keyring.roster.fresh_until > time.time() + 47 * 3600)

        assert opens(keys.keyring, first)
        edit_policy(home, "auditor: {org: mercy, role: billing", "auditor: {org: mercy, role: clerk")
        await until(keys, lambda: not (opens(keys.keyring, first) or keys.keyring.roster.contents.interim))
    await keys.close()
    assert folder.keyring().roster.version == keys.keyring.roster.version
