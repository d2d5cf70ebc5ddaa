"""An agent's card, rewritten so that it leads callers to the gateway and to nothing that the gateway cannot inspect."""

import re
from collections.abc import Container, Mapping
from copy import deepcopy
from typing import NamedTuple
from urllib.parse import urlsplit

from joserfc.jwk import KeySet

from partseal.model.errors import BadUpstream
from partseal.model.part import EXTENSION, Json
from partseal.protocols.a2a.card_forms import complete_old, known_fields, old_interfaces, old_scheme
from partseal.protocols.a2a.card_signatures import CardSigner, is_signed_by
from partseal.protocols.a2a.routes import Routes
from partseal.protocols.a2a.slots import Node
from partseal.protocols.a2a.translation import GRPC, JSONRPC, PATHS, REST
from partseal.protocols.faults import Fault

__all__ = ["CardSigner", "Interface", "KeySet", "interfaces_of", "rewrite_card"]

_DESCRIPTION = "Each part is labelled, decided and audited, and is sealed between partseal nodes."
_GRPC_ADDRESS = re.compile(r"([a-z]+:///?)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:(?P<port>[0-9]{1,5}))?(/.*)?", re.ASCII)


class Interface(NamedTuple):
    binding: str
    place: str  # a path below the agent's root; for gRPC, `grpc:PORT` or `grpcs:PORT`, or the gateway's HOST:PORT
    tenant: str = ""


def rewrite_card(
    card: Node,
    *,
    base_url: str,
    routes: Routes,
    schemes: Mapping[str, Json],
    signer: CardSigner | None,
    trusted: KeySet | None,
    push: bool,
    agent_root: str = "",
    speaks: Container[str] = (),
    grpc: Interface | None = None,
) -> Node:
    """Return the card that the gateway at `base_url` serves, or raise BadUpstream.

    With `trusted`, the card must be signed by one of those keys. Without, a signed card loses its signatures and gets
    none: the gateway does not vouch for a signature that it could not check. `agent_root` is the path of the agent's
    own URL, to which `routes` are relative. If the gateway `speaks` one of the agent's bindings of A2A 1.0 to it, the
    card gains the bindings that it lacks. `grpc` is the gateway's listener, with the tenant that leads to the agent.
    """
    try:
        known = known_fields(card)
        if trusted is not None and not is_signed_by(card, known, trusted):
            raise BadUpstream("card.unverified", "the agent's card is not signed by a key in card-keys")
        unchecked = known.pop("signatures", None) and trusted is None
        extension = _own_extension(known)
        address = _address(extension, base_url, agent_root, routes)
        # A node that has rewritten the card is the one that calls the agent, and has said what it can translate.
        _point_interfaces(known, address, () if "url" in extension["params"] else speaks, grpc)
        extension["params"]["url"] = base_url.rstrip("/")
        _announce_security(known, schemes)
        if not push:
            known["capabilities"]["pushNotifications"] = False
        if signer is not None and not unchecked:
            known["signatures"] = [signer.sign(known)]
    except Fault as fault:
        raise fault.within("card").of_agent() from None
    return known


def interfaces_of(card: Node, *, base_url: str, routes: Routes, agent_root: str) -> list[Interface]:
    """Return the agent's interfaces of A2A 1.0 that can be reached. Raises Fault."""
    known = known_fields(card)
    return _reachable(known, _address(_own_extension(known), base_url, agent_root, routes))


class _Address(NamedTuple):
    base_url: str
    root: str
    routes: Routes

    def of(self, url: str, binding: str, tenant: str = "") -> str | None:
        """Return the gateway's URL for one of the agent's interfaces, or None if it is not served."""
        if binding.upper() not in (JSONRPC, REST):
            return None
        path, prefix = _path(url, keep_slash=True), _path(self.base_url)
        # An agent that knows its public address states the gateway's prefix itself, and it must not be added twice.
        public = f"{url}/".startswith(f"{self.base_url}/")
        for start in (prefix, self.root) if public else (self.root, prefix):
            rest = path.removeprefix(start)
            if f"{path}/".startswith(f"{start}/") and self._serves(rest, binding.upper(), tenant):
                return self.base_url + (rest or "/")
        return None

    def _serves(self, path: str, binding: str, tenant: str) -> bool:
        if binding == JSONRPC:
            return self.routes.serves_jsonrpc(path)
        return self.routes.serves_rest(f"{path.rstrip('/')}/{tenant}")


def _address(extension: Node, base_url: str, agent_root: str, routes: Routes) -> _Address:
    # A card that another node has rewritten says where that node's paths begin.
    earlier = extension["params"].get("url")
    return _Address(base_url.rstrip("/"), _path(earlier) if type(earlier) is str else agent_root.rstrip("/"), routes)


def _reachable(card: Node, address: _Address) -> list[Interface]:
    found = []
    for each in card.get("supportedInterfaces", ()):
        binding, url, tenant = each.get("protocolBinding", "").upper(), each.get("url", ""), each.get("tenant", "")
        if each.get("protocolVersion", "1").partition(".")[0] not in ("", "1"):
            continue
        if binding == GRPC and (stated := _GRPC_ADDRESS.fullmatch(url)):
            secure = url.startswith(("https:", "grpcs:"))
            port = stated["port"] or (80 if url.startswith("http:") else 443)
            found.append(Interface(binding, f"{'grpcs' if secure else 'grpc'}:{port}", tenant))
        elif served := address.of(url, binding, tenant):
            found.append(Interface(binding, served.removeprefix(address.base_url), tenant))
    return found


def _added(reachable: list[Interface], base_url: str, speaks: Container[str], grpc: Interface | None) -> list[Node]:
    """Return an interface for each binding that the gateway translates into one of the agent's."""
    own = [each for each in reachable if each.binding != GRPC or GRPC in speaks]
    if not own:
        return []
    tenant, has = own[0].tenant, {each.binding for each in own}
    # In REST a tenant is part of the path, which would have to be listed.
    lacking = [each for each in (JSONRPC, REST) if speaks and each not in has and not (tenant and each == REST)]
    added = [Interface(each, base_url + PATHS[each], tenant) for each in lacking]
    added += [grpc._replace(tenant="/".join(filter(None, (grpc.tenant, tenant))))] if grpc else []
    return [
        {"url": url, "protocolBinding": binding, "protocolVersion": "1.0"} | ({"tenant": tenant} if tenant else {})
        for binding, url, tenant in added
    ]


def _point_interfaces(card: Node, address: _Address, speaks: Container[str], grpc: Interface | None) -> None:
    if speaks and JSONRPC not in speaks:
        # The settings give no way to the agent's HTTP interfaces.
        stated = card.get("supportedInterfaces", ())
        card["supportedInterfaces"] = [each for each in stated if each.get("protocolBinding", "").upper() == GRPC]
        card.pop("url", None)
        card.pop("additionalInterfaces", None)
    added = _added(_reachable(card, address), address.base_url, speaks, grpc)
    new = [
        each | {"url": url}
        for each in card.pop("supportedInterfaces", ())
        if each.get("protocolVersion", "1").partition(".")[0] in ("", "0", "1")
        and (url := address.of(each.get("url", ""), each.get("protocolBinding", ""), each.get("tenant", "")))
    ] + added
    old = [
        each | {"url": url}
        for each in old_interfaces(card)
        if (url := address.of(each.get("url", ""), each.get("transport", "")))
    ]
    # A 0.3 client looks for `url` alone, and has no way to name a tenant.
    old = old or [
        {"url": each["url"], "transport": each["protocolBinding"]}
        for each in new
        if each.get("protocolVersion", "").startswith("0.3") and not each.get("tenant")
    ]
    if not new and not old:
        cause = "the card has no JSON-RPC or REST interface at a known path: add it to jsonrpc-paths or rest-paths"
        raise BadUpstream("card.no-interface", cause)
    for name in ("url", "preferredTransport", "additionalInterfaces"):
        card.pop(name, None)
    if new:
        card["supportedInterfaces"] = new
    if old:
        card["url"], card["preferredTransport"] = old[0]["url"], old[0]["transport"]
        complete_old(card)
    if old[1:]:
        card["additionalInterfaces"] = old[1:]


def _own_extension(card: Node) -> Node:
    """Return partseal's entry among the extensions. What the agent states there of its capabilities stays."""
    capabilities = card.setdefault("capabilities", {})
    extensions = capabilities.get("extensions", [])
    params: Node = next((each.get("params", {}) for each in extensions if each.get("uri") == EXTENSION), {})
    # Never required, since plain peers are welcome.
    own = {"uri": EXTENSION, "description": _DESCRIPTION, "required": False, "params": params}
    capabilities["extensions"] = [*(each for each in extensions if each.get("uri") != EXTENSION), own]
    return own


def _announce_security(card: Node, schemes: Mapping[str, Json]) -> None:
    """Callers prove themselves to the gateway, which passes no credentials on, so its schemes replace the agent's."""
    for holder in (card, *card.get("skills", ())):
        holder.pop("security", None)
        holder.pop("securityRequirements", None)
    spelt = card["securitySchemes"] = {name: {} for name in schemes}
    if "supportedInterfaces" in card:
        card["securityRequirements"] = [{"schemes": {name: {"list": []}}} for name in schemes]
        for name, scheme in schemes.items():
            spelt[name] |= deepcopy(scheme)
    if "url" in card:
        card["security"] = [{name: []} for name in schemes]
        for name, scheme in schemes.items():
            spelt[name] |= old_scheme(deepcopy(scheme))


def _path(url: str, *, keep_slash: bool = False) -> str:
    try:
        path = urlsplit(url).path
    except ValueError:
        raise Fault("an interface's URL cannot be read") from None
    return path if keep_slash else path.rstrip("/")
