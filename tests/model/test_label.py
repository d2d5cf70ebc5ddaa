import pytest

from partseal.model.errors import Malformed
from partseal.model.formula import parse
from partseal.model.label import Facts, Label


def test_a_label_survives_its_plain_form():
    formula = parse("role:a OR role:b")
    label = Label(
        ("x",), (), "high", ("hipaa",), True, (formula,), purposes=(), regions=(("face", formula),), max_size=0
    )
    assert Label.from_dict(label.as_dict()) == label
    assert Label().as_dict() == {}


@pytest.mark.parametrize(
    "fields",
    [
        [],
        {"colour": 1},
        {"confidentiality": "secret"},
        {"no_cache": 1},
        {"max_size": True},
        {"readers": "a:1"},
        {"readers": ["("]},
    ],
)
def test_a_label_of_another_shape_is_refused(fields):
    with pytest.raises(Malformed):
        Label.from_dict(fields)


@pytest.mark.parametrize(
    ("stated", "sniffed", "types"),
    [
        ("image/png", ("image/png",), ("image/png",)),
        ("text/plain", ("image/png",), ("text/plain", "image/png")),
        ("application/octet-stream", ("image/png",), ("image/png",)),
        ("application/octet-stream", (), ("application/octet-stream",)),
    ],
)
def test_a_stated_type_counts_unless_it_says_nothing_of_a_part_that_was_recognised(stated, sniffed, types):
    assert Facts(stated, sniffed).types == types
