"""Each call to a model repeats the conversation so far. Its unchanged beginning keeps its labels, and needs no scan."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import orjson
from cachetools import LRUCache

from partseal.model.label import Label

MAX_CONVERSATIONS = 8192


class Beginning(NamedTuple):
    """What is kept of the first turns of a conversation. It holds no content."""

    turns: int = 0
    labels: tuple[Label, ...] = ()  # of the turns that went as they came
    changed: Mapping[int, tuple[Label, ...]] = {}  # the others, to be filtered again, with each item's label


class Conversations:
    """One worker's memory of them. Forgetting one costs a scan, and is never less strict about new text."""

    def __init__(self) -> None:
        self.beginnings: LRUCache[bytes, Beginning] = LRUCache(MAX_CONVERSATIONS)
        self.lock = threading.Lock()

    def between(self, *scope: str) -> "Seen":
        """Return the view for one sender, one recipient and one policy."""
        return Seen(self, orjson.dumps(scope))


class Seen(NamedTuple):
    conversations: Conversations
    seed: bytes

    def about(self, api: str) -> "Seen":
        """Return the view for one of a dialect's APIs, since another may read the same turn differently."""
        return self._replace(seed=self.seed + orjson.dumps(api))

    def digests(self, turns: Iterable[bytes]) -> list[bytes]:
        """Return a digest of each beginning: the first turn, the first two, and so on."""
        chain, digests = blake2b(self.seed, digest_size=20), []
        for turn in turns:
            chain.update(turn + b"\n")
            digests.append(chain.digest())
        return digests

    def longest(self, digests: Sequence[bytes]) -> Beginning:
        with self.conversations.lock:
            return next(filter(None, map(self.conversations.beginnings.get, reversed(digests))), Beginning())

    def keep(self, digest: bytes, beginning: Beginning) -> None:
        with self.conversations.lock:
            self.conversations.beginnings[digest] = beginning
