"""The client's side of OpenID Connect: the authorization code flow, with PKCE and a nonce."""

import ssl
from collections.abc import Mapping
from time import time
from typing import Any, NamedTuple

import aiohttp
import structlog
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from cachetools import TTLCache
from yarl import URL

from partseal.audit.sources import read_text
from partseal.identity.issuers import REFRESH_AFTER, IssuerKeys, discovery_url
from partseal.identity.proofs import UNREADABLE, Signed
from partseal.identity.tokens import principal_of
from partseal.model.errors import InputError, Unauthenticated, Unavailable
from partseal.model.principal import Principal
from partseal.settings.egress import proxy_for
from partseal.settings.sign_in import SignInSettings

_SKEW = 60
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_log = structlog.get_logger()


class Attempt(NamedTuple):
    """The secrets of one sign-in."""

    state: str
    nonce: str
    verifier: str


class Provider:
    def __init__(self, settings: SignInSettings, redirect_uri: str) -> None:
        self._settings, self._redirect_uri = settings, redirect_uri
        try:
            self._tls = ssl.create_default_context(cafile=settings.ca)
        except OSError:
            raise InputError(f"{settings.ca}: expected a file of PEM certificates") from None
        self._secret = None
        if file := settings.client_secret_file:
            self._secret = read_text(file, 2**20).strip()
            if not self._secret or not self._secret.isprintable():
                raise InputError(f"{file}: expected the client's secret alone, on one line")
        self._keys = IssuerKeys(settings, lambda: self._tls, direct=False)
        self._known: TTLCache[str, dict[str, Any]] = TTLCache(1, REFRESH_AFTER)

    async def authorization_url(self, attempt: Attempt) -> str:
        url: str = prepare_grant_uri(
            (await self._metadata())["authorization_endpoint"],
            self._settings.audience,
            "code",
            self._redirect_uri,
            [*dict.fromkeys(["openid", *" ".join(self._settings.scopes).split()])],
            attempt.state,
            nonce=attempt.nonce,
            code_challenge=create_s256_code_challenge(attempt.verifier),
            code_challenge_method="S256",
            prompt="login",  # or the next person at this browser could undo a sign-out with one click
        )
        return url

    async def person(self, code: str, attempt: Attempt) -> Principal:
        """Return who signed in, with the attributes that their claims give, or raise Refused."""
        metadata, settings = await self._metadata(), self._settings
        tokens = await self._exchange(metadata, code, attempt)
        claims = await self._id_claims(tokens, attempt)
        # In this flow a provider may keep every claim but `sub` for its UserInfo endpoint.
        wanted = {settings.name_claim, *settings.attributes.values()}
        if "userinfo_endpoint" in metadata and any({path, path.split(".")[0]}.isdisjoint(claims) for path in wanted):
            bearer = {"authorization": f"Bearer {tokens.get('access_token')}"}
            more = await self._ask("GET", metadata["userinfo_endpoint"], bearer)
            if more.get("sub") != claims["sub"]:
                raise _invalid("its UserInfo is about somebody else")
            claims = more | claims
        if "email" in wanted and claims.get("email_verified", True) not in (True, "true"):
            raise _invalid("it has not verified this email address")
        return principal_of(claims, settings)

    async def _exchange(self, metadata: Mapping[str, Any], code: str, attempt: Attempt) -> dict[str, Any]:
        offered = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in offered else "client_secret_post"
        client = ClientAuth(self._settings.audience, self._secret, method if self._secret else "none")
        form = prepare_token_request(
            "authorization_code", redirect_uri=self._redirect_uri, code=code, code_verifier=attempt.verifier
        )
        headers = {"content-type": "application/x-www-form-urlencoded"}
        return await self._ask("POST", *client.prepare("POST", metadata["token_endpoint"], headers, form))

    async def _id_claims(self, tokens: Mapping[str, Any], attempt: Attempt) -> dict[str, Any]:
        settings, now = self._settings, time()
        expected = {"iss": {"essential": True, "value": settings.url}, "sub": {"essential": True}}
        asked = {"client_id": settings.audience, "nonce": attempt.nonce, "access_token": tokens.get("access_token")}
        try:
            signed = Signed(tokens["id_token"], tuple(settings.algorithms))
            key_id = signed.header.get("kid")
            keys = await self._keys.current(key_id, now)
            if not any(key_id in (None, key.kid) and signed.is_signed_by(key) for key in keys):
                raise _invalid("its ID token is not signed by one of its keys, with a listed algorithm")
            CodeIDToken(signed.claims, signed.header, expected, asked).validate(int(now), _SKEW)
        except (*UNREADABLE, OverflowError) as error:
            claim = getattr(error, "claim", None)
            raise _invalid(f'its ID token\'s "{claim}" is wrong' if claim else "it gave no valid ID token") from None
        return signed.claims

    async def _metadata(self) -> dict[str, Any]:
        if (metadata := self._known.get("metadata")) is None:
            metadata = await self._ask("GET", discovery_url(self._settings))
            if metadata.get("issuer") != self._settings.url:
                raise _unusable("its metadata names another issuer; `issuer` must match exactly, last slash included")
            for name in ("authorization_endpoint", "token_endpoint", *({"userinfo_endpoint"} & metadata.keys())):
                if not str(metadata.get(name)).startswith("https://"):
                    raise _unusable(f"its metadata has no https {name}")
            self._known["metadata"] = metadata
        return metadata

    async def _ask(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, body: str | None = None
    ) -> dict[str, Any]:
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as session,
                session.request(
                    method, url, data=body, ssl=self._tls, proxy=proxy_for(URL(url)), allow_redirects=False
                ) as reply,
            ):
                answer = await reply.json(content_type=None) if reply.status in (200, 400, 401) else None
        except aiohttp.ClientConnectorCertificateError:
            raise _unusable("its certificate is not trusted; name its CA under `ca`") from None
        except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
            raise _unusable(f"it gave no answer that could be read ({type(error).__name__})") from None
        if not isinstance(answer, dict):
            raise _unusable(f"it answered {reply.status}, and not with a JSON object")
        if reply.status != 200:
            raise declined(answer.get("error"))
        return answer


def declined(error: object) -> Unauthenticated:
    """Repeat only an error's code, so that a link cannot put words of its own on the page."""
    code = error if isinstance(error, str) and error.isidentifier() and len(error) < 40 else "an error"
    return Unauthenticated("review.declined", f"the provider answered {code}")


def _invalid(cause: str) -> Unauthenticated:
    return Unauthenticated("token.invalid", f"the provider's answer does not hold: {cause}")


def _unusable(cause: str) -> Unavailable:
    _log.warning("cannot use the sign-in provider", cause=cause)
    return Unavailable("issuer.unavailable", f"the provider cannot be used: {cause}")
