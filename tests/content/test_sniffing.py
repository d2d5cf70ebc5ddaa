import gzip
import random
import tarfile
import zipfile
from io import BytesIO
from pathlib import Path

import pydicom.data
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.content.rules import ContentRules
from partseal.content.sniffing import examine, media_matches, sniff
from partseal.model.part import Part
from tests.support.media import encoded, photo, recording

SCANS = Path(pydicom.data.__file__).parent / "test_files"
WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"


def types_of(data, stated):
    facts = ContentRules({}).facts(Part("raw", data, stated))
    return {facts.stated, *facts.sniffed}


def test_every_scan_that_pydicom_ships_is_dicom_and_nothing_else():
    assert (SCANS / "CT_small.dcm").read_bytes().startswith(b"II*\0")
    # That one has a stray byte in front, and pydicom cannot read it either.
    scans = [path for path in SCANS.glob("*.dcm") if path.name != "no_meta.dcm"]
    assert len(scans) > 50
    assert {examine(path.read_bytes()) for path in scans} == {(("application/dicom",), True)}


def test_a_file_that_is_two_things_is_both():
    scan = (SCANS / "CT_small.dcm").read_bytes()
    assert sniff(b"\x89PNG\r\n\x1a\n" + scan[8:]) == ("application/dicom", "image/png")
    assert sniff(b"\xff\xd8\xff\xfe\0\x40%PDF-1.4\n1 0 obj") == ("application/pdf", "image/jpeg")
    assert sniff(b"II*\0".ljust(128, b"\0") + b"DICM and no elements") == ("application/dicom", "image/tiff")


@pytest.mark.parametrize("name", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PDF"])
def test_what_pillow_writes_is_known(name):
    expected = "application/pdf" if name == "PDF" else f"image/{name.lower()}"
    assert examine(encoded(photo().resize((40, 40)), name)) == ((expected,), True)


@pytest.mark.parametrize(
    ("container", "audio", "video", "expected"),
    [
        ("mp4", "aac", None, "audio/mp4"),
        ("mp4", "aac", "libx264", "video/mp4"),
        ("mov", None, "libx264", "video/quicktime"),
        ("webm", "libopus", None, "audio/webm"),
        ("webm", "libopus", "libvpx", "video/webm"),
        ("matroska", "flac", None, "audio/matroska"),
        ("ogg", "libopus", None, "audio/ogg"),
        ("ogg", "libopus", "libvpx", "video/ogg"),
        ("mp3", "libmp3lame", None, "audio/mpeg"),
        ("mp2", "mp2", None, "audio/mpeg"),
        ("adts", "aac", None, "audio/aac"),
        ("wav", "pcm_s16le", None, "audio/wav"),
        ("flac", "flac", None, "audio/flac"),
        ("aiff", "pcm_s16be", None, "audio/aiff"),
        ("avi", None, "mpeg4", "video/x-msvideo"),
        ("mpegts", None, "libx264", "video/mp2t"),
        ("mpeg", None, "mpeg2video", "video/mpeg"),
    ],
)
def test_a_recording_is_named_by_its_tracks_whatever_it_states(container, audio, video, expected):
    data = recording(container, audio=audio, video=video)
    assert sniff(data) == sniff(data, "audio/mp4") == (expected,)
    assert types_of(data, expected) == {expected}


def test_fragments_and_padding_do_not_change_what_a_recording_is():
    fragmented = recording("mp4", audio="aac", movflags="frag_every_frame+empty_moov")
    assert sniff(fragmented + fragmented[fragmented.index(b"moof") - 4 :] * 9) == ("audio/mp4",)
    video = recording("mp4", video="libx264")
    assert sniff(video[:32] + b"\0\0\0\x08free" * 99 + video[32:], "audio/mp4") == ("video/mp4",)


@pytest.mark.parametrize(
    "text",
    [
        "BMI is 31",
        "GIF89a is a format",
        "ID3 tags hold titles",
        "MZ are initials",
        "OggS",
        "fLaC?",
        "On %PDF-1.7 files",
    ],
)
def test_prose_is_no_format(text):
    assert sniff(text.encode() * 30) == ()
    assert sniff(text.encode().ljust(128) + b"DICM is the mark") == ()


def test_random_bytes_are_no_format_and_no_text():
    dice = random.Random(3)
    for _ in range(2000):
        assert types_of(dice.randbytes(dice.choice((300, 3000))), "audio/l16") == {"audio/l16"}


def test_archives_are_archives_unless_they_are_the_document_that_they_state():
    def zipped(name):
        with zipfile.ZipFile(out := BytesIO(), "w") as archive:
            archive.writestr(name, "x")
        return out.getvalue()

    with tarfile.open(fileobj=(tarred := BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    assert types_of(zipped("[Content_Types].xml"), WORD) == {WORD}
    assert types_of(zipped("scan.dcm"), WORD) == {WORD, "application/zip"}
    assert sniff(gzip.compress(b"x")) + sniff(tarred.getvalue()) == ("application/gzip", "application/x-tar")


def test_aliases_case_and_parameters_do_not_matter():
    assert types_of(encoded(photo(), "JPEG"), "Image/JPG; q=1") == {"image/jpeg"}
    assert types_of(recording("wav", audio="pcm_s16le"), "audio/x-wav") == {"audio/wav"}
    assert media_matches("audio/x-wav", "AUDIO/wav;codec=1")
    assert media_matches("Text/*", "text/csv")
    assert not media_matches("text/*", "textual/csv")
    assert not media_matches("image/png", "image/*")


@given(
    st.sampled_from([b"\0\0\0\x08ftyp", b"\x1a\x45\xdf\xa3", b"OggS\0\x02", b"ID3\x03\0\0", b"\xff\xfb", b"\x08\0"]),
    st.lists(
        st.sampled_from([b"\0", b"\0\0\0\x01", b"moov", b"\x18\x53\x80\x67", b"\xff", b"\x80"]) | st.binary(max_size=9)
    ),
)
def test_a_damaged_container_gets_at_most_its_own_name(start, rest):
    assert len(sniff(start + b"".join(rest))) <= 1
