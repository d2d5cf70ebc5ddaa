"""Follow one thing from frame to frame by its looks. Call this only in a sandbox."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy
from PIL import Image

from partseal.content import face_search
from partseal.content.face_search import Face

_LOOK, _LONGEST_LOOK = 32, 96  # the side of a square of the same area as a remembered look, and the most for any side
_FLAT = 2  # a look that deviates by fewer levels of grey would match anywhere
_ALIKE, _ALIKE_ANYWHERE = 0.6, 0.75  # correlations
_ZOOMS = (1, 0.94, 1.06)
_SLACK = 0.1  # of a followed mark's sides, since a match is not exact
# Frames for which a lost face stays covered. At the picture's edge, half of a face can show for long.
_COAST, _COAST_AT_EDGE = 15, 60
_CREDIT, _MOST_CREDIT = 10, 1500  # frames, for each in which a face was seen for sure

Span = tuple[float, float, float, float]  # left, top, right, bottom


class View(NamedTuple):
    colour: Image.Image
    grey: Image.Image


class Look(NamedTuple):
    width: int
    height: int
    pixels: bytes

    @classmethod
    def of(cls, view: View, box: Span) -> "Look":
        width, height = max(1, box[2] - box[0]), max(1, box[3] - box[1])
        scale = min(_LOOK / math.sqrt(width * height), _LONGEST_LOOK / max(width, height))
        size = max(2, round(width * scale)), max(2, round(height * scale))
        return cls(*size, _scaled(view, box, size).tobytes())

    def find(self, view: View, like: Span, area: Span) -> tuple[float, Span]:
        """Return the box of the size of `like` in the `area` that is most like this, and their correlation."""
        look = numpy.frombuffer(self.pixels, "uint8").reshape(self.height, self.width)
        width, height = max(1, like[2] - like[0]), max(1, like[3] - like[1])
        left, top, right, bottom = area
        size = round((right - left) * self.width / width), round((bottom - top) * self.height / height)
        if look.std() < _FLAT or size[0] < self.width or size[1] < self.height or size[0] * size[1] > 1 << 22:
            return 0, like
        scores = cv2.matchTemplate(numpy.asarray(_scaled(view, area, size)), look, cv2.TM_CCOEFF_NORMED)
        _, score, _, (x, y) = cv2.minMaxLoc(scores)
        x, y = left + x * (right - left) / size[0], top + y * (bottom - top) / size[1]  # type: ignore[assignment]
        return score, (x, y, x + width, y + height)


@dataclass
class MarkTrack:
    """A declared region. It stays covered where it was declared, and where what it first showed has gone."""

    kind: str
    declared: Span
    box: Span
    first: Look
    latest: Look
    end: float

    @classmethod
    def begin(cls, view: View, kind: str, box: Span, end: float) -> "MarkTrack":
        look = Look.of(view, box)
        return cls(kind, box, box, look, look, end)

    def follow(self, view: View) -> bool:
        """Return False if it is not found. It then stays where it last was."""
        # The first look cannot drift, and the latest knows how the thing has turned since.
        for look in (self.first, self.latest):
            zooms = (_grown(self.box, (zoom - 1) / 2) for zoom in (_ZOOMS if look is self.first else (1,)))
            score, box = max((look.find(view, each, _around(each)) for each in zooms), key=lambda each: each[0])
            if score >= _ALIKE:
                break
        else:
            score, box = self.first.find(view, self.box, (0, 0, *view.grey.size))
            if score < _ALIKE_ANYWHERE:
                return False
        self.box, self.latest = box, Look.of(view, box)
        return True

    def boxes(self) -> list[Span]:
        side = min(self.box[2] - self.box[0], self.box[3] - self.box[1])
        moved = max(abs(now - then) for now, then in zip(self.box, self.declared, strict=True)) > side / 16
        return [self.declared, _grown(self.box, _SLACK)] if moved else [self.declared]

    def state(self, size: tuple[int, int]) -> list[Any]:
        return [self.kind, *(_times(box, 1 / size[0], 1 / size[1]) for box in (self.declared, self.box)), self.first]

    @classmethod
    def resume(cls, state: list[Any], size: tuple[int, int]) -> "MarkTrack":
        kind, declared, box, look = state
        return cls(kind, _times(declared, *size), _times(box, *size), Look(*look), Look(*look), math.inf)


@dataclass
class FaceTrack:
    """A found face. While the detector does not see it, its last place, its course and its look are covered."""

    face: Face  # as it was last seen
    look: Look
    speed: tuple[float, float] | None = None
    alike: tuple[float, float] | None = None  # the centre of what now looks like it
    lost: int = 0  # for this many frames
    credit: int = _COAST  # frames for which a mere likeness keeps it, so that one false find does not last

    @classmethod
    def begin(cls, view: View, face: Face) -> "FaceTrack":
        return cls(face, Look.of(view, face.box(0)))

    def follow(self, view: View, *, after_cut: bool) -> bool:
        """Move on by one frame, in either direction of time. Return False once the face is gone."""
        was, self.lost, self.credit = self.face, self.lost + 1, self.credit - 1
        expected = self._at(self.alike) if self.alike else self._on_course()
        score, box = self.look.find(view, expected.box(0), _around(expected.box(0)))
        self.alike = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) if score >= _ALIKE_ANYWHERE else None
        found = face_search.look_again(view.colour, self._at(self.alike) if self.alike else expected)
        if found and found.is_sure():
            self.credit = min(max(0, self.credit) + _CREDIT, _MOST_CREDIT)
        elif found:
            # A doubtful find may frame something else, and would grow from frame to frame.
            found = self._at((found.x, found.y)) if self.credit > 0 else None
        if found:
            moved = (found.x - was.x) / self.lost, (found.y - was.y) / self.lost
            before = self.speed or moved
            self.speed = (before[0] + moved[0]) / 2, (before[1] + moved[1]) / 2
            self.face, self.look, self.alike, self.lost = found, Look.of(view, found.box(0)), None, 0
            return True
        left, top, right, bottom = was.box(face_search.MARGIN)
        at_edge = min(left, top, view.grey.width - right, view.grey.height - bottom) < 0 < self.credit
        is_coasting = not after_cut and self.lost <= (_COAST_AT_EDGE if at_edge else _COAST)
        return is_coasting or (self.alike is not None and self.credit > 0)

    def boxes(self) -> list[Span]:
        faces = [self.face, self._on_course(), *([self._at(self.alike)] if self.alike else ())]
        return [each.box(face_search.MARGIN) for each in faces]

    def is_same(self, other: "FaceTrack") -> bool:
        return self.face.lies_in(other.face.box(0.1)) and other.face.lies_in(self.face.box(0.1))

    def _on_course(self) -> Face:
        (across, down), frames = self.speed or (0, 0), min(self.lost, _COAST)
        return self._at((self.face.x + across * frames, self.face.y + down * frames))

    def _at(self, centre: tuple[float, float]) -> Face:
        return self.face._replace(x=centre[0], y=centre[1])


def _scaled(view: View, box: Span, size: tuple[int, int]) -> Image.Image:
    """Return the box at this size. What lies outside the picture is black, and is not scaled, since it can be vast."""
    across, down = size[0] / max(1, box[2] - box[0]), size[1] / max(1, box[3] - box[1])
    inside = max(0, box[0]), max(0, box[1]), min(view.grey.width, box[2]), min(view.grey.height, box[3])
    part = round((inside[2] - inside[0]) * across), round((inside[3] - inside[1]) * down)
    scaled = Image.new("L", size)
    if min(part) > 0:
        place = round((inside[0] - box[0]) * across), round((inside[1] - box[1]) * down)
        scaled.paste(view.grey.resize(part, Image.Resampling.BILINEAR, inside), place)
    return scaled


def _around(box: Span) -> Span:
    return _grown(box, 1)


def _grown(box: Span, share: float) -> Span:
    across, down = (box[2] - box[0]) * share, (box[3] - box[1]) * share
    return box[0] - across, box[1] - down, box[2] + across, box[3] + down


def _times(box: Span, across: float, down: float) -> Span:
    return box[0] * across, box[1] * down, box[2] * across, box[3] * down
