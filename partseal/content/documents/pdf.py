"""PDF, which is read and never edited. PDFium reads the pages; pypdf reads every other string, and attached files."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

import pypdfium2
from pypdf import PdfReader
from pypdf.errors import DependencyError, FileNotDecryptedError, LimitReachedError
from pypdf.generic import ByteStringObject, IndirectObject, StreamObject, TextStringObject
from pypdfium2 import raw

from partseal.content.documents import markup, pictures
from partseal.content.documents.visit import Unread, Visit

logging.getLogger("pypdf").setLevel(logging.CRITICAL)

_MAX_REVISIONS = 16
_LONGEST_SIDE = 2200  # in pixels: a letter-sized page at 200 to the inch
_OUTLINES = 200  # segments of paths; a page with more, and no text, may have its letters drawn as shapes
# These hold fonts, colours, digests and the times at which the file was written.
_NO_TEXT = frozenset(
    """
    /Resources /DR /AP /DA /ID /Encrypt /CreationDate /ModDate /M /CheckSum /OutputIntents /NM /Cert /DSS
    """.split()  # noqa: SIM905
)
_HOLDS_FILES = ("/EF", "/XFA", "/JS", "/Metadata", "/RC", "/RV", "/V")
_UNMAPPED = re.compile("[\0-\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")


def visit_file(data: bytes, visit: Visit) -> bytes:
    ends = [each.end() for each in re.finditer(rb"startxref\s+[1-9]\d*\s+%%EOF", data)]
    if len(ends) > _MAX_REVISIONS:
        raise Unread("too-large", f"it is a PDF of more than {_MAX_REVISIONS} revisions, or holds one")
    seen: set[object] = set()
    try:
        _revision(data, visit, seen)
    except (FileNotDecryptedError, DependencyError):
        raise _encrypted() from None
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise _encrypted() from None
        raise
    except LimitReachedError:
        raise MemoryError from None
    if not ends:
        raise EOFError
    visit.binary(data[ends[-1] :])
    # An editor may append its changes, and leave what it deleted in the file.
    for end in ends[:-1]:
        with suppress(pypdfium2.PdfiumError):  # That end was an attached file's.
            _revision(data[:end], visit, seen)
    return data


def _encrypted() -> Unread:
    return Unread("encrypted", "it is a PDF that needs a password, or holds one")


def _revision(data: bytes, visit: Visit, seen: set[object]) -> None:
    with pypdfium2.PdfDocument(data) as document:
        texts = [_page(document, number, visit, seen) for number in range(len(document))]
    visit.text("\n".join(texts))
    visit.text("\n".join(dict.fromkeys(_strings(PdfReader(BytesIO(data)), visit))))


def _page(document: pypdfium2.PdfDocument, number: int, visit: Visit, seen: set[object]) -> str:
    visit.count_file()
    page = document[number]
    # What a stamp or a field shows may be in none of its strings.
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        page.close()
        page = document[number]
    letters = page.get_textpage()
    # PDFium marks a hyphen at the end of a line, and drops the line break.
    text: str = letters.get_text_range().replace("\r\n", "\n").replace("\x02", "-").replace("\ufffe", "-")
    count = letters.count_chars()
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(letters, at) == 1 for at in range(0, count, 8)) * 8
    letters.close()
    objects = [*page.get_objects()]
    scans = [each for each in objects if each.type == raw.FPDF_PAGEOBJ_IMAGE]
    segments = sum(raw.FPDFPath_CountSegments(each) for each in objects if each.type == raw.FPDF_PAGEOBJ_PATH)
    garbled = max(unmapped, len(_UNMAPPED.findall(text))) * 4 > count
    drawn = garbled or (segments > _OUTLINES and segments > count)
    sizes = [each.get_px_size() for each in scans]
    scanned = any(pictures.is_legible(*size) for size in sizes) or len(sizes) > 16
    look = (text, segments, *(hash(bytes(each.get_data())) for each in scans))
    if (scanned or drawn) and look not in seen:
        seen.add(look)
        if not drawn:
            # The text has been read, and a black box hides nothing from whoever takes the picture out.
            for each in objects:
                if each.type in (raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_PATH):
                    raw.FPDFPageObj_SetIsActive(each, False)
        if visit.may_read_pixels():
            pictures.read_text(page.render(scale=_LONGEST_SIDE / max(page.get_size())).to_pil(), visit)
    page.close()
    return text


def _strings(reader: PdfReader, visit: Visit) -> Iterator[str]:
    """Yield the strings of forms, annotations, outlines, links and metadata, and visit the files among them."""
    waiting: list[tuple[str, object]] = [("", reader.trailer)]
    seen = set()
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, IndirectObject):
            if (value.idnum, value.generation) in seen:
                continue
            seen.add((value.idnum, value.generation))
            value = value.get_object()
        if isinstance(value, StreamObject) and key in _HOLDS_FILES:
            visit.count_bytes(len(content := value.get_data()))
            if key == "/Metadata":
                visit.plain(content, edit=lambda text: visit.text(markup.without_xmp_ids(text)))
            else:
                visit.file(content)
        if isinstance(value, TextStringObject):
            yield value
        elif isinstance(value, ByteStringObject):
            visit.plain(bytes(value))
        elif isinstance(value, list):
            waiting += ((key, each) for each in value)
        elif isinstance(value, dict):
            if "/T" in value and isinstance(filled := value.get("/V"), TextStringObject):
                # A field's name says what its bare digits are.
                yield from (f"{value[name]}: {filled}" for name in ("/T", "/TU") if name in value)
            skipped = _NO_TEXT | ({"/Contents"} if "/ByteRange" in value else set())
            waiting += ((key if key == "/EF" else name, each) for name, each in value.items() if name not in skipped)
