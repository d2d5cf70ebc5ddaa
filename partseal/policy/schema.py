"""JSON Schemas for editors, made from the models that check the files.

They describe the usual spelling, with a scalar for a list and `yes` for true. `policy check` has the last word.
"""

from typing import Any

from pydantic import BaseModel

from partseal.model.principal import LEVELS
from partseal.policy.cases import CaseFile
from partseal.policy.grammar import PolicyFile

_VALUE = {"type": ["string", "number", "boolean"]}
_FLAG = {"enum": [True, False, "yes", "no"]}
_PRINCIPAL = {
    "type": ["object", "null"],
    "properties": {
        "clearance": {"enum": [*LEVELS, "medium"], "description": "The highest confidentiality that it may read."},
        "certified": {"$ref": "#/$defs/Values", "description": "Its certifications, such as hipaa."},
        "caches": {**_FLAG, "description": "It may store what passes through it."},
        "relays": {**_FLAG, "description": "It may be handed sealed parts that it cannot read, to pass on."},
        "remembers": {**_FLAG, "description": "It keeps what it reads, so all its contexts are one."},
        "speaks-for": {"type": "string", "description": "A formula: the plain peers whose parts it may sign."},
        "id": False,
    },
    "additionalProperties": {"$ref": "#/$defs/Values"},
}


def policy_schema() -> dict[str, Any]:
    schema = _schema(PolicyFile)
    schema["$defs"]["Values"] = {"anyOf": [_VALUE, {"type": "array", "items": _VALUE}]}
    schema["properties"]["principals"]["additionalProperties"] = _PRINCIPAL
    defined = schema["$defs"]
    defined["PassesOn"]["properties"]["destinations"]["additionalProperties"] = {"anyOf": [_PRINCIPAL, _VALUE]}
    for section, key in (("Declaration", "derived"), ("Release", "becomes")):
        stated = defined[section]["properties"][key]
        stated["anyOf"] = [{"const": "none"}, {"$ref": stated.pop("$ref")}]
    return schema


def cases_schema() -> dict[str, Any]:
    schema = _schema(CaseFile)
    schema["$defs"]["CaseRead"]["type"] = ["object", "string"]
    return schema


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_as_typed(model.model_json_schema())}


def _as_typed(schema: dict[str, Any]) -> dict[str, Any]:
    typed = {key: value for key, value in schema.items() if key not in ("title", "default")}
    for key in {"properties", "$defs"} & typed.keys():
        typed[key] = {name: _as_typed(each) for name, each in typed[key].items()}
    for key in {"items", "additionalProperties"} & typed.keys():
        typed[key] = _as_typed(typed[key]) if isinstance(typed[key], dict) else typed[key]
    if arms := typed.pop("anyOf", None):
        # The only unions are optional values, and a key with no value is an error.
        return {**_as_typed(arms[0]), **typed}
    if typed.get("type") == "array":
        about = {"description": typed.pop("description")} if "description" in typed else {}
        return {"anyOf": [typed["items"], typed], **about}
    return typed
