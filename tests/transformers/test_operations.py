import wave
from io import BytesIO

import pytest
from PIL import Image

from partseal.content.sound import sound_samples
from partseal.model.errors import Malformed, TooLarge
from partseal.transformers.operations import BUNDLED, Function
from tests.support.media import decoded, encoded, recording

WIDE = encoded(Image.new("RGBA", (600, 300), "red"))


def run(name, data, **parameters):
    return Function(BUNDLED[name])(data, parameters)


@pytest.mark.parametrize(
    ("parameters", "size"),
    [
        ({}, (256, 128)),
        ({"width": 64.0, "height": 64.0}, (64, 64)),
        ({"w": "100px"}, (100, 50)),
        ({"Height": "30", "width": None}, (60, 30)),
        ({"size": 128}, (128, 64)),
        ({"size": "128x32"}, (64, 32)),
        ({"max-size": [100, 100]}, (100, 50)),
        ({"maxWidth": 60}, (60, 30)),
        ({"max_height": 5000}, (600, 300)),
        ({"scale": 0.5}, (300, 150)),
        ({"width": 1}, (1, 1)),
    ],
)
def test_resize_reads_the_ordinary_spellings(parameters, size):
    picture = decoded(run("resize", WIDE, **parameters))
    assert (picture.format, picture.size) == ("PNG", size)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"width": 0}, "width"),
        ({"width": 10.5}, "width"),
        ({"size": "big"}, "size"),
        ({"crop": 1}, "no others"),
        ({"w": 5, "width": 6}, "once"),
        ({"width": 5, "scale": 2}, "only one"),
        ({"format": "eps"}, "png, jpeg"),
    ],
)
def test_a_bad_parameter_is_named(parameters, cause):
    with pytest.raises(Malformed, match=cause):
        run("resize", WIDE, **parameters)


def test_resize_will_not_make_a_bomb():
    with pytest.raises(TooLarge):
        run("resize", WIDE, width=16000, height=16000)


@pytest.mark.parametrize(
    ("parameters", "name"),
    [({}, "JPEG"), ({"format": ".JPG"}, "JPEG"), ({"to": "image/webp"}, "WEBP"), ({"produces": ["a/b", "gif"]}, "GIF")],
)
def test_transcode_gives_the_format_that_is_asked_for(parameters, name):
    picture = decoded(run("transcode", WIDE, **parameters))
    assert (picture.format, picture.size) == (name, (600, 300))
    assert picture.convert("RGB").getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("mpegts", "libx264")])
def test_key_frames_are_spread_over_the_video(container, codec):
    video = recording(container, video=codec, frames=40)
    lightness = [decoded(frame).getpixel((9, 9))[0] for frame in run("keyframes", video)]
    assert lightness == pytest.approx([0, 40, 80, 120], abs=4)
    (frame,) = run("keyframes", video, count=1, size=32, format="png")
    assert (decoded(frame).format, decoded(frame).size) == ("PNG", (32, 24))


def test_a_playlist_cannot_make_keyframes_open_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp4").write_bytes(recording("mp4", video="libx264"))
    with pytest.raises(Malformed, match="cannot be read"):
        run("keyframes", b"ffconcat version 1.0\nfile private.mp4\n")


def test_what_is_no_whole_video_is_refused():
    for data in (b"", recording("mp4", video="libx264")[:600], recording("mp4", audio="aac")):
        with pytest.raises(Malformed, match="cannot be read"):
            run("keyframes", data)


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("ogg", "libopus"), ("mp3", "libmp3lame")])
def test_sound_is_decoded_for_whisper(container, codec):
    samples = sound_samples(recording(container, audio=codec))
    assert len(samples) == pytest.approx(3200, rel=0.15)
    assert samples.std() == pytest.approx(9000 / 32768 / 2**0.5, rel=0.3)


def test_sound_past_the_limit_of_length_is_refused():
    with wave.open(out := BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000 * 602))
    with pytest.raises(TooLarge, match="10 minutes"):
        sound_samples(out.getvalue())


@pytest.mark.parametrize("operation", ["resize", "transcode"])
@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP", "MPO"])
def test_further_pages_are_dropped_only_when_the_job_asks_for_that(operation, kind):
    file = BytesIO()
    Image.new("RGB", (8, 8), "white").save(file, kind, save_all=True, append_images=[Image.new("RGB", (8, 8))])
    if kind != "MPO":
        with pytest.raises(Malformed, match=r"transform\.input.*first_frame"):
            run(operation, file.getvalue())
    parameters = {} if kind == "MPO" else {"first_frame": True}
    assert decoded(run(operation, file.getvalue(), **parameters)).convert("L").getpixel((0, 0)) > 250
