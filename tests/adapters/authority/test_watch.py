import time

import pytest

from partseal.adapters.authority import watch
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from tests.support.authority import edit_policy, keyring, make_home


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_RETRY", 0)
    monkeypatch.setattr(watch, "_CERTIFICATE_CHECK", 0)
    return make_home(tmp_path)


async def test_the_roster_stays_fresh_and_the_service_renews_its_own_certificate(home, monkeypatch):
    with AuthorityAdmin(home) as admin:
        serving, first = watch.Watcher(admin), admin.folder.certificate()
        before = serving.authority().roster
        await serving.tick()
        assert serving.authority().roster.version == before.version
        then = time.time() + 61 * 86400
        monkeypatch.setattr(time, "time", lambda: then)
        await serving.tick()
        assert serving.authority().roster.fresh_until == int(then) + 86400 and serving.authority().roster.epoch == 1
        assert admin.folder.certificate().not_valid_after_utc > first.not_valid_after_utc


async def test_a_broken_policy_leaves_the_last_good_one_until_it_is_mended(home):
    with AuthorityAdmin(home) as admin:
        serving = watch.Watcher(admin)
        edit_policy(home, "  billing: {org: mercy, role: billing", "  billing: {{org: mercy, role: clerk")
        await serving.tick()
        assert "role:billing" in serving.policy.principal("billing").attributes
        edit_policy(home, "{{", "{")
        await serving.tick()
        assert "role:clerk" in serving.policy.principal("billing").attributes
        assert keyring(home, "intake").roster.epoch == 2


async def test_one_broken_folder_stops_neither_the_start_nor_a_change(home):
    grant = Folder.find(home, "auditor").grant_file
    grant.unlink()
    grant.mkdir()
    with AuthorityAdmin(home) as admin:
        serving = watch.Watcher(admin)
        edit_policy(home, "role: clinician, clearance", "role: clerk, clearance")
        await serving.tick()
        assert (
            "role:clerk"
            in serving.policy.principal("physician").attributes & serving.authority().attributes["physician"]
        )
