"""Find faces with YuNet, in the sandbox. It misses some (docs/transformers.md), so it only adds to what is declared.

YuNet's makers ship it in `yuface`, but only for Python 3.11 on x86-64 Linux. Elsewhere OpenCV runs the same network.
"""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cachetools import LRUCache

from partseal import sandbox
from partseal.content import images
from partseal.content.regions import Region
from partseal.model.errors import Denied, InputError, MissingExtra

_REPOSITORY, _FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
# A picture is searched once, however many recipients it has and however often a task's history repeats it.
_found: LRUCache[object, tuple[Region, ...]] = LRUCache(1024)
_lock = threading.Lock()


@dataclass(frozen=True)
class Detector:
    model: Path | None = None

    def __call__(self, image: bytes, marked: Sequence[Region]) -> tuple[Region, ...]:
        return find_faces(image, marked, self.model)

    def path(self) -> str | None:
        """Return the argument of `face_search.load`, or raise InputError."""
        return str(self.model) if self.model else _default_model()


def find_faces(image: bytes, marked: Sequence[Region] = (), model: Path | None = None) -> tuple[Region, ...]:
    """Return a `face` region around each face that `marked` does not cover, or raise Refused."""
    key = (hashlib.sha256(image).digest(), model, *marked)
    with _lock:
        found = _found.get(key)
    if found is None:
        try:
            boxes = sandbox.call(
                *("partseal.content.face_search:search", image, [each[1:] for each in marked]),
                seconds=120,
                memory=images.MEMORY,
                prepare=["partseal.content.face_search:load", Detector(model).path()],
            )
        except InputError as error:
            raise Denied("region.no-detector", f"the face detector does not load: {error}") from None
        found = tuple(sorted(Region("face", *map(int, box)) for box in boxes))
        with _lock:
            _found[key] = found
    return found


def has_none(image: bytes, model: Path | None = None) -> bool:
    """Say whether this picture has lately been searched, with no face found."""
    key = (hashlib.sha256(image).digest(), model)
    with _lock:
        return _found.get(key) == ()


def detector(model: Path | None = None) -> Detector:
    """`model` is YuNet's ONNX file, or its folder. Raise InputError if it is not there, or the extra is missing."""
    needed = ("cv2",) if model else ("yuface", "numpy") if find_spec("yuface") else ("cv2", "huggingface_hub")
    if not all(map(find_spec, needed)):
        raise MissingExtra("finding faces", "faces")
    model = model and (model / _FILE if model.is_dir() else model).absolute()
    if model and not model.is_file():
        raise InputError(f"face-model: there is no file {model}")
    return Detector(model)


@cache
def _default_model() -> str | None:
    """None is the one inside `yuface`."""
    if find_spec("yuface"):
        return None
    from huggingface_hub import hf_hub_download

    # The cache comes first, so that only the first use needs the network.
    for cached in (True, False):
        with suppress(OSError):
            path = Path(hf_hub_download(_REPOSITORY, _FILE, local_files_only=cached))
            if hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256:
                return str(path)
    raise InputError(f"{_FILE} did not download from {_REPOSITORY} on Hugging Face; set face-model to a copy")
