"""How many faces the optional detector misses: `python -m benchmarks.faces`.

The faces are the 100 from Labeled Faces in the Wild (Huang, Ramesh, Berg and Learned-Miller) that scikit-image ships,
at 25 pixels each. Each is scaled and pasted on a photograph that has no face. A face counts as found when the regions
cover nine tenths of it. The counts do not depend on the machine. An argument names YuNet's ONNX file, for OpenCV.

The photographs have 160 by 160 pixels, which the search enlarges threefold. One of 480 pixels or more is not enlarged
at all, so small faces in real scenes are missed more often. Ten photographs without people are the control.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy
from PIL import Image, ImageDraw
from skimage import data

from partseal.content.faces import find_faces
from partseal.sandbox.calls import AT_ONCE

NO_FACES = ("coffee", "rocket", "brick", "grass", "gravel", "coins", "page", "text", "moon", "chelsea")


def regions_in(picture, model=None):
    out = BytesIO()
    picture.save(out, "BMP")
    return find_faces(out.getvalue(), model=model)


def is_found(picture, face, model=None):
    """`face` is a mask of the picture's size."""
    left = face.copy()
    for _, x, y, w, h in regions_in(picture, model):
        ImageDraw.Draw(left).rectangle((x, y, x + w - 1, y + h - 1), fill=0)
    return numpy.count_nonzero(left) <= numpy.count_nonzero(face) / 10


def scene(face, background, side, angle=0, masked=False):
    portrait = Image.fromarray((face * 255).astype("uint8")).resize((side, side), Image.Resampling.BICUBIC)
    if masked:
        portrait.paste(220, (0, side // 2, side, side))
    picture, mask = background.copy(), Image.new("L", background.size)
    place = ((picture.width - side) // 2, (picture.height - side) // 2)
    picture.paste(portrait, place)
    mask.paste(255, (*place, place[0] + side, place[1] + side))
    return picture.rotate(angle, Image.Resampling.BICUBIC), mask.rotate(angle)


def main(model=None):
    faces = data.lfw_subset()[:100]
    photographs = [Image.fromarray(getattr(data, name)()) for name in NO_FACES]
    backgrounds = [photograph.convert("L").resize((160, 160)) for photograph in photographs]
    print("| faces | missed, of 100 |\n| --- | --- |")
    for name, options in {
        "upright, 24 pixels wide": {"side": 24, "angle": 0},
        "tilted by 30 degrees": {"side": 80, "angle": 30},
        "80 pixels wide, each at another angle": {"side": 80},
        "24 pixels wide, each at another angle": {"side": 24},
        "nose and mouth covered": {"side": 80, "angle": 0, "masked": True},
    }.items():
        scenes = (
            scene(face, backgrounds[index % 10], **{"angle": index * 3.6} | options) for index, face in enumerate(faces)
        )
        with ThreadPoolExecutor(AT_ONCE) as threads:
            found = threads.map(lambda each: is_found(*each, model), scenes)
        print(f"| {name} | {len(faces) - sum(found)} |", flush=True)
    false = [len(regions_in(photograph, model)) for photograph in photographs]
    print(f"\n{sum(false)} false regions, in {numpy.count_nonzero(false)} of {len(false)} photographs without people")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
