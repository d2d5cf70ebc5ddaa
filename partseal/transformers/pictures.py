"""The operations `resize` and `transcode`."""

import re
from typing import Annotated

from PIL import Image
from pydantic import BeforeValidator, Field

from partseal.content import images
from partseal.content.sniffing import canonical, media_matches
from partseal.model.errors import Malformed
from partseal.transformers.operations import bad_parameters

_THUMBNAIL = 256


def _format(value: object) -> str:
    """Read `jpg`, `.PNG` or `image/webp`, or the first of a list that can be written."""
    for wanted in map(str, value if isinstance(value, list) else [value]):
        pattern = canonical(wanted if "/" in wanted else f"image/{wanted.strip(' .')}")
        for name, media_type in images.MEDIA_TYPES.items():
            if media_matches(pattern, media_type):
                return name
    raise ValueError(f"it must be one of {', '.join(images.MEDIA_TYPES).lower()}")


def _pair(value: object) -> object:
    """Read `128`, `"128x96"` or `[128, 96]`."""
    if isinstance(value, str) and len(sides := re.split(r"\s*[x×,]\s*", value.lower())) == 2:
        return sides
    return value if isinstance(value, list) else (value, value)


def _pixels(value: object) -> object:
    return value.lower().removesuffix("px") if isinstance(value, str) else value


Side = Annotated[int, BeforeValidator(_pixels), Field(ge=1, le=16383)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_pair)]
Format = Annotated[str, BeforeValidator(_format)]
Quality = Annotated[int, Field(ge=1, le=100)]


def resize(
    data: bytes,
    *,
    width: Side | None = None,
    height: Side | None = None,
    size: Size | None = None,
    max_width: Side | None = None,
    max_height: Side | None = None,
    scale: Annotated[float, Field(gt=0, le=16)] | None = None,
    format: Format | None = None,
    quality: Quality | None = None,
    first_frame: bool = False,
) -> bytes:
    """Scale the whole picture. It is never cropped, so that protected regions can be put back."""
    if sum(map(bool, (width or height, size, max_width or max_height, scale))) > 1:
        raise bad_parameters("give only one of: width and height; size; max_width and max_height; scale")
    picture = _load(data, first_frame)
    across, down = picture.pixels.size
    if width or height:
        scale = width / across if width else (height or down) / down
    elif max_width or max_height:
        size = (max_width or across, max_height or down)
    scale = scale or _fitting(picture.pixels, size or (_THUMBNAIL, _THUMBNAIL))
    target = (width or max(1, round(across * scale)), height or max(1, round(down * scale)))
    images.check_size(*target)
    return images.save(picture.pixels.resize(target, Image.Resampling.LANCZOS), format or picture.format, quality)


def transcode(
    data: bytes, *, format: Format | None = None, quality: Quality | None = None, first_frame: bool = False
) -> bytes:
    """With no format named, a JPEG becomes a PNG, and anything else a JPEG."""
    picture = _load(data, first_frame)
    return images.save(picture.pixels, format or ("PNG" if picture.format == "JPEG" else "JPEG"), quality)


def _load(data: bytes, first_frame: bool) -> images.Picture:
    picture = images.load(data)
    if picture.more_frames and not first_frame:
        raise Malformed("transform.input", "only the first page or frame would be kept; set first_frame for that")
    return picture


def _fitting(pixels: Image.Image, size: tuple[int, int]) -> float:
    return min(1, size[0] / pixels.width, size[1] / pixels.height)
