"""How large or long a part is, as far as its first bytes say. Plans use this; no rule depends on it."""

import math
import wave
from contextlib import suppress
from io import BytesIO
from typing import Literal

from partseal import sandbox
from partseal.model.errors import Refused
from partseal.model.part import Part

_ORIENTATION = 0x0112
_ON_ITS_SIDE = (5, 6, 7, 8)


def measure(part: Part, types: tuple[str, ...]) -> dict[str, float]:
    """Return those of `characters`, `width`, `height` and `seconds` that can be told without decoding.

    A picture is read in the sandbox, which blocks.
    """
    if part.kind == "text":
        return {"characters": len(part.content)}
    if part.kind == "raw" and "audio/wav" in types:
        with suppress(wave.Error, EOFError, ZeroDivisionError, RuntimeError), wave.open(BytesIO(part.content)) as sound:
            # A recording that was written to a pipe states the greatest length that there is.
            held = len(part.content) / (sound.getnchannels() * sound.getsampwidth())
            return {"seconds": min(sound.getnframes(), held) / sound.getframerate()}
    if part.kind == "raw" and any(each.startswith("image/") for each in types):
        with suppress(Refused):
            match sandbox.call(_sides, part.content, prepare=["PIL.Image:init"]):
                case [int(width), int(height)]:
                    return {"width": width, "height": height}
                case "too-large":
                    return {"width": math.inf, "height": math.inf}
    return {}


def _sides(data: bytes) -> tuple[int, ...] | Literal["too-large"]:
    from PIL import Image

    try:
        with Image.open(BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP")) as picture:
            # Asked for EXIF that it has not met yet, Pillow would decode a PNG to look behind its pixels.
            turned = "exif" in picture.info and picture.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
            return picture.size[::-1] if turned else picture.size
    except Image.DecompressionBombError:
        return "too-large"
    except Exception:  # Pillow's readers raise many kinds.
        return ()
