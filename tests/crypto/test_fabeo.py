from itertools import combinations, product

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from py_arkworks_bls12381 import GT, G1Point, G2Point

from partseal.crypto import fabeo, gt
from partseal.crypto.fabeo import AttributeKey, MasterKey, PublicKey, decapsulate, encapsulate, epoch_attribute
from partseal.model.errors import Denied, Malformed, TooLarge
from partseal.model.formula import FormulaError, all_of, any_of, atom, parse

MASTER, PUBLIC = fabeo.setup()
REPEATING = parse("(x:a AND x:b) OR (x:c AND (x:a OR x:b))")

formulas = st.recursive(
    st.sampled_from("abcde").map(lambda value: atom("x", value)),
    lambda inner: st.builds(
        lambda join, each: join(each), st.sampled_from([all_of, any_of]), st.lists(inner, min_size=2)
    ),
    max_leaves=10,
)


def key_for(values, epochs=(1,)):
    return fabeo.issue(MASTER, [*(f"x:{value}" for value in values), *map(epoch_attribute, epochs)])


@pytest.fixture
def no_pairings(monkeypatch):
    monkeypatch.setattr(fabeo, "GT", None)


@settings(max_examples=60)
@given(formulas, st.sets(st.sampled_from("abcde")))
def test_a_key_opens_exactly_the_formulas_that_it_satisfies(formula, values):
    secret, ciphertext = encapsulate(PUBLIC, formula, 1)
    key = key_for(values)
    if formula.satisfied_by(key.attributes):
        assert decapsulate(PUBLIC, key, formula, 1, ciphertext) == secret
    else:
        # Claiming the missing attributes gets past the bookkeeping, so the algebra has to refuse.
        claimed = AttributeKey(key.root, key.blind, {**dict.fromkeys(formula.leaves(), key.root), **key.pieces})
        for attempt in (key, claimed):
            with pytest.raises(Denied):
                decapsulate(PUBLIC, attempt, formula, 1, ciphertext)


@pytest.mark.parametrize(
    ("formula", "first", "second"), [(parse("x:a AND x:b"), "a", "b"), (REPEATING, "a", "b"), (REPEATING, "c", "a")]
)
def test_two_keys_that_each_fail_still_fail_when_their_pieces_are_mixed(formula, first, second):
    secret, ciphertext = encapsulate(PUBLIC, formula, 1)
    assert decapsulate(PUBLIC, key_for(first + second), formula, 1, ciphertext) == secret
    keys = key_for(first), key_for(second)
    for root, blind, epoch in product(keys, repeat=3):
        pieces = {**keys[0].pieces, **keys[1].pieces, "epoch 1": epoch.pieces["epoch 1"]}
        with pytest.raises(Denied):
            decapsulate(PUBLIC, AttributeKey(root.root, blind.blind, pieces), formula, 1, ciphertext)


@pytest.mark.parametrize("one_t", [False, True], ids=["as built", "control: one t for all leaves"])
def test_the_leaves_of_a_repeated_attribute_do_not_cancel(one_t, monkeypatch):
    if one_t:
        leaves = fabeo._leaves
        monkeypatch.setattr(fabeo, "_leaves", lambda *given: [(attribute, 0) for attribute, _ in leaves(*given)])
    _, ciphertext = encapsulate(PUBLIC, REPEATING, 1)
    key = key_for("c")
    assert REPEATING.text == "(x:a OR x:b) AND x:c OR x:a AND x:b"
    c0, d0 = (G2Point.from_compressed_bytes(ciphertext[32 + 96 * j :][:96]) for j in range(2))
    a1, b1, c, a2, b2, epoch = (G1Point.from_compressed_bytes(ciphertext[-48 * i :][:48]) for i in range(6, 0, -1))
    root, blind = G1Point.from_compressed_bytes(key.root), G2Point.from_compressed_bytes(key.blind)
    own = {name: G1Point.from_compressed_bytes(piece) for name, piece in key.pieces.items()}
    # These shares add up to s, and under one t the terms in H(a) and H(b) drop out.
    shares = (a1 + c) + (b1 + c) - (a2 + b2) + epoch
    blinding = GT.multi_pairing([root, -shares, own["x:c"] + own["x:c"] + own["epoch 1"]], [c0, blind, d0])
    recovered = fabeo._encapsulate(PUBLIC, REPEATING, 1, b"", fabeo._mask(ciphertext[:32], blinding))[1] == ciphertext
    assert recovered == one_t


def test_every_set_of_attributes_meets_a_repeating_formula_as_its_logic_says():
    secret, ciphertext = encapsulate(PUBLIC, REPEATING, 1)
    for values in (each for size in range(4) for each in combinations("abc", size)):
        if len(values) >= 2:
            assert decapsulate(PUBLIC, key_for(values), REPEATING, 1, ciphertext) == secret
        else:
            with pytest.raises(Denied):
                decapsulate(PUBLIC, key_for(values), REPEATING, 1, ciphertext)


def test_a_revoked_key_cannot_borrow_a_later_epoch():
    formula = parse("x:a")
    secret, ciphertext = encapsulate(PUBLIC, formula, 2)
    revoked, other = key_for("a"), key_for("b", epochs=(1, 2))
    assert decapsulate(PUBLIC, key_for("a", epochs=(1, 2)), formula, 2, ciphertext) == secret
    for key in (revoked, AttributeKey(revoked.root, revoked.blind, {**other.pieces, **revoked.pieces})):
        with pytest.raises(Denied):
            decapsulate(PUBLIC, key, formula, 2, ciphertext)


def test_no_formula_can_spell_an_epoch():
    assert ":" not in epoch_attribute(7)
    with pytest.raises(FormulaError):
        parse(epoch_attribute(7))


def test_the_authority_the_context_and_unused_leaves_are_all_bound():
    formula = parse("x:a OR x:b")
    secret, ciphertext = encapsulate(PUBLIC, formula, 1, b"here")
    key = key_for("a")
    assert decapsulate(PUBLIC, key, formula, 1, ciphertext, b"here") == secret
    unused_changed = ciphertext[:-96] + G1Point().to_compressed_bytes() + ciphertext[-48:]
    for public, text, data, context in [
        (fabeo.setup()[1], "x:a OR x:b", ciphertext, b"here"),
        (PUBLIC, "x:a OR x:c", ciphertext, b"here"),
        (PUBLIC, "x:a OR x:b", ciphertext, b"there"),
        (PUBLIC, "x:a OR x:b", unused_changed, b"here"),
    ]:
        with pytest.raises(Denied):
            decapsulate(public, key, parse(text), 1, data, context)


BAD_G1 = {
    "identity": G1Point.identity().to_compressed_bytes(),
    "off the curve": b"\x80" + (1).to_bytes(47),
    "outside the subgroup": b"\x80" + (4).to_bytes(47),
}
BAD_G2 = {"identity": G2Point.identity().to_compressed_bytes(), "not in the group": b"\x80" + (2).to_bytes(95)}
ONE_LEAF = encapsulate(PUBLIC, parse("x:a"), 1)[1]


@pytest.mark.parametrize(
    ("start", "point"),
    [pytest.param(start, point, id=f"{start} {why}") for start in (32, 128) for why, point in BAD_G2.items()]
    + [pytest.param(start, point, id=f"{start} {why}") for start in (224, 272) for why, point in BAD_G1.items()],
)
def test_a_bad_point_is_refused_before_any_pairing(start, point, no_pairings):
    with pytest.raises(Denied):
        decapsulate(PUBLIC, key_for("a"), parse("x:a"), 1, ONE_LEAF[:start] + point + ONE_LEAF[start + len(point) :])


def test_sizes_are_checked_before_any_pairing(no_pairings):
    wide = any_of(atom("x", str(number)) for number in range(65))
    with pytest.raises(TooLarge):
        decapsulate(PUBLIC, key_for("1"), wide, 1, bytes(fabeo.ciphertext_size(wide)))
    with pytest.raises(Denied):
        decapsulate(PUBLIC, key_for("a"), parse("x:a"), 1, ONE_LEAF + ONE_LEAF[-48:])


def test_keys_work_after_being_stored():
    master, public = MasterKey.from_bytes(MASTER.to_bytes()), PublicKey.from_bytes(PUBLIC.to_bytes())
    key = AttributeKey.from_bytes(fabeo.issue(master, ["rôle:médecin", epoch_attribute(3)]).to_bytes())
    secret, ciphertext = encapsulate(public, parse("Rôle:Médecin"), 3)
    assert decapsulate(PUBLIC, key, parse("rôle:médecin"), 3, ciphertext) == secret


@pytest.mark.parametrize("key", [MASTER, PUBLIC, key_for("a")], ids=["master", "public", "attribute"])
def test_a_damaged_or_newer_key_is_refused(key):
    data = key.to_bytes()
    with pytest.raises(Malformed, match="damaged"):
        key.from_bytes(data[:-1])
    with pytest.raises(Malformed, match="version 2"):
        key.from_bytes(data[:1] + b"\x02" + data[2:])


def test_nothing_is_sealed_to_a_public_key_of_the_wrong_order():
    with pytest.raises(Malformed):
        encapsulate(PublicKey(bytes.fromhex(str(GT.one()))), parse("x:a"), 1)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        pytest.param(PublicKey, [bytes(gt.SIZE - 1)], id="short element"),
        pytest.param(PublicKey, [bytes(gt.SIZE + 1)], id="long element"),
        pytest.param(PublicKey, ["x" * gt.SIZE], id="element as text"),
        pytest.param(PublicKey, [bytes(gt.SIZE), b""], id="one field more"),
        pytest.param(MasterKey, [b"\x01" * 31], id="short scalar"),
        pytest.param(MasterKey, [(1).to_bytes(33)], id="long scalar"),
        pytest.param(MasterKey, [bytes(32)], id="zero"),
        pytest.param(MasterKey, [gt.ORDER.to_bytes(32)], id="the order"),
        pytest.param(AttributeKey, [bytes(47), bytes(96), []], id="short root"),
        pytest.param(AttributeKey, [bytes(48), bytes(48), []], id="short blind"),
        pytest.param(AttributeKey, [bytes(48), bytes(96), [["x:a", bytes(49)]]], id="long piece"),
        pytest.param(AttributeKey, [bytes(48), bytes(96), [[b"x:a", bytes(48)]]], id="attribute as bytes"),
        pytest.param(AttributeKey, [bytes(48), bytes(96), [["x:a"]]], id="no piece"),
    ],
)
def test_a_stored_key_with_a_field_of_the_wrong_shape_is_refused(kind, fields):
    with pytest.raises(Malformed, match="damaged"):
        kind.from_bytes(cbor2.dumps([1, *fields]))
