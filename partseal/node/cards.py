"""How this node presents the cards of the agents behind it, and what it learns from how they are served."""

import asyncio
import hashlib
from contextlib import suppress
from urllib.parse import quote, urlsplit

import orjson
from cachetools import TLRUCache
from joserfc.errors import JoseError

from partseal.crypto.keyring import Keyring
from partseal.model.errors import BadUpstream, InputError, Refused
from partseal.model.part import Json
from partseal.node.exchange import Agent, Unreachable, agent_too_slow, read_whole
from partseal.protocols.a2a.cards import CardSigner, Interface, KeySet, interfaces_of, rewrite_card
from partseal.protocols.a2a.decoding import Routes
from partseal.protocols.a2a.document import Dialect, Request
from partseal.protocols.a2a.files_03 import Base64, base64_of
from partseal.protocols.a2a.translation import ANY_INTERFACE, GRPC, JSONRPC, REST
from partseal.protocols.faults import Fault
from partseal.protocols.messages import HttpRequest, Limits, plain_body
from partseal.protocols.values import parse_json
from partseal.settings.config import Config
from partseal.settings.values import split_address

_CARD_PATH = "/.well-known/agent-card.json"
_CARD_SECONDS = 5
_CARD_LIMITS = Limits(body=4 << 20)
_KEPT_CARDS = 1024


class Cards:
    def __init__(self, config: Config, keyring: Keyring, routes: Routes, schemes: Json) -> None:
        self._config, self._routes, self._schemes = config, routes, schemes
        self._trusted = _read_keys(config)
        self._interfaces: TLRUCache[tuple[str, bool], list[Interface]] = TLRUCache(_KEPT_CARDS, _kept_until)
        self.agent_speaks_grpc = str(config.upstream).startswith("grpc")
        self.use_key(keyring)

    def use_key(self, keyring: Keyring) -> None:
        # A seed gives cards a key of their own. A key in custody signs them itself: what JWS signs has no NUL and no
        # line break, so it cannot pass for a statement or a checkpoint.
        seed = keyring.signing.seed
        if isinstance(seed, bytes):
            seed = hashlib.blake2b(key=seed, person=b"partseal card", digest_size=32).digest()
        self.signer = CardSigner(seed)

    def rewrite(self, card: Json, base_url: str, agent: str) -> Json:
        own = agent == self._config.name
        return rewrite_card(
            card,
            base_url=base_url,
            routes=self._routes,
            schemes=self._schemes,
            signer=self.signer,
            trusted=self._trusted if own else None,
            push=bool(self._config.webhook_hosts) or not own,
            agent_root=self._root(agent),
            speaks=self._speaks(agent),
            grpc=self._grpc_listener(base_url, agent),
        )

    def translates_for(self, agent: str) -> bool:
        """Behind Envoy this node cannot ask for the card, and an envelope has one binding."""
        config = self._config
        return agent != config.name or (not config.ext_proc and config.upstream_dialect == "a2a")

    async def interfaces(self, agent: Agent, name: str, base_url: str, *, search: bool) -> list[Interface]:
        """Return where the card of the agent `name` says that it serves A2A 1.0, or nothing if it has no card.

        With `search`, a card that is not at the root is looked for under each listed path.
        """
        if self.agent_speaks_grpc and name == self._config.name:
            return [Interface(GRPC, "")]
        if (known := self._interfaces.get((name, search))) is not None:
            return known
        routes, found = self._routes, []
        listed = (each.rstrip("/") for each in (*routes.jsonrpc, *routes.rest) if not each.startswith(ANY_INTERFACE))
        for prefix in dict.fromkeys(("", *listed)) if search else ("",):
            if (card := await self._fetch(agent, prefix + _CARD_PATH)) is not None:
                with suppress(Fault):
                    found = interfaces_of(card, base_url=base_url, routes=routes, agent_root=self._root(name))
                break
        found = self._interfaces[name, search] = [each for each in found if each.binding in self._speaks(name)]
        return found

    def over_http(self, url: str) -> str:
        """Return the URL on this node's HTTPS listener for one that names its gRPC listener."""
        config, named = self._config, urlsplit(url)
        if config.public_url or not config.listen:
            return (config.public_url or f"https://{named.netloc}") + named.path
        return f"https://{_beside(config.listen, config.grpc_listen, named.hostname)}{named.path}"

    async def _fetch(self, agent: Agent, path: str) -> Json:
        try:
            async with asyncio.timeout(_CARD_SECONDS):
                answer = await agent(HttpRequest("GET", path, {"accept": "application/json"}, b""), self._config.name)
            try:
                body = await read_whole(answer.read, _CARD_LIMITS.body, _CARD_SECONDS, agent_too_slow)
            finally:
                answer.close()
            if answer.status == 200:
                return parse_json(plain_body(body, answer.headers, _CARD_LIMITS), _CARD_LIMITS)
        except Unreachable:
            raise
        except TimeoutError:
            raise Unreachable("the agent's card, which says what it speaks, did not come in time") from None
        except (Refused, Fault):
            pass
        return None

    def _root(self, agent: str) -> str:
        return urlsplit(self._config.upstream or "").path if agent == self._config.name else ""

    def _speaks(self, agent: str) -> tuple[str, ...]:
        """Return the bindings in which this node can call `agent`."""
        if not self.translates_for(agent):
            return ()
        if agent != self._config.name or not self._config.upstream:
            return JSONRPC, REST
        return (GRPC,) if self.agent_speaks_grpc else (JSONRPC, REST, GRPC)

    def _grpc_listener(self, base_url: str, agent: str) -> Interface | None:
        """Only a caller of this node's HTTPS listener is told of it, and not another node or the node's own agent."""
        config = self._config
        if not (config.grpc_listen and base_url.startswith(config.public_url or "https:")):
            return None
        reached = None if config.public_url else config.listen
        address = config.grpc_public_address or _beside(config.grpc_listen, reached, urlsplit(base_url).hostname)
        return Interface(GRPC, address, "" if agent == config.name else f"to/{quote(agent, safe='')}")

    async def agent_base64(self, request: Request, agent: Agent, name: str) -> Base64 | None:
        """Return how the agent `name` reads and writes files in 0.3 REST, where this call needs it known."""
        config = self._config
        if request.dialect is not Dialect.REST_03:
            return None
        if name == config.name and config.upstream is None:
            # Middleware runs inside a Python agent. Behind Envoy, this node cannot ask the agent anything.
            return None if config.ext_proc else Base64.TWICE
        # A whole reply comes with headers of its own.
        if not request.streams and not any(part.kind == "raw" for slot in request.slots for part in slot.parts):
            return None
        try:
            async with asyncio.timeout(_CARD_SECONDS):
                answer = await agent(HttpRequest("GET", _CARD_PATH, {}, b""), config.name)
        except (TimeoutError, BadUpstream):
            return None
        answer.close()
        return base64_of(answer.headers)


def _kept_until(_: object, interfaces: list[Interface], now: float) -> float:
    """An agent that has no card may only be starting."""
    return now + (30 if interfaces else 2)


def _beside(wanted: str, reached: str | None, reached_at: str | None) -> str:
    """Return HOST:PORT for the listener at `wanted`, for a caller who found the one at `reached` by that host name."""
    host, port = split_address(wanted)
    if reached is None or host in (split_address(reached)[0], "0.0.0.0", "::"):  # noqa: S104
        host = reached_at or host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _read_keys(config: Config) -> KeySet | None:
    if config.card_keys is None:
        return None
    try:
        text = config.card_keys.read_text("utf-8-sig")
        return KeySet.import_key_set(orjson.loads(text))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, JoseError):
        raise InputError(
            f'{config.card_keys}: card-keys must be a readable JSON Web Key Set, {{"keys": [...]}}'
        ) from None
