"""Reviewers' sessions. Each has two secrets, a path and a cookie, and neither is of use without the other.

A browser sends a host's cookies to all its ports. So the cookie is scoped to the path, which no other port learns.
"""

import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from time import time

from partseal.model.principal import Principal

LIFE = 8 * 3600
IDLE = 30 * 60
MOST_EACH = 16  # for each reviewer, so that nobody's sign-ins end another's session

_ROOT = re.compile(r"/s/[\w-]+")


@dataclass(repr=False)
class Session:
    who: Principal
    began: float
    used: float
    root: str = field(default_factory=lambda: f"/s/{secrets.token_urlsafe(16)}")
    secret: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    # Another port cannot overwrite a cookie whose name it does not know.
    cookie: str = field(default_factory=lambda: f"partseal-review-{secrets.token_hex(8)}")

    def is_live(self, now: float) -> bool:
        return now - self.began < LIFE and now - self.used < IDLE


class Sessions:
    """They are kept in memory, and used from the event loop alone."""

    def __init__(self) -> None:
        self._by_root: dict[bytes, Session] = {}

    def begin(self, who: Principal) -> Session:
        now = time()
        self._by_root = {root: each for root, each in self._by_root.items() if each.is_live(now)}
        if len(own := [each for each in self._by_root.values() if each.who.name == who.name]) >= MOST_EACH:
            self.end(min(own, key=lambda each: each.used))
        session = Session(who, now, now)
        self._by_root[_digest(session.root)] = session
        return session

    def resume(self, root: str, cookies: Mapping[str, str]) -> Session | None:
        session, now = self._by_root.get(_digest(root)), time()
        if not (session and session.is_live(now) and same_secret(cookies.get(session.cookie, ""), session.secret)):
            return None
        session.used = now
        return session

    def end(self, session: Session) -> None:
        self._by_root.pop(_digest(session.root), None)


def root_of(path: str) -> str:
    """Return the start of a path that names a session, or ""."""
    return found[0] if (found := _ROOT.match(path)) else ""


def same_secret(one: str, other: str) -> bool:
    return hmac.compare_digest(_digest(one), _digest(other))


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
