"""What agents say that they can process, kept for a while.

An entry is stored under the authenticated principal that sent it, whatever name its card bears. It holds media types
and limits alone, so a card can never give its agent a clearance, a certification or any other attribute.
"""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated

import orjson
from pydantic import Field, ValidationError

from partseal.model.errors import Denied, Malformed, Unavailable
from partseal.model.part import EXTENSION, Json
from partseal.model.principal import Principal
from partseal.policy.grammar import Section, media
from partseal.policy.source import BadValue
from partseal.protocols.a2a.card_forms import known_fields
from partseal.protocols.faults import Fault
from partseal.routing.capabilities import MAX_TYPES, Capabilities, Conversion, Limit, Types
from partseal.state import Store

LIFE = 300.0

_VERSION = 1
_MOST_RULES = 64
# Cards from before A2A asked for media types.
_OLD_MODES = {"text": "text/*", "data": "application/json", "json": "application/json", "file": "*/*"}
_OLD_MODES |= {kind: f"{kind}/*" for kind in ("image", "audio", "video")}


class _Stated(Section):
    """The `params` of partseal's extension, as far as they are about capabilities."""

    takes: Types = ()
    gives: Types = ()
    converts: Annotated[tuple[Conversion, ...], Field(max_length=_MOST_RULES)] = ()
    limits: Annotated[tuple[Limit, ...], Field(max_length=_MOST_RULES)] = ()


class Registry:
    def __init__(self, store: Store, life: float = LIFE) -> None:
        self.life = life
        self._store = store

    async def register(self, principal: Principal, card: Json) -> Capabilities:
        """Keep what the card states for `life` seconds, in place of what this principal stated before."""
        if not principal.known:
            raise Denied("principal.unknown", "only a principal of the policy can register")
        capabilities = read_card(card)
        await self._store.put(_key(principal.name), dump(capabilities), self.life)
        return capabilities

    async def capabilities(self, names: Iterable[str]) -> Mapping[str, Capabilities]:
        """Return what each of these has registered. One that has not, or not lately, is left out."""
        asked = [*names]
        entries = await asyncio.gather(*(self._store.read(_key(name)) for name in asked))
        return {name: load(entry[-1]) for name, entry in zip(asked, entries, strict=True) if entry}


def read_card(card: Json) -> Capabilities:
    """Return what an agent card of A2A 1.0 or 0.3 states, or raise Malformed."""
    try:
        known = known_fields(card)
    except Fault as fault:
        raise Malformed("card.malformed", str(fault)) from None
    own = [each for each in known.get("capabilities", {}).get("extensions", ()) if each.get("uri") == EXTENSION]
    params = own[0].get("params", {}) if own else {}
    stated = _stated({name: params[name] for name in _Stated.model_fields if name in params})
    takes = _types(known, "defaultInputModes", "inputModes", stated.takes)
    gives = _types(known, "defaultOutputModes", "outputModes", stated.gives)
    return Capabilities(takes or None, gives, stated.converts, stated.limits, bool(own))


def dump(capabilities: Capabilities) -> bytes:
    """Return the form in which an entry is stored, and in which one node tells another of it."""
    stated = {
        "takes": capabilities.takes or (),
        "gives": capabilities.gives,
        "converts": [each.model_dump(by_alias=True) for each in capabilities.converts],
        "limits": [{_dashed(name): value for name, value in each if value is not None} for each in capabilities.limits],
    }
    return orjson.dumps({"version": _VERSION, "extension": capabilities.extension, "stated": stated})


def load(entry: bytes) -> Capabilities:
    """Undo `dump`, or raise Unavailable."""
    with suppress(ValueError, LookupError, TypeError, Malformed):
        fields = orjson.loads(entry)
        if fields["version"] == _VERSION:
            stated = _stated(fields["stated"])
            extension = fields["extension"] is True
            return Capabilities(stated.takes or None, stated.gives, stated.converts, stated.limits, extension)
    raise Unavailable("registry.unreadable", "an entry of the registry is damaged, or is of a later version")


def _stated(params: Json) -> _Stated:
    try:
        return _Stated.model_validate(params)
    except ValidationError as error:
        problem = error.errors()[0]
    # An unknown key is the agent's own text, and so is not repeated.
    unknown = problem["type"] == "extra_forbidden"
    place = ".".join(map(str, problem["loc"][:-1] if unknown else problem["loc"]))
    cause = "has an unknown key" if unknown else "is missing or not valid"
    raise Malformed("card.malformed", f"in the params of {EXTENSION}, {place} {cause}")


def _types(card: Json, default: str, of_skill: str, stated: tuple[str, ...]) -> tuple[str, ...]:
    modes = [*card.get(default, ()), *(mode for skill in card.get("skills", ()) for mode in skill.get(of_skill, ()))]
    types = dict.fromkeys(stated)
    for mode in dict.fromkeys(modes):
        # The SDKs do not check modes, and a word that names no type says nothing that a plan could use.
        with suppress(BadValue):
            types[media(_OLD_MODES.get(mode.strip().lower(), mode))] = None
        if len(types) > MAX_TYPES:
            raise Malformed("card.malformed", f"a card may name at most {MAX_TYPES} types each way")
    return tuple(types)


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def _key(name: str) -> bytes:
    return b"registry:" + name.encode()
