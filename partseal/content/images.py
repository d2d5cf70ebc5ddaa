"""Read pictures that cannot be trusted, and write pictures that hold nothing but their pixels."""

from io import BytesIO
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageOps

from partseal.model.errors import Malformed, Refused, TooLarge

MAX_PIXELS = 50_000_000
MEMORY = 2048 << 20  # for a sandbox that holds a few copies of such a picture
MEDIA_TYPES = {name: f"image/{name.lower()}" for name in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")}
# Each scan of a progressive JPEG is a pass over the whole picture, however few bytes it has. Encoders write about ten.
_MAX_SCANS = 100
_MP_ENTRIES = 0xB002
_MAX_SIDE = {"JPEG": 65500, "WEBP": 16383, "GIF": 65535, "AVIF": 32768}


class Picture(NamedTuple):
    """A file's first frame, upright, in mode L, RGB or RGBA, and without metadata."""

    pixels: Image.Image
    format: str
    orientation: int  # the EXIF orientation that has been applied
    block: int  # the side of the squares that a JPEG was coded in, else 0
    # Its encoder let each pixel bear on distant ones: by a shared palette, or by predicting one block from another.
    diffused: bool
    more_frames: bool  # it has further frames or pages, other than a JPEG's previews and depth maps
    lossy: bool  # it was coded as a JPEG, perhaps inside a TIFF


def load(data: bytes) -> Picture:
    """Raise TooLarge before decoding a picture of too many pixels, and Malformed for one that does not decode."""
    try:
        with Image.open(BytesIO(data), formats=[*MEDIA_TYPES]) as image:
            check_size(*image.size)
            name = "JPEG" if image.format == "MPO" else str(image.format)
            if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_SCANS:
                raise TooLarge("image.too-large", f"a progressive JPEG may have at most {_MAX_SCANS} scans")
            block = 8 * max((max(layer[1:3]) for layer in getattr(image, "layer", ())), default=0)
            lossy = name == "JPEG" or "jpeg" in str(image.info.get("compression"))
            diffused = name in ("GIF", "AVIF") or image.mode in ("P", "PA") or (name == "WEBP" and _is_lossy_webp(data))
            more_frames = _has_more_frames(image)
            image.load()
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            ImageOps.exif_transpose(image, in_place=True)
            return Picture(_bare(image), name, orientation, block, diffused, more_frames, lossy)
    except (Refused, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except Exception:  # Pillow's decoders raise many kinds, and their texts can quote the file.
        raise Malformed("image.malformed", f"this is not a whole picture in one of {', '.join(MEDIA_TYPES)}") from None


def save(pixels: Image.Image, name: str, quality: int | None = None, *, exif: Image.Exif | None = None) -> bytes:
    """Encode with fixed settings, so that the same pixels give the same bytes. No `quality` means nearly no loss."""
    if max(pixels.size) > _MAX_SIDE.get(name, MAX_PIXELS):
        raise TooLarge("image.too-large", f"{name} holds at most {_MAX_SIDE[name]} pixels a side")
    options: dict[str, Any] = {}
    if name == "JPEG":
        options = {"quality": quality or 95, "subsampling": 0}
    elif name == "WEBP":
        options = {"quality": quality} if quality else {"lossless": True, "method": 1, "quality": 20}
    elif name == "AVIF":
        options = {"quality": quality or 90, "speed": 8, "max_threads": 1}
    elif name == "PNG":
        options = {"compress_level": 3}
    elif name == "TIFF":
        options = {"compression": "tiff_adobe_deflate"}
    if pixels.mode == "RGBA" and name in ("JPEG", "BMP"):
        pixels = Image.alpha_composite(Image.new("RGBA", pixels.size, "white"), pixels).convert("RGB")
    out = BytesIO()
    pixels.save(out, name, **options, **{"exif": exif} if exif else {})
    return out.getvalue()


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_many_pixels()


def _too_many_pixels() -> TooLarge:
    return TooLarge("image.too-large", f"a picture may have at most {MAX_PIXELS:,} pixels")


def _is_lossy_webp(data: bytes) -> bool:
    """Pillow does not say. The pixels are in a RIFF chunk, `VP8L` if they are lossless, which may follow others."""
    at = 12
    while (chunk := data[at : at + 4]) not in (b"VP8L", b"VP8 ", b""):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + size + size % 2
    return chunk != b"VP8L"


def _has_more_frames(image: Image.Image) -> bool:
    if image.format == "MPO":
        entries = getattr(image, "mpinfo", {}).get(_MP_ENTRIES, ())
        return any(each["Attribute"]["MPType"].startswith("Multi-Frame") for each in entries)
    return bool(getattr(image, "is_animated", False))


def _bare(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257).convert("L")
        image.info.clear()
    grey = image.mode in ("1", "L", "I", "F")
    pixels = image.convert("RGBA" if image.has_transparency_data else "L" if grey else "RGB")
    pixels.info = {}
    return pixels
