"""Files, read in this process. Reading gives plain data whatever the bytes, and changes nothing unless it is asked to.

A reader's failure is a gap in what was read, so the promises are about the rest: sniffing and the search for encoded
files run outside the sandbox and must never fail, and an edit must leave a file of the same type.
"""

import base64
import bz2
import gzip
import lzma

from PIL import Image

from partseal.content import charsets, embedded
from partseal.content.documents import formats, limits
from partseal.content.sniffing import sniff
from partseal.sandbox import frames
from tests.support.documents import SSN, dicom, mail, ods, odt, pdf, saved, tarred, unzipped, xlsx, zipped
from tests.support.media import encoded

WORDS = [
    *(SSN.encode(), b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06", b"\x1f\x8b\x08\x08", b"\0\0\0\x18ftyp", b"mpvd"),
    *(
        b"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        b"=?utf-8?q?",
        b"?=",
        b"\r\n",
        b"Content-Type: ",
        b"base64",
        b"data:,%25PDF-",
    ),
    *(b"<w:del>", b"</w:t>", b"<text:s/>", b"<td>", b' t="s"', b"<f>1</f>", b"1E8", b"\xff\xd9", b"%%EOF"),
]
# No PDF is parsed here, since a crash of PDFium is the sandbox's to contain.
_EXTRAS = ["documents", "dicom"]
_WORD = '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><w:p>{}</w:p></w:document>'


def seeds():
    runs = "<w:r><w:t>536-90</w:t></w:r><w:del><w:r><w:delText>1</w:delText></w:r></w:del><w:r><w:t>-4399</w:t></w:r>"
    book = {name: each for name, each in unzipped(saved(xlsx(["ssn"], [536904399]))).items() if "theme" not in name}
    members = {f"{SSN}.txt": SSN.encode(), "a.html": f"<html><td>{SSN}</td>".encode()}
    picture = encoded(Image.new("RGB", (8, 8)), "JPEG", comment=SSN)
    return [
        zipped({"[Content_Types].xml": "", "word/document.xml": _WORD.format(runs)}),
        *(zipped(book), saved(odt("a ", SSN)), saved(ods(["ssn"], [536904399])), zipped(members), tarred(members)),
        *(gzip.compress(SSN.encode(), mtime=0), bz2.compress(SSN.encode()), lzma.compress(SSN.encode(), preset=0)),
        mail(SSN, {f"é {SSN}": zipped(members)}, Subject=f"é {SSN}", To=f"{SSN} <a@b>").as_bytes(),
        *(dicom(lambda scan: (setattr(scan, "PatientID", SSN), delattr(scan, "PixelData"))), pdf(text=SSN)),
        *(picture, picture + b"\0\0\0\x10ftypmp42\0\0\0\0", b"a " + base64.encodebytes(zipped(members))),
    ]


def check(data):
    types, text = sniff(data), data.decode(errors="replace")
    charsets.legible(data)
    for file in embedded.files(text):
        assert 0 <= file.start < file.end <= len(text)
        assert embedded.may_hold_file(text[file.start : file.end].encode()) or len(file.data) < 30 or "%" in text
    extras = [] if b"%PDF-" in data else _EXTRAS
    contents = formats.read(data, "", extras)
    assert frames.decode(frames.frame(contents)[frames.HEADER :]) == contents
    assert contents["gaps"].keys() <= {*limits.REASONS}
    assert formats.edit(data, "", extras, {}) == data
    edits = {each: [(at, at + len(SSN), "[REDACTED]")] for each in contents["texts"] if (at := each.find(SSN)) >= 0}
    edited = formats.edit(data, "", extras, edits)
    if not contents["gaps"] and len(types) == 1 and "application/dicom" not in types:
        assert {*types} <= {*sniff(edited)}


def change(data, chance):
    """Change one member of a zip file, and keep its checksum right."""
    try:
        members = unzipped(data)
        name = chance.choice([*members])
    except Exception:
        return data
    at = chance.randrange(len(members[name]) + 1)
    members[name] = members[name][:at] + chance.choice(WORDS) + members[name][at + chance.randrange(9) :]
    return zipped(members)
