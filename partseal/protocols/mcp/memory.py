"""What one worker remembers between a client's requests."""

import secrets
import threading
from hashlib import blake2b
from typing import Any, NamedTuple

from cachetools import LRUCache

from partseal.model.part import Json

MAX_REMEMBERED = 16_384


class Call(NamedTuple):
    """A JSON-RPC request, as far as it is needed to read what answers it."""

    id: Json = None  # None for a notification, a response, or a session's own stream
    sent_id: Json = None  # the one that the server is given
    tool: str | None = None


class Resumption(NamedTuple):
    event_id: str  # the server's own
    call: Call
    said: dict[str, Any]  # the call's purpose, patient and trace


class Memory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: LRUCache[tuple[Json, ...], Any] = LRUCache(MAX_REMEMBERED)

    def keep_cursor(self, cursor: str) -> None:
        self._put(("cursor", _digest(cursor)), True)

    def gave_cursor(self, cursor: Json) -> bool:
        return type(cursor) is str and bool(self._get(("cursor", _digest(cursor))))

    def keep_call(self, session: str, call: Call) -> None:
        self._put(("call", session, call.id), call.sent_id)

    def sent_id(self, session: str, call_id: Json) -> Json:
        return self._get(("call", session, call_id)) or call_id

    def keep_event(self, session: str, resumption: Resumption) -> str:
        """Return the id that the client is given for this event."""
        self._put(("event", session, event_id := secrets.token_hex(12)), resumption)
        return event_id

    def resumption(self, session: str | None, event_id: str) -> Resumption | None:
        found: Resumption | None = self._get(("event", session, event_id))
        return found

    def _put(self, key: tuple[Json, ...], value: object) -> None:
        with self._lock:
            self._kept[key] = value

    def _get(self, key: tuple[Json, ...]) -> Any:
        with self._lock:
            return self._kept.get(key)


def _digest(cursor: str) -> bytes:
    return blake2b(cursor.encode(), digest_size=16).digest()
