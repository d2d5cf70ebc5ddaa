"""A picture's metadata, and the text in its pixels. Neither is edited."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

from PIL import ExifTags, Image, ImageOps, ImageSequence, IptcImagePlugin

from partseal.content import charsets, containers, images, ocr
from partseal.content.documents import markup
from partseal.content.documents.visit import Unread, Visit
from partseal.content.sniffing import sniff

_FORMATS = (*images.MEDIA_TYPES, "JPEG2000")
_SMALLEST = (8, 24)  # in pixels: no word is legible in less
_DIRECTORIES = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop, ExifTags.IFD.IFD1)
_WINDOWS_TAGS = range(ExifTags.Base.XPTitle, ExifTags.Base.XPSubject + 1)
_NO_TEXT = ("icc_profile", "exif", "mp", "transparency", ExifTags.Base.InterColorProfile, ExifTags.Base.JPEGTables)
_LONG_SIDE, _SHORT_SIDE = 2400, 1000  # a larger picture is scaled down, since OCR's time grows with the area


def prepare() -> None:
    Image.init()


def visit_picture(data: bytes, visit: Visit) -> bytes:
    if {"image/heic", "image/jxl"} & {*sniff(data)}:
        visit.binary(data)
        raise Unread("unsupported", "partseal does not read HEIC or JPEG XL pictures; send JPEG or PNG")
    try:
        picture = Image.open(BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise MemoryError from None
    with picture:
        _around_pixels(picture, data, visit)
        # A JPEG's further frames are previews and depth maps.
        for frame in [picture] if picture.format == "MPO" else ImageSequence.Iterator(picture):
            visit.count_file()
            images.check_size(*frame.size)
            if frame.format == "PNG":
                frame.load()  # Text may follow the pixels.
            for text in _metadata(frame):
                visit.text(markup.without_xmp_ids(text))
            if is_legible(*frame.size) and visit.may_read_pixels():
                read_text(ImageOps.exif_transpose(frame), visit)
    return data


def is_legible(width: float, height: float) -> bool:
    return min(width, height) >= _SMALLEST[0] and max(width, height) >= _SMALLEST[1]


def read_text(picture: Image.Image, visit: Visit) -> None:
    scale = max(_LONG_SIDE / max(picture.size), _SHORT_SIDE / min(picture.size))
    if scale < 1:
        # Pillow scales a picture with a palette by dropping pixels, which breaks up letters.
        picture = picture.convert("RGBA") if picture.mode in ("1", "P") else picture
        picture = picture.resize((int(picture.width * scale), int(picture.height * scale)))
    visit.text(_in_rows(ocr.read(picture)))


def _in_rows(lines: list[ocr.Line]) -> str:
    """Lines that stand side by side are a row of a table, or a form's label and its value."""
    rows: list[list[ocr.Line]] = []
    for line in lines:
        if rows and rows[-1][0].box[1] <= (line.box[1] + line.box[3]) / 2 <= rows[-1][0].box[3]:
            rows[-1].append(line)
        else:
            rows.append([line])
    return "\n".join("\t".join(line.text for line in sorted(row, key=lambda line: line.box)) for row in rows)


def _around_pixels(picture: Image.Image, data: bytes, visit: Visit) -> None:
    """Pillow keeps only the last of a JPEG's comments, and nothing of what follows the picture."""
    segments: list[bytes] = [segment for _, segment in getattr(picture, "applist", ())]
    for segment in segments:
        if segment.startswith(b"http://ns.adobe.com/"):
            visit.text(markup.without_xmp_ids(segment.partition(b"\0")[2].decode(errors="replace")))
        elif not segment.startswith((b"ICC_PROFILE", b"Exif", b"JFIF", b"MPF")):
            visit.text("\n".join(_strings(segment)))
    if picture.format in ("JPEG", "MPO"):
        # A preview inside a segment has its own start of a scan, and its own end.
        scan = data.find(b"\xff\xda", sum(len(segment) + 4 for segment in segments))
        visit.binary(data[data.find(b"\xff\xd9", scan) : containers.motion_start(data)])
    elif picture.format == "PNG":
        visit.binary(data[data.find(b"IEND\xaeB`\x82") :])


def _metadata(picture: Image.Image) -> Iterator[str]:
    for key, value in picture.info.items():
        if str(key).startswith("Raw profile type") and isinstance(value, str):
            # ImageMagick writes EXIF, IPTC and XMP into a PNG in hexadecimal, after a name and a length.
            value = bytes.fromhex("".join(value.split()[2:]))
        if key not in _NO_TEXT:
            named = f"{key}: " if picture.format == "PNG" else ""
            yield from (named + text for text in _strings(value))
    exif = picture.getexif()
    directories: list[Mapping[Any, Any]] = [exif]
    for each in _DIRECTORIES:
        with suppress(KeyError):
            directories.append(exif.get_ifd(each))
    for tag, value in (each for directory in directories for each in directory.items()):
        if tag in _WINDOWS_TAGS and not isinstance(value, str):
            yield bytes(value).decode("utf-16-le", "replace").rstrip("\0")
        elif tag == ExifTags.Base.UserComment and isinstance(value, bytes) and value.startswith(b"UNICODE"):
            yield from (value[8:].decode(each, "replace") for each in ("utf-16-le", "utf-16-be"))
        elif tag not in _NO_TEXT:
            yield from _strings(value)
    yield from _strings(IptcImagePlugin.getiptcinfo(picture))  # type: ignore[arg-type]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.replace("\0", "\n")
        with suppress(UnicodeError):
            # Pillow reads EXIF as Latin-1, and cameras write UTF-8.
            yield value.encode("latin-1").decode().replace("\0", "\n")
    elif isinstance(value, bytes):
        yield charsets.read(value.replace(b"\0", b" ")).text or charsets.legible(value)
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
