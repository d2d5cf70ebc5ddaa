"""What the de-identifier misses in DICOM: `python -m benchmarks.deidentify`.

Headers: every sample that ships with pydicom. Pixels: lines of text drawn on four of those samples. A line counts as
missed if any of its pixels is left. The counts do not depend on the machine.

The lines are in one font, on CT and MR scans 512 pixels wide, in four heights and three contrasts. Handwriting, turned
text and scripts other than Latin are not measured. A line of 0.07% contrast beside bright anatomy is found only in
part.
"""

import re
import warnings
from collections import Counter
from io import BytesIO
from pathlib import Path
from random import Random

import numpy
import pydicom
from PIL import Image, ImageDraw, ImageFont
from pydicom.pixels import set_pixel_data

from partseal.content.sniffing import DICOM, sniff
from partseal.model.errors import Refused
from partseal.transformers.deidentify_key import Key
from partseal.transformers.dicom import deidentify

SAMPLES = Path(pydicom.__file__).parent / "data"
KEY = Key(bytes(32))
SCANS = ("CT_small", "MR_small", "693_J2KI", "examples_overlay")
LINES = ("ALVAREZ, MARIA", "MRN 00482913", "DOB 1962-03-14", "St Anne's Hospital", "Nguyen^Thi", "ACC 7731902")

# Chosen apart from the profile's table, so that a fault in reading the table shows.
_IDENTIFYING = re.compile(
    r".*(Patient(Name|IDs?|Address|Comments)|Institution.*|StationName|SerialNumber|AccessionNumber|StudyID|Comments"
    r"|(Study|Series)Description|TextValue|(Instance|FrameOfReference)UID|ApplicationEntityTitle)"
)


def samples():
    return [path for path in sorted(SAMPLES.rglob("*")) if path.is_file() and DICOM in sniff(path.read_bytes())]


def identifiers(dataset):
    """Return the names, dates, ids, UIDs and private texts, but for those too short to search for."""
    found = set()
    for element in (*dataset.file_meta, *dataset.iterall()):
        private_text = element.is_private and not element.tag.is_private_creator and element.VR in ("LT", "ST", "UI")
        identifies = element.VR in ("PN", "DA", "DT") or private_text or _IDENTIFYING.fullmatch(element.keyword)
        if identifies and element.VR != "SQ" and not element.is_empty:
            found.update(map(str, element.value if element.VM > 1 else [element.value]))
    # The standard's own UIDs, as of its colour palettes, are the same for everybody.
    return {each for each in found if len(each.strip("^= 0")) > 4 and not each.startswith("1.2.840.10008.")}


def left_in(output, values):
    return {each for each in values if each.encode() in output}


def scan(name, side=512):
    dataset = pydicom.dcmread(SAMPLES / "test_files" / f"{name}.dcm")
    pixels = Image.fromarray(dataset.pixel_array.astype("float32")).resize((side, side), Image.Resampling.BICUBIC)
    values = numpy.asarray(pixels)
    return (values - values.min()) / numpy.ptp(values)


def ink(text, at, size, side=512):
    picture = Image.new("L", (side, side))
    ImageDraw.Draw(picture).text(at, text, 255, ImageFont.load_default(size))
    return numpy.asarray(picture) / 255


def as_dicom(pixels, photometric="MONOCHROME2", **attributes):
    dataset = pydicom.dcmread(SAMPLES / "test_files" / "MR_small.dcm")
    set_pixel_data(dataset, pixels, photometric, 8 * pixels.itemsize)
    dataset.update(attributes)
    return written(dataset)


def written(dataset):
    out = BytesIO()
    dataset.save_as(out)
    return out.getvalue()


def cleaned(data):
    return pydicom.dcmread(BytesIO(deidentify(data, KEY)))


def headers():
    refused, counts, changed = Counter(), Counter(), []
    for path in samples():
        try:
            output = deidentify(path.read_bytes(), KEY)
        except Refused as refusal:
            refused[refusal.reason] += 1
            continue
        old, new = pydicom.dcmread(path, force=True), pydicom.dcmread(BytesIO(output))
        values = identifiers(old)
        counts.update(files=1, values=len(values), left=len(left_in(output, values)), images="PixelData" in new)
        if "PixelData" in new and (share := (old.pixel_array != new.pixel_array).mean()):
            changed.append(f"{path.name} ({share:.1%})")
    print(f"{counts['files']} files cleaned, with {counts['left']} of {counts['values']} identifying values left.")
    print(f"Pixels changed in {len(changed)} of {counts['images']} images: {', '.join(changed)}.")
    for reason, count in refused.items():
        print(f"{count} refused: {reason}")


def missed(size, contrast):
    """Each scan gets three lines, on its background and on its anatomy. A refused file misses none."""
    random, misses, refusals = Random(size), 0, 0
    for name in SCANS:
        places = [(random.randrange(4, 200), top + random.randrange(30)) for top in (2, 230, 440)]
        inks = [ink(random.choice(LINES), at, size) for at in places]
        pixels = ((scan(name) + contrast * sum(inks)) * 4000 + 1).astype("uint16")
        try:
            after = cleaned(as_dicom(pixels)).pixel_array
        except Refused:
            refusals += 1
            continue
        misses += sum((after == pixels)[each > 0.5].any() for each in inks)
    return f"{misses} ({refusals} refused)" if refusals else str(misses)


def main():
    warnings.simplefilter("ignore")
    headers()
    contrasts = (1, 0.25, 0.05)
    print(f"\n| lines missed, of {3 * len(SCANS)} | {' | '.join(f'{each:.0%} contrast' for each in contrasts)} |")
    print("| --- " * (len(contrasts) + 1) + "|")
    for size in (8, 12, 16, 28):
        print(f"| {size} pixels high | {' | '.join(missed(size, each) for each in contrasts)} |", flush=True)


if __name__ == "__main__":
    main()
