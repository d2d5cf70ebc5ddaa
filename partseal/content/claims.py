"""What a sender says of its own part, in the part's metadata. Errors name the key, and never repeat a value."""

from collections.abc import Mapping

from partseal.model.errors import InputError, Malformed
from partseal.model.formula import Formula, fold, parse
from partseal.model.label import Facts, Label
from partseal.model.part import Json
from partseal.model.principal import LEVELS

_KEYS = ("confidentiality", "compliance", "cache", "readers", "nodes")
_MAX_VALUES = 16
_MAX_CATEGORY = 128


def with_stated(facts: Facts, metadata: Mapping[str, Json]) -> Facts:
    """Add what a message's or an artifact's metadata states, which applies to each of its parts."""
    categories = tuple(sorted({*facts.categories, *read_categories(metadata.get("content_category"))}))
    claims = () if metadata.get("security") is None else (read_claim(metadata["security"]),)
    return facts._replace(categories=categories, claims=(*facts.claims, *claims))


def read_claim(security: Json) -> Label:
    """Return the label that a part's `security` asks for, or raise Malformed. A misspelt key is never ignored."""
    if not isinstance(security, dict):
        raise _bad("it must be an object")
    given = {fold(key): value for key, value in security.items()}
    if len(given) < len(security) or not given.keys() <= {*_KEYS}:
        raise _bad(f"it may have each of {', '.join(_KEYS)} once, and nothing else")
    levels = _choices(given, "confidentiality", (*LEVELS, "medium"))
    readers = _values(given.get("readers"), "security.readers")
    return Label(
        confidentiality=max(
            (level.replace("medium", "moderate") for level in levels), key=LEVELS.index, default="public"
        ),
        compliance=_choices(given, "compliance", ("hipaa",)),
        no_cache=bool(_choices(given, "cache", ("no-cache", "no-store"))),
        nodes=_formulas(_values(given.get("nodes"), "security.nodes"), "nodes"),
        readers=_formulas(tuple(text for text in readers if text != "recipient"), "readers"),
        end_to_end="recipient" in readers,
        own_readers=bool(readers),
    )


def read_categories(value: Json) -> tuple[str, ...]:
    categories = _values(value, "content_category")
    if any(len(category) > _MAX_CATEGORY for category in categories):
        raise Malformed("part.malformed", f"content_category may have at most {_MAX_CATEGORY} characters")
    return tuple(filter(None, categories))


def _values(value: Json, key: str) -> tuple[str, ...]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if len(values) > _MAX_VALUES or not all(isinstance(each, str) for each in values):
        raise Malformed("part.malformed", f"{key} must be a string, or a list of at most {_MAX_VALUES}")
    return tuple(sorted({fold(each.strip()) for each in values}))


def _choices(given: dict[str, Json], key: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    values = _values(given.get(key), f"security.{key}")
    if not {*values} <= {*choices}:
        raise _bad(f"{key} must be {' or '.join(choices)}")
    return values


def _formulas(texts: tuple[str, ...], key: str) -> tuple[Formula, ...]:
    try:
        return tuple(sorted({parse(text) for text in texts}))
    except InputError as error:
        raise _bad(f"{key}: {error}") from None


def _bad(cause: str) -> Malformed:
    return Malformed("part.malformed", f"security: {cause}")
