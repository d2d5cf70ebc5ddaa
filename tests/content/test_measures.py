import math

import pytest
from PIL import Image

from partseal.content.measures import measure
from partseal.model.part import Part
from tests.support.journeys import sound
from tests.support.media import encoded


@pytest.mark.parametrize(("orientation", "sides"), [(1, (30, 20)), (6, (20, 30))])
def test_a_picture_is_measured_as_it_is_shown(orientation, sides):
    exif = Image.Exif()
    exif[0x0112] = orientation
    found = measure(Part("raw", encoded(Image.new("RGB", (30, 20)), "JPEG", exif=exif)), ("image/jpeg",))
    assert (found["width"], found["height"]) == sides


def test_a_picture_too_large_to_open_is_past_every_limit():
    assert measure(Part("raw", b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2"), ("image/gif",)) == {
        "width": math.inf,
        "height": math.inf,
    }


def test_a_recording_that_was_written_to_a_pipe_is_measured_by_what_it_holds():
    piped = b"RIFF\xff\xff\xff\x7f" + sound(2)[8:40] + b"\0\xf0\xff\x7f" + sound(2)[44:]
    assert measure(Part("raw", piped), ("audio/wav",))["seconds"] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("media_type", ["audio/wav", "image/png"])
def test_what_cannot_be_read_has_no_measures(media_type):
    for content in (b"", sound()[:20], encoded(Image.new("RGB", (3, 2)))[:20]):
        assert measure(Part("raw", content), (media_type,)) == {}
