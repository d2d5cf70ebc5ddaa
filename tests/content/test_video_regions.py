"""Regions in a video: what is filled, what is dropped, and what comes back."""

from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import numpy
import pytest
from PIL import Image
from skimage import data as photographs

from benchmarks.video import composed, filmed, head, shows, watched
from partseal.content import face_search, patches, video, video_regions
from partseal.content.faces import detector
from partseal.content.regions import Mark, Patch, Region, declared_marks
from partseal.content.sniffing import sniff
from partseal.content.tracking import load, track
from partseal.model.errors import Denied, Malformed, TooLarge
from partseal.model.part import Part
from partseal.transformers.video import keyframes
from tests.support.media import decoded, encoded, recording

SIZE = (128, 80)
PLAIN = Image.new("RGB", SIZE, "teal")
PLATE = Mark(Region("plate", 10, 20, 32, 16))
SAMPLES = Path(__file__).parents[1] / "samples" / "v2"


def driving(count=6, step=10, size=SIZE):
    """A piece of lettering that starts at PLATE, and moves to the right."""
    lettering = Image.fromarray(photographs.page()).crop((10, 10, 74, 42)).resize((32, 16))
    pictures = [Image.new("RGB", size, "teal") for _ in range(count)]
    for at, picture in enumerate(pictures):
        picture.paste(lettering, (10 + at * step, 20))
    return pictures


def is_grey(picture, box):
    return all(abs(each - 128) <= 8 for each in sum(picture.convert("RGB").crop(box).getextrema(), ()))


def apart(one, other, box=None):
    return numpy.abs(numpy.asarray(one.crop(box), int) - numpy.asarray(other.crop(box), int)).mean()


def filled(data, *marks, faces=False):
    tracked = video_regions.track(data, marks, detector() if faces else None)
    return video_regions.cut(data, tracked, ["face"] * faces)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("mp4", "libx264"), ("mov", "mpeg4"), ("webm", "libvpx"), ("matroska", "libx264"), ("avi", "mpeg4")),
        *(("mpegts", "libx264"), ("flv", "flv"), ("ogg", "libvpx"), ("asf", "wmv2"), ("mpeg", "mpeg2video")),
    ],
)
def test_a_declared_region_is_followed_and_filled_in_every_format(container, codec):
    data = filmed(driving(), container, codec)
    out, (patch,) = filled(data, PLATE)
    frames = watched(out)
    assert sniff(out) == sniff(data) and len(frames) == 6
    for at, frame in enumerate(frames):
        assert is_grey(frame, (10 + at * 10, 20, 42 + at * 10, 36)) and is_grey(frame, (10, 20, 42, 36))
        assert apart(frame, PLAIN, (0, 52, 128, 80)) < 4
    assert video_regions.original(out, [patch]) == data and video_regions.original(data, [patch]) is None


@pytest.mark.parametrize(("container", "codec", "audio"), [("mp4", "libx264", "aac"), ("webm", "libvpx", "libopus")])
def test_the_sound_and_the_times_are_kept(container, codec, audio):
    def timing(data):
        with av.open(BytesIO(data)) as file:
            frames = [*file.decode()]
        sound = b"".join(each.to_ndarray().tobytes() for each in frames if isinstance(each, av.AudioFrame))
        return [round(each.time, 2) for each in frames if isinstance(each, av.VideoFrame)], sound

    data = recording(container, audio=audio, video=codec)
    assert timing(filled(data, PLATE)[0]) == timing(data)


def test_a_frame_with_odd_sides_keeps_its_size():
    data = filmed(driving(2, size=(127, 79)), "mp4", "mpeg4")
    assert [each.size for each in watched(filled(data, PLATE)[0])] == [(127, 79)] * 2


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_a_region_is_measured_on_the_video_as_it_is_shown(degrees, mirrored):
    upright = driving(2, step=0)
    stored = [each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else each for each in upright]
    stored = [each.rotate(-degrees, expand=True) for each in stored]
    data = filmed(stored, prepare=lambda _, stream: stream.set_display_rotation(degrees, hflip=mirrored))
    assert apart(next(video.frames(data)).pixels, upright[0]) < 3
    with av.open(BytesIO(filled(data, PLATE)[0])) as file:
        frame = next(file.decode(video=0))
    assert frame.rotation == 0 and is_grey(frame.to_image(), (10, 20, 42, 36))


def test_a_region_may_hold_for_some_seconds_only():
    declared = {"kind": "plate", "x": 10, "y": 20, "w": 32, "h": 16, "start": 0.09, "end": 0.13}
    marks = declared_marks(Part("raw", b"", metadata={"regions": [declared]}), timed=True)
    frames = watched(filled(filmed(driving(step=0)), *marks)[0])
    assert [is_grey(each, (10, 20, 42, 36)) for each in frames] == [False, False, True, True, False, False]
    for wrong in ({"start": "1"}, {"end": 0.01}, {"start": -1}, {"until": 1}):
        with pytest.raises(Malformed):
            declared_marks(Part("raw", b"", metadata={"regions": [declared | wrong]}), timed=True)


@pytest.mark.parametrize("mark", [PLATE._replace(start=1500), Mark(Region("plate", 100, 0, 32, 16))])
def test_a_region_that_is_outside_the_video_refuses_it(mark):
    with pytest.raises(Malformed, match=r"region\.malformed"):
        filled(filmed(driving(2)), mark)


def test_a_reader_of_one_kind_gets_only_that_kind_back():
    pictures = driving(3, step=0)
    for each in pictures:
        each.paste("red", (80, 50, 110, 70))
    out, cut = filled(filmed(pictures), PLATE, Mark(Region("badge", 80, 50, 30, 20)))
    by_kinds = {each.kinds: each for each in cut}
    assert by_kinds.keys() == {("plate",), ("badge",), ("badge", "plate")}
    assert is_grey(watched(patches.decode_clip(by_kinds["plate",].data).video)[1], (50, 0, 128, 80))
    assert video_regions.original(out, [by_kinds["plate",]]) is None
    back, regions = video_regions.restore(out, [by_kinds["plate",]])
    assert all(is_grey(each, (80, 50, 110, 70)) for each in watched(back))
    assert all(apart(each, pictures[0], (10, 20, 42, 36)) < 16 for each in watched(back))
    assert regions == [Region("plate", 6, 16, 40, 24)]


def test_a_patch_goes_back_into_a_scaled_copy_and_into_the_right_key_frame():
    pictures = driving()
    out, cut = filled(filmed(pictures, prepare=lambda _, stream: setattr(stream, "gop_size", 3)), PLATE)
    small = filmed([each.resize((64, 40)) for each in watched(out)], "webm", "libvpx")
    for at, (was, now) in enumerate(zip(watched(small), watched(video_regions.restore(small, cut)[0]), strict=True)):
        picture, plate = pictures[at].resize((64, 40)), (5 + at * 5, 10, 21 + at * 5, 18)
        assert apart(now, picture, plate) < apart(was, picture, plate) * 0.6
    stills = keyframes(out, format="PNG")
    assert len(stills) == 2
    for still, picture in zip(stills, pictures[::3], strict=True):
        assert apart(decoded(video_regions.restore(still, cut)[0]), picture) < 3 < apart(decoded(still), picture)
    nameless = encoded(watched(out)[0])
    assert video_regions.restore(nameless, cut) == (nameless, [])


def test_a_stored_patch_still_opens():
    out, patch = (SAMPLES / "filled.mp4").read_bytes(), Patch(("plate",), (SAMPLES / "video.patch").read_bytes())
    assert apart(watched(video_regions.original(out, [patch]))[1], driving(2)[1]) < 3
    assert apart(watched(video_regions.restore(out, [patch])[0])[1], driving(2)[1]) < 5
    with pytest.raises(Malformed):
        patches.decode_clip(patch.data[:60])


def test_a_video_without_a_face_passes_as_it_is():
    data = filmed([PLAIN] * 3)
    assert filled(data, faces=True) == (data, ())


PORTRAIT = composed(PLAIN, head(), 64, 40, 40)[0]


def _second_stream(file, _):
    stream = file.add_stream("mjpeg", 25, width=128, height=80, pix_fmt="yuvj420p")
    file.mux(stream.encode(av.VideoFrame.from_image(PORTRAIT)))


def _cut_by_an_edit_list():
    out = BytesIO()
    with av.open(out, "w", "mp4") as file:
        stream = file.add_stream("libx264", 25, {"bf": "0"}, width=128, height=80)
        for at, picture in enumerate([PORTRAIT, PORTRAIT, PLAIN, PLAIN], -2):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = at, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return out.getvalue()


HIDING = {
    "stream": lambda: filmed([PLAIN] * 2, "matroska", prepare=_second_stream),
    "cover": lambda: filmed(
        [PLAIN] * 2,
        "matroska",
        prepare=lambda file, _: file.add_attachment("cover.png", "image/png", encoded(PORTRAIT)),
    ),
    "tag": lambda: filmed([PLAIN] * 2, prepare=lambda file, _: file.metadata.update(comment=encoded(PORTRAIT).hex())),
    "thumbnail": lambda: filmed([PLAIN] * 2) + b"\0\0\0\0free" + encoded(PORTRAIT, "JPEG"),
    "edit list": _cut_by_an_edit_list,
}


@pytest.mark.parametrize("place", HIDING)
def test_a_face_outside_the_shown_frames_is_dropped(place):
    data = HIDING[place]()
    out, (patch,) = filled(data, faces=True)
    assert patch.kinds == ("face",) and video_regions.original(out, [patch]) == data
    with av.open(BytesIO(out), options={"ignore_editlist": "1"}) as file:
        assert len(file.streams) == 1 and "comment" not in file.metadata
        assert [apart(each.to_image(), PLAIN) < 4 for each in file.decode(video=0)] == [True, True]
    assert len(out) < 2500


FILMS = {
    # Upside down, so that only a full search sees it, and that comes after it has begun to show.
    "enters between searches": [(64, -60, 24, 180)] * 2 + [(64, -8 + at * 7, 24, 180) for at in range(7)],
    "is there for one frame": [(64, -60, 32, 0)] * 2 + [(40, 40, 32, 0)] + [(64, -60, 32, 0)] * 2,
}


@pytest.mark.parametrize("name", FILMS)
def test_a_face_that_nobody_declared_shows_in_no_frame(name):
    scenes = [composed(PLAIN, head(), *each) for each in FILMS[name]]
    data = filmed([picture for picture, _, _ in scenes])
    for video_, expected in ((data, True), (filled(data, faces=True)[0], False)):
        assert any(shows(frame, *scene[1:]) for frame, scene in zip(watched(video_), scenes, strict=True)) == expected


def test_a_full_search_is_made_at_each_cut_and_only_where_something_changed(monkeypatch):
    searches = []
    monkeypatch.setattr(face_search, "faces_in", lambda _, known, area, glance: searches.append((glance, area)) or ())
    load(False, None)
    spotted = PLAIN.copy()
    spotted.paste("white", (0, 0, 16, 16))
    track(filmed([PLAIN, PLAIN, spotted, spotted, *[Image.new("RGB", SIZE, "white")] * 3]), True, (), True, None, False)
    assert [glance for glance, _ in searches] == [False, True, False, False]
    assert searches[0][1] == searches[3][1] == (0, 0, *SIZE) and searches[1][1][2] < 64


def test_a_segment_that_does_not_decode_alone_is_refused():
    with av.open(BytesIO(filmed(driving(), "mpegts"))) as source, av.open(out := BytesIO(), "w", "mpegts") as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in [each for each in source.demux() if each.size][1:]:
            packet.stream = stream
            file.mux(packet)
    for data in (out.getvalue(), filmed(driving(), movflags="empty_moov+skip_trailer")[:-200]):
        with pytest.raises(Malformed, match=r"recording\.malformed"):
            filled(data, PLATE)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 2), ("MAX_PIXELS", 9000)])
def test_a_video_has_bounds(monkeypatch, limit, value):
    monkeypatch.setattr(video, limit, value)
    with pytest.raises(TooLarge):
        [*video.frames(filmed(driving(3)))]


def test_a_large_file_and_a_node_without_the_extra_refuse_by_name(monkeypatch):
    data = filmed(driving(2))
    monkeypatch.setattr(video_regions, "MAX_BYTES", len(data) - 1)
    with pytest.raises(TooLarge, match="MiB"):
        filled(data, PLATE)
    monkeypatch.setattr(video_regions, "find_spec", lambda _: None)
    with pytest.raises(Denied, match="`video` extra"):
        filled(data, PLATE)
