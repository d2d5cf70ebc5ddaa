"""Read the text in a picture, offline and on one thread. It misses text that is tiny or faint (docs/benchmarks.md).

The models come inside the `rapidocr` package. Call this only in a sandbox.
"""

import os
from functools import cache
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from partseal.model.errors import from_extra

_TILE = 1600  # memory grows with the area that is searched at once
_OVERLAP = 400  # so that a word which one tile cuts is whole in the next
_SHRINK = 2400  # a picture up to this long is only scaled down to a tile, which leaves its text legible
_SMALLEST = 640  # a smaller picture is enlarged, up to four times, since the detector needs letters of some size


class Line(NamedTuple):
    text: str  # empty if it looks like a line, but cannot be read
    box: tuple[int, int, int, int]  # left, top, right, bottom
    score: float  # how sure the reading is, from 0 to 1


def installed() -> bool:
    return all(find_spec(name) for name in ("rapidocr", "onnxruntime"))


def read(picture: Image.Image) -> list[Line]:
    """Return the lines, from the top down. Those of a large picture may come twice. Raise MissingExtra."""
    picture = _opaque(picture)
    lines = _read_at(picture, 0, 0)
    if max(picture.size) > _SHRINK:
        starts = (range(0, max(1, side - _OVERLAP), _TILE - _OVERLAP) for side in picture.size)
        for left, top in product(*starts):
            tile = picture.crop((left, top, min(left + _TILE, picture.width), min(top + _TILE, picture.height)))
            lines += _read_at(tile, left, top)
    return lines


@cache
def load() -> Any:
    """Load the models, which `read` otherwise does at its first call. Raise MissingExtra."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with from_extra("reading text in pictures", "ocr"):
        import cv2
        import onnxruntime
        from rapidocr import RapidOCR
    onnxruntime.disable_telemetry_events()
    cv2.setNumThreads(0)
    engine = RapidOCR(
        params={
            "Global.log_level": "critical",
            "Global.use_vertical_padding": False,
            "Det.limit_side_len": 32,  # `_read_at` chooses the size
            "EngineConfig.onnxruntime.intra_op_num_threads": 1,
            "EngineConfig.onnxruntime.inter_op_num_threads": 1,
        }
    )
    # Each model is loaded when it is first needed, and only a picture with text needs all three.
    engine(Image.new("RGB", (32, 32)), use_det=False)
    engine(Image.new("RGB", (32, 32)), use_det=True)
    return engine


def _read_at(picture: Image.Image, left: int, top: int) -> list[Line]:
    longest = max(picture.size)
    scale = min(max(1, _SMALLEST / longest), 4, _TILE / longest)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    # The detector overlooks text that touches the edge, and refuses a picture that is very thin.
    margin = 16
    framed = ImageOps.expand(picture.resize(size, Image.Resampling.BICUBIC), margin, picture.getpixel((0, 0)))  # type: ignore[arg-type]
    # The engine's own call drops the lines that it cannot read, such as those in a script that it does not know.
    found, _, reading, _ = load().run_ocr_steps(load().load_img(framed), {})
    if found.boxes is None:
        return []
    lines = []
    for corners, text, score in zip(found.boxes, reading.txts, reading.scores, strict=True):
        points = ((corners - margin) / scale).clip(0, picture.size)
        (x0, y0), (x1, y1) = points.min(axis=0), points.max(axis=0)
        lines.append(Line(text, (left + int(x0), top + int(y0), left + round(x1), top + round(y1)), float(score)))
    return lines


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a deep picture white.
        deep = picture.convert("F")
        low, high = deep.getextrema()
        picture = deep.point(lambda value: (value - low) * (255 / ((high - low) or 1)))  # type: ignore[operator]
    if picture.has_transparency_data:
        # Both black and white letters show on grey.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "grey"), picture.convert("RGBA"))
    return picture.convert("RGB")
