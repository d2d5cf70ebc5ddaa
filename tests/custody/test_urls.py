import pytest

from partseal.custody.urls import KeyUrl, next_place
from partseal.model.errors import InputError

MODULE = "module-path=/lib/p11.so"


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        (f" PKCS11:token=my token;object=ca?{MODULE}\r\n", f"pkcs11:token=my%20token;object=ca?{MODULE}"),
        (
            f"pkcs11:id=%00%ff;type=private?{MODULE}&pin-source=file:///run/pin",
            f"pkcs11:id=%00%FF;type=private?{MODULE}&pin-source=/run/pin",
        ),
        ("transit://bao:8200/transit/ca", "transit+https://bao:8200/transit/keys/ca"),
        ("transit://bao/v1/team/transit/keys/ca/", "transit+https://bao/team/transit/keys/ca"),
        ("transit://bao/keys/keys", "transit+https://bao/keys/keys/keys"),
        ("transit+http://[::1]:8200/t/ca?token-source=file:/t", "transit+http://[::1]:8200/t/keys/ca?token-source=/t"),
    ],
)
def test_a_url_is_kept_in_one_spelling(typed, kept):
    assert str(KeyUrl.parse(typed)) == kept
    assert KeyUrl.parse(kept) == KeyUrl.parse(typed)


def test_a_relative_file_still_holds_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert KeyUrl.parse("transit://bao/t/ca?token-source=token").credential_file == tmp_path / "token"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pin_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "pin").write_text("1234\r\n", encoding)
    assert KeyUrl.parse(f"pkcs11:object=ca?{MODULE}&pin-source={tmp_path}/pin").credential() == "1234"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (f"pkcs11:object=ca?{MODULE}&pin-value=SECRET", "may not have pin-value"),
        (f"pkcs11:object=ca;pin-value=SECRET?{MODULE}", "may not have pin-value"),
        (f"pkcs11:object=ca?{MODULE}&pin=SECRET", '"pin" that is unknown'),
        (f"pkcs11:object=ca?{MODULE}&pin-source=|SECRET", "path of a file"),
        (f"pkcs11:object=ca;object=cb?{MODULE}", "twice"),
        (f"pkcs11:object=?{MODULE}", "is empty"),
        (f"pkcs11:token=t?{MODULE}", "must name its key"),
        ("pkcs11:object=ca", "must name its module"),
        ("transit://me:SECRET@bao/t/ca", "may hold no token"),
        ("transit://bao/t/ca?token=SECRET", '"token" that is unknown'),
        ("transit://bao/t/ca?SECRET", "an attribute that is unknown"),
        ("transit+http://bao.example/t/ca", "only for loopback"),
        ("transit://bao/ca", "HOST:PORT/MOUNT/KEY"),
        ("transit://bao/t/../sys/ca", "HOST:PORT/MOUNT/KEY"),
        ("transit://bao:SECRET/t/ca", "HOST:PORT/MOUNT/KEY"),
        ("transit://bao/t/ca?version=0", "a number from 1"),
        ("SECRET", "begins with pkcs11: or transit://"),
    ],
)
def test_a_bad_url_is_refused_without_its_values(typed, cause):
    with pytest.raises(InputError, match=cause) as refused:
        KeyUrl.parse(typed)
    assert "SECRET" not in str(refused.value)


def test_a_key_leaves_custody_only_if_that_is_asked_for():
    first = KeyUrl.parse("transit://bao/t/ca?version=3&namespace=n")
    third = next_place(None, next_place(None, first))
    assert (third.server, third.query) == (first.server, (("namespace", b"n"),))
    assert third.get("object").startswith("ca.") and len(third.get("object")) == 11
    assert next_place("file", first) is None and next_place(None, None) is None
