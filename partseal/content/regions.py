"""Cut protected regions out of a picture, and put them back.

The filled picture is encoded afresh from the pixels outside the regions and from nothing else: no metadata, thumbnail
or colour profile of the original reaches it. In a JPEG a region grows to whole blocks. So two pictures that were saved
with the same settings, and differ only inside the regions, give the same filled bytes. A format for which that cannot
hold is refused. Not guaranteed: that nothing outside a region, such as a mirror, shows the same thing.

Pictures are decoded only in the sandbox.
"""

import math
from collections.abc import Callable, Sequence
from io import BytesIO
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from PIL import Image, ImageChops

from partseal import sandbox
from partseal.content import images
from partseal.content import patches as stored
from partseal.content.patches import Box
from partseal.model.errors import Malformed, TooLarge
from partseal.model.formula import fold
from partseal.model.part import Json, Part

MAX_REGIONS = 64
MAX_PATCHES = 16
MAX_CUT_BYTES = 48 << 20
_GREY = 128
_FILL = (_GREY, _GREY, _GREY, 255)
# JPEG inside TIFF, whose grid is not known: a block of 16, and the reach of the filters that smooth its edges.
_LOSSY_MARGIN = 24
_LANCZOS_REACH = 3


class Region(NamedTuple):
    """In pixels from the top left of the picture as it is shown, after its EXIF orientation."""

    kind: str
    x: int
    y: int
    w: int
    h: int


class Mark(NamedTuple):
    """A region as it is declared. In a video it may hold only for some seconds, counted from the first frame."""

    region: Region
    start: float = 0
    end: float = math.inf


class Patch(NamedTuple):
    """Pixels for those who may read every one of these kinds of region."""

    kinds: tuple[str, ...]
    data: bytes

    def __repr__(self) -> str:
        return f"<patch of {', '.join(self.kinds)}>"


def declared_regions(part: Part) -> tuple[Region, ...]:
    return tuple(mark.region for mark in declared_marks(part))


def declared_marks(part: Part, *, timed: bool = False) -> tuple[Mark, ...]:
    """Return the regions in the part's metadata, or raise Malformed: a region that is misread protects nothing."""
    declared = part.metadata.get("regions") if part.metadata else None
    if declared is None:
        return ()
    entries = declared if isinstance(declared, list) else [declared]
    check_count(entries)
    return tuple((_read_timed if timed else _read_untimed)(entry, index) for index, entry in enumerate(entries))


def cut(image: bytes, regions: Sequence[Region]) -> tuple[bytes, tuple[Patch, ...]]:
    """Return the picture with the regions filled grey, in the same format, and the pixels that were taken out.

    In a lossy format a region grows until it covers the pixels that the format mixed with its own. Pixels that lie in
    several kinds of region go in a patch that names them all.
    """
    check_count(regions)
    filled, patches = _confined(_cut, image, regions)
    return filled, tuple(Patch(tuple(kinds), data) for kinds, data in patches)


def restore(image: bytes, patches: Sequence[bytes]) -> bytes:
    """Put these patches back, also into a picture that has been scaled or transcoded, but not cropped or turned."""
    if len(patches) > MAX_PATCHES:
        raise TooLarge("region.too-many", f"a picture may have at most {MAX_PATCHES} patches")
    return bytes(_confined(_restore, image, patches)) if patches else image


def covered(image: bytes, patch: bytes) -> Box:
    """Return the part of this picture, which may have been scaled, whose pixels `restore` would take from the patch."""
    left, top, right, bottom = _confined(_covered, image, patch)
    return left, top, right, bottom


def check_count(regions: Sequence[object]) -> None:
    if len(regions) > MAX_REGIONS:
        raise TooLarge("region.too-many", f"a picture may have at most {MAX_REGIONS} regions")


def check_cuttable(picture: images.Picture) -> None:
    if picture.diffused:
        raise Malformed(
            "region.format",
            "in AVIF, GIF, lossy WebP and pictures with a palette, a region leaves traces in the rest; "
            "send the original as a JPEG, a full-colour PNG or a lossless WebP",
        )


def single_frame(image: bytes) -> images.Picture:
    """A region names no frame, so further frames could be neither protected nor kept."""
    picture = images.load(image)
    if picture.more_frames:
        raise Malformed("region.format", "a picture with regions must have one frame or page; send each as a part")
    return picture


def _confined(function: Callable[..., object], *arguments: object) -> Any:
    return sandbox.call(function, *arguments, seconds=60, memory=images.MEMORY, prepare=[Image.init])


def _cut(image: bytes, regions: Sequence[Sequence[Any]]) -> tuple[bytes, tuple[Patch, ...]]:
    picture = single_frame(image)
    check_cuttable(picture)
    pixels = picture.pixels
    areas = split([(each[0], _grown(Region(*each), index, picture)) for index, each in enumerate(regions)])
    boxes = [box for area in areas.values() for box in area]
    if len(areas) > MAX_PATCHES:
        raise TooLarge("region.too-many", f"regions may overlap in at most {MAX_PATCHES} combinations of kinds")
    if sum((right - left) * (bottom - top) for left, top, right, bottom in boxes) * len(pixels.mode) > MAX_CUT_BYTES:
        raise TooLarge("region.too-large", f"a picture's regions may hold at most {MAX_CUT_BYTES >> 20} MiB of pixels")
    patches = tuple(Patch(kinds, stored.encode(pixels, area)) for kinds, area in sorted(areas.items()))
    for box in boxes:
        pixels.paste(_FILL[: len(pixels.mode)], box)
    return images.save(pixels, picture.format), patches


def _restore(image: bytes, patches: Sequence[bytes]) -> bytes:
    decoded = [stored.decode(patch) for patch in patches]
    canvas = decoded[0].canvas
    if any(patch.canvas != canvas for patch in decoded):
        raise Malformed("region.malformed", "these patches are from pictures of different sizes")
    picture = single_frame(image)
    pixels = picture.pixels
    layer = pixels if pixels.size == canvas else Image.new(pixels.mode, canvas, _FILL[: len(pixels.mode)])
    for patch in decoded:
        for place, tile in patch.tiles:
            layer.paste(tile.convert(layer.mode), place)
    if layer is not pixels:
        # Scaling has blurred the fill into its surroundings, so pasting would leave a grey frame. But scaling is
        # linear: add the scaled difference between the patches and the fill.
        scaled = layer.resize(pixels.size, Image.Resampling.LANCZOS).split()
        bands = zip(pixels.split(), scaled, _FILL, strict=False)
        pixels = Image.merge(pixels.mode, [ImageChops.add(band, more, offset=-fill) for band, more, fill in bands])
    return images.save(pixels, picture.format)


def _covered(image: bytes, patch: bytes) -> Box:
    (across, down), tiles = stored.decode(patch)
    with Image.open(BytesIO(image), formats=[*images.MEDIA_TYPES]) as picture:
        width, height = picture.size
    sides = []
    for axis, (scale, length) in enumerate(((width / across, width), (height / down, height))):
        reach = 0 if scale == 1 else _LANCZOS_REACH * max(1, scale)
        start = min((place[axis] for place, _ in tiles), default=0) * scale - reach
        end = max((place[axis] + tile.size[axis] for place, tile in tiles), default=1) * scale + reach
        sides.append((max(0, math.floor(start)), min(length, math.ceil(end))))
    (left, right), (top, bottom) = sides
    return left, top, right, bottom


def _read_timed(entry: Json, index: int) -> Mark:
    if not isinstance(entry, dict) or not {*Region._fields} <= entry.keys() <= {*Region._fields, "start", "end"}:
        raise _malformed(index, "must have kind, x, y, w and h, may have start and end, and nothing else")
    start, end = entry.get("start", 0), entry.get("end", math.inf)
    if not ({type(start), type(end)} <= {int, float} and 0 <= start <= end):
        raise _malformed(index, "needs seconds from 0 up for start and end, and must not end before it starts")
    return Mark(_read_untimed({key: entry[key] for key in Region._fields}, index).region, start, end)


def _read_untimed(entry: Json, index: int) -> Mark:
    if not isinstance(entry, dict) or entry.keys() != {*Region._fields}:
        raise _malformed(index, "must have kind, x, y, w and h, and nothing else")
    kind, *numbers = (entry[key] for key in Region._fields)
    if not isinstance(kind, str) or not 0 < len(kind.strip()) <= 128:
        raise _malformed(index, "needs a name as its kind, such as face")
    if not all(type(number) in (int, float) and 0 <= number <= images.MAX_PIXELS for number in numbers):
        raise _malformed(index, "needs numbers from 0 up for x, y, w and h")
    x, y, w, h = numbers
    if w < 1 or h < 1:
        raise _malformed(index, "must be at least 1 wide and 1 high: count in pixels, not in fractions of the picture")
    left, top = math.floor(x), math.floor(y)
    return Mark(Region(fold(kind.strip()), left, top, math.ceil(x + w) - left, math.ceil(y + h) - top))


def check_inside(region: Region, index: int, size: tuple[int, int]) -> None:
    """Clipping would hide the commonest mistake, which is a region measured on a scaled or unturned copy."""
    (width, height), (_, x, y, w, h) = size, region
    if not (0 <= x < x + w <= width and 0 <= y < y + h <= height):
        raise _malformed(index, f"is not inside the picture, which is {width} by {height} when upright")


def _grown(region: Region, index: int, picture: images.Picture) -> Box:
    check_inside(region, index, picture.pixels.size)
    (width, height), (_, x, y, w, h) = picture.pixels.size, region
    left, right = _reach(x, x + w, width, picture, mirrored=picture.orientation in (2, 3, 6, 7))
    top, bottom = _reach(y, y + h, height, picture, mirrored=picture.orientation in (3, 4, 7, 8))
    return left, top, right, bottom


def _reach(start: int, end: int, length: int, picture: images.Picture, *, mirrored: bool) -> tuple[int, int]:
    """Along one axis, return the pixels whose decoded values depend on those from `start` to `end`."""
    margin = _LOSSY_MARGIN if picture.lossy else 0
    if picture.block:
        origin = length if mirrored else 0
        start, end = start - (start - origin) % picture.block, end + (origin - end) % picture.block
        # Subsampled colour is interpolated across the edges of blocks.
        margin = picture.block // 16
    return max(0, start - margin), min(length, end + margin)


def split(boxes: Sequence[tuple[str, Box]]) -> dict[tuple[str, ...], list[Box]]:
    """Split the boxes into ones that do not overlap, grouped by the kinds that cover them."""
    areas: dict[tuple[str, ...], list[Box]] = {}
    for top, bottom in pairwise(sorted({edge for _, box in boxes for edge in box[1::2]})):
        row = [(kind, box[0], box[2]) for kind, box in boxes if box[1] <= top < box[3]]
        cells = (
            (tuple(sorted({kind for kind, start, end in row if start <= left < end})), left, right)
            for left, right in pairwise(sorted({edge for _, *edges in row for edge in edges}))
        )
        for kinds, group in groupby(cells, key=lambda cell: cell[0]):
            run = [*group]
            if kinds:
                areas.setdefault(kinds, []).append((run[0][1], top, run[-1][2], bottom))
    return areas


def _malformed(index: int, cause: str) -> Malformed:
    return Malformed("region.malformed", f"regions[{index}] {cause}")
