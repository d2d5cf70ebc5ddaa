"""The few routes that carry no A2A message. All of them come after authentication."""

import orjson

from partseal.model.errors import Denied, Malformed
from partseal.node.directory import MAX_CARD, REGISTRY_PATH
from partseal.node.exchange import Agent, Outgoing, caller_too_slow, read_whole
from partseal.node.pipeline.asking import ask_agent, read_body
from partseal.node.pipeline.call import Call
from partseal.protocols.messages import HttpRequest
from partseal.routing.registry import Registry

CARD_KEYS = "/.well-known/jwks.json"

_JSON = "application/json"
_ABOUT_THE_BODY = ("content-type", "content-encoding")


async def side_route(call: Call) -> Outgoing | None:
    """Return the answer if the request is for one of these routes."""
    node, method, target = call.node, call.incoming.method, call.incoming.target
    if method == "OPTIONS" and target == "/":
        return Outgoing(204, {"allow": "OPTIONS, POST"}, b"")
    if (listed := node.config.pass_routes) and call.agent and f"{method} {target.partition('?')[0]}" in listed:
        return await _pass_uninspected(call, call.agent)
    if target == REGISTRY_PATH and method in ("GET", "POST") and node.directory.registry is not None:
        return await _registry(call, node.directory.registry)
    if method == "GET" and target == CARD_KEYS:
        return Outgoing(200, {"content-type": _JSON}, orjson.dumps(node.cards.signer.public_keys()))
    return None


async def _registry(call: Call, registry: Registry) -> Outgoing:
    node, incoming = call.node, call.incoming
    if not call.peer.known:
        raise Denied("principal.unknown", "the policy does not know the caller")
    if incoming.method == "GET":
        return Outgoing(200, {"content-type": _JSON}, await node.directory.listing())
    body = await read_whole(incoming.read, MAX_CARD, node.config.limits.caller_timeout, caller_too_slow)
    try:
        card = orjson.loads(body)
    except ValueError:
        raise Malformed("card.malformed", "expected an agent card in JSON") from None
    await registry.register(call.peer, card)
    return Outgoing(204, {}, b"")


async def _pass_uninspected(call: Call, agent: Agent) -> Outgoing:
    node, incoming = call.node, call.incoming
    limits = node.config.limits
    call.sender, call.recipient = call.peer, call.principal(node.name)
    if not call.peer.known:
        raise Denied("principal.unknown", "the policy does not know the caller")
    body = await read_whole(incoming.read, limits.max_body, limits.caller_timeout, caller_too_slow)
    route = f"{incoming.method} {incoming.target.partition('?')[0]}"
    audit_id = await node.audit.record(call.entry("decision", detail={"uninspected": route}))
    headers = {name: incoming.headers[name] for name in _ABOUT_THE_BODY if name in incoming.headers}
    reached = await ask_agent(call, agent, HttpRequest(incoming.method, incoming.target, headers, body), audit_id)
    body = await read_body(call, reached)
    return Outgoing(
        reached.status, {name: reached.headers[name] for name in _ABOUT_THE_BODY if name in reached.headers}, body
    )
