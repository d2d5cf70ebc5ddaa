import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from partseal.custody import keys, pkcs11_module
from partseal.custody.keys import HeldKey
from partseal.custody.urls import KeyUrl
from partseal.model.errors import Unavailable
from tests.support.authority import eventually
from tests.support.programs import free_port


def provide(url, kind="ed25519"):
    return HeldKey.provide(KeyUrl.parse(url), kind)


@pytest.mark.parametrize("kind", ["ed25519", "p256"])
def test_a_key_is_made_once_and_then_found(custodian, kind):
    url = custodian.url()
    assert provide(url, kind) == provide(url, kind) != provide(custodian.url(), kind)
    for other in {"ed25519", "p256", "aes256"} - {kind}:
        with pytest.raises(Unavailable, match="it must be"):
            provide(url, other)


def test_another_key_under_the_name_is_refused(custodian):
    first, second = provide(custodian.url()), provide(custodian.url())
    with pytest.raises(Unavailable, match="the wrong key"):
        first._replace(public=second.public).sign(b"hop")
    with pytest.raises(Unavailable, match="no such key"):
        first._replace(url=KeyUrl.parse(custodian.url())).sign(b"hop")
    first, second = provide(custodian.url(), "aes256"), provide(custodian.url(), "aes256")
    wrapped = first.encrypt(b"data key")
    assert (first.decrypt(wrapped), second.decrypt(wrapped), first.decrypt(b"")) == (b"data key", None, None)


def test_a_frozen_custodian_is_refused_in_time_and_then_recovers(custodian, monkeypatch):
    key = provide(custodian.url())
    with custodian.frozen(), monkeypatch.context() as patch:
        patch.setattr(keys, "TIMEOUT", 0.2)
        with pytest.raises(Unavailable, match=r"did not answer within 0\.2 seconds"):
            key.sign(b"hop")
        # While one call tries again, the others do not wait with it.
        patch.setattr(keys, "TIMEOUT", 600)
        with keys._breaker(key.url)._trying, pytest.raises(Unavailable, match=r"within 0\.2 seconds"):
            key.sign(b"hop")
    with ThreadPoolExecutor(8) as pool:
        assert len({key.sign(b"hop"), *pool.map(key.sign, [b"hop"] * 32)}) == 1
    assert key.failure is None


def test_a_wrong_credential_is_never_shown_and_a_new_one_is_read(custodian, tmp_path):
    file = tmp_path / "credential"
    url = custodian.url().replace(str(custodian.credential), str(file))
    with pytest.raises(Unavailable, match="cannot be read: No such file"):
        provide(url)
    file.write_text("mistyped-secret")
    with pytest.raises(Unavailable, match="is wrong") as refused:
        provide(url)
    assert "mistyped" not in str(refused.value) and str(tmp_path) not in str(refused.value)
    file.write_text(custodian.secret)
    assert provide(url).sign(b"hop")


def test_a_wrong_pin_is_tried_only_once(softhsm, monkeypatch):
    asked, ask = [], pkcs11_module._Child.ask
    monkeypatch.setattr(pkcs11_module._Child, "ask", lambda *given: asked.append(1) or ask(*given))
    monkeypatch.setenv("PARTSEAL_PKCS11_PIN", "0000")
    for _ in range(3):
        with pytest.raises(Unavailable, match="the PIN is wrong"):
            provide(softhsm.url().partition("&")[0])
    assert len(asked) == 1


def test_a_module_that_crashed_is_started_again(softhsm):
    key = provide(softhsm.url())
    for each in softhsm.processes():
        each.kill()
    eventually(lambda: not softhsm.processes())
    assert key.sign(b"hop")


def test_what_cannot_be_reached_is_named(softhsm, transit):
    for url, cause in [
        (softhsm.url().replace("my%20token", "other"), "no such token"),
        (softhsm.url().replace(str(softhsm.module), os.devnull), "module-path does not load"),
        (transit.url().replace(transit.address, f"127.0.0.1:{free_port()}"), "cannot be reached"),
        (transit.url().partition("&")[0], "certificate is not trusted"),
        (transit.url().partition("?")[0], "set PARTSEAL_TRANSIT_TOKEN"),
        (transit.url().replace("/transit/", "/other/"), "no such mount"),
    ]:
        with pytest.raises(Unavailable, match=cause):
            provide(url)


def test_a_rotation_at_the_server_changes_nothing_here(transit):
    signing, wrapping = provide(transit.url("turned")), provide(transit.url("turned-too"), "aes256")
    signature, wrapped = signing.sign(b"hop"), wrapping.encrypt(b"data key")
    for name in ("turned", "turned-too"):
        assert transit.ask("POST", f"transit/keys/{name}/rotate").is_success
    assert (signing.sign(b"hop"), wrapping.decrypt(wrapped)) == (signature, b"data key")
    assert provide(transit.url("turned")).public != signing.public


def test_no_key_that_is_made_can_be_exported(softhsm, transit):
    for kind in ("ed25519", "p256", "aes256"):
        provide(softhsm.url(kind), kind), provide(transit.url(kind), kind)
        assert transit.ask("GET", f"transit/keys/{kind}").json()["data"]["exportable"] is False
    said = softhsm.run("""
        found = [each for each in session.get_objects() if each[A.CLASS] != ObjectClass.PUBLIC_KEY]
        print(len(found) >= 3, {(each[A.NEVER_EXTRACTABLE], each[A.ALWAYS_SENSITIVE]) for each in found})
    """)
    assert said == "True {(True, True)}\n"
