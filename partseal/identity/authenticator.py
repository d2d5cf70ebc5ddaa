"""Turn what a request proves into a principal. Dates and revocation are checked on every call, cached or not."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from partseal.identity import tls
from partseal.identity.forwarded import Forwarded
from partseal.model.errors import Unauthenticated
from partseal.model.part import Json
from partseal.model.principal import Delegation, Principal

if TYPE_CHECKING:
    from partseal.crypto.roster import Roster
    from partseal.identity.tokens import Tokens
    from partseal.keys.home import Folder
    from partseal.policy.language import Policy
    from partseal.settings.config import Config
    from partseal.state import Store


class Caller(NamedTuple):
    principal: Principal
    proxies: tuple[Principal, ...]  # those that ended TLS on the way, and so saw the request
    expires: float  # when the first of its token and certificates, a proxy's included, is no longer accepted
    delegation: Delegation | None = None


class Authenticator:
    """`schemes` is for the agent card, where any one of them will do. `challenge` is for WWW-Authenticate."""

    def __init__(self, config: Config, folder: Folder, store: Store) -> None:
        self._name_in = lru_cache(maxsize=4096)(partial(tls.peer_name, config=config))
        self._proxies = config.identity.proxies
        self._forwarded = Forwarded(tls.files_of(config, folder).ca)
        self._tokens: Tokens | None = None
        self.schemes: Mapping[str, Json] = {
            "mtls": {"mtlsSecurityScheme": {"description": "A client certificate with a SPIFFE id, over TLS 1.3."}}
        }
        self.challenge: str | None = None
        if config.identity.issuers:
            from partseal.identity.tokens import Tokens

            self._tokens = Tokens(config, folder, store)
            self.schemes = {**self.schemes, **self._tokens.schemes}
            self.challenge = self._tokens.challenge

    async def authenticate(
        self,
        *,
        method: str,
        url: str,
        headers: Mapping[str, str],
        certificate: bytes | None,
        policy: Policy,
        roster: Roster,
        now: float,
    ) -> Caller:
        """Return the caller, or raise Unauthenticated; Unavailable if an issuer's keys or the store are out of reach.

        `certificate` is the DER of the leaf that TLS verified, and `url` is the one that the caller used. Where
        issuers are configured, a request with a token stands or falls by the token. A stranger has `known=False`.
        """
        proxies: tuple[Principal, ...] = ()
        expires, delegation = math.inf, None
        if certificate is not None:
            expires = _checked_expiry(certificate, roster, now)
            if self._proxies and (proxy := self._proxy_in(certificate)):
                proxies = (_unrevoked(policy.principal(proxy), roster),)
                certificate = None
                if passed := self._forwarded.certificate(self._proxies[proxy], headers, now):
                    certificate = passed.leaf
                    expires = min(expires, passed.expires, _checked_expiry(certificate, roster, now))
        if self._tokens and "authorization" in headers:
            if holder := None if certificate is None else self._holder_of(certificate):
                _unrevoked(policy.principal(holder), roster)
            principal, token_expires, delegation = await self._tokens.principal(
                method, url, headers, certificate, holder, policy, roster, now
            )
            expires = min(expires, token_expires)
        elif certificate is None:
            wanted = "a client certificate or an access token" if self._tokens else "a client certificate"
            raise Unauthenticated("identity.missing", f"this node needs {wanted}")
        else:
            principal = policy.principal(self._name_in(certificate))
        if principal.name in self._proxies:
            raise Unauthenticated("proxy.not-a-caller", "a proxy passes calls on, and cannot make its own")
        return Caller(_unrevoked(principal, roster), proxies, expires, delegation)

    async def close(self) -> None:
        if self._tokens:
            await self._tokens.close()

    def _holder_of(self, certificate: bytes) -> str | None:
        """A certificate that only binds a token need not name a principal."""
        try:
            return self._name_in(certificate)
        except Unauthenticated:
            return None

    def _proxy_in(self, certificate: bytes) -> str | None:
        name = self._holder_of(certificate)
        return name if name in self._proxies else None


def _checked_expiry(certificate: bytes, roster: Roster, now: float) -> float:
    leaf = tls.read_leaf(certificate)
    if not leaf.starts <= now <= leaf.ends:
        raise Unauthenticated("certificate.expired", "the certificate has expired, or is not valid yet")
    if roster.is_revoked_certificate(leaf.serial):
        raise Unauthenticated("certificate.revoked", "the certificate is revoked")
    return leaf.ends


def _unrevoked(principal: Principal, roster: Roster) -> Principal:
    if roster.is_revoked(principal.name):
        raise Unauthenticated("principal.revoked", "the principal is revoked")
    return principal
