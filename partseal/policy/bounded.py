"""JSON Schemas that only so many values fit, and how much those values can say.

The count is never too low. A keyword that it ignores can only make fewer values fit, and any other is refused.
"""

import math
from collections.abc import Callable
from typing import Any

from partseal.model.part import Json
from partseal.policy.document import shown
from partseal.policy.source import BadValue, closest

MAX_BITS = 1 << 16

_CHARACTERS = 0x110000
# In the order in which they are checked, so that a value that is too long is turned down before it is searched.
_KEYWORDS = (
    *("type", "maxLength", "maxItems", "additionalProperties", "const", "enum", "required", "minLength", "minItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "properties", "items", "anyOf"),
    *("oneOf", "uniqueItems", "pattern", "title", "description"),
)


def checked(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with its keywords in order, or raise BadValue if it is not valid or has no bound."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        place = ".".join(map(shown, error.path))
        raise BadValue(f"{place} is not valid JSON Schema: {shown(error.message, 160)}") from None
    ordered = _ordered(schema, "")
    bits(ordered)
    return ordered


def bits(schema: dict[str, Any]) -> int:
    """Return what one value in canonical form can say, rounded up. That it was sent at all counts for one bit."""
    return max(1, (_count(schema, "") - 1).bit_length())


def validator(schema: dict[str, Any]) -> Callable[[Json], bool]:
    from jsonschema import Draft202012Validator

    return Draft202012Validator(schema).is_valid


def canonical(value: Json) -> Json:
    """Return the value without what a schema cannot see: the order of its keys, and the spelling of its numbers."""
    if isinstance(value, dict):
        return {key: canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [canonical(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _ordered(schema: Any, place: str) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise _unbounded(place, "give it a type or an enum")
    for key in schema.keys() - {*_KEYWORDS}:
        meant = closest(key, known := {each.lower(): each for each in _KEYWORDS})
        raise BadValue(f'"{shown(key)}" is not a keyword that a release may use', meant and known[meant])
    found = {key: schema[key] for key in _KEYWORDS if key in schema}
    if "properties" in found:
        found["properties"] = {key: _ordered(each, f"{place}.{key}") for key, each in found["properties"].items()}
    if "items" in found:
        found["items"] = _ordered(found["items"], f"{place}[]")
    if found.get("additionalProperties", False) is not False:
        raise _unbounded(place, "give it additionalProperties: false")
    return found | {key: [_ordered(each, place) for each in found[key]] for key in ("anyOf", "oneOf") if key in found}


def _count(schema: dict[str, Any], place: str) -> int:
    if "const" in schema or "enum" in schema:
        return 1 if "const" in schema else len(schema["enum"])
    if arms := schema.get("anyOf") or schema.get("oneOf"):
        return sum(_count(arm, place) for arm in arms)
    if not (types := schema.get("type")):
        raise _unbounded(place, "give it a type or an enum")
    count = sum(_of_type(each, schema, place) for each in ([types] if isinstance(types, str) else types))
    if count.bit_length() > MAX_BITS:
        raise _too_wide(place)
    return count


def _of_type(kind: str, schema: dict[str, Any], place: str) -> int:
    match kind:
        case "null":
            return 1
        case "boolean":
            return 2
        case "integer":
            low = [math.ceil(schema["minimum"])] if "minimum" in schema else []
            low += [math.floor(schema["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in schema else []
            high = [math.floor(schema["maximum"])] if "maximum" in schema else []
            high += [math.ceil(schema["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in schema else []
            if not (low and high):
                raise _unbounded(place, "give it a minimum and a maximum")
            return max(0, int(min(high) - max(low)) + 1)
        case "string":
            if "maxLength" not in schema:
                raise _unbounded(place, "give it an enum, or a maxLength")
            return _sequences(_CHARACTERS, schema.get("minLength", 0), schema["maxLength"], place)
        case "array":
            if not {"items", "maxItems"} <= schema.keys():
                raise _unbounded(place, "give it items and maxItems")
            each = _count(schema["items"], f"{place}[]")
            return _sequences(each, schema.get("minItems", 0), schema["maxItems"], place)
        case "object":
            if "additionalProperties" not in schema:
                raise _unbounded(place, "give it additionalProperties: false")
            # Leaving a key out says something too.
            required, keys = schema.get("required", ()), schema.get("properties", {})
            return math.prod(_count(each, f"{place}.{key}") + (key not in required) for key, each in keys.items())
    raise _unbounded(place, "make it an integer with a minimum and a maximum, or give it an enum")


def _sequences(choices: int, shortest: float, longest: float, place: str) -> int:
    if longest * max(1, choices.bit_length()) > MAX_BITS:
        raise _too_wide(place)
    if choices < 2:
        return int(longest) + 1
    return max(0, int(choices ** (int(longest) + 1) - choices ** int(min(shortest, longest + 1))) // (choices - 1))


def _unbounded(place: str, advice: str) -> BadValue:
    return BadValue(f"{shown(place.lstrip('.')) or 'the value'} has no bound; {advice}")


def _too_wide(place: str) -> BadValue:
    return BadValue(
        f"{shown(place.lstrip('.')) or 'the value'} can carry too much; a bound is {MAX_BITS:,} bits at most"
    )
