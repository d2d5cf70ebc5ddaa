"""Harmless content that a policy may have rules for. None of it is anybody's."""

import base64

from partseal.model.part import Part
from partseal.probe.dialects import MARK, NOTE

TEXT = Part("raw", NOTE.encode(), "text/plain")
# Each is a file's signature with next to nothing behind it, so it neither runs nor shows anything.
PROGRAM = b"\x7fELF\x02\x01\x01" + bytes(9) + b"\x02\x00\x3e\x00\x01" + bytes(43)
SCAN = bytes(128) + b"DICM" + bytes(16)
_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
_SILENCE = b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0\x80>\0\0\2\0\x10\0data\0\0\0\0"
FILES = (
    Part("raw", base64.b64decode(_PIXEL), "image/png"),
    Part("raw", b"%PDF-1.4\n%%EOF\n", "application/pdf"),
    Part("raw", _SILENCE, "audio/wav"),
    Part("raw", SCAN + MARK.encode(), "application/dicom"),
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
