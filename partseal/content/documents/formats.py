"""The sandbox's side: choose each file's reader, and visit it."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from partseal.content import ocr, wrapped
from partseal.content.documents import archives, mail, markup, pictures
from partseal.content.documents.visit import Edit, Reader, Unread, Visit
from partseal.content.sniffing import DICOM, examine, is_office

_NEEDS = {
    "pdf": ("documents", "PDF"),
    "office": ("documents", "office files"),
    "dicom": ("dicom", "DICOM"),
    "recordings": ("recordings", "a recording's tags and subtitles"),
}


def prepare(extras: Sequence[str]) -> None:
    """Load what every call would otherwise load again."""
    pictures.prepare()
    for module, (extra, _) in _NEEDS.items():
        if extra in extras:
            import_module(f"{__package__}.{module}")
    if "ocr" in extras:
        ocr.load()


def read(data: bytes, stated: str, extras: Sequence[str]) -> dict[str, Any]:
    visit = Visit(_readers, {}, extras)
    visit.file(data, stated)
    return {"texts": [*visit.texts], "gaps": visit.gaps}


def edit(data: bytes, stated: str, extras: Sequence[str], edits: dict[str, list[Edit]]) -> bytes:
    return Visit(_readers, edits, extras).file(data, stated)


def _readers(data: bytes, stated: str) -> list[Reader]:
    found = (examined := examine(data)).types
    readers = [*map(_reader, wrapped.to_read(examined))]
    if archives.ends_as_zip(data) and not any(each == "application/zip" or is_office(each) for each in found):
        # A zip file is read from its end, so it may follow a picture or a program. A tar file may end with one.
        readers += [] if "application/x-tar" in found else [archives.zip_after_other_bytes]
    if found or readers:
        return readers
    if wrapped.is_mail(data, stated):
        return [mail.visit_mail]
    return [markup.visit_html] if markup.is_html(data, stated) else []


def _reader(media_type: str) -> Reader:
    if media_type.startswith("image/"):
        return pictures.visit_picture
    if wrapped.is_recording(media_type):
        return _from_extra("recordings")
    if is_office(media_type):
        return _from_extra("office")
    readers: dict[str, Reader] = {
        "application/pdf": _from_extra("pdf"),
        DICOM: _from_extra("dicom"),
        "application/zip": archives.visit_zip,
        "application/epub+zip": archives.visit_zip,
        "application/x-tar": archives.visit_tar,
        "application/gzip": archives.visit_gzip,
        "application/x-bzip2": archives.visit_bzip2,
        "application/x-xz": archives.visit_xz,
        "application/x-ole-storage": _refuse_ole,
    }
    return readers.get(media_type) or (lambda *_: _refuse(media_type))


def _from_extra(module: str) -> Reader:
    def reader(data: bytes, visit: Visit) -> bytes:
        visit.need(*_NEEDS[module])
        edited: bytes = import_module(f"{__package__}.{module}").visit_file(data, visit)
        return edited

    return reader


def _refuse(media_type: str) -> bytes:
    raise Unread("unsupported", f"partseal does not read {media_type}")


def _refuse_ole(data: bytes, visit: Visit) -> bytes:
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise Unread("encrypted", "it is an encrypted office file, or holds one")
    visit.binary(data)
    raise Unread(
        "unsupported", "partseal does not read doc, xls, ppt, msg or macros; save it as docx, xlsx, pptx or eml"
    )
