import base64
import json
import struct
from email import message_from_bytes
from email.message import EmailMessage
from io import BytesIO
from urllib.parse import quote, unquote

import numpy
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageSequence, PngImagePlugin

from partseal.content.picture_metadata import stripped
from partseal.model.errors import Denied
from partseal.model.part import Part
from tests.support.media import encoded, photo

OWNER = b"Quillfeather"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><dc:creator>Quillfeather</dc:creator></x:xmpmeta>'
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SMALL = photo().resize((48, 32))


def tagged(name="JPEG", picture=SMALL, **options):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: OWNER.decode()})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 2.0), ExifTags.GPS.GPSAreaInformation: OWNER}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.BodySerialNumber: OWNER.decode(), ExifTags.Base.MakerNote: OWNER}
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", OWNER.decode())
    text.add_text("Comment", OWNER.decode(), zip=True)
    text.add(b"prVt", OWNER, after_idat=True)
    options = {"exif": exif.tobytes(), "xmp": XMP, "comment": OWNER, "pnginfo": text, "icc_profile": PROFILE} | options
    return encoded(picture, name, **options) + OWNER


def strip(data, media_type=None):
    return stripped(Part("raw", data, media_type)).content


def shown(data):
    picture = Image.open(BytesIO(data))
    looks = picture.getexif().get(ExifTags.Base.Orientation), picture.info.get("icc_profile"), picture.info.get("loop")
    return looks, [frame.convert("RGBA").tobytes() for frame in ImageSequence.Iterator(picture)]


FRAMES = {"save_all": True, "append_images": [SMALL.rotate(180)]}
KINDS = {
    "jpeg": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True, "restart_marker_blocks": 1}),
    "cmyk": ("JPEG", {"picture": SMALL.convert("CMYK")}),
    "png": ("PNG", {}),
    "palette": ("PNG", {"picture": SMALL.convert("P"), "transparency": 3}),
    "apng": ("PNG", FRAMES),
    "webp": ("WEBP", {}),
    "animated-webp": ("WEBP", FRAMES | {"lossless": True}),
    "tiff": ("TIFF", {}),
    "big-tiff": ("TIFF", {"big_tiff": True, "exif": {315: OWNER.decode()}}),
    "pages": ("TIFF", FRAMES | {"compression": "tiff_lzw", "exif": {315: OWNER.decode()}}),
    "jpeg-in-tiff": ("TIFF", {"compression": "jpeg", "exif": {315: OWNER.decode()}}),
    "gif": ("GIF", FRAMES | {"loop": 2}),
    "bmp": ("BMP", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_metadata_goes_and_pixels_orientation_and_colour_stay(kind):
    before = tagged(KINDS[kind][0], **KINDS[kind][1])
    after = strip(before)
    picture = Image.open(BytesIO(after))
    assert OWNER not in after and not getattr(picture, "text", None)
    assert not picture.getexif().get_ifd(ExifTags.IFD.GPSInfo)
    assert shown(after) == shown(before)
    part = Part("raw", after)
    assert stripped(part) is part


def test_a_jpeg_loses_iptc_thumbnails_previews_and_what_lies_between_its_scans():
    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    plain = encoded(SMALL, "JPEG", progressive=True)
    last_scan = plain.rindex(b"\xff\xda")
    extras = segment(0xED, b"Photoshop 3.0\0" + OWNER) + segment(0xE0, b"JFXX\0\x10" + tagged())
    before = plain[:20] + extras + plain[20:last_scan] + segment(0xFE, OWNER) + plain[last_scan:] + tagged()
    assert strip(before) == plain


def test_a_cameras_mark_for_adobe_rgb_stays():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.CameraOwnerName: OWNER.decode(), ExifTags.IFD.Interop: {1: "R03"}}
    after = strip(tagged(exif=exif.tobytes()))
    assert OWNER not in after and Image.open(BytesIO(after)).getexif().get_ifd(ExifTags.IFD.Interop) == {1: "R03"}


def test_a_tiled_tiff_keeps_its_depth_and_loses_its_thumbnail():
    pixels, out = numpy.arange(48 * 48, dtype="uint16").reshape(48, 48), BytesIO()
    with tifffile.TiffWriter(out, byteorder=">") as writer:
        writer.write(pixels, tile=(16, 16), compression="zlib", description=OWNER.decode(), metadata=None)
        writer.write(pixels[::4, ::4], subfiletype=1, metadata=None)
    after = strip(out.getvalue())
    (page,) = tifffile.TiffFile(BytesIO(after)).pages
    assert OWNER not in after and (page.asarray() == pixels).all()


def b64(data):
    return base64.b64encode(data).decode()


PLACES = {
    "text": (lambda data: f"see {b64(data)} here", lambda text: text.split()[1]),
    "data-url": (lambda data: f"![](data:image/jpeg;base64,{b64(data)})", lambda text: text[:-1].split(",")[1]),
    "escaped": (lambda data: json.dumps([b64(data)]).replace("/", "\\/"), lambda text: json.loads(text)[0]),
    "wrapped": (lambda data: json.dumps([base64.encodebytes(data).decode()]), lambda text: json.loads(text)[0]),
    "query": (lambda data: f"?p={quote(b64(data), safe='')}", lambda text: unquote(text[3:])),
    "twice": (lambda data: b64(f"a picture: {b64(data)}".encode()), lambda text: base64.b64decode(text).split()[-1]),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_picture_in_base64_is_stripped_where_it_stands(place):
    (write, read), bare = PLACES[place], strip(tagged())
    text = write(tagged())
    found = [
        stripped(Part("text", text)).content,
        stripped(Part("data", {"a": [text]})).content["a"][0],
        stripped(Part("text", "hello", metadata={"a": text})).metadata["a"],
        strip(text.encode(), "text/plain").decode(),
    ]
    assert [base64.b64decode(read(each)) for each in found] == [bare] * 4


def test_an_attachment_of_an_email_is_stripped():
    mail = EmailMessage()
    mail.set_content("Hello")
    mail.add_attachment(tagged(), "image", "jpeg")
    _, attachment = message_from_bytes(strip(mail.as_bytes(), "message/rfc822")).get_payload()
    assert attachment.get_payload(decode=True) == strip(tagged())


REFUSED = {
    "avif": lambda: Part("raw", tagged("AVIF")),
    "heic": lambda: Part("raw", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + OWNER),
    "first-chunk": lambda: Part("raw", tagged()[:900]),
    "later-chunk": lambda: Part("raw", tagged()[30:]),
    "unknown": lambda: Part("raw", b"junk" + tagged(), "image/jpeg"),
    "cut-png": lambda: Part("raw", tagged("PNG")[:-60]),
    "camera-raw": lambda: Part("raw", encoded(SMALL, "TIFF", tiffinfo={50706: b"\1\4\0\0"})),
    "percent": lambda: Part("text", f"data:image/jpeg,{quote(tagged())}"),
    "characters": lambda: Part("text", tagged().decode("latin-1")),
    "svg": lambda: Part("raw", b'<svg xmlns="http://www.w3.org/2000/svg"><metadata/></svg>', "image/svg+xml"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_stripped_is_refused(kind):
    with pytest.raises(Denied, match=r"picture\.metadata"):
        stripped(REFUSED[kind]())


def test_what_is_no_picture_is_left_alone():
    for part in (Part("text", b64(b"only some words here")), Part("raw", b"%PDF-1.4\n"), Part("raw", b"", "image/png")):
        assert stripped(part) is part
