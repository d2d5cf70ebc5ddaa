"""An issuer's public keys: fetched when needed, fetched again as they rotate, and dropped when they go stale."""

import asyncio
import base64
import json
import math
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import structlog
from joserfc.errors import JoseError
from joserfc.jwk import Key, import_key
from yarl import URL

from partseal.model.errors import InputError, Unavailable
from partseal.settings.config import Issuer
from partseal.settings.egress import proxy_for
from partseal.settings.values import is_url

REFRESH_AFTER = 300
STALE_AFTER = 3600
RETRY_AFTER = 5  # so that tokens with made-up key ids cannot make the node flood the issuer
_MAX_SIZE = 2**20
_MAX_KEYS = 100
_TIMEOUT = 5
_log = structlog.get_logger()


class IssuerKeys:
    def __init__(self, issuer: Issuer, context: Callable[[], ssl.SSLContext], *, direct: bool) -> None:
        """`direct` is for the authority, which like any peer is reached without HTTPS_PROXY."""
        self._issuer, self._direct = issuer, direct
        self._keys: list[Key] = []
        self._document: Any = None
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._file = Path(issuer.keys) if issuer.keys and not is_url(issuer.keys) else None
        self._context = context  # made for each fetch, since the files in it are renewed
        if self._file:
            try:
                _public_keys(_read_file(self._file))
            except (OSError, ValueError, RecursionError):
                raise InputError(f'{self._file}: expected a JSON key set, {{"keys": [...]}}, of public keys') from None
        elif not direct:
            proxy_for(URL(issuer.keys or issuer.url))  # a proxy that cannot be used should stop the start

    async def current(self, key_id: str | None, now: float) -> list[Key]:
        """Return the keys, or raise Unavailable. It is the same list for as long as they do not change."""
        known = any(key_id in (None, key.kid) for key in self._keys)
        age = abs(now - self._fetched_at)
        idle = self._fetching is None or self._fetching.done()
        if (age > REFRESH_AFTER or not known) and idle and abs(now - self._tried_at) > RETRY_AFTER:
            self._tried_at = now
            self._fetching = asyncio.create_task(self._refresh(now))
        # While the keys in hand will do, no call waits for an issuer that may be down.
        if self._fetching and (age > STALE_AFTER or not known):
            await asyncio.shield(self._fetching)
        if abs(now - self._fetched_at) > STALE_AFTER:
            raise Unavailable("issuer.unavailable", "this node cannot get the keys of the token's issuer")
        return self._keys

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])

    async def _refresh(self, now: float) -> None:
        try:
            document = _read_file(self._file) if self._file else await self._download()
            if document != self._document:
                self._keys, self._document = _public_keys(document), document
            self._fetched_at = now
        except (aiohttp.ClientError, InputError, OSError, ValueError, RecursionError) as error:
            cause = str(error) if type(error) is ValueError else type(error).__name__
            _log.warning("cannot get an issuer's keys", issuer=self._issuer.url, cause=cause)

    async def _download(self) -> Any:
        connector = aiohttp.TCPConnector(ssl=await asyncio.to_thread(self._context))
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=_TIMEOUT)) as session:
            url = self._issuer.keys
            if url is None:
                metadata = await self._get(session, discovery_url(self._issuer))
                url = str(metadata.get("jwks_uri"))
                if metadata.get("issuer") != self._issuer.url or not url.startswith("https://"):
                    raise ValueError("its metadata names another issuer, or has no https jwks_uri")
            return await self._get(session, url)

    async def _get(self, session: aiohttp.ClientSession, url: str) -> dict[str, Any]:
        proxy = None if self._direct else proxy_for(URL(url))
        async with session.get(url, proxy=proxy, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ValueError(f"it answered {reply.status}")
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MAX_SIZE:
                    raise ValueError("its answer is too large")
        return _json_object(body)


def discovery_url(issuer: Issuer) -> str:
    return issuer.url.rstrip("/") + "/.well-known/openid-configuration"


def _read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _json_object(file.read(_MAX_SIZE))


def _json_object(text: bytes | bytearray) -> dict[str, Any]:
    found = json.loads(text)
    if not isinstance(found, dict):
        raise ValueError("expected a JSON object")
    return found


def _public_keys(document: dict[str, Any]) -> list[Key]:
    """Keep the keys that can verify a signature and not make one. Kinds that are unknown here are skipped."""
    entries = document.get("keys")
    if not isinstance(entries, list) or len(entries) > _MAX_KEYS:
        raise ValueError(f"expected a list of at most {_MAX_KEYS} keys")
    keys = []
    for entry in entries:
        with suppress(ValueError):
            keys.append(public_key(entry))
    if entries and not keys:
        raise ValueError("none of its keys is a public signing key")
    return keys


def public_key(fields: Any) -> Key:
    """Return the public signing key in a JWK, or raise ValueError."""
    try:
        if fields["kty"] not in ("EC", "OKP", "RSA") or "d" in fields or fields.get("use", "sig") != "sig":
            raise ValueError
        # A shorter modulus is weak, and a longer one or a long exponent is slow to check.
        if fields["kty"] == "RSA" and not (2048 <= _bits(fields["n"]) <= 8192 and _bits(fields["e"]) <= 33):
            raise ValueError
        return import_key(fields)
    except (JoseError, TypeError, KeyError, AssertionError):
        raise ValueError from None


def _bits(number: str) -> int:
    return int.from_bytes(base64.urlsafe_b64decode(number + "==")).bit_length()
