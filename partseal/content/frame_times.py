"""How a picture says which frame of a video it is, so that the right frame's regions can be put back into it."""

import re
from io import BytesIO

from PIL import ExifTags, Image

from partseal.content.images import MEDIA_TYPES

_TAG = ExifTags.Base.ImageDescription


def frame_exif(seconds: float) -> Image.Exif:
    """`seconds` count from the video's first frame."""
    exif = Image.Exif()
    exif[_TAG] = f"frame at {seconds:.3f} s"
    return exif


def frame_time(image: bytes) -> float | None:
    """Call this only in a sandbox."""
    with Image.open(BytesIO(image), formats=[*MEDIA_TYPES]) as picture:
        said = re.fullmatch(r"frame at (\d{1,9}(?:\.\d{1,9})?) s", str(picture.getexif().get(_TAG)))
    return float(said[1]) if said else None
