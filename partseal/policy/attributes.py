"""From the attributes that a policy or a trusted issuer states to a Principal."""

from collections.abc import Mapping

from partseal.model.errors import InputError
from partseal.model.formula import Formula, FormulaError, atom, fold
from partseal.model.principal import LEVELS, Principal
from partseal.policy import grammar
from partseal.policy.document import shown
from partseal.policy.source import BadValue, closest

FIXED = ("clearance", "certified", "caches", "relays", "remembers", "speaks-for")
MAX_ATTRIBUTES = 256
MAX_VALUE = 256

_FLAGS = ("caches", "relays", "remembers")
_TRUTH = {"true": True, "yes": True, "on": True, "y": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "n": False, "0": False}


class BadAttributes(InputError):
    """`found` pairs each attribute that is wrong (None for the principal as a whole) with what is wrong."""

    def __init__(self, found: list[tuple[str | None, BadValue]]) -> None:
        super().__init__("; ".join(f"{shown(key)}: {error}" if key else str(error) for key, error in found))
        self.found = found


def principal_from(name: str, attributes: Mapping[str, object]) -> Principal:
    """Return the principal with these attributes, each a value or a list, or raise InputError."""
    found: list[tuple[str | None, BadValue]] = []
    held = {"clearance:public"}
    speaks_for: Formula | None = None
    try:
        name = _name(name)
    except BadValue as error:
        found.append((None, error))
    seen = set()
    for key, stated in attributes.items():
        kind = fold(key.strip()).replace("speaks_for", "speaks-for")
        try:
            if kind in seen:
                raise BadValue("duplicate key; letter case does not tell keys apart")
            seen.add(kind)
            values = _values(stated)
            if kind in _FLAGS and len(values) != 1:
                raise BadValue("expected true or false")
            if kind == "speaks-for":
                speaks_for = grammar.formula(values[0] if len(values) == 1 else None)
            else:
                held.update(*(_held(kind, fold(value.strip())) for value in values))
        except BadValue as error:
            found.append((key, error))
    if len(held) > MAX_ATTRIBUTES:
        found.append((None, BadValue(f"a principal may have at most {MAX_ATTRIBUTES} attributes")))
    if found:
        raise BadAttributes(found)
    return Principal(name, frozenset({*held, f"id:{name}"}), speaks_for=speaks_for)


def _name(text: str) -> str:
    name = grammar.word(text)
    # A principal's name is also a folder's name and a segment of a URL.
    if name.startswith(".") or "/" in name or "\\" in name:
        raise BadValue("a principal's name cannot start with a dot, or hold a slash")
    if name == "authority":
        raise BadValue("this name is kept for the key authority")
    return name


def _values(stated: object) -> list[str]:
    values = stated if isinstance(stated, list | tuple) else [stated]
    if not all(isinstance(value, str | int | float) for value in values):
        raise BadValue("expected a value, or a list of values")
    return [str(value) for value in values]


def _held(kind: str, value: str) -> list[str]:
    if kind == "id":
        raise BadValue("id is always the principal's own name, and cannot be given")
    if kind == "clearance":
        level = "moderate" if value == "medium" else value
        if level not in LEVELS:
            raise BadValue(f'"{shown(value)}" is not one of {", ".join(LEVELS)}', closest(value, LEVELS))
        return [f"clearance:{each}" for each in LEVELS[: LEVELS.index(level) + 1]]
    if kind in _FLAGS:
        if value not in _TRUTH:
            raise BadValue("expected true or false")
        return [f"{kind}:true"] if _TRUTH[value] else []
    if kind == "certified" and (value in _TRUTH or value == "none"):
        # Any certification opens `high` parts to a node, so "no" must not count as one.
        if _TRUTH.get(value):
            raise BadValue("name the certification, such as hipaa")
        return []
    if len(kind) + len(value) > MAX_VALUE:
        raise BadValue(f"an attribute may have at most {MAX_VALUE} characters")
    try:
        spelt = atom(kind, value).attribute
    except FormulaError as error:
        raise BadValue(str(error)) from None
    # `no` may be a truth value or Norway, so it answers to both.
    return [spelt, f"{kind}:{str(_TRUTH[value]).lower()}"] if value in ("yes", "no") else [spelt]
