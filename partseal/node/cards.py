"""How this node presents the cards of the agents behind it, and what it learns from how they are served."""

import asyncio
import hashlib
from urllib.parse import urlsplit

import orjson
from joserfc.errors import JoseError

from partseal.crypto.keyring import Keyring
from partseal.model.errors import BadUpstream, InputError
from partseal.model.part import Json
from partseal.node.exchange import Agent
from partseal.protocols.a2a.cards import CardSigner, KeySet, rewrite_card
from partseal.protocols.a2a.decoding import Routes
from partseal.protocols.a2a.document import Dialect, Request
from partseal.protocols.a2a.files_03 import Base64, base64_of
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import Config

_CARD_PATH = "/.well-known/agent-card.json"
_CARD_SECONDS = 5


class Cards:
    def __init__(self, config: Config, keyring: Keyring, routes: Routes, schemes: Json) -> None:
        self._config, self._routes, self._schemes = config, routes, schemes
        self._trusted = _read_keys(config)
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
            agent_root=urlsplit(self._config.upstream or "").path if own else "",
        )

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
