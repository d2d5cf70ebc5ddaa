import time
from dataclasses import replace

import cbor2
import pytest

from partseal.crypto import authority as rules
from partseal.crypto import certificates
from partseal.crypto.enrolment import KeyRequest, key_request
from partseal.crypto.keyring import Secrets
from partseal.crypto.sealer import Sealer
from partseal.model.errors import Denied, InputError, TooLarge
from tests.support.authority import opens, sealed
from tests.support.keys import Deployment

BILLING = ["role:billing"]


@pytest.fixture
def deployment():
    made = Deployment({"intake": [], "billing": BILLING, "auditor": BILLING})
    made.keyrings()
    return made


def rotation(deployment, name):
    deployment.secrets[name] = deployment.secrets[name].rotated()
    data = key_request(deployment.secrets[name], now=time.time(), roster=deployment.authority.roster, rotate=True)
    return KeyRequest.from_bytes(data)


def test_a_revoked_key_opens_nothing_later_and_current_readers_open_everything(deployment):
    earlier = sealed(deployment.keyrings()["intake"])
    deployment.authority.revoke("billing")
    deployment.add("newcomer", BILLING)
    keys = deployment.keyrings()
    later = sealed(keys["intake"])
    assert (earlier.epoch, later.epoch) == (1, 2)
    assert opens(keys["billing"], earlier) and not opens(keys["billing"], later)
    assert all(opens(keys[name], part) for name in ("auditor", "newcomer") for part in (earlier, later))
    with pytest.raises(Denied, match=r"principal\.revoked"):
        deployment.authority.grant("billing", frozenset(BILLING))


def test_only_a_loss_begins_an_epoch(deployment):
    kept = deployment.keyrings()["billing"]
    deployment.authority.assign("billing", {*BILLING, "role:clerk"})
    assert deployment.keyrings()["intake"].roster.epoch == 1
    deployment.authority.assign("billing", {"role:clerk"})
    keys = deployment.keyrings()
    later = sealed(keys["intake"])
    assert opens(keys["auditor"], later)
    assert not opens(keys["billing"], later) and not opens(kept.with_roster(keys["intake"].roster), later)


def test_keys_span_every_epoch_of_every_era(deployment, monkeypatch):
    monkeypatch.setattr(rules, "_EPOCHS_PER_KEY", 2)
    parts = []
    for step in range(7):
        parts.append(sealed(deployment.keyrings()["intake"]))
        deployment.authority.rotate() if step == 4 else deployment.authority.new_epoch()
    deployment.add("newcomer", BILLING)
    reader = deployment.keyrings()["newcomer"]
    assert len({part.epoch for part in parts}) == 7 and len({part.authority for part in parts}) == 2
    assert all(opens(reader, part) for part in parts)


def test_rotating_a_principals_keys_loses_nothing(deployment):
    before = deployment.keyrings()
    signed, addressed = sealed(before["billing"]), sealed(before["intake"], None, to="billing")
    assert deployment.authority.accept(rotation(deployment, "billing"))
    after = deployment.keyrings()
    assert after["billing"].signing.public != before["billing"].signing.public
    assert after["billing"].digest_key == before["billing"].digest_key
    Sealer(after["auditor"]).verify(signed, live=True)
    later = sealed(after["intake"], None, to="billing")
    assert opens(after["billing"], addressed) and opens(after["billing"], later)
    assert not opens(before["billing"], later)


def test_only_the_current_key_can_rotate(deployment):
    retired, roster = deployment.secrets["billing"], deployment.authority.roster
    deployment.authority.accept(rotation(deployment, "billing"))
    deployment.keyrings()
    for data in (
        key_request(retired.rotated(), now=0, roster=roster, rotate=True),
        key_request(Secrets.generate("billing"), now=0),
    ):
        with pytest.raises(Denied, match="current key"):
            deployment.authority.accept(KeyRequest.from_bytes(data))


def test_rotations_are_bounded(deployment, monkeypatch):
    monkeypatch.setattr(rules, "MAX_SIGNING_KEYS", 1)
    with pytest.raises(TooLarge):
        deployment.authority.accept(rotation(deployment, "billing"))


def test_enrolling_again_revokes_the_old_keys_and_every_old_certificate(deployment):
    authority, stolen = deployment.authority, deployment.keyrings()["billing"]

    def serial(name):
        return authority.certify(name, certificates.new_key().public_key(), time.time(), 60).serial_number

    old = [serial("billing"), serial("billing")]
    deployment.add("billing", BILLING)
    keys = deployment.keyrings()
    roster = keys["intake"].roster
    assert all(map(roster.is_revoked_certificate, old)) and not roster.is_revoked("billing")
    assert not roster.is_revoked_certificate(serial("billing")) and not roster.is_revoked_certificate(serial("intake"))
    assert not opens(stolen.with_roster(roster), sealed(keys["intake"]))
    with pytest.raises(Denied, match=r"principal\.revoked"):
        Sealer(keys["auditor"]).verify(sealed(stolen))
    with pytest.raises(Denied, match=r"key\.reused"):
        authority.enrol(KeyRequest.from_bytes(key_request(stolen.secrets, now=0)))


@pytest.mark.parametrize("proof", ["by_signer", "by_signing", "by_tls"])
def test_a_request_must_prove_each_of_its_keys(deployment, proof):
    secrets = deployment.secrets["billing"].rotated()
    data = key_request(secrets, now=0, roster=deployment.authority.roster, tls=certificates.new_key(), rotate=True)
    assert KeyRequest.from_bytes(data).signing == secrets.signing[-1].public
    kind, version, fields = cbor2.loads(data)
    fields[proof] = fields[proof][:-1] + bytes([fields[proof][-1] ^ 1])
    with pytest.raises(Denied):
        KeyRequest.from_bytes(cbor2.dumps([kind, version, fields]))


def test_a_key_that_nothing_can_be_encrypted_to_is_not_enrolled():
    secrets = Secrets.generate("a")
    secrets.recipient[0].public = secrets.recipient[0].public[:-32] + bytes(32)
    with pytest.raises(InputError):
        KeyRequest.from_bytes(key_request(secrets, now=0))


def test_the_authority_holds_no_secret_of_a_principal(deployment):
    stored, secrets = deployment.authority.to_bytes(), deployment.secrets["billing"]
    sent = key_request(secrets, now=0)
    for secret in (secrets.signing[0].seed, secrets.recipient[0].seed[:32], secrets.digest_key):
        assert secret not in stored + sent
        assert secret.hex() not in repr(secrets) and repr(secret) not in repr(secrets)


def test_a_grant_opens_only_for_its_principal_and_as_it_was_issued(deployment):
    grant, secrets = deployment.authority.grant("billing"), deployment.secrets
    assert grant.unwrap(secrets["billing"])
    with pytest.raises(InputError):
        grant.unwrap(replace(secrets["auditor"], name="billing"))
    with pytest.raises(Denied):
        grant._replace(epoch=9).unwrap(secrets["billing"])
