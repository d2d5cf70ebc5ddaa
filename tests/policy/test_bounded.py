import itertools
import json

import pytest

from partseal.policy import bounded
from partseal.policy.source import BadValue

FLAG = {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "bits"),
    [
        ({"const": "x"}, 1),
        ({"enum": [1, 2, 3, 4, 5]}, 3),
        ({"type": ["boolean", "null"]}, 2),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 256.5}, 8),
        ({"type": "string", "maxLength": 2}, 41),
        ({"type": "array", "items": FLAG, "minItems": 3, "maxItems": 3}, 3),
        ({"type": "array", "items": FLAG, "maxItems": 3}, 4),
        ({"type": "array", "items": {"const": 0}, "maxItems": 255}, 8),
        ({**CLOSED, "properties": {"a": FLAG, "b": FLAG}, "required": ["a", "b"]}, 2),
        ({**CLOSED, "properties": {"a": FLAG, "b": FLAG}}, 4),
        ({"anyOf": [FLAG, {"enum": ["a"]}]}, 2),
    ],
)
def test_lengths_and_absent_keys_count(schema, bits):
    assert bounded.bits(bounded.checked(schema)) == bits


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "string", "pattern": "^a$"},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": "integer", "minimum": 0},
        {"type": "object", "properties": {}},
        {"properties": {"a": FLAG}, "additionalProperties": False},
        {"type": "object", "additionalProperties": FLAG},
        {**CLOSED, "patternProperties": {".*": FLAG}},
        {**CLOSED, "properties": {"a": True}},
        {"type": "array", "items": FLAG},
        {"type": "array", "maxItems": 1, "items": FLAG, "prefixItems": [{}]},
        {"type": "array", "items": FLAG, "maxItems": 10**17},
        {"anyOf": [FLAG, {}]},
        {"$ref": "#", "enum": [1]},
        {"type": "bool"},
    ],
)
def test_a_schema_without_a_bound_is_refused(schema):
    with pytest.raises(BadValue):
        bounded.checked(schema)


def test_no_more_spellings_leave_than_were_counted():
    schema = bounded.checked({**CLOSED, "properties": {key: {"enum": [0, 1]} for key in "ab"}, "required": ["a", "b"]})
    values = [
        dict(zip(keys, each, strict=True))
        for keys in ("ab", "ba")
        for each in itertools.product([0, -0.0, 0.0, 1, 1.0, True], repeat=2)
    ]
    sent = {json.dumps(bounded.canonical(each)) for each in filter(bounded.validator(schema), values)}
    assert len(sent) == 2 ** bounded.bits(schema) == 4
