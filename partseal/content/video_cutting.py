"""Fill the regions of a video's frames, and paint them in again. Call this only in a sandbox."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from typing import Any

from PIL import Image

from partseal.content import images, patches, video
from partseal.content.frame_times import frame_time
from partseal.content.patches import Box, Clip
from partseal.content.regions import MAX_PATCHES, single_frame, split
from partseal.model.errors import TooLarge

_GREY = (128, 128, 128)
_MARGIN = 4  # a codec smears a pixel over its neighbours


def cut(
    data: bytes, media_type: str, boxes: Sequence[Sequence[Sequence[Any]]], every_kind: Sequence[str]
) -> tuple[bytes, list[tuple[tuple[str, ...], bytes]]]:
    """Return the filled video and its patches. That for `every_kind` holds the original, and so needs no encoding."""
    filled, whole = BytesIO(), tuple(every_kind)
    files: dict[tuple[str, ...], BytesIO] = {}
    places: dict[tuple[str, ...], list[tuple[int, ...]]] = {whole: []}
    size = next(video.frames(data)).pixels.size
    areas = [split([(kind, _grown(box, size)) for kind, *box in each]) for each in boxes]
    for kinds in sorted({kinds for each in areas for kinds in each} - {whole}):
        files[kinds], places[kinds] = BytesIO(), []
    if len(places) > MAX_PATCHES:
        raise TooLarge("region.too-many", f"regions may overlap in at most {MAX_PATCHES} combinations of kinds")
    with ExitStack() as stack:
        rest = stack.enter_context(video.writing(filled, media_type, data))
        writers = {
            kinds: stack.enter_context(video.writing(file, "video/matroska", data, sound=False))
            for kinds, file in files.items()
        }
        for number, (frame, area) in enumerate(zip(video.frames(data), areas, strict=True)):
            for kinds, writer in writers.items():
                alone = Image.new("RGB", size, _GREY)
                for box in area.get(kinds, ()):
                    alone.paste(frame.pixels.crop(box), box)
                    places[kinds].append((number, *box))
                writer.write(frame._replace(pixels=alone))
            for box in (box for each in area.values() for box in each):
                frame.pixels.paste(_GREY, box)
                places[whole].append((number, *box))
            rest.write(frame)
    clips = {kinds: Clip(b"", places[kinds], file.getvalue()) for kinds, file in files.items()}
    clips[whole] = Clip(hashlib.sha256(filled.getvalue()).digest(), places[whole], data)
    return filled.getvalue(), [(kinds, patches.encode_clip(clip)) for kinds, clip in clips.items()]


def paint(data: bytes, media_type: str, stored: Sequence[bytes]) -> tuple[bytes, list[Box | None]]:
    """Return a video, or one frame of it, with the patches put back, and the box around all that each has painted."""
    painters = [_Painter(patches.decode_clip(each)) for each in stored]
    if media_type.startswith("video/"):
        with video.writing(out := BytesIO(), media_type, data) as writer:
            for frame in video.frames(data):
                for painter in painters:
                    painter.paint(frame.pixels, frame.time)
                writer.write(frame)
        data = out.getvalue()
    elif (time := frame_time(data)) is not None:
        picture = single_frame(data)
        for painter in painters:
            painter.paint(picture.pixels, time)
        data = images.save(picture.pixels, picture.format)
    return data, [each.covered for each in painters]


class _Painter:
    def __init__(self, clip: Clip) -> None:
        self._boxes: dict[int, list[Sequence[int]]] = {}
        for number, *box in clip.boxes:
            self._boxes.setdefault(number, []).append(box)
        self._frames: Iterator[video.Frame] = video.frames(clip.video)
        self._number, self._frame, self._next = 0, next(self._frames), next(self._frames, None)
        self.covered: Box | None = None

    def paint(self, pixels: Image.Image, time: float) -> None:
        """Take the frame that is nearest in time, since a transformer may have dropped some."""
        while self._next is not None and self._next.time - time < time - self._frame.time:
            self._number, self._frame, self._next = self._number + 1, self._next, next(self._frames, None)
        if not (boxes := self._boxes.get(self._number)):
            return
        source = self._frame.pixels
        across, down = pixels.width / source.width, pixels.height / source.height
        source = source if source.size == pixels.size else source.resize(pixels.size, Image.Resampling.LANCZOS)
        for left, top, right, bottom in boxes:
            start = min(pixels.width - 1, math.floor(left * across)), min(pixels.height - 1, math.floor(top * down))
            end = min(pixels.width, math.ceil(right * across)), min(pixels.height, math.ceil(bottom * down))
            pixels.paste(source.crop((*start, *end)), start)
            was = self.covered or (*start, *end)
            self.covered = min(was[0], start[0]), min(was[1], start[1]), max(was[2], end[0]), max(was[3], end[1])


def _grown(box: Sequence[int], size: tuple[int, int]) -> Box:
    """Four pixels share a colour, so a box has even edges."""
    left, top = (max(0, each - _MARGIN) // 2 * 2 for each in box[:2])
    right, bottom = (min(side, (each + _MARGIN + 1) // 2 * 2) for side, each in zip(size, box[2:], strict=True))
    return left, top, right, bottom
