"""What happens by itself as time passes, and after a crash in a new epoch."""

import shutil
import time

import pytest
from structlog.testing import capture_logs

from partseal.crypto import certificates
from partseal.crypto.enrolment import key_request, lapsed_request
from partseal.keys import upkeep
from partseal.keys.authority import publishing
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.authority.wrapping import DEFAULT_KEY, VARIABLE
from partseal.keys.client import LAPSED_PATH
from partseal.keys.home import Folder
from partseal.keys.renewal import LiveKeys, certificate_due
from partseal.model.errors import Unavailable
from tests.support.authority import (
    authority_at,
    client_of,
    keyring,
    make_home,
    moved_out,
    opens,
    sealed,
    tls_files_agree,
)

DAY = 86400


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


def issue_as_of(home, folder, days):
    """Give a folder the certificate that it would have got that many days from now."""
    with AuthorityAdmin(home) as admin:
        public = folder.certificate().public_key()
        certificate = admin.authority().certify(folder.name, public, time.time() + days * DAY, 90 * DAY)
    folder.cert.write_bytes(certificates.certificate_pem(certificate))


def is_good(folder):
    return not certificate_due(folder, folder.roster()) and tls_files_agree(folder)


async def start_and_stop(folder, url=None):
    keys = LiveKeys(folder, url)
    with capture_logs() as logged:
        await keys.refresh()
        await keys.close()
    return [each["event"] for each in logged]


@pytest.mark.parametrize(("days", "given"), [(-91, "."), (91, "principals/billing")])
async def test_a_node_renews_all_of_its_home_and_applies_no_policy(home, days, given):
    node, client = Folder.find(home / given, "billing"), Folder.find(home, "intake")
    for folder in (node, client):
        issue_as_of(home, folder, days)
    (home / "policy.yaml").write_text("{")
    assert await start_and_stop(node) == []
    assert is_good(node) and is_good(client)


async def test_a_node_renews_a_stock_clients_certificate_though_its_own_is_not_due(home):
    issue_as_of(home, Folder.find(home, "intake"), -61)
    await start_and_stop(Folder.find(home, "billing"))
    assert is_good(Folder.find(home, "intake"))


@pytest.mark.parametrize("lacking", ["the home", "the wrapping key"])
async def test_a_node_that_cannot_renew_warns_a_month_ahead(home, lacking):
    folder = moved_out(home, "billing") if lacking == "the home" else Folder.find(home, "billing")
    assert await start_and_stop(folder) == []
    issue_as_of(home, folder, -59.5)
    assert await start_and_stop(folder) == ["certificate ends soon"]
    issue_as_of(home, folder, -61)
    (home / DEFAULT_KEY).unlink()
    assert "certificate needs renewing" in await start_and_stop(folder)


async def test_a_roster_from_far_in_the_future_is_not_fresh(home):
    keys = LiveKeys(Folder.find(home, "billing"), "https://127.0.0.1:1")
    keys.check_fresh(time.time() - 3600)
    with pytest.raises(Unavailable, match=r"keys\.stale"):
        keys.check_fresh(time.time() - 91 * DAY)


async def test_the_service_renews_a_certificate_that_tls_refuses_and_no_other(home):
    names = ("intake", "billing", "auditor", "physician", "thumbnailer")
    expired, early, left_behind, revoked, other = folders = [moved_out(home, name) for name in names]
    issue_as_of(home, expired, -91)
    issue_as_of(home, early, 91)
    with authority_at(home) as url, AuthorityAdmin(home) as admin:

        def refusal(holder, secrets=None, *, key=None, age=0, rotate=False):
            secrets = secrets or holder.secrets()
            asked = key_request(secrets, now=time.time() - age, roster=holder.roster(), rotate=rotate)
            key = key or certificates.read_key(holder.key.read_bytes())
            with client_of(home) as client:
                return client.post(
                    url + LAPSED_PATH, content=lapsed_request(asked, holder.cert.read_bytes(), key)
                ).json()["rule"]

        assert refusal(other) == "certificate.current"
        assert refusal(expired, other.secrets()) == "certificate.untrusted"
        assert refusal(expired, key=certificates.new_key()) == "signature.invalid"
        assert refusal(expired, expired.secrets().rotated(), rotate=True) == "signature.invalid"
        assert refusal(expired, age=DAY) == "request.expired"
        stranger = certificates.CertificateAuthority.create("partseal.local", time.time())
        real = other.certificate()
        series = real.serial_number >> certificates.SERIAL_RANDOM_BITS
        forged = stranger.issue(other.name, real.public_key(), now=time.time() - DAY, life=1, series=series)
        other.cert.write_bytes(certificates.certificate_pem(forged))
        assert refusal(other) == "certificate.untrusted"
        issue_as_of(home, revoked, -91)
        admin.revoke_certificate(revoked.certificate().serial_number)
        assert refusal(revoked) == "certificate.revoked"
        admin.revoke(revoked.name)
        assert refusal(revoked) == "principal.revoked"

        await start_and_stop(expired, url)
        early.remember_authority(url)
        await start_and_stop(early)
        assert [is_good(each) for each in folders[:2]] == [True, True]
        admin.rotate_ca()
        admin.retire_cas()
    with authority_at(home) as url:
        await start_and_stop(left_behind, url)
    assert left_behind.ca.read_bytes() == (home / "ca.pem").read_bytes() and is_good(left_behind)


@pytest.fixture
def crashed(home, tmp_path, monkeypatch):
    """A copy of HOME from the moment when a revocation is out, and the keys of its epoch are about to be."""

    def copying(*arguments, announce=publishing._announce):
        announce(*arguments)
        if arguments[-1].contents.interim:
            shutil.copytree(home, tmp_path / "crashed", ignore=shutil.ignore_patterns("audit.db*", "log-*"))

    monkeypatch.setattr(publishing, "_HEAD_START", 0)
    monkeypatch.setattr(publishing, "_announce", copying)
    with AuthorityAdmin(home) as admin:
        admin.revoke("auditor")
    return tmp_path / "crashed"


async def test_a_node_begins_the_epoch_that_a_crash_left_waiting(partseal, crashed, monkeypatch):
    sender = keyring(crashed, "intake")
    assert sender.roster.is_revoked("auditor") and opens(keyring(crashed, "billing"), sealed(sender))
    assert "has not begun" in partseal("authority", "status", "--home", crashed).out
    monkeypatch.setattr(upkeep, "_INTERIM_LIFE", -1)
    await start_and_stop(Folder.find(crashed, "billing"))
    part = sealed(keyring(crashed, "intake"))
    assert opens(keyring(crashed, "billing"), part) and not opens(keyring(crashed, "auditor"), part)


def test_a_restore_from_an_interim_roster_skips_the_epoch_whose_keys_are_out(
    partseal, home, tmp_path, request, monkeypatch
):
    assert partseal("authority", "backup", "--home", home, "--out", tmp_path / "backup").code == 0
    interim = request.getfixturevalue("crashed") / "roster.cbor"
    monkeypatch.undo()
    monkeypatch.setenv(VARIABLE, str(home / DEFAULT_KEY))
    assert partseal("authority", "restore", tmp_path / "backup", tmp_path / "restored", "--roster", interim).code == 0
    assert keyring(tmp_path / "restored", "intake").roster.epoch > keyring(home, "intake").roster.epoch
