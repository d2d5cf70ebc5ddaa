"""An optional face detector. It misses faces (see docs/transformers.md), so it only adds to what is declared."""

import threading
from functools import cache
from typing import Any

from PIL import Image

from partseal.content import images
from partseal.content.regions import Region
from partseal.model.errors import MissingExtra

_MAX_SIDE = 640  # time grows with the area, so larger pictures are searched at this size
_SMALLEST = 24  # the cascade's own window
_MARGIN = 0.25  # the cascade frames eyes and mouth, and leaves out hair, ears and chin
_searching = threading.Lock()


def find_faces(image: bytes) -> tuple[Region, ...]:
    """Return a region of kind `face` around each upright face that looks at the camera."""
    cascade = load_detector()
    import numpy

    pixels = images.load(image).pixels.convert("L")
    width, height = pixels.size
    pixels.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.BOX)
    if min(pixels.size) < _SMALLEST:
        return ()
    with _searching:
        found = cascade.detect_multi_scale(
            img=numpy.asarray(pixels),
            scale_factor=1.1,
            step_ratio=1,
            min_size=(_SMALLEST, _SMALLEST),
            max_size=(min(pixels.size),) * 2,
            min_neighbor_number=4,
        )
    regions = []
    scale = width / pixels.width
    for face in found:
        margin = face["width"] * _MARGIN
        left, top = (max(0, int((face[key] - margin) * scale)) for key in "cr")
        right = min(width, int((face["c"] + face["width"] + margin) * scale))
        bottom = min(height, int((face["r"] + face["height"] + margin) * scale))
        regions.append(Region("face", left, top, right - left, bottom - top))
    return tuple(sorted(regions))


@cache
def load_detector() -> Any:
    """Raise InputError if the extra is missing. A node calls this as it starts."""
    try:
        from skimage.data import lbp_frontal_face_cascade_filename
        from skimage.feature import Cascade
    except ImportError:
        raise MissingExtra("finding faces", "faces") from None
    return Cascade(lbp_frontal_face_cascade_filename())
