"""A part is searched when it is labelled, filtered and opened, and a stream again for each sentence."""

import hashlib
import threading
from collections.abc import Callable
from typing import TypeVar

from cachetools import LRUCache, cached

_T = TypeVar("_T")
_KEPT = 1 << 15  # results' items


def remembered(function: Callable[[str], list[_T]]) -> Callable[[str], list[_T]]:
    """Keep the latest results by the text's digest, and not the text. A caller must not change one."""
    results: LRUCache[bytes, list[_T]] = LRUCache(_KEPT, lambda result: len(result) + 1)
    return cached(results, _digest, threading.Lock())(function)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
