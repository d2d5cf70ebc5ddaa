import sys

import pytest
from PIL import Image, ImageDraw, ImageFont

from partseal.content import ocr
from partseal.model.errors import MissingExtra

TEXT = "SSN 536-90-4399"


def _picture(mode="RGB", size=(640, 120), paper="white", ink="black", at=(40, 30)):
    picture = Image.new(mode, size, paper)
    ImageDraw.Draw(picture).text(at, TEXT, ink, ImageFont.load_default(20))
    return picture


@pytest.mark.parametrize(
    "look",
    [
        {},
        {"mode": "I", "paper": 1000, "ink": 4000},
        {"mode": "RGBA", "paper": (0, 0, 0, 0)},
        {"size": (200, 24), "at": (0, 0)},
        {"size": (100 * 60, 60), "at": (5000, 20)},
    ],
    ids=["plain", "deep", "transparent", "tight", "long"],
)
def test_a_line_is_read_with_its_box(look):
    x, y = look.get("at", (40, 30))
    boxes = [line.box for line in ocr.read(_picture(**look)) if "536-90-4399" in line.text]
    left, top, right, bottom = boxes[-1]
    assert x - 12 <= left <= x + 3 < x + 150 <= right <= x + 180
    assert y - 12 <= top <= y + 6 < y + 18 <= bottom <= y + 36


@pytest.mark.parametrize("size", [(1, 1), (300, 40), (1, 3000)], ids=str)
def test_an_empty_picture_has_no_lines(size):
    assert ocr.read(Image.new("L", size)) == []


def test_without_the_extra_the_error_names_it(monkeypatch):
    assert ocr.installed()
    monkeypatch.setitem(sys.modules, "rapidocr", None)
    assert not ocr.installed()
    with pytest.raises(MissingExtra, match="`ocr` extra"):
        ocr.load.__wrapped__()
