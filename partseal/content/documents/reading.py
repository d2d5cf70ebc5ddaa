"""The node's side: have the sandbox read or edit a file. These calls block, and what comes back is checked."""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from cachetools import TTLCache

from partseal import sandbox
from partseal.content import ocr
from partseal.content.documents import limits
from partseal.content.documents.limits import Reason
from partseal.content.sniffing import sniff
from partseal.content.wrapped import is_recording
from partseal.model.errors import InputError, Malformed, TooLarge, Unavailable

_FORMATS = f"{__package__}.formats"
_MODULES = {"documents": ("lxml", "pypdf", "pypdfium2"), "dicom": ("pydicom",), "recordings": ("av",)}
_MAX_ROUNDS = 3

Edits = Mapping[str, Sequence[tuple[int, int, str]]]


class Contents(NamedTuple):
    texts: Sequence[str]
    gaps: Mapping[Reason, str]  # why some of the file was not read

    def __repr__(self) -> str:
        return f"<contents, gaps={[*self.gaps]}>"


# Labelling and filtering each ask for a file, and a conversation with a model sends its files again with each turn.
_recent: TTLCache[bytes, Contents] = TTLCache(
    2 * limits.MAX_TEXT, limits.SECONDS, getsizeof=lambda each: 1024 + sum(map(len, each.texts))
)
_lock = threading.Lock()


class Files:
    """Reads the files of one part, which share a limit of time."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + limits.SECONDS

    def read(self, data: bytes, stated: str = "") -> Contents:
        extras = installed()
        key = hashlib.sha256(data).digest() + repr((stated, extras)).encode()
        with _lock:
            if (contents := _recent.get(key)) is not None:
                return contents
        try:
            # The models take memory and seconds to load, so they are asked for only once a picture has been met.
            first = [each for each in extras if each != "ocr" or any(t.startswith("image/") for t in sniff(data))]
            contents = _checked(self._call("read", data, stated, first))
            if "pixels" in contents.gaps and first != extras:
                contents = _checked(self._call("read", data, stated, extras))
        except TooLarge:
            limit = f"{limits.SECONDS} seconds or {limits.MEMORY >> 30} GiB of memory"
            return Contents((), {"too-large": f"reading it takes more than {limit}"})
        except Malformed:
            return Contents((), {"damaged": "its reader failed on it"})
        with _lock:
            _recent[key] = contents
        return contents

    def edited(self, data: bytes, stated: str, edits: Edits, search: Callable[[Contents], Edits]) -> bytes | None:
        """Return the file with these edits, or None unless reading that again shows no match and no new gap."""
        gaps = self.read(data, stated).gaps
        for _ in range(_MAX_ROUNDS):
            try:
                edited = self._call("edit", data, stated, [each for each in installed() if each != "ocr"], edits)
            except (TooLarge, Malformed):
                return None
            if type(edited) is not bytes or edited == data or sniff(edited) != sniff(data):
                return None
            data, contents = edited, self.read(edited, stated)
            if contents.gaps.keys() - gaps.keys():
                return None
            # An edit can bring a new match together, or show one that another reading of the same text hid.
            if not (edits := search(contents)):
                return data
        return None

    def _call(self, function: str, data: bytes, stated: str, extras: list[str], *more: object) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TooLarge("sandbox.too-slow")
        memory = (limits.MEMORY_WITH_OCR if "ocr" in extras else limits.MEMORY) + 2 * len(data)
        # FFmpeg's libraries are large, so they are kept loaded only for files that are recordings themselves.
        loaded = [each for each in extras if each != "recordings" or any(map(is_recording, sniff(data)))]
        arguments, prepare = (data, stated, extras, *more), (f"{_FORMATS}:prepare", loaded)
        try:
            return sandbox.call(f"{_FORMATS}:{function}", *arguments, seconds=left, memory=memory, prepare=prepare)
        except InputError as error:
            raise Unavailable("sandbox.unavailable", str(error)) from None


def installed() -> list[str]:
    extras = [extra for extra, modules in _MODULES.items() if all(map(find_spec, modules))]
    return [*extras, "ocr"] if ocr.installed() else extras


def _checked(answer: Any) -> Contents:
    match answer:
        case {"texts": list(texts), "gaps": dict(gaps)} if (
            all(type(each) is str for each in (*texts, *gaps.values()))
            and gaps.keys() <= {*limits.REASONS}
            and sum(map(len, texts)) <= limits.MAX_TEXT
        ):
            return Contents(texts, {reason: cause[:200] for reason, cause in gaps.items()})
    raise Malformed("sandbox.failed")
