"""Copy a picture's coded pixels, colour and orientation into a new file, and nothing else. Call it only in a sandbox.

Each format has a list of what is kept, so a kind of metadata that is not known here goes too. Pillow cannot do this:
it writes a picture only by coding its pixels again.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from io import BytesIO

from PIL import ExifTags, Image

_MARKER = re.compile(rb"\xff[^\0\xff\xd0-\xd7]")
_JPEG_CODING = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)} - {0xC8}
_PNG_KEPT = b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP mDCV cLLI sBIT bKGD pHYs acTL fcTL fdAT".split()
_WEBP_KEPT = (b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L")
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 8, 4
_GIF_KEPT = (b"!\xf9", b"!\xff\x0bNETSCAPE2.0", b"!\xff\x0bICCRGBG1012", b",")
_TIFF_KEPT = {254, 256, 257, 258, 259, 262, 266, 274, 277, 278, 280, 281, 282, 283, 284, 292, 293, 296, 297, 301, 317}
_TIFF_KEPT |= {318, 319, 320, 322, 323, 332, 338, 339, 340, 341, 347, 529, 530, 531, 532, 32997, 32998, 34675, 50674}
_TIFF_PIECES = {273: 279, 324: 325}  # the tags of the offsets and the sizes of strips, and of tiles
_TIFF_RAW = {330, 513, 50706}  # a camera's raw file keeps its real pixels under these
_TIFF_TYPES = dict(enumerate("BBHIQbBhiqfdI", 1)) | {16: "Q", 17: "q", 18: "Q"}  # as `struct` spells their sizes


def bare(data: bytes, media_type: str) -> bytes | bool:
    """Return the new file, True if it would be the same, or False if this one cannot be read."""
    try:
        copy = COPIES[media_type](data, b"")
        if copy != data and media_type in ("image/jpeg", "image/png", "image/webp") and (exif := _how_to_show(data)):
            copy = COPIES[media_type](data, exif)
    except MemoryError:
        raise
    except Exception:  # Pillow raises many kinds, and their texts can quote the file.
        return False
    return copy == data or copy


def _how_to_show(data: bytes) -> bytes:
    """Return EXIF data with the orientation, and with the mark by which cameras say Adobe RGB without a profile."""
    with Image.open(BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as picture:
        old, new = picture.getexif(), Image.Exif()
        if (orientation := old.get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            new[ExifTags.Base.Orientation] = int(orientation)
        if ExifTags.IFD.Interop in old.get_ifd(ExifTags.IFD.Exif) and old.get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
            new[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    return new.tobytes().removeprefix(b"Exif\0\0") if new else b""


def _jpeg(data: bytes, exif: bytes) -> bytes:
    def segment(marker: int, body: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    jfif, kept, at = b"", [], 2
    while data[(at := _next_marker(data, at)) + 1] != 0xD9:
        marker, size = struct.unpack_from(">xBH", data, at)
        body, at = _cut(data, at + 4, size - 2), at + 2 + size
        if marker in _JPEG_CODING or (marker == 0xE2 and body.startswith(b"ICC_PROFILE\0")):
            kept.append(segment(marker, body))
        elif marker == 0xE0 and body.startswith(b"JFIF\0"):
            jfif = segment(marker, body[:12] + b"\0\0")  # a thumbnail of no pixels
        elif marker == 0xEE and body.startswith(b"Adobe"):
            kept.append(segment(marker, body[:12]))
        elif marker < 0xE0:
            raise ValueError
        if marker == 0xDA:
            kept.append(data[at : _next_marker(data, at)])
    return b"".join((b"\xff\xd8", jfif, exif and segment(0xE1, b"Exif\0\0" + exif), *kept, b"\xff\xd9"))


def _next_marker(data: bytes, at: int) -> int:
    if (found := _MARKER.search(data, at)) is None:
        raise ValueError
    return found.start()


def _png(data: bytes, exif: bytes) -> bytes:
    kept, at, name = [data[:8]], 8, b""
    while name != b"IEND":
        size, name = struct.unpack_from(">I4s", data, at)
        if name in _PNG_KEPT:
            kept.append(_cut(data, at, size + 12))
        elif name[:1].isupper():  # A capital says that the picture cannot be shown without this chunk.
            raise ValueError
        at += size + 12
    if exif:
        kept.insert(2, len(exif).to_bytes(4) + b"eXIf" + exif + zlib.crc32(b"eXIf" + exif).to_bytes(4))
    return b"".join(kept)


def _webp(data: bytes, exif: bytes) -> bytes:
    def chunk(name: bytes, body: bytes) -> bytes:
        return name + len(body).to_bytes(4, "little") + body + b"\0" * (len(body) % 2)

    def kept(chunks: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(chunks):
            name, size = struct.unpack_from("<4sI", chunks, at)
            body, at = _cut(chunks, at + 8, size), at + 8 + size + size % 2
            if name == b"VP8X":
                body = bytes([body[0] & ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP) | _WEBP_HAS_EXIF * bool(exif)]) + body[1:10]
            elif name == b"ANMF":
                body = b"".join((body[:16], *kept(body[16:])))
            if name in _WEBP_KEPT:
                yield chunk(name, body)

    chunks = _cut(data, 12, int.from_bytes(data[4:8], "little") - 4)
    return chunk(b"RIFF", b"".join((b"WEBP", *kept(chunks), exif and chunk(b"EXIF", exif))))


def _gif(data: bytes, _: bytes) -> bytes:
    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette(data[10])
    kept = [data[:at]]
    while (kind := chr(data[start := at])) != ";":
        at += {"!": 2, ",": 11}[kind] + (palette(data[at + 9]) if kind == "," else 0)
        while data[at]:
            at += 1 + data[at]
        at += 1
        if data.startswith(_GIF_KEPT, start):
            kept.append(data[start:at])
    return b"".join((*kept, b";"))


def _bmp(data: bytes, _: bytes) -> bytes:
    (size,), (header,) = struct.unpack_from("<I", data, 2), struct.unpack_from("<I", data, 14)
    # It may wrap a JPEG or a PNG, or give the path of a colour profile.
    if size <= 14 + header or (header >= 40 and data[30] in (4, 5)) or (header >= 108 and data[70:74] == b"KNIL"):
        raise ValueError
    return _cut(data, 0, size)


def _tiff(data: bytes, _: bytes) -> bytes:
    order, big = "<" if data[0] == ord("I") else ">", b"+" in data[2:4]
    link, count = (struct.Struct(order + each) for each in ("QQ" if big else "IH"))
    entry = struct.Struct(f"{order}HH{link.format[1]}{link.size}s")
    out, seen = bytearray(data[: 2 * link.size]), set()

    def put(piece: bytes) -> int:
        out.extend(b"\0" * (len(out) % 2) + piece)
        if len(out) > 2 * len(data) + 4096:  # Many strips may name the same bytes.
            raise ValueError
        return len(out) - len(piece)

    def values(kind: int, number: int, field: bytes) -> bytes:
        size = number * struct.calcsize(order + _TIFF_TYPES[kind])
        return field[:size] if size <= link.size else _cut(data, link.unpack(field)[0], size)

    def numbers(kind: int, number: int, field: bytes) -> tuple[int, ...]:
        return struct.unpack(f"{order}{number}{_TIFF_TYPES[kind]}", values(kind, number, field))

    (page,), last_link = link.unpack_from(data, link.size), link.size
    while page:
        table = _cut(data, page + count.size, count.unpack_from(data, page)[0] * entry.size)
        tags = {tag: rest for tag, *rest in entry.iter_unpack(table)}
        if page in seen:
            raise ValueError
        seen.add(page)
        (page,) = link.unpack_from(data, page + count.size + len(table))
        if len(seen) > 1 and (513 in tags or (254 in tags and numbers(*tags[254])[0] & 1)):
            continue  # a thumbnail
        if _TIFF_RAW & tags.keys() or not _TIFF_PIECES.keys() & tags.keys() or data[8:11] == b"CR\2":
            raise ValueError
        new = {tag: (*tags[tag][:2], values(*tags[tag])) for tag in _TIFF_KEPT & tags.keys()}
        for offsets in sorted(_TIFF_PIECES.keys() & tags.keys()):
            places = zip(numbers(*tags[offsets]), numbers(*tags[_TIFF_PIECES[offsets]]), strict=True)
            pieces = [_cut(data, *place) for place in places]
            if 259 in tags and numbers(*tags[259]) == (7,):
                pieces = [piece and _jpeg(piece, b"") for piece in pieces]
            for tag, each in ((offsets, put), (_TIFF_PIECES[offsets], len)):
                new[tag] = (16 if big else 4, len(pieces), b"".join(link.pack(each(piece)) for piece in pieces))
        entries = [
            entry.pack(tag, kind, number, body if len(body) <= link.size else link.pack(put(body)))
            for tag, (kind, number, body) in sorted(new.items())
        ]
        start = put(b"".join((count.pack(len(entries)), *entries, link.pack(0))))
        link.pack_into(out, last_link, start)
        last_link = len(out) - link.size
    return bytes(out)


def _cut(data: bytes, at: int, size: int) -> bytes:
    if not 0 <= size <= len(data) - at:
        raise ValueError
    return data[at : at + size]


COPIES: dict[str, Callable[[bytes, bytes], bytes]] = {
    f"image/{copy.__name__[1:]}": copy for copy in (_jpeg, _png, _webp, _gif, _bmp, _tiff)
}
