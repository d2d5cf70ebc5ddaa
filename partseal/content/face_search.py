"""Search a picture for faces of any size and at any angle. Call this only in a sandbox.

YuNet finds faces that are nearly upright, and is surest from about 60 pixels. So the picture is searched at several
sizes and angles for anything like a face, and each find gets a second look at that size. Nearly all of the time is
the network's, and grows with the pixels that it is shown.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from PIL import Image

from partseal.content.patches import Box
from partseal.content.regions import check_count, check_cuttable, single_frame

# The scores that earn a second look, that count as a face there, and that need none. A cat can score 0.7 at the first.
_HINT, _SURE, _CERTAIN = 0.2, 0.7, 0.8
_LIKELY = 0.5  # for a face that was there a frame ago
_SMALLEST = 10  # YuNet is trained on no smaller face
_LARGE = 96
_OVERVIEW = 96  # a search at this size finds the faces that fill the picture
_DETAIL, _MOST_ENLARGED = 480, 3
LARGEST = 2048  # time grows with the area, so a larger picture is scaled down to this
_CLOSE_UP, _FACE_IN_CLOSE_UP = 128, 80
MARGIN = 0.25  # YuNet frames brow to chin, and leaves out hair and ears

_detect: Callable[[Any], list[Sequence[float]]]  # from BGR pixels to each face's score, x, y, width and height


class Face(NamedTuple):
    score: float
    x: float  # of its centre
    y: float
    width: float
    height: float
    angle: float  # the turn that stands it upright, in degrees

    def box(self, margin: float) -> tuple[float, float, float, float]:
        cos, sin = (abs(each(math.radians(self.angle))) for each in (math.cos, math.sin))
        across = (self.width * cos + self.height * sin) * (0.5 + margin)
        down = (self.width * sin + self.height * cos) * (0.5 + margin)
        return self.x - across, self.y - down, self.x + across, self.y + down

    def is_sure(self) -> bool:
        return self.score >= self.enough()

    def enough(self) -> float:
        """A large face is sharp and scores high, so it gets no benefit of the doubt, which folded cloth could take."""
        return _CERTAIN if min(self.width, self.height) >= _LARGE else _SURE

    def lies_in(self, box: Sequence[float]) -> bool:
        """Its rim is left out, since no two looks agree on that."""
        left, top, right, bottom = self.box(-0.15)
        return box[0] <= left and box[1] <= top and right <= box[2] and bottom <= box[3]

    def is_marked_by(self, box: Sequence[float]) -> bool:
        """Hair and neck around a filled mark still look like a face, whose middle is then in the mark."""
        reach = min(self.width, self.height) / 5
        return box[0] + reach <= self.x <= box[2] - reach and box[1] + reach <= self.y <= box[3] - reach


def load(model: str | None) -> None:
    global _detect
    Image.init()
    if model is None:
        from yuface.yuface import detect

        def with_yuface(pixels: Any) -> list[Sequence[float]]:
            # Its numbers are unsigned, though a face can begin left of the picture.
            return [(row[0] / 100, *row[1:5]) for row in detect(pixels).astype("int16").tolist()]

        _detect = with_yuface
        return
    import cv2

    cv2.setNumThreads(0)
    network = cv2.FaceDetectorYN.create(model, "", (32, 32), _HINT)

    def with_opencv(pixels: Any) -> list[Sequence[float]]:
        network.setInputSize(pixels.shape[1::-1])
        rows = network.detect(pixels)[1]
        return [] if rows is None else [(row[14], *row[:4]) for row in rows.tolist()]

    _detect = with_opencv


def search(image: bytes, marked: Sequence[Sequence[int]]) -> list[tuple[int, int, int, int]]:
    """Return x, y, width and height around each face that lies in none of the `marked` boxes."""
    picture = single_frame(image)
    if min(picture.pixels.size) < _SMALLEST:
        return []
    # Alpha is dropped, since a reader can drop it too.
    pixels = picture.pixels.convert("RGB")
    marks = [(x, y, x + w, y + h) for x, y, w, h in marked]
    # What is found must not depend on what is protected, or its place would tell something of that.
    for mark in marks:
        pixels.paste("grey", mark)
    regions = []
    for face in faces_in(pixels, marks=marks):
        box = face.box(MARGIN)
        left, top = (max(0, math.floor(each)) for each in box[:2])
        right, bottom = (min(side, math.ceil(each)) for side, each in zip(pixels.size, box[2:], strict=True))
        if left < right and top < bottom:
            check_cuttable(picture)
            regions.append((left, top, right - left, bottom - top))
            check_count([*marked, *regions])
    return regions


def faces_in(
    pixels: Image.Image,
    known: Sequence[Sequence[float]] = (),
    *,
    marks: Sequence[Sequence[float]] = (),
    area: Box | None = None,
    glance: bool = False,
) -> Iterator[Face]:
    """Yield the faces that lie in no `known` box. Small ones are looked for only in the `area`.

    A `glance` costs about a tenth, and sees only faces that are roughly upright, and not the smallest.
    """
    known = [*known]
    for hint in sorted(_hints(pixels, area or (0, 0, *pixels.size), glance), reverse=True):
        if any(map(hint.lies_in, known)) or not (face := _second_look(pixels, hint)):
            continue
        if not any(map(face.lies_in, known)) and not any(map(face.is_marked_by, marks)):
            known.append(face.box(MARGIN))
            yield face


def look_again(pixels: Image.Image, expected: Face) -> Face | None:
    """Return the face that an earlier frame leads one to expect about here. Less of a likeness will do for that."""
    return _look_closely(pixels, expected, _LIKELY)


def _hints(pixels: Image.Image, area: Box, glance: bool) -> Iterator[Face]:
    longest = max(pixels.size)
    overview, detail = (min(_MOST_ENLARGED, side / longest) for side in (_OVERVIEW, _DETAIL))
    passes: dict[float, tuple[int, ...]] = {overview: (0, 45), detail: (0, 45)}
    if longest > _DETAIL * 4 / 3 and not glance:
        passes[min(1, LARGEST / longest)] = (0,)
    for scale, tilts in passes.items():
        left, top, right, bottom = box = (0, 0, *pixels.size) if scale == overview else area
        size = [max(1, round(side * scale)) for side in (right - left, bottom - top)]
        scaled = pixels.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=2 if glance else None)
        for tilt in (0,) if glance else tilts:
            tilted = scaled.rotate(tilt, Image.Resampling.BILINEAR, expand=True)
            for turn in (0,) if glance and scale != overview else (0, 90, 180, 270):  # These only move pixels.
                turned = tilted.rotate(turn, expand=True)
                yield from _faces(turned, ((left + right) / 2, (top + bottom) / 2), scale, tilt + turn)


def _second_look(pixels: Image.Image, hint: Face) -> Face | None:
    return hint if hint.score >= _CERTAIN else _look_closely(pixels, hint, hint.enough())


def _look_closely(pixels: Image.Image, hint: Face, enough: float) -> Face | None:
    scale = _FACE_IN_CLOSE_UP / max(hint.width, hint.height, 4)
    rim = _CLOSE_UP // 4  # enough to fill the corners after any turn
    near = _close_up(pixels, hint, scale, _CLOSE_UP + 2 * rim)
    for angle in (hint.angle, hint.angle - 20, hint.angle + 20):
        turned = near.rotate(angle, Image.Resampling.BILINEAR).crop((rim, rim, rim + _CLOSE_UP, rim + _CLOSE_UP))
        for face in _faces(turned, (hint.x, hint.y), scale, angle):
            if face.score >= enough and hint.lies_in(face.box(MARGIN)):
                return face
    return None


def _close_up(pixels: Image.Image, face: Face, scale: float, side: int) -> Image.Image:
    """Return the scaled square around a face. Only what lies in the picture is scaled, since the rest can be vast."""
    reach = side / scale / 2
    left, top = max(0, face.x - reach), max(0, face.y - reach)
    right, bottom = min(pixels.width, face.x + reach), min(pixels.height, face.y + reach)
    near = Image.new("RGB", (side, side))
    size = (round((right - left) * scale), round((bottom - top) * scale))
    if min(size) > 0:
        inside = pixels.resize(size, Image.Resampling.LANCZOS, (left, top, right, bottom), reducing_gap=3)
        near.paste(inside, (round((left - face.x + reach) * scale), round((top - face.y + reach) * scale)))
    return near


def _faces(turned: Image.Image, centre: tuple[float, float], scale: float, angle: float) -> Iterator[Face]:
    """`turned` shows the picture around `centre`, scaled and then turned. The faces are placed in the picture."""
    # YuNet halves a picture five times, so its sides must be multiples of 32.
    padded = turned.crop((0, 0, turned.width + -turned.width % 32, turned.height + -turned.height % 32))
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    for score, x, y, w, h in _detect(numpy.ascontiguousarray(numpy.asarray(padded)[:, :, ::-1])):
        across, down = (x + (w - turned.width) / 2) / scale, (y + (h - turned.height) / 2) / scale
        x, y = centre[0] + across * cos - down * sin, centre[1] + across * sin + down * cos
        yield Face(score, x, y, w / scale, h / scale, angle)
