"""Harmless content that a policy may have rules for. None of it is anybody's."""

import base64
import struct

from partseal.model.part import Part
from partseal.probe.dialects import MARK, NOTE

TEXT = Part("raw", NOTE.encode(), "text/plain")


def _scan() -> bytes:
    """Return a DICOM file with no pixels, of the class Secondary Capture."""

    def element(group: int, number: int, kind: bytes, value: bytes) -> bytes:
        return struct.pack("<HH2sH", group, number, kind, len(value)) + value

    syntax = element(2, 0x10, b"UI", b"1.2.840.10008.1.2.1\0")
    meta = element(2, 0, b"UL", struct.pack("<I", len(syntax))) + syntax
    rest = element(8, 0x16, b"UI", b"1.2.840.10008.5.1.4.1.1.7\0") + element(8, 0x60, b"CS", b"OT")
    return bytes(128) + b"DICM" + meta + rest + element(8, 0x103E, b"LO", MARK.encode().ljust(16))


def _blank_pdf() -> bytes:
    objects = (b"Catalog/Pages 2 0 R", b"Pages/Kids[3 0 R]/Count 1", b"Page/Parent 2 0 R/MediaBox[0 0 9 9]")
    body, index = b"%PDF-1.4\n", b"xref\n0 4\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        index += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n<</Type/%s>>\nendobj\n" % (number, each)
    return body + index + b"trailer\n<</Size 4/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % len(body)


# None runs or shows anything. Those that an edge reads under a filter are whole files, or it would refuse them.
PROGRAM = b"\x7fELF\x02\x01\x01" + bytes(9) + b"\x02\x00\x3e\x00\x01" + bytes(43)
SCAN = _scan()
_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
_SILENCE = b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0\x80>\0\0\2\0\x10\0data\0\0\0\0"
FILES = (
    Part("raw", base64.b64decode(_PIXEL), "image/png"),
    Part("raw", _blank_pdf(), "application/pdf"),
    Part("raw", _SILENCE, "audio/wav"),
    Part("raw", SCAN, "application/dicom"),
    Part("raw", PROGRAM + MARK.encode(), "application/x-executable"),
)

# For the built-in detectors: numbers and names that are set aside for examples, or were never issued.
DETECTED = (
    "219-09-9999",
    "4111 1111 1111 1111",
    "GB82 WEST 1234 5698 7654 32",
    "probe@example.com",
    "+1 202 555 0143",
    "sk-" + "partseal0probe1" * 3,
)
