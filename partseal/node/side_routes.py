"""The few routes that carry no A2A message. All of them come after authentication."""

from functools import partial

import orjson

from partseal.audit import questions
from partseal.core.snapshot import Leg
from partseal.model.errors import Denied, Malformed, Refused
from partseal.model.principal import Principal
from partseal.node.asking import ask_agent, read_answer
from partseal.node.bodies import metered
from partseal.node.call import Call
from partseal.node.contexts import traceparent_for_a_fetch
from partseal.node.directory import MAX_CARD, REGISTRY_PATH
from partseal.node.exchange import Agent, Outgoing, caller_too_slow, read_whole
from partseal.protocols.messages import HttpRequest
from partseal.routing.registry import Registry

CARD_KEYS = "/.well-known/jwks.json"

_JSON = "application/json"
_ABOUT_THE_BODY = ("content-type", "content-encoding")


async def side_route(call: Call, agent: Agent | None) -> Outgoing | None:
    """Return the answer if the request is for one of these routes."""
    node, method, target = call.node, call.incoming.method, call.incoming.target
    if method == "OPTIONS" and target == "/":
        return Outgoing(204, {"allow": "OPTIONS, POST"}, b"")
    if method == "POST" and target == questions.PATH:
        return await _query_log(call)
    if (listed := node.config.pass_routes) and agent and f"{method} {target.partition('?')[0]}" in listed:
        return await _pass_uninspected(call, agent)
    if target == REGISTRY_PATH and method in ("GET", "POST") and node.directory.registry is not None:
        return await _registry(call, node.directory.registry)
    if method == "GET" and target == CARD_KEYS:
        return Outgoing(200, {"content-type": _JSON}, orjson.dumps(node.cards.signer.public_keys()))
    return None


async def _query_log(call: Call) -> Outgoing:
    node, incoming, snapshot = call.node, call.incoming, call.snapshot
    call.leg = Leg(snapshot.peer, snapshot.principal(node.name))
    body = metered(call.holding, incoming.read, 0)
    read = partial(read_whole, body, questions.MAX_QUESTION, node.config.limits.caller_timeout, caller_too_slow)
    certified, roster = incoming.certificate is not None, snapshot.sealer.keyring.roster
    try:
        answer = await node.log_service.answer(snapshot.peer, certified, read, snapshot.policy, roster)
    except Refused as error:
        # A reviewer reads one form of refusal, whatever dialect the node's agent speaks.
        refused = await call.refuse(error)
        said = {"rule": refused.rule, "reason": refused.reason, "audit_id": refused.audit_id}
        return Outgoing(refused.status, {"content-type": _JSON}, orjson.dumps(said))
    return Outgoing(200, {"content-type": _JSON}, answer)


async def _registry(call: Call, registry: Registry) -> Outgoing:
    node, incoming = call.node, call.incoming
    peer = _known_caller(call)
    if incoming.method == "GET":
        return Outgoing(200, {"content-type": _JSON}, await node.directory.listing())
    body = await read_whole(incoming.read, MAX_CARD, node.config.limits.caller_timeout, caller_too_slow)
    try:
        card = orjson.loads(body)
    except ValueError:
        raise Malformed("card.malformed", "expected an agent card in JSON") from None
    await registry.register(peer, card)
    return Outgoing(204, {}, b"")


async def _pass_uninspected(call: Call, agent: Agent) -> Outgoing:
    node, incoming = call.node, call.incoming
    limits = node.config.limits
    call.leg = Leg(call.snapshot.peer, call.snapshot.principal(node.name), circumstances=call.leg.circumstances)
    _known_caller(call)
    body = await read_whole(
        metered(call.holding, incoming.read, 0), limits.max_body, limits.caller_timeout, caller_too_slow
    )
    route = f"{incoming.method} {incoming.target.partition('?')[0]}"
    audit_id = await node.audit.record(call.leg.entry(call.snapshot, "decision", detail={"uninspected": route}))
    headers = {name: incoming.headers[name] for name in _ABOUT_THE_BODY if name in incoming.headers}
    headers |= node.passed_headers(incoming.headers)
    if traceparent := await traceparent_for_a_fetch(node.store, node.name, headers.pop("traceparent", None), None):
        headers["traceparent"] = traceparent
    reached = await ask_agent(call, agent, HttpRequest(incoming.method, incoming.target, headers, body), audit_id)
    status, headers, body = await read_answer(call, reached)
    return Outgoing(status, {name: headers[name] for name in _ABOUT_THE_BODY if name in headers}, body)


def _known_caller(call: Call) -> Principal:
    if not call.snapshot.peer.known:
        raise Denied("principal.unknown", "the policy does not know the caller")
    return call.snapshot.peer
