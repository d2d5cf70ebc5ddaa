"""Blank the text that is burned into a DICOM image. All text goes, since a name cannot be told from a label."""

from hashlib import sha256
from typing import Any

import numpy
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, get_decoder, pack_bits  # type: ignore[attr-defined]

from partseal.content import ocr
from partseal.model.errors import Denied, MissingExtra, TooLarge

KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_MAX_BYTES = 47 << 20  # which leaves room for the header in a job's output
_ROUNDS = 4
_NEIGHBOURHOOD = 6  # pixels


def copy_without_text(old: Dataset, new: Dataset) -> None:
    """Give `new` the pixels, uncompressed. That also drops what a JPEG's comments and unused high bits held."""
    if not ocr.installed():
        raise Denied("transform.not-installed", str(MissingExtra("looking for text in the pixels", "ocr")))
    frames, properties = _decoded(old)
    blank, seen = numpy.zeros(frames.shape[1:3], bool), set()
    for frame in frames:
        if (digest := sha256(frame.tobytes()).digest()) not in seen:
            seen.add(digest)
            _mark_text(frame, old, blank)
    if not blank.any() and str(old.get("BurnedInAnnotation")).upper() == "YES":
        raise Denied("transform.cannot-clean", "the header says that there is text in the pixels, and none was found")
    # Text that shows in one frame may be too faint to find in another, so the same places go in all.
    frames[:, blank] = numpy.nanmin(frames)
    keyword = next(each for each in KEYWORDS if each in old)
    little = frames.astype(frames.dtype.newbyteorder("<"))
    data = pack_bits(little) if old.BitsAllocated == 1 else little.tobytes()
    kind = {"FloatPixelData": "OF", "DoubleFloatPixelData": "OD"}.get(keyword, "OW" if little.itemsize > 1 else "OB")
    new.add_new(keyword, kind, data + b"\0" * (len(data) % 2))
    new.PhotometricInterpretation = str(properties["photometric_interpretation"])
    if old.BitsAllocated != 1:
        new.BitsAllocated = 8 * little.itemsize
    if keyword == "PixelData":
        new.PixelRepresentation = int(little.dtype.kind == "i")
    if frames.ndim == 4:
        new.PlanarConfiguration = 0
    if "NumberOfFrames" in new or len(frames) > 1:
        new.NumberOfFrames = len(frames)
    new.BurnedInAnnotation = "NO"


def _decoded(dataset: Dataset) -> tuple[NDArray[Any], dict[str, Any]]:
    try:
        shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
        if shape[0] * shape[1] * shape[2] * shape[3] * dataset.BitsAllocated // 8 > _MAX_BYTES:
            raise TooLarge("transform.too-large", f"the decoded pixels may have at most {_MAX_BYTES >> 20} MiB")
        decoder = get_decoder(dataset.file_meta.TransferSyntaxUID)
        options: dict[str, Any] = {"raw": False, "as_rgb": True, "correct_unused_bits": True}
        pixels, properties = decoder.as_array(dataset, **options)
        return pixels.reshape(-1, *shape[1 : 3 if shape[3] == 1 else 4]).copy(), properties
    except (TooLarge, MemoryError):
        raise
    except Exception:  # The decoders raise many kinds, and their texts can quote the file.
        raise Denied(
            "transform.cannot-clean", "the pixels cannot be decoded, so text in them cannot be removed"
        ) from None


def _mark_text(frame: NDArray[Any], dataset: Dataset, blank: NDArray[numpy.bool_]) -> None:
    """Look again after each find, since a line may be found only in part, or once its neighbour is gone."""
    palette = dataset.PhotometricInterpretation == "PALETTE COLOR"
    shown = numpy.nan_to_num((apply_color_lut(frame, dataset)[..., :3] if palette else frame).astype("float64"))
    for _ in range(_ROUNDS):
        before = blank.copy()
        for view in _views(shown, before):
            for line in filter(lambda line: _is_text(line, max(view.size)), ocr.read(view)):
                left, top, right, bottom = line.box
                if not before[top:bottom, left:right].all():
                    # A box may be a letter short at either end, and a lossy coder leaves echoes around letters.
                    wide, high = right - left, bottom - top
                    x, y = (high, 1 + high // 8) if wide > high else (1 + wide // 8, wide)
                    blank[max(0, top - y) : bottom + y, max(0, left - x) : right + x] = True
        if (blank == before).all():
            return
    raise Denied("transform.cannot-clean", "there is still text in the pixels after several rounds of removing it")


def _views(frame: NDArray[Any], blank: NDArray[numpy.bool_]) -> list[Image.Image]:
    """Return the whole range of values, and the local contrast, which shows text that only a narrow window would."""
    import cv2

    def blurred(values: NDArray[Any]) -> NDArray[Any]:
        return cv2.GaussianBlur(values, (0, 0), _NEIGHBOURHOOD)

    frame = frame.copy()
    frame[blank] = frame.min()
    whole = (frame - frame.min()) / (numpy.ptp(frame) or 1)
    detail = whole - blurred(whole)
    local = 0.5 + detail / (4 * numpy.sqrt(blurred(detail * detail)) + 1e-9)
    local[blank] = 0.5
    return [Image.fromarray((each.clip(0, 1) * 255).astype("uint8")) for each in (whole, local)]


def _is_text(line: ocr.Line, longest_side: int) -> bool:
    """The detector also takes a skull for an O and a lesion for a 0. So single letters stay, as do L and R."""
    left, top, right, bottom = line.box
    short, long = sorted((right - left, bottom - top))
    letters = sum(map(str.isalnum, line.text))
    if short > longest_side / 8:
        return letters >= 3 and line.score >= 0.8
    return long >= 2.5 * short or (letters >= 2 and line.score >= 0.5)
