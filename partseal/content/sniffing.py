"""Media types: their one spelling, and which of them a file's own bytes show.

The table is small on purpose. Every signature needs bytes that prose does not have, and every match is returned, so
a file that is two things at once is judged as both.

MP4, WebM, Matroska, Ogg and ASF are audio if they have sound and no video track. An office file is not also a zip file.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from partseal.content import containers

DICOM = "application/dicom"
OCTET_STREAM = "application/octet-stream"

_MAX_METADATA = 1 << 20  # how far into a picture its pixels are looked for
_ALIASES = {
    alias: name
    for name, aliases in {
        "image/jpeg": "image/jpg image/pjpeg",
        "image/png": "image/x-png image/apng",
        "image/bmp": "image/x-bmp image/x-ms-bmp",
        "image/tiff": "image/tif image/x-tiff",
        "image/heic": "image/heif",
        "audio/wav": "audio/x-wav audio/wave audio/vnd.wave audio/x-pn-wav",
        "audio/mpeg": "audio/mp3 audio/x-mp3 audio/mpeg3 audio/x-mpeg",
        "audio/mp4": "audio/m4a audio/x-m4a",
        "audio/aac": "audio/x-aac audio/aacp",
        "audio/flac": "audio/x-flac",
        "audio/aiff": "audio/x-aiff",
        "audio/ogg": "audio/opus audio/vorbis audio/x-ogg",
        "audio/matroska": "audio/x-matroska",
        "audio/midi": "audio/x-midi audio/mid",
        "audio/x-ms-wma": "audio/wma",
        "video/mp4": "video/x-m4v",
        "video/matroska": "video/x-matroska",
        "video/x-msvideo": "video/avi video/msvideo",
        "application/pdf": "application/x-pdf",
        "application/zip": "application/x-zip-compressed application/x-zip",
        "application/gzip": "application/x-gzip",
        "application/yaml": "application/x-yaml",
        "application/vnd.rar": "application/x-rar-compressed",
        DICOM: "application/x-dicom image/dicom image/x-dicom",
        OCTET_STREAM: "binary/octet-stream",
    }.items()
    for alias in aliases.split()
}
_BASES = {"json": ("application/json",), "xml": ("application/xml", "text/xml")}
_TEXTUAL = re.compile(r"text/.+|application/(?:.+\+)?(?:json|xml|yaml|x-ndjson|jsonl|toml|x-www-form-urlencoded)")
_OFFICE = re.compile(r"application/(?:vnd\.(?:openxmlformats-|oasis\.opendocument\.|ms-).+|epub\+zip|msword)")
# Templates and files with macros have types of their own, and senders often state the older format's.
_VARIANTS = {
    "wordprocessingml": ("wordprocessingml", "ms-word", "msword"),
    "spreadsheetml": ("spreadsheetml", "ms-excel"),
    "presentationml": ("presentationml", "ms-powerpoint"),
}


class _Format(NamedTuple):
    name: str
    signature: bytes
    # A second, independent sign of the format, to tell a real file from text behind a copied signature.
    sound: Callable[[bytes], object] = lambda data: False


def _ends(ending: bytes) -> Callable[[bytes], bool]:
    return lambda data: ending in data[-64:]


def _sized(start: int, header: int) -> Callable[[bytes], bool]:
    return lambda data: int.from_bytes(data[start : start + 4], "little") + header == len(data)


def _png_is_sound(data: bytes) -> bool:
    return data.endswith(b"IEND\xaeB`\x82") and data[12:16] == b"IHDR" and data.find(b"IDAT", 0, _MAX_METADATA) > 0


def _jpeg_is_sound(data: bytes) -> bool:
    return data.endswith(b"\xff\xd9") and data.find(b"\xff\xda\0", 0, _MAX_METADATA) > 0


def _tiff_is_sound(data: bytes) -> bool:
    directory = int.from_bytes(data[4:8], "little" if data[0] == ord("I") else "big")
    return directory >= 8 and b"\0" in data[directory : directory + 2]


_FORMATS = (
    _Format("image/png", rb"\x89PNG\r\n\x1a\n", _png_is_sound),
    _Format("image/jpeg", rb"\xff\xd8\xff", _jpeg_is_sound),
    _Format("image/gif", rb"GIF8[79]a.{0,6}[\0-\x08\x0e-\x1f]", lambda data: data.endswith(b"\0;")),
    _Format("image/webp", rb"RIFF....WEBP", _sized(4, 8)),
    _Format("image/bmp", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", _sized(2, 0)),
    _Format("image/tiff", rb"II[*+]\0|MM\0[*+]", _tiff_is_sound),
    _Format("image/jp2", rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51", lambda data: data.endswith(b"\xff\xd9")),
    _Format("image/jxl", rb"\0\0\0\x0cJXL \r\n\x87\n"),
    _Format("audio/wav", rb"(?:RIFF|RIFX|RF64)....WAVE", lambda data: re.search(rb"fmt .\0\0\0", data[:1024])),
    _Format("audio/aiff", rb"FORM....AIF[FC]", lambda data: b"COMM\0\0\0" in data[:1024]),
    _Format("audio/flac", rb"fLaC[\0\x80]", lambda data: data[5:8] == b"\0\0\x22"),
    _Format("audio/amr", rb"#!AMR(?:-WB)?\n"),
    _Format("audio/basic", rb"\.snd\0\0"),
    _Format("audio/x-caf", rb"caff\0\x01"),
    _Format("audio/midi", rb"MThd\0\0\0\x06"),
    _Format("video/x-msvideo", rb"RIFF....AVI ", _sized(4, 8)),
    _Format("video/x-flv", rb"FLV\x01"),
    _Format("video/mpeg", rb"\0\0\x01(?:\xba[\x21\x44].{7,9}\0\0\x01|\xb3.{8}\0\0\x01)"),
    _Format("video/mp2t", rb"G[\0\x40][\0\x11][\x10-\x1f].{184}G.{187}G"),
    _Format("application/pdf", rb"%PDF-\d\.\d", _ends(b"%%EOF")),
    _Format("application/zip", rb"PK\x03\x04|PK\x05\x06\0", _ends(b"PK\x05\x06")),
    _Format("application/gzip", rb"\x1f\x8b\x08[\0-\x1f]"),
    _Format("application/x-bzip2", rb"BZh[1-9]1AY&SY"),
    _Format("application/x-xz", rb"\xfd7zXZ\0"),
    _Format("application/zstd", rb"\x28\xb5\x2f\xfd"),
    _Format("application/x-7z-compressed", rb"7z\xbc\xaf\x27\x1c"),
    _Format("application/vnd.rar", rb"Rar!\x1a\x07"),
    _Format("application/x-ole-storage", rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", lambda data: len(data) % 512 == 0),
    _Format("application/vnd.sqlite3", rb"SQLite format 3\0", lambda data: len(data) % 512 == 0),
    _Format("application/x-executable", rb"\x7fELF"),
    _Format("application/vnd.microsoft.portable-executable", rb"MZ.{60}\0\0.{0,1024}?PE\0\0"),
)
_SIGNATURES = re.compile(b"|".join(b"(" + each.signature + b")" for each in _FORMATS), re.DOTALL)
_JPEG_HEADER = re.compile(rb"JFIF\0|Exif\0\0|\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_LATE_PDF = re.compile(rb"%PDF-\d\.\d[\r\n].{0,64}?\d+ \d+ obj", re.DOTALL)
_PICTURE_BRANDS = {
    **dict.fromkeys((b"avif", b"avis"), "image/avif"),
    **dict.fromkeys((b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"), "image/heic"),
}


class Sniffed(NamedTuple):
    types: tuple[str, ...]
    sound: bool  # the file has its format's structure too, and not just its signature


def sniff(data: bytes, stated: str = "") -> tuple[str, ...]:
    """Return every file format that `data` shows, sorted. Text is no format here. See `examine` for `stated`."""
    return examine(data, stated).types


def examine(data: bytes, stated: str = "") -> Sniffed:
    """Look at a bounded number of bytes, except in a JPEG that has more behind it.

    The canonical `stated` type settles only what the bytes leave open: which office format an office container is,
    and whether a recording that lists no tracks is sound or video.
    """
    found: dict[str, object] = {}
    if match := _SIGNATURES.match(data):
        known = _FORMATS[(match.lastindex or 0) - 1]
        # In audio/L16, a JPEG's three bytes are two quiet samples, and begin about one frame in a thousand.
        if known.name != "image/jpeg" or not stated.startswith(("audio/", "video/")) or _JPEG_HEADER.search(data):
            found[_office(known.name, stated, data) or known.name] = known.sound(data)
    if recording := _recording(data, stated):
        found.update((recording,))
    if ("image/jpeg" in found or "image/heic" in found) and (at := containers.motion_start(data)):
        found.update(filter(None, [_recording(data[at:], "")]))
    if data[128:132] == b"DICM" and b"\0" in data[:160]:
        found[DICOM] = containers.is_dicom_data_set(data, 132)
        # DICOM (part 10, section 7.5) lets the preamble be a TIFF header that points at the same pixels.
        if found[DICOM]:
            found.pop("image/tiff", None)
    elif data[:2] in (b"\x02\0", b"\x08\0", b"\0\x08") and containers.is_dicom_data_set(data):
        found[DICOM] = True
    if data[257:263] in (b"ustar\0", b"ustar ") and b"\0" in data[:257]:
        found["application/x-tar"] = len(data) % 512 == 0
    # PDF readers look this far for the header.
    if (at := data.find(b"%PDF-", 1, 1024)) > 0 and _LATE_PDF.match(data, at):
        found["application/pdf"] = False
    return Sniffed(tuple(sorted(found)), any(found.values()))


@lru_cache(maxsize=512)
def canonical(media_type: str) -> str:
    """Return the type in lower case, without parameters, and by its usual name. `type/*` stays as it is."""
    bare = media_type.partition(";")[0].strip().lower()
    return _ALIASES.get(bare, bare)


def media_matches(pattern: str, media_type: str) -> bool:
    """Whether the type is the one that `pattern` names, or falls under its `type/*` or `*/*`."""
    pattern, media_type = canonical(pattern), canonical(media_type)
    return pattern in (media_type, "*/*", media_type.partition("/")[0] + "/*")


def falls_under(media_type: str, patterns: Iterable[str]) -> bool:
    """Whether a declaration of these patterns is about the type. A +json or +xml type is also its base type."""
    bases = _BASES.get(media_type.rpartition("+")[2], ())
    return any(pattern in bases or media_matches(pattern, media_type) for pattern in patterns)


@lru_cache(maxsize=512)
def is_textual(media_type: str) -> bool:
    """Whether a canonical type says that its content is text. `image/svg+xml` says that it is an image."""
    return _TEXTUAL.fullmatch(media_type) is not None


@lru_cache(maxsize=512)
def is_file_format(media_type: str) -> bool:
    """Whether a canonical type is that of a picture, recording, document, archive or program."""
    known = media_type in (DICOM, "application/x-tar", *(each.name for each in _FORMATS))
    return known or media_type.startswith(("image/", "audio/", "video/")) or bool(_OFFICE.fullmatch(media_type))


def is_office(media_type: str) -> bool:
    """Whether a canonical type is one of OOXML or ODF."""
    return media_type.startswith(("application/vnd.openxmlformats-", "application/vnd.oasis.opendocument."))


def _office(container: str, stated: str, data: bytes) -> str | None:
    said = stated if _OFFICE.fullmatch(stated) else None
    if container != "application/zip":
        return said if container == "application/x-ole-storage" else None
    if found := containers.office_type(data):
        variants = _VARIANTS.get(found.split(".")[-2], ()) if "." in found else ()
        return said if any(each in stated for each in variants) and said else found
    return said if data[30:38] == b"mimetype" or b"[Content_Types].xml" in data[-65536:] else None


def _recording(data: bytes, stated: str) -> tuple[str, bool] | None:
    """A container is audio when all its tracks are, whatever it is called."""
    if data[4:8] == b"ftyp" and data[0] == 0:
        brand = data[8:12]
        if brand in _PICTURE_BRANDS:
            return _PICTURE_BRANDS[brand], b"meta\0\0\0\0" in data[:1024]
        tracks = containers.mp4_tracks(data)
        container = "quicktime" if brand == b"qt  " else "3gpp" if brand.startswith(b"3gp") else "mp4"
        if brand in (b"M4A ", b"M4B "):
            stated = "audio/mp4"
    elif data.startswith(b"\x1a\x45\xdf\xa3"):
        tracks, container = containers.matroska_tracks(data), "webm" if b"webm" in data[:64] else "matroska"
    elif data.startswith(b"OggS\0"):
        tracks, container = containers.ogg_tracks(data), "ogg"
    elif data.startswith(b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"):
        tracks = containers.asf_tracks(data)
        return "audio/x-ms-wma" if tracks == {"audio"} else "video/x-ms-asf", bool(tracks)
    elif data.startswith((b"ID3", b"\xff")) and (frames := containers.frame_audio_type(data)):
        return frames, containers.has_audio_frames(data)
    else:
        return None
    audio = tracks == {"audio"} or (not tracks and stated.startswith("audio/"))
    return f"{'audio' if audio else 'video'}/{container}", bool(tracks)
