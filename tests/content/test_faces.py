import sys

import pytest
from PIL import Image

from partseal.content.faces import find_faces, load_detector
from partseal.content.regions import cut
from partseal.model.errors import InputError
from tests.support.media import decoded, encoded, photo


def test_a_face_is_found_and_filled_in_a_large_photo_that_is_stored_on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = photo().crop((0, 0, 512, 200)).resize((1536, 600))
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    filled, _ = cut(data, find_faces(data))
    eyes_to_mouth = decoded(filled).crop((190 * 3, 90 * 3, 260 * 3, 155 * 3))
    assert eyes_to_mouth.getcolors() == [(210 * 195, (128, 128, 128))]


def test_a_blank_or_tiny_picture_has_no_face():
    assert find_faces(encoded(Image.new("RGB", (99, 99)))) == find_faces(encoded(Image.new("L", (3, 900)))) == ()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage.feature", None)
    with pytest.raises(InputError, match=r"\[faces\]"):
        load_detector.__wrapped__()
