"""Signing in at an OpenID Connect provider, over TLS, for those whom the policy names."""

import json
import secrets
import ssl
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from yarl import URL

from partseal.adapters.review.provider import Attempt, Provider, declined
from partseal.adapters.review.reviewers import Reviewers
from partseal.audit.review.gate import Arrival
from partseal.audit.review.sessions import same_secret
from partseal.model.errors import InputError, Unauthenticated
from partseal.model.principal import Principal
from partseal.settings.sign_in import SignInSettings

ATTEMPT_LIFE = 600

_COOKIE = "__Host-partseal-sign-in"
_MAX_ONWARD = 2000  # it travels in a cookie


class ProviderSignIn:
    def __init__(self, settings: SignInSettings, home: Path) -> None:
        self.address, self.provider = settings.public_url, URL(settings.url).host
        self.redirect_uri = f"{self.address}/sign-in"
        self.tls = _server_context(settings)
        self.reviewers = Reviewers(home, settings.principals)
        self._provider = Provider(settings, self.redirect_uri)
        self._issuer = settings.url
        # The browser keeps an attempt, encrypted, so strangers' attempts take no room here and push out nobody's.
        self._attempts = Fernet(Fernet.generate_key())

    def is_own_host(self, host: str) -> bool:
        return f"https://{host.lower().removesuffix(':443')}" == self.address

    async def step(self, request: Request) -> Arrival | Response:
        asked = request.query_params
        if not asked.keys() & {"state", "code", "error"}:
            return await self._leave(asked.get("onward", "/"))
        attempt, onward = self._attempt_of(request)
        request.state.onward = onward
        if "error" in asked or not asked.get("code") or asked.get("iss", self._issuer) != self._issuer:
            raise declined(asked.get("error"))
        return Arrival(await self._provider.person(asked["code"], attempt), onward, _COOKIE)

    def bearer(self, token: str) -> Principal:
        raise Unauthenticated("review.credential", "this page takes no credential")

    def name_of(self, who: Principal) -> str:
        """The prefix keeps a person apart from the principals, and from this machine's accounts, which are `user:`."""
        return f"person:{who.name}"

    def check(self, who: Principal) -> None:
        self.reviewers.check(who)

    async def _leave(self, onward: str) -> Response:
        attempt = Attempt(*(secrets.token_urlsafe(32) for _ in Attempt._fields))
        response = RedirectResponse(await self._provider.authorization_url(attempt), 303)
        kept = json.dumps([attempt, onward if len(json.dumps(onward)) < _MAX_ONWARD else "/"])
        sealed = self._attempts.encrypt(kept.encode()).decode()
        response.set_cookie(_COOKIE, sealed, ATTEMPT_LIFE, secure=True, httponly=True)
        return response

    def _attempt_of(self, request: Request) -> tuple[Attempt, str]:
        try:
            kept, onward = json.loads(self._attempts.decrypt(request.cookies.get(_COOKIE, ""), ATTEMPT_LIFE))
            if same_secret(request.query_params.get("state", ""), (attempt := Attempt(*kept)).state):
                return attempt, onward
        except (InvalidToken, ValueError):
            pass
        raise Unauthenticated("review.state", "this sign-in took too long, or did not begin here; sign in again")


def _server_context(settings: SignInSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(settings.cert, settings.key, password="")  # without one, OpenSSL would prompt
    except OSError:
        raise InputError(
            f"{settings.cert}: expected a PEM certificate whose unencrypted key is {settings.key}"
        ) from None
    return context
