"""What this node knows of the network around it: the links from its file, and what agents told the registry.

An edge posts its agent's card a second after it starts, and then every minute. A planning node fetches the listing
every ten seconds, or every second while its recipient is not in it. While the registry is down, the last listing serves
for five minutes, and then the network file does.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from functools import partial

import orjson

from partseal.identity.tls import file_stamp
from partseal.model.errors import BadUpstream, Refused
from partseal.node.cards import Cards
from partseal.node.exchange import Agent, Answer, agent_too_slow, in_thread, read_whole
from partseal.node.links import Links
from partseal.policy.bundle import LivePolicy
from partseal.policy.engine import Engine
from partseal.protocols.a2a.decoding import Routes, decode_reply, decode_request
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from partseal.routing.capabilities import Capabilities
from partseal.routing.network import Network, load_network
from partseal.routing.plans import Plans
from partseal.routing.registry import LIFE, Registry, dump, load
from partseal.settings.config import Config
from partseal.state import Store

REGISTRY_PATH = "/partseal/registry"
MAX_CARD = 1 << 20

_REGISTER_EVERY = LIFE / 5
_ASK_EVERY = 10.0
_ASK_AT_MOST_EVERY = 1.0
_PATIENCE = 5.0
_NOTHING: Mapping[str, Capabilities] = {}
_CARD = HttpRequest("GET", "/.well-known/agent-card.json", {}, b"")


class Directory:
    def __init__(
        self, config: Config, name: str, policy: LivePolicy, store: Store, links: Links, cards: Cards, limits: Limits
    ) -> None:
        self._config, self._name, self._policy = config, name, policy
        self._links, self._cards, self._limits = links, cards, limits
        self._stamp = config.network and file_stamp(config.network)
        self.network: Network | None = load_network(config.network, policy.engine.policy) if config.network else None
        self.registry = Registry(store) if config.registry == name else None
        self._listed, self._known = b"", _NOTHING
        self._asked = self._answered = self._registered = -math.inf
        self._plans: Plans | None = None
        self._asking = asyncio.Lock()

    async def refresh(self) -> None:
        """Take up a changed network file. A broken one raises InputError, and the last good one stays."""
        path = self._config.network
        if path is not None and (stamp := file_stamp(path)) != self._stamp:
            self._stamp = stamp
            self.network = await asyncio.to_thread(load_network, path, self._policy.engine.policy)

    async def plans(self, engine: Engine, recipient: str) -> Plans:
        """Return the plans made so far, unless the policy, the network or what agents take has changed since."""
        known = await self.capabilities(recipient)
        assert self.network is not None
        kept = self._plans
        if kept is None or not (kept.engine is engine and kept.network is self.network and kept.capabilities is known):
            kept = self._plans = Plans(engine, self.network, known)
        return kept

    async def capabilities(self, recipient: str) -> Mapping[str, Capabilities]:
        """Return what agents have registered. They grant nothing, so a registry that is down stops no call."""
        if self._config.registry is None:
            return _NOTHING
        # Once there has been an answer, or a failure, only the call that asks waits for the next.
        if not self._asking.locked() or self._asked == -math.inf:
            async with self._asking:
                if time.monotonic() - self._asked > (_ASK_EVERY if recipient in self._known else _ASK_AT_MOST_EVERY):
                    await self._ask()
        return self._known if time.monotonic() - self._answered < LIFE else _NOTHING

    async def listing(self) -> bytes:
        assert self.registry is not None
        entries = await self.registry.capabilities(self._policy.engine.policy.principals)
        return orjson.dumps({name: orjson.Fragment(dump(each)) for name, each in entries.items()})

    async def register(self, agent: Agent) -> None:
        """Show the registry the agent's card again, well before the last entry expires."""
        if time.monotonic() - self._registered < _REGISTER_EVERY:
            return
        request = decode_request(_CARD, self._limits, Routes())
        reply = await _fetch(agent(request.encode(), self._name), MAX_CARD)
        card = decode_reply(request, reply, self._limits).card
        if card is None:
            raise BadUpstream("card.missing", "the agent serves no card to register")
        card = await in_thread(partial(self._cards.rewrite, card, f"partseal://{self._name}", self._name))
        if self.registry is not None:
            await self.registry.register(self._policy.engine.policy.principal(self._name), card)
        else:
            await self._call("POST", orjson.dumps(card))
        self._registered = time.monotonic()

    async def _ask(self) -> None:
        with suppress(Refused, ValueError, AttributeError):
            listed = await (self.listing() if self.registry else self._call("GET", b""))
            if listed != self._listed:
                self._known = {name: load(orjson.dumps(entry)) for name, entry in orjson.loads(listed).items()}
            self._listed, self._answered = listed, time.monotonic()
        self._asked = time.monotonic()

    async def _call(self, method: str, body: bytes) -> bytes:
        request = HttpRequest(method, REGISTRY_PATH, {"content-type": "application/json"}, body)
        reply = await _fetch(self._links[self._config.registry or ""].as_agent(request, self._name), self._limits.body)
        if reply.status >= 300:
            raise read_refusal(reply) or BadUpstream("registry.failed", "that node keeps no registry")
        return reply.body


async def _fetch(asking: Awaitable[Answer], limit: int) -> HttpReply:
    try:
        async with asyncio.timeout(_PATIENCE):
            reached = await asking
    except TimeoutError:
        raise agent_too_slow() from None
    try:
        body = await read_whole(reached.read, limit, _PATIENCE, agent_too_slow)
    finally:
        reached.close()
    return HttpReply(reached.status, reached.headers, body)
