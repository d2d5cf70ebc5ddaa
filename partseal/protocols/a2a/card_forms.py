"""The fields of an agent card, and its two spellings: A2A 1.0's and 0.3's. One card may hold both."""

from copy import deepcopy
from functools import partial

from partseal.model.part import Json
from partseal.protocols.a2a import shapes as s
from partseal.protocols.a2a.slots import Node
from partseal.protocols.messages import Limits

# A security scheme's one member in 1.0, and its `type` in 0.3.
SCHEME_TYPES = {
    "apiKeySecurityScheme": "apiKey",
    "httpAuthSecurityScheme": "http",
    "oauth2SecurityScheme": "oauth2",
    "openIdConnectSecurityScheme": "openIdConnect",
    "mtlsSecurityScheme": "mutualTLS",
}

_MOST_ENTRIES = 4096
_shape = partial(s.shape, unknown="dropped")
_STRINGS = s.list_of(s.string)
_SECURITY = {"securityRequirements": s.list_of(s.struct), "security": s.list_of(s.struct)}


def _strings(*names: str) -> dict[str, s.Rule]:
    return dict.fromkeys(names, s.string)


_EXTENSION = _shape({**_strings("uri", "description"), "required": s.boolean, "params": s.struct})
_CAPABILITIES = _shape(
    dict.fromkeys(("streaming", "pushNotifications", "extendedAgentCard", "stateTransitionHistory"), s.boolean)
    | {"extensions": s.list_of(_EXTENSION)}
)
_SKILL = _shape(
    _strings("id", "name", "description")
    | dict.fromkeys(("tags", "examples", "inputModes", "outputModes"), _STRINGS)
    | _SECURITY
)
_CARD = _shape(
    {
        **_strings("name", "description", "version", "documentationUrl", "iconUrl"),
        **_strings("url", "preferredTransport", "protocolVersion"),
        "supportedInterfaces": s.list_of(_shape(_strings("url", "protocolBinding", "protocolVersion", "tenant"))),
        "additionalInterfaces": s.list_of(_shape(_strings("url", "transport"))),
        "supportsAuthenticatedExtendedCard": s.boolean,
        "provider": _shape(_strings("url", "organization")),
        "capabilities": _CAPABILITIES,
        "securitySchemes": s.struct,
        **_SECURITY,
        "defaultInputModes": _STRINGS,
        "defaultOutputModes": _STRINGS,
        "skills": s.list_of(_SKILL),
        "signatures": s.list_of(_shape({**_strings("protected", "signature"), "header": s.struct}), 16),
    },
    required=["name"],
)


def known_fields(card: Json) -> Node:
    """Return a copy with A2A's own fields alone, since any other could name the agent's address."""
    scan = s.Scan(Limits(), _MOST_ENTRIES)
    known: Node = s.check(_CARD, scan, deepcopy(s.check(s.struct, scan, card)))
    return known


def old_interfaces(card: Node) -> list[Node]:
    """Return a 0.3 card's interfaces, the preferred one first."""
    preferred = [{"url": card["url"], "transport": card.get("preferredTransport", "JSONRPC")}] if "url" in card else []
    return [*preferred, *card.get("additionalInterfaces", ())]


def complete_old(card: Node) -> None:
    """Add the fields that a 0.3 client requires, and that 1.0 leaves out when they are empty or spells otherwise."""
    card.setdefault("protocolVersion", "0.3.0")
    if card.get("capabilities", {}).get("extendedAgentCard"):
        card["supportsAuthenticatedExtendedCard"] = True
    for name in ("description", "version"):
        card.setdefault(name, "")
    for name in ("defaultInputModes", "defaultOutputModes", "skills"):
        card.setdefault(name, [])
    for skill in card["skills"]:
        skill |= {"id": "", "name": "", "description": "", "tags": []} | skill
    if "provider" in card:
        card["provider"] = {"url": "", "organization": ""} | card["provider"]


def old_scheme(scheme: Node) -> Node:
    """Return the 0.3 spelling of a 1.0 security scheme."""
    ((member, fields),) = scheme.items()
    return {"type": SCHEME_TYPES[member]} | {"in" if key == "location" else key: each for key, each in fields.items()}


def as_signed(known: Node) -> Node:
    """Return what the SDKs sign and verify: the card as their 1.0 model holds it, without empty values."""
    card = deepcopy(known)
    capabilities = card.setdefault("capabilities", {})
    capabilities.pop("stateTransitionHistory", None)
    if card.pop("supportsAuthenticatedExtendedCard", False):
        capabilities.setdefault("extendedAgentCard", True)
    for extension in capabilities.get("extensions", ()):
        extension["required"] = extension.get("required") or None
    version = card.get("protocolVersion", "0.3.0")
    interfaces = [
        {"url": each.get("url"), "protocolBinding": each.get("transport"), "protocolVersion": version}
        for each in old_interfaces(card)
    ]
    card.setdefault("supportedInterfaces", interfaces)
    for name in ("url", "preferredTransport", "protocolVersion", "additionalInterfaces", "signatures"):
        card.pop(name, None)
    for holder in (card, *card.get("skills", ())):
        old = holder.pop("security", ())
        new = [{"schemes": {name: {"list": scopes} for name, scopes in each.items()}} for each in old]
        holder.setdefault("securityRequirements", new)
    card["securitySchemes"] = {name: _new_scheme(each) for name, each in card.get("securitySchemes", {}).items()}
    signed: Node = _without_empty(card)
    return signed


def _new_scheme(scheme: Json) -> Json:
    for member, kind in SCHEME_TYPES.items() if type(scheme) is dict else ():
        if member in scheme:
            return {member: scheme[member]}
        if scheme.get("type") == kind:
            return {member: {"location" if key == "in" else key: each for key, each in scheme.items() if key != "type"}}
    return scheme


def _without_empty(value: Json) -> Json:
    if type(value) is dict:
        return {key: kept for key, each in value.items() if (kept := _without_empty(each)) is not None} or None
    if type(value) is list:
        return [kept for each in value if (kept := _without_empty(each)) is not None] or None
    return None if value == "" else value
