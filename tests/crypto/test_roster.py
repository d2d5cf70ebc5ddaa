import time

import cbor2
import pytest

from partseal.crypto.records import pack
from partseal.crypto.roster import Member, Roster
from partseal.crypto.signing import SigningKey, key_id_of
from partseal.model.errors import Denied, InputError, PartsealError
from tests.support.keys import Deployment


@pytest.fixture
def authority():
    made = Deployment({"a": [], "b": []}).authority
    made.sign(time.time())
    return made


def successor(authority, **changes):
    """A newer roster under the real key, as an authority that was restored from an old backup would sign."""
    return authority.draft._replace(version=1000, **changes).signed_by(authority.roster_key).to_bytes()


def test_a_newer_roster_is_taken_and_an_older_one_ignored(authority):
    old = authority.roster
    authority.revoke("a")
    new = old.updated(authority.sign(time.time()).to_bytes())
    assert new.is_revoked("a") and not old.is_revoked("a")
    assert new.updated(old.to_bytes()) is new


def test_another_authoritys_roster_is_refused(authority):
    other = Deployment({"a": []}).authority
    with pytest.raises(Denied, match=r"roster\.untrusted"):
        authority.roster.updated(successor(other))


def test_a_roster_signed_by_another_key_is_refused(authority):
    with pytest.raises(Denied, match=r"signature\.invalid"):
        authority.draft._replace(version=9).signed_by(SigningKey.generate())


def test_an_era_that_the_one_before_did_not_endorse_is_refused(authority):
    authority.roster_key = SigningKey.generate()
    authority.rotate()
    with pytest.raises(Denied, match=r"signature\.invalid"):
        authority.sign(time.time())


def test_a_node_follows_several_rotations_at_once_and_then_ignores_the_old_key(authority):
    first, by_old_key = authority.roster, successor(authority)
    for _ in range(2):
        authority.rotate()
        authority.sign(time.time())
    newest = first.updated(by_old_key).updated(authority.roster.to_bytes())
    assert newest.authority == authority.roster.authority != first.authority
    assert newest.updated(by_old_key) is newest
    assert newest.fingerprint == first.fingerprint


@pytest.mark.parametrize("forgotten", ["epoch", "certificate", "revocation", "member", "key"])
def test_not_even_the_authority_can_take_anything_back(authority, forgotten):
    before = authority.draft.members
    authority.revoke("a")
    authority.revoke_certificate(7)
    roster = authority.sign(time.time())
    changes = {
        "epoch": {"epoch": 1},
        "certificate": {"revoked_certificates": frozenset()},
        "revocation": {"members": before},
        "member": {"members": {"b": before["b"]}},
        "key": {"members": {**roster.members, "b": before["a"]}},
    }
    assert roster.updated(successor(authority)).version == 1000
    with pytest.raises(Denied, match=r"roster\.rolled-back"):
        roster.updated(successor(authority, **changes[forgotten]))


def test_no_changed_or_missing_byte_gives_a_new_roster(authority):
    old = authority.roster
    data = authority.sign(time.time()).to_bytes()
    for at in [*range(200), *range(200, len(data), 17), *range(len(data) - 90, len(data))]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(PartsealError):
                old.updated(damaged)
    with pytest.raises(InputError):
        old.updated(data + b"\0")


def test_an_unknown_format_version_is_named(authority):
    kind, _, fields = cbor2.loads(authority.roster.to_bytes())
    with pytest.raises(InputError, match="format version 2"):
        Roster(cbor2.dumps([kind, 2, fields]))


def test_a_revoked_key_verifies_only_what_is_stored(authority):
    public = authority.roster.signing_keys("a")[0]
    key_id = key_id_of(public)
    assert authority.roster.signing_key("a", key_id, live=True) == public
    authority.revoke("a")
    roster = authority.sign(time.time())
    assert roster.signing_key("a", key_id, live=False) == public
    with pytest.raises(Denied, match=r"principal\.revoked"):
        roster.signing_key("a", key_id, live=True)
    with pytest.raises(Denied, match=r"principal\.revoked"):
        roster.recipient_key("a")
    with pytest.raises(Denied, match=r"principal\.unknown"):
        roster.signing_key("b", key_id, live=False)
    with pytest.raises(Denied, match=r"principal\.unknown"):
        roster.recipient_key("stranger")


def test_a_successor_cannot_move_to_another_trust_domain(authority):
    with pytest.raises(Denied, match=r"roster\.untrusted"):
        authority.roster.updated(successor(authority, trust_domain="elsewhere.example"))


def test_there_is_no_key_for_an_authority_that_the_roster_does_not_name(authority):
    other = Deployment({}).authority.sign(time.time())
    with pytest.raises(Denied, match=r"authority\.unknown"):
        authority.roster.authority_key(other.authority)


@pytest.mark.parametrize(
    ("where", "field", "value"),
    [
        ("roster", "trust_domain", None),
        ("roster", "version", "9"),
        ("roster", "issued", 1.5),
        ("roster", "fresh_until", float("inf")),
        ("roster", "epoch", True),
        ("roster", "eras", ()),
        ("roster", "members", []),
        ("roster", "members", {b"a": Member()}),
        ("era", "roster_key", bytes(31)),
        ("era", "endorsement", None),
        ("era", "attribute_key", "key"),
        ("era", "first_epoch", "1"),
        ("member", "enrolment", "1"),
        ("member", "revoked", None),
        ("member", "signing", [(bytes(31), 1)]),
        ("member", "signing", [(bytes(32), "1")]),
        ("member", "signing", []),
        ("member", "recipient", b""),
        ("member", "hosts", [1]),
        ("member", "changed", None),
    ],
)
def test_a_signed_roster_with_a_field_of_the_wrong_shape_is_refused(authority, where, field, value):
    contents, change = authority.roster.contents, {field: value}
    if where == "era":
        change = {"eras": [contents.eras[0]._replace(**change)]}
    elif where == "member":
        change = {"members": {"a": contents.members["a"]._replace(**change)}}
    with pytest.raises(InputError, match="damaged"):
        contents._replace(**change).signed_by(authority.roster_key)


def test_a_serial_that_is_no_text_and_a_short_signature_are_damage(authority):
    outer = cbor2.loads(authority.roster.to_bytes())[2]
    body = pack("roster body", cbor2.loads(outer["body"])[2] | {"revoked_certificates": [b"7"]})
    for change in ({"body": body, "signature": authority.roster_key.sign(b"roster", body)}, {"signature": bytes(63)}):
        with pytest.raises(InputError, match="damaged"):
            Roster(pack("roster", outer | change))
