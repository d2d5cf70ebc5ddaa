"""Protected regions in moving pictures: a video, or a run whose chunks are pictures or videos. These calls block.

The filled video is encoded afresh from its shown frames, and keeps nothing else but the sound. Not guaranteed: that a
lossy codec has left no faint trace of a region around it, or that every face is found in every frame.
"""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from cachetools import TTLCache
from PIL import Image

from partseal import sandbox
from partseal.content import images
from partseal.content import patches as stored
from partseal.content.faces import Detector
from partseal.content.regions import MAX_PATCHES, Mark, Patch, Region, declared_marks
from partseal.content.sniffing import sniff
from partseal.model.errors import Denied, InputError, Malformed, MissingExtra, Refused, TooLarge
from partseal.model.part import Part

MAX_BYTES = 64 << 20
SECONDS = 300
_MAX_STATE = 2 << 20
_TRACKING, _CUTTING = "partseal.content.tracking", "partseal.content.video_cutting"


class Tracked(NamedTuple):
    boxes: list[list[list[Any]]]  # for each frame: kind, left, top, right, bottom
    is_plain: bool  # the file holds no picture but those frames
    state: bytes  # for the next chunk

    def regions(self) -> tuple[Region, ...]:
        """Return those of the first frame."""
        return tuple(Region(kind, x, y, right - x, bottom - y) for kind, x, y, right, bottom in self.boxes[0])


# As with a picture, a video is searched once however many recipients it has.
_found: TTLCache[object, Tracked] = TTLCache(
    64 << 20, 600, getsizeof=lambda each: min(64 << 20, len(each.state) + sum(64 + 256 * len(at) for at in each.boxes))
)
_lock = threading.Lock()


class _Memory:
    """What the chunks of one run hand on: the tracker's state, and the marks that it follows."""

    state: bytes | None = None
    marks: tuple[Mark, ...] = ()


class Scene:
    """One chunk's place in a run. A chunk that says nothing of regions keeps those of the chunk before it."""

    def __init__(self, part: Part, before: "Scene | None", *, appended: bool) -> None:
        self.is_first, self._appended = before is None, appended
        self._memory: _Memory = before._memory if before else _Memory()
        self._outcome: Tracked | Refused | None = None
        self.kept: tuple[Mark, ...] = before._lasting if before else ()
        self._lasting: tuple[Mark, ...] = self.kept
        if part.metadata and part.metadata.get("regions") is not None:
            with suppress(Refused):  # Its part is refused when it is cut.
                marks = declared_marks(part, timed=True)
                self.kept, self._lasting = (), tuple(each for each in marks if each.end == float("inf"))

    def track(self, data: bytes, marks: Sequence[Mark], detector: Detector | None) -> Tracked:
        """Go on from the chunk before. That is done once, however often this chunk is decided."""
        if self._outcome is None:
            try:
                self._outcome = self._next(data, marks, detector)
            except Refused as error:
                self._outcome = error
        if isinstance(self._outcome, Refused):
            raise type(self._outcome)(self._outcome.rule, self._outcome.reason)
        return self._outcome

    def _next(self, data: bytes, marks: Sequence[Mark], detector: Detector | None) -> Tracked:
        memory = self._memory
        if self.kept and self.kept is not memory.marks:
            _need("cv2", "av")
            raise Denied("region.unsupported", "the chunk that declared its regions was not read; declare them again")
        state = memory.state if not marks and (self.kept or not memory.marks) else None
        tracked = track(data, marks, detector, state, strict=self._appended)
        memory.state, memory.marks = tracked.state, self._lasting
        return tracked._replace(state=b"")


def is_installed() -> bool:
    return all(map(find_spec, ("av", "cv2")))


def video_type(data: bytes) -> str | None:
    """Return the type of a file that is a video and nothing else."""
    types = sniff(data)
    return types[0] if len(types) == 1 and types[0].startswith("video/") else None


def track(
    data: bytes, marks: Sequence[Mark], detector: Detector | None, state: bytes | None = None, *, strict: bool = False
) -> Tracked:
    """Follow the marks, and with a detector every face. Raise Refused if the video or picture cannot be searched."""
    _need("av", "cv2")
    if len(data) > MAX_BYTES:
        raise TooLarge("region.too-large", f"a video with regions may have at most {MAX_BYTES >> 20} MiB")
    key = (
        hashlib.sha256(data).digest(),
        hashlib.sha256(state or b"").digest(),
        detector,
        strict and bool(state),
        *marks,
    )
    with _lock:
        if (found := _found.get(key)) is not None:
            return found
    try:
        answer = sandbox.call(
            *(f"{_TRACKING}:track", data, video_type(data) is not None, marks, detector is not None, state, strict),
            seconds=SECONDS,
            memory=images.MEMORY,
            prepare=[f"{_TRACKING}:load", detector is not None, detector and detector.path()],
        )
    except InputError as error:
        raise Denied("region.no-detector", f"the face detector does not load: {error}") from None
    found = Tracked(answer["boxes"], answer["plain"] is True, answer["state"])
    if type(found.state) is not bytes or len(found.state) > _MAX_STATE:
        raise Malformed("sandbox.failed", "following its regions gave no proper answer")
    with _lock:
        _found[key] = found
    return found


def cut(data: bytes, tracked: Tracked, hidden: Sequence[str]) -> tuple[bytes, tuple[Patch, ...]]:
    """Return the filled video and its patches. `hidden` are the kinds that may show in what is dropped from it."""
    kinds = sorted({*(box[0] for each in tracked.boxes for box in each), *(() if tracked.is_plain else hidden)})
    if not kinds:
        return data, ()
    filled, patches = _confined("cut", data, video_type(data), tracked.boxes, kinds)
    return filled, tuple(Patch(tuple(kinds), patch) for kinds, patch in patches)


def original(data: bytes, patches: Sequence[Patch]) -> bytes | None:
    """Return the video that this one is the filled copy of, if one of the patches holds it."""
    digest = hashlib.sha256(data).digest()
    return next(filter(None, (stored.original(patch.data, digest) for patch in patches)), None)


def restore(data: bytes, patches: Sequence[Patch]) -> tuple[bytes, list[Region]]:
    """Paint the patches into a video or a key frame, which may have been scaled. Return it, and what they cover."""
    types = sniff(data)
    if len(types) != 1 or not types[0].startswith(("image/", "video/")):
        return data, []
    if len(patches) > MAX_PATCHES:
        raise TooLarge("region.too-many", f"a video may have at most {MAX_PATCHES} patches")
    # A patch with the original shows all that the others do.
    patches = [max(patches, key=lambda each: len(each.kinds))] if any(map(_is_whole, patches)) else patches
    whole, boxes = _confined("paint", data, types[0], [patch.data for patch in patches])
    return bytes(whole), [
        Region(kind, box[0], box[1], box[2] - box[0], box[3] - box[1])
        for patch, box in zip(patches, boxes, strict=True)
        for kind in (patch.kinds if box else ())
    ]


def _is_whole(patch: Patch) -> bool:
    return stored.is_of_video(patch.data) and stored.original(patch.data, bytes(32)) is None


def _confined(function: str, *arguments: object) -> Any:
    _need("av")
    return sandbox.call(
        f"{_CUTTING}:{function}", *arguments, seconds=SECONDS, memory=images.MEMORY, prepare=[Image.init]
    )


def _need(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise Denied("region.unsupported", str(MissingExtra("Following regions from frame to frame", "video")))
