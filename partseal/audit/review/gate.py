"""Who may see the review page. Only the sign-in form and the style sheet are open to all.

A script may send the credential as a bearer token, in the place of signing in.
"""

import hmac
import secrets
from hashlib import sha256
from ipaddress import ip_address
from threading import Lock
from urllib.parse import urlsplit

from cachetools import TLRUCache
from fastapi import Request

SESSION_LIFE = 8 * 3600
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src data:; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}

_MAX_SESSIONS = 64


class Gate:
    def __init__(self, credential: str) -> None:
        self._credential = _digest(credential)
        self._sessions: TLRUCache[bytes, None] = TLRUCache(_MAX_SESSIONS, lambda _key, _value, now: now + SESSION_LIFE)
        self._lock = Lock()
        # Browsers share cookies between ports, so two pages on one machine need two names.
        self.cookie = f"partseal-review-{secrets.token_hex(4)}"

    def accepts(self, credential: str) -> bool:
        return hmac.compare_digest(_digest(credential.strip()), self._credential)

    def new_session(self) -> str:
        session = secrets.token_urlsafe(32)
        with self._lock:
            self._sessions[_digest(session)] = None
        return session

    def end_session(self, request: Request) -> None:
        with self._lock:
            self._sessions.pop(self._session_of(request), None)

    def admits(self, request: Request) -> bool:
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.accepts(credential)
        with self._lock:
            return self._session_of(request) in self._sessions

    def _session_of(self, request: Request) -> bytes:
        return _digest(request.cookies.get(self.cookie, ""))


def names_loopback(host: str) -> bool:
    """Tell whether a Host header names this machine. Another name would let a web site's own scripts in."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
