import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.crypto import body, fabeo, labels
from partseal.crypto import sealer as sealing
from partseal.crypto.envelope import Envelope
from partseal.crypto.keyring import Keyring
from partseal.crypto.sealer import Sealer, release_key
from partseal.model.errors import Denied, Malformed, Refused, TooLarge
from partseal.model.formula import all_of, atom, parse
from partseal.model.label import Label
from partseal.model.part import Part
from tests.support.keys import Deployment
from tests.support.sealing import CAST, LABEL, NOTE, READERS, flips, forged, refused, seal, sealer, stored

INTAKE, READER = sealer("intake"), sealer("radiologist")

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)
contents = {"text": st.text(), "url": st.text(), "raw": st.binary(), "data": json_values}
parts = st.one_of(
    st.builds(
        Part, st.just(kind), content, *[st.none() | st.text()] * 2, st.none() | st.dictionaries(st.text(), json_values)
    )
    for kind, content in contents.items()
)


@pytest.fixture
def pairings(monkeypatch):
    """Counts decapsulations."""
    calls, real = [], fabeo.decapsulate
    monkeypatch.setattr(fabeo, "decapsulate", lambda *given: calls.append(1) or real(*given))
    return calls


@given(parts, st.sampled_from([READERS, None]))
def test_a_reader_gets_exactly_the_part_that_was_sealed(part, formula):
    envelope = seal(part, by=INTAKE, formula=formula)
    assert stored(envelope) == envelope
    assert READER.open(stored(envelope)) == part


@pytest.mark.parametrize("formula", [READERS, None], ids=["sealed", "clear"])
@pytest.mark.parametrize(
    "edge", [0, 64, 1024, 4096, 16384 - 32, 65536 - 32, 65536, 131072, (1 << 20) - 33, (1 << 20) - 1113]
)
def test_content_that_looks_like_padding_survives_at_every_boundary(edge, formula):
    for length in range(max(edge - 1, 0), edge + 2):
        for ending in (b"\x80", b"\x00", b"\x80\x00"):
            part = Part("raw", (ending * length)[:length])
            assert READER.open(stored(seal(part, by=INTAKE, formula=formula))) == part


def test_metadata_larger_than_a_chunk_survives():
    part = NOTE._replace(metadata={"long": "x" * 300_000})
    assert READER.open(stored(seal(part))) == part


def test_nothing_of_the_part_shows_outside_the_seal():
    part = Part("url", "https://pacs.example/jane", "image/x-secret", "jane-doe.dcm", {"ward": "oncology"})
    envelope = seal(part)
    for secret in ("pacs.example", "x-secret", "jane-doe", "oncology"):
        assert secret.encode() not in envelope.to_bytes()
        assert secret not in repr(seal(part, formula=None))


def test_short_answers_all_have_one_length():
    sealed = [seal(Part("text", text), by=INTAKE) for text in ("", "no", "yes", "x" * 63)]
    assert {(each.statement.size, len(each.to_bytes())) for each in sealed} == {(64, len(sealed[0].to_bytes()))}


@pytest.mark.parametrize(("length", "stated"), [(63, 64), (64, 100), (100, 100), (101, 128)])
def test_rounding_never_decides_whether_a_part_is_too_large(length, stated):
    envelope = seal(Part("raw", bytes(length)), label=LABEL._replace(max_size=100))
    assert envelope.statement.size == stated
    assert len(READER.open(envelope).content) == length


@pytest.mark.parametrize("size", [64, 10_000])
def test_content_must_bear_out_the_stated_size(size, monkeypatch):
    with monkeypatch.context() as dishonest:
        dishonest.setattr(body, "stated_size", lambda *_: size)
        envelope = seal(Part("raw", bytes(5000)))
    with refused("part.tampered"):
        READER.open(envelope)


@pytest.mark.parametrize("name", ["billing", "gateway", "intake"])
def test_no_other_principal_opens_it_not_even_its_sealer(name):
    envelope = seal(by=INTAKE)
    other = INTAKE if name == "intake" else sealer(name)
    other.verify(envelope)
    assert not other.can_open(envelope)
    with refused("part.unopenable"):
        other.open(envelope)


@pytest.mark.parametrize(
    ("formula", "recipient", "readers"),
    [
        (READERS, None, {"radiologist", "colleague"}),
        (None, "billing", {"billing"}),
        (READERS, "radiologist", {"radiologist"}),
        (READERS, "billing", set()),
    ],
)
def test_a_formula_and_a_recipient_must_both_hold(formula, recipient, readers):
    envelope = stored(seal(formula=formula, end_to_end=recipient))
    assert (envelope.formula, envelope.end_to_end) == (formula, recipient)
    for name in CAST:
        assert sealer(name).can_open(envelope) == (name in readers)
        if name in readers:
            assert sealer(name).open(envelope) == NOTE
        else:
            with refused("part.unopenable"):
                sealer(name).open(envelope)


def test_the_secret_depends_on_both_halves():
    locked = seal(end_to_end="radiologist").encapsulation
    halves = [(b"a" * 32, b"b" * 32), (b"a" * 32, b"c" * 32), (b"c" * 32, b"b" * 32)]
    assert len({locked._combine(*each) for each in halves}) == 3


def test_an_encapsulation_is_opened_once_for_many_parts(pairings):
    sender, reader = sealer("intake"), sealer("radiologist")
    assert [reader.open(stored(seal(by=sender))) for _ in range(3)] == [NOTE] * 3
    assert len(pairings) == 1


def test_an_encapsulation_is_not_reused_past_its_period(monkeypatch):
    monkeypatch.setattr(sealing, "REUSE_SECONDS", 0)
    sender = sealer("intake")
    assert seal(by=sender).encapsulation != seal(by=sender).encapsulation


def test_a_part_key_opens_one_part_only():
    region = seal(by=INTAKE, region_kinds=("face",))
    first, twin = (seal(by=INTAKE, attachments=(region,)) for _ in range(2))
    key, outsider = INTAKE.part_key(first), sealer("thumbnailer")
    assert key == READER.part_key(first)
    assert outsider.open(first, key=key) == NOTE
    for envelope, tried in [(twin, key), (region, key), (first, key[:16]), (first, b"")]:
        with refused("part.unopenable"):
            outsider.open(envelope, key=tried)


def test_signing_anothers_ciphertext_under_a_lax_label_gets_a_useless_key():
    victim = seal(by=INTAKE)
    copy = forged(victim, sealer("billing"), origin="billing", signer="billing", label=Label(emergency=(READERS,)))
    READER.verify(copy)
    (attribute_key,) = READER.keyring.attribute_keys(copy.authority, copy.epoch)
    released = release_key(READER.keyring.roster, attribute_key, copy)
    for envelope in (copy, victim):
        with refused("part.unopenable"):
            READER.open(envelope, key=released)
    with refused("part.unopenable"):
        INTAKE.part_key(copy)


def test_the_authority_releases_a_key_from_the_head_alone_but_never_end_to_end():
    envelope, roster = seal(), READER.keyring.roster
    (key,) = READER.keyring.attribute_keys(envelope.authority, envelope.epoch)
    head = Envelope.from_head(envelope.head_bytes())
    assert head.body == b""
    assert sealer("billing").open(envelope, key=release_key(roster, key, head)) == NOTE
    with refused("part.unopenable"):
        release_key(roster, key, seal(end_to_end="radiologist"))
    with refused("signature.invalid"):
        release_key(roster, key, forged(envelope, None, label=Label(emergency=(READERS,))))


def test_a_flipped_byte_anywhere_is_refused_before_any_pairing(pairings):
    envelope = seal(by=INTAKE, end_to_end="radiologist", attachments=(seal(by=INTAKE, region_kinds=("face",)),))
    data = READER.hand_over(envelope, "radiologist", ("colleague",)).to_bytes()
    reader = sealer("radiologist")
    reader.verify(Envelope.from_bytes(data))
    for changed in flips(data):
        with pytest.raises(Refused):
            reader.open(Envelope.from_bytes(changed))
    assert not pairings


def test_every_truncation_and_any_extension_is_refused():
    data = seal(by=INTAKE, attachments=(seal(by=INTAKE),)).to_bytes()
    for changed in (*(data[:length] for length in range(len(data))), data + b"\0", data + data):
        with pytest.raises(Malformed):
            Envelope.from_bytes(changed)


def test_reordered_or_dropped_chunks_are_refused_even_when_the_origin_signs_them():
    envelope = seal(Part("raw", os.urandom(60_000)), by=INTAKE)
    start, first, second, rest = (
        envelope.body[a:b] for a, b in [(0, 16456), (16456, 32856), (32856, 49256), (49256, None)]
    )
    for changed in (start + second + first + rest, start + first + rest, start + first + second):
        with refused("part.tampered"):
            READER.open(replace(envelope, body=changed))
        with refused("part.unopenable"):
            READER.open(forged(envelope, INTAKE, body=changed))


def test_a_reader_cannot_forge_content_with_the_key_that_it_knows():
    envelope, pieces = seal(by=INTAKE), []
    body.write(READER.part_key(envelope), body.describe(NOTE), [b"no fracture"], pieces.append)
    with refused("part.tampered"):
        sealer("colleague").open(replace(envelope, body=b"".join(pieces)))
    with refused("signature.invalid"):
        sealer("colleague").open(forged(envelope, None, body=b"".join(pieces)))


@pytest.mark.parametrize(
    "change",
    [
        {"label": LABEL._replace(confidentiality="low")},
        {"label": Label()},
        {"origin": "billing"},
        {"to": ("billing",)},
        {"purpose": "marketing"},
        {"message_id": "m-2"},
        {"filtered": False},
        {"size": 1},
    ],
    ids=["lowered label", "stripped label", "origin", "recipient", "purpose", "message", "filtered", "size"],
)
def test_no_field_of_a_statement_can_be_changed(change, pairings):
    envelope, reader = seal(by=INTAKE), sealer("radiologist")
    reader.verify(forged(envelope, None))
    with refused("signature.invalid"):
        reader.open(forged(envelope, None, **change))
    assert not pairings


def test_nobody_can_sign_in_anothers_name():
    with refused("principal.unknown"):
        READER.verify(forged(seal(), sealer("billing")))
    with pytest.raises(ValueError, match="real signer"):
        seal(by=sealer("billing"), signer="intake")


def test_a_weaker_encapsulation_cannot_be_swapped_in():
    envelope = seal(by=INTAKE)
    for other in (seal(formula=parse("org:mercy")).encapsulation, None):
        with refused("part.tampered"):
            READER.verify(stored(replace(envelope, encapsulation=other)))


def test_a_change_to_a_public_part_is_seen_by_a_node_without_keys():
    data = seal(formula=None).to_bytes()
    assert b"left radius" in data
    with refused("part.tampered"):
        sealer("gateway").verify(Envelope.from_bytes(data.replace(b"left", b"LEFT")))


def test_only_an_addressed_recipient_passes_a_part_on():
    envelope = seal(to=("coordinator",))
    passed = sealer("coordinator").hand_over(envelope, "coordinator", ("radiologist",))
    twice = stored(READER.hand_over(passed, "radiologist", ("colleague",)))
    assert (twice.id, twice.holders, twice.last_sender) == (envelope.id, ("colleague",), "radiologist")
    assert sealer("colleague").open(twice) == NOTE

    node = sealer("gateway")
    with refused("part.not-yours"):
        node.hand_over(envelope, "gateway", ("billing",))
    # The same signature, made by a node that skips that check.
    pretence = replace(
        envelope, signed=envelope.signed._replace(statement=envelope.statement._replace(to=("gateway",)))
    )
    with refused("part.not-yours"):
        READER.verify(stored(node.hand_over(pretence, "gateway", ("billing",))))
    with refused("part.not-yours"):
        READER.verify(replace(twice, handovers=twice.handovers[1:]))
    with refused("signature.invalid"):
        READER.verify(replace(seal(to=("coordinator",)), handovers=passed.handovers))


def test_a_part_is_handed_over_a_bounded_number_of_times():
    envelope = seal()
    for _ in range(32):
        envelope = READER.hand_over(envelope, "radiologist", ("radiologist",))
    with pytest.raises(TooLarge):
        READER.hand_over(envelope, "radiologist", ("radiologist",))
    with pytest.raises(TooLarge):
        stored(replace(envelope, handovers=envelope.handovers * 2))


def test_attachments_cannot_be_dropped_swapped_changed_or_stolen():
    face, plate = (seal(by=INTAKE, region_kinds=(kind,)) for kind in ("face", "plate"))
    photo = seal(by=INTAKE, attachments=(face, plate))
    assert [each.statement.region_kinds for each in stored(photo).attachments] == [("face",), ("plate",)]
    for attachments in [(), (face,), (plate, face), (face, replace(plate, body=face.body))]:
        with refused("part.tampered"):
            READER.verify(replace(photo, attachments=attachments))
    for carrier in (seal(by=sealer("billing"), attachments=(face,)), seal(by=INTAKE, attachments=(photo,))):
        with refused("part.tampered"):
            READER.verify(carrier)


def test_a_revocation_counts_at_once_for_traffic_and_loses_nothing_stored():
    deployment = Deployment({name: CAST[name] for name in ("intake", "radiologist", "colleague", "gateway")})
    before = {name: Sealer(keyring) for name, keyring in deployment.keyrings().items()}
    own, spoken_for = seal(by=before["colleague"]), seal(by=before["gateway"], origin="colleague")
    handed = before["gateway"].hand_over(seal(by=before["intake"], to=("colleague",)), "colleague", ("radiologist",))
    assert [before["radiologist"].open(each) for each in (own, spoken_for, handed)] == [NOTE] * 3

    deployment.authority.revoke("colleague")
    deployment.add("newcomer", CAST["radiologist"])
    after = {name: Sealer(keyring) for name, keyring in deployment.keyrings().items()}
    for envelope in (own, spoken_for, handed):
        with refused("principal.revoked"):
            after["radiologist"].open(envelope)
        assert after["newcomer"].open(envelope, live=False) == NOTE
    later = seal(by=after["intake"])
    assert after["radiologist"].open(later) == NOTE
    with refused("part.unopenable"):
        after["colleague"].open(later)
    with pytest.raises(Denied):
        seal(by=after["intake"], end_to_end="colleague")


def test_a_failed_opening_poisons_no_cache():
    envelope = seal()
    keyring = READER.keyring
    (good,) = keyring.attribute_keys(envelope.authority, envelope.epoch)
    keys = [fabeo.AttributeKey(good.pieces["org:mercy"], good.blind, good.pieces)]
    reader = Sealer(Keyring(keyring.secrets, keyring.roster, {envelope.authority: keys}))
    with refused("part.unopenable"):
        reader.open(envelope)
    keys[0] = good
    assert reader.open(envelope) == NOTE


def test_nothing_is_sealed_that_no_reader_would_accept():
    wide = all_of(atom("x", str(number)) for number in range(65))
    for change in ({"formula": wide}, {"label": Label(seal_to=wide)}, {"to": ("x" * 200_000,)}):
        with pytest.raises(TooLarge):
            seal(**change)
    for part in (Part("text", "\ud800"), Part("data", 2**70), Part("text", "", filename="\ud800")):
        with pytest.raises(Malformed):
            seal(part)


def test_every_field_of_a_label_is_stored():
    assert sorted(labels.FIELDS) == sorted(Label._fields)
    words, formulas = ("a", "b"), (parse("x:a"), parse("x:b OR x:c"))
    by_type = {bool: True, tuple: words}
    label = Label(**{name: by_type.get(type(default)) for name, default in Label._field_defaults.items()})._replace(
        **dict.fromkeys(("senders", "nodes", "readers", "emergency", "every_reader"), formulas),
        **dict.fromkeys(("taints", "security"), ('[1,"",{"confidentiality":"low"},[]]',)),
        confidentiality="low",
        purposes=(),
        regions=(("face", READERS),),
        max_size=0,
        seal_to=READERS,
    )
    assert stored(seal(label=label)).statement.label == label


@pytest.mark.parametrize(
    "plain",
    [
        b"",
        b"\xff\xff\xff\xff" + bytes(100),
        body.describe(NOTE),
        body.describe(NOTE) + bytes(64),
        body.describe(NOTE) + b"\x80",
        body.describe(NOTE)[:-1] + b"x" + b"\x80".ljust(64, b"\0"),
        body.describe(NOTE) + b"\xff\x80".ljust(64, b"\0"),
        body.describe(Part("data", None)) + b"{\x80".ljust(64, b"\0"),
        body.describe(Part("text", "", metadata=[1])) + b"\x80".ljust(64, b"\0"),
        b"\0\0\0\x05\x84\x20\xf6\xf6\xf6".ljust(32, b"\0") + b"\x80".ljust(64, b"\0"),
    ],
    ids=lambda plain: sha256(plain).hexdigest()[:6],
)
def test_a_signed_body_of_the_wrong_shape_is_refused(plain):
    with refused("part.unopenable"):
        READER.open(forged(seal(by=INTAKE, formula=None), INTAKE, body=plain))


def test_threads_share_a_sealer():
    sender, reader = sealer("intake"), sealer("radiologist")
    texts = [Part("text", str(number)) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda part: reader.open(seal(part, by=sender)), texts)) == texts


@pytest.mark.parametrize("length", [0, 23, 24, 255, 256, 65535, 65536])
@pytest.mark.parametrize("letter", ["m", "é"])
def test_a_header_holds_a_message_id_of_any_length(length, letter):
    message_id = letter * (length // len(letter.encode()))
    assert stored(seal(by=INTAKE, message_id=message_id)).statement.message_id == message_id


@pytest.mark.parametrize(
    ("message_id", "error"), [("m" * (128 << 10), TooLarge), ("\ud800", Malformed)], ids=["long", "no text"]
)
def test_a_message_id_that_no_reader_would_take_is_not_sealed(message_id, error):
    with pytest.raises(error):
        seal(by=INTAKE, message_id=message_id)


@pytest.mark.parametrize("secret", [{"filename": "doe.txt"}, {"metadata": {"a": 1}}, {"media_type": "a/b; name=doe"}])
def test_what_describes_a_part_is_not_kept_in_a_cache(secret):
    body._bare_descriptor.cache_clear()
    seal(Part("text", "", **secret), by=INTAKE)
    assert body._bare_descriptor.cache_info().currsize == 0
