"""Read a video's frames as they are shown, and write a video of nothing but frames and sound. Only for a sandbox."""

import re
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from io import BytesIO
from typing import Any, NamedTuple

import av
from av.container import InputContainer, OutputContainer
from av.video.frame import PictureType
from PIL import Image

from partseal.content.recordings import is_cover, opened, unreadable, written
from partseal.model.errors import Malformed, TooLarge

MAX_FRAMES = 18_000
MAX_PIXELS = 4096 * 2304
_LONGEST_TAG = 256  # no picture of a face fits in less
# Cameras keep thumbnails in boxes that FFmpeg passes over.
_STILL = re.compile(rb"\xff\xd8\xff[\xe0\xe1\xdb\xfe]|\x89PNG")
_BT_601 = 6  # the colours that FFmpeg converts RGB to
_H264 = ("libx264", {"preset": "veryfast", "crf": "20", "bf": "0", "forced-idr": "1"})
_VP8 = ("libvpx", {"deadline": "realtime", "cpu-used": "-8", "qmin": "4", "qmax": "16", "b": "50M"})
_MPEG4 = ("mpeg4", {"qmin": "2", "qmax": "3", "b": "50M"})
_ENCODERS = {"video/webm": _VP8, "video/ogg": _VP8, "video/x-msvideo": _MPEG4, "video/x-ms-asf": _MPEG4}
# By the signs of a display matrix's first two rows.
_TURNS = {
    (1, 0, 0, 1): None,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class Frame(NamedTuple):
    pixels: Image.Image  # upright, in RGB, and of the first frame's size
    time: float  # in seconds from the first frame
    pts: int
    is_key: bool
    is_sideways: bool  # as it was stored


def frames(data: bytes) -> Iterator[Frame]:
    """Yield at least one frame of the first video stream, with rising times, or raise Refused."""
    with opened(data) as container:
        stream = _main_stream(container)
        tick = stream.time_base
        step = max(1, round(1 / (_rate(stream) * tick)))
        first = last = size = None
        for count, frame in enumerate(_decoded(container, stream)):
            if count == MAX_FRAMES:
                raise TooLarge("recording.too-long", f"a video with regions may have at most {MAX_FRAMES:,} frames")
            pts = frame.pts if frame.pts is not None and (last is None or frame.pts > last) else (last or 0) + step
            first, last = pts if first is None else first, pts
            turn = _turn(frame)
            pixels = frame.to_image() if turn is None else frame.to_image().transpose(turn)
            size = size or pixels.size
            is_sideways = pixels.width != frame.width
            pixels = pixels if pixels.size == size else pixels.resize(size)
            yield Frame(pixels, float((pts - first) * tick), pts, frame.key_frame, is_sideways)
        if first is None:
            raise _not_alone()


def holds_only(data: bytes, count: int) -> bool:
    """Say whether the file has nothing that could show a face, besides the `count` frames that were decoded."""
    if _STILL.search(data):
        return False
    with opened(data, hidden=True) as container:
        main, streams = _main_stream(container), container.streams
        tags = [container.metadata, *(each.metadata for each in streams)]
        tags += (chapter["metadata"] for chapter in container.chapters())
        if len(streams) > 1 + len(streams.audio) or any(len(tag) > _LONGEST_TAG for of in tags for tag in of.values()):
            return False
        # Matroska keeps an alpha channel, which is a second picture, beside each frame.
        packets = (each for each in container.demux(main) if each.size)
        return sum(1 + each.has_sidedata("matroska_block_additional") for each in packets) == count


class Writer:
    """Takes the frames of `source`, changed, and copies its sound between them."""

    def __init__(self, file: OutputContainer, media_type: str, source: InputContainer, sound: bool) -> None:
        self._file, self._like = file, _main_stream(source)
        name, options = _ENCODERS.get(media_type, _H264)
        self._stream: Any = file.add_stream(name, _rate(self._like), options)
        self._tick = self._like.time_base
        if name == "mpeg4" and self._tick.denominator >= 1 << 16:
            self._tick = Fraction(1, 1000)
        tracks = [each for each in source.streams.audio if sound and each.codec_context is not None]
        self._tracks = {each.index: file.add_stream_from_template(each, opaque=True) for each in tracks}
        self._sound = deque(each for each in source.demux(tracks) if each.size) if tracks else deque()
        self._gap = 0
        self._last: int | None = None

    def write(self, frame: Frame) -> None:
        pts = round(frame.pts * self._like.time_base / self._tick)
        if self._last is None:
            self._begin(frame)
        else:
            self._gap = max(1, pts - self._last)
            pts = self._last + self._gap
        picture = av.VideoFrame.from_image(frame.pixels)  # type: ignore[no-untyped-call]
        picture.pts, picture.time_base, self._last = pts, self._tick, pts
        picture.pict_type = PictureType.I if frame.is_key else PictureType.NONE
        self._encode(picture)

    def end(self) -> None:
        self._encode(None)
        self._copy_sound(None)

    def _begin(self, frame: Frame) -> None:
        encoder, decoder = self._stream.codec_context, self._like.codec_context
        encoder.width, encoder.height = width, height = frame.pixels.size
        # H.264 halves the colours only of a picture with even sides.
        encoder.pix_fmt = "yuv444p" if encoder.name == "libx264" and (width % 2 or height % 2) else "yuv420p"
        encoder.time_base = self._stream.time_base = self._tick
        encoder.thread_count, encoder.gop_size = 1, 250
        encoder.colorspace = _BT_601
        encoder.color_primaries, encoder.color_trc = decoder.color_primaries, decoder.color_trc
        if shape := self._like.sample_aspect_ratio:
            encoder.sample_aspect_ratio = 1 / shape if frame.is_sideways else shape
        self._gap = max(1, round(1 / (_rate(self._like) * self._tick)))

    def _encode(self, picture: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(picture):
            # Without a duration, an MP4's last frame is not shown.
            packet.duration = self._gap
            self._copy_sound(packet.pts * packet.time_base)
            self._file.mux(packet)

    def _copy_sound(self, until: Fraction | None) -> None:
        while self._sound and (until is None or (self._sound[0].dts or 0) * self._sound[0].time_base <= until):
            packet = self._sound.popleft()
            packet.stream = self._tracks[packet.stream.index]
            self._file.mux(packet)


@contextmanager
def writing(out: BytesIO, media_type: str, like: bytes, *, sound: bool = True) -> Iterator[Writer]:
    with ExitStack() as stack:
        source = stack.enter_context(opened(like))
        writer = Writer(stack.enter_context(written(out, media_type)), media_type, source, sound)
        yield writer
        writer.end()


def _main_stream(container: InputContainer) -> Any:
    stream = next((each for each in container.streams.video if not is_cover(each)), None)
    if stream is None or stream.codec_context is None or not stream.time_base:
        raise unreadable("it has no video that can be decoded")
    _check_size(stream.width, stream.height)
    stream.codec_context.thread_count = 1
    return stream


def _decoded(container: InputContainer, stream: Any) -> Iterator[Any]:
    stream.codec_context.options = {"max_pixels": str(2 * MAX_PIXELS)}
    for index, packet in enumerate(container.demux(stream)):
        if index == 0 and not packet.is_keyframe:
            raise _not_alone()
        for frame in packet.decode():
            _check_size(frame.width, frame.height)
            if frame.is_corrupt:
                raise unreadable("one of its frames is damaged or cut short")
            yield frame


def _turn(frame: Any) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    signs = ((a > 0) - (a < 0), (b > 0) - (b < 0), (c > 0) - (c < 0), (d > 0) - (d < 0))
    if signs not in _TURNS:
        raise Malformed("region.format", "a video with regions may be shown turned only by a right angle")
    return _TURNS[signs]


def _rate(stream: Any) -> Fraction:
    return Fraction(stream.guessed_rate or stream.average_rate or 25).limit_denominator(1001) or Fraction(1)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge("image.too-large", f"a video with regions may have at most {MAX_PIXELS:,} pixels in a frame")


def _not_alone() -> Malformed:
    return unreadable("it does not decode alone; send segments that each have a header and begin with a key frame")
