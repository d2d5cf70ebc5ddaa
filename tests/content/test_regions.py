import random
import struct
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageOps, ImageStat, PngImagePlugin

from partseal import sandbox
from partseal.content.regions import Region, covered, cut, declared_regions, restore
from partseal.model.errors import Malformed, Refused, TooLarge
from partseal.model.part import Part
from tests.support.media import FACE, decoded, encoded, photo

REGION = Region(**FACE)
BOX = (170, 60, 280, 185)
SAMPLE = Path(__file__).parents[1] / "samples" / "v1" / "region.patch"
STORED_AS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORED_AS |= {7: "TRANSVERSE", 8: "ROTATE_270"}


@pytest.fixture
def unconfined(monkeypatch):
    """For the tests of hundreds of pictures, each of which would cost a process."""
    monkeypatch.setattr(sandbox, "call", lambda function, *arguments, **_: function(*arguments))


def noise(size, mode="RGB"):
    return Image.frombytes(mode, size, random.Random(1).randbytes(size[0] * size[1] * len(mode)))


def two_photos():
    # Neither side is a multiple of a JPEG block, so a mirrored grid differs from an unmirrored one.
    first = photo().crop((0, 0, 331, 277))
    second = first.copy()
    second.paste(noise((110, 125)), BOX)
    return first, second


def turned(picture, orientation, name, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = picture.transpose(Image.Transpose[STORED_AS[orientation]]) if orientation > 1 else picture
    return encoded(stored, name, exif=exif, **options)


def distance(first, second, box=None):
    return max(ImageStat.Stat(ImageChops.difference(first.convert("RGB"), second.convert("RGB")).crop(box)).mean)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PNG", {}),
        ("TIFF", {}),
        ("WEBP", {"lossless": True, "method": 0}),
        ("JPEG", {"subsampling": 0}),
        ("JPEG", {"subsampling": 1, "quality": 30}),
        ("JPEG", {"subsampling": 2, "progressive": True, "optimize": True}),
    ],
)
def test_photos_that_differ_only_in_the_face_are_filled_to_the_same_bytes(name, options, orientation):
    (first, patches), (second, others) = (
        cut(turned(each, orientation, name, **options), [REGION]) for each in two_photos()
    )
    assert first == second
    assert (decoded(first).format, decoded(first).size) == (name, (331, 277))
    assert patches != others
    assert len(patches[0].data) == len(others[0].data)


def test_only_the_region_is_filled_and_it_comes_back_exactly():
    filled, (patch,) = cut(encoded(photo()), [REGION])
    expected = photo()
    expected.paste((128, 128, 128), BOX)
    assert decoded(filled).tobytes() == expected.tobytes()
    assert patch.kinds == ("face",)
    assert decoded(restore(filled, [patch.data])).tobytes() == photo().tobytes()


@pytest.mark.parametrize(
    ("name", "mode"), [("WEBP", "RGB"), ("WEBP", "RGBA"), ("AVIF", "RGB"), ("GIF", "RGB"), ("GIF", "L"), ("PNG", "P")]
)
def test_a_format_that_spreads_a_region_over_the_whole_picture_is_refused(name, mode):
    with pytest.raises(Malformed, match=r"region\.format.*traces"):
        cut(encoded(noise((40, 30), "RGBA").convert(mode), name), [Region("face", 5, 5, 20, 20)])


@pytest.mark.parametrize("name", ["PNG", "WEBP", "TIFF", "GIF", "MPO"])
def test_further_frames_are_refused_and_never_dropped(name):
    picture = noise((40, 30))
    data = encoded(picture, name, save_all=True, append_images=[ImageOps.mirror(picture)])
    if name == "MPO":
        # Call the first of the two pictures half of a stereo pair.
        size = decoded(data).mpinfo[0xB002][0]["Size"]
        data = data.replace(struct.pack("<LL", 0x030000, size), struct.pack("<LL", 0x020002, size))
    _, (patch,) = cut(encoded(picture), [Region("face", 5, 5, 20, 20)])
    with pytest.raises(Malformed, match="one frame"):
        cut(data, [Region("face", 5, 5, 20, 20)])
    with pytest.raises(Malformed, match="one frame"):
        restore(data, [patch.data])


@pytest.mark.parametrize("name", ["JPEG", "WEBP", "BMP"])
def test_every_format_is_filled_and_restored_as_itself(name):
    original = two_photos()[0]
    filled, (patch,) = cut(encoded(original, name, lossless=True), [REGION])
    restored = decoded(restore(filled, [patch.data]))
    assert decoded(filled).format == restored.format == name
    assert max(ImageStat.Stat(decoded(filled).convert("RGB").crop(BOX)).stddev) < 1
    assert distance(restored, original, BOX) < 6


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGBA"])
def test_every_mode_is_restored_exactly(mode):
    original = noise((40, 30), "RGBA").convert(mode)
    filled, (patch,) = cut(encoded(original), [Region("face", 5, 5, 20, 20)])
    assert decoded(filled).convert("RGBA").crop((5, 5, 25, 25)).getcolors() == [(400, (128, 128, 128, 255))]
    assert decoded(restore(filled, [patch.data])).convert("RGBA").tobytes() == original.convert("RGBA").tobytes()


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    filled, _ = cut(encoded(Image.new("I;16", (8, 8), 0x4040)), [Region("face", 0, 0, 1, 1)])
    assert decoded(filled).getpixel((5, 5)) == 0x40


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "MPO"])
def test_metadata_thumbnails_and_previews_are_left_behind(name):
    picture, secret = two_photos()[0], b"who this is"
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = secret.decode()
    text.add_text("Comment", secret.decode())
    thumbnail = encoded(picture.crop(BOX), "JPEG")
    frames = {"save_all": True, "append_images": [ImageOps.mirror(picture)]} if name == "MPO" else {}
    data = encoded(
        picture, name, exif=exif, comment=secret, xmp=secret, icc_profile=secret, pnginfo=text, lossless=True, **frames
    )
    assert secret in data
    assert getattr(decoded(data), "n_frames", 1) == 1 + bool(frames)

    filled, _ = cut(data + thumbnail, [REGION])
    assert secret not in filled
    assert thumbnail[-200:] not in filled
    assert getattr(decoded(filled), "n_frames", 1) == 1


REGIONS = st.builds(
    Region, st.sampled_from(["face", "plate", "badge"]), *[st.integers(0, 11)] * 2, *[st.integers(1, 12)] * 2
)


@settings(max_examples=60)
@pytest.mark.usefixtures("unconfined")
@given(st.lists(REGIONS, max_size=6), st.sets(st.sampled_from(["face", "plate", "badge"])))
def test_a_pixel_comes_back_only_to_a_reader_of_every_region_that_it_lies_in(regions, allowed):
    original = noise((24, 24))
    filled, patches = cut(encoded(original), regions)
    expected = original.copy()
    for kind, x, y, w, h in regions:
        if kind not in allowed:
            expected.paste((128, 128, 128), (x, y, x + w, y + h))
    seen = restore(filled, [patch.data for patch in patches if {*patch.kinds} <= allowed])
    assert decoded(seen).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("size", "name"), [((128, 128), "PNG"), ((200, 90), "JPEG"), ((700, 700), "BMP")])
def test_a_patch_goes_back_after_a_resize_without_a_grey_frame(size, name):
    filled, (patch,) = cut(encoded(photo()), [REGION])
    small = encoded(decoded(filled).resize(size, Image.Resampling.LANCZOS), name, quality=95, subsampling=0)
    expected = photo().resize(size, Image.Resampling.LANCZOS)
    restored = decoded(restore(small, [patch.data]))
    left_edge = (170 * size[0] // 512 - 1, 60 * size[1] // 512, 170 * size[0] // 512 + 2, 185 * size[1] // 512)
    assert distance(restored, expected) < 3
    assert distance(restored, expected, left_edge) < distance(decoded(small), expected, left_edge) / 5


def declaring(regions):
    return declared_regions(Part("raw", b"", metadata={"regions": regions}))


def test_regions_are_read_as_the_sdks_send_them():
    assert declared_regions(Part("raw", b"")) == declaring([]) == ()
    assert declaring([{"kind": " Face", "x": 1.0, "y": 2.5, "w": 3.0, "h": 4}]) == (Region("face", 1, 2, 3, 5),)


@pytest.mark.parametrize(
    "region",
    [
        "face",
        {"kind": "face", "x": 1, "y": 1, "width": 5, "height": 5},
        FACE | {"unit": "percent"},
        FACE | {"kind": ""},
        FACE | {"kind": 3},
        *(FACE | {"x": x} for x in (-1, "3", None, True, float("nan"), float("inf"), 10**400)),
        FACE | {"w": 0},
        {"kind": "face", "x": 0.3, "y": 0.1, "w": 0.2, "h": 0.25},
    ],
)
def test_a_malformed_region_is_refused_with_its_place(region):
    with pytest.raises(Malformed, match=r"regions\[1\]"):
        declaring([FACE, region])


def test_a_region_that_leaves_the_picture_is_refused():
    with pytest.raises(Malformed, match="40 by 30"):
        cut(encoded(noise((40, 30))), [Region("face", 10, 10, 5, 21)])


def test_too_many_regions_or_kinds_or_pixels_are_refused():
    with pytest.raises(TooLarge, match="64 regions"):
        declaring([FACE] * 65)
    with pytest.raises(TooLarge, match="16 combinations"):
        cut(encoded(noise((40, 30))), [Region(f"kind{x}", x, 0, 1, 1) for x in range(17)])
    with pytest.raises(TooLarge, match="48 MiB"):
        cut(encoded(Image.new("RGB", (4200, 4200)), "JPEG"), [Region("face", 0, 0, 4200, 4200)])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7100, 10_000, 100_000])
def test_a_decompression_bomb_is_refused_from_its_header(side):
    data = encoded(noise((8, 8)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(TooLarge, match="50,000,000 pixels"):
        cut(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], [REGION])


def test_a_jpeg_of_endless_scans_is_refused():
    data = encoded(noise((64, 64)), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(TooLarge, match="scans"):
        cut(data[:-2] + last_scan * 200 + data[-2:], [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"])
def test_a_damaged_picture_is_cut_or_refused_and_never_crashes(name, unconfined):
    data, dice = encoded(noise((24, 24)), name), random.Random(2)
    for broken in (b"", b"%!PS-Adobe-3.0", data[: len(data) // 2]):
        with pytest.raises(Malformed, match=r"image\.malformed"):
            cut(broken, [])
    for _ in range(60):
        damaged = bytearray(data)
        damaged[dice.randrange(160)] = dice.randrange(256)
        try:
            assert decoded(cut(bytes(damaged), [Region("face", 1, 1, 2, 2)])[0]).format == name
        except Refused as error:
            assert error.rule.startswith(("image.", "region."))


def test_a_version_1_patch_still_opens():
    restored = decoded(restore(encoded(Image.new("RGB", (4, 3))), [SAMPLE.read_bytes()]))
    assert restored.getbbox() == (1, 1, 3, 2)
    assert [restored.getpixel((x, 1)) for x in (1, 2)] == [(255, 0, 0), (1, 2, 3)]


def test_an_unknown_or_damaged_patch_is_refused(unconfined):
    picture, patch = encoded(Image.new("RGB", (4, 3))), SAMPLE.read_bytes()
    with pytest.raises(Malformed, match="version 2"):
        restore(picture, [patch[:15] + b"\x02" + patch[16:]])
    huge, outside = patch[:16] + b"\xff" + patch[17:], patch[:28] + b"\x03" + patch[29:]
    other = patch[:19] + b"\x05" + patch[20:]
    for damaged in (b"", patch[:-1], patch + b"x", huge, outside, other):
        with pytest.raises(Malformed, match=r"region\.malformed"):
            restore(picture, [patch, damaged])


def test_no_picture_is_decoded_in_the_process_that_holds_the_keys(monkeypatch):
    data = encoded(photo())
    monkeypatch.setattr(Image, "open", None)
    filled, (patch,) = cut(data, [Region("face", 1, 2, 3, 4)])
    assert covered(restore(filled, [patch.data]), patch.data) == (1, 2, 4, 6)
