import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.model.formula import MAX_DEPTH, MAX_LEAVES, MAX_LENGTH, FormulaError, all_of, any_of, atom, parse


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("Role:Billing and ORG:Mercy", "org:mercy AND role:billing"),
        ("a:1 OR b:2 AND c:3", "a:1 OR b:2 AND c:3"),
        ("(a:1 or b:2) AND c:3", "(a:1 OR b:2) AND c:3"),
        ("((a:1)) AND (a:1 AND b:2)", "a:1 AND b:2"),
        ('org : "St Mary\'s"', 'org:"st mary\'s"'),
        ("org:Cafe\u0301", "org:caf\u00e9"),
        ("机构:慈善\u00a0AND\n角色:医生", "机构:慈善 AND 角色:医生"),
        ("url:https://a.example/b", "url:https://a.example/b"),
    ],
)
def test_spellings_of_one_formula_have_one_canonical_text(typed, canonical):
    assert parse(typed).text == canonical


def test_and_binds_tighter_than_or():
    formula = parse("a:1 OR b:2 AND c:3")
    assert [formula.satisfied_by(held) for held in ({"a:1"}, {"b:2"}, {"b:2", "c:3"}, set())] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "cause", "offset"),
    [
        ("", "ends where", 0),
        ("a:1 AND", "ends where", 7),
        ("billing", "expected name:value", 0),
        ("a:1 b:2", "expected AND or OR", 4),
        ("a:1 AND NOT b:2", "no NOT", 8),
        ("(a:1", "never closed", 0),
        ("a:1)", "closes nothing", 3),
        ('a:""', "cannot be empty", 0),
        ("a:\x00", "control character", 0),
        ("org: AND role:x", "no value", 0),
        ("(" * (MAX_DEPTH + 1) + "a:1" + ")" * (MAX_DEPTH + 1), "nest", MAX_DEPTH),
        (" OR ".join(f"a:{n}" for n in range(MAX_LEAVES + 1)), "attributes", 0),
        ("a:" + "1" * MAX_LENGTH, "characters", 0),
    ],
)
def test_a_fault_is_named_with_its_place(text, cause, offset):
    with pytest.raises(FormulaError, match=cause) as raised:
        parse(text)
    assert raised.value.offset == offset


VALUES = st.text(st.characters(exclude_categories=("Cc", "Cs", "Zl", "Zp")), min_size=1, max_size=6).filter(str.strip)
ATOMS = st.builds(
    atom, st.sampled_from(["a", "b", "角色"]), VALUES | st.sampled_from(["and", "OR", '"', "\\", "x) OR (y:z"])
)
FORMULAS = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(lambda f: st.sampled_from([all_of(f), any_of(f)])),
    max_leaves=8,
)


@given(FORMULAS)
def test_no_value_can_change_the_meaning_of_its_formulas_text(formula):
    assert parse(formula.text) == formula


def test_an_empty_conjunction_is_no_formula():
    with pytest.raises(FormulaError):
        all_of([])
