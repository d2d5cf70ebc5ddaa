"""Say where the protected regions are in each frame of a video, or of a live run of pictures. Only for a sandbox.

Every frame gets a glance for upright faces. A full search is made twice a second, at both ends, on both sides of a cut,
and in every picture of a run. Each looks only at what has changed since the last. A face that either finds is followed
onwards, and also back through the frames before it, in which it may already have shown.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain, pairwise
from typing import Any

import cbor2
import cv2
from PIL import Image, ImageChops, ImageStat

from partseal.content import face_search, video
from partseal.content.face_search import Face
from partseal.content.patches import Box
from partseal.content.regions import MAX_REGIONS, Mark, Region, check_inside, single_frame
from partseal.content.tracks import FaceTrack, Look, MarkTrack, Span, View
from partseal.model.errors import Denied, Malformed, TooLarge

_FULL_SECONDS, _FULL_FRAMES = 0.5, 15  # between full searches, at most
_BACK, _BACK_PIXELS = 75, 150_000_000  # frames that are kept for following a face back
_SKETCH = 480  # the long side of the copy in which changes are looked for
_CHANGED = [0] * 9 + [255] * 247  # by the difference in grey
_OPPOSITE = [*range(128, 256), *range(128)]
_CUT = 12  # a mean difference in grey, if it is also over twice that of the frame before
_OTHER, _THUMBNAIL = 30, (16, 16)  # the same, between the thumbnails of two pictures that show different things


@dataclass
class _Step:
    view: View
    sketch: Image.Image
    after_cut: bool
    boxes: list[tuple[str, Span]] = field(default_factory=list)
    searched: bool = False


def load(faces: bool, model: str | None) -> None:
    Image.init()
    cv2.setNumThreads(0)
    if faces:
        face_search.load(model)


def track(
    data: bytes, is_video: bool, marks: Sequence[Sequence[Any]], faces: bool, state: bytes | None, strict: bool
) -> dict[str, Any]:
    """`state` is what the chunk before left. Its marks hold, unless this one has some, or differs in shape.

    With `strict`, this chunk is known to go on from that one, so another shape is refused. Without, it may be a picture
    of something else, and keeps only the marks that are found in it, unless it looks much the same.
    """
    if is_video:
        frames: Iterable[tuple[Image.Image, float]] = (each[:2] for each in video.frames(data))
    else:
        frames = [(single_frame(data).pixels.convert("RGB"), 0)]
    waiting = [Mark(Region(*region), start, end) for region, start, end in marks]
    tracker = None
    for (pixels, time), (_, until) in pairwise(chain(frames, [(Image.Image(), math.inf)])):
        if tracker is None:
            for index, mark in enumerate(waiting):
                check_inside(mark.region, index, pixels.size)
            tracker = _Tracker(pixels.size, faces)
            if state is not None:
                tracker.resume(cbor2.loads(state), strict)
        # A mark begins with the frame that shows at its start. The last frame shows for a second, at most.
        due = [each for each in waiting if each.start < (time + 1 if until == math.inf else until)]
        waiting = [each for each in waiting if each not in due]
        tracker.add(pixels, time, due, is_last=until == math.inf)
    assert tracker is not None
    if waiting:
        raise Malformed("region.malformed", "a region starts after the video's end: count in seconds")
    boxes = tracker.boxes()
    is_plain = not is_video or video.holds_only(data, len(boxes))
    return {"boxes": boxes, "plain": is_plain, "state": cbor2.dumps(tracker.state())}


class _Tracker:
    def __init__(self, size: tuple[int, int], faces: bool) -> None:
        self._given, self._searches = size, faces
        self._size, self._sketch_size = _fitted(size, face_search.LARGEST), _fitted(size, _SKETCH)
        self._marks: list[MarkTrack] = []
        self._faces: list[FaceTrack] = []
        self._recent: deque[_Step] = deque(maxlen=min(_BACK, _BACK_PIXELS // math.prod(self._size)))
        self._all: list[list[tuple[str, Span]]] = []
        self._searched: Image.Image | None = None  # each part of the sketch, as it was when it was last searched
        self._full = (-math.inf, 0)  # the time and the number of that search's frame
        self._difference = 0.0
        self._unless_like: Image.Image | None = None

    def add(self, pixels: Image.Image, time: float, marks: Sequence[Mark], *, is_last: bool) -> None:
        colour = pixels if pixels.size == self._size else pixels.resize(self._size, reducing_gap=2)
        view = View(colour, colour.convert("L"))
        sketch = view.grey.resize(self._sketch_size, Image.Resampling.BOX)
        before = self._recent[-1] if self._recent else None
        difference = _difference(sketch, before.sketch) if before else 0
        step = _Step(view, sketch, difference > max(_CUT, 2 * self._difference))
        self._difference = difference
        if step.after_cut and before is not None and not before.searched:
            self._search(before, None)
        self._recent.append(step)
        self._all.append(step.boxes)
        self._follow_marks(step, time, marks)
        has_lost = self._follow_faces(step)
        is_due = time - self._full[0] >= _FULL_SECONDS or len(self._all) - self._full[1] >= _FULL_FRAMES
        if before is None or is_due or is_last or step.after_cut or has_lost:
            self._full = (time, len(self._all))
            self._search(step, None)
        else:
            self._search(step, before.sketch)
        if len(self._faces) > MAX_REGIONS:
            raise TooLarge("region.too-many", f"a frame may show at most {MAX_REGIONS} faces")

    def boxes(self) -> list[list[tuple[str, int, int, int, int]]]:
        """Return each frame's boxes, in its own pixels."""
        (width, height), found = self._given, []
        across, down = width / self._size[0], height / self._size[1]
        for spans in self._all:
            boxes = {
                (
                    kind,
                    *(max(0, math.floor(left * across)), max(0, math.floor(top * down))),
                    *(min(width, math.ceil(right * across)), min(height, math.ceil(bottom * down))),
                )
                for kind, (left, top, right, bottom) in spans
            }
            found.append(sorted(each for each in boxes if each[1] < each[3] and each[2] < each[4]))
        return found

    def state(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "marks": [each.state(self._size) for each in self._marks if each.end == math.inf],
            "faces": [astuple(each) for each in self._faces],
            "last": self._recent[-1].sketch.resize(_THUMBNAIL).tobytes(),
            "searched": self._searched and self._searched.tobytes(),
        }

    def resume(self, state: dict[str, Any], strict: bool) -> None:
        (width, height), size = state["size"], self._size
        self._unless_like = None if strict else Image.frombytes("L", _THUMBNAIL, state["last"])
        if math.isclose(width / height, size[0] / size[1], rel_tol=0.03):
            self._marks = [MarkTrack.resume(each, size) for each in state["marks"]]
        elif strict and state["marks"]:
            raise Denied(
                "region.unsupported", "its shape is not that of the chunk with the regions; declare them again"
            )
        if (width, height) == size:
            self._faces = [FaceTrack(Face(*face), Look(*look), *rest) for face, look, *rest in state["faces"]]
            self._searched = state["searched"] and Image.frombytes("L", self._sketch_size, state["searched"])

    def _follow_marks(self, step: _Step, time: float, new: Sequence[Mark]) -> None:
        last, self._unless_like = self._unless_like, None
        is_other = last is not None and _difference(last, step.sketch.resize(_THUMBNAIL)) > _OTHER
        self._marks = [each for each in self._marks if time <= each.end and (each.follow(step.view) or not is_other)]
        if is_other:
            self._faces, self._searched = [], None
        across, down = self._size[0] / self._given[0], self._size[1] / self._given[1]
        for (kind, x, y, w, h), _, end in new:
            box = (x * across, y * down, (x + w) * across, (y + h) * down)
            self._marks.append(MarkTrack.begin(step.view, kind, box, end))
        step.boxes += ((each.kind, box) for each in self._marks for box in each.boxes())

    def _follow_faces(self, step: _Step) -> bool:
        """Return whether a track has ended. Its place is searched again, since it may have covered another face."""
        tracks, self._faces, has_lost = self._faces, [], False
        for each in tracks:
            if not each.follow(step.view, after_cut=step.after_cut):
                has_lost, scale = True, self._sketch_size[0] / self._size[0]
                left, top, right, bottom = (round(side * scale) for side in each.face.box(face_search.MARGIN))
                place = (left, top, right, bottom)
                if self._searched is not None:
                    self._searched.paste(step.sketch.crop(place).point(_OPPOSITE), place)
            elif each.lost or not any(not other.lost and each.is_same(other) for other in self._faces):
                self._faces.append(each)
                _cover(step, each)
        return has_lost

    def _search(self, step: _Step, glanced: Image.Image | None) -> None:
        """Search the latest frame fully, or glance at what has changed in it since the sketch that was `glanced`."""
        since = glanced or self._searched
        step.searched = glanced is None
        changed = ImageChops.difference(step.sketch, since).point(_CHANGED).getbbox() if since else (0, 0, *self._size)
        if not self._searches or changed is None:
            return
        if glanced is None:
            self._searched = self._searched or step.sketch.copy()
            self._searched.paste(step.sketch.crop(changed), changed[:2])
        known = [each.face.box(face_search.MARGIN) for each in self._faces if not each.lost]
        for face in face_search.faces_in(step.view.colour, known, area=self._area(changed), glance=glanced is not None):
            self._faces.append(FaceTrack.begin(step.view, face))
            _cover(step, self._faces[-1])
            back = FaceTrack.begin(step.view, face)
            for later, earlier in pairwise(reversed(self._recent)):
                if not back.follow(earlier.view, after_cut=later.after_cut):
                    break
                _cover(earlier, back)

    def _area(self, changed: Box) -> Box:
        """A change may be the last piece of a face. One that is larger than this rim is found in the overview."""
        (width, height), scale = self._size, self._size[0] / self._sketch_size[0]
        left, top, right, bottom = (round(each * scale) for each in changed)
        rim = max(width, height) // 8 + 1
        return max(0, left - rim), max(0, top - rim), min(width, right + rim), min(height, bottom + rim)


def _cover(step: _Step, track: FaceTrack) -> None:
    """As in a picture, a face that is covered already adds no region."""
    if track.lost or not any(track.face.lies_in(box) for kind, box in step.boxes if kind == "face"):
        step.boxes += (("face", box) for box in track.boxes())


def _difference(one: Image.Image, other: Image.Image) -> float:
    return ImageStat.Stat(ImageChops.difference(one, other)).mean[0]


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
