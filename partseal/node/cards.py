"""How this node presents the cards of the agents behind it."""

import hashlib
from urllib.parse import urlsplit

import orjson
from joserfc.errors import JoseError

from partseal.crypto.keyring import Keyring
from partseal.model.errors import InputError
from partseal.model.part import Json
from partseal.protocols.a2a.cards import CardSigner, KeySet, rewrite_card
from partseal.protocols.a2a.codec import Routes
from partseal.settings.config import Config


class Cards:
    def __init__(self, config: Config, keyring: Keyring, routes: Routes, schemes: Json) -> None:
        self._config, self._routes, self._schemes = config, routes, schemes
        self._trusted = _read_keys(config)
        # A key of its own, so that no signed card can pass for anything else that this node signs.
        self.signer = CardSigner(
            hashlib.blake2b(key=keyring.signing.seed, person=b"partseal card", digest_size=32).digest()
        )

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
