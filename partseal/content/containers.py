"""Short, bounded walks into file formats whose first bytes alone do not say what they hold."""

import re
from collections.abc import Callable, Iterator

# Real files have a handful of boxes or elements at each level. One with more is taken to hold video.
_MAX_ELEMENTS = 64
_OGG_AUDIO = (b"OpusHead", b"\x01vorbis", b"\x7fFLAC", b"Speex   ")
_LONG_DICOM_VALUES = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_DICOM_VALUES = _LONG_DICOM_VALUES | set(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_MPEG_KILOBITS = {
    (True, 1): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (False, 1): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_SEGMENT, _TRACKS, _TRACK, _TRACK_TYPE, _CLUSTER = 0x18538067, 0x1654AE6B, 0xAE, 0x83, 0x1F43B675
_ID3 = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}", re.DOTALL)
_ASF_AUDIO = bytes.fromhex("409e69f84d5bcf11a8fd00805f5c442b")
_ASF_VIDEO = bytes.fromhex("c0ef19bc4d5bcf11a8fd00805f5c442b")
_MAX_INDEX = 4 << 20  # of an ASF file's header, or a zip file's directory
_ODF = re.compile(
    rb"mimetype.{0,64}?(application/(?:epub\+zip|vnd\.oasis\.opendocument\."
    rb"(?:text|spreadsheet|presentation|graphics|chart|formula)(?:-template|-master)?))",
    re.DOTALL,
)
# Each name follows the 46 bytes that begin its entry in a zip file's directory.
_OOXML = re.compile(rb"PK\x01\x02.{42}(?:(word)/document|(xl)/workbook|(ppt)/presentation)\d*\.(?:xml|bin)", re.DOTALL)
_OOXML_KINDS = ("wordprocessingml.document", "spreadsheetml.sheet", "presentationml.presentation")


class _CrowdedError(Exception):
    """The walk was given up, so any track may lie beyond it."""


def mp4_tracks(data: bytes) -> set[str]:
    """Return `audio` and `video`, as far as the file has such tracks."""
    kinds = {b"soun": "audio", b"vide": "video", b"pict": "video", b"auxv": "video"}
    try:
        handlers = _descend(data, _boxes, (b"moov", b"trak", b"mdia", b"hdlr"))
    except _CrowdedError:
        return {"video"}
    return {kinds[handler] for start, _ in handlers if (handler := data[start + 8 : start + 12]) in kinds}


def matroska_tracks(data: bytes) -> set[str]:
    kinds = {b"\x02": "audio", b"\x11": "subtitles"}
    try:
        types = _descend(data, _elements, (_SEGMENT, _TRACKS, _TRACK, _TRACK_TYPE))
    except _CrowdedError:
        return {"video"}
    return {kinds.get(data[end - 1 : end], "video") for _, end in types} - {"subtitles"}


def ogg_tracks(data: bytes) -> set[str]:
    """Each track begins with a page of its own, and all of those come first."""
    tracks: set[str] = set()
    at = 0
    for _ in range(_MAX_ELEMENTS):
        if len(data) < at + 28 or not data.startswith(b"OggS", at) or not data[at + 5] & 2:
            return tracks
        body = at + 27 + data[at + 26]
        if not data.startswith(b"fishead\0", body):
            tracks.add("audio" if data.startswith(_OGG_AUDIO, body) else "video")
        at = body + sum(data[at + 27 : body])
    return {"video"}


def asf_tracks(data: bytes) -> set[str]:
    """Each track is listed in the header, with an id for its kind."""
    size = int.from_bytes(data[16:24], "little")
    if size > min(len(data), _MAX_INDEX):
        return set()
    return {kind for kind, mark in (("audio", _ASF_AUDIO), ("video", _ASF_VIDEO)) if data.find(mark, 0, size) >= 0}


def motion_start(data: bytes) -> int | None:
    """Return where the video begins that a phone has put behind a JPEG or HEIC picture."""
    if data.startswith(b"\xff\xd8"):
        if data.endswith(b"\xff\xd9") and not re.search(rb"MotionPhoto|MicroVideo", data[: 1 << 17]):
            return None
        at = 0
        for _ in range(_MAX_ELEMENTS):
            if (at := data.find(b"ftyp", at + 4)) < 0:
                return None
            if data[at - 4 : at - 1] == b"\0\0\0":
                return at - 4
        return None
    try:
        return next((start for kind, start, _ in _boxes(data, 0, len(data)) if kind == b"mpvd"), None)
    except _CrowdedError:
        return None


def office_type(data: bytes) -> str | None:
    """Return which kind of document a zip file is, by its first member or the names in its directory."""
    if odf := _ODF.match(data, 30, 256):
        return odf[1].decode()
    end = data.rfind(b"PK\x05\x06", -(1 << 16) - 22)
    size = min(int.from_bytes(data[end + 12 : end + 16], "little") + 128, _MAX_INDEX)  # Zip64's records come between.
    directory = data[max(0, end - size) : max(0, end)]
    if b"[Content_Types].xml" in directory and (main := _OOXML.search(directory)):
        return f"application/vnd.openxmlformats-officedocument.{_OOXML_KINDS[(main.lastindex or 0) - 1]}"
    return None


def is_dicom_data_set(data: bytes, at: int = 0) -> bool:
    """Whether data elements in ascending order begin here, in any of DICOM's three encodings."""
    big = data[at : at + 1] == b"\0"
    last = b""
    for count in range(4):
        header = data[at : at + 12]
        tag = header[:4] if big else header[1::-1] + header[3:1:-1]
        if len(header) < 8 or tag <= last or (count == 0 and tag[:2] not in (b"\0\x02", b"\0\x08")):
            return False
        if header[4:6] in _LONG_DICOM_VALUES:
            at, length = at + 12, header[8:]
        else:
            at, length = at + 8, header[6:8] if header[4:6] in _DICOM_VALUES else header[4:8]
        at, last = at + int.from_bytes(length, "big" if big else "little"), tag
    return at <= len(data)


def frame_audio_type(data: bytes) -> str | None:
    """MP3 and AAC have no signature, only a few bits at the start of each frame. So follow the frames."""
    at = tagged = _after_tag(data)
    if data.startswith(b"fLaC", at):
        return "audio/flac"
    found = None
    for count in range(3):
        if count and at == len(data):
            break
        kind, length = _frame(data[at : at + 6])
        if length < 7:
            return "audio/mpeg" if tagged else None
        found, at = kind, at + length
    return found


def has_audio_frames(data: bytes) -> bool:
    """Whether frames really follow the tag, if there is one."""
    at = _after_tag(data)
    return _frame(data[at : at + 6])[1] >= 7


def _after_tag(data: bytes) -> int:
    if not _ID3.match(data):
        return 0
    return 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=True))


def _frame(header: bytes) -> tuple[str, int]:
    if len(header) < 6 or header[0] != 0xFF or header[1] < 0xE0:
        return "", 0
    if header[1] & 0xF6 == 0xF0:
        return "audio/aac", int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    version, layer, speed, rate = header[1] >> 3 & 3, header[1] >> 1 & 3, header[2] >> 4, header[2] >> 2 & 3
    if version == 1 or layer not in (1, 2) or speed in (0, 15) or rate == 3:
        return "", 0
    hertz = (44100, 48000, 32000)[rate] >> {3: 0, 2: 1, 0: 2}[version]
    factor = 144_000 if version == 3 or layer == 2 else 72_000
    return "audio/mpeg", factor * _MPEG_KILOBITS[version == 3, layer][speed - 1] // hertz + (header[2] >> 1 & 1)


def _descend(
    data: bytes, children: Callable[[bytes, int, int], Iterator[tuple[object, int, int]]], path: tuple[object, ...]
) -> list[tuple[int, int]]:
    spans = [(0, len(data))]
    for name in path:
        spans = [(start, end) for span in spans for kind, start, end in children(data, *span) if kind == name]
        if len(spans) > _MAX_ELEMENTS:
            raise _CrowdedError
    return spans


def _boxes(data: bytes, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    for _ in range(_MAX_ELEMENTS):
        # Fragments come only after the tracks have been listed.
        if at + 8 > end or data[at + 4 : at + 8] == b"moof":
            return
        size, body = int.from_bytes(data[at : at + 4]) or end - at, at + 8
        if size == 1:
            size, body = int.from_bytes(data[at + 8 : at + 16]), at + 16
        if at + size < body:
            return
        yield data[at + 4 : at + 8], body, min(at + size, end)
        at += size
    raise _CrowdedError


def _elements(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    for _ in range(_MAX_ELEMENTS):
        if at >= end or (middle := at + 9 - data[at].bit_length()) >= end:
            return
        name, width = int.from_bytes(data[at:middle]), 9 - data[middle].bit_length()
        if name == _CLUSTER:
            return
        body = middle + width
        at = min(body + (int.from_bytes(data[middle:body]) & (1 << 7 * width) - 1), end)
        yield name, body, at
    raise _CrowdedError
