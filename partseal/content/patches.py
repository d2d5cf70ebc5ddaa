"""The stored form of the pixels that were cut out of a picture or a video.

Version 1 is `partseal-patch`, a zero byte, the byte 1, and then, in big-endian order:

    canvas width, canvas height (4 bytes each), bytes a pixel (1, 3 or 4: grey, RGB or RGBA; 1 byte)
    any number of tiles: x, y, width, height (4 bytes each), then its pixels row by row

Pixels are not compressed, so a sealed patch's length says nothing about what it shows.

Version 2 is for a video. After the byte 2 it has:

    the SHA-256 of the filled video, if this patch holds the whole original; else 32 zero bytes
    the number of boxes (4 bytes)
    each box: its frame's number, left, top, right, bottom (4 bytes each)
    a video file, whose upright frames show those boxes. It is compressed, so its length depends on what it shows
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image

from partseal.content.images import MAX_PIXELS
from partseal.model.errors import Malformed

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MAGIC = b"partseal-patch\0"
_VERSION = b"\x01"
_CANVAS = struct.Struct(">IIB")
_TILE = struct.Struct(">IIII")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MAX_TILES = 1 << 14
_OF_VIDEO = _MAGIC + b"\x02"
_CLIP = struct.Struct(">32sI")
_BOX = struct.Struct(">IIIII")


class Tiles(NamedTuple):
    canvas: tuple[int, int]
    tiles: list[tuple[tuple[int, int], Image.Image]]


class Clip(NamedTuple):
    filled: bytes  # the digest of the video that this is the original of, or empty
    boxes: list[tuple[int, ...]]
    video: bytes


def is_of_video(data: bytes) -> bool:
    return data.startswith(_OF_VIDEO)


def encode_clip(clip: Clip) -> bytes:
    boxes = (_BOX.pack(*each) for each in clip.boxes)
    return b"".join((_OF_VIDEO, _CLIP.pack(clip.filled, len(clip.boxes)), *boxes, clip.video))


def original(data: bytes, filled: bytes) -> bytes | None:
    """Return the video that the patch holds, if it is the whole original of the one with this digest."""
    return data[_clip_parts(data)[1] :] if data.startswith(_OF_VIDEO + filled) else None


def decode_clip(data: bytes) -> Clip:
    start, end = _clip_parts(data)
    filled = _CLIP.unpack_from(data, len(_OF_VIDEO))[0]
    return Clip(filled if any(filled) else b"", [*_BOX.iter_unpack(data[start:end])], data[end:])


def _clip_parts(data: bytes) -> tuple[int, int]:
    """Return where the boxes begin, and where the video does."""
    start = len(_OF_VIDEO) + _CLIP.size
    end = start + int.from_bytes(data[start - 4 : start]) * _BOX.size
    if not is_of_video(data) or end >= len(data):
        raise _malformed()
    return start, end


def encode(pixels: Image.Image, boxes: Iterable[Box]) -> bytes:
    pieces = [_MAGIC, _VERSION, _CANVAS.pack(*pixels.size, len(pixels.mode))]
    for box in boxes:
        tile = pixels.crop(box)
        pieces += (_TILE.pack(*box[:2], *tile.size), tile.tobytes())
    return b"".join(pieces)


def decode(data: bytes) -> Tiles:
    at = len(_MAGIC) + 1
    if not data.startswith(_MAGIC) or len(data) < at + _CANVAS.size:
        raise _malformed()
    if data[at - 1 : at] != _VERSION:
        raise Malformed("region.version", f"this patch has format version {data[at - 1]}, and needs a later partseal")
    width, height, depth = _CANVAS.unpack_from(data, at)
    if depth not in _MODES or not 0 < width * height <= MAX_PIXELS:
        raise _malformed()
    at += _CANVAS.size
    found = Tiles((width, height), [])
    while at < len(data):
        if len(data) < at + _TILE.size or len(found.tiles) == _MAX_TILES:
            raise _malformed()
        x, y, w, h = _TILE.unpack_from(data, at)
        start, at = at + _TILE.size, at + _TILE.size + w * h * depth
        if not (w and h) or x + w > width or y + h > height or at > len(data):
            raise _malformed()
        found.tiles.append(((x, y), Image.frombytes(_MODES[depth], (w, h), data[start:at])))
    return found


def _malformed() -> Malformed:
    return Malformed("region.malformed", "this is not a whole patch of a picture or a video")
