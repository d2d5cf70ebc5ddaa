"""Stripping a picture's metadata, in this process. A stripped picture keeps its type, and has nothing more to strip."""

from partseal.content.picture_formats import COPIES, bare
from partseal.content.sniffing import sniff
from tests.content.test_picture_metadata import tagged

WORDS = [b"\xff\xe1", b"\xff\xda", b"\xff\xd9", b"Exif\0\0", b"eXIf", b"tEXt", b"IEND", b"EXIF", b"VP8X", b"\x21\xfe"]


def seeds():
    return [tagged(name) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP")]


def check(data):
    for media_type in COPIES.keys() & sniff(data):
        if isinstance(copy := bare(data, media_type), bytes):
            assert media_type in sniff(copy)
            assert not isinstance(bare(copy, media_type), bytes)  # a copy of a damaged picture may be refused
